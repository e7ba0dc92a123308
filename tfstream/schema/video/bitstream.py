"""The little of H.264's syntax that is read here: a packet's units, and the dimensions that a keyframe claims.

A decoder allocates whatever a packet asks for, so it is given only packets that have passed `check`.
"""

from __future__ import annotations

from tfstream.errors import CorruptionError

_START = b"\0\0\1"  # comes before each unit, and never inside one
_SLICE, _KEY_SLICE, _COMMENT, _SEQUENCE_PARAMETERS, _PICTURE_PARAMETERS = 1, 5, 6, 7, 8
_KEYFRAME = [_SEQUENCE_PARAMETERS, _PICTURE_PARAMETERS, _KEY_SLICE]
_HIGH_PROFILE = 100
_BLOCK_BYTES = 1024  # for 16 x 16 pixels, which take 384 bytes raw. Noise at the best quality stays below this
_PARAMETER_BYTES = 64  # the dimensions lie within so many bytes


def blocks(pixels: int) -> int:
    """How many macroblocks cover a side."""
    return -(-pixels // 16)


def without_comments(packet: bytes) -> bytes:
    """x264 lists its settings in its first packet, in 600 bytes that no decoder needs."""
    lead, *units = packet.split(_START)
    return _START.join([lead, *(unit for unit in units if _kind(unit) != _COMMENT)])


def check(packet: memoryview, is_keyframe: bool, height: int, width: int) -> None:
    """Raises `CorruptionError` unless the packet is one picture, of this size in whole macroblocks."""
    limit = _BLOCK_BYTES * (blocks(height) * blocks(width) + 1)
    if len(packet) > limit:
        raise CorruptionError(f"a video frame of {len(packet)} bytes is over the limit of {limit} for its shape")
    lead, *units = bytes(packet).split(_START, len(_KEYFRAME) + 1)
    if lead not in (b"", b"\0") or [_kind(unit) for unit in units] != (_KEYFRAME if is_keyframe else [_SLICE]):
        raise CorruptionError(f"a damaged video frame: it is not one {'keyframe' if is_keyframe else 'later frame'}")
    if is_keyframe and (claimed := _claimed_blocks(units[0])) != (blocks(height), blocks(width)):
        raise CorruptionError(
            f"a video frame of about {16 * claimed[0]} x {16 * claimed[1]} pixels is not the field's {height} x {width}"
        )


def _kind(unit: bytes) -> int:
    return unit[0] & 31 if unit else 0


def _claimed_blocks(parameters: bytes) -> tuple[int, int]:
    """The height and the width in a sequence parameter set (section 7.3.2.1.1 of the standard), in macroblocks."""
    bits = _Bits(parameters[1:_PARAMETER_BYTES].replace(b"\0\0\3", b"\0\0"))
    bits.expect(bits.fixed(8) == _HIGH_PROFILE)
    bits.fixed(16)  # constraints and level
    bits.expect([bits.golomb() for _ in range(4)] == [0, 1, 0, 0])  # the set's id; 4:2:0; 8 bits for luma and chroma
    bits.expect(bits.fixed(2) == 0)  # not lossless, and no scaling matrices
    bits.golomb()  # the width of frame numbers
    bits.expect(bits.golomb() == 2)  # frames are shown in the order in which they are decoded
    bits.expect(bits.golomb() <= 1)  # reference frames
    bits.expect(bits.fixed(1) == 0)  # no gaps in frame numbers
    width = bits.golomb() + 1
    height = bits.golomb() + 1
    bits.expect(bits.fixed(1) == 1)  # not interlaced
    return height, width


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._rest = int.from_bytes(data, "big")
        self._count = 8 * len(data)

    def fixed(self, count: int) -> int:
        self.expect(count <= self._count)
        self._count -= count
        value, self._rest = divmod(self._rest, 1 << self._count)
        return value

    def golomb(self) -> int:
        """An exponential-Golomb number: n zeros, and then n + 1 bits."""
        zeros = self._count - self._rest.bit_length()
        self.expect(zeros < 32)
        return self.fixed(2 * zeros + 1) - 1

    @staticmethod
    def expect(condition: bool) -> None:
        if not condition:
            raise CorruptionError("a damaged video frame: its parameters are not those that tfstream writes")
