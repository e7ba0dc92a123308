"""How long a trainer waits for its batches: `python -m benchmarks.prefetch [--json]`.

Each case first reads with no pause, which gives the time of one batch. Then a trainer's step of that length follows
each batch. The step sleeps, as it does while a GPU works. `waiting` is the share of the loop's time that it spends in
`next`; it would be a half with no prefetching. `large_batches` is the rate of `frame` in batches of 256 ÷ of 32.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tfstream
from benchmarks import workloads
from benchmarks.systems.ours import Tfstream

CASES = {"step": (1 << 20, 4096), "signal": (1 << 16, 256), "frame": (1 << 12, 32)}  # samples, and the batch size
TURNS = 3

Batches = Callable[[], Iterator[Any]]


def loop(batches: Iterator[Any], step: float) -> tuple[float, float]:
    """The seconds of waiting for each batch, and of the whole loop for each. The first few batches do not count."""
    for _ in itertools.islice(batches, 4):
        time.sleep(step)
    began = left = time.perf_counter()
    waits = []
    for _ in batches:
        waits.append(time.perf_counter() - left)
        if step:
            time.sleep(step)
        left = time.perf_counter()
    return sum(waits) / len(waits), (left - began) / len(waits)


def waiting(batches: Batches) -> float:
    shares = []
    for _ in range(TURNS):
        waited, whole = loop(batches(), loop(batches(), 0)[0])
        shares.append(waited / whole)
    return round(statistics.median(shares), 3)


def measure(name: str) -> dict[str, float]:
    count, size = CASES[name]
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        daemon = Tfstream(Path(folder), name)
        try:
            with daemon.producer() as producer:
                for seed in range(16):
                    producer.send_batch(workloads.columns(name, count // 16, seed))
            for kind, source in (("root", folder), ("socket", daemon.reader)):
                reader = partial(tfstream.Reader, source, "bench", follow=False)
                results[f"reader_{kind}"] = waiting(partial(reader, batch_size=size))
                with tfstream.Replay(source, "bench", batch_size=size, seed=0) as replay:
                    results[f"replay_{kind}"] = waiting(partial(itertools.islice, replay, count // size))
                if name == "frame":
                    small, large = (min(loop(reader(batch_size=n), 0)[0] / n for _ in range(TURNS)) for n in (32, 256))
                    results[f"large_batches_{kind}"] = round(small / large, 2)
        finally:
            daemon.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    print(json.dumps({name: measure(name) for name in CASES}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
