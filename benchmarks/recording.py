"""What recording costs a CartPole loop: `python -m benchmarks.recording [--json]`.

The bare loop and the recorded one take turns. A recorded turn ends when a daemon has confirmed its every step.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

import tfstream
from benchmarks.command_line import parser_for, show
from tests.support import Daemon
from tfstream.adapters.gymnasium import Record, RecordVector

TURNS = 9
VECTOR = 16
TARGET = 0.6


def single(env: Any, steps: int) -> None:
    env.reset(seed=0)
    for action in np.random.default_rng(0).integers(0, 2, steps).tolist():
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def vector(envs: Any, steps: int) -> None:
    envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(0, 2, (steps // VECTOR, VECTOR)):
        envs.step(actions)


CASES = {
    "Record": (lambda: gymnasium.make("CartPole-v1"), Record, single),
    "RecordVector": (lambda: gymnasium.make_vec("CartPole-v1", VECTOR, "sync"), RecordVector, vector),
}


def measure(name: str, daemon: Daemon, steps: int) -> dict[str, Any]:
    make, recorder, loop = CASES[name]
    with tfstream.Producer(daemon.ingest, name) as producer:

        def rate(env: Any) -> float:
            began = time.perf_counter()
            loop(env, steps)
            producer.flush()
            return steps / (time.perf_counter() - began)

        bare, recorded = make(), recorder(make(), producer)
        turns = [(rate(bare), rate(recorded)) for _ in range(1 + TURNS)][1:]
    assert len(tfstream.open(daemon.reader, name)) >= (1 + TURNS) * (steps - VECTOR)
    return {
        "bare": round(statistics.median(turn[0] for turn in turns)),
        "recorded": round(statistics.median(turn[1] for turn in turns)),
        "ratio": round(statistics.median(turn[1] / turn[0] for turn in turns), 2),
        "target": TARGET,
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=32_000, help="the length of one turn")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
        results = {name: measure(name, daemon, arguments.steps) for name in CASES}
    show(arguments, results, _lines(results))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    yield f"{'steps/s':14}{'bare':>10}{'recorded':>10}{'ratio':>8}{'target':>8}"
    for name, row in results.items():
        yield f"{name:14}{row['bare']:10,}{row['recorded']:10,}{row['ratio']:8.2f}{row['target']:8.2f}"


if __name__ == "__main__":
    main()
