"""Answers one request of the reader socket, from a stream's files. It never waits for samples."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array
from tfstream.schema.rows import Buffer
from tfstream.store.archive.tiered_source import TieredSource
from tfstream.store.state import StreamState
from tfstream.tfrecord.codec import projection
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_server import state_message
from tfstream.wire.messages import Refused

Answer = tuple[pb.Reply, Array | None]
_SHARDS = 2000  # in one reply
_LAST_OFFSET = 1 << 62


def answer(source: TieredSource, request: pb.Request, kind: str, body: Buffer, max_bytes: int) -> Answer:
    """The reply, without the request's id, and its body."""
    reply = pb.Reply()
    data = None
    state = source.refresh()
    if request.identity and (state is None or state.identity != request.identity):
        raise messages.vanished(request.stream)
    if state is None:
        if kind in ("take", "commit"):
            raise Refused(f"there is no stream {request.stream}", "refused")
        return reply, None
    if kind in ("read", "take"):
        records = _records(source, state, request, body, max_bytes)
        reply.block.CopyFrom(messages.block_of(records))
        data = records.data
    elif kind == "steps":
        data = source.steps(request.steps.start, min(request.steps.stop, request.steps.start + max_bytes // 16))
        data = data.view(np.uint8)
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
    state = source.state or state
    reply.state.CopyFrom(state_message(state, request.fields))
    if request.terms and request.terms != state.terms.digest:
        reply.state.terms.CopyFrom(pb.Terms(table=state.terms.table))
    return reply, data


def _records(source: TieredSource, state: StreamState, request: pb.Request, body: Buffer, max_bytes: int) -> Records:
    keys = request.read.keys or request.take.keys
    offsets: Sequence[int] | Array
    if request.HasField("read"):
        offsets = range(request.read.start, request.read.stop)
        records = source.read(request.read.start, request.read.stop, max_bytes=max_bytes)
    elif len(body) % 8 or len(body) > 8 * limits.MESSAGE_SAMPLES:
        raise Refused(f"a Take holds up to {limits.MESSAGE_SAMPLES} offsets of 8 bytes, not {len(body)} bytes")
    else:
        offsets = np.frombuffer(body, "<i8").copy()
        records = source.take(offsets, max_bytes=4 * max_bytes)
    if not keys or not len(records):
        return records
    try:
        return projection.project(records, state.schema.select(keys[: limits.FIELDS]))
    except BadRecord as error:
        raise CorruptionError(f"{request.stream}: offset {offsets[error.index]} is damaged: {error}") from None


def _position(text: str) -> object:
    if len(text) > limits.POSITION_BYTES:
        raise Refused(f"a position of {len(text)} bytes is over the limit of {limits.POSITION_BYTES}", "limit")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Refused("a position must be JSON") from None
