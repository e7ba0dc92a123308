"""Makes a folder appear under its name whole or not at all.

The dataset is written to `new` inside a hidden staging folder, and then renamed. A dataset that it replaces is first
moved to `old`. The writer holds a lock on the staging folder, so an unlocked one was left by a killed writer.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tfstream.atomic import sync_folder
from tfstream.datasets.origin import ORIGIN, path_of
from tfstream.errors import RefusedError, StorageError
from tfstream.tfrecord.tfds.tfds_folder import INFO

_STAGE = re.compile(r"\.tfstream-[0-9a-f]{16}\.incomplete")


def check_place(folder: str, overwrite: bool) -> None:
    """Refuses a folder that cannot be swapped, or that holds anything that the user has not asked to replace."""
    if not os.path.lexists(folder):
        return
    advice = f"Give a new folder, such as {os.path.join(folder, 'NAME', '1.0.0')}"
    if not os.path.isdir(folder):
        raise RefusedError(f"{folder} is a file. A dataset is a folder: choose another name")
    if _is_dataset(folder):
        if not overwrite:
            raise RefusedError(f"{folder} holds a dataset. To replace it, pass overwrite=True or --overwrite")
    elif os.listdir(folder):
        raise RefusedError(f"{folder} holds other files, and only a dataset is ever replaced. {advice}")
    if os.path.ismount(folder) or folder == os.getcwd():
        raise RefusedError(f"{folder} is a mount point or the current folder, so cannot be swapped. {advice}")


def sync_files(stage: str) -> None:
    """For files that a library has written."""
    for path in filter(Path.is_file, Path(stage).rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def _is_dataset(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, INFO)) or os.path.exists(path_of(folder, ORIGIN))


@contextlib.contextmanager
def staged(folder: str, overwrite: bool) -> Iterator[str]:
    """Yields a hidden folder to fill with synced files, which then becomes `folder`."""
    parent = os.path.dirname(folder)
    new_parents = [path for path in (parent, *map(str, Path(parent).parents)) if not os.path.exists(path)]
    stage = os.path.join(parent, f".tfstream-{os.urandom(8).hex()}.incomplete")
    new = os.path.join(stage, "new")
    old = os.path.join(stage, "old")
    try:
        os.makedirs(parent, exist_ok=True)
        with contextlib.ExitStack() as stack:
            # Without the parent's lock, another writer could see this stage before it is locked, and delete it.
            with _locked(parent, fcntl.LOCK_EX):
                abandoned = _abandoned(parent)
                os.makedirs(new)
                stack.enter_context(_locked(stage, fcntl.LOCK_EX))
            stack.callback(shutil.rmtree, stage, ignore_errors=True)
            for path in abandoned:
                shutil.rmtree(path, ignore_errors=True)
            yield new
            for inner, _, _ in os.walk(new):
                sync_folder(inner)
            with _locked(parent, fcntl.LOCK_EX):
                check_place(folder, overwrite)
                try:
                    if _is_dataset(folder):
                        os.rename(folder, old)
                    os.rename(new, folder)
                finally:
                    if os.path.exists(old) and os.path.exists(new):
                        os.rename(old, folder)
            for path in (folder, *new_parents):
                sync_folder(os.path.dirname(path))
    except BaseException as error:
        for path in new_parents:
            with contextlib.suppress(OSError):
                os.rmdir(path)
        if isinstance(error, OSError) and (
            error.filename in (parent, *new_parents) or str(error.filename).startswith(stage)
        ):
            raise StorageError(f"cannot write {folder}: {error.strerror}") from error
        raise


@contextlib.contextmanager
def _locked(folder: str, how: int) -> Iterator[bool]:
    """Yields whether the lock is held. Some network file systems cannot lock folders."""
    fd = os.open(folder, os.O_RDONLY)
    held = False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(fd, how)
            held = True
        yield held
    finally:
        os.close(fd)


def _abandoned(parent: str) -> list[str]:
    """The stages of writers that were killed. A stage with an `old` dataset may hold its only copy, and stays."""
    found = []
    for name in filter(_STAGE.fullmatch, os.listdir(parent)):
        path = os.path.join(parent, name)
        with contextlib.suppress(OSError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB) as free:
            if free and not os.path.exists(os.path.join(path, "old")):
                found.append(path)
    return found
