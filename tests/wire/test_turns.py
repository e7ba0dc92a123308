import threading

import numpy as np

import tfstream
from tfstream.limits import MIB
from tfstream.wire.ingest_server import Turns


def test_turns_come_in_order_within_the_bound_and_a_stopped_producer_loses_its_own():
    over = set()
    turns = Turns(over.__contains__)
    for key, size in zip("abcde", (30, 30, 65, 1, 1), strict=True):
        turns.ask(key, size * MIB)
    assert turns.give(0) == ["a", "b"]
    turns.ask("a", 30 * MIB)
    over.add("a")
    assert turns.give(1) == []
    assert turns.give(11) == ["c"] and not turns.has("b")
    over.update("cd")
    assert turns.give(12) == ["e"]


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
