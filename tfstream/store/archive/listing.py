"""What a stream's folder in an archive holds. A shard is there once its journal is, since that is uploaded last."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tfstream.errors import CorruptionError, StorageError
from tfstream.limits import MIB
from tfstream.objects.backend import Entry
from tfstream.objects.bucket import Bucket
from tfstream.objects.workers import DOWNLOADS
from tfstream.store.format import journal
from tfstream.store.format.journal import ShardSummary
from tfstream.store.format.layout import JOURNAL, SEALED, check_log_name, file_name, is_name, parse_file_name
from tfstream.store.read.commit_index import CommitIndex
from tfstream.store.read.shard_cache import ShardCache
from tfstream.store.state import StreamState
from tfstream.store.terms import UNKNOWN

_RELIST_SECONDS = 600.0  # between whole listings, which find what a lifecycle rule has deleted
_SUMMARIES_AHEAD = 16
_SUMMARY_BYTES_AHEAD = 4 * MIB


def holds_stream(objects: Bucket, folder: str) -> bool:
    """Whether `folder` is that of a stream that has a shard in the archive, or is finished there."""
    page = objects.list(folder, whole=False)
    return any(entry.name.endswith(JOURNAL) and parse_file_name(entry.name) for entry in page.entries)


def files_in(objects: Bucket, folder: str, after: str = "") -> dict[tuple[int, str], Entry]:
    """The files of shards, by first offset and suffix."""
    return {key: entry for entry in objects.list(folder, after).entries if (key := parse_file_name(entry.name))}


def archived_streams(objects: Bucket) -> list[str]:
    names = [name for name in objects.list(objects.url).folders if is_name(name)]
    found = DOWNLOADS.map(lambda name: holds_stream(objects, f"{objects.url}/{name}"), names)
    return list(itertools.compress(names, found))


class ArchiveListing:
    """One thread at a time may call `refresh`. Any thread may call the other methods meanwhile."""

    def __init__(self, objects: Bucket, name: str) -> None:
        self._objects = objects
        self.url = f"{objects.url}/{check_log_name(name)}"
        self.state: StreamState | None = None
        self.firsts: list[int] = []
        self.stored_bytes = 0
        self.listed: float | None = None
        """When the whole folder was last listed, by the monotonic clock."""
        self._files: dict[tuple[int, str], Entry] = {}
        self._newest: Entry | None = None
        self._summaries: ShardCache[ShardSummary] = ShardCache()
        self.indexes: ShardCache[CommitIndex] = ShardCache()

    def file(self, first: int, suffix: str) -> str:
        return f"{self.url}/{file_name(first, suffix)}"

    def has(self, first: int, *suffixes: str) -> bool:
        return all((first, suffix) in self._files for suffix in suffixes)

    def entry(self, first: int, suffix: str) -> Entry:
        try:
            return self._files[first, suffix]
        except KeyError:
            raise FileNotFoundError(2, "No such object", self.file(first, suffix)) from None

    def refresh(self, *, whole: bool = False) -> StreamState | None:
        """Lists from the newest journal on, which is one request however long the stream is."""
        now = time.monotonic()
        if not whole and self.firsts and self.listed is not None and now - self.listed < _RELIST_SECONDS:
            newest = self.firsts[-1]
            found = files_in(self._objects, self.url, file_name(newest, ""))
            if found.get((newest, JOURNAL)) == self._newest:
                if any(key not in self._files for key in found):
                    self._adopt(self._files | found)
                return self.state
        self._adopt(files_in(self._objects, self.url))
        self.listed = now
        return self.state

    def following(self, offset: int) -> int | None:
        """The first offset of the first shard that begins past `offset`."""
        firsts = self.firsts
        place = bisect.bisect_right(firsts, offset)
        return firsts[place] if place < len(firsts) else None

    def summary_of(self, first: int) -> ShardSummary:
        summaries = self._summaries
        if (known := summaries.get(first)) is not None:
            return known
        assert self.state is not None
        load = partial(self._load, identity=self.state.identity)
        ahead = [
            DOWNLOADS.submit(partial(load, later, self.entry(later, JOURNAL))) for later in self._to_prefetch(first)
        ]
        summary = load(first, self.entry(first, JOURNAL))
        for loading in ahead:
            if loading.exception() is None:  # else it is raised when that shard is reached
                summaries.add(loading.result().first, loading.result())
        if summary.end > (self.following(first) or summary.end):
            raise CorruptionError(f"{self.file(first, JOURNAL)} overlaps the shard after it")
        return summaries.add(first, summary)

    def _to_prefetch(self, first: int) -> Iterator[int]:
        """The shards after this one whose summaries will soon be needed, if the caller goes in order."""
        firsts = self.firsts
        place = bisect.bisect_left(firsts, first)
        size = 0
        if place and firsts[place - 1] in self._summaries:
            for later in firsts[place + 1 : place + _SUMMARIES_AHEAD]:
                size += self.entry(later, JOURNAL).size
                if size <= _SUMMARY_BYTES_AHEAD and later not in self._summaries and self.has(later, SEALED):
                    yield later

    def _adopt(self, files: dict[tuple[int, str], Entry]) -> None:
        firsts = sorted(first for first, suffix in files if suffix == JOURNAL)
        known = self.state
        if not firsts:
            if known is not None:
                raise StorageError(f"{self.url} has vanished. Was the archive emptied?")
            self._files = files
            return
        newest = files[firsts[-1], JOURNAL]
        oldest = next((first for first in firsts if (first, SEALED) in files), firsts[-1])
        state = known
        if state is None or newest != self._newest:
            state = self._state_from(firsts[-1], newest, (firsts[-1], SEALED) in files)
        state = replace(state, first=oldest).sharing_schema(known)
        if known is not None and not state.continues(known):
            raise StorageError(f"{self.url} is no longer the stream that was being read. Was the archive replaced?")
        if any(files.get(key, entry) != entry for key, entry in self._files.items()):
            self._summaries = ShardCache()
            self.indexes = ShardCache()
        self._files = files
        self._newest = newest
        self.firsts = firsts[firsts.index(oldest) :]
        self.stored_bytes = sum(entry.size for (_, suffix), entry in files.items() if suffix == SEALED)
        self.state = state

    def _state_from(self, first: int, newest: Entry, has_shard: bool) -> StreamState:
        """What the newest journal says. One with no shard ends a finished stream, or comes from a copied root."""
        opened = journal.open_journal(newest.url, first, partial(self._objects.read, newest))
        state = StreamState(opened.header.identity, opened.schema, first, first, opened.header.finished, opened.terms)
        if not has_shard:
            return state
        summary = self._load(first, newest, state.identity)
        if self.state is None:
            self._summaries.add(first, summary)
        terms = state.terms
        for start, term in summary.terms.entries or [(first, UNKNOWN)]:
            terms = terms.extended(start, term)
        return replace(state, end=summary.end, terms=terms)

    def _load(self, first: int, entry: Entry, identity: bytes) -> ShardSummary:
        summary = journal.read_summary(entry.url, first, partial(self._objects.read, entry), entry.size)
        if summary.identity != identity:
            raise CorruptionError(f"{entry.url} does not belong to this stream")
        return summary
