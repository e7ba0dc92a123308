"""Rebuilds a stream in a root from its archive, as the same stream. It only reads the archive.

The journals are copied as they are, so the identity, offsets, terms, times and producers' tables are too. The stream is
put together in a hidden folder, and gets its name by one rename. So no daemon, reader or crash meets half a stream, and
a restore that is run again goes on from the shards that it has.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tfstream.errors import CorruptionError, RefusedError
from tfstream.objects.backend import Entry
from tfstream.objects.bucket import Bucket
from tfstream.store.archive import download, positions
from tfstream.store.archive.listing import files_in
from tfstream.store.format import annotation, journal, shard_files
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import (
    COLUMNS,
    INDEX,
    JOURNAL,
    OPEN,
    SEALED,
    StreamFolder,
    annotations_of,
    parse_file_name,
)
from tfstream.store.fs import archive_notes
from tfstream.store.fs.disk import Disk
from tfstream.store.fs.lock import Lock
from tfstream.store.policy import holds_weights
from tfstream.store.terms import UNKNOWN
from tfstream.tfrecord.codec import framing

_SHARDS_AT_ONCE = 4
_SUFFIXES = (JOURNAL, SEALED, INDEX, COLUMNS)


@dataclass
class Restored:
    """The root has the offsets from `first` up to `end`, but for `gaps`. `damaged` says what was copied as it is."""

    first: int
    end: int
    gaps: list[tuple[int, int]] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)


class StreamRestore:
    """Making one lists the archive and changes nothing. `newest_bytes` bounds the shards, of which one always comes."""

    def __init__(
        self, objects: Bucket, root: Path, name: str, newest_bytes: int | None = None, disk: Disk | None = None
    ) -> None:
        self.name = name
        self._objects = objects
        self._disk = disk = disk or Disk()
        self._target = StreamFolder(root, name)
        staging = archive_notes.restoring(root)
        if (samples := _ArchivedLog.find(objects, StreamFolder(staging, name), disk)) is None:
            raise RefusedError(f"there is no stream {name} in {objects.url}")
        self.staging = samples.folder.path
        self.identity = samples.newest.header.identity
        self.end = samples.newest.map.end
        self.finished = samples.newest.header.finished
        self.is_partial = samples.choose(newest_bytes)
        """Whether older samples stay in the archive alone."""
        annotations = _ArchivedLog.find(objects, StreamFolder(staging, annotations_of(name)), disk)
        if annotations is not None and annotations.newest.header.identity != annotation.identity_for(self.identity):
            raise annotation.foreign(f"{objects.url}/{annotations_of(name)}")
        self._logs = [samples] if annotations is None else [samples, annotations]
        self._unbegun = {} if annotations else files_in(objects, f"{objects.url}/{annotations_of(name)}")

    @property
    def size(self) -> int:
        """What `run` tells its `progress` in all."""
        return sum(log.files[first, SEALED].size for log in self._logs for first in log.shards)

    @property
    def room(self) -> int:
        """The bytes of the disk that are still needed."""
        return sum(log.size_of(first) for log in self._logs for first in log.shards if not log.has_fetched(first))

    def run(self, progress: Callable[[int], object] = lambda size: None, *, keep_damaged: bool = False) -> Restored:
        """`progress` is called on several threads. The caller keeps other restores out of the root."""
        results = [log.assemble(progress, keep_damaged) for log in self._logs]
        positions.download(self._objects, self._logs[0].folder, self._disk)
        for log in self._logs:
            newest = log.newest
            self._note(newest.header.identity, newest.map.end, log.files, newest.map.first)
        if self._unbegun:
            self._note(annotation.identity_for(self.identity), 0, self._unbegun, -1)
        self._publish()
        results[0].damaged = [problem for result in results for problem in result.damaged]
        return results[0]

    def _note(self, identity: bytes, end: int, files: dict[tuple[int, str], Entry], newest: int) -> None:
        """The objects past the newest journal are those of an upload that the lost host had begun."""
        leftovers = {entry.name: archive_notes.version_of(entry) for key, entry in files.items() if key[0] > newest}
        progress = archive_notes.Progress(self._objects.url, identity.hex(), end, leftovers)
        archive_notes.note_progress(self._target, progress, self._disk)

    def _publish(self) -> None:
        target = self._target
        if target.path.is_dir() and os.listdir(target.path) == [target.lock.name]:  # a writer came, and stored nothing
            lock = Lock(target.lock, f"stream {target.path}", "Stop it, and run the restore again")
            self._disk.unlink(target.lock)
            lock.release()
        try:
            self._disk.rename(self.staging, target.path)  # it replaces no folder that has anything in it
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
            raise RefusedError(f"{target.path} is in the way. Move it, and run the restore again") from None
        self._disk.sync_folder(target.root)
        self._disk.sync_folder(self.staging.parent)


class _ArchivedLog:
    """The samples of a stream, or its annotations. `shards` are the first offsets of those to download."""

    def __init__(self, objects: Bucket, files: dict[tuple[int, str], Entry], folder: StreamFolder, disk: Disk) -> None:
        self._objects = objects
        self._disk = disk
        self.files = files
        self.folder = folder
        firsts = sorted(first for first, suffix in files if suffix == JOURNAL)
        self.shards = [first for first in firsts if (first, SEALED) in files]
        entry = files[firsts[-1], JOURNAL]
        try:
            self.newest = download.whole_journal(entry.url, firsts[-1], objects.read(entry))
        except CorruptionError as error:
            raise CorruptionError(f"{error}. Move it away, and the stream is restored up to that shard") from None

    @classmethod
    def find(cls, objects: Bucket, folder: StreamFolder, disk: Disk) -> _ArchivedLog | None:
        files = files_in(objects, f"{objects.url}/{folder.name}")
        return cls(objects, files, folder, disk) if any(suffix == JOURNAL for _, suffix in files) else None

    def choose(self, most_bytes: int | None) -> bool:
        """Keeps only the newest shards. True if it has left out any that the stream would have kept."""
        if holds_weights(self.newest.schema) and self.newest.header.keep:
            self.shards = self.shards[-self.newest.header.keep :]
        size = 0
        for count, first in enumerate(reversed(self.shards)):
            size += self.size_of(first)
            if count and most_bytes is not None and size > most_bytes:
                self.shards = self.shards[-count:]
                return True
        return False

    def size_of(self, first: int) -> int:
        return sum(self.files[first, suffix].size for suffix in _SUFFIXES if (first, suffix) in self.files)

    def has_fetched(self, first: int) -> bool:
        """A shard that has its final name and an index was checked."""
        return all(self.folder.file(first, suffix).exists() for suffix in (JOURNAL, INDEX, SEALED))

    def assemble(self, progress: Callable[[int], object], keep_damaged: bool) -> Restored:
        folder = self.folder
        self._disk.make_folder(folder.path)
        kept = {(first, suffix) for first in self.shards if self.has_fetched(first) for suffix in _SUFFIXES}
        for name in os.listdir(folder.path):  # an earlier run may have chosen other shards
            if name[0].isdigit() and parse_file_name(name) not in kept:
                self._disk.unlink(folder.path / name)
        outcomes = self._fetch_all(progress, keep_damaged)
        end = self.newest.map.end
        first = min(self.shards, default=end) if "/" not in folder.name else 0  # annotations always begin at 0
        result = Restored(first, end, damaged=[problem for _, problem in outcomes if problem])
        before = None
        reached: int | None = first  # None after a damaged journal, which repair stretches to the next shard
        for start, (stop, _) in zip([*self.shards, end], [*outcomes, (end, "")], strict=True):
            if reached is not None and reached > start:
                raise CorruptionError(f"{self._objects.url}/{folder.name}: shard {before} overlaps the one after it")
            if reached is not None and reached < start:
                self._write_gap(before, reached, start)
                result.gaps.append((reached, start))
            before = start
            reached = stop
        self._disk.replace(folder.file(end, JOURNAL), [journal.opening(self.newest.schema, self._next_header())])
        return result

    def _next_header(self) -> pb.Header:
        return self.newest.successor() if self.newest.complete else self.newest.header

    def _fetch_all(self, progress: Callable[[int], object], keep_damaged: bool) -> list[tuple[int | None, str]]:
        given_up = threading.Event()

        def advance(size: int) -> None:
            if given_up.is_set():
                raise CancelledError
            progress(size)

        with ThreadPoolExecutor(_SHARDS_AT_ONCE, "tfstream-restore") as pool:
            try:
                return list(pool.map(lambda first: self._fetch(first, advance, keep_damaged), self.shards))
            finally:
                given_up.set()

    def _fetch(self, first: int, progress: Callable[[int], object], keep_damaged: bool) -> tuple[int | None, str]:
        """Returns the shard's end, unless its journal is damaged, and what is damaged."""
        folder = self.folder
        listed, records = self.files[first, JOURNAL], self.files[first, SEALED]
        data = self._objects.read(listed)
        is_fetched = self.has_fetched(first) and folder.file(first, JOURNAL).read_bytes() == data
        if is_fetched:
            progress(records.size)
        else:
            for suffix in (SEALED, INDEX, COLUMNS):
                self._disk.unlink(folder.file(first, suffix))
            self._disk.replace(folder.file(first, JOURNAL), [data])
            download.download(self._objects, records, folder, first, self._disk, progress)
        end = None
        try:
            found = download.whole_journal(listed.url, first, data)
            if found.header.identity != self.newest.header.identity:
                raise found.damage("it belongs to another stream", 0)
            end = found.map.end
            if not is_fetched:
                download.check_and_seal(records, folder, found, self._disk)
        except CorruptionError as error:
            if not keep_damaged:
                cure = "Add --keep-damaged to copy it as it is, and then run tfstream repair"
                raise CorruptionError(f"{error}. {cure}") from None
            with contextlib.suppress(FileNotFoundError):
                self._disk.rename(folder.file(first, OPEN), folder.file(first, SEALED))
            return end, str(error)
        return end, ""

    def _write_gap(self, before: int | None, start: int, stop: int) -> None:
        """In a root, a hole between two journals is damage. So it becomes a shard that has lost every record."""
        if before is None:
            schema = self.newest.schema
            header = pb.Header(identity=self.newest.header.identity, first=start)
        else:
            earlier = shard_files.replay_journal(self.folder, before)[0]
            schema = earlier.schema
            header = earlier.successor()
        opening = journal.opening(schema, header)
        gap = Journal("the journal of a gap", opening)
        runs = journal.runs_of([0], [stop - start])
        entry = pb.Entry(commit=pb.Commit(first=start, time=gap.latest, term=UNKNOWN, runs=runs))
        commit = framing.frame(entry.SerializeToString())
        gap.apply(entry, len(commit))
        summary = framing.frame(gap.summary().SerializeToString())
        self._disk.replace(self.folder.file(start, JOURNAL), [opening, commit, summary])
