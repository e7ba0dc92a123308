"""The daemon under load, on `step`: latency, crowds of producers and readers, ten times the size, and rest."""

from __future__ import annotations

import contextlib
import itertools
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tfstream
from benchmarks.systems import System
from benchmarks.systems.ours import Tfstream
from benchmarks.worker import peak_bytes, touch_memory

_FORK = multiprocessing.get_context("fork")
Job = Callable[[float], Any]
"""Works until the given moment of the monotonic clock, and returns its result."""


def together(seconds: float, *makers: Callable[[], Job]) -> list[Any]:
    """Each maker prepares a job in a process of its own. Then all jobs run at once."""
    start = _FORK.Value("d", lock=False)
    barrier = _FORK.Barrier(len(makers), action=lambda: setattr(start, "value", time.monotonic()))
    results = _FORK.Queue()

    def run(number: int) -> None:
        job = makers[number]()
        barrier.wait(300)
        results.put((number, job(start.value + seconds)))

    processes = [_FORK.Process(target=run, args=(number,), daemon=True) for number in range(len(makers))]
    for process in processes:
        process.start()
    found = dict(results.get(timeout=600) for _ in processes)
    for process in processes:
        process.join()
    return [found[number] for number in range(len(makers))]


@contextlib.contextmanager
def running(where: str | None, kind: type[System] = Tfstream, *flags: object, workload: str = "step") -> Iterator[Any]:
    with (
        tempfile.TemporaryDirectory(prefix="tfstream-bench-", dir=where) as folder,
        contextlib.closing(kind(Path(folder), workload, *flags)) as system,
    ):
        yield system
    os.sync()


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def percentiles(nanoseconds: Any) -> dict[str, float]:
    return {"median_ms": float(np.median(nanoseconds)) / 1e6, "p99_ms": float(np.percentile(nanoseconds, 99)) / 1e6}


def simulating(each_millisecond: Callable[[], object], until: float) -> None:
    """Steps CartPole without a pause."""
    import gymnasium

    env, due = gymnasium.make("CartPole-v1"), time.monotonic()
    env.reset(seed=0)
    while (now := time.monotonic()) < until:
        if any(env.step(int(now * 1e6) & 1)[2:4]):
            env.reset()
        if now >= due:
            due = max(due + 0.001, now - 0.01)
            each_millisecond()


def latency(where: str | None, seconds: float) -> dict[str, Any]:
    """From `send` to a tailing reader's batch, at 1,000 samples/s beside a CartPole loop.

    Then what a producer waits for `send` and `flush`, 100 times a second.
    """
    import gymnasium  # noqa: F401  # before the fork, so that no job waits for it

    def measure(readers: int, *, flushes: bool = False) -> dict[str, float]:
        with running(where) as system:

            def sender() -> Job:
                producer = system.producer()
                producer.send({**system.samples[0], "t": 0})

                def job(until: float) -> list[int]:
                    times = []
                    if not flushes:
                        simulating(lambda: producer.send({**system.samples[0], "t": time.monotonic_ns()}), until)
                    while (began := time.monotonic_ns()) < until * 1e9:
                        producer.send({**system.samples[0], "t": began})
                        producer.flush()
                        times.append(time.monotonic_ns() - began)
                        time.sleep(max(0, 0.01 - times[-1] / 1e9))
                    producer.send({**system.samples[0], "t": -1})
                    producer.close()
                    return times

                return job

            def tailer() -> Job:
                reader = tfstream.Reader(system.reader, "bench", timeout=60)
                next(reader)
                delays = []

                def job(until: float) -> Any:
                    for batch in reader:
                        delays.append(time.monotonic_ns() - batch["t"])
                        if batch["t"][-1] < 0:
                            return np.concatenate(delays)[:-1]

                return job

            flushed, *read = together(seconds, sender, *[tailer] * readers)
            return percentiles(flushed if flushes else np.concatenate(read))

    def two_syncs(until: float) -> Any:
        times = []
        with (
            tempfile.TemporaryFile(dir=where, buffering=0) as shard,
            tempfile.TemporaryFile(dir=where, buffering=0) as log,
        ):
            while (began := time.monotonic_ns()) < until * 1e9:
                for file, size in ((shard, 188), (log, 60)):
                    file.write(bytes(size))
                    os.fdatasync(file.fileno())
                times.append(time.monotonic_ns() - began)
                time.sleep(max(0, 0.001 - times[-1] / 1e9))
        return times

    bare = together(seconds, lambda: two_syncs, lambda: lambda until: simulating(int, until))[0]
    return {
        "two_bare_syncs": percentiles(bare),
        "one_reader": measure(1),
        "eight_readers": measure(8),
        "flush_alone": measure(0, flushes=True),
        "flush_beside_eight_readers": measure(8, flushes=True),
    }


def _sending(system: Any, each: int | None) -> Callable[[], Job]:
    """Single samples, with a wait for the disk after `each` of them."""

    def make() -> Job:
        if isinstance(system, Tfstream):
            producer = system.producer()
            send, confirm = producer.send, producer.flush
        else:
            pipeline = system.client().pipeline(transaction=False)
            confirm = pipeline.execute

            def send(sample: Any) -> None:
                pipeline.execute_command("XADD", "bench", "*", "d", system.packing.pack(sample))

        send(system.samples[0])
        confirm()

        def job(until: float) -> tuple[int, float, float]:
            count, began = 0, time.monotonic()
            for count, sample in enumerate(itertools.cycle(system.samples), 1):
                send(sample)
                if each and count % each == 0:
                    confirm()
                if count % min(each or 16, 16) == 0 and time.monotonic() >= until:
                    break
            confirm()
            return count, began, time.monotonic()

        return job

    return make


def _rate(results: list[tuple[int, float, float]]) -> float:
    counts, beginnings, ends = zip(*results, strict=True)
    return sum(counts) / (max(ends) - min(beginnings))


def crowd(where: str | None, seconds: float) -> dict[str, Any]:
    """200 processes that send single samples: as fast as they can, and waiting for the disk after each."""
    from benchmarks.systems.redis_streams import Redis

    found: dict[str, Any] = {}
    for load, ours, theirs in (("streaming", None, 256), ("each_confirmed", 1, 1)):
        for name, kind, each in (("tfstream", Tfstream, ours), ("redis", Redis, theirs)):
            with running(where, kind) as system:
                rate = _rate(together(seconds, *[_sending(system, each)] * 200))
                found.setdefault(load, {})[name] = {"rate": rate, "server_bytes": peak_bytes(system.server.pid)}
        found[load]["ratio"] = found[load]["tfstream"]["rate"] / found[load]["redis"]["rate"]
    return found


def _batching(system: Any) -> Callable[[], Job]:
    def job(until: float) -> tuple[int, float, float]:
        began, count = time.monotonic(), 0
        with system.producer() as producer:
            while time.monotonic() < until:
                producer.send_batch(system.columns)
                count += system.size
        return count, began, time.monotonic()

    return lambda: job


def catch_up(where: str | None, seconds: float) -> dict[str, Any]:
    """Ingest at its full rate, alone and beside two readers that read the stream from its start over and over."""

    def reading(until: float) -> int:
        count = 0
        while True:
            for batch in tfstream.Reader(system.reader, "bench", follow=False):
                count += len(batch.offsets)
                if time.monotonic() >= until:
                    return count

    turns = []
    for _ in range(3):
        with running(where) as system:
            touch_memory(2e9)
            alone = _rate(together(seconds / 2, _batching(system)))
            sent, *read = together(seconds / 2, _batching(system), lambda: reading, lambda: reading)
            turns.append((alone, _rate([sent]), 2 * sum(read) / seconds))
    alone, beside, read = map(statistics.median, zip(*turns, strict=True))
    return {"alone": alone, "beside_readers": beside, "readers": read, "ratio": beside / alone}


def flood(where: str | None, seconds: float) -> dict[str, Any]:
    """The daemon's peak memory when producers send frames, or samples of 60 MiB, faster than the disk takes them."""

    def huge(until: float) -> None:
        with tfstream.Producer(system.ingest, "huge") as producer:
            while time.monotonic() < until:
                producer.send({"x": np.ones(60 << 20, np.uint8)})

    logging.getLogger("tfstream").setLevel(logging.ERROR)  # they all have to wait
    found = {}
    with running(where, workload="frame") as system:
        for name, jobs in {"32_of_frames": [_batching(system)] * 32, "8_of_60_mib": [lambda: huge] * 8}.items():
            together(seconds / 2, *jobs)
            found[name] = {"server_bytes": peak_bytes(system.server.pid)}
    return found


def growth(where: str | None, seconds: float) -> dict[str, Any]:
    """The daemon's CPU time for each sample, at ten times the samples, the shards (of one size) and the producers."""

    def cost(rounds: int, producers: int, *flags: object) -> float:
        with running(where, Tfstream, *flags) as system:

            def job(until: float) -> None:
                system.write("send_batch", iter(range(rounds // producers)))

            system.write("send_batch", iter(range(1)))
            touch_memory(1e9)
            before = cpu_seconds(system.server.pid)
            together(0, *[lambda: job] * producers)
            return (cpu_seconds(system.server.pid) - before) / (rounds * system.size)

    def compare(small: tuple[Any, ...], large: tuple[Any, ...]) -> dict[str, float]:
        one, ten = map(statistics.median, zip(*[(cost(*small), cost(*large)) for _ in range(3)], strict=True))
        return {"ns": one * 1e9, "ns_at_ten_times": ten * 1e9, "ratio": ten / one}

    shards = "--shard-bytes", "1MiB"
    return {
        "samples": compare((100, 1), (1000, 1)),
        "shards": compare((60, 1, *shards), (600, 1, *shards)),
        "producers": compare((800, 4), (800, 40)),
    }


def rest(where: str | None, seconds: float) -> dict[str, Any]:
    """An idle daemon that has one stream, and what `import tfstream` adds to `import numpy`."""
    script = "import time, numpy; t = time.perf_counter(); import tfstream; print(time.perf_counter() - t)"
    imports = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    with running(where) as system:
        system.write("send", iter(range(1)))
        before = cpu_seconds(system.server.pid)
        time.sleep(seconds)
        share = (cpu_seconds(system.server.pid) - before) / seconds
        return {
            "cpu_share": share,
            "server_bytes": peak_bytes(system.server.pid),
            "import_ms": 1e3 * statistics.median(imports),
        }


def many_streams(where: str | None, seconds: float) -> dict[str, Any]:
    """A daemon with `retention.max_age` and 1,000 idle streams with open shards; and how long its stop takes."""
    with mock.patch.dict(os.environ, TFSTREAM_RETENTION_MAX_AGE="7 days"), running(where) as system:
        for number in range(1000):
            with tfstream.Producer(system.ingest, f"stream-{number}") as producer:
                producer.send(system.samples[0])
        time.sleep(seconds)
        pid = system.server.pid
        before = cpu_seconds(pid)
        time.sleep(2 * seconds)
        found = {
            "cpu_share": (cpu_seconds(pid) - before) / (2 * seconds),
            "threads": len(os.listdir(f"/proc/{pid}/task")),
            "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
            "server_bytes": peak_bytes(pid),
        }
        began = time.monotonic()
        system.server.terminate()
        status = system.server.wait()
        return {**found, "stop_seconds": time.monotonic() - began, "stop_status": status}


SCENARIOS = {scenario.__name__: scenario for scenario in (rest, many_streams, latency, crowd, catch_up, flood, growth)}
