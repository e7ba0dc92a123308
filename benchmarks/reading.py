"""Reader with conditions and windows, against a plain pass: `python -m benchmarks.reading [--json]`.

Each case reads a root of small steps from 64 interleaved environments, in the page cache. Its rate is the steps that
it delivers for each second of CPU time, in the best of a few turns. `ratio` is to the plain pass, in order or shuffled.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import tfstream
from benchmarks.command_line import parser_for, show

SAMPLES = 1 << 20
ENVS = 64
EPISODE = 256
UNROLL = 128
TURNS = 3

UNROLLS = {"window": UNROLL + 1, "stride": UNROLL, "by": ("env_id", "env_step"), "batch_size": 16}
CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    "where_all": {"where": "version >= 0"},
    "where_tenth": {"where": "luck < 0.1"},
    "windows_of_16": {"window": 16, "stride": 8},
    "episodes": {"window": "episode", "batch_size": 8},
    "unrolls": UNROLLS,
    "unrolls_new_where_each_batch": {**UNROLLS, "where": "version >= 0"},
    "shuffled": {"shuffle": 0},
    "shuffled_where_tenth": {"shuffle": 0, "where": "luck < 0.1"},
    "shuffled_windows_of_16": {"shuffle": 0, "window": 16, "stride": 8},
}


def record(root: str) -> None:
    rng = np.random.default_rng(0)
    env_step, env = np.divmod(np.arange(SAMPLES), ENVS)
    episode, step = np.divmod(env_step, EPISODE)
    with tfstream.Producer(root, "bench") as producer:
        producer.send_batch({
            "observation": rng.random((SAMPLES, 16), np.float32),
            "luck": rng.random(SAMPLES, np.float32),
            "version": env_step // UNROLL,
            "episode_id": episode * ENVS + env,
            "step": step,
            "is_last": step == EPISODE - 1,
            "env_id": env,
            "env_step": env_step,
        })  # fmt: skip


def steps_per_second(root: str, name: str) -> float:
    began = time.process_time()
    steps = 0
    with tfstream.Reader(root, "bench", follow=False, **{"batch_size": 256, **CASES[name]}) as reader:
        for number, batch in enumerate(reader):
            column = batch["luck"]
            steps += sum(map(len, column)) if column.dtype == object else column.size
            if name.endswith("each_batch"):
                reader.where = f"version >= {-number}"
    return steps / (time.process_time() - began)


def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as root:
        record(root)
        turns = [{name: steps_per_second(root, name) for name in CASES} for _ in range(TURNS)]
    rates = {name: max(turn[name] for turn in turns) for name in CASES}
    results = {
        name: {"steps_per_second": round(rate), "ratio": round(rate / rates[_baseline(name)], 2)}
        for name, rate in rates.items()
    }
    show(arguments, results, _lines(results))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    for name, result in results.items():
        yield f"{name:30}{result['steps_per_second']:12,} steps/s {result['ratio']:6.2f}x"


def _baseline(name: str) -> str:
    return "shuffled" if "shuffle" in CASES[name] else "plain"


if __name__ == "__main__":
    main()
