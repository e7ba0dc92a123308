"""The table of encodings, and the interface that each encoding implements.

The encoding NAME is the object `ENCODING` in the module `encodings/NAME.py`. A module is imported when a field first
names it, so its dependencies cost other programs nothing. Writers encode and readers decode: the daemon does neither.
"""

from __future__ import annotations

import abc
import functools
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tfstream.schema.batch import Array

if TYPE_CHECKING:
    from tfstream.schema.field import Field, Shape

IMAGES = ("png", "jpeg")
ENCODINGS = ("raw", "zlib", "shuffle", "tensor", *IMAGES, "h264")


class Option(NamedTuple):
    """A whole number from `low` to `high` that a field may set for its encoding. Decoding never needs it."""

    default: int
    low: int
    high: int


class Encoding(abc.ABC):
    """Turns one value into one string of bytes, and back."""

    compresses = False
    """Whether the stored bytes may be far fewer than the value's."""
    holds_shape = False
    """Whether the stored bytes include the shape. If they do not, an ambiguous shape is stored beside them."""
    takes_files = False
    """Whether a value may be given already encoded. `pack` then gets each value unchecked, as the user gave it."""
    chained = False
    """Whether a value may depend on earlier steps of its episode, as in video. `unpack` refuses such a value."""
    options: ClassVar[Mapping[str, Option]] = {}
    """What `Field(options=...)` may set. `pack` finds the values with `options_of`."""

    @abc.abstractmethod
    def check(self, field: Field) -> None:
        """Raises `SchemaError` if this encoding cannot store the field's dtype and shape."""

    @abc.abstractmethod
    def pack(self, field: Field, value: Any) -> bytes:
        """Encodes `value`, an array of the field's dtype and shape."""

    @abc.abstractmethod
    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        """Decodes `data` into a writable array. `shape` is the field's, or the one that was stored beside `data`.

        Raises `CorruptionError` for damaged bytes, and `SchemaError` for a value that does not fit the field.
        Never allocates more than `limits.INFLATED_BYTES`.
        """


def encoding_of(field: Field) -> Encoding:
    """The field's encoding. A field that names none has the raw one."""
    return load(field.encoding or "raw")


def options_of(field: Field) -> dict[str, int]:
    """Every option of the field's encoding: the field's value, or else the default."""
    return {name: option.default for name, option in encoding_of(field).options.items()} | field.options


@functools.cache
def load(name: str) -> Encoding:
    encoding: Encoding = importlib.import_module(f"tfstream.schema.encodings.{name}").ENCODING
    return encoding


def video_keys(fields: Mapping[str, Field]) -> list[str]:
    """The keys of the fields whose encoding is `chained`."""
    return [key for key, field in fields.items() if encoding_of(field).chained]


def is_packed(field: Field) -> bool:
    """Whether the stored bytes are something other than the values themselves."""
    return field.encoding not in (None, "raw")
