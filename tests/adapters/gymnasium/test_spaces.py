"""Sequences, and spaces that are an environment's own."""

import copy

import gymnasium
import minigrid  # noqa: F401
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import tfstream
from tfstream import Field, Producer, SchemaError
from tfstream.adapters.gymnasium import Record, RecordVector

ITEM = spaces.Dict(at=spaces.Box(0, 99, (2,)), kind=spaces.Discrete(99))


class Anything(spaces.Space):
    def __eq__(self, other):
        return isinstance(other, Anything)


class Growing(gymnasium.Env):
    """At step t it shows t items, in each way that a space can hold them."""

    observation_space = spaces.Dict(
        items=spaces.Sequence(ITEM),
        stacked=spaces.Sequence(ITEM, stack=True),
        words=spaces.Sequence(spaces.Text(5)),
        own=Anything(),
    )
    action_space = spaces.Sequence(spaces.Discrete(9))

    def __init__(self, length):
        self.length = length

    def _observe(self):
        kinds = np.arange(self.t)
        at = np.full((self.t, 2), self.t, np.float32)
        return {
            "items": tuple({"at": a, "kind": k} for a, k in zip(at, kinds, strict=True)),
            "stacked": {"at": at, "kind": kinds},
            "words": ("w",) * self.t,
            "own": {"t": self.t, "kinds": kinds},
        }

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        return self._observe(), 1.0, self.t == self.length, False, {}


OWN = {"observation": {"own": {"t": Field("int16"), "kinds": Field("int64", (None,))}}}


def check_growing(root, actions):
    rows = tfstream.open(root, "s").read()
    seen = rows["observation"]
    assert rows["step"].max() == 3
    for row, t in enumerate(rows["step"].tolist()):
        for items in (seen["items"], seen["stacked"]):
            np.testing.assert_array_equal(items["at"][row], np.full((t, 2), t, np.float32), strict=True)
            assert items["kind"][row].tolist() == seen["own"]["kinds"][row].tolist() == list(range(t))
        assert (seen["words"][row].tolist(), seen["own"]["t"][row]) == (["w"] * t, t)
        assert rows["action"][row].tolist() in ([[]] if rows["is_last"][row] else actions)


def test_sequences_and_declared_fields(tmp_path):
    with Producer(tmp_path, "s") as producer, pytest.raises(SchemaError, match="observation/own: a Anything space"):
        Record(Growing(3), producer)
    for schema in (OWN, None):  # the second finds the declaration in the stream
        with Producer(tmp_path, "s", schema=schema) as producer:
            env = Record(Growing(3), producer)
            env.reset()
            for _ in range(3):
                env.step((4, 5))
    check_growing(tmp_path, [[4, 5]])


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_sequences_in_a_vector(tmp_path, mode):
    with Producer(tmp_path, "s", schema=OWN) as producer:
        envs = RecordVector(SyncVectorEnv([lambda: Growing(2), lambda: Growing(3)], autoreset_mode=mode), producer)
        envs.reset()
        for _ in range(8):
            ended = envs.step(((1,), (2, 3)))[2]
            if mode is AutoresetMode.DISABLED and ended.any():
                envs.reset(options={"reset_mask": ended})
        envs.close()
    check_growing(tmp_path, [[1], [2, 3]])


@pytest.mark.parametrize("schema", [None, {"observation": {"mission": Field(str)}}])
def test_minigrid(tmp_path, schema):
    with Producer(tmp_path, "one", schema=schema) as producer:
        env = Record(gymnasium.make("MiniGrid-Fetch-5x5-N2-v0"), producer)
        first = copy.deepcopy(env.reset(seed=0)[0])
        env.step(0)
    row = tfstream.open(tmp_path, "one").read()["observation"]
    assert (row["mission"][0], row["direction"][0]) == (first["mission"], first["direction"])
    np.testing.assert_array_equal(row["image"][0], first["image"])
    with Producer(tmp_path, "many", schema=schema) as producer:
        envs = RecordVector(gymnasium.make_vec("MiniGrid-Fetch-5x5-N2-v0", 3), producer)
        missions = envs.reset(seed=0)[0]["mission"]
        for actions in np.random.default_rng(0).integers(0, 4, (200, 3)):
            envs.step(actions)
        envs.close()
    stream = tfstream.open(tmp_path, "many")
    assert stream.read(0, 3)["observation"]["mission"].tolist() == list(missions)
    assert len(stream.episodes()) > 3
