"""Protobuf varints, one at a time and by the array. Arrays of values are uint64: negatives are bit-cast."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfstream.schema.batch import Array
from tfstream.schema.rows import Buffer

WIDEST = 10
_WEIGHTS = np.uint64(128) ** np.arange(WIDEST, dtype=np.uint64)
_PIECE = 1 << 15  # so many values at a time keep the temporary arrays in the cache
_BYTES = [bytes([byte]) for byte in range(256)]
# As 0-d arrays, which numpy takes in half the time of scalars.
_1, _3, _4, _16, _DIGITS, _ODD_DIGITS, _PAIR_GAP = (
    np.array(word, np.uint32) for word in (1, 3, 4, 16, 0x7F7F7F7F, 0x7F007F00, (1 << 16) - (1 << 14))
)


def one(value: int) -> bytes:
    digits = b""
    while value > 0x7F:
        digits += _BYTES[value & 0x7F | 0x80]
        value >>= 7
    return digits + _BYTES[value]


def length_at(data: Buffer, position: int) -> tuple[int, int]:
    """The length that starts at `position`, and the position after it. Raises IndexError if there is none."""
    value = 0
    for shift in (0, 7, 14, 21, 28):
        digit = data[position]
        position += 1
        value |= (digit & 0x7F) << shift
        if digit < 0x80:
            return value, position
    raise IndexError("a length has at most five bytes")


def width(values: Array) -> int:
    """The bytes that the longest of these integers takes."""
    bits = int(np.bitwise_or.reduce(values, axis=None))
    return WIDEST if bits < 0 else (bits.bit_length() + 6) // 7 or 1


def write_padded(values: Array, out: Array) -> None:
    """Writes integers of shape `(n, m)` into bytes of shape `(width, n, m)`, each at that full width."""
    rest: Array = values.astype(np.uint32 if len(out) <= 4 else np.uint64)
    for digit in out[:-1]:
        digit[...] = rest.astype(np.uint8) | 0x80
        rest >>= rest.dtype.type(7)
    out[-1] = rest


def read_padded(digits: Array) -> Array:
    """The values of bytes of shape `(n, m, width)`, in an unsigned dtype that holds them."""
    size = digits.shape[2]
    if size == 1:
        return digits[:, :, 0]
    if digits.size <= 512:  # for a small batch, the number of numpy calls is the cost
        few: Array = (digits & 0x7F) @ _WEIGHTS[:size]
        return few
    values: Array = digits[:, :, -1].astype(np.uint32 if size <= 4 else np.uint64)
    for place in range(size - 2, -1, -1):
        values <<= values.dtype.type(7)
        values |= digits[:, :, place] & 0x7F
    return values


def total_bytes(values: Array) -> int:
    """The size of these integers as the shortest varints."""
    total: Any = values.size
    pieces: Any = np.nditer(values, ["external_loop", "buffered", "zerosize_ok"], buffersize=_PIECE)
    for piece in pieces:
        total += sum(np.count_nonzero(piece >= 1 << bits) for bits in range(7, int(piece.max()).bit_length(), 7))
        total += (WIDEST - 1) * np.count_nonzero(piece < 0)
    return int(total)


def encode(values: Array, edges: Array) -> tuple[Array, Array]:
    """Encodes `values` as the shortest varints. Also converts `edges` from value numbers to byte positions."""
    if width(values) == 1:
        return values.astype(np.uint8), edges
    sizes = np.ones(len(values) + 1, np.uint8)
    starts = range(0, len(values), _PIECE)
    pieces = [_encode_piece(values[start : start + _PIECE], sizes[start:-1][:_PIECE]) for start in starts]
    # For an empty run, `reduceat` gives the element after it.
    runs = np.add.reduceat(sizes, edges, dtype=np.int64)[:-1] * (edges[1:] > edges[:-1])
    return np.concatenate(pieces), np.concatenate([[0], np.cumsum(runs)])


def _encode_piece(values: Array, sizes: Array) -> Array:
    """Adds to `sizes` the bytes that each varint has after its first."""
    size = width(values)
    rest: Array = values.astype(np.uint32 if size <= 4 else np.uint64)
    digits = np.empty((len(values), size), np.uint8)
    used = np.ones(digits.shape, bool)
    for place in range(size - 1):
        more = rest > 0x7F
        digits[:, place] = rest.astype(np.uint8) | (more.view(np.uint8) * np.uint8(0x80))
        used[:, place + 1] = more
        sizes += more
        rest >>= rest.dtype.type(7)
    digits[:, -1] = rest
    return np.compress(used.reshape(-1), digits.reshape(-1))


def decode(data: Array, edges: Array) -> tuple[Array, Array]:
    """The inverse of `encode`. `data` must end with a whole varint.

    Raises ValueError, with the position of its last byte, for a varint that is too long.
    """
    ends = (data < 0x80).nonzero()[0]
    if len(ends) == len(data):
        return data, edges
    sizes = np.empty(len(ends), np.uint32)
    sizes[0] = ends[0] + 1
    np.subtract(ends[1:], ends[:-1], out=sizes[1:], casting="unsafe")
    size = int(sizes.max())
    if size > WIDEST:
        raise ValueError(int(ends[np.argmax(sizes > WIDEST)]))
    # Read four bytes back from each end, and shift out those that belong to the values before.
    words = np.ndarray(len(data), np.uint32, np.concatenate([np.zeros(3, np.uint8), data]), 0, (1,)).copy()
    if size <= 4:
        return _squeezed(words.take(ends, mode="wrap"), sizes), ends.searchsorted(edges)
    values = _squeezed(words.take(ends, mode="wrap"), np.minimum(sizes, 4)).astype(np.uint64)
    long = (sizes > 4).nonzero()[0]
    high, left, places = values[long], sizes[long] - 4, ends[long] - 4
    for _ in range((size - 1) // 4):  # then the four bytes before those, and so on
        digits = np.minimum(left, 4)
        high <<= digits * 7
        high |= _squeezed(words.take(places, mode="wrap"), digits)
        left -= digits
        places -= 4
    values[long] = high
    return values, ends.searchsorted(edges)


def _squeezed(words: Array, digits: Array) -> Array:
    """The value of the last `digits` bytes of each word, from 0 to 4. Overwrites `words`."""
    spare = _4 - digits  # the one temporary array, which stays in the cache
    words >>= np.left_shift(spare, _3, spare)
    words &= _DIGITS
    # Close the gaps between the groups of 7 bits, and then between those of 14.
    words -= np.right_shift(np.bitwise_and(words, _ODD_DIGITS, spare), _1, spare)
    words -= np.multiply(np.right_shift(words, _16, spare), _PAIR_GAP, spare)
    return words
