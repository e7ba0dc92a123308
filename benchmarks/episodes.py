"""What `Stream.episodes(where=)` costs: `python -m benchmarks.episodes [--json]`.

Two streams have as many episodes, and one has ten times the steps. Sixty-four environments interleave them at random,
which is the worst case for memory. Each stream is listed in a new process. Memory is the rise of its peak.
"""

from __future__ import annotations

import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tfstream
from benchmarks.command_line import parser_for, show

EPISODES = 10_240
LANES = 64
WHERE = "episode.total_reward > 0 and episode.hash < 0.2"  # keeps a tenth


def fill(root: Path, length: int) -> None:
    random = np.random.default_rng(0)
    with tfstream.Producer(root, "bench") as producer:
        for first in range(0, EPISODES, LANES):
            lane = random.permutation(np.repeat(np.arange(LANES), length))
            step = np.empty(len(lane), np.int64)
            step[np.argsort(lane, kind="stable")] = np.tile(np.arange(length), LANES)
            last = step == length - 1
            reward = random.standard_normal(len(lane), np.float32)
            producer.send_batch(
                {"episode_id": first + lane, "step": step, "is_last": last, "is_terminal": last, "reward": reward}
            )


def peak_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def measure(root: Path) -> dict[str, Any]:
    with tfstream.open(root, "bench") as stream:
        before = peak_bytes()
        began = time.process_time()
        episodes = stream.episodes(WHERE)
        seconds = time.process_time() - began
        megabytes = (peak_bytes() - before) / 1e6
        steps = stream.take(episodes[-1].offsets)
        assert (steps["episode_id"] == episodes[-1].id).all() and (np.diff(steps["step"]) == 1).all()
        return {"steps": len(stream), "listed": len(episodes), "MB": round(megabytes, 1), "seconds": round(seconds, 2)}


def main() -> None:
    parser = parser_for(__doc__, folder=True)
    parser.add_argument("--length", type=int, default=1000, help="of the larger stream's episodes")
    arguments = parser.parse_args()
    rows = []
    for length in (arguments.length // 10, arguments.length):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            fill(Path(folder), length)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows.append(pool.apply(measure, (Path(folder),)))
    ratio = round(rows[1]["MB"] / rows[0]["MB"], 2)

    def lines() -> Iterator[str]:
        yield f"{'steps':>12}{'listed':>8}{'MB':>8}{'CPU s':>8}"
        for row in rows:
            yield f"{row['steps']:12,}{row['listed']:8,}{row['MB']:8.1f}{row['seconds']:8.2f}"
        yield f"ten times the steps take {ratio} times the memory"

    show(arguments, {"small": rows[0], "large": rows[1], "memory_ratio": ratio}, lines())


if __name__ == "__main__":
    main()
