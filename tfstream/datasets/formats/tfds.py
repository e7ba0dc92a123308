"""The format "tfds": a schema as the features.json of TensorFlow Datasets. What TFDS could not read is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfstream.errors import SchemaError
from tfstream.schema.encoding_table import IMAGES
from tfstream.schema.field import Field, Shape, is_text
from tfstream.schema.rows import kind_of
from tfstream.schema.schema import Schema
from tfstream.schema.tree import Path, key_of
from tfstream.tfrecord.tfds.tfds_features import labels_file
from tfstream.tfrecord.tfds.tfds_folder import FEATURES

Json = dict[str, Any]
FileContents = dict[str, Json | str]  # small files by name

_CLASSES = {
    "featuresDict": "features_dict.FeaturesDict",
    "tensor": "tensor_feature.Tensor",
    "text": "text_feature.Text",
    "image": "image_feature.Image",
    "classLabel": "class_label_feature.ClassLabel",
    "sequence": "sequence_feature.Sequence",
}
_FILE_NAME_BYTES = 255


def feature_files(schema: Schema, steps: str | None = None) -> FileContents:
    """features.json and the lists of labels. The group whose key is `steps` becomes a nested dataset, as in RLDS."""
    return _FeatureBuilder(schema, steps).files


class _FeatureBuilder:
    def __init__(self, schema: Schema, steps: str | None) -> None:
        self.files: FileContents = {}
        self._steps = steps
        self.files[FEATURES] = self._node(schema.nested(), ())

    def _node(self, node: Any, path: Path) -> Json:
        if isinstance(node, Field):
            try:
                leaf = self._leaf(node, path)
            except SchemaError as error:
                what, _, cure = str(error).partition(". ")
                raise SchemaError(
                    f"{key_of(path)}: TFDS could not read {what}. Give --format tfrecord (format='tfrecord' in "
                    "Python), or leave the field out" + (cure and f". Or {cure[0].lower()}{cure[1:]}")
                ) from None
            return {**leaf, "description": node.doc} if node.doc else leaf
        children = node.items() if isinstance(node, Mapping) else enumerate(node)
        inside = {str(name): self._node(child, (*path, name)) for name, child in children if child}
        group = _feature("featuresDict", {"features": inside})
        if path != (self._steps,):
            return group
        return _feature("sequence", {"feature": group, "length": "-1"}, "dataset_feature.Dataset")

    def _leaf(self, field: Field, path: Path) -> Json:
        """A `SchemaError` from here continues the sentence that `_node` begins."""
        if field.encoding in IMAGES:
            return _image(field)
        name = field.dtype.name
        raw = kind_of(field) == "raw" and not is_text(field)
        varying_axes = 0 if path[0] == self._steps else 1  # that TFDS can parse; the steps of an episode take one
        if field.encoding == "tensor":
            raise SchemaError("encoding='tensor'. Declare it with " + ("no encoding" if is_text(field) else "'raw'"))
        if field.dtype.kind in "mM" or name.startswith("float8"):
            raise SchemaError(f"{name}. Store its .view('{'int64' if field.dtype.kind in 'mM' else 'uint8'}')")
        if raw and name == "uint32":
            raise SchemaError("uint32 as raw bytes, which this shape or encoding needs. Declare it as int64")
        if 0 in field.shape and (not raw or field.shape.count(None) == 1):
            raise SchemaError(f"the shape {field.shape}, with an axis of 0. Declare that axis as None")
        if is_text(field) and field.shape.count(None) > varying_axes:
            raise SchemaError(f"strings of shape {field.shape} here. Fix the size of an axis, or join them")
        if field.labels and not raw and len(field.shape) <= varying_axes:
            self._add_labels(path, field.labels)
            label = _feature("classLabel", {"numClasses": str(len(field.labels))})
            if not field.shape:
                return label
            return _feature("sequence", {"feature": label, "length": _shape(field.shape)["dimensions"][0]})
        if field.dtype.kind == "U" and not field.shape:
            return _feature("text", {})
        encoding = "zlib" if field.encoding == "zlib" else "bytes" if raw else "none"
        dtype = "string" if is_text(field) else name
        return _feature("tensor", {"shape": _shape(field.shape), "dtype": dtype, "encoding": encoding})

    def _add_labels(self, path: Path, labels: tuple[str, ...]) -> None:
        for label in labels:
            if not label or label != label.strip() or any(c in "\n\r" or "\ud800" <= c <= "\udfff" for c in label):
                raise SchemaError(
                    f"the label {label!r:.80}, as it keeps one name a line and trims it. Rename the label"
                )
        name = labels_file(path)
        text = "\n".join(labels) + "\n"
        if "\0" in name or len(name.encode()) > _FILE_NAME_BYTES or self.files.setdefault(name, text) != text:
            raise SchemaError(f"its labels from a file named {name!r:.300}. Rename the field")


def _feature(kind: str, content: Json, class_name: str | None = None) -> Json:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{class_name or _CLASSES[kind]}", kind: content}


def _shape(shape: Shape) -> Json:
    return {"dimensions": [str(-1 if n is None else n) for n in shape]} if shape else {}


def _image(field: Field) -> Json:
    height, width, channels = (None, None, None) if is_text(field) else (*field.shape, 1)[:3]
    if field.dtype.name == "float32":
        channels = 1
    content: Json = {"dtype": "uint8" if is_text(field) else field.dtype.name}
    # TensorFlow cannot be asked for two channels, and TFDS names a format only with a number of channels.
    if channels in (None, 2):
        return _feature("image", {"shape": _shape((height, width, None)), **content})
    return _feature("image", {"shape": _shape((height, width, channels)), **content, "encodingFormat": field.encoding})
