"""Batches that are joined from several replays."""

import copy
import json

import numpy as np
import pytest

import tfstream
from tests.client.reading import counters, interleaved, steps, write
from tfstream import Field, Mix, Replay


@pytest.fixture
def root(tmp_path):
    write(tmp_path, "demos", counters(0, 10))
    write(tmp_path, "online", counters(1000, 1100))
    return tmp_path


def mix_of(root, demos=None, **online):
    return Mix(
        Replay(root, "demos", batch_size=20, seed=1, **demos or {}),
        Replay(root, "online", batch_size=60, seed=1, **online),
    )


def test_each_replay_has_its_own_share_and_rules(root):
    mix = mix_of(root, {"where": "n < 2"}, capacity=3)
    batch = next(iter(mix))
    assert set(batch["n"][:20]) == {0, 1} and set(batch["n"][20:]) == {1097, 1098, 1099}
    assert batch["arm"]["q"].shape == (80, 2) and batch.weights.tolist() == [1] * 80 and batch.mask is None
    place, offset = divmod(batch.offsets, 2**48)
    assert (place * 1000 + offset == batch["n"]).all()
    mix.replays[0].where = "n == 9"
    assert set(mix.sample()["n"][:20]) == {9}


def test_priorities_reach_their_replay_and_are_saved(root):
    write(root / "more", "demos", counters(10, 20))

    def make():
        demos = Replay([root, root / "more"], "demos", batch_size=20, alpha=1)
        return Mix(demos, Replay(root, "online", batch_size=60, alpha=1), Replay(root, "online", batch_size=200))

    mix = make()
    mix.update_priorities([2**48 + 3, 2 * 2**48 + 5, 3 * 2**48 + 7], [1e12] * 3)
    batch = mix.sample()
    assert set(batch["n"][:20]) == {13} and set(batch["n"][20:80]) == {1005} and len(set(batch["n"][80:])) > 50
    resumed = make()
    resumed.load_state_dict(json.loads(json.dumps(mix.state_dict())))
    copied = copy.deepcopy(mix)
    assert resumed.sample().offsets.tolist() == copied.sample().offsets.tolist() == mix.sample().offsets.tolist()
    with pytest.raises(ValueError, match="no offset"):
        mix.update_priorities([4 * 2**48], [1])
    with pytest.raises(ValueError, match="without alpha"):
        mix_of(root).update_priorities([0], [1])


def test_a_state_that_one_replay_refuses_changes_none(root):
    mix = mix_of(root)
    state = mix.state_dict()
    mix.sample()
    after = mix.state_dict()
    state["replays"][1] = after["replays"][0]
    with pytest.raises(tfstream.StorageError, match="another stream"):
        mix.load_state_dict(state)
    with pytest.raises(ValueError, match="Mix of 2"):
        mix.load_state_dict(after["replays"][0])
    assert mix.state_dict() == after


def test_a_timeout_uses_up_no_draws_and_a_spent_ratio_ends_the_loop(root):
    tfstream.client.producer.finish.finish(root, "demos")
    mix = mix_of(root, {"max_ratio": 4}, min_size=101, timeout=0)
    for _ in range(3):
        with pytest.raises(tfstream.Timeout, match="min_size"):
            mix.sample()
    write(root, "online", counters(1100, 1101))
    fresh = mix_of(root)
    assert [batch.offsets.tolist() for batch in mix] == [fresh.sample().offsets.tolist() for _ in range(2)]


@pytest.mark.parametrize("window", [3, {"code": range(-1, 2), "reward": range(3), "is_terminal": range(3)}])
def test_windows_keep_their_masks(tmp_path, window):
    for name, lengths in (("a", [2]), ("b", [4, 5])):
        columns = steps(interleaved(lengths))
        write(tmp_path, name, {**columns, "reward": 1.0 - columns["is_last"], "is_terminal": columns["is_last"]})

    def replays():
        return [Replay(tmp_path, name, batch_size=8, window=window, pad=True, seed=0) for name in "ab"]

    apart = [tfstream.n_step_returns(replay.sample(), 0.5) for replay in replays()]
    assert np.array_equal(tfstream.n_step_returns(Mix(*replays()).sample(), 0.5), np.concatenate(apart, axis=1))
    with pytest.raises(ValueError, match="same window"):
        Mix(replays()[0], Replay(tmp_path, "b", batch_size=8, window=2))


def test_fields_must_agree_except_in_their_encoding(tmp_path):
    x = np.ones((1, 2), np.float32)
    write(tmp_path, "a", {"x": x, "y": [1], "z": [1]})
    write(tmp_path, "b", {"y": [1.5], "x": x}, schema={"x": Field("float32", 2, encoding="zlib")})
    with pytest.raises(tfstream.SchemaError, match=r"only replay 0 has z; y is .*int64.* in replay 0"):
        Mix(*(Replay(tmp_path, name, batch_size=1) for name in "ab"))
    assert Mix(*(Replay(tmp_path, name, batch_size=1, fields="x") for name in "ab")).sample()["x"].sum() == 4

    later = Mix(*(Replay(tmp_path, name, batch_size=1) for name in "ac"))
    write(tmp_path, "c", {"x": x})
    with pytest.raises(tfstream.SchemaError, match="only replay 0 has y"):
        later.sample()
    with pytest.raises(ValueError, match="one or more replays"):
        Mix(later.replays)
