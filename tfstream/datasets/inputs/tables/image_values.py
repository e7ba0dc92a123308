"""A column of files, which stay as they are. If all are PNGs or all are JPEGs, readers get their pixels."""

from __future__ import annotations

import io
from typing import Any

from tfstream.datasets.inputs.tables.columns import Note, TypedValues
from tfstream.schema.encodings import images
from tfstream.schema.field import Field


class ImageValues(TypedValues):
    def __init__(self) -> None:
        super().__init__()
        self._kinds: set[tuple[str, str] | None] = set()  # encodings with dtypes; None for a file that has none
        self._sizes: tuple[set[int], set[int]] = (set(), set())
        self._channels: set[int] = set()
        self._all_indexed = True  # into a palette, as masks are

    def see(self, values: Any) -> None:
        super().see(values)
        for data in values.to_pylist() if None not in self._kinds else ():
            self._kinds.add(self._kind(data or b""))

    def _kind(self, data: bytes) -> tuple[str, str] | None:
        if (encoding := images.format_of(data)) is None:
            return None
        name = encoding.title()
        try:
            image = getattr(images.pillow(f"{name}ImagePlugin"), f"{name}ImageFile")(io.BytesIO(data))
        except images.FAILURES:
            return None
        self._sizes[0].add(image.height)
        self._sizes[1].add(image.width)
        self._channels.add(images.channels_of(image))
        self._all_indexed &= images.is_indexed(image)
        if encoding == "png" and data[24] == 16:  # the depth. Pillow reads only grey that deep
            return (encoding, "uint16") if data[25] == 0 else None
        return encoding, "uint8"

    def field(self, note: Note) -> Field | None:
        kind = next(iter(self._kinds), None)
        if kind is None or len(self._kinds) > 1:
            note("Columns of files that are stored as bytes, since they are not all PNG or all JPEG of one depth")
            return super().field(note)
        super().field(note)
        channels = 1 if self._all_indexed else max(self._channels)
        if self._channels >= {2, 3}:  # grey with alpha, and colour
            channels = 4
        sides = [max(sizes) if len(sizes) == 1 else None for sizes in self._sizes]
        return Field(kind[1], (*sides, channels), encoding=kind[0])
