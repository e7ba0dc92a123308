"""Fetches the earlier packets that video frames depend on.

The journal's steps only suggest where they are: before the frame, under its episode's id, with the counters before its
own. The header of each packet then decides. So ids that are used again, or by two episodes at once, cost only time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tfstream.client.sources.chosen_fields import WHOLE_RECORD_BYTES
from tfstream.client.sources.step_pages import GONE, MOST_AT_ONCE, PAGE, StepPages
from tfstream.errors import CorruptionError, ExpiredError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.schema import Schema
from tfstream.schema.video import stored
from tfstream.store.scalars import damaged
from tfstream.store.source import Source
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.frames import Chain
from tfstream.tfrecord.codec.framing import BadRecord

_LONGEST_LOOK = 1 << 16  # offsets that a search looks at in one turn, and past the first sign of a break
_MOST_RIVALS = 1024  # other chains with the same id and counters, before a search gives up


class FramesGone(ExpiredError):
    """The video frames at `offsets`, which are sorted, are *orphans*: they depend on a frame that is gone.

    `trimmed` tells for each whether that frame lay before `first`, where the stream begins: retention has deleted it,
    here or in the stream that this one was forwarded from.
    `start` and `stop` span the first orphans that lie together.
    """

    offsets: Array
    trimmed: Array
    first: int


def _frames_gone(name: str, orphans: dict[int, bool], first: int) -> FramesGone:
    offsets = np.array(sorted(orphans))
    trimmed = np.array([orphans[offset] for offset in offsets.tolist()])
    start = int(offsets[0])
    stop = start + int(np.count_nonzero(offsets - np.arange(len(offsets)) == start))
    cause = "retention has deleted" if trimmed[0] and first else "the stream has lost"
    error = FramesGone(
        f"{name}: the video at offsets {start} up to {stop} is gone: {cause} an earlier frame that it depends on. "
        "A Reader with on_gap='skip' goes on without such samples, and fields= can leave out the video",
        start,
        stop,
    )
    error.offsets = offsets
    error.trimmed = trimmed
    error.first = first
    return error


@dataclass
class _Search:
    """Goes back through the steps, for one chain's missing packets. It has looked at the offsets from `before` on."""

    chain: Chain
    missing: list[int]
    before: int
    reach: int = 0  # how many offsets to look at next
    episode: int = 0
    origin: int = 0  # the counter of the keyframe
    candidates: list[int] = field(default_factory=list)  # offsets to fetch
    rivals: int = 1  # how many candidates for the oldest missing packet to gather, before they are fetched
    gathered: int = 0
    floor: int = 0  # it gives up here
    damaged: bool = False  # it has passed a place where samples were lost


class ChainFinder:
    """For one source. `name` describes it in errors."""

    def __init__(self, source: Source, name: str) -> None:
        self.steps = StepPages(source)
        self._source = source
        self._name = name
        self._spacing = 1.0  # of an episode's steps, in offsets, as the last searches found it
        self._record_bytes = WHOLE_RECORD_BYTES // 16  # of the last fetch
        self._decoders: dict[tuple[str, ...], Decoder] = {}

    def fetch(self, offsets: Array, chains: list[Chain]) -> None:
        """Adds the chains' missing values. `offsets` are those of their rows. Raises `FramesGone` if any is gone."""
        searches = [_Search(chain, chain.missing(), int(offsets[chain.rows[max(chain.rows)][0]])) for chain in chains]
        searches.sort(key=lambda search: search.before)
        for search in searches:
            search.reach = min(_LONGEST_LOOK, int(1.25 * self._spacing * (max(search.chain.rows) - search.missing[0])))
        going = self._begin(searches)
        while going:
            looking = going
            while looking := [search for search in looking if search.gathered < search.rivals and self._open(search)]:
                for search in self._loaded(looking):
                    self._look(search)
            self._take(going)
            going = [each for each in going if each.missing and each.rivals <= _MOST_RIVALS and self._open(each)]
        self._measure(searches, offsets)
        first = self._first()
        orphans: dict[int, bool] = {}
        for search in searches:
            trimmed = search.before <= first and not search.damaged
            for offset in offsets[search.chain.broken_rows()].tolist() if search.missing else ():
                orphans[offset] = orphans.get(offset, True) and trimmed
        if orphans:
            raise _frames_gone(self._name, orphans, first)

    def stored_values(self, schema: Schema, offsets: Array) -> Iterator[tuple[Array, Columns]]:
        """The stored values of these video fields at sorted offsets, in pieces. Leaves out offsets that are gone."""
        keys = tuple(schema.fields)
        if keys not in self._decoders:
            self._decoders[keys] = Decoder(schema, packed=keys)
        while len(offsets):
            piece = offsets[: max(1, WHOLE_RECORD_BYTES // self._record_bytes)]
            try:
                records = self._source.take(piece, keys)
                columns = self._decoders[keys].decode(records)
            except ExpiredError as error:
                self._source.refresh()
                offsets = offsets[(offsets >= self._first()) & ((offsets < error.start) | (offsets >= error.stop))]
                continue
            except BadRecord as error:
                raise damaged(self._name, int(piece[error.index]), error) from None
            self._record_bytes = int(records.sizes.max())
            yield piece, columns
            offsets = offsets[len(piece) :]

    def _first(self) -> int:
        return self._source.state.first if self._source.state else 0

    def _open(self, search: _Search) -> bool:
        """Whether there is anywhere left to look."""
        return search.before > max(search.floor, self._first())

    def _loaded(self, searches: list[_Search], more: int = 0) -> Iterator[_Search]:
        """Yields each once the steps within its reach, and so many `more` after them, are loaded."""
        group: list[_Search] = []
        size = 0
        for search in searches:
            shared = max(0, group[-1].before - search.before + search.reach) if group else 0
            size += search.reach - min(shared, search.reach, group[-1].reach if group else 0) + 2 * PAGE
            group.append(search)
            if size > MOST_AT_ONCE - 2 * _LONGEST_LOOK or search is searches[-1]:
                self.steps.load((max(0, each.before - each.reach), each.before + more) for each in group)
                yield from group
                group = []
                size = 0

    def _begin(self, searches: list[_Search]) -> list[_Search]:
        """Looks up each frame's own step, and takes a first look back. Returns the searches that can go on."""
        going = []
        for search in self._loaded(searches, more=1):
            search.episode, counter, _ = self.steps.between(search.before, search.before + 1)[0].item()
            if counter != GONE:
                search.origin = counter - max(search.chain.rows)
                self._look(search)
                going.append(search)
        return going

    def _look(self, search: _Search) -> None:
        start = max(0, search.before - search.reach)
        steps = self.steps.between(start, search.before)
        search.before = start
        search.reach = min(4 * search.reach, _LONGEST_LOOK)
        counters = steps["step"]
        rows = np.flatnonzero(steps["episode_id"] == search.episode)[::-1]
        rows = rows[(counters[rows] <= search.origin + search.missing[-1]) & (counters[rows] != GONE)]
        missing = set(search.missing)
        passed = False  # a step from before the oldest missing one
        for row, counter in zip(rows.tolist(), counters[rows].tolist(), strict=True):
            if counter - search.origin in missing:
                search.candidates.append(start + row)
                search.gathered += counter - search.origin == search.missing[0]
                if search.gathered == search.rivals:
                    search.before = start + row
                    counters = counters[row:]
                    break
            passed |= counter - search.origin < search.missing[0]
        lost = bool((counters[max(0, self._first() - search.before) :] == GONE).any())
        search.damaged |= lost
        if (lost or passed) and not search.floor:
            search.floor = max(0, search.before - _LONGEST_LOOK)

    def _take(self, searches: list[_Search]) -> None:
        """Fetches the candidates, and keeps those that belong to the chains."""
        askers: dict[int, list[Chain]] = {}
        for search in searches:
            for offset in search.candidates:
                askers.setdefault(offset, []).append(search.chain)
        state = self._source.state
        assert state is not None
        schema = state.schema.select(sorted({search.chain.key for search in searches}))
        for offsets, columns in self.stored_values(schema, np.array(sorted(askers), np.int64)):
            for row, offset in enumerate(offsets.tolist()):
                for chain in askers[offset]:
                    value = columns[chain.key][row] or stored.DEFAULT
                    try:
                        header, _ = stored.parse(value)
                    except CorruptionError as error:
                        raise damaged(self._name, offset, BadRecord(f"{chain.key}: {error}", row)) from None
                    if header.chain == chain.id and header.back not in chain.values:
                        chain.values[header.back] = value
                        chain.offsets[header.back] = offset
        for search in searches:
            search.missing = search.chain.missing()
            search.candidates = []
            search.gathered = 0
            search.rivals *= 2
            if search.missing and any(place < search.missing[0] for place in search.chain.offsets):
                search.floor = search.before  # the chain has a hole
                search.damaged = True

    def _measure(self, searches: list[_Search], offsets: Array) -> None:
        """Sets how far later searches look at first, so that one look nearly always does."""
        spacings = []
        for chain in (search.chain for search in searches if search.chain.offsets):
            oldest = min(chain.offsets)
            newest = max(chain.rows)
            spacings.append((int(offsets[chain.rows[newest][0]]) - chain.offsets[oldest]) / max(1, newest - oldest))
        if spacings:
            self._spacing = max(1.0, sorted(spacings)[len(spacings) * 3 // 4])
