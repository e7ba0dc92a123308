"""`convert` into a stream stores each sample once, whatever happens to it or to the daemon."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import tfstream
from tests.cli.test_convert import _in_a_new_folder, convert, refused  # noqa: F401
from tests.datasets.judge import run
from tests.support import COMMAND
from tfstream import Field, Producer, datasets, limits
from tfstream.client.producer import annotation_forwarder
from tfstream.datasets import appending
from tfstream.wire.ingest_client import Outbox

COUNT = 3000

# Sends itself a signal once some of its samples are confirmed, and more are queued.
_INTERRUPTED = """
import os, sys
from tfstream.cli import main
from tfstream.datasets import appending
from tfstream.wire.ingest_client import Outbox

appending._BUFFER_BYTES = 1
number, due, seen = int(sys.argv.pop(1)), Outbox.due, set()

def dying(self, now):
    seen.update([self.confirmed] if self.bytes else [])
    if self.bytes and self.confirmed > min(seen):
        Outbox.due = due
        os.kill(os.getpid(), number)
    return due(self, now)

Outbox.due = dying
main()
"""


def interrupt(line, how=signal.SIGKILL):
    done = subprocess.run([sys.executable, "-c", _INTERRUPTED, str(int(how)), "convert", *line.split()], timeout=120)
    assert done.returncode != 0


def save(numbers=None):
    numbers = np.arange(COUNT) if numbers is None else np.asarray(numbers)
    np.savez("a.npz", n=numbers, x=np.zeros((len(numbers), 400)))


def stored(source="root"):
    with tfstream.open(source, "s") as stream:
        return stream.read(fields=["n"])["n"].tolist()


@pytest.mark.parametrize(
    ("place", "how", "options"),
    [
        ("root", signal.SIGKILL, ""),
        ("root", signal.SIGINT, "--shuffle 3"),
        ("daemon", signal.SIGKILL, "--shuffle 3"),
        ("daemon", signal.SIGTERM, ""),
    ],
)
def test_an_interrupted_conversion_resumes(serve, place, how, options):
    daemon = serve() if place == "daemon" else None
    target, source = (daemon.ingest, daemon.reader) if daemon else ("root", "root")
    save()
    line = f"a.npz {target} --stream s {options}"
    interrupt(line, how)
    assert 0 < len(stored(source)) < COUNT
    done = convert(line)
    assert done["notes"][0].startswith(f"Resumed: the stream already had the first {COUNT - done['splits']['train']} ")
    convert(f"a.npz whole --stream s {options}")
    assert stored(source) == stored("whole") and sorted(stored(source)) == list(range(COUNT))
    done = convert(line)
    assert done["splits"] == {"train": 0} and "--again" in done["notes"][0] and len(stored(source)) == COUNT


def test_a_daemon_is_killed_during_a_conversion(daemon, monkeypatch):
    due = Outbox.due

    def restarting(self, now):
        if self.confirmed and self.bytes:
            monkeypatch.setattr(Outbox, "due", due)
            daemon.kill()
            daemon.start()
        return due(self, now)

    monkeypatch.setattr(appending, "_BUFFER_BYTES", 1)
    monkeypatch.setattr(Outbox, "due", restarting)
    save()
    assert convert(f"a.npz {daemon.ingest} --stream s")["splits"] == {"train": COUNT}
    assert Outbox.due is due and stored(daemon.reader) == list(range(COUNT))
    assert convert(f"a.npz {daemon.ingest} --stream s")["splits"] == {"train": 0}


def test_another_conversion_overtakes_one(daemon, monkeypatch):
    add = Outbox.add

    def overtaken(self, *arguments, **options):
        if self.confirmed:
            monkeypatch.setattr(Outbox, "add", add)
            interrupt(line)  # it gets a little ahead
        add(self, *arguments, **options)

    save()
    line = f"a.npz {daemon.ingest} --stream s"
    monkeypatch.setattr(appending, "_BUFFER_BYTES", 1)
    monkeypatch.setattr(Outbox, "add", overtaken)
    convert(line)
    assert Outbox.add is add and stored(daemon.reader) == list(range(COUNT))
    save(range(COUNT, 2 * COUNT))
    racers = [subprocess.Popen([*COMMAND, "convert", *line.split()]) for _ in range(2)]
    assert [racer.wait(120) for racer in racers] == [0, 0] and stored(daemon.reader) == list(range(2 * COUNT))


def test_again_appends_a_copy_and_resumes_it():
    save()
    convert("a.npz root --stream s")
    interrupt("a.npz root --stream s --again")
    assert COUNT < len(stored()) < 2 * COUNT
    assert "Resumed" in convert("a.npz root --stream s --again")["notes"][0]
    assert stored() == 2 * list(range(COUNT))
    assert "--again" in refused("a.npz a.tfrecord --again", 2)


def test_another_input_or_order_is_never_taken_for_the_same():
    save()
    interrupt("a.npz root --stream s")
    before = stored()
    changed = [*range(COUNT - 1), -1]
    save(changed)
    assert convert("a.npz root --stream s")["splits"] == {"train": COUNT}
    assert stored() == before + changed
    for seed in (0, 1):
        assert convert(f"a.npz root --stream s --shuffle {seed}")["splits"] == {"train": COUNT}


def test_an_input_that_changes_after_its_check_is_not_sent(monkeypatch):
    def changing(*arguments):
        np.load("n.npy", mmap_mode="r+")[0] = -1
        return agree(*arguments)

    agree = appending._agree
    monkeypatch.setattr(appending, "_agree", changing)
    np.save("n.npy", np.arange(5))
    result = run("convert", "n.npy", "root", "--stream", "s")
    assert result.exit_code == 1 and "has changed" in result.stderr and stored() == []


def test_a_stream_that_has_forgotten_a_conversion_does_not_guess(monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_PRODUCERS", 2)
    for n in range(3):
        save([n])
        convert("a.npz root --stream s")
    assert convert("a.npz root --stream s")["splits"] == {"train": 0}
    save([0])
    assert "cannot tell whether it has this input" in refused("a.npz root --stream s") and stored() == [0, 1, 2]
    convert("a.npz root --stream s --again")
    assert stored() == [0, 1, 2, 0]


def test_the_fields_of_a_stream_that_exists():
    with Producer("root", "s", schema={"tag": Field(str, default="none")}) as producer:
        producer.send({"x": np.ones(400), "n": -1})
    save([7])
    assert "needs x" in refused("a.npz root --stream s --fields n")
    assert "y is new" in refused("a.npz root --stream s --fields n,x,y=n")
    convert("a.npz root --stream s")
    assert stored() == [-1, 7] and tfstream.open("root", "s").read()["tag"].tolist() == ["none", "none"]
    assert run("finish", "root", "s").exit_code == 0
    assert convert("a.npz root --stream s")["splits"] == {"train": 0}
    assert "is finished" in refused("a.npz root --stream s --again")


def test_annotations_resume_and_are_stored_once(daemon, monkeypatch):
    with Producer("first", "s") as producer:
        producer.send_batch({"episode_id": np.arange(5), "step": np.zeros(5, int), "is_last": np.ones(5, bool)})
    with tfstream.open("first", "s") as stream:
        for episode in range(5):
            stream.annotate(episode, score=episode / 2)
    datasets.export("first", "s", "episodes", format="rlds")
    store = annotation_forwarder._store

    def interrupted(*arguments):
        store(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(annotation_forwarder, "_BATCH", 2)
    for target, source in ((daemon.ingest, daemon.reader), ("root", "root")):
        monkeypatch.setattr(annotation_forwarder, "_store", interrupted)
        assert run("convert", "episodes", target, "--stream", "s").exit_code == 1
        monkeypatch.setattr(annotation_forwarder, "_store", store)
        for _ in range(2):
            convert(f"episodes {target} --stream s")
        with tfstream.open(source, "s") as stream:
            assert [episode.annotations for episode in stream.episodes()] == [{"score": n / 2} for n in range(5)]
            assert stream.annotation_count == 5
