"""What a Replay can draw from one source: the offsets from `start` up to `stop`, less those that are gone.

`UniformPool` stores only bounds and gaps. `PriorityPool` stores a float32 mass per sample, one more byte for a
condition, and 8 more for windows. A pool's bounds only move forward.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from tfstream.client.episodes import report_repeats
from tfstream.client.replay.saved_state import Capacity, SourceState
from tfstream.client.replay.sumtree import SumTree
from tfstream.client.selection.condition import Condition
from tfstream.client.selection.live import LiveSelection
from tfstream.client.sequences.orphans import Orphans, as_gaps
from tfstream.client.sequences.sliding import SlidingArray
from tfstream.client.sequences.step_links import StepLinks
from tfstream.client.sequences.window import Window, step_runs
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.spans import merged
from tfstream.errors import BadArgument
from tfstream.schema.batch import Array
from tfstream.store.read.keyframes import HORIZON
from tfstream.store.state import StreamState

STEPS_AT_ONCE = 1 << 15  # bounds the temporary arrays
_SPARSEST = 32  # with fewer than one drawable offset in so many, the tree is faster than rejection sampling


@dataclass
class DrawRules:
    """`Replay`'s checked arguments of the same names, and `highest`. The sampler and all pools share one instance."""

    batch_size: int
    window: Window | None
    min_size: int
    alpha: float | None
    max_ratio: float | None
    exclude: list[int]
    weights: list[float] | None
    rank: int
    world_size: int
    # These change while the replay is in use.
    beta: float
    where: str | None = None
    condition: Condition | None = None  # of `where` and `exclude` together
    capacity: Capacity = Capacity(None, None, None)  # noqa: RUF009
    highest: float = 1.0  # the largest mass so far, which a new sample gets

    def __post_init__(self) -> None:
        if self.max_ratio == 0:
            raise BadArgument("max_ratio=0 allows no draw. Leave it out for no limit")
        if self.window is not None and self.window.whole_episodes:
            raise BadArgument("window='episode' is for a Reader. A Replay takes a number of steps, or a dict of ranges")

    @property
    def pool_kind(self) -> type[UniformPool]:
        return PriorityPool if self.alpha or self.window is not None or self.condition is not None else UniformPool

    @property
    def steps_needed(self) -> int:
        """How many consecutive steps must be stored before one of them can be drawn."""
        return 1 if self.window is None or self.window.pad else self.window.span


class UniformPool:
    """Draws single samples, each equally likely."""

    def __init__(self, feed: Feed, state: StreamState, rules: DrawRules) -> None:
        self.feed = feed
        self.identity = state.identity.hex()
        self.origin = state.first  # the source's oldest offset when it was first seen; `max_ratio` counts from here
        self._rules = rules
        self.start = self.stop = self._evicted = _oldest(state, rules.capacity.current)
        self._gaps: list[tuple[int, int]] = []  # sorted, not touching, and within the bounds
        self._orphans = Orphans(feed, [])  # video frames whose keyframe retention has deleted
        self._orphans_of = -1  # the oldest stored offset that they are for
        self._surveyed = 0  # they are dropped up to here
        self.revision = 0  # rises whenever `follow` may have changed what a draw gives
        self._followed: tuple[StreamState, Capacity] | None = None

    @property
    def count(self) -> int:
        """How many offsets can be drawn."""
        return self.stop - self.start - sum(stop - start for start, stop in self._gaps)

    @property
    def mass(self) -> float:
        """The sum of the samples' masses."""
        return self.count

    def draw(self, random: np.random.Generator, count: int) -> Array:
        offsets = random.integers(self.start, self.start + self.count, count)
        if self._gaps:
            starts, stops = np.array(self._gaps).T
            shifts = np.append(0, np.cumsum(stops - starts))
            offsets += shifts[np.searchsorted(starts - shifts[:-1], offsets, "right")]
        return offsets

    def holds(self, offsets: Array) -> bool:
        """Whether all of these offsets, which could once be drawn, still can."""
        in_gap = (((offsets >= start) & (offsets < stop)).any() for start, stop in self._gaps)
        return bool(offsets.min(initial=self.start) >= self.start) and not any(in_gap)

    def drop(self, start: int, stop: int) -> None:
        """Stops drawing these offsets."""
        if stop <= self.start:
            return
        others = []
        for gap in self._gaps:
            if gap[1] < start or gap[0] > stop:
                others.append(gap)
            else:  # merge a gap that touches the new one
                start, stop = min(start, gap[0]), max(stop, gap[1])
        if start <= self.start:
            self.start, self.stop = stop, max(self.stop, stop)
        else:
            others.append((start, min(stop, self.stop)))
        self._gaps = sorted(others)

    def drop_each(self, offsets: Array) -> None:
        """Stops drawing these sorted offsets, which lie within the bounds but may be far apart."""
        self._gaps = merged([*self._gaps, *as_gaps(offsets)])

    def follow(self, state: StreamState) -> None:
        """Catches up with this state, and with the rules."""
        if (state, self._rules.capacity) != self._followed:
            self.revision += 1
            self._followed = None  # if the move fails halfway, the next call completes it
            self._move(state)
            self._followed = state, self._rules.capacity

    def _move(self, state: StreamState) -> None:
        """Evicts the samples that have left the capacity or the stream, and adds the new ones."""
        self._evicted = _oldest(state, self._rules.capacity.current)
        self.drop(0, self._evicted)
        if state.end > self.stop:
            self._extend(state.end)
        if self.feed.has_video and self.start < state.first + HORIZON:
            self._drop_orphans(state.first)

    def _drop_orphans(self, first: int) -> None:
        if first != self._orphans_of:
            self._orphans = Orphans(self.feed, [first])
            self._orphans_of = first
            self._surveyed = 0
        if len(orphans := self._orphans.between(max(self.start, self._surveyed), self.stop)):
            self.drop_each(orphans)
        self._surveyed = self.stop

    def _extend(self, end: int) -> None:
        self.stop = end

    def outgrown(self) -> bool:
        """Whether the rules need another kind of pool, or a capacity that includes offsets which were evicted."""
        if type(self) is not self._rules.pool_kind:
            return True
        return self.feed.state is not None and _oldest(self.feed.state, self._rules.capacity.current) < self._evicted

    def save(self) -> SourceState:
        assert self.feed.state is not None
        return SourceState(self.origin, self.stop, self.feed.state.terms.before(self.stop))

    def restore(self, saved: SourceState) -> None:
        """Call `follow` first."""
        self.origin = saved.origin


class PriorityPool(UniformPool):
    """Draws in proportion to a mass per sample. The mass is 0 for a step that has no window.

    A sample that the condition leaves out is switched off in the tree, and so keeps its priority.

    After the capacity has shrunk, the masses from `retained_from` up to `start` are kept for when it grows again.
    """

    def __init__(self, feed: Feed, state: StreamState, rules: DrawRules) -> None:
        super().__init__(feed, state, rules)
        self._window = window = rules.window
        self.tree = SumTree()
        self.links = StepLinks()
        self.retained_from = _oldest(state, rules.capacity.largest)
        self._retained = SlidingArray(np.float32)
        self._steps_before = window.before if window else 0
        self._steps_after = window.after if window and not window.pad else 0  # that a current step waits for
        self._repeats = 0
        self.selection: LiveSelection | None = None  # while there is a condition

    @property
    def count(self) -> int:
        return self.tree.count

    @property
    def mass(self) -> float:
        return self.tree.total if self._rules.alpha else self.count

    def draw(self, random: np.random.Generator, count: int) -> Array:
        sparseness = (self.stop - self.start) / self.count
        if self._rules.alpha or sparseness > _SPARSEST:
            return self.tree.draw(random, count)
        # All masses are 0 or 1: rejection sampling, with enough tries that one round usually does.
        tries = 2 if sparseness <= 2 else 1.15 * sparseness
        offsets: Array = np.empty(0, np.int64)
        while len(offsets) < count:
            tried = random.integers(self.start, self.stop, int(tries * (count - len(offsets))))
            offsets = np.concatenate([offsets, self.tree.drawable(tried)])
        return offsets[:count]

    def holds(self, offsets: Array) -> bool:
        return super().holds(offsets) and len(self.tree.drawable(offsets)) == len(offsets)

    def drop(self, start: int, stop: int) -> None:
        if stop <= self.start:
            return
        self.tree.fill(max(start, self.start), min(stop, self.stop), 0.0)
        if self._steps_before:  # no window may reach back into these offsets
            for later in self.links.following(max(start, self.start), min(stop, self.stop), self._steps_before):
                self.tree.set(np.sort(later), 0.0)
        if start <= self.start:
            self.start, self.stop = stop, max(self.stop, stop)
        elif self._window:  # nor run into the gap
            gone = np.arange(start, min(stop, self.stop))
            for earlier in self.links.back(gone, self._steps_after):
                self.tree.set(np.sort(earlier), 0.0)
            self.links.cut(gone)

    def drop_each(self, offsets: Array) -> None:
        self.tree.set(offsets, 0.0)
        if self._window:
            self.tree.set(np.unique(self.links.rows(offsets, 0, self._steps_before)), 0.0)
            for earlier in self.links.back(offsets, self._steps_after):
                self.tree.set(np.sort(earlier), 0.0)
            self.links.cut(offsets)

    def follow(self, state: StreamState) -> None:
        super().follow(state)
        self._follow_condition()

    def _move(self, state: StreamState) -> None:
        if self._rules.alpha:  # keep the masses that are about to be evicted, as far as the largest capacity reaches
            self.retained_from = max(self.retained_from, _oldest(state, self._rules.capacity.largest))
            start = max(self.retained_from, self.start)
            stop = min(_oldest(state, self._rules.capacity.current), self.stop)
            if start < stop:
                self._retained_until(stop)[start - self.retained_from :] = self.tree.leaves.between(start, stop)
        super()._move(state)

    def _follow_condition(self) -> None:
        if self._rules.condition is None:
            if self.selection is not None:
                self.revision += 1
                self.tree.switch_all_on()
                self.selection = None
        elif self.start < self.stop:
            if self.selection is None:
                self.revision += 1
                self.tree.switch(self.start, np.empty(0, bool))
                self.selection = LiveSelection(self.feed)
            for first, selected in self.selection.follow(self._rules.condition, self.start, self.stop):
                self.revision += 1
                self.tree.switch(first, selected)

    def _retained_until(self, stop: int) -> Array:
        """A writable view of the masses from `retained_from` up to `stop`."""
        self._retained.cover(self.retained_from, stop)
        return self._retained.between(self.retained_from, stop)

    def _extend(self, end: int) -> None:
        self.tree.cover(self.start, end)
        if self._window:
            self.links.cover(self.start, end)
            for start, steps in step_runs(self.feed, self._window.by, self.stop, end):
                for row in range(0, len(steps), STEPS_AT_ONCE):
                    self._add_steps(start + row, steps[row : row + STEPS_AT_ONCE])
        else:
            self.tree.fill(self.stop, end, self._rules.highest)
        self.stop = end

    def _add_steps(self, start: int, steps: Array) -> None:
        """Gives a mass to every step that these new steps make drawable."""
        assert self._window is not None
        stop = start + len(steps)
        offsets = np.arange(start, stop)
        repeats, unlinked = self.links.add(offsets, steps)
        reported = self._repeats
        self._repeats += len(repeats)
        if self._repeats.bit_length() > reported.bit_length():  # at powers of two, so ever more rarely
            episode, step, _ = steps[repeats[0]]
            report_repeats(self.feed, self._repeats, episode, step, offsets[repeats[0]], self._window.by)
        if self._steps_before or self._steps_after:
            self.tree.set(unlinked, 0.0)
        if self._steps_before:
            reach = self._steps_before + self._steps_after
            # Padding stands for steps before the episode began, and never for steps that are gone.
            needed = np.minimum(reach, steps["step"]) if self._window.pad else reach
            offsets = offsets[self.links.depths(offsets, reach) >= needed]
        if self._steps_after:  # the new steps complete the windows of the steps so much earlier
            offsets = np.sort(deque(self.links.back(offsets, self._steps_after), 1)[0])
        self.tree.set(offsets, self._rules.highest)
        self.stop = stop

    def update(self, offsets: Array, masses: Array) -> None:
        """Sets the masses of sorted offsets. Ignores those that no capacity so far would let be drawn."""
        if self.retained_from < self.start:
            evicted = (offsets >= self.retained_from) & (offsets < self.start)
            self._retained_until(self.start)[offsets[evicted] - self.retained_from] = masses[evicted]
        held = (offsets >= self.start) & (offsets < self.stop)
        offsets, masses = offsets[held], masses[held]
        eligible = self.tree.get(offsets) > 0
        self.tree.set(offsets[eligible], masses[eligible])

    def save(self) -> SourceState:
        if not self._rules.alpha:
            return super().save()
        masses = np.concatenate([self._retained_until(self.start), self.tree.leaves.between(self.start, self.stop)])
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
