"""GZIP and ZLIB around a whole file. The compression is detected from a file's content, never from its name."""

from __future__ import annotations

from typing import Any, BinaryIO

from tfstream.errors import BadArgument, CorruptionError
from tfstream.schema.encodings import deflate
from tfstream.tfrecord.codec import framing

_WINDOWS = {"gzip": 31, "zlib": 15}
_INPUT_BYTES = 1 << 20


def named(compression: str | None) -> str | None:
    """Returns "gzip", "zlib" or None, from any of the spellings that TensorFlow and others use."""
    name = str(compression or "none").lower()
    if name != "none" and name not in _WINDOWS:
        raise BadArgument(f"unknown compression {compression!r:.80}. Choose 'gzip', 'zlib' or None")
    return None if name == "none" else name


def deflater(compression: str) -> Any:
    zlib = deflate.library()
    return zlib.compressobj(2, zlib.DEFLATED, _WINDOWS[compression])


def detect(start: bytes) -> str | None:
    """The compression of a file, from its first 12 bytes. A valid record header always means a plain file."""
    if framing.length_in(start) is not None:
        return None
    if start.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    # The last test rules out a plain file with a damaged first header, whose length has zeros in its high bytes.
    zlib = len(start) >= 8 and start[0] & 0x8F == 8 and int.from_bytes(start[:2], "big") % 31 == 0 and any(start[3:8])
    return "zlib" if zlib else None


class Decompressed:
    """The bytes of a file, inflated as they are read if they need to be."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._input = file.read(framing.HEAD.size)
        self.compression = detect(self._input)
        self._zlib = deflate.library() if self.compression else None
        self._inflater: Any = None

    def read_into(self, room: memoryview) -> int:
        """`read`, with no copy where the file is plain."""
        if self._zlib is None and not self._input and hasattr(self._file, "readinto"):
            return int(self._file.readinto(room))
        data = self.read(len(room))
        room[: len(data)] = data
        return len(data)

    def read(self, size: int) -> bytes:
        """Up to `size` bytes, and none only at the end. Damage raises only after the bytes before it were read."""
        if self._zlib is None:
            start = self._input[:size]
            self._input = self._input[size:]
            return start + self._file.read(size - len(start))
        while True:
            self._input = self._input or self._file.read(_INPUT_BYTES)
            ended = not self._input
            if self._inflater is None:
                if ended:
                    return b""
                self._inflater = self._zlib.decompressobj(_WINDOWS[str(self.compression)])
            try:
                data: bytes = self._inflater.decompress(self._input, size)
            except self._zlib.error as error:
                raise CorruptionError(f"its {self.compression} data is damaged ({error})") from None
            self._input = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
            if self._inflater.eof:  # another member may follow
                self._inflater = None
            elif ended and not data:
                raise CorruptionError(f"its {self.compression} data is cut short")
            if data:
                return data
