import dataclasses
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import Autoreset, RecordEpisodeStatistics
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tfstream import Field, Producer, SchemaError
from tfstream.adapters.gymnasium import Record, RecordVector
from tfstream.schema.tree import leaves

MODES = list(AutoresetMode)


class Counter(gymnasium.Env):
    """Observes (its length, the episode's number, the step) in one reused buffer. An even length terminates."""

    observation_space = spaces.Box(0, 1e6, (3,), np.float32)
    action_space = spaces.Discrete(100)

    def __init__(self, length, rewards=None, info=lambda step: {}):
        self.length, self.rewards, self.info = length, rewards, info
        self.buffer = np.array([length, -1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        self.buffer[1:] = self.buffer[1] + 1, 0
        return self.buffer, self.info(0)

    def step(self, action):
        self.buffer[2] += 1
        step = int(self.buffer[2])
        reward = self.rewards[step - 1] if self.rewards else action + 0.5
        over = step == self.length
        return self.buffer, reward, over and step % 2 == 0, over and step % 2 == 1, self.info(step)


def stored(root):
    """The episodes, each as a batch in the order of its steps."""
    with tfstream.open(root, "s") as stream:
        episodes = stream.episodes()
        assert all(episode.complete and 0 <= episode.id < 2**63 for episode in episodes)
        return [stream.take(episode.offsets) for episode in episodes]


def play(env, steps, **options):
    env.reset()
    for step in range(steps):
        env.step(step + 1, **options)


def check_counter(episode):
    """Asserts all that holds for any episode of a Counter. Returns its length, and the number of its transitions."""
    length, number, _ = episode["observation"][0]
    count = len(episode["step"]) - 1
    assert episode["observation"].tolist() == [[length, number, step] for step in range(count + 1)]
    assert episode["reward"].tolist() == [*(episode["action"][:-1] + 0.5), 0]
    assert episode["action"][:-1].all() and episode["action"][-1] == 0
    assert episode["is_first"].tolist() == [True] + [False] * count
    assert episode["is_last"].tolist() == [False] * count + [True]
    assert episode["is_terminal"].tolist() == [False] * count + [count == length and length % 2 == 0]
    return int(length), count


def run_vector(envs, mode, steps, **options):
    for step in range(steps):
        _, _, terminated, truncated, _ = envs.step(np.arange(envs.num_envs) + step % 50 + 1, **options)
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})


def test_cartpole_comes_back_from_a_daemon_as_it_was_played(daemon):
    with Producer(daemon.ingest, "s") as producer, Record(gymnasium.make("CartPole-v1"), producer) as env:
        observations, over = [env.reset(seed=1)[0]], False
        while not over:
            observation, _, over, _, _ = env.step(1)
            observations.append(observation)
    (episode,) = stored(daemon.reader)
    np.testing.assert_array_equal(episode["observation"], observations, strict=True)
    assert episode["is_terminal"][-1]
    assert {key: column.dtype.name for key, column in episode.items()} == {
        "observation": "float32",
        "action": "int64",
        "reward": "float64",
        "episode_id": "int64",
        "step": "int64",
        "is_first": "bool",
        "is_last": "bool",
        "is_terminal": "bool",
    }


def test_a_reset_or_a_close_in_mid_episode_truncates_it(tmp_path):
    with Producer(tmp_path, "s") as producer, Record(Counter(4), producer) as env:
        for steps in (0, 2, 4, 0, 1):
            play(env, steps)
    assert [check_counter(episode) for episode in stored(tmp_path)] == [(4, 2), (4, 4), (4, 1)]


def test_closing_the_producer_first_truncates_the_episodes(tmp_path):
    with Producer(tmp_path, "s") as producer:
        play(env := Record(Counter(4), producer), 2)
        play(Record(Counter(5), producer), 3)  # dropped unclosed
        envs = RecordVector(SyncVectorEnv([lambda: Counter(6)]), producer)
        envs.reset()
        envs.step([1])
    env.close()
    envs.close()
    assert [check_counter(episode) for episode in stored(tmp_path)] == [(4, 2), (5, 3), (6, 1)]


def test_a_step_outside_an_episode_is_refused_unless_the_environment_resets_itself(tmp_path):
    with Producer(tmp_path, "s") as producer:
        with pytest.raises(ResetNeeded):
            play(Record(Counter(2), producer), 3)
        play(Record(Autoreset(Counter(3)), producer), 7)
    assert [check_counter(episode) for episode in stored(tmp_path)] == [(2, 2), (3, 3), (3, 3)]


def test_rewards_of_any_type_are_kept(tmp_path):
    with Producer(tmp_path, "s") as producer:
        play(Record(Counter(5, [0, 0, 0.5, np.float32(1), -1]), producer), 5)
    np.testing.assert_array_equal(stored(tmp_path)[0]["reward"], [0, 0, 0.5, 1, -1, 0], strict=True)


def test_the_users_fields_win_and_then_the_streams(tmp_path):
    for schema in ({"reward": Field("float32"), "observation": Field("int16", 3, encoding="zlib")}, None):
        with Producer(tmp_path, "s", schema=schema) as producer:
            play(Record(Counter(2, [0.1, 1]), producer), 2)
    for episode in stored(tmp_path):
        np.testing.assert_array_equal(episode["reward"], np.float32([0.1, 1, 0]), strict=True)
        assert episode["observation"].dtype == np.int16


def test_the_stream_of_another_environment_is_refused_by_name(tmp_path):
    with Producer(tmp_path, "s") as producer:
        play(Record(Counter(2), producer), 2)
    with Producer(tmp_path, "s") as producer, pytest.raises(SchemaError, match=r"observation: shape \(4,\)"):
        play(Record(gymnasium.make("CartPole-v1"), producer), 1)


def test_a_refused_step_leaves_a_gap_and_shifts_nothing(tmp_path):
    with Producer(tmp_path, "s") as producer:
        play(env := Record(Counter(3, [1, "much", 3]), producer), 1)
        with pytest.raises(SchemaError, match="reward"):
            env.step(2)
        env.step(3)
    rows = tfstream.open(tmp_path, "s").read()
    assert rows["step"].tolist() == rows["observation"][:, 2].tolist() == [0, 2, 3]


def test_a_spool_records_with_no_daemon_in_reach(serve, tmp_path):
    daemon = serve()
    daemon.stop()
    with Producer(daemon.ingest, "s", spool=tmp_path / "spool") as producer:
        play(Record(Counter(2), producer), 2)
        daemon.start()
    assert [check_counter(episode) for episode in stored(daemon.reader)] == [(2, 2)]


class Noise(gymnasium.Env):
    observation_space = spaces.Dict(
        frames=spaces.Box(0, 255, (2, 4, 4, 3), np.uint8),
        mission=spaces.Text(8),
        arm=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary((2, 3)), spaces.Box(-1, 1, (), np.float64)]),
    )
    action_space = spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.Dict(say=spaces.Text(4))])

    def __init__(self):
        self.seen, self.done = [], []

    def reset(self, *, seed=None, options=None):
        self.seen.append([self.observation_space.sample()])
        self.done.append([])
        return self.seen[-1][-1], {}

    def step(self, action):
        self.seen[-1].append(self.observation_space.sample())
        self.done[-1].append(action)
        return self.seen[-1][-1], 1, len(self.seen[-1]) == 3, False, {}


@pytest.mark.parametrize("mode", [None, *MODES])
def test_every_kind_of_space_comes_back(tmp_path, mode):
    noise = Noise()
    with Producer(tmp_path, "s") as producer:
        if mode is None:
            env = Record(noise, producer)
        else:
            env = RecordVector(SyncVectorEnv([lambda: noise], autoreset_mode=mode, copy=False), producer)
        env.reset()
        for _ in range(2):
            env.step(env.action_space.sample())
    (episode,) = stored(tmp_path)
    zero = (np.zeros(2, np.int64), {"say": ""})
    for step, (observation, action) in enumerate(zip(noise.seen[0], [*noise.done[0], zero], strict=True)):
        columns = dict(leaves(episode))
        for path, value in leaves({"observation": observation, "action": action}):
            np.testing.assert_array_equal(columns[path][step], value, strict=True)


def test_an_action_is_kept_as_it_was_given(tmp_path):
    class Clipping(Counter):
        action_space = spaces.Box(-1, 1, (2,))

        def step(self, action):
            action.clip(-1, 1, out=action)
            return super().step(0)

    with Producer(tmp_path, "s") as producer, Record(Clipping(1), producer) as env:
        env.reset()
        env.step(np.array([3, 0.1]))
    np.testing.assert_array_equal(stored(tmp_path)[0]["action"], np.float32([[3, 0.1], [0, 0]]), strict=True)


def test_wrong_arguments_name_the_cure(tmp_path):
    graph = Counter(2)
    graph.observation_space = spaces.Dict(words=spaces.OneOf([spaces.Discrete(3)]))
    with Producer(tmp_path, "s") as producer:
        with pytest.raises(SchemaError, match=r"observation/words: a OneOf space.*Declare a Field"):
            Record(graph, producer)
        with pytest.raises(ValueError, match="with RecordVector"):
            Record(SyncVectorEnv([lambda: Counter(2)]), producer)
        with pytest.raises(ValueError, match=r"with Record$"):
            RecordVector(Counter(2), producer)
        with pytest.raises(ValueError, match=r"must be a tfstream\.Producer"):
            Record(Counter(2), "tcp://127.0.0.1:7450")
        with pytest.raises(SchemaError, match="reward: the recorder writes this itself"):
            play(Record(Counter(2), producer), 1, extras={"reward": 1})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_vector_episodes_have_exactly_their_transitions(tmp_path, mode, kind, monkeypatch):
    if kind is SyncVectorEnv:
        inner = kind([lambda: Counter(2), lambda: Counter(3)], autoreset_mode=mode, copy=False)
    else:
        makers = [lambda: gymnasium.make("CartPole-v1", max_episode_steps=2)] * 2
        inner = kind(makers, autoreset_mode=mode, copy=False, context="spawn")
    with Producer(tmp_path, "s") as producer:
        batches, send = [], producer.send_batch
        monkeypatch.setattr(producer, "send_batch", lambda columns: (batches.append(columns), send(columns)))
        envs = RecordVector(inner, producer)
        envs.reset(seed=0)
        for _ in range(12):
            _, _, terminated, truncated, _ = envs.step(np.array([1, 1]))
            if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
                envs.reset(options={"reset_mask": terminated | truncated})
        envs.close()
    twos, threes = (4, 3) if mode is AutoresetMode.NEXT_STEP else (6, 4)
    assert len(batches) <= 12
    if kind is SyncVectorEnv:
        assert sorted(map(check_counter, stored(tmp_path))) == [(2, 2)] * twos + [(3, 3)] * threes
    else:
        speeds = np.array([episode["observation"][:, 1] for episode in stored(tmp_path)])
        assert speeds.shape == (2 * twos, 3)
        np.testing.assert_allclose(np.diff(speeds), 0.195, atol=0.005)  # each push adds this much


@settings(max_examples=25)
@given(
    mode=st.sampled_from(MODES),
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4, unique=True),
    runs=st.lists(st.tuples(st.integers(0, 7), st.integers(0, 15)), min_size=1, max_size=5),
)
def test_a_vector_records_what_a_recorder_in_each_environment_does(tmp_path_factory, mode, lengths, runs):
    def info(step):
        return {"speed": step / 2, "deep": {"name": f"n{step}", "pair": np.array([step, 1])}} if step != 2 else {}

    outer, inner, keys = tmp_path_factory.mktemp("outer"), tmp_path_factory.mktemp("inner"), ["speed", "deep"]
    with Producer(outer, "s") as whole, Producer(inner, "s") as each:
        makers = [lambda n=n: Record(Counter(n, info=info), each, info_keys=keys) for n in lengths]
        envs = RecordVector(SyncVectorEnv(makers, autoreset_mode=mode, copy=False), whole, info_keys=keys)
        envs.reset()
        run_vector(envs, mode, 1)
        for steps, bits in runs:
            mask = (bits >> np.arange(len(lengths))) % 2 == 1
            envs.reset(options={"reset_mask": mask} if mask.any() else None)
            run_vector(envs, mode, steps)
        envs.close()
    ours, theirs = (sorted(stored(root), key=lambda e: e["observation"][0].tolist()) for root in (outer, inner))
    for one, other in zip(ours, theirs, strict=True):
        check_counter(one)
        np.testing.assert_equal({**one, "episode_id": 0}, {**other, "episode_id": 0})


def recorded_with_info(root, mode, info, keys, schema=None):
    with Producer(root, "s", schema=schema) as producer:
        env = RecordEpisodeStatistics(Counter(3, info=info))
        if mode is None:
            play(Record(env, producer, info_keys=keys), 3)
        else:
            envs = RecordVector(SyncVectorEnv([lambda: env], autoreset_mode=mode), producer, info_keys=keys)
            envs.reset()
            run_vector(envs, mode, 3)
    (episode,) = stored(root)
    return episode


@pytest.mark.parametrize("mode", [None, *MODES])
def test_info_stays_with_its_observation(tmp_path, mode):
    infos = [{}, {"speed": 0, "other": object()}, {"won": True, "a/b": 2}, {"speed": 0.5}]
    keys = ["speed", "episode", "episode/l", "won", "a/b"]
    with pytest.raises(ValueError, match="episode/l"):
        recorded_with_info(tmp_path, mode, infos.__getitem__, keys)
    episode = recorded_with_info(tmp_path, mode, infos.__getitem__, ["speed", "episode", "won", "a/b"])
    nan = np.nan
    np.testing.assert_array_equal(episode["info"]["speed"], [nan, 0, nan, 0.5])
    np.testing.assert_array_equal(episode["info"]["won"], [nan, nan, 1, nan])
    np.testing.assert_array_equal(episode["info"]["a/b"], [nan, nan, 2, nan])
    np.testing.assert_array_equal(episode["info"]["episode"]["r"], [nan, nan, nan, 7.5])
    assert episode["has_info"]["speed"].tolist() == [False, True, False, True]
    assert episode["has_info"]["episode"]["l"].tolist() == [False, False, False, True]
    assert episode["info"].keys() == {"speed", "episode", "won", "a/b"}


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_a_late_key_that_is_no_number_has_to_be_declared(tmp_path, mode):
    def info(step):
        return {"cause": "wall\0"} if step == 3 else {}

    with pytest.raises(SchemaError, match=r"info/cause: is not a number.*schema=\{'info': \{'cause': Field\("):
        recorded_with_info(tmp_path / "bare", mode, info, "cause")
    with pytest.raises(SchemaError, match=r"info/goal: is not a number.*\(2,\)"):
        recorded_with_info(tmp_path / "array", mode, lambda step: {"goal": np.ones(2)} if step == 3 else {}, "goal")
    episode = recorded_with_info(
        tmp_path / "declared", mode, info, ["cause", "episode/l"], {"info": {"cause": Field(str)}}
    )
    assert episode["info"]["cause"].tolist() == ["", "", "", "wall\0"]
    assert episode["info"]["episode/l"][-1] == 3


def test_an_existing_stream_gains_the_info_fields(tmp_path):
    for keys in ((), ["speed"], ()):
        with Producer(tmp_path, "s") as producer:
            play(Record(Counter(1, info=lambda step: {"speed": 2.0}), producer, info_keys=keys), 1)
    assert tfstream.open(tmp_path, "s").read()["has_info"]["speed"].tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize("mode", [None, *MODES])
def test_extras_lie_beside_their_action(tmp_path, mode):
    with Producer(tmp_path, "s") as producer:
        if mode is None:
            env = Record(Counter(2), producer)
            extras = {"log_prob": np.float32(-0.5), "policy": {"name": "v1", "state": np.ones(2, np.int8)}}
            for steps in (2, 1):
                play(env, steps, extras=extras)
        else:
            env = RecordVector(SyncVectorEnv([lambda: Counter(1), lambda: Counter(3)], autoreset_mode=mode), producer)
            extras = {
                "log_prob": np.float32([-0.5] * 2),
                "policy": {"name": ["v1"] * 2, "state": np.ones((2, 2), "i1")},
            }
            env.reset()
            with pytest.raises(SchemaError, match="each of 2 environments"):
                env.step([1, 1], {"log_prob": 0.5})
            run_vector(env, mode, 2, extras=extras)
        env.close()
    for episode in stored(tmp_path):
        _, count = check_counter(episode)
        np.testing.assert_array_equal(episode["log_prob"], np.float32([-0.5] * count + [0]), strict=True)
        np.testing.assert_array_equal(episode["policy"]["state"], np.int8([[1, 1]] * count + [[0, 0]]), strict=True)
        assert episode["policy"]["name"].tolist() == ["v1"] * count + [""]


def test_an_environment_that_is_a_vector_by_itself(tmp_path):
    with Producer(tmp_path, "s") as producer:
        envs = RecordVector(gymnasium.make_vec("CartPole-v1", 8, "vector_entry_point"), producer)
        envs.reset(seed=0)
        total = sum(envs.step(np.ones(8, int))[1].sum() for _ in range(40))
        envs.close()
    episodes = stored(tmp_path)
    assert sum(episode["reward"].sum() for episode in episodes) == total
    assert all((np.diff(episode["observation"][:, 1]) > 0.19).all() for episode in episodes)


def test_specs_and_pickles_name_the_public_module(tmp_path):
    with Producer(tmp_path, "s") as producer:
        env = Record(gymnasium.make("CartPole-v1"), producer)
        assert env.spec.additional_wrappers[-1].entry_point == "tfstream.adapters.gymnasium:Record"
        assert b"gymnasium.record" not in pickle.dumps([Record, RecordVector])
        spec = dataclasses.replace(env.spec, additional_wrappers=(Record.wrapper_spec(producer=producer),))
        rebuilt = gymnasium.make(spec)
        rebuilt.reset(seed=0)
        rebuilt.step(0)
        rebuilt.close()
    assert [episode["step"].tolist() for episode in stored(tmp_path)] == [[0, 1]]
