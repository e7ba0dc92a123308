"""A stream behind a daemon's reader socket, as a `Source`."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.sources.pieces import fetch_record
from tfstream.client.sources.read_ahead import ReadAhead
from tfstream.client.transport.requests import Requester
from tfstream.errors import CorruptionError, ExpiredError, RefusedError, StorageError
from tfstream.objects.backend import is_url
from tfstream.schema import json_form
from tfstream.schema.batch import Array, Columns
from tfstream.schema.rows import LENGTH, Buffer
from tfstream.store.format.column_file import decode_chunk
from tfstream.store.format.layout import check_log_name, check_name
from tfstream.store.scalars import ScalarDecoders
from tfstream.store.source import Source, add_gap
from tfstream.store.state import STEP, Shard, StreamState
from tfstream.store.terms import Terms
from tfstream.tfrecord.codec.framing import Records
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb

_LONGEST_HOLD = 1.0


class DaemonSource(Source):
    answers_with_state = True

    def __init__(self, caller: Requester, stream: str) -> None:
        self._caller, self._stream = caller, check_log_name(stream)
        self._state: StreamState | None = None
        self._scalars = ScalarDecoders(stream)
        self._unknown_kinds: set[str | None] = set()
        self._ahead = ReadAhead()

    @property
    def state(self) -> StreamState | None:
        return self._state

    def refresh(self, until: int = 0, wait: float = 0.0) -> StreamState | None:
        deadline = time.monotonic() + wait
        while True:
            held = min(max(0.0, deadline - time.monotonic()), _LONGEST_HOLD)
            self._call(self._request(watch=pb.Watch(until=until, wait_ms=round(held * 1000))), held=held)
            state = self.state
            if held < _LONGEST_HOLD or (state is not None and (state.end >= until or state.finished)):
                return state

    def read(
        self,
        start: int,
        stop: int,
        keys: Sequence[str] | None = None,
        wait: float = 0.0,
        *,
        max_bytes: int | None = None,
    ) -> Records:
        there = self.state is not None and start < self.state.end
        if not there and wait > _LONGEST_HOLD:
            self.refresh(start + 1, wait)
            wait = 0.0
        return self._records(*self._block(start, stop, keys, 0.0 if there else wait))

    def take(self, offsets: Array, keys: Sequence[str] | None = None) -> Records:
        if len(offsets) and offsets.min() < 0:
            raise RefusedError(f"{self._stream} has no offset {offsets.min()}")
        parts, done, most = [], 0, limits.MESSAGE_SAMPLES
        while done < len(offsets):
            asked = offsets[done : done + most].astype("<i8")
            request = self._request(take=pb.Take(keys=keys), takes_outline=True)
            parts.append(self._records(*self._call(request, asked.tobytes())))
            if not 0 < len(parts[-1]) <= len(asked):
                raise CorruptionError(f"the daemon gave {len(parts[-1])} records for {len(asked)} offsets")
            done, most = done + len(parts[-1]), min(2 * len(parts[-1]), limits.MESSAGE_SAMPLES)
        return Records.join(parts)

    def steps(self, start: int, stop: int) -> Array:
        body = self._call(self._request(steps=pb.Range(start=start, stop=stop)))[1]
        if len(body) % STEP.itemsize:
            raise CorruptionError(f"an answer of {len(body)} bytes does not hold whole steps")
        return np.frombuffer(body, STEP).copy()

    def prefetch_steps(self, ranges: Sequence[tuple[int, int]]) -> None:
        for start, stop in ranges:
            self._caller.send_ahead(self._request(steps=pb.Range(start=start, stop=stop)))

    def columns(self, start: int, stop: int, keys: Sequence[str]) -> Columns:
        if (state := self.state) is None or not all(key in state.schema.fields for key in keys):
            state = self.refresh()
        if state is None:
            return self._scalars.decode(None, keys, Records.join([]), start)
        chosen = self._scalars.of(state.schema, keys).schema
        reply, body = self._block(start, stop, list(chosen.fields), 0.0, columns=True)
        if not reply.columns:
            return self._scalars.decode(
                state.schema, keys, self._records(reply, body).slice(0, chosen.affordable), start
            )
        columns = {}
        rest = memoryview(body)
        for key, field in chosen.fields.items():
            end = LENGTH.size + int.from_bytes(rest[: LENGTH.size], "little")
            columns[key] = decode_chunk(field, rest[LENGTH.size : end], reply.columns)
            rest = rest[end:]
        return columns

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        found: list[tuple[int, int]] = []
        offset = max(start, 0)
        while offset < stop:
            answer = self._call_if_known(self._request(gaps=pb.Range(start=offset, stop=min(stop, 1 << 63))))
            if answer is None:
                return self._gaps_by_reading(start, stop)
            for low, high in np.frombuffer(answer[1], "<i8").reshape(-1, 2).tolist():
                add_gap(found, low, high)
            offset = answer[0].offset
            if self.state is None or offset >= self.state.end:
                break
        return found

    def times(self, offsets: Array) -> Array:
        times = np.full(len(offsets), -1, np.int64)
        done = int(offsets.searchsorted(0))
        while done < len(offsets):
            asked = offsets[done : done + limits.MESSAGE_SAMPLES].astype("<i8")
            answer = self._call_if_known(self._request(times=pb.Empty()), asked.tobytes())
            if answer is None or not len(found := np.frombuffer(answer[1], "<i8")):
                break
            times[done : done + len(found)] = found
            done += len(found)
        return times

    def _gaps_by_reading(self, start: int, stop: int) -> list[tuple[int, int]]:
        """For a daemon that knows no request for gaps: reads one field of the shards that have lost records."""
        found: list[tuple[int, int]] = []
        shards = self.shards(start)
        for number, shard in enumerate(shards):
            assert self.state is not None
            offset = max(start, shard.first)
            end = min(stop, shard.first + shard.count)
            while shard.lost and offset < end:
                try:
                    offset += len(self.read(offset, end, list(self.state.schema.fields)[:1]))
                except ExpiredError as error:
                    add_gap(found, offset, min(error.stop, end))
                    offset = error.stop
            if number + 1 < len(shards):
                add_gap(found, end, min(stop, shards[number + 1].first))
        return found

    def offset_at(self, time_ns: int) -> int:
        return int(self._call(self._request(locate=max(0, min(time_ns, (1 << 63) - 1))))[0].offset)

    def shards(self, start: int = 0, most: int | None = None) -> list[Shard]:
        found: list[Shard] = []
        while True:
            listed = self._call(self._request(shards=start))[0].shards
            for s in listed:
                path, index = (p if is_url(p) else Path(p) for p in map(os.fsdecode, (s.path, s.index_path)))
                found.append(
                    Shard(path, index, s.first, s.count, s.size, s.sealed, s.fields, s.lost, s.started, s.ended)
                )
            if not listed or not found[-1].sealed or self.state is None:
                return found[:most]
            start = found[-1].first + found[-1].count
            if start >= self.state.end or (most is not None and len(found) >= most):
                return found[:most]

    def commit(self, name: str, offset: int, position: Any) -> None:
        commit = pb.Position(name=check_name(name, "reader"), offset=offset, json=json.dumps(position))
        self._call(self._request(commit=commit))

    def committed(self) -> dict[str, tuple[int, Any]]:
        stored = self._call(self._request(positions=pb.Empty()))[0].positions
        return {position.name: (position.offset, json.loads(position.json)) for position in stored}

    def annotate(self, writer: bytes, number: int, seen: int, episode_id: int, values: str) -> None:
        annotate = pb.Annotate(writer=writer, number=number, seen=seen, episodes=[episode_id], values=[values])
        self._call(self._request(annotate=annotate))

    def close(self) -> None:
        self._caller.close()

    def _block(
        self, start: int, stop: int, keys: Sequence[str] | None, held: float, *, columns: bool = False
    ) -> tuple[pb.Reply, Buffer]:
        """The answer to a `Read`. The ranges that follow are asked for at once, so the daemon never waits for us."""

        def request(start: int, stop: int, held: float = 0.0) -> pb.Request:
            read = pb.Read(start=start, stop=min(stop, 1 << 63), keys=keys, wait_ms=round(held * 1000), columns=columns)
            return self._request(read=read, takes_outline=True)

        if (early := self._ahead.at(start, stop)) and self._caller.is_ahead(asked := request(*early)):
            reply, body = self._call(asked, may_be_overtaken=True)
        else:
            self._ahead.clear()
            reply, body = self._call(request(start, stop, held), held=held)
        end = 0 if self.state is None else min(stop, self.state.end)
        for low, high in self._ahead.after(start, reply, len(body), end):
            self._caller.send_ahead(request(low, high))
        return reply, body

    def _records(self, reply: pb.Reply, body: Buffer) -> Records:
        if reply.HasField("outline"):
            return fetch_record(self._caller, self._request, reply)
        return messages.records_of(reply.block, body)

    @property
    def _terms(self) -> Terms:
        return Terms() if self.state is None else self.state.terms

    def _request(self, **kind: Any) -> pb.Request:
        state = self.state
        identity, fields = (state.identity, len(state.schema)) if state else (b"", 0)
        return pb.Request(stream=self._stream, identity=identity, fields=fields, terms=self._terms.digest, **kind)

    def _call_if_known(self, request: pb.Request, body: bytes = b"") -> tuple[pb.Reply, Buffer] | None:
        """None if the daemon is too old for this kind of request. It logs each refusal, so it is asked only once."""
        if (kind := request.WhichOneof("kind")) not in self._unknown_kinds:
            try:
                return self._call(request, body)
            except RefusedError as error:
                if "does not know that kind of request" not in str(error):
                    raise
                self._unknown_kinds.add(kind)
        return None

    def _call(
        self, request: pb.Request, body: bytes = b"", held: float = 0.0, *, may_be_overtaken: bool = False
    ) -> tuple[pb.Reply, Buffer]:
        reply, data = self._caller.call(request, body, held)
        if reply.HasField("state"):
            told, known = reply.state, self.state
            if known is not None and not told.schema and not told.HasField("terms"):
                news = told.end - known.end, told.first - known.first, told.finished - known.finished
                if not any(news) or (may_be_overtaken and min(news) < 0):
                    return reply, data
            if known is not None and told.end < known.end:
                raise StorageError(
                    f"{self._stream} ends at {told.end}, but had {known.end} samples. Was its root restored?"
                )
            schema = known.schema if known and not told.schema else json_form.loads(told.schema)
            terms = Terms(told.terms.table) if told.HasField("terms") else self._terms
            state = StreamState(told.identity, schema, told.first, told.end, told.finished, terms)
            if known is not None and not state.continues(known):
                raise StorageError(
                    f"{self._stream} has other samples below offset {known.end} than it had. Was its root restored?"
                )
            self._state = state
        return reply, data
