"""The Parquet files of a LeRobot dataset: the fields of their columns, and their rows, episode by episode."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfstream.datasets.formats.lerobot.layout import names_doc
from tfstream.datasets.inputs.lerobot.folder import Folder, reading
from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.arrow.from_arrow import from_array
from tfstream.schema.batch import Array
from tfstream.schema.encodings import images
from tfstream.schema.field import Field
from tfstream.tfrecord.writer_input import BLOCK_BYTES

_DEEP_MODES = {"I;16": "uint16", "I": "uint16", "F": "float32"}  # Pillow's, for depth maps


def batches(path: str, names: list[str] | None, rows: int) -> Iterator[Any]:
    """Holds one page of each column at a time, however large the row groups are."""
    with reading(path), open(path, "rb") as file:
        parquet = pq.ParquetFile(file, buffer_size=BLOCK_BYTES // 16, pre_buffer=False)
        for group in range(parquet.num_row_groups):
            yield from parquet.iter_batches(rows, [group], names, use_threads=False)


def runs(path: str, names: list[str], rows: int) -> Iterator[tuple[int, Iterator[Any]]]:
    """Each episode's index, with its rows in batches. They have `episode_index` and these columns."""

    def pieces() -> Iterator[tuple[int, Any]]:
        for batch in batches(path, list(dict.fromkeys(["episode_index", *names])), rows):
            with reading(path):
                indexes = numbers(batch, "episode_index")
            edges = [0, *(np.flatnonzero(np.diff(indexes)) + 1).tolist(), len(indexes)]
            yield from (
                (int(indexes[start]), batch.slice(start, stop - start)) for start, stop in itertools.pairwise(edges)
            )

    for index, run in itertools.groupby(pieces(), lambda piece: piece[0]):
        yield index, (batch for _, batch in run)


def numbers(batch: Any, name: str) -> Array:
    """One of LeRobot's own columns. Some writers store each value as a list of one."""
    column = from_array(batch[name])[1]
    values: Array = np.concatenate(list(column)) if column.dtype == object else column
    return values.reshape(len(batch)).astype(np.float64 if name == "timestamp" else np.int64)


def field_of(feature: dict[str, Any], first: Any, folder: Folder) -> Field:
    """From a column's first rows, and its entry in info.json. Where the two differ, the rows are right."""
    if _holds_images(first):
        data = _image_files(first.slice(0, 1), folder)[0]
        image = _opened(data)
        sides = (image.height, image.width, images.channels_of(image))
        return Field(_DEEP_MODES.get(image.mode, "uint8"), sides, encoding=images.format_of(data) or "png")
    if pa.types.is_nested(_innermost(first.type)):
        raise SchemaError("holds structs or maps")
    field, column = from_array(first)
    shape = field.shape
    if None in shape and list(column[0].shape) == feature.get("shape"):
        shape = column[0].shape
    return Field(field.dtype, () if shape == (1,) else shape, doc=names_doc(feature.get("names")))


def column_of(field: Field, array: Any, folder: Folder) -> Array:
    """Images stay files, unless their format is not the field's."""
    if _holds_images(array):
        files = _image_files(array, folder)
        return objects(data if images.format_of(data) == field.encoding else _pixels(data) for data in files)
    found, column = from_array(array)
    if None in field.shape:
        return column
    if None in found.shape:
        if len({value.shape for value in column}) > 1:
            raise SchemaError(f"its rows differ in shape, though info.json says {field.shape}")
        column = np.stack(list(column))
    return column[:, 0] if not field.shape and column.shape[1:] == (1,) else column


def _innermost(kind: Any) -> Any:
    return _innermost(kind.value_type) if hasattr(kind, "value_field") else kind


def _holds_images(array: Any) -> bool:
    return pa.types.is_struct(array.type) and {member.name for member in array.type} == {"bytes", "path"}


def _image_files(array: Any, folder: Folder) -> list[bytes]:
    """Hugging Face stores an image as its bytes, or else as its path."""
    files = []
    for image in array.to_pylist():
        if not image or not (image["bytes"] or image["path"]):
            raise SchemaError("a row has no image")
        if not image["bytes"]:
            with reading(path := folder.inside(image["path"])), open(path, "rb") as file:
                image["bytes"] = file.read()
        files.append(image["bytes"])
    return files


def _opened(data: bytes) -> Any:
    pillow = images.pillow("Image")
    try:
        return pillow.open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF", "WEBP", "BMP"))
    except (*images.FAILURES, pillow.DecompressionBombError):
        raise CorruptionError("an image is damaged, or of an unknown format") from None


def _pixels(data: bytes) -> Array:
    image = _opened(data)
    try:
        return np.asarray(image).reshape(image.height, image.width, -1)
    except images.FAILURES as error:
        raise CorruptionError(f"a damaged image: {error}") from None
