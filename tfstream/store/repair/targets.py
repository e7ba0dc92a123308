"""Sorts the arguments of `verify` and `repair` into streams, single shards and lone files."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from tfstream.store.format.layout import INDEX, JOURNAL, OPEN, SEALED, is_name, parse_file_name
from tfstream.store.repair.verify import shard_firsts, shard_path
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.io.storage import storage_of


class Targets:
    """Each of `places` is a root, a stream's folder, a file or a glob."""

    def __init__(self, places: Sequence[str]) -> None:
        self.streams: dict[str, None] = {}  # an ordered set
        self.shards: dict[str, dict[int, str]] = {}  # by stream folder and first offset: the name that was given
        self.files: list[str] = []
        is_stream = functools.cache(lambda folder: any(Path(folder).glob(f"*{JOURNAL}")))
        # A shell's `STREAM/*` also names these, which hold no samples.
        extra = [p for p in places if Path(p).name in ("lock", "readers", "damaged") and is_stream(os.path.dirname(p))]
        files = []
        for path in map(paths.as_text, [place for place in places if place not in extra] or places):
            if (streams := _streams_in(path)) is None:
                files += paths.files_of(path)
            else:
                self.streams |= dict.fromkeys(streams)
        # A shell's `data/*` also names the index and the schema beside each file.
        sidecars = {sidecar for file in files for sidecar in (paths.index_beside(file), paths.schema_path(file))}
        for file in dict.fromkeys(file for file in files if file not in sidecars):
            folder, name = os.path.split(file)
            # A shard is checked against its journal, which knows its offsets and how much of it is committed.
            if (parsed := parse_file_name(name)) and parsed[1] in (JOURNAL, OPEN, SEALED, INDEX) and is_stream(folder):
                self.shards.setdefault(folder or ".", {})[parsed[0]] = file
            else:
                self.files.append(file)

    def size(self) -> int:
        """Roughly how many bytes a check will read."""
        shards = {**self.shards, **{stream: shard_firsts(stream) for stream in self.streams}}
        files = [shard_path(s, first, suffix) for s in shards for first in shards[s] for suffix in (SEALED, OPEN)]
        return sum(storage_of(path).size(path) or 0 for path in (*files, *self.files))


def _streams_in(path: str) -> list[str] | None:
    """The stream folders of a root, or `path` if it is one. None if it is neither."""
    if shard_firsts(path):
        return [path]
    folders = [os.path.join(path, name) for name in storage_of(path).folders(path) if is_name(name)]
    streams = [folder for folder in folders if shard_firsts(folder)]
    return streams if streams or storage_of(path).exists(os.path.join(path, ".lock")) else None
