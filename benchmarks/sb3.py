"""Stable-Baselines3's DQN on a root against its own buffer in memory: `python -m benchmarks.sb3 [--json]`.

Both train on CartPole with SB3's default settings and one thread, from an empty buffer, and take turns. The network
and the environment are so small that the buffer's share of the time is as large as it gets. tfstream's time includes
getting every step onto the disk. Needs `pip install stable-baselines3`.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
from stable_baselines3 import DQN

from benchmarks.command_line import parser_for, show
from tfstream.adapters.sb3 import ReplayBuffer

TARGET = 0.8
TURNS = 20


def measure(folder: str, steps: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    DQN("MlpPolicy", "CartPole-v1", device="cpu").learn(200)  # the first gradient step imports half of PyTorch
    stored = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"target": folder, "stream": "bench"}}
    models = {
        "tfstream": DQN("MlpPolicy", "CartPole-v1", device="cpu", seed=0, **stored),
        "sb3": DQN("MlpPolicy", "CartPole-v1", device="cpu", seed=0),
    }
    seconds = dict.fromkeys(models, 0.0)
    cpu = dict.fromkeys(models, 0.0)
    for _ in range(TURNS):
        for name, model in models.items():
            began = time.perf_counter()
            began_cpu = time.process_time()
            model.learn(steps // TURNS, reset_num_timesteps=False)
            if name == "tfstream":
                model.replay_buffer.flush()
            seconds[name] += time.perf_counter() - began
            cpu[name] += time.process_time() - began_cpu
    assert all(model.replay_buffer.size() == model.num_timesteps for model in models.values())
    models["tfstream"].replay_buffer.close()
    return {
        **{name: round(model.num_timesteps / seconds[name]) for name, model in models.items()},
        "ratio": round(seconds["sb3"] / seconds["tfstream"], 2),
        "cpu_ratio": round(cpu["sb3"] / cpu["tfstream"], 2),
        "target": TARGET,
    }


def main() -> None:
    parser = parser_for(__doc__, folder=True)
    parser.add_argument("--steps", type=int, default=20_000, help="of each run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        row = measure(folder, arguments.steps)
    show(arguments, row, _lines(row))


def _lines(row: dict[str, Any]) -> Iterator[str]:
    yield f"{'steps/s':10}{'tfstream':>10}{'SB3':>10}{'ratio':>8}{'by CPU':>8}{'target':>8}"
    yield f"{'DQN':10}{row['tfstream']:10,}{row['sb3']:10,}{row['ratio']:8.2f}{row['cpu_ratio']:8.2f}{TARGET:8.1f}"


if __name__ == "__main__":
    main()
