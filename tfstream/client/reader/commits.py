"""A named reader's commits, and where it resumes from them. store/fs/rank_entries.py describes the stored entries.

A rank's commit counts for that rank alone, because nothing shows that the others have got as far. A *run* is the
commits of ranks that started from one position and split the samples in one way (its *layout*).
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tfstream.client.reader.position import Position, ReaderShare
from tfstream.client.reader.source_range import check_history
from tfstream.client.sequences.orphans import oldest_needed
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, RefusedError, StorageError, Timeout
from tfstream.store.fs import rank_entries
from tfstream.store.fs.rank_entries import Entries, Entry

NEEDS_A_NAME = "only a named reader can commit. Make it with name='...'"
_COMMIT_ON_ALL = "Commit on every rank. Of ranks in lockstep, one may instead commit with all_ranks=True"


class Commits:
    """Stores positions under `name`. `token` tells this process's commits from those of earlier processes."""

    def __init__(self, sources: SourceSet, name: str, token: str) -> None:
        self._sources = sources
        self._name = name
        self._token = token
        self.close = sources.close

    def commit(self, position: Position, share: ReaderShare, began: Position | None, all_ranks: bool) -> None:
        """Stores `position` at every source that is up. `began` is `RangePlan.began`."""
        if position.owner and all_ranks:
            raise BadArgument(
                "ranks and workers that follow many sources each have a position of their own, "
                "so none can commit for all. Commit on every rank, without all_ranks"
            )
        if position.owner:
            share = ReaderShare.of_owner(position.owner)
        stored = False
        self._sources.contact()
        for feed in self._sources:
            try:
                if feed.up():
                    stored |= self._commit_at(feed, position, None if all_ranks or share.whole else share, began)
                    continue
            except Timeout as error:
                self._sources.lose(feed, error)
            log.warning("tfstream: %s is down, and keeps the earlier position of reader %s", feed, self._name)
        if stored:
            return
        if not all(feed.up() for feed in self._sources):
            raise Timeout(self._sources.describe(f"this position was not stored in {self._sources}"))
        raise StorageError(f"this position is not one of {self._sources}, so was not stored")

    def _commit_at(self, feed: Feed, position: Position, share: ReaderShare | None, began: Position | None) -> bool:
        """Returns whether the position names this source's stream. A `share` of None commits for all ranks."""
        state = feed.refresh()
        if state is None or (identity := state.identity.hex()) not in position.offsets:
            return False
        check_history(feed, position, state)  # or retention would delete samples that this reader never had
        offset, value = _with_keyframes(feed, _entry(position, identity))
        if share is None:
            feed.source.commit(self._name, offset, value)
            return True
        own = rank_entries.rank_name(self._name, share.rank, share.worker)
        entries, number = self._join_run(feed, identity, position, share, began)
        last = rank_entries.run_of(entries.get(own))
        count = last.get("commits", 0) + 1 if last.get("number") == number else 1
        run = {"number": number, "token": self._token, "commits": count}
        feed.source.commit(own, offset, {**value, "run": run})
        if count >= 4 and count.bit_count() == 1:  # at powers of two, so ever more rarely
            _report_silent_ranks(feed, entries, self._name)
        return True

    def _join_run(
        self, feed: Feed, identity: str, position: Position, share: ReaderShare, began: Position | None
    ) -> tuple[Entries, int]:
        """The stored entries, and the number of the run that this commit belongs to. Begins a new run if none fits.

        Ranks that begin a run at the same moment choose the same number.
        """
        layout: list[Any] = [share.world_size, share.batch_size, share.workers]
        if position.shuffle is not None:
            layout += [position.shuffle, position.starts[identity], position.offsets[identity]]
        start = None
        if began is not None and identity in began.offsets:
            start = _entry(began if _precedes(began, position, identity) else position.restarted(), identity)

        entries = feed.source.committed()
        while True:
            run = rank_entries.run_of(entries.get(self._name))
            if run.get("layout") == layout and not self._starts_over(entries, share, start):
                return entries, run["number"]
            # The entries are not read atomically: another rank may have begun the run meanwhile.
            again = feed.source.committed()
            if rank_entries.run_of(again.get(self._name)) == run:
                break
            entries = again

        if start is None and self._name in entries:
            offset, value = rank_entries.slowest(entries, self._name)
            if _precedes(Position.load(value), position, identity):
                start = offset, value
        offset, value = _with_keyframes(feed, start or _entry(position.restarted(), identity))
        number = 1 + self._last_run_number(entries)
        run = {"number": number, "ranks": share.world_size, "workers": share.workers, "layout": layout}
        feed.source.commit(self._name, offset, {**value, "run": run})
        return entries, number

    def _starts_over(self, entries: Entries, share: ReaderShare, start: Entry | None) -> bool:
        """Whether this is the first commit of a reader that began elsewhere than at the name's position."""
        own = entries.get(rank_entries.rank_name(self._name, share.rank, share.worker))
        if start is None or rank_entries.run_of(own).get("token") == self._token:
            return False
        return rank_entries.progress(start) != rank_entries.progress(rank_entries.slowest(entries, self._name))

    def _last_run_number(self, entries: Entries) -> int:
        prefix = rank_entries.rank_name(self._name, 0).removesuffix("0")
        own = [entry for name, entry in entries.items() if name == self._name or name.startswith(prefix)]
        return max((rank_entries.run_of(entry).get("number", 0) for entry in own), default=0)


def announce(feed: Feed, name: str, rank: int) -> None:
    """Notes that a rank reads under `name`, so that the others wait for it even if it never commits."""
    own = rank_entries.rank_name(name, rank)
    try:
        if own not in feed.source.committed():
            feed.source.commit(own, 0, {})
    except (RefusedError, StorageError) as error:
        log.debug("tfstream: %s", error)  # read-only access; this rank skips nothing on a resume even so


def resume_point(feed: Feed, name: str, share: ReaderShare) -> Position | None:
    """Where a reader resumes from "committed". None if nothing was committed.

    Ranks resume together, from the slowest, because those in lockstep need equally many batches. A rank that has never
    read under the name holds back only itself, as long as the samples are split as they were.
    """
    entries = feed.source.committed()
    if name not in entries:
        return None
    ranks = None
    if rank_entries.run_of(entries[name]).get("layout", [])[:2] == [share.world_size, share.batch_size]:
        ranks = {share.rank, *_readers(entries, name)}
    _report_silent_ranks(feed, entries, name)
    return Position.load(rank_entries.slowest(entries, name, ranks)[1])


def _readers(entries: Entries, name: str) -> set[int]:
    """The ranks of the present run that have ever read under `name`."""
    return {
        rank
        for rank, worker in rank_entries.commits(entries, name)
        if rank_entries.rank_name(name, rank, worker) in entries
    }


def _report_silent_ranks(feed: Feed, entries: Entries, name: str) -> None:
    committed = {rank for (rank, _), entry in rank_entries.commits(entries, name).items() if entry}
    if silent := sorted(_readers(entries, name) - committed):
        log.warning(
            "tfstream: reader %s of %s stays where its ranks began, because rank %.200s has not committed. %s",
            *(name, feed, ", ".join(map(str, silent)), _COMMIT_ON_ALL),
        )


def _precedes(earlier: Position, later: Position, identity: str) -> bool:
    if earlier.shuffle != later.shuffle or identity not in earlier.offsets:
        return False
    return rank_entries.progress(_entry(earlier, identity)) <= rank_entries.progress(_entry(later, identity))


def _with_keyframes(feed: Feed, entry: Entry) -> Entry:
    """The entry, with its offset moved back to the keyframes that later video frames depend on."""
    offset, value = entry
    return (oldest_needed(feed, offset), {"reached": offset, **value}) if feed.has_video else entry


def _entry(position: Position, identity: str) -> Entry:
    """What one source stores of a position: the lowest offset that is still needed, and the JSON value."""
    start, offset = position.starts[identity], position.offsets[identity]
    if position.shuffle is None:
        value = replace(position.part(identity), owner=None).dump()
        if identity not in position.windows:
            return offset, value
        _, given, needed, _ = position.windows[identity]
        return needed, {**value, "reached": offset, "given": given}
    return offset if position.done == position.size else start, position.dump()
