"""Finds out what Accelerate or Lightning is doing with a dataset, by looking for their objects on the call stack.

Neither framework tells a dataset that it splits its samples, reads ahead of the training step, or has begun an
epoch. This module imports neither until it is found among the callers, so other programs are not affected.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from tfstream.errors import BadArgument

_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
# Lightning handles loaders in these modules. If its innermost frame is in another, it is calling a user's hook.
_LIGHTNING_LOADING = (".data", ".combined_loader", ".fit_loop", ".evaluation_loop", ".prediction_loop")
_WITHOUT_DISPATCH = "Make the Accelerator with dataloader_config=DataLoaderConfiguration(dispatch_batches=False)"


@dataclass
class FrameworkContext:
    """The frameworks' objects on the call stack. Each is None if it is absent."""

    prepared: Any = None  # the loader that Accelerate's `prepare` returned
    shard: Any = None  # Accelerate's wrapper that keeps one rank's part of a dataset
    accelerate_starts_loop: bool = False  # the prepared loader's `__iter__` is on the stack
    trainer: Any = None  # Lightning's Trainer
    fetcher: Any = None  # the iterator through which Lightning takes batches

    @property
    def dispatches(self) -> bool:
        """Whether Accelerate reads on rank 0 alone, and sends each other rank a slice."""
        return any(kind.__name__ == "DataLoaderDispatcher" for kind in type(self.prepared).__mro__)

    @property
    def dispatches_to_ranks(self) -> bool:
        return self.dispatches and _process_count() > 1

    @property
    def batches_per_step(self) -> int:
        """How many batches Accelerate takes from the loader for one step."""
        prepared = self.prepared
        if not self.dispatches or prepared.split_batches or getattr(prepared, "submesh_tp", None):
            return 1
        return _process_count()

    @property
    def training_epoch(self) -> int | None:
        """Lightning's epoch, if it is asking for batches to train on."""
        if self.trainer is None or not self.trainer.training:
            return None
        # Lightning gives samplers this number. `current_epoch` is one behind when a resume opens the loader.
        return int(self.trainer.fit_loop.epoch_progress.current.processed)

    @property
    def evaluates(self) -> bool:
        """Whether Lightning is asking for batches to validate or test on."""
        return self.trainer is not None and not self.trainer.training and not self.trainer.predicting

    def lookahead(self) -> int:
        """How many batches the framework reads ahead of the step. For Lightning, known only once it takes a batch."""
        if self.prepared is not None:
            return 0 if type(self.prepared).__name__ == "SkipDataLoader" else self.batches_per_step
        return getattr(self.fetcher, "prefetch_batches", 0) if getattr(self.fetcher, "length", 0) is None else 0

    def accelerate_ranks(self, dataset: Any, unwrapped: bool) -> tuple[int, int] | None:
        """The rank and world size that a dataset must read for, so that it is split once. None outside Accelerate.

        Accelerate's shard makes every rank read everything, and fails on whole batches. So if the shard holds our
        dataset directly, the dataset does the splitting, and this changes the shard to let all items through.
        """
        if self.dispatches:
            return 0, 1
        shard: Any = getattr(self.prepared, "dataset", None) if self.shard is None else self.shard
        if not _is_shard(shard):
            return None
        if not unwrapped or shard.dataset is not dataset:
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
        if self.dispatches_to_ranks and self.prepared.use_stateful_dataloader:
            raise BadArgument(
                "with use_stateful_dataloader=True, every rank writes its loader's state to the same file, but only "
                f"rank 0 reads, so a resume could start over. {_WITHOUT_DISPATCH}, or leave that option out and "
                "call accelerator.register_for_checkpointing(dataset)"
            )


def detect_frameworks() -> FrameworkContext:
    found = FrameworkContext()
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
            found.accelerate_starts_loop = True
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
            if isinstance(next(iter(items), None), Dataset):  # so a long list of other things is not scanned
                found += [new for new in items if isinstance(new, IterableDataset) and id(new) not in map(id, found)]


class DispatchCheck:
    """Refuses batches that Accelerate's dispatcher cannot send, or would drop samples from."""

    def __init__(self, frameworks: FrameworkContext) -> None:
        self._per_step = frameworks.batches_per_step
        self._process_count = _process_count()
        self._batches = 0
        self._rows = 0

    def check(self, batch: Any) -> None:
        from accelerate.utils import find_batch_size, recursively_apply  # type: ignore[import-untyped]

        if self._batches % self._per_step == 0 and self._rows % self._process_count:
            raise BadArgument(
                f"a short batch in the middle of the pass left Accelerate a step that it cannot divide among "
                f"{self._process_count} ranks, and it would drop the rest. {_WITHOUT_DISPATCH}"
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


def _process_count() -> int:
    from accelerate import PartialState  # type: ignore[import-untyped]

    return int(PartialState().num_processes)


def _is_shard(value: Any) -> bool:
    return type(value).__name__ == "IterableDatasetShard" and type(value).__module__ == "accelerate.data_loader"
