"""Datasets over files, through real DataLoaders, and side by side with the `tfrecord` package."""

import collections
import functools
import itertools
import os
import pickle
import resource

import numpy as np
import pytest

import tfstream
from tests.adapters import zoo
from tests.adapters.peer import assert_equal, write_examples, write_sequences
from tests.adapters.torch.torch_process import apart
from tfstream import Field, tfrecord


def numbered(folder, counts, *, index=True, compression=None):
    folder.mkdir(exist_ok=True)
    for number, (start, stop) in enumerate(itertools.pairwise(np.cumsum([0, *counts]))):
        rows = [{"t": t, "padding": b"x" * (t % 5)} for t in range(start, stop)]
        tfrecord.write(folder / f"{number}.tfrecord", rows, compression=compression)
        if not index:
            (folder / f"{number}.tfindex").unlink()
    return folder


def numbers(samples):
    return [int(sample["t"].item()) for sample in samples]


def loaded(dataset, workers, **options):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


def doubled(sample):
    return {"t": sample["t"] * 2}


@apart
def test_values_equal_those_of_the_tfrecord_package(tmp_path):
    from tfrecord.torch import dataset as peer

    from tfstream.adapters import torch as ours

    examples, sequences = write_examples(tmp_path / "e.tfrecord"), write_sequences(tmp_path / "s.tfrecord")
    for path, arguments in [
        (examples, ()),
        (examples, (["t", "words"],)),
        (examples, ({"image": "byte", "floats": "float", "t": "int"},)),
        (examples, (None, None, doubled)),
        (examples + ".gz", (None, None, None, None, "gzip")),
        (sequences, ()),
        (sequences, (None, None, None, [])),
        (sequences, ({"t": "int"}, None, None, {"tokens": "int", "names": "byte"})),
    ]:
        expected = list(peer.TFRecordDataset(path, None, *arguments))
        assert len(expected) == 100
        assert_equal(list(ours.TFRecordDataset(path, None, *arguments)), expected)
    expected, index = list(peer.TFRecordDataset(examples, None)), examples + ".index"
    assert_equal(list(ours.TFRecordMapDataset(examples, index)), expected)
    assert_equal(ours.TFRecordMapDataset(sequences, sequence_description=[])[3][1]["tokens"][1], np.arange(1))
    theirs, mine = (numbers(loaded(one.TFRecordDataset(examples, index, ["t"]), 2)) for one in (peer, ours))
    assert mine == theirs
    multi = (str(tmp_path / "{}.tfrecord"), None, {"e": 3, "s": 1}, ["t"])
    theirs, mine = (sorted(numbers(one.MultiTFRecordDataset(*multi, infinite=False))) for one in (peer, ours))
    assert mine == theirs


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("index", [True, False])
@apart
def test_each_record_comes_once_under_any_workers(tmp_path, index, compression):
    from tfstream.adapters.torch import MultiTFRecordDataset, TFRecordDataset

    numbered(tmp_path, [7, 3], index=index, compression=compression)
    patterns = str(tmp_path / "{}.tfrecord"), str(tmp_path / "{}.tfindex") if index else None
    multi = MultiTFRecordDataset(*patterns, {"0": 0.8, "1": 0.2}, shuffle_queue_size=4, infinite=False)
    for workers in 0, 1, 4:
        for dataset in TFRecordDataset(tmp_path, None), multi:
            assert sorted(numbers(loaded(dataset, workers))) == list(range(10)), workers


@pytest.mark.parametrize("index", [True, False])
@apart
def test_ranks_share_the_records_and_drop_last_evens_their_batches(tmp_path, index):
    from torch.utils.data import DataLoader

    from tfstream.adapters.torch import TFRecordDataset

    numbered(tmp_path, [7, 1, 3], index=index)
    make = functools.partial(TFRecordDataset, tmp_path, description=["t"], shuffle_queue_size=3, world_size=2)
    assert sorted(t for rank in (0, 1) for t in numbers(loaded(make(rank=rank), 2 + rank))) == list(range(11))
    ranks = [list(DataLoader(make(rank=rank, drop_last=True), 2, num_workers=2)) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1])
    seen = [t for batches in ranks for batch in batches for t in batch["t"].ravel().tolist()]
    assert len(seen) == len(set(seen)) == 10


@apart
def test_a_seed_and_an_epoch_fix_the_order(tmp_path):
    import torch

    from tfstream.adapters.torch import TFRecordDataset

    numbered(tmp_path, [30, 30, 30, 10])
    dataset = TFRecordDataset(tmp_path, shuffle_queue_size=20, seed=1)
    persistent, orders = loaded(dataset, 2, persistent_workers=True), []
    for epoch in 0, 1, 0:
        dataset.set_epoch(epoch)
        orders.append(numbers(persistent))
        assert sorted(orders[-1]) == list(range(100))
    assert orders[0] == orders[2] != orders[1]
    assert numbers(loaded(pickle.loads(pickle.dumps(dataset)), 2)) == orders[1]
    dataset.set_epoch(0)
    assert numbers(TFRecordDataset(tmp_path, shuffle_queue_size=20, seed=2)) != numbers(dataset)

    unseeded = TFRecordDataset(tmp_path, shuffle_queue_size=20)
    persistent = loaded(unseeded, 2, persistent_workers=True)
    assert numbers(persistent) != numbers(persistent)
    torch.manual_seed(3)
    first, second = numbers(unseeded), numbers(unseeded)
    torch.manual_seed(3)
    assert numbers(unseeded) == first != second


@apart
def test_an_infinite_mix_keeps_its_weights_when_a_split_is_smaller_than_the_ranks(tmp_path):
    from tfstream.adapters.torch import MultiTFRecordDataset

    numbered(tmp_path, [40, 1, 0, 5])
    pattern, splits = str(tmp_path / "{}.tfrecord"), {0: 3, 1: 1, 2: 5, 3: 0}
    counts = collections.Counter()
    for rank in range(4):
        counts.update(numbers(itertools.islice(MultiTFRecordDataset(pattern, None, splits, **ranked(rank)), 500)))
    assert set(counts) == set(range(41))
    assert 420 < counts[40] < 580
    assert list(MultiTFRecordDataset(pattern, None, {2: 1})) == []


def ranked(rank):
    return {"rank": rank, "world_size": 4, "seed": 0}


@apart
def test_spawned_workers_and_a_schema_keep_every_bit(tmp_path):
    from torch.utils.data import ChainDataset, DataLoader

    from tfstream.adapters.torch import TFRecordDataset, TFRecordMapDataset

    path = tmp_path / "zoo.tfrecord"
    tfrecord.write(path, zoo.samples(zoo.SCHEMA, 6), schema=zoo.SCHEMA)
    expected = list(tfrecord.read(path))
    chained = ChainDataset([TFRecordDataset(path, schema=True), TFRecordDataset(path, schema=zoo.SCHEMA)])
    mapped = pickle.loads(pickle.dumps(TFRecordMapDataset(path, schema=True)))
    spawned = loaded(chained, 1, multiprocessing_context="spawn", collate_fn=dict)
    for found, sample in zip([*spawned, *mapped], expected * 3, strict=True):
        zoo.assert_same(found, sample)
    fixed = {key: zoo.SCHEMA[key] for key in ("scalars", "arrays", "extremes", "when", "tiny")}
    zoo.assert_same(next(iter(DataLoader(TFRecordDataset(path, schema=fixed), 6))), tfrecord.load(path, fixed))


@apart
def test_the_map_dataset_serves_more_files_than_may_be_open(tmp_path):
    from torch.utils.data import DataLoader

    from tfstream.adapters.torch import TFRecordMapDataset
    from tfstream.tfrecord.codec import framing, schemaless_encoder

    numbered(tmp_path, [3, 0, 2], compression="gzip")
    for t in range(5, 405):
        (tmp_path / f"{t}.tfrecord").write_bytes(framing.frame(schemaless_encoder.example({"t": t})))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 200, limits[1]))
    try:
        dataset = pickle.loads(pickle.dumps(TFRecordMapDataset(tmp_path, description=["t"], transform=doubled)))
        assert len(dataset) == 405
        assert numbers([dataset[0], dataset[-1], dataset[np.int64(4)]]) == [0, 808, 8]
        batches = DataLoader(dataset, 50, shuffle=True, num_workers=2)
        assert sorted(t for batch in batches for t in batch["t"].ravel().tolist()) == list(range(0, 810, 2))
        assert numbers(dataset) == list(range(0, 810, 2))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with pytest.raises(IndexError, match="405 records, and no record -406"):
        dataset[-406]

    class Own(TFRecordMapDataset):
        def __getitem__(self, number):
            return -super().__getitem__(number)["t"][0]

    assert next(iter(DataLoader(Own(tmp_path), 3))).tolist() == [0, -1, -2]


@apart
def test_mistakes_are_named(tmp_path):
    from tfstream.adapters.torch import MultiTFRecordDataset, TFRecordDataset, TFRecordMapDataset

    path = numbered(tmp_path, [7, 3]) / "0.tfrecord"
    with pytest.raises(KeyError, match=r"0.tfrecord: record 0: .*'label'.*'padding', 't'"):
        list(loaded(TFRecordDataset(path, None, ["label"]), 1))
    with pytest.raises(TypeError, match="'t' is of type 'int', not 'float'"):
        list(TFRecordDataset(path, None, {"t": "float"}))
    with pytest.raises(tfstream.CorruptionError, match=r"index .*1\.tfindex"):
        TFRecordMapDataset(path, tmp_path / "1.tfindex")
    for message, call in {
        "unknown type 'double'": lambda: TFRecordDataset(path, None, {"t": "double"}),
        "no such file": lambda: TFRecordDataset(tmp_path / "absent", None),
        "no such index": lambda: TFRecordDataset(path, tmp_path / "absent"),
        "1 indexes were given for 2 files": lambda: TFRecordDataset(tmp_path, tmp_path / "0.tfindex"),
        "not both": lambda: TFRecordDataset(path, None, ["t"], schema={"t": Field("int64")}),
        "shuffle_queue_size": lambda: TFRecordDataset(path, shuffle_queue_size=-1),
        "needs a world_size": lambda: TFRecordDataset(path, rank=1),
        "needs a rank": lambda: TFRecordDataset(path, world_size=2),
        "dict of weights": lambda: MultiTFRecordDataset(str(path), None, {"a": -1}),
        "Mark its place": lambda: MultiTFRecordDataset("{split}", None, {"a": 1}),
    }.items():
        with pytest.raises(tfstream.Error, match=message):
            call()


@apart
def test_padding():
    import torch

    from tfstream.adapters.torch import pad_collate

    samples = [
        ({"t": np.int64(0), "name": b"a\0", "grid": np.ones((1, 2), np.uint8)}, {"tokens": [np.array([1, 2])]}),
        ({"t": np.int64(1), "name": b"", "grid": np.ones((2, 1), np.uint8)}, {"tokens": [np.array([3]), np.empty(0)]}),
        ({"t": np.int64(2), "name": b"c", "grid": np.ones((0, 0), np.uint8)}, {"tokens": []}),
    ]
    (context, steps), lengths = pad_collate(samples, value={"tokens": -100}, lengths=True)
    assert context["t"].tolist() == [0, 1, 2] and context["name"] == [b"a\0", b"", b"c"]
    assert context["grid"].dtype == torch.uint8
    assert context["grid"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]], [[0, 0], [0, 0]]]
    assert steps["tokens"].tolist() == [[[1, 2], [-100, -100]], [[3, -100], [-100, -100]], [[-100, -100]] * 2]
    assert lengths[0]["t"] is None and lengths[1]["tokens"].tolist() == [1, 2, 0]
    assert pad_collate([torch.ones(1, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)]).sum() == 3
    for message, bad, value in [
        ("0/grid: the padding -100 does not fit uint8", samples, -100),
        (r"sample 1 has \['b'\]", [{"a": 1}, {"b": 1}], 0),
        ("a: .*numbers of axes", [{"a": np.ones(1)}, {"a": np.ones((1, 1))}], 0),
        ("a: .*float64, int64", [{"a": 1}, {"a": 0.5}], 0),
    ]:
        with pytest.raises(tfstream.SchemaError, match=message):
            pad_collate(bad, value=value)


@apart
def test_a_growing_shard_is_read_whole_but_not_split_among_ranks_or_resumed_at_another_length(tmp_path):
    from tfstream.adapters.torch import TFRecordDataset

    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send_batch({"t": np.arange(10)})
        producer.flush()
        dataset = TFRecordDataset(tmp_path / "s", shuffle_queue_size=4)
        assert sorted(numbers(dataset)) == list(range(10))
        with pytest.raises(tfstream.RefusedError, match="open shard"):
            list(TFRecordDataset(tmp_path / "s", rank=0, world_size=2))
        next(iter(dataset))
        state = dataset.state_dict()
        producer.send({"t": 10})
        producer.flush()
        longer = TFRecordDataset(tmp_path / "s", shuffle_queue_size=4)
        longer.load_state_dict(state)
        with pytest.raises(tfstream.RefusedError, match="other files"):
            list(longer)


@apart
def test_a_file_that_was_written_again_with_another_dtype_is_refused(tmp_path):
    from tfstream.adapters.torch import TFRecordDataset, TFRecordMapDataset

    path = tmp_path / "a.tfrecord"
    tfrecord.write(path, {"x": np.ones((3, 2), np.float16)})
    datasets = [TFRecordDataset(path, schema=True), TFRecordMapDataset(path, schema=True)]
    tfrecord.write(path, {"x": np.ones((3, 2), np.uint16)})
    for dataset in datasets:
        with pytest.raises(tfstream.SchemaError, match="has changed"):
            next(iter(dataset))
