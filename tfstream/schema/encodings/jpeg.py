"""The encoding `jpeg`: lossy 8-bit images, grey or RGB."""

from tfstream.schema.encodings.images import ImageEncoding

ENCODING = ImageEncoding(
    name="jpeg",
    signature=b"\xff\xd8\xff",
    channels={"uint8": (1, 3)},
    save_options={"quality": 95},
)
