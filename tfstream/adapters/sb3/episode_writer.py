"""Turns SB3's transitions into the recorder's rows.

A row needs its action, so the newest observation of a running episode is not stored yet. `extend` lends it to draws.
"""

from __future__ import annotations

import os
import secrets
import weakref
from typing import Any

import numpy as np

from tfstream.adapters.gymnasium.row_fields import RowFields
from tfstream.client.producer.producer import gather_for, is_closed
from tfstream.schema.batch import Batch

_GATHER_SECONDS = 0.1  # a commit costs about as much as a small network's gradient step, so each serves many steps

_writers: weakref.WeakSet[EpisodeWriter] = weakref.WeakSet()


def flush_writers(place: tuple[Any, str]) -> None:
    """Flushes this process's writers to a target and stream, such as that of a model which was just saved."""
    for writer in list(_writers):
        if writer.place == place:
            writer.flush()


class EpisodeWriter:
    """Sends the rows of each environment's episodes."""

    def __init__(self, fields: RowFields, count: int, place: tuple[Any, str]) -> None:
        self.place = place
        self.last_episode = 0  # the id in the row that was sent last
        self._fields = fields
        self._running: list[tuple[int, int, Any] | None] = [None] * count  # the next row's id, step and observation
        self._pid = os.getpid()
        gather_for(fields.producer, _GATHER_SECONDS)
        fields.declare([])
        _writers.add(self)

    def step(self, env: int, observation: Any, action: Any, reward: float, following: Any) -> None:
        self._leave_parent()
        running = self._running[env]
        if running is not None and _bytes(running[2]) != _bytes(observation):
            self.end(env)  # SB3 has reset the environment, as `learn` does, and tells no buffer of that
            running = None
        episode, step, _ = running or (secrets.randbits(63), 0, None)
        self._send({"observation": observation, "action": action, "reward": reward}, episode, step)
        self._running[env] = episode, step + 1, following

    def end(self, env: int, *, terminal: bool = False) -> None:
        running = self._running[env]
        self._running[env] = None
        if running is not None:
            episode, step, observation = running
            self._send({"observation": observation, **self._fields.blanks()}, episode, step, True, terminal)

    def end_all(self) -> None:
        self._leave_parent()
        for env in range(len(self._running)):
            self.end(env)

    def _send(self, row: dict[str, Any], episode: int, step: int, last: bool = False, terminal: bool = False) -> None:
        row.update(episode_id=episode, step=step, is_first=step == 0, is_last=last, is_terminal=terminal)
        self._fields.producer.send(row)
        self.last_episode = episode

    def _leave_parent(self) -> None:
        """In a child of `fork`, the running episodes are the parent's."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._running = [None] * len(self._running)

    def extend(self, windows: Batch) -> None:
        """Adds the next observation to each window that stops at the newest row of a running episode."""
        assert isinstance(windows.mask, np.ndarray)
        short = np.flatnonzero(~windows.mask[:, -1])
        lengths = windows.mask[short].sum(axis=1)
        ids = windows["episode_id"][short, 0]
        next_steps = windows["step"][short, 0] + lengths
        for episode, step, observation in filter(None, self._running):
            found = (ids == episode) & (next_steps == step)
            if found.any():
                places = short[found], lengths[found]
                for column, value in zip(_leaves(windows["observation"]), _leaves(observation), strict=True):
                    column[places] = value
                windows.mask[places] = True

    def flush(self) -> None:
        if not is_closed(self._fields.producer):
            self._fields.producer.flush()

    def close(self) -> None:
        with self._fields.producer:
            self.end_all()


def _leaves(observation: Any) -> list[Any]:
    return [observation[key] for key in sorted(observation)] if isinstance(observation, dict) else [observation]


def _bytes(observation: Any) -> list[bytes]:
    return [leaf.tobytes() for leaf in _leaves(observation)]
