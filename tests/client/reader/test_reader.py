import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from itertools import islice

import numpy as np
import pytest

import tfstream
from tests.client.reading import counters, damage, lose, numbers, write
from tests.support import wait_until
from tfstream import Field, Reader


def test_batches_hold_the_samples_in_order_across_shards(place):
    place.count(250)
    batches = list(place.reader(batch_size=32, follow=False))
    assert [len(batch["n"]) for batch in batches] == [32] * 7 + [26]
    assert numbers(batches) == np.concatenate([batch.offsets for batch in batches]).tolist() == list(range(250))
    np.testing.assert_array_equal(batches[1]["arm"]["q"], counters(32, 64)["arm"]["q"], strict=True)
    assert all(column.flags.writeable and column.flags.owndata for column in batches[1]["arm"].values())
    assert numbers(place.reader(follow=False)) == list(range(250))
    assert numbers(place.reader(start=17, stop=np.int64(99), batch_size=10)) == list(range(17, 99))
    assert numbers(place.reader(start=240, stop=900, follow=False)) == list(range(240, 250))
    assert numbers(place.reader(start=900, follow=False)) == numbers(place.reader(start=9, stop=3)) == []


def test_latest_and_the_end_are_those_when_the_reader_was_made(place):
    early = place.reader(start="latest", stop=15)
    place.count(10)
    bounded, latest = place.reader(follow=False), place.reader(start="latest", stop=15)
    place.count(5)
    assert numbers(bounded) == list(range(10))
    assert numbers(latest) == list(range(10, 15))
    assert numbers(early) == list(range(15))


def test_a_follower_waits_for_the_stream_and_for_full_batches_and_ends_with_it(place):
    reader = place.reader(batch_size=4, timeout=0.05)
    with pytest.raises(tfstream.Timeout, match="to be created"):
        next(reader)
    place.count(6)
    assert numbers([next(reader)]) == [0, 1, 2, 3]
    with pytest.raises(TimeoutError, match="4 samples from offset 4"):
        next(reader)
    place.count(3)
    assert numbers([next(reader)]) == [4, 5, 6, 7]
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(numbers, place.reader(batch_size=size)) for size in (None, 1, 100)]
        place.finish()
        assert [each.result() for each in waiting] == [list(range(9))] * 3
    assert numbers(reader) == [8]
    assert numbers(place.reader(batch_size=2, rank=1, world_size=2, follow=False)) == [2, 3, 6, 7]
    assert sorted(numbers(place.reader(shuffle=1))) == list(range(9))


def test_without_a_size_each_sample_comes_at_once(place):
    reader = place.reader()
    with tfstream.Producer(place.daemon.ingest, place.stream) as producer:
        for n in range(20):
            producer.send({"n": n})
            assert numbers([next(reader)]) == [n]


def test_following_ranks_wait_for_the_whole_round(place):
    place.count(5)
    first, second = (place.reader(batch_size=3, rank=rank, world_size=2, timeout=0.05) for rank in range(2))
    with pytest.raises(tfstream.Timeout):
        next(first)
    place.count(1)
    ours, theirs = next(first), next(second)
    assert (numbers([ours]), numbers([theirs])) == ([0, 1, 2], [3, 4, 5])
    assert ours.position == theirs.position


def test_a_datetime_starts_at_the_first_sample_stored_since(place):
    place.count(70)
    time.sleep(0.01)
    between = datetime.now(timezone.utc)
    time.sleep(0.01)
    later = place.reader(start=between, stop=75, timeout=0.05)
    future = place.reader(start=between + timedelta(days=1), timeout=0.05)
    for waiting in (later, future):
        with pytest.raises(tfstream.Timeout):
            next(waiting)
    place.count(5)
    assert numbers(later) == list(range(70, 75))
    assert numbers(place.reader(start=between.astimezone().replace(tzinfo=None), follow=False)) == list(range(70, 75))
    assert len(numbers(place.reader(start=datetime(1960, 1, 1), follow=False))) == 75
    with pytest.raises(tfstream.Timeout):
        next(future)


def test_a_datetime_among_deleted_samples_is_a_gap(place, tmp_path):
    place.retain()
    moments = []
    for _ in range(60):
        moments.append(datetime.now(timezone.utc))
        place.count(10)
        time.sleep(0.002)
    first = place.settled_first()
    assert first > 10
    for moment, offset in zip(moments, range(0, 600, 10), strict=True):
        if offset >= first:
            assert next(place.reader(start=moment)).offsets[0] == offset
            continue
        with pytest.raises(tfstream.ExpiredError, match="stored since") as raised:
            next(place.reader(start=moment))
        assert raised.value.stop == first
    with pytest.raises(tfstream.ExpiredError):
        list(place.reader(start=moments[0], follow=False, shuffle=1))
    with pytest.raises(tfstream.ExpiredError):
        tfstream.datasets.export(place.source, place.stream, tmp_path / "out", start=moments[0])
    assert numbers(place.reader(start=moments[0], follow=False, on_gap="skip")) == list(range(first, 600))


def test_fields_choose_keys_and_groups(place):
    place.count(5)
    assert set(next(place.reader(fields=["arm"]))["arm"]) == {"q", "grip"}
    batch = next(place.reader(fields="arm/grip", shuffle=1, follow=False))
    assert list(batch) == ["arm"] and list(batch["arm"]) == ["grip"]
    assert batch["arm"]["grip"].tolist() == (batch.offsets % 2 == 0).tolist()
    with pytest.raises(tfstream.SchemaError, match="leg: no such field"):
        next(place.reader(fields=["leg"]))


@pytest.mark.parametrize("fields", [None, ["n", "arm"]])
def test_a_field_that_joins_while_reading_appears_with_its_default(place, fields):
    place.count(6)
    reader = place.reader(batch_size=4, fields=fields)
    assert "force" not in next(reader)["arm"]
    more = counters(6, 8)
    more["arm"]["force"] = np.float32([1, 2])
    place.write(more, schema={"arm": {"force": Field("float32", default=-1)}})
    assert next(reader)["arm"]["force"].tolist() == [-1, -1, 1, 2]


def test_large_and_varying_samples_come_whole(place):
    blobs = [bytes([n]) * (n * 40_000) for n in range(12)]
    place.write({"blob": blobs})
    for options in ({}, {"batch_size": 5}, {"shuffle": 3}, {"batch_size": 5, "shuffle": 3}):
        batches = list(place.reader(follow=False, **options))
        found = {int(o): blob for batch in batches for o, blob in zip(batch.offsets, batch["blob"], strict=True)}
        assert found == dict(enumerate(blobs))


def test_large_batches_span_shards_and_reads(tmp_path):
    values = np.random.default_rng(0).random((700, 2048), np.float32)
    write(tmp_path, "s", {"values": values}, shard_bytes=2_000_000)
    for size in (None, 3, 150):
        batches = list(Reader(tmp_path, "s", batch_size=size, follow=False))
        assert size is None or {len(batch.offsets) for batch in batches[:-1]} == {size}
        assert np.array_equal(np.concatenate([batch["values"] for batch in batches]), values)


def test_a_committed_position_is_where_its_name_starts(place):
    place.count(20)
    reader = place.reader(batch_size=4, name="trainer", start="committed")
    _, second, _ = islice(reader, 3)
    reader.commit(second.position)
    assert numbers(place.reader(name="trainer", start="committed", follow=False)) == list(range(8, 20))
    assert numbers(place.reader(name="other", start="committed", follow=False)) == list(range(20))

    shuffled = place.reader(batch_size=4, name="mixer", shuffle=5, follow=False)
    shuffled.commit(next(shuffled).position)
    assert numbers(place.reader(name="mixer", start="committed", shuffle=5, follow=False)) == numbers(shuffled)
    with pytest.raises(ValueError, match="name="):
        place.reader().commit(second.position)


def test_a_position_holds_for_socket_and_root_but_not_for_another_stream(place, tmp_path):
    place.count(10)
    position = json.loads(json.dumps(next(place.reader(batch_size=4)).position))
    for source in (place.daemon.reader, place.daemon.root):
        assert numbers(Reader(source, place.stream, start=position, follow=False)) == list(range(4, 10))
    with pytest.raises(tfstream.StorageError, match="gone"):
        next(Reader(tmp_path, place.stream, start=position))
    write(tmp_path, place.stream, counters(0, 10))
    with pytest.raises(tfstream.StorageError, match="another stream of that name"):
        next(Reader(tmp_path, place.stream, start=position))
    with pytest.raises(tfstream.StorageError, match="not stored"):
        Reader(tmp_path, place.stream, name="trainer").commit(position)
    position["offsets"] = dict.fromkeys(position["offsets"], 11)
    with pytest.raises(tfstream.StorageError, match="ends at 10"):
        next(place.reader(start=position))


def test_a_reader_that_retention_overtakes_is_told_or_skips(place, caplog):
    place.retain()
    place.count(6)
    strict, skipping = (place.reader(batch_size=4, stop=606, on_gap=on_gap) for on_gap in ("raise", "skip"))
    unstarted = place.reader(follow=False)
    assert numbers([next(strict)]) == numbers([next(skipping)]) == [0, 1, 2, 3]
    place.count(600)
    first = place.settled_first()
    with pytest.raises(tfstream.ExpiredError) as raised:
        next(strict)
    assert (raised.value.start, raised.value.stop) == (4, first)
    assert numbers(skipping) == [4, 5, *range(first, 606)]
    assert f"6 up to {first}" in caplog.text
    assert numbers(unstarted) == []
    assert numbers(place.reader(follow=False)) == list(range(first, 606))

    for options in ({"start": 0}, {}):
        ranks = [place.reader(batch_size=3, rank=r, world_size=2, stop=606, on_gap="skip", **options) for r in (0, 1)]
        ours, theirs = map(numbers, ranks)
        assert {n % 6 for n in ours} == {0, 1, 2} and {n % 6 for n in theirs} == {3, 4, 5}
        assert sorted(ours + theirs) == list(range(first, 606 - (606 - first) % 6))
    assert sorted(numbers(place.reader(start=0, shuffle=1, follow=False, on_gap="skip"))) == list(range(first, 606))
    with pytest.raises(tfstream.ExpiredError):
        list(place.reader(start=0, shuffle=1, follow=False))


def test_damage_is_named_after_the_batches_before_it_and_is_a_gap_once_repaired(tmp_path):
    write(tmp_path, "s", counters(0, 100))
    damage(tmp_path, "s", 42)
    for options, expected in (
        ({}, list(range(42))),
        ({"batch_size": 10}, list(range(40))),
        ({"batch_size": 10, "world_size": 2, "stop": 100}, [*range(10), *range(20, 30)]),
    ):
        seen = []
        with pytest.raises(tfstream.CorruptionError, match=r"stream s at .* offset 42 is damaged"):
            seen.extend(Reader(tmp_path, "s", follow=False, **options))
        assert numbers(seen) == expected

    lose(tmp_path, "s", [43, 77])
    with pytest.raises(tfstream.ExpiredError) as raised:
        list(Reader(tmp_path, "s", follow=False))
    assert (raised.value.start, raised.value.stop) == (42, 44)
    left = sorted(set(range(100)) - {42, 43, 77})
    skip = {"batch_size": 10, "stop": 100, "on_gap": "skip"}
    assert [len(batch["n"]) for batch in Reader(tmp_path, "s", **skip)] == [10] * 9 + [7]
    assert sorted(numbers(Reader(tmp_path, "s", shuffle=2, **skip))) == left
    ranks = [Reader(tmp_path, "s", rank=r, world_size=2, **skip) for r in (0, 1)]
    assert [n for batches in zip(*ranks, strict=True) for n in numbers(batches)] == left[:80]


def test_a_follower_goes_on_through_a_restart(daemon):
    write(daemon.ingest, "s", counters(0, 5))
    reader = Reader(daemon.reader, "s", stop=10)
    assert numbers([next(reader)]) == list(range(5))
    daemon.kill()
    rest = []
    thread = threading.Thread(target=rest.extend, args=[reader], daemon=True)
    thread.start()
    write(daemon.start().ingest, "s", counters(5, 10))
    thread.join(60)
    assert numbers(rest) == list(range(5, 10))


def test_forked_children_read_and_draw_on_their_own(place):
    place.count(40)
    script = """
import multiprocessing, sys, tfstream
reader = tfstream.Reader(*sys.argv[1:], batch_size=10, follow=False)
replay = tfstream.Replay(*sys.argv[1:], batch_size=30)
replay.sample()
def child(queue):
    queue.put((sum(len(batch["n"]) for batch in reader), tuple(replay.sample()["n"])))
context = multiprocessing.get_context("fork")
queue = context.Queue()
for _ in range(2):
    context.Process(target=child, args=[queue]).start()
results = [queue.get(timeout=60) for _ in range(2)]
child(queue)
counts, draws = zip(*results, queue.get(timeout=60))
print(counts, len(set(draws)))
"""
    command = [sys.executable, "-c", script, os.fspath(place.source), place.stream]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "(40, 40, 40) 3\n", done.stderr


def test_a_long_wait_is_logged_and_ctrl_c_ends_it(place, tmp_path):
    place.count(1)
    script = (
        "import signal, sys, tfstream, tfstream.client.waiting as w; w.FIRST_NOTICE = 0.1;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); list(tfstream.Reader(*sys.argv[1:]))"
    )
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen([sys.executable, "-c", script, os.fspath(place.source), place.stream], stderr=log)
    try:
        wait_until(lambda: "a sample from offset 1" in (tmp_path / "log").read_text())
        process.send_signal(signal.SIGINT)
        process.wait(60)
    finally:
        process.kill()
    assert "KeyboardInterrupt" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"start": -1}, "start"),
        ({"start": "first"}, "earliest"),
        ({"start": "committed"}, "name="),
        ({"start": {"offset": 3}}, "not a position"),
        ({"start": {"version": 2}}, "Upgrade"),
        ({"start": [1, 2]}, "2 values for 1"),
        ({"rank": 2, "world_size": 2, "batch_size": 1}, "rank"),
        ({"world_size": 2}, "batch_size"),
        ({"world_size": 2, "batch_size": 1, "start": "latest"}, "each rank"),
        ({"world_size": 2, "batch_size": 1, "follow": False}, "same stop"),
        ({"world_size": 2, "batch_size": 1, "follow": False, "stop": 99}, "same stop"),
        ({"shuffle": 1}, "follow=False"),
        ({"shuffle": True, "follow": False}, "seed"),
        ({"on_gap": "ignore"}, "on_gap"),
        ({"timeout": -1}, "timeout"),
        ({"fields": []}, "fields"),
        ({"name": "../up"}, "reader name"),
    ],
)
def test_arguments_that_cannot_work_are_refused_at_once(ten, options, words):
    with pytest.raises(tfstream.RefusedError, match=words):
        Reader(ten, "s", **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda root: Reader(root, "a b"),
        lambda root: Reader(root, "s", name="a/b"),
        lambda root: Reader(root, "s", keys=3),
        lambda root: Reader(root, "s", fields=3),
        lambda root: Reader("tcp://127.0.0.1", "s"),
        lambda root: Reader("", "s"),
        lambda root: Reader("s3:/bucket", "s"),
        lambda root: tfstream.open(f"ipc://{root}/{'x' * 200}", "s"),
        lambda root: tfstream.streams([root]),
        lambda root: tfstream.Producer(root, "a b"),
    ],
)
def test_a_malformed_name_or_address_is_also_a_value_error(ten, call):
    with pytest.raises(ValueError) as raised:
        call(ten)
    assert isinstance(raised.value, tfstream.RefusedError)


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    root = tmp_path_factory.mktemp("ten")
    write(root, "s", counters(0, 10))
    return root


def test_a_missing_stream_and_a_closed_reader_are_named(ten):
    with pytest.raises(tfstream.StorageError, match="Its streams are s"):
        Reader(ten, "typo", follow=False)
    with Reader(ten, "s", batch_size=2) as reader:
        next(reader)
    with pytest.raises(ValueError, match="closed"):
        next(reader)
