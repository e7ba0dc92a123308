"""Both recorders store an environment's frames as video, if the producer's schema says so."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.filming import SHAPE, audit, frame, schema, stored_columns
from tfstream import Producer
from tfstream.adapters.gymnasium import Record, RecordVector


class Camera(gym.Env):
    observation_space = gym.spaces.Dict(
        {"front": gym.spaces.Box(0, 255, SHAPE, np.uint8), "t": gym.spaces.Discrete(99)}
    )
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, **_):
        self.t = 0
        return {"front": frame(0, 0), "t": 0}, {}

    def step(self, action):
        self.t += 1
        return {"front": frame(0, self.t), "t": self.t}, 1.0, self.t == self.length, False, {}


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_each_episode_has_its_own_chains(tmp_path, mode):
    with Producer(tmp_path, "s", schema={"observation": {"front": schema(4)["front"]}}) as producer:
        if mode is None:
            env = Record(Camera(6), producer)
        else:
            env = RecordVector(SyncVectorEnv([lambda n=n: Camera(n) for n in (2, 6, 9)], autoreset_mode=mode), producer)
        env.reset()
        for _ in range(15):
            if env.step(env.action_space.sample())[2] is True:
                env.reset()
    columns = stored_columns(tmp_path)[1]
    backs = audit(tmp_path, original=lambda episode, step, key: frame(0, step))
    assert columns["is_last"].sum() >= 3 and backs == {"observation/front": (columns["step"] % 4).tolist()}
