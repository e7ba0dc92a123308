"""Copies one stream's sealed shards to an archive, oldest first. It has no thread and no timer.

No shard in the archive is ever changed, and nothing local is relied on: after a crash, the archive's listing says
what is left to do. A shard's journal goes last, and marks the shard as whole.

Retention does not wait for the upload of weights. So of those only the newest shard is sent, and holes are normal.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from tfstream.errors import CorruptionError, ExpiredError, StorageError, Timeout
from tfstream.limits import MIB
from tfstream.objects.backend import Content
from tfstream.objects.bucket import Bucket, Bytes
from tfstream.store.archive import claims, outgoing, positions
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.archive.outgoing import FileContent, SealedShard, size_of
from tfstream.store.format import shard_files
from tfstream.store.format.layout import COLUMNS, INDEX, JOURNAL, SEALED, StreamFolder, file_name
from tfstream.store.fs import archive_notes
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import holds_weights
from tfstream.store.state import StreamState
from tfstream.text import logger
from tfstream.tfrecord.io.storage import LocalFile

log = logger("tfstream.archive")


class Conflict(StorageError):
    """The archive has something else where this stream belongs. The daemon logs each class of error once."""


class Upload:
    """One thread may call `notice` while another calls `step`."""

    def __init__(self, folder: StreamFolder, objects: Bucket) -> None:
        self._folder = folder
        self._objects = objects
        self._waiting: deque[SealedShard] = deque()
        self._surveyed = self._finished = False
        self._identity = b""
        self._clearing: Iterator[int] | None = None  # while a removed stream of this name is being moved aside
        self._stuck: set[str] = set()  # the leftovers that have been copied aside, but cannot be deleted
        self._positions: dict[str, str] = {}  # as they were last uploaded
        self.positions_due = False
        """Any thread may set it, to have the named readers' positions uploaded once the backlog is."""
        self.claimed = False
        """Whether the folder in the archive is known to be this stream's."""
        self.is_shut_out = False
        """Whether it is known to be another stream's, which stays there."""
        self.archive = ArchiveSource(objects, folder.name, shared=True)
        """Has seen every shard below `end`."""
        self.noticed = 0
        """Every sealed shard below this offset is in the archive or in the backlog."""
        self.end = 0
        """Every local shard below this offset is in the archive. It falls if the archive loses some."""

    @property
    def backlog(self) -> tuple[int, int]:
        """The sealed shards that are not known to be in the archive, and their bytes."""
        waiting = list(self._waiting)
        return len(waiting), sum(shard.size for shard in waiting)

    def notice(self, sealed_end: int, *, newest_only: bool = False) -> None:
        """Takes note of the shards below `sealed_end`; for weights, of the `newest_only`. It reads only the disk."""
        if not self.noticed < sealed_end:
            return
        try:
            is_next = shard_files.read_summary(self._folder, self.noticed).end == sealed_end
        except (OSError, CorruptionError):
            is_next = False
        firsts = [self.noticed] if is_next else self._folder.scan()[JOURNAL]
        shards = outgoing.measured(self._folder, firsts, self.noticed, sealed_end)
        if newest_only and shards:
            self._waiting = deque(shards[-1:])  # a step that is under way keeps the old queue
        else:
            self._waiting.extend(shards)
        self.noticed = sealed_end

    def survey_again(self) -> None:
        """Has the next step look for shards that the archive has lost. Not to be called during a step."""
        self._surveyed = False

    def has_work(self, state: StreamState) -> bool:
        return not self._surveyed or bool(self._waiting) or self._may_finish(state) or self.positions_due

    def step(self, state: StreamState) -> None:
        """Does the next piece of work. After an error it can be called again, and then looks at the archive anew."""
        surveyed = self._surveyed
        self._surveyed = False  # until this step has succeeded
        self._identity = state.identity
        before = self.end
        if not surveyed:
            if self._clear_name():
                return
            self._survey(state)
        elif (waiting := self._waiting) and waiting[0].end <= state.first:
            self.end = waiting.popleft().end  # a trim has deleted it, as it was told to
        elif waiting:
            self.archive.relist()  # fails if the archive has lost its newest shard
            try:
                if not self._is_hole(waiting[0]) and not self._is_there(waiting[0]):
                    self._send(waiting[0])
            except (CorruptionError, FileNotFoundError):
                if not holds_weights(state.schema) or size_of(self._folder, waiting[0].first, JOURNAL):
                    raise
            self.end = waiting.popleft().end
            self.positions_due = True
        elif self._may_finish(state):
            self.archive.relist()
            self._refuse_overlap(state.end, 1 << 63)
            if self.archive.listing.has(state.end, SEALED):
                raise self._diverged(state.end)
            with self._opened(state.end, JOURNAL) as file:
                self._refuse_successor(state.end)
                self._create(state.end, JOURNAL, FileContent(file))
            self._finished = True
        elif self.positions_due:
            self._send_positions()
        self._surveyed = True
        if self.end != before or not surveyed:  # a survey may have found less than an earlier daemon noted
            self._note_progress()

    def _note_progress(self) -> None:
        known = archive_notes.progress_of(self._folder, self._identity)
        now = archive_notes.Progress(self._objects.url, self._identity.hex(), 0 if self.is_shut_out else self.end)
        if known is not None and known.url == now.url:
            now = replace(now, leftovers=known.leftovers if self._stuck else {})
        if now != known:
            with contextlib.suppress(OSError):  # on a full disk, uploads are what frees it
                archive_notes.note_progress(self._folder, now, Disk())

    def _send_positions(self) -> None:
        """A store that refuses them must not hold up the shards."""
        self.positions_due = False
        if (now := positions.of_root(self._folder)) == self._positions:
            return
        try:
            positions.upload(self._objects, self._folder.name, now)
        except Timeout:
            self.positions_due = True
            raise
        except StorageError as error:
            log.warning("%s: the positions of its named readers are not archived: %s", self._folder.name, error)
        self._positions = now

    def _clear_name(self) -> bool:
        """If a stream that was removed from this root still has the name, takes a step to move it aside."""
        clearing = self._clearing
        self._clearing = None  # after an error, it begins again
        root, name = self._folder.root, self._folder.name
        if clearing is None and not self.claimed and archive_notes.has_removals(root):
            holder = claims.holder(self._objects, name)
            if holder and holder != self._identity and archive_notes.removal_note(root, holder).exists():
                aside = claims.aside_name(name, holder)
                log.info("%s: moving the removed stream of this name to %s/%s", name, self._objects.url, aside)
                clearing = claims.set_aside(self._objects, name, holder)
        if clearing is not None and next(clearing, 0):
            self._clearing = clearing
        return self._clearing is not None

    def _may_finish(self, state: StreamState) -> bool:
        return state.finished and not self._finished and self.noticed >= state.end and not self._waiting

    def _survey(self, ours: StreamState) -> None:
        """Claims the stream's folder in the archive, and brings the backlog into line with what is there."""
        self._refuse_own_folder()
        identity = ours.identity
        archive = ArchiveSource(self._objects, self._folder.name, shared=True)
        state = archive.refresh()
        self.archive = archive
        try:
            if state is not None and state.identity != identity:
                raise FileExistsError
            claims.claim(self._objects, self._folder.name, identity)
        except FileExistsError:
            self.claimed = False
            self.is_shut_out = True
            self._note_progress()
            raise self._conflict("another stream of this name") from None
        self.claimed = True
        self.is_shut_out = False
        self._objects.sweep(archive.listing.url)
        noted = archive_notes.progress_of(self._folder, identity)
        if noted is not None and noted.url == self._objects.url and noted.leftovers:
            self._stuck = claims.abandon(self._objects, self._folder.name, noted.leftovers)
            archive.relist(whole=True)
        self._finished = self._finished and state is not None and state.finished
        archived = state.end if state else 0
        if holds_weights(ours.schema):
            if not (waiting := self._waiting) and archived < self.end:
                waiting.extend(outgoing.measured(self._folder, self._folder.scan()[JOURNAL], 0, self.end)[-1:])
            return
        self._requeue_lost(archived)
        # A copied or restored root diverges from some offset on. So if the last listed shard is ours, all are.
        common = list(itertools.takewhile(self._is_listed, list(self._waiting)))
        if common and self._has_our_commits(common[-1]):
            for _ in common:
                self.end = self._waiting.popleft().end

    def _refuse_own_folder(self) -> None:
        """There, every shard would seem to be archived, and retention would delete its only copy."""
        url = self.archive.listing.url
        with contextlib.suppress(OSError):
            if url.startswith("file://") and self._folder.path.samefile(url.removeprefix("file://")):
                raise StorageError(f"{url} is the stream's own folder. Set archive.url to a place outside the root")

    def _requeue_lost(self, archived: int) -> None:
        """If the archive lacks something that was sent to it, all local shards are looked at again."""
        listing = self.archive.listing
        firsts = self._folder.scan()[JOURNAL]
        missing = (first for first in firsts if not listing.has(first, JOURNAL, SEALED))
        lost = min(archived, next((first for first in missing if size_of(self._folder, first, SEALED)), archived))
        if lost < self.end:
            log.warning("%s has lost offsets from %d on. Those still here go again", listing.url, lost)
            self._waiting.extendleft(reversed(outgoing.measured(self._folder, firsts, 0, self.end)))
            self.end = 0
            self._finished = False
        # Retention may have deleted some of them before it learnt of the loss.
        while self._waiting and self._waiting[0].first < min(firsts, default=0):
            self._waiting.popleft()

    def _is_listed(self, shard: SealedShard) -> bool:
        listing = self.archive.listing
        size = size_of(self._folder, shard.first, SEALED)
        return listing.has(shard.first, JOURNAL, SEALED) and listing.entry(shard.first, SEALED).size == size

    def _has_our_commits(self, shard: SealedShard) -> bool:
        """Whether a listed shard was made by the same commits as ours."""
        ours = shard_files.read_summary(self._folder, shard.first)
        return any(
            (found.first, found.count, found.lost, found.started, found.ended)
            == (ours.first, ours.end - ours.first, ours.lost, ours.started, ours.ended)
            for found in self.archive.shards(shard.first, 1)
        )

    def _is_hole(self, shard: SealedShard) -> bool:
        """Whether the shard has no record, and the archive shows that as a gap as it is."""
        listing = self.archive.listing
        is_passed = listing.has(shard.first, JOURNAL) or listing.following(shard.first) is not None
        if not is_passed or size_of(self._folder, shard.first, SEALED):
            return False
        return not shard_files.read_summary(self._folder, shard.first).size

    def _is_there(self, shard: SealedShard) -> bool:
        if not self.archive.listing.has(shard.first, JOURNAL, SEALED):
            return False
        if not (self._is_listed(shard) and self._has_our_commits(shard)) and not self._has_our_records(shard):
            raise self._diverged(shard.first)
        return True

    def _has_our_records(self, shard: SealedShard) -> bool:
        """Compares the bytes, since a repair leaves fewer records than the archive has, or other commit times."""
        ours = shard_files.read_summary(self._folder, shard.first)
        start = shard.first
        if [(found.first, found.count) for found in self.archive.shards(start, 1)] != [(start, ours.end - start)]:
            return False
        while start < ours.end:
            position, sizes = ours.span(start, ours.end, MIB)
            if not len(sizes):
                start = next(high for _, high in ours.gaps() if high > start)
                continue
            try:
                theirs = self.archive.read(start, start + len(sizes))
            except ExpiredError:
                return False
            with open(self._folder.file(shard.first, SEALED), "rb") as file:
                if LocalFile(file).read_at(position, len(theirs.data)) != theirs.data.tobytes():
                    return False
            start += len(theirs)
        return True

    def _send(self, shard: SealedShard) -> None:
        shard_map = outgoing.checked(self._folder, shard.first)
        columns = outgoing.columns(self._folder, shard_map)
        self._refuse_overlap(shard.first, shard_map.end)
        suffixes = (INDEX, SEALED, JOURNAL) if shard_map.size else (JOURNAL,)
        listing = self.archive.listing
        with contextlib.ExitStack() as stack:
            # All are opened first, so that the upload of weights can outlast their deletion.
            files = {suffix: stack.enter_context(self._opened(shard.first, suffix)) for suffix in suffixes}
            self._refuse_successor(shard.first)
            # Beside another host's journal, our records would become visible as its shard.
            for suffix, file in files.items():
                if listing.has(shard.first, suffix):
                    self._compare(shard.first, suffix, file)
            # The column file is not compared: readers pass over one that is not their shard's.
            if columns is not None and not listing.has(shard.first, COLUMNS):
                self._create(shard.first, COLUMNS, Bytes(columns))
            elif columns is not None and file_name(shard.first, COLUMNS) in self._stuck:
                self._objects.replace(listing.file(shard.first, COLUMNS), columns)
            for suffix, file in files.items():
                if not listing.has(shard.first, suffix):
                    content = outgoing.journal_content(files) if suffix == JOURNAL else FileContent(file)
                    self._create(shard.first, suffix, content)
        self.archive.relist(whole=listing.following(shard.first) is not None)
        if not listing.has(shard.first, *suffixes):
            raise StorageError(f"the store took {listing.file(shard.first, JOURNAL)}, but does not list it")

    def _refuse_successor(self, first: int) -> None:
        """Call after opening files: the stream may have been removed meanwhile, and another begun in its folder."""
        if shard_files.open_journal(self._folder, first).header.identity != self._identity:
            raise StorageError(f"{self._folder.path} was replaced by another stream")

    def _refuse_overlap(self, first: int, end: int) -> None:
        firsts = self.archive.listing.firsts
        place = bisect.bisect_left(firsts, first)
        before = self.archive.shards(firsts[place - 1], 1) if place else []
        reaches_in = before and before[0].first < first < before[0].first + before[0].count
        if reaches_in or (self.archive.listing.following(first) or end) < end:
            raise self._diverged(first)

    def _opened(self, first: int, suffix: str) -> BinaryIO:
        return open(self._folder.file(first, suffix), "rb", buffering=0)

    def _compare(self, first: int, suffix: str, file: BinaryIO) -> None:
        """Refuses an object that is not our file, unless it is one that the store kept of an interrupted upload."""
        listing = self.archive.listing
        entry = listing.entry(first, suffix)
        # The index was compared first. Beside our index and no journal, the start of our records is our own upload.
        unfinished = suffix == SEALED and listing.has(first, INDEX) and not listing.has(first, JOURNAL)
        content = FileContent(file)
        abandoned = entry.name in self._stuck and not listing.has(first, JOURNAL)
        if abandoned or (unfinished and entry.size < content.size and self._objects.holds_start(entry, content)):
            self._objects.replace(entry.url, content)
        elif not self._objects.holds(entry, content):
            raise self._conflict(f"a different {entry.name}")

    def _create(self, first: int, suffix: str, content: Content) -> None:
        url = self.archive.listing.file(first, suffix)
        try:
            self._objects.create(url, content)
        except FileExistsError:
            raise self._conflict(f"a different {url.rpartition('/')[2]}") from None

    def _diverged(self, offset: int) -> StorageError:
        return self._conflict(f"other samples from offset {offset} on. Was this root restored or copied?")

    def _conflict(self, what: str) -> StorageError:
        return Conflict(
            f"{self.archive.listing.url} holds {what}{'' if what.endswith('?') else '.'} It is left as it is. "
            "Give each host an archive.url of its own, or move those objects away"
        )
