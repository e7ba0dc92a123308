"""Finds the step before each new step.

Two samples are linked only if they have one id and consecutive counters, and the first is not `is_last`.
Once two episodes are seen to run under one id, nothing more is linked under it: their steps cannot be told apart.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfstream.schema.batch import Array

_RUNNING, _ENDED, _MIXED = 0, 1, 2  # the state of an episode id; the first two are the values of `is_last`
_TAIL = np.dtype([("step", "<i8"), ("offset", "<i8"), ("state", "u1")])


class Linked(NamedTuple):
    previous: Array  # for each new step, the offset of the step before it, or -1
    repeats: Array  # the sorted rows of the new steps whose counter does not rise
    unsure: Array  # the newest offsets of earlier chains that turn out to be perhaps a mix of two episodes


class Linker:
    def __init__(self) -> None:
        self._tails = NewestSteps()

    def link(self, offsets: Array, steps: Array, oldest: int = 0) -> Linked:
        """Links these steps (dtype `STEP`), which are newer than all earlier ones. Forgets those before `oldest`."""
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
        known = before["offset"] >= oldest
        repeats = known & (rows["step"] <= before["step"])
        clashes = (repeats & (before["state"] == _RUNNING)) | (known & (before["state"] == _MIXED))
        earlier = np.cumsum(clashes) - clashes
        earlier -= earlier[heads][np.cumsum(is_head) - 1]  # the clashes of each row's id before that row
        mixed = clashes | (earlier > 0)
        linked = known & ~mixed & (before["state"] == _RUNNING) & (rows["step"] == before["step"] + 1)
        previous = np.empty(len(ids), np.int64)
        previous[order] = np.where(linked, before["offset"], -1)

        # A second episode that clashes at step 0 has only just begun. Any other may already be among the linked steps.
        unsure = before["offset"][clashes & (earlier == 0) & (before["state"] == _RUNNING) & (rows["step"] != 0)]

        rows["state"][mixed] = _MIXED
        self._tails.put(ids[heads], rows[np.append(heads[1:], len(ids)) - 1], oldest)
        return Linked(previous, np.sort(order[repeats]), unsure)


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


def find(known: Array, wanted: Array) -> tuple[Array, Array]:
    """Whether each of `wanted` is in the sorted array `known`, and where."""
    places = np.searchsorted(known, wanted)
    if not len(known):
        return np.zeros(len(wanted), bool), places
    return known.take(places, mode="clip") == wanted, places
