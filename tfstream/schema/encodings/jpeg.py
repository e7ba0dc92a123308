"""The encoding `jpeg`: lossy 8-bit images, grey or RGB."""

from collections.abc import Mapping
from typing import ClassVar

from tfstream.schema.encoding_table import Option
from tfstream.schema.encodings.images import ImageEncoding


class Jpeg(ImageEncoding):
    options: ClassVar[Mapping[str, Option]] = {"quality": Option(default=95, low=1, high=100)}


ENCODING = Jpeg(name="jpeg", signature=b"\xff\xd8\xff", channels={"uint8": (1, 3)}, save_options={})
