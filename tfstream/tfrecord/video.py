"""The video frames in a stream's shards, when those are read as plain files.

A frame depends on earlier records, back to its keyframe. Read in order, each frame finds its chain's decoder waiting.
Otherwise the earlier packets are looked up by their chain's id, in this shard and then in the shards before it, each
of which is scanned once. No episode field is needed.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfstream.errors import CorruptionError, Error, ExpiredError, RefusedError, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.schema import Schema
from tfstream.schema.video import stored
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.frames import BadFrame, BrokenChains, Chain, FrameDecoder
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery import stream_folder
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.storage import NotFound, storage_of

_ENTRY = np.dtype([("chain", "u8"), ("back", "u2"), ("position", "i8"), ("size", "i8")])
_NEARBY = 64  # records this far apart still count as read in order, as when ranks take turns


class ShardFrames:
    """Turns the stored values in `decoder`'s columns into frames. Threads may share it, and it may be forked."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._keys = video_keys(schema.fields)
        self.decoder = Decoder(schema, packed=self._keys)
        self._idle: list[FrameDecoder] = []  # a call takes one out while it uses it, so no lock is needed
        self._tables: dict[tuple[str, str], _PacketTable] = {}  # by shard and key
        self._last = -1  # the number of the last record that was decoded

    @classmethod
    def of(cls, schema: Schema | None) -> ShardFrames | None:
        """None if there is no video."""
        return cls(schema) if schema is not None and video_keys(schema.fields) else None

    def readable(self, columns: Columns, path: str) -> Columns:
        """The next samples in order, without those that have a frame whose chain is broken."""
        while True:
            try:
                return self._decode(columns, path, in_order=True)
            except BrokenChains as error:
                columns = {key: np.delete(column, error.rows, 0) for key, column in columns.items()}

    def columns(self, columns: Columns, path: str, numbers: list[int]) -> Columns:
        """The samples of the records with these numbers. A broken chain is an `ExpiredError`."""
        last = self._last
        self._last = numbers[-1] if numbers else last
        try:
            return self._decode(columns, path, in_order=bool(numbers) and 0 < numbers[0] - last <= _NEARBY)
        except BrokenChains as error:
            raise ExpiredError(
                f"{path}: record {numbers[error.index]}: {error}. tfrecord.read, a Reader and a StreamDataset can skip "
                "such samples, and `tfstream export` leaves them out"
            ) from None

    def samples(self, flat: list[dict[str, Any]], path: str, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        """As `columns`, from flat samples to nested ones. One at a time, since frames are far larger than records."""
        for sample, number in zip(flat, numbers, strict=True):
            frames = self.columns({key: objects([sample[key]]) for key in self._keys}, path, [number])
            yield self._schema.nest(sample | {key: column[0] for key, column in frames.items()})

    def forget_shards(self) -> None:
        """Frees what the scans have found. The decoders stay."""
        self._tables = {}

    def _decode(self, columns: Columns, path: str, in_order: bool) -> Columns:
        try:
            frames = self._idle.pop()
        except IndexError:
            frames = FrameDecoder()
        try:
            return frames.decode(self._schema, columns, functools.partial(self._fetch, path), in_order)
        except BadFrame as error:
            raise CorruptionError(f"{path}: {error}") from None
        finally:
            self._idle.append(frames)

    def _fetch(self, path: str, chains: list[Chain]) -> None:
        for shard in _backwards_from(path):
            if not (chains := [chain for chain in chains if self._table(shard, chain.key).add_missing(chain)]):
                return

    def _table(self, shard: str, key: str) -> _PacketTable:
        if (table := self._tables.get((shard, key))) is None:
            table = self._tables[shard, key] = _PacketTable(shard, self._schema.select(key))
        return table


class _PacketTable:
    """Where the packets of one field lie in a shard, as far as that could be read."""

    def __init__(self, shard: str, schema: Schema) -> None:
        self._shard = shard
        (self._key,) = schema.fields
        self._decoder = Decoder(schema, packed=[self._key])
        self._failure: Error | None = None
        entries = np.concatenate([np.empty(0, _ENTRY), *self._scan()])
        self._entries = entries[np.argsort(entries["chain"], kind="stable")]
        self._chains = self._entries["chain"].copy()  # contiguous, for searching

    def add_missing(self, chain: Chain) -> bool:
        """Adds the packets that this shard has. Returns whether an earlier shard may have more."""
        low, high = (self._chains.searchsorted(np.uint64(chain.id), side) for side in ("left", "right"))
        members = self._entries[low:high]
        wanted = members[np.isin(members["back"], chain.missing())]
        if len(wanted):
            with contextlib.suppress(NotFound), contextlib.closing(storage_of(self._shard).open(self._shard)) as file:
                data = b"".join(map(file.read_at, wanted["position"].tolist(), wanted["size"].tolist()))
                values = self._decoder.decode(Records(np.frombuffer(data, np.uint8), wanted["size"].copy()))[self._key]
                chain.values.update(zip(wanted["back"].tolist(), values, strict=True))
        if not (missing := chain.missing()):
            return False
        if self._failure is not None and (members["back"] < missing[-1]).all():  # the rest may lie past the damage
            raise self._failure
        return bool((members["back"] > missing[0]).all())

    def _scan(self) -> Iterator[Array]:
        try:
            for block in scan.blocks(self._shard):
                if block.compression:
                    raise RefusedError(f"{self._shard}: video cannot be read from a compressed shard. Inflate it first")
                sizes = block.records.sizes
                places = zip((block.position + np.cumsum(sizes) - sizes).tolist(), sizes.tolist(), strict=True)
                for columns in block.apply(self._decoder.decode):
                    headers = (stored.parse(value)[0] for value in columns[self._key])
                    yield np.array([(*header, *place) for header, place in zip(headers, places, strict=False)], _ENTRY)
        except NotFound:
            pass  # retention has deleted it
        except (CorruptionError, SchemaError) as error:
            self._failure = error


def _backwards_from(path: str) -> Iterator[str]:
    """`path`, and then the shards before it in its folder, the latest first."""
    yield path
    if (first := stream_folder.first_offset(path)) is None:
        return
    folder = os.path.dirname(path)
    storage = storage_of(path)
    offsets = set(map(stream_folder.first_offset, storage.names(folder or ".") or ()))
    for offset in sorted((n for n in offsets if n is not None and n < first), reverse=True):
        stem = os.path.join(folder, f"{offset:020d}")
        is_open = storage.exists(f"{stem}.open")  # a shard is sealed some time after the next has begun
        yield stream_folder.committed_part(f"{stem}.open") if is_open else f"{stem}.tfrecord"
