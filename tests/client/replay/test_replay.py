import contextlib
import json
import tracemalloc
from functools import partial
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tfstream
from tests.client.reading import counters, lose, numbers, steps, write
from tests.support import wait_until
from tfstream import Replay
from tfstream.client.producer.finish import finish
from tfstream.client.replay.replay import WorkerReplay
from tfstream.client.replay.sumtree import SPAN, SumTree


def fits(drawn, masses):
    """Whether the drawn numbers are in proportion to `masses`, and never one without mass."""
    masses = np.asarray(masses, float)
    counts = np.bincount(drawn, minlength=len(masses))
    expected = masses[masses > 0] / masses.sum() * len(drawn)
    return not counts[masses == 0].any() and stats.chisquare(counts[masses > 0], expected).pvalue > 0.001


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    root = tmp_path_factory.mktemp("hundred")
    write(root, "s", counters(0, 100), shard_bytes=4096)
    return root


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_draws_are_uniform_over_the_newest_samples_as_the_stream_grows(place, alpha):
    place.count(60)
    replay = place.replay(batch_size=2000, capacity=100, alpha=alpha)
    batch = replay.sample()
    assert batch["n"].tolist() == batch.offsets.tolist() == batch["arm"]["q"][:, 0].tolist()
    assert batch.mask is None and batch.weights.dtype == np.float32 and (batch.weights == 1).all()
    assert fits(batch["n"], [1] * 60)
    place.count(90)
    assert fits(numbers(islice(replay, 3)), [0] * 50 + [1] * 100)


def test_priorities_set_the_odds_and_the_weights(place):
    place.count(50)
    replay = place.replay(batch_size=20_000, alpha=0.5, beta=0.4, capacity=55)
    priorities = np.arange(50.0)
    replay.update_priorities(np.arange(50), priorities)
    batch = replay.sample()
    assert fits(batch["n"], priorities**0.5)
    np.testing.assert_allclose(batch.weights, (batch["n"] ** 0.5) ** -0.4, rtol=1e-5)

    place.count(10)
    replay.sample()
    replay.update_priorities([2, 7, 7], [1e6, 1, 16])  # 2 was evicted, and the last value of 7 counts
    place.count(1)
    replay.beta = 1
    masses = np.concatenate([[0] * 6, [6, 16], priorities[8:], [49] * 11]) ** 0.5
    batch = replay.sample()
    assert fits(batch["n"], masses)
    np.testing.assert_allclose(batch.weights, 6**0.5 / masses[batch["n"]], rtol=1e-5)


def test_extreme_priorities_leave_no_trace(hundred):
    replay = Replay(hundred, "s", batch_size=5000, alpha=1, seed=0)
    replay.update_priorities(range(100), 0)
    assert fits(replay.sample()["n"], [1] * 100) and (replay.sample().weights == 1).all()
    replay.update_priorities([3, 4], [1e300, 1e-20])
    assert set(replay.sample()["n"]) == {3}
    replay.update_priorities([3], [3e-20])
    assert fits(replay.sample()["n"], [0, 0, 0, 3, 1])


@pytest.mark.parametrize(
    ("offsets", "priorities", "words"),
    [
        ([1, 2], [9, np.nan], "nan for offset 2"),
        ([1, 2], [9, -1], "at least 0"),
        ([1, 2], [9], "for each"),
        ([1.5], [9], "offsets"),
        ([1, 100], [9, 9], "no offset 100"),
        ([1], ["high"], "numbers"),
    ],
)
def test_a_bad_update_changes_nothing(hundred, offsets, priorities, words):
    replay = Replay(hundred, "s", batch_size=1, alpha=1)
    replay.sample()
    before = replay.state_dict()
    with pytest.raises(ValueError, match=words):
        replay.update_priorities(offsets, priorities)
    assert replay.state_dict() == before


def test_min_size_and_max_ratio_wait_for_samples(place):
    replay = place.replay(batch_size=10, min_size=20, max_ratio=2, capacity=20, timeout=0.05)
    with pytest.raises(tfstream.Timeout, match="created"):
        replay.sample()
    place.count(19)
    with pytest.raises(tfstream.Timeout, match="which has 19"):
        replay.sample()
    for more, batches in ((1, 4), (14, 2)):
        place.count(more)
        assert len(list(islice(replay, batches))) == batches
        with pytest.raises(tfstream.Timeout, match="max_ratio=2"):
            replay.sample()
    place.count(1)
    place.finish()
    assert len(list(replay)) == 1
    shared = WorkerReplay(place.source, place.stream, batch_size=5, max_ratio=4, world_size=2, worker=1, workers=2)
    assert len(list(shared)) == 7
    with pytest.raises(tfstream.RefusedError, match="finished"):
        list(place.replay(batch_size=1, min_size=36))


def test_a_seed_repeats_the_draws_and_ranks_and_workers_differ(hundred):
    def draws(rank=0, worker=None, seed=1):
        make = Replay if worker is None else partial(WorkerReplay, worker=worker, workers=2)
        replay = make(hundred, "s", batch_size=16, rank=rank, world_size=2, seed=seed)
        return tuple(numbers(islice(replay, 2)))

    assert draws() == draws() and draws(1, 1) == draws(1, 1)
    assert len({draws(), draws(1), draws(0, 1), draws(1, 1), draws(seed=2), draws(seed=None), draws(seed=None)}) == 7
    with pytest.raises(ValueError, match="num_workers=0"):
        WorkerReplay(hundred, "s", batch_size=1, alpha=0.5, worker=0, workers=1)


@pytest.mark.parametrize("alpha", [0, 0.7])
def test_a_state_resumes_the_same_draws(tmp_path, hundred, alpha):
    def train(replay):
        batches = []
        for batch in islice(replay, 4):
            replay.update_priorities(batch.offsets, 1 + batch["n"] % 13)
            batches.append((batch.offsets.tolist(), batch.weights.tolist()))
        return batches

    options = {"batch_size": 64, "alpha": alpha, "capacity": 3000, "world_size": 2}
    replay = Replay(tmp_path, "s", **options)
    for part in range(3):
        write(tmp_path, "s", counters(4000 * part, 4000 * part + 4000))
        train(replay)
    replay.beta = 0.9
    state = json.loads(json.dumps(replay.state_dict()))
    write(tmp_path, "s", counters(12_000, 12_500))
    resumed, other_rank = Replay(tmp_path, "s", **options), Replay(tmp_path, "s", rank=1, **options)
    resumed.load_state_dict(state)
    other_rank.load_state_dict(state)
    assert resumed.state_dict() == state
    assert train(resumed) == train(replay) != train(other_rank)
    with pytest.raises(tfstream.StorageError, match="another stream"):
        Replay(hundred, "s", **options).load_state_dict(state)
    for bad in (
        {},
        None,
        {**state, "version": 2},
        {**state, "sources": {"a": {"origin": 0, "start": 0, "masses": "?"}}},
    ):
        with pytest.raises(ValueError, match="not the state_dict"):
            resumed.load_state_dict(bad)


@pytest.mark.parametrize("alpha", [0, 1])
def test_it_goes_on_through_retention(place, alpha):
    place.retain()
    place.count(30)
    replay = place.replay(batch_size=64, alpha=alpha)
    with tfstream.Producer(place.daemon.ingest, place.stream) as producer:
        for start in range(30, 630, 20):
            batch = replay.sample()
            assert batch["n"].tolist() == batch.offsets.tolist()
            producer.send_batch(counters(start, start + 20))
            replay.update_priorities(batch.offsets, np.ones(64))
    first = place.settled_first()
    assert first > 0 and set(numbers(islice(replay, 40))) == set(range(first, 630))


def test_it_goes_on_around_lost_samples(tmp_path, caplog):
    write(tmp_path, "s", counters(0, 40))
    lost = [0, 10, 11, 12, 39]
    lose(tmp_path, "s", lost)
    for alpha in (0, 1):
        replay = Replay(tmp_path, "s", batch_size=4000, alpha=alpha, seed=0)
        assert fits(replay.sample()["n"], [n not in lost for n in range(40)])
    assert "which are lost" in caplog.text


def test_memory_for_each_sample(tmp_path):
    count = 300_000
    n = np.arange(count)
    write(tmp_path, "s", {"episode_id": n // 20, "step": n % 20, "is_last": n % 20 == 19})
    Replay(tmp_path, "s", batch_size=8, window=2, capacity=100, alpha=1).sample()  # loads the code
    for options, most in (({}, 0.5), ({"alpha": 1}, 8), ({"alpha": 1, "window": 8}, 32)):
        tracemalloc.start()
        replay = Replay(tmp_path, "s", batch_size=8, **options)
        replay.sample()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < most * count


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 2 * SPAN), st.integers(1, 2 * SPAN)), min_size=1, max_size=5))
def test_a_sliding_tree_agrees_with_a_plain_array(moves):
    random, tree, plain, start = np.random.default_rng(0), SumTree(), np.zeros(0, np.float32), 0
    for evicted, added in moves:
        evicted = min(start + evicted, len(plain))
        tree.fill(start, evicted, 0)
        plain[:evicted], start = 0, evicted
        plain = np.append(plain, np.zeros(added, np.float32))
        tree.cover(start, len(plain))
        offsets = np.unique(random.integers(start, len(plain), 5))
        plain[offsets] = random.integers(1, 9, len(offsets))
        tree.set(offsets, plain[offsets])
        assert (tree.total, tree.count, tree.least) == (plain.sum(), np.count_nonzero(plain), plain[plain > 0].min())
    shares = np.bincount(tree.draw(random, 20_000), minlength=len(plain)) / 20_000
    assert np.array_equal(shares > 0, plain > 0)
    np.testing.assert_allclose(shares, plain / plain.sum(), atol=0.02)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": None}, "batch_size"),
        ({"window": 0}, "window"),
        ({"pad": True}, "window="),
        ({"capacity": 5, "min_size": 6}, "never hold"),
        ({"capacity": 5, "window": 6}, "never hold"),
        ({"alpha": -1}, "alpha"),
        ({"beta": float("nan")}, "beta"),
        ({"max_ratio": 0}, "max_ratio"),
        ({"exclude": "image"}, "fields="),
        ({"exclude": ["image"]}, "episode id"),
        ({"weights": [1, 2]}, "each of the 1 sources"),
        ({"rank": 1}, "rank"),
    ],
)
def test_arguments_that_cannot_work_are_refused_at_once(hundred, options, words):
    with pytest.raises(tfstream.RefusedError, match=words):
        Replay(hundred, "s", **{"batch_size": 4, **options})


def test_a_batch_waits_for_every_source_that_has_a_weight(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    write(a, "s", steps([(1, 0, False), (1, 1, True)]))
    replay = Replay([a, b], "s", batch_size=2000, window=2, weights=[1, 1], seed=0, timeout=0)
    with pytest.raises(tfstream.Timeout, match=f"stream s at {b} to be created, since weights"):
        replay.sample()
    write(b, "other", counters(0, 1))
    with pytest.raises(tfstream.Timeout, match=f"stream s at {b} to be created"):
        replay.sample()
    write(b, "s", steps([(2, 0, False)]))
    with pytest.raises(tfstream.Timeout, match=f"2 consecutive steps of one episode to draw from stream s at {b}"):
        replay.sample()
    write(b, "s", steps([(2, 1, True)]))
    assert fits(replay.sample()["episode_id"][:, 0], [0, 1, 1])

    finish(b, "s", timeout=60)
    with pytest.raises(tfstream.RefusedError, match=f"{b} is finished without a sample"):
        Replay([a, b], "s", batch_size=1, weights=[1, 1], exclude=[2]).sample()
    assert Replay([a, tmp_path / "none"], "s", batch_size=1, weights=[1, 0]).sample()["episode_id"] == 1


def test_a_weighted_source_keeps_its_share_while_it_is_down(daemon, tmp_path):
    write(daemon.ingest, "s", {"host": [0]})
    write(tmp_path / "local", "s", {"host": [1]})
    replay = Replay([daemon.reader, tmp_path / "local"], "s", batch_size=2000, weights=[3, 1], seed=0, timeout=0.1)

    def shares_hold():
        with contextlib.suppress(tfstream.Timeout):
            assert fits(replay.sample()["host"], [3, 1])
            return True

    wait_until(shares_hold)
    daemon.kill()
    with pytest.raises(tfstream.Timeout, match=f"{daemon.reader} to answer"):
        replay.sample()
    daemon.start()
    wait_until(shares_hold)


def test_a_source_with_no_such_stream_is_reported_once(hundred, tmp_path, caplog):
    replay = Replay([hundred, tmp_path / "typo"], "s", batch_size=4)
    assert len(numbers(islice(replay, 3))) == 12
    assert caplog.text.count(f"there is no stream s at {tmp_path / 'typo'}") == 1
