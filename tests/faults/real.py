"""Faults that any user can cause: kills, stopped processes and an emptied root."""

import itertools
import random
import shutil
import time

import numpy as np
import pytest

from tests.faults.loads import Loads
from tests.faults.processes import CONTEXT, finish, fork, freeze, kill, thaw
from tests.faults.workload import (
    STREAM,
    Daemon,
    Judges,
    Operator,
    Producers,
    Witness,
    annotated,
    audit,
    counts_of,
    quiet,
    sample,
    stored,
    trainer,
    watched,
)
from tests.support import wait_until
from tfstream import Producer, Reader, StorageError
from tfstream.cli import main


def kills(folder, long):
    """`kill -9` of the daemon under 4 producers, 3 readers, 3 judges, an operator and the loads, and of a judge."""
    rng, rounds = random.Random(0), 1000 if long else 4
    daemon = Daemon(folder / "daemon", shard={"max_bytes": "256KiB" if long else "8KiB"}).start()
    producers, witnesses = Producers(daemon.ingest, pace=0.025), [*watched(daemon), trainer(daemon)]
    judges = Judges(daemon.reader, daemon.root, daemon.root, pace=0.04)
    operator, loads = Operator(daemon), Loads(daemon)
    judges.advance()
    starting = 0
    for turn in range(rounds):
        if turn % 8 == 0:
            operator.advance()  # so that the next kill finds it at work, and not waiting
            loads.advance()
        if rng.random() < 0.25:
            starting += 1
            time.sleep(rng.uniform(0.01, 0.1))
        else:
            producers.advance()
            time.sleep(rng.uniform(0, 0.03))
        daemon.kill()
        assert judges.processes[2].is_alive(), "a judge died"
        kill(judges.processes[2])
        daemon.start(wait=False)
        judges.restart(2)
    counts = {"streams removed": operator.stop(), **audit(daemon, producers, witnesses, judges, loads)}
    assert counts["prefetched"] or not long, "no batch was prefetched"
    return {"kills": rounds, "while starting": starting, "left unfinished commits": _cuts(daemon), **counts}


def large(folder, long):
    """`kill -9` of the daemon while a sample of 40 MiB is on its way in pieces, beside the small ones of others."""
    rng, rounds = random.Random(4), 40 if long else 1
    daemon, begun = Daemon(folder / "daemon").start(), CONTEXT.RawValue("q")
    producers = Producers(daemon.ingest, 2)

    def values(number):
        return np.arange(number, number + (5 << 20))

    def produce():
        quiet()
        with Producer(daemon.ingest, "large", timeout=240) as producer:
            for number in range(rounds):
                producer.send({"x": values(number)})
                begun.value = number + 1
                producer.flush()

    process = fork(produce)
    for number in range(rounds):
        wait_until(lambda: begun.value > number or not process.is_alive(), 240, "a large sample")  # noqa: B023
        time.sleep(rng.uniform(0, 0.15))
        daemon.kill()
        daemon.start(wait=False)
    finish(process)
    with Reader(daemon.root, "large", batch_size=1, follow=False) as reader:
        assert [np.array_equal(batch["x"][0], values(n)) for n, batch in enumerate(reader)] == [True] * rounds
    return {"kills": rounds, **audit(daemon, producers, [])}


def spool(folder, long):
    """Kills of a producer with a small spool, and of its daemon. Each life of the producer has its own name."""
    rng, lives = random.Random(1), 200 if long else 3
    daemon, flushed = Daemon(folder / "daemon"), CONTEXT.RawArray("q", lives)
    options = {"spool": folder / "spool", "spool_bytes": 64 << 10, "timeout": 240}

    def live(life):
        quiet()
        producer = Producer(daemon.ingest, STREAM, **options)
        for number in itertools.count():
            producer.send(sample(life, number))
            if number % 10 == 9:
                producer.flush(local=True)
                flushed[life] = number + 1
                time.sleep(0.005)

    def deliver():
        Producer(daemon.ingest, STREAM, **options).close()

    daemon_kills = 0
    for life in range(lives):
        process = fork(live, life)
        if life == 0 or rng.random() < 0.8:
            wait_until(lambda: flushed[life] or not process.is_alive(), 120, "a flush")  # noqa: B023
        if life == 0:
            daemon.start()  # the first samples were taken with no daemon in reach
        time.sleep(rng.uniform(0, 0.2))
        if life % 3 == 2:
            daemon.kill()
            daemon.start(wait=False)
            daemon_kills += 1
        assert process.is_alive(), "the producer died"
        kill(process)
    finish(fork(deliver))
    rows = stored(daemon.root)
    counts = counts_of(rows)
    assert all(counts.get(life, 0) >= count for life, count in enumerate(flushed)), "flushed samples were lost"
    assert (rows["producer"][1:] >= rows["producer"][:-1]).all(), "a later life overtook an earlier one"
    daemon.kill()
    return {"producer kills": lives, "daemon kills": daemon_kills, "samples": len(rows)}


def forward(folder, long):
    """An edge daemon feeds a central one through `tfstream forward`. All three are killed in turn, under judges."""
    rng, rounds = random.Random(2), 200 if long else 3
    edge, centre = Daemon(folder / "edge").start(), Daemon(folder / "centre").start()
    producers, witness = Producers(edge.ingest, 2), Witness(centre.reader, folder / "seen")
    judges, central = Judges(edge.reader, edge.root), Judges(centre.reader, first=2)

    def run():
        quiet()
        named = ["--name", "centre"] if turn % 2 else []
        main(["forward", edge.reader, centre.ingest, STREAM, *named])

    for turn in range(rounds + 1):
        forwarder = fork(run)
        if rng.random() < 0.7:
            witness.reach(witness.end + 1)
        time.sleep(rng.uniform(0, 0.1))
        if turn % 3 < 2:
            victim = (edge, centre)[turn % 3]
            victim.kill()
            victim.start(wait=False)
            witness.reach(witness.end + 1)
        assert forwarder.is_alive(), "the forwarder died"
        if turn < rounds:
            kill(forwarder)
    producers.stop()
    rows = stored(edge.root)
    witness.reach(len(rows))
    for each in (judges, central):
        each.advance()
        each.stop()
    confirmed = {**judges.confirmed, **central.confirmed}
    wait_until(lambda: counts_of(annotated(centre.root)) == confirmed, 120, "annotations to be forwarded")
    gathered = annotated(centre.root)
    assert (gathered[gathered["producer"] < 2] == annotated(edge.root)).all()
    kill(forwarder)
    counts = audit(centre, producers, [witness])
    assert (stored(centre.root) == rows).all()
    edge.kill()
    counts["annotations"] = len(gathered)
    return {"forwarder kills": rounds, "daemon kills": sum(turn % 3 < 2 for turn in range(rounds + 1)), **counts}


def stops(folder, long):
    """SIGSTOP of the readers, which must hold no producer up, and then of the daemon."""
    pauses = (2, 15, 70) if long else (0.6,)  # past the time after which clients reconnect, and sessions end
    daemon = Daemon(folder / "daemon").start()
    producers, witnesses = Producers(daemon.ingest), watched(daemon)
    for pause in pauses:
        for witness in witnesses:
            witness.reach(witness.end + 1)
            freeze(witness.process)
        until = time.monotonic() + min(pause, 20)
        while time.monotonic() < until:
            producers.advance(each=True)
        for witness in witnesses:
            thaw(witness.process)
        freeze(daemon.process)
        time.sleep(pause)
        thaw(daemon.process)
        producers.advance(each=True)
    return {"seconds stopped": pauses, **audit(daemon, producers, witnesses)}


def emptied(folder, long):
    """The daemon comes back on an emptied root, on one with a new stream of that name, and on an old backup."""
    quiet()
    harms = ("emptied", "replaced", "restored")
    for harm in harms:
        daemon, ready, harmed = Daemon(folder / harm).start(), CONTEXT.Event(), CONTEXT.Event()
        finish(fork(_send, daemon.ingest, 0, 10))
        daemon.stop()
        shutil.copytree(daemon.root, daemon.folder / "backup")
        daemon.start()
        client = fork(_expect_refusals, daemon, ready, harmed)
        assert ready.wait(120)
        daemon.kill()
        shutil.rmtree(daemon.root)
        if harm == "replaced":
            finish(fork(_send, daemon.root, 2, 50))
        if harm == "restored":
            shutil.copytree(daemon.folder / "backup", daemon.root)
        daemon.start()
        harmed.set()
        finish(client)
        if harm == "emptied":
            assert not list(daemon.root.glob("*/*.journal"))
        else:
            assert counts_of(stored(daemon.root)) == ({2: 50} if harm == "replaced" else {0: 10})
        daemon.kill()
    return {"roots": harms}


def _send(target, index, count):
    with Producer(target, STREAM) as producer:
        for number in range(count):
            producer.send(sample(index, number))


def _expect_refusals(daemon, ready, harmed):
    producer, reader = Producer(daemon.ingest, STREAM, timeout=120), Reader(daemon.reader, STREAM, timeout=120)
    producer.send(sample(1, 0))
    producer.flush()
    while next(reader).offsets[-1] < 10:
        pass
    ready.set()
    assert harmed.wait(120)
    with pytest.raises(StorageError, match=r"emptied|restored"), producer:
        producer.send(sample(1, 1))
    with pytest.raises(StorageError, match=r"emptied|restored"):
        next(reader)


def _cuts(daemon):
    return daemon.log().count("cutting") + daemon.log().count("restoring its last entry")
