"""The folder of a stream, read as files: the sealed shards, and the committed part of each shard that is not sealed.

Only the store decides what is committed. The store depends on this package, so it is imported lazily, when a folder
turns out to have an open shard. This is the one import that points up the layers.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from tfstream.errors import Error, RefusedError
from tfstream.objects.backend import is_url
from tfstream.tfrecord.io.storage import OpenShard

_FILE = re.compile(r"([0-9]{20})\.(journal|open|tfrecord)")


def first_offset(path: str) -> int | None:
    """The offset of a shard's first record. None if this is not the name of a shard or its journal."""
    match = _FILE.fullmatch(os.path.basename(path))
    return int(match[1]) if match else None


def open_shards(folder: str, names: list[str]) -> list[str]:
    """The committed shards that `names`, a listing of `folder`, does not show as sealed.

    A shard whose file is missing is included, so that reading it fails.
    """
    firsts: dict[str, set[int]] = {"journal": set(), "open": set(), "tfrecord": set()}
    for match in filter(None, map(_FILE.fullmatch, names)):
        firsts[match[2]].add(int(match[1]))
    unsealed = firsts["journal"] - firsts["tfrecord"]
    if is_url(folder):
        if unsealed & firsts["open"]:
            raise RefusedError(
                f"{folder} holds a stream with an open shard, which can only be read by a local path. "
                f"Give that path, or read just the sealed shards as {os.path.join(folder, '*.tfrecord')}"
            )
        return []
    # A stream that was closed ends with a journal that has no shard yet.
    if not unsealed & firsts["open"] and unsealed <= {max(firsts["journal"], default=0)}:
        return []
    found = _committed(folder, min(unsealed))
    return [shard for first, shard in found.items() if first not in firsts["tfrecord"] and shard.records]


def committed_part(path: str) -> str:
    """`path`, limited to what is committed if it names an open shard whose journal can be read."""
    first = first_offset(path) if path.endswith(".open") else None
    if first is None or isinstance(path, OpenShard) or not os.path.isfile(path.removesuffix(".open") + ".journal"):
        return path
    try:
        return _committed(os.path.dirname(path), first).get(first, OpenShard(path, 0, 0))
    except Error:
        return path  # `tfstream verify` and `repair` are given such files


def _committed(folder: str, start: int) -> dict[int, OpenShard]:
    from tfstream.store.read.committed_extents import committed_extents

    return {
        first: OpenShard(os.path.join(folder, f"{first:020d}.open"), size, records)
        for first, (size, records) in committed_extents(Path(os.path.realpath(folder)), start).items()
    }
