"""Epochs and resuming in one process, through PyTorch's loader and torchdata's."""

import copy
import functools
import itertools
import json
import pickle
from unittest import mock

import numpy as np
import pytest

import tfstream
from tests.adapters.torch.torch_process import apart
from tests.support import tfstream_command, wait_until

LOADERS = [(0, False), (2, False), (2, True)]


def steps(batches):
    return [batch["t"].tolist() for batch in batches]


@pytest.mark.parametrize(("workers", "persistent"), LOADERS)
@pytest.mark.parametrize("kind", ["stream", "files"])
@apart
def test_only_a_finished_pass_advances_the_epoch(tmp_path, kind, workers, persistent):
    from tests.adapters.torch.torch_recipes import assert_epochs, loader_of, write

    reference = loader_of(kind, write(tmp_path), workers)
    passes = []
    for epoch in range(3):
        reference.dataset.set_epoch(epoch)
        passes.append(steps(reference))
    assert_epochs([[step for one in passes for step in one]], 3)

    loader = loader_of(kind, tmp_path, workers, persistent)
    assert steps(itertools.islice(loader, 1)) == passes[0][:1]
    assert steps(itertools.islice(loader, 19)) == passes[0][:19]  # by now the workers have fetched all 20
    assert steps(itertools.islice(loader, 20)) == passes[0]  # which never asks for a 21st
    assert steps(loader) == passes[1]
    assert steps(loader) == passes[2]
    assert loader.dataset.epoch == 3
    loader.dataset.set_epoch(1)
    assert steps(loader) + steps(loader) == passes[1] + passes[2]


@pytest.mark.parametrize("shuffle", [None, 1])
@apart
def test_whole_passes_follow_a_start_position(tmp_path, shuffle):
    from tests.adapters.torch.torch_recipes import dataset_of, loader_of, write

    position = list(dataset_of("stream", write(tmp_path), shuffle=shuffle))[17].position
    direct = dataset_of("stream", tmp_path, shuffle=shuffle, start=position)
    for batches in direct, loader_of("stream", tmp_path, 2, shuffle=shuffle, start=position):
        next(iter(batches))
        assert [len(batches) for _ in batches] == [2, 2]
        assert [(len(batches), len(steps(batches))) for _ in range(2)] == [(20, 20), (20, 20)]


@pytest.mark.parametrize(("workers", "persistent"), LOADERS)
@pytest.mark.parametrize("kind", ["stream", "files", "mix"])
@apart
def test_the_torchdata_recipe_resumes_exactly(tmp_path, kind, workers, persistent):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tests.adapters.torch.torch_recipes import assert_epochs, crashed_and_resumed, loader_of, recipe, run, write

    def job(name):
        loader = functools.partial(loader_of, kind, tmp_path, workers, persistent, StatefulDataLoader)
        return lambda model: recipe("train_with_torchdata")(model, loader(), 3, tmp_path / name)

    write(tmp_path)
    whole = run(job("whole"))
    assert_epochs([whole], 3)
    assert crashed_and_resumed(job("crashed"), 23) == whole


@pytest.mark.parametrize("kind", ["stream", "files"])
@apart
def test_a_state_at_either_end_of_a_pass(tmp_path, kind):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tests.adapters.torch.torch_recipes import loader_of, write

    write(tmp_path)
    loader, resumed = (loader_of(kind, tmp_path, 2, True, StatefulDataLoader) for _ in range(2))
    before, first = loader.state_dict(), []
    for batch in loader:
        first.append(batch["t"].tolist())
        last = loader.state_dict()
    after, second = loader.state_dict(), steps(loader)
    assert first != second
    for state, expected in (before, [first, second]), (last, [[], second]), (after, [second]):
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert [steps(resumed) for _ in expected] == expected


@pytest.mark.parametrize("index", [True, False])
@apart
def test_a_resume_decodes_little_of_what_was_done(tmp_path, index):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tfstream.adapters.torch import StreamDataset, TensorBatch, TFRecordDataset
    from tfstream.tfrecord.described import Typed

    tfstream.tfrecord.write(tmp_path / "a.tfrecord", {"t": np.arange(5000)})
    if not index:
        (tmp_path / "a.tfindex").unlink()
    with tfstream.Producer(tmp_path / "root", "s") as producer:
        producer.send_batch({"t": np.arange(5000)})

    def files():
        return StatefulDataLoader(TFRecordDataset(tmp_path / "a.tfrecord", schema=True, shuffle_queue_size=20), 100)

    def stream():
        return StatefulDataLoader(StreamDataset(tmp_path / "root", "s", batch_size=100, follow=False), None)

    for make in files, stream:
        loader, resumed = make(), make()
        batches = iter(loader)
        steps(itertools.islice(batches, 45))
        state, rest = loader.state_dict(), steps(batches)
        with (
            mock.patch.object(Typed, "decode", autospec=True, side_effect=Typed.decode) as decoded,
            mock.patch.object(TensorBatch, "of", side_effect=TensorBatch.of) as made,
        ):
            resumed.load_state_dict(state)
            assert steps(resumed) == rest
        assert 500 <= sum(len(call.args[1]) for call in decoded.call_args_list) + 100 * made.call_count < 800


@pytest.mark.parametrize(("workers", "persistent"), LOADERS)
@pytest.mark.parametrize("kind", ["stream", "files"])
@apart
def test_wrappers_have_epochs_and_resume(tmp_path, kind, workers, persistent):
    from torch.utils.data import ChainDataset, IterableDataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tests.adapters.torch.torch_recipes import BATCH, assert_epochs, dataset_of, write

    class Stateful(IterableDataset):
        def __init__(self, inner, passes=1):
            self.inner, self.passes = inner, passes

        def __iter__(self):
            for _ in range(self.passes):
                yield from self.inner

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    def make(wrap):
        size = None if kind == "stream" else BATCH
        return StatefulDataLoader(wrap(dataset_of(kind, tmp_path)), size, **options)

    write(tmp_path)
    options = {"num_workers": workers, "persistent_workers": persistent}
    for wrap in Stateful, lambda dataset: ChainDataset([dataset]):
        loader, resumed = make(wrap), make(wrap)
        first = steps(loader)
        between = loader.state_dict()
        batches = iter(loader)
        head = steps(itertools.islice(batches, 7))
        within, rest, third = loader.state_dict(), steps(batches), steps(loader)
        assert_epochs([first + head + rest + third], 3)
        resumed.load_state_dict(within)
        assert [steps(resumed), steps(resumed)] == [rest, third]
        if wrap is Stateful:
            resumed.load_state_dict(between)
            assert steps(resumed) == head + rest
    assert steps(make(functools.partial(Stateful, passes=2))) == first + head + rest


@apart
def test_workers_of_a_hidden_dataset_follow_set_epoch(tmp_path):
    from torch.utils.data import DataLoader, IterableDataset

    from tests.adapters.torch.torch_recipes import BATCH, assert_epochs, dataset_of, write

    dataset = dataset_of("files", write(tmp_path))

    class Hiding(IterableDataset):
        def __iter__(self):
            return iter(dataset)

    loader, seen = DataLoader(Hiding(), BATCH, num_workers=2, persistent_workers=True), []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        seen += steps(loader)
    assert_epochs([seen], 2)


@apart
def test_spawned_persistent_workers_follow_epochs_and_loaded_states(tmp_path):
    from torch.utils.data import DataLoader

    from tests.adapters.torch.torch_recipes import assert_epochs, dataset_of, write

    dataset = dataset_of("files", write(tmp_path))
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    head = steps(itertools.islice(loader, 5))
    dataset.load_state_dict(dataset.state_dict())
    assert_epochs([head + steps(loader) + steps(loader)], 2)


@pytest.mark.parametrize("workers", [0, 2])
@apart
def test_a_loader_state_with_no_state_of_the_dataset_is_resumed(tmp_path, workers):
    from torch.utils.data import ChainDataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tests.adapters.torch.torch_recipes import BATCH, dataset_of, write

    write(tmp_path)
    loader = StatefulDataLoader(ChainDataset([dataset_of("files", tmp_path)]), BATCH, num_workers=workers)
    batches = iter(loader)
    steps(itertools.islice(batches, 7))
    resumed = StatefulDataLoader(dataset_of("files", tmp_path), BATCH, num_workers=workers)
    resumed.load_state_dict({key: value for key, value in loader.state_dict().items() if "tfstream" not in key})
    assert steps(resumed) == steps(batches)


@apart
def test_states_that_cannot_be_resumed_exactly_are_refused(tmp_path):
    from torch.utils.data import DataLoader

    from tests.adapters.torch.torch_recipes import dataset_of, loader_of, write
    from tfstream.adapters.torch import TFRecordDataset

    files, stream = loader_of("files", write(tmp_path), 2), loader_of("stream", tmp_path)
    next(iter(files))
    next(iter(stream))
    other = loader_of("files", tmp_path)
    other.dataset.load_state_dict(files.dataset.state_dict())
    with pytest.raises(tfstream.RefusedError, match=r"of 2 workers .* set_epoch"):
        iter(other)
    other.dataset.set_epoch(other.dataset.epoch + 1)
    assert len(steps(other)) == 20
    fewer = TFRecordDataset(tmp_path / "part-0.tfrecord")
    fewer.load_state_dict(files.dataset.state_dict())
    with pytest.raises(tfstream.RefusedError, match="other files"):
        next(iter(fewer))
    fewer.load_state_dict(other.dataset.state_dict())  # of a finished pass
    assert (fewer.epoch, len(list(fewer))) == (2, 24)
    for dataset, state, message in [
        (files.dataset, stream.dataset.state_dict(), "not the state_dict"),
        (stream.dataset, files.dataset.state_dict(), "not the state_dict"),
        (dataset_of("stream", tmp_path, shuffle=2), stream.dataset.state_dict(), "shuffle"),
    ]:
        with pytest.raises(tfstream.RefusedError, match=message):
            dataset.load_state_dict(state)
    next(iter(DataLoader(stream.dataset, None, num_workers=2, in_order=False)))
    with pytest.raises(tfstream.RefusedError, match="in_order=True"):
        stream.dataset.state_dict()


@apart
def test_the_state_of_many_sources_is_exact_or_refused(tmp_path):
    from torch.utils.data import DataLoader

    from tfstream.adapters.torch import StreamDataset

    for name, start in ("a", 0), ("b", 40):
        with tfstream.Producer(tmp_path / name, "s") as producer:
            producer.send_batch({"t": np.arange(start, start + 40)})

    def resumed(workers, follow):
        loader, again = (
            DataLoader(
                StreamDataset([tmp_path / "a", tmp_path / "b"], "s", batch_size=4, follow=follow, timeout=60),
                None,
                num_workers=workers,
            )
            for _ in range(2)
        )
        head = steps(itertools.islice(loader, 13))
        again.dataset.load_state_dict(loader.dataset.state_dict())
        return sorted(t for step in head + steps(itertools.islice(again, 7)) for t in step)

    assert resumed(2, False) == resumed(0, True) == list(range(80))
    with pytest.raises(tfstream.RefusedError, match="many sources"):
        resumed(2, True)


@apart
def test_all_workers_keep_the_start_that_their_loop_began_with(tmp_path):
    """Once a stream is finished, a position holds only in its own epoch. Here that happens as the workers start."""
    from torch.utils.data import DataLoader

    from tests.adapters.torch.torch_recipes import dataset_of, write

    def finish_before_the_second_reads(worker):
        if worker == 1:
            wait_until((tmp_path / "begun").exists)
            assert tfstream_command("finish", tmp_path / "root", "s").returncode == 0

    live = functools.partial(dataset_of, "stream", write(tmp_path), follow=True, shuffle=None)
    dataset = live(start=list(itertools.islice(live(), 10))[-1].position)
    dataset.set_epoch(1)
    batches = iter(DataLoader(dataset, None, num_workers=2, worker_init_fn=finish_before_the_second_reads))
    head = steps(itertools.islice(batches, 1))
    (tmp_path / "begun").touch()
    assert [t for step in head + steps(batches) for t in step] == list(range(40, 80))


@apart
def test_a_loop_goes_on_after_an_error_in_a_transform(tmp_path):
    from tests.adapters.torch.torch_recipes import dataset_of, write

    samples = iter(dataset_of("files", write(tmp_path), shuffle_queue_size=None, transform=lambda s: 1 / int(s["t"])))
    with pytest.raises(ZeroDivisionError):
        next(samples)
    assert len(list(samples)) == 79


@apart
def test_a_rebuilt_batch_raises_for_what_it_lost(tmp_path):
    import torch
    from lightning.pytorch.plugins import DoublePrecision

    from tests.adapters.torch.torch_recipes import dataset_of, write

    batch = next(iter(dataset_of("stream", write(tmp_path))))
    for kept in batch, batch.copy(), copy.deepcopy(batch), batch.to(torch.device("cpu")):
        assert kept.position == batch.position is not None and kept.mask is None and kept.weights is None
    rebuilt = DoublePrecision().convert_input(batch).to(torch.device("cpu"))
    assert rebuilt["t"].tolist() == batch["t"].tolist()
    for name, cure in ("position", "state_dict"), ("offsets", "collate_fn"), ("mask", "b.mask"), ("weights", "column"):
        with pytest.raises(AttributeError, match=cure):
            getattr(rebuilt, name)


@apart
def test_a_replay_keeps_its_state_in_copies_and_in_loaders(tmp_path):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tests.adapters.torch.torch_recipes import write
    from tfstream.adapters.torch import ReplayDataset

    make = functools.partial(ReplayDataset, write(tmp_path) / "root", "s", batch_size=8)
    dataset = make(alpha=1.0)
    dataset.update_priorities(next(iter(dataset)).offsets, np.full(8, 50.0))
    dataset.beta, dataset.capacity = 0.9, 70
    copies = [pickle.loads(pickle.dumps(dataset)), copy.copy(dataset), copy.deepcopy(dataset)]
    expected = steps(itertools.islice(dataset, 3))
    for one in copies:
        assert (one.beta, one.capacity, steps(itertools.islice(one, 3))) == (0.9, 70, expected)

    for workers, persistent in LOADERS:
        loader, resumed = (
            StatefulDataLoader(make(seed=0), None, num_workers=workers, persistent_workers=persistent) for _ in "ab"
        )
        next(iter(loader))
        batches = iter(loader)
        steps(itertools.islice(batches, 5))
        resumed.load_state_dict(loader.state_dict())
        assert steps(itertools.islice(resumed, 5)) == steps(itertools.islice(batches, 5))

    dataset = make()
    batches = iter(DataLoader(dataset, None, num_workers=1))
    dataset.capacity = 2
    assert set(steps(itertools.islice(batches, 4))[-1]) <= {78, 79}  # the worker had drawn two before


@apart
def test_max_ratio_counts_over_the_loops_of_workers(tmp_path):
    from torch.utils.data import DataLoader

    from tests.adapters.torch.torch_recipes import write
    from tfstream.adapters.torch import ReplayDataset

    assert tfstream_command("finish", write(tmp_path) / "root", "s").returncode == 0
    loader = DataLoader(ReplayDataset(tmp_path / "root", "s", batch_size=8, max_ratio=1), None, num_workers=2)
    assert [len(steps(loader)) for _ in range(2)] == [10, 0]


@apart
def test_an_assignment_holds_or_is_refused(tmp_path):
    from tests.adapters.torch.torch_recipes import dataset_of, write
    from tfstream.adapters.torch import ReplayDataset, TFRecordDataset, TFRecordMapDataset

    files = dataset_of("files", write(tmp_path))
    files.transform, files.shuffle_queue_size = (lambda sample: int(sample["t"])), None
    assert list(files) == list(range(80))
    for dataset, name in [
        (files, "data_path"),
        (files, "seed"),
        (files, "epoch"),
        (dataset_of("mix", tmp_path), "splits"),
        (dataset_of("stream", tmp_path), "batch_size"),
        (ReplayDataset(tmp_path / "root", "s", batch_size=1), "alpha"),
        (TFRecordMapDataset(tmp_path / "part-0.tfrecord"), "transfrom"),
    ]:
        with pytest.raises(AttributeError, match=f"{name} cannot be set"):
            setattr(dataset, name, 1)

    class Own(TFRecordDataset):
        def __init__(self, path):
            self.data_path, self.epoch, self.label = path, 0, "mine"
            super().__init__(path)

        def set_epoch(self, epoch):
            self.epoch = epoch

    own = Own(tmp_path / "part-0.tfrecord")
    own.set_epoch(3)
    assert (own.label, own.epoch, len(list(own))) == ("mine", 3, 24)


@pytest.mark.parametrize("kind", ["stream", "files"])
@apart
def test_a_copy_starts_at_the_next_loop_and_has_its_own_epoch(tmp_path, kind):
    from tests.adapters.torch.torch_recipes import loader_of, write

    loader = loader_of(kind, write(tmp_path))
    steps(loader)
    steps(itertools.islice(loader, 7))
    dataset = loader.dataset
    state = dataset.state_dict()
    for make_copy in copy.copy, copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original)):
        other = make_copy(dataset)
        assert other.epoch == 1
        other.load_state_dict(state)
        other.set_epoch(5)
        assert dataset.state_dict() == state
    assert len(steps(loader)) == 20
