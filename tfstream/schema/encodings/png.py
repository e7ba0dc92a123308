"""The encoding `png`: lossless images. A float32 image has one channel, whose four bytes are stored as RGBA."""

from __future__ import annotations

from tfstream.schema.encodings.images import ImageEncoding


class Png(ImageEncoding):
    def depth(self, data: bytes) -> tuple[int, bool]:
        bits, colour_type = data[24:26]
        return (16, colour_type != 0) if bits == 16 else (8, False)


ENCODING = Png(
    name="png",
    signature=b"\x89PNG\r\n\x1a\n",
    channels={"uint8": (1, 2, 3, 4), "uint16": (1, 2, 3, 4), "float32": (1,)},
    save_options={"compress_level": 3},
)
