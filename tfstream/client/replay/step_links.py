"""For each stored step, where the steps before and after it in its episode are.

Two samples are linked only if they have one `episode_id` and consecutive `step`s, and the first is not `is_last`.
Once two episodes are seen to run under one id, nothing more is linked under it: their steps cannot be told apart.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfstream.client.replay.sumtree import Sliding
from tfstream.schema.batch import Array

_RUNNING, _ENDED, _MIXED = 0, 1, 2
_TAIL = np.dtype([("step", "<i8"), ("offset", "<i8"), ("state", "u1")])
_FARTHEST = 2**32 - 1


class NewestSteps:
    """The newest step of every episode, by id. New ids gather in a small table, so that adding one is cheap."""

    def __init__(self) -> None:
        self._ids: list[Array] = [np.empty(0, np.int64), np.empty(0, np.int64)]
        self._tails: list[Array] = [np.empty(0, _TAIL), np.empty(0, _TAIL)]

    def get(self, ids: Array) -> Array:
        """The tails of these episodes. That of an unknown one has the offset -1."""
        tails = np.zeros(len(ids), _TAIL)
        tails["offset"] = -1
        for known, table in zip(self._ids, self._tails, strict=True):
            found, places = find(known, ids)
            tails[found] = table[places[found]]
        return tails

    def put(self, ids: Array, tails: Array, oldest: int) -> None:
        """`ids` are sorted and distinct. Episodes whose newest step is before `oldest` may be forgotten."""
        for known, table in zip(self._ids, self._tails, strict=True):
            found, places = find(known, ids)
            table[places[found]] = tails[found]
            ids, tails = ids[~found], tails[~found]
        if len(ids):
            self._insert(1, ids, tails)
        if len(self._ids[1]) > max(1024, len(self._ids[0]) // 64):
            live = self._tails[0]["offset"] >= oldest
            self._ids[0], self._tails[0] = self._ids[0][live], self._tails[0][live]
            self._insert(0, self._ids[1], self._tails[1])
            self._ids[1], self._tails[1] = np.empty(0, np.int64), np.empty(0, _TAIL)

    def _insert(self, table: int, ids: Array, tails: Array) -> None:
        places = np.searchsorted(self._ids[table], ids)
        self._ids[table] = np.insert(self._ids[table], places, ids)
        self._tails[table] = np.insert(self._tails[table], places, tails)


class StepLinks:
    """Distances in offsets; 0 where there is no such step."""

    def __init__(self) -> None:
        self._ahead, self._behind = Sliding(np.uint32), Sliding(np.uint32)
        self._tails = NewestSteps()
        self._oldest = 0

    def cover(self, start: int, stop: int) -> None:
        self._oldest = start
        self._ahead.cover(start, stop)
        self._behind.cover(start, stop)

    def add(self, offsets: Array, steps: Array) -> tuple[Array, Array]:
        """Links these steps, the newest so far.

        Returns the rows that repeat a step or go back behind one, and the ends of chains that may mix two episodes.
        """
        order = np.argsort(steps["episode_id"], kind="stable")
        ids = steps["episode_id"][order]
        now = np.empty(len(ids), _TAIL)
        now["step"], now["offset"], now["state"] = steps["step"][order], offsets[order], steps["is_last"][order]
        opens = np.concatenate(([True], ids[1:] != ids[:-1]))
        heads = np.flatnonzero(opens)
        before = np.concatenate((now[:1], now[:-1]))
        before[heads] = self._tails.get(ids[heads])

        known = before["offset"] >= self._oldest
        repeats = known & (now["step"] <= before["step"])
        clashes = (repeats & (before["state"] == _RUNNING)) | (known & (before["state"] == _MIXED))
        earlier = np.cumsum(clashes) - clashes
        earlier -= earlier[heads][np.cumsum(opens) - 1]  # the clashes of each row's id before that row
        mixed = clashes | (earlier > 0)
        distances = now["offset"] - before["offset"]
        linked = known & ~mixed & (before["state"] == _RUNNING) & (now["step"] == before["step"] + 1)
        linked &= distances <= _FARTHEST
        self._ahead.array[before["offset"][linked] - self._ahead.base] = distances[linked]
        self._behind.array[now["offset"][linked] - self._behind.base] = distances[linked]

        # A second episode that shows itself at step 0 has only just begun. Any other may be among the linked steps.
        unsure = before["offset"][clashes & (earlier == 0) & (before["state"] == _RUNNING) & (now["step"] != 0)]

        now["state"][mixed] = _MIXED
        self._tails.put(ids[heads], now[np.append(heads[1:], len(ids)) - 1], self._oldest)
        return np.sort(order[repeats]), unsure

    def unlink(self, newest: Array) -> Array:
        """Takes apart the chains of steps that end in these. Returns all their offsets, sorted."""
        offsets = np.sort(np.concatenate([newest, *self.back(newest, _FARTHEST)]))
        self._ahead.array[offsets - self._ahead.base] = 0
        self._behind.array[offsets - self._behind.base] = 0
        return offsets

    def back(self, offsets: Array, count: int) -> Iterator[Array]:
        """The steps 1, 2, ... `count` before these, of those that have one."""
        for _ in range(count):
            distances = self._behind.array[offsets - self._behind.base]
            offsets = offsets - distances
            offsets = offsets[(distances > 0) & (offsets >= self._oldest)]
            yield offsets
            if not len(offsets):
                return

    def cut(self, offsets: Array) -> None:
        """Takes these steps out of their episodes."""
        for earlier in self.back(offsets, 1):
            self._ahead.array[earlier - self._ahead.base] = 0
        self._behind.array[self.windows(offsets, 2)[:, 1] - self._behind.base] = 0
        self._behind.array[offsets - self._behind.base] = 0

    def windows(self, starts: Array, length: int) -> Array:
        """A row of offsets for each start. Where the steps run out, the last one is repeated."""
        places = np.empty((length, len(starts)), np.int64)
        places[0] = starts - self._ahead.base
        for step in range(1, length):
            np.add(places[step - 1], self._ahead.array.take(places[step - 1]), out=places[step])
        rows: Array = places.T + self._ahead.base
        return rows


def find(known: Array, wanted: Array) -> tuple[Array, Array]:
    """Whether each of `wanted` is in the sorted array `known`, and where."""
    places = np.searchsorted(known, wanted)
    if not len(known):
        return np.zeros(len(wanted), bool), places
    return known.take(places, mode="clip") == wanted, places
