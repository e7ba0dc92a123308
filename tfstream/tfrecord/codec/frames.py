"""Turns the stored values of video fields into frames.

`Decoder(schema, packed=video_keys(schema.fields))` leaves those values as bytes, and `FrameDecoder` takes its columns.
A frame is made only from packets whose headers name its own chain, from the keyframe on and with none left out.
"""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import options_of, video_keys
from tfstream.schema.encodings import parallel
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainDecoder
from tfstream.tfrecord.codec.framing import BadRecord

# What is kept from one call to the next, at most:
DECODER_BYTES = 512 * limits.MIB
PACKET_BYTES = 256 * limits.MIB
FRAME_BYTES = 128 * limits.MIB

_ENTRY_BYTES = 256  # of anything that is kept, besides its data
_REMEMBERED_CHAINS = 1 << 14
_LEAST_PATIENCE = 128  # samples, for which the decoder of a chain that does not go on is kept
_THREADED_BYTES = 64 * limits.KIB  # for smaller frames, threads would mostly wait for the GIL

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_Name = tuple[str, int]  # of a chain: its field's key and its id


def chain_length(field: Field) -> int:
    """The most frames that a producer puts in one chain."""
    return options_of(field)["keyframes"]


class BrokenChains(BadRecord):
    """The frames in `rows`, which are sorted, cannot be decoded: a frame before each in its chain is missing."""

    def __init__(self, message: str, index: int = 0, rows: Array | None = None) -> None:
        super().__init__(message, index)
        self.rows = np.array([index]) if rows is None else rows


class BadFrame(BadRecord):
    """The frame in row `index` fails to decode. If a fetched packet before it is at fault, `offset` says which."""

    offset: int | None = None


@dataclasses.dataclass
class Chain:
    """One call's work on one chain. A frame's *place* is how many steps back its keyframe is."""

    key: str
    field: Field
    id: int
    rows: dict[int, list[int]] = dataclasses.field(default_factory=dict)  # that ask for each place
    values: dict[int, bytes] = dataclasses.field(default_factory=dict)  # by place
    offsets: dict[int, int] = dataclasses.field(default_factory=dict)  # of the values that were fetched
    start: int = 0  # the first place to decode
    decoder: ChainDecoder | None = None
    goes_on: bool = False  # its decoder is kept for a later call

    @property
    def name(self) -> _Name:
        return self.key, self.id

    @property
    def is_full(self) -> bool:
        """Whether the last frame that a producer would give it is asked for."""
        return max(self.rows) + 1 == chain_length(self.field)

    def missing(self) -> list[int]:
        """The sorted places that must be decoded, and have no value."""
        return [place for place in range(self.start, max(self.rows)) if place not in self.values]

    def broken_rows(self) -> list[int]:
        missing = self.missing()
        return [row for place, rows in self.rows.items() if missing and place > missing[0] for row in rows]


def chains_in(schema: Schema, columns: Columns) -> list[Chain]:
    """The chains of these columns' stored values."""
    chains: dict[_Name, Chain] = {}
    for key in video_keys(schema.fields):
        for row, value in enumerate(columns[key].tolist()):
            value = value or stored.DEFAULT
            try:
                (chain_id, place), _ = stored.parse(value)
            except CorruptionError as error:
                raise BadFrame(f"{key}: {error}", row) from None
            if (chain := chains.get((key, chain_id))) is None:
                chain = chains[key, chain_id] = Chain(key, schema.fields[key], chain_id)
            chain.rows.setdefault(place, []).append(row)
            chain.values[place] = value
    return list(chains.values())


class FrameDecoder:
    """For one thread at a time. Given values in their stored order, it decodes each packet once.

    For that it keeps a decoder for each open chain. One that it has to give up starts again from the keyframe.
    """

    def __init__(self) -> None:
        self.keeps_frames = False
        """Set it if calls in order ask for the same frames again, as windows that overlap do."""
        self.clear()

    def clear(self) -> None:
        """Frees all that is kept."""
        self._decoders: _Recent[_Name, ChainDecoder] = _Recent(DECODER_BYTES)
        self._spare: defaultdict[str, list[ChainDecoder]] = defaultdict(list)
        self._packets: _Recent[_Name, dict[int, bytes]] = _Recent(PACKET_BYTES)
        self._frames: _Recent[tuple[_Name, int], Array] = _Recent(FRAME_BYTES)
        self._clock = 0  # the samples of the calls in order
        self._used: _Recent[_Name, int] = _Recent(_REMEMBERED_CHAINS * _ENTRY_BYTES)  # when, for each open chain
        self._turn = 0.0  # the longest time that a chain has lately waited for its next frame

    def decode(
        self,
        schema: Schema,
        columns: Columns,
        fetch: Callable[[list[Chain]], None] | None = None,
        in_order: bool = True,
    ) -> Columns:
        """`columns`, with frames in place of the stored values of `schema`'s video fields.

        `fetch` adds what it can find of some chains' missing values. Without it, those of earlier calls are used.
        Unless the call is `in_order`, it neither uses nor keeps anything of the chains of other calls.
        After `BrokenChains` nothing has changed, so the call can be repeated without those rows.
        """
        keys = video_keys(schema.fields)
        frames = {key: np.empty((len(columns[key]), *_shape(schema.fields[key])), np.uint8) for key in keys}
        chains = chains_in(schema, columns)
        if in_order:
            chains = [chain for chain in chains if self._resume(chain, frames[chain.key])]
        if incomplete := [chain for chain in chains if chain.missing()]:
            if fetch is not None:
                fetch(incomplete)
            _check_whole(incomplete)
        if in_order and chains:
            self._lend_decoders(chains, len(columns[keys[0]]))
        if any(math.prod(column.shape[1:]) >= _THREADED_BYTES for column in frames.values()):
            parallel.run(lambda chain: self._run(chain, frames[chain.key]), chains)
        else:
            for chain in chains:
                self._run(chain, frames[chain.key])
        for chain in chains if in_order else ():
            self._keep(chain, frames[chain.key], with_packets=fetch is None)
        return {**columns, **frames}

    def _resume(self, chain: Chain, out: Array) -> bool:
        """Takes what earlier calls have left of a chain. Returns whether any of its frames must still be decoded."""
        for place in list(chain.rows) if self.keeps_frames else ():
            if (frame := self._frames.get((chain.name, place))) is not None:
                out[chain.rows.pop(place)] = frame
        if not chain.rows:
            return False
        chain.values.update(self._packets.get(chain.name) or {})
        decoder = self._decoders.get(chain.name)
        if decoder is not None and (last := decoder.last) is not None and last.back < min(chain.rows):
            chain.start = last.back + 1
        return True

    def _lend_decoders(self, chains: list[Chain], samples: int) -> None:
        """Gives the chains their decoders, and makes room for those that will be kept.

        A reader that skips samples misses the end of many chains. One that has missed four turns counts as ended.
        """
        chains.sort(key=lambda chain: self._decoders.get(chain.name) is None)  # those that have one keep it, or free it
        self._turn -= samples / _LEAST_PATIENCE  # so that one long pause is forgotten
        room = DECODER_BYTES
        for chain in chains:
            chain.decoder = self._decoders.pop(chain.name)
            size = _decoder_bytes(chain.field)
            chain.goes_on = not chain.is_full and (size <= room or room == DECODER_BYTES)
            room -= size * chain.goes_on
            self._turn = max(self._turn, self._clock - (self._used.pop(chain.name) or self._clock))
        ended = self._clock - max(_LEAST_PATIENCE, 4 * self._turn)
        self._clock += samples
        for name, decoder in self._decoders.oldest_first():
            if self._decoders.size <= room and (self._used.get(name) or 0) >= ended:
                break
            self._decoders.pop(name)
            self._spare[name[0]].append(decoder)

    def _run(self, chain: Chain, out: Array) -> None:
        """Runs on any thread."""
        spare = self._spare[chain.key]
        decoder = chain.decoder
        if decoder is None:
            with suppress(IndexError):
                decoder = spare.pop()
        decoder = decoder or ChainDecoder(chain.field)
        for place in range(chain.start, max(chain.rows) + 1):
            try:
                decoder.advance(chain.values[place])
            except CorruptionError as error:
                row = min(rows[0] for later, rows in chain.rows.items() if later >= place)
                bad = BadFrame(f"{chain.key}: {error}", chain.rows.get(place, [row])[0])
                bad.offset = chain.offsets.get(place)
                raise bad from None
            if rows := chain.rows.get(place):
                decoder.pixels(out[rows[0]])
                for row in rows[1:]:
                    out[row] = out[rows[0]]
        if chain.goes_on:
            chain.decoder = decoder
        else:
            spare.append(decoder)

    def _keep(self, chain: Chain, out: Array, with_packets: bool) -> None:
        if chain.goes_on and chain.decoder is not None:
            size = min(_decoder_bytes(chain.field), DECODER_BYTES - _ENTRY_BYTES)
            self._decoders.put(chain.name, chain.decoder, size)
            self._used.put(chain.name, self._clock, 0)
        if with_packets and chain.is_full:
            self._packets.pop(chain.name)
        elif with_packets:
            self._packets.put(chain.name, chain.values, sum(map(len, chain.values.values())))
        for place, rows in chain.rows.items() if self.keeps_frames else ():
            self._frames.put((chain.name, place), out[rows[0]].copy(), out[0].nbytes)


class _Recent(Generic[_Key, _Value]):
    """The values that were put last, up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._entries: OrderedDict[_Key, tuple[_Value, int]] = OrderedDict()

    def get(self, key: _Key) -> _Value | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def pop(self, key: _Key) -> _Value | None:
        value, size = self._entries.pop(key, (None, 0))
        self.size -= size
        return value

    def put(self, key: _Key, value: _Value, size: int) -> None:
        self.pop(key)
        self._entries[key] = value, size + _ENTRY_BYTES
        self.size += size + _ENTRY_BYTES
        while self.size > self._limit:
            self.pop(next(iter(self._entries)))

    def oldest_first(self) -> Iterator[tuple[_Key, _Value]]:
        """Yields the oldest entry for as long as there is one. The caller pops it, or stops."""
        while self._entries:
            key = next(iter(self._entries))
            yield key, self._entries[key][0]


def _check_whole(chains: list[Chain]) -> None:
    if broken := sorted((row, chain.key) for chain in chains for row in chain.broken_rows()):
        row, key = broken[0]
        message = f"{key}: this video frame cannot be decoded, because an earlier frame that it depends on is missing"
        raise BrokenChains(message, row, np.unique([row for row, _ in broken]))


def _shape(field: Field) -> list[int]:
    return [side or 0 for side in field.shape]


def _decoder_bytes(field: Field) -> int:
    """Measured: its tables, and a few pictures."""
    return 704 * limits.KIB + 6 * math.prod(_shape(field)[:2])
