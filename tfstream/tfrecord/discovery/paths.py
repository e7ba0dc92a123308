"""Resolves paths to files, and finds the index and the schema beside each. A path that yields no file is an error."""

from __future__ import annotations

import functools
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from tfstream import limits
from tfstream.errors import BadArgument, CorruptionError, SchemaError
from tfstream.objects.backend import is_url
from tfstream.schema import json_form
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.discovery import sidecars, stream_folder
from tfstream.tfrecord.discovery.natural_order import in_natural_order
from tfstream.tfrecord.io import other_formats
from tfstream.tfrecord.io.storage import NotFound, OpenShard, storage_of
from tfstream.tfrecord.tfds import tfds_folder

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Declared = Mapping[str, Any] | Schema | None

INDEXES = sidecars.INDEXES


@dataclass(frozen=True)
class FoundFiles:
    """Files in the order of reading, and the schema that was declared or that their dataset states."""

    files: list[str]
    schema: Schema | None

    def common_schema(self) -> Schema | None:
        """The schema that reads all the files, if any is known. Raises if the files disagree, or only some have one."""
        if self.schema is not None:
            return self.schema
        beside = {path: schema_beside(path) for path in self.files}
        distinct = {id(schema): (path, schema) for path, schema in beside.items() if schema is not None}
        if not distinct:
            return None
        widest, common = max(distinct.values(), key=lambda pair: len(pair[1]))
        for path in self.files:
            if beside[path] is None and not _is_empty(path):
                raise SchemaError(
                    f"{widest} has a schema, and {path} has none. Read them one by one, or pass a schema that fits "
                    f"both. If they hold the same fields, copy the schema to {schema_path(path)}"
                )
        for path, schema in distinct.values():
            try:
                common = max(common, schema.extend(common), key=len)
            except SchemaError:
                keys = {**common.fields, **schema.fields}
                differing = ", ".join(key for key in keys if common.fields.get(key) != schema.fields.get(key))
                raise SchemaError(
                    f"{widest} and {path} have different schemas: see {differing:.400}. "
                    "Read them one by one, or pass a schema that fits both"
                ) from None
        return common


def select(paths: Paths, schema: Declared = None, split: str | None = None) -> FoundFiles:
    """Resolves paths, globs and folders. This is also where a dataset's folder becomes its files and schema."""
    declared = None if schema is None else Schema.of(schema)
    if declared is not None and not len(declared):
        raise SchemaError("the schema has no fields. Leave it out to read every feature")
    dataset = tfds_folder.find(as_text(paths)) if isinstance(paths, (str, bytes, os.PathLike)) else None
    if dataset is not None:
        return FoundFiles(dataset.files(split), dataset.schema if declared is None else declared)
    if split is not None:
        raise BadArgument(f"split={split!r} needs the folder of a dataset, with its dataset_info.json")
    return FoundFiles(files_of(paths), declared)


def files_of(paths: Paths) -> list[str]:
    """The files of a path, a glob or a folder, or of each in a list. It is an error if one of these has none.

    A stream's open shard comes as an `OpenShard`, which reads as the records that are committed now.
    """
    if hasattr(paths, "read"):
        raise BadArgument("files are read by their paths, and this is an open file. Pass its name")
    listed = [paths] if isinstance(paths, (str, bytes, os.PathLike)) else paths
    files = [file for path in listed for file in _files(as_text(path))]
    if not files:
        raise NotFound("the list of paths is empty, so there is no file to read")
    return sidecars.in_list(files)


def as_text(path: PathLike | bytes) -> str:
    return path if isinstance(path, OpenShard) else os.path.expanduser(os.fsdecode(path))


def index_path(path: str) -> str:
    """Where the index of a file is written."""
    return path.removesuffix(".tfrecord") + INDEXES[0]


def schema_path(path: str) -> str:
    """Where the schema of a file is written."""
    return path.removesuffix(".tfrecord") + ".schema.json"


def namesake(path: str) -> str | None:
    """Another TFRecord file that would share the index and the schema of `path`, as `a` does with `a.tfrecord`."""
    other = path.removesuffix(".tfrecord") if path.endswith(".tfrecord") else path + ".tfrecord"
    found = schema_path(other) == schema_path(path) and os.path.isfile(other) and os.access(other, os.R_OK)
    distinct = found and os.path.realpath(other) != os.path.realpath(path)
    return other if distinct and sidecars.holds_records(other) else None


def index_beside(path: str) -> str | None:
    """The index of a file, under the name that tfstream gives it, or else under one that other tools use."""
    storage = storage_of(path)
    stem = re.sub(r"\.tfrecords?$", "", path)
    names = [index_path(path), *(base + suffix for base in (path, stem) for suffix in INDEXES[1:])]
    return next((name for name in names if storage.size(name) is not None), None)


def schema_beside(path: str) -> Schema | None:
    """The schema in the JSON file beside a file, in the journal of a stream's shard, or in a dataset's folder."""
    storage = storage_of(path)
    journal = re.sub(r"\.(tfrecord|open)$", "", path) + ".journal"
    for name in (schema_path(path), journal, *_shared_schema(path)):
        if storage.size(name) is None:
            continue
        with storage.stream(name) as file:
            text = _first_record(name, file) if name == journal else file.read(limits.SCHEMA_BYTES + 1)
        if not text:
            raise SchemaError(
                f"{name} is empty: a write over {path} is under way, or was cut short. "
                "Write the file again, or pass a schema"
            )
        try:
            return _parsed(text)
        except SchemaError as error:
            raise SchemaError(f"{name}: {error}") from None
    return None


def schema_stamp(path: str) -> int | None:
    """A checksum of a local file's schema file, or None if it has none. Take it before the schema is read."""
    for name in () if is_url(path) else (schema_path(path), *_shared_schema(path)):
        if storage_of(name).size(name) is not None:
            with storage_of(name).stream(name) as file:
                return zlib.crc32(file.read(os.fstat(file.fileno()).st_size))
    return None


def require_same_schema(path: str, stamp: int | None) -> None:
    """Call this after opening the file: a writer empties the schema file before it replaces the records."""
    if schema_stamp(path) != stamp:
        raise SchemaError(f"the schema of {path} has changed since this reader was made. Make a new reader")


def _first_record(journal: str, file: BinaryIO) -> bytes:
    head = file.read(framing.HEAD.size)
    size = min(framing.length_in(head) or 0, limits.SCHEMA_BYTES) + framing.FOOT.size
    payload = framing.payload_at(memoryview(head + file.read(size)), 0)
    if payload is None:
        raise CorruptionError(f"{journal}: its first record, the schema, is damaged. Pass a schema")
    return bytes(payload)


def _shared_schema(path: str) -> list[str]:
    """The path of a dataset's schema, if the file is named like one of its shards."""
    is_shard = re.search(r"-[0-9]{5,}-of-[0-9]{5}", path)
    return [os.path.join(os.path.dirname(path), tfds_folder.SCHEMA)] if is_shard else []


# Files with the same schema get the same object, which `common_schema` compares by identity.
_parsed = functools.lru_cache(maxsize=4)(json_form.loads)


def _files(path: str) -> list[str]:
    if isinstance(path, OpenShard):
        return [path]
    storage = storage_of(path)
    names = storage.names(path)
    if names is not None:
        files = sidecars.in_folder([os.path.join(path, name) for name in names])
        files += stream_folder.open_shards(path, names)
        if not files:
            raise NotFound(f"{path}: no TFRecord file is in this folder{other_formats.about_folder(path, names)}")
    elif storage.exists(path):
        return [stream_folder.committed_part(path)]
    else:
        files = list(map(stream_folder.committed_part, sidecars.in_matches(path, storage.glob(path))))
        if not files:
            raise NotFound(f"{path}: " + ("no file matches" if re.search(r"[*?\[]", path) else "no such file"))
    return in_natural_order(files)


def _is_empty(path: str) -> bool:
    """Whether a file has no first record. A pipe is not read, since that would consume its first bytes."""
    return storage_of(path).size(path) is not None and not sidecars.starts_with_record(path)
