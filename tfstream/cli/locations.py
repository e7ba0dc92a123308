"""Tells what a command's arguments name: a stream, a dataset or files."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from tfstream.client.sources.opening import PATIENCE, list_streams
from tfstream.objects.bucket import Bucket
from tfstream.store.archive.listing import archived_streams, holds_stream
from tfstream.store.format.layout import StreamFolder, is_name, stream_names
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.io import other_formats
from tfstream.tfrecord.tfds import tfds_folder
from tfstream.wire.keys import client_keys
from tfstream.wire.sockets import is_address


@dataclass(frozen=True)
class StreamLocation:
    source: str
    name: str


def locate(
    arguments: Sequence[str], keys: str | None, timeout: float = PATIENCE
) -> StreamLocation | tfds_folder.TfdsFolder | list[str]:
    """Takes SOURCE STREAM, a stream's folder, a SOURCE with one stream, a dataset's folder, or any files and globs.

    A stream that is named may turn out not to exist. Files that do not exist, or are of another format, are an error.
    """
    first = paths.as_text(arguments[0])
    if len(arguments) == 2 and _names_stream(first, arguments[1]):
        return StreamLocation(first, arguments[1])
    if len(arguments) > 1:
        return _tfrecord_files(arguments)
    if is_address(first):
        return _only_stream(first, list_streams(first, keys=keys, timeout=timeout), client_keys(keys) is not None)
    if _is_remote(first):
        return _locate_url(first)
    if found := stream_in_folder(first) or tfds_folder.find(first):
        return found
    names = stream_names(Path(first)) if os.path.isdir(first) else []
    return _only_stream(first, names) if names else _tfrecord_files(arguments)


def _tfrecord_files(arguments: Sequence[str]) -> list[str]:
    files = paths.files_of(arguments)
    other_formats.refuse(files[0])  # any other is named when it is read
    return files


def _only_stream(source: str, names: list[str], keyed: bool = False) -> StreamLocation:
    """A daemon lists to a `keyed` client only what its key may read."""
    if len(names) != 1:
        none = f"It has no streams {'that this key may read' if keyed else 'yet'}"
        hint = f"Name one of its streams: {', '.join(names):.1000}" if names else none
        raise click.UsageError(f"{source} is a source. {hint}")
    return StreamLocation(source, names[0])


def refuse_stream_folder(place: str) -> None:
    """For arguments that take a root. Used as a root, a stream's folder would look empty, or get a stream inside it."""
    refuse_file(place)
    if (stream := stream_in_folder(place)) is not None:
        raise click.UsageError(f"{place} is the folder of a stream. Give its root, {stream.source}")


def refuse_file(place: str) -> None:
    """For arguments that take a root."""
    if os.path.isfile(path := paths.as_text(place)):
        about = other_formats.about_file(path) or ". `tfstream inspect` and `tfstream convert` read TFRecord files"
        raise click.ClickException(f"{place} is a file, not a root with streams{about}")


def stream_in_folder(place: str) -> StreamLocation | None:
    """The stream whose folder `place` is, if it is one."""
    folder = Path(os.path.realpath(paths.as_text(place)))
    return StreamLocation(str(folder.parent), folder.name) if _is_stream(folder.parent, folder.name) else None


def _locate_url(url: str) -> StreamLocation | tfds_folder.TfdsFolder | list[str]:
    bucket = Bucket(url)
    source, _, name = bucket.url.rpartition("/")
    if "://" in source and is_name(name) and holds_stream(bucket, bucket.url):
        return StreamLocation(source, name)
    if names := archived_streams(bucket):
        return _only_stream(url, names)
    return tfds_folder.find(url) or paths.files_of(url)


def _is_remote(source: str) -> bool:
    """Whether this is a daemon's address, or a URL that is neither a glob nor a TFRecord file."""
    return is_address(source) or ("://" in source and not re.search(r"[*?\[]|\.tfrec[^/]*$", source))


def _is_stream(root: Path, name: str) -> bool:
    return is_name(name) and StreamFolder(root, name).exists()


def _names_stream(source: str, name: str) -> bool:
    """Whether two arguments are SOURCE STREAM, as opposed to two files."""
    if _is_remote(source):
        return "://" not in name
    if _is_stream(Path(source), name):
        return True
    return os.path.isdir(source) and is_name(name) and not os.path.exists(name)
