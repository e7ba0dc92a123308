"""Mends a TFRecord file that belongs to no stream: every whole record is kept, and so is the original."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from tfstream.errors import CorruptionError
from tfstream.schema.rows import Buffer
from tfstream.store.fs.disk import Disk
from tfstream.store.repair.repair_stream import keep_original
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.index import write_index
from tfstream.tfrecord.io import compression, salvage, scan


def whole_records(path: str) -> Iterator[tuple[Buffer, int]]:
    """Pieces of framed records, each with its count. Compressed data cannot be read past its first damage."""
    data = salvage.mapped(path)
    if compression.detect(bytes(data[: framing.HEAD.size])):
        with contextlib.suppress(CorruptionError):
            yield from ((records.data.data, len(records)) for records in scan.checked_blocks(path))
        return
    for whole, group in itertools.groupby(salvage.stretches(data), lambda stretch: stretch.whole):
        while whole and (run := list(itertools.islice(group, 4096))):
            yield data[run[0].position : run[-1].position + run[-1].size], len(run)


def rewrite(path: str) -> Path:
    """Replaces the file by its whole records. Returns where the original is."""
    file, disk = Path(path).resolve(), Disk()
    # The name begins with a dot, so that reading the folder, or a glob, passes it over.
    names = (file.with_name(f".{file.name}.damaged{number or ''}") for number in itertools.count())
    kept = next(name for name in names if not name.exists())
    before = file.stat()
    keep_original(file, kept, disk)
    disk.replace(file, _content(path))
    with contextlib.suppress(PermissionError):
        file.chmod(before.st_mode & 0o777)
        os.chown(file, before.st_uid, before.st_gid)
    reindex(path)
    return kept


def reindex(path: str) -> None:
    if (index := paths.index_beside(path)) is not None:
        write_index(path, index)


def _content(path: str) -> Iterator[Buffer]:
    packed = compression.detect(bytes(salvage.mapped(path)[: framing.HEAD.size]))
    deflater = compression.deflater(packed) if packed else None
    for piece, _ in whole_records(path):
        yield deflater.compress(piece) if deflater else piece
    if deflater:
        yield deflater.flush()
