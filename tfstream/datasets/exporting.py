"""`datasets.export`: a range of streams, frozen as a dataset. `export_job` does the copying."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfstream.client.arguments import field_names, integer, listed
from tfstream.client.episodes import require_steps
from tfstream.client.selection.condition import Condition
from tfstream.client.waiting import log
from tfstream.datasets import metadata, origin
from tfstream.datasets.episode_keys import has_episodes, listed_ids
from tfstream.datasets.export_job import ExportJob, ids_text
from tfstream.datasets.formats import FORMATS, rlds, staging
from tfstream.datasets.formats.export import Export, ShardOptions
from tfstream.datasets.formats.shard_output import DatasetWriter
from tfstream.datasets.frames import with_images
from tfstream.datasets.shuffle_split import SplitFractions
from tfstream.datasets.stream_range import Bound, StreamRange
from tfstream.errors import BadArgument, RefusedError, SchemaError
from tfstream.progress import progress_bar
from tfstream.schema.encoding_table import IMAGES
from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.store.state import step_keys
from tfstream.text import first_few
from tfstream.tfrecord.discovery.paths import PathLike


@dataclass(frozen=True)
class Exported(metadata.Info):
    """The dataset, with counts of what the export linked and left out. In "rlds", `splits` counts episodes."""

    linked: int = 0  # shards that are hard links
    incomplete: int = 0  # episodes left out of "rlds" because a step is not in the range
    excluded: int = 0  # episodes left out by `exclude`
    lost: int = 0  # samples in the range that were lost to damage
    not_found: tuple[int | str | bytes, ...] = ()  # ids in `exclude` that the range does not have
    skipped: int = 0  # samples that `where` did not select; in "rlds", complete episodes
    partly_selected: int = 0  # episodes of which `where` selected some steps: whole in "rlds", cut in "lerobot"
    undecodable: int = 0  # samples whose video depends on an earlier frame that is gone
    notes: tuple[str, ...] = ()  # what the format chose, such as the parts of LeRobot's state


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
    where: str | None = None,
    annotations_at: int | Sequence[int] | None = None,
    exclude: Iterable[int | str | bytes] = (),
    fields: str | Iterable[str] | None = None,
    episode_metadata: str | Iterable[str] = (),
    frames: str = "png",
    fps: float | None = None,
    rename: Mapping[str, str] | None = None,
    task: str | None = None,
    action_classes: int | None = None,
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
        format: "tfds", "tfrecord" or "parquet" for single samples; "rlds" or "lerobot" for whole episodes.
        start: an offset or a `datetime`, or a list with one for each stream. By default the oldest sample.
        stop: likewise, where to end. By default the end that the stream has now.
        splits: fractions such as {"train": 0.9, "test": 0.1}: of the episodes, if the samples are steps.
        seed: with an episode's id, or else a sample's offset, it alone decides the split.
        where: a condition that selects the samples. "rlds" keeps all of an episode if it selects any step.
        annotations_at: how many of a stream's annotations count, for `where` and as metadata. By default all.
        exclude: the ids of episodes to leave out. One that the streams never had is refused.
        fields: the keys of the only fields, or groups of fields, to export.
        episode_metadata: for "rlds", fields that have one value in an episode, to be stored once.
        frames: the images that video becomes: "png", which has exactly the frames that readers get, or "jpeg".
        fps: for "lerobot", the steps in a second.
        rename: for "lerobot", its name for each of these keys.
        task: for "lerobot", the field or annotation that says what an episode's task is, or else the task as text.
        action_classes: for "lerobot", makes an integer action a one-hot vector of this length.
        keys: the key file for a daemon that encrypts.

    The other arguments are those of `write`.
    """
    if format not in list(FORMATS):
        raise BadArgument(f"format is one of {', '.join(FORMATS)}, got {format!r:.80}")
    if frames not in IMAGES:
        raise BadArgument(f"frames is one of {', '.join(IMAGES)}, got {frames!r:.80}")
    by_episode = FORMATS[format].by_episode
    metadata_keys = [episode_metadata] if isinstance(episode_metadata, str) else list(episode_metadata)
    shards = _given(format, shard_bytes=shard_bytes, shard_samples=shard_samples, compression=compression)
    options = _given(format, fps=fps, rename=rename, task=task, action_classes=action_classes)  # for `module.write`
    _given(format, episode_metadata=metadata_keys or None, frames=None if frames == "png" else frames)
    is_tfrecord = FORMATS[format].shard_template is not None
    module = None if is_tfrecord else importlib.import_module(f"tfstream.datasets.formats.{format}")
    pairs = list(itertools.product(listed(source), listed(stream)))
    if not pairs:
        raise BadArgument("give at least one source and one stream")
    fractions = SplitFractions(splits, integer("seed", seed, 0, 2**128))
    condition = Condition.parse(where)
    excluded_ids = listed_ids(exclude)
    output = DatasetWriter(
        folder,
        fractions.names,
        format=format,
        name=name,
        info=info,
        overwrite=overwrite,
        fallback_name=str(pairs[0][1]),
        **shards,
    )
    starts = _for_each_stream("start", start, len(pairs))
    stops = _for_each_stream("stop", stop, len(pairs))
    counts = _for_each_stream("annotations_at", annotations_at, len(pairs))
    with contextlib.ExitStack() as stack:
        ranges = [
            stack.enter_context(contextlib.closing(StreamRange(*pair, low, high, keys)))
            for pair, low, high in zip(pairs, starts, stops, strict=True)
        ]
        schema = whole = _common_schema(ranges, by_episode, bool(excluded_ids))
        if chosen := field_names(fields):
            flags = [key for key in ("is_first", "is_last", "is_terminal") if by_episode and key in schema.fields]
            schema = schema.select([*chosen, *metadata_keys, *flags])
        read = schema
        schema = output.storable(with_images(read, frames))
        for stream_range in ranges:
            stream_range.set_schema(read, schema)
        job = ExportJob(ranges, fractions, excluded_ids)
        encoder = rlds.EpisodeEncoder(schema, metadata_keys) if format == "rlds" else None
        reasons = [each.select(condition, count, ranges) for each, count in zip(ranges, counts, strict=True)]
        if all(reasons):
            raise RefusedError(f"there is nothing to export: {first_few(reasons, 2)}")
        if by_episode:
            job.plan_episodes(encoder)
        facts = _origin(ranges, where, excluded_ids, seed)
        bar = stack.enter_context(progress_bar(output.metadata.name, sum(map(len, ranges)), progress))
        notes: list[str] = []
        if module is not None:
            stage = stack.enter_context(output.staged())
            given = Export(
                stage=stage,
                schema=read if by_episode else schema,
                whole_schema=whole,
                splits=fractions.names,
                metadata=output.metadata,
                episodes=job.episodes,
                progress=bar.update,
                samples=functools.partial(job.samples, schema, bar),
                streams=len(ranges),
                shards=ShardOptions(output.shard_bytes, output.shard_samples, output.compression),
                notes=notes,
            )
            with output.storage_errors():
                facts["dataset"] = output.metadata.summary(format, given.schema, module.write(given, **options))
                staging.sync_files(stage)
        else:
            writers = list(stack.enter_context(output.open(encoder.schema if encoder else schema)).values())
            stage = writers[0].stage
            if encoder is None:
                job.copy_samples(writers, bar)
            else:
                job.copy_episodes(writers, bar, encoder, RowLayout(schema))
        origin.write(stage, facts, job.annotated(signed=by_episode), FORMATS[format].hides_sidecars)
    lost = sum(stream_range.lost for stream_range in ranges)
    if lost:
        log.warning("tfstream: %d samples of the range were lost to damage, and are not in %s", lost, output.folder)
    orphans = sum(stream_range.orphans for stream_range in ranges)
    if orphans:
        log.warning(
            "tfstream: the video frames of %d samples depend on samples that are gone, so they are not in %s",
            orphans,
            output.folder,
        )
    if job.partly_selected and format == "rlds":
        log.warning(
            "tfstream: where selects only some steps of %d episodes. This format keeps episodes whole, so %s has all "
            "their steps. For the selected steps alone, use format='tfds'",
            job.partly_selected,
            output.folder,
        )
    if job.not_found:
        missing = ids_text(job.not_found)
        log.warning("tfstream: these ids in exclude are not in the range of %s: %s", output.folder, missing)
    return Exported(
        **vars(metadata.info(output.folder)),
        linked=job.linked,
        incomplete=job.incomplete,
        excluded=job.excluded,
        lost=lost,
        undecodable=orphans,
        not_found=job.not_found,
        skipped=job.skipped,
        partly_selected=job.partly_selected,
        notes=tuple(notes),
    )


def _given(format: str, **options: Any) -> dict[str, Any]:
    """The options that were given. One that the format does not take is refused."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if name not in FORMATS[format].options:
            takers = " or ".join(repr(other) for other, each in FORMATS.items() if name in each.options)
            raise BadArgument(f"{name} is for format={takers}")
    return given


def _origin(ranges: list[StreamRange], where: str | None, exclude: list[Any], seed: int) -> dict[str, Any]:
    """What it takes to select the same samples again. Addresses are left out, since a dataset is passed on."""
    streams = [
        {
            "stream": each.feed.stream,
            "identity": each.state.identity.hex(),
            "start": each.start,
            "stop": each.stop,
            "annotations_at": each.annotations_at,
        }
        for each in ranges
    ]
    ids = [given.decode(errors="surrogateescape") if isinstance(given, bytes) else given for given in exclude]
    return {"where": where, "exclude": ids, "seed": int(seed), "streams": streams}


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


def _for_each_stream(name: str, bound: Any, count: int) -> list[Any]:
    if not isinstance(bound, list | tuple):
        return [bound] * count
    if len(bound) != count:
        raise BadArgument(f"{name} lists {len(bound)} values for {count} streams")
    return list(bound)
