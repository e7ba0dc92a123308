"""The root's side of an upload: measures and checks sealed shards, and reads their files. It asks no archive."""

from __future__ import annotations

import errno
import itertools
import os
from collections import deque
from dataclasses import dataclass
from typing import BinaryIO

from tfstream.errors import CorruptionError, Error
from tfstream.limits import MIB
from tfstream.objects.backend import Content
from tfstream.objects.bucket import Bytes
from tfstream.store.format import shard_files
from tfstream.store.format.journal import ShardSummary
from tfstream.store.format.layout import INDEX, JOURNAL, SEALED, StreamFolder
from tfstream.store.write.housekeeping import sealing
from tfstream.text import logger
from tfstream.tfrecord.codec.framing import HEAD
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.storage import LocalFile

log = logger("tfstream.archive")


@dataclass(frozen=True)
class SealedShard:
    first: int
    end: int
    size: int  # with its index and journal


def measured(folder: StreamFolder, firsts: list[int], start: int, stop: int) -> list[SealedShard]:
    """Those of the shards `firsts` that begin from `start` on. The last one ends at `stop`."""
    edges = [*(first for first in firsts if start <= first < stop), stop]
    return [
        SealedShard(first, end, sum(size_of(folder, first, suffix) for suffix in (SEALED, INDEX, JOURNAL)))
        for first, end in itertools.pairwise(edges)
    ]


def size_of(folder: StreamFolder, first: int, suffix: str) -> int:
    try:
        return folder.file(first, suffix).stat().st_size
    except FileNotFoundError:
        return 0


def columns(folder: StreamFolder, summary: ShardSummary) -> bytes | None:
    """The shard's column file. Readers can do without, so it must not hold up the upload, and with it retention."""
    try:
        return shard_files.sound_columns(folder, summary) or sealing.columns_of(folder, summary)
    except (OSError, Error) as error:
        log.warning("%s: shard %d is archived with no column file: %s", folder.name, summary.first, error)
        return None


def checked(folder: StreamFolder, first: int) -> ShardSummary:
    """Damage must not reach the archive, where nothing is replaced."""
    try:
        shard_map = shard_files.read_summary(folder, first)
        deque(scan.checked_blocks(str(folder.file(first, JOURNAL))), maxlen=0)
        if shard_map.size:
            shard_files.check_records(folder, shard_map)
            if folder.file(first, SEALED).stat().st_size != shard_map.size:
                raise CorruptionError(f"{folder.file(first, SEALED)} goes on past its last record")
            with open(folder.file(first, INDEX), "rb") as index:
                if any(index.read(len(text)) != text for text in sealing.index_of(shard_map)) or index.read(1):
                    raise CorruptionError(f"{index.name} does not match its journal")
    except (CorruptionError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.EIO):
            raise
        raise CorruptionError(f"{error}. Run: tfstream repair {folder.path}") from None
    return shard_map


def journal_content(files: dict[str, BinaryIO]) -> Content:
    """A shard's journal, which makes the shard visible. Raises if a file was deleted and then zeroed: see `reclaim`."""
    journal = files[JOURNAL]
    content = FileContent(journal)
    # Only weights are deleted before their upload, and their journals are small.
    kept = Bytes(content.read_at(0, content.size)) if content.size <= MIB else None
    if not all(any(os.pread(file.fileno(), HEAD.size, 0)) for file in files.values()):
        raise FileNotFoundError(errno.ENOENT, "its shard was deleted during the upload", journal.name)
    return kept or content


class FileContent(LocalFile):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        status = os.fstat(file.fileno())
        self.path = str(file.name) if status.st_nlink else f"/proc/self/fd/{file.fileno()}"
        self.size = status.st_size

    def __del__(self) -> None:
        """Leaves the file to the one who opened it."""
