"""`datasets.export`: a range of streams, frozen as a dataset. No split ever has a part of an episode."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from tfstream import limits
from tfstream.client.arguments import field_names, integer, listed
from tfstream.client.episodes import Episode, require_steps
from tfstream.client.waiting import log
from tfstream.datasets import metadata
from tfstream.datasets.episode_keys import has_episodes, is_among, listed_ids
from tfstream.datasets.formats import FORMATS, rlds
from tfstream.datasets.formats.shard_output import DatasetWriter, SplitWriter, distribute
from tfstream.datasets.reporting import first_few, progress_bar
from tfstream.datasets.shuffle_split import SplitFractions
from tfstream.datasets.stream_range import Bound, StreamRange
from tfstream.errors import BadArgument, RefusedError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.rows import RowLayout, Rows
from tfstream.schema.schema import Schema
from tfstream.store.state import Shard, step_keys
from tfstream.tfrecord.discovery.paths import PathLike

_GROUP_BYTES = 4 * limits.MIB  # of steps that are fetched and encoded at once
_GROUP_STEPS = 1 << 14

_ShardPart = tuple[StreamRange, Shard, int, int]  # with the start and the stop of the offsets to export


@dataclass(frozen=True)
class Exported(metadata.Info):
    """The dataset, with counts of what the export linked and left out. In "rlds", `splits` counts episodes."""

    linked: int = 0  # shards that are hard links
    incomplete: int = 0  # episodes left out of "rlds" because a step is not in the range
    excluded: int = 0  # episodes left out by `exclude`
    lost: int = 0  # samples in the range that were lost to damage
    not_found: tuple[int | str | bytes, ...] = ()  # ids in `exclude` that the range does not have


def export(
    source: PathLike | Sequence[PathLike],
    stream: str | Sequence[str],
    folder: PathLike,
    *,
    format: str = "tfds",
    start: Bound | Sequence[Bound] = None,
    stop: Bound | Sequence[Bound] = None,
    splits: Mapping[str, float] | None = None,
    seed: int = 0,
    exclude: Iterable[int | str | bytes] = (),
    fields: str | Iterable[str] | None = None,
    episode_metadata: str | Iterable[str] = (),
    name: str | None = None,
    info: Mapping[str, Any] | None = None,
    shard_bytes: int | None = None,
    shard_samples: int | None = None,
    compression: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    keys: PathLike | None = None,
) -> Exported:
    """Freezes a range of one or several streams as a dataset. Whole shards are hard-linked where they can be.

    Args:
        source: a daemon's reader address, a root or an archive's URL, or a list of those.
        stream: the stream's name, or a list of names, each of which is read at every source.
        folder: the dataset's own folder, as for `write`.
        format: "tfds" or "tfrecord" for one record a sample, or "rlds" for one record an episode.
        start: an offset or a `datetime`, or a list with one for each stream. By default the oldest sample.
        stop: likewise, where to end. By default the end that the stream has now.
        splits: fractions such as {"train": 0.9, "test": 0.1}: of the episodes, if the samples are steps.
        seed: with an episode's id, or else a sample's offset, it alone decides the split.
        exclude: the ids of episodes to leave out. One that the streams never had is refused.
        fields: the keys of the only fields, or groups of fields, to export.
        episode_metadata: for "rlds", fields that have one value in an episode, to be stored once.
        keys: the key file for a daemon that encrypts.

    The other arguments are those of `write`.
    """
    if format not in list(FORMATS):
        raise BadArgument(f"format is one of {', '.join(FORMATS)}, got {format!r:.80}")
    by_episode = FORMATS[format].by_episode
    metadata_keys = [episode_metadata] if isinstance(episode_metadata, str) else list(episode_metadata)
    if metadata_keys and not by_episode:
        raise BadArgument("episode_metadata is for format='rlds'")
    pairs = list(itertools.product(listed(source), listed(stream)))
    if not pairs:
        raise BadArgument("give at least one source and one stream")
    fractions = SplitFractions(splits, integer("seed", seed, 0, 2**128))
    excluded_ids = listed_ids(exclude)
    output = DatasetWriter(
        folder,
        fractions.names,
        format=format,
        name=name,
        info=info,
        shard_bytes=shard_bytes,
        shard_samples=shard_samples,
        compression=compression,
        overwrite=overwrite,
        fallback_name=str(pairs[0][1]),
    )
    starts = _for_each_stream("start", start, len(pairs))
    stops = _for_each_stream("stop", stop, len(pairs))
    with contextlib.ExitStack() as stack:
        ranges = [
            stack.enter_context(contextlib.closing(StreamRange(*pair, low, high, keys)))
            for pair, low, high in zip(pairs, starts, stops, strict=True)
        ]
        schema = _common_schema(ranges, by_episode, bool(excluded_ids))
        if chosen := field_names(fields):
            flags = [key for key in ("is_first", "is_last", "is_terminal") if by_episode and key in schema.fields]
            schema = schema.select([*chosen, *metadata_keys, *flags])
        for stream_range in ranges:
            stream_range.set_schema(schema)
        job = _ExportJob(ranges, fractions, excluded_ids)
        encoder = rlds.EpisodeEncoder(schema, metadata_keys) if by_episode else None
        writers = list(stack.enter_context(output.open(encoder.schema if encoder else schema)).values())
        bar = stack.enter_context(progress_bar(output.metadata.name, sum(map(len, ranges)), progress))
        if encoder is None:
            job.copy_samples(writers, bar)
        else:
            job.copy_episodes(writers, bar, encoder, RowLayout(schema))
    lost = sum(stream_range.lost for stream_range in ranges)
    if lost:
        log.warning("tfstream: %d samples of the range were lost to damage, and are not in %s", lost, output.folder)
    if job.not_found:
        missing = _ids_text(job.not_found)
        log.warning("tfstream: these ids in exclude are not in the range of %s: %s", output.folder, missing)
    return Exported(
        **vars(metadata.info(output.folder)),
        linked=job.linked,
        incomplete=job.incomplete,
        excluded=job.excluded,
        lost=lost,
        not_found=job.not_found,
    )


def _common_schema(ranges: list[StreamRange], by_episode: bool, excludes: bool) -> Schema:
    """The schema that covers all of the streams. Refuses streams that cannot be exported together, or as asked."""
    schema = ranges[0].state.schema
    seen: dict[bytes, StreamRange] = {}
    for stream_range in ranges:
        state = stream_range.state
        if (twin := seen.setdefault(state.identity, stream_range)) is not stream_range:
            raise BadArgument(f"{twin} and {stream_range} are the same. List only one")
        try:
            state.schema.extend(schema)
            schema = schema.extend(state.schema)
        except SchemaError as error:
            raise SchemaError(f"{stream_range} does not match {ranges[0]}: {error}") from None
        if by_episode or (excludes and not has_episodes(state.schema)):
            require_steps(stream_range.feed, state)
        if by_episode and "is_last" not in step_keys(state.schema):
            raise SchemaError(f"{stream_range} has no plain scalar is_last, so no episode is known to be complete")
    if not any(map(len, ranges)):
        raise RefusedError(f"{ranges[0]} has no samples in this range, so there is nothing to export")
    return schema


class _ExportJob:
    """Copies ranges into splits, and counts what it links and leaves out. `exclude` is checked before any copying."""

    def __init__(self, ranges: list[StreamRange], fractions: SplitFractions, exclude: list[Any]) -> None:
        self._ranges = ranges
        self._fractions = fractions
        self._key_of_id = ranges[0].episode_keys().of_given(exclude) if exclude else {}
        self._exclude = set(self._key_of_id.values())
        self._found: set[Any] = set()  # the keys in `_exclude` that the ranges have
        self.linked = self.incomplete = self.excluded = 0

    @property
    def not_found(self) -> tuple[Any, ...]:
        return tuple(given for given, key in self._key_of_id.items() if key not in self._found)

    def _refuse_unknown_ids(self) -> None:
        """An id that was not found is a mistake, unless its episode may lie outside the ranges."""
        if self.not_found and all(stream_range.is_whole_stream() for stream_range in self._ranges):
            raise BadArgument(
                f"exclude names episodes that are not in {first_few(list(map(str, self._ranges)))}: "
                f"{_ids_text(self.not_found)}. Correct those ids, or take them off the list"
            )

    def copy_samples(self, writers: list[SplitWriter], bar: tqdm[Any]) -> None:
        for (stream_range, shard, start, stop), splits in self._plan():
            undivided = len(writers) == 1 if splits is None else splits.min() == splits.max() >= 0
            writer = writers[0 if splits is None else splits[0]]
            if undivided and stream_range.is_linkable(shard, start, stop) and writer.link(shard):
                self.linked += 1
                bar.update(stop - start)
                continue
            for offsets, records in stream_range.records(shard, start, stop):
                indexes = self._fractions.split_of(offsets) if splits is None else splits[offsets - start]
                distribute(records, indexes, writers)
                bar.update(len(records))
        self.excluded = len(self._found)
        noun = "episodes" if has_episodes(self._ranges[0].state.schema) else "samples"
        what = f"{noun} of this range" if len(writers) > 1 else f"no {noun} left in this range"
        self._fractions.require_filled((writer.count for writer in writers), what)

    def _plan(self) -> Iterator[tuple[_ShardPart, Array | None]]:
        """Each shard's part of the export, with the splits of its samples. None if episodes do not decide them."""
        parts = ((stream_range, *part) for stream_range in self._ranges for part in stream_range.shards())
        if not self._exclude:
            for part in parts:
                by_episode = len(self._fractions.names) > 1 and has_episodes(part[0].state.schema)
                yield part, self._episode_splits(part) if by_episode else None
            return
        # All ids are scanned before the first copy. Compressed, the results take about a byte a sample at most.
        scanned = [(part, zlib.compress(self._episode_splits(part).data, 1)) for part in parts]
        self._refuse_unknown_ids()
        for part, compressed in scanned:
            yield part, np.frombuffer(zlib.decompress(compressed), np.int32)

    def _episode_splits(self, part: _ShardPart) -> Array:
        """For each sample, the index of its episode's split, or -1 if it is excluded or lost."""
        stream_range, _, start, stop = part
        splits = np.full(stop - start, -1, np.int32)
        for first, ids in stream_range.episode_ids(start, stop):
            excluded = is_among(ids, self._exclude)
            self._found.update(ids[excluded].tolist())
            splits[first - start : first - start + len(ids)] = np.where(excluded, -1, self._fractions.split_of(ids))
        return splits

    def copy_episodes(
        self, writers: list[SplitWriter], bar: tqdm[Any], encoder: rlds.EpisodeEncoder, layout: RowLayout
    ) -> None:
        """A first pass reads only the journals, so that an export which cannot succeed fails before it copies."""
        complete: list[int] = []
        for stream_range in self._ranges:
            stream_range.lost = len(stream_range)  # until an episode accounts for them
            for episode in stream_range.episodes():
                stream_range.lost -= len(episode)
                if episode.id in self._exclude:
                    self._found.add(episode.id)
                    self.excluded += 1
                elif not episode.complete:
                    self.incomplete += 1
                else:
                    rlds.check_size(episode, encoder.least_bytes(len(episode)))
                    complete.append(episode.id)
                    continue
                bar.update(len(episode))
        self._refuse_unknown_ids()
        counts = np.bincount(self._fractions.split_of(np.array(complete, np.int64)), minlength=len(writers))
        what = f"{len(complete)} complete episodes (and {self.incomplete} incomplete ones)"
        self._fractions.require_filled(counts, what)
        for stream_range in self._ranges:
            kept = (e for e in stream_range.episodes() if e.complete and e.id not in self._exclude)
            for group, rows in _with_steps(stream_range, kept, layout):
                ids = np.array([episode.id for episode in group], np.int64)
                distribute(encoder.encode(rows, group), self._fractions.split_of(ids), writers)
                bar.update(rows.count)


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


def _ids_text(ids: Iterable[Any]) -> str:
    return first_few([f"{given!r:.80}" for given in ids], 20)


def _for_each_stream(name: str, bound: Any, count: int) -> list[Any]:
    if not isinstance(bound, list | tuple):
        return [bound] * count
    if len(bound) != count:
        raise BadArgument(f"{name} lists {len(bound)} bounds for {count} streams")
    return list(bound)
