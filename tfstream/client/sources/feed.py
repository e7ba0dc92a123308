"""One source of a reader. Every state that the source shows is merged into the reader's schema before decoding."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from functools import partial

from tfstream.client.sources.chains import ChainFinder
from tfstream.client.sources.chosen_fields import ChosenFields
from tfstream.client.sources.next_block import NextBlock
from tfstream.client.sources.probe import Probe
from tfstream.errors import CorruptionError, ExpiredError, Timeout
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.schema import Schema
from tfstream.store.source import Source
from tfstream.store.state import StreamState
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.frames import BadFrame
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.scattered import Scattered

OFFSET_BITS = 48  # in a batch's offsets; the bits above them hold the source's index in its list


class Feed:
    """`state` is the last state that the source showed. It may be read while the source is down; `source` may not."""

    def __init__(
        self, open_stream: Callable[[str], Source], address: str, stream: str, index: int, chosen: ChosenFields
    ) -> None:
        self.source = source = open_stream(stream)
        self.address = address
        self.index = index
        self.base = index << OFFSET_BITS
        self.state: StreamState | None = None
        self.stream = stream
        self._open_stream = open_stream
        self._others: dict[str, Source] = {}
        self._chosen = chosen
        self._keys: list[str] | None = None  # the fields to ask for; None for all
        self._decoders: dict[tuple[str, ...] | None, Decoder] = {}  # by the keys that they decode; None for all chosen
        self._decoded_schema: Schema | None = None  # the chosen fields that `_decoders` were made for
        self._next_block = NextBlock(source)
        self.chains = ChainFinder(source, str(self))
        self.probe = Probe(source, str(self))
        self.up = self.probe.up

    def __str__(self) -> str:
        return f"stream {self.stream} at {self.address}"

    @property
    def schema(self) -> Schema | None:
        """The fields of all the reader's sources, chosen or not."""
        return self._chosen.whole

    @property
    def chosen(self) -> Schema:
        """The fields that the reader decodes."""
        return self._chosen.schema

    @property
    def has_video(self) -> bool:
        return self._chosen.has_video

    def open(self, stream: str) -> Source:
        """Another stream at this address, with the same keys and timeouts. It is closed with this feed."""
        if stream not in self._others:
            self._others[stream] = self._open_stream(stream)
        return self._others[stream]

    def close(self) -> None:
        self._next_block.close()
        self.probe.close()
        self._chosen.frames.clear()
        for source in self._others.values():
            source.close()

    def refresh(self, until: int = 0, wait: float = 0.0) -> StreamState | None:
        self.source.refresh(until, wait)
        self._adopt()
        return self.state

    def peek(self) -> StreamState | None:
        """The state of one of many sources, if it answers. Neither `state` nor the schema changes."""
        if not self.up():
            return None
        try:
            return self.source.refresh()
        except Timeout:
            self.mark_down()
            return None

    def mark_down(self) -> None:
        self.probe.report()
        self.probe.start()

    def read(self, start: int, stop: int, wait: float = 0.0) -> Records:
        while True:
            records = self._next_block.take(start, stop) or self.source.read(start, stop, self._keys, wait)
            if not self._adopt():
                if self.source.is_local:
                    self._next_block.begin(records, start + len(records), stop)
                return records

    def take(self, offsets: Array, in_order: bool, keys: tuple[str, ...] | None = None) -> Records | Scattered:
        """Offsets `in_order` are copied, so that the source prefetches. Others stay in mapped shards, if any.

        `keys` names the only fields that are needed, among the chosen ones.
        """
        while True:
            asked = self._asked_for(keys)
            found = None if in_order else self.source.scatter(offsets)
            records = found or self.source.take(offsets, asked)
            self._adopt()
            if asked is None or asked == self._asked_for(keys):
                self._chosen.measure(records.sizes)
                return records

    def _asked_for(self, keys: tuple[str, ...] | None) -> list[str] | None:
        if keys is None or self.state is None:
            return self._keys
        return [key for key in keys if key in self.state.schema.fields] or self._keys

    def decode(
        self,
        records: Records | Scattered,
        offsets: Array,
        keys: tuple[str, ...] | None = None,
        in_order: bool = True,
        into: Columns | None = None,
    ) -> Columns:
        """For video it also fetches the packets that these frames depend on, and may raise `FramesGone`.

        `in_order` says that the next call is likely to go on with the same episodes. `into` is as for
        `Decoder.decode_into`, and not for video.
        """
        schema = self._chosen.schema
        if schema is not self._decoded_schema:
            self._decoders = {}
            self._decoded_schema = schema
        if (decoder := self._decoders.get(keys)) is None:
            part = schema if keys is None else schema.select(keys)
            decoder = self._decoders[keys] = Decoder(part, packed=video_keys(part.fields))
        try:
            columns = decoder.decode_into(records, into)
            if self._chosen.has_video:
                fetch = partial(self.chains.fetch, offsets)
                columns = self._chosen.frames.decode(decoder.schema, columns, fetch, in_order)
        except BadRecord as error:
            fetched = error.offset if isinstance(error, BadFrame) else None
            offset = offsets[error.index] if fetched is None else fetched
            raise CorruptionError(
                f"{self}: the sample at offset {offset} is damaged: {error}. "
                "`tfstream verify` shows the extent, and `tfstream repair` saves the rest"
            ) from error
        self._chosen.allowance.measure(columns)
        return columns

    def offset_at(self, when: datetime) -> int:
        return self.source.offset_at(max(0, min(round(when.timestamp() * 1e6) * 1000, 2**63 - 1)))

    def start_at(self, when: datetime) -> int:
        """As `offset_at`, but raises `ExpiredError` if retention has deleted a sample that was stored since `when`."""
        offset = self.offset_at(when)
        first = self.source.state.first if self.source.state else 0
        if offset < first:
            raise ExpiredError(
                f"{self}: retention has deleted the offsets below {first}, and some of them were stored since {when}. "
                "Start at that offset, or at a later time",
                offset,
                first,
            )
        return offset

    def gap(self, error: ExpiredError) -> tuple[int, int]:
        """The offsets that `error` shows to be gone. They start at 0 if it was retention that took them."""
        state = self.refresh()
        first = state.first if state else 0
        return (0, max(first, error.stop)) if error.start < first else (error.start, error.stop)

    def _adopt(self) -> bool:
        """Copies the source's state. True if it brought a chosen field that the last request did not ask for."""
        state = self.source.state
        if state is self.state:
            return False
        keys = self._keys
        if state is not None and (self.state is None or len(state.schema) != len(self.state.schema)):
            self._chosen.include(self, state)
            if self._chosen.fields is not None:
                self._keys = [key for key in self._chosen.schema.fields if key in state.schema.fields] or None
        self.state = state
        return keys is not None and keys != self._keys
