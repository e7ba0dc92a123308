"""n-step returns where an episode's last row has a reward."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.client.reading import steps, write
from tfstream import Replay, n_step_returns


def store(root, episodes):
    """Stores (rewards, how it ends) as one row for each reward. Returns each row's episode and step."""
    rows = [(episode, step) for episode, (rewards, _) in enumerate(episodes) for step in range(len(rewards))]
    ends = [episodes[episode][1] if step == len(episodes[episode][0]) - 1 else "running" for episode, step in rows]
    columns = steps([(*row, end != "running") for row, end in zip(rows, ends, strict=True)])
    columns["reward"] = np.array([episodes[episode][0][step] for episode, step in rows], np.float64)
    columns["is_terminal"] = np.array(ends) == "terminated"
    write(root, "s", columns)
    return rows


def window(rewards, **flags):
    return {"reward": np.array([rewards], float), **{key: np.array([values]) for key, values in flags.items()}}


def test_a_reward_on_the_last_row_is_refused_until_the_caller_says_whether_it_counts(tmp_path):
    store(tmp_path, [([0, 0, 8], "terminated")])
    batch = Replay(tmp_path, "s", batch_size=64, window=4, pad=True, seed=0).sample()
    with pytest.raises(ValueError, match=r"reward 8.*last_reward=True.*last_reward=False"):
        n_step_returns(batch, 0.5)
    assert set(n_step_returns(batch, 0.5, last_reward=True).returns) == {2, 4, 8}
    assert set(n_step_returns(batch, 0.5, last_reward=False).returns) == {0}
    with pytest.raises(ValueError, match="True or False"):
        n_step_returns(batch, 0.5, last_reward="no")


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("flag", ["is_last", "is_terminal"])
@pytest.mark.parametrize("reward", [-1, np.nan])
def test_one_such_row_anywhere_in_a_window_is_enough(place, flag, reward):
    here = np.arange(3) == place
    batch = window(np.where(here, reward, 0), **{"is_terminal": [False] * 3, flag: here})
    with pytest.raises(ValueError, match="last_reward"):
        n_step_returns(batch, 0.9, mask=[np.arange(3) <= place])


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(-9, 9), min_size=1, max_size=6),
            st.sampled_from(["terminated", "truncated", "running"]),
        ),
        min_size=1,
        max_size=4,
    ),
    st.integers(1, 4),
    st.booleans(),
)
def test_returns_agree_with_a_walk_through_the_episode(tmp_path_factory, episodes, n, last_reward):
    root = tmp_path_factory.mktemp("root")
    rows = store(root, episodes)
    batch = Replay(root, "s", batch_size=200, window=n + 1, pad=True, seed=0).sample()
    result = n_step_returns(batch, 0.5, last_reward=last_reward)
    for offset, found in zip(batch.offsets, zip(*result, strict=True), strict=True):
        episode, step = rows[offset]
        rewards, end = episodes[episode]
        # A row is a transition if the state after it is known: the next row's, or the terminal one.
        transitions = rewards[step:] if last_reward and end == "terminated" else rewards[step:-1]
        taken = transitions[:n]
        discount = 0 if end == "terminated" and len(transitions) <= n else 0.5 ** len(taken)
        assert found == (sum(reward * 0.5**k for k, reward in enumerate(taken)), discount, len(taken))


@pytest.mark.parametrize("acts", [False, True])
def test_has_action_says_whether_the_last_reward_counts(acts):
    batch = window([1, 8 * acts, 0], is_terminal=[False, True, False], has_action=[True, acts, False])
    result = n_step_returns(batch, 0.5, mask=[[True, True, False]])
    assert [part.item() for part in result] == [1 + 4 * acts, 0, 1 + acts]


def test_windows_that_could_never_count_a_last_reward_are_refused(tmp_path):
    store(tmp_path, [([0, 0, 8], "terminated")])
    with pytest.raises(ValueError, match="pad=True"):
        n_step_returns(Replay(tmp_path, "s", batch_size=4, window=2).sample(), 0.5, last_reward=True)


def test_no_sum_runs_past_a_terminal_row():
    batch = window([1, 0, 100, 100], is_terminal=[[0.0], [1.0], [0.0], [0.0]])
    assert [part.item() for part in n_step_returns(batch, 0.5, mask=np.ones((1, 4)))] == [1, 0, 1]


def test_a_batch_that_refuses_to_give_its_mask_needs_one():
    class Rebuilt(dict):
        @property
        def mask(self):
            raise AttributeError("lost")

    batch = Rebuilt(window([1, 0], is_terminal=[False, True]))
    with pytest.raises(ValueError, match=r"mask=batch\.mask"):
        n_step_returns(batch, 0.5)
    assert n_step_returns(batch, 0.5, mask=[[1, 1]]).returns == [1]
