"""The tf.data dataset over a stream."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import tfstream
from tests.adapters import windows, zoo
from tests.filmed import ALL, Filmed
from tests.support import tfstream_command
from tfstream import Field, tfrecord
from tfstream.schema import tree


def numbers(batches):
    return [t for batch in batches for t in batch["t"].numpy().tolist()]


def fill(target, start, stop):
    with tfstream.Producer(target, "s") as producer:
        producer.send_batch({"t": np.arange(start, stop)})
    return target


def test_a_daemons_stream_and_its_shards_keep_every_bit(tf, adapter, serve):
    daemon = serve(shard={"max_bytes": 16_000})
    with tfstream.Producer(daemon.ingest, "s", schema=zoo.SCHEMA) as producer:
        for sample in zoo.samples(zoo.SCHEMA, 8):
            producer.send(sample)
    dataset = adapter.dataset(daemon.reader, "s", batch_size=4, follow=False)
    specs = {path: spec.shape.as_list() for path, spec in tree.leaves(dataset.element_spec)}
    assert specs == {path: [None, *field.shape] for path, field in tree.leaves(zoo.SCHEMA)}
    assert len(dataset) == 2
    batches = list(dataset)
    assert daemon.stop() == 0
    expected = list(tfrecord.read(daemon.root / "s"))
    sent = zoo.samples(zoo.SCHEMA, 8)
    zoo.assert_same({**expected[5], "jpeg": 0}, {**sent[5], "jpeg": 0})
    shards = sorted(tf.io.gfile.glob(f"{daemon.root}/s/*.tfrecord"))
    assert len(shards) > 1
    parsed = tf.data.TFRecordDataset(shards).batch(4).map(adapter.parser(tfstream.open(daemon.root, "s").schema))
    for found in batches, parsed:
        for start, batch in zip((0, 4), found, strict=True):
            zoo.assert_batch(batch, expected[start : start + 4])


def test_video_comes_through_a_reader_and_never_through_the_parser(adapter, tmp_path):
    filmed = Filmed(tmp_path)
    assert filmed.offsets(adapter.dataset(tmp_path, "s", batch_size=7, start=5, follow=False)) == ALL[5:]
    with pytest.raises(tfstream.SchemaError, match=r"front: .*tfstream export"):
        adapter.file_dataset(tmp_path / "s")
    assert numbers(adapter.file_dataset(tmp_path / "s", {"t": Field("int64")}, batch_size=60)) == ALL


def test_a_position_resumes_and_the_next_pass_is_whole(adapter, tmp_path):
    arguments = {"source": fill(tmp_path, 0, 50), "stream": "s", "stop": 50, "shuffle": 1}
    head = list(itertools.islice(adapter.dataset(batch_size=4, positions=True, **arguments), 3))
    resumed = adapter.dataset(batch_size=5, start=json.loads(head[-1][1].numpy()), **arguments)
    first, second = numbers(batch for batch, _ in head) + numbers(resumed), numbers(resumed)
    assert sorted(first) == sorted(second) == list(range(50)) and first != second

    *_, (_, end_of_a_later_pass) = adapter.dataset(batch_size=50, positions=True, **arguments).repeat(3)
    at_its_end = adapter.dataset(batch_size=5, start=json.loads(end_of_a_later_pass.numpy()), **arguments)
    assert [len(numbers(at_its_end)) for _ in range(2)] == [0, 50]


def test_a_rank_shuffles_in_runs_as_a_reader_does(adapter, tmp_path):
    arguments = {"batch_size": 5, "stop": 60, "shuffle": 1, "shuffle_run": 3, "rank": 1, "world_size": 2}
    expected = [t for batch in tfstream.Reader(fill(tmp_path, 0, 60), "s", **arguments) for t in batch["t"].tolist()]
    assert numbers(adapter.dataset(tmp_path, "s", **arguments)) == expected


def test_resumed_ranks_go_through_the_epochs_and_positions_of_uninterrupted_ones(adapter, tmp_path):
    arguments = {"source": fill(tmp_path, 0, 24), "stream": "s", "stop": 24, "shuffle": 1, "positions": True}

    def run(passes, **more):
        datasets = [adapter.dataset(batch_size=3, rank=rank, world_size=2, **arguments, **more) for rank in (0, 1)]
        steps = list(zip(*(dataset.repeat(passes) for dataset in datasets), strict=True))
        assert all(ours[1] == theirs[1] for ours, theirs in steps)
        return [(numbers([ours[0], theirs[0]]), json.loads(ours[1].numpy())) for ours, theirs in steps]

    whole = run(3)
    epochs = [[t for samples, _ in whole[first : first + 4] for t in samples] for first in (0, 4, 8)]
    assert all(sorted(epoch) == list(range(24)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3
    assert run(2, start=whole[5][1]) == whole[6:]


def test_an_old_iterator_that_ends_late_does_not_turn_the_epoch_back(adapter, tmp_path):
    dataset = adapter.dataset(fill(tmp_path, 0, 300), "s", batch_size=1, stop=300, shuffle=1, positions=True)
    old = iter(dataset)
    next(old)
    passes = [list(dataset), list(dataset), list(old), list(dataset)]
    assert [json.loads(elements[-1][1].numpy())["epoch"] for elements in passes] == [0, 1, 0, 2]


def test_ranks_fields_and_timeouts(tf, adapter, tmp_path):
    with tfstream.Producer(tmp_path, "s", schema={"pair": (Field("int8"), Field("int8", (None,)))}) as producer:
        producer.send_batch({"t": np.arange(11), "pair": (np.zeros(11, np.int8), np.ones((11, 2), np.int8))})
    dataset = adapter.dataset(tmp_path, "s", batch_size=2, stop=11, rank=1, world_size=2, fields=["t", "pair/1"])
    assert numbers(dataset) == [2, 3, 6, 7]
    assert dataset.element_spec["t"].shape == [2] and dataset.element_spec["pair"][1].shape.as_list() == [2, None]
    with pytest.raises(tf.errors.OpError, match="waiting for 20 samples"):
        list(adapter.dataset(tmp_path, "s", batch_size=20, timeout=0.6))


def test_a_stream_that_is_finished_before_the_stop_ends_the_dataset(adapter, tmp_path):
    dataset = adapter.dataset(fill(tmp_path, 0, 10), "s", batch_size=4, stop=100)
    assert tfstream_command("finish", tmp_path, "s").returncode == 0
    assert numbers(dataset) == numbers(dataset) == list(range(10))
    assert len(adapter.dataset(tmp_path, "s", batch_size=4, stop=100)) == 3


KERAS = """
import os, signal, sys, keras, numpy as np, tfstream
from tfstream.adapters.tensorflow import dataset

rng, producer = np.random.default_rng(0), tfstream.Producer(sys.argv[1], "s")

def simulate(*_):
    x = rng.standard_normal((20 * 32, 3), np.float32)
    producer.send_batch({"x": x, "y": x @ np.float32([1, 2, 3])})
    producer.flush()

simulate()
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.1), "mse")
data = dataset(sys.argv[2], "s", batch_size=32).map(lambda batch: (batch["x"], batch["y"])).prefetch(64)
callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch < 2 and simulate())
model.fit(data, epochs=3, steps_per_epoch=20, callbacks=[callback], shuffle=False, verbose=0)
assert np.allclose(model.get_weights()[0][:, 0], [1, 2, 3], atol=0.01)
producer.close()
dropped, kept = iter(data), iter(data.repeat())
for _ in range(60):
    next(dropped), next(kept)
os.kill(int(sys.argv[3]), signal.SIGKILL)
del dropped
"""


def test_keras_fits_on_a_live_stream_and_exits_while_it_waits_for_a_dead_daemon(daemon):
    command = [sys.executable, "-c", KERAS, daemon.ingest, daemon.reader, str(daemon.process.pid)]
    result = subprocess.run(command, capture_output=True, timeout=240)
    assert result.returncode == 0, result.stderr.decode()


def test_conditions_and_windows_are_a_readers_with_known_shapes(tf, adapter, tmp_path):
    root = windows.write(tmp_path)
    wanted = [windows.expected(root, **query) for query in windows.QUERIES]
    datasets = [adapter.dataset(root, "s", batch_size=4, follow=False, **query) for query in windows.QUERIES]
    ranked = [adapter.dataset(root, "s", batch_size=2, stop=31, world_size=2, window=w) for w in (3, "episode")]
    windows.annotate_the_rest(root)
    for dataset, columns in zip(datasets, wanted, strict=True):
        found = {key: [] for key in columns}
        for batch in dataset:
            for path, column in tree.leaves(batch):
                values = column.to_list() if isinstance(column, tf.RaggedTensor) else column.numpy()
                found[tree.key_of(path)] += windows.plain(values)
        assert found == columns and len(dataset) == -(-len(columns["t"]) // 4)
    specs = [dataset.element_spec for dataset in (*datasets[2:], *ranked)]
    shapes = [[spec["x"].shape.as_list(), spec["arm"]["points"].shape.as_list()] for spec in specs]
    assert shapes == [
        [[None, 2, 2], [None, 2, None, 2]],
        [[None, 2], [None, 3, None, 2]],
        [[None, None, 2], [None, None, None, 2]],
        [[2, 3, 2], [2, 3, None, 2]],
        [[2, None, 2], [2, None, None, 2]],
    ]
    assert specs[0]["window_mask"] == specs[1]["window_mask"]["t"] == tf.TensorSpec([None, 2], tf.bool)
    assert [next(iter(dataset))["x"].shape[0] for dataset in ranked] == [2, 2]
    with pytest.raises(tfstream.SchemaError, match="Did you mean step"):
        adapter.dataset(root, "s", where="stepp > 0")
