"""Copies the selected samples or episodes of an export into its splits. No split ever has a part of an episode."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from tfstream import limits
from tfstream.client.episodes import Episode
from tfstream.datasets.episode_keys import EPISODE, has_episodes
from tfstream.datasets.formats import rlds
from tfstream.datasets.formats.export import SampleBlock, SelectedEpisode
from tfstream.datasets.formats.shard_output import SplitWriter, distribute
from tfstream.datasets.shuffle_split import SplitFractions
from tfstream.datasets.stream_range import StreamRange
from tfstream.errors import BadArgument
from tfstream.schema.batch import Array
from tfstream.schema.rows import RowLayout, Rows
from tfstream.schema.schema import Schema
from tfstream.store.format.annotation import Value
from tfstream.store.state import Shard
from tfstream.text import first_few
from tfstream.tfrecord.codec.decoder import DecodeBudget, Decoder
from tfstream.tfrecord.codec.framing import Records

_GROUP_BYTES = 4 * limits.MIB  # of steps that are fetched and encoded at once
_GROUP_STEPS = 1 << 14

_ShardPart = tuple[StreamRange, Shard, int, int]  # with the start and the stop of the offsets to export


class ExportJob:
    """Copies ranges into splits, and counts what it links and leaves out. `exclude` is checked before any copying."""

    def __init__(self, ranges: list[StreamRange], fractions: SplitFractions, exclude: list[Any]) -> None:
        self._ranges = ranges
        self._fractions = fractions
        self._key_of_id = ranges[0].episode_keys().of_given(exclude) if exclude else {}
        self._exclude = set(self._key_of_id.values())
        self._found: set[Any] = set()  # the keys in `_exclude` that the ranges have
        self._exported: dict[StreamRange, set[int]] = {each: set() for each in ranges}  # ids, if there are annotations
        self._annotations: dict[StreamRange, dict[int, dict[str, Value]]] = {}  # of the exported episodes
        self.linked = self.incomplete = self.excluded = self.skipped = self.partly_selected = 0

    @property
    def not_found(self) -> tuple[Any, ...]:
        return tuple(given for given, key in self._key_of_id.items() if key not in self._found)

    def annotated(self, signed: bool) -> Iterator[tuple[int, int, dict[str, Value]]]:
        """The range's index, id and values of each exported episode that has any. Unless `signed`, ids are as sent."""
        for index, (stream_range, by_id) in enumerate(self._annotations.items()):
            unsigned = by_id and not signed and stream_range.state.schema.fields[EPISODE].dtype == np.uint64
            for episode in sorted(by_id):
                yield index, episode % 2**64 if unsigned else episode, by_id[episode]

    def _read_annotations(self) -> None:
        self._annotations = {each: each.annotations(ids) for each, ids in self._exported.items()}

    def _refuse_unknown_ids(self) -> None:
        """An id that was not found is a mistake, unless its episode may lie outside the ranges."""
        if self.not_found and all(stream_range.is_whole_stream() for stream_range in self._ranges):
            raise BadArgument(
                f"exclude names episodes that are not in {first_few(self._ranges)}: "
                f"{ids_text(self.not_found)}. Correct those ids, or take them off the list"
            )

    # One record a sample

    def copy_samples(self, writers: list[SplitWriter], bar: tqdm[Any]) -> None:
        for _, _, splits, records in self._routed_records(bar, writers):
            distribute(records, splits, writers)

    def samples(self, schema: Schema, bar: tqdm[Any], packed: Collection[str]) -> Iterator[SampleBlock]:
        """See `Export.samples`."""
        decoder = Decoder(schema, packed=packed)
        budget = DecodeBudget(schema.select(key for key in schema.fields if key not in packed))
        for stream_range, offsets, splits, records in self._routed_records(bar, None):
            start = 0
            while start < len(records):
                rows = slice(start, min(start + budget.count, len(records)))
                with stream_range.naming_damage(offsets[rows]):
                    columns = decoder.decode(records.slice(rows.start, rows.stop))
                budget.measure(columns)
                yield SampleBlock(self._ranges.index(stream_range), offsets[rows], splits[rows], columns)
                start = rows.stop

    def _routed_records(
        self, bar: tqdm[Any], writers: list[SplitWriter] | None
    ) -> Iterator[tuple[StreamRange, Array, Array, Records]]:
        """The selected records, with their offsets and splits, but not those of shards that `writers` can link."""
        self.skipped = sum(len(each) - each.lost - each.selected.count for each in self._ranges if each.selected)
        if self._exclude:
            self._found = {key for each in self._ranges for key in each.deselect(self._exclude)}
            self.excluded = len(self._found)
            self._refuse_unknown_ids()
        counts = np.zeros(len(self._fractions.names), np.int64)
        for part in ((stream_range, *part) for stream_range in self._ranges for part in stream_range.shards()):
            stream_range, shard, start, stop = part
            splits = self._splits(part)
            undivided = len(counts) == 1 if splits is None else splits.min() == splits.max() >= 0
            first = 0 if splits is None else splits[0]
            done = start
            if writers and undivided and stream_range.is_linkable(shard, start, stop) and writers[first].link(shard):
                self.linked += 1
                counts[first] += shard.count
            else:
                for offsets, records in stream_range.records(shard, start, stop):
                    indexes = self._fractions.split_of(offsets) if splits is None else splits[offsets - start]
                    counts += np.bincount(indexes, minlength=len(counts))
                    yield stream_range, offsets, indexes, records
                    bar.update(int(offsets[-1]) + 1 - done)
                    done = int(offsets[-1]) + 1
            bar.update(stop - done)
        noun = "episodes" if has_episodes(self._ranges[0].state.schema) else "samples"
        noun = f"selected {noun}" if self.skipped else noun
        what = f"{noun} of this range" if len(counts) > 1 else f"no {noun} left in this range"
        self._fractions.require_filled(counts, what)
        self._read_annotations()

    def _splits(self, part: _ShardPart) -> Array | None:
        """For each sample, the index of its split, or -1 if it is left out. None if offsets alone decide that."""
        stream_range, _, start, stop = part
        if stream_range.annotations_at or (len(self._fractions.names) > 1 and has_episodes(stream_range.state.schema)):
            return self._episode_splits(part)
        if stream_range.selected is None:
            return None
        return np.where(stream_range.selected.mask(start, stop), self._fractions.split_of(np.arange(start, stop)), -1)

    def _episode_splits(self, part: _ShardPart) -> Array:
        """As `_splits`, by the samples' episodes."""
        stream_range, _, start, stop = part
        splits = np.full(stop - start, -1, np.int32)
        for first, ids in stream_range.episode_ids(start, stop):
            kept = stream_range.mask(first, first + len(ids))
            if stream_range.annotations_at:
                self._exported[stream_range].update(np.unique(ids[kept]).tolist())
            splits[first - start : first - start + len(ids)] = np.where(kept, self._fractions.split_of(ids), -1)
        return splits

    # One record an episode

    def plan_episodes(self, encoder: rlds.EpisodeEncoder | None) -> None:
        """Reads only the journals, so that an export which cannot succeed fails before it copies."""
        kept: list[int] = []
        for stream_range in self._ranges:
            stream_range.lost = len(stream_range)  # until an episode accounts for them
            for episode in stream_range.episodes():
                stream_range.lost -= len(episode)
                if episode.id in self._exclude:
                    self._found.add(episode.id)
                    self.excluded += 1
                elif not episode.complete:
                    self.incomplete += 1
                elif not (selected := _selected_steps(stream_range, episode)):
                    self.skipped += 1
                else:
                    if encoder is not None:
                        rlds.check_size(episode, encoder.least_bytes(len(episode)))
                    self.partly_selected += selected < len(episode)
                    kept.append(episode.id)
                    if stream_range.annotations_at:
                        self._exported[stream_range].add(episode.id)
        self._refuse_unknown_ids()
        counts = np.bincount(self._fractions.split_of(np.array(kept, np.int64)), minlength=len(self._fractions.names))
        noun = "selected complete episodes" if self.skipped else "complete episodes"
        what = f"{len(kept)} {noun} (and {self.incomplete} that do not run from step 0 to one with is_last)"
        self._fractions.require_filled(counts, what)
        self._read_annotations()
        if encoder is not None:
            values = [values for by_id in self._annotations.values() for values in by_id.values()]
            encoder.add_annotations(values + [{}] * (len(kept) - len(values)))

    def episodes(self) -> Iterator[SelectedEpisode]:
        for stream_range, by_id in self._annotations.items():
            for episode in self._kept_episodes(stream_range, lambda _: None):
                split = self._fractions.names[self._fractions.split_of(np.array([episode.id], np.int64))[0]]
                yield SelectedEpisode(episode.id, split, by_id.get(episode.id, {}), episode.offsets, stream_range)

    def copy_episodes(
        self, writers: list[SplitWriter], bar: tqdm[Any], encoder: rlds.EpisodeEncoder, layout: RowLayout
    ) -> None:
        for stream_range, by_id in self._annotations.items():
            for group, rows in _with_steps(stream_range, self._kept_episodes(stream_range, bar.update), layout):
                ids = [episode.id for episode in group]
                records = encoder.encode(rows, group, [by_id.get(episode, {}) for episode in ids])
                distribute(records, self._fractions.split_of(np.array(ids, np.int64)), writers)
                del rows, records  # or they would stay in memory beside the next episode

    def _kept_episodes(self, stream_range: StreamRange, progress: Callable[[int], object]) -> Iterator[Episode]:
        for episode in stream_range.episodes():
            if episode.complete and episode.id not in self._exclude and _selected_steps(stream_range, episode):
                yield episode
            progress(len(episode))


def _selected_steps(stream_range: StreamRange, episode: Episode) -> int:
    if stream_range.selected is None:
        return len(episode)
    return int(np.count_nonzero(stream_range.selected.holds(episode.offsets)))


def _with_steps(
    stream_range: StreamRange, episodes: Iterator[Episode], layout: RowLayout
) -> Iterator[tuple[list[Episode], Rows]]:
    """Episodes in groups of a few MiB, or singly if they are larger, with their steps."""
    fetch_size = 1  # in steps; it follows the size of the latest rows
    for first in episodes:
        group = [first]
        steps = len(first)
        while steps < fetch_size and (episode := next(episodes, None)) is not None:
            group.append(episode)
            steps += len(episode)
        offsets = np.concatenate([episode.offsets for episode in group])
        parts = []
        fetched = last_episode_bytes = 0
        while fetched < steps:
            rows = stream_range.take(offsets[fetched : fetched + fetch_size])
            if layout.tail and fetched >= steps - len(group[-1]):  # refuses a huge episode before it fills the memory
                last_episode_bytes += len(rows.data) - rows.count * layout.head_size
                rlds.check_size(group[-1], last_episode_bytes)
            parts.append(rows)
            fetched += rows.count
            fetch_size = min(_GROUP_BYTES // (rows.largest() + 1) + 1, 4 * fetch_size, _GROUP_STEPS)
        rows = layout.join(parts)
        parts.clear()
        yield group, rows


def ids_text(ids: Iterable[Any]) -> str:
    return first_few([f"{given!r:.80}" for given in ids], 20)
