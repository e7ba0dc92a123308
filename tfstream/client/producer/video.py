"""Encodes a producer's video fields, and decides where their chains start.

A frame continues a chain only if the step before it, in its episode, was encoded by the same encoders and is known
to have been taken by the sender. In any doubt it is a keyframe, which is always right.

There is no lock. A call takes an episode's encoders out of their table while it uses them. Another thread, or a
signal handler, that sends the same episode meanwhile does not find them, and starts its own chain.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.field import Field, default_value, fit
from tfstream.schema.packer import Packer, batch_length
from tfstream.schema.rows import Rows
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainEncoder, encoder_bytes, pyav
from tfstream.store.state import has_steps, step_keys
from tfstream.text import logger

log = logger()

# These count calls of `send` and `send_batch`.
_LEAST_PATIENCE = 128  # with an episode that has gone quiet
_SWEEP_EVERY = 16

_REMEMBERED_EPISODES = 1 << 16
_MANY_JUMPS = 8


class _Step(NamedTuple):
    row: int
    number: int
    is_last: bool


@dataclass
class _Receipt:
    """Whether the sender has taken all the rows of one call."""

    taken: bool = False


class _Encoders:
    """One encoder for each video field. They serve one episode at a time."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self.by_key = {key: ChainEncoder(field) for key, field in fields.items()}
        self.expected: tuple[int, int] | None = None  # the episode and the step that would continue the chains
        self.receipt = _Receipt()  # of the call that last used them
        self.used = 0  # when, by the clock of `_EncoderPool`


class _EncoderPool:
    """Lends encoders to episodes, within a bound on their memory.

    An episode keeps its encoders until it ends or is abandoned. It is never evicted for another: among episodes that
    take turns, that would evict each one just before its turn. Those that find no room share one spare set.

    The clock counts calls. A *turn* is the longest time that any episode has lately taken from one step to its next,
    and an episode is abandoned once it has missed four turns.
    """

    def __init__(self, fields: dict[str, Field], memory: int) -> None:
        self._fields = fields
        self._set_bytes = sum(map(encoder_bytes, fields.values()))
        self._capacity = max(1, memory // self._set_bytes)  # with the spare set
        self._owned: weakref.WeakSet[_Encoders] = weakref.WeakSet()  # idle or in use, without the spare set
        self._idle: dict[int | None, _Encoders] = {}  # by episode; the spare set is under None
        self._running: dict[int, tuple[int, int]] = {}  # by episode, with or without encoders: its next step, and when
        self._clock = 0
        self._turn = 0
        self._warned = False

    def take(self, episode: int, step: int) -> _Encoders:
        expected, then = self._running.pop(episode, (None, 0))
        if step == expected:
            self._turn = max(self._turn, self._clock - then)
        if encoders := self._idle.pop(episode, None):
            return encoders
        if len(self._owned) + 1 < self._capacity:
            encoders = _Encoders(self._fields)
            self._owned.add(encoders)
            return encoders
        encoders = self._idle.pop(None, None) or _Encoders(self._fields)
        if step == expected and encoders.expected not in (None, (episode, step)) and not self._warned:
            self._warned = True
            log.warning(
                "tfstream: more episodes run at once than the %d whose video encoders fit in video_bytes. The others "
                "are stored as keyframes, which are several times as large. Raise video_bytes by %d MiB for each",
                *(self._capacity, -(-self._set_bytes // limits.MIB)),
            )
        return encoders

    def give_back(self, encoders: _Encoders) -> None:
        """Keeps them for the step that they expect. Those of an episode that has ended are freed."""
        if encoders.expected is None:
            return
        episode, step = encoders.expected
        if len(self._running) >= _REMEMBERED_EPISODES:
            self._running = {}
        self._running[episode] = (step, self._clock)
        encoders.used = self._clock
        self._idle[episode if encoders in self._owned else None] = encoders

    def tick(self) -> None:
        """Counts a call, and frees the encoders of abandoned episodes."""
        self._clock += 1
        if self._clock % _SWEEP_EVERY:
            return
        oldest = self._clock - max(_LEAST_PATIENCE, 4 * self._turn)
        self._turn = max(0, self._turn - 1)  # so that one long pause is forgotten
        for episode, encoders in self._idle.copy().items():
            if encoders.used < oldest:
                self._idle.pop(episode, None)

    def clear(self) -> None:
        self._idle.clear()


class VideoPacker:
    """Makes the rows of a schema that has video. Its encoders take about `memory` bytes at most."""

    def __init__(self, packer: Packer, memory: int) -> None:
        self._packer = packer
        self._schema = schema = packer.schema
        self._fields = {key: schema.fields[key] for key in video_keys(schema.fields)}
        try:
            if not has_steps(schema):
                raise SchemaError(
                    "video needs episodes. Add the integers episode_id and step to every sample, or use encoding='jpeg'"
                )
            pyav()
        except SchemaError as error:
            raise schema.blame(next(iter(self._fields)), error) from None
        self._has_is_last = "is_last" in step_keys(schema)
        self._pool = _EncoderPool(self._fields, memory)
        self._jumps = 0.0  # how many more steps have lately jumped than followed the one before

    def check(self, given: Any, batched: bool) -> Rows:
        """Refuses what `send` would refuse, but encodes nothing. The rows lack their frames."""
        flat = self._schema.flatten(given)
        count = batch_length(flat) if batched else 1
        frames = self._frames(flat, batched)
        for key, column in frames.items():
            for frame in column:
                self._fit(key, frame)
        return self._rows(flat, {key: [stored.DEFAULT] * count for key in frames}, batched)

    def send(self, given: Any, batched: bool, deliver: Callable[[Rows], bool]) -> None:
        """Encodes a sample or a batch, and passes it to `deliver`, which returns whether it took every row."""
        flat = self._schema.flatten(given)
        count = batch_length(flat) if batched else 1
        frames = self._frames(flat, batched)
        values = {key: [stored.DEFAULT] * count for key in frames}
        receipt = _Receipt()
        self._pool.tick()
        for episode, steps in self._episodes(flat, count, batched).items():
            encoders = self._pool.take(episode, steps[0].number)
            expected = encoders.expected if encoders.receipt.taken else None
            for row, number, is_last in steps:
                if expected is not None and expected[0] == episode:
                    self._count_jump(expected[1] - 1, number)
                for key, encoder in encoders.by_key.items():
                    if expected != (episode, number) or key not in frames:
                        encoder.restart()
                    if key in frames:
                        values[key][row] = encoder.encode(self._fit(key, frames[key][row]))
                expected = None if is_last else (episode, number + 1)
            encoders.expected = expected
            encoders.receipt = receipt
            self._pool.give_back(encoders)
        receipt.taken = deliver(self._rows(flat, values, batched))

    def _count_jump(self, before: int, step: int) -> None:
        """Warns once if most steps do not follow the one before."""
        self._jumps = max(0, self._jumps + (-1 if step == before + 1 else 1))
        if self._jumps == _MANY_JUMPS:
            self._jumps = math.inf
            log.warning(
                "tfstream: step goes from %d to %d, and so on. Video stores a step that does not follow the one before "
                "as a keyframe, which is several times as large. Let step count an episode's samples: 0, 1, 2",
                *(before, step),
            )

    def free(self) -> None:
        self._pool.clear()

    def _frames(self, flat: dict[str, Any], batched: bool) -> dict[str, list[Any]]:
        return {key: list(flat[key]) if batched else [flat[key]] for key in self._fields if key in flat}

    def _episodes(self, flat: dict[str, Any], count: int, batched: bool) -> dict[int, list[_Step]]:
        """The steps of each episode, in the order of their rows."""

        def column(key: str) -> list[Any]:
            if key not in flat:
                return [default_value(self._schema.fields[key]).item()] * count
            if not batched and type(flat[key]) in (int, bool):  # the packer checks its range
                return [flat[key]]
            return np.ravel(self._fit(key, flat[key], batched)).tolist() if count else []

        ends = column("is_last") if self._has_is_last else [False] * count
        episodes: dict[int, list[_Step]] = {}
        for row, (episode, number, end) in enumerate(zip(column("episode_id"), column("step"), ends, strict=True)):
            episodes.setdefault(episode, []).append(_Step(row, number, bool(end)))
        return episodes

    def _fit(self, key: str, value: Any, batched: bool = False) -> Array:
        field = self._schema.fields[key]
        if type(value) is np.ndarray and value.dtype == field.dtype and value.shape == field.shape and not batched:
            return value  # `fit` would cost a tenth as much as encoding a small frame
        try:
            return fit(field, value, batched=batched)
        except SchemaError as error:
            if key in self._fields:
                raise SchemaError(f"{key}: {error}. Give frames as uint8, 0 to 255, of shape {field.shape}") from None
            raise self._schema.blame(key, error) from None

    def _rows(self, flat: dict[str, Any], values: dict[str, list[bytes]], batched: bool) -> Rows:
        if batched:
            return self._packer.flat_rows(flat | values)
        flat = flat | {key: column[0] for key, column in values.items()}
        is_whole = len(flat) == len(self._schema)  # then it can be nested again, for the fast `Packer.row`
        row = self._packer.row(self._schema.nest(flat)) if is_whole else self._packer.flat_row(flat)
        return Rows(row, 1, np.array([0, len(row)]))
