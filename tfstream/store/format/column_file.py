"""A sealed shard's scalar fields, by column, so that selecting among samples reads none of their images.

The file is derived from the records, and may be absent. Its directory names the very commits that it was made from, and
holds a CRC for each chunk: one column of one page. So a stale or damaged file is noticed, and gives no value.
"""

from __future__ import annotations

import bisect
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfstream.errors import CorruptionError
from tfstream.limits import KIB, MIB
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field, is_text
from tfstream.schema.rows import LENGTH, Buffer
from tfstream.store.format.journal import ReadAt, ShardSummary
from tfstream.store.format.scalar_copy import SHARE, ScalarCopy
from tfstream.tfrecord.codec import framing

_MAGIC = b"\xfftfcols1"  # as a record's length it is far too large, so nothing takes this for a TFRecord file
_PAGE_SAMPLES = 1 << 14
_PAGE_BYTES = MIB
_PEEK_BYTES = KIB  # holds most directories
_DIRECTORY_BYTES = 16 * MIB

Found = tuple[int, Columns] | None
"""A number of samples, with their columns."""


class BadColumnFile(CorruptionError):
    """The message says what is wrong with the file, without its name."""


class _Page(NamedTuple):
    first: int
    end: int
    positions: list[int]  # of its chunks, and of their end
    crcs: list[int]


class ColumnFile:
    """The column file of the shard that `summary` describes. Raises `BadColumnFile`, here or in `columns`."""

    def __init__(self, read: ReadAt, summary: ShardSummary) -> None:
        self._read = read
        data = read(0, _PEEK_BYTES)
        position = len(_MAGIC) + (framing.length_in(data[len(_MAGIC) :]) or 0) + framing.OVERHEAD
        if len(data) < position <= _DIRECTORY_BYTES:
            data = read(0, position)
        payload = framing.payload_at(memoryview(data), len(_MAGIC))
        if payload is None or data[: len(_MAGIC)] != _MAGIC:
            raise BadColumnFile("its directory is damaged")
        self._pages: list[_Page] = []
        try:
            directory = json.loads(bytes(payload))
            if directory["shard"] != _stamp(summary):
                raise BadColumnFile("it was made from other records than the shard has")
            self.keys = {key: number for number, key in enumerate(directory["keys"])}
            """The fields that it holds, each with its place in a page."""
            for first, end, sizes, crcs in directory["pages"]:
                if {type(number) for number in (first, end, *sizes, *crcs)} != {int} or len(crcs) != len(self.keys):
                    raise ValueError
                if not summary.first <= first < end <= summary.end or min(sizes) < 0 or sum(sizes) > summary.size:
                    raise ValueError
                self._pages.append(_Page(first, end, list(itertools.accumulate(sizes, initial=position)), crcs))
                position = self._pages[-1].positions[len(self.keys)]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise BadColumnFile("its directory is not valid") from None

    def columns(self, start: int, stop: int, fields: Mapping[str, Field]) -> Found:
        """The values from `start` up to `stop`, or to the end of a page. None if the file lacks a field, or `start`."""
        place = bisect.bisect_right(self._pages, start, key=lambda page: page.end)
        if place == len(self._pages) or start < self._pages[place].first or not fields.keys() <= self.keys.keys():
            return None
        page = self._pages[place]
        rows = slice(start - page.first, min(stop, page.end) - page.first)
        return rows.stop - rows.start, {
            key: decode_chunk(field, self._chunk(page, self.keys[key]), page.end - page.first, rows)
            for key, field in fields.items()
        }

    def check(self) -> None:
        """Checks the CRC of every chunk."""
        for page in self._pages:
            for number in range(len(self.keys)):
                self._chunk(page, number)

    def _chunk(self, page: _Page, number: int) -> Buffer:
        position, end = page.positions[number : number + 2]
        chunk = self._read(position, end - position)
        if framing.masked_crc(chunk) != page.crcs[number]:
            raise BadColumnFile(f"the values at byte {position} are damaged")
        return chunk


def content(copy: ScalarCopy, summary: ShardSummary) -> bytes | None:
    """The file's bytes. None unless the copy has all the shard's samples, and a field that fits the file's share."""
    copy.shrink(summary.size // SHARE)
    pages = []
    chunks: list[bytes] = []
    row = 0
    with copy.lock:
        if not copy.keys or copy.count != summary.end - summary.first - summary.lost:
            return None
        for first, end in _page_ranges(summary, _page_samples(copy)):
            page = [copy.chunk(key, row, row + end - first) for key in copy.keys]
            pages.append([first, end, list(map(len, page)), list(map(framing.masked_crc, page))])
            chunks += page
            row += end - first
        directory = {"shard": _stamp(summary), "keys": copy.keys, "pages": pages}
    return b"".join([_MAGIC, framing.frame(json.dumps(directory, separators=(",", ":")).encode()), *chunks])


def copied_columns(copy: ScalarCopy, start: int, stop: int, fields: Mapping[str, Field]) -> Found:
    """As `ColumnFile.columns`, from the writer's copy. `start` and `stop` count from the shard's first offset."""
    with copy.lock:
        if start >= copy.count or not fields.keys() <= set(copy.keys):
            return None
        count = min(stop - start, copy.count - start, _page_samples(copy))
        chunks = {key: copy.chunk(key, start, start + count) for key in fields}
    return count, {key: decode_chunk(fields[key], chunk, count) for key, chunk in chunks.items()}


def encode_chunk(field: Field, column: Array) -> bytes:
    """Numbers as they lie in memory. For strings, the length of each (u32), and then their bytes."""
    if not is_text(field):
        return column.tobytes()
    items = [item.encode() for item in column] if field.dtype.kind == "U" else column.tolist()
    return b"".join([np.fromiter(map(len, items), "<u4", len(items)).tobytes(), *items])


def decode_chunk(field: Field, chunk: Buffer, count: int, rows: slice = slice(None)) -> Array:
    """Some rows of a chunk of `count` values, as a column that shares no memory with it."""
    if not is_text(field):
        if len(chunk) == count * field.dtype.itemsize:
            return np.frombuffer(chunk, field.dtype)[rows].copy()
    elif len(chunk) >= count * LENGTH.size:
        lengths = np.frombuffer(chunk, "<u4", count)
        ends = lengths.cumsum(dtype=np.int64) + lengths.nbytes
        if ends[-1] == len(chunk):
            items = framing.views(np.frombuffer(chunk, np.uint8), (ends - lengths)[rows], ends[rows])
            return objects([str(item, "utf-8") for item in items] if field.dtype.kind == "U" else map(bytes, items))
    raise BadColumnFile(f"{len(chunk)} bytes are not {count} values of {field.dtype.name}")


def _page_samples(copy: ScalarCopy) -> int:
    return min(_PAGE_SAMPLES, max(1, _PAGE_BYTES * copy.count // (copy.nbytes or 1)))


def _page_ranges(summary: ShardSummary, most: int) -> Iterator[tuple[int, int]]:
    """The offsets of each page. A page holds no gap."""
    edges = [summary.first, *itertools.chain.from_iterable(summary.gaps()), summary.end]
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        yield from ((first, min(first + most, stop)) for first in range(start, stop, most))


def _stamp(summary: ShardSummary) -> list[Any]:
    """What tells a shard from one that a repair, or the writer of a restored root, has put in its place."""
    extent = [summary.first, summary.end, summary.size, summary.lost, summary.fields]
    return [summary.identity.hex(), *extent, summary.started, summary.ended, framing.masked_crc(summary.terms.table)]
