"""Prefetching changes no batch, position, draw or error."""

import dataclasses
import gc
import os
import threading
import time

import numpy as np
import pytest

import tfstream
from tests.client.reading import counters, damage, interleaved, numbers, steps, write
from tests.support import wait_until
from tfstream.client import prefetch
from tfstream.client.reader import sequential
from tfstream.client.replay import sampler
from tfstream.client.sources import chosen_fields, read_ahead
from tfstream.client.sources.feed import Feed
from tfstream.client.transport.requests import Requester


@pytest.fixture(autouse=True)
def small_fetches(monkeypatch):
    monkeypatch.setattr(sequential, "DECODE_BYTES", 2000)
    monkeypatch.setattr(chosen_fields, "FETCH_BYTES", 2000)


@pytest.fixture
def prefetching(monkeypatch):
    """Turns prefetching on or off, whatever the caller's pace."""
    return lambda on: monkeypatch.setattr(prefetch, "_ABSENCES", 0 if on else 10**9)


@pytest.fixture
def fetchers(monkeypatch):
    """The name of the thread of each decoding."""
    rest()
    names = []
    decode = Feed.decode
    monkeypatch.setattr(
        Feed, "decode", lambda *a, **k: names.append(threading.current_thread().name) or decode(*a, **k)
    )
    return names


def rest():
    """Waits until all prefetching is done, as a slow trainer would."""
    while any(each._step is not None for each in list(prefetch._prefetchers)):
        time.sleep(0.0002)


def episodes(place):
    rows = steps(interleaved([5, 40, 17, 2, 60, 33] * 4))
    place.write({**rows, "n": np.arange(len(rows["step"]))})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rank": 1, "world_size": 2},
        {"shuffle": 3, "where": "n % 3 > 0"},
        {"where": "n % 3 > 0"},
        {"window": 4, "stride": 2},
        {"window": "episode", "batch_size": 1},
    ],
)
def test_a_reader_gives_the_same_batches(place, prefetching, fetchers, options):
    episodes(place)

    def read(change_at):
        reader = place.reader(**{"batch_size": 7, "stop": 628, **options})
        seen = []
        for number, batch in enumerate(reader):
            rest()
            seen.append(([np.asarray(n).tolist() for n in batch["n"]], batch.position, reader.skipped))
            if number == change_at and "shuffle" not in options:
                reader.where = "n % 5 < 3"
        return seen, reader.skipped

    for change_at in (None, 2, 21):
        prefetching(False)
        expected = read(change_at)
        assert "tfstream-prefetch" not in fetchers
        prefetching(True)
        assert read(change_at) == expected
        assert "tfstream-prefetch" in fetchers
        fetchers.clear()


def test_damage_is_raised_in_its_place(tmp_path, prefetching):
    prefetching(True)
    write(tmp_path, "s", counters(0, 500))
    damage(tmp_path, "s", 205)
    reader = tfstream.Reader(tmp_path, "s", batch_size=10, follow=False)
    for start in range(0, 200, 10):
        assert next(reader)["n"][0] == start
        rest()
    with pytest.raises(tfstream.CorruptionError, match="offset 205"):
        next(reader)


def test_it_is_bounded_and_ends_with_its_reader(tmp_path, prefetching, fetchers):
    prefetching(True)
    write(tmp_path, "s", counters(0, 5000))
    reader = tfstream.Reader(tmp_path, "s", batch_size=100)
    next(reader)
    rest()
    assert len(fetchers) == 5
    closer = reader._sources.close
    del reader
    wait_until(lambda: gc.collect() >= 0 and not closer.alive)


def test_the_garbage_collector_may_close_a_reader_from_inside_a_step(tmp_path, prefetching, monkeypatch):
    prefetching(True)
    write(tmp_path, "s", counters(0, 5000))
    reader = tfstream.Reader(tmp_path, "s", batch_size=100)
    decode = Feed.decode

    def closing(*arguments, **options):
        if threading.current_thread().name == "tfstream-prefetch":
            reader.close()
        return decode(*arguments, **options)

    monkeypatch.setattr(Feed, "decode", closing)
    next(reader)
    wait_until(lambda: not reader._sources.close.alive)
    with pytest.raises(ValueError, match="closed"):
        next(reader)


def test_a_signal_handler_may_close_a_replay_in_the_middle_of_a_draw(tmp_path):
    write(tmp_path, "s", counters(0, 100))
    replay = tfstream.Replay(tmp_path, "s", batch_size=4)
    with replay._lock:
        replay._prefetcher.start(replay._guess)
        rest()
        replay.close()
    assert not replay._sources.close.alive


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_of_fork_goes_on_from_the_same_batch(place, prefetching):
    prefetching(True)
    place.count(600)
    reader = place.reader(batch_size=10, follow=False)
    next(reader)
    if not (child := os.fork()):
        try:
            os._exit(numbers(reader) != list(range(10, 600)))
        finally:
            os._exit(2)
    assert numbers(reader) == list(range(10, 600))
    assert os.waitpid(child, 0)[1] == 0


def test_a_daemon_that_is_down_does_not_hold_up_the_caller(daemon, prefetching):
    write(daemon.ingest, "s", counters(0, 100))
    replay = tfstream.Replay(daemon.reader, "s", batch_size=4)
    replay.sample()
    daemon.kill()
    replay._prefetcher.start(replay._guess)
    rest()
    replay.close()


@pytest.mark.parametrize("options", [{}, {"alpha": 1}, {"window": 3, "capacity": 500}, {"where": "n % 2 == 0"}])
def test_seeded_draws_and_priorities_are_the_same(place, prefetching, fetchers, options):
    episodes(place)
    plain, ahead = (place.replay(batch_size=16, **options) for _ in range(2))
    plain._sampler._no_guess_before = 10**9
    for number in range(24):
        prefetching(False)
        expected = plain.sample()
        prefetching(True)
        batch = ahead.sample()
        assert batch["n"].tolist() == expected["n"].tolist() and batch.weights.tolist() == expected.weights.tolist()
        rest()
        for replay in (plain, ahead):
            replay.beta = number / 24
            if "alpha" in options:
                replay.update_priorities(batch.offsets, batch.offsets % 7 + number)
                rest()
            if number == 12:
                replay.where = "n % 4 == 0"
        if number in (5, 18):
            place.write({**steps([(100 + number, step, False) for step in range(4)]), "n": np.arange(4)})
    assert ahead.state_dict() == plain.state_dict()
    assert fetchers.count("tfstream-prefetch") > 15


def test_without_a_seed_a_guess_holds_unless_much_has_changed(place, prefetching, fetchers):
    prefetching(True)
    place.count(640)
    replay = place.replay(batch_size=256, seed=None)
    replay.sample()
    rest()
    place.count(10)  # one in 64
    replay.sample()
    rest()
    assert fetchers[1:] == ["tfstream-prefetch"] * 2
    place.count(640)
    assert replay.sample().offsets.max() >= 650
    for _ in range(4):
        replay.sample()
    rest()
    replay.capacity = 100
    assert replay.sample().offsets.min() >= place.end - 100


def test_an_annotation_holds_from_the_next_draw(place, prefetching):
    prefetching(True)
    episodes(place)
    replay = place.replay(batch_size=256, seed=None, where="episode.bad is None")
    for episode in (2, 5, 6):
        replay.sample()
        rest()
        place.open().annotate(episode, bad=True)
        assert episode not in replay.sample()["episode_id"]


@pytest.fixture
def together(monkeypatch, prefetching):
    """Has small batches fetched several at a time, from the third on."""
    prefetching(False)
    monkeypatch.setattr(chosen_fields, "FETCH_BYTES", 1 << 20)
    monkeypatch.setattr(sampler, "_CALM_PER_GUESS", 1)


@pytest.mark.parametrize("options", [{}, {"window": {"n": [-1, 1]}, "pad": True}, {"where": "episode.bad is None"}])
def test_batches_that_are_fetched_together_are_the_same(place, together, fetchers, options):
    episodes(place)
    plain, ahead = (place.replay(batch_size=16, **options) for _ in range(2))
    plain._sampler._together = lambda: 1
    changes = {
        10: lambda: place.write({**steps([(100, step, False) for step in range(40)]), "n": np.arange(40)}),
        20: lambda: place.open().annotate(4, bad=True),
        30: lambda: [setattr(replay, "capacity", 300) for replay in (plain, ahead)],
        40: lambda: ahead.load_state_dict(plain.state_dict()),
    }
    fetched = 0
    for number in range(50):
        changes.get(number, list)()
        expected = plain.sample()
        fetchers.clear()
        batch = ahead.sample()
        fetched += bool(fetchers)
        np.testing.assert_equal((dict(batch), vars(batch)), (dict(expected), vars(expected)))
    assert fetched < 35


def test_damage_in_a_later_batch_is_raised_in_its_place(tmp_path, together):
    write(tmp_path, "s", counters(0, 10_000))
    with tfstream.Replay(tmp_path, "s", batch_size=2, seed=0) as replay:
        drawn = [replay.sample().offsets.tolist() for _ in range(13)]
    damage(tmp_path, "s", drawn[12][0])
    with tfstream.Replay(tmp_path, "s", batch_size=2, seed=0) as replay:
        assert [replay.sample()["n"].tolist() for _ in range(12)] == drawn[:12]
        with pytest.raises(tfstream.CorruptionError, match=f"offset {drawn[12][0]} "):
            replay.sample()


@pytest.mark.parametrize("window", [None, 3])
def test_a_remote_draw_takes_one_round_trip(daemon, prefetching, monkeypatch, window):
    prefetching(False)
    write(daemon.ingest, "s", steps(interleaved([50] * 4)))
    replay = tfstream.Replay(daemon.reader, "s", batch_size=8, seed=0, window=window)
    replay.sample()
    kinds = []
    call = Requester.call
    monkeypatch.setattr(Requester, "call", lambda self, r, *a: kinds.append(r.WhichOneof("kind")) or call(self, r, *a))
    for _ in range(5):
        replay.sample()
    assert kinds == ["take"] * 5


@pytest.mark.parametrize("extra", [{}, {"note": np.array(["a", "bc", ""] * 200)}])
def test_large_batches_are_decoded_in_place_with_the_same_result(place, extra):
    place.write({**counters(0, 600), **extra})
    batches = list(place.reader(batch_size=130, follow=False))
    whole = place.open().read()
    assert [batch.position["offsets"].popitem()[1] for batch in batches] == [130, 260, 390, 520, 600]
    assert numbers(batches) == list(range(600)) == [n for batch in batches for n in batch.offsets]
    np.testing.assert_array_equal(np.concatenate([batch["arm"]["q"] for batch in batches]), whole["arm"]["q"])
    assert [note for batch in batches for note in batch.get("note", ())] == list(extra.get("note", ()))


def test_an_answer_that_was_overtaken_does_not_turn_the_state_back(daemon, monkeypatch):
    monkeypatch.setattr(read_ahead, "_BLOCK_BYTES", 100_000)
    monkeypatch.setattr(read_ahead, "_IN_FLIGHT", 2)
    rows = {"n": np.arange(600), "x": np.zeros((600, 10_000), np.uint8)}
    write(daemon.ingest, "s", rows)
    reader = tfstream.Reader(daemon.reader, "s", stop=600)
    seen = [next(reader)]
    source = reader._sources.asked.source
    source._state = dataclasses.replace(source.state, end=700)  # as if a later request had been answered first
    assert numbers([*seen, *reader]) == list(range(600))
