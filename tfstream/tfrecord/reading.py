"""Reads whole files in order: as payloads, as samples or as columns. Every CRC is checked."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema.batch import Columns
from tfstream.schema.schema import Schema
from tfstream.text import logger
from tfstream.tfrecord import untyped
from tfstream.tfrecord.codec import example_bytes
from tfstream.tfrecord.codec.decoder import DecodeBudget, Decoder
from tfstream.tfrecord.codec.framing import CACHE_BYTES, Records
from tfstream.tfrecord.discovery.paths import Declared, Paths, require_same_schema, schema_beside, schema_stamp, select
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.storage import storage_of
from tfstream.tfrecord.tfds.tfds_features import decoder_for
from tfstream.tfrecord.untyped import Sample, Sequences, Untyped, UntypedBlock
from tfstream.tfrecord.video import ShardFrames

log = logger()

T = TypeVar("T")
Stamps = dict[str, int | None]
"""The `schema_stamp` of each file that is read with the schema beside it."""


def records(paths: Paths, *, split: str | None = None) -> Iterator[bytes]:
    """The payload of each record, whatever it holds. CRCs are checked, and compression is detected.

    Args:
        paths: a file, a glob or a folder, or a list of them.
        split: which split to read, where `paths` is the folder of a TensorFlow Datasets dataset.
    """
    files = select(paths, None, split).files
    return (bytes(payload) for path in files for block in scan.checked_blocks(path) for payload in block.payloads())


def read(paths: Paths, schema: Declared = None, *, split: str | None = None) -> Iterator[dict[str, Any]]:
    """Each record as a sample.

    Args:
        paths: a file, a glob or a folder, or a list of them.
        schema: a nested dict of `Field`: the fields to read. By default it is the schema beside the files.
            With none, each feature of a record is a 1-D array of int64, float32 or `bytes` objects.
        split: which split to read, where `paths` is the folder of a TensorFlow Datasets dataset.
    """
    selection = select(paths, schema, split)
    stamps = _stamps(selection.files, schema)
    try:
        schemas = [selection.common_schema()] * len(selection.files)
    except SchemaError:
        schemas = [schema_beside(path) for path in selection.files]
    return _samples(selection.files, schemas, stamps)


def read_sequences(paths: Paths) -> Iterator[tuple[Sample, Sequences]]:
    """Each SequenceExample as its context, and for each key the list of its steps. All values are 1-D arrays."""
    files = select(paths).files
    decode = Untyped().sequences
    blocks = (block for path in files for block in scan.blocks(path, CACHE_BYTES))
    return (pair for block in blocks for pairs in block.apply(decode) for pair in pairs)


def load(paths: Paths, schema: Declared = None, *, split: str | None = None) -> dict[str, Any]:
    """All records as columns. The arguments are those of `read`.

    With no schema, a feature's column has the shape `(records, length)` if its length is always the same.
    Otherwise it is an object array of 1-D arrays, which are empty where a record lacks the feature.
    """
    selection = select(paths, schema, split)
    stamps = _stamps(selection.files, schema)
    files = selection.files
    known = selection.common_schema()
    file_bytes = sum(storage_of(path).size(path) or 0 for path in files)
    if known is None:
        decode = Untyped().decode
        parts = (part for path in files for block in scan.blocks(path) for part in block.apply(decode))
        return untyped.columns_of(_merged(parts, file_bytes))
    reader = ColumnReader(known)
    gathered = _GrowingColumns(reader.empty(), file_bytes)
    for path in files:
        for columns in _unless_replaced(reader.columns(path), path, stamps):
            gathered.add(columns)
    return known.nest(gathered.finish())


class ColumnReader:
    """Reads files of one schema as flat columns, block by block. `gone` counts the samples that it has left out."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.gone = 0
        self._frames = ShardFrames.of(schema)
        self._decoder = decoder_for(schema) if self._frames is None else self._frames.decoder

    def empty(self) -> Columns:
        columns = self._decoder.decode(Records.join([]))
        return columns if self._frames is None else self._frames.readable(columns, "")

    def columns(self, path: str) -> Iterator[Columns]:
        blocks = _columns_in(path, self._decoder)
        return blocks if self._frames is None else self._with_frames(blocks, path, self._frames)

    def _with_frames(self, blocks: Iterator[Columns], path: str, frames: ShardFrames) -> Iterator[Columns]:
        frames.forget_shards()
        key = next(iter(self.schema.fields))
        before = self.gone
        try:
            for block in blocks:
                columns = frames.readable(block, path)
                self.gone += len(block[key]) - len(columns[key])
                if len(columns[key]):
                    yield columns
        finally:
            if self.gone > before:
                log.warning(
                    "tfstream: %s: skipped %d samples whose video frames depend on samples that are gone",
                    *(path, self.gone - before),
                )


def _columns_in(path: str, decoder: Decoder) -> Iterator[Columns]:
    budget = DecodeBudget(decoder.schema)
    for block in scan.blocks(path):
        if not block.first:
            next(block.slice(0, 1).apply(_refuse_opaque))
        stop = 0
        while stop < len(block.records):
            start, stop = stop, stop + budget.count
            for columns in block.slice(start, stop).apply(decoder.decode):
                budget.measure(columns)
                yield columns


def _samples_of(schema: Schema, columns: Columns) -> list[dict[str, Any]]:
    """Flat columns as nested samples."""
    flat = untyped.transposed(columns)
    return flat if schema.is_flat else [schema.nest(sample) for sample in flat]


def sample_decoder(schema: Schema | None) -> Callable[[Records], list[dict[str, Any]]]:
    """A function that checks and decodes records, for `RecordBlock.apply`. Video needs `ShardFrames` instead."""
    if schema is None:
        untyped_decoder = Untyped()
        return lambda records: untyped_decoder.decode(records).samples()
    decoder = decoder_for(schema)
    return lambda records: _samples_of(decoder.schema, decoder.decode(records))


def _stamps(files: list[str], declared: Declared) -> Stamps:
    return {path: schema_stamp(path) for path in files} if declared is None else {}


def _unless_replaced(blocks: Iterator[T], path: str, stamps: Stamps) -> Iterator[T]:
    """Raises if the file's schema has changed. One check is enough: after the first block, the file is open."""
    for number, block in enumerate(blocks):
        if not number and path in stamps:
            require_same_schema(path, stamps[path])
        yield block


def _samples(files: list[str], schemas: list[Schema | None], stamps: Stamps) -> Iterator[dict[str, Any]]:
    reader = None
    decode_untyped = sample_decoder(None)
    for path, schema in zip(files, schemas, strict=True):
        if schema is None:
            for block in _unless_replaced(scan.blocks(path), path, stamps):
                for samples in block.apply(decode_untyped):
                    yield from samples
            continue
        if reader is None or reader.schema is not schema:
            reader = ColumnReader(schema)
        for columns in _unless_replaced(reader.columns(path), path, stamps):
            yield from _samples_of(schema, columns)


def _refuse_opaque(records: Records) -> None:
    if untyped.message_of(next(scan.checked(records).payloads())) == "opaque":
        raise example_bytes.not_example(0)


def _merged(parts: Iterator[UntypedBlock], file_bytes: int) -> Iterator[UntypedBlock]:
    """Joins each run of blocks that have columns of the same keys, dtypes and lengths."""

    def form_of(part: UntypedBlock) -> dict[str, tuple[Any, int]]:
        return {key: (column.dtype, column.shape[1]) for key, column in (part.columns or {}).items()}

    for form, run in itertools.groupby(parts, form_of):
        if not form:
            yield from run
            continue
        gathered = _GrowingColumns({key: np.empty((0, n), dtype) for key, (dtype, n) in form.items()}, file_bytes)
        for part in run:
            gathered.add(part.columns or {})
        yield UntypedBlock(gathered.count, gathered.finish())


class _GrowingColumns:
    """Columns that grow in place, because concatenating blocks would take twice the memory."""

    def __init__(self, empty: Columns, file_bytes: int) -> None:
        sample_bytes = sum(math.prod(column.shape[1:]) * column.itemsize for column in empty.values())
        # Pages that are never touched cost no memory, so the first guess is generous.
        room = min(file_bytes, 4 * limits.GIB) // (sample_bytes + 16)
        self.count = 0
        self._columns = {
            key: column if column.dtype == object else np.empty((room, *column.shape[1:]), column.dtype)
            for key, column in empty.items()
        }

    def add(self, columns: Columns) -> None:
        start = self.count
        for key, column in columns.items():
            self.count = start + len(column)
            if self.count > len(self._columns[key]):
                self._resize(key, self.count + self.count // 8)
            self._columns[key][start : self.count] = column

    def finish(self) -> Columns:
        for key in self._columns:
            self._resize(key, self.count)
        return self._columns

    def _resize(self, key: str, count: int) -> None:
        self._columns[key].resize((count, *self._columns[key].shape[1:]), refcheck=False)
