"""A Replay's pools: one for each source that has answered with its stream.

A source that has not answered yet keeps its saved state here, so saving again loses none of its priorities.
"""

from __future__ import annotations

from tfstream.client.replay.pools import DrawRules, PriorityPool, UniformPool
from tfstream.client.replay.saved_state import SourceState
from tfstream.client.sources.feed import OFFSET_BITS, Feed
from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import BadArgument, StorageError, Timeout
from tfstream.schema.batch import Array
from tfstream.store.state import StreamState


class PoolSet:
    """Not thread-safe: the replay's lock guards it."""

    def __init__(self, sources: SourceSet, rules: DrawRules, saved: dict[str, SourceState]) -> None:
        self.by_source: dict[int, UniformPool] = {}
        self._sources = sources
        self._rules = rules
        self._saved = dict(saved)  # by identity; an entry leaves when its pool is made
        self._unmatched = bool(saved)  # there is a saved state, and no source has matched it yet

    @property
    def held(self) -> int:
        """The samples that `min_size` counts: those within the capacity, or with `where` those that can be drawn."""
        if self._rules.where is not None:
            return sum(pool.count for pool in self.by_source.values())
        return sum(pool.stop - pool.start for pool in self.by_source.values())

    @property
    def stored(self) -> int:
        """The samples that `max_ratio` counts. It includes sources with only a saved state, whose draws count too."""
        known: list[UniformPool | SourceState] = [*self.by_source.values(), *self._saved.values()]
        return sum(source.stop - source.origin for source in known)

    def refresh(self, just_heard: bool = False) -> list[UniformPool]:
        """Catches up with the sources, unless they were `just_heard`. Returns the pools that can be drawn from now."""
        self._sources.contact()
        ready = []
        for feed in self._sources:
            try:
                if feed.up() and (state := feed.state if just_heard else feed.refresh()) is not None:
                    pool = self.by_source.get(feed.index)
                    if pool is None or pool.outgrown():
                        pool = self._build(feed, state, pool)
                    pool.follow(state)
                    if pool.count:
                        ready.append(pool)
            except Timeout as error:
                self._sources.lose(feed, error)
        return ready

    def _build(self, feed: Feed, state: StreamState, previous: UniformPool | None) -> UniformPool:
        """Makes a source's first pool, or replaces the `previous` one that the rules have outgrown."""
        if self._rules.window is not None:
            self._rules.window.check(state.schema, self._sources.chosen.schema)
        pool = self._rules.pool_kind(feed, state, self._rules)
        saved = self._saved_for(feed, state) if previous is None else previous.save()
        if saved is not None:
            pool.follow(state)
            pool.restore(saved)
            self._saved.pop(pool.identity, None)
            self._unmatched = False
        elif self._unmatched and len(self.by_source) + 1 == len(self._sources):
            raise self._foreign()
        self.by_source[feed.index] = pool
        return pool

    def check_saved(self) -> None:
        """Raises if the sources that answer show that the saved state is not theirs. `refresh` checks the others."""
        self._sources.contact()
        states = [(feed, feed.peek() if self._sources.many else feed.refresh()) for feed in self._sources]
        matches = [self._saved_for(feed, state) for feed, state in states if state is not None]
        if self._unmatched and len(matches) == len(states) and not any(matches):
            raise self._foreign()

    def _saved_for(self, feed: Feed, state: StreamState) -> SourceState | None:
        """The saved state of this stream, if there is one. Raises if the stream has lost the history behind it."""
        saved = self._saved.get(state.identity.hex())
        if saved is None:
            return None
        if state.end < saved.stop or (saved.term is not None and state.terms.contradict(saved.stop, saved.term)):
            raise StorageError(
                f"{feed} ends at offset {state.end}, and no longer has all that it had up to offset {saved.stop} when "
                "this replay's state was saved. If it was restored from an older copy, load an older state or "
                "start a new Replay"
            )
        return saved

    def _foreign(self) -> StorageError:
        return StorageError(
            f"this state was not saved from {self._sources}, but from another stream. Was that one removed?"
        )

    def save(self) -> dict[str, SourceState]:
        return {**self._saved, **{pool.identity: pool.save() for pool in self.by_source.values()}}

    def update(self, offsets: Array, masses: Array) -> None:
        """Sets the masses of a batch's offsets, which are sorted and distinct. If one does not exist, sets none."""
        owners = offsets >> OFFSET_BITS
        parts = [(index, offsets[owners == index] - (index << OFFSET_BITS)) for index in set(owners.tolist())]
        for index, own in parts:
            pool = self.by_source.get(index)
            if pool is None or own[-1] >= pool.stop or pool.outgrown():
                self.refresh()
            if index not in self.by_source or own[-1] >= self.by_source[index].stop:
                missing = f"{self._sources} has no offset {own[-1] + (index << OFFSET_BITS)}"
                raise BadArgument(self._sources.describe(missing))
        for index, own in parts:
            pool = self.by_source[index]
            assert isinstance(pool, PriorityPool)
            own_masses = masses[owners == index]
            pool.update(own, own_masses)
            self._rules.highest = float(own_masses[own >= pool.retained_from].max(initial=self._rules.highest))
