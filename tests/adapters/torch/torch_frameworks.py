"""A job of two ranks for torchrun. It runs each check, and writes what went wrong in it on any rank."""

import functools
import itertools
import json
import logging
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import ChainDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tfstream
from tests.adapters.torch.torch_recipes import (
    BATCH,
    COUNT,
    KINDS,
    Recorder,
    assert_epochs,
    crashed_and_resumed,
    dataset_of,
    loader_of,
    recipe,
    run,
)
from tests.support import wait_until
from tfstream.adapters.torch import MixDataset, ReplayDataset, TFRecordDataset, TFRecordMapDataset, processes
from tfstream.adapters.torch.frameworks import DispatchCheck, FrameworkContext

LOADERS = [{}, {"workers": 2}, {"workers": 2, "persistent": True}]
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu", "devices": 2}
_names = itertools.count()


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def samples(steps):
    return sorted(t for rank in gathered(steps) for batch in rank for t in batch)


def accelerator(**options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


def with_lightning(folder, make_loader, epochs=3, **options):
    """A job that can be started many times, with one folder for its checkpoints."""
    checkpoints = folder / f"lightning-{next(_names)}"
    return lambda model: recipe("train_with_lightning")(model, make_loader(), epochs, checkpoints, **QUIET, **options)


def with_accelerate(folder, make_loader, **options):
    checkpoints = folder / f"accelerate-{next(_names)}"

    def train(model):
        dist.barrier()
        recipe("train_with_accelerate")(accelerator(**options), model, make_loader(), 3, checkpoints)

    return train


def lightning_takes_a_stream_that_was_made_before_the_ranks(folder):
    assert not dist.is_initialized()
    steps = run(with_lightning(folder, lambda: loader_of("stream", folder)))
    assert_epochs(gathered(steps), 3)


def lightning_resumes_exactly(folder):
    for number, (kind, options) in enumerate([*itertools.product(KINDS[:2], LOADERS), ("mix", {}), ("selected", {})]):
        make = StatefulDataLoader if number % 2 else DataLoader
        loader = functools.partial(loader_of, kind, folder, make=make, **options)
        if not options.get("persistent"):  # persistent workers must give the same steps
            whole = run(with_lightning(folder, loader))
            assert_epochs(gathered(whole), 3)
        assert crashed_and_resumed(with_lightning(folder, loader), 15) == whole, (kind, options)


def lightning_resumes_at_the_edges_of_an_epoch(folder):
    for kind in "stream", "files":
        loader = functools.partial(loader_of, kind, folder)
        whole = run(with_lightning(folder, loader, epochs=4))
        for saved in 9, 21, 30:  # the last step but one, the first, and the last
            assert crashed_and_resumed(with_lightning(folder, loader, epochs=4), saved) == whole, (kind, saved)

        module = recipe("train_with_lightning").__globals__["Module"]
        first, second = Recorder(), Recorder()
        trainer = lightning.Trainer(max_epochs=2, logger=False, default_root_dir=folder / kind, **QUIET)
        trainer.fit(module(first), loader())
        saved = trainer.checkpoint_callback.best_model_path  # of an epoch's end, so no loader is given its state
        trainer = lightning.Trainer(max_epochs=4, logger=False, enable_checkpointing=False, **QUIET)
        trainer.fit(module(second), loader(), ckpt_path=saved)
        assert first.seen + second.seen == whole, kind

        for stop in 7, 10:
            first, second = Recorder(), Recorder()
            trainer = lightning.Trainer(max_steps=stop, logger=False, enable_checkpointing=False, **QUIET)
            trainer.fit(module(first), loader())
            trainer.save_checkpoint(saved)
            trainer = lightning.Trainer(max_steps=25, logger=False, enable_checkpointing=False, **QUIET)
            trainer.fit(module(second), loader(), ckpt_path=saved)
            assert first.seen + second.seen == whole[:25], (kind, stop)


def lightning_reads_whole_passes_after_a_start_position(folder):
    position = list(dataset_of("stream", folder))[6].position
    steps = run(with_lightning(folder, lambda: loader_of("stream", folder, start=position)))
    assert len(samples(steps[:3])) == COUNT * 3 // 10
    assert_epochs(gathered(steps[3:]), 2)


def lightning_moves_on_when_it_cuts_epochs_short(folder):
    short = functools.partial(with_lightning, folder, lambda: loader_of("files", folder), limit_train_batches=3)
    steps = run(short())
    assert len(steps) == 9 and steps[:3] != steps[3:6] != steps[6:]
    assert crashed_and_resumed(short(), 3) == steps
    live = functools.partial(loader_of, "stream", folder, 2, follow=True, shuffle=None)
    assert samples(run(with_lightning(folder, live, limit_train_batches=2))) == list(range(6 * 2 * BATCH))
    resumed = crashed_and_resumed(with_lightning(folder, live, limit_train_batches=3), 3)
    assert samples(resumed) == list(range(9 * 2 * BATCH))


def lightning_validates_on_all_samples_after_its_sanity_check(folder):
    validated = []

    class Validating(recipe("train_with_lightning").__globals__["Module"]):
        def train_dataloader(self):  # where Lightning has patched DataLoader in its own way
            return loader_of("files", folder)

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                validated.append(batch["t"].tolist())

    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **QUIET)
    model = Recorder()
    trainer.fit(Validating(model), val_dataloaders=loader_of("stream", folder, 2))
    assert_epochs(gathered(model.seen), 2)
    assert_epochs(gathered(validated), 2)


def lightning_validates_on_equally_many_batches_of_files(folder):
    class Validating(lightning.LightningModule):
        def validation_step(self, batch):
            steps.append(batch["t"].tolist())

        def predict_step(self, batch):
            return batch["t"].tolist()

    steps = []
    loader = DataLoader(TFRecordDataset(folder / "uneven-49", schema=True), BATCH)
    trainer = lightning.Trainer(logger=False, **QUIET)
    trainer.validate(Validating(), loader, verbose=False)
    assert gathered(len(steps)) == [7, 7]
    assert set(samples(steps)) == set(range(49)) and len(samples(steps)) == 50
    assert samples(trainer.predict(Validating(), loader)) == list(range(49))


def accelerate_skips_once_after_a_loaded_state(folder):
    for dispatch, kind in itertools.product([None, False], KINDS[:2]):
        jobs, loaders = [accelerator(dispatch_batches=dispatch) for _ in range(2)], []
        for job in jobs:
            loader = loader_of(kind, folder)
            job.register_for_checkpointing(loader.dataset)
            loaders.append(job.prepare(loader))
        steps = []
        for batch in itertools.chain(*[loaders[0]] * 3):
            steps.append(batch["t"].tolist())
            if len(steps) == 13:
                jobs[0].save_state(folder / "skipping")
                dist.barrier()
        jobs[1].load_state(folder / "skipping")
        rest = itertools.chain(jobs[1].skip_first_batches(loaders[1], 3), loaders[1])
        assert [batch["t"].tolist() for batch in rest] == steps[13:], (dispatch, kind)
        dist.barrier()


def a_rank_that_waits_alone_for_a_dataset_says_so(folder):
    said = folder / "said"
    with (
        mock.patch.object(processes, "_QUIET_SECONDS", 0.1),
        mock.patch.object(processes.log, "warning", lambda text, rank: said.write_text(text % rank)),
    ):
        if dist.get_rank() == 0:  # a receiver waits on every backend
            wait_until(said.exists)
        dataset_of("stream", folder)
    dist.barrier()
    assert "main_process_first" in said.read_text()


def accelerate_gives_each_sample_once(folder):
    for dispatch, kind, options in itertools.product([None, False], KINDS, LOADERS):
        loader = accelerator(dispatch_batches=dispatch).prepare(loader_of(kind, folder, **options))
        promised = len(loader) if kind == "stream" else 10
        assert_epochs(gathered([batch["t"].tolist() for _ in range(2) for batch in loader]), 2)
        assert promised == COUNT // BATCH // 2


def accelerate_resumes_exactly(folder):
    for number, (dispatch, kind) in enumerate(itertools.product([None, False], KINDS)):
        for options, saved in [(LOADERS[0], 19), (LOADERS[1 + number % 2], 13)][: 1 if kind == "mix" else 2]:
            loader = functools.partial(loader_of, kind, folder, **options)
            whole = run(with_accelerate(folder, loader, dispatch_batches=dispatch))
            assert_epochs(gathered(whole), 3)
            resumed = crashed_and_resumed(with_accelerate(folder, loader, dispatch_batches=dispatch), saved)
            assert resumed == whole, (dispatch, kind, options)


def accelerate_resumes_its_stateful_loader_or_refuses_it(folder):
    for kind, workers, saved in ("stream", 2, 13), ("files", 0, 13), ("files", 2, 20):
        jobs = [accelerator(dispatch_batches=False, use_stateful_dataloader=True) for _ in range(2)]
        first, second = (job.prepare(loader_of(kind, folder, workers)) for job in jobs)
        steps = []
        for batch in itertools.chain(first, first, first):
            steps.append(batch["t"].tolist())
            if len(steps) == saved:
                jobs[0].save_state(folder / "stateful")
                dist.barrier()
        jobs[1].load_state(folder / "stateful")
        assert [batch["t"].tolist() for _ in range(saved // 10, 3) for batch in second] == steps[saved:]
        dist.barrier()
    with pytest.raises(tfstream.RefusedError, match="register_for_checkpointing"):
        accelerator(use_stateful_dataloader=True).prepare(loader_of("stream", folder))


def accelerate_keeps_a_start_position_and_a_chosen_epoch(folder):
    dataset = dataset_of("stream", folder)
    dataset.set_epoch(5)
    batches = list(dataset)
    steps = [batch["t"].tolist() for batch in batches]
    for dispatch in None, False:
        loader = accelerator(dispatch_batches=dispatch).prepare(loader_of("stream", folder, start=batches[6].position))
        assert [batch["t"].tolist() for batch in loader] == steps[7:]
        assert [batch["t"].tolist() for batch in loader] != steps
        loader = accelerator(dispatch_batches=dispatch).prepare(loader_of("stream", folder))
        loader.set_epoch(5)
        assert [batch["t"].tolist() for batch in loader] == steps


def accelerate_loses_nothing_to_short_batches(folder):
    for count, dispatch in itertools.product([50, 51], [None, False]):
        dataset = TFRecordDataset(folder / f"uneven-{count}", schema=True, shuffle_queue_size=5)
        job = accelerator(dispatch_batches=dispatch)
        loader = job.prepare(DataLoader(dataset, BATCH, num_workers=3))
        seen = [t for batch in loader for t in job.gather(batch["t"]).tolist()]
        assert set(seen) == set(range(count)) and len(seen) == count + count % 2, (count, dispatch, seen)


def accelerate_splits_wrappers_replays_and_maps_once(folder):
    for dispatch in None, False:
        job = accelerator(dispatch_batches=dispatch)
        for kind, size, workers in ("stream", None, 0), ("files", BATCH, 2):
            loader = job.prepare(DataLoader(ChainDataset([dataset_of(kind, folder)]), size, num_workers=workers))
            assert_epochs(gathered([batch["t"].tolist() for _ in range(2) for batch in loader]), 2)
        replay = ReplayDataset(folder / "root", "s", batch_size=16, seed=0, max_ratio=1, timeout=60)
        draws = [tuple(batch["t"].tolist()) for batch in itertools.islice(job.prepare(DataLoader(replay, None)), 1)]
        assert len({draw for rank in gathered(draws) for draw in rank}) == 2
        mix = MixDataset(*(ReplayDataset(folder / "root", "s", batch_size=8, seed=seed) for seed in (0, 1)))
        assert len(set(gathered(tuple(next(iter(job.prepare(DataLoader(mix, None))))["t"].tolist())))) == 2
    indexed = TFRecordMapDataset(folder / "part-*.tfrecord", schema=True)
    loader = accelerator().prepare(DataLoader(indexed, BATCH, shuffle=True))
    assert_epochs(gathered([batch["t"].tolist() for _ in range(2) for batch in loader]), 2)


def a_batch_that_accelerate_rebuilt_says_so(folder):
    batch = next(iter(accelerator().prepare(loader_of("stream", folder))))
    with pytest.raises(AttributeError, match="state_dict"):
        _ = batch.position
    batch = next(iter(accelerator(dispatch_batches=False).prepare(loader_of("stream", folder))))
    assert batch.position["done"] == 2 * BATCH and batch.offsets.tolist() == batch["t"].tolist()
    replay = ReplayDataset(folder / "root", "s", batch_size=BATCH)
    loader = DataLoader(replay, None, collate_fn=lambda b: {**b, "offsets": b.offsets})
    batch = next(iter(accelerator().prepare(loader)))
    assert batch["offsets"].tolist() == batch["t"].tolist()


def batches_that_accelerate_cannot_send_are_refused(folder):
    """Only rank 0 reads, so only it raises. The launcher would then end the others."""
    named = dataset_of("files", folder, transform=lambda sample: {**sample, "name": "text"})
    loader = accelerator().prepare(DataLoader(named, BATCH))
    if dist.get_rank() == 0:
        with pytest.raises(tfstream.RefusedError, match=r"only tensors.*dispatch_batches=False"):
            next(iter(loader))
    dispatch = DispatchCheck(FrameworkContext(prepared=loader))
    for rows in 4, 4, 4, 3:
        dispatch.check({"t": torch.zeros(rows)})
    with pytest.raises(tfstream.RefusedError, match=r"short batch.*dispatch_batches=False"):
        dispatch.check({"t": torch.zeros(4)})


def a_loader_that_is_not_prepared_splits_by_itself(folder):
    prepared = accelerator().prepare(loader_of("files", folder))
    for _ in itertools.islice(prepared, 1):
        for kind in KINDS:
            loader = loader_of(kind, folder, 2)
            if dist.get_rank() == 0:
                next(iter(loader))
            assert_epochs(gathered([batch["t"].tolist() for _ in range(2) for batch in loader]), 2)


def ddp_gets_equally_many_batches_of_files(folder):
    for count, workers, repeats in (49, 0, 1), (51, 0, 0), (49, 2, 1):
        dataset = TFRecordDataset(folder / f"uneven-{count}", schema=True, shuffle_queue_size=5)
        loader = DataLoader(dataset, BATCH, num_workers=workers)
        steps = [batch["t"].tolist() for batch in loader]
        assert len(set(gathered(len(steps)))) == 1
        assert set(samples(steps)) == set(range(count)) and len(samples(steps)) == count + repeats
        with torch.no_grad():
            assert samples([batch["t"].tolist() for batch in loader]) == list(range(count))
    exact = TFRecordDataset(folder / "uneven-49", schema=True, drop_last=False)
    assert samples([batch["t"].tolist() for batch in DataLoader(exact, BATCH)]) == list(range(49))


def ranks_resume_unseeded_files_from_the_state_of_rank_0(folder):
    torch.manual_seed(dist.get_rank())
    for stop in 3, 12, 13:

        def loader():
            dataset = TFRecordDataset(folder / "uneven-51", schema=True, shuffle_queue_size=5)
            return DataLoader(dataset, 2, num_workers=2)

        first, second = loader(), loader()
        steps = [batch["t"].tolist() for batch in itertools.islice(first, stop)]
        second.dataset.load_state_dict(gathered(first.dataset.state_dict())[0])
        steps += [batch["t"].tolist() for batch in second]
        assert len(set(gathered(len(steps)))) == 1
        assert set(samples(steps)) == set(range(51)) and len(samples(steps)) <= 52


def one_rank_commits_for_all_only_if_they_train(folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for name, done in ("training", 3 * 2 * BATCH), ("inference", 0), ("independent", 0):
        dataset = dataset_of("stream", folder, name=name)
        with torch.set_grad_enabled(name != "inference"):
            for batch in itertools.islice(DataLoader(dataset, None), 3):
                if name == "training":
                    model(torch.ones(1)).backward()
                if dist.get_rank() == 0:
                    dataset.commit(batch.position)
        dist.barrier()
        rest = dataset_of("stream", folder, name=name, start="committed")
        assert len(samples([batch["t"].tolist() for batch in rest])) == COUNT - done


def ranks_agree_on_conditions_annotations_and_gaps(folder):
    loader = functools.partial(loader_of, "selected", folder)
    whole = run(with_accelerate(folder, loader, dispatch_batches=False))
    assert_epochs(gathered(whole), 3)
    assert crashed_and_resumed(with_accelerate(folder, loader, dispatch_batches=False), 13) == whole

    dataset = dataset_of("selected", folder, where=None, shuffle=None)
    assert len(dataset) == len([dist.all_reduce(torch.ones(1)) for _ in dataset]) == (2 * COUNT - 2) // (2 * BATCH)
    steps = []
    for batch in DataLoader(dataset, None):
        steps.append(batch.offsets.tolist())
        dataset.where = "episode.good"
    assert samples(steps) == [*range(2 * BATCH), *range(2 * BATCH, 2 * COUNT - 2 * BATCH, 2)]


def main(folder, names):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for name in names:
        failure = None
        try:
            globals()[name](folder)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
            traceback.print_exc()
        (folder / f"{name}.{dist.get_rank()}.json").write_text(json.dumps(failure))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
