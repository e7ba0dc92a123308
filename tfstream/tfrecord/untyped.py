"""Decodes records with no schema: each feature is a 1-D array of int64, float32 or `bytes` objects.

Protobuf is the reference. A block's first record always takes it, and shows the codec's fast paths what to look for.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError

from tfstream.errors import SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field
from tfstream.schema.rows import Buffer, Kind, RowLayout
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import example_bytes, example_pb2, framing
from tfstream.tfrecord.codec.example_bytes import Mismatch
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.fixed_layout import FixedLayoutReader
from tfstream.tfrecord.codec.framing import Records

Sample = dict[str, Array]
Sequences = dict[str, list[Array]]
Message = Literal["example", "sequence", "opaque"]

_KINDS: dict[str, Kind] = {"i": "int", "f": "float", "O": "raw"}
_FEW = 32  # up to this many records, protobuf is faster than either fast path


def message_of(payload: Buffer) -> Message:
    """What a payload is. Protobuf parses many other messages as an Example, but then finds unknown fields."""
    try:
        message = example_pb2.SequenceExample.FromString(bytes(payload))
        nested = any(
            key.startswith("\n") and not message.context.feature[key].ByteSize() for key in message.context.feature
        )
    except (DecodeError, UnicodeDecodeError):
        return "opaque"
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if nested or message.ByteSize() != size:
        return "opaque"
    return "sequence" if message.feature_lists.feature_list else "example"


def transposed(columns: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Flat columns as flat samples."""
    return list(map(dict, map(zip, itertools.repeat(list(columns)), zip(*columns.values(), strict=True))))


class _ArrayBuilder:
    """Stores a Feature's array at `holder[place]`. Integers wait for `finish`, which decodes all of them at once."""

    def __init__(self, dtypes: dict[str, Any]) -> None:
        self._dtypes = dtypes
        self._runs: list[bytes] = []
        self._integers: list[tuple[Any, Any, int]] = []
        self._kindless: list[tuple[Any, Any, str]] = []

    def put(self, holder: Any, place: Any, key: str, feature: Any, index: int) -> None:
        kind = feature.WhichOneof("kind")
        if kind == "int64_list":
            self._runs.append(example_bytes.packed(feature.int64_list, "int", index))
            self._integers.append((holder, place, index))
            self._dtypes[key] = np.int64
        elif kind == "float_list":
            holder[place] = np.frombuffer(example_bytes.packed(feature.float_list, "float", index), np.float32).copy()
            self._dtypes[key] = np.float32
        elif kind == "bytes_list":
            holder[place] = objects(feature.bytes_list.value[:])
            self._dtypes[key] = object
        else:
            self._kindless.append((holder, place, key))

    def sample(self, present: Any, index: int) -> Sample:
        sample: dict[str, Any] = dict.fromkeys(sorted(present))
        for key in sample:
            self.put(sample, key, key, present[key], index)
        return sample

    def finish(self) -> None:
        for holder, place, key in self._kindless:
            holder[place] = np.empty(0, self._dtypes.get(key, np.float32))
        if not self._runs:
            return
        with example_bytes.renumbered([index for _, _, index in self._integers]):
            arrays = example_bytes.integer_arrays("", self._runs, np.dtype(np.int64))
        for (holder, place, _), array in zip(self._integers, arrays, strict=True):
            holder[place] = array


@dataclass(frozen=True)
class UntypedBlock:
    """Decoded records: `(count, length)` columns if they all have the same features and lengths, or else samples."""

    count: int
    columns: Columns | None = None
    listed: list[Sample] | None = None

    def samples(self) -> list[Sample]:
        return (self.listed or []) if self.columns is None else transposed(self.columns)


class Untyped:
    """Decodes Examples. A feature with no kind is empty, with the dtype that its key has had so far."""

    _fast_path: FixedLayoutReader | None = None  # a class attribute, because saved pickles lack it

    def __init__(self) -> None:
        self._dtypes: dict[str, Any] = {}
        self._step_dtypes: dict[str, Any] = {}

    def decode(self, records: Records) -> UntypedBlock:
        count = len(records)
        if count <= _FEW:
            return UntypedBlock(count, listed=self._samples(records))
        first = self._samples(records.slice(0, 1))[0]
        # Many sizes mean many layouts, which would be learnt in vain.
        few_sizes = len(set(records.sizes[:_FEW].tolist())) <= _FEW // 4
        found = self._read_fixed(records, first) if few_sizes else None
        if found is None:
            return UntypedBlock(count, listed=self._samples(records, first))
        columns, rest = found
        if not rest:
            return UntypedBlock(count, columns)
        with example_bytes.renumbered(rest):
            others = self._samples(records.take(rest), first)
        if all(_form(sample) == _form(first) for sample in others):
            for key, column in columns.items():
                column[rest] = [sample[key] for sample in others]
            return UntypedBlock(count, columns)
        samples = transposed(columns)
        for index, sample in zip(rest, others, strict=True):
            samples[index] = sample
        return UntypedBlock(count, listed=samples)

    def sequences(self, records: Records) -> list[tuple[Sample, Sequences]]:
        framing.check(records)
        context = _ArrayBuilder(self._dtypes)
        steps = _ArrayBuilder(self._step_dtypes)
        result = []
        for index, payload in enumerate(records.payloads()):
            if message_of(payload) == "opaque":
                raise example_bytes.not_example(index, "SequenceExample")
            message: Any = example_bytes.parse([payload], example_pb2.SequenceExample)[0]
            sequences: dict[str, list[Any]] = {}
            for key in sorted(message.feature_lists.feature_list):
                listed = message.feature_lists.feature_list[key].feature
                sequences[key] = [None] * len(listed)
                for step, feature in enumerate(listed):
                    steps.put(sequences[key], step, key, feature, index)
            result.append((context.sample(message.context.feature, index), sequences))
        context.finish()
        steps.finish()
        return result

    def _samples(self, records: Records, first: Sample | None = None) -> list[Sample]:
        """`first` is the sample of the block's first record, if that has already been decoded."""
        framing.check(records)
        if first and (samples := _from_table(records, first)):
            return samples
        arrays = _ArrayBuilder(self._dtypes)
        samples = []
        payloads = list(records.payloads())
        for index, (payload, example) in enumerate(zip(payloads, example_bytes.parse(payloads), strict=True)):
            present = example.features.feature
            # `message_of` is slow, so it sees only a block's first record, and records that look unusual.
            unusual = not present or example_bytes.only_field_start(payload) == len(payload)
            if unusual or (first is None and not index):
                message = message_of(payload)
                if message == "sequence":
                    raise Mismatch("it is a SequenceExample. tfstream.tfrecord.read_sequences reads those", index)
                if message == "opaque":
                    raise example_bytes.not_example(index)
            samples.append(arrays.sample(present, index))
        arrays.finish()
        return samples

    def _read_fixed(self, records: Records, sample: Sample) -> tuple[Columns, list[int]] | None:
        """Fast path: `FixedLayoutReader.read`, for the records that have just the features and lengths of `sample`."""
        if not sample or any(value.dtype == object for value in sample.values()):
            return None
        try:
            schema = Schema([((key,), Field(value.dtype, value.shape)) for key, value in sample.items()])
        except SchemaError:
            return None
        reader = self._fast_path
        if reader is None or reader.row_layout.schema != schema:
            reader = self._fast_path = FixedLayoutReader(RowLayout(schema), exact=True)
        return reader.read(records)


def _from_table(records: Records, like: Sample) -> list[Sample] | None:
    """Fast path: the samples, if every record has just the features of `like`, of the same kinds."""
    single = all(len(value) == 1 for value in like.values() if value.dtype == object)
    table = FeatureTable.of(records) if single else None
    if table is None or table.entries != len(like) * len(records):
        return None
    columns = []
    for key, value in like.items():
        kind = _KINDS[value.dtype.kind]
        runs = table.runs(key, kind, empty=True)
        if runs is None:
            return None
        if kind == "int":
            columns.append(example_bytes.integer_arrays(key, runs, value.dtype))
        elif kind == "float":
            columns.append([np.frombuffer(run, np.float32).copy() for run in runs])
        else:
            columns.append(list(map(np.ndarray.copy, objects(map(bytes, runs)).reshape(-1, 1))))
    return transposed(dict(zip(like, columns, strict=True)))


def _form(sample: Sample) -> list[tuple[str, Any, int]]:
    return [(key, value.dtype, len(value)) for key, value in sample.items()]


def columns_of(parts: Iterable[UntypedBlock]) -> Columns:
    """A column for each key: `(count, length)` if its lengths all agree, or else objects, each a 1-D array."""
    pieces: dict[str, list[tuple[int, Array]]] = {}
    count = 0
    for part in parts:
        columns = part.columns
        if columns is None:
            samples = part.samples()
            keys = {key for sample in samples for key in sample}
            columns = {key: _stacked([sample.get(key) for sample in samples]) for key in keys}
        for key, column in columns.items():
            pieces.setdefault(key, []).append((count, column))
        count += part.count
    return {key: _joined(pieces.pop(key), count) for key in sorted(pieces)}


def _stacked(values: list[Any]) -> Array:
    forms = {None if value is None else (value.dtype, len(value)) for value in values}
    return np.concatenate(values).reshape(len(values), len(values[0])) if len(forms) == 1 else objects(values)


def _joined(pieces: list[tuple[int, Array]], count: int) -> Array:
    columns = [column for _, column in pieces]
    if sum(map(len, columns)) == count and columns[0].ndim == 2 and len({(c.dtype, c.shape[1:]) for c in columns}) == 1:
        return columns[0] if len(columns) == 1 else np.concatenate(columns)
    values: list[Any] = [None] * count
    for first, column in pieces:
        values[first : first + len(column)] = column
    present = [value for value in values if value is not None]
    # An empty feature may have had no kind, so the dtype comes from a feature that has values.
    empty = np.empty(0, next((value for value in present if len(value)), present[-1]).dtype)
    return objects(empty if value is None or not len(value) else value for value in values)
