"""Replays with conditions and windows by field, against a plain search of the rows."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tfstream
from tests.client.reading import counters, interleaved, lose, steps, write
from tfstream import Field, Replay, n_step_returns
from tfstream.schema.encodings import zlib

CONDITIONS = {
    None: lambda code, lengths: True,
    "code % 3 == 0": lambda code, lengths: code % 3 == 0,
    "episode.id != 2 and step > 0": lambda code, lengths: code // 1000 != 2 and code % 1000 > 0,
    "episode.length >= 4": lambda code, lengths: lengths.get(code // 1000, 0) >= 4,
}


def possible(rows, own_steps, pad, where=None, first=0, gone=()):
    """The codes and the mask of every window, by the offset of its current step."""
    held = {(e, s) for offset, (e, s, _) in enumerate(rows) if offset >= first and offset not in gone}
    lengths = {episode: step + 1 for episode, step, last in rows if last}
    windows = {}
    for offset, (episode, step, _) in enumerate(rows):
        if (episode, step) not in held or not CONDITIONS[where](episode * 1000 + step, lengths):
            continue
        low = high = step
        while low > step + min(own_steps) and (episode, low - 1) in held:
            low -= 1
        while high < step + max(own_steps) and (episode, high + 1) in held:
            high += 1
        wanted = [step + own for own in own_steps]
        mask = [low <= each <= high for each in wanted]
        if all(mask) or (pad and (low <= min(wanted) or low == 0)):
            windows[offset] = [episode * 1000 + min(max(each, low), high) for each in wanted], mask
    return windows


def drawn(batch, rows):
    assert batch["step"].tolist() == [rows[offset][1] for offset in batch.offsets]
    found = {}
    for offset, *window in zip(
        batch.offsets.tolist(), batch["code"].tolist(), batch.mask["code"].tolist(), strict=True
    ):
        assert found.setdefault(offset, tuple(window)) == tuple(window)
    return found


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=8),
    st.lists(st.integers(-3, 3), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([None, 0.7]),
    st.lists(st.tuples(st.sampled_from(list(CONDITIONS)), st.sampled_from([None, 8, 20])), min_size=4, max_size=4),
)
def test_draws_agree_with_a_plain_search_as_rules_change(tmp_path_factory, lengths, own_steps, pad, alpha, rules):
    root, rows = tmp_path_factory.mktemp("root"), interleaved(lengths)
    options = {"window": {"code": own_steps}, "pad": pad, "alpha": alpha}
    replay = Replay(root, "s", batch_size=900, seed=0, timeout=0, min_size=0, **options)
    part = -(-len(rows) // len(rules))
    with tfstream.Producer(root, "s") as producer:
        for start, (where, capacity) in zip(range(0, len(rows), part), rules, strict=False):
            producer.send_batch(steps(rows[start : start + part]))
            producer.flush()
            replay.where = where
            replay.capacity = capacity
            stored = rows[: start + part]
            if expected := possible(stored, own_steps, pad, where, max(0, len(stored) - (capacity or len(stored)))):
                assert drawn(replay.sample(), rows) == expected
            else:
                with pytest.raises(tfstream.Timeout):
                    replay.sample()


@pytest.mark.parametrize("pad", [False, True])
def test_lost_steps_are_never_taken_for_the_start_of_an_episode(tmp_path, pad):
    rows = interleaved([20, 20], lanes=2)
    write(tmp_path, "s", steps(rows))
    early = Replay(tmp_path, "s", batch_size=1000, window={"code": range(-2, 2)}, pad=pad, seed=0, alpha=1)
    early.update_priorities([0], [1])  # links the steps before they are lost
    lose(tmp_path, "s", [0, 9, 10, 25])
    late = Replay(tmp_path, "s", batch_size=1000, window={"code": range(-2, 2)}, pad=pad, seed=0)
    for replay in (early, late):
        assert drawn(replay.sample(), rows) == possible(rows, range(-2, 2), pad, gone=[0, 9, 10, 25])


@pytest.mark.parametrize("every", [1, 10, 100])
def test_selected_samples_are_equally_likely(place, every):
    place.count(2000)
    batch = place.replay(batch_size=20_000, where=f"n % {every} == 0", fields="arm").sample()
    offsets, counts = np.unique(batch.offsets, return_counts=True)
    assert set(offsets) <= set(range(0, 2000, every)) and len(offsets) > 0.99 * 2000 / every
    assert stats.chisquare(counts).pvalue > 0.001 and "n" not in batch


def test_priorities_are_kept_while_a_condition_leaves_their_samples_out(place):
    place.count(10_000)
    replay = place.replay(batch_size=200, alpha=1)
    replay.update_priorities([7], [1e12])
    replay.where = "n >= 5000"
    replay.update_priorities([8], [1e12])
    batch = replay.sample()
    assert batch.offsets.min() >= 5000 and (batch.weights == 1).all()

    resumed = place.replay(batch_size=200, alpha=1)
    resumed.load_state_dict(json.loads(json.dumps(replay.state_dict())))
    copied = pickle.loads(pickle.dumps(replay))
    assert resumed.where == copied.where == "n >= 5000"
    assert resumed.sample().offsets.tolist() == copied.sample().offsets.tolist() == replay.sample().offsets.tolist()
    for each, where in ((replay, None), (resumed, "n < 100")):
        each.where = where
        assert set(each.sample().offsets) == {7, 8}

    chosen_anew = place.replay(batch_size=200, alpha=1, where="n != 7")
    chosen_anew.load_state_dict(copied.state_dict())
    assert set(chosen_anew.sample().offsets) == {8}


def test_a_replay_follows_annotations_also_on_a_finished_stream(place):
    place.write(steps(interleaved([5, 6, 7])))
    place.finish()
    replay = place.replay(batch_size=300, where="episode.good == True", exclude=[3], timeout=0.05)
    with pytest.raises(tfstream.Timeout, match=r"episode\.good"):
        replay.sample()
    stream = place.open()
    for episode, good, expected in ((1, True, {1}), (3, True, {1}), (2, True, {1, 2}), (1, None, {2})):
        stream.annotate(episode, good=good)
        assert set(replay.sample()["episode_id"]) == expected


def test_min_size_counts_the_selected_samples(place):
    place.count(100)
    replay = place.replay(batch_size=4, where="n >= 90", min_size=20, timeout=0.05)
    with pytest.raises(tfstream.Timeout, match=r"min_size=20 samples.*has 10.*n >= 90"):
        replay.sample()
    place.count(10)
    assert replay.sample().offsets.min() >= 90
    place.finish()
    replay.where = "n < 0"
    with pytest.raises(tfstream.RefusedError, match="n < 0"):
        replay.sample()


def test_a_bad_condition_is_refused_at_once_and_changes_nothing(place):
    place.count(10)
    with pytest.raises(tfstream.Error, match="arm/grip"):
        place.replay(batch_size=4, where="arm.gripp")
    replay = place.replay(batch_size=40, where="n < 3")
    for bad in ("n <", "m < 3", "arm.q > 0", "n == 'three'", 3):
        with pytest.raises(tfstream.Error):
            replay.where = bad
    assert replay.where == "n < 3" and set(replay.sample().offsets) == {0, 1, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": {"cod": range(2)}}, "Did you mean code"),
        ({"window": {"code": range(2)}, "fields": "step"}, "fields= leaves out"),
        ({"window": {"code": 4}}, r"range\(16\)"),
        ({"window": {"code": range(0)}}, "lists 1 to"),
        ({"window": {"code": range(10**12)}}, "lists 1 to"),
        ({"window": {"code": [-(2**20), 2**20]}}, "over the limit"),
        ({"window": {"code": [0.5]}}, "must be an integer"),
        ({"window": {}}, "maps keys to steps"),
        ({"window": "episode"}, "for a Reader"),
        ({"window": 2, "by": ("env_id", "env_step")}, "unrolls=True"),
        ({"window": 2, "by": "episode_id"}, "an id and a counter"),
        ({"by": ("a", "b")}, "add window="),
        ({"window": {"code": range(-3, 3)}, "capacity": 5}, "a whole window"),
    ],
)
def test_a_bad_window_is_refused_when_the_replay_is_made(tmp_path, options, message):
    write(tmp_path, "s", steps(interleaved([5])))
    with pytest.raises(tfstream.Error, match=message):
        Replay(tmp_path, "s", batch_size=1, **options)


def test_a_chunk_of_actions_with_one_image_decodes_one_image(place, monkeypatch):
    columns = steps([(1, step, False) for step in range(60)])
    image = np.broadcast_to(columns["step"].astype(np.uint8)[:, None, None], (60, 8, 8))
    columns["obs"] = {"image": image, "q": columns["step"] * 2.0}
    place.write(columns, schema={"obs": {"image": Field("uint8", (8, 8), encoding="zlib")}})
    kind, calls = type(zlib.ENCODING), []
    unpack = kind.unpack
    monkeypatch.setattr(kind, "unpack", lambda *arguments: calls.append(1) or unpack(*arguments))
    batch = place.replay(batch_size=1, window={"code": range(50), "obs": [-2, 0], "obs/image": [0]}).sample()
    (step,) = batch["step"]
    assert len(calls) == 1 and batch["obs"]["image"].shape == (1, 1, 8, 8) and (batch["obs"]["image"] == step).all()
    assert batch["obs"]["q"].tolist() == [[2 * step - 4, 2 * step]]
    assert batch["code"].tolist() == [list(range(1000 + step, 1050 + step))]
    assert {name: mask.shape for name, mask in batch.mask.items()} == {
        "code": (1, 50),
        "obs": (1, 2),
        "obs/image": (1, 1),
    }


def test_windows_by_another_id_cross_the_ends_of_episodes(place):
    env, count = np.divmod(np.arange(40), 2)[::-1]
    place.write({**steps([(n // 3 * 2 + e, n % 3, n % 3 == 2) for e, n in zip(env, count, strict=True)]),
                 "env_id": env, "env_step": count})  # fmt: skip
    batch = place.replay(batch_size=600, window=5, by=("env_id", "env_step")).sample()
    assert (np.diff(batch["env_step"]) == 1).all() and not np.diff(batch["env_id"]).any()
    assert set(batch.offsets) == set(range(32))


@pytest.mark.parametrize("pad", [False, True])
def test_n_step_returns_are_the_same_on_windows_by_field(tmp_path, pad):
    columns = steps(interleaved([9, 2, 7, 5]))
    columns["reward"] = np.where(columns["is_last"], 0, columns["code"]).astype(np.float32)
    columns["is_terminal"] = columns["is_last"] & (columns["episode_id"] % 2 == 0)
    write(tmp_path, "s", columns)

    def returns(batch, **options):
        return dict(zip(batch.offsets.tolist(), zip(*n_step_returns(batch, 0.9, **options), strict=True), strict=True))

    def sample(window):
        return Replay(tmp_path, "s", batch_size=500, window=window, pad=pad, seed=0).sample()

    expected = returns(sample(3))
    assert returns(sample({"reward": range(3), "is_terminal": range(3), "code": [0, 2]})) == expected
    with_history = returns(sample({"reward": range(-1, 3), "is_terminal": [2, 1, 0], "is_last": range(-1, 2)}))
    assert with_history.items() <= expected.items() and len(with_history) >= len(expected) - 4
    for window in ({"reward": range(3)}, {"reward": [0, 2], "is_terminal": range(3)}, {"is_terminal": range(3)}):
        with pytest.raises(ValueError, match=r"range\(n \+ 1\)"):
            n_step_returns(sample(window), 0.9)


def test_conditions_hold_at_each_of_many_sources(tmp_path):
    for root, start in (("a", 0), ("b", 100)):
        write(tmp_path / root, "s", counters(start, start + 100))
    replay = Replay([tmp_path / "a", tmp_path / "b"], "s", batch_size=300, where="95 <= n < 105", seed=0)
    assert set(replay.sample()["n"]) == set(range(95, 105))


def test_a_condition_may_name_a_field_that_the_stream_has_just_gained(place):
    place.count(5)
    replay = place.replay(batch_size=20)
    replay.sample()
    place.write({**counters(5, 6), "good": [True]}, schema={"good": Field("bool", default=False)})
    replay.where = "good"
    assert set(replay.sample().offsets) == {5}
