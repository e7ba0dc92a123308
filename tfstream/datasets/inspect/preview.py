"""A bounded, seeded sample of a stream, a dataset or files: what `tfstream inspect --html` draws."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tfstream import limits
from tfstream.client.episodes import episodes_in
from tfstream.client.episodes import scan as scan_steps
from tfstream.client.sources.source_set import Feed
from tfstream.errors import CorruptionError, ExpiredError, SchemaError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.schema import Schema
from tfstream.store.state import STEP, has_steps
from tfstream.tfrecord import reading
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.codec.projection import Decoder
from tfstream.tfrecord.discovery.paths import index_beside
from tfstream.tfrecord.file import File
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.storage import storage_of
from tfstream.tfrecord.tfds import tfds_features

SAMPLES = 2000
SAMPLE_BYTES = 32 * limits.MIB  # stored, and again decoded
_READ_BYTES = 256 * limits.MIB  # to find records in files with no index, and again for the returns of episodes
_STEPS = 200_000
_FILES = 32
_MOMENTS = 60


@dataclass
class Preview:
    """`values` holds each field's value in the samples at `places`, which are offsets or the numbers of records."""

    places: list[int] = field(default_factory=list)
    values: dict[str, list[Array]] = field(default_factory=dict)
    times: list[int] = field(default_factory=list)  # the edges of equal periods, in nanoseconds since 1970
    arrivals: list[int] = field(default_factory=list)  # samples in each period
    lengths: list[int] = field(default_factory=list)  # of complete episodes
    returns: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def collect(self, places: Array, decode: Callable[[Array], Columns]) -> None:
        """Takes samples, in the given order, until there is no more room. Those that fail are passed over."""
        start, step, room = 0, 1, SAMPLE_BYTES
        while start < len(places) and room > 0:
            part = places[start : start + step]
            try:
                columns = decode(part)
            except (CorruptionError, SchemaError, ExpiredError) as error:
                if step == 1 and not isinstance(error, ExpiredError) and not self.problems:
                    self.problems.append(str(error))
                start, step = start + (step == 1), 1
                continue
            size = sum(map(_size, columns.values())) + 1
            self.places += part.tolist()
            for key, column in columns.items():
                self.values.setdefault(key, []).extend(column)
            start, room = start + step, room - size
            step = max(min(limits.MIB * step // size, 2 * step, 64), 1)


def of_stream(feed: Feed) -> Preview:
    survey, shards, state = Preview(), feed.source.shards(), feed.refresh()
    if not shards or state is None:
        return survey
    first, end = shards[0].first, shards[-1].first + shards[-1].count
    survey.collect(first + _some(end - first, SAMPLES), lambda offsets: feed.decode(feed.take(offsets, False), offsets))
    started, span = shards[0].started, shards[-1].ended + 1 - shards[0].started
    survey.times = [started + max(span, _MOMENTS) * n // _MOMENTS for n in range(_MOMENTS + 1)]
    edges = np.clip([first, *map(feed.source.offset_at, survey.times[1:-1]), end], first, end)
    survey.arrivals = np.diff(edges).tolist()
    if has_steps(state.schema):
        episodes = [e for e in episodes_in(scan_steps(feed, max(first, end - _STEPS), end)) if e.complete]
        survey.lengths = list(map(len, episodes))
        if end - first > _STEPS:
            survey.notes.append(f"Episodes are those of the last {_STEPS:,} steps.")
        if _has_reward(state.schema, "reward"):
            record = sum(shard.size for shard in shards) // (end - first) + 1
            stride = -(-sum(survey.lengths) * record // _READ_BYTES) or 1
            chosen = [e.offsets for e in episodes[::stride] if len(e) * record <= _READ_BYTES]
            _add_returns(survey, feed, Decoder(state.schema.select("reward")), chosen, SAMPLE_BYTES // record + 1)
    return survey


def _add_returns(survey: Preview, feed: Feed, decoder: Decoder, episodes: list[Array], step: int) -> None:
    if not episodes:
        return
    offsets, step = np.concatenate(episodes), min(step, 4096)
    try:
        parts = (feed.source.take(offsets[start : start + step], ["reward"]) for start in range(0, len(offsets), step))
        rewards = np.concatenate([decoder.decode(records)["reward"] for records in parts])
    except (CorruptionError, ExpiredError) as error:
        survey.notes.append(f"Returns are not shown: {error}")
        return
    survey.returns = list(map(_total, np.split(rewards, np.cumsum(list(map(len, episodes)))[:-1])))


def of_files(counts: dict[str, int], schema: Schema | None) -> Preview:
    """`counts` gives the number of records in each file."""
    survey = Preview()
    firsts = dict(zip(counts, itertools.accumulate([0, *counts.values()]), strict=False))
    files = [path for path, count in counts.items() if count and storage_of(path).size(path)]
    if schema is None or not files:
        return survey
    files = [files[n] for n in sorted(_some(len(files), _FILES))]
    total, size = sum(counts[path] for path in files), sum(storage_of(path).size(path) or 0 for path in files)
    share = min(SAMPLES / total, SAMPLE_BYTES / size, 1)
    found: dict[int, tuple[str, int, Records]] = {}
    for path in files:
        try:
            for number, record in _picked(path, counts[path], share, len(files), survey):
                found[firsts[path] + number] = path, number, record
        except CorruptionError as error:
            survey.problems.append(str(error))
    decoder = tfds_features.decoder_for(schema)

    def decode(places: Array) -> Columns:
        try:
            return decoder.decode(Records.join([found[place][2] for place in places.tolist()]))
        except (CorruptionError, SchemaError) as error:
            raise SchemaError("{}: record {}: {}".format(*found[int(places[0])][:2], error)) from None

    survey.collect(np.array(list(found), np.int64)[_some(len(found), SAMPLES)], decode)
    if "steps/is_first" in survey.values:
        survey.lengths = list(map(len, survey.values["steps/is_first"]))
        if _has_reward(schema, "steps/reward"):
            survey.returns = list(map(_total, survey.values["steps/reward"]))
    elif has_steps(schema) and "is_last" in schema.fields and not survey.problems:
        _add_first_episodes(survey, [path for path in counts if storage_of(path).size(path)], schema, size // total + 1)
    return survey


def _picked(path: str, count: int, share: float, files: int, survey: Preview) -> Iterator[tuple[int, Records]]:
    wanted, first = max(round(count * share), 1), next(scan.blocks(path))
    reach = _READ_BYTES // files * len(first.records) // len(first.records.data) + 1
    if reach < count and index_beside(path) and not first.compression:
        with File(path) as file:
            yield from ((n, framing.frame_all([file.record(n)])) for n in _some(len(file), wanted).tolist())
        return
    note = "Large files that have no index are sampled near their start."
    if reach < count and note not in survey.notes:
        survey.notes.append(note)
    numbers, room = np.sort(_some(min(count, reach), wanted)), 2 * SAMPLE_BYTES // files
    for block in scan.blocks(path):
        for number in numbers[(numbers >= block.first) & (numbers < block.first + len(block.records))].tolist():
            record = block.records.take([number - block.first])
            room -= len(record.data)
            yield number, record
            if room <= 0 or number == numbers[-1]:
                return


def _add_first_episodes(survey: Preview, files: list[str], schema: Schema, record_bytes: int) -> None:
    rewarded = _has_reward(schema, "reward")
    decoder = Decoder(schema.select([*(STEP.names or ()), *["reward"] * rewarded]))
    runs, rewards, count = [], [], 0
    try:
        for columns in (columns for path in files for columns in reading.columns_in(path, decoder)):
            runs.append((count, np.rec.fromarrays([columns[key] for key in STEP.names or ()], STEP)))
            rewards.append(columns.get("reward", np.empty(0)))
            count += len(runs[-1][1])
            if count >= min(_STEPS, _READ_BYTES // record_bytes):
                survey.notes.append(f"Episodes are those of the first {count:,} steps.")
                break
    except (CorruptionError, SchemaError, ValueError) as error:
        survey.notes.append(f"Episodes are not shown: {error}")
        return
    episodes, reward = [e for e in episodes_in(runs) if e.complete], np.concatenate(rewards)
    survey.lengths = list(map(len, episodes))
    survey.returns = [_total(reward[episode.offsets]) for episode in episodes if rewarded]


def _some(count: int, most: int) -> Array:
    """Distinct numbers below `count`, in random order. Even steps could keep time with a pattern in the data."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def _has_reward(schema: Schema, key: str) -> bool:
    reward = schema.fields.get(key)
    return reward is not None and reward.dtype.kind in "biuf" and reward.shape.count(None) <= key.count("/")


def _total(rewards: Array) -> float:
    with np.errstate(all="ignore"):
        return float(rewards.sum(dtype=np.float64))


def _size(value: object) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(_size, value.flat)) if value.dtype == object else 0)
    return len(value) if isinstance(value, bytes | str) else 0
