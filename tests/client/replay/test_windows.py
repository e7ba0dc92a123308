"""Windows of episodes, and the returns that are made of them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tfstream
from tests.client.reading import counters, interleaved, lose, steps, write
from tfstream import Field, Replay
from tfstream.client.returns import n_step_returns


def possible(rows, length, pad=False, first=0, gone=()):
    """The codes of every window, by the offset of its start."""
    held = {(episode, step) for offset, (episode, step, _) in enumerate(rows) if offset not in gone}
    windows = {}
    for offset, (episode, step, _) in list(enumerate(rows))[first:]:
        codes = []
        while len(codes) < length and (episode, step + len(codes)) in held:
            codes.append(episode * 1000 + step + len(codes))
        if codes and (pad or len(codes) == length):
            windows[offset] = codes
    return windows


def drawn(batch):
    assert not batch["code"][~batch.mask].any()
    found = {}
    for offset, codes, mask in zip(batch.offsets.tolist(), batch["code"], batch.mask, strict=True):
        assert found.setdefault(offset, codes[mask].tolist()) == codes[: mask.sum()].tolist()
    return found


@pytest.mark.parametrize("pad", [False, True])
def test_windows_are_uniform_over_interleaved_episodes_and_shards(place, pad):
    rows = interleaved([40, 1, 2, 35, 4, 30, 3])
    replay = place.replay(batch_size=3000, window=4, pad=pad)
    for start, stop in ((0, 50), (50, len(rows))):
        place.write(steps(rows[start:stop]))
        batch = replay.sample()
        assert batch["code"].shape == batch.mask.shape == (3000, 4)
        assert drawn(batch) == possible(rows[:stop], 4, pad)
    assert stats.chisquare(np.unique(batch.offsets, return_counts=True)[1]).pvalue > 0.001


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=8),
    st.integers(1, 5),
    st.booleans(),
    st.integers(5, 60),
    st.integers(3, 20),
)
def test_windows_agree_with_a_plain_search_as_steps_come_and_go(tmp_path_factory, lengths, length, pad, capacity, part):
    root, rows = tmp_path_factory.mktemp("root"), interleaved(lengths)
    replay = Replay(root, "s", batch_size=700, window=length, pad=pad, capacity=capacity, seed=0, timeout=0)
    with tfstream.Producer(root, "s") as producer:
        for start in range(0, len(rows), part):
            producer.send_batch(steps(rows[start : start + part]))
            producer.flush()
            stored = rows[: start + part]
            if expected := possible(stored, length, pad, max(0, len(stored) - capacity)):
                assert drawn(replay.sample()) == expected
            else:
                with pytest.raises(tfstream.Timeout, match="consecutive steps"):
                    replay.sample()


def test_thousands_of_episodes_run_side_by_side_while_the_oldest_go(tmp_path):
    ids = np.random.default_rng(0).integers(0, 2**64, 3000, np.uint64)
    replay = Replay(tmp_path, "s", batch_size=500, window=3, capacity=10_000, seed=0)
    with tfstream.Producer(tmp_path, "s") as producer:
        for step in range(9):
            producer.send_batch({"episode_id": ids + np.uint64(step // 3), "step": np.full(3000, step % 3)})
            producer.flush()
            if step % 3 == 2:
                batch = replay.sample()
                assert (batch["step"] == [0, 1, 2]).all() and (batch["episode_id"][:, 0] == batch["episode_id"].T).all()
                assert batch.offsets.min() >= 3000 * step - 7000 and batch.offsets.max() >= 3000 * (step - 2)


def test_no_window_crosses_lost_steps(tmp_path):
    rows = interleaved([20, 20], lanes=2)
    write(tmp_path, "s", steps(rows))
    lose(tmp_path, "s", [9, 10, 25])
    for pad in (False, True):
        batch = Replay(tmp_path, "s", batch_size=1000, window=3, pad=pad, seed=0).sample()
        assert drawn(batch) == possible(rows, 3, pad, gone=[9, 10, 25])


def test_excluded_episodes_are_never_drawn_whatever_their_priority(place):
    rows = interleaved([5, 6, 7])
    place.write(steps(rows))
    second = next(episode for episode in place.open().episodes() if episode.id == 2)
    for window in (None, 2):
        replay = place.replay(batch_size=500, window=window, exclude=[second, np.int64(3), 99], alpha=1, fields="code")
        replay.update_priorities(range(18), np.ones(18))
        assert set(replay.sample()["code"].ravel()) == set(range(1000, 1005))


def test_episodes_that_share_an_id_are_reported_and_never_mixed(tmp_path, caplog):
    in_turn = [(1, 0, False), (1, 1, True)] * 2
    at_once = [(2, step, False) for step in (0, 0, 1, 1, 2, 2)]
    write(tmp_path, "s", steps(in_turn + at_once))
    replay = Replay(tmp_path, "s", batch_size=200, window=2, seed=0)
    assert set(replay.sample().offsets) == {0, 2}
    assert "(1, 0) at offset 2" in caplog.text
    write(tmp_path, "s", steps([(2, 3, False), (2, 4, False)]))
    assert set(replay.sample().offsets) == {0, 2}


def test_padding_of_text_and_varying_fields_is_empty(tmp_path):
    columns = {"note": ["hi"], "blob": [b"x"], "points": [np.ones((2, 3), np.float32)], **steps([(1, 0, True)])}
    write(tmp_path, "s", columns, schema={"points": Field("float32", (None, 3))})
    batch = Replay(tmp_path, "s", batch_size=1, window=2, pad=True).sample()
    assert (batch["note"].tolist(), batch["blob"].tolist()) == ([["hi", ""]], [[b"x", b""]])
    assert [points.shape for points in batch["points"][0]] == [(2, 3), (0, 3)]


def test_windows_need_episode_fields(tmp_path):
    write(tmp_path, "s", counters(0, 5))
    with pytest.raises(tfstream.SchemaError, match="episode_id and step"):
        Replay(tmp_path, "s", batch_size=1, window=2).sample()


def test_episodes_are_found_without_the_shards(tmp_path):
    rows = interleaved([30, 30])
    write(tmp_path, "s", {**steps(rows), "image": np.zeros((60, 64, 64, 3), np.uint8)})
    (shard,) = tfstream.open(tmp_path, "s").shards()
    assert sum(path.stat().st_size for path in shard.path.parent.glob("*.journal")) < 0.05 * shard.size
    shard.path.chmod(0o644)
    shard.path.write_bytes(bytes(shard.size))
    assert [episode.length for episode in tfstream.open(tmp_path, "s").episodes()] == [30, 30]
    replay = Replay(tmp_path, "s", batch_size=1, window=4, alpha=1)
    replay.update_priorities([0], [2])  # builds the windows, and reads no sample
    with pytest.raises(tfstream.CorruptionError):
        replay.sample()


def test_n_step_returns_bootstrap_after_truncation_but_not_after_termination(tmp_path):
    ended = [(episode, step, step == 3) for episode in (1, 2) for step in range(4)]
    columns = steps([*ended, (3, 0, False), (3, 1, False)])
    columns["reward"] = np.float32([1, 2, 4, 0, 1, 2, 4, 0, 1, 2])
    columns["is_terminal"] = np.arange(10) == 3
    write(tmp_path, "s", columns)
    batch = Replay(tmp_path, "s", batch_size=300, window=3, pad=True, seed=0).sample()
    result = n_step_returns(batch, 0.5)
    assert result.returns.dtype == result.discounts.dtype == np.float32
    assert dict(zip(batch.offsets.tolist(), zip(*result, strict=True), strict=True)) == {
        0: (2, 0.25, 2),
        1: (4, 0, 2),
        2: (4, 0, 1),
        3: (0, 0, 0),  # terminated
        4: (2, 0.25, 2),
        5: (4, 0.25, 2),
        6: (4, 0.5, 1),
        7: (0, 1, 0),  # truncated
        8: (1, 0.5, 1),
        9: (0, 1, 0),  # still running
    }
    with pytest.raises(ValueError, match=r"window=n \+ 1"):
        n_step_returns(Replay(tmp_path, "s", batch_size=4).sample(), 0.5)
    with pytest.raises(ValueError, match="is_terminal"):
        n_step_returns({"reward": batch["reward"]}, 0.5)
    with pytest.raises(ValueError, match="gamma"):
        n_step_returns(batch, 99)


def test_n_step_returns_never_take_padding_for_steps(tmp_path):
    columns = {**steps([(1, 0, False), (1, 1, True)]), "reward": [1.0, 0.0], "is_terminal": [False, True]}
    write(tmp_path, "s", columns)
    batch = Replay(tmp_path, "s", batch_size=8, window=4, pad=True, seed=0).sample()
    for bare in (dict(batch), tfstream.Batch(batch)):
        with pytest.raises(ValueError, match=r"mask=batch\.mask"):
            n_step_returns(bare, 0.9)
        for mask in (batch.mask, batch.mask.astype(np.float32)):
            assert np.array_equal(n_step_returns(bare, 0.9, mask=mask), n_step_returns(batch, 0.9))
    for mask in (batch.mask[:4], batch.mask[0], ~batch.mask, [[1, 0, 1, 0]] * 8):
        with pytest.raises(ValueError, match="the mask"):
            n_step_returns(batch, 0.9, mask=mask)


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("part", [1, 3])
def test_steps_are_unlinked_once_their_id_proves_to_be_shared(tmp_path, pad, part):
    # The first two rows look consecutive, but belong to two episodes whose beginnings are gone.
    rows = [(1, 0, False), (1, 1, True), (2, 5, False), (2, 6, False), (2, 6, False), (2, 7, False)]
    replay = Replay(tmp_path, "s", batch_size=200, window=2, pad=pad, seed=0)
    for start, stop in ((0, 3), (3, 3 + part), (3 + part, 6)):
        if start < stop:
            write(tmp_path, "s", steps(rows[start:stop]))
        batch = replay.sample()
    assert set(batch.offsets[batch.mask[:, 1]]) == {0}
    assert set(batch.offsets) == (set(range(6)) if pad else {0})


@pytest.mark.parametrize("field", [Field("bool", encoding="zlib"), Field("bool", 2), Field("uint8", (None,))])
def test_an_is_last_that_the_journal_cannot_hold_ends_episodes(place, field):
    columns = steps([(1, step, step == 2) for step in range(3)] * 40)
    if field.shape:
        columns["is_last"] = np.stack([columns["is_last"], columns["step"] > 0], axis=1).astype(field.dtype)
    place.write(columns, schema={"is_last": field})
    assert [(episode.length, episode.complete) for episode in place.open().episodes()] == [(3, True)] * 40
    assert set(place.replay(batch_size=1000, window=3, fields="code").sample().offsets) == set(range(0, 120, 3))


def test_text_in_is_last_is_refused(tmp_path):
    write(tmp_path, "s", {"episode_id": [1], "step": [0], "is_last": ["False"]})
    with pytest.raises(tfstream.SchemaError, match="text in is_last"):
        tfstream.open(tmp_path, "s").episodes()


def test_an_excluded_id_may_be_a_float_only_if_that_is_exact(tmp_path):
    write(tmp_path, "s", steps(interleaved([5, 5])))
    batch = tfstream.Replay(tmp_path, "s", batch_size=50, exclude=np.float32([1])).sample()
    assert set(batch["episode_id"].tolist()) == {2}
    for inexact in (1.5, 1e18):
        with pytest.raises(ValueError, match="an episode id in exclude"):
            tfstream.Replay(tmp_path, "s", batch_size=1, exclude=[inexact])
        with pytest.raises(ValueError, match="an episode id in exclude"):
            tfstream.datasets.export(tmp_path, "s", tmp_path / "out", exclude=[inexact])
