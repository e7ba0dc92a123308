"""A bounded, seeded sample of a stream, a dataset or files: what `tfstream inspect --html` draws."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.episodes import scan as scan_steps
from tfstream.client.selection.listing import episodes_in
from tfstream.client.sources.feed import Feed
from tfstream.errors import CorruptionError, ExpiredError, SchemaError
from tfstream.schema.arrays import size_of
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainDecoder
from tfstream.store.state import STEP, has_steps
from tfstream.tfrecord import reading
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery.paths import index_beside
from tfstream.tfrecord.file import File
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.storage import storage_of
from tfstream.tfrecord.tfds import tfds_features

SAMPLES = 2000
SAMPLE_BYTES = 32 * limits.MIB  # bounds the sample both as stored and as decoded
_READ_BYTES = 256 * limits.MIB  # bounds a scan of files with no index, and also the reading of rewards
_MOST_STEPS = 200_000
_MOST_FILES = 32
_PERIODS = 60


@dataclass
class Preview:
    """`values` holds each field's value in the samples at `places`, which are offsets or the numbers of records."""

    places: list[int] = field(default_factory=list)
    values: dict[str, list[Any]] = field(default_factory=dict)
    own_places: dict[str, list[int]] = field(default_factory=dict)  # of fields that have values in only some samples
    times: list[int] = field(default_factory=list)  # the edges of equal periods, in nanoseconds since 1970
    arrivals: list[int] = field(default_factory=list)  # samples in each period
    lengths: list[int] = field(default_factory=list)  # of complete episodes
    returns: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def collect(self, places: Array, decode: Callable[[Array], Columns]) -> None:
        """Decodes samples in the given order, up to SAMPLE_BYTES. A sample that fails to decode is skipped."""
        start = 0
        step = 1
        room = SAMPLE_BYTES
        while start < len(places) and room > 0:
            part = places[start : start + step]
            try:
                columns = decode(part)
            except (CorruptionError, SchemaError, ExpiredError) as error:
                if step == 1:  # otherwise the same samples are tried again, one by one
                    start += 1
                    if not isinstance(error, ExpiredError) and not self.problems:
                        self.problems.append(str(error))
                step = 1
                continue
            size = sum(map(size_of, columns.values())) + 1
            self.places += part.tolist()
            for key, column in columns.items():
                self.values.setdefault(key, []).extend(column)
            start += step
            room -= size
            step = max(min(limits.MIB * step // size, 2 * step, 64), 1)


def of_stream(feed: Feed) -> Preview:
    preview = Preview()
    shards = feed.source.shards()
    state = feed.refresh()
    if not shards or state is None:
        return preview
    first = shards[0].first
    end = shards[-1].first + shards[-1].count
    places = first + _random_numbers(end - first, SAMPLES)
    preview.collect(places, lambda offsets: feed.decode(feed.take(offsets, False), offsets))
    started = shards[0].started
    span = shards[-1].ended + 1 - started
    preview.times = [started + max(span, _PERIODS) * n // _PERIODS for n in range(_PERIODS + 1)]
    edges = np.clip([first, *map(feed.source.offset_at, preview.times[1:-1]), end], first, end)
    preview.arrivals = np.diff(edges).tolist()
    if has_steps(state.schema):
        episodes = [e for e in episodes_in(scan_steps(feed, max(first, end - _MOST_STEPS), end)) if e.complete]
        preview.lengths = list(map(len, episodes))
        if end - first > _MOST_STEPS:
            preview.notes.append(f"Episodes are those of the last {_MOST_STEPS:,} steps.")
        if _has_reward(state.schema, "reward"):
            record = sum(shard.size for shard in shards) // (end - first) + 1
            stride = -(-sum(preview.lengths) * record // _READ_BYTES) or 1
            chosen = [e.offsets for e in episodes[::stride] if len(e) * record <= _READ_BYTES]
            _add_returns(preview, feed, Decoder(state.schema.select("reward")), chosen, SAMPLE_BYTES // record + 1)
    return preview


def _add_returns(preview: Preview, feed: Feed, decoder: Decoder, episodes: list[Array], step: int) -> None:
    """`episodes` holds the offsets of each episode. Rewards are fetched `step` at a time."""
    if not episodes:
        return
    offsets = np.concatenate(episodes)
    step = min(step, 4096)
    try:
        parts = (feed.source.take(offsets[start : start + step], ["reward"]) for start in range(0, len(offsets), step))
        rewards = np.concatenate([decoder.decode(records)["reward"] for records in parts])
    except (CorruptionError, ExpiredError) as error:
        preview.notes.append(f"Returns are not shown: {error}")
        return
    preview.returns = list(map(_total, np.split(rewards, np.cumsum(list(map(len, episodes)))[:-1])))


def of_files(counts: dict[str, int], schema: Schema | None) -> Preview:
    """`counts` gives the number of records in each file."""
    preview = Preview()
    firsts = dict(zip(counts, itertools.accumulate([0, *counts.values()]), strict=False))
    readable = [path for path, count in counts.items() if count and storage_of(path).size(path)]
    if schema is None or not readable:
        return preview
    files = [readable[n] for n in sorted(_random_numbers(len(readable), _MOST_FILES))]
    total = sum(counts[path] for path in files)
    size = sum(storage_of(path).size(path) or 0 for path in files)
    share = min(SAMPLES / total, SAMPLE_BYTES / size, 1)
    found: dict[int, tuple[str, int, Records]] = {}
    for path in files:
        try:
            for number, record in _sample_file(path, counts[path], share, len(files), preview):
                found[firsts[path] + number] = path, number, record
        except CorruptionError as error:
            preview.problems.append(str(error))
    video = video_keys(schema.fields)
    decoder = Decoder(schema, packed=video) if video else tfds_features.decoder_for(schema)

    def decode(places: Array) -> Columns:
        try:
            return decoder.decode(Records.join([found[place][2] for place in places.tolist()]))
        except (CorruptionError, SchemaError) as error:
            raise SchemaError("{}: record {}: {}".format(*found[int(places[0])][:2], error)) from None

    preview.collect(np.array(list(found), np.int64)[_random_numbers(len(found), SAMPLES)], decode)
    for key in video:
        _keep_keyframes(preview, key, schema.fields[key], SAMPLE_BYTES // schema.sample_bytes + 1)
    if "steps/is_first" in preview.values:
        preview.lengths = list(map(len, preview.values["steps/is_first"]))
        if _has_reward(schema, "steps/reward"):
            preview.returns = list(map(_total, preview.values["steps/reward"]))
    elif has_steps(schema) and "is_last" in schema.fields and not preview.problems:
        _add_first_episodes(preview, readable, schema, size // total + 1)
    return preview


def _keep_keyframes(preview: Preview, key: str, video: Field, most: int) -> None:
    """Replaces a field's stored values by the frames of its keyframes. Any other frame would cost a scan of a shard."""
    pairs = zip(preview.places, preview.values.pop(key, []), strict=False)
    try:
        keyframes = list(itertools.islice((pair for pair in pairs if not stored.parse(pair[1])[0].back), most))
        decoder = ChainDecoder(video)
        preview.values[key] = [decoder.decode(value) for _, value in keyframes]
    except (CorruptionError, SchemaError) as error:
        preview.problems.append(f"{key}: {error}")
        return
    preview.own_places[key] = [place for place, _ in keyframes]
    preview.notes.append(f"The frames of {key} are {len(keyframes):,} of its keyframes.")


def _sample_file(path: str, count: int, share: float, files: int, preview: Preview) -> Iterator[tuple[int, Records]]:
    """A random `share` of a file's `count` records, with their numbers. The budget of bytes is split among `files`."""
    wanted = max(round(count * share), 1)
    first = next(scan.blocks(path))
    reachable = _READ_BYTES // files * len(first.records) // len(first.records.data) + 1
    if reachable < count and index_beside(path) and not first.compression:
        with File(path) as file:
            yield from ((n, framing.frame_all([file.record(n)])) for n in _random_numbers(len(file), wanted).tolist())
        return
    note = "Large files that have no index are sampled near their start."
    if reachable < count and note not in preview.notes:
        preview.notes.append(note)
    numbers = np.sort(_random_numbers(min(count, reachable), wanted))
    room = 2 * SAMPLE_BYTES // files
    for block in scan.blocks(path):
        for number in numbers[(numbers >= block.first) & (numbers < block.first + len(block.records))].tolist():
            record = block.records.take([number - block.first])
            room -= len(record.data)
            yield number, record
            if room <= 0 or number == numbers[-1]:
                return


def _add_first_episodes(preview: Preview, files: list[str], schema: Schema, record_bytes: int) -> None:
    """Files have no journal, so episodes come from a scan of their first records."""
    rewarded = _has_reward(schema, "reward")
    reader = reading.ColumnReader(schema.select([*(STEP.names or ()), *["reward"] * rewarded]))
    runs = []
    rewards = []
    count = 0
    try:
        for columns in (columns for path in files for columns in reader.columns(path)):
            runs.append((count, np.rec.fromarrays([columns[key] for key in STEP.names or ()], STEP)))
            rewards.append(columns.get("reward", np.empty(0)))
            count += len(runs[-1][1])
            if count >= min(_MOST_STEPS, _READ_BYTES // record_bytes):
                preview.notes.append(f"Episodes are those of the first {count:,} steps.")
                break
    except (CorruptionError, SchemaError, ValueError) as error:
        preview.notes.append(f"Episodes are not shown: {error}")
        return
    episodes = [e for e in episodes_in(runs) if e.complete]
    reward = np.concatenate(rewards)
    preview.lengths = list(map(len, episodes))
    preview.returns = [_total(reward[episode.offsets]) for episode in episodes if rewarded]


def _random_numbers(count: int, most: int) -> Array:
    """Distinct numbers below `count`, in random order. A fixed stride could alias with a period in the data."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def _has_reward(schema: Schema, key: str) -> bool:
    reward = schema.fields.get(key)
    return reward is not None and reward.dtype.kind in "biuf" and reward.shape.count(None) <= key.count("/")


def _total(rewards: Array) -> float:
    with np.errstate(all="ignore"):
        return float(rewards.sum(dtype=np.float64))
