"""The shared workers and timers, and the tables of phases."""

import threading

import pytest

from tests.support import wait_until
from tfstream.store.write.log_phases import TRANSITIONS, LogPhase
from tfstream.store.write.scheduler import Scheduler


@pytest.fixture
def scheduler():
    made = Scheduler("under-test", 2)
    yield made
    made.close(60)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("under-test")]


class Gated:
    """A task that hangs until its gate is opened."""

    def __init__(self):
        self.gate = threading.Event()
        self.runs = 0

    def __call__(self):
        self.runs += 1
        self.gate.wait(60)


def test_a_hung_task_takes_one_worker_and_its_wake_ups_become_one_more_run(scheduler):
    hung = Gated()
    scheduler.wake(hung)
    wait_until(lambda: hung.runs)
    for _ in range(5):
        scheduler.wake(hung)
        other = threading.Event()
        scheduler.wake(other.set)
        assert other.wait(60)
    assert hung.runs == 1
    hung.gate.set()
    scheduler.close(60)
    assert hung.runs == 2


def test_an_urgent_task_overtakes_those_that_wait(scheduler, monkeypatch):
    monkeypatch.setattr("tfstream.store.write.scheduler._HEAD_START", 1000)
    hung = [Gated(), Gated()]
    for task in hung:
        scheduler.wake(task)
    order = []
    wait_until(lambda: all(task.runs for task in hung))
    scheduler.wake(lambda: order.append("first"))
    scheduler.wake(lambda: order.append("second"))
    scheduler.wake(lambda: order.append("urgent"), urgent=True)
    hung[0].gate.set()
    wait_until(lambda: len(order) == 3)
    hung[1].gate.set()
    assert order == ["urgent", "first", "second"]


def test_a_task_has_one_timer_which_is_the_earliest(scheduler):
    waits = [1000, 0.001, 0.001, None]
    scheduler.wake(task := lambda: waits.pop(0))
    wait_until(lambda: scheduler._timers)
    scheduler.wake_in(task, 2000)
    scheduler.wake_in(task, 0.001)
    wait_until(lambda: not waits)
    assert not scheduler._timers


def test_a_task_that_raises_costs_no_worker(scheduler, caplog):
    for _ in range(5):
        scheduler.wake(lambda: 1 / 0)
    done = threading.Event()
    scheduler.wake(done.set)
    assert done.wait(60)
    wait_until(lambda: "ZeroDivisionError" in caplog.text)


def test_one_worker_is_enough_when_no_more_threads_can_start(scheduler, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    hung = Gated()
    scheduler.wake(hung)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = threading.Event()
    scheduler.wake(done.set)
    hung.gate.set()
    assert done.wait(60)


def test_every_phase_of_a_log_can_be_reached_and_leads_to_closed():
    def reachable(phase):
        found = {phase}
        for _ in LogPhase:
            found |= {after for (before, _), after in TRANSITIONS.items() if before in found}
        return found

    assert reachable(LogPhase.OPENING) == set(LogPhase)
    assert all(LogPhase.CLOSED in reachable(phase) for phase in LogPhase)
    assert reachable(LogPhase.RELEASING) == {LogPhase.RELEASING, LogPhase.CLOSED}
