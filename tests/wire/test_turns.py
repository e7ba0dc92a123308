import threading

import numpy as np
import pytest

import tfstream
from tests.faults.bench import Bench
from tests.faults.simdisk import UnsyncedDisk
from tfstream.errors import Busy
from tfstream.limits import MIB
from tfstream.schema.schema import Schema
from tfstream.wire import flow_control
from tfstream.wire.turns import Turns


def given(turns, now):
    return "".join(holder for holder, _ in turns.give(now))


def line(**sizes):
    turns = Turns()
    for holder, size in sizes.items():
        turns.ask(holder, 0, size * MIB, 0)
    return turns


def test_turns_come_in_order_and_last_until_the_message_is_stored():
    turns = line(a=1000, b=20, c=1000, d=20)
    assert given(turns, 0) == "ab"
    stored = []
    turns.arrived("a", lambda: bool(stored))
    turns.ask("a", 1, 1000 * MIB, 1)
    assert given(turns, 1) == "" and list(turns.awaiting_disk()) == [("a", 1000 * MIB)]
    stored.append(True)
    assert given(turns, 2) == "c"
    turns.cancel("b")
    assert given(turns, 3) == "d"


def test_smaller_messages_share_a_bound_and_never_wait_for_huge_ones():
    assert given(line(a=1000, b=1000, c=1000, d=16, e=16, f=15, g=2, h=1), 0) == "defab"


def test_producers_that_are_silent_lose_their_turns_and_their_places_all_at_once():
    turns = line(a=100, b=100, c=100, d=100, e=100, f=100)
    assert given(turns, 0) == "ab"
    turns.join("b", 0, 100 * MIB, 0, b"piece", 9)
    turns.ask("a", 0, 100 * MIB, 9)  # only a piece renews a turn
    turns.ask("f", 0, 100 * MIB, 9)
    assert given(turns, 11) == "f"
    assert [holder for holder in "abcdef" if turns.in_line(holder)] == ["b", "f"]
    assert given(turns, 30) == "" and turns.has("b", 100 * MIB)  # nobody waits
    assert given(turns, 45) == "" and not any(map(turns.in_line, "abcdef"))


def test_pieces_join_in_order_and_only_under_a_turn():
    turns = line(a=1)
    with pytest.raises(Busy):
        turns.join("a", 0, 6, 0, b"ab", 0)
    given(turns, 0)
    for position, piece in [(0, b"ab"), (2, b"cd"), (0, b"ab")]:
        assert turns.join("a", 0, 6, position, piece, 0) is None
    for first, size, position in [(0, 6, 5), (1, 6, 4), (0, 7, 4), (0, 2 * MIB, 4)]:
        with pytest.raises(Busy):
            turns.join("a", first, size, position, b"x", 0)
    assert turns.join("a", 0, 6, 4, b"ef", 0) == b"abcdef"


def test_many_producers_of_huge_samples_wait_for_their_turns_and_are_never_refused(daemon):
    def send(number):
        with tfstream.Producer(daemon.ingest, "s", timeout=120) as producer:
            for _ in range(2):
                producer.send({"x": np.full(40 * MIB, number, np.uint8), "number": number})

    threads = [threading.Thread(target=send, args=(number,)) for number in range(5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    numbers = tfstream.Reader(daemon.root, "s", fields=["number"], follow=False, batch_size=1)
    assert sorted(int(batch["number"][0]) for batch in numbers) == sorted(2 * [*range(5)])
    assert daemon.metric("tfstream_refusals_total", reason="overloaded") == 0


def large_producer(bench):
    """An outbox with one sample of 40 MiB."""
    large = bench.producer()
    large.propose(Schema.of({"x": tfstream.Field("int64"), "blob": tfstream.Field("bytes", default=b"")}))
    bench.until(large, lambda: large.ready)
    large.add([bytes(8), (40 * MIB).to_bytes(4, "little"), bytes(40 * MIB)], 1, 2)
    return large


def test_a_sample_waits_for_room_on_the_disk_and_small_ones_go_on(tmp_path):
    disk = UnsyncedDisk()
    disk.free = lambda path: 30 * MIB
    bench = Bench(tmp_path, disk)
    large = large_producer(bench)
    bench.until(large, lambda: "large samples need 40 MiB" in large.pause)
    bench.send(bench.producer(), 1, 2)
    assert not large.progress and not large.flying
    disk.free = lambda path: 50 * MIB
    bench.until(large, lambda: large.confirmed)
    assert bench.logs.close(60)


def test_a_large_sample_that_waits_for_the_disk_leaves_the_buffer_to_small_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(flow_control, "_BUFFER_BYTES", MIB)
    monkeypatch.setattr(flow_control, "_HUNG_SECONDS", 1000)
    disk = UnsyncedDisk()
    bench = Bench(tmp_path, disk)
    small = bench.producer()
    large = large_producer(bench)
    synced = threading.Event()
    disk.sync = lambda fd: synced.wait(120)
    bench.until(large, lambda: large.flying)
    small.add([bytes(8)], 1, 1)
    bench.until(small, lambda: small.flying)
    synced.set()
    bench.until(small, lambda: small.confirmed)
    assert not bench.intake.refusals and bench.logs.close(60)


@pytest.mark.parametrize(("size", "first"), [(100, "a"), (20, "ab"), (16, "abc")])
def test_slow_producers_of_one_stream_leave_a_turn_for_another_stream(size, first):
    turns = Turns(str.isupper)
    for holder in "abcde":
        turns.ask(holder, 0, size * MIB, 0)
    assert given(turns, 0) == first
    turns.ask("X", 0, size * MIB, 1)
    assert given(turns, 1) == "X"
    turns.cancel("X")
    for holder in first:
        turns.cancel(holder)
    assert given(turns, 2)[0] == "abcde"[len(first)]


def test_added_defaults_are_bounded_in_all(tmp_path):
    def add(key, size):
        field = tfstream.Field("uint8", (size * MIB,), default=1, encoding="raw")
        outbox = bench.producer()
        outbox.propose(Schema.of({key: field}))
        bench.until(outbox, lambda: outbox.ready)

    bench = Bench(tmp_path)
    add("a", 63)
    for size in (2, 200):
        with pytest.raises(tfstream.SchemaError, match="varying shape"):
            add("b", size)
    add("b", 1)
    assert bench.logs.close(60)
