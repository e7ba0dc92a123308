"""A recorder stores each value as it was, on its own row, or says that it cannot."""

import copy
import functools
import multiprocessing
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, TransformObservation
from gymnasium.wrappers import vector as vector_wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.adapters.gymnasium.test_gymnasium import (
    MODES,
    Counter,
    check_counter,
    play,
    recorded_with_info,
    run_vector,
    stored,
)
from tfstream import Field, Producer, SchemaError
from tfstream.adapters.gymnasium import Record, RecordVector

SAME_STEP = AutoresetMode.SAME_STEP


def vector(lengths, mode=SAME_STEP, **options):
    return SyncVectorEnv([lambda n=n: Counter(n, **options) for n in lengths], autoreset_mode=mode)


def record(root, inner, mode, steps, **options):
    with Producer(root, "s") as producer:
        envs = RecordVector(inner, producer, **options)
        envs.reset()
        run_vector(envs, mode, steps)
        envs.close()
    return stored(root)


@pytest.mark.parametrize("mode", MODES)
def test_a_vectors_episode_statistics_lie_in_their_own_episode(tmp_path, mode):
    class Growing(Counter):
        def reset(self, **options):
            self.length = 3 * (int(self.buffer[1]) + 2)
            return super().reset(**options)

    inner = SyncVectorEnv([lambda: Growing(0, [1] * 9)], autoreset_mode=mode)
    steps = 20 if mode is AutoresetMode.NEXT_STEP else 18
    episodes = record(tmp_path, vector_wrappers.RecordEpisodeStatistics(inner), mode, steps, info_keys=["episode"])
    for episode, total in zip(episodes, [3, 6, 9], strict=True):
        np.testing.assert_array_equal(episode["info"]["episode"]["r"], [np.nan] * total + [total])


@pytest.mark.parametrize("mode", MODES)
def test_infos_in_a_list_are_read(tmp_path, mode):
    inner = vector_wrappers.DictInfoToList(vector([2, 2], mode, info=lambda step: {"speed": step + 0.5}))
    episodes = record(tmp_path, inner, mode, 2, info_keys=["speed"])
    assert [episode["info"]["speed"].tolist() for episode in episodes] == [[0.5, 1.5, 2.5]] * 2


def described(step):
    info = {"speed": step / 2, "seed": 2**62 + step, "deep": {"name": f"n{step}", "pair": np.array([step, 1])}}
    return {} if step == 2 else {**info, "start": 1.0} if step == 0 else info


@settings(max_examples=25)
@given(
    mode=st.sampled_from(MODES),
    kind=st.sampled_from([SyncVectorEnv, SyncVectorEnv, AsyncVectorEnv]),
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=3, unique=True),
    statistics_inside=st.booleans(),
    list_inside=st.booleans(),
    steps=st.integers(1, 12),
)
def test_any_stack_of_wrappers_records_what_plain_environments_do(
    tmp_path_factory, mode, kind, lengths, statistics_inside, list_inside, steps
):
    keys = ["speed", "seed", "start", "deep", "episode/r", "episode/l"]

    def make(length):
        env = Counter(length, info=described)
        if kind is AsyncVectorEnv:
            env = TransformObservation(env, np.copy, None)
        return RecordEpisodeStatistics(env) if statistics_inside else env

    vectors, singles = tmp_path_factory.mktemp("vectors"), tmp_path_factory.mktemp("singles")
    envs = kind([lambda n=n: make(n) for n in lengths], autoreset_mode=mode, copy=False)
    if not statistics_inside:
        envs = vector_wrappers.RecordEpisodeStatistics(envs)
    with Producer(vectors, "s") as producer:
        if list_inside:
            envs = RecordVector(vector_wrappers.DictInfoToList(envs), producer, info_keys=keys)
        else:
            envs = vector_wrappers.DictInfoToList(RecordVector(envs, producer, info_keys=keys))
        envs.reset()
        run_vector(envs, mode, steps)
        envs.close()
    with Producer(singles, "s") as producer:
        for index, length in enumerate(lengths):
            with Record(RecordEpisodeStatistics(Counter(length, info=described)), producer, info_keys=keys) as env:
                env.reset()
                over = False
                for step in range(steps):
                    if over:
                        env.reset()
                        over = False
                        if mode is AutoresetMode.NEXT_STEP:
                            continue
                    over = any(env.step(index + step + 1)[2:4])
    ours, theirs = (sorted(stored(root), key=lambda e: e["observation"][0].tolist()) for root in (vectors, singles))
    for one, other in zip(ours, theirs, strict=True):
        check_counter(one)
        if mode is AutoresetMode.DISABLED and not statistics_inside:
            # Gymnasium's wrapper starts all its counts again at a partial reset, so only their rows can be compared.
            for episode in (one, other):
                del episode["info"]["episode/r"], episode["info"]["episode/l"]
        np.testing.assert_equal({**one, "episode_id": 0}, {**other, "episode_id": 0})


def test_a_wrappers_key_goes_with_the_step_unless_resets_give_it_too(tmp_path):
    class Describing(VectorWrapper):
        def reset(self, **options):
            observations, info = self.env.reset(**options)
            return observations, {**info, "place": observations[:, 2]}

        def step(self, actions):
            observations, rewards, terminated, truncated, info = self.env.step(actions)
            return observations, rewards, terminated, truncated, {**info, "place": observations[:, 2], "paid": rewards}

    class Levels(Counter):
        def reset(self, **options):
            observation, _ = super().reset(**options)
            return observation, {"level": 7} if observation[1] else {}

    inner = Describing(SyncVectorEnv([lambda: Levels(2)], autoreset_mode=SAME_STEP))
    _, second = record(tmp_path, inner, SAME_STEP, 4, info_keys=["place", "paid", "level"])
    np.testing.assert_equal(
        second["info"], {"place": [0, 1, np.nan], "paid": [np.nan, 3.5, 4.5], "level": [7, np.nan, np.nan]}
    )


def test_a_key_under_final_info_lies_in_its_own_episode(tmp_path):
    inner = vector([2], info=lambda step: {"speed": step})
    for episode in record(tmp_path, inner, SAME_STEP, 4, info_keys=["final_info/speed"]):
        np.testing.assert_array_equal(episode["info"]["final_info/speed"], [np.nan, np.nan, 2])


def test_final_observations_that_a_worker_overwrites_are_refused(tmp_path):
    inner = AsyncVectorEnv([lambda: Counter(2)], autoreset_mode=SAME_STEP)
    with pytest.raises(ValueError, match="return copies"):
        record(tmp_path, inner, SAME_STEP, 10)
    inner.close()


class Native(VectorEnv):
    """Two environments that count to 2 and reset in the same step. It does not say so, and ignores a reset's mask."""

    num_envs = 2
    single_observation_space = gymnasium.spaces.Discrete(3)
    single_action_space = gymnasium.spaces.Discrete(100)

    def __init__(self, final="final_obs", metadata=()):
        self.final = final
        self.metadata = dict(metadata)

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros(2, np.int64)
        return self.count, {"task": "reach", "log": {"rate": 0.5}}

    def step(self, actions):
        self.count += 1
        over = self.count == 2
        info = {"task": "reach", "log": {"rate": 0.5}}
        if over.any():
            info[self.final] = self.count.copy()
            self.count[:] = 0
        return self.count, np.ones((2, 1)), over, np.zeros(2, bool), info


@pytest.mark.parametrize("final", ["final_obs", "final_observation"])
def test_a_native_vector_shows_its_mode_and_may_share_an_info(tmp_path, final):
    episodes = record(tmp_path, Native(final), None, 4, info_keys=["task", "log/rate"])
    assert [episode["observation"].tolist() for episode in episodes] == [[0, 1, 2]] * 4
    for episode in episodes:
        assert episode["reward"].tolist() == [1, 1, 0]
        assert episode["info"]["task"][:2].tolist() == ["reach"] * 2
        assert episode["info"]["log/rate"][:2].tolist() == [0.5] * 2


@pytest.mark.parametrize(("metadata", "words"), [({}, "autoreset_mode"), ({"autoreset_mode": SAME_STEP}, "final_obs")])
def test_a_vector_that_hides_its_final_observations_is_refused(tmp_path, metadata, words):
    with pytest.raises(ValueError, match=words):
        record(tmp_path, Native("other", metadata), None, 3)


def test_no_episode_runs_through_a_reset_that_ignored_its_mask(tmp_path):
    with Producer(tmp_path, "s") as producer:
        envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point"), producer)
        for options in (None, {"reset_mask": np.array([True, False])}):
            envs.reset(seed=0, options=options)
            for _ in range(3):
                envs.step(np.ones(2, int))
        envs.close()
    for episode in stored(tmp_path):
        np.testing.assert_allclose(np.diff(episode["observation"][:, 1]), [0.195] * 3, atol=0.01)


@pytest.mark.parametrize("mode", [None, SAME_STEP])
def test_a_misspelt_info_key_is_refused_or_reported(tmp_path, mode, caplog):
    def info(step):
        return {"speed": 1.0, "x_goal": 0.0, "goal1": 0.0, **({"y_goal": 1.0, "goal2": 1.0} if step == 3 else {})}

    for key in ("sped", "Speed", "xgoal"):
        with pytest.raises(ValueError, match=f"info_keys has '{key}', but info has '(speed|x_goal)'"):
            recorded_with_info(tmp_path, mode, info, [key])
    recorded_with_info(tmp_path, mode, info, ["y_goal", "goal2", "episode"])
    assert not caplog.text
    recorded_with_info(tmp_path / "late", mode, info, ["epsiode"])
    assert "no info has had epsiode" in caplog.text and "episode/r" in caplog.text
    recorded_with_info(tmp_path / "declared", mode, info, ["sped"], {"info": {"sped": Field("float64")}})


def test_statistics_from_outside_the_recorder_are_reported_once(tmp_path, caplog):
    with Producer(tmp_path, "s") as producer:
        env = RecordEpisodeStatistics(Record(Counter(2), producer, info_keys=["episode"]))
        play(env, 2)
        play(env, 2)
        env.close()
    assert caplog.text.count("lies inside the recorder") == 1


def test_large_integers_are_exact_or_refused_with_the_cure(tmp_path):
    for name, seeds in {"signed": [2**62 + 1, 3, -1, 0], "unsigned": [2**60 + 1, 2**64 - 1, 3, 0]}.items():
        episode = recorded_with_info(tmp_path / name, None, [{"seed": n} for n in seeds].__getitem__, "seed")
        assert episode["info"]["seed"].tolist() == seeds
    with pytest.raises(SchemaError, match=r"info/seed: \d+ does not fit float64.*Field\(.int64"):
        recorded_with_info(tmp_path / "late", None, lambda step: {"seed": 2**60 + 1} if step == 2 else {}, "seed")


@pytest.mark.parametrize("mode", [None, *MODES])
def test_an_info_that_is_refused_shifts_nothing(tmp_path, mode):
    def info(step):
        return {"speed": np.ma.masked if step == 2 else step}

    class Masked(VectorWrapper):
        def step(self, actions):
            *result, _ = self.env.step(actions)
            return *result, [info(result[0][0, 2])]

    with Producer(tmp_path, "s") as producer:
        if mode is None:
            env, action = Record(Counter(9, info=info), producer, info_keys=["speed"]), 1
        else:
            env, action = (
                RecordVector(
                    Masked(vector([9], mode, info=lambda step: {"speed": step})), producer, info_keys=["speed"]
                ),
                [1],
            )
        env.reset()
        env.step(action)
        with pytest.raises(SchemaError, match="info/speed"):
            env.step(action)
        env.step(action)
        env.close()
    rows = tfstream.open(tmp_path, "s").read()
    assert rows["step"].tolist() == rows["observation"][:, 2].tolist() == [0, 2, 3]
    np.testing.assert_array_equal(rows["info"]["speed"], [0, np.nan, 3])


def test_an_observation_that_cannot_be_copied_ends_the_recording_of_its_episode(tmp_path):
    inner = TransformObservation(Counter(9), lambda values: None if values[2] == 2 else values, None)
    with Producer(tmp_path, "s") as producer, Record(inner, producer) as env:
        with pytest.raises(SchemaError, match="observation"):
            play(env, 2)
        with pytest.raises(ResetNeeded):
            env.step(1)


@pytest.mark.parametrize("batched", [False, True])
def test_extras_are_kept_as_they_were_before_the_step(tmp_path, batched):
    inner = Counter(2)
    with Producer(tmp_path, "s") as producer:
        env = RecordVector(SyncVectorEnv([lambda: inner]), producer) if batched else Record(inner, producer)
        env.reset()
        for _ in range(2):
            env.step([1] if batched else 1, extras={"full": {"state": inner.buffer[None] if batched else inner.buffer}})
    assert stored(tmp_path)[0]["full"]["state"][:2, 2].tolist() == [0, 1]


def test_a_reward_in_an_array_is_taken(tmp_path):
    with Producer(tmp_path / "one", "s") as producer:
        play(Record(Counter(2, [np.array([0.5]), 1]), producer), 2)
    assert stored(tmp_path / "one")[0]["reward"].tolist() == [0.5, 1, 0]

    class TwoRewards(VectorWrapper):
        def step(self, actions):
            observations, rewards, *rest = self.env.step(actions)
            return observations, np.stack([rewards, -rewards], 1), *rest

    with Producer(tmp_path / "two", "s", schema={"reward": Field("float32", 2)}) as producer:
        envs = RecordVector(TwoRewards(vector([1])), producer)
        envs.reset()
        envs.step([1])
    assert stored(tmp_path / "two")[0]["reward"].tolist() == [[1.5, -1.5], [0, 0]]


def test_an_assignment_holds_or_is_refused(tmp_path):
    class Mine(Record):
        pass

    with Producer(tmp_path, "s") as producer:
        env = Record(Counter(2), producer)
        for recorder in (env, RecordVector(vector([2]), producer)):
            for name in ("info_keys", "producer", "length"):
                with pytest.raises(AttributeError, match=f"{name} cannot be set"):
                    setattr(recorder, name, 3)
        env.env = Counter(5)
        for name in ("length", "new"):
            env.set_wrapper_attr(name, 3)
            assert env.get_wrapper_attr(name) == 3
        play(env, 3)
        Mine(Counter(2), producer).label = "mine"
    assert [check_counter(episode) for episode in stored(tmp_path)] == [(5, 3)]


def step_and_close(env, producer, action):
    with producer:
        env.step(action)
        env.close()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("how", ["pickle", "deepcopy", "fork"])
def test_a_copy_goes_on_under_a_new_episode_id(daemon, how, batched):
    with Producer(daemon.ingest, "s") as producer:
        if batched:
            inner = SyncVectorEnv([functools.partial(gymnasium.make, "CartPole-v1")], autoreset_mode=SAME_STEP)
            env, action = RecordVector(vector_wrappers.DictInfoToList(inner), producer), [1]
        else:
            env, action = Record(gymnasium.make("CartPole-v1"), producer), 1
        env.reset(seed=0)
        env.step(action)
        producer.flush()
        if how == "fork":
            child = multiprocessing.get_context("fork").Process(target=step_and_close, args=(env, producer, action))
            child.start()
            child.join()
        else:
            both = env, producer
            step_and_close(*(copy.deepcopy(both) if how == "deepcopy" else pickle.loads(pickle.dumps(both))), action)
        env.step(action)
        env.close()
    stream = tfstream.open(daemon.reader, "s")
    original, branch = (stream.take(episode.offsets) for episode in stream.episodes())
    assert original["episode_id"][0] != branch["episode_id"][0]
    assert (original["step"].tolist(), branch["step"].tolist()) == ([0, 1, 2], [1, 2])
    np.testing.assert_array_equal(branch["observation"], original["observation"][1:])
