"""For each stored step, where the steps before and after it in its episode are.

Two samples are linked only if they have one `episode_id` and consecutive `step`s, and the first is not `is_last`.
Once two episodes are seen to run under one id, nothing more is linked under it: their steps cannot be told apart.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfstream.client.replay.sumtree import SlidingArray
from tfstream.schema.batch import Array

_RUNNING, _ENDED, _MIXED = 0, 1, 2  # the state of an episode id; the first two are the values of `is_last`
_TAIL = np.dtype([("step", "<i8"), ("offset", "<i8"), ("state", "u1")])
_FARTHEST = 2**32 - 1


class NewestSteps:
    """The newest step (the *tail*) of every episode, by id, in two sorted tables.

    New ids go into the small table 1, where inserting is cheap. When it has grown, it is merged into table 0.
    """

    def __init__(self) -> None:
        self._ids: list[Array] = [np.empty(0, np.int64), np.empty(0, np.int64)]
        self._tails: list[Array] = [np.empty(0, _TAIL), np.empty(0, _TAIL)]

    def get(self, ids: Array) -> Array:
        """The tails of these episodes. The tail of an unknown episode has the offset -1."""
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
    """For each offset, the distance to the next and to the previous step of its episode. 0 means no link."""

    def __init__(self) -> None:
        self._ahead = SlidingArray(np.uint32)
        self._behind = SlidingArray(np.uint32)
        self._tails = NewestSteps()
        self._oldest = 0

    def cover(self, start: int, stop: int) -> None:
        self._oldest = start
        self._ahead.cover(start, stop)
        self._behind.cover(start, stop)

    def add(self, offsets: Array, steps: Array) -> tuple[Array, Array]:
        """Links these steps, which are newer than all earlier ones.

        Returns the rows whose step number does not rise, and the sorted offsets that were unlinked because their
        chain may mix two episodes.
        """
        # Group the rows by id. `before` is the previous step of each row's id, from these rows or from earlier ones.
        order = np.argsort(steps["episode_id"], kind="stable")
        ids = steps["episode_id"][order]
        rows = np.empty(len(ids), _TAIL)
        rows["step"] = steps["step"][order]
        rows["offset"] = offsets[order]
        rows["state"] = steps["is_last"][order]
        is_head = np.concatenate(([True], ids[1:] != ids[:-1]))
        heads = np.flatnonzero(is_head)
        before = np.concatenate((rows[:1], rows[:-1]))
        before[heads] = self._tails.get(ids[heads])

        # A step number that does not rise within a running episode is a clash. Its id stays mixed from then on.
        known = before["offset"] >= self._oldest
        repeats = known & (rows["step"] <= before["step"])
        clashes = (repeats & (before["state"] == _RUNNING)) | (known & (before["state"] == _MIXED))
        earlier = np.cumsum(clashes) - clashes
        earlier -= earlier[heads][np.cumsum(is_head) - 1]  # the clashes of each row's id before that row
        mixed = clashes | (earlier > 0)
        distances = rows["offset"] - before["offset"]
        linked = known & ~mixed & (before["state"] == _RUNNING) & (rows["step"] == before["step"] + 1)
        linked &= distances <= _FARTHEST
        self._ahead.array[before["offset"][linked] - self._ahead.base] = distances[linked]
        self._behind.array[rows["offset"][linked] - self._behind.base] = distances[linked]

        # A second episode that clashes at step 0 has only just begun. Any other may already be among the linked steps.
        unsure = before["offset"][clashes & (earlier == 0) & (before["state"] == _RUNNING) & (rows["step"] != 0)]

        rows["state"][mixed] = _MIXED
        self._tails.put(ids[heads], rows[np.append(heads[1:], len(ids)) - 1], self._oldest)
        return np.sort(order[repeats]), self._unlink(unsure) if len(unsure) else unsure

    def _unlink(self, newest: Array) -> Array:
        """Removes all links of the chains that end at these offsets. Returns all their offsets, sorted."""
        offsets = np.sort(np.concatenate([newest, *self.back(newest, _FARTHEST)]))
        self._ahead.array[offsets - self._ahead.base] = 0
        self._behind.array[offsets - self._behind.base] = 0
        return offsets

    def back(self, offsets: Array, count: int) -> Iterator[Array]:
        """Yields the offsets 1, 2, ... `count` steps before these, leaving out those that have no such step."""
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
        result: Array = places.T + self._ahead.base
        return result


def find(known: Array, wanted: Array) -> tuple[Array, Array]:
    """Whether each of `wanted` is in the sorted array `known`, and where."""
    places = np.searchsorted(known, wanted)
    if not len(known):
        return np.zeros(len(wanted), bool), places
    return known.take(places, mode="clip") == wanted, places
