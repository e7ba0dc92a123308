"""One camera's MP4 files. Frame n of a file is shown at exactly n / fps, and each episode begins with a keyframe.

Stored H.264 packets are copied. A frame is encoded here only if it has no packet that fits: it is an image, or the
field's default, or `where` has cut it off from its keyframe, or a side is odd, which the stored packets pad.
Each keyframe carries its own parameters, so packets of different encoders can share a file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.datasets.formats.lerobot import layout
from tfstream.datasets.formats.lerobot.features import Feature
from tfstream.datasets.formats.lerobot.statistics import CameraStatistics
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import options_of
from tfstream.schema.field import Field
from tfstream.schema.video import bitstream, stored
from tfstream.schema.video.codec import ChainDecoder, ChainEncoder, pyav

# LeRobot adds an episode's start to a row's time in float32, and wants a frame within 0.0001 s of the sum. That fails
# from 1,024 s on, unless the start is 0. So a longer episode has a file to itself.
_LONGEST_FILE = 1000  # seconds
_OPTIONS = {"crf": 18, "keyframes": 10}  # for frames that were not stored as such packets


class VideoWriter:
    """For each episode, call `begin`, then `add` if it `copies` and otherwise `encode`, and then `end`.

    About one frame in `stride` counts for the statistics.
    """

    def __init__(self, folder: Path, feature: Feature, source: Field, fps: Fraction, stride: int) -> None:
        self._av = pyav()
        self._folder = folder
        self._fps = fps
        self._stride = stride
        self.feature = feature
        self._height, self._width = (size or 0 for size in feature.field.shape[:2])
        self._is_odd = bool(self._height % 2 or self._width % 2)
        self.copies = source.encoding == "h264" and not self._is_odd
        self._field = source if self.copies else Field("uint8", feature.field.shape, encoding="h264", options=_OPTIONS)
        self._only_keyframes_count = options_of(self._field)["keyframes"] <= 2 * stride  # then no other is decoded
        self._encoder: ChainEncoder | None = None
        self._decoder = ChainDecoder(self._field)
        self.statistics = CameraStatistics(feature.name, 3)  # grey video is decoded as RGB
        self._container: Any = None
        self._files = 0
        self._frames = 0  # in the open file
        self._bytes = 0
        self._first = 0  # the episode's first frame in the file
        self._copied: stored.Header | None = None  # the episode's latest frame, if that was copied
        self._due = 0  # frames until one counts for the statistics

    def begin(self, length: int) -> None:
        is_full = self._bytes >= layout.VIDEO_FILE_MIB * limits.MIB or self._frames + length > _LONGEST_FILE * self._fps
        if self._container is None or is_full:
            self._open_next()
        self._first = self._frames
        self._copied = None
        self._due = 0
        self._restart_encoder()

    def add(self, values: Array, decode: Callable[[Array], Iterator[Array]]) -> None:
        """Takes stored values. `decode` gives the frames of those at some indexes."""
        parsed = [stored.parse(value) for value in values]
        fits = np.zeros(len(values), bool)
        for index, (header, packet) in enumerate(parsed):
            fits[index] = bool(packet) and (not header.back or header.follows(self._copied))
            self._copied = header if fits[index] else None
        frames = decode(np.flatnonzero(~fits))
        for value, (header, packet), is_copied in zip(values, parsed, fits, strict=True):
            if not is_copied:
                self.encode(next(frames))
                continue
            bitstream.check(packet, not header.back, self._height, self._width)
            self._mux(header, packet)
            self._restart_encoder()
            is_due = self._due <= 0 and not (self._only_keyframes_count and header.back)
            if is_due or not self._only_keyframes_count:
                self._decoder.advance(value)
            self._count(self._decoder.pixels() if is_due else None)

    def encode(self, pixels: Array) -> None:
        self._encoder = self._encoder or ChainEncoder(self._field, padded=False)
        self._mux(*stored.parse(self._encoder.encode(pixels)))
        self._count(pixels if self._due <= 0 else None)

    def end(self) -> dict[str, Any]:
        """The columns that tell LeRobot where the episode is."""
        times = {"from_timestamp": float(self._first / self._fps), "to_timestamp": float(self._frames / self._fps)}
        place = {**layout.place(self._files - 1), **times}
        return {f"videos/{self.feature.name}/{name}": value for name, value in place.items()}

    def close(self) -> None:
        container, self._container = self._container, None
        if container is not None:
            container.close()

    def description(self, fps: float) -> dict[str, Any]:
        """The feature's entry in info.json. LeRobot's tools encode with these settings when they cut a file."""
        options = options_of(self._field)
        video = {
            "height": self._height,
            "width": self._width,
            "channels": 3,
            "codec": "h264",
            "pix_fmt": "yuv444p" if self._is_odd else "yuv420p",
            "fps": fps,
            "g": options["keyframes"],
            "crf": options["crf"],
        }
        return {
            "dtype": "video",
            "shape": [self._height, self._width, 3],
            "names": self.feature.names,
            "info": {f"video.{name}": value for name, value in video.items()}
            | {"is_depth_map": False, "has_audio": False},
        }

    def _open_next(self) -> None:
        self.close()
        path = self._folder / layout.VIDEO.format(video_key=self.feature.name, **layout.place(self._files))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = self._av.open(str(path), "w", options={"movflags": "faststart"})
        self._stream = self._container.add_mux_stream("h264", self._fps, width=self._width, height=self._height)
        self._stream.time_base = Fraction(1, self._fps.numerator)
        self._files += 1
        self._frames = self._bytes = 0

    def _mux(self, header: stored.Header, data: memoryview) -> None:
        packet = self._av.Packet(len(data))
        packet.update(data)
        packet.stream = self._stream
        packet.time_base = 1 / self._fps
        packet.pts = packet.dts = self._frames
        packet.duration = 1
        packet.is_keyframe = not header.back
        self._container.mux_one(packet)
        self._frames += 1
        self._bytes += len(data)

    def _restart_encoder(self) -> None:
        if self._encoder is not None:
            self._encoder.restart()

    def _count(self, pixels: Array | None) -> None:
        if pixels is not None:
            self.statistics.add_frame(pixels)
            self._due = self._stride
        self._due -= 1
