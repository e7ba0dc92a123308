"""Tells files of records from what lies beside them: indexes, schemas, specs, checksums, notes and backups.

A damaged file of records must still be selected, so that reading it fails. So a file's name outweighs its content.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import re

from tfstream.errors import CorruptionError
from tfstream.tfrecord import untyped
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.discovery.natural_order import without_numbers
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.compression import Decompressed, detect
from tfstream.tfrecord.io.storage import storage_of

INDEXES = (".tfindex", ".index", ".idx")
DESCRIPTIONS = (*INDEXES, ".json", ".labels.txt")
_CHECKSUMS = (".crc", ".md5", ".sha256")
_UNFINISHED = (".expired", ".tmp", ".partial", ".crdownload")
_BACKUPS = (".bak", ".backup", ".orig", ".old", "~")
_COMPANIONS = (*DESCRIPTIONS, *_CHECKSUMS, *_UNFINISHED, ".journal", ".txt", ".md")

# After "tfrec" come only a shard's number and the extension of a compression.
_RECORDS = re.compile(r"[.-]tfrec[^.]*(\.[0-9][^.]*)*(\.(gz|gzip|zlib|zz|z))?$", re.IGNORECASE)
_MENTION = re.compile(r"[.-]tfrec", re.IGNORECASE)


def in_folder(files: list[str]) -> list[str]:
    """The files of records among all the files of a folder."""
    files = [file for file in files if not os.path.basename(file).startswith((".", "_"))]
    files = [file for file in files if not file.endswith((*_COMPANIONS, ".open"))]
    found = {file for file in files if holds_records(file)}
    series = {without_numbers(file) for file in found}
    files = _without_backups([file for file in files if without_numbers(file) in series])
    files = _without_sidecars(files)
    return [file for file in files if ".tfevents." not in os.path.basename(file)] or files


def in_matches(pattern: str, files: list[str]) -> list[str]:
    """What a glob matched, less the files that accompany others."""
    if pattern.endswith(_COMPANIONS):
        return files
    return _without_sidecars(_without_backups([file for file in files if not file.endswith(_COMPANIONS)]))


def in_list(files: list[str]) -> list[str]:
    """A list often comes from a shell's glob, so the files that describe others are left out."""
    return _without_sidecars([file for file in files if not _describes(file)]) or files


def holds_records(path: str) -> bool:
    """Whether the name or the first bytes of a file say that it is a TFRecord file."""
    name = os.path.basename(path)
    if _RECORDS.search(name):
        return True
    if storage_of(path).size(path) is None:
        return False
    return starts_with_record(path) or (_MENTION.search(name) is not None and not _is_text(path))


def starts_with_record(path: str) -> bool:
    with storage_of(path).stream(path) as file:
        try:
            content = Decompressed(file)
            start = b""
            while len(start) < framing.HEAD.size and (more := content.read(framing.HEAD.size - len(start))):
                start += more
        except CorruptionError:
            return False
    return framing.length_in(start) is not None


def _describes(path: str) -> bool:
    return path.endswith(".journal") or (path.endswith(DESCRIPTIONS) and not starts_with_record(path))


def _without_backups(files: list[str]) -> list[str]:
    backups = {file + ending for file in files for ending in _BACKUPS}
    return [file for file in files if file not in backups]


def _without_sidecars(files: list[str]) -> list[str]:
    """A sidecar has the name of a file or of its shards plus one extension, and holds another kind of data."""
    ordered = sorted(files)

    def is_sidecar(path: str) -> bool:
        stem, extension = os.path.splitext(path)
        if not extension[1:2].isalpha() or _RECORDS.search(os.path.basename(path)):
            return False
        owner = ordered[bisect.bisect_left(ordered, stem)]
        is_shard = _MENTION.search(os.path.basename(stem)) and _RECORDS.search(owner) and owner.startswith(stem)
        if owner != stem and not is_shard:
            return False
        if extension == ".spec":  # TF-Agents keeps its tensor spec in a TFRecord file of one record
            return True
        return not starts_with_record(path) or (_first_is_opaque(path) and not _first_is_opaque(owner))

    return [file for file in files if not is_sidecar(file)]


def _first_is_opaque(path: str) -> bool:
    """Whether the first record is neither an Example nor a SequenceExample."""
    with contextlib.suppress(CorruptionError):
        for records in scan.checked_blocks(path):
            return untyped.message_of(next(records.payloads())) == "opaque"
    return False


def _is_text(path: str) -> bool:
    """The header of a record has zeros in its length, even if it is damaged."""
    with storage_of(path).stream(path) as file:
        start = file.read(framing.HEAD.size)
    return b"\0" not in start and detect(start) is None
