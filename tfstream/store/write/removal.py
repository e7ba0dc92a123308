"""Removes a whole stream. Renaming its folder is the moment of removal, and tells `sweep` to delete what is in it.

So a crash at any step leaves the stream whole or gone, and its name is free before its files are deleted.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs import reclaim
from tfstream.store.fs.disk import Disk

_DETACHED = re.compile(r"\.deleting-[0-9a-f]{16}")


def detach(folder: StreamFolder, disk: Disk) -> None:
    """Takes the stream out of its root. The caller holds its lock, and then calls `sweep`."""
    disk.rename(folder.path, folder.root / f".deleting-{os.urandom(8).hex()}")
    disk.sync_folder(folder.root)


def leftovers(root: Path) -> list[Path]:
    """The folders of removed streams that are not deleted yet."""
    with os.scandir(root) as entries:
        return [root / e.name for e in entries if _DETACHED.fullmatch(e.name) and e.is_dir(follow_symlinks=False)]


def sweep(root: Path, disk: Disk) -> None:
    """Deletes the files of removed streams, and empties those that readers hold. Processes may do this together."""
    if not (folders := leftovers(root)):
        return
    disk.sync_folder(root)  # a process that was killed may have renamed a folder without a sync
    reclaimer = reclaim.Reclaimer()
    with contextlib.ExitStack() as steps:  # each is taken, even if another fails
        steps.callback(reclaimer.drain)
        for folder in folders:
            steps.callback(_delete, folder, disk, reclaimer)


def _delete(folder: Path, disk: Disk, reclaimer: reclaim.Reclaimer) -> None:
    """Follows no link."""
    with contextlib.suppress(FileNotFoundError):
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            path = folder / entry.name
            if entry.is_dir(follow_symlinks=False):
                _delete(path, disk, reclaimer)
            else:
                with reclaimer.deleting(path) if entry.is_file(follow_symlinks=False) else contextlib.nullcontext():
                    disk.unlink(path)
        disk.rmdir(folder)
