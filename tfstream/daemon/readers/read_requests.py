"""Answers one request of the reader socket, from a stream's files. It never waits for samples.

A record that is over a reader's share, `max_bytes`, is served in pieces: the reader gets its outline, and asks for the
extents. It goes whole only within the `ReplyBudget`: if it has a few MiB, or the client is too old for pieces.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfstream import limits
from tfstream.daemon.readers.reply_budget import ReplyBudget
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import is_packed
from tfstream.schema.rows import LENGTH, Buffer, RowLayout
from tfstream.schema.schema import Schema
from tfstream.store.archive.tiered_source import TieredSource
from tfstream.store.format.column_file import encode_chunk
from tfstream.store.read.base_source import BaseSource, Oversize
from tfstream.store.scalars import damaged
from tfstream.store.state import removed
from tfstream.tfrecord.codec import projection, scratch
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.stored_record import PIECE_BYTES, StoredRecord
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_server import state_message
from tfstream.wire.messages import Refused

_SHARDS = 2000  # in one reply
_LAST_OFFSET = 1 << 62
_SPARE_BYTES = limits.KIB  # a gigabit link sends so many in the time that it takes to rebuild a record
_WHOLE_BYTES = 8 * limits.MIB  # up to this size a record is faster whole, since the reader can prefetch the next
_OLD_CLIENT_BYTES = 164 * limits.MIB  # the record of a sample of 64 MiB, if that is all negative int32


class NeedsTime(Exception):
    """The request has to be answered by a thread that may spend seconds on one record."""


class OpenRecord(NamedTuple):
    """A record of the root that a reader is fetching in pieces."""

    offset: int
    record: StoredRecord


class Answer(NamedTuple):
    """`reply` lacks the request's id. `opened` should come back with the same reader's next request."""

    reply: pb.Reply
    body: Array | None = None
    opened: OpenRecord | None = None


class Serving(NamedTuple):
    """What the daemon has for one request besides its source. Without `has_time`, `NeedsTime` may be raised."""

    budget: ReplyBudget
    has_time: bool = True
    opened: OpenRecord | None = None


def answer(
    source: TieredSource, request: pb.Request, kind: str, body: Buffer, max_bytes: int, serving: Serving
) -> Answer:
    state = source.refresh()
    if request.identity and (state is None or state.identity != request.identity):
        raise removed(request.stream)
    if state is None:
        if kind in ("take", "extent", "commit"):
            raise Refused(f"there is no stream {request.stream}", "refused")
        return Answer(pb.Reply())
    if kind in ("read", "take"):
        schema = state.schema
        try:
            found = _samples(source, schema, request, body, max_bytes)
            found.reply.piece_bytes = max_bytes
        except Oversize as large:
            offset = large.offset
            found = source.at(offset, lambda tier: _large(tier, offset, schema, request, max_bytes, serving))
    elif kind == "extent":
        found = _extent(source, request.extent, max_bytes, serving.opened)
    else:
        found = _facts(source, request, kind, body, max_bytes)
    state = source.state or state
    found.reply.state.CopyFrom(state_message(state, request.fields))
    if request.terms and request.terms != state.terms.digest:
        found.reply.state.terms.CopyFrom(pb.Terms(table=state.terms.table))
    return found


def _facts(source: TieredSource, request: pb.Request, kind: str, body: Buffer, max_bytes: int) -> Answer:
    """Answers the requests that read no record."""
    reply = pb.Reply()
    data = None
    if kind == "steps":
        data = source.steps(request.steps.start, min(request.steps.stop, request.steps.start + max_bytes // 16))
    elif kind == "gaps":
        gaps, reply.offset = source.gaps(min(request.gaps.start, _LAST_OFFSET), min(request.gaps.stop, _LAST_OFFSET))
        if len(gaps) > (most := max_bytes // 16):
            reply.offset = gaps[most][0]
        data = np.array(gaps[:most], "<i8")
    elif kind == "times":
        offsets = _offsets(body)
        if not len(offsets) or offsets[0] < 0 or offsets[-1] >= _LAST_OFFSET or (offsets[1:] < offsets[:-1]).any():
            raise Refused("times are given for one or more offsets, which must be sorted")
        data = source.times(offsets[: max_bytes // 8])
    elif kind == "locate":
        reply.offset = source.offset_at(request.locate)
    elif kind == "shards":
        for shard in source.shards(request.shards, _SHARDS):
            paths = {"path": os.fsencode(shard.path), "index_path": os.fsencode(shard.index_path)}
            reply.shards.add(**{**dataclasses.asdict(shard), **paths})
    elif kind == "commit":
        source.local.commit(
            request.commit.name, min(request.commit.offset, _LAST_OFFSET), _position(request.commit.json)
        )
    elif kind == "positions":
        for name, (offset, position) in source.local.committed().items():
            reply.positions.add(name=name, offset=offset, json=json.dumps(position))
    return Answer(reply, None if data is None else data.reshape(-1).view(np.uint8))


def _samples(source: TieredSource, schema: Schema, request: pb.Request, body: Buffer, max_bytes: int) -> Answer:
    """Raises `Oversize` if the first record does not fit a reply."""
    keys = _keys(request)
    offsets: Sequence[int] | Array
    if request.HasField("read"):
        if request.read.columns and (found := _columns(source, schema, request.read, keys, max_bytes)):
            return found
        offsets = range(request.read.start, request.read.stop)
        records = source.read(request.read.start, request.read.stop, max_bytes=max_bytes)
    else:
        offsets = _offsets(body)
        records = source.take(offsets, max_bytes=4 * max_bytes)
        if keys and _drops_little(records, schema, keys):
            return _block(records)
    try:
        return _block(projection.project(records, schema.select(keys)) if keys and len(records) else records)
    except BadRecord as error:
        raise damaged(request.stream, offsets[error.index], error) from None


def _drops_little(records: Records, schema: Schema, keys: list[str]) -> bool:
    """Whether the fields other than `keys` are sent faster than they are removed."""
    chosen = schema.select(keys).fields
    if len(records.data) <= _SPARE_BYTES * len(records):
        return True
    others = [slot for slot in RowLayout(schema).slots if slot.key not in chosen]
    return all(slot.count is not None for slot in others) and sum(slot.size for slot in others) <= _SPARE_BYTES


def _columns(source: TieredSource, schema: Schema, read: pb.Read, keys: list[str], max_bytes: int) -> Answer | None:
    """None if the reader had better get records: the daemon unpacks no value, and sends long strings in pieces."""
    if len(set(keys)) < len(keys) or any(is_packed(schema.fields[key]) for key in keys if key in schema.fields):
        return None
    columns = source.columns(read.start, read.stop, keys)
    count = len(columns[keys[0]])
    while count:
        chunks = [encode_chunk(schema.fields[key], columns[key][:count]) for key in keys]
        if (size := sum(map(len, chunks))) <= max_bytes:
            data = b"".join([part for chunk in chunks for part in (LENGTH.pack(len(chunk)), chunk)])
            return Answer(pb.Reply(columns=count), np.frombuffer(data, np.uint8))
        count = count * max_bytes // size
    return None


def _large(
    tier: BaseSource, offset: int, schema: Schema, request: pb.Request, max_bytes: int, serving: Serving
) -> Answer:
    """The reply for one record that is over `max_bytes`."""
    record = tier.open_record(offset)
    keys = _keys(request)
    if not serving.has_time and record.size > PIECE_BYTES and (keys or not request.takes_outline):
        raise NeedsTime
    try:
        outline = record.outline({slot.feature for slot in RowLayout(schema.select(keys)).slots} if keys else None)
    except BadRecord as error:
        raise damaged(request.stream, offset, error) from None
    if outline.size <= max_bytes:
        return _block(record.assemble(outline))
    if outline.size <= (_WHOLE_BYTES if request.takes_outline else _OLD_CLIENT_BYTES):
        wait = serving.has_time and not request.takes_outline
        if (records := serving.budget.spend(outline.size, lambda: record.assemble(outline), wait=wait)) is not None:
            return _block(records)
        if not request.takes_outline:
            raise NeedsTime
    if not request.takes_outline:
        raise Refused(
            f"{request.stream}: offset {offset} has {outline.size} bytes. Upgrade tfstream to read it", "limit"
        )
    extents = [pb.Extent(offset=offset, position=position, size=size) for position, size in outline.extents]
    reply = pb.Reply(outline=pb.Outline(head=outline.head, extents=extents, foot=outline.foot))
    reply.piece_bytes = _piece_bytes(max_bytes)
    return Answer(reply, None, OpenRecord(offset, record) if tier.is_local else None)


def _extent(source: TieredSource, extent: pb.Extent, max_bytes: int, opened: OpenRecord | None) -> Answer:
    offset = min(extent.offset, _LAST_OFFSET)

    def piece_of(record: StoredRecord, *, keep: bool) -> Answer:
        if not 0 < extent.size <= record.size - extent.position:
            raise Refused(f"the record at offset {offset} has {record.size} bytes, and that extent is not among them")
        data = scratch.empty(min(extent.size, _piece_bytes(max_bytes)))
        record.read_into(data, extent.position)
        return Answer(pb.Reply(piece_bytes=_piece_bytes(max_bytes)), data, OpenRecord(offset, record) if keep else None)

    if opened is not None and opened.offset == offset:
        return piece_of(opened.record, keep=True)
    return source.at(offset, lambda tier: piece_of(tier.open_record(offset), keep=tier.is_local))


def _piece_bytes(max_bytes: int) -> int:
    """A reader has four pieces in flight, where it would have two blocks."""
    return max_bytes // 2


def _block(records: Records) -> Answer:
    return Answer(pb.Reply(block=messages.block_of(records)), records.data)


def _keys(request: pb.Request) -> list[str]:
    return (request.read.keys or request.take.keys)[: limits.FIELDS]


def _offsets(body: Buffer) -> Array:
    if len(body) % 8 or len(body) > 8 * limits.MESSAGE_SAMPLES:
        raise Refused(f"a request holds up to {limits.MESSAGE_SAMPLES} offsets of 8 bytes, not {len(body)} bytes")
    return np.frombuffer(body, "<i8").copy()


def _position(text: str) -> object:
    if len(text) > limits.POSITION_BYTES:
        raise Refused(f"a position of {len(text)} bytes is over the limit of {limits.POSITION_BYTES}", "limit")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Refused("a position must be JSON") from None
