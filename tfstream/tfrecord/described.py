"""The forms in which loaders return records: raw, by a schema, or by a description as in the `tfrecord` package."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema
from tfstream.tfrecord import reading
from tfstream.tfrecord.codec.example_bytes import Mismatch
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.untyped import Untyped, transposed
from tfstream.tfrecord.video import ShardFrames

Description = Sequence[str] | Mapping[str, str | None] | None

TYPES = {"byte": np.dtype(object), "float": np.dtype("float32"), "int": np.dtype("int64")}
_NAMES = {dtype: name for name, dtype in TYPES.items()}


class MissingFeature(SchemaError, KeyError):
    """Also a `KeyError`, which is what code written for the `tfrecord` package catches."""

    __str__ = SchemaError.__str__


class WrongType(SchemaError, TypeError):
    """Also a `TypeError`, which is what code written for the `tfrecord` package catches."""


class Form:
    """The base form, which returns raw payloads. `step` is the most records to decode at once."""

    step = 4096

    def decode(self, records: Records) -> list[Any]:
        """Checks CRCs, and returns an item for each record. It is passed to `RecordBlock.apply`."""
        return [memoryview(bytes(payload)) for payload in scan.checked(records).payloads()]

    def finish(self, items: list[Any], path: str, numbers: Iterable[int]) -> Iterator[Any]:
        """Turns the items from `decode` into samples. `path` and the records' `numbers` are for error messages."""
        return iter(items)


class Typed(Form):
    """Samples with the dtypes, shapes and nesting of a schema."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._decode = reading.sample_decoder(schema)
        self._frames = ShardFrames.of(schema)
        if any(field.encoding or field.default is not ... for field in schema.fields.values()):
            self.step = 32  # a sample may be far larger than its record

    def __reduce__(self) -> tuple[Any, ...]:
        return Typed, (self.schema,)

    def decode(self, records: Records) -> list[Any]:
        return self._decode(records) if self._frames is None else transposed(self._frames.decoder.decode(records))

    def finish(self, items: list[Any], path: str, numbers: Iterable[int]) -> Iterator[Any]:
        return iter(items) if self._frames is None else self._frames.samples(items, path, numbers)


class Described(Form):
    """Flat samples of 1-D arrays, and `bytes` for a single string. With `steps`, pairs of context and sequences."""

    def __init__(self, description: Description, steps: Description) -> None:
        self._context = _types("description", description)
        self._steps = None if steps is None else _types("sequence_description", steps)
        self._untyped = Untyped()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_untyped": Untyped()}

    def decode(self, records: Records) -> list[Any]:
        if self._steps is not None:
            return self._untyped.sequences(records)
        try:
            return self._untyped.decode(records).samples()
        except Mismatch:  # SequenceExamples, of which only the context is wanted
            return [context for context, _ in self._untyped.sequences(records)]

    def finish(self, items: list[Any], path: str, numbers: Iterable[int]) -> Iterator[Any]:
        for item, number in zip(items, numbers, strict=True):
            try:
                sample = self._sample(item) if self._steps is None else self._pair(item[0], item[1], self._steps)
            except (MissingFeature, WrongType) as error:
                raise type(error)(f"{path}: record {number}: {error}") from None
            yield sample

    def _sample(self, found: dict[str, Array]) -> dict[str, Any]:
        if not self._context:
            return {key: _strings(value) if value.dtype.hasobject else value for key, value in found.items()}
        return {key: _value(key, _feature(found, key), dtype) for key, dtype in self._context.items()}

    def _pair(self, context: dict[str, Array], found: dict[str, list[Array]], wanted: dict[str, Any]) -> Any:
        types = (wanted or dict.fromkeys(found)).items()
        steps = {key: [_value(key, step, dtype) for step in _feature(found, key)] for key, dtype in types}
        return self._sample(context), steps


def dtype_of(key: Any, name: Any) -> np.dtype[Any]:
    if not isinstance(name, str) or name not in TYPES:
        raise WrongType(f"{key!r:.200}: unknown type {name!r:.80}. Choose 'byte', 'float' or 'int'")
    return TYPES[name]


def _types(argument: str, description: Any) -> dict[str, Any]:
    """The dtype of each wanted key, or None for any. An empty result means all keys."""
    listed = [] if description is None else [description] if isinstance(description, str) else description
    if not isinstance(listed, Iterable) or not all(isinstance(key, str) for key in listed):
        raise WrongType(f"{argument} is a list of keys, or a dict of their types; got {description!r:.200}")
    names = listed if isinstance(listed, Mapping) else dict.fromkeys(listed)
    return {key: None if name is None else dtype_of(key, name) for key, name in names.items()}


def _feature(found: dict[str, Any], key: str) -> Any:
    try:
        return found[key]
    except KeyError:
        names = ", ".join(map(repr, found)) or "none"
        raise MissingFeature(f"it has no feature {key!r:.200}. Its features are {names:.1000}") from None


def _value(key: str, value: Array, dtype: Any) -> Any:
    if dtype is not None and value.dtype != dtype:
        if len(value):
            raise WrongType(f"{key!r:.200} is of type {_NAMES[value.dtype]!r}, not {_NAMES[dtype]!r}")
        value = np.empty(0, dtype)
    return _strings(value) if value.dtype.hasobject else value


def _strings(value: Array) -> Any:
    if len(value) == 1:
        return value[0]
    items = value.tolist()
    # An array of fixed width drops trailing NULs, and pads every short string to the length of the longest.
    wasteful = max(map(len, items), default=0) * len(items) > 64 * sum(map(len, items)) + (1 << 24)
    return value if wasteful or any(item.endswith(b"\0") for item in items) else np.array(items, bytes)
