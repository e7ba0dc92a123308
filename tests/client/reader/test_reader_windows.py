"""What a Reader of windows keeps, looks back at and commits. test_model.py checks which windows it gives."""

import tracemalloc

import numpy as np
import pytest

import tfstream
from tests.client.reader.model import currents
from tests.client.reading import expire, interleaved, steps, write
from tfstream import Reader
from tfstream.client.sequences import window_scan
from tfstream.client.sources.opening import open_source
from tfstream.store.fs import rank_entries
from tfstream.store.read.base_source import BaseSource

DEAD = [(999, 0, False), (999, 1, False)]


def needed(root, name="job"):
    """The oldest offset that retention keeps for a named reader."""
    return rank_entries.named_readers(open_source(root, "s").committed())[name][0]


@pytest.fixture
def scanned(monkeypatch):
    """The first offset of each request for steps."""
    starts, original = [], BaseSource.steps
    monkeypatch.setattr(BaseSource, "steps", lambda self, a, b: starts.append(a) or original(self, a, b))
    return starts


@pytest.mark.parametrize("options", [{"window": 4}, {"window": "episode", "where": "episode.length > 1"}])
def test_a_dead_actor_holds_back_neither_a_resume_nor_retention_for_long(tmp_path, monkeypatch, scanned, options):
    monkeypatch.setattr(window_scan, "HORIZON", 100)
    write(tmp_path, "s", steps(DEAD + interleaved([10] * 60)))
    reader = Reader(tmp_path, "s", batch_size=2, follow=False, name="job", **options)
    batches = list(reader)
    reader.commit(batches[1].position)
    assert needed(tmp_path) == 0
    reader.commit(batches[-3].position)
    assert 400 < needed(tmp_path) <= min(currents(batches[-2:]))

    scanned.clear()
    resumed = list(Reader(tmp_path, "s", batch_size=2, follow=False, name="job", start="committed", **options))
    assert [(currents([b]), b.position) for b in resumed] == [(currents([b]), b.position) for b in batches[-2:]]
    assert min(scanned) == needed(tmp_path)


def test_an_episode_that_goes_on_after_a_long_pause_is_found_and_judged(tmp_path, monkeypatch):
    monkeypatch.setattr(window_scan, "HORIZON", 10)
    write(tmp_path, "s", steps([*DEAD, *interleaved([4] * 15), (999, 2, True)]))
    position = list(Reader(tmp_path, "s", window="episode", batch_size=1, stop=62))[-1].position
    (batch,) = Reader(tmp_path, "s", window="episode", where="episode.length == 3", start=position, follow=False)
    assert batch["code"][0].tolist() == [999_000, 999_001, 999_002]


def test_ranks_resume_from_the_slowest_though_both_need_the_same_old_step(tmp_path):
    write(tmp_path, "s", steps(DEAD + interleaved([4] * 6)))
    job = {"window": 3, "pad": True, "batch_size": 1, "stop": 26, "name": "job", "start": "committed"}
    order = currents(Reader(tmp_path, "s", **job))
    fast, slow = (Reader(tmp_path, "s", rank=r, world_size=2, **job) for r in (0, 1))
    for rounds in range(1, 8):
        fast.commit(next(fast).position)
        assert currents(Reader(tmp_path, "s", **job)) == order[2 * rounds - 2 :]
        slow.commit(next(slow).position)


def test_a_resume_whose_earlier_steps_are_deleted_raises_only_if_a_window_needs_them(tmp_path):
    write(tmp_path, "s", steps([*DEAD, (1, 0, False)]))
    write(tmp_path, "s", steps([(2, 0, False), (2, 1, False), (2, 2, True)]))
    position = next(Reader(tmp_path, "s", window=2, start=0, batch_size=2)).position
    expire(tmp_path, 3)
    options = {"window": 2, "start": position, "follow": False}
    assert currents(Reader(tmp_path, "s", **options)) == [4]
    write(tmp_path, "s", steps([(1, 1, False), (1, 2, True)]))
    with pytest.raises(tfstream.ExpiredError, match="offsets 1 up to 3"):
        list(Reader(tmp_path, "s", **options))
    assert currents(Reader(tmp_path, "s", on_gap="skip", **options)) == [4, 6]


def test_a_position_from_other_draws_goes_on_with_the_windows_that_end_after_it(tmp_path):
    write(tmp_path, "s", steps([(1, step, step == 7) for step in range(8)]))
    plain = next(Reader(tmp_path, "s", batch_size=5)).position
    pairs = next(Reader(tmp_path, "s", batch_size=4, window=2)).position
    for position in (plain, pairs):
        assert currents(Reader(tmp_path, "s", window=4, start=position, follow=False)) == [2, 3, 4]
    assert currents(Reader(tmp_path, "s", start=pairs, follow=False)) == [5, 6, 7]
    assert currents(Reader(tmp_path, "s", window=2, start=5, follow=False)) == [5, 6]


def test_no_window_joins_two_episodes_under_one_id(tmp_path, caplog):
    first, second = ([(7, step, step == 4) for step in range(5)] for _ in range(2))
    write(tmp_path, "s", steps([*first, *first[:2], *second[:2], *first[2:], *second[2:], (8, 0, False), (8, 1, True)]))
    batches = list(Reader(tmp_path, "s", window=2, batch_size=1, follow=False))
    assert currents(batches) == [0, 1, 2, 3, 5, 15] and "repeats an (episode_id, step)" in caplog.text
    assert currents(Reader(tmp_path, "s", window="episode", follow=False)) == [0, 15]
    assert currents(Reader(tmp_path, "s", window=2, start=batches[-2].position, follow=False)) == [15]


@pytest.mark.parametrize("window", [3, "episode"])
def test_an_episode_that_never_ends_takes_no_memory_for_its_steps(tmp_path, monkeypatch, window):
    monkeypatch.setattr("tfstream.client.reader.walks.SCAN_STEPS", 1024)
    monkeypatch.setattr("tfstream.client.reader.walks._CACHED_STEPS", 1024)
    count = 200_000
    write(
        tmp_path, "s", {"episode_id": np.zeros(count, int), "step": np.arange(count), "is_last": np.zeros(count, bool)}
    )
    reader = Reader(tmp_path, "s", window=window, where="step < 0", timeout=0)
    tracemalloc.start()
    try:
        with pytest.raises(tfstream.Timeout):
            next(reader)
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, window_scan.__file__)])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < count


def test_unrolls_cross_resets_and_give_each_step_once(place):
    env_step, env = np.divmod(np.arange(3 * 21), 3)
    episode, step = np.divmod(env_step, 7)
    place.write(
        {"env_id": env, "env_step": env_step, "episode_id": 3 * episode + env, "step": step, "is_last": step == 6}
    )
    batches = list(place.reader(window=6, stride=5, by=("env_id", "env_step"), batch_size=3, follow=False))
    assert [batch["env_step"].tolist() for batch in batches] == [[list(range(t, t + 6))] * 3 for t in range(0, 20, 5)]
    assert all(batch["env_id"].tolist() == [[0] * 6, [1] * 6, [2] * 6] and batch.mask.all() for batch in batches)


def test_n_step_returns_take_the_batches(tmp_path):
    step = np.arange(4)
    last = step == 3
    columns = {"episode_id": step * 0, "step": step, "is_last": last, "is_terminal": last, "reward": 1.0 * ~last}
    write(tmp_path, "s", columns)
    for window in (3, {"reward": range(3), "is_terminal": range(3), "is_last": range(3)}):
        batch = next(Reader(tmp_path, "s", window=window, pad=True, batch_size=4))
        returns = tfstream.n_step_returns(batch, gamma=0.5)
        assert returns.returns.tolist() == [1.5, 1.5, 1, 0] and returns.steps.tolist() == [2, 2, 1, 0]
