"""Passes over files as epochs of a dataset: how they are seeded, balanced among ranks and resumed."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from tfstream.adapters.torch.epochs import EpochDataset, Order
from tfstream.adapters.torch.frameworks import Callers
from tfstream.adapters.torch.loops import Cursor, Place, Setting
from tfstream.adapters.torch.processes import Ranks, in_process_group
from tfstream.adapters.torch.tensors import mapped, tensor_of
from tfstream.client.arguments import integer
from tfstream.client.waiting import log
from tfstream.errors import BadArgument
from tfstream.tfrecord.described import Form, Typed
from tfstream.tfrecord.discovery.paths import require_same_schema
from tfstream.tfrecord.io.storage import OpenShard
from tfstream.tfrecord.loaders.file_epoch import Balance, FileEpoch, Progress
from tfstream.tfrecord.shares import Files

Transform = Callable[[Any], Any] | None


def finisher(form: Form, transform: Transform) -> Transform:
    """What is done to each sample last."""
    fields = form.schema.fields.values() if isinstance(form, Typed) else ()
    if not any(_is_foreign(field) or _is_narrow(field) for field in fields):
        return transform

    def finish(sample: Any) -> Any:
        sample = mapped(_collatable, sample)
        return sample if transform is None else transform(sample)

    return finish


def _collatable(leaf: Any) -> Any:
    return tensor_of(leaf) if _is_foreign(leaf) else np.asarray(leaf) if _is_narrow(leaf) else leaf


def _is_narrow(value: Any) -> bool:
    """Whether PyTorch's own collate would take this scalar through a double, which changes the bits of a NaN."""
    return hasattr(value, "dtype") and value.dtype.char in "efF" and not value.shape


def _is_foreign(value: Any) -> bool:
    """Whether it has a dtype that PyTorch's own collate does not take from numpy."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and (
        dtype.isbuiltin == 2 or dtype.kind in "mM" or (dtype == np.uint64 and not value.shape)
    )


def settable(name: str, check: Callable[[Any], Any]) -> Any:
    """A public attribute that can be set, to what `check` makes of the value."""

    def write(self: Any, value: Any) -> None:
        vars(self)[name] = check(value)

    return property(lambda self: vars(self)[name], write)


def checked_transform(value: Any) -> Transform:
    if value is not None and not callable(value):
        raise BadArgument(f"transform is a function of a sample, or None; got {value!r:.80}")
    result: Transform = value
    return result


def _checked_queue_size(value: Any) -> int | None:
    return None if value is None else integer("shuffle_queue_size", value or 0)


class FilePasses(EpochDataset[Any]):
    """Splits, each shared among ranks and workers, then mixed and shuffled. The progress is a `Progress`."""

    transform = settable("transform", checked_transform)
    shuffle_queue_size = settable("shuffle_queue_size", _checked_queue_size)

    _keeps_all = False  # whether each record comes exactly once, even if that leaves the ranks unequal
    _resumed: Place | None = None
    _warned = False
    _stamps: Mapping[str, int | None] = MappingProxyType({})  # of the schema files that were read

    def __init__(
        self, splits: list[tuple[Files, float]], form: Form, ranks: Ranks, seed: int | None, drop_last: bool | None
    ) -> None:
        super().__init__(ranks)
        self._splits = splits
        self._form = form
        self._seed = None if seed is None else integer("seed", seed, 0, 2**128)
        self._keeps_all = drop_last is not None and not drop_last
        for files, _ in splits if drop_last else ():
            files.count()

    def _endless(self) -> bool:
        return False

    def _checksum(self) -> int:
        names = [(list(map(_name_of, files.paths)), weight) for files, weight in self._splits]
        return zlib.crc32(json.dumps(names).encode())

    def _check_ranks(self, setting: Setting, found: Callers) -> None:
        growing = [path for files, _ in self._splits for path in files.paths if isinstance(path, OpenShard)]
        if growing and setting.world_size > 1:
            raise BadArgument(
                f"{growing[0]} is the open shard of a stream, so each rank may have found other records. Use "
                "StreamDataset, whose ranks agree on a range, or freeze the stream with `tfstream export`"
            )

    def _start_progress(self, epoch: int, setting: Setting) -> Progress:
        for path, stamp in self._stamps.items():
            require_same_schema(path, stamp)
        resumed: Progress | None = self._pending_progress(epoch)
        if resumed is not None and any(resumed.done):
            _check_resumable(resumed, setting, self._checksum())
            return resumed
        if self._resumed is not None and resumed is None:
            self._resumed = None
        balance = self._balance(setting)
        alone = setting.world_size == setting.workers == 1
        file_seed, sample_seed, shuffle_epoch = (
            self._seeds(epoch, setting)
            if resumed is None
            else (resumed.file_seed, resumed.sample_seed, resumed.shuffle_epoch)
        )
        progress = Progress(
            files=self._checksum(),
            file_seed=file_seed,
            sample_seed=sample_seed,
            shuffle_epoch=shuffle_epoch,
            queue_size=self.shuffle_queue_size or 0,
            infinite=self._endless(),
            world_size=setting.world_size,
            batch_size=setting.batch_size,
            drop_last=setting.drop_last,
            balance=balance,
            runs=[not alone and (balance != "none" or files.countable()) for files, _ in self._splits],
            done=[0] * setting.workers,
        )
        if balance != "none":
            for files, _ in self._splits:
                files.counts()  # here, so that the workers need not each count a file with no index
        if not self._warned and (repeats := FileEpoch(self._splits, progress).repeats()):
            self._warned = True
            log.warning(
                "tfstream: %d records come twice in each pass, so that %d ranks get equally many batches. "
                "drop_last=True leaves records out instead, and drop_last=False does neither",
                *(repeats, setting.world_size),
            )
        return progress

    def _balance(self, setting: Setting) -> Balance:
        if self._endless():
            return "none"
        if setting.dispatched:  # Accelerate drops what it cannot divide, from any step but the last
            return "full" if setting.workers > 1 else "none"
        if setting.world_size == 1 or self._keeps_all:
            return "none"
        if setting.accelerate:  # whose `gather` needs batches of one size
            return "samples"
        # A rank with one batch more would wait for ever for the others' gradients, or for their metrics.
        in_lockstep = setting.steps and (setting.trains or setting.evaluates) and in_process_group()
        return "batches" if in_lockstep else "none"

    def _order(self, setting: Setting) -> Order:
        if not self.shuffle_queue_size and len(self._splits) == 1:
            return "fixed"
        # PyTorch's random state differs among ranks, and they must all be able to resume from one's state.
        shared = setting.world_size > 1 or (setting.accelerate and in_process_group())
        return "by epoch" if self._seed is not None or shared else "random"

    def _seeds(self, epoch: int, setting: Setting) -> tuple[int, int, int]:
        """The seed of the files' order, that of the samples', and the epoch that goes into both."""
        if self._order(setting) != "random":
            return self._seed or 0, self._seed or 0, epoch
        drawn = int(torch.randint(2**62, ()))
        if get_worker_info() is not None:  # the other workers draw other numbers, and need the same order of files
            return 0, drawn, epoch
        return drawn, drawn, max(self._chosen_seen, 0)

    def _pending_progress(self, epoch: int) -> Any:
        return self._resumed.progress if self._resumed is not None and self._resumed.epoch == epoch else None

    def _following_progress(self, progress: Progress) -> Progress:
        return progress._replace(shuffle_epoch=progress.shuffle_epoch + 1, done=[0] * len(progress.done), next_share=0)

    def _read(self, cursor: Cursor) -> Iterator[Any]:
        progress: Progress = cursor.start.progress
        share = _share_of(cursor)
        samples = FileEpoch(self._splits, progress).samples(self._form, cursor.setting.rank, share)

        def counted() -> Iterator[Any]:
            for count, sample in enumerate(samples, progress.done[share] + 1):
                cursor.mark = count
                yield sample

        finish = finisher(self._form, self.transform)
        return counted() if finish is None else map(finish, counted())

    def _progress_of(self, cursor: Cursor) -> Progress:
        progress: Progress = cursor.start.progress
        share = _share_of(cursor)
        done = list(progress.done)
        # The last batch of another rank may have more samples than this one's.
        done[share] = cursor.mark + (-cursor.mark % progress.batch_size if cursor.ended else 0)
        return progress._replace(done=done, next_share=(share + 1) % len(done))

    def _merge_progress(self, before: Progress, worker: Progress) -> Progress:
        return worker._replace(done=list(map(max, before.done, worker.done)))

    def _is_over(self, place: Place, setting: Setting) -> bool:
        progress: Progress = place.progress
        counted = all(runs or files.countable() for runs, (files, _) in zip(progress.runs, self._splits, strict=True))
        return not progress.infinite and counted and FileEpoch(self._splits, progress).is_over()

    def _resume_at(self, place: Place) -> None:
        self._resumed = place

    def _dump_progress(self, progress: Progress) -> Any:
        return {**progress._asdict(), "runs": list(progress.runs), "done": list(progress.done)}

    def _parse_progress(self, saved: Any) -> Progress:
        return Progress(**saved)


def _name_of(path: str) -> str:
    """What must stay the same about a file for a pass over it to be resumed."""
    name = os.path.basename(path)
    return f"{name} with {path.records} records" if isinstance(path, OpenShard) else name


def _share_of(cursor: Cursor) -> int:
    """Which of the workers' shares this cursor reads. A resumed loader starts with the one that was due."""
    progress: Progress = cursor.start.progress
    return (progress.next_share + cursor.turn) % len(progress.done)


def _check_resumable(saved: Progress, setting: Setting, checksum: int) -> None:
    same_batches = saved.balance == "none" or saved.batch_size == setting.batch_size
    if saved.files != checksum:
        difference = "over other files, or with other weights"
    elif saved.world_size != setting.world_size or len(saved.done) != setting.workers or not same_batches:
        difference = (
            f"that {saved.world_size} ranks of {len(saved.done)} workers read in batches of {saved.batch_size}, "
            f"where this loop has {setting.world_size}, {setting.workers} and {setting.batch_size}"
        )
    else:
        return
    raise BadArgument(
        f"the loaded state is from the middle of a pass {difference}. Finish that pass as it was begun, "
        "or leave it with set_epoch(dataset.epoch + 1)"
    )
