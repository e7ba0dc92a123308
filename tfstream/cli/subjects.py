"""Tells what a command's arguments name: a stream, a source of streams, a dataset or files."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tfstream.objects.bucket import Bucket
from tfstream.store.archive.listing import archived_streams, holds_stream
from tfstream.store.format.layout import StreamFolder, is_name, stream_names
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.tfds import tfds_folder
from tfstream.wire.sockets import is_address


@dataclass(frozen=True)
class OneStream:
    source: str
    name: str


@dataclass(frozen=True)
class Streams:
    """A reader address, a root or an archive, with no stream chosen."""

    source: str


@dataclass(frozen=True)
class GivenFiles:
    paths: list[str]


Subject = OneStream | Streams | tfds_folder.TfdsFolder | GivenFiles


def identify(arguments: Sequence[str]) -> Subject:
    """SOURCE STREAM, a stream's folder, a SOURCE alone, a dataset's folder, or any files, globs and folders.

    No daemon is asked, so a stream may turn out not to exist. Files that do not exist are an error.
    """
    first = paths.as_text(arguments[0])
    if len(arguments) == 2 and _names_stream(first, arguments[1]):
        return OneStream(first, arguments[1])
    if len(arguments) == 1:
        if is_address(first):
            return Streams(first)
        if _is_remote(first):
            return _at_url(first)
        if (stream := stream_in(first)) is not None:
            return stream
        if (dataset := tfds_folder.find(first)) is not None:
            return dataset
        if os.path.isdir(first) and stream_names(Path(first)):
            return Streams(first)
    return GivenFiles(paths.files_of(arguments))


def stream_in(place: str) -> OneStream | None:
    """The stream whose folder `place` is, if it is one."""
    folder = Path(os.path.realpath(paths.as_text(place)))
    return OneStream(str(folder.parent), folder.name) if _is_stream(folder.parent, folder.name) else None


def _at_url(url: str) -> Subject:
    objects = Bucket(url)
    source, _, name = objects.url.rpartition("/")
    if "://" in source and is_name(name) and holds_stream(objects, objects.url):
        return OneStream(source, name)
    if archived_streams(objects):
        return Streams(url)
    return tfds_folder.find(url) or GivenFiles(paths.files_of(url))


def _is_remote(source: str) -> bool:
    return is_address(source) or ("://" in source and not re.search(r"[*?\[]|\.tfrec[^/]*$", source))


def _is_stream(root: Path, name: str) -> bool:
    return is_name(name) and StreamFolder(root, name).exists()


def _names_stream(source: str, name: str) -> bool:
    if _is_remote(source):
        return "://" not in name
    if _is_stream(Path(source), name):
        return True
    return os.path.isdir(source) and is_name(name) and not os.path.exists(name)
