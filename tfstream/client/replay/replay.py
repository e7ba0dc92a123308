"""Replay: the public object. It checks the arguments, holds the lock, and saves and restores the state.

All of that state lives with the trainer: a source keeps nothing about a replay. The drawing is in `sampler`.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import numpy.typing as npt

from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import absolute, integer, number, rank_of, seconds
from tfstream.client.episodes import episode_ids
from tfstream.client.prefetch import Prefetcher
from tfstream.client.replay.pool_set import PoolSet
from tfstream.client.replay.pools import DrawRules
from tfstream.client.replay.sampler import Exhausted, Sampler
from tfstream.client.replay.saved_state import MAX_MASS, VERSION, Capacity, parse_state
from tfstream.client.replay.sumtree import MIN_MASS
from tfstream.client.selection.condition import Condition
from tfstream.client.sequences.window import EPISODES, Window
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import Wait
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.arrays import as_array
from tfstream.schema.batch import Array, Batch
from tfstream.schema.schema import Schema
from tfstream.tfrecord.discovery.paths import PathLike

_NOT_IN_WORKERS = (
    "priorities cannot work in loader workers: each has its own copy of the replay, which the trainer's "
    "updates never reach. Use num_workers=0, or alpha=0"
)


class Replay(StrictAttributes):
    """Draws random batches from a stream, with replacement. Iterating draws for ever.

    A pickle or a copy holds the arguments and the state, and connects when it is first used.

    Args:
        source: a daemon's reader address, a root or an archive's URL, or a list of those.
        stream: the stream's name.
        batch_size: draws in a batch.
        where: a condition on scalar fields, episodes and annotations. It can be set at any time.
        window: draw so many consecutive steps of one episode; columns are then `(batch_size, window, ...)`. Or give
            some fields their own steps, counted from the current one: `{"observation": range(-3, 1)}`.
        pad: give every step a window. `mask` is False where its episode runs out.
        by: the id and the counter that make a sequence of steps.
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
        "__dict__",
        "__weakref__",
        "_arguments",
        "_lock",
        "_prefetcher",
        "_rules",
        "_sampler",
        "_sources",
        "_timeout",
    )

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        stream: str,
        *,
        batch_size: int,
        where: str | None = None,
        window: int | Mapping[str, Iterable[int]] | None = None,
        pad: bool = False,
        by: Sequence[str] = EPISODES,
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
        self._set_up(
            {
                "source": source,
                "stream": stream,
                "batch_size": batch_size,
                "where": where,
                "window": window,
                "pad": pad,
                "by": by,
                "capacity": capacity,
                "min_size": min_size,
                "alpha": alpha,
                "beta": beta,
                "max_ratio": max_ratio,
                "exclude": exclude,
                "fields": fields,
                "weights": weights,
                "rank": rank,
                "world_size": world_size,
                "seed": seed,
                "timeout": timeout,
                "keys": keys,
            }
        )
        window_form = self._rules.window
        names_fields = window_form is not None and (window_form.by_field is not None or window_form.by != EPISODES)
        if where is not None or names_fields:
            self._sources.check(self._check_fields)

    def _check_fields(self, whole: Schema) -> None:
        if self._rules.condition is not None:
            self._rules.condition.check(whole)
        if self._rules.window is not None:
            self._rules.window.check(whole, self._sources.chosen.part_of(whole))

    def _set_up(self, given: dict[str, Any]) -> None:
        """Checks the arguments, and calls no source."""
        rank, world_size = rank_of(given["rank"], given["world_size"])
        seed = None if given["seed"] is None else integer("seed", given["seed"], 0, 2**128)
        self._timeout = seconds(given["timeout"])
        self._sources = SourceSet(given["source"], given["stream"], given["fields"], given["keys"], self._timeout)
        weights = given["weights"]
        weights = None if weights is None else [number("a source's weight", weight) for weight in weights]
        if weights is not None and (len(weights) != len(self._sources) or not any(weights)):
            raise BadArgument(f"weights needs a number for each of the {len(self._sources)} sources, not all of them 0")
        window = Window.parse(given["window"], given["pad"], given["by"])
        self._rules = rules = DrawRules(
            batch_size=integer("batch_size", given["batch_size"], 1, 2**31),
            window=window,
            min_size=integer("min_size", given["min_size"]),
            alpha=None if given["alpha"] is None else number("alpha", given["alpha"]),
            max_ratio=None if given["max_ratio"] is None else number("max_ratio", given["max_ratio"]),
            exclude=episode_ids(given["exclude"]).tolist(),
            weights=weights,
            rank=rank,
            world_size=world_size,
            beta=number("beta", given["beta"]),
            where=given["where"],
        )
        rules.condition = Condition.parse(rules.where, rules.exclude)
        capacity = self._checked_capacity(given["capacity"])
        rules.capacity = Capacity(capacity, capacity, capacity)
        self._sampler = Sampler(self._sources, rules, seed)
        self._lock = threading.Lock()
        self._prefetcher = Prefetcher()
        self._arguments = {  # for a pickle, which may be loaded in another working directory
            **{key: getattr(rules, key) for key in given if hasattr(rules, key)},
            "source": [absolute(feed.address) for feed in self._sources],
            "stream": self._sources.stream,
            "window": window and window.argument,
            "pad": bool(window and window.pad),
            "by": window.by if window else EPISODES,
            "capacity": capacity,
            "fields": self._sources.chosen.fields,
            "seed": seed,
            "timeout": self._timeout,
            "keys": given["keys"] and absolute(given["keys"]),
        }

    @property
    def where(self) -> str | None:
        """Setting it holds from the next draw. Samples keep their priorities while it leaves them out."""
        return self._rules.where

    @where.setter
    def where(self, value: str | None) -> None:
        condition = Condition.parse(value, self._rules.exclude)
        with self._lock:
            if condition is not None:
                self._sources.check(condition.check)
            if value != self._rules.where:
                self._rules.where = value
                self._rules.condition = condition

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
        min_size = self._rules.min_size
        if min_size > capacity * len(self._sources) or capacity < self._rules.steps_needed:
            raise BadArgument(f"capacity={capacity} can never hold min_size={min_size} samples and a whole window")
        return capacity

    @property
    def beta(self) -> float:
        return self._rules.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._rules.beta = number("beta", value)

    def __iter__(self) -> Replay:
        return self

    def __next__(self) -> Batch:
        try:
            return self.sample()
        except Exhausted:
            raise StopIteration from None

    def sample(self) -> Batch:
        """One batch, with `offsets` and `weights`, and `mask` for windows."""
        self._prefetcher.arrives()
        wait = Wait(self._timeout)
        pause = 0.001
        while True:
            self._before_attempt()
            with self._lock:
                outcome = self._sampler.sample()
            if isinstance(outcome, Batch):
                if not self._rules.alpha:  # otherwise the next batch has to wait for this one's priorities
                    self._leave()
                return outcome
            if outcome is not None:
                wait.check(self._sources.describe(outcome))
                time.sleep(wait.remaining(pause))
                pause = min(2 * pause, 0.025)

    def _leave(self) -> None:
        if self._prefetcher.pays and self._sampler.wants_guess and not self._sampler.worker:
            self._prefetcher.start(self._guess)
        self._prefetcher.leaves()

    def _guess(self) -> bool:
        if self._lock.acquire(blocking=False):  # its holder may be in a signal handler that waits for this step
            try:
                self._sampler.guess()
            finally:
                self._lock.release()
        return False

    def _before_attempt(self) -> None:
        """Lets an adapter's subclass take up another process's settings, also while `sample` waits."""

    def update_priorities(self, offsets: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Sets the priorities of a batch's `offsets`. Offsets that have been evicted are ignored."""
        if self._sampler.worker:
            raise BadArgument(_NOT_IN_WORKERS)
        wanted, values = checked_priorities(offsets, priorities)
        alpha = self._rules.alpha
        if alpha is None:
            raise BadArgument(
                "this Replay was made without alpha, so it would ignore priorities. "
                "Make it with alpha=0.6, a usual value, or with alpha=0 to draw uniformly all the same"
            )
        if not alpha:
            return
        wanted, lasts = np.unique(wanted[::-1], return_index=True)  # a repeated offset gets its last value
        with np.errstate(over="ignore"):
            masses = np.clip(values[::-1][lasts] ** alpha, float(MIN_MASS), MAX_MASS).astype(np.float32)
        with self._lock:
            self._sampler.update_priorities(wanted, masses)
        self._leave()

    def state_dict(self) -> dict[str, Any]:
        """The seed, the number of draws, `beta`, `capacity`, `where` and the priorities, as plain JSON values."""
        with self._lock:
            sources = self._sampler.pools.save()
            state = {
                "version": VERSION,
                "seed": self._sampler.seed,
                "batches": self._sampler.batches,
                "draws": self._sampler.draws * self._rules.world_size,
                "alpha": self._rules.alpha or 0.0,
                "beta": self._rules.beta,
                "highest": self._rules.highest,
                "capacity": asdict(self._rules.capacity),
                "where": {"initial": self._arguments["where"], "current": self._rules.where},
            }
        return {**state, "sources": {identity: source.dump() for identity, source in sources.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict`. It may be another rank's: each rank still draws differently."""
        saved = self._checked_state(state)
        with self._lock:
            self._restore(saved)

    def _checked_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        saved = parse_state(state)
        alpha = self._rules.alpha or 0.0
        if (theirs := saved["alpha"]) and theirs != alpha:
            raise BadArgument(f"this state holds priorities for alpha={theirs}, not {alpha}. Use the same alpha")
        with self._lock:
            PoolSet(self._sources, self._rules, saved["sources"]).check_saved()
        return saved

    def _restore(self, saved: dict[str, Any]) -> None:
        """Calls no source: each pool takes its saved part when its source first answers."""
        # A `where` or a capacity that is not the one which the saved replay was made with was chosen anew, and holds.
        initial, current = saved["where"] or (None, None)
        if initial == self._rules.where != current:
            self._rules.condition = Condition.parse(current, self._rules.exclude)
            self._rules.where = current
        if (capacity := saved["capacity"]) is not None and capacity.initial == self.capacity:
            last = self._checked_capacity(capacity.current)
            self._rules.capacity = self._rules.capacity.changed_to(capacity.largest).changed_to(last)
        self._rules.beta = saved["beta"]
        self._rules.highest = saved["highest"]
        self._sampler.seed = saved["seed"]
        self._sampler.batches = saved["batches"]
        self._sampler.draws = -(-saved["draws"] // self._rules.world_size)
        self._sampler.pools = PoolSet(self._sources, self._rules, saved["sources"])
        self._sampler.reseed()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "arguments": self._arguments,
            "state": Replay.state_dict(self),
            "worker": self._sampler.worker,
            "pid": self._sampler.pid,
            "attributes": vars(self),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._set_up({"where": None, "by": EPISODES, **pickled["arguments"]})
        self._sampler.worker = pickled["worker"]
        self._restore(parse_state(pickled["state"]))
        self._sampler.pid = pickled["pid"]  # so that a copy in another process counts as forked
        vars(self).update(pickled["attributes"])

    def close(self) -> None:
        """Frees the connections and files. Dropping the replay does the same."""
        self._prefetcher.stop_and(self._sources.close)

    def __enter__(self) -> Replay:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WorkerReplay(Replay):
    """The adapters' replay in one loader worker: it has draws of its own, and its part of `max_ratio`."""

    def __init__(self, source: Any, stream: str, *, worker: int, workers: int, **arguments: Any) -> None:
        super().__init__(source, stream, **arguments)
        if self._rules.alpha:
            raise BadArgument(_NOT_IN_WORKERS)
        self._sampler.worker = rank_of(worker, workers)
        self._sampler.reseed()


def checked_priorities(offsets: Any, priorities: Any) -> tuple[Array, Array]:
    try:
        wanted = as_array(offsets).ravel()
        values = as_array(priorities)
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
