"""Chooses where a path is read from. Everything that lists files or opens one for reading calls `storage_of`."""

from __future__ import annotations

from tfstream.objects.backend import is_url
from tfstream.tfrecord.io.local_storage import LocalFile, LocalStorage, NotFound, OpenShard
from tfstream.tfrecord.io.object_storage import ObjectStorage, RemoteFile

__all__ = ["LocalFile", "NotFound", "OpenShard", "Opened", "storage_of"]

Opened = LocalFile | RemoteFile


def storage_of(path: str) -> LocalStorage | ObjectStorage:
    return ObjectStorage(path) if is_url(path) else LocalStorage()
