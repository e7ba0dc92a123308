"""The stored value of a video field: a header, and then one packet. docs/format.md specifies it.

An empty value, or None for a record that lacks it, stands for the field's default, so that nobody needs a codec to
fill that in. It counts as a keyframe that no frame follows.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from crc32c import crc32c

from tfstream.errors import CorruptionError

LONGEST_CHAIN = 1000  # frames
DEFAULT = b""

_VERSION = 1
_CRC = struct.Struct("<I")  # of all that follows it
_HEADER = struct.Struct("<BHQ")  # version, back, chain
_PACKET_START = _CRC.size + _HEADER.size


class Header(NamedTuple):
    chain: int  # 64 random bits, drawn at the keyframe
    back: int  # how many steps back the keyframe is; 0 on the keyframe itself

    def follows(self, other: Header | None) -> bool:
        """Whether this is the next frame of `other`'s chain."""
        return other == (self.chain, self.back - 1)


def build(header: Header, packet: bytes) -> bytes:
    body = _HEADER.pack(_VERSION, header.back, header.chain) + packet
    return _CRC.pack(crc32c(body)) + body


def parse(value: bytes | memoryview | None) -> tuple[Header, memoryview]:
    """The header and the packet, which is in Annex B form, or empty for the default. Raises `CorruptionError`."""
    view = memoryview(value or DEFAULT)
    if not view:
        return Header(0, 0), view
    if len(view) <= _PACKET_START or _CRC.unpack_from(view)[0] != crc32c(view[_CRC.size :]):
        raise CorruptionError("a damaged video frame: its checksum fails")
    version, back, chain = _HEADER.unpack_from(view, _CRC.size)
    if version != _VERSION:
        raise CorruptionError(f"a video frame of version {version}, not {_VERSION}. Upgrade tfstream")
    if back >= LONGEST_CHAIN:
        raise CorruptionError(f"a video frame {back} steps from its keyframe is over the limit of {LONGEST_CHAIN - 1}")
    return Header(chain, back), view[_PACKET_START:]
