"""The encoding `tensor`: a serialized TensorProto, as from `tf.io.serialize_tensor`."""

from __future__ import annotations

import math

import numpy as np
from google.protobuf.message import DecodeError

from tfstream import limits
from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import Encoding
from tfstream.schema.encodings import tensor_pb2
from tfstream.schema.field import Field, Shape, check_shape, check_value_size, is_text

# For each dtype: TensorFlow's enum value, the repeated field that can hold the values, and their dtype in that field.
_TYPES = {
    "float32": (1, "floats", "f4"),
    "float64": (2, "doubles", "f8"),
    "int32": (3, "ints", "i4"),
    "uint8": (4, "ints", "u1"),
    "int16": (5, "ints", "i2"),
    "int8": (6, "ints", "i1"),
    "bytes": (7, "strings", "O"),
    "str": (7, "strings", "O"),
    "complex64": (8, "complex64s", "f4"),
    "int64": (9, "int64s", "i8"),
    "bool": (10, "bools", "?"),
    "bfloat16": (14, "halves", "u2"),
    "uint16": (17, "ints", "u2"),
    "complex128": (18, "complex128s", "f8"),
    "float16": (19, "halves", "u2"),
    "uint32": (22, "uint32s", "u4"),
    "uint64": (23, "uint64s", "u8"),
}


class TensorEncoding(Encoding):
    holds_shape = True

    def check(self, field: Field) -> None:
        if field.dtype.name not in _TYPES:
            raise SchemaError(f"encoding 'tensor' cannot hold {field.dtype.name}. Use encoding='raw'")

    def pack(self, field: Field, value: Array) -> bytes:
        check_value_size(value.nbytes)
        tensor = tensor_pb2.Tensor(dtype=_TYPES[field.dtype.name][0])
        tensor.shape.SetInParent()
        for size in value.shape:
            tensor.shape.axes.add(size=size)
        if is_text(field):
            tensor.strings.extend(item.encode() if isinstance(item, str) else item for item in value.flat)
        else:
            tensor.content = value.tobytes()
        return tensor.SerializeToString()

    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        try:
            tensor = tensor_pb2.Tensor.FromString(bytes(data))
        except DecodeError:
            raise CorruptionError("not a serialized tensor") from None
        if tensor.dtype != _TYPES[field.dtype.name][0]:
            found = next((dtype for dtype, entry in _TYPES.items() if entry[0] == tensor.dtype), f"type {tensor.dtype}")
            raise SchemaError(f"the tensor holds {found}, not {field.dtype.name}")
        axes = tuple(axis.size for axis in tensor.shape.axes)
        check_shape(field, axes)
        content = tensor.content
        if not content or is_text(field):
            return _from_repeated_field(field, tensor, axes)
        if len(content) != math.prod(axes) * field.dtype.itemsize:
            raise CorruptionError(f"{len(content)} bytes do not make a tensor of shape {axes}")
        return np.frombuffer(content, field.dtype).reshape(axes).copy()


def _from_repeated_field(field: Field, tensor: tensor_pb2.Tensor, shape: tuple[int, ...]) -> Array:
    """TensorFlow pads a list that is too short by repeating its last value."""
    _, name, listed = _TYPES[field.dtype.name]
    count = math.prod(shape)
    try:
        items = getattr(tensor, name)[:]
        if is_text(field):
            values = objects([item.decode() for item in items] if field.dtype.kind == "U" else items)
        else:
            values = np.array(items, "i8" if name in ("ints", "halves") else listed).astype(listed).view(field.dtype)
    except ValueError as error:
        raise SchemaError(f"its values do not make {field.dtype.name}: {error}") from None
    pads_too_much = len(values) < count and count * values.itemsize > limits.INFLATED_BYTES
    if len(values) > count or tensor.content or pads_too_much:
        raise CorruptionError(f"{len(values)} values do not make a tensor of shape {shape}")
    result = np.zeros(count, values.dtype)
    result[: len(values)] = values
    if len(values) or is_text(field):
        result[len(values) :] = values[-1] if len(values) else field.dtype.type().item()
    return result.reshape(shape)


ENCODING = TensorEncoding()
