"""Keeps the positions that named readers have committed at a root in one object of the archive, for a restore.

Readers of the archive's URL commit beside it, each under its own name, and never see this object.
"""

from __future__ import annotations

import contextlib
import json
import os

from tfstream.errors import CorruptionError
from tfstream.objects.bucket import Bucket
from tfstream.store.format.layout import StreamFolder, is_name
from tfstream.store.fs.disk import Disk


def of_root(folder: StreamFolder) -> dict[str, str]:
    """The content of each reader's file."""
    found = {}
    for name in filter(is_name, os.listdir(folder.readers) if folder.readers.is_dir() else ()):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            found[name] = (folder.readers / name).read_text("latin-1")
    return found


def upload(objects: Bucket, name: str, positions: dict[str, str]) -> None:
    objects.replace(_url(objects, name), json.dumps(positions).encode())


def download(objects: Bucket, folder: StreamFolder, disk: Disk) -> None:
    if (entry := objects.head(_url(objects, folder.name))) is None:
        return
    try:
        files = {name: text.encode("latin-1") for name, text in json.loads(objects.read(entry)).items()}
    except (ValueError, AttributeError):
        raise CorruptionError(f"{entry.url} is damaged. Delete it, and named readers start afresh") from None
    disk.make_folder(folder.readers)
    for name in filter(is_name, files):
        disk.replace(folder.readers / name, [files[name]], folder.readers / ".new")


def _url(objects: Bucket, name: str) -> str:
    return f"{objects.url}/{name}/readers/.root"
