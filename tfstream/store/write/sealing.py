"""Gives a complete shard its index and its final name. After a crash, sealing is simply repeated."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfstream.store.format import shard_files
from tfstream.store.format.layout import INDEX, OPEN, SEALED, StreamFolder
from tfstream.store.format.record_map import RecordMap
from tfstream.store.fs.disk import Disk
from tfstream.tfrecord.index import index_text

_LINES = 1 << 16


def seal(folder: StreamFolder, first: int, disk: Disk) -> int:
    """Returns the shard's end. The index is durable before the rename, so a sealed shard always has one."""
    summary = shard_files.read_summary(folder, first)
    if folder.file(first, OPEN).exists():
        disk.replace(folder.file(first, INDEX), index_of(summary))
        disk.rename(folder.file(first, OPEN), folder.file(first, SEALED))
    disk.sync_folder(folder.path)
    return summary.end


def index_of(shard_map: RecordMap) -> Iterator[bytes]:
    """The text of a shard's index, in parts."""
    for start in range(shard_map.first, shard_map.end, _LINES):
        positions, sizes = shard_map.locate(np.arange(start, min(start + _LINES, shard_map.end)))
        if sizes.any():
            yield index_text(sizes[sizes > 0], int(positions[0]))
