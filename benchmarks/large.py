"""Large samples through a daemon: `python -m benchmarks.large [--json]`.

For each size, it measures the rate from `send` to confirmation against a bare write and sync of the same bytes, in
turns. Then many producers write while as many readers each read some of those samples, and it measures the daemon's
peak memory. Meanwhile a small producer in another process times `send` and `flush` on a stream of its own.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tfstream
from benchmarks.command_line import parser_for, show
from tests.support import Daemon
from tfstream.limits import GIB, MIB


@dataclass(frozen=True)
class Case:
    sample_bytes: int
    in_a_turn: int  # samples, when the rate is measured
    turns: int
    clients: int  # producers, and as many readers
    each: int  # samples that each of those sends or reads


CASES = {"60MiB": Case(60 * MIB, 8, 3, 16, 2), "1GiB": Case(GIB, 1, 2, 1, 1)}


def measure(case: Case, folder: Path) -> dict[str, Any]:
    field = np.arange(case.sample_bytes // 4, dtype=np.uint32).view(np.float32)
    with Daemon(folder) as daemon:
        with small_latencies(daemon.ingest) as idle:
            time.sleep(0.5)
        ours, bare = [], []
        for _ in range(case.turns):
            ours.append(send(daemon.ingest, field, case.in_a_turn))
            bare.append(write(folder / "bare", field, case.in_a_turn))
        with small_latencies(daemon.ingest) as crowded, ThreadPoolExecutor(2 * case.clients) as pool:
            jobs = [pool.submit(send, daemon.ingest, field, case.each) for _ in range(case.clients)]
            jobs += [pool.submit(read, daemon.reader, field, case.each) for _ in range(case.clients)]
            for job in jobs:
                job.result()
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    megabytes = case.in_a_turn * case.sample_bytes / 1e6
    return {
        "MB/s": round(megabytes / statistics.median(ours)),
        "bare disk, MB/s": round(megabytes / statistics.median(bare)),
        "daemon's peak, MB": round(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6),
        "its bound, MB": round(300 + 2 * case.sample_bytes / 1e6),
        **summary("small, alone", idle),
        **summary("small, meanwhile", crowded),
    }


def send(address: str, field: np.ndarray, count: int) -> float:
    began = time.perf_counter()
    with tfstream.Producer(address, "large") as producer:
        for _ in range(count):
            producer.send({"field": field})
    return time.perf_counter() - began


def write(path: Path, field: np.ndarray, count: int) -> float:
    began = time.perf_counter()
    with open(path, "wb") as file:
        for _ in range(count):
            file.write(field.data)
            file.flush()
            os.fdatasync(file.fileno())
    seconds = time.perf_counter() - began
    path.unlink()
    return seconds


def read(address: str, field: np.ndarray, count: int) -> None:
    with tfstream.Reader(address, "large", batch_size=1, stop=count) as reader:
        same = [np.array_equal(batch["field"][0].view(np.uint32), field.view(np.uint32)) for batch in reader]
    assert same == [True] * count


@contextlib.contextmanager
def small_latencies(address: str) -> Iterator[list[float]]:
    """Yields a list, which holds the small producer's times once the block has ended."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=send_small, args=(address, theirs), daemon=True)
    process.start()
    ours.recv()
    times: list[float] = []
    yield times
    ours.send(None)
    times += ours.recv()
    process.join()


def send_small(address: str, pipe: Any) -> None:
    times = []
    with tfstream.Producer(address, "small") as producer:
        producer.send({"t": 0})
        pipe.send(None)
        while not pipe.poll(0.01):
            began = time.perf_counter()
            producer.send({"t": 0})
            producer.flush()
            times.append(time.perf_counter() - began)
    pipe.send(times)


def summary(name: str, times: list[float]) -> dict[str, float]:
    return {
        f"{name}: median, ms": round(1000 * statistics.median(times), 1),
        f"{name}: worst, ms": round(1000 * max(times), 1),
    }


def main() -> None:
    parser = parser_for(__doc__, folder=True)
    parser.add_argument("--case", action="append", choices=CASES, help="run only this case; may be repeated")
    arguments = parser.parse_args()
    results = {}
    for name in arguments.case or CASES:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            results[name] = measure(CASES[name], Path(folder))
    show(arguments, results, _lines(results))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    yield f"{'':32}" + "".join(f"{name:>10}" for name in results)
    for figure in next(iter(results.values())):
        yield f"{figure:32}" + "".join(f"{row[figure]:10,}" for row in results.values())


if __name__ == "__main__":
    main()
