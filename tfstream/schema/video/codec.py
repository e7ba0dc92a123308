"""Frames to stored values and back, through PyAV.

Each frame gives one packet at once: there are no B-frames and no lookahead. Pictures are 4:2:0 in BT.601's limited
range, which every player takes, and say so in their parameters. An odd side is padded by repeating its edge.
Nothing here starts a thread, so a child of `fork` can free what it inherits.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

import numpy as np

from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import options_of
from tfstream.schema.field import Field, default_value
from tfstream.schema.video import bitstream, stored
from tfstream.schema.video.stored import Header

_OLDEST_PYAV = 17
_RATE = 30  # frames a second. It only calibrates `crf`: a stream has no frame rate
_BT601, _BT709, _SRGB = 6, 1, 13  # H.264's codes for the matrix, the primaries and the transfer curve
_LIMITED, _FULL = 1, 2  # FFmpeg's codes for the range


def pyav() -> Any:
    try:
        av = importlib.import_module("av")
    except ImportError:
        raise SchemaError("video needs the PyAV package: pip install 'tfstream[video]'") from None
    if int(av.__version__.partition(".")[0]) < _OLDEST_PYAV:
        raise SchemaError(f"video needs PyAV {_OLDEST_PYAV} or later, not {av.__version__}: pip install --upgrade av")
    return av


def encoder_bytes(field: Field) -> int:
    """The memory of a `ChainEncoder` in use, as measured and rounded up. x264 keeps a margin around its pictures."""
    picture = _Picture(field)
    return 700_000 + 20 * (picture.height + 80) * (picture.width + 112)


class _Picture:
    """A field's frames as the codec sees them."""

    def __init__(self, field: Field, padded: bool = True) -> None:
        self.shape: tuple[int, ...] = tuple(n or 0 for n in field.shape)
        self.height, self.width = self.shape[:2]
        even = (self.height + self.height % 2, self.width + self.width % 2)
        self.coded = even if padded else (self.height, self.width)
        self.coded_format = "yuv420p" if self.coded == even else "yuv444p"
        self.format = "rgb24" if self.shape[2:] == (3,) else "gray"


class ChainEncoder:
    """Encodes a field's frames, one chain after another.

    Unless `padded`, a frame with an odd side keeps its size, as 4:4:4. That is for other programs: no stream takes it.
    """

    def __init__(self, field: Field, padded: bool = True) -> None:
        self._av = av = pyav()
        self._picture = _Picture(field, padded)
        options = options_of(field)
        self._chain_length = options["keyframes"]
        self._last: Header | None = None
        self._count = 0
        self._converter = av.video.reformatter.VideoReformatter()
        try:
            self._context = context = av.CodecContext.create("libx264", "w")
        except ValueError:
            raise SchemaError("this build of PyAV has no libx264. Install its wheel: pip install av") from None
        context.height, context.width = self._picture.coded
        context.pix_fmt = self._picture.coded_format
        context.framerate = _RATE
        context.thread_count = 1
        context.colorspace = _BT601
        context.color_primaries = _BT709
        context.color_trc = _SRGB
        context.color_range = _LIMITED
        context.options = {
            "preset": "veryfast",
            "tune": "psnr,zerolatency",  # psnr: stay near the pixels, with no tricks that only please the eye
            "crf": str(options["crf"]),
            "forced-idr": "1",
            "x264-params": "keyint=infinite:scenecut=0:ref=1",  # `encode` alone places keyframes
        }

    def restart(self) -> None:
        """Makes the next frame a keyframe."""
        self._last = None

    def encode(self, pixels: Array) -> bytes:
        """The stored value of a frame that fits the field. After any error, the next one is a keyframe."""
        last, self._last = self._last, None
        if last is None or last.back + 1 == self._chain_length:
            header = Header(int.from_bytes(os.urandom(8), "little"), 0)
        else:
            header = Header(last.chain, last.back + 1)
        frame = self._frame(pixels)
        kinds = self._av.video.frame.PictureType
        frame.pict_type = kinds.P if header.back else kinds.I
        self._count += 1
        frame.pts = self._count
        (packet,) = self._context.encode(frame)
        value = stored.build(header, bytes(packet) if header.back else bitstream.without_comments(bytes(packet)))
        self._last = header
        return value

    def _frame(self, pixels: Array) -> Any:
        picture = self._picture
        if picture.format == "gray":
            pixels = pixels.reshape(picture.height, picture.width)
        if picture.coded != pixels.shape[:2]:
            pixels = np.pad(pixels, [(0, picture.height % 2), (0, picture.width % 2), (0, 0)][: pixels.ndim], "edge")
        return self._converter.reformat(
            self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), picture.format),
            format=picture.coded_format,
            src_color_range=_FULL,
            dst_color_range=_LIMITED,
            dst_colorspace="ITU601",
            threads=1,
        )


class ChainDecoder:
    """Decodes a field's stored values. It takes any keyframe, or else the frame that follows `last`.

    Any other value raises `CorruptionError`, as does a damaged one. After an error it takes only a keyframe.
    It is cheaper to go on to another chain than to make another decoder.
    """

    def __init__(self, field: Field) -> None:
        self._av = pyav()
        self._field = field
        self._picture = _Picture(field)
        self._converter = self._av.video.reformatter.VideoReformatter()
        self._context: Any = None
        self._frame: Any = None  # None for the field's default
        self.last: Header | None = None
        """The header of the frame that `pixels` gives."""

    def decode(self, value: bytes | memoryview | None, out: Array | None = None) -> Array:
        self.advance(value)
        return self.pixels(out)

    def advance(self, value: bytes | memoryview | None) -> None:
        """Decodes a value but makes no pixels of it, which is enough for the frames on the way to a later one."""
        last, self.last = self.last, None
        header, packet = stored.parse(value)
        if header.back and (not header.follows(last) or self._frame is None):
            raise CorruptionError(f"a video frame cannot be decoded without the {header.back} before it in its episode")
        if not packet and self._field.default is ...:
            raise CorruptionError("a video frame is empty, and the field has no default")
        self._frame = self._decoded(packet, not header.back) if packet else None
        self.last = header

    def pixels(self, out: Array | None = None) -> Array:
        """The last frame, as a new array of the field's shape, or copied into `out`."""
        assert self.last is not None
        picture = self._picture
        out = np.empty(picture.shape, np.uint8) if out is None else out
        if self._frame is None:
            out[...] = default_value(self._field)
            return out
        converted = self._converter.reformat(
            self._frame,
            format=picture.format,
            src_colorspace="ITU601",
            src_color_range=_LIMITED,
            dst_color_range=_FULL,
            threads=1,
        )
        out[...] = converted.to_ndarray()[: picture.height, : picture.width].reshape(picture.shape)
        return out

    def _decoded(self, data: memoryview, is_keyframe: bool) -> Any:
        av, picture = self._av, self._picture
        bitstream.check(data, is_keyframe, picture.height, picture.width)
        context, self._context = self._context, None  # one that fails is not used again
        if context is None:
            context = av.CodecContext.create("h264", "r")
            context.thread_count = 1
            # Report damage, where a player would conceal it.
            context.options = {"err_detect": "bitstream+buffer+explode", "flags": "low_delay"}
        packet = av.Packet(len(data))  # unlike `Packet(data)`, it has the padding that the decoder reads into
        packet.update(data)
        try:
            frames = context.decode(packet)
        except av.FFmpegError as error:
            raise CorruptionError(f"a damaged video frame: {error.strerror}") from None
        if len(frames) != 1 or frames[0].is_corrupt:
            raise CorruptionError("a damaged video frame: it does not decode to one whole picture")
        if (size := (frames[0].height, frames[0].width)) != picture.coded:
            raise CorruptionError(f"a video frame of shape {size} is not of the field's shape {picture.shape}")
        self._context = context
        return frames[0]
