"""Serialized Examples to tensors, in TensorFlow's own ops alone: it runs in a graph, and needs no Python."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfstream.adapters.tensorflow.tensors import dtype_of, plain, ragged, shapes_by_size
from tfstream.errors import SchemaError
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.encodings.shuffle import Point
from tfstream.schema.field import Field, default_value, is_text
from tfstream.schema.rows import Kind, kind_of
from tfstream.schema.schema import Schema, stores_shape
from tfstream.tfrecord import tf_snippet

_COLOUR_TYPE_AT = 25  # in a PNG file
_HAS_PALETTE = b"\3"
_GREYS = b"PLTE" + bytes(level for level in range(256) for _ in range(3))
_GREY_CHUNK = struct.pack(">I", 3 * 256) + _GREYS + struct.pack(">I", zlib.crc32(_GREYS))


def parser(schema: Mapping[str, Any] | Schema) -> Callable[[Any], dict[str, Any]]:
    """A function from a batch of serialized Examples to a batch of tensors, nested as the schema is.

    A field with an axis that varies is a `RaggedTensor`. A single record gives a single sample, with none ragged.
    """
    return parser_with(Schema.of(schema), {})


def parser_with(schema: Schema, kinds: Mapping[str, Kind]) -> Callable[[Any], dict[str, Any]]:
    """`parser`, for files in which the fields in `kinds` are stored in another kind of list than tfstream writes."""
    if not len(schema):
        raise SchemaError("the schema has no fields. Pass `tfstream.open(...).schema`, or a dict of Field")
    for key in video_keys(schema.fields):
        raise SchemaError(f"{key}: {tf_snippet.NO_VIDEO}, or pass a schema without it")
    readers = {key: _FieldParser(key, field, kinds.get(key) or kind_of(field)) for key, field in schema.fields.items()}
    features = {name: spec for reader in readers.values() for name, spec in reader.features().items()}

    def parse(serialized: Any) -> dict[str, Any]:
        serialized = tf.convert_to_tensor(serialized, tf.string)
        single = serialized.shape.rank == 0
        records = serialized[None] if single else tf.ensure_shape(serialized, [None])
        parsed = tf.io.parse_example(records, features)
        return schema.nest({key: reader.tensor(parsed, records, single) for key, reader in readers.items()})

    result: Callable[[Any], dict[str, Any]] = tf.autograph.experimental.do_not_convert(parse)
    return result


class _FieldParser:
    """Builds the ops that parse one field."""

    def __init__(self, key: str, field: Field, kind: Kind) -> None:
        self._key = key
        self._field = field
        self._kind = kind
        self._feature = tf_snippet.value_key(key, field)
        self._dtype = dtype_of(field)
        self._list_dtype = tf.as_dtype(tf_snippet.LIST_TYPES[kind])
        self._varies = None in field.shape

    def features(self) -> dict[str, Any]:
        field = self._field
        has_default = field.default is not ...
        if self._kind == "raw":
            spec = tf.io.FixedLenFeature([], tf.string, tf_snippet.raw_default(field) if has_default else None)
        elif self._varies or 0 in field.shape:  # a FixedLenFeature cannot be empty
            spec = tf.io.RaggedFeature(self._list_dtype, row_splits_dtype=tf.int64)
        else:
            spec = tf.io.FixedLenFeature(field.shape, self._list_dtype, self._listed_default() if has_default else None)
        features = {self._feature: spec}
        if stores_shape(field):
            default = field.default.shape if has_default else None
            features[f"{self._key}/shape"] = tf.io.FixedLenFeature([len(field.shape)], tf.int64, default)
        return features

    def tensor(self, parsed: dict[str, Any], records: Any, single: bool) -> Any:
        field = self._field
        stored = parsed[self._feature]
        count = records.shape[0]
        if not self._varies:
            column = self._fixed(stored, tf.size(records))
            return tf.ensure_shape(column[0], field.shape) if single else tf.ensure_shape(column, [count, *field.shape])
        if self._kind == "raw" and field.encoding not in (None, "raw", "zlib", "shuffle"):
            values, shapes = self._one_by_one(stored, self._decoded, len(field.shape))
        else:
            values, sizes = self._joined(stored) if self._kind == "raw" else self._lists(stored, records)
            shapes = self._shapes(parsed, records, sizes)
            known = np.array([-1 if size is None else size for size in field.shape])
            fits = tf.reduce_all((shapes >= 0) & ((shapes == known) | (known < 0)))
            fits &= tf.reduce_all(tf.reduce_prod(shapes, axis=1) == sizes)
            values = self._checked(values, fits, f"its values do not make the shape {field.shape}")
        if single:
            return tf.ensure_shape(tf.reshape(values, shapes[0]), field.shape)
        return ragged(values, shapes, field, count)

    def _fixed(self, stored: Any, count: Any) -> Any:
        field = self._field
        if self._kind != "raw":
            return (
                tf.reshape(self._cast(stored.values), [count, *field.shape]) if 0 in field.shape else self._cast(stored)
            )
        if field.encoding == "tensor" or tf_snippet.has_pixels(field):
            return tf.map_fn(self._decoded, stored, fn_output_signature=tf.TensorSpec(field.shape, self._dtype))
        if is_text(field):
            return stored
        stored = self._inflated(stored)
        size = math.prod(n or 0 for n in field.shape) * field.dtype.itemsize
        fits = tf.reduce_all(tf.strings.length(stored) == size)
        stored = self._checked(stored, fits, f"its bytes do not make {field.dtype.name} of shape {field.shape}")
        numbers = self._unshuffled(stored) if field.encoding == "shuffle" else self._numbers(stored)
        return tf.reshape(numbers, [count, *field.shape])

    def _joined(self, stored: Any) -> tuple[Any, Any]:
        """The values of all raw byte strings as one flat tensor, and how many each record has."""
        stored = self._inflated(stored)
        size = self._field.dtype.itemsize
        lengths = tf.cast(tf.strings.length(stored), tf.int64)
        fits = tf.reduce_all(lengths % size == 0)
        stored = self._checked(stored, fits, f"its bytes do not make {self._field.dtype.name}")
        if self._field.encoding == "shuffle":
            return self._one_by_one(stored, lambda one: self._unshuffled(one[None]), 1)[0], lengths // size
        return self._numbers(tf.strings.reduce_join(stored)), lengths // size

    def _lists(self, stored: Any, records: Any) -> tuple[Any, Any]:
        field = self._field
        if field.default is not ... and field.default.size:
            # The parser gives an absent list as an empty one. Each absent one is replaced by a last row, the default.
            default = tf.RaggedTensor.from_tensor(tf.reshape(self._listed_default(), [1, -1]))
            rows = tf.where(self._present(records), tf.range(tf.size(records)), tf.size(records))
            stored = tf.gather(tf.concat([stored, default], 0), rows)
        return self._cast(stored.values), stored.row_lengths()

    def _present(self, records: Any) -> Any:
        """Whether each record has this field's feature."""
        for message, name in ("Example", "features"), ("Features", "feature"), ("Features.FeatureEntry", "key"):
            records = tf.io.decode_proto(records, f"tensorflow.{message}", [name], [tf.string]).values[0]
        return tf.reduce_any(records == self._feature, axis=[1, 2, 3])

    def _shapes(self, parsed: dict[str, Any], records: Any, sizes: Any) -> Any:
        field = self._field
        if stores_shape(field):
            return parsed[f"{self._key}/shape"]
        if not field.shape_from:
            return shapes_by_size(sizes, field)
        # These features may be fields too, so they are parsed apart.
        spec = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True, default_value=-1)
        found = tf.io.parse_example(records, dict.fromkeys(field.shape_from, spec))
        given = tf.concat([found[name] for name in field.shape_from], axis=1)
        all_axes = tf.shape(given)[1] == len(field.shape)  # or else only those that vary are given
        places = iter(range(len(field.shape)))
        given = tf.pad(given, [[0, 0], [0, len(field.shape)]], constant_values=-1)
        axes = [given[:, next(places)] if size is None else tf.ones_like(sizes) * size for size in field.shape]
        shapes = tf.where(all_axes, given[:, : len(field.shape)], tf.stack(axes, axis=1))
        if field.default is ...:
            return shapes
        return tf.where(self._present(records)[:, None], shapes, np.array(field.default.shape, np.int64))

    def _one_by_one(self, stored: Any, decode: Callable[[Any], Any], axes: int) -> tuple[Any, Any]:
        """The flat values and the shapes of strings that must be decoded one at a time, such as images."""

        def step(number: Any, values: Any, shapes: Any) -> tuple[Any, Any, Any]:
            value = decode(stored[number])
            flat, shape = tf.reshape(value, [-1]), tf.shape(value, tf.int64)
            return number + 1, values.write(number, flat), shapes.write(number, shape)

        count = tf.size(stored)
        values = tf.TensorArray(self._dtype, count, infer_shape=False, element_shape=[None])
        shapes = tf.TensorArray(tf.int64, count, element_shape=[axes])
        _, values, shapes = tf.while_loop(lambda number, *_: number < count, step, (0, values, shapes))
        return values.concat(), shapes.stack()

    def _decoded(self, stored: Any) -> Any:
        field = self._field
        if field.encoding == "tensor":
            value = tf.io.parse_tensor(stored, self._dtype)
        elif field.default is ...:
            value = self._pixels(stored)
        else:
            value = tf.cond(stored == "", lambda: tf.constant(default_value(field)), lambda: self._pixels(stored))
        return tf.ensure_shape(value, field.shape)

    def _pixels(self, stored: Any) -> Any:
        field = self._field
        options = tf_snippet.image_options(field)
        if field.encoding == "png" and field.dtype == np.uint8 and options["channels"] == 1:
            stored = _with_grey_palette(stored)
        pixels = getattr(tf.io, f"decode_{field.encoding}")(stored, **options)
        if field.dtype == np.float32:
            pixels = tf.bitcast(pixels, tf.float32)[:, :, None]
        return pixels if len(field.shape) == 3 else pixels[:, :, 0]

    def _inflated(self, stored: Any) -> Any:
        return tf.io.decode_compressed(stored, "ZLIB") if self._field.encoding in ("zlib", "shuffle") else stored

    def _unshuffled(self, stored: Any) -> Any:
        """The flat values of inflated strings of one size."""
        point = Point.of(self._field)
        word = tf.as_dtype(f"int{8 * point.word_bytes}")
        data = tf.io.decode_raw(stored, tf.uint8)
        count, length = tf.shape(data)[0], tf.shape(data)[1] // point.planes
        points = tf.transpose(tf.reshape(data, [count, point.planes, length]), [0, 2, 1])
        changes = tf.reshape(tf.bitcast(tf.reshape(points, [-1, word.size]), word), [count, length, point.words])
        sums = tf.cumsum(changes - point.bias.view(word.as_numpy_dtype), axis=1)
        values = tf.reshape(tf.bitcast(sums, tf.uint8), [-1, self._dtype.size])
        return tf.reshape(values != 0 if self._dtype == tf.bool else tf.bitcast(values, self._dtype), [-1])

    def _numbers(self, stored: Any) -> Any:
        signed = tf_snippet.SIGNED.get(self._dtype.name)
        numbers = tf.io.decode_raw(stored, signed or self._dtype)
        return tf.bitcast(numbers, self._dtype) if signed else numbers

    def _cast(self, values: Any) -> Any:
        if values.dtype == self._dtype:
            return values
        if self._dtype == tf.uint64:
            return tf.bitcast(values, tf.uint64)
        result = tf.cast(values, self._dtype)
        if values.dtype != tf.int64:
            return result
        fits = tf.reduce_all(tf.cast(result, tf.int64) == values)
        return self._checked(result, fits, f"a value does not fit {self._dtype.name}. Declare it as int64")

    def _listed_default(self) -> Any:
        default = plain(default_value(self._field), self._field)
        return tf.constant(
            default if is_text(self._field) else default.astype(self._list_dtype.as_numpy_dtype), self._list_dtype
        )

    def _checked(self, value: Any, fits: Any, problem: str) -> Any:
        message = f"{self._key}: {problem}"
        with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[tf.constant(message)])]):
            return tf.identity(value)


def _with_grey_palette(png: Any) -> Any:
    """Makes TensorFlow read a mask's classes from a PNG with a palette. Left alone, it gives the colours' brightness.

    In the new palette, index n is the grey n. As in our own decoder, a palette of greys stays.
    """

    def replaced() -> Any:
        # A chunk is the size of its data, its type, the data and a CRC.
        before, after = tf.unstack(tf.strings.split(png, b"PLTE", maxsplit=1), 2)
        start = tf.strings.length(before) - 4
        size = tf.io.decode_raw(tf.strings.substr(before, start, 4), tf.int32, little_endian=False)[0]
        colours = tf.reshape(tf.io.decode_raw(tf.strings.substr(after, 0, size), tf.uint8), (-1, 3))
        grey = tf.strings.substr(before, 0, start) + _GREY_CHUNK + tf.strings.substr(after, size + 4, -1)
        return tf.where(tf.reduce_all(colours == colours[:, :1]), png, grey)

    return tf.cond(tf.strings.substr(png, _COLOUR_TYPE_AT, 1) == _HAS_PALETTE, replaced, lambda: png)
