"""`datasets.export`: a range of streams, frozen as a dataset. No split ever has a part of an episode."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from tfstream import limits
from tfstream.client.arguments import integer
from tfstream.client.episodes import Episode, episodes_in, require_steps
from tfstream.client.waiting import log
from tfstream.datasets import metadata
from tfstream.datasets.episode_keys import EPISODE, EpisodeKeys, has_episodes, is_among, listed_ids
from tfstream.datasets.formats import rlds
from tfstream.datasets.formats.shard_output import Output, Split, distribute
from tfstream.datasets.inputs.field_choice import few
from tfstream.datasets.shuffle_split import Fractions
from tfstream.datasets.stream_range import Bound, StreamRange
from tfstream.datasets.writing import progress_bar
from tfstream.errors import BadArgument, RefusedError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.rows import RowLayout, Rows
from tfstream.schema.schema import Schema
from tfstream.store.state import has_steps, step_keys
from tfstream.tfrecord.discovery.paths import PathLike

FORMATS = ("tfds", "rlds", "tfrecord")
_GROUP_BYTES = 4 * limits.MIB  # of steps that are fetched and encoded at once
_GROUP_STEPS = 1 << 14


@dataclass(frozen=True)
class Exported(metadata.Info):
    """The dataset, and how it came about. In the format "rlds", `splits` counts episodes."""

    linked: int = 0  # shards that are hard links
    incomplete: int = 0  # episodes left out of "rlds" because a step is not in the range
    excluded: int = 0  # episodes left out by `exclude`
    lost: int = 0  # samples in the range that damage had taken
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
    if format not in FORMATS:
        raise BadArgument(f"format is one of {', '.join(FORMATS)}, got {format!r:.80}")
    once = [episode_metadata] if isinstance(episode_metadata, str) else list(episode_metadata)
    if once and format != "rlds":
        raise BadArgument("episode_metadata is for format='rlds'")
    pairs = list(itertools.product(_listed(source), _listed(stream)))
    if not pairs:
        raise BadArgument("give at least one source and one stream")
    job = _Job(Fractions(splits, integer("seed", seed, 0, 2**128)), listed_ids(exclude))
    output = Output(
        folder,
        job.fractions.names,
        format=format,
        name=name,
        info=info,
        shard_bytes=shard_bytes,
        shard_samples=shard_samples,
        compression=compression,
        overwrite=overwrite,
        fallback_name=str(pairs[0][1]),
    )
    with contextlib.ExitStack() as stack:
        for pair, low, high in zip(
            pairs, _each("start", start, len(pairs)), _each("stop", stop, len(pairs)), strict=True
        ):
            job.excerpts.append(StreamRange(*pair, low, high, keys))
            stack.callback(job.excerpts[-1].close)
        schema = job.settle(fields, once, format == "rlds")
        job.find_excluded()
        encoder = rlds.EpisodeEncoder(schema, once) if format == "rlds" else None
        targets = list(stack.enter_context(output.open(encoder.schema if encoder else schema)).values())
        bar = stack.enter_context(progress_bar(output.metadata.name, sum(map(len, job.excerpts)), progress))
        if encoder is None:
            job.copy_samples(targets, bar)
        else:
            job.copy_episodes(targets, bar, encoder, RowLayout(schema))
    lost = sum(excerpt.lost for excerpt in job.excerpts)
    if lost:
        log.warning("tfstream: %d samples of the range were lost to damage, and are not in %s", lost, output.folder)
    if job.not_found:
        log.warning("tfstream: these ids in exclude are not in the range of %s: %s", output.folder, _few(job.not_found))
    return Exported(
        **vars(metadata.info(output.folder)),
        linked=job.linked,
        incomplete=job.incomplete,
        excluded=job.excluded,
        lost=lost,
        not_found=job.not_found,
    )


class _Job:
    def __init__(self, fractions: Fractions, exclude: list[Any]) -> None:
        self.fractions = fractions
        self._given_ids = exclude
        self._exclude: set[Any] = set()  # their keys
        self.not_found: tuple[Any, ...] = ()
        self.excerpts: list[StreamRange] = []
        self.linked = self.incomplete = self.excluded = 0

    def settle(self, fields: str | Iterable[str] | None, once: list[str], by_episode: bool) -> Schema:
        """The one schema that all the streams are exported with."""
        schema, seen = self.excerpts[0].state.schema, dict[bytes, str]()
        for excerpt in self.excerpts:
            if excerpt.state.identity in seen:
                raise BadArgument(f"{seen[excerpt.state.identity]} and {excerpt.feed} are the same. List only one")
            seen[excerpt.state.identity] = str(excerpt.feed)
            try:
                excerpt.state.schema.extend(schema)
                schema = schema.extend(excerpt.state.schema)
            except SchemaError as error:
                raise SchemaError(f"{excerpt.feed} does not match {self.excerpts[0].feed}: {error}") from None
            if by_episode or (self._given_ids and not has_episodes(excerpt.state.schema)):
                require_steps(excerpt.feed, excerpt.state)
            if by_episode and "is_last" not in step_keys(excerpt.state.schema):
                raise SchemaError(f"{excerpt.feed} has no plain scalar is_last, so no episode is known to be complete")
        if not any(self.excerpts):
            raise RefusedError(f"{self.excerpts[0].feed} has no samples in this range, so there is nothing to export")
        if fields is not None:
            chosen = [fields] if isinstance(fields, str) else list(fields)
            if not chosen:
                raise BadArgument("fields must name at least one field")
            marks = [key for key in ("is_first", "is_last", "is_terminal") if by_episode and key in schema.fields]
            schema = schema.select([*chosen, *once, *marks])
        for excerpt in self.excerpts:
            excerpt.use(schema)
        return schema

    def find_excluded(self) -> None:
        """Looks for the episodes to leave out. A missing id is a mistake, unless it may lie outside the range."""
        if not self._given_ids:
            return
        keys = _keys_of(self.excerpts[0]).named(self._given_ids)
        self._exclude = set(keys.values())
        found = set()
        for excerpt in self.excerpts:
            for _, ids in _ids(excerpt, excerpt.start, excerpt.stop):
                found.update(ids[is_among(ids, self._exclude)].tolist())
        self.excluded = len(found)
        self.not_found = tuple(given for given, key in keys.items() if key not in found)
        if self.not_found and all(excerpt.is_whole_stream() for excerpt in self.excerpts):
            raise BadArgument(
                f"exclude names episodes that are not in {few([str(excerpt.feed) for excerpt in self.excerpts])}: "
                f"{_few(self.not_found)}. Correct those ids, or take them off the list"
            )

    def copy_samples(self, targets: list[Split], bar: tqdm[Any]) -> None:
        for excerpt in self.excerpts:
            by_episode = (len(targets) > 1 or self._exclude) and has_episodes(excerpt.state.schema)
            for shard, start, stop in excerpt.shards():
                owners = self._owners(excerpt, start, stop) if by_episode else None
                whole = len(targets) == 1 if owners is None else owners.min() == owners.max() >= 0
                target = targets[0 if owners is None else owners[0]]
                if whole and excerpt.is_linkable(shard, start, stop) and target.link(shard):
                    self.linked += 1
                    bar.update(stop - start)
                    continue
                for offsets, records in excerpt.records(shard, start, stop):
                    own = self.fractions.split_of(offsets) if owners is None else owners[offsets - start]
                    distribute(records, own, targets)
                    bar.update(len(records))
        noun = "episodes" if has_episodes(self.excerpts[0].state.schema) else "samples"
        left = f"{noun} of this range" if len(targets) > 1 else f"no {noun} left in this range"
        self.fractions.require_filled((target.count for target in targets), left)

    def _owners(self, excerpt: StreamRange, start: int, stop: int) -> Array:
        """The split of each sample's episode, or -1 if it is left out."""
        owners = np.full(stop - start, -1, np.int32)
        for first, ids in _ids(excerpt, start, stop):
            own = np.where(is_among(ids, self._exclude), -1, self.fractions.split_of(ids))
            owners[first - start : first - start + len(ids)] = own
        return owners

    def copy_episodes(
        self, targets: list[Split], bar: tqdm[Any], encoder: rlds.EpisodeEncoder, layout: RowLayout
    ) -> None:
        exclude = self._exclude
        self.excluded = 0  # here an id counts once for each episode that has it
        complete: list[int] = []
        for excerpt in self.excerpts:
            excerpt.lost = len(excerpt)
            for episode in episodes_in(excerpt.steps()):
                excerpt.lost -= len(episode)
                if episode.id in exclude:
                    self.excluded += 1
                elif not episode.complete:
                    self.incomplete += 1
                else:
                    rlds.check_size(episode, encoder.least_bytes(len(episode)))
                    complete.append(episode.id)
                    continue
                bar.update(len(episode))
        counts = np.bincount(self.fractions.split_of(np.array(complete, np.int64)), minlength=len(targets))
        self.fractions.require_filled(
            counts, f"{len(complete)} complete episodes (and {self.incomplete} incomplete ones)"
        )
        for excerpt in self.excerpts:
            kept = (e for e in episodes_in(excerpt.steps()) if e.complete and e.id not in exclude)
            for group, rows in _with_steps(excerpt, kept, layout):
                records = encoder.encode(rows, group)
                ids = np.array([episode.id for episode in group], np.int64)
                distribute(records, self.fractions.split_of(ids), targets)
                bar.update(rows.count)


def _keys_of(excerpt: StreamRange) -> EpisodeKeys:
    return EpisodeKeys(excerpt.state.schema, EPISODE, str(excerpt.feed))


def _ids(excerpt: StreamRange, start: int, stop: int) -> Iterator[tuple[int, Array]]:
    """Runs of the samples' episode keys, each with its first offset."""
    if has_steps(excerpt.state.schema):  # then the journal has a copy of the ids
        return ((first, steps[EPISODE]) for first, steps in excerpt.steps(start, stop))
    keys = _keys_of(excerpt)
    return ((first, keys.of(column, first)) for first, column in excerpt.column(EPISODE, start, stop))


def _few(ids: Iterable[Any]) -> str:
    return few([f"{one!r:.80}" for one in ids], 20)


def _with_steps(
    excerpt: StreamRange, episodes: Iterator[Episode], layout: RowLayout
) -> Iterator[tuple[list[Episode], Rows]]:
    """Episodes in groups of a few MiB, or singly if they are larger, with their steps."""
    affordable = 1
    for first in episodes:
        group, steps = [first], len(first)
        while steps < affordable and (episode := next(episodes, None)) is not None:
            group.append(episode)
            steps += len(episode)
        offsets = np.concatenate([episode.offsets for episode in group])
        parts, done, last_bytes = [], 0, 0
        while done < steps:
            rows = excerpt.take(offsets[done : done + affordable])
            if layout.tail and done >= steps - len(group[-1]):
                last_bytes += len(rows.data) - rows.count * layout.head_size
                rlds.check_size(group[-1], last_bytes)
            parts.append(rows)
            done += rows.count
            affordable = min(_GROUP_BYTES // (rows.largest() + 1) + 1, 4 * affordable, _GROUP_STEPS)
        rows = layout.join(parts)
        parts.clear()
        yield group, rows


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _each(name: str, bound: Any, count: int) -> list[Any]:
    if not isinstance(bound, list | tuple):
        return [bound] * count
    if len(bound) != count:
        raise BadArgument(f"{name} lists {len(bound)} bounds for {count} streams")
    return list(bound)
