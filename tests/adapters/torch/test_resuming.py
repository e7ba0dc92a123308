"""Resuming in one process: over a stream that has grown, through wrappers, and by the frameworks' own recipes."""

import functools
import itertools
import subprocess
import sys

import numpy as np
import pytest

import tfstream
from tests.adapters.torch.test_epochs import steps
from tests.adapters.torch.torch_process import apart

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def flat(batches):
    return [t for batch in batches for t in batch]


@pytest.mark.parametrize("saved", [7, 20])
@apart
def test_only_the_resumed_pass_keeps_its_range(tmp_path, saved):
    from tests.adapters.torch.torch_recipes import loader_of, write

    loader = loader_of("stream", write(tmp_path))
    head = steps(itertools.islice(loader, saved))
    with tfstream.Producer(tmp_path / "root", "s") as producer:
        producer.send_batch({"t": np.arange(80, 120)})
    resumed = loader_of("stream", tmp_path)
    resumed.load_state_dict(loader.state_dict())
    assert len(resumed) == 20 - saved
    assert sorted(flat(head + steps(resumed))) == list(range(80))
    assert len(resumed) == 30
    assert sorted(flat(steps(resumed))) == list(range(120))


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("kind", ["stream", "files"])
@apart
def test_lightning_resumes_wrappers_exactly(tmp_path, kind, stateful):
    from torch.utils.data import ChainDataset, DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tests.adapters.torch import torch_recipes as recipes

    def subclassed(dataset):
        base = type(dataset)
        dataset.__class__ = type("Own", (base,), {"__iter__": lambda self: map(dict, base.__iter__(self))})
        return dataset

    def job(wrap, workers, dataset_options=(), **options):
        folder = tmp_path / f"checkpoints-{next(numbers)}"

        def train(model):
            dataset = wrap(recipes.dataset_of(kind, tmp_path, **dict(dataset_options)))
            make = StatefulDataLoader if stateful else DataLoader
            loader = make(dataset, None if kind == "stream" else recipes.BATCH, num_workers=workers)
            recipes.recipe("train_with_lightning")(model, loader, 3, folder, **QUIET, **options)

        return train

    def chained(dataset):
        return ChainDataset([dataset])

    numbers = itertools.count()
    recipes.write(tmp_path)
    wholes = {workers: recipes.run(job(recipes.Passing, workers)) for workers in (0, 2)}
    for wrap, workers in (recipes.Passing, 0), (recipes.Passing, 2), (subclassed, 0), (chained, 0):
        whole = wholes[workers]
        recipes.assert_epochs([whole], 3)
        for saved in [27] if workers else [27, 39]:
            assert recipes.crashed_and_resumed(job(wrap, workers), saved) == whole, (wrap, workers, saved)
    live = {"follow": True, "shuffle": None} if kind == "stream" else {}
    short = functools.partial(job, workers=0, dataset_options=live, limit_train_batches=6)
    whole = recipes.run(short(chained))
    for wrap, saved in itertools.product([recipes.Passing, chained], [6, 9]):
        assert recipes.crashed_and_resumed(short(wrap), saved) == whole, (wrap, saved)


@apart
def test_a_live_stream_goes_on_when_lightning_reloads_or_resumes(tmp_path):
    import lightning

    from tests.adapters.torch.torch_recipes import Recorder, loader_of, recipe, write

    class Reloading(recipe("train_with_lightning").__globals__["Module"]):
        def train_dataloader(self):
            return loader_of("stream", tmp_path, follow=True, shuffle=None)

    write(tmp_path)
    for reload in 1, 0:
        options = {"limit_train_batches": 3, "reload_dataloaders_every_n_epochs": reload, "logger": False, **QUIET}
        first, second = Recorder(), Recorder()
        trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path / str(reload), **options)
        trainer.fit(Reloading(first))
        saved = trainer.checkpoint_callback.best_model_path  # of an epoch's end
        lightning.Trainer(max_epochs=5, enable_checkpointing=False, **options).fit(Reloading(second), ckpt_path=saved)
        assert flat(first.seen + second.seen) == list(range(60)), reload


@apart
def test_lightning_skips_nothing_of_a_stream_that_grew_after_an_epoch(tmp_path):
    from tests.adapters.torch.torch_recipes import loader_of, recipe, run, write

    def train(model):
        recipe("train_with_lightning")(model, loader_of("stream", tmp_path), 5, tmp_path / "saved", **QUIET)

    write(tmp_path)
    run(train, 61)
    with tfstream.Producer(tmp_path / "root", "s") as producer:
        producer.send_batch({"t": np.arange(80, 120)})
    assert sorted(flat(run(train))) == list(range(120))


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize("kind", ["stream", "files"])
@apart
def test_skip_first_batches_skips_once_or_is_refused(tmp_path, kind, prepare):
    from accelerate import Accelerator, skip_first_batches

    from tests.adapters.torch.torch_recipes import loader_of, write

    def make(**options):
        loader = loader_of(kind, tmp_path, **options)
        return loader.dataset, Accelerator(cpu=True).prepare(loader) if prepare else loader

    write(tmp_path)
    dataset, loader = make()
    steps(loader)
    batches = iter(loader)
    steps(itertools.islice(batches, 7))
    state, rest, third = dataset.state_dict(), steps(batches), steps(loader)

    dataset, loader = make()
    dataset.load_state_dict(state)
    assert [steps(skip_first_batches(loader, 7)), steps(loader)] == [rest, third]

    dataset, loader = make()
    with pytest.raises(tfstream.RefusedError, match=r"set_epoch.*register_for_checkpointing"):
        steps(skip_first_batches(loader, 7))
    dataset.set_epoch(1)
    assert [steps(skip_first_batches(loader, 7)), steps(loader)] == [rest, third]

    _, loader = make(**{"shuffle" if kind == "stream" else "shuffle_queue_size": None})
    assert flat(steps(skip_first_batches(loader, 7))) == list(range(28, 80))
    if kind == "files":
        dataset, loader = make(seed=None)
        dataset.set_epoch(1)
        with pytest.raises(tfstream.RefusedError, match="a seed"):
            steps(skip_first_batches(loader, 7))


@pytest.mark.parametrize(("size", "workers"), [(3, 0), (3, 2), (None, 0)])
@apart
def test_a_wrapper_that_splits_batches_repeats_the_open_one(tmp_path, size, workers):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tests.adapters.torch.torch_recipes import BATCH, Passing, dataset_of, write

    class Samples(Passing):
        def __iter__(self):
            return ({"t": t} for batch in self.inner for t in batch["t"])

    write(tmp_path)
    for make, saved in itertools.product([StatefulDataLoader, DataLoader], [2, 9]):
        loader, resumed = (make(Samples(dataset_of("stream", tmp_path)), size, num_workers=workers) for _ in "ab")
        head = steps(itertools.islice(loader, saved))
        resumed.load_state_dict(loader.state_dict())
        seen = np.hstack(head + steps(resumed)).tolist()
        assert set(seen) == set(range(80)) and len(seen) <= 80 + BATCH * max(workers, 1), (make, saved)
    if workers:
        with pytest.raises(tfstream.RefusedError, match="StatefulDataLoader"):
            loader.dataset.state_dict()


@apart
def test_a_wrapper_with_no_state_drops_batches_only_of_the_saved_epoch(tmp_path):
    from torch.utils.data import ChainDataset, DataLoader

    from tests.adapters.torch.torch_recipes import dataset_of, write

    loader = DataLoader(ChainDataset([dataset_of("stream", write(tmp_path))]), None)
    steps(itertools.islice(loader, 7))
    state = loader.state_dict()
    for epoch, count in (0, 13), (1, 20):
        loader.load_state_dict(state)
        loader.dataset.datasets[0].set_epoch(epoch)
        assert len(steps(loader)) == count


@pytest.mark.parametrize("workers", [0, 2])
@apart
def test_torchdata_resumes_a_subclass_whose_state_has_its_own_format(tmp_path, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tests.adapters.torch.torch_recipes import BATCH, write
    from tfstream.adapters.torch import TFRecordDataset

    class Nesting(TFRecordDataset):
        def __iter__(self):
            return map(dict, super().__iter__())

        def state_dict(self):
            return {"base": super().state_dict()}

        def load_state_dict(self, state):
            super().load_state_dict(state["base"])

    def make():
        dataset = Nesting(tmp_path / "part-*.tfrecord", schema=True, shuffle_queue_size=6, seed=1)
        return StatefulDataLoader(dataset, BATCH, num_workers=workers)

    write(tmp_path)
    loader, resumed = make(), make()
    batches = iter(loader)
    steps(itertools.islice(batches, 7))
    resumed.load_state_dict(loader.state_dict())
    assert steps(resumed) == steps(batches)


FIRST_IMPORT_IN_A_HOOK = """
import inspect, sys, lightning
from torch.utils.data import DataLoader

arguments = inspect.getfullargspec(DataLoader.__init__).args

def loader():
    from tfstream.adapters.torch import TFRecordDataset
    return DataLoader(TFRecordDataset(sys.argv[1]))

class Module(lightning.LightningModule):
    def predict_dataloader(self):
        return loader()

    def predict_step(self, batch):
        pass

lightning.Trainer(logger=False, accelerator="cpu", enable_progress_bar=False).predict(Module())
assert loader().state_dict()["epoch"] == 0
assert inspect.getfullargspec(DataLoader.__init__).args == arguments
"""


def test_the_adapter_may_first_be_imported_in_a_hook_of_lightning(tmp_path):
    tfstream.tfrecord.write(tmp_path / "a.tfrecord", {"t": np.arange(2)})
    subprocess.run([sys.executable, "-c", FIRST_IMPORT_IN_A_HOOK, tmp_path / "a.tfrecord"], check=True, timeout=240)
