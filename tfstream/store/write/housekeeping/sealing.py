"""Gives a complete shard its index, its column file and its final name. After a crash, sealing is simply repeated."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from tfstream.atomic import PendingFile
from tfstream.errors import Error
from tfstream.limits import KIB, MIB
from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.store.format import column_file, shard_files
from tfstream.store.format.journal import ShardSummary
from tfstream.store.format.layout import ANNOTATIONS, COLUMNS, INDEX, OPEN, SEALED, TEMPORARY, StreamFolder
from tfstream.store.format.record_map import RecordMap
from tfstream.store.format.scalar_copy import LONGEST_STRING, MOST_BYTES, SHARE, ScalarCopy, ScalarFields
from tfstream.store.fs.disk import Disk
from tfstream.text import logger
from tfstream.tfrecord.codec import example_bytes
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.stored_record import StoredRecord
from tfstream.tfrecord.index import index_text

log = logger("tfstream.store")

_LINES = 1 << 16
_SMALLEST_SHARD = 256 * KIB  # with a column file; a smaller one is read in about the time that it takes to open that
_HURRIED_BYTES = 512 * MIB  # of the shards that a process reads for column files during one stop
_STOP_SECONDS = 10.0
_hurried_reads: deque[tuple[float, int]] = deque(maxlen=_HURRIED_BYTES // _SMALLEST_SHARD)  # the time, and the bytes


def seal(folder: StreamFolder, first: int, disk: Disk, copy: ScalarCopy | None = None, *, hurry: bool = False) -> int:
    """Returns the shard's end. The index is durable before the rename, so a sealed shard always has one.

    `copy` is the writer's. If it is not whole, the shard is read for its column file. In a `hurry`, only a few shards
    of all streams are, and the others go without.
    """
    summary = shard_files.read_summary(folder, first)
    if folder.file(first, OPEN).exists():
        disk.replace(folder.file(first, INDEX), index_of(summary))
        may_read = _has_time_for if hurry else lambda size: True
        try:
            if (columns := columns_of(folder, summary, copy, may_read)) is not None:
                # As `disk.replace`, but the folder's sync below serves for this file too.
                temporary = folder.file(first, COLUMNS + TEMPORARY)
                with PendingFile(folder.file(first, COLUMNS), temporary=temporary, calls=disk) as file:
                    file.write(columns)
                    file.finish()
                    file.publish()
        except (OSError, Error) as error:  # sealing must go on: retention needs it to free a full disk
            log.warning("%s: shard %d gets no column file: %s", folder.name, first, error)
        disk.rename(folder.file(first, OPEN), folder.file(first, SEALED))
    disk.sync_folder(folder.path)
    return summary.end


def index_of(shard_map: RecordMap) -> Iterator[bytes]:
    """The text of a shard's index, in parts."""
    for start in range(shard_map.first, shard_map.end, _LINES):
        positions, sizes = shard_map.locate(np.arange(start, min(start + _LINES, shard_map.end)))
        if sizes.any():
            yield index_text(sizes[sizes > 0], int(positions[0]))


def restore_columns(folder: StreamFolder, first: int, disk: Disk) -> bool:
    """Gives a sealed shard the column file that it should have, unless it has a sound one. True if it wrote one."""
    summary = shard_files.read_summary(folder, first)
    if shard_files.sound_columns(folder, summary) is not None:
        return False
    disk.unlink(folder.file(first, COLUMNS))
    if (columns := columns_of(folder, summary)) is not None:
        disk.replace(folder.file(first, COLUMNS), [columns])
    return columns is not None


def columns_of(
    folder: StreamFolder,
    summary: ShardSummary,
    copy: ScalarCopy | None = None,
    may_read: Callable[[int], bool] = lambda size: True,
) -> bytes | None:
    """The column file that a complete shard should have, if any: from `copy` if that is whole, or else its records."""
    if summary.size < _SMALLEST_SHARD or folder.path.name == ANNOTATIONS:
        return None
    columns = None if copy is None else column_file.content(copy, summary)
    return columns or column_file.content(_read_copy(folder, summary, may_read), summary)


def _has_time_for(size: int) -> bool:
    now = time.monotonic()
    if size + sum(read for when, read in _hurried_reads.copy() if now - when < _STOP_SECONDS) > _HURRIED_BYTES:
        return False
    _hurried_reads.append((now, size))
    return True


def _read_copy(folder: StreamFolder, summary: ShardSummary, may_read: Callable[[int], bool]) -> ScalarCopy:
    """The scalars of a shard's records. It stops reading as soon as no column file can come of them."""
    fields = ScalarFields(shard_files.open_journal(folder, summary.first).schema)
    copy = ScalarCopy(fields)
    most_bytes = min(summary.size // SHARE, MOST_BYTES)
    number_bytes = fields.width * (summary.end - summary.first - summary.lost)
    if not fields.may_pay or number_bytes > most_bytes or not may_read(summary.size):
        return copy
    decoder = Decoder(Schema(()))
    for offset, block in shard_files.blocks(folder, summary):
        try:
            if not copy.count and _has_other_features(block, fields.schema):
                break
            keys, records = _short_values(block, copy.keys) if isinstance(block, StoredRecord) else (copy.keys, block)
            if set(keys) != decoder.schema.fields.keys():
                decoder = Decoder(fields.schema.select(keys))
            copy.add([fields.of_columns(decoder.decode(records), len(records))], most_bytes)
        except BadRecord as error:
            raise shard_files.damaged(folder, summary, offset + error.index) from None
        if not copy.keys:
            break
    return copy


def _has_other_features(block: Records | StoredRecord, schema: Schema) -> bool:
    """A repair can leave a shard with too short a schema. With a column file, later fields would read as defaults."""
    if isinstance(block, StoredRecord):
        features = len(block.entries())
    else:
        features = len(example_bytes.parse(block.slice(0, 1).payloads())[0].features.feature)
    return features > len(RowLayout(schema).slots)


def _short_values(record: StoredRecord, keys: list[str]) -> tuple[list[str], Records]:
    """Those of the keys whose values are short, and the record with only them."""
    entries = record.entries()
    keys = [key for key in keys if entries.get(key, (0, 0))[1] <= LONGEST_STRING]
    return keys, record.assemble(record.outline(keys))
