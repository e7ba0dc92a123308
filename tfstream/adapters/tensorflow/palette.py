"""Makes TensorFlow read a mask's classes from a PNG with a palette. Left alone, it gives the colours' brightness."""

from __future__ import annotations

import struct
import zlib
from typing import Any

import tensorflow as tf

_COLOUR_TYPE_AT = 25  # in the file
_HAS_PALETTE = b"\3"
_GREYS = b"PLTE" + bytes(level for level in range(256) for _ in range(3))
_GREY_CHUNK = struct.pack(">I", 3 * 256) + _GREYS + struct.pack(">I", zlib.crc32(_GREYS))


def with_grey_palette(png: Any) -> Any:
    """The file with a palette in which index n is the grey n. As in our own decoder, a palette of greys stays."""

    def replaced() -> Any:
        # A chunk is the size of its data, its type, the data and a CRC.
        before, after = tf.unstack(tf.strings.split(png, b"PLTE", maxsplit=1), 2)
        start = tf.strings.length(before) - 4
        size = tf.io.decode_raw(tf.strings.substr(before, start, 4), tf.int32, little_endian=False)[0]
        colours = tf.reshape(tf.io.decode_raw(tf.strings.substr(after, 0, size), tf.uint8), (-1, 3))
        grey = tf.strings.substr(before, 0, start) + _GREY_CHUNK + tf.strings.substr(after, size + 4, -1)
        return tf.where(tf.reduce_all(colours == colours[:, :1]), png, grey)

    return tf.cond(tf.strings.substr(png, _COLOUR_TYPE_AT, 1) == _HAS_PALETTE, replaced, lambda: png)
