"""The offsets of the steps of many episodes, kept so that they take no memory until they are asked for.

The log is a list of int64 words, which moves to an unnamed temporary file once it is large. Each piece of an episode
has a header there, which points to the piece before it. Evenly spaced numbers are stored as their first and their
stride, so only episodes that interleave irregularly take a word for each step.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from typing import IO

import numpy as np

from tfstream import limits
from tfstream.client.selection.blocks import Block
from tfstream.client.selection.episode_table import Pieces
from tfstream.errors import StorageError
from tfstream.schema.batch import Array

MEMORY_BYTES = 2 * limits.MIB

# A header is: the previous piece's place, the count, and then for both the offsets and the step numbers: the first,
# the stride, and the place of all of them if they are not evenly spaced. A place of -1 means none.
_HEADER_WORDS = 8


class OffsetLog:
    """Once it is filled, any thread or forked process may read it."""

    def __init__(self) -> None:
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self._words = 0
        self._newest: Array = np.empty(0, np.int64)  # for each row of the episode table, the place of its last piece

    def add(self, block: Block, pieces: Pieces) -> None:
        """`pieces` come from an `EpisodeTable` that forgets nothing."""
        if (needed := int(pieces.rows.max()) + 1) > len(self._newest):
            self._newest = np.concatenate([self._newest, np.full(needed * 3 // 2 - len(self._newest), -1)])
        offsets = self._store(block.start + pieces.order, pieces)
        steps = self._store(block.steps["step"][pieces.order], pieces)
        headers = np.column_stack([self._newest[pieces.rows], pieces.counts, *offsets, *steps])
        self._newest[pieces.rows] = self._append(headers) + _HEADER_WORDS * np.arange(len(headers))

    def _store(self, values: Array, pieces: Pieces) -> tuple[Array, Array, Array]:
        """For each piece: its first value, its stride, and its place."""
        _, starts, counts, _ = pieces
        rises = np.append(np.diff(values), 0)
        odd = rises != np.repeat(rises[starts], counts)
        odd[starts + counts - 1] = False
        uneven = np.logical_or.reduceat(odd, starts)
        sizes = counts * uneven
        places = self._append(values[np.repeat(uneven, counts)]) + np.cumsum(sizes) - sizes
        return values[starts], rises[starts], np.where(uneven, places, -1)

    def _append(self, words: Array) -> int:
        """Returns their place."""
        self._memory += words.astype(np.int64, copy=False).tobytes()
        if self._file is not None or len(self._memory) > MEMORY_BYTES:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close).atexit = False
                while self._memory:
                    del self._memory[: self._file.write(self._memory)]
            except OSError as error:
                raise StorageError(
                    f"the offsets of episodes need a temporary file: {error}. Set TMPDIR to a folder with room"
                ) from error
        self._words += words.size
        return self._words - words.size

    def offsets(self, row: int) -> Array:
        """An episode's offsets, in the order of its steps."""
        offsets = []
        steps = []
        place = int(self._newest[row])
        while place >= 0:
            place, count, *forms = self._read(place, _HEADER_WORDS).tolist()
            offsets.append(self._values(count, *forms[:3]))
            steps.append(self._values(count, *forms[3:]))
        result: Array = np.concatenate(offsets[::-1])[np.concatenate(steps[::-1]).argsort(kind="stable")]
        return result

    def _values(self, count: int, first: int, stride: int, place: int) -> Array:
        return first + stride * np.arange(count) if place < 0 else self._read(place, count)

    def _read(self, place: int, count: int) -> Array:
        if self._file is None:
            return np.frombuffer(self._memory, np.int64, count, 8 * place)
        return np.frombuffer(os.pread(self._file.fileno(), 8 * count, 8 * place), np.int64)
