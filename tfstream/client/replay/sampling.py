"""What a Replay can draw from one source: offsets from `start` up to `stop`, less those that are gone.

`Pool` stores only bounds and gaps. `PriorityPool` stores a float32 mass for each sample, and 8 more bytes for windows.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from tfstream.client.episodes import report_repeats, require_steps, scan
from tfstream.client.replay.saved_state import Capacity, SourceState
from tfstream.client.replay.step_links import StepLinks, find
from tfstream.client.replay.sumtree import Sliding, SumTree
from tfstream.client.sources.source_set import Feed
from tfstream.schema.batch import Array
from tfstream.store.state import StreamState

STEPS_AT_ONCE = 1 << 15


@dataclass
class Rules:
    """What makes a sample eligible. `highest` is the mass that a new one gets."""

    capacity: Capacity
    window: int | None
    pad: bool
    exclude: Array  # sorted episode ids
    prioritized: bool
    highest: float = 1.0

    @property
    def episodic(self) -> bool:
        return self.window is not None or len(self.exclude) > 0


class Pool:
    """Uniform over single samples. `origin` is the oldest offset that the source had when it was first seen."""

    def __init__(self, feed: Feed, state: StreamState, rules: Rules) -> None:
        self.feed = feed
        self.identity = state.identity.hex()
        self.origin = state.first
        self._rules = rules
        self.start = self.stop = self._evicted = _oldest(state, rules.capacity.current)
        self._gaps: list[tuple[int, int]] = []  # sorted, apart, and within the bounds

    @property
    def count(self) -> int:
        """How many different draws there are."""
        return self.stop - self.start - (sum(stop - start for start, stop in self._gaps) if self._gaps else 0)

    @property
    def mass(self) -> float:
        return self.count

    @property
    def least(self) -> float:
        """The smallest mass of a sample."""
        return 1.0

    def outgrown(self, state: StreamState) -> bool:
        """Whether the capacity has grown to take in offsets that this pool has evicted."""
        return _oldest(state, self._rules.capacity.current) < self._evicted

    def follow(self, state: StreamState) -> None:
        self._evict(state)
        self.stop = max(self.stop, state.end)

    def _evict(self, state: StreamState) -> None:
        self._evicted = _oldest(state, self._rules.capacity.current)
        self.drop(0, self._evicted)

    def save(self) -> SourceState:
        assert self.feed.state is not None
        return SourceState(self.origin, self.stop, self.feed.state.terms.before(self.stop))

    def restore(self, saved: SourceState) -> None:
        """Call it after `follow`."""
        self.origin = saved.origin

    def drop(self, start: int, stop: int) -> None:
        """Forgets these offsets."""
        if stop <= self.start:
            return
        apart = []
        for gap in self._gaps:
            if gap[1] < start or gap[0] > stop:
                apart.append(gap)
            else:
                start, stop = min(start, gap[0]), max(stop, gap[1])
        if start <= self.start:
            self.start, self.stop, self._gaps = stop, max(self.stop, stop), apart
        else:
            self._gaps = sorted([*apart, (start, min(stop, self.stop))])

    def draw(self, random: np.random.Generator, count: int) -> Array:
        offsets = random.integers(self.start, self.start + self.count, count)
        for start, stop in self._gaps:
            offsets[offsets >= start] += stop - start
        return offsets


class PriorityPool(Pool):
    """Gives each sample a mass of its own: for priorities, windows and excluded episodes.

    After the capacity has shrunk, the masses from `remembered` up to `start` are kept aside for when it grows again.
    """

    def __init__(self, feed: Feed, state: StreamState, rules: Rules) -> None:
        super().__init__(feed, state, rules)
        if rules.episodic:
            require_steps(feed, state)
        self.tree = SumTree()
        self.links = StepLinks()
        self._before = 0 if rules.pad or rules.window is None else rules.window - 1  # steps that a start waits for
        self._repeats = 0
        self.remembered = _oldest(state, rules.capacity.largest)
        self._aside = Sliding(np.float32)

    @property
    def count(self) -> int:
        return self.tree.count

    @property
    def mass(self) -> float:
        return self.tree.total

    @property
    def least(self) -> float:
        return self.tree.least

    def follow(self, state: StreamState) -> None:
        if self._rules.prioritized:
            self._set_aside(state)
        self._evict(state)
        if state.end <= self.stop:
            return
        self.tree.cover(self.start, state.end)
        if self._rules.window:
            self.links.cover(self.start, state.end)
        if self._rules.episodic:
            for start, steps in scan(self.feed, self.stop, state.end):
                for row in range(0, len(steps), STEPS_AT_ONCE):
                    self._add(start + row, steps[row : row + STEPS_AT_ONCE])
        else:
            self.tree.fill(self.stop, state.end, self._rules.highest)
        self.stop = state.end

    def _set_aside(self, state: StreamState) -> None:
        """Copies the masses that are about to be evicted, if the largest capacity would still hold them."""
        self.remembered = max(self.remembered, _oldest(state, self._rules.capacity.largest))
        start = max(self.remembered, self.start)
        stop = min(_oldest(state, self._rules.capacity.current), self.stop)
        if start < stop:
            self._aside_until(stop)[start - self.remembered :] = self.tree.between(start, stop)

    def _aside_until(self, stop: int) -> Array:
        """A writable view of the masses from `remembered` up to `stop`."""
        self._aside.cover(self.remembered, stop)
        return self._aside.array[self.remembered - self._aside.base : stop - self._aside.base]

    def _add(self, start: int, steps: Array) -> None:
        stop = start + len(steps)
        offsets = np.arange(start, stop)
        if len(self._rules.exclude):
            kept = ~find(self._rules.exclude, steps["episode_id"])[0]
            offsets, steps = offsets[kept], steps[kept]
        if self._rules.window and len(offsets):
            repeats, unsure = self.links.add(offsets, steps)
            if len(unsure):
                unlinked = self.links.unlink(unsure)
                if self._before:
                    self.tree.set(unlinked, 0.0)
            earlier, self._repeats = self._repeats, self._repeats + len(repeats)
            if self._repeats.bit_length() > earlier.bit_length():  # ever more rarely
                step = steps[repeats[0]]
                report_repeats(self.feed, self._repeats, step["episode_id"], step["step"], offsets[repeats[0]])
            if self._before:
                offsets = np.sort(deque(self.links.back(offsets, self._before), 1)[0])
        self.tree.set(offsets, self._rules.highest)
        self.stop = stop

    def drop(self, start: int, stop: int) -> None:
        if stop <= self.start:
            return
        self.tree.fill(max(start, self.start), min(stop, self.stop), 0.0)
        if start <= self.start:
            self.start, self.stop = stop, max(self.stop, stop)
        elif self._rules.window:
            gone = np.arange(start, min(stop, self.stop))
            for earlier in self.links.back(gone, self._before):
                self.tree.set(np.sort(earlier), 0.0)
            self.links.cut(gone)

    def draw(self, random: np.random.Generator, count: int) -> Array:
        if self._rules.prioritized or 2 * self.count < self.stop - self.start:
            return self.tree.draw(random, count)
        # Where most offsets will do, to try some is faster than to go down the tree.
        offsets: Array = np.empty(0, np.int64)
        while len(offsets) < count:
            tried = random.integers(self.start, self.stop, 2 * (count - len(offsets)))
            offsets = np.concatenate([offsets, tried[self.tree.get(tried) > 0]])
        return offsets[:count]

    def update(self, offsets: Array, masses: Array) -> None:
        """Sets the masses of those of these sorted offsets that can be drawn, or could be with a larger capacity."""
        if self.remembered < self.start:
            aside = (offsets >= self.remembered) & (offsets < self.start)
            self._aside_until(self.start)[offsets[aside] - self.remembered] = masses[aside]
        held = (offsets >= self.start) & (offsets < self.stop)
        offsets, masses = offsets[held], masses[held]
        eligible = self.tree.get(offsets) > 0
        self.tree.set(offsets[eligible], masses[eligible])

    def save(self) -> SourceState:
        if not self._rules.prioritized:
            return super().save()
        masses = np.concatenate([self._aside_until(self.start), self.tree.between(self.start, self.stop)])
        return replace(super().save(), masses=masses)

    def restore(self, saved: SourceState) -> None:
        super().restore(saved)
        if saved.masses is not None:
            start = saved.stop - len(saved.masses)
            for row in range(0, len(saved.masses), STEPS_AT_ONCE):
                known = row + np.flatnonzero(saved.masses[row : row + STEPS_AT_ONCE])
                self.update(start + known, saved.masses[known])


def _oldest(state: StreamState, capacity: int | None) -> int:
    return max(state.first, state.end - (capacity or state.end))
