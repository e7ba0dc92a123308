"""The store's answer to `tfrecord.stream_folder`: how far a stream's unsealed shards are committed."""

from __future__ import annotations

import contextlib
from pathlib import Path

from tfstream.errors import StorageError
from tfstream.store.format.layout import is_name
from tfstream.store.read.root_source import RootSource


def committed_extents(folder: Path, start: int) -> dict[int, tuple[int, int]]:
    """For each shard from the offset `start` on, by its first offset: its committed bytes and records."""
    if not is_name(folder.name):
        raise StorageError(
            f"{folder} holds a stream with an open shard, and that is no name for a stream. "
            "Rename the folder, with only ASCII letters, digits, '_', '-' and '.'"
        )
    with contextlib.closing(RootSource(folder.parent, folder.name, mapped=False)) as source:
        return {shard.first: (shard.size, shard.count - shard.lost) for shard in source.shards(start)}
