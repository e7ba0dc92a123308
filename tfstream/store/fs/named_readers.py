"""The committed positions of a stream's named readers: one small JSON file for each."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import time
from typing import Any

from tfstream import limits
from tfstream.errors import RefusedError
from tfstream.store.format.layout import StreamFolder, check_name, is_name
from tfstream.store.fs import rank_entries
from tfstream.store.fs.disk import Disk

_TEMPORARY = re.compile(r"\.[0-9a-f]{16}")
_ABANDONED_SECONDS = 3600


def commit(folder: StreamFolder, name: str, offset: int, position: Any, disk: Disk) -> None:
    path = folder.readers / check_name(name, "reader")
    data = encode(offset, position)
    if not path.exists():
        disk.make_folder(folder.readers)
        of_rank = rank_entries.is_rank_name(name)
        most = limits.RANK_ENTRIES if of_rank else limits.NAMED_READERS
        if sum(rank_entries.is_rank_name(other) == of_rank for other in _names(folder)) >= most:
            raise RefusedError(
                f"{folder.name} has {most} {'ranks of ' * of_rank}named readers, the limit. "
                f"Delete the files of those no longer used from {folder.readers}"
            )
    sweep(folder, disk)
    disk.replace(path, [data], folder.readers / f".{secrets.token_hex(8)}")


def sweep(folder: StreamFolder, disk: Disk) -> None:
    """Removes the temporary files of killed commits. Commits take no lock, so only old files are safe to remove."""
    with contextlib.suppress(OSError):  # the next sweep tries again
        for name in filter(_TEMPORARY.fullmatch, os.listdir(folder.readers)):
            with contextlib.suppress(OSError):
                if time.time() - (folder.readers / name).stat().st_mtime > _ABANDONED_SECONDS:
                    disk.unlink(folder.readers / name)


def committed(folder: StreamFolder) -> dict[str, tuple[int, Any]]:
    """The offset and position under each name. For a name with ranks, those of the slowest: see `rank_entries`."""
    found: dict[str, tuple[int, Any]] = {}
    for name in _names(folder):
        path = folder.readers / name
        try:
            with open(path, "rb") as file:
                found[name] = decode(file.read(limits.POSITION_BYTES), path)
        except FileNotFoundError:
            continue
        except IsADirectoryError:
            found[name] = decode(b"", path)
    return {**found, **rank_entries.named_readers(found)}


def encode(offset: int, position: Any) -> bytes:
    data = json.dumps({"offset": offset, "position": position}).encode()
    if len(data) > limits.POSITION_BYTES:
        raise RefusedError(f"a position of {len(data)} bytes is over the limit of {limits.POSITION_BYTES}")
    return data


def decode(data: bytes, file: object) -> tuple[int, Any]:
    """A damaged file gives offset 0 and a position that no reader accepts."""
    try:
        stored = json.loads(data)
        return min(max(0, int(stored["offset"])), 1 << 62), stored["position"]
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        return 0, f"{file} is damaged"


def _names(folder: StreamFolder) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder.readers) if is_name(name))
    except FileNotFoundError:
        return []
