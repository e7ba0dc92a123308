"""Random access to the records of one file. An index is never trusted: each record is checked against it."""

from __future__ import annotations

import operator
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from tfstream.attributes import StrictAttributes
from tfstream.errors import BadArgument, CorruptionError
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema
from tfstream.tfrecord import reading, untyped
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.example_bytes import Mismatch
from tfstream.tfrecord.codec.framing import HEAD, OVERHEAD, BadRecord, Records
from tfstream.tfrecord.discovery import paths, stream_folder
from tfstream.tfrecord.discovery.paths import Declared, PathLike
from tfstream.tfrecord.index import read_index
from tfstream.tfrecord.io import compression, scan
from tfstream.tfrecord.io.storage import LocalFile, Opened, storage_of
from tfstream.tfrecord.tfds.tfds_features import decoder_for
from tfstream.tfrecord.video import ShardFrames

T = TypeVar("T")

_PROBES = 16  # records whose headers are compared with an index when it is loaded
_ITERATED_BYTES = 1 << 19  # read at a time by `__iter__`


class File(StrictAttributes):
    """`len(file)`; `file[i]` is a sample; a slice or a list of numbers gives columns.

    It may be shared by threads, forked and pickled, so it serves as a map-style dataset.

    Args:
        path: the file. A compressed one is first inflated into a temporary file.
        schema: as for `read`.
        index: the index file. By default it is the one beside the file; with none, the file is read through once.
    """

    def __init__(self, path: PathLike, schema: Declared = None, index: PathLike | None = None) -> None:
        self._path = stream_folder.committed_part(paths.as_text(path))
        storage = storage_of(self.path)
        if storage.size(self.path) is None and storage.exists(self.path):
            raise BadArgument(f"{self.path} is not a regular file. File takes one file; read and load take many")
        self._follows_schema_file = schema is None
        self._stamp = paths.schema_stamp(self.path) if schema is None else None
        self._schema: Schema | None = paths.schema_beside(self.path) if schema is None else Schema.of(schema)
        self._index = paths.index_beside(self.path) if index is None else paths.as_text(index)
        size = self._open()
        try:
            self._check_schema()
            if self._index is None:
                sizes = [records.sizes for records in scan.checked_blocks(self.path)]
                self._edges: Array = np.cumsum(np.concatenate([[0], *sizes]))
            else:
                self._edges = read_index(self._index)
                self._check_index(size)
        except BaseException:
            self.close()
            raise

    @property
    def path(self) -> str:
        return self._path

    @property
    def schema(self) -> dict[str, Any] | None:
        """The nested dict of `Field` that records are read with, if there is one."""
        return None if self._schema is None else self._schema.nested()

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, which: int | slice | Sequence[int] | Array) -> dict[str, Any]:
        if isinstance(which, slice):
            return self._columns(np.arange(*which.indices(len(self))))
        if type(which) is int or not np.ndim(which):
            return next(self._samples([self._number(which)]))
        return self._columns(self._numbers(which))

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """Many samples at once. PyTorch's DataLoader calls this."""
        return list(self._samples(self._numbers(numbers).tolist()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        start = 0
        while start < len(self):
            stop = min(int(np.searchsorted(self._edges, self._edges[start] + _ITERATED_BYTES)), start + 256, len(self))
            yield from self._samples(list(range(start, stop)))
            start = stop

    def record(self, number: int) -> bytes:
        """The payload of one record, whatever it holds."""
        return bytes(next(self._decoded([self._number(number)], scan.checked).payloads()))

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> File:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        names = ("path", "_schema", "_index", "_edges", "_follows_schema_file", "_stamp")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_follows_schema_file": False, "_stamp": None, **state})  # a saved pickle may lack these
        self._path = self.__dict__.pop("path")
        self._open()
        self._check_schema()

    def _check_schema(self) -> None:
        if self._follows_schema_file:
            paths.require_same_schema(self.path, self._stamp)

    def _open(self) -> int:
        """Opens the file, or an inflated copy of it. Returns the size of what was opened."""
        storage = storage_of(self.path)
        self._decode_samples = reading.sample_decoder(self._schema)
        self._decoder = None if self._schema is None else decoder_for(self._schema)
        self._frames = ShardFrames.of(self._schema)
        self._file: Opened = storage.open(self.path)
        self._compression = compression.detect(self._file.read_at(0, HEAD.size))
        if self._compression is None:
            return storage.size(self.path) or 0
        self._file.close()
        with tempfile.TemporaryFile() as copy:
            for records in scan.checked_blocks(self.path):
                copy.write(records.data.data)
            self._file = LocalFile(os.fdopen(os.dup(copy.fileno()), "rb", buffering=0))
            return copy.tell()

    def _check_index(self, size: int) -> None:
        if self._edges[-1] != size:
            raise self._wrong_index(f"it covers {self._edges[-1]} bytes, and the file has {size}")
        for number in np.unique(np.linspace(0, len(self) - 1, min(_PROBES, len(self)), dtype=np.int64)).tolist():
            self._check_header(number)

    def _check_header(self, number: int) -> None:
        start, stop = self._edges[number : number + 2].tolist()
        if self._file.read_at(start, HEAD.size) != framing.head(stop - start - OVERHEAD):
            raise self._wrong_index(f"record {number}, of {stop - start} bytes, is not at byte {start}")

    def _wrong_index(self, reason: str) -> CorruptionError:
        return CorruptionError(
            f"the index {self._index} does not match {self.path}: {reason}. "
            "Run `tfstream index` on the file, which also tells whether it is damaged"
        )

    def _number(self, which: Any) -> int:
        number = operator.index(which)
        if not -len(self) <= number < len(self):
            raise IndexError(f"{self.path} has {len(self)} records, and no record {number}")
        return number % len(self)

    def _numbers(self, which: Any) -> Array:
        numbers = np.asarray(which)
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise TypeError(f"records are chosen by a number, a slice or a list of numbers, got {which!r:.80}")
        for extreme in (numbers.min(), numbers.max()) if numbers.size else ():
            self._number(extreme)
        return numbers.astype(np.int64) % max(len(self), 1)

    def _samples(self, numbers: list[int]) -> Iterator[dict[str, Any]]:
        if (frames := self._frames) is None:
            return iter(self._decoded(numbers, self._decode_samples))
        return frames.samples(untyped.transposed(self._decoded(numbers, frames.decoder.decode)), self.path, numbers)

    def _columns(self, numbers: Array) -> dict[str, Any]:
        if (frames := self._frames) is not None:
            columns = self._decoded(numbers.tolist(), frames.decoder.decode)
            return frames.decoder.schema.nest(frames.columns(columns, self.path, numbers.tolist()))
        if self._decoder is None:
            return untyped.columns_of([self._decoded(numbers.tolist(), untyped.Untyped().decode)])
        return self._decoder.schema.nest(self._decoded(numbers.tolist(), self._decoder.decode))

    def _decoded(self, numbers: list[int], decode: Callable[[Records], T]) -> T:
        chosen = np.array(numbers, np.int64)
        starts = self._edges[chosen]
        sizes = self._edges[chosen + 1] - starts
        if len(numbers) > 1 and (np.diff(chosen) == 1).all():
            data = self._file.read_at(int(starts[0]), int(sizes.sum()))
        else:
            data = b"".join(map(self._file.read_at, starts.tolist(), sizes.tolist()))
        try:
            return decode(Records(np.frombuffer(data, np.uint8), sizes))
        except (BadRecord, Mismatch) as error:
            failure = error
        number = numbers[failure.index]
        if self._index is not None:
            self._check_header(number)
        raise scan.located(failure, self.path, self._compression, number, int(self._edges[number]))
