"""The passes over TFRecord files: how each is seeded, balanced among the ranks, and resumed.

Their progress is a `Progress`, which alone decides the order of the samples. `FileEpoch` reads them in that order.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info

from tfstream.adapters.torch.passes import EpochPosition, LoopSetup, Order, Passes, WorkerCursor
from tfstream.adapters.torch.processes import Ranks, in_process_group
from tfstream.adapters.torch.tensors import collatable, map_leaves, needs_conversion
from tfstream.client.arguments import integer
from tfstream.client.waiting import log
from tfstream.errors import BadArgument
from tfstream.tfrecord.described import Form, Typed
from tfstream.tfrecord.discovery.paths import require_same_schema
from tfstream.tfrecord.io.storage import OpenShard
from tfstream.tfrecord.loaders.file_epoch import Balance, FileEpoch, Progress
from tfstream.tfrecord.shares import Files


class _FileCursor(WorkerCursor):
    """Its `last_item` is the number of samples that its share has given in this pass."""

    def progress(self) -> Progress | None:
        if self.last_item is None:
            return None
        progress: Progress = self.start.progress
        share = _share_of(self)
        done = list(progress.done)
        # At the end, round up to a whole batch: another rank's last batch may have more samples.
        done[share] = self.last_item + (-self.last_item % progress.batch_size if self.ended else 0)
        return progress._replace(done=done, next_share=(share + 1) % len(done))


@dataclass
class FilePasses(Passes):
    """Weighted splits. Each is shared among the ranks and workers, and each worker mixes and shuffles its shares."""

    ranks: Ranks
    splits: list[tuple[Files, float]]
    form: Form
    schema_stamps: Mapping[str, int | None]  # to notice a schema file that was replaced
    seed: int | None
    drop_last: bool | None
    mixes: bool = False  # the dataset has the attribute `infinite`
    _warned: bool = False

    def __post_init__(self) -> None:
        self.seed = None if self.seed is None else integer("seed", self.seed, 0, 2**128)
        for files, _ in self.splits if self.drop_last else ():
            files.count()

    def check_ranks(self, setup: LoopSetup) -> None:
        growing = [path for files, _ in self.splits for path in files.paths if isinstance(path, OpenShard)]
        if growing and setup.world_size > 1:
            raise BadArgument(
                f"{growing[0]} is the open shard of a stream, so each rank may have found other records. Use "
                "StreamDataset, whose ranks agree on a range, or freeze the stream with `tfstream export`"
            )

    def order(self, setup: LoopSetup) -> Order:
        if not self.dataset.shuffle_queue_size and len(self.splits) == 1:
            return "fixed"
        # PyTorch's random state differs among ranks, and all of them must be able to resume from one rank's state.
        has_ranks = setup.world_size > 1 or (setup.accelerate and in_process_group())
        return "by epoch" if self.seed is not None or has_ranks else "random"

    def plan(self, epoch: int, setup: LoopSetup, chosen_epoch: int | None) -> WorkerCursor:
        for path, stamp in self.schema_stamps.items():
            require_same_schema(path, stamp)
        progress: Progress | None = self.pending_progress(epoch)
        if progress is None:
            self._resumed = None
            progress = self._new_pass(setup, *self._seeds(epoch, setup, chosen_epoch))
        elif any(progress.done):
            _check_resumable(progress, setup, self._checksum())
        else:  # a pass that has given nothing keeps its seeds, and can be read by any ranks and workers
            progress = self._new_pass(setup, progress.file_seed, progress.sample_seed, progress.shuffle_epoch)
        return _FileCursor(setup, EpochPosition(epoch, progress))

    def read(self, cursor: WorkerCursor) -> Iterator[Any]:
        return transformed(self._samples(cursor), self.form, self.dataset.transform)

    def _samples(self, cursor: WorkerCursor) -> Iterator[Any]:
        progress: Progress = cursor.start.progress
        share = _share_of(cursor)
        samples = FileEpoch(self.splits, progress).samples(self.form, cursor.setup.rank, share)
        for count, sample in enumerate(samples, progress.done[share] + 1):
            cursor.last_item = count
            yield sample

    def following_progress(self, progress: Progress) -> Progress:
        return progress._replace(shuffle_epoch=progress.shuffle_epoch + 1, done=[0] * len(progress.done), next_share=0)

    def merge_progress(self, before: Progress, of_worker: Progress) -> Progress:
        return of_worker._replace(done=list(map(max, before.done, of_worker.done)))

    def is_over(self, position: EpochPosition, setup: LoopSetup) -> bool:
        progress: Progress = position.progress
        counted = all(runs or files.countable() for runs, (files, _) in zip(progress.runs, self.splits, strict=True))
        return not progress.infinite and counted and FileEpoch(self.splits, progress).is_over()

    def dump_progress(self, progress: Progress) -> Any:
        return {**progress._asdict(), "runs": list(progress.runs), "done": list(progress.done)}

    def parse_progress(self, saved: Any) -> Progress:
        return Progress(**saved)

    def _new_pass(self, setup: LoopSetup, file_seed: int, sample_seed: int, shuffle_epoch: int) -> Progress:
        infinite = self.mixes and bool(self.dataset.infinite)
        balance = "none" if infinite else self._balance(setup)
        alone = setup.world_size == setup.workers == 1
        progress = Progress(
            files=self._checksum(),
            file_seed=file_seed,
            sample_seed=sample_seed,
            shuffle_epoch=shuffle_epoch,
            queue_size=self.dataset.shuffle_queue_size or 0,
            infinite=infinite,
            world_size=setup.world_size,
            batch_size=setup.batch_size,
            drop_last=setup.drop_last,
            balance=balance,
            runs=[not alone and (balance != "none" or files.countable()) for files, _ in self.splits],
            done=[0] * setup.workers,
        )
        if balance != "none":
            for files, _ in self.splits:
                files.counts()  # count files with no index once here, and not in every worker
        if not self._warned and (repeats := FileEpoch(self.splits, progress).repeats()):
            self._warned = True
            log.warning(
                "tfstream: %d records come twice in each pass, so that %d ranks get equally many batches. "
                "drop_last=True leaves records out instead, and drop_last=False does neither",
                *(repeats, setup.world_size),
            )
        return progress

    def _balance(self, setup: LoopSetup) -> Balance:
        if setup.dispatched:  # Accelerate drops the samples that it cannot divide, from any step but the last
            return "full" if setup.workers > 1 else "none"
        if setup.world_size == 1 or (self.drop_last is not None and not self.drop_last):
            return "none"
        if setup.accelerate:  # its `gather` needs batches of equal size
            return "samples"
        # A rank with one batch more would wait for ever for the others' gradients or metrics.
        return "batches" if setup.synchronizes and in_process_group() else "none"

    def _seeds(self, epoch: int, setup: LoopSetup, chosen_epoch: int | None) -> tuple[int, int, int]:
        """The seed for the order of files, the seed for the order of samples, and the epoch that goes into both."""
        if self.order(setup) != "random":
            return self.seed or 0, self.seed or 0, epoch
        drawn = int(torch.randint(2**62, ()))
        if get_worker_info() is not None:  # the other workers draw other numbers, but need the same order of files
            return 0, drawn, epoch
        return drawn, drawn, chosen_epoch or 0

    def _checksum(self) -> int:
        names = [(list(map(_name_of, files.paths)), weight) for files, weight in self.splits]
        return zlib.crc32(json.dumps(names).encode())


def transformed(samples: Iterable[Any], form: Form, transform: Callable[[Any], Any] | None) -> Iterator[Any]:
    """Unlike a generator, the result continues after an error in `transform`."""
    if isinstance(form, Typed) and any(map(needs_conversion, form.schema.fields.values())):
        samples = (map_leaves(collatable, sample) for sample in samples)
    return iter(samples) if transform is None else map(transform, samples)


def _name_of(path: str) -> str:
    """What must stay the same about a file for a pass over it to be resumed."""
    name = os.path.basename(path)
    return f"{name} with {path.records} records" if isinstance(path, OpenShard) else name


def _share_of(cursor: WorkerCursor) -> int:
    """Which share this cursor reads. A resumed loader starts with the share that was due next."""
    progress: Progress = cursor.start.progress
    return (progress.next_share + cursor.turn) % len(progress.done)


def _check_resumable(saved: Progress, setup: LoopSetup, checksum: int) -> None:
    same_batches = saved.balance == "none" or saved.batch_size == setup.batch_size
    if saved.files != checksum:
        difference = "over other files, or with other weights"
    elif saved.world_size != setup.world_size or len(saved.done) != setup.workers or not same_batches:
        difference = (
            f"that {saved.world_size} ranks of {len(saved.done)} workers read in batches of {saved.batch_size}, "
            f"where this loop has {setup.world_size}, {setup.workers} and {setup.batch_size}"
        )
    else:
        return
    raise BadArgument(
        f"the loaded state is from the middle of a pass {difference}. Finish that pass as it was begun, "
        "or leave it with set_epoch(dataset.epoch + 1)"
    )
