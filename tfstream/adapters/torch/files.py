"""TFRecord files as datasets of single samples, with the arguments and the values of the `tfrecord` package."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from tfstream.adapters.torch.epoch_dataset import EpochDataset
from tfstream.adapters.torch.file_passes import FilePasses, transformed
from tfstream.adapters.torch.processes import Ranks
from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer
from tfstream.errors import BadArgument, SchemaError
from tfstream.tfrecord.described import Described, Description, Form, Typed
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.discovery.paths import PathLike, Paths
from tfstream.tfrecord.io import compression
from tfstream.tfrecord.loaders import mixing
from tfstream.tfrecord.shares import Files, Indexed

Fields = Mapping[str, Any] | bool | None
Transform = Callable[[Any], Any] | None

_OPEN_FILES = 128  # the most that one map-style dataset keeps open in one process


def _settable(name: str, check: Callable[[Any], Any]) -> Any:
    """A public attribute that stores `check(value)`."""

    def write(self: Any, value: Any) -> None:
        vars(self)[name] = check(value)

    return property(lambda self: vars(self)[name], write)


def _checked_transform(value: Transform) -> Transform:
    if value is not None and not callable(value):
        raise BadArgument(f"transform is a function of a sample, or None; got {value!r:.80}")
    return value


def _checked_queue_size(value: Any) -> int | None:
    return None if value is None else integer("shuffle_queue_size", value or 0)


class _FileDataset(EpochDataset[Any]):
    transform = _settable("transform", _checked_transform)
    shuffle_queue_size = _settable("shuffle_queue_size", _checked_queue_size)

    def _take_released_passes(self, state: dict[str, Any]) -> FilePasses:
        ranks, splits, form, seed = map(state.pop, ("_ranks", "_splits", "_form", "_seed"))
        return FilePasses(ranks, splits, form, {}, seed, None, mixes=isinstance(self, MultiTFRecordDataset))


class TFRecordDataset(_FileDataset):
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
            `world_size`. None repeats a few, if ranks in lockstep would else differ by a batch. False does neither.
    """

    data_path: Paths
    index_path: Paths | None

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
        data_path, files = _select(data_path, index_path, split)
        stamps = _schema_stamps(files.paths, schema)
        form = _form(data_path, description, sequence_description, schema, split)
        super().__init__(FilePasses(Ranks(rank, world_size), [(files, 1.0)], form, stamps, seed, drop_last))


class MultiTFRecordDataset(_FileDataset):
    """Mixes splits by their weights. The other arguments are those of `TFRecordDataset`.

    Args:
        data_pattern: with a split's name in place of `{}`, its file, glob or folder.
        index_pattern: the same for its index, or None.
        splits: each split's name and weight.
        infinite: start a split again when it ends. False gives each record once.
    """

    data_pattern: PathLike
    index_pattern: PathLike | None
    splits: Mapping[Any, float]
    infinite = _settable("infinite", bool)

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
        found = mixing.splits_of(data_pattern, index_pattern, splits)
        every_path = [path for files, _ in found for path in files.paths]
        stamps = _schema_stamps(every_path, schema)
        form = _form(every_path, description, sequence_description, schema)
        super().__init__(FilePasses(Ranks(rank, world_size), found, form, stamps, seed, drop_last, mixes=True))


class TFRecordMapDataset(StrictAttributes, Dataset[Any]):
    """The records of some files by number, for samplers. The arguments are those of `TFRecordDataset`.

    A file with no index is read through once. A compressed one is inflated into a temporary file.
    """

    transform = _settable("transform", _checked_transform)
    _stamps: Mapping[str, int | None] = MappingProxyType({})  # the first release's pickles have none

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
        data_path, files = _select(data_path, index_path, split)
        self._stamps = _schema_stamps(files.paths, schema)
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
        count = len(self)
        wanted = [operator.index(number) for number in numbers]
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
        return list(transformed(samples, self._form, self.transform))

    def _file(self, number: int) -> Indexed:
        file = self._open.get(number)
        if file is None:
            if len(self._open) >= _OPEN_FILES:
                self._open = {}  # each file closes when the last thread that reads it lets go
            file = self._files[number].awake()
            if file.path in self._stamps:
                paths.require_same_schema(file.path, self._stamps[file.path])
            self._open[number] = file
        return file


def _select(data_path: Paths, index_path: Paths | None, split: str | None) -> tuple[Paths, Files]:
    """`data_path` in a form that can be read again, and its files."""
    data_path = list(data_path) if isinstance(data_path, Iterator) else data_path
    return data_path, Files(paths.select(data_path, None, split).files, index_path)


def _form(files: Any, description: Description, steps: Description, schema: Fields, split: str | None = None) -> Form:
    if schema is None or schema is False:
        return Described(description, steps)
    if description is not None or steps is not None:
        raise BadArgument("give a description or a schema, not both")
    found = paths.select(files, None if schema is True else schema, split).common_schema()
    if found is None:
        raise SchemaError(f"no schema lies beside {files!s:.200}. Pass one: `tfstream inspect` suggests it")
    return Typed(found)


def _schema_stamps(files: Sequence[str], schema: Fields) -> dict[str, int | None]:
    """For `require_same_schema`. Take them before reading the schema, so that no replacement goes unnoticed."""
    return {path: paths.schema_stamp(path) for path in files} if schema is True else {}
