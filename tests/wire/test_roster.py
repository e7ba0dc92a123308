"""The daemon's list of producers and its metrics, with a clock that the tests set."""

import random

import pytest

from tfstream.daemon.metrics import producer_metrics
from tfstream.wire import messages_pb2 as pb
from tfstream.wire import roster as roster_module
from tfstream.wire.roster import Roster

IDENTITY = b"i" * 16


def join(roster, number, now=0.0, **hello):
    hello = pb.Hello(producer=number.to_bytes(16, "little"), process=f"host:{number}", **hello)
    return roster.join(b"peer%d" % number, "", "s", IDENTITY, hello, now)


def send(member, count, now):
    member.hear(now)
    member.took(count, member.made + count)
    member.durable = member.made


def close(roster, member, now, **bye):
    roster.bye(member, pb.Ping(**bye), now)
    roster.leave(member)


def listed(roster, now):
    statuses = []
    request = pb.Request(producers=0)
    while True:
        reply = roster.page(request, now, lambda stream: True, str)
        assert reply.ByteSize() < 1_200_000
        statuses += reply.producers
        if not reply.offset:
            return statuses
        request.producers = reply.offset


def series(roster, now):
    seconds, count = producer_metrics(roster.members(now), {IDENTITY: "s"}, now)
    return {each.labels["producer"]: each.labels["state"] for each in seconds.samples}, count.samples[0].value


def test_each_fate_has_its_state_and_only_the_worrying_ones_a_series():
    roster = Roster()
    busy, hung, cut_off, closed, failed, held = members = [join(roster, number) for number in range(6)]
    publisher = join(roster, 6, keep=3)
    forwarder = join(roster, 7, sporadic=True)
    for member in (*members, publisher, forwarder):
        send(member, 10, 1)
    close(roster, closed, 2)
    close(roster, failed, 2, failed=True)
    held.made += 500
    assert series(roster, 5) == ({}, 0)
    for now in range(2, 101):
        send(busy, 30 if now > 80 else 5, now)
        for member in (hung, held, forwarder):
            member.hear(now)

    statuses = listed(roster, 100)
    assert [each.state for each in statuses] == [
        "sending",
        "idle",
        "lost",
        "closed",
        "failed",
        "blocked",
        "idle",
        "idle",
    ]
    assert [each.rate for each in statuses] == [30, *[0] * 7]
    assert (statuses[1].since_heard, statuses[1].since_sample, statuses[5].backlog) == (0, 99, 500)
    assert series(roster, 100) == ({"host:1": "idle", "host:2": "lost", "host:4": "failed", "host:5": "blocked"}, 4)
    send(cut_off, 1, 100)
    assert "host:2" not in series(roster, 100)[0]
    assert (listed(roster, 3700), series(roster, 3700)) == ([], ({}, 0))


def test_a_restart_under_the_same_name_ends_the_silence_but_a_living_namesake_does_not():
    roster = Roster()
    killed, living = (join(roster, number, name="sim\n") for number in range(2))
    send(killed, 1, 1)
    send(living, 1, 200)
    assert series(roster, 200) == ({"sim\\n": "lost"}, 1)
    send(join(roster, 2, 201, name="sim\n"), 1, 201)
    assert series(roster, 202) == ({"sim\\n": "sending"}, 0)
    assert [each.state for each in listed(roster, 202)] == ["replaced", "sending", "sending"]


def test_a_spool_that_a_new_process_takes_over_is_not_silent():
    roster = Roster()
    send(join(roster, 0), 1, 1)
    roster.join(b"new", "", "s", IDENTITY, pb.Hello(producer=bytes(16), process="host:new"), 200)
    assert [each.state for each in listed(roster, 201)] == ["replaced", "idle"]
    assert series(roster, 201) == ({}, 0)


def test_series_and_replies_are_bounded_and_the_silent_come_first():
    roster = Roster()
    for number in range(2500):
        send(join(roster, number, 100, name=f"{number}" + "\N{SNOWMAN}" * 200), 1, 100)
    send(join(roster, 2500), 1, 1)
    shown, silent = series(roster, 100)
    assert (len(shown), shown["host:2500"], silent) == (32, "lost", 1)
    statuses = listed(roster, 100)
    assert len({each.name for each in statuses}) == 2501 and max(len(each.name) for each in statuses) == 128


@pytest.mark.parametrize("seed", range(5))
def test_under_churn_it_keeps_the_connected_and_the_latest_of_each_kind_that_have_gone(seed, monkeypatch):
    monkeypatch.setattr(roster_module, "GONE_MEMBERS", 5)
    choose = random.Random(seed)
    roster = Roster()
    connected = {}
    gone = {True: [], False: []}  # by whether they have closed
    for now in range(2000):
        number = choose.randrange(60)
        if (member := connected.pop(number, None)) is None:
            connected[number] = join(roster, number, now)
            send(connected[number], 1, now)
            gone = {closes: [other for other in numbers if other != number] for closes, numbers in gone.items()}
        else:
            closes = choose.random() < 0.8
            close(roster, member, now) if closes else roster.leave(member)
            gone[closes] = [*gone[closes], number][-5:]
        kept = {*connected, *gone[True], *gone[False]}
        assert {each.label for each in roster.members(now)} == {f"host:{number}" for number in kept}
        assert {number for number in range(60) if roster.last_of(b"peer%d" % number)} == kept
