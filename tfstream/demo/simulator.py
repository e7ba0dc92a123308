"""Swings a pendulum at random. As a program it records: `simulator INGEST EPISODES SEED`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from tfstream.adapters.gymnasium import Record
from tfstream.client.producer import Producer
from tfstream.schema.batch import Array

ENVIRONMENT = "Pendulum-v1"
STREAM = "pendulum"
STEPS = 200  # in an episode, whose final observation is one more sample


def swing(env: gymnasium.Env[Any, Any], episodes: int, seed: int) -> Iterator[tuple[Array, Array, Array]]:
    """Each observation, with the torque that was applied and the observation that followed."""
    random = np.random.default_rng(seed)
    for _ in range(episodes):
        observation, _info = env.reset(seed=int(random.integers(2**31)))
        for torque in random.uniform(-2, 2, (STEPS, 1)).astype(np.float32):
            before = observation
            observation = env.step(torque)[0]
            yield before, torque, observation


def make() -> gymnasium.Env[Any, Any]:
    return gymnasium.make(ENVIRONMENT, max_episode_steps=STEPS)


if __name__ == "__main__":
    with Producer(sys.argv[1], STREAM) as producer:
        for _ in swing(Record(make(), producer), int(sys.argv[2]), int(sys.argv[3])):
            pass
