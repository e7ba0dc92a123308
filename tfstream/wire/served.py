"""What the protocol needs of a store. `tfstream.store` provides it, and documents each method."""

from __future__ import annotations

from typing import Any, Literal, Protocol

from tfstream.schema import json_form
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.wire import messages_pb2 as pb


class State(Protocol):
    @property
    def identity(self) -> bytes: ...
    @property
    def schema(self) -> Schema: ...
    @property
    def first(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def finished(self) -> bool: ...


class Seat(Protocol):
    expected: int
    durable: int
    mark: bytes


class Log(Protocol):
    name: str

    @property
    def state(self) -> State | None: ...
    @property
    def buffered_bytes(self) -> int: ...
    def pause(self) -> str: ...
    def greet(
        self, key: tuple[bytes, bool], proposal: Schema | None, *, identity: bytes, confirmed: int, sent: int, seen: int
    ) -> tuple[State, Seat] | Literal["absent", "later"]: ...
    def holds(self, seat: Any) -> bool: ...
    def offer(
        self, seat: Any, number: int, count: int, fields: int, data: Buffer, skipped: int, mark: bytes
    ) -> None: ...
    def submit(self) -> None: ...
    def advanced(self) -> set[Any]: ...
    def finish(self) -> State | None: ...


class Logs(Protocol):
    def open(self, name: str, *, create: bool) -> Log | None: ...


def state_message(state: State, known_fields: int) -> pb.State:
    schema = json_form.dumps(state.schema) if len(state.schema) > known_fields else ""
    return pb.State(identity=state.identity, schema=schema, first=state.first, end=state.end, finished=state.finished)
