"""TFRecord files as datasets of single samples, with the arguments and the values of the `tfrecord` package."""

from __future__ import annotations

import dataclasses
import json
import operator
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from tfstream.adapters.torch.epochs import EpochDataset
from tfstream.adapters.torch.loops import Cursor, Place, Setting
from tfstream.adapters.torch.processes import Ranks, in_process_group
from tfstream.adapters.torch.tensors import mapped, tensor_of
from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, SchemaError
from tfstream.tfrecord import compression, loader, paths
from tfstream.tfrecord.described import Described, Description, Form, Typed
from tfstream.tfrecord.epoch import Balance, FileEpoch, Progress
from tfstream.tfrecord.paths import PathLike, Paths
from tfstream.tfrecord.shares import Files, Indexed

Transform = Callable[[Any], Any] | None
Fields = Mapping[str, Any] | bool | None

_OPEN_FILES = 128  # of one map-style dataset in one process


def _form(files: Any, description: Description, steps: Description, schema: Fields, split: str | None = None) -> Form:
    if schema is None or schema is False:
        return Described(description, steps)
    if description is not None or steps is not None:
        raise BadArgument("give a description or a schema, not both")
    found = paths.select(files, None if schema is True else schema, split).common_schema()
    if found is None:
        raise SchemaError(f"no schema lies beside {files!s:.200}. Pass one: `tfstream inspect` suggests it")
    return Typed(found)


def _finisher(form: Form, transform: Transform) -> Transform:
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


def _attribute(name: str, check: Callable[[Any], Any] | None = None) -> Any:
    """A public attribute, which can be set if there is a `check` for its value."""

    def read(self: Any) -> Any:
        return vars(self)[name]

    def write(self: Any, value: Any) -> None:
        if check is None and type(self).__module__ == __name__:
            raise AttributeError(f"{type(self).__name__}.{name} cannot be set. Make a new {type(self).__name__}")
        vars(self)[name] = value if check is None else check(value)

    return property(read, write)


def _checked_transform(value: Any) -> Transform:
    if value is not None and not callable(value):
        raise BadArgument(f"transform is a function of a sample, or None; got {value!r:.80}")
    result: Transform = value
    return result


def _checked_queue_size(value: Any) -> int | None:
    return None if value is None else integer("shuffle_queue_size", value or 0)


class _Passes(EpochDataset[Any]):
    """Splits, each shared among ranks and workers, then mixed and shuffled. The progress is a `Progress`."""

    transform = _attribute("transform", _checked_transform)
    shuffle_queue_size = _attribute("shuffle_queue_size", _checked_queue_size)

    _keeps_all = False  # whether each record comes exactly once, even if that leaves the ranks unequal
    _resumed: Place | None = None
    _warned = False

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
        names = [([os.path.basename(path) for path in files.paths], weight) for files, weight in self._splits]
        return zlib.crc32(json.dumps(names).encode())

    def _start(self, epoch: int, setting: Setting) -> Progress:
        resumed: Progress | None = self._pending(epoch)
        if resumed is not None and any(resumed.done):
            _check_same_readers(resumed, setting)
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
        if setting.world_size == 1 or self._keeps_all or not setting.loader:
            return "none"
        if setting.accelerate:  # whose `gather` needs batches of one size
            return "samples"
        # A rank with one batch more would wait for ever for the others' gradients.
        return "batches" if in_process_group() and torch.is_grad_enabled() else "none"

    def _seeds(self, epoch: int, setting: Setting) -> tuple[int, int, int]:
        """The seed of the files' order, that of the samples', and the epoch that goes into both."""
        shuffles = self.shuffle_queue_size or len(self._splits) > 1
        if self._seed is not None or not shuffles or setting.world_size > 1 or setting.accelerate:
            # PyTorch's random state differs among ranks, and they must all be able to resume from one's state.
            return self._seed or 0, self._seed or 0, epoch
        drawn = int(torch.randint(2**62, ()))
        if get_worker_info() is not None:  # the other workers draw other numbers, and need the same order of files
            return 0, drawn, epoch
        return drawn, drawn, max(self._chosen_seen, 0)

    def _pending(self, epoch: int) -> Any:
        return self._resumed.progress if self._resumed is not None and self._resumed.epoch == epoch else None

    def _following(self, progress: Progress) -> Progress:
        return dataclasses.replace(
            progress, shuffle_epoch=progress.shuffle_epoch + 1, done=[0] * len(progress.done), next_share=0
        )

    def _read(self, cursor: Cursor) -> Iterator[Any]:
        progress: Progress = cursor.start.progress
        share = _share_of(cursor)
        samples = FileEpoch(self._splits, progress).samples(self._form, cursor.setting.rank, share)

        def counted() -> Iterator[Any]:
            for count, sample in enumerate(samples, progress.done[share] + 1):
                cursor.mark = count
                yield sample

        finish = _finisher(self._form, self.transform)
        return counted() if finish is None else map(finish, counted())

    def _progress_of(self, cursor: Cursor) -> Progress:
        progress: Progress = cursor.start.progress
        share = _share_of(cursor)
        done = list(progress.done)
        # The last batch of another rank may have more samples than this one's.
        done[share] = cursor.mark + (-cursor.mark % progress.batch_size if cursor.ended else 0)
        return dataclasses.replace(progress, done=done, next_share=(share + 1) % len(done))

    def _merge(self, before: Progress, worker: Progress) -> Progress:
        return dataclasses.replace(worker, done=list(map(max, before.done, worker.done)))

    def _is_over(self, place: Place, setting: Setting) -> bool:
        progress: Progress = place.progress
        counted = all(runs or files.countable() for runs, (files, _) in zip(progress.runs, self._splits, strict=True))
        return not progress.infinite and counted and FileEpoch(self._splits, progress).is_over()

    def _resume(self, place: Place) -> None:
        self._resumed = place

    def _dump(self, progress: Progress) -> Any:
        return {**vars(progress), "runs": list(progress.runs), "done": list(progress.done)}

    def _parse(self, saved: Any) -> Progress:
        progress = Progress(**saved)
        if progress.files != self._checksum():
            raise ValueError("it was saved with other files, or other weights")
        return progress


def _share_of(cursor: Cursor) -> int:
    """Which of the workers' shares this cursor reads. A resumed loader starts with the one that was due."""
    progress: Progress = cursor.start.progress
    return (progress.next_share + cursor.turn) % len(progress.done)


def _check_same_readers(saved: Progress, setting: Setting) -> None:
    same = saved.world_size == setting.world_size and len(saved.done) == setting.workers
    if not same or (saved.balance != "none" and saved.batch_size != setting.batch_size):
        raise BadArgument(
            f"this state is from the middle of a pass that {saved.world_size} ranks of {len(saved.done)} workers read "
            f"in batches of {saved.batch_size}, and now {setting.world_size} ranks of {setting.workers} read batches "
            f"of {setting.batch_size}. Finish that pass with the same numbers, "
            "or leave it with set_epoch(dataset.epoch + 1)"
        )


class TFRecordDataset(_Passes):
    """Each record once in a pass, over all ranks and workers. CRCs are checked.

    Args:
        data_path: a file, a glob or a folder, or a list of them.
        index_path: the index, or a list with one for each file. None uses those beside the files, if all have one.
        description: the keys to read, or a dict of their types: "byte", "float" or "int". By default, all.
        shuffle_queue_size: shuffle the files, and the samples within a queue of this size.
        transform: is applied to each sample.
        sequence_description: the same for a SequenceExample's sequences. A sample is then (context, sequences).
        compression_type: is only checked for spelling: a file's content tells its compression.
        schema: in place of a description, a nested dict of `Field`; or True for the schema beside the files.
        split: which split to read, where `data_path` is the folder of a TensorFlow Datasets dataset.
        seed: fixes the order of every epoch. By default it is 0 under ranks, else from PyTorch's random state.
        rank: which of `world_size` ranks this is. By default both come from `torch.distributed`.
        world_size: how many ranks share the files. With 1, this rank reads them all.
        drop_last: what to do when the records do not divide among the ranks. True leaves out fewer than
            `world_size`. None repeats a few, if a rank that trains would else have a batch more. False does neither.
    """

    data_path = _attribute("data_path")
    index_path = _attribute("index_path")

    def __init__(
        self,
        data_path: Paths,
        index_path: Paths | None = None,
        description: Description = None,
        shuffle_queue_size: int | None = None,
        transform: Transform = None,
        sequence_description: Description = None,
        compression_type: str | None = None,
        *,
        schema: Fields = None,
        split: str | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool | None = None,
    ) -> None:
        compression.named(compression_type)
        vars(self).update(data_path=data_path, index_path=index_path)
        self.shuffle_queue_size = shuffle_queue_size
        self.transform = transform
        data_path = _kept(data_path)
        files = Files(paths.select(data_path, None, split).files, index_path)
        form = _form(data_path, description, sequence_description, schema, split)
        super().__init__([(files, 1.0)], form, Ranks(rank, world_size), seed, drop_last)


class MultiTFRecordDataset(_Passes):
    """Mixes splits by their weights. The other arguments are those of `TFRecordDataset`.

    Args:
        data_pattern: with a split's name in place of `{}`, its file, glob or folder.
        index_pattern: the same for its index, or None.
        splits: each split's name and weight.
        infinite: start a split again when it ends. False gives each record once.
    """

    data_pattern = _attribute("data_pattern")
    index_pattern = _attribute("index_pattern")
    splits = _attribute("splits")
    infinite = _attribute("infinite", bool)

    def __init__(
        self,
        data_pattern: PathLike,
        index_pattern: PathLike | None,
        splits: Mapping[Any, float],
        description: Description = None,
        shuffle_queue_size: int | None = None,
        transform: Transform = None,
        sequence_description: Description = None,
        compression_type: str | None = None,
        infinite: bool = True,
        *,
        schema: Fields = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool | None = None,
    ) -> None:
        compression.named(compression_type)
        vars(self).update(data_pattern=data_pattern, index_pattern=index_pattern, splits=splits)
        self.shuffle_queue_size = shuffle_queue_size
        self.transform = transform
        self.infinite = infinite
        found = loader.splits_of(data_pattern, index_pattern, splits)
        form = _form([path for files, _ in found for path in files.paths], description, sequence_description, schema)
        super().__init__(found, form, Ranks(rank, world_size), seed, drop_last)

    def _endless(self) -> bool:
        return bool(self.infinite)


class TFRecordMapDataset(StrictAttributes, Dataset[Any]):
    """The records of some files by number, for samplers. The arguments are those of `TFRecordDataset`.

    A file with no index is read through once. A compressed one is inflated into a temporary file.
    """

    transform = _attribute("transform", _checked_transform)

    def __init__(
        self,
        data_path: Paths,
        index_path: Paths | None = None,
        description: Description = None,
        *,
        transform: Transform = None,
        sequence_description: Description = None,
        schema: Fields = None,
        split: str | None = None,
    ) -> None:
        self.transform = transform
        data_path = _kept(data_path)
        files = Files(paths.select(data_path, None, split).files, index_path)
        self._form = _form(data_path, description, sequence_description, schema, split)
        self._files: list[Indexed] = []
        for path, index in zip(files.paths, files.named, strict=True):
            self._files.append(Indexed(path, {}, index))
            self._files[-1].rest()
        self._edges = np.cumsum([0, *map(len, self._files)])
        self._open: dict[int, Indexed] = {}

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, number: int) -> Any:
        return self._samples([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Any]:
        """Many samples at once. The DataLoader calls this."""
        if type(self).__getitem__ is not TFRecordMapDataset.__getitem__:
            return [self[number] for number in numbers]
        return self._samples(numbers)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": {}}

    def _samples(self, numbers: Sequence[int]) -> list[Any]:
        count, wanted = len(self), [operator.index(number) for number in numbers]
        for number in (min(wanted), max(wanted)) if wanted else ():
            if not -count <= number < count:
                raise IndexError(f"the dataset has {count} records, and no record {number}")
        chosen = np.array(wanted, np.int64) % max(count, 1)
        owners = np.searchsorted(self._edges, chosen, "right") - 1
        samples: list[Any] = [None] * len(wanted)
        for owner in set(owners.tolist()):
            places = np.flatnonzero(owners == owner)
            found = self._file(owner).samples((chosen[places] - self._edges[owner]).tolist(), self._form)
            for place, sample in zip(places.tolist(), found, strict=True):
                samples[place] = sample
        finish = _finisher(self._form, self.transform)
        return samples if finish is None else list(map(finish, samples))

    def _file(self, number: int) -> Indexed:
        file = self._open.get(number)
        if file is None:
            if len(self._open) >= _OPEN_FILES:
                self._open = {}  # each closes once no thread reads it
            file = self._open[number] = self._files[number].awake()
        return file


def _kept(data_path: Paths) -> Paths:
    """The paths in a form that can be gone through twice."""
    return list(data_path) if isinstance(data_path, Iterator) else data_path
