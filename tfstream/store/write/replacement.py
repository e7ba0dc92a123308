"""Puts the files of a repaired shard in place of the damaged ones.

The old shard is removed first, and the new journal comes before the new shard. So neither a crash nor a reader ever
pairs a shard with the wrong journal: for a moment the shard is missing instead. Every step can be repeated.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from tfstream.store.format import shard_files
from tfstream.store.format.layout import (
    COLUMNS,
    EXPIRED,
    INDEX,
    JOURNAL,
    OPEN,
    SEALED,
    StreamFolder,
    file_name,
    parse_file_name,
)
from tfstream.store.fs.disk import Disk


def take_ready(folder: StreamFolder, disk: Disk) -> None:
    """For the stream's writer, while it neither commits nor deletes: takes the shard that a repair offers.

    One that is not a complete shard of this stream is left where it is.
    """
    move_in(folder, folder.replacing, disk)
    if not (files := _files_in(folder.ready)):
        return
    first = files[0][0]
    present = folder.scan()
    newest = present[JOURNAL][-1]
    offered = shard_files.read_summary(StreamFolder.at(folder.ready), first)
    if offered.identity != shard_files.open_journal(folder, newest).header.identity or offered.end > newest:
        return
    if first < min(present[JOURNAL] + present[OPEN] + present[SEALED]) or first in present[EXPIRED]:
        shutil.rmtree(folder.ready)  # retention has deleted it meanwhile
        return
    disk.rename(folder.ready, folder.replacing)
    disk.sync_folder(folder.damaged)
    move_in(folder, folder.replacing, disk)


def move_in(folder: StreamFolder, staged: Path, disk: Disk) -> None:
    """Empties and removes the folder `staged`, if there is one."""
    if not staged.is_dir():
        return
    for first, suffix in _files_in(staged):
        if suffix == JOURNAL:
            for old in (SEALED, OPEN, INDEX, COLUMNS):
                disk.unlink(folder.file(first, old))
            disk.sync_folder(folder.path)
        disk.rename(staged / file_name(first, suffix), folder.file(first, suffix))
        disk.sync_folder(folder.path)
        disk.sync_folder(staged)
    staged.rmdir()


def _files_in(staged: Path) -> list[tuple[int, str]]:
    """By shard, and each shard's journal first."""
    names = os.listdir(staged) if staged.is_dir() else []
    return sorted(filter(None, map(parse_file_name, names)), key=lambda file: (file[0], file[1] != JOURNAL, file))
