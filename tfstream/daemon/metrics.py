"""The daemon's Prometheus metrics. They are read from memory when scraped, so a slow disk does not hold them up."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tfstream import __version__
from tfstream.daemon.readers.reader_lag import ReaderLag
from tfstream.daemon.readers.reader_loop import ReaderLoop
from tfstream.store.fs.disk import Disk
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.text import printable
from tfstream.wire.ingest_server import Intake
from tfstream.wire.roster import Member, replaced

_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SILENT_SECONDS = 60.0  # with no sample
_PRODUCER_SERIES = 32  # of one stream
# Each starts at 0, so that the first refusal shows as an increase.
_REASONS = (
    *("archive", "archive_conflict", "corruption", "denied", "disk_full", "expired", "finished", "gap", "limit"),
    *("malformed", "no_session", "overloaded", "refused", "restore", "schema", "storage", "unknown_key"),
    "wrong_socket",
)


class Timings:
    """The registry, and the histograms that the commit tasks fill."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.commit = self._histogram("commit", "Time to make one group durable: two writes and two syncs.")
        self.sync = self._histogram("sync", "Time of one sync of a file.")

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"tfstream_{name}_duration_seconds", text, buckets=_SECONDS, registry=self.registry)


class TimedDisk(Disk):
    def __init__(self, observe: Callable[[float], None]) -> None:
        self._observe = observe

    def sync(self, fd: int) -> None:
        began = time.monotonic()
        super().sync(fd)
        self._observe(time.monotonic() - began)


class Gauges(Collector):
    def __init__(self, root: Path, logs: LogRegistry, intake: Intake, reads: ReaderLoop) -> None:
        self._root = root
        self._logs = logs
        self._intake = intake
        self._reads = reads
        self._lag = ReaderLag()

    def collect(self) -> Iterator[Metric]:
        logs = self._logs.all()
        yield from self._streams(logs)
        now = time.monotonic()
        yield from producer_metrics(self._intake.roster.members(now), _open_streams(logs), now)
        lag = GaugeMetricFamily(
            "tfstream_reader_lag_samples", "Samples past a named reader's commit.", labels=["stream", "reader"]
        )
        for stream, reader, samples in self._lag.measure(logs):
            lag.add_metric([stream, reader], samples)
        yield lag
        refusals = CounterMetricFamily("tfstream_refusals", "Requests that were turned down.", labels=["reason"])
        counts = [dict(self._intake.refusals), dict(self._reads.refusals)]
        for reason in sorted({*_REASONS, *counts[0], *counts[1]}):
            refusals.add_metric([reason], sum(count.get(reason, 0) for count in counts))
        yield refusals
        with contextlib.suppress(OSError):
            yield GaugeMetricFamily("tfstream_disk_free_bytes", "Free space under the root.", Disk().free(self._root))
        build = GaugeMetricFamily("tfstream_build_info", "The daemon's version.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build

    def _streams(self, logs: list[Log]) -> Iterator[Metric]:
        intake = self._intake
        reads = self._reads
        readers = reads.readers()
        table: list[tuple[str, str, Callable[[Log], float]]] = [
            ("samples_total", "Samples made durable.", lambda s: s.samples),
            ("written_bytes_total", "Bytes of records made durable.", lambda s: s.bytes),
            ("read_bytes_total", "Bytes sent to readers.", lambda s: reads.sent_bytes[s.name]),
            ("shards_sealed_total", "Shards sealed.", lambda s: s.housekeeper.sealed),
            ("shards_deleted_total", "Shards that retention deleted.", lambda s: s.housekeeper.deleted),
            ("duplicates_trimmed_total", "Samples that were sent again, and not stored again.", lambda s: s.trimmed),
            ("dropped_samples_total", "Samples that producers dropped when full.", lambda s: intake.dropped[s.name]),
            ("storage_errors_total", "Failed writes, syncs and recoveries.", _errors),
            ("buffered_bytes", "Bytes received and not yet durable.", lambda s: s.buffered_bytes),
            ("stored_bytes", "Bytes of shards, indexes and journals.", lambda s: s.housekeeper.stored_bytes),
            ("min_free_bytes", "The free space below which producers wait.", lambda s: s.policy.min_free),
            ("first_offset", "The oldest offset that is kept.", lambda s: s.housekeeper.first),
            ("end_offset", "One past the newest durable offset.", lambda s: getattr(s.state, "end", 0)),
            ("producers", "Connected producers.", lambda s: intake.producers[s.name]),
            ("readers", "Readers that asked for something in the last 15 s.", lambda s: readers[s.name]),
            ("stream_writable", "0 if the disk is full or failing, or the stream damaged or in use.", _writable),
        ]
        for name, text, value in table:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"tfstream_{name}", text, labels=["stream"])
            for each in logs:
                family.add_metric([each.name], value(each))
            yield family


def producer_metrics(members: list[Member], streams: dict[bytes, str], now: float) -> Iterator[Metric]:
    """`streams` has the names of those that are meant to get samples, by their identities.

    Default names hold process ids, so Prometheus would gather a series for every process that ever ran. Such a
    producer gets one only while it is silent.
    """
    seconds = GaugeMetricFamily(
        "tfstream_producer_silent_seconds",
        "Time since the last sample of a producer that has not closed.",
        labels=["stream", "producer", "state"],
    )
    count = GaugeMetricFamily(
        "tfstream_silent_producers", "Producers that have not closed, with no sample for a minute.", labels=["stream"]
    )
    by_stream: dict[bytes, list[Member]] = {}
    for member in members:
        by_stream.setdefault(member.identity, []).append(member)
    for identity, stream in streams.items():
        expected = _expected(by_stream.get(identity, []), now)
        silent = [member for member in expected if now - member.fed >= _SILENT_SECONDS]
        count.add_metric([stream], len(silent))
        silent.sort(key=lambda member: (not member.gone(now), member.fed))
        shown: dict[str, Member] = {}
        for member in [*silent, *(member for member in expected if member.name)]:
            if len(shown) < _PRODUCER_SERIES:
                shown.setdefault(printable(member.label), member)
        for name, member in shown.items():
            seconds.add_metric([stream, name, member.state(now)], max(0.0, now - member.fed))
    yield seconds
    yield count


def _expected(members: list[Member], now: float) -> list[Member]:
    """Those of one stream's producers whose samples somebody expects."""
    over = replaced(members, now)
    return [
        member
        for member in members
        if member.ending != "closed" and member not in over and (member.gone(now) or not member.sporadic)
    ]


def _open_streams(logs: list[Log]) -> dict[bytes, str]:
    return {state.identity: log.name for log in logs if (state := log.state) is not None and not state.finished}


def _errors(log: Log) -> int:
    return log.errors + log.housekeeper.errors


def _writable(log: Log) -> bool:
    return log.writable and not log.pause()
