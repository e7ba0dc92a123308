"""The encoding `h264`: lossy video, as one packet in each record. `schema/video` does the work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import Encoding, Option
from tfstream.schema.field import Field, Shape, fit
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainDecoder, ChainEncoder

_LONGEST_SIDE = 8192


class H264(Encoding):
    compresses = holds_shape = takes_files = chained = True
    options: ClassVar[Mapping[str, Option]] = {
        "crf": Option(default=21, low=1, high=51),
        "keyframes": Option(default=12, low=1, high=stored.LONGEST_CHAIN),
    }

    def check(self, field: Field) -> None:
        dtype, shape = field.dtype.name, field.shape
        if dtype != "uint8":
            raise SchemaError(f"h264 video holds uint8, not {dtype}. Convert the frames, or use encoding='shuffle'")
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
            raise SchemaError(
                f"shape {shape} cannot be h264 video. Use (height, width, 3) for RGB, or (height, width) for grey"
            )
        if None in shape:
            raise SchemaError(f"h264 video needs a fixed shape, not {shape}. Resize the frames, or use encoding='jpeg'")
        if not all(side and side <= _LONGEST_SIDE for side in shape[:2]):
            raise SchemaError(f"h264 video has sides of 1 to {_LONGEST_SIDE} pixels, not {shape}. Use encoding='jpeg'")

    def pack(self, field: Field, value: Any) -> bytes:
        """A stored value passes unchanged. A frame becomes a chain of its own: only a producer makes longer ones."""
        if not isinstance(value, bytes):
            return ChainEncoder(field).encode(fit(field, value))
        try:
            stored.parse(value)
        except CorruptionError as error:
            raise SchemaError(str(error)) from None
        return value

    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        if back := stored.parse(data)[0].back:
            raise SchemaError(
                f"this video frame needs the {back} before it in its episode, so it cannot be decoded by itself. "
                "Read its stream with a Reader or a Replay"
            )
        return ChainDecoder(field).decode(data)


ENCODING = H264()
