"""Where each record of a shard lies. Records of one size share a run, so fixed shapes cost nothing for each sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tfstream.schema.batch import Array


def as_runs(sizes: Array) -> tuple[list[int], list[int]]:
    """The sizes of the runs, and their lengths."""
    changes = np.flatnonzero(sizes[1:] != sizes[:-1]) + 1
    if not len(changes):
        return [int(sizes[0])], [len(sizes)]
    starts = np.concatenate([[0], changes])
    return sizes[starts].tolist(), np.diff(starts, append=len(sizes)).tolist()


def records_in(sizes: Sequence[int], repeats: Sequence[int]) -> int:
    """How many records the runs have. No `repeats` means one record of each size."""
    return sum(repeats) or len(sizes)


def bytes_in(sizes: Sequence[int], repeats: Sequence[int]) -> int:
    """How many bytes those records take."""
    return sum(map(int.__mul__, sizes, repeats)) if repeats else sum(sizes)


class RecordMap:
    """The offsets from `first` up to `end`, which take `size` bytes. A record of size 0 was lost.

    While one thread extends the map, others may look up the offsets that it had before.
    """

    def __init__(self, first: int) -> None:
        self.first = self.end = first
        self.size = 0
        self.lost = 0
        self.inode = 0  # of the journal that a reader took it from
        self.modified = 0  # likewise, if that journal is complete: once it is deleted, another can get its inode
        self._buffer = np.empty((3, 4), np.int64)
        self._runs = self._buffer[:, :0]  # for each run: its first offset, its position, its record size
        self._last_size = -1

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def extend(self, sizes: Sequence[int], repeats: Sequence[int]) -> None:
        """Adds runs. No `repeats` means one record of each size."""
        if len(sizes) == 1 and sizes[0] == self._last_size != 0:
            count = repeats[0] if repeats else 1
            self.end += count
            self.size += count * self._last_size
            return
        each = np.array(sizes, np.int64)
        counts = np.array(repeats, np.int64) if repeats else np.ones_like(each)
        lengths = each * counts
        runs = np.stack([self.end + np.cumsum(counts) - counts, self.size + np.cumsum(lengths) - lengths, each])
        runs = runs[:, each != np.concatenate([[self._last_size], each[:-1]])]
        known = self._runs.shape[1]
        total = known + runs.shape[1]
        if total > self._buffer.shape[1]:
            self._buffer = np.empty((3, max(total, 2 * known)), np.int64)
            self._buffer[:, :known] = self._runs
        self._buffer[:, known:total] = runs
        self._runs = self._buffer[:, :total]
        self._last_size = int(each[-1])
        self.end += int(counts.sum())
        self.size += int(lengths.sum())
        self.lost += int(counts[each == 0].sum())

    def runs(self) -> tuple[list[int], list[int]]:
        starts, _, sizes = self._runs
        return sizes.tolist(), np.diff(starts, append=self.end).tolist()

    def table(self, most: int) -> Array | None:
        """The runs' first offsets, positions and sizes, and an empty run at the end. None for over `most` runs."""
        if self._runs.shape[1] > most:
            return None
        return np.concatenate([self._runs, [[self.end], [0], [0]]], axis=1)

    def locate(self, offsets: Array) -> tuple[Array, Array]:
        """The position and the size of the record at each offset."""
        starts, positions, sizes = self._runs
        run = np.searchsorted(starts, offsets, "right") - 1
        found = sizes[run]
        return positions[run] + (offsets - starts[run]) * found, found

    def span(self, start: int, stop: int, max_bytes: int) -> tuple[int, Array]:
        """The position of `start`, and the sizes from there on: none if it was lost, else at least one.

        They end at `stop`, at the shard's end, at a lost record, or before they pass `max_bytes`.
        """
        starts, positions, sizes = self._runs
        run = int(starts.searchsorted(start, "right")) - 1
        size = int(sizes[run])
        position = int(positions[run]) + (start - int(starts[run])) * size
        if size == 0:
            return position, np.empty(0, np.int64)
        stop = min(stop, self.end)
        count = min(stop - start, max(1, max_bytes // size))
        if run + 1 == len(starts) or start + count <= starts[run + 1]:
            return position, np.full(count, size, np.int64)
        beyond = int(positions.searchsorted(position + max_bytes, "right"))
        stop = min(stop, start + max_bytes // 16 + 1, int(starts[beyond]) if beyond < len(starts) else stop)
        found = self.locate(np.arange(start, stop))[1]
        count = max(1, int(np.cumsum(found).searchsorted(max_bytes, "right")))
        return position, found[: count if found[:count].all() else int(found.argmin())]

    def blocks(self, max_bytes: int, start: int = 0) -> Iterator[tuple[int, int, Array]]:
        """The first offset, the position and the sizes of each block of records. Lost ones are passed over."""
        offset = max(start, self.first)
        lost = dict(self.gaps())
        while (offset := lost.get(offset, offset)) < self.end:
            position, sizes = self.span(offset, self.end, max_bytes)
            yield offset, position, sizes
            offset += len(sizes)

    def gaps(self) -> list[tuple[int, int]]:
        """The ranges of offsets that were lost."""
        if not self.lost:
            return []
        starts, _, sizes = self._runs
        stops = np.append(starts[1:], self.end)
        return [(int(starts[run]), int(stops[run])) for run in np.flatnonzero(sizes == 0)]
