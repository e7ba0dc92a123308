"""A drop-in replacement for the `tfrecord` package: the same names, arguments and values.

The PyTorch datasets are in `tfstream.adapters.torch`.
"""

from __future__ import annotations

import functools
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfstream.attributes import StrictAttributes
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.arrays import as_array
from tfstream.schema.batch import Array
from tfstream.schema.field import Field, fit
from tfstream.schema.rows import Kind
from tfstream.tfrecord.codec import framing, schemaless_encoder
from tfstream.tfrecord.described import Described, Description, Form, WrongType, dtype_of
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.discovery.paths import PathLike, Paths
from tfstream.tfrecord.index import write_index
from tfstream.tfrecord.io import compression
from tfstream.tfrecord.loaders import mixing
from tfstream.tfrecord.shares import Files, FileShare
from tfstream.tfrecord.writer import Writer

__all__ = [
    "TFRecordWriter",
    "create_index",
    "example_loader",
    "multi_tfrecord_loader",
    "sequence_loader",
    "tfrecord_iterator",
    "tfrecord_loader",
]

Datum = Mapping[str, tuple[Any, str]]
ShardChoice = tuple[int, int] | None

_FIELDS = {"O": Field("bytes", (None,)), "f": Field("float32", (None,)), "i": Field("int64", (None,))}
_KINDS: dict[str, Kind] = {"O": "strings", "f": "float", "i": "int"}


class TFRecordWriter(StrictAttributes):
    """Writes features that are given as `(value, type)` pairs. The type is "byte", "float" or "int".

    The file and its index appear on `close`, or when the writer is dropped. An exception that leaves a
    `with` block discards them.
    """

    def __init__(self, data_path: PathLike, compression_type: str | None = None) -> None:
        self._writer = Writer(data_path, compression=compression_type)
        self._close = weakref.finalize(self, _close, self._writer, os.getpid())

    def write(self, datum: Datum, sequence_datum: Datum | None = None) -> None:
        """Adds an Example; or a SequenceExample, whose `sequence_datum` has a list of steps for each key."""
        if sequence_datum is None:
            self._writer.write_record(self.serialize_tf_example(datum))
        else:
            self._writer.write_record(self.serialize_tf_sequence_example(datum, sequence_datum))

    def close(self) -> None:
        self._close.detach()
        self._writer.close()

    def __enter__(self) -> TFRecordWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._writer.discard()
        self.close()

    @staticmethod
    def serialize_tf_example(datum: Datum) -> bytes:
        return schemaless_encoder.example(_values(datum, _feature), bytes)

    @staticmethod
    def serialize_tf_sequence_example(context_datum: Datum, features_datum: Datum) -> bytes:
        return schemaless_encoder.sequence_example(
            _values(context_datum, _feature), _values(features_datum, _steps), bytes
        )

    @staticmethod
    def masked_crc(data: bytes) -> bytes:
        return framing.FOOT.pack(framing.masked_crc(data))


def _close(writer: Writer, owner: int) -> None:
    """A forked child must not publish its parent's file."""
    if os.getpid() == owner:
        writer.close()


def _values(datum: Any, convert: Callable[[Any, Any], Any]) -> dict[str, Any]:
    if not isinstance(datum, Mapping):
        raise WrongType(f"expected a dict of (value, type) pairs, got {type(datum).__name__}")
    values = {}
    for key, pair in datum.items():
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise WrongType(f"{key!r:.200}: expected a pair such as (1, 'int'), got {pair!r:.80}")
        dtype = dtype_of(key, pair[1])
        try:
            values[key] = convert(pair[0], dtype)
        except SchemaError as error:
            raise WrongType(f"{key!r:.200}: {error}") from None
    return values


def _array(value: Any, dtype: np.dtype[Any]) -> Array:
    array = as_array(value).reshape(-1)
    if not array.size:
        return np.empty(0, "S1" if dtype.hasobject else dtype)  # the kind of an empty list is kept
    if array.dtype == dtype and not dtype.hasobject:
        return array
    if dtype.kind == "f" and array.dtype.kind in "iu":
        return array.astype(dtype)
    return fit(_FIELDS[dtype.kind], array)


def _feature(value: Any, dtype: np.dtype[Any]) -> bytes:
    usual = schemaless_encoder.usual_feature(value, _KINDS[dtype.kind])
    return usual or schemaless_encoder.feature(_array(value, dtype))


def _steps(value: Any, dtype: np.dtype[Any]) -> list[bytes]:
    return [_feature(step, dtype) for step in schemaless_encoder.steps_of(value)]


def create_index(tfrecord_file: PathLike, index_file: PathLike) -> None:
    """Checks every record of a file, and writes its index."""
    write_index(paths.as_text(tfrecord_file), paths.as_text(index_file))


def tfrecord_iterator(
    data_path: Paths, index_path: Paths | None = None, shard: ShardChoice = None, compression_type: str | None = None
) -> Iterator[memoryview]:
    """The payload of each record. `shard=(i, n)` gives the i-th of n disjoint parts, with or without an index."""
    return _samples(data_path, index_path, Form(), shard, compression_type)


def tfrecord_loader(
    data_path: Paths,
    index_path: Paths | None = None,
    description: Description = None,
    shard: ShardChoice = None,
    sequence_description: Description = None,
    compression_type: str | None = None,
) -> Iterator[Any]:
    """A dict for each record; with a `sequence_description`, a pair of context and sequences.

    A description is a list of keys, or a dict that gives each key's type. An empty one takes all keys.
    """
    return _samples(data_path, index_path, Described(description, sequence_description), shard, compression_type)


def example_loader(
    data_path: Paths,
    index_path: Paths | None = None,
    description: Description = None,
    shard: ShardChoice = None,
    compression_type: str | None = None,
) -> Iterator[dict[str, Any]]:
    return tfrecord_loader(data_path, index_path, description, shard, None, compression_type)


def sequence_loader(
    data_path: Paths,
    index_path: Paths | None = None,
    context_description: Description = None,
    features_description: Description = None,
    shard: ShardChoice = None,
    compression_type: str | None = None,
) -> Iterator[tuple[dict[str, Any], dict[str, list[Any]]]]:
    steps = [] if features_description is None else features_description
    return tfrecord_loader(data_path, index_path, context_description, shard, steps, compression_type)


def multi_tfrecord_loader(
    data_pattern: PathLike,
    index_pattern: PathLike | None,
    splits: Mapping[Any, float],
    description: Description = None,
    sequence_description: Description = None,
    compression_type: str | None = None,
    infinite: bool = True,
    shard: ShardChoice = None,
) -> Iterator[Any]:
    """Mixes the files `data_pattern.format(name)` by the weights in `splits`. `np.random.seed` repeats the mix."""
    compression.named(compression_type)
    form = Described(description, sequence_description)
    share = _share(shard)

    def read(files: Files, share: FileShare, _: int = 0) -> Iterator[Any]:
        return files.samples(form, share)

    sources = [
        (mixing.cycled(functools.partial(read, files), share) if infinite else read(files, share), weight)
        for files, weight in mixing.splits_of(data_pattern, index_pattern, splits)
    ]
    return mixing.mixed(sources, np.random.default_rng(np.random.randint(2**31, size=4)))


def _samples(
    data: Paths, index: Paths | None, form: Form, shard: ShardChoice, compression_type: str | None
) -> Iterator[Any]:
    compression.named(compression_type)  # only checks the spelling: a file's content tells its compression
    return Files(paths.files_of(data), index).samples(form, _share(shard))


def _share(shard: ShardChoice) -> FileShare:
    try:
        number, count = (0, 1) if shard is None else map(operator.index, shard)
    except (TypeError, ValueError):
        number = count = 0
    if not 0 <= number < count:
        raise BadArgument(f"shard is a pair (i, n) with 0 <= i < n, got {shard!r:.80}")
    return FileShare(number, count)
