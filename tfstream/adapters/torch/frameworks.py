"""What Accelerate and Lightning are doing with a dataset.

Neither tells a dataset that it splits its samples, reads ahead of the training step, or has begun an epoch. So
this looks for their objects among the callers. It imports neither, and a program that merely has them loaded is
not affected.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from tfstream.errors import BadArgument

_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
# Lightning handles loaders in these modules. From any other, it is calling a hook of the user's.
_LIGHTNING_LOADING = (".data", ".combined_loader", ".fit_loop", ".evaluation_loop", ".prediction_loop")
_WITHOUT_DISPATCH = "Make the Accelerator with dataloader_config=DataLoaderConfiguration(dispatch_batches=False)"


@dataclass
class Callers:
    """The frameworks' objects that are calling right now."""

    prepared: Any = None  # the loader that Accelerate's `prepare` returned
    shard: Any = None  # Accelerate's wrapper that keeps one rank's part of a dataset
    starts_loop: bool = False  # whether the prepared loader's `__iter__` is among them
    trainer: Any = None  # Lightning's
    fetcher: Any = None  # what Lightning takes batches through

    @property
    def dispatches(self) -> bool:
        """Whether Accelerate reads on rank 0 alone, and sends each other rank a slice."""
        return any(kind.__name__ == "DataLoaderDispatcher" for kind in type(self.prepared).__mro__)

    @property
    def slices(self) -> bool:
        """Whether it does so for more than one rank."""
        return self.dispatches and _processes() > 1

    @property
    def batches_per_step(self) -> int:
        """How many batches Accelerate takes from the loader for one step."""
        prepared = self.prepared
        if not self.dispatches or prepared.split_batches or getattr(prepared, "submesh_tp", None):
            return 1
        return _processes()

    @property
    def training_epoch(self) -> int | None:
        """Lightning's epoch, if it is asking for batches to train on."""
        if self.trainer is None or not self.trainer.training:
            return None
        # This is the number that it gives samplers. `current_epoch` is one behind when a resume opens the loader.
        return int(self.trainer.fit_loop.epoch_progress.current.processed)

    @property
    def evaluates(self) -> bool:
        """Whether Lightning is asking for batches to validate or test on."""
        return self.trainer is not None and not self.trainer.training and not self.trainer.predicting

    def withheld_state(self, loader: Any) -> Any:
        """A loader's state in the checkpoint that Lightning is resuming. After an epoch's end it loads none."""
        fit_loop = None if self.training_epoch is None else self.trainer.fit_loop
        # Lightning has no public way to these states.
        states = getattr(fit_loop, "_combined_loader_states_to_load", None)
        if fit_loop is None or not states or not getattr(fit_loop, "is_resuming", False):
            return None
        stateful = [one for one in fit_loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
        return next((state for one, state in zip(stateful, states, strict=False) if one is loader), None)

    def lookahead(self) -> int:
        """How many batches the framework holds back from the step. Lightning has decided once it takes a batch."""
        if self.prepared is not None:
            return 0 if type(self.prepared).__name__ == "SkipDataLoader" else self.batches_per_step
        return getattr(self.fetcher, "prefetch_batches", 0) if getattr(self.fetcher, "length", 0) is None else 0

    def ranks_for(self, dataset: Any, plain: bool) -> tuple[int, int] | None:
        """The rank and world size that a dataset must read for, so that it is split once. None outside Accelerate.

        Accelerate's shard has every rank read everything, and fails on whole batches. So where it holds a `plain`
        dataset of ours and nothing else, the dataset takes its job over, and the shard lets all samples pass.
        """
        if self.dispatches:
            return 0, 1
        shard: Any = getattr(self.prepared, "dataset", None) if self.shard is None else self.shard
        if not _is_shard(shard):
            return None
        if not plain or shard.dataset is not dataset:
            shard.batch_size = shard.batch_size or 1
            return 0, 1
        ranks: tuple[int, int] = vars(shard).setdefault("_tfstream_ranks", (shard.process_index, shard.num_processes))
        shard.process_index = 0
        shard.num_processes = 1
        shard.batch_size = 1
        shard.total_dataset_length = 0  # or `gather_for_metrics` would cut the last batch by one rank's count
        return ranks

    def check_loader_state(self) -> None:
        """Refuses to give Accelerate a loader's state that it would save wrongly."""
        if self.slices and self.prepared.use_stateful_dataloader:
            raise BadArgument(
                "with use_stateful_dataloader=True, every rank writes its loader's state to the same file, but only "
                f"rank 0 reads, so a resume could start over. {_WITHOUT_DISPATCH}, or leave that option out and "
                "call accelerator.register_for_checkpointing(dataset)"
            )


def callers() -> Callers:
    found = Callers()
    in_hook = None
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module == "accelerate.data_loader" and found.prepared is None:
            owner = frame.f_locals.get("self")
            if _is_shard(owner):
                found.shard = owner
            elif "use_stateful_dataloader" in getattr(owner, "__dict__", ()):
                found.prepared = owner
        if module == "accelerate.data_loader" and frame.f_code.co_name == "__iter__":
            found.starts_loop = True
        if module.startswith(_LIGHTNING) and found.trainer is None:
            in_hook = not module.endswith(_LIGHTNING_LOADING) if in_hook is None else in_hook
            if not in_hook and module.endswith(".fetchers"):
                found.fetcher = frame.f_locals.get("self")
            elif not in_hook and module.endswith("_loop"):
                found.trainer = getattr(frame.f_locals.get("self"), "trainer", None)
        frame = frame.f_back
    return found


def unsharded(dataset: Any) -> Any:
    """The dataset that was given to Accelerate."""
    return dataset.dataset if _is_shard(dataset) else dataset


def datasets_in(dataset: Any) -> Iterator[Any]:
    """An iterable dataset, and those that it holds at any depth: as attributes, or in lists, tuples and dicts."""
    found = [dataset] if isinstance(dataset, IterableDataset) else []
    for holder in found:
        yield holder
        for value in list(getattr(holder, "__dict__", {}).values()):
            items = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
            if isinstance(next(iter(items), None), Dataset):  # spares a long list of something else
                found += [one for one in items if isinstance(one, IterableDataset) and id(one) not in map(id, found)]


class DispatchCheck:
    """Refuses batches that Accelerate's dispatcher cannot send, or would drop samples from."""

    def __init__(self, found: Callers) -> None:
        self._per_step = found.batches_per_step
        self._processes = _processes()
        self._batches = 0
        self._rows = 0

    def check(self, batch: Any) -> None:
        from accelerate.utils import find_batch_size, recursively_apply  # type: ignore[import-untyped]

        if self._batches % self._per_step == 0 and self._rows % self._processes:
            raise BadArgument(
                f"a short batch in the middle of the pass left Accelerate a step that it cannot divide among "
                f"{self._processes} ranks, and it would drop the rest. {_WITHOUT_DISPATCH}"
            )
        if not self._batches:
            try:
                recursively_apply(id, batch, error_on_other_type=True)
            except TypeError:
                raise BadArgument(
                    "Accelerate can send other ranks only tensors, and this batch also has strings or fields with a "
                    f"varying axis. {_WITHOUT_DISPATCH}, or leave those fields out"
                ) from None
        self._batches += 1
        self._rows += find_batch_size(batch)


def _processes() -> int:
    from accelerate import PartialState  # type: ignore[import-untyped]

    return int(PartialState().num_processes)


def _is_shard(value: Any) -> bool:
    return type(value).__name__ == "IterableDatasetShard" and type(value).__module__ == "accelerate.data_loader"
