"""StreamDataset and ReplayDataset, through real DataLoaders."""

import itertools
import multiprocessing
import os
import pickle
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tfstream
from tests.adapters import zoo
from tests.adapters.torch.torch_process import apart
from tests.filmed import ALL, Filmed
from tests.support import Daemon, tfstream_command, wait_until
from tfstream import Field


def fill(target, start, stop):
    with tfstream.Producer(target, "s") as producer:
        producer.send_batch({"t": np.arange(start, stop)})
    return target


def loaded(dataset, workers=0, **options):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


def numbers(batches):
    return [t for batch in batches for t in batch["t"].tolist()]


@apart
def test_video_passes_through_forked_workers(tmp_path):
    from tfstream.adapters.torch import StreamDataset, TFRecordDataset, TFRecordMapDataset

    filmed = Filmed(tmp_path)
    by_number = TFRecordMapDataset(tmp_path / "s", schema=True)
    assert filmed.offsets([by_number[0], by_number[17]]) == [0, 17]  # so the workers inherit decoders in mid-chain
    for loader in [
        loaded(by_number, 2, shuffle=True),
        loaded(TFRecordDataset(tmp_path / "s", schema=True, shuffle_queue_size=5), 2),
        loaded(StreamDataset(tmp_path, "s", batch_size=4, follow=False), 2),
    ]:
        assert sorted(filmed.offsets(loader)) == ALL
    filmed.trim()
    shuffled = StreamDataset(tmp_path, "s", batch_size=4, follow=False, shuffle=0)
    assert sorted(filmed.offsets(loaded(shuffled, 2))) == filmed.decodable()
    in_runs = StreamDataset(tmp_path, "s", batch_size=4, follow=False, shuffle=0, shuffle_run=3)
    batches = list(loaded(in_runs, 2))
    assert sorted(filmed.offsets(batches)) == filmed.decodable() and batches[0].position["window"][0] == 3


@apart
def test_every_bit_and_the_position_pass_through_the_loader(tmp_path):
    import torch

    from tfstream.adapters.torch import StreamDataset, pad_collate

    schema = {key: field for key, field in zoo.SCHEMA.items() if key != "pair"}
    schema["large"] = Field("float64", (20_000,))
    with tfstream.Producer(tmp_path, "s", schema=schema) as producer:
        for sample in zoo.samples(schema, 6):
            producer.send(sample)
    expected = list(tfstream.Reader(tmp_path, "s", batch_size=3, follow=False))
    dataset = StreamDataset(tmp_path, "s", batch_size=3, follow=False)
    for workers in 0, 2:
        dataset.set_epoch(0)
        for batch, plain in zip(loaded(dataset, workers), expected, strict=True):
            assert isinstance(batch, tfstream.Batch) and isinstance(batch["arrays"]["bfloat16"], torch.Tensor)
            assert batch.position == plain.position and batch.offsets.tolist() == plain.offsets.tolist()
            for row in range(3):
                zoo.assert_same(zoo.row(batch, row), zoo.row(plain, row))
    dataset.set_epoch(0)
    padded = next(iter(loaded(dataset, 1, collate_fn=pad_collate)))
    assert padded.position == expected[0].position and padded["rows"].shape == (3, 2, 3)
    assert zoo.bits(padded["rows"][1, :1]) == zoo.bits(expected[0]["rows"][1]) and not padded["rows"][0].any()
    assert padded["bytes"].tolist() == expected[0]["bytes"].tolist()
    moved = padded.to("meta")
    assert moved["scalars"]["int8"].is_meta and moved.position == padded.position and not moved.offsets.is_meta


@apart
def test_pinning_keeps_the_position(tmp_path):
    import torch
    from torch.utils.data._utils.pin_memory import pin_memory

    from tfstream.adapters.torch import StreamDataset

    dataset = StreamDataset(fill(tmp_path, 0, 4), "s", batch_size=4, follow=False)
    (batch,) = loaded(dataset, 1, pin_memory=True)
    # Pinning needs an accelerator. This is the loader's own step, with another operation in its place.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor):
        pinned = pin_memory(batch)
    assert pinned["t"].tolist() == [0, -1, -2, -3]
    assert pinned.position == batch.position is not None


@apart
def test_ranks_of_workers_get_disjoint_samples_and_equal_counts(tmp_path):
    from tfstream.adapters.torch import StreamDataset

    fill(tmp_path, 0, 11)
    loaders = [loaded(StreamDataset(tmp_path, "s", batch_size=2, stop=11, rank=r, world_size=2), 2) for r in (0, 1)]
    assert [len(loader) for loader in loaders] == [2, 2]
    assert [numbers(loader) for loader in loaders] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    with pytest.raises(tfstream.RefusedError, match="another offset for each rank"):
        StreamDataset(tmp_path, "s", batch_size=2, follow=False, rank=0, world_size=2)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@apart
def test_persistent_workers_resume_and_then_begin_a_new_pass(tmp_path, method):
    import torch

    from tfstream.adapters.torch import StreamDataset

    with Daemon(tmp_path) as daemon:
        fill(daemon.ingest, 0, 100)
        dataset = StreamDataset(daemon.reader, "s", batch_size=8, follow=False, shuffle=5, name="trainer")
        dataset.set_epoch(3)
        head = list(itertools.islice(loaded(dataset, 3), 4))
        torch.save(head[-1].position, tmp_path / "position")
        dataset.commit(head[-1].position)
        fill(daemon.ingest, 100, 120)

        arguments = {"batch_size": 5, "follow": False, "shuffle": 5}
        dataset = StreamDataset(daemon.reader, "s", start=torch.load(tmp_path / "position"), **arguments)
        loader = loaded(dataset, 2 if method == "fork" else 1, persistent_workers=True, multiprocessing_context=method)
        dataset.set_epoch(3)
        assert len(loader) == 14
        rest = numbers(loader)
        assert sorted(numbers(head) + rest) == list(range(100))
        assert numbers(StreamDataset(daemon.root, "s", start="committed", name="trainer", **arguments)) == rest
        dataset.set_epoch(4)
        assert len(loader) == 20
        again = numbers(loader)
        assert sorted(again) == list(range(100)) and again != numbers(head) + rest


@apart
def test_workers_follow_a_stream_from_before_it_exists_until_it_is_finished(tmp_path):
    from tfstream.adapters.torch import StreamDataset

    with Daemon(tmp_path) as daemon:
        dataset = StreamDataset(daemon.reader, "s", batch_size=4, start="latest")
        with pytest.raises(TypeError, match="has no len"):
            len(dataset)
        batches = iter(loaded(dataset, 2))
        fill(daemon.ingest, 0, 10)
        assert numbers(itertools.islice(batches, 2)) == list(range(8))
        fill(daemon.ingest, 10, 15)
        assert tfstream_command("finish", daemon.ingest, "s").returncode == 0
        assert numbers(batches) == list(range(8, 15))


def wait_in_workers(root, address, pipe):
    from tfstream.adapters.torch import ReplayDataset, StreamDataset

    datasets = [StreamDataset(source, "s", batch_size=4) for source in (root, address)]
    datasets.append(ReplayDataset(root, "s", batch_size=4, max_ratio=1))
    loops = [iter(loaded(dataset, 1)) for dataset in datasets]
    for batches in loops:
        next(batches)
    pipe.send([worker.pid for worker in multiprocessing.active_children()])
    threading.Event().wait()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@apart
def test_workers_that_wait_for_samples_or_a_dead_daemon_end_when_their_trainer_is_killed(tmp_path):
    ours, theirs = multiprocessing.Pipe()
    with Daemon(tmp_path) as daemon:
        fill(daemon.ingest, 0, 4)
        trainer = multiprocessing.Process(target=wait_in_workers, args=(daemon.root, daemon.reader, theirs))
        trainer.start()
        try:
            assert ours.poll(60)
            workers = ours.recv()
        finally:
            daemon.kill()
            trainer.kill()
    try:
        assert len(workers) == 3
        wait_until(lambda: all(map(has_ended, workers)))
    finally:
        for worker in itertools.filterfalse(has_ended, workers):
            os.kill(worker, signal.SIGKILL)
        trainer.join()


@apart
def test_mistakes_are_named(tmp_path):
    from torch.utils.data import DataLoader

    from tfstream.adapters.torch import ReplayDataset, StreamDataset

    fill(tmp_path, 0, 4)
    with pytest.raises(ValueError, match="batch_size=None"):
        next(iter(DataLoader(StreamDataset(tmp_path, "s"))))
    with pytest.raises(ValueError, match="give a batch_size"):
        next(iter(loaded(StreamDataset(tmp_path, "s"), 2)))
    with pytest.raises(tfstream.Timeout, match="5 samples from offset 0"):
        next(iter(loaded(StreamDataset(tmp_path, "s", batch_size=5, timeout=0.3), 1)))
    with pytest.raises(tfstream.StorageError, match="Its streams are s"):
        StreamDataset(tmp_path, "other", follow=False)
    with pytest.raises(ValueError, match="add window="):
        ReplayDataset(tmp_path, "s", batch_size=1, pad=True)


@apart
def test_each_worker_rank_and_loop_draws_differently_and_a_seed_repeats_it(tmp_path):
    from tfstream.adapters.torch import ReplayDataset

    def draws(rank=0, **options):
        dataset = ReplayDataset(tmp_path, "s", batch_size=16, seed=1, rank=rank, world_size=2)
        loader = loaded(pickle.loads(pickle.dumps(dataset)), 2, **options)
        return [tuple(batch["t"].tolist()) for _ in range(2) for batch in itertools.islice(loader, 4)]

    fill(tmp_path, 0, 1000)
    first = draws()
    assert draws(persistent_workers=True) == first
    assert len({*first, *draws(rank=1)}) == 16


@apart
def test_priorities_and_state_work_without_workers_and_are_refused_with_them(tmp_path):
    import torch

    from tfstream.adapters.torch import ReplayDataset

    def make(**options):
        return ReplayDataset(tmp_path, "s", batch_size=64, seed=0, **options)

    fill(tmp_path, 0, 10)
    dataset = make(alpha=1.0)
    batches = iter(loaded(dataset))
    next(batches)
    dataset.update_priorities(torch.arange(10), torch.tensor([1000.0] + [1.0] * 9, requires_grad=True))
    dataset.beta = 1.0
    batch = next(batches)
    assert (batch["t"] == 0).sum() > 55 and torch.equal(batch["t"], batch.offsets)
    assert batch.weights[batch["t"] == 0][0].item() == pytest.approx(0.001)
    resumed = make(alpha=1.0)
    resumed.load_state_dict(dataset.state_dict())
    assert numbers(itertools.islice(resumed, 5)) == numbers(itertools.islice(batches, 5))

    uniform = make()
    next(iter(loaded(uniform, 1)))
    for call in lambda: list(loaded(make(alpha=1.0), 1)), lambda: list(loaded(resumed, 1)), uniform.state_dict:
        with pytest.raises(tfstream.RefusedError, match="num_workers=0"):
            call()


@apart
def test_windows_keep_their_mask_through_workers(tmp_path):
    from tfstream.adapters.torch import ReplayDataset

    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send_batch({"episode_id": [7] * 3, "step": [0, 1, 2], "is_last": [False, False, True]})
    batch = next(iter(loaded(ReplayDataset(tmp_path, "s", batch_size=32, window=2, pad=True, seed=0), 1)))
    assert batch["step"].shape == (32, 2)
    assert batch.mask[:, 1].tolist() == (batch.offsets < 2).tolist()


def episodes(root, lengths, stream="s", first=0):
    """`t` is `first` plus the offset, and `v` has a varying axis."""
    ids = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    columns = {"episode_id": ids, "step": step, "is_last": step == np.repeat(lengths, lengths) - 1}
    with tfstream.Producer(root, stream, schema={"v": Field("int64", (None,))}) as producer:
        producer.send_batch({**columns, "t": first + np.arange(len(ids)), "v": [np.ones(n + 1, int) for n in step]})
    return root


@apart
def test_a_condition_keeps_its_annotations_through_epochs_workers_and_a_resume(tmp_path):
    from tfstream.adapters.torch import StreamDataset

    stream = tfstream.open(episodes(tmp_path, [5] * 12), "s")
    for episode in 1, 4, 5, 9:
        stream.annotate(episode, good=True)
    arguments = {"where": "episode.good", "window": {"t": range(-1, 1)}, "follow": False, "shuffle": 3}
    wanted = [[t - 1, t] for episode in (1, 4, 5, 9) for t in range(5 * episode + 1, 5 * episode + 5)]
    dataset = StreamDataset(tmp_path, "s", batch_size=3, **arguments)
    stream.annotate(0, good=True)
    loader = loaded(dataset, 2)
    assert len(loader) == 6 and sorted(numbers(loader)) == wanted
    head = numbers(itertools.islice(loader, 2))

    resumed = StreamDataset(tmp_path, "s", batch_size=4, **arguments)
    resumed.load_state_dict(dataset.state_dict())
    assert len(resumed) == 3 and sorted(head + numbers(loaded(resumed, 1))) == wanted
    assert len(resumed) == 5 and len(numbers(resumed)) == 20  # a later epoch is the new dataset's own
    with pytest.raises(ValueError, match="keeps its condition"):
        resumed.where = "t > 3"
    with pytest.raises(tfstream.SchemaError, match="Did you mean step"):
        StreamDataset(tmp_path, "s", where="stepp > 3")


@apart
def test_a_condition_in_order_changes_between_batches_or_with_workers_between_loops(tmp_path):
    from tfstream.adapters.torch import StreamDataset

    def make():
        return StreamDataset(tmp_path, "s", batch_size=2, follow=False, where="t % 2 == 0")

    stream = tfstream.open(episodes(tmp_path, [10] * 3), "s")
    dataset = make()
    batches = iter(loaded(dataset))
    assert (numbers([next(batches)]), dataset.skipped) == ([0, 2], 1)
    with pytest.raises(tfstream.SchemaError):
        dataset.where = "absent > 1"
    stream.annotate(1, good=True)
    dataset.where = "episode.good"
    stream.annotate(2, good=True)
    assert (numbers([next(batches)]), dataset.skipped) == ([10, 11], 8)
    resumed = make()
    resumed.load_state_dict(dataset.state_dict())
    assert numbers(pickle.loads(pickle.dumps(resumed))) == numbers(batches) == list(range(12, 20))
    assert dataset.skipped == 18

    dataset = make()
    loader = loaded(dataset, 2, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ValueError, match="num_workers=0"):
        dataset.where = "t > 24"
    assert numbers(batches) == list(range(4, 30, 2))
    dataset.where = "t > 24"
    assert (len(loader), numbers(loader), dataset.skipped) == (3, list(range(25, 30)), 25)


@apart
def test_masks_by_field_and_whole_episodes_reach_the_trainer(tmp_path):
    import torch
    from torch.utils.data._utils.pin_memory import pin_memory

    from tfstream.adapters.torch import StreamDataset, pad_collate

    episodes(tmp_path, [3, 1])
    dataset = StreamDataset(tmp_path, "s", batch_size=4, follow=False, window={"t": iter([-1, 0, 1])}, pad=True)
    (batch,) = loaded(dataset, 1, collate_fn=pad_collate)
    assert batch["t"].tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 2], [3, 3, 3]]
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: tensor):
        assert pin_memory(batch).mask["t"].tolist() == [[0, 1, 1], [1, 1, 1], [1, 1, 0], [0, 1, 0]]
    assert batch.to("meta").mask["t"].is_meta

    dataset = StreamDataset(tmp_path, "s", batch_size=2, follow=False, window="episode")
    ((batch, lengths),) = loaded(dataset, 1, collate_fn=lambda batch: pad_collate(batch, lengths=True))
    assert batch["t"].tolist() == [[0, 1, 2], [3, 0, 0]] and lengths["t"].tolist() == lengths["v"].tolist() == [3, 1]
    assert (batch["v"] == 1).sum(2).tolist() == [[1, 2, 3], [1, 0, 0]]


@apart
def test_a_replays_condition_reaches_a_worker_that_waits_under_the_old_one(tmp_path):
    from tfstream.adapters.torch import ReplayDataset

    dataset = ReplayDataset(fill(tmp_path, 0, 100), "s", batch_size=8, where="t < 0", timeout=200)
    batches = iter(loaded(dataset, 1))
    wait_until(lambda: dataset.replay_holders()[0].has_workers, 200)
    dataset.where = "t == 7"
    assert numbers([next(batches)]) == [7] * 8
    with pytest.raises(ValueError):
        dataset.where = "t =="
    assert numbers(itertools.islice(pickle.loads(pickle.dumps(dataset)), 1)) == [7] * 8


@apart
def test_a_mix_has_shares_priorities_state_and_workers(tmp_path):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tfstream.adapters.torch import MixDataset, ReplayDataset

    def make(alpha=None, **options):
        options = {"window": {"v": range(2)}, "pad": True, "seed": 0, **options}
        demos = ReplayDataset(tmp_path, "demos", batch_size=4, **options)
        return MixDataset(demos, ReplayDataset(tmp_path, "s", batch_size=12, alpha=alpha, **options))

    episodes(episodes(tmp_path, [5] * 20), [5] * 20, "demos", 1000)
    mix = make(alpha=1.0)
    batches = iter(loader := loaded(mix))
    batch = next(batches)
    assert (batch["t"] >= 1000).tolist() == [True] * 4 + [False] * 12 and batch.mask["v"].shape == (16, 2)
    mix.update_priorities(batch.offsets[-1:], torch.tensor([1e9]))
    mix.datasets[0].where = "t == 1003"
    assert next(batches)["t"].tolist() == [1003] * 4 + [batch["t"][-1]] * 12
    resumed = make(alpha=1.0)
    resumed.load_state_dict(loader.state_dict())
    copied = pickle.loads(pickle.dumps(mix))
    later = numbers(itertools.islice(batches, 3))
    assert numbers(itertools.islice(resumed, 3)) == numbers(itertools.islice(copied, 3)) == later

    def stateful(rank):
        return StatefulDataLoader(make(rank=rank, world_size=2), batch_size=None, num_workers=2)

    batches = iter(loader := stateful(0))
    draws = [*itertools.islice(batches, 3), *itertools.islice(stateful(1), 3)]
    assert len({tuple(batch["t"].tolist()) for batch in draws}) == 6
    resumed = stateful(0)
    resumed.load_state_dict(loader.state_dict())
    assert numbers(itertools.islice(resumed, 3)) == numbers(itertools.islice(batches, 3))
    with pytest.raises(tfstream.RefusedError, match="num_workers=0"):
        loader.dataset.state_dict()
    with pytest.raises(ValueError, match="same window"):
        MixDataset(mix.datasets[0], ReplayDataset(tmp_path, "s", batch_size=1))
