"""Seeded shuffles and splits. A shuffle follows from the seed and the count alone, never from sizes or memory."""

from __future__ import annotations

import contextlib
import hashlib
import math
import numbers
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO

import numpy as np

from tfstream import limits
from tfstream.client.id_hash import unit_hash
from tfstream.errors import BadArgument, RefusedError, StorageError
from tfstream.schema.batch import Array
from tfstream.tfrecord.codec.framing import Records

MEMORY_BYTES = 64 * limits.MIB  # of records that a shuffle holds; the rest wait on disk
_RECORD_COST = 48  # bytes of keys, sizes and places for each record that is held
_BUCKET_BITS = 6
_OWNER_MASK = np.uint64(0xFFFF)
_PIECE = struct.Struct("<QQ")

Keyed = tuple[Array, Records]


class Fractions:
    """Deals items to splits by the hash of their keys, so that no item moves when others come or go.

    The splits share out the range of the hash in the alphabetical order of their names, however they were listed.
    """

    def __init__(self, splits: Mapping[str, float] | None, seed: int) -> None:
        splits = {"train": 1.0} if splits is None else splits
        shares = list(splits.values()) if isinstance(splits, Mapping) else []
        if not all(isinstance(s, numbers.Real) and s > 0 for s in shares) or not abs(math.fsum(shares) - 1) < 0.011:
            raise BadArgument(
                f"splits are fractions that add up to 1, such as {{'train': 0.9, 'test': 0.1}}, got {splits!r:.200}"
            )
        if len(shares) > _OWNER_MASK:
            raise BadArgument(f"{len(shares)} splits are more than the limit of {_OWNER_MASK}")
        self.names = list(splits)
        self._seed = seed
        self._places = np.argsort(list(map(str, self.names)))
        self._edges = np.cumsum(np.array(shares, float)[self._places])[:-1] / math.fsum(shares)

    def split_of(self, keys: Array) -> Array:
        """For each id, offset or name, the place of its split in `names`."""
        if len(self.names) == 1:
            return np.zeros(len(keys), np.int64)
        places: Array = self._places[self._edges.searchsorted(unit_hash(keys, self._seed), "right")]
        return places

    def require_filled(self, counts: Iterable[int], what: str) -> None:
        """`counts` are the sizes that the splits came to, and `what` says what was dealt."""
        empty = [name for name, count in zip(self.names, counts, strict=True) if not count]
        if empty and len(self.names) == 1:
            raise RefusedError(f"there are {what}, so there is nothing to write")
        if empty:
            raise RefusedError(
                f"with seed {self._seed}, the split {empty[0]} gets none of the {what}. "
                "Give it a larger fraction, or choose another seed"
            )


def shuffled(blocks: Iterable[Records], seed: int, salt: str, folder: str) -> Iterator[Records]:
    """The records, sorted by random keys. What does not fit in memory goes through unnamed files in `folder`."""
    random = _generator(seed, salt)
    keyed = ((np.asarray(random.random_raw(len(block))), block) for block in blocks)
    return (records for _, records in _sorted(keyed, 64, folder))


def shuffled_with_owners(blocks: Iterable[Keyed], seed: int, salt: str, folder: str) -> Iterator[Keyed]:
    """As `shuffled`, for records that come with the places of their splits. Those travel in the keys' lowest bits."""
    random = _generator(seed, salt)
    keyed = (
        (np.asarray(random.random_raw(len(block))) & ~_OWNER_MASK | owners.astype(np.uint64), block)
        for owners, block in blocks
    )
    return ((keys & _OWNER_MASK, records) for keys, records in _sorted(keyed, 64, folder))


def _generator(seed: int, salt: str) -> np.random.PCG64:
    return np.random.PCG64(int.from_bytes(hashlib.sha256(f"{seed} {salt}".encode()).digest(), "little"))


def _sorted(pieces: Iterator[Keyed], bits: int, folder: str) -> Iterator[Keyed]:
    """Sorts records whose keys differ only in their lowest `bits`."""
    held = _fill(pieces, MEMORY_BYTES)
    more = _fill(pieces, 1)
    if not more or bits < _BUCKET_BITS:
        if held:
            keys, records = _joined([*held, *more, *pieces])
            held.clear()
            yield from _in_order(keys, records)
        return
    bits -= _BUCKET_BITS
    with contextlib.ExitStack() as stack:
        buckets = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(1 << _BUCKET_BITS)]
        held = [*held, *more][::-1]
        del more
        # Each piece is spread over all buckets, so small ones are first put together.
        while part := _fill(_draining(held, pieces), MEMORY_BYTES // 8):
            try:
                _spread(_joined(part), buckets, bits)
            except OSError as error:
                raise StorageError(f"a shuffle needs room for its records in {folder}: {error.strerror}") from error
        for bucket in buckets:
            yield from _sorted(_pieces_in(bucket), bits, folder)
            bucket.close()


def _draining(held: list[Keyed], rest: Iterator[Keyed]) -> Iterator[Keyed]:
    while (piece := held.pop() if held else next(rest, None)) is not None:
        yield piece


def _fill(pieces: Iterator[Keyed], room: int) -> list[Keyed]:
    held = []
    for keys, records in pieces:
        held.append((keys, records))
        room -= len(records.data) + _RECORD_COST * len(keys)
        if room <= 0:
            break
    return held


def _joined(pieces: list[Keyed]) -> Keyed:
    return np.concatenate([keys for keys, _ in pieces]), Records.join([records for _, records in pieces])


def _spread(piece: Keyed, buckets: Sequence[IO[bytes]], bits: int) -> None:
    keys, records = piece
    owners = (keys >> np.uint64(bits)).astype(np.int64) % len(buckets)
    starts = np.cumsum(records.sizes) - records.sizes
    for owner in np.unique(owners).tolist():
        members = np.flatnonzero(owners == owner)
        part = _take(records, starts, members)
        buckets[owner].write(_PIECE.pack(len(part), len(part.data)))
        for array in (keys[members], part.sizes, part.data):
            buckets[owner].write(array.data)


def _pieces_in(file: IO[bytes]) -> Iterator[Keyed]:
    file.seek(0)
    while head := file.read(_PIECE.size):
        count, size = _PIECE.unpack(head)
        keys, sizes = (np.frombuffer(file.read(8 * count), dtype) for dtype in (np.uint64, np.int64))
        yield keys, Records(np.frombuffer(file.read(size), np.uint8), sizes)


def _in_order(keys: Array, records: Records) -> Iterator[Keyed]:
    order = np.argsort(keys, kind="stable")
    starts = np.cumsum(records.sizes) - records.sizes
    step = max(limits.MIB * len(records) // max(len(records.data), 1), 1)
    for first in range(0, len(order), step):
        members = order[first : first + step]
        yield keys[members], _take(records, starts, members)


def _take(records: Records, starts: Array, members: Array) -> Records:
    """`Records.take`, for many calls on the same records."""
    sizes, starts, data = records.sizes[members], starts[members], records.data
    size = int(sizes[0])
    if (sizes == size).all():
        windows: Array = np.ndarray(len(data) - size + 1, (np.void, size), data, strides=(1,))
        return Records(windows[starts].view(np.uint8), sizes)
    view = data.data
    pieces = [view[start:stop] for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
    return Records(np.frombuffer(b"".join(pieces), np.uint8), sizes)
