"""The encoding `png`: lossless images. A float32 image has one channel, whose four bytes are stored as RGBA."""

from tfstream.schema.encodings.images import ImageEncoding

ENCODING = ImageEncoding(
    name="png",
    signature=b"\x89PNG\r\n\x1a\n",
    channels={"uint8": (1, 2, 3, 4), "uint16": (1, 2, 3, 4), "float32": (1,)},
    save_options={"compress_level": 3},
)
