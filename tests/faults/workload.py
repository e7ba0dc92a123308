"""Real daemons, producers and readers, and the audit of what they were told against what the stream holds.

A sample names its producer and its number, and the rest of it follows from those two.
"""

import contextlib
import itertools
import logging
import random
import time

import numpy as np
import yaml

import tfstream
import tfstream.cli.admin.serve
import tfstream.daemon.server
from tests import support
from tests.faults.processes import CONTEXT, finish, fork, kill
from tests.support import wait_until
from tfstream import Producer, Reader, RefusedError, Timeout
from tfstream.cli import main
from tfstream.client.annotations import Annotations
from tfstream.client.transport.manage import manage
from tfstream.daemon.config.loading import load
from tfstream.store.fs.disk import Disk
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.annotation_log import AnnotationLog, Origin
from tfstream.wire import messages_pb2 as pb

STREAM = "faults"
_AHEAD = 24  # unconfirmed samples at which a producer rests, to leave the processor to a daemon that is starting
_ROW = np.dtype([("producer", "<i4"), ("number", "<i4")])


def body(producer, number):
    return b"%d/%d;" % (producer, number) * (1 + number % 7)


def sample(producer, number):
    return {"producer": producer, "number": number, "body": body(producer, number)}


def rows_of(batch):
    """Who sent each sample of the batch. Its bytes are checked."""
    rows = np.empty(len(batch.offsets), _ROW)
    rows["producer"], rows["number"] = batch["producer"], batch["number"]
    assert batch["body"].tolist() == list(itertools.starmap(body, rows.tolist())), "a sample has changed"
    return rows


def stored(root, stream=STREAM):
    with Reader(root, stream, follow=False) as reader:
        return np.concatenate([np.empty(0, _ROW), *map(rows_of, reader)])


def counts_of(rows):
    """How many samples each producer has. Raises unless they are its first ones, once each and in order."""
    counts = {}
    for producer in np.unique(rows["producer"]).tolist():
        numbers = rows["number"][rows["producer"] == producer]
        wrong = np.flatnonzero(numbers != np.arange(len(numbers)))
        assert not len(wrong), f"producer {producer} has sample {numbers[wrong[0]]} in place of {wrong[0]}"
        counts[producer] = len(numbers)
    return counts


def quiet():
    """Clients say why they wait, which here is always."""
    logging.getLogger("tfstream").setLevel(logging.ERROR)


class Daemon(support.Daemon):
    """`tfstream serve`, forked. `before` runs in the child first."""

    def __init__(self, folder, *, before=lambda: None, **settings):
        super().__init__(folder, **{"shard": {"max_bytes": "64KiB"}, **settings})
        self._before = before

    def start(self, *, wait=True):
        self.config.write_text(yaml.safe_dump(self.settings))
        if self.process is None:
            load(self.config, {}, {})  # the first time is slow, so it is not left to each child
        (self.folder / "daemon.log").touch()
        self.process = fork(self._serve, log=self.folder / "daemon.log")
        if wait:
            wait_until(self._ready, what="the daemon")
        return self

    def _serve(self):
        self._before()
        main(["serve", "--config", str(self.config)])

    def _ready(self):
        assert self.process.is_alive(), "the daemon died"
        try:
            return self.get("/readyz")[0] == 200
        except OSError:
            return False

    def stop(self):
        self.process.terminate()
        self.process.join(60)
        return self.process.exitcode

    def kill(self):
        assert self.process.is_alive(), "the daemon died"
        kill(self.process)


class Producers:
    """Processes that each send a few samples every `pace` seconds, singly and in batches, until they are stopped."""

    def __init__(self, target, count=4, pace=0.015):
        self._sent, self._confirmed = CONTEXT.RawArray("q", count), CONTEXT.RawArray("q", count)
        self._stopping = CONTEXT.RawValue("b")
        self.processes = [fork(self._produce, target, index, pace) for index in range(count)]

    @property
    def sent(self):
        return dict(enumerate(self._sent))

    @property
    def confirmed(self):
        return dict(enumerate(self._confirmed))

    def _produce(self, target, index, pace):
        quiet()
        rng, number = random.Random(index), 0
        with Producer(target, STREAM, timeout=240) as producer:
            while not self._stopping.value:
                samples = [sample(index, number + n) for n in range(rng.choice((1, 1, 2, 8)))]
                if len(samples) == 1:
                    producer.send(samples[0])
                else:
                    producer.send_batch({key: [each[key] for each in samples] for key in samples[0]})
                self._sent[index] = number = number + len(samples)
                time.sleep(rng.uniform(0, 2 * pace))
                self._confirmed[index] = producer.stats.confirmed
                while number - self._confirmed[index] > _AHEAD:
                    time.sleep(0.05)
                    self._confirmed[index] = producer.stats.confirmed
        self._confirmed[index] = number

    def advance(self, each=False, unless=lambda: False):
        """Waits until a sample that is not sent yet is confirmed: of any producer, or of `each`."""
        goals = list(self._sent)

        def reached():
            assert all(process.is_alive() for process in self.processes), "a producer died"
            return (all if each else any)(now > goal for now, goal in zip(self._confirmed, goals, strict=True))

        wait_until(lambda: reached() or unless(), 120, "producers to go on")

    def stop(self):
        self._stopping.value = True
        finish(*self.processes)


class Witness:
    """A reader that writes down all that it sees. Started again, it goes on from there.

    With a `batch_size` it is as slow as a trainer, so that batches are prefetched for it.
    """

    def __init__(self, source, notes, batch_size=None):
        self._source, self._notes, self._batch_size = source, notes, batch_size
        self.prefetched = CONTEXT.RawValue("q")
        notes.touch()
        self.start()

    def start(self):
        self.process = fork(self._read)

    @property
    def end(self):
        return self._notes.stat().st_size // _ROW.itemsize

    def _read(self):
        quiet()
        offset = self.end
        with open(self._notes, "ab", buffering=0) as notes:
            reader = Reader(self._source, STREAM, batch_size=self._batch_size, start=offset, timeout=240)
            for batch in reader:
                assert batch.offsets.tolist() == list(range(offset, offset + len(batch.offsets)))
                notes.write(rows_of(batch).tobytes())
                offset += len(batch.offsets)
                time.sleep(0.02 if self._batch_size else 0.005)
                self.prefetched.value += bool(reader._delivery._ready)

    def reach(self, end):
        def reached():
            assert self.process.is_alive(), "a reader died"
            return self.end >= end - end % (self._batch_size or 1)

        wait_until(reached, 120, "a reader to catch up")

    def agrees_with(self, rows):
        seen = np.fromfile(self._notes, _ROW, self.end)
        assert np.array_equal(seen, rows[: len(seen)]), "a reader has seen samples that were taken back"


class Judges:
    """Processes that annotate, one at each of `sources`. Each names its annotations as a producer does its samples."""

    def __init__(self, *sources, first=0, pace=0.02):
        self._sources, self._first, self._pace = sources, first, pace
        self._confirmed = CONTEXT.RawArray("q", len(sources))
        self._stopping = CONTEXT.RawValue("b")
        self.processes = [fork(self._judge, index) for index in range(len(sources))]

    @property
    def confirmed(self):
        return dict(enumerate(self._confirmed, self._first))

    def restart(self, index):
        """Starts a judge again that was killed. It has to be one of a root, whose last call cannot land later."""
        self.processes[index] = fork(self._judge_again, index)

    def _judge_again(self, index):
        """Recovery may still complete its last call. So it takes an empty turn before it looks where to go on."""
        quiet()
        source = RootSource(self._sources[index], STREAM)
        AnnotationLog(source.folder, source.refresh().identity, Disk(), 240).append_once(
            [], Origin((bytes(16), True), 0)
        )
        self._judge(index)

    def _judge(self, index):
        quiet()
        source, judge, rng = self._sources[index], self._first + index, random.Random(index)
        wait_until(lambda: STREAM in tfstream.streams(source, timeout=240), 240, "the stream")
        with tfstream.open(source, STREAM, timeout=240) as stream:
            annotations = Annotations(stream._feed)
            number = _next_number(annotations, judge)
            while not self._stopping.value:
                annotations.append(judge, {"number": number, "body": body(judge, number).decode()})
                self._confirmed[index] = number = number + 1
                time.sleep(rng.uniform(0, 2 * self._pace))
            self._confirmed[index] = number

    def advance(self):
        """Waits until each has had one more annotation confirmed."""
        goals = list(self._confirmed)

        def reached():
            assert all(process.is_alive() for process in self.processes), "a judge died"
            return all(now > goal for now, goal in zip(self._confirmed, goals, strict=True))

        wait_until(reached, 120, "judges to go on")

    def stop(self):
        self._stopping.value = True
        finish(*self.processes)


def _next_number(annotations, judge):
    """Looks from the newest backwards: reading them all would take longer than a judge lives."""
    for stop in range(annotations.count(), 0, -64):
        if own := [values for episode, values in annotations.read(max(0, stop - 64), stop) if episode == judge]:
            return own[-1]["number"] + 1
    return 0


def ask(daemon, stream, **asked):
    while True:
        with contextlib.suppress(Timeout):
            return manage(daemon.ingest, stream, pb.Manage(**asked)).effect


def delete(daemon, stream, **action):
    """Returns what the dry run has shown."""
    shown = ask(daemon, stream, dry_run=True, **action)
    ask(daemon, stream, token=shown.token, **action)
    return shown


class Operator:
    """A process that seals the workload's stream, and again and again fills, trims and removes another one."""

    def __init__(self, daemon):
        self._daemon = daemon
        self._rounds, self._stopping = CONTEXT.RawValue("q"), CONTEXT.RawValue("b")
        self._process = fork(self._operate)

    def _operate(self):
        quiet()
        source = self._daemon.reader
        wait_until(lambda: STREAM in tfstream.streams(source, timeout=240), 240, "the stream")
        while not self._stopping.value:
            life = self._rounds.value
            with Producer(self._daemon.ingest, "scratch", timeout=240) as producer:
                for number in range(6):
                    producer.send(sample(life, number))
                    if number == 2:
                        producer.flush()
                        ask(self._daemon, "scratch", seal=pb.Empty())
            ask(self._daemon, STREAM, seal=pb.Empty())
            delete(self._daemon, "scratch", trim_offset=3)
            with Reader(source, "scratch", follow=False, timeout=240) as reader:
                assert [row for batch in reader for row in rows_of(batch).tolist()] == [(life, n) for n in (3, 4, 5)]
            try:
                delete(self._daemon, "scratch", remove=pb.Empty())
            except RefusedError as error:  # the daemon died before it could answer
                assert "has already been removed" in str(error), error
            assert "scratch" not in tfstream.streams(source, timeout=240), "a removed stream has come back"
            self._rounds.value += 1

    def advance(self):
        goal = self._rounds.value
        wait_until(lambda: self._rounds.value > goal or not self._process.is_alive(), 120, "the operator to go on")

    def stop(self):
        """Returns how many streams it has removed. Nothing may be left of them."""
        if not self._rounds.value:
            self.advance()
        self._stopping.value = True
        finish(self._process)
        wait_until(lambda: not list(self._daemon.root.glob(".deleting-*")), what="removed streams to be deleted")
        return self._rounds.value


def annotated(source):
    """Which judge made each annotation, and its number, as `stored` says of samples. Its values are checked."""
    with tfstream.open(source, STREAM, timeout=240) as stream:
        annotations = Annotations(stream._feed)
        found = annotations.read(0, annotations.count())
    assert all(values["body"] == body(judge, values["number"]).decode() for judge, values in found), "one has changed"
    return np.array([(judge, values["number"]) for judge, values in found], _ROW)


def check_sealed(root, end, stream=STREAM):
    """The sealed shards, read as plain TFRecord files through their indexes, must be the whole stream."""
    counts = []
    for path in sorted((root / stream).glob("*.tfrecord")):
        assert int(path.stem) == sum(counts)
        counts.append(sum(1 for _ in tfstream.tfrecord.records(path)))
        assert len(tfstream.tfrecord.File(path, index=path.with_suffix(".tfindex"))) == counts[-1] > 0
    assert sum(counts) == end
    return len(counts)


def audit(daemon, producers, witnesses, judges=None, loads=None):
    """Ends the workload. Nothing may be lost, repeated, out of order or taken back."""
    counts = {}
    if judges is not None:
        judges.advance()
        judges.stop()
        assert counts_of(annotated(daemon.root)) == judges.confirmed
        counts = {"annotations": sum(judges.confirmed.values())}
    if loads is not None:
        loads.stop()
    producers.stop()
    rows = stored(daemon.root)
    assert counts_of(rows) == producers.confirmed
    for witness in witnesses:
        witness.reach(len(rows))
        witness.agrees_with(rows)
        kill(witness.process)
    # A stop may give up on a slow disk, and then the next one seals.
    wait_until(lambda: daemon.stop() == 0 or not daemon.start(), what="a clean stop")
    if loads is not None:
        counts.update(loads.audit(), prefetched=witnesses[-1].prefetched.value)
    return {"samples": len(rows), "shards": check_sealed(daemon.root, len(rows)), **counts}


def trainer(daemon):
    return Witness(daemon.reader, daemon.folder / "trainer.seen", batch_size=32)


def watched(daemon):
    """One reader through the daemon, and one of its root."""
    return [Witness(daemon.reader, daemon.folder / "socket.seen"), Witness(daemon.root, daemon.folder / "root.seen")]
