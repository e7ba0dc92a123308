"""Changing a Replay, saving it and copying it."""

import copy
import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.client.reading import counters, interleaved, steps, write
from tfstream import Replay


def drawn(replay):
    return set(replay.sample().offsets.tolist())


def next_draws(replay):
    batch = replay.sample()
    return batch.offsets.tolist(), batch.weights.tolist()


@pytest.mark.parametrize("options", [{}, {"alpha": 1}, {"window": 2, "pad": True}])
def test_a_new_capacity_holds_from_the_next_draw(place, options):
    place.write(steps(interleaved([20, 20, 20])))
    replay = place.replay(batch_size=2000, capacity=30, **options)
    assert drawn(replay) == set(range(30, 60))
    for capacity, oldest in ((5, 55), (45, 15), (None, 0), (1, 59)):
        replay.capacity = capacity
        assert replay.capacity == capacity
        assert drawn(replay) == set(range(oldest, 60))


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.none() | st.integers(1, 30), st.sampled_from(["keep", "pickle", "load"])),
        min_size=1,
        max_size=8,
    )
)
def test_priorities_outlast_changes_of_capacity(tmp_path_factory, moves):
    root = tmp_path_factory.mktemp("root")
    random = np.random.default_rng(0)
    options = {"batch_size": 3000, "alpha": 1, "beta": 1, "capacity": 20, "seed": 0}
    replay = Replay(root, "s", **options)
    priorities = {}
    end = 0
    largest = 20
    with tfstream.Producer(root, "s") as producer:
        for added, capacity, how in [(25, 20, "keep"), *moves]:
            producer.send_batch(counters(end, end + added))
            producer.flush()
            end += added
            replay.sample()
            priorities = {n: value for n, value in priorities.items() if n >= end - largest}
            replay.capacity = capacity
            largest = max(largest, capacity or 10**6)
            if how == "pickle":
                replay = pickle.loads(pickle.dumps(replay))
            elif how == "load":
                state = json.loads(json.dumps(replay.state_dict()))
                replay = Replay(root, "s", **options)
                replay.load_state_dict(state)
            held = range(max(0, end - (capacity or end)), end)
            expected = {n: priorities.get(n, 1.0) for n in held}
            batch = replay.sample()
            assert set(batch.offsets.tolist()) == set(held)
            least = min(expected.values())
            np.testing.assert_allclose(batch.weights, [least / expected[n] for n in batch.offsets.tolist()], rtol=1e-5)
            priorities.update(zip(held, random.uniform(0.5, 1, len(held)), strict=True))
            replay.update_priorities(held, [priorities[n] for n in held])


def test_an_update_counts_while_the_capacity_is_changing(tmp_path):
    write(tmp_path, "s", counters(0, 40))
    replay = Replay(tmp_path, "s", batch_size=100, alpha=1, capacity=10, seed=0)
    replay.sample()
    replay.capacity = 40
    replay.update_priorities(range(40), np.arange(40) == 3)
    replay.capacity = 10
    replay.sample()
    replay.update_priorities([4], [1])
    replay.capacity = 40
    assert drawn(replay) == {3, 4}


def test_an_assignment_that_cannot_hold_is_refused(tmp_path):
    replay = Replay(tmp_path, "s", batch_size=1, capacity=9, window=4)
    for name in ("capacty", "alpha", "batch_size", "weights"):
        with pytest.raises(AttributeError, match=f"Replay.{name} cannot be set. Only beta, capacity, where can"):
            setattr(replay, name, 5)
    for capacity in (0, 3, 2.5):
        with pytest.raises(ValueError, match="capacity"):
            replay.capacity = capacity
    assert replay.capacity == 9


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda replay: pickle.loads(pickle.dumps(replay))])
def test_a_copy_has_the_arguments_and_the_state(tmp_path, monkeypatch, duplicate):
    monkeypatch.chdir(tmp_path)
    write("data", "s", steps(interleaved([9, 9, 9])))
    options = {"window": 2, "alpha": 0.5, "exclude": iter([2]), "fields": iter(["code"]), "rank": 1, "world_size": 2}
    replay = Replay("data", "s", batch_size=50, **options)
    batch = replay.sample()
    replay.update_priorities(batch.offsets, 1 + batch.offsets)
    replay.beta = 0.9
    replay.capacity = 20
    monkeypatch.chdir("data")
    other = duplicate(replay)
    assert next_draws(other) == next_draws(replay)
    assert other.sample().keys() == {"code"}
    before = replay.state_dict()
    other.update_priorities(batch.offsets, 99)
    other.close()
    assert replay.state_dict() == before
    replay.sample()


def test_a_pickle_loads_and_saves_again_while_the_daemon_is_down(daemon):
    write(daemon.ingest, "s", counters(0, 30))
    replay = Replay(daemon.reader, "s", batch_size=50, alpha=1, timeout=60)
    replay.update_priorities(range(30), np.arange(30))
    daemon.stop()
    other = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(replay))))
    daemon.start()
    assert next_draws(other) == next_draws(replay)


def test_a_pickle_reaches_a_relative_socket_from_another_folder(serve, tmp_path, monkeypatch):
    daemon = serve(reader=f"ipc://{tmp_path}/socket")
    write(daemon.ingest, "s", counters(0, 30))
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(Replay("ipc://socket", "s", batch_size=5))
    monkeypatch.chdir(daemon.folder)
    assert len(pickle.loads(pickled).sample()["n"]) == 5


class Labelled(Replay):
    def __init__(self, root, label):
        self.label = label
        super().__init__(root, "s", batch_size=4)


def test_a_subclass_keeps_its_own_attributes(tmp_path):
    write(tmp_path, "s", counters(0, 30))
    replay = Labelled(tmp_path, "demonstrations")
    other = pickle.loads(pickle.dumps(replay))
    assert (type(other), other.label, next_draws(other)) == (Labelled, "demonstrations", next_draws(replay))


def test_in_another_process_only_a_seed_repeats_the_draws(tmp_path):
    write(tmp_path, "s", counters(0, 100))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for seed in (None, 0):
            replay = Replay(tmp_path, "s", batch_size=32, seed=seed)
            theirs = pool.submit(Replay.sample, replay).result()
            assert np.array_equal(theirs["n"], replay.sample()["n"]) == (seed is not None)


def test_priorities_need_an_alpha(tmp_path, caplog):
    write(tmp_path, "s", counters(0, 10))
    with pytest.raises(ValueError, match=r"alpha=0\.6"):
        Replay(tmp_path, "s", batch_size=1).update_priorities([0], [9])
    uniform = Replay(tmp_path, "s", batch_size=500, alpha=0, seed=0)
    uniform.update_priorities(range(10), np.arange(10) == 0)
    assert drawn(uniform) == set(range(10)) and not caplog.text


def test_a_state_keeps_its_priorities_under_other_arguments_or_is_refused(tmp_path):
    write(tmp_path, "s", steps(interleaved([20], lanes=1)))
    replay = Replay(tmp_path, "s", batch_size=8, alpha=1, capacity=15)
    replay.update_priorities(range(20), np.isin(np.arange(20), [6, 17]))
    replay.capacity = 12
    other = Replay(tmp_path, "s", batch_size=200, alpha=1, capacity=14, window=2)
    other.load_state_dict(replay.state_dict())
    assert other.capacity == 14 and drawn(other) == {6, 17}
    for options in ({}, {"alpha": 0.5}):
        with pytest.raises(ValueError, match="same alpha"):
            Replay(tmp_path, "s", batch_size=8, **options).load_state_dict(replay.state_dict())


def test_a_state_must_share_a_source_with_the_replay(tmp_path):
    a, b, c, d, late = (tmp_path / name for name in "abcde")
    for root in (a, b, c, d):
        write(root, "s", counters(0, 10))
    options = {"batch_size": 10, "max_ratio": 1, "timeout": 0}
    replay = Replay([a, b], "s", **options)
    replay.sample()
    replay.sample()
    with pytest.raises(tfstream.StorageError, match="another stream"):
        Replay([c, d], "s", **options).load_state_dict(replay.state_dict())

    undecided = Replay([c, late], "s", **options)
    undecided.load_state_dict(replay.state_dict())
    write(late, "s", counters(0, 10))
    with pytest.raises(tfstream.StorageError, match="another stream"):
        undecided.sample()

    replaced = Replay([c, a], "s", **options)  # the ten samples of c allow one more batch
    replaced.load_state_dict(replay.state_dict())
    replaced.sample()
    with pytest.raises(tfstream.Timeout, match="max_ratio"):
        replaced.sample()


@pytest.mark.parametrize("alpha", [0, 1])
def test_a_state_is_refused_by_an_older_copy_of_its_stream(tmp_path, alpha):
    root, backup = tmp_path / "root", tmp_path / "backup"
    write(root, "s", counters(0, 10))
    shutil.copytree(root, backup)
    write(root, "s", counters(10, 20))
    with Replay(root, "s", batch_size=4, alpha=alpha) as replay:
        replay.sample()
    shutil.rmtree(root)
    backup.rename(root)
    with pytest.raises(tfstream.StorageError, match=r"ends at offset 10.*older copy"):
        Replay(root, "s", batch_size=4, alpha=alpha).load_state_dict(replay.state_dict())
    with pytest.raises(tfstream.StorageError, match="older copy"):
        copy.deepcopy(replay).sample()


def test_a_state_with_only_the_required_keys_loads(tmp_path):
    write(tmp_path, "s", counters(0, 10))
    for alpha in (0, 1):
        replay = Replay(tmp_path, "s", batch_size=50, alpha=alpha)
        replay.sample()
        replay.update_priorities(range(10), np.arange(10))
        state = replay.state_dict()
        del state["capacity"]
        for source in state["sources"].values():
            del source["stop"]
        other = Replay(tmp_path, "s", batch_size=50, alpha=alpha)
        other.load_state_dict(state)
        assert next_draws(other) == next_draws(replay)


def test_a_number_with_one_meaning_is_taken(tmp_path):
    replay = tfstream.Replay(tmp_path, "s", batch_size=4.0, capacity=1e6)
    replay.beta = np.array(0.5)
    assert (replay.capacity, type(replay.capacity), replay.beta) == (1_000_000, int, 0.5)
    for wrong in (2.5, 1e300, float("nan")):
        with pytest.raises(ValueError, match="capacity must be an integer"):
            replay.capacity = wrong
