import gc
import shutil
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import tfstream
from tests.support import wait_until
from tfstream.adapters.gymnasium import Record
from tfstream.adapters.sb3 import ReplayBuffer

VECTOR = spaces.Box(-9, 9, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
TORQUES = spaces.Box(np.float32([-2, 0.1]), np.float32([2, 0.7]))
SMALL = {"batch_size": 8, "seed": 0, "device": "cpu"}


class Noise(gymnasium.Env):
    """Random observations and rewards. Episodes terminate, are truncated, or both at once."""

    def __init__(self, observations=VECTOR, actions=None):
        self.observation_space = observations
        self.action_space = actions or spaces.Discrete(3)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(action)
        terminated, truncated = self.np_random.random(2) < 0.15
        return self.observation_space.sample(), self.np_random.normal(0, 5), terminated, truncated, {}


def on(root, **options):
    return {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"target": root, "stream": "s", **options}}


def beside(model, reference):
    """Makes one of SB3's own buffers, which gets whatever the model's buffer gets."""
    own = model.replay_buffer
    add = own.add

    def add_to_both(*step):
        add(*step)
        reference.add(*step)

    own.add = add_to_both
    return reference


def columns(samples):
    found = {}
    for name, value in samples._asdict().items():
        parts = value if isinstance(value, dict) else {} if value is None else {"": value}
        found.update({f"{name}/{key}": part.numpy() for key, part in parts.items()})
    return found


def assert_same_transitions(ours, theirs, env=None):
    """Draws so often that both give all that they hold. Each transition's reward is its own."""
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    count = theirs.size() * theirs.n_envs
    ours.sample(4096)  # uses up the draws that were made before the last step
    held = []
    for buffer in (ours, theirs):
        drawn = columns(buffer.sample(20 * count, env))
        _, rows = np.unique(drawn["rewards/"], return_index=True)
        assert len(rows) == count
        held.append({key: column[rows] for key, column in drawn.items()})
    assert held[0].keys() == held[1].keys()
    for key, column in held[1].items():
        assert held[0][key].dtype == column.dtype and held[0][key].shape == column.shape, key
        np.testing.assert_allclose(held[0][key], column, atol=1e-6, rtol=1e-6, err_msg=key)


CASES = {
    "plain": {},
    "full": {"buffer_size": 37},
    "several environments": {"n_envs": 3},
    "timeouts as ends": {"options": {"handle_timeout_termination": False}},
    "n steps": {"n_envs": 2, "options": {"n_steps": 3, "gamma": 0.9}},
    "normalized": {"n_envs": 2, "normalize": True},
    "normalized n steps": {"normalize": True, "options": {"n_steps": 4, "gamma": 0.9}},
    "discrete": {"n_envs": 2, "observations": spaces.Discrete(5)},
    "float64": {"observations": spaces.Box(-1, 1, (2, 2), np.float64), "actions": spaces.Box(-1, 3, (1,), np.float64)},
    "images": {"observations": IMAGE, "policy": "CnnPolicy", "buffer_size": 20},
    "dict": {
        "n_envs": 2,
        "observations": spaces.Dict(x=VECTOR, goal=spaces.Discrete(4), held=spaces.MultiBinary(2)),
        "policy": "MultiInputPolicy",
        "normalize": ["x"],
    },
    "continuous": {"n_envs": 2, "actions": TORQUES},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_samples_what_sb3s_own_buffer_does(tmp_path, case):
    options = case.get("options", {})
    env = make_vec_env(lambda: Noise(case.get("observations", VECTOR), case.get("actions")), case.get("n_envs", 1))
    if keys := case.get("normalize"):
        env = VecNormalize(env, clip_reward=3, norm_obs_keys=None if keys is True else keys)
    size = case.get("buffer_size", 600)
    algorithm = SAC if "actions" in case else DQN
    policy = case.get("policy", "MlpPolicy")
    model = algorithm(policy, env, buffer_size=size, learning_starts=50, **SMALL, **on(tmp_path, **options))
    kind = buffers.NStepReplayBuffer if "n_steps" in options else buffers.ReplayBuffer
    kind = buffers.DictReplayBuffer if policy == "MultiInputPolicy" else kind
    theirs = beside(model, kind(size, model.observation_space, model.action_space, "cpu", env.num_envs, **options))
    model.learn(60)
    assert_same_transitions(model.replay_buffer, theirs, model.get_vec_normalize_env())
    model.replay_buffer.close()


def test_the_stream_has_the_recorders_rows_and_a_second_learn_starts_a_new_episode(tmp_path):
    env = Noise(actions=TORQUES)
    with tfstream.Producer(tmp_path, "recorded") as producer:
        model = SAC("MlpPolicy", Record(env, producer), learning_starts=20, **SMALL, **on(tmp_path))
        for _ in range(5):
            model.learn(23)
        model.replay_buffer.close()
    ours, recorded = (tfstream.open(tmp_path, name) for name in ("s", "recorded"))
    assert ours.schema == recorded.schema
    assert all(episode.complete for episode in ours.episodes())
    rows = ours.read()
    for key, column in recorded.read().items():
        if key != "episode_id":
            np.testing.assert_allclose(rows[key], column, atol=1e-6, err_msg=key)

    # So a recording serves as a buffer, with its actions scaled as SB3 expects them.
    theirs = ReplayBuffer(1000, VECTOR, TORQUES, "cpu", target=tmp_path, stream="recorded")
    assert_same_transitions(model.replay_buffer, theirs)


def test_a_saved_model_and_a_saved_buffer_have_every_step(tmp_path, daemon):
    settings = on(daemon.ingest, source=daemon.reader)
    model = DQN("MlpPolicy", Noise(), learning_starts=1000, **SMALL, **settings).learn(200)
    model.save(tmp_path / "model")
    loaded = DQN.load(tmp_path / "model", Noise())
    assert loaded.replay_buffer.size() == 200

    model.learn(40, reset_num_timesteps=False).save_replay_buffer(tmp_path / "buffer")
    daemon.kill()
    DQN.load(tmp_path / "model").predict(VECTOR.sample())  # needs no stream
    daemon.start()
    other = DQN("MlpPolicy", Noise(), learning_starts=0, **SMALL)
    other.load_replay_buffer(tmp_path / "buffer")
    assert (other.replay_buffer.size(), other.replay_buffer.pos, other.replay_buffer.full) == (240, 240, False)
    assert other.learn(20).replay_buffer.size() == 260

    del model, other
    gc.collect()
    stream = tfstream.open(daemon.reader, "s")
    wait_until(lambda: all(episode.complete for episode in stream.episodes()))


RUN = """
import sys, time
from stable_baselines3 import DQN
from tfstream.adapters.sb3 import ReplayBuffer

stored = {"target": sys.argv[1], "stream": "s"}
model = DQN("MlpPolicy", "Acrobot-v1", seed=0, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=stored)
model.learn(40).save(sys.argv[1] + "/model")
print(flush=True)
time.sleep(300)
"""


def test_a_run_that_is_killed_in_mid_episode_goes_on_with_its_buffer(tmp_path):
    with subprocess.Popen([sys.executable, "-c", RUN, tmp_path], stdout=subprocess.PIPE) as run:
        try:
            run.stdout.readline()
            wait_until(lambda: len(tfstream.open(tmp_path, "s")) == 40)  # nothing has flushed
        finally:
            run.kill()
    assert run.returncode == -signal.SIGKILL
    model = DQN.load(tmp_path / "model", gymnasium.make("Acrobot-v1"), learning_starts=0)
    assert model.replay_buffer.size() == 40
    model.learn(20, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 60
    model.replay_buffer.close()

    stream = tfstream.open(tmp_path, "s")
    episodes = [stream.take(episode.offsets)["observation"] for episode in stream.episodes()]
    assert [len(episode) for episode in episodes] == [40, 21]
    pairs = {tuple(pair) for episode in episodes for pair in np.hstack([episode[:-1], episode[1:]])}
    drawn = model.replay_buffer.sample(2000)
    assert {tuple(pair) for pair in np.hstack([drawn.observations, drawn.next_observations])} == pairs


def test_a_seed_gives_the_same_model(tmp_path):
    def train(root):
        model = DQN("MlpPolicy", "CartPole-v1", **SMALL, **on(root)).learn(300)
        model.replay_buffer.close()
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    assert torch.equal(train(tmp_path / "one"), train(tmp_path / "other"))


@pytest.mark.parametrize("seed", range(3))
def test_draws_lag_by_at_most_a_32nd_of_the_buffer(tmp_path, seed):
    random = np.random.default_rng(seed)
    np.random.seed(seed)
    limit = int(random.integers(1, 200))
    buffer = ReplayBuffer(limit, spaces.Discrete(10**6), spaces.Discrete(2), "cpu", target=tmp_path, stream="s")
    added = 0
    for _ in range(40):
        for _ in range(random.integers(1, 12)):
            buffer.add([added], [added + 1], [0], [added], [random.random() < 0.3], [{}])
            added += 1
        assert (buffer.size(), buffer.pos, buffer.full) == (min(added, limit), added % limit, added >= limit)
        drawn = buffer.sample(300)
        assert torch.equal(drawn.observations + 1, drawn.next_observations)
        assert torch.equal(drawn.observations, drawn.rewards.long())
        assert drawn.observations.min() >= added - limit - limit // 32
        assert drawn.observations.max() >= added - 1 - limit // 32 - limit // 16
    buffer.close()


def test_what_cannot_work_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="optimize_memory_usage"):
        DQN("MlpPolicy", Noise(), optimize_memory_usage=True, **on(tmp_path))
    with pytest.raises(ValueError, match="gamma"):
        DQN("MlpPolicy", Noise(), **on(tmp_path, n_steps=3))
    with pytest.raises(ValueError, match="source="):
        DQN("MlpPolicy", Noise(), **on("ipc://unused"))
    model = DQN("MlpPolicy", Noise(), **on(tmp_path))
    with pytest.raises(ValueError, match="no transition"):
        model.replay_buffer.sample(1)
    with pytest.raises(ValueError, match="another stream"):
        model.replay_buffer.reset()
    model.learn(4).replay_buffer.close()

    other = DQN("MlpPolicy", "CartPole-v1", **on(tmp_path))
    for call in (other.replay_buffer.sample, other.learn):
        with pytest.raises(tfstream.SchemaError, match=r"stream s at .*observation: .*\(4,\).*new stream"):
            call(1)
    other.replay_buffer.close()

    with tfstream.Producer(tmp_path, "extras") as producer:
        recorded = Record(Noise(), producer)
        recorded.reset()
        recorded.step(0, {"version": 1})
    other = DQN("MlpPolicy", Noise(), **on(tmp_path, stream="extras"))
    with pytest.raises(tfstream.SchemaError, match=r"stream extras at .*version.*new stream"):
        other.learn(1)
    other.replay_buffer.close()


def test_a_loaded_model_has_its_buffer_in_any_folder_or_says_that_it_is_lost(tmp_path, monkeypatch):
    def load(**options):
        return DQN.load(tmp_path / "model", Noise(), **options)

    root = tmp_path / "data"
    monkeypatch.chdir(tmp_path)
    settings = on("data")
    model = DQN("MlpPolicy", Noise(), learning_starts=0, **SMALL, **settings).learn(4)
    model.replay_buffer.close()
    shutil.copytree(root, tmp_path / "older")
    model.learn(20).save("model")
    model.save_replay_buffer("buffer")
    model.replay_buffer.close()
    assert settings == on("data")
    monkeypatch.chdir(tmp_path / "older")
    assert load().replay_buffer.size() == 24

    root.rename(tmp_path / "moved")
    lost = load()
    lost.predict(VECTOR.sample())
    with pytest.raises(tfstream.StorageError, match=r"data is not there.*replay_buffer_kwargs"):
        lost.learn(4)
    lost.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(tfstream.StorageError, match="is not there"):
        lost.replay_buffer.sample(1)
    assert not root.exists()
    DQN("MlpPolicy", Noise(), **on(root)).learn(40).replay_buffer.close()
    with pytest.raises(tfstream.StorageError, match="another stream"):
        load().learn(4)
    with pytest.raises(tfstream.StorageError, match="rows of at least"):
        load(**on(tmp_path / "older")).learn(4)
    assert load(**on(tmp_path / "moved")).replay_buffer.size() == 24
    assert load(**on(root, stream="new")).replay_buffer.size() == 0


def test_a_source_that_is_not_the_targets_is_refused_at_the_first_step(tmp_path, daemon):
    def learn(target, source):
        model = DQN("MlpPolicy", Noise(), **on(target, source=source))
        try:
            model.learn(1)
        finally:
            model.replay_buffer.close()

    with pytest.raises(ValueError, match=r"source=.* does not show .* target="):
        learn(tmp_path / "own", daemon.reader)  # which has no such stream
    learn(daemon.ingest, daemon.root)
    shutil.copytree(tmp_path / "own", tmp_path / "copy")
    for source in (daemon.reader, tmp_path / "copy"):
        with pytest.raises(ValueError, match="does not show"):
            learn(tmp_path / "own", source)
