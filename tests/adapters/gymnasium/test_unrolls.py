import copy
import os
from itertools import pairwise

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import tfstream
from tests.adapters.gymnasium.test_gymnasium import MODES, Counter, play
from tfstream import Field, Producer, SchemaError
from tfstream.adapters.gymnasium import Record, RecordVector

LENGTHS = (1, 2, 5)


class Unreadable:
    def __array__(self, *_, **__):
        raise TypeError("on another device")


class Single:
    """A `Record` that is driven like a vector of one."""

    num_envs = 1

    def __init__(self, producer, **options):
        self.env = Record(Counter(3), producer, **options)

    def reset(self, options=None):
        self.env.reset()

    def step(self, actions, extras):
        result = self.env.step(actions[0], {name: column[0] for name, column in extras.items()})
        return [np.array([value]) for value in result]


def recorder(mode, producer, **options):
    if mode is None:
        return Single(producer, **options)
    envs = SyncVectorEnv([lambda n=n: Counter(n) for n in LENGTHS], autoreset_mode=mode)
    return RecordVector(envs, producer, **options)


def run(envs, mode, steps, *, refused=(), resets=()):
    """Step n has the extras `version` and `value`, both n + 1."""
    count = envs.num_envs
    for step in steps:
        extras = {
            "version": np.full(count, step + 1),
            "value": np.full(count, 10**6 if step in refused else step + 1),
        }
        try:
            _, _, terminated, truncated, _ = envs.step(np.ones(count, int), extras)
        except SchemaError:
            assert step in refused
            envs.reset()
            continue
        if step in resets:
            envs.reset(options={"reset_mask": np.arange(count) != 1})
        if mode in (None, AutoresetMode.DISABLED) and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})


def sequences(root):
    """The rows of each `env_id`, in the order in which they were stored."""
    rows = tfstream.open(root, "s").read()
    return [{key: rows[key][rows["env_id"] == env] for key in rows} for env in np.unique(rows["env_id"])]


def follows(rows, earlier, later):
    """Whether a Counter's observations show that no row lies between these two."""
    (_, episode, step), (_, next_episode, next_step) = rows["observation"][[earlier, later]]
    if rows["is_last"][earlier]:
        return next_step == 0 and next_episode > episode
    return (next_episode, next_step) == (episode, step + 1)


@pytest.mark.parametrize("mode", [None, *MODES])
def test_each_environment_numbers_its_rows_across_resets_and_final_rows_carry(tmp_path, mode):
    with Producer(tmp_path, "s") as producer:
        envs = recorder(mode, producer, unrolls=True, carry=["version"])
        envs.reset()
        run(envs, mode, range(40), resets={3, 4, 17})
    found = sequences(tmp_path)
    assert len(found) == envs.num_envs
    for rows in found:
        assert rows["env_id"][0] >= 0 and len(set(rows["observation"][:, 0])) == 1
        assert rows["env_step"].tolist() == list(range(len(rows["step"])))
        assert all(follows(rows, *pair) for pair in pairwise(rows["env_step"]))
        finals = np.flatnonzero(rows["is_last"])
        assert len(finals) > 5 and rows["is_last"][-1]
        assert rows["version"][finals].tolist() == rows["value"][finals - 1].tolist()
        assert not rows["value"][finals].any()


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("loss", ["refused", "dropped"])
def test_a_row_that_is_not_stored_leaves_a_gap(tmp_path, mode, loss):
    options = {"when_full": "drop", "buffer_bytes": 1} if loss == "dropped" else {}
    with Producer(tmp_path, "s", schema={"value": Field("int16")}, **options) as producer:
        envs = recorder(mode, producer, unrolls=True)
        envs.reset()
        for start in range(0, 120, 12):
            run(envs, mode, range(start, start + 12), refused=range(5, 120, 7) if loss == "refused" else ())
            producer.flush()
    gaps = 0
    for rows in sequences(tmp_path):
        for row, distance in enumerate(np.diff(rows["env_step"])):
            assert distance > 1 or (distance == 1 and follows(rows, row, row + 1))
            gaps += distance > 1
    assert gaps


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_a_copy_or_a_fork_is_another_environment(daemon, mode):
    with Producer(daemon.ingest, "s") as producer:
        envs = recorder(mode, producer, unrolls=True, carry="version")
        envs.reset()
        run(envs, mode, range(4))
        twin = copy.deepcopy(envs)
        run(twin, mode, range(4, 12))
        (twin.env if mode is None else twin)._fields.producer.close()
        if (child := os.fork()) == 0:
            try:
                run(envs, mode, range(4, 12))
                producer.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        run(envs, mode, range(4, 12))
    found = sequences(daemon.reader)
    assert len(found) == 3 * envs.num_envs
    for rows in found:
        assert rows["env_step"].tolist() == list(range(len(rows["step"])))
        assert rows["version"].all()


def test_a_group_of_extras_is_carried_whole(tmp_path):
    extras = {"policy": {"name": "a", "state": np.ones(2)}, "note": "b"}
    with Producer(tmp_path, "s") as producer:
        play(Record(Counter(2), producer, carry=["policy"]), 2, extras=extras)
    rows = tfstream.open(tmp_path, "s").read()
    assert rows["policy"]["name"].tolist() == ["a"] * 3 and rows["policy"]["state"].all()
    assert rows["note"].tolist() == ["b", "b", ""] and "env_id" not in rows


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_wrong_names_are_refused_before_anything_is_stored(tmp_path, mode):
    with Producer(tmp_path, "s") as producer:
        for carry in (["reward"], [3], None):
            with pytest.raises(ValueError, match="carry must name extras"):
                recorder(mode, producer, carry=carry)
        with pytest.raises(ValueError, match="unrolls is True or False"):
            recorder(mode, producer, unrolls=32)
        envs = recorder(mode, producer, unrolls=True, carry=["verison"])
        envs.reset()
        with pytest.raises(ValueError, match=r"carry names 'verison'.*extras: version, value"):
            run(envs, mode, [0])
        with pytest.raises(SchemaError, match="env_id: the recorder writes this itself"):
            envs.step([1] * envs.num_envs, {"env_id": [1] * envs.num_envs})
    assert tfstream.streams(tmp_path) == []


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("unrolls", [False, True])
def test_a_stream_that_was_recorded_the_other_way_names_unrolls(tmp_path, mode, unrolls):
    def record(unrolls):
        with Producer(tmp_path, "s") as producer:
            envs = recorder(mode, producer, unrolls=unrolls)
            envs.reset()
            envs.step([1] * envs.num_envs, {})

    record(unrolls)
    with pytest.raises(SchemaError, match=f"recorded {'with' if unrolls else 'without'} unrolls=True"):
        record(not unrolls)


def test_without_unrolls_their_names_are_free_for_extras(tmp_path):
    with Producer(tmp_path, "s") as producer:
        play(Record(Counter(2), producer), 2, extras={"env_id": 7})
    assert tfstream.open(tmp_path, "s").read()["env_id"].tolist() == [7, 7, 0]


def test_rewards_that_cannot_be_read_end_the_episodes(tmp_path):
    with Producer(tmp_path, "s") as producer:
        envs = recorder(AutoresetMode.NEXT_STEP, producer, unrolls=True)
        envs.reset()
        observations, _, *rest = envs.step([1] * 3)
        envs.env.step = lambda actions: (observations, Unreadable(), *rest)
        with pytest.raises(SchemaError):
            envs.step([1] * 3)
        with pytest.raises(ResetNeeded):
            envs.step([1] * 3)
