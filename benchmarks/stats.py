"""`Stream.stats` against a plain pass of `Reader`: `python -m benchmarks.stats [--json]`.

Both read a root in the page cache, in turns, and the best turn of each counts.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial

import tfstream
from benchmarks import workloads
from benchmarks.command_line import parser_for, show, table

SAMPLES = {"step": 1_000_000, "signal": 40_000, "frame": 2_500}
TURNS = 5


def read(root: str, name: str) -> int:
    return sum(len(batch.offsets) for batch in tfstream.Reader(root, name, follow=False))


def stats(root: str, name: str) -> int:
    return next(iter(tfstream.open(root, name).stats(progress=False).values())).count


def rate(job: Callable[[], int]) -> float:
    began = time.perf_counter()
    return job() / (time.perf_counter() - began)


def measure(name: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as root:
        with tfstream.Producer(root, name) as producer:
            for seed in range(10):
                producer.send_batch(workloads.columns(name, SAMPLES[name] // 10, seed))
        turns = [[rate(partial(job, root, name)) for job in (read, stats)] for _ in range(TURNS)]
    reader, ours = map(max, zip(*turns, strict=True))
    return {"reader": round(reader), "stats": round(ours), "ratio": round(ours / reader, 2)}


def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    results = {name: measure(name) for name in SAMPLES}
    show(arguments, results, table([{"workload": name, **row} for name, row in results.items()]))


if __name__ == "__main__":
    main()
