"""Serializes features that no schema describes, such as those of a SequenceExample."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tfstream.errors import SchemaError
from tfstream.schema.arrays import as_array
from tfstream.schema.field import Field, fit
from tfstream.schema.rows import Kind
from tfstream.tfrecord.codec import example_bytes, example_pb2, varint
from tfstream.tfrecord.codec.example_bytes import FIRST, SECOND, field, list_opening

_FIELDS = {"float": Field("float32", (None,)), "strings": Field("bytes", (None,))}
_TEXT = Field("str")
_FEW = 1024  # up to this many numbers, a Python list is faster than numpy
_PLAIN: dict[Kind, set[type]] = {"int": {int}, "float": {float, int, bool}, "strings": {bytes}}

Serializer = Callable[[Any], bytes]


def feature(value: Any) -> bytes:
    """A Feature of these values, flattened. Floats round to float32, the only float that a feature has."""
    array = as_array(value).reshape(-1)
    kind: Kind = "strings" if array.dtype == object else "int" if array.dtype.kind in "biu" else "float"
    if not array.size and isinstance(value, (list, tuple)):
        return b""  # an empty list has no dtype, and TensorFlow reads a feature with no kind as any
    if (usual := usual_feature(array, kind)) is not None:
        return usual
    if kind == "strings":
        items = [fit(_TEXT, item).item().encode() if isinstance(item, str) else item for item in array]
        data = example_bytes.string_list(fit(_FIELDS[kind], items))
    elif kind == "float":
        data = fit(_FIELDS[kind], array).tobytes()
    else:
        data = varint.encode(array.astype(np.uint64), np.array([0, len(array)]))[0].tobytes()
    return list_opening(kind, len(data)) + data


def usual_feature(value: Any, kind: Kind) -> bytes | None:
    """Fast path: the Feature of values that need no conversion to `kind`. For other values it returns None."""
    if type(value) is np.ndarray or isinstance(value, np.number):
        if kind == "float" and value.dtype == np.float32:
            return list_opening(kind, value.nbytes) + value.tobytes()
        if value.size > _FEW or value.dtype.kind not in "biufO":
            return None
        value = value.ravel().tolist()
    elif type(value) is not list and type(value) is not tuple:
        value = [value]
    if not _PLAIN[kind].issuperset(map(type, value)):
        return None
    try:
        if kind == "int":
            numbers = example_pb2.Int64List(value=value)
            return field(example_bytes.TAGS[kind], numbers.SerializeToString())
        data = struct.pack(f"<{len(value)}f", *value) if kind == "float" else example_bytes.string_list(value)
    except (OverflowError, TypeError, ValueError, struct.error):
        return None
    return list_opening(kind, len(data)) + data


def example(values: Mapping[str, Any], serialize: Serializer = feature) -> bytes:
    """A serialized Example."""
    return field(FIRST, _map(values, serialize))


def sequence_example(
    context: Mapping[str, Any], sequences: Mapping[str, Iterable[Any]], serialize: Serializer = feature
) -> bytes:
    """A serialized SequenceExample. Each value of `sequences` has one item for each step."""
    return example(context, serialize) + field(SECOND, _map(sequences, functools.partial(_feature_list, serialize)))


def steps_of(value: Any) -> Iterable[Any]:
    if isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        raise SchemaError(f"expected a list of steps, got {type(value).__name__}")
    return value


def _feature_list(serialize: Serializer, steps: Any) -> bytes:
    return b"".join([field(FIRST, serialize(step)) for step in steps_of(steps)])


@functools.lru_cache(maxsize=4096)
def _key_opening(key: Any, length: int) -> bytes:
    plain = type(key) is str and key.isascii()
    return example_bytes.key_opening(key if plain else fit(_TEXT, key).item(), length)


def _map(values: Any, serialize: Serializer) -> bytes:
    if not isinstance(values, Mapping):
        raise SchemaError(f"expected a dict of features, got {type(values).__name__}")
    pieces = []
    for key, value in values.items():
        try:
            data = serialize(value)
            pieces += [_key_opening(key, len(data)), data]
        except SchemaError as error:
            raise SchemaError(f"{key!s:.200}: {error}") from None
    return b"".join(pieces)
