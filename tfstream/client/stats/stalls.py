"""Finds the values of a stream that have stopped changing, such as those of a frozen camera or a dead encoder.

A *channel* is an element of a small field, or the whole of any other field. It has stalled if it once changed at every
step for a while, and has now stood still for much longer. Flags, sparse rewards and an episode's constants never do the
first. Steps are compared within their episode, so that one frozen simulator shows among many.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import crc32c
import numpy as np

from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import is_text
from tfstream.schema.schema import Schema

LIVELY_STEPS = 10
STALLED_STEPS = 30
SMALL_FIELD = 64  # elements
_EPISODES = 4096  # the most that are followed at once
_EPISODE = "episode_id"
_LAST = "is_last"


class Stall(NamedTuple):
    key: str
    elements: list[int]  # flat indexes; empty if it is the whole field
    since: int  # the offset at which the value last changed
    episode: int | None


@dataclass
class _Track:
    """One episode, or the stream as a whole."""

    recent: Array  # the channels of its last few steps
    still: Array  # for each channel: the steps since it last changed
    since: Array  # and the offset of that change
    look: int = 0  # the look that it last had a step before


class StallFinder:
    def __init__(self, schema: Schema) -> None:
        self._widths = {
            key: None if is_text(field) or None in field.shape else math.prod(n or 0 for n in field.shape)
            for key, field in schema.fields.items()
            if key != _EPISODE
        }
        self._owners = [key for key in self._widths for _ in range(self._channels_of(key))]
        self._lively = np.zeros(len(self._owners), bool)
        self._has_episodes = _EPISODE in schema.fields and schema.fields[_EPISODE].shape == ()
        self._has_ends = self._has_episodes and _LAST in schema.fields and schema.fields[_LAST].shape == ()
        self._tracks: dict[int | None, _Track] = {}
        self._handed_on: dict[tuple[int, int], tuple[int, int]] = {}  # by channel and value: `still` and `since`
        self._look = 0

    def _channels_of(self, key: str) -> int:
        width = self._widths[key]
        return 1 if width is None or width > SMALL_FIELD else width

    def add(self, columns: Columns, offsets: Array) -> None:
        if not self._owners:
            return
        channels = np.concatenate([self._digests(key, columns[key]) for key in self._widths], axis=1)
        # The stream as a whole shows a stall also between two episodes.
        self._extend(None, channels, offsets, learns=not self._has_episodes)
        if not self._has_episodes:
            return
        ids = columns[_EPISODE]
        order = np.argsort(ids, kind="stable")
        groups = np.split(order, np.flatnonzero(ids[order[1:]] != ids[order[:-1]]) + 1)
        for rows in sorted(groups, key=lambda rows: rows[0]):
            episode = ids[rows[:1]].tolist()[0]
            self._extend(episode, channels[rows], offsets[rows], learns=True)
            if self._has_ends and columns[_LAST][rows[-1]]:
                self._hand_on(self._tracks.pop(episode))
        for episode in list(self._tracks)[:-_EPISODES]:
            if episode is not None:
                del self._tracks[episode]

    def _hand_on(self, ended: _Track) -> None:
        """A simulator that is frozen begins its next episode with the value that this one ended with."""
        for channel in np.flatnonzero(self._lively & (ended.still > 0)).tolist():
            self._handed_on[channel, int(ended.recent[-1, channel])] = ended.still[channel], ended.since[channel]
        while len(self._handed_on) > _EPISODES:
            del self._handed_on[next(iter(self._handed_on))]

    def _begin(self, first: Array, offset: int) -> _Track:
        track = _Track(first, np.full(first.size, -1), np.full(first.size, offset))
        for channel, value in enumerate(first[0].tolist() if self._handed_on else ()):
            if (before := self._handed_on.pop((channel, value), None)) is not None:
                track.still[channel], track.since[channel] = before
        return track

    def _digests(self, key: str, column: Array) -> Array:
        """For each sample and channel, a number that changes with the value."""
        width = self._widths[key]
        if width is None:
            return np.array([[_digest(value)] for value in column], np.uint64)
        raw = np.ascontiguousarray(column).reshape(len(column), width).view(np.uint8)
        if width > SMALL_FIELD:
            return np.array([[crc32c.crc32c(row.data)] for row in raw], np.uint64)
        words = raw.view(f"u{min(column.itemsize, 8)}").astype(np.uint64, copy=False)
        return words if column.itemsize <= 8 else words[:, ::2] ^ words[:, 1::2]

    def _extend(self, episode: int | None, channels: Array, offsets: Array, learns: bool) -> None:
        track = self._tracks.pop(episode, None) or self._begin(channels[:1], offsets[0])
        self._tracks[episode] = track  # the most recent come last
        steps = np.concatenate([track.recent, channels])
        changed = steps[1:] != steps[:-1]
        if learns and len(changed) >= LIVELY_STEPS and not self._lively.all():
            runs = np.lib.stride_tricks.sliding_window_view(changed[:, ~self._lively], LIVELY_STEPS, axis=0)
            self._lively[~self._lively] = runs.all(axis=-1).any(axis=0)
        backwards = changed[: -len(channels) - 1 : -1]
        moved = backwards.any(axis=0)
        age = backwards.argmax(axis=0)
        track.still = np.where(moved, age, track.still + len(channels))
        track.since = np.where(moved, offsets[-1 - age], track.since)
        track.recent = steps[-LIVELY_STEPS:].copy()
        track.look = self._look

    def look(self) -> dict[str, Stall]:
        """The oldest stall of each field, in the stream as a whole or in an episode that has had steps lately."""
        stalls: dict[str, Stall] = {}
        for episode, track in self._tracks.items():
            stalled = np.flatnonzero(self._lively & (track.still >= STALLED_STEPS)).tolist()
            if episode is not None and track.look < self._look - 5:
                continue
            for key in {self._owners[channel] for channel in stalled}:
                own = [channel for channel in stalled if self._owners[channel] == key]
                since = int(track.since[own].min())
                if key not in stalls or since < stalls[key].since:
                    first = self._owners.index(key)
                    elements = [] if len(own) == self._channels_of(key) else [channel - first for channel in own]
                    stalls[key] = Stall(key, elements, since, episode)
        self._look += 1
        return stalls


def _digest(value: object) -> int:
    if isinstance(value, np.ndarray):
        value = repr(value.tolist()) if value.dtype == object else value.tobytes()
    return crc32c.crc32c(value if isinstance(value, bytes) else str(value).encode())
