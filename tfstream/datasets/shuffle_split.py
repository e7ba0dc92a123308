"""Seeded shuffles and splits. An order depends only on the seed and the count, never on record sizes or memory."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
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
from tfstream.tfrecord.codec.framing import Records, gather

MEMORY_BYTES = 64 * limits.MIB  # of records that a shuffle holds; the rest wait on disk
_RECORD_COST = 48  # bytes of bookkeeping for each record in memory
_BUCKET_BITS = 6
_SPLIT_MASK = np.uint64(0xFFFF)
_PIECE_HEADER = struct.Struct("<QQ")  # in a bucket's file: a count of records and their bytes

Keyed = tuple[Array, Records]
"""Records, with a key or the number of a split for each."""


class SplitFractions:
    """Assigns items to splits by the hash of their keys, so that no item moves when others are added or removed.

    The splits divide the range of the hash in the alphabetical order of their names, however they were listed.
    """

    def __init__(self, splits: Mapping[str, float] | None, seed: int) -> None:
        splits = {"train": 1.0} if splits is None else splits
        shares = list(splits.values()) if isinstance(splits, Mapping) else []
        if not all(isinstance(s, numbers.Real) and s > 0 for s in shares) or not abs(math.fsum(shares) - 1) < 0.011:
            raise BadArgument(
                f"splits are fractions that add up to 1, such as {{'train': 0.9, 'test': 0.1}}, got {splits!r:.200}"
            )
        if len(shares) > _SPLIT_MASK:
            raise BadArgument(f"{len(shares)} splits are more than the limit of {_SPLIT_MASK}")
        self.names = list(splits)
        self._seed = seed
        self._alphabetical = np.argsort(list(map(str, self.names)))
        self._edges = np.cumsum(np.array(shares, float)[self._alphabetical])[:-1] / math.fsum(shares)

    def split_of(self, keys: Array) -> Array:
        """For each id, offset or name, the index of its split in `names`."""
        if len(self.names) == 1:
            return np.zeros(len(keys), np.int64)
        splits: Array = self._alphabetical[self._edges.searchsorted(unit_hash(keys, self._seed), "right")]
        return splits

    def require_filled(self, counts: Iterable[int], what: str) -> None:
        """Refuses an empty split. `counts` are the splits' sizes, and `what` names the items for the message."""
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


def shuffled_with_splits(blocks: Iterable[Keyed], seed: int, salt: str, folder: str) -> Iterator[Keyed]:
    """As `shuffled`, for records that have the index of their split. It is carried in the keys' lowest bits."""
    random = _generator(seed, salt)
    keyed = (
        (np.asarray(random.random_raw(len(block))) & ~_SPLIT_MASK | splits.astype(np.uint64), block)
        for splits, block in blocks
    )
    return ((keys & _SPLIT_MASK, records) for keys, records in _sorted(keyed, 64, folder))


def _generator(seed: int, salt: str) -> np.random.PCG64:
    return np.random.PCG64(int.from_bytes(hashlib.sha256(f"{seed} {salt}".encode()).digest(), "little"))


def _sorted(pieces: Iterator[Keyed], bits: int, folder: str) -> Iterator[Keyed]:
    """An external radix sort of records whose keys differ only in their lowest `bits`.

    Records that fit in memory are sorted there. Otherwise they go to bucket files by the top bits of their keys, and
    each bucket is sorted in turn.
    """
    held = _next_pieces(pieces, MEMORY_BYTES)
    more = _next_pieces(pieces, 1)
    if not more or bits < _BUCKET_BITS:
        if held:
            keys, records = _joined([*held, *more, *pieces])
            held.clear()
            yield from _in_order(keys, records)
        return
    bits -= _BUCKET_BITS
    with contextlib.ExitStack() as stack:
        buckets = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(1 << _BUCKET_BITS)]
        pieces = itertools.chain(iter(held + more), pieces)  # a list's iterator frees the list at its end
        del held, more
        # Each piece costs a write to every bucket, so small pieces are joined first.
        while part := _next_pieces(pieces, MEMORY_BYTES // 8):
            try:
                _write_buckets(_joined(part), buckets, bits)
            except OSError as error:
                raise StorageError(f"a shuffle needs room for its records in {folder}: {error.strerror}") from error
        for bucket in buckets:
            yield from _sorted(_read_bucket(bucket), bits, folder)
            bucket.close()


def _next_pieces(pieces: Iterator[Keyed], room: int) -> list[Keyed]:
    """Takes pieces until they fill `room` bytes."""
    held = []
    for keys, records in pieces:
        held.append((keys, records))
        room -= len(records.data) + _RECORD_COST * len(keys)
        if room <= 0:
            break
    return held


def _joined(pieces: list[Keyed]) -> Keyed:
    return np.concatenate([keys for keys, _ in pieces]), Records.join([records for _, records in pieces])


def _write_buckets(piece: Keyed, buckets: Sequence[IO[bytes]], bits: int) -> None:
    keys, records = piece
    bucket_numbers = (keys >> np.uint64(bits)).astype(np.int64) % len(buckets)
    starts = np.cumsum(records.sizes) - records.sizes
    for number in np.unique(bucket_numbers).tolist():
        members = np.flatnonzero(bucket_numbers == number)
        part = gather(records.data, starts[members], records.sizes[members])
        buckets[number].write(_PIECE_HEADER.pack(len(part), len(part.data)))
        for array in (keys[members], part.sizes, part.data):
            buckets[number].write(array.data)


def _read_bucket(file: IO[bytes]) -> Iterator[Keyed]:
    file.seek(0)
    while head := file.read(_PIECE_HEADER.size):
        count, size = _PIECE_HEADER.unpack(head)
        keys, sizes = (np.frombuffer(file.read(8 * count), dtype) for dtype in (np.uint64, np.int64))
        yield keys, Records(np.frombuffer(file.read(size), np.uint8), sizes)


def _in_order(keys: Array, records: Records) -> Iterator[Keyed]:
    order = np.argsort(keys, kind="stable")
    starts = np.cumsum(records.sizes) - records.sizes
    step = max(limits.MIB * len(records) // max(len(records.data), 1), 1)
    for first in range(0, len(order), step):
        members = order[first : first + step]
        yield keys[members], gather(records.data, starts[members], records.sizes[members])
