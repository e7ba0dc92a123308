"""The ingest protocol against a plain model: a list of samples for each producer.

The real `Outbox`, `Intake` and store run over a network that loses, repeats, delays and reorders messages, and over
the simulated disk. After each step the commit task has come to rest, so a seed always gives the same run.
"""

import logging
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.faults.simdisk import SimDisk, failure, restore
from tfstream import Field
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.store.policy import Policy
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.store.write.shard_writer import ShardWriter
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.wire.ingest_client import Outbox
from tfstream.wire.ingest_server import Intake

_OLD = Schema.of({"producer": Field("int8"), "number": Field("int64")})
_NEW = Schema.of({**_OLD.nested(), "extra": Field("int8", default=-1)})
_POLICY = Policy(shard_bytes=400, min_free=0)
_PRODUCERS = 3
_FATES = ("delivered", "delivered", "delivered", "lost", "repeated", "delayed")
_who, _which = st.integers(0, _PRODUCERS - 1), st.integers(0, 7)


class Host:
    """One life of the daemon, without its sockets. Its commits can be held up before their sync, or made to fail."""

    def __init__(self, disk, send):
        self._news, self._change = [], threading.Condition()
        self._held = self._dead = False
        self._waiting, self.fail_in = False, None
        disk.before = self._before
        self.logs = LogRegistry(disk.top / "root", lambda name: _POLICY, self._news.append, disk=disk)
        self.intake = Intake(self.logs, send)

    def _before(self, operation):
        committing = any(frame.f_code is Log._run.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))
        with self._change:
            while committing and self._held and operation == "sync" and not self._dead:
                self._waiting = True
                self._change.wait()
            if self._dead:
                raise _Dead
            if committing and self.fail_in is not None:
                self.fail_in = self.fail_in - 1 if self.fail_in else None
                if self.fail_in is None:
                    raise failure(operation)

    def hold(self, held):
        with self._change:
            self._held, self._waiting = held, False
            self._change.notify_all()

    def settle(self):
        """Waits for the threads to rest, and answers producers."""
        while True:
            self.intake.submit()
            while not all(map(self._resting, self.logs.all())):
                time.sleep(0.0002)
            if not self._news:
                return
            while self._news:
                self.intake.changed(self._news.pop())

    def _resting(self, log):
        with log._mutex:
            assert log.error is None, log.error
            idle = log.opened and not log.failure and log.busy_since is None and not log._jobs
            return (idle or self._waiting) and not (log.housekeeper.backlog and log.housekeeper._lock)

    def kill(self):
        with self._change:
            self._dead = True
            self._change.notify_all()
        assert self.logs.close(60)


class _Dead(Exception):
    pass


class Protocol(RuleBasedStateMachine):
    def __init__(self, scratch, counts):
        super().__init__()
        self._scratch = tempfile.TemporaryDirectory(dir=scratch)
        self._top, self._counts = Path(self._scratch.name), counts
        self._disk = SimDisk(self._top, random.Random(0))
        self._host = Host(self._disk, self._reply)
        self._now, self._flying = 0.0, []  # a message in flight: whether it goes to the daemon, its peer, its bytes
        self._outboxes = [Outbox("s", bytes([who]) * 16) for who in range(_PRODUCERS)]
        self._peers = [bytes([who, 0]) for who in range(_PRODUCERS)]
        self._packers = [Packer(_OLD)] * _PRODUCERS
        self._sent = [[] for _ in range(_PRODUCERS)]
        self._seen = []
        for outbox in self._outboxes:
            outbox.propose(_OLD)
        self._exchange(lambda: all(outbox.ready for outbox in self._outboxes))

    @rule(who=_who, count=st.integers(1, 9), arrives=st.booleans())
    def send(self, who, count, arrives):
        outbox, sent = self._outboxes[who], self._sent[who]
        packer = self._packers[who]
        extra = {"extra": 7} if packer.schema is _NEW else {}
        samples = [{"producer": who, "number": len(sent) + n, **extra} for n in range(count)]
        sent += [(who, sample["number"], sample.get("extra", -1)) for sample in samples]
        outbox.add([packer.row(sample) for sample in samples], count, len(packer.schema))
        before = len(self._flying)
        self._pump(who)
        if arrives and len(self._flying) > before:
            self._deliver(self._flying.pop())

    @rule(which=_which, fate=st.sampled_from(_FATES))
    def meddle(self, which, fate):
        if self._flying:
            self._meet(self._flying.pop(which % len(self._flying)), fate)

    @rule(seed=st.integers(0, 1000), rough=st.booleans())
    def let_time_pass(self, seed, rough):
        rng = random.Random(seed)
        for who in rng.choices(range(_PRODUCERS), k=3):
            self.send(who, rng.randint(1, 4), arrives=False)
            self._round(lambda: rng.choice(_FATES) if rough else "delivered")

    @rule(who=_who)
    def reconnect(self, who):
        self._peers[who] = bytes([who, self._peers[who][1] + 1])
        self._outboxes[who].regreet()

    @rule(who=_who)
    def gain_a_field(self, who):
        self._outboxes[who].propose(_NEW)

    @rule(held=st.booleans())
    def hold_the_disk(self, held):
        self._host.hold(held)
        self._host.settle()

    @rule(operations=st.integers(0, 8))
    def fail_the_disk(self, operations):
        self._host.fail_in = operations

    @rule()
    def rotate(self):
        for log in self._host.logs.all():
            with log._mutex:
                if log.state is not None:
                    log._enqueue(ShardWriter.rotate)
        self._host.settle()

    @rule(surviving=st.sampled_from([None, None, 0, 0.5, 1]))
    def restart(self, surviving):
        """A kill, or a power cut that so much of the unsynced changes survive."""
        self._counts["kills" if surviving is None else "power cuts"] += 1
        self._kill()
        if surviving is not None:
            restore(self._disk.image(surviving), self._top)
            self._disk = SimDisk(self._top, random.Random(0))
        self._host = Host(self._disk, self._reply)
        self._host.logs.open("s", create=False)
        self._host.settle()

    @rule()
    def read(self):
        """What the daemon gives its readers only grows, has every confirmed sample, and is a part of what was sent."""
        log = self._host.logs.get("s")
        if log.state is None or log.failure:
            return
        view = RootSource(self._top / "root", "s", trusted=lambda: log.state)
        state, rows = view.refresh(), []
        while len(rows) < state.end:
            columns = Decoder(_NEW).decode(view.read(len(rows), state.end))
            rows += zip(*(columns[key].tolist() for key in _NEW.fields), strict=True)
        view.close()
        assert rows[: len(self._seen)] == self._seen, "samples were taken back"
        self._seen = rows
        for who, outbox in enumerate(self._outboxes):
            own = [row for row in rows if row[0] == who]
            assert own == self._sent[who][: len(own)], "samples are repeated, missing or out of order"
            assert len(own) >= outbox.confirmed, "confirmed samples were lost"

    def teardown(self):
        """Once the faults end, everything must arrive."""
        try:
            self._host.fail_in = None
            self._host.hold(False)
            self._exchange(lambda: all(outbox.ready and not outbox.bytes for outbox in self._outboxes))
            self.read()
            assert len(self._seen) == sum(map(len, self._sent)), "samples were lost"
            self._counts.update(runs=1, samples=len(self._seen))
        finally:
            self._kill()
            self._scratch.cleanup()

    def _kill(self):
        for log in self._host.logs.all():
            self._counts.update({"resent samples trimmed": log.trimmed, "disk errors": log.errors})
        self._host.kill()
        self._disk.close_all()

    def _exchange(self, done):
        for _ in range(30):
            self._round()
            if done():
                return
        raise AssertionError("the protocol is stuck")

    def _round(self, fate=lambda: "delivered"):
        self._now += 0.6
        for who in range(_PRODUCERS):
            self._pump(who)
        for _ in range(2):
            messages, self._flying = self._flying, []
            for message in messages:
                self._meet(message, fate())

    def _meet(self, message, fate):
        self._counts[f"messages {fate}"] += 1
        if fate in ("delivered", "repeated"):
            self._deliver(message)
        if fate in ("delayed", "repeated"):
            self._flying.append(message)

    def _pump(self, who):
        self._flying += [(True, self._peers[who], data) for data in self._outboxes[who].due(self._now)]

    def _reply(self, peer, data):
        self._flying.append((False, peer, data))

    def _deliver(self, message):
        inbound, peer, data = message
        if inbound:
            self._host.intake.handle(peer, data)
            self._host.settle()
        elif peer in self._peers:
            outbox = self._outboxes[peer[0]]
            outbox.receive(data, self._now)
            assert outbox.error is None, outbox.error
            if peer[0] and outbox.schema is not None and len(outbox.schema) == len(_NEW):  # the first stays old
                self._packers[peer[0]] = Packer(_NEW)


def explore(scratch, runs, *, shrink=True):
    counts = Counter()
    settings = hypothesis.settings(
        max_examples=runs,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, *([hypothesis.Phase.shrink] if shrink else [])],
        verbosity=hypothesis.Verbosity.normal if shrink else hypothesis.Verbosity.quiet,
    )
    logging.disable(logging.CRITICAL)
    with mock.patch("os.fsync", lambda fd: None), mock.patch("tfstream.store.write.commit_log._FIRST_DELAY", 0.001):
        try:
            run_state_machine_as_test(lambda: Protocol(scratch, counts), settings=settings)
        finally:
            logging.disable(logging.NOTSET)
    return dict(sorted(counts.items()))


def protocol(scratch, long):
    return explore(scratch, 500 if long else 25, shrink=long)
