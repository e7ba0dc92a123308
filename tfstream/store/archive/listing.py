"""What a stream's folder in an archive holds. A shard is there once its journal is, since that is uploaded last."""

from __future__ import annotations

import bisect
import itertools
import time
from functools import partial

from tfstream.errors import CorruptionError, StorageError
from tfstream.limits import KIB, MIB
from tfstream.objects.backend import Entry
from tfstream.objects.bucket import Bucket
from tfstream.objects.workers import DOWNLOADS
from tfstream.store.format import journal
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import JOURNAL, SEALED, check_name, file_name, is_name, parse_file_name
from tfstream.store.read.summary_cache import Summary, SummaryCache
from tfstream.store.state import StreamState
from tfstream.store.terms import UNKNOWN
from tfstream.tfrecord.codec import framing

_RELIST_SECONDS = 600.0  # after which it looks for what a lifecycle rule has deleted
_OPENING_BYTES = 64 * KIB
_SUMMARIES_AHEAD = 16
_SUMMARY_BYTES_AHEAD = 4 * MIB


def holds_stream(objects: Bucket, folder: str) -> bool:
    """Whether `folder` is that of a stream that has a shard in the archive, or is finished there."""
    page = objects.list(folder, whole=False)
    return any(entry.name.endswith(JOURNAL) and parse_file_name(entry.name) for entry in page.entries)


def archived_streams(objects: Bucket) -> list[str]:
    names = [name for name in objects.list(objects.url).folders if is_name(name)]
    found = DOWNLOADS.map(lambda name: holds_stream(objects, f"{objects.url}/{name}"), names)
    return list(itertools.compress(names, found))


class ArchiveListing:
    def __init__(self, objects: Bucket, name: str) -> None:
        self._objects = objects
        self.url = f"{objects.url}/{check_name(name)}"
        self.state: StreamState | None = None
        self.firsts: list[int] = []
        self.stored_bytes = 0
        self.listed: float | None = None
        """When the whole folder was last listed, by the monotonic clock."""
        self._files: dict[tuple[int, str], Entry] = {}
        self._newest: Entry | None = None
        self._summaries = SummaryCache()

    def file(self, first: int, suffix: str) -> str:
        return f"{self.url}/{file_name(first, suffix)}"

    def has(self, first: int, suffix: str) -> bool:
        return (first, suffix) in self._files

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
            found = self._list(file_name(newest, ""))
            if found.get((newest, JOURNAL)) == self._newest:
                if any(key not in self._files for key in found):
                    self._adopt(self._files | found)
                return self.state
        self._adopt(self._list(""))
        self.listed = now
        return self.state

    def following(self, offset: int) -> int | None:
        """The first offset of the first shard that begins past `offset`."""
        place = bisect.bisect_right(self.firsts, offset)
        return self.firsts[place] if place < len(self.firsts) else None

    def summary_of(self, first: int) -> Summary:
        if (known := self._summaries.get(first)) is not None:
            return known
        assert self.state is not None
        identity, place = self.state.identity, bisect.bisect_left(self.firsts, first)
        entries, size = [self.entry(first, JOURNAL)], 0
        if place and self.firsts[place - 1] in self._summaries:  # a walk through the shards
            for later in self.firsts[place + 1 : place + _SUMMARIES_AHEAD]:
                size += self._files[later, JOURNAL].size
                if size <= _SUMMARY_BYTES_AHEAD and later not in self._summaries and self.has(later, SEALED):
                    entries.append(self._files[later, JOURNAL])
        ahead = [DOWNLOADS.submit(partial(self._load, entry, identity)) for entry in entries[1:]]
        summary = self._load(entries[0], identity)
        for loading in ahead:
            if loading.exception() is None:  # else it is raised when that shard is reached
                self._summaries.add(loading.result())
        if summary[1].end > (self.following(first) or summary[1].end):
            raise CorruptionError(f"{entries[0].url} overlaps the shard after it")
        return self._summaries.add(summary)

    def _list(self, after: str) -> dict[tuple[int, str], Entry]:
        entries = self._objects.list(self.url, after).entries
        return {key: entry for entry in entries if (key := parse_file_name(entry.name))}

    def _adopt(self, files: dict[tuple[int, str], Entry]) -> None:
        firsts, known = sorted(first for first, suffix in files if suffix == JOURNAL), self.state
        if not firsts:
            if known is not None:
                raise StorageError(f"{self.url} has vanished. Was the archive emptied?")
            self._files = files
            return
        newest, last = files[firsts[-1], JOURNAL], None
        if known is not None and newest == self._newest:
            identity, schema, end, finished = known.identity, known.schema, known.end, known.finished
            terms = known.terms
        else:
            opening = self._opening(newest)
            identity, schema, finished = opening.header.identity, opening.schema, opening.header.finished
            if opening.header.first != firsts[-1]:
                raise opening.damage(f"it is the journal of offset {opening.header.first}", 0)
            # A journal with no shard marks the end of a finished stream, or is the open one in a copy of a root.
            last = self._load(newest, identity) if (firsts[-1], SEALED) in files else None
            end = firsts[-1] if last is None else last[1].end
            terms = opening.terms
            for first, term in () if last is None else last[1].terms.entries or [(firsts[-1], UNKNOWN)]:
                terms = terms.extended(first, term)
        if known is not None and len(schema) <= len(known.schema):
            schema = known.schema  # the same object for as long as it is the same schema
        oldest = next((first for first in firsts if (first, SEALED) in files), firsts[-1])
        state = StreamState(identity, schema, oldest, end, finished, terms)
        if known is not None and not state.continues(known):
            raise StorageError(f"{self.url} is no longer the stream that was being read. Was the archive replaced?")
        if any(files.get(key, entry) != entry for key, entry in self._files.items()):
            self._summaries = SummaryCache()
        if last is not None and known is None:
            self._summaries.add(last)
        self._files, self._newest, self.firsts = files, newest, firsts[firsts.index(oldest) :]
        self.stored_bytes = sum(entry.size for (_, suffix), entry in files.items() if suffix == SEALED)
        self.state = state

    def _opening(self, entry: Entry) -> Journal:
        """The journal with only its first two records read."""
        data, end = self._objects.read(entry, 0, _OPENING_BYTES), 0
        for _ in range(2):
            end += (framing.length_in(data[end : end + framing.HEAD.size]) or 0) + framing.OVERHEAD
            if end + framing.HEAD.size > len(data):
                data += self._objects.read(entry, len(data), end + framing.HEAD.size - len(data))
        return Journal(entry.url, data)

    def _load(self, entry: Entry, identity: bytes) -> Summary:
        found = journal.read_summary(entry.url, int(entry.name[:20]), partial(self._objects.read, entry), entry.size)
        summary = found, found
        if summary[0].identity != identity or entry.name != file_name(summary[0].first, JOURNAL):
            raise CorruptionError(f"{entry.url} does not belong to this stream")
        return summary
