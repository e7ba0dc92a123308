"""Draws a Replay's batches from its pools, and fetches them.

A batch's draws follow from the seed, the rank, the worker, the batch's number and what the pools hold. They do not
depend on earlier draws, so the two counters here are all that a saved state needs of the random generator.

A batch may be fetched early, as a *guess*: while the trainer computes, to save a round trip, or to share the fixed cost
of a fetch among several small batches. With a seed it is used only if the real draw would give the same offsets.
"""

from __future__ import annotations

import os
import secrets
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tfstream.client.prefetch import LARGEST_BATCH
from tfstream.client.replay.pool_set import PoolSet
from tfstream.client.replay.pools import DrawRules, PriorityPool, UniformPool
from tfstream.client.sequences.fetching import fetch_windows, window_batch
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.feed import OFFSET_BITS
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import log
from tfstream.errors import CorruptionError, ExpiredError, RefusedError, SchemaError, Timeout
from tfstream.limits import KIB
from tfstream.schema.arrays import size_of
from tfstream.schema.batch import Array, Batch, Columns, batch_of

_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # how far apart two batches start in the generator's cycle
_OVERLOOKED = 1 / 64  # the share of a pool that may be newer than a guess
_MOST_TOGETHER = 8  # batches in one fetch
_TOGETHER_BYTES = 256 * KIB
_CALM_PER_GUESS = 16  # batches; this bounds the share of the work that discarded guesses waste
_OF_SOME_SAMPLES = ExpiredError, CorruptionError, SchemaError  # the real draw meets these again, if they matter

_Revisions = list[tuple[UniformPool, int]]


class _Guess(NamedTuple):
    """A batch that was drawn and fetched before the pools were brought up to date."""

    number: int
    offsets: Array
    ratios: Array
    columns: Columns
    premises: tuple[object, ...]
    revisions: _Revisions
    extents: dict[UniformPool, tuple[int, int]]  # each pool's `stop` and `count` at the draw


class Exhausted(RefusedError):
    """The stream is finished, and `max_ratio` allows no further batch."""


class Sampler:
    """Not thread-safe: the replay's lock guards it. Call `reseed` after changing `seed` or `worker`."""

    def __init__(self, sources: SourceSet, rules: DrawRules, seed: int | None) -> None:
        self.pools = PoolSet(sources, rules, {})
        self.seed = secrets.randbits(63) if seed is None else seed
        self.worker: tuple[int, int] | None = None  # in a loader worker: its number, and how many the rank has
        self.batches = 0
        self.draws = 0
        self._sources = sources
        self._rules = rules
        self._seed_given = seed is not None
        self._reported_absent: set[int] = set()
        self._guesses: deque[_Guess] = deque()  # for the next batches, in order
        self._last_draw: tuple[list[UniformPool], tuple[object, ...]] = [], ()  # its pools, and the premises after it
        self._last_revisions: _Revisions = []
        self._calm = 0  # batches since a guess was last discarded, or would have been
        self._batch_bytes = 0
        self._misses = 0  # guesses in a row that did not hold, as on a growing stream with a seed
        self._no_guess_before = 0  # this batch
        self.reseed()

    def reseed(self, forked: bool = False) -> None:
        """Without a seed from the user, a copy in another process draws differently from the original."""
        self.pid = os.getpid()
        branch = [self._rules.rank, self.worker[0] if self.worker else 0]
        if forked and not self._seed_given:
            branch.append(self.pid)
        self._bits = np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=branch))
        self._first_state = self._bits.state
        self._random = np.random.Generator(self._bits)

    def sample(self) -> Batch | str | None:
        """A batch; or what a batch has to wait for; or None if the drawn samples were gone, to be called again."""
        just_heard = self._guess_instead_of_asking()
        self._last_draw = [], ()
        pools = self.pools.refresh(just_heard)
        if weights := self._rules.weights:
            pools = [pool for pool in pools if weights[pool.feed.index]]
        if (awaited := self._awaited_for_weights(pools) or self._awaited(pools)) is not None:
            return awaited
        try:
            batch = self._batch(pools)
        except Timeout as error:
            self._sources.lose(self._sources.asked, error)
            return None
        if batch is not None:
            if len(pools) < len(self._sources) and not weights:
                self._report_absent()
            self.batches += 1
            self.draws += self._rules.batch_size
            self._last_draw = pools, (self.batches, self._premises())
        return batch

    def take_back(self) -> None:
        """Undoes the last batch, so that it is drawn again."""
        self.batches -= 1
        self.draws -= self._rules.batch_size

    # Whether a batch must wait. Both methods return words that follow "waiting for", and raise if the wait cannot end.

    def _awaited(self, pools: list[UniformPool]) -> str | None:
        rules = self._rules
        if pools and self.draws and rules.max_ratio is None:
            return None
        if not self.pools.by_source:
            return f"{self._sources} to be created"
        held = self.pools.held
        stored = self.pools.stored
        draws = (self.draws + rules.batch_size) * rules.world_size * (self.worker[1] if self.worker else 1)
        error = RefusedError
        if held < rules.min_size and not self.draws:
            awaited = f"min_size={rules.min_size} samples in {self._sources}, which has {held}"
            awaited += "" if rules.where is None else self._why_none(self.pools.by_source.values())
        elif not pools:
            awaited = f"{self._one_draw()} to draw from {self._sources}{self._why_none(self.pools.by_source.values())}"
        elif rules.max_ratio is not None and draws > rules.max_ratio * stored:
            limit = f"max_ratio={rules.max_ratio:g} allows no more draws from {stored}"
            awaited = f"more samples in {self._sources}: {limit}"
            error = Exhausted
        else:
            return None
        finished = all(feed.up() and feed.state and feed.state.finished for feed in self._sources)
        if finished and (error is Exhausted or not self._awaits_annotations):
            raise error(f"the stream is finished, so it is no use waiting for {awaited}")
        return awaited

    def _awaited_for_weights(self, pools: list[UniformPool]) -> str | None:
        """Every source with a weight above 0 must have something to draw."""
        weights = self._rules.weights
        if not weights or not self._sources.many:
            return None
        ready = {pool.feed.index for pool in pools}
        awaited = []
        for feed in self._sources:
            if feed.index in ready or not weights[feed.index]:
                continue
            why = self._why_none([self.pools.by_source.get(feed.index)])
            if not feed.up():
                awaited.append(f"{feed} to answer")
            elif feed.state is None:
                awaited.append(f"{feed} to be created")
            elif feed.state.finished and not self._awaits_annotations:
                raise RefusedError(f"{feed} is finished without {self._one_draw()} to draw{why}. Give it the weight 0")
            else:
                awaited.append(f"{self._one_draw()} to draw from {feed}{why}")
        reason = "since weights gives each source a share of every batch"
        return f"{' and '.join(awaited):.800}, {reason}" if awaited else None

    @property
    def _awaits_annotations(self) -> bool:
        """Then even a finished stream can come to have something to draw."""
        return self._rules.condition is not None and self._rules.condition.uses_annotations

    def _one_draw(self) -> str:
        window = self._rules.window
        return f"{window.span} consecutive steps of one episode" if window else "a sample"

    def _why_none(self, pools: Iterable[UniformPool | None]) -> str:
        """Blames the condition if it selects nothing at one of these sources."""
        for pool in pools:
            if isinstance(pool, PriorityPool) and pool.selection is not None and not pool.tree.any_on():
                return f": {pool.selection.explain()}"
        condition = self._rules.condition
        return "" if condition is None else f" (counting only where {condition.text:.200})"

    def _report_absent(self) -> None:
        for feed in self._sources:
            if feed.state is None and feed.index not in self._reported_absent and feed.up():
                self._reported_absent.add(feed.index)
                log.warning("tfstream: there is no %s. Drawing from the other sources until it is created", feed)

    # Drawing offsets, and widening them to windows.

    def _draw(self, pools: list[UniformPool], number: int) -> tuple[Array, Array]:
        """A batch's offsets (with windows, a row of them for each draw), and their importance weights for `beta=1`."""
        if self.pid != os.getpid():
            self.reseed(forked=True)
        self._bits.state = self._first_state
        self._bits.advance(number * _STRIDE % 2**128)
        rules = self._rules
        least = 0.0
        if rules.alpha:
            least = min(pool.tree.least * self._scale(pool) for pool in pools if isinstance(pool, PriorityPool))
        if len(pools) == 1:
            return self._draw_from(pools[0], rules.batch_size, least)
        shares = np.array([rules.weights[p.feed.index] if rules.weights else p.mass for p in pools], np.float64)
        counts = self._random.multinomial(rules.batch_size, shares / shares.sum()).tolist()
        parts = [self._draw_from(pool, count, least) for pool, count in zip(pools, counts, strict=True) if count]
        order = self._random.permutation(rules.batch_size)
        offsets, ratios = (np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True))
        return offsets, ratios

    def _draw_from(self, pool: UniformPool, count: int, least: float) -> tuple[Array, Array]:
        """`least` is the smallest scaled mass in any pool, whose sample has the importance weight 1."""
        offsets = pool.draw(self._random, count)
        ratios = np.ones(count, np.float32)
        if isinstance(pool, PriorityPool):
            if self._rules.alpha:
                masses = pool.tree.get(offsets).astype(np.float64) * self._scale(pool)
                ratios = np.minimum(least / masses, 1.0)
            if window := self._rules.window:
                offsets = pool.links.rows(offsets, window.before, window.after)
        return offsets + pool.feed.base, ratios

    def _scale(self, pool: UniformPool) -> float:
        """Makes the masses of all pools comparable. With fixed shares, each counts against its own pool's mean."""
        return pool.count / pool.mass if self._rules.weights else 1.0

    # Fetching and decoding.

    def guess(self) -> None:
        """Draws and fetches the next batch from the pools as they were last seen. `sample` decides whether it holds."""
        pools, after = self._last_draw
        if self._guesses or after != (self.batches, self._premises()) or self._batch_bytes > LARGEST_BATCH:
            return
        if all(pool.count for pool in pools):  # an update of priorities may have refreshed them
            self._last_draw = [], ()  # so that a guess which fails is not tried again
            self._fetch_guesses(pools, self._together())

    def _together(self) -> int:
        """How many batches to fetch at once. It is more than one only for small ones, after a calm stretch."""
        rules = self._rules
        if rules.alpha or self._calm < 2 * _CALM_PER_GUESS:
            return 1
        records = rules.batch_size * (rules.window.span if rules.window else 1)
        fitting = min(_TOGETHER_BYTES // (self._batch_bytes + 1), self._sources.chosen.affordable() // records)
        return max(1, min(fitting, self._calm // _CALM_PER_GUESS, _MOST_TOGETHER))

    def _fetch_guesses(self, pools: list[UniformPool], count: int) -> None:
        """The next `count` batches, in one fetch."""
        basis = self._premises(), _revisions(pools), {pool: (pool.stop, pool.count) for pool in pools}
        draws = [self._draw(pools, self.batches + place) for place in range(count)]
        calm = self._calm
        self._calm = 0  # if the fetch fails
        columns = self._gather(np.concatenate([offsets for offsets, _ in draws]))
        self._calm = calm
        size = self._rules.batch_size
        for place, (offsets, ratios) in enumerate(draws):
            rows = slice(place * size, (place + 1) * size)
            own = columns if count == 1 else {key: column[rows].copy() for key, column in columns.items()}
            self._guesses.append(_Guess(self.batches + place, offsets, ratios, own, *basis))

    def update_priorities(self, offsets: Array, masses: Array) -> None:
        self._guesses.clear()
        self.pools.update(offsets, masses)

    @property
    def wants_guess(self) -> bool:
        return not self._guesses and self.batches >= self._no_guess_before

    def _guess_instead_of_asking(self) -> bool:
        """A daemon's answer to a fetch also tells the stream's state, which saves the round trip that asks for it."""
        sources = self._sources
        if sources.many or not sources.asked.source.answers_with_state or not self.wants_guess:
            return False
        sources.contact()
        with suppress(*_OF_SOME_SAMPLES):
            self.guess()
        return bool(self._guesses)

    def _premises(self) -> tuple[object, ...]:
        """What must not change between a guess and its use. A new generator stands for a new seed."""
        rules = self._rules
        return os.getpid(), self._random, self.pools, rules.condition, rules.capacity, self._sources.chosen.schema

    def _still_fair(self, guess: _Guess, pools: list[UniformPool]) -> bool:
        """Without a seed, a guess may overlook the few samples that have come since, if it has none that have gone."""
        if self._seed_given or list(guess.extents) != pools:
            return False
        window = self._rules.window
        drawn = guess.offsets if window is None else guess.offsets[:, window.before]
        owners = drawn >> OFFSET_BITS
        return all(
            max(pool.stop - stop, pool.count - count) <= count * _OVERLOOKED
            and pool.holds(drawn[owners == pool.feed.index] - pool.feed.base)
            for pool, (stop, count) in guess.extents.items()
        )

    def _gather(self, offsets: Array) -> Columns:
        window = self._rules.window
        return fetch_windows(self._sources, window, offsets) if window else self._sources.gather(offsets)

    def _drawn_and_fetched(self, pools: list[UniformPool]) -> tuple[Array, Array, Columns]:
        revisions = _revisions(pools)
        self._calm = 0 if self._seed_given and revisions != self._last_revisions else self._calm + 1
        self._last_revisions = revisions
        if not self._guesses and (count := self._together()) > 1:
            with suppress(*_OF_SOME_SAMPLES):
                self._fetch_guesses(pools, count)
        guess = self._guesses.popleft() if self._guesses else None
        if guess is not None and (guess.number, guess.premises) != (self.batches, self._premises()):
            guess = None
            self._discard_guesses()
        if guess is not None and (guess.revisions == revisions or self._still_fair(guess, pools)):
            self._misses = 0
            return guess.offsets, guess.ratios, guess.columns
        offsets, ratios = self._draw(pools, self.batches)
        if guess is not None:
            if np.array_equal(guess.offsets, offsets):
                self._misses = 0
                return offsets, ratios, guess.columns
            self._discard_guesses()
            self._misses = min(self._misses + 1, 10)
            self._no_guess_before = self.batches + 2**self._misses
        return offsets, ratios, self._gather(offsets)

    def _discard_guesses(self) -> None:
        self._guesses.clear()
        self._calm = 0

    def _batch(self, pools: list[UniformPool]) -> Batch | None:
        """Returns None if some of the samples are gone, after taking those out of their pool."""
        window = self._rules.window
        try:
            offsets, ratios, columns = self._drawn_and_fetched(pools)
        except FramesGone as error:
            self.pools.by_source[self._sources.asked.index].drop_each(error.offsets)
            return None
        except ExpiredError as error:
            feed = self._sources.asked
            start, stop = feed.gap(error)
            if start > 0:
                log.warning("tfstream: drawing around offsets %d up to %d of %s, which are lost", start, stop, feed)
            self.pools.by_source[feed.index].drop(start, stop)
            return None
        schema = self._sources.chosen.schema
        if window is None:
            batch = batch_of(schema, columns)
            batch.offsets = offsets
            batch.mask = None
        else:
            batch = window_batch(schema, window, columns, offsets)
        batch.weights = (ratios**self._rules.beta if self._rules.alpha else ratios).astype(np.float32, copy=False)
        if not (self.batches % 64 and self._batch_bytes):
            self._batch_bytes = sum(map(size_of, columns.values()))
        return batch


def _revisions(pools: list[UniformPool]) -> _Revisions:
    """While these are the same, and no priority is set or sample dropped, so are the draws."""
    return [(pool, pool.revision) for pool in pools]
