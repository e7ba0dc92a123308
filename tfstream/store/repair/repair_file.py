"""Mends a TFRecord file that belongs to no stream: every whole record is kept, and so is the original."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from tfstream import atomic
from tfstream.errors import CorruptionError, StorageError
from tfstream.schema.rows import Buffer
from tfstream.store.fs.disk import Disk
from tfstream.store.repair.repair_stream import keep_original
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.index import write_index
from tfstream.tfrecord.io import compression, salvage, scan


def whole_records(path: str) -> Iterator[tuple[Buffer, int]]:
    """Pieces of framed records, each with its count. Compressed data cannot be read past its first damage."""
    if _compression_of(path):
        try:
            yield from ((records.data.data, len(records)) for records in scan.checked_blocks(path))
        except (CorruptionError, StorageError) as error:
            if isinstance(error, StorageError) and not salvage.is_unreadable(error.__cause__):
                raise
        return
    data = salvage.content(path)
    for whole, group in itertools.groupby(salvage.stretches(data), lambda stretch: stretch.whole):
        while whole and (run := list(itertools.islice(group, 4096))):
            yield data[run[0].position : run[-1].position + run[-1].size], len(run)


def rewrite(path: str) -> None:
    """Replaces the file by its whole records, with the same compression, mode and owner."""
    file = Path(path).resolve()
    before = file.stat()
    # The name begins with a dot, so that readers of the folder and globs skip it.
    names = (file.with_name(f".{file.name}.damaged{number or ''}") for number in itertools.count())
    keep_original(file, next(name for name in names if not name.exists()), Disk())
    atomic.write_file(file, _content(path), mode=before.st_mode & 0o777)
    with contextlib.suppress(PermissionError):  # a member of the group may set the group, and only root the owner
        os.lchown(file, -1, before.st_gid)
        os.lchown(file, before.st_uid, -1)
    reindex(path)


def reindex(path: str) -> None:
    if (index := paths.index_beside(path)) is not None:
        write_index(path, index)


def _compression_of(path: str) -> str | None:
    return compression.detect(salvage.read_around(path, 0, framing.HEAD.size)[0])


def _content(path: str) -> Iterator[Buffer]:
    kind = _compression_of(path)
    deflater = compression.deflater(kind) if kind else None
    for piece, _ in whole_records(path):
        yield deflater.compress(piece) if deflater else piece
    if deflater:
        yield deflater.flush()
