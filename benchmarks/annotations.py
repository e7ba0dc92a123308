"""Annotating in a loop, against the two syncs that each call needs: `python -m benchmarks.annotations [--json]`.

The first and the last tenth of the loop are timed apart, so that any growth with the number of annotations shows.
"""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import tfstream
from benchmarks.command_line import parser_for, show


def sync_seconds(folder: Path, count: int = 500) -> float:
    """The time to append a few bytes to each of two files, and sync each."""
    with open(folder / "a", "wb", buffering=0) as first, open(folder / "b", "wb", buffering=0) as second:
        began = time.perf_counter()
        for _ in range(count):
            for file in (first, second):
                file.write(bytes(80))
                os.fsync(file.fileno())
        return (time.perf_counter() - began) / count


def measure(folder: Path, count: int) -> dict[str, float]:
    with tfstream.Producer(folder / "root", "s") as producer:
        producer.send_batch({"episode_id": np.arange(count), "step": np.zeros(count, int)})
    seconds = []
    with tfstream.open(folder / "root", "s") as stream:
        for episode in range(count):
            began = time.perf_counter()
            stream.annotate(episode, score=episode / 7, success=episode % 2 == 0)
            seconds.append(time.perf_counter() - began)
    began = time.perf_counter()
    with tfstream.open(folder / "root", "s") as stream:
        assert all(episode.annotations for episode in stream.episodes())
    listing = time.perf_counter() - began
    return {
        "annotations": count,
        "first_tenth_ms": round(float(np.mean(seconds[: count // 10])) * 1e3, 3),
        "last_tenth_ms": round(float(np.mean(seconds[-count // 10 :])) * 1e3, 3),
        "two_syncs_ms": round(sync_seconds(folder) * 1e3, 3),
        "list_episodes_s": round(listing, 3),
    }


def main() -> None:
    parser = parser_for(__doc__, folder=True)
    parser.add_argument("--count", type=int, default=20_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        result = measure(Path(folder), arguments.count)
    show(arguments, result, (f"{k:18}{v:>10}" for k, v in result.items()))


if __name__ == "__main__":
    main()
