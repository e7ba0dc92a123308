"""Replaces files that a user has named. They keep their mode, and if one step fails, all of them are put back."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from tfstream import atomic
from tfstream.atomic import PendingFile
from tfstream.errors import BadArgument
from tfstream.objects.backend import is_url


def replacement_for(path: str, *, follow: bool = True) -> PendingFile:
    """The file that will take the place of `path`: of its target if it is a symbolic link, unless `follow` is off."""
    if is_url(path):
        raise BadArgument(f"cannot write {path}: files are written to a disk. Give a path, and upload the file")
    target = os.path.realpath(path) if follow else os.path.abspath(path)
    if not os.path.exists(target):
        return PendingFile(target)
    if not os.path.isfile(target):
        raise BadArgument(f"{path} is not a regular file. Give the name of the file to write")
    return PendingFile(target, mode=os.stat(target).st_mode & 0o777)


class Renames:
    """Replaces several files. If its `with` block fails, the old files are put back in reverse order."""

    def __init__(self) -> None:
        self._backups: list[tuple[Path, Path | None]] = []  # each path, and a hidden name for the file that was there
        self._unsynced: set[Path] = set()

    def __enter__(self) -> Renames:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The rollback must pass through the same states as the replacement did, so it stops at its first failure.
        with contextlib.suppress(OSError):
            for path, backup in reversed(self._backups):
                if kind is not None:
                    _restore(path, backup)
                if backup is not None:
                    with contextlib.suppress(OSError):
                        backup.unlink()

    def publish(self, file: PendingFile) -> None:
        self._back_up(file.path)
        file.publish()

    def write(self, path: str | Path, content: bytes | None) -> None:
        """Puts a small file at `path`. None removes the file that is there."""
        if content is None:
            self._back_up(Path(path))
            Path(path).unlink(missing_ok=True)
            return
        with replacement_for(str(path), follow=False) as file:
            file.write(content)
            file.finish()
            self.publish(file)

    def sync(self) -> None:
        """Makes the changes so far durable, so that no later change can reach the disk before them."""
        while self._unsynced:
            atomic.sync_folder(self._unsynced.pop())

    def _back_up(self, path: Path) -> None:
        backup = atomic.temporary_beside(path) if os.path.lexists(path) else None
        self._backups.append((path, backup))
        self._unsynced.add(path.parent)
        if backup is not None:
            try:
                os.link(path, backup, follow_symlinks=False)
            except OSError:  # without hard links, the name is free for an instant
                os.rename(path, backup)


def _restore(path: Path, backup: Path | None) -> None:
    with contextlib.suppress(FileNotFoundError):
        if backup is None:
            path.unlink()
        elif not os.path.lexists(path) or not os.path.samestat(backup.lstat(), path.lstat()):
            os.replace(backup, path)
    with contextlib.suppress(OSError):
        atomic.sync_folder(path.parent)
