"""The frames of a LeRobot camera. A row gets the frame whose time is nearest to its own, as in LeRobot.

H.264 that already has the form of our chains is copied. Equal input gives equal values, chain ids included, because
an interrupted conversion is recognised by them.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tfstream.errors import CorruptionError, Error
from tfstream.schema.batch import Array
from tfstream.schema.field import Field
from tfstream.schema.video import bitstream, stored
from tfstream.schema.video.codec import ChainDecoder, ChainEncoder, pyav
from tfstream.tfrecord.io.storage import NotFound

CRF = 18  # finer than a producer's default, since these frames have lost detail once already

_SEEK_SECONDS = 2.0  # over a shorter gap it is faster to decode on
_LONGEST_SECONDS = 1e9
# FFmpeg's codes. A file that says nothing is taken for BT.601 in the limited range, as our decoder takes all.
_BT601 = (2, 5, 6)
_LIMITED = (0, 1)
_DEPTH_CODES = 4095
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}

Packets = Iterator[tuple[int, bytes]]  # each with how many steps back its keyframe is


@contextlib.contextmanager
def _video(path: str) -> Iterator[Any]:
    """A file's video stream. Only MP4 is taken: a playlist in its place could name any other file, or a URL."""
    av = pyav()
    try:
        with av.open(path, format="mp4") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise CorruptionError(f"{path} holds no video that PyAV can decode")
            yield container.streams.video[0]
    except FileNotFoundError:
        raise NotFound(f"{path} is missing. Download the videos, or leave them out with --fields") from None
    except av.FFmpegError as error:
        raise CorruptionError(f"{path} is not an MP4 video, or is damaged: {error.strerror}") from None


def _seek(stream: Any, time: float) -> None:
    if not abs(time) < _LONGEST_SECONDS:
        raise CorruptionError(f"{stream.container.name} has no frame at {time} s, where a row needs one")
    stream.container.seek(max(0, round(time / stream.time_base)), backward=True, stream=stream)


class Camera:
    """One feature's videos. `feature` is its entry in info.json, and `first` any of its files."""

    def __init__(self, feature: dict[str, Any], fps: float, first: str) -> None:
        self._tolerance = 0.5 / fps
        info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
        self.is_depth = bool(info.get("is_depth_map") or info.get("video.is_depth_map"))
        self._millimetres = _depth_table(info) if self.is_depth else None
        with _video(first) as stream:
            self.codec = str(stream.codec_context.codec.canonical_name)
            self.shape = (int(stream.height), int(stream.width), 1 if self.is_depth else 3)
        self._path = ""
        self._frames: Iterator[Any] = iter(())
        self._near: list[Any] = []  # the last frame that was given, and the one after it

    def pixels(self, path: str, times: Iterable[float]) -> Iterator[Array]:
        """RGB, or depth in millimetres."""
        converter = pyav().video.reformatter.VideoReformatter()
        for time in times:
            frame = self._frame_at(path, time)
            if self._millimetres is None:
                yield converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            else:
                yield self._millimetres.take(frame.to_ndarray(format="gray12le"), mode="clip")[..., None]

    def encoded(self, field: Field, path: str, times: Iterable[float]) -> Packets:
        encoder = ChainEncoder(Field(field.dtype, field.shape, encoding="h264", options={"crf": CRF}))
        for pixels in self.pixels(path, times):
            if pixels.shape != self.shape:
                raise CorruptionError(f"{path} has frames of shape {pixels.shape}, and its camera has {self.shape}")
            header, packet = stored.parse(encoder.encode(pixels))
            yield header.back, bytes(packet)

    def copied(self, path: str, times: Iterable[float]) -> Packets:
        """Raises `CorruptionError` unless the rows have consecutive packets, of which the first is a keyframe."""
        with _video(path) as stream:
            context = stream.codec_context
            if context.name != "h264" or context.colorspace not in _BT601 or context.color_range not in _LIMITED:
                raise CorruptionError(f"{path} is not H.264 in the colours of BT.601")
            annex_b = pyav().bitstream.BitStreamFilterContext("h264_mp4toannexb", stream)
            packets = None
            back = -1
            for time in times:
                if packets is None:
                    _seek(stream, time + self._tolerance / 2)
                    packets = stream.container.demux(stream)
                packet = next(packets, None)
                if packet is None or packet.pts is None or abs(packet.pts * stream.time_base - time) > self._tolerance:
                    raise CorruptionError(f"{path} has no packet for {time:.4f} s that follows the one before")
                if back < 0 and not packet.is_keyframe:
                    raise CorruptionError(f"{path} has no keyframe at {time:.4f} s")
                back = 0 if packet.is_keyframe else back + 1
                yield back, bitstream.without_comments(b"".join(map(bytes, annex_b.filter(packet))))

    def longest_chain(self, path: str, times: Iterable[float]) -> int:
        """Of the packets that `copied` gives, after decoding them as a reader would. 0 if they cannot be copied."""
        decoder = ChainDecoder(Field("uint8", self.shape, encoding="h264"))
        longest = 0
        try:
            for back, packet in self.copied(path, times):
                decoder.advance(stored.build(stored.Header(0, back), packet))
                longest = max(longest, back + 1)
        except Error:
            return 0
        return longest

    def _frame_at(self, path: str, time: float) -> Any:
        near = self._near
        if path != self._path or not near or not -self._tolerance < time - near[0].time < _SEEK_SECONDS:
            self._start(path, time)
            if near and near[0].time > time + self._tolerance:  # frames that are stored out of order mislead a seek
                self._start(path, 0.0)
        while near:
            if len(near) == 1 and (following := next(self._frames, None)) is not None:
                near.append(following)
            if len(near) == 1 or abs(near[0].time - time) < abs(near[1].time - time):
                break
            del near[0]
        if not near or not abs(near[0].time - time) <= self._tolerance:
            raise CorruptionError(f"{path} has no frame at {time:.4f} s, where a row needs one. Is it cut short?")
        return near[0]

    def _start(self, path: str, time: float) -> None:
        self._path = path
        self._frames = _frames(path, time)
        first = next(self._frames, None)
        self._near[:] = [] if first is None else [first]


def _frames(path: str, start: float) -> Iterator[Any]:
    """From the keyframe before `start` on."""
    with _video(path) as stream:
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"err_detect": "explode"}  # report damage, where a player would conceal it
        _seek(stream, start)
        for frame in stream.container.decode(stream):
            if frame.is_corrupt:
                raise CorruptionError(f"{path} is damaged at {frame.time} s")
            if frame.pts is not None:
                yield frame


def chained(packets: Packets, salt: bytes) -> Iterator[bytes]:
    """Stored values. A chain's id follows from `salt`, which names its episode and camera, and from its keyframe."""
    chain = 0
    for step, (back, packet) in enumerate(packets):
        if not back:
            chain = int.from_bytes(hashlib.sha256(b"%b %d %b" % (salt, step, packet)).digest()[:8], "little")
        yield stored.build(stored.Header(chain, back), packet)


def _depth_table(info: dict[str, Any]) -> Array:
    """The millimetres of each code. LeRobot spreads 12 bits over a range of metres, evenly or by their logarithm."""
    low, high, shift, use_log = (info.get(f"video.{name}", value) for name, value in _DEPTH_DEFAULTS.items())
    scale: Callable[[float], float] = (lambda metres: math.log(metres + shift)) if use_log else float
    spread = np.linspace(scale(low), scale(high), _DEPTH_CODES + 1)
    metres = np.exp(spread) - shift if use_log else spread
    table: Array = np.rint(1000 * metres).clip(0, 65535).astype(np.uint16)
    return table
