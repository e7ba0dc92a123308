"""Encodes and decodes one value with its field's encoding."""

from __future__ import annotations

from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import encoding_of, is_packed
from tfstream.schema.field import Field, Shape

__all__ = ["is_packed", "pack", "unpack"]


def pack(field: Field, value: Array) -> bytes:
    return encoding_of(field).pack(field, value)


def unpack(field: Field, data: bytes | memoryview, shape: Shape) -> Array:
    return encoding_of(field).unpack(field, data, shape)
