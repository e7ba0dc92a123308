"""What conditions and frame stacks cost a Replay: `python -m benchmarks.selection [--json]`.

Each figure is a ratio of two things that take turns in one run, on a root in the page cache, with batches of 256.
The `atari` part needs `pip install ale-py`.
"""

from __future__ import annotations

import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tfstream
from benchmarks import workloads
from benchmarks.command_line import parser_for, show
from benchmarks.turns import calls_per_second
from tfstream import Field

BATCH = 256
SAMPLES = 1_000_000
ATARI_STEPS = 20_000
STACK = 4


def rates(*calls: Callable[[], Any], seconds: float) -> list[float]:
    turns = [[calls_per_second(call, seconds) for call in calls] for _ in range(8)]
    return [statistics.median(each) for each in zip(*turns[1:], strict=True)]  # the first turn warms up


def conditions(root: Path, seconds: float) -> dict[str, Any]:
    with tfstream.Producer(root, "step", schema=workloads.SCHEMAS["step"]) as producer:
        producer.send_batch(workloads.columns("step", SAMPLES))
    plain, tenth, changing = (tfstream.Replay(root, "step", batch_size=BATCH, seed=0) for _ in range(3))
    tenth.where = "reward > 1.2816"  # a tenth of a normal distribution, spread over the whole stream
    assert tenth.sample()["reward"].min() > 1.2816
    bounds = itertools.cycle(np.linspace(0, 1.2816, 7).tolist())

    def change() -> None:
        changing.where = f"reward > {(bound := next(bounds))}"
        assert changing.sample()["reward"].min() >= np.float32(bound)

    none, kept, changes = rates(plain.sample, tenth.sample, change, seconds=seconds)
    return {
        "draws/s with no condition": round(BATCH * none),
        "a tenth ÷ no condition": round(kept / none, 2),
        "a change of where, in batches": round(none / changes),
    }


def atari(root: Path, seconds: float) -> dict[str, Any]:
    columns = workloads.atari(ATARI_STEPS)
    frames = columns["observation"]
    back = np.minimum(columns["step"][:, None], np.arange(STACK - 1, -1, -1))
    stacks = frames[np.arange(ATARI_STEPS)[:, None] - back]
    with tfstream.Producer(root, "frames", schema={"observation": Field("uint8", (84, 84), encoding="zlib")}) as out:
        out.send_batch(columns)
    with tfstream.Producer(root, "stacks") as out:
        out.send_batch({**columns, "observation": stacks})
    window = {"observation": range(1 - STACK, 1)}
    single = tfstream.Replay(root, "frames", batch_size=BATCH, window=window, pad=True, seed=0)
    stored = tfstream.Replay(root, "stacks", batch_size=BATCH, seed=0)
    for batch in (single.sample(), stored.sample()):
        assert np.array_equal(batch["observation"], stacks[batch.offsets])
    ours, raw = rates(single.sample, stored.sample, seconds=seconds)
    size = sum(path.stat().st_size for path in (root / "frames").iterdir())
    return {
        "GB for a million steps": round(size / ATARI_STEPS / 1000, 2),
        "stacks/s from zlib frames": round(BATCH * ours),
        "÷ stored raw stacks": round(ours / raw, 2),
    }


def main() -> None:
    parts = {"conditions": conditions, "atari": atari}
    parser = parser_for(__doc__)
    parser.add_argument("--part", action="append", choices=parts, help="run only this part; may be repeated")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of one turn")
    arguments = parser.parse_args()
    results = {}
    for name in arguments.part or parts:
        with tempfile.TemporaryDirectory() as folder:
            results.update(parts[name](Path(folder), arguments.seconds))
    show(arguments, results, (f"{k:32}{v:,}" for k, v in results.items()))


if __name__ == "__main__":
    main()
