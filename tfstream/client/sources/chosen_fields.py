"""The schema under which one reader decodes all its sources. It only ever gains fields."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tfstream import limits
from tfstream.client.arguments import field_names
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.field import is_text
from tfstream.schema.schema import Schema
from tfstream.store.state import StreamState
from tfstream.tfrecord.codec.decoder import DecodeBudget
from tfstream.tfrecord.codec.frames import FrameDecoder

if TYPE_CHECKING:
    from tfstream.client.sources.feed import Feed

FETCH_BYTES = limits.MIB
WHOLE_RECORD_BYTES = 16 * limits.MIB  # fetched at once for a few of their fields, since a root gives whole records


class Widened(Exception):
    """The schema gained a field during a fetch, so the batch may be too large. The caller plans it again."""


class ChosenFields:
    """`whole` merges the schemas of all sources seen so far, and `schema` is the part of it that `fields` names."""

    def __init__(self, fields: str | Iterable[str] | None) -> None:
        self.fields = field_names(fields)
        self.feeds: Sequence[Feed] = ()
        self.whole: Schema | None = None
        self.schema = Schema(())
        self.allowance = DecodeBudget(self.schema)
        self.has_video = False
        self.frames = FrameDecoder()  # one for all sources, so that its bounds hold for the reader
        self._by_identity: dict[bytes, Feed] = {}
        self._sizes_vary = True
        self._record_bytes = 0.0
        self._last_count = 0

    def include(self, feed: Feed, state: StreamState) -> None:
        """Adds a source's fields. Before a chosen field is called missing, all other sources are asked for it."""
        whole = self._merged(self.whole, feed, state)
        if whole is self.whole:
            return
        try:
            self.schema = self.part_of(whole)
        except SchemaError:
            whole, self.schema = self._ask_others(whole, [other for other in self.feeds if other is not feed])
        self.whole = whole
        self.allowance = DecodeBudget(self.schema)
        self.has_video = bool(video_keys(self.schema.fields))
        self._sizes_vary = any(None in f.shape or is_text(f) or f.encoding for f in whole.fields.values())

    def part_of(self, whole: Schema) -> Schema:
        if whole is self.whole:
            return self.schema
        return whole if self.fields is None else whole.select(self.fields)

    def expect(self, schema: Schema | None) -> None:
        if schema is not None and schema is not self.schema:
            raise Widened

    def measure(self, sizes: Array) -> None:
        """Notes the record sizes of a fetch, for `affordable`."""
        self._record_bytes = max(float(sizes.mean() if self._sizes_vary else sizes[0]), 0.9 * self._record_bytes)
        self._last_count = len(sizes)

    def affordable(self) -> int:
        """How many samples to fetch at once. Where sizes vary, the last fetch predicts little, so it grows slowly."""
        if not self._record_bytes:
            return 1
        count = min(max(1, int(FETCH_BYTES / self._record_bytes)), self.allowance.count)
        return min(count, 4 * self._last_count, 1024) if self._sizes_vary else count

    def _ask_others(self, whole: Schema, others: list[Feed]) -> tuple[Schema, Schema]:
        for other in others:
            if (state := other.peek()) is not None:
                whole = self._merged(whole, other, state)
        try:
            return whole, whole.select(self.fields or ())
        except SchemaError as error:
            raise SchemaError(naming_down(str(error), others)) from None

    def _merged(self, whole: Schema | None, feed: Feed, state: StreamState) -> Schema:
        twin = self._by_identity.setdefault(state.identity, feed)
        if twin is not feed:
            raise BadArgument(f"{twin.address} and {feed.address} hold the very same stream. List only one of them")
        if whole is None or len(self._by_identity) == 1:
            return state.schema
        try:
            state.schema.extend(whole)
            return whole.extend(state.schema)
        except SchemaError as error:
            raise SchemaError(f"{feed} does not match the other sources: {error}") from None


def naming_down(message: str, feeds: Iterable[Feed]) -> str:
    """The message, followed by the sources that are down, if any."""
    down = [feed.address for feed in feeds if not feed.up()]
    return f"{message} (no answer from {', '.join(down):.400})" if down else message
