"""Generates plain TensorFlow code that parses the files of a schema. This module does not import TensorFlow.

Keys, defaults and the pattern enter the code only as Python literals, so nothing in a file can become code.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import IMAGES, encoding_of, is_packed, video_keys
from tfstream.schema.encodings.shuffle import Point
from tfstream.schema.field import Field, default_value, is_text
from tfstream.schema.rows import kind_of
from tfstream.schema.schema import Schema, stores_shape
from tfstream.tfrecord.io.compression import named

LIST_TYPES = {"float": "float32", "int": "int64", "raw": "string", "strings": "string"}
SIGNED = {"uint32": "int32", "uint64": "int64"}  # decode_raw lacks the first of each pair

NO_VIDEO = (
    "TensorFlow's ops cannot decode video. Read the stream with tfstream.adapters.tensorflow.dataset, "
    "or turn its frames into images with `tfstream export`"
)

_HAS = """def has(record, key):
    for message, field in ("Example", "features"), ("Features", "feature"), ("Features.FeatureEntry", "key"):
        record = tf.io.decode_proto(record, "tensorflow." + message, [field], [tf.string]).values[0]
    return tf.reduce_any(record == key)
"""
_UNSHUFFLE = """def unshuffle(data, words, word, dtype):
    planes = tf.io.decode_raw(tf.io.decode_compressed(data, "ZLIB"), tf.uint8)
    points = tf.transpose(tf.reshape(planes, [words * word.size, -1]))
    changes = tf.reshape(tf.bitcast(tf.reshape(points, [-1, word.size]), word), [-1, words])
    sums = tf.cumsum(changes - int.from_bytes(bytes([0x80] * word.size), "little", signed=True))
    values = tf.reshape(tf.bitcast(sums, tf.uint8), [-1, dtype.size])
    return tf.cast(values, dtype) if dtype == tf.bool else tf.bitcast(values, dtype)
"""
_SHAPE = """def shape_of(record, keys, shape):
    found = tf.io.parse_single_example(record, {key: tf.io.RaggedFeature(tf.int64) for key in keys})
    sizes = tf.concat([found[key] for key in keys], 0)
    axes = [[axis] for axis, size in enumerate(shape) if size < 0]
    partly = lambda: tf.tensor_scatter_nd_update(tf.constant(shape, tf.int64), axes, sizes[: len(axes)])
    return tf.cond(tf.size(sizes) == len(shape), lambda: sizes, partly)
"""


def tensorflow_lines(schema: Mapping[str, Any] | Schema, pattern: str, compression: str | None = None) -> str:
    """A program that leaves in `dataset` the samples of the files that match the glob `pattern`.

    Video is left out, and a comment says so.
    """
    schema = Schema.of(schema)
    video = video_keys(schema.fields)
    if video:
        schema = schema.select([key for key in schema.fields if key not in video])
    specs: dict[str, str] = {}
    values = {key: _Code(_value(key, field, specs)) for key, field in schema.fields.items()}
    kind = named(compression)
    option = f', compression_type="{kind.upper()}"' if kind else ""
    parts = [
        "import tensorflow as tf\n",
        *([f"# Left out: {_literal(video)}. {NO_VIDEO}.\n"] if video else []),
        f"features = {_tree({key: _Code(spec) for key, spec in specs.items()}, 0)}\n",
        *([_HAS] if any(map(needs_presence, schema.fields.values())) else []),
        *([_UNSHUFFLE] if any(field.encoding == "shuffle" for field in schema.fields.values()) else []),
        *([_SHAPE] if any(field.shape_from for field in schema.fields.values()) else []),
        "def parse(record):\n"
        "    example = tf.io.parse_single_example(record, features)\n"
        f"    return {_tree(schema.nest(values), 1)}\n",
        f"files = sorted(tf.io.gfile.glob({_literal(str(pattern))}))\n"
        f"dataset = tf.data.TFRecordDataset(files{option}).map(parse)\n",
    ]
    return "\n".join(parts)


def type_name(field: Field) -> str:
    """The TensorFlow dtype of a field. Times become int64 counts, and 8-bit floats their bits as uint8."""
    if is_text(field):
        return "string"
    return "int64" if field.dtype.kind in "mM" else "uint8" if "float8" in field.dtype.name else field.dtype.name


def value_key(key: str, field: Field) -> str:
    """The feature that holds a field's values."""
    return f"{key}/value" if stores_shape(field) else key


def needs_presence(field: Field) -> bool:
    """Whether an absent list differs from an empty one, which TensorFlow's parser cannot distinguish."""
    return kind_of(field) != "raw" and None in field.shape and field.default is not ... and field.default.size > 0


def has_pixels(field: Field) -> bool:
    return field.encoding in IMAGES and not is_text(field)


def raw_default(field: Field) -> bytes:
    """The stored string that reads as the field's default. For an image it is empty, as no image file can be."""
    if has_pixels(field):
        return b""
    if is_text(field) and field.encoding != "tensor":
        item = field.default.item()
        return item.encode() if isinstance(item, str) else bytes(item)
    return encoding_of(field).pack(field, default_value(field))


def image_options(field: Field) -> dict[str, Any]:
    """The arguments with which TensorFlow gives the pixels that Pillow gives."""
    channels = 4 if field.dtype == np.float32 else 1 if len(field.shape) == 2 else field.shape[2]
    options: dict[str, Any] = {"channels": channels if channels in (1, 3, 4) else 0}
    if field.encoding == "jpeg":
        options["dct_method"] = "INTEGER_ACCURATE"
    elif field.dtype == np.uint16:
        options["dtype"] = "uint16"
    return options


class _Code(str):
    """A Python expression, which `_tree` inserts without quotes."""


def _value(key: str, field: Field, specs: dict[str, str]) -> str:
    """The expression of one field. The features that it reads are added to `specs`."""
    feature = value_key(key, field)
    kind = kind_of(field)
    name = type_name(field)
    list_type = LIST_TYPES[kind]
    has_default = field.default is not ...
    value = f"example[{_literal(feature)}]"
    shape = _literal([-1 if n is None else n for n in field.shape])
    if stores_shape(field):
        default = f", {list(field.default.shape)}" if has_default else ""
        specs[f"{key}/shape"] = f"tf.io.FixedLenFeature([{len(field.shape)}], tf.int64{default})"
        shape = f"example[{_literal(f'{key}/shape')}]"
    elif field.shape_from:
        shape = f"shape_of(record, {_literal(list(field.shape_from))}, {shape})"
    if kind == "raw":
        specs[feature] = f"tf.io.FixedLenFeature([], tf.string{f', {_default_string(field)}' if has_default else ''})"
        return _decoded(value, field, shape)
    if None in field.shape or 0 in field.shape:  # a FixedLenFeature cannot be empty
        specs[feature] = f"tf.io.RaggedFeature(tf.{list_type})"
        if needs_presence(field):
            default = _constant(field.default.ravel(), list_type)
            value = f"tf.cond(has(record, {_literal(feature)}), lambda: {value}, lambda: {default})"
        value = value if field.shape == (None,) else _reshaped(value, field, shape)
    else:
        default = f", {_default_tensor(field, list_type)}" if has_default else ""
        specs[feature] = f"tf.io.FixedLenFeature({shape}, tf.{list_type}{default})"
    return value if name == list_type else f"tf.{'bitcast' if name == 'uint64' else 'cast'}({value}, tf.{name})"


def _decoded(value: str, field: Field, shape: str) -> str:
    name = type_name(field)
    static = _literal(list(field.shape))
    if field.encoding == "tensor":
        return f"tf.ensure_shape(tf.io.parse_tensor({value}, tf.{name}), {static})"
    if is_text(field):
        return value
    if has_pixels(field):
        options = "".join(f", {option}={_literal(given)}" for option, given in image_options(field).items())
        image = f"tf.io.decode_{field.encoding}({value}{options})"
        if field.dtype == np.float32:
            image = f"tf.bitcast({image}, tf.float32)" + "[:, :, None]" * (len(field.shape) == 3)
        elif len(field.shape) == 2:
            image += "[:, :, 0]"
        if field.default is not ...:
            image = f'tf.cond({value} == "", lambda: {_default_tensor(field, name)}, lambda: {image})'
        return f"tf.ensure_shape({image}, {static})"
    if field.encoding == "shuffle":
        words, word_bytes = Point.of(field)
        return _reshaped(f"unshuffle({value}, {words}, tf.int{8 * word_bytes}, tf.{name})", field, shape)
    if field.encoding == "zlib":
        value = f'tf.io.decode_compressed({value}, "ZLIB")'
    value = f"tf.io.decode_raw({value}, tf.{SIGNED.get(name, name)})"
    return _reshaped(f"tf.bitcast({value}, tf.{name})" if name in SIGNED else value, field, shape)


def _reshaped(value: str, field: Field, shape: str) -> str:
    value = f"tf.reshape({value}, {shape})"
    return f"tf.ensure_shape({value}, {list(field.shape)})" if stores_shape(field) or field.shape_from else value


def _default_string(field: Field) -> str:
    if not field.default.ndim and field.shape and not is_text(field) and not is_packed(field):
        return f"{field.default.tobytes()!r} * {math.prod(n or 0 for n in field.shape)}"
    return repr(raw_default(field))


def _default_tensor(field: Field, name: str) -> str:
    default = _constant(field.default, name)
    return f"tf.fill({list(field.shape)}, {default})" if field.default.ndim < len(field.shape) else default


def _constant(array: Array, name: str) -> str:
    items = (array if name == "string" else array.astype(name)).tolist()
    return f"tf.constant({_literal(items)}, tf.{name}{'' if array.size else f', {list(array.shape)}'})"


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    text = repr(value)  # which escapes whatever a terminal would act on
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value and "'" not in value else text


def _tree(node: Any, depth: int) -> str:
    if isinstance(node, _Code) or not node:
        return str(node)
    indent = "    " * depth
    if isinstance(node, tuple):
        return "(\n" + "".join(f"{indent}    {_tree(item, depth + 1)},\n" for item in node) + f"{indent})"
    lines = (f"{indent}    {_literal(key)}: {_tree(item, depth + 1)},\n" for key, item in node.items())
    return "{\n" + "".join(lines) + f"{indent}}}"
