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
