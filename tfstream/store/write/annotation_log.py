"""Appends to a stream's annotations, which any number of processes write in turns. It has no thread and no timer.

A turn is one commit under the folder's lock. It ends with a note, in the lock's file, of how it left the newest journal
and shard. If that note still holds, the next turn goes on from there. After a kill, a failed write, a repair, a copy
or a reboot it does not hold, and the turn begins with recovery. So the note itself need not be durable.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfstream.errors import Busy, CorruptionError
from tfstream.limits import KIB, MIB
from tfstream.schema.packer import Packer
from tfstream.store.format import annotation, journal
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import JOURNAL, OPEN, StreamFolder, annotations_of, storage_error
from tfstream.store.format.producer_table import ProducerKey
from tfstream.store.fs import clock, lock
from tfstream.store.fs.disk import Disk
from tfstream.store.write.housekeeping import sealing
from tfstream.store.write.shard_writer import Piece, ShardWriter
from tfstream.tfrecord.codec.encoder import Encoder

_SHARD_BYTES = 4 * MIB
_ENTRY_BYTES = 64 * KIB  # of one journal: about a thousand commits, which each new process has to go through
_NOTE_BYTES = 256


@dataclass(frozen=True)
class Origin:
    """Whose annotations these are, so that a repeat is stored once. See `Annotate` in wire/messages.proto."""

    key: ProducerKey
    number: int
    seen: int = 0
    mark: bytes = b""


class AnnotationLog:
    """Threads may share it, since its state changes only in a turn. `Busy` means that none came in `seconds`."""

    def __init__(self, stream: StreamFolder, identity: bytes, disk: Disk, seconds: float) -> None:
        """`identity` is the stream's."""
        self.folder = StreamFolder(stream.root, annotations_of(stream.name))
        self._identity = annotation.identity_for(identity)
        self._disk = disk
        self._seconds = seconds
        self._packer = Packer(annotation.SCHEMA)
        self._encoder = Encoder(annotation.SCHEMA)
        self._known: tuple[Journal, bytes] | None = None  # the newest journal after the last turn, and its bytes

    def append(self, annotations: Sequence[tuple[int, str]]) -> None:
        """Stores episodes' ids with their values, as `annotation.dumps` gives them. They are durable on return."""
        with self._turn() as writer:
            self._commit(writer, annotations)

    def append_once(self, annotations: Sequence[tuple[int, str]], origin: Origin) -> tuple[int, bytes]:
        """As `append`, without those that are stored already. Returns the origin's next number, and its last mark."""
        key = origin.key
        is_forwarder = key[1]
        with self._turn() as writer:
            table = writer.journal.producers
            expected = table.number(key, confirmed=0, sent=origin.number + (not is_forwarder), seen=origin.seen)
            # A forwarder leaves no holes, and vouches only for what follows the last mark. Others skip what timed out.
            if annotations and (origin.number == expected or (origin.number > expected and not is_forwarder)):
                self._commit(writer, annotations, origin)
                expected = origin.number + len(annotations)
            return expected, writer.journal.producers.marks.get(key, b"")

    def seal(self) -> int:
        """Seals the open shard, so that it can be archived. Returns the count of annotations, which are all sealed."""
        with self._turn() as writer:
            writer.rotate()
            return writer.journal.map.end

    def _commit(
        self, writer: ShardWriter, annotations: Sequence[tuple[int, str]], origin: Origin | None = None
    ) -> None:
        rows = [self._packer.row({"episode_id": episode, "values": values}) for episode, values in annotations]
        records = self._encoder.encode(self._packer.layout.collect(rows))
        piece = Piece(records, [])
        if origin is not None:
            marks = {(origin.key, origin.number + len(rows)): origin.mark}
            piece = Piece(records, [(origin.key, origin.number, len(rows))], marks=marks)
        if writer.journal.size - writer.journal.header.ByteSize() > _ENTRY_BYTES:
            writer.rotate()
        writer.append([piece], _SHARD_BYTES)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[ShardWriter]:
        folder = self.folder
        try:
            if not folder.path.is_dir():
                self._disk.mkdir(folder.path, inherit=True)
            with lock.turn(folder.lock, self._seconds) as fd:
                complete: list[int] = []
                resumed = self._resumed(os.pread(fd, _NOTE_BYTES, 0))
                with contextlib.closing(ShardWriter(folder, self._disk, complete.append, resumed=resumed)) as writer:
                    if resumed is None:
                        self._disk.sync_folder(folder.path.parent)
                    if not writer.exists:
                        writer.set_schema(annotation.SCHEMA, self._identity)
                    if writer.journal.header.identity != self._identity:
                        raise annotation.foreign(folder.path)
                    yield writer
                for first in complete:
                    sealing.seal(folder, first, self._disk)
                first = writer.journal.map.first
                with contextlib.suppress(OSError):  # the commit stands, and the next turn recovers
                    self._known = writer.journal, folder.file(first, JOURNAL).read_bytes()
                    os.pwrite(fd, self._note(first), 0)
        except BlockingIOError:
            raise Busy(f"another process to release {folder.lock}", "storage") from None
        except OSError as error:
            raise storage_error(f"cannot write the annotations in {folder.path}", error) from None

    def _note(self, first: int) -> bytes:
        """Describes the files of the shard at `first`. Any write or copy changes a file's `st_ctime_ns`."""
        statuses = []
        for suffix in (JOURNAL, OPEN):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self.folder.file_path(first, suffix))
                statuses.append((status.st_ino, status.st_size, status.st_ctime_ns))
        digest = hashlib.blake2b(repr((clock.BOOT, statuses)).encode(), digest_size=16)
        return f"{first} {digest.hexdigest()}".encode().ljust(_NOTE_BYTES)

    def _resumed(self, note: bytes) -> Journal | None:
        """The newest journal, if the last turn's note still holds."""
        known = self._known
        self._known = None  # a turn that fails leaves it half changed
        first = note.partition(b" ")[0]
        if not first.isdigit() or note != self._note(int(first)):
            return None
        path = self.folder.file(int(first), JOURNAL)
        data = path.read_bytes()
        try:
            if known is not None and data.startswith(known[1]):
                newest = known[0]
                newest.feed(data[newest.size :])
            else:
                newest = journal.replay(str(path), int(first), data)
        except CorruptionError:
            return None  # recovery reports it
        return newest if newest.size == len(data) else None
