"""The values in array files: their fields, the image files among them, and their digests."""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from tfstream.datasets.inputs.array_io.disk_array import DiskArray, ReadRows, reading
from tfstream.datasets.inputs.image_headers import header_of
from tfstream.errors import SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.encoding_table import encoding_of
from tfstream.schema.encodings import images
from tfstream.schema.field import Field, is_text

_EXACT = 2**53  # float64 holds the integers up to this


def plain(value: Any) -> Any:
    """An attribute or a whole array as `str`, `bytes` or an array. Bytes become text where they are UTF-8."""
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype.kind not in "OSU":
        return array.tobytes() if array.dtype.kind == "V" and not array.ndim and not array.dtype.names else array
    items = [
        item.encode(errors="surrogateescape") if isinstance(item, str) else item for item in array.ravel().tolist()
    ]
    if not all(isinstance(item, bytes) for item in items):
        raise SchemaError("it holds references or ragged rows")
    with contextlib.suppress(UnicodeDecodeError):
        items = [item.decode() for item in items]
    return objects(items).reshape(array.shape) if array.ndim else items[0]


def field_of(value: Any) -> Field:
    """Of a `plain` value."""
    if isinstance(value, str | bytes):
        return Field(type(value))
    return Field(type(next(value.flat, "")) if value.dtype == object else value.dtype, value.shape)


def image_file(value: Any) -> bytes:
    """The bytes of a row, less the zeros that pad it. A JPEG or PNG file never ends in one."""
    return bytes(value if isinstance(value, bytes) else value.tobytes()).rstrip(b"\0")


def image_field(value: Any) -> Field | None:
    """The field of a value that is a JPEG or PNG file."""
    is_row = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[1:] in ((), (1,))
    if not (is_row or isinstance(value, bytes | np.void)):
        return None
    data = image_file(value)
    if (encoding := images.format_of(data)) is None:
        return None
    try:
        image = images.pillow("Image").open(io.BytesIO(data), formats=[encoding.upper()])
        header = header_of(image)
    except SchemaError:  # Pillow is missing
        raise
    except (*images.FAILURES, images.pillow("Image").DecompressionBombError):
        return None
    if header.has_16_bits and header.dtype != "uint16":  # Pillow cannot decode deep colour
        return Field("bytes", encoding=encoding)
    return Field(header.dtype, (image.height, image.width, header.channels), encoding=encoding)


def with_images(array: DiskArray) -> DiskArray:
    """If the rows of an array are image files, the array of those files. Or else the array itself."""
    is_bytes = array.dtype.kind in "OSV" and len(array.shape) == 1
    is_rows = array.dtype == np.uint8 and len(array.shape) > 1 and array.shape[2:] in ((), (1,))
    if not (is_bytes or is_rows) or not len(array) or array.is_pickled:
        return array
    with contextlib.ExitStack() as stack, reading(array.where):
        field = image_field(array.open(stack)(0, 1)[0])
    if field is None:
        return array

    def open_files(stack: contextlib.ExitStack) -> ReadRows:
        read = array.open(stack)
        return lambda start, stop: objects(map(image_file, read(start, stop)))

    return dataclasses.replace(array, dtype=np.dtype(object), shape=array.shape[:1], open=open_files, image=field)


def with_red_and_blue_exchanged(field: Field, file: bytes) -> bytes:
    """A JPEG file, encoded again with its own tables. They get coarser only if the file would grow.

    Exchanging its two chroma planes would need no encoding, but brightness weighs red more than blue, so that leaves
    errors of up to a fifth of the range.
    """
    pixels = images.pillow("Image").fromarray(encoding_of(field).unpack(field, file, field.shape)[..., ::-1])
    plugin = images.pillow("JpegImagePlugin")
    source = plugin.JpegImageFile(io.BytesIO(file))
    for scale in (1, 1.05, 1.1, 1.2, 1.4, 2):
        tables = [[min(255, round(step * scale)) for step in table] for table in source.quantization.values()]
        result = io.BytesIO()
        pixels.save(result, "jpeg", qtables=tables, subsampling=plugin.get_sampling(source), optimize=True)
        if result.tell() <= len(file):
            break
    return result.getvalue()


def feed(update: Callable[[Any], None], value: Any) -> None:
    """Adds a value to a digest. Rows give the same result one by one as all at once. Episodes' ids depend on it."""
    if isinstance(value, str | bytes):
        data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
        update(len(data).to_bytes(8, "little") + data)
    elif value.dtype == object:
        for item in value.flat:
            feed(update, item if isinstance(item, str | bytes) else item.tobytes())
    else:
        update(value.tobytes())


class CommonFields:
    """For each key, a field that holds its values in all episodes or files."""

    def __init__(self, *, as_text: bool = False) -> None:
        self.fields: dict[str, Field] = {}
        self.counts: Counter[str] = Counter()
        self.conflicts: dict[str, str] = {}  # why a key has no such field
        self.widened: dict[str, None] = {}  # the keys whose dtype differs
        self._as_text = as_text  # whether numbers among text become text
        self._inexact: set[str] = set()

    def add(self, key: str, field: Field, where: str) -> None:
        self.counts[key] += 1
        before = self.fields.setdefault(key, field)
        if before is field or before == field:
            return
        dtype = self._common_dtype(before, field)
        if dtype is None or len(before.shape) != len(field.shape) or before.encoding != field.encoding:
            self.conflicts.setdefault(key, f"{key} is {field!r} in {where}, and {before!r} before")
            return
        if before.dtype != field.dtype:
            self.widened[key] = None
        shape = [n if n == m else None for n, m in zip(before.shape, field.shape, strict=True)]
        self.fields[key] = Field(dtype, shape, encoding=field.encoding)

    def add_value(self, key: str, value: Any, where: str) -> None:
        field = field_of(value)
        self.add(key, field, where)
        if field.dtype.kind in "iu" and not field.shape and abs(int(value)) > _EXACT:
            self._inexact.add(key)

    def optional(self, key: str) -> Field:
        """The key's field in a form that can show that there is no value: NaN, empty text or an empty list."""
        field = self.fields[key]
        if not field.shape and (is_text(field) or field.dtype.kind == "f"):
            return field
        if not field.shape and field.dtype.kind in "biu" and key not in self._inexact:
            return Field("float64")
        return Field(field.dtype, (None, *field.shape[1:]))

    def _common_dtype(self, first: Field, second: Field) -> Any:
        kinds = {first.dtype.kind, second.dtype.kind}
        if first.dtype == second.dtype:
            return first.dtype
        if first.encoding:
            return None
        if kinds == {"S", "U"}:
            return bytes
        if "U" in kinds and self._as_text and not first.shape:
            return str
        if kinds == {"i", "u"} and np.dtype("uint64") in (first.dtype, second.dtype):  # as random seeds are stored
            return "uint64"
        return np.result_type(first.dtype, second.dtype) if kinds <= set("biufc") else None


def conformed(value: Any, field: Field) -> Any:
    """A `plain` value, or a column, as the kind of text that its common field has."""
    if field.dtype.kind == "S":
        return np.frompyfunc(lambda item: item.encode() if isinstance(item, str) else item, 1, 1)(value)
    return str(value) if field.dtype.kind == "U" and not np.ndim(value) else value
