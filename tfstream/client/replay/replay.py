"""Replay: random batches from a stream on disk, while it grows and its oldest samples go.

The draws of a batch follow from the seed, the rank, the worker, the batch's number and what the stream holds.
All of that but the stream lives here, with the trainer: a source keeps nothing about a replay.
"""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer, number, rank_of, seconds
from tfstream.client.episodes import episode_ids
from tfstream.client.replay.pool_set import PoolSet
from tfstream.client.replay.sampling import Pool, PriorityPool, Rules
from tfstream.client.replay.saved_state import MAX_MASS, Capacity, ReplayState
from tfstream.client.replay.sumtree import FLOOR
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import Wait, log
from tfstream.errors import BadArgument, ExpiredError, RefusedError, SchemaError, Timeout
from tfstream.objects.backend import is_url
from tfstream.schema.arrays import as_array
from tfstream.schema.batch import Array, Batch, Columns
from tfstream.schema.field import Field, is_text
from tfstream.schema.schema import Schema
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.sockets import is_address

_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # between the batches' places in the generator's cycle


class Exhausted(RefusedError):
    """The stream is finished, and `max_ratio` allows no further batch."""


class Replay(StrictAttributes):
    """Draws random batches from a stream, with replacement. Iterating draws for ever.

    A pickle or a copy holds the arguments and the state, and connects when it is first used.

    Args:
        source: a daemon's reader address, a root or an archive's URL, or a list of those.
        stream: the stream's name.
        batch_size: draws in a batch.
        window: draw so many consecutive steps of one episode. Columns are then `(batch_size, window, ...)`.
        pad: let every step start a window. `mask` is False, and values are zero, where its steps run out.
        capacity: draw only from the newest so many samples (of each source). It can be set at any time.
        min_size: wait until there are so many samples.
        alpha: draw in proportion to `priority ** alpha`. 0 is uniform. Without it, priorities are refused.
        beta: the exponent of the importance weights. It can be set at any time.
        max_ratio: wait rather than make more draws than this for each stored sample, over all ranks.
        exclude: the ids of episodes that are never drawn.
        fields: the keys of the only fields, or groups of fields, to read.
        weights: each source's share of every batch, which then waits for all of them. By default it goes by size.
        rank: which of `world_size` replays this is. Each draws differently from the same seed.
        world_size: how many ranks share the stream.
        seed: makes the draws repeatable.
        timeout: the seconds to wait for a batch before `Timeout`.
        keys: the key file for a daemon that encrypts.
    """

    # With these in slots, `__dict__` holds just a subclass's attributes, which a pickle takes along.
    __slots__ = (
        "__dict__", "__weakref__", "_absent", "_alpha", "_arguments", "_batches", "_beta", "_bits", "_draws", "_feeds",
        "_first_state", "_lock", "_max_ratio", "_min_size", "_pid", "_pools", "_random", "_rank", "_rules", "_seed",
        "_seeded", "_shares", "_size", "_timeout", "_worker", "_world_size",
    )  # fmt: skip

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        stream: str,
        *,
        batch_size: int,
        window: int | None = None,
        pad: bool = False,
        capacity: int | None = None,
        min_size: int = 1,
        alpha: float | None = None,
        beta: float = 0.4,
        max_ratio: float | None = None,
        exclude: Iterable[int] = (),
        fields: str | Iterable[str] | None = None,
        weights: Sequence[float] | None = None,
        rank: int = 0,
        world_size: int = 1,
        seed: int | None = None,
        timeout: float | None = None,
        keys: PathLike | None = None,
    ) -> None:
        self._size = integer("batch_size", batch_size, 1, 2**31)
        window = None if window is None else integer("window", window, 1, 2**31)
        self._alpha = 0.0 if alpha is None else number("alpha", alpha)
        self._min_size = integer("min_size", min_size)
        self._beta = number("beta", beta)
        self._max_ratio = None if max_ratio is None else number("max_ratio", max_ratio)
        self._rank, self._world_size = rank_of(rank, world_size)
        self._worker: tuple[int, int] | None = None
        self._seeded = seed is not None
        self._seed = secrets.randbits(63) if seed is None else integer("seed", seed, 0, 2**128)
        self._timeout = seconds(timeout)
        self._feeds = SourceSet(source, stream, fields, keys, self._timeout)
        self._shares = None if weights is None else [number("a source's weight", weight) for weight in weights]
        if self._shares is not None and (len(self._shares) != len(self._feeds) or not any(self._shares)):
            raise BadArgument(f"weights needs a number for each of the {len(self._feeds)} sources, not all of them 0")
        if self._max_ratio == 0:
            raise BadArgument("max_ratio=0 allows no draw. Leave it out for no limit")
        if pad and window is None:
            raise BadArgument("pad=True fills up windows: add window=")
        self._rules = Rules(Capacity(None, None, None), window, bool(pad), episode_ids(exclude), self._alpha > 0)
        capacity = self._checked_capacity(capacity)
        self._rules.capacity = Capacity(capacity, capacity, capacity)
        self._arguments = {
            "source": [_absolute(feed.address) for feed in self._feeds],
            "stream": stream,
            "batch_size": self._size,
            "window": window,
            "pad": bool(pad),
            "capacity": capacity,
            "min_size": self._min_size,
            "alpha": alpha,
            "max_ratio": self._max_ratio,
            "exclude": self._rules.exclude,
            "fields": self._feeds.view.fields,
            "weights": self._shares,
            "rank": self._rank,
            "world_size": self._world_size,
            "seed": seed,
            "timeout": self._timeout,
            "keys": keys and _absolute(os.fspath(keys)),
        }
        self._pools = PoolSet(self._feeds, self._rules, {})
        self._batches = self._draws = 0
        self._absent: set[int] = set()  # the sources that were reported to have no such stream
        self._lock = threading.Lock()
        self._reseed()

    @property
    def capacity(self) -> int | None:
        """Setting it holds from the next draw. Samples keep their priorities while it is too small for them."""
        return self._rules.capacity.current

    @capacity.setter
    def capacity(self, value: int | None) -> None:
        value = self._checked_capacity(value)
        with self._lock:
            self._rules.capacity = self._rules.capacity.changed_to(value)

    def _checked_capacity(self, value: int | None) -> int | None:
        if value is None:
            return None
        capacity = integer("capacity", value, 1)
        whole_window = 1 if self._rules.pad else self._rules.window or 1
        if self._min_size > capacity * len(self._feeds) or capacity < whole_window:
            raise BadArgument(
                f"capacity={capacity} can never hold min_size={self._min_size} samples and a whole window"
            )
        return capacity

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = number("beta", value)

    def __iter__(self) -> Replay:
        return self

    def __next__(self) -> Batch:
        try:
            return self.sample()
        except Exhausted:
            raise StopIteration from None

    def sample(self) -> Batch:
        """One batch, with `offsets` and `weights`, and `mask` for windows."""
        wait, pause = Wait(self._timeout), 0.001
        while True:
            with self._lock:
                pools = self._pools.refresh()
                if self._shares:
                    pools = [pool for pool in pools if self._shares[pool.feed.index]]
                lack = self._lack(pools)
                if lack is None:
                    if (batch := self._try(pools)) is not None:
                        return batch
                    continue
            wait.check(self._feeds.describe(lack))
            time.sleep(wait.remaining(pause))
            pause = min(2 * pause, 0.025)

    def _lack(self, pools: list[Pool]) -> str | None:
        """What a batch has to wait for. Raises if that can never come."""
        if self._shares and self._feeds.many and (lack := self._lack_for_shares(self._shares, pools)):
            return lack
        if pools and self._draws and self._max_ratio is None:
            return None
        held = self._pools.held
        stored = self._pools.stored
        draws = (self._draws + self._size) * self._world_size * (self._worker[1] if self._worker else 1)
        kind = RefusedError
        if not self._pools.by_source:
            return f"{self._feeds} to be created"
        if held < self._min_size and not self._draws:
            lack = f"min_size={self._min_size} samples in {self._feeds}, which has {held}"
        elif not pools:
            lack = f"{self._unit()} to draw from {self._feeds}"
        elif self._max_ratio is not None and draws > self._max_ratio * stored:
            lack = f"more samples in {self._feeds}: max_ratio={self._max_ratio:g} allows no more draws from {stored}"
            kind = Exhausted
        else:
            return None
        if all(feed.up() and feed.state and feed.state.finished for feed in self._feeds):
            raise kind(f"the stream is finished, so it is no use waiting for {lack}")
        return lack

    def _lack_for_shares(self, shares: list[float], pools: list[Pool]) -> str | None:
        """What the sources that have a share, but nothing to give, are waited for. Raises if one never will."""
        ready = {pool.feed.index for pool in pools}
        lacks = []
        for feed in self._feeds:
            if feed.index in ready or not shares[feed.index]:
                continue
            if not feed.up():
                lacks.append(f"{feed} to answer")
            elif feed.state is None:
                lacks.append(f"{feed} to be created")
            elif feed.state.finished:
                raise RefusedError(f"{feed} is finished without {self._unit()} to draw. Give it the weight 0")
            else:
                lacks.append(f"{self._unit()} to draw from {feed}")
        return f"{' and '.join(lacks):.800}, since weights gives each source a share of every batch" if lacks else None

    def _unit(self) -> str:
        window = self._rules.window
        return f"{window} consecutive steps of one episode" if window else "a sample"

    def _report_absent(self) -> None:
        for feed in self._feeds:
            if feed.state is None and feed.index not in self._absent and feed.up():
                self._absent.add(feed.index)
                log.warning("tfstream: there is no %s. Drawing from the other sources until it is created", feed)

    def _try(self, pools: list[Pool]) -> Batch | None:
        """None if what was drawn turned out to be gone or out of reach."""
        offsets, weights = self._draw(pools)
        mask = None
        if self._rules.window:
            mask = np.ones(offsets.shape, bool)
            np.not_equal(offsets[:, 1:], offsets[:, :-1], out=mask[:, 1:])
        try:
            columns = self._gather(offsets if mask is None else offsets[mask])
        except Timeout as error:
            self._feeds.lose(self._feeds.asked, error)
            return None
        if columns is None:
            return None
        schema = self._feeds.view.schema
        if mask is not None:
            columns = {key: _spread(column, mask, schema.fields[key]) for key, column in columns.items()}
            offsets = offsets[:, 0].copy()
        batch = Batch(schema.nest(columns))
        batch.offsets, batch.mask, batch.weights = offsets, mask, weights
        if mask is not None and not self._rules.pad:
            vars(batch)["_unpadded"] = True  # for n_step_returns, since a mask of ones does not show it
        if len(pools) < len(self._feeds) and not self._shares:
            self._report_absent()
        self._batches += 1
        self._draws += self._size
        return batch

    def _gather(self, offsets: Array) -> Columns | None:
        try:
            return self._feeds.gather(offsets)
        except ExpiredError as error:
            feed = self._feeds.asked
            start, stop = feed.gap(error)
            if start > 0:
                log.warning("tfstream: drawing around offsets %d up to %d of %s, which are lost", start, stop, feed)
            self._pools.by_source[feed.index].drop(start, stop)
            return None

    def _draw(self, pools: list[Pool]) -> tuple[Array, Array]:
        """The drawn offsets, a row of them for each window, and their importance weights."""
        if self._pid != os.getpid():
            self._reseed(forked=True)
        self._bits.state = self._first_state
        self._bits.advance(self._batches * _STRIDE % 2**128)
        least = min(pool.least * self._scale(pool) for pool in pools) if self._alpha else 0.0
        if len(pools) == 1:
            return self._draw_from(pools[0], self._size, least)
        shares = np.array([self._shares[p.feed.index] if self._shares else p.mass for p in pools], np.float64)
        counts = self._random.multinomial(self._size, shares / shares.sum()).tolist()
        parts = [self._draw_from(pool, count, least) for pool, count in zip(pools, counts, strict=True) if count]
        order = self._random.permutation(self._size)
        offsets, weights = (np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True))
        return offsets, weights

    def _draw_from(self, pool: Pool, count: int, least: float) -> tuple[Array, Array]:
        offsets, weights = pool.draw(self._random, count), np.empty(count, np.float32)
        weights.fill(1)
        if isinstance(pool, PriorityPool):
            if self._alpha:
                odds = pool.tree.get(offsets).astype(np.float64) * self._scale(pool)
                weights[:] = np.minimum(least / odds, 1.0) ** self._beta
            if self._rules.window:
                offsets = pool.links.windows(offsets, self._rules.window)
        return offsets + pool.feed.base if pool.feed.base else offsets, weights

    def _scale(self, pool: Pool) -> float:
        """A mass times this is how much priorities favour a sample, but for a factor that all sources share."""
        return pool.count / pool.mass if self._shares else 1.0

    def _reseed(self, forked: bool = False) -> None:
        self._pid = os.getpid()
        worker = self._worker[0] if self._worker else 0
        branch = (self._rank, worker, self._pid) if forked and not self._seeded else (self._rank, worker)
        self._bits = np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=branch))
        self._first_state = self._bits.state
        self._random = np.random.Generator(self._bits)

    def update_priorities(self, offsets: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Sets the priorities of a batch's `offsets`. Those that are no longer held are ignored."""
        if self._worker:
            raise _in_worker()
        wanted, values = _updates(offsets, priorities)
        if self._arguments["alpha"] is None:
            raise BadArgument(
                "this Replay was made without alpha, so it would ignore priorities. "
                "Make it with alpha=0.6, a usual value, or with alpha=0 to draw uniformly all the same"
            )
        if not self._alpha:
            return
        # The last of an offset's values counts.
        wanted, lasts = np.unique(wanted[::-1], return_index=True)
        with np.errstate(over="ignore"):
            masses = np.clip(values[::-1][lasts] ** self._alpha, float(FLOOR), MAX_MASS).astype(np.float32)
        with self._lock:
            self._pools.update(wanted, masses)

    def state_dict(self) -> dict[str, Any]:
        """The place in the draws, `beta`, `capacity` and the priorities, as plain JSON values."""
        with self._lock:
            state = ReplayState(
                seed=self._seed,
                batches=self._batches,
                draws=self._draws * self._world_size,
                alpha=self._alpha,
                beta=self._beta,
                highest=self._rules.highest,
                capacity=self._rules.capacity,
                sources=self._pools.save(),
            )
        return state.dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`. It may be another rank's: each rank still draws differently."""
        saved = ReplayState.parse(state)
        if saved.alpha and saved.alpha != self._alpha:
            raise BadArgument(
                f"this state holds priorities for alpha={saved.alpha}, not {self._alpha}. Use the same alpha"
            )
        with self._lock:
            PoolSet(self._feeds, self._rules, saved.sources).check_saved()
            self._adopt(saved)

    def _adopt(self, saved: ReplayState) -> None:
        # A capacity other than the one that the saved replay began with is the caller's new choice, and stays.
        if saved.capacity is not None and saved.capacity.initial == self.capacity:
            current = self._checked_capacity(saved.capacity.current)
            self._rules.capacity = self._rules.capacity.changed_to(saved.capacity.largest).changed_to(current)
        self._seed = saved.seed
        self._batches = saved.batches
        self._draws = -(-saved.draws // self._world_size)
        self._beta = saved.beta
        self._rules.highest = saved.highest
        self._pools = PoolSet(self._feeds, self._rules, saved.sources)
        self._reseed()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "arguments": self._arguments,
            "state": Replay.state_dict(self),
            "worker": self._worker,
            "pid": self._pid,
            "attributes": vars(self),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        Replay.__init__(self, **pickled["arguments"])
        self._worker = pickled["worker"]
        self._adopt(ReplayState.parse(pickled["state"]))
        self._pid = pickled["pid"]  # so that copies with no seed draw differently in other processes, as after fork
        vars(self).update(pickled["attributes"])

    def close(self) -> None:
        """Frees the connections and files. Dropping the replay does the same."""
        self._feeds.close()

    def __enter__(self) -> Replay:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For the adapters.

    def _as_worker(self, worker: int, workers: int) -> None:
        """Makes this one of a rank's workers, with draws of its own and its share of `max_ratio`."""
        if self._alpha:
            raise _in_worker()
        self._worker = rank_of(worker, workers)
        self._reseed()

    def _chosen_schema(self) -> Schema:
        """The fields of the batches. Waits for the stream."""
        wait = Wait(self._timeout)
        while self._feeds.view.whole is None:
            with self._lock:
                self._pools.refresh()
            if self._feeds.view.whole is None:
                wait.check(self._feeds.describe(f"{self._feeds} to be created"))
                time.sleep(wait.remaining(0.05))
        return self._feeds.view.schema


class WorkerReplay(Replay):
    """The replay of one loader worker: it has draws of its own, and its part of `max_ratio`. For the adapters."""

    def __init__(self, *, worker: int, workers: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._as_worker(worker, workers)


def _absolute(source: str) -> str:
    """The same source, whatever the working directory is when a pickle is loaded."""
    return source if is_address(source) or is_url(source) else str(Path(source).expanduser().absolute())


def _in_worker() -> BadArgument:
    return BadArgument(
        "priorities cannot work in loader workers: each has its own copy of the replay, which the trainer's "
        "updates never reach. Use num_workers=0, or alpha=0"
    )


def _updates(offsets: Any, priorities: Any) -> tuple[Array, Array]:
    try:
        wanted, values = as_array(offsets).ravel(), as_array(priorities)
        values = np.full(len(wanted), values, np.float64) if values.ndim == 0 else values.astype(np.float64).ravel()
    except (SchemaError, TypeError, ValueError) as error:
        raise BadArgument(f"offsets and priorities must be arrays of numbers: {error}") from None
    if len(wanted) != len(values) or (len(wanted) and (wanted.dtype.kind not in "iu" or wanted.min() < 0)):
        raise BadArgument(f"expected a batch's offsets and a priority for each, got {offsets!r:.80} and {len(values)}")
    bad = ~((values >= 0) & (values < np.inf))
    if bad.any():
        row = int(bad.argmax())
        raise BadArgument(f"a priority must be finite and at least 0, got {values[row]} for offset {wanted[row]}")
    return wanted.astype(np.int64), values


def _spread(column: Array, mask: Array, field: Field) -> Array:
    """The steps of `column` in their windows, with zeros and empty values where `mask` is False."""
    shape = mask.shape + column.shape[1:]
    if len(column) == mask.size:
        return column.reshape(shape)
    padded = np.zeros(shape, column.dtype)
    if column.dtype.kind == "O":
        text = b"" if field.dtype.kind == "S" else ""
        if None in field.shape:
            padded.fill(np.empty([n or 0 for n in field.shape], object if is_text(field) else field.dtype))
        else:
            padded.fill(text)
    padded[mask] = column
    return padded
