"""Reads the features.json of TensorFlow Datasets as a schema, and decodes what no plain `Field` describes.

A sequence adds a leading axis to every field inside it. Where its items are packed one by one (images, zlib), or
are sequences themselves, the stored features are decoded as they are and then put together.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema import dtypes
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import IMAGES, encoding_of
from tfstream.schema.encodings import images
from tfstream.schema.field import Field, Shape, check_shape
from tfstream.schema.schema import Schema, stores_shape
from tfstream.schema.tree import Path, key_of
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.example_bytes import Mismatch
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.codec.scattered import Scattered

_ENCODINGS = {"none": None, "bytes": "raw", "zlib": "zlib"}
# Older versions of features.json name a class where newer ones have a JSON member. This maps the first to the second.
_MEMBERS = {"FeaturesDict": "featuresDict", "ClassLabel": "classLabel", "BBoxFeature": "boundingBox"}
_MEMBERS.update(Dataset="sequence", Scalar="tensor", TranslationVariableLanguages="translation")


@dataclass(frozen=True)
class Leaf:
    """One field, inside sequences of these lengths, outermost first."""

    path: Path
    item: Field
    lengths: Shape

    @property
    def is_plain(self) -> bool:
        return len(self.lengths) < 2 and not self._is_packed and self.item.encoding not in IMAGES

    @property
    def _is_packed(self) -> bool:
        return self.item.encoding in IMAGES or bool(self.lengths and self.item.encoding)

    def field(self) -> Field:
        item = self.item
        if not self.lengths:
            return item
        return Field(item.dtype, (*self.lengths, *item.shape), doc=item.doc, labels=item.labels)

    def stored(self) -> dict[str, Field]:
        """The features that hold this field: first its values, and then their shapes or the lengths of their rows."""
        key = key_of(self.path)
        item = self.item
        many = (None,) if self.lengths else ()
        if self.is_plain:
            return {key: self.field()}
        values = Field("bytes", many) if self._is_packed else Field(item.dtype, (None, *item.shape))
        if len(self.lengths) > 1:
            rows = {f"{key}/ragged_row_lengths_{n}": Field("int64", many) for n in range(len(self.lengths) - 1)}
            return {f"{key}/ragged_flat_values": values, **rows}
        if stores_shape(item):
            return {f"{key}/value": values, f"{key}/shape": Field("int64", (None, len(item.shape)))}
        return {key: values}

    def value(self, values: Any, *extras: Array) -> Array:
        """One record's value from its stored features."""
        item = self.item
        if not self.lengths:
            return unpack(item, values, item.shape)
        if self._is_packed:
            shapes = [tuple(shape) for shape in extras[0].tolist()] if stores_shape(item) else None
            if shapes is not None and len(shapes) != len(values):
                raise SchemaError(f"{len(values)} values have {len(shapes)} shapes")
            items = [unpack(item, data, shapes[n] if shapes else item.shape) for n, data in enumerate(values)]
            values = _column(item, items)
        for rows in reversed(extras) if len(self.lengths) > 1 else ():
            if rows.sum() != len(values) or (rows < 0).any():
                raise SchemaError(f"rows of {rows.sum()} values in all do not fit {len(values)} values")
            values = objects(values[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(rows)]))
        if self.lengths[0] not in (None, len(values)):
            raise SchemaError(f"a sequence of {len(values)} items is not one of {self.lengths[0]}")
        result: Array = values
        return result


class Assembled(Schema):
    """A schema whose values are put together from other features. `decoder_for` reads it."""

    def __init__(self, leaves: list[Leaf]) -> None:
        super().__init__((leaf.path, leaf.field()) for leaf in leaves)
        self.leaves = {key_of(leaf.path): leaf for leaf in leaves}


class _AssemblingDecoder(Decoder):
    def __init__(self, schema: Assembled) -> None:
        super().__init__(schema)
        self._leaves = [(key, leaf, leaf.stored()) for key, leaf in schema.leaves.items()]
        self._stored = Decoder(Schema(((k,), f) for _, _, stored in self._leaves for k, f in stored.items()))

    def decode(self, records: Records | Scattered) -> Columns:
        stored = self._stored.decode(records)
        result = {}
        for key, leaf, names in self._leaves:
            if leaf.is_plain:
                result[key] = stored[key]
                continue
            values: list[Array] = []
            try:
                for parts in zip(*(stored[name] for name in names), strict=True):
                    values.append(leaf.value(*parts))
            except (SchemaError, CorruptionError) as error:
                raise Mismatch(f"{key}: {error}", len(values)) from None
            result[key] = objects(values) if len(leaf.lengths) > 1 else _column(self.schema.fields[key], values)
        return result


def decoder_for(schema: Schema) -> Decoder:
    return _AssemblingDecoder(schema) if isinstance(schema, Assembled) else Decoder(schema)


def with_image_files(schema: Schema) -> Schema:
    """The schema that reads each image as the bytes of its file. Those inside a sequence are still decoded."""

    def plain(field: Field) -> Field:
        return Field("bytes") if field.encoding in IMAGES and field.default is ... else field

    if isinstance(schema, Assembled):
        leaves = schema.leaves.values()
        return Assembled([leaf if leaf.lengths else Leaf(leaf.path, plain(leaf.item), ()) for leaf in leaves])
    return Schema(((path, plain(field)) for path, field in schema.items()), (), schema.empty.items())


def labels_file(path: Path) -> str:
    return "-".join(str(name).replace("/", ".") for name in path) + ".labels.txt"


def leaves_of(features: dict[str, Any], labels: Callable[[str], list[str]]) -> list[Leaf]:
    """The fields of a parsed features.json. `labels(name)` gives the lines of the dataset's file of that name."""
    try:
        leaves = list(_leaves(features, (), (), labels))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError, OverflowError) as error:
        raise SchemaError(f"features.json is not valid: {error!r:.200}") from None
    if not leaves or not leaves[0].path:
        raise SchemaError("features.json names no feature. Pass a schema")
    return leaves


def schema_of(leaves: list[Leaf]) -> Schema:
    if all(leaf.is_plain for leaf in leaves):
        return Schema((leaf.path, leaf.field()) for leaf in leaves)
    return Assembled(leaves)


def is_sequence(features: dict[str, Any], name: str) -> bool:
    """Whether a top-level feature is a sequence of dicts, as the steps of RLDS are. The JSON has passed `leaves_of`."""
    feature = _content(features)[1].get("features", {}).get(name)
    kind, content = _content(feature) if feature else ("", {})
    return kind == "sequence" and _content(content["feature"])[0] == "featuresDict"


def _leaves(feature: dict[str, Any], path: Path, lengths: Shape, labels: Callable[[str], list[str]]) -> Iterator[Leaf]:
    kind, content = _content(feature)
    doc = feature.get("description", "")
    if kind == "featuresDict":
        for name, child in content.get("features", {}).items():
            yield from _leaves(child, (*path, name), lengths, labels)
    elif kind == "sequence":
        length = content.get("length", 0)
        yield from _leaves(content["feature"], path, (*lengths, *_shape([length])), labels)
    elif kind == "translation":
        varies = content.get("variableLanguagesPerExample")
        for name in ("language", "translation") if varies else content["languages"]:
            yield Leaf((*path, name), Field("str"), (*lengths, None) if varies else lengths)
    elif kind == "video":
        frames, *shape = _shape(content["shape"])
        yield Leaf(path, _image({**content, "shape": shape}, doc), (*lengths, frames))
    elif kind == "image":
        yield Leaf(path, _image(content, doc), lengths)
    elif kind == "classLabel":
        yield Leaf(path, Field("int64", doc=doc, labels=labels(labels_file(path)) or None), lengths)
    elif kind == "text" and not content:
        yield Leaf(path, Field("str", doc=doc), lengths)
    elif kind == "boundingBox":
        yield Leaf(path, Field("float32", (4,), doc=doc), lengths)
    elif kind == "audio" and (content.get("lazyDecode") or content.get("lazy_decode")):
        yield Leaf(path, Field("bytes", doc=doc), lengths)
    elif kind in ("tensor", "audio") and not (len(lengths) > 1 and None in _shape(content.get("shape", []))):
        yield Leaf(path, _tensor(content, doc), lengths)
    else:
        name = feature.get("pythonClassName") or feature.get("type")
        raise SchemaError(f"{key_of(path)}: tfstream cannot read this {name!s:.200}. Pass a schema without it")


def _content(feature: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if "type" not in feature:
        return next(((kind, value) for kind, value in feature.items() if isinstance(value, dict)), ("", {}))
    name = feature["type"].rpartition(".")[2]
    content = feature["content"]
    if name == "FeaturesDict" and "proto_cls" not in feature:
        content = {"features": content}
    return _MEMBERS.get(name, name.lower()), json.loads(content) if isinstance(content, str) else content


def _shape(shape: Any) -> Shape:
    axes = shape.get("dimensions", []) if isinstance(shape, dict) else shape
    return tuple(None if n is None or int(n) < 0 else int(n) for n in axes)


def _image(content: dict[str, Any], doc: str) -> Field:
    shape = _shape(content["shape"])
    encoding = (content.get("encodingFormat") or "png").lower()
    return Field(content.get("dtype", "uint8"), (*shape[:2], shape[2] or None), encoding=encoding, doc=doc)


def _tensor(content: dict[str, Any], doc: str) -> Field:
    dtype = dtypes.resolve("bytes" if content["dtype"] in ("string", "object") else content["dtype"])
    shape = _shape(content.get("shape", []))
    default: Any = ...
    if content.get("optional") and None not in shape:
        # TFDS replaces an absent value with the lowest value of its dtype.
        default = b"" if dtype.kind == "S" else np.finfo(dtype).min if dtype.kind == "f" else dtypes.bounds(dtype)[0]
    encoding = (content.get("encoding") or "none").lower()  # Audio writes it in capitals
    return Field(dtype, shape, encoding=_ENCODINGS[encoding], doc=doc, default=default)


def unpack(field: Field, data: bytes, shape: Shape) -> Array:
    if stores_shape(field):
        check_shape(field, shape)
    # TFDS stores an image file as it came, whatever format the feature names.
    if field.encoding in IMAGES and (actual := images.format_of(data)) not in (None, field.encoding):
        field = Field(field.dtype, field.shape, encoding=actual)
    return encoding_of(field).unpack(field, data, shape)


def _column(field: Field, values: list[Array]) -> Array:
    if None in field.shape:
        return objects(values)
    return np.stack(values) if values else np.empty((0, *(n or 0 for n in field.shape)), field.dtype)
