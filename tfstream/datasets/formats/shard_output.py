"""Cuts the records of each split into shards, and writes the files that describe them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.atomic import PendingFile, write_file
from tfstream.client.arguments import integer
from tfstream.client.waiting import log
from tfstream.datasets.formats import FORMATS, staging
from tfstream.datasets.formats.tfds import FileContents
from tfstream.datasets.frames import with_encoding
from tfstream.datasets.metadata import Metadata, check_splits
from tfstream.errors import BadArgument, Error, RefusedError, StorageError
from tfstream.schema import json_form
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema
from tfstream.store.state import Shard
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.index import index_text
from tfstream.tfrecord.io import compression as compressions
from tfstream.tfrecord.tfds import tfds_folder

SHARD_BYTES = 256 * limits.MIB
_NO_BOUND = 1 << 62


class DatasetWriter:
    """Writes one dataset. The constructor checks the arguments, and changes nothing on disk."""

    def __init__(
        self,
        folder: paths.PathLike,
        splits: list[str],
        *,
        format: str,
        name: str | None,
        info: Mapping[str, Any] | None,
        overwrite: bool,
        shard_bytes: int | None = None,
        shard_samples: int | None = None,
        compression: str | None = None,
        fallback_name: str | None = None,
    ) -> None:
        given = paths.as_text(folder)
        if not given or "://" in given:
            raise BadArgument(f"a dataset is written to a local folder, got {given!r:.200}")
        self.folder = os.path.realpath(given)
        self.format = FORMATS[format]
        self._overwrite = overwrite
        self.metadata = Metadata(os.path.abspath(given), name, info, fallback_name)
        self.compression = compressions.named(compression)
        if self.compression not in (None, "gzip"):
            raise BadArgument(f"a dataset's shards cannot be {self.compression} files. Choose 'gzip' or None")
        if self.compression and self.format.feature_files:
            raise BadArgument(
                "TFDS could not read compressed shards. Give --format tfrecord (format='tfrecord' in Python), "
                "or use encoding='zlib' fields"
            )
        self.shard_samples = _NO_BOUND if shard_samples is None else integer("shard_samples", shard_samples, 1)
        self.bounds_given = shard_bytes is not None or shard_samples is not None
        self.shard_bytes = _NO_BOUND if self.bounds_given else SHARD_BYTES
        if shard_bytes is not None:
            self.shard_bytes = integer("shard_bytes", shard_bytes, 1)
        check_splits(splits)
        self._names = splits
        staging.check_place(self.folder, overwrite)

    def storable(self, schema: Schema) -> Schema:
        """The schema to write. TFDS has no way to describe `shuffle`, so it gets `zlib` in its place."""
        shuffled = [key for key, field in schema.fields.items() if field.encoding == "shuffle"]
        return with_encoding(schema, shuffled, "zlib") if self.format.feature_files else schema

    def staged(self) -> contextlib.AbstractContextManager[str]:
        return staging.staged(self.folder, self._overwrite)

    @contextlib.contextmanager
    def storage_errors(self) -> Iterator[None]:
        try:
            yield
        except Error:  # such as a source's `Timeout`, which is an OSError too
            raise
        except OSError as error:
            raise StorageError(f"cannot write {self.folder}: {error.strerror or error}") from error

    @contextlib.contextmanager
    def open(self, schema: Schema) -> Iterator[dict[str, SplitWriter]]:
        """Yields the splits to fill. The dataset appears when the block ends with no error."""
        features = self.format.feature_files(schema) if self.format.feature_files else {}
        document = self.metadata.document(schema)
        files = dict(features)
        if not self.format.by_episode and len(schema):
            files[tfds_folder.SCHEMA] = json_form.dumps(schema, indent=1) + "\n"
        if self.metadata.extended is not None:
            files[tfds_folder.EXTENDED] = self.metadata.extended
        if self.metadata.misnamed and features:
            place = os.path.join(self.metadata.name, self.metadata.version)
            log.warning("tfstream: tfds.load will not find %s, since it looks for DIR/%s", self.folder, place)
        assert self.format.shard_template is not None
        template = self.format.shard_template + (".gz" if self.compression else "")
        with self.staged() as stage, contextlib.ExitStack() as stack:
            splits = {name: SplitWriter(self, stage, name) for name in self._names}
            for split in splits.values():
                stack.callback(split.discard)
            yield splits
            entries = [split.finish(template) for split in splits.values()]
            _write_files(stage, {**files, tfds_folder.INFO: {**document, "splits": entries}})
            if self.metadata.alias and features:
                entries = [{**entry, "filepathTemplate": f"../../{template}"} for entry in entries]
                alias = os.path.join(stage, self.metadata.alias)
                _write_files(alias, {**features, tfds_folder.INFO: {**document, "splits": entries}})


class SplitWriter:
    """Writes the shards of one split into the folder `stage`. They get their final names once their count is known."""

    def __init__(self, output: DatasetWriter, stage: str, name: str) -> None:
        self.name = name
        self.stage = stage
        self._output = output
        self._indexed = not output.format.feature_files and not output.compression
        self._counts: list[int] = []  # of records in each shard, the open one included
        self._bytes = 0  # of all shards, before compression
        # The open shard: its file and its index, or nothing between two shards.
        self._files: list[PendingFile] = []
        self._deflater: Any = None
        self._size = 0

    @property
    def count(self) -> int:
        return sum(self._counts)

    def add(self, records: Records, *, bounded: bool = True) -> None:
        """Appends records. Unless `bounded`, they join the open shard whatever its size."""
        output = self._output
        most_bytes = output.shard_bytes if bounded else _NO_BOUND
        most_records = output.shard_samples if bounded else _NO_BOUND
        if output.compression:
            most_bytes -= most_bytes // 64 + 128  # incompressible data grows a little when it is deflated
        ends = np.cumsum(records.sizes)
        start = position = 0
        while start < len(records):
            held, size = (self._counts[-1], self._size) if self._files else (0, 0)
            stop = min(int(ends.searchsorted(position + most_bytes - size, "right")), start + most_records - held)
            if stop <= start and held:
                self.end_shard()
                continue
            stop = max(stop, start + 1)
            end = int(ends[stop - 1])
            with self._output.storage_errors():
                self._append(Records(records.data[position:end], records.sizes[start:stop]))
            start = stop
            position = end

    def link(self, shard: Shard) -> bool:
        """Hard-links a stream's sealed shard as this split's next shard. Returns False if it must be copied."""
        output = self._output
        too_large = output.bounds_given and (shard.size > output.shard_bytes or shard.count > output.shard_samples)
        if output.compression or too_large:
            return False
        pairs = list(zip((shard.path, shard.index_path), self._paths(len(self._counts)), strict=False))
        try:
            for source, target in pairs:
                os.link(source, target)
            linked = os.path.getsize(pairs[0][1]) == shard.size
        except OSError:
            linked = False
        if not linked:
            for _, target in pairs:
                Path(target).unlink(missing_ok=True)
            return False
        self.end_shard()
        self._counts.append(shard.count)
        self._bytes += shard.size
        return True

    def end_shard(self) -> None:
        """Ends the open shard, if there is one."""
        with self._output.storage_errors():
            if self._files and self._deflater is not None:
                self._files[0].write(self._deflater.flush())
            for file in self._files:
                file.finish()
                file.publish()
        self._files = []

    def finish(self, template: str) -> dict[str, Any]:
        """Names the shards. Returns the split's entry in dataset_info.json."""
        self.end_shard()
        if not self._counts:
            raise RefusedError(f"split {self.name} has no samples, so it could not be loaded. Leave it out")
        for number in range(len(self._counts)):
            name = tfds_folder.shard_name(template, self._output.metadata.name, self.name, number, len(self._counts))
            for path, final in zip(self._paths(number), (name, paths.index_path(name)), strict=False):
                os.rename(path, os.path.join(self.stage, final))
        lengths = list(map(str, self._counts))
        return {"name": self.name, "numBytes": str(self._bytes), "shardLengths": lengths, "filepathTemplate": template}

    def discard(self) -> None:
        for file in self._files:
            file.discard()

    def _paths(self, number: int) -> list[str]:
        """The provisional names of a shard, and of its index if it has one."""
        path = os.path.join(self.stage, f"{self.name}.{number}")
        return [path, f"{path}.index"] if self._indexed else [path]

    def _append(self, records: Records) -> None:
        if not self._files:
            self._files.extend(map(PendingFile, self._paths(len(self._counts))))
            self._counts.append(0)
            self._size = 0
            self._deflater = self._output.compression and compressions.deflater(self._output.compression)
        data = records.data.data
        self._files[0].write(data if self._deflater is None else self._deflater.compress(data))
        if self._indexed:
            self._files[1].write(index_text(records.sizes, self._size))
        self._counts[-1] += len(records)
        self._size += len(data)
        self._bytes += len(data)


def distribute(records: Records, indexes: Array, splits: list[SplitWriter]) -> None:
    """Adds each record to the split with its index. Records whose index is -1 are dropped."""
    for index, split in enumerate(splits):
        members = np.flatnonzero(indexes == index)
        if len(members):
            split.add(records if len(members) == len(records) else records.take(members))


def _write_files(folder: str, files: FileContents) -> None:
    os.makedirs(folder, exist_ok=True)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
        write_file(os.path.join(folder, name), [text.encode()])
