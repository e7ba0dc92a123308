"""`seal`, `trim` and `rm`, on a daemon, on its root, on a root at rest, and on one that a Producer is writing."""

import contextlib
import itertools
import os
import pty
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from typing import NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.client.video.films import Film, turns
from tests.daemon.test_auth import Keyring
from tests.store.archive.streams import checked, samples, send
from tests.support import COMMAND, Daemon, blocks_of, wait_until
from tfstream import Producer, Publisher, Reader, RefusedError, Replay, StorageError, Subscriber
from tfstream.cli import main
from tfstream.client.transport.manage import manage
from tfstream.daemon.auth import Grants
from tfstream.daemon.config.settings import AuthSettings
from tfstream.store.format.layout import JOURNAL, OPEN, StreamFolder
from tfstream.store.fs import mailbox
from tfstream.tfrecord.codec import framing
from tfstream.wire import messages_pb2 as pb

REMOVE = {"remove": pb.Empty()}
_names = (f"s{number}" for number in itertools.count())


class Place(NamedTuple):
    target: object
    source: object
    name: str


def run(*arguments, status=0):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def ask(target, name, **asked):
    return manage(target, name, pb.Manage(**asked)).effect


def fill(target, name, *ends):
    """A sealed shard ends at each of `ends`."""
    for start, stop in zip((0, *ends), ends, strict=False):
        send(target, start, stop, stream=name)
        run("seal", target, name)


def offsets(source, name):
    return checked(Reader(source, name, follow=False))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon


@pytest.fixture(params=["daemon", "root"])
def place(request, shared, tmp_path):
    if request.param == "daemon":
        return Place(shared.ingest, shared.reader, next(_names))
    return Place(tmp_path, tmp_path, "s")


def test_seal_leaves_a_plain_file_and_the_producer_goes_on(shared):
    name = next(_names)
    with Producer(shared.ingest, name) as producer:
        producer.send_batch(samples(range(5)))
        producer.flush()
        assert run("seal", shared.root, name) == f"{name} is sealed up to offset 5\n"
        assert len(list(tfstream.tfrecord.records(*(shared.root / name).glob("*.tfrecord")))) == 5
        assert "already sealed" in run("seal", shared.ingest, name)
        producer.send_batch(samples(range(5, 8)))
    assert offsets(shared.reader, name) == list(range(8))


def test_trim_deletes_the_whole_shards_before_the_cut_and_no_more(place):
    target, source, name = place
    rng = random.Random(0)
    ends = list(itertools.accumulate(rng.randint(1, 6) for _ in range(7)))
    fill(target, name, *ends[:-1])
    send(target, ends[-2], ends[-1], stream=name)  # a daemon leaves this shard open
    assert f"ends at offset {ends[-1]}" in run("trim", target, name, "--before", ends[-1] + 1, "-y", status=1)
    for before in [0, *sorted(rng.sample(range(ends[-1]), 5)), ends[-1] - 1, ends[-1]]:
        run("trim", target, name, "--before", before, "--yes")
        first = max(end for end in (0, *ends) if end <= before)
        assert offsets(source, name) == list(range(first, ends[-1]))
    send(target, ends[-1], ends[-1] + 1, stream=name)
    assert offsets(source, name) == [ends[-1]]


def test_the_commands_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    send("data", 0, 100, stream="runs")
    said = [run(*line.split()[1:]) for line in blocks_of("docs/retention.md", "sh")[0].splitlines()]
    assert "Trimmed runs: 100 samples" in said[1] and os.listdir("data") == []


def test_trim_takes_a_time_or_an_age(tmp_path):
    fill(tmp_path, "s", 5)
    moment = datetime.now(timezone.utc)
    send(tmp_path, 5, 10)
    for early in ("1h", "2 days ago", "1969-01-01", "2001-02-03T04:05Z"):
        assert "Nothing to trim" in run("trim", tmp_path, "s", "--before", early, "--yes")
    for wrong in ("", "-1", "1.5", "1e3", "yesterday", "3M", "2030-13-01", "٣"):
        assert "is not an offset" in run("trim", tmp_path, "s", "--before", wrong, "--yes", status=2)
    run("trim", tmp_path, "s", "--before", moment.astimezone().replace(tzinfo=None).isoformat(), "--yes")
    assert offsets(tmp_path, "s") == list(range(5, 10))


def test_trim_keeps_the_newest_weights(tmp_path):
    for version in range(3):
        with Publisher(tmp_path, "w", keep=10) as publisher:
            publisher.publish({"w": np.full(3, version)})
    run("trim", tmp_path, "w", "--before", 3, "--yes")
    stream = tfstream.open(tmp_path, "w")
    assert (stream.first, stream.end) == (2, 3)


def test_trim_keeps_the_keyframes_of_later_video(tmp_path):
    film = Film(tmp_path, turns(3, 150))
    edges = [shard.first for shard in tfstream.open(tmp_path, "s").shards()]
    for before in edges[1:4]:
        run("trim", tmp_path, "s", "--before", before, "--yes")
        assert film.check(Reader(tmp_path, "s", start=before)) == list(range(before, 150))
    assert tfstream.open(tmp_path, "s").first >= edges[1]
    run("trim", tmp_path, "s", "--before", 150, "--yes")
    assert len(tfstream.open(tmp_path, "s")) == 0


def test_they_show_what_will_go_and_need_a_terminal_or_yes(place):
    target, source, name = place
    fill(target, name, 10, 20)
    with Reader(source, name, batch_size=4, name="trainer") as reader:
        reader.commit(next(reader).position)
    tfstream.open(source, name).annotate(0, good=True)
    with Producer(target, name, name="arm\x1b[2J") as producer:
        producer.send_batch(samples([20]))
        producer.flush()
        shown = run("trim", target, name, "--before", 15, status=1)
        for text in ("10 samples", "0 up to 10", "trainer (6 samples)", "offsets 10 up to 15", "Add --yes"):
            assert text in shown
        shown = run("rm", target, name, status=1)
        for text in ("21 samples", "written", "trainer (17 samples)", "annotations  1", r"arm\x1b[2J", "Add --yes"):
            assert text in shown
    assert offsets(source, name) == list(range(21))


@pytest.mark.parametrize("answer", ["", "y"])
def test_rm_asks_on_a_terminal(tmp_path, answer):
    send(tmp_path, 0, 5)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    done = subprocess.run([*COMMAND, "rm", tmp_path, "s"], stdin=terminal, capture_output=True, text=True, timeout=120)
    os.close(keyboard)
    os.close(terminal)
    assert "5 samples" in done.stdout and "[y/N]" in done.stderr
    assert (done.returncode, os.listdir(tmp_path)) == ((0, []) if answer else (1, ["s"]))


def test_only_what_was_shown_is_deleted(place):
    target, source, name = place
    fill(target, name, 5)
    grown = ask(target, name, dry_run=True, **REMOVE).token
    trim = ask(target, name, dry_run=True, trim_time=(1 << 63) - 1).token
    send(target, 5, 10, stream=name)
    with pytest.raises(RefusedError, match="gained samples"):
        ask(target, name, token=grown, **REMOVE)
    with pytest.raises(RefusedError, match="token"):
        ask(target, name, **REMOVE)
    assert ask(target, name, token=trim, trim_time=(1 << 63) - 1).stop == 5
    late, repeated = (ask(target, name, dry_run=True, **REMOVE).token for _ in range(2))
    ask(target, name, token=repeated, **REMOVE)
    fill(target, name, 3)
    for action in (REMOVE, {"trim_offset": 3}):
        with pytest.raises(RefusedError, match="Another stream has its name"):
            ask(target, name, token=late, **action)
    with contextlib.suppress(RefusedError):  # a daemon remembers its answer
        ask(target, name, token=repeated, **REMOVE)
    assert offsets(source, name) == [0, 1, 2]


@pytest.mark.parametrize("reused", [False, True])
def test_clients_are_told_and_never_go_on_in_a_new_stream(place, reused, tmp_path_factory):
    target, source, name = place
    fill(target, name, 10, 20)
    producer = Producer(target, name)
    spooling = Producer(target, name, spool=tmp_path_factory.mktemp("spool"))
    for number, each in enumerate((producer, spooling), 20):
        each.send_batch(samples([number]))
        each.flush()
    stream = tfstream.open(source, name)
    stream.take([0, 15])
    behind = Reader(source, name, batch_size=10)
    position = next(behind).position
    replay = Replay(source, name, batch_size=4)
    replay.sample()
    saved = replay.state_dict()
    waiting = Reader(source, name, start=21, timeout=60)
    next(waiting)
    with ThreadPoolExecutor() as pool:
        waited = pool.submit(next, waiting)
        run("rm", target, name, "--yes")
        if reused:
            fill(target, name, 10, 20, 30)
        with pytest.raises(StorageError, match="was removed"):
            waited.result()

    def produce(each):
        with each:
            each.send_batch(samples([0]))
            each.flush(60)

    calls = [lambda: stream.take([15]), stream.episodes, lambda: stream.annotate(0, a=1), lambda: len(stream)]
    calls += [lambda: list(behind), replay.sample, lambda: produce(producer), lambda: produce(spooling)]
    if reused:
        calls += [lambda: next(Reader(source, name, start=position))]
        calls += [lambda: Replay(source, name, batch_size=4).load_state_dict(saved)]
    for call in calls:
        with pytest.raises(StorageError, match="removed"):
            call()
    assert offsets(source, name) == list(range(30)) if reused else name not in tfstream.streams(source)


def test_a_journal_that_has_the_inode_of_a_removed_one_is_not_taken_for_it(tmp_path):
    fill(tmp_path, "s", 10)
    stream = tfstream.open(tmp_path, "s")
    stream.take([3])
    journal = StreamFolder(tmp_path, "s").file(0, JOURNAL)
    os.link(journal, tmp_path / "inode")
    run("rm", tmp_path, "s", "--yes")
    fill(tmp_path, "s", 10)
    (tmp_path / "inode").write_bytes(journal.read_bytes())
    (tmp_path / "inode").replace(journal)
    for call in (lambda: stream._feed.source.steps(0, 5), lambda: stream._feed.source.read(0, 5)):
        with pytest.raises(StorageError, match="was removed"):
            call()


def test_publishers_and_subscribers_are_told(place):
    target, source, name = place
    with Publisher(target, name) as publisher, Subscriber(source, name) as subscriber:
        publisher.publish({"w": np.ones(2)})
        wait_until(subscriber.poll)
        run("rm", target, name, "--yes")
        with pytest.raises(StorageError, match="was removed"):
            publisher.publish({"w": np.ones(2)})
        with pytest.raises(StorageError, match="was removed"):
            wait_until(subscriber.poll)


_WRITER = """
import sys, tfstream
with tfstream.Producer(sys.argv[1], sys.argv[2], name="direct") as producer:
    for line in sys.stdin:
        producer.send({"x": 1})
        producer.flush()
        print(flush=True)
"""


def test_a_producer_that_writes_the_root_itself_does_the_work(shared):
    """The daemon that serves the root passes each request on."""
    name = next(_names)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", _WRITER, shared.root, name], text=True, **pipes) as writer:
        for _ in range(2):
            print(file=writer.stdin, flush=True)
            writer.stdout.readline()
            run("seal", shared.root, name)
        assert "direct" in run("trim", shared.ingest, name, "--before", 1, "--yes")
        assert tfstream.open(shared.reader, name).first == 1
        run("rm", shared.root, name, "--yes")
        assert "was removed" in writer.communicate("\n", timeout=120)[1]
    assert not (shared.root / name).exists()


def test_the_request_of_a_command_that_has_died_is_not_carried_out(tmp_path):
    assert mailbox.call(tmp_path, "s", b"late", 0) is None
    (tmp_path / ".requests/s@0").write_bytes(framing.frame(b"abandoned"))
    assert not list(mailbox.take(tmp_path, "s")) and not os.listdir(tmp_path / ".requests")


def test_a_daemon_forgets_a_removed_stream(serve):
    code = "import sys, tfstream.cli; tfstream.limits.STREAMS = 2; tfstream.cli.main(sys.argv[4:])"
    daemon = serve(prefix=[sys.executable, "-c", code])
    for name in ("first", "second"):
        send(daemon.ingest, 0, 5, stream=name)
    with Reader(daemon.reader, "first", name="trainer") as reader:
        reader.commit(next(reader).position)
    assert daemon.metric("tfstream_read_bytes_total", stream="first")
    with pytest.raises(RefusedError, match="tfstream rm"):
        send(daemon.ingest, 0, 5, stream="third")
    run("rm", daemon.ingest, "first", "--yes")
    assert '"first"' not in daemon.get("/metrics")[1]
    assert sorted(os.listdir(daemon.root)) == [".lock", "second"]
    send(daemon.ingest, 0, 5, stream="first")
    wait_until(lambda: not daemon.metric("tfstream_read_bytes_total", stream="first"))
    assert not daemon.metric("tfstream_reader_lag_samples")


@pytest.mark.parametrize("harm", ["record", "journal", "no journal"])
def test_rm_takes_a_damaged_stream(place, shared, tmp_path_factory, harm):
    target, _, name = place
    made = StreamFolder(tmp_path_factory.mktemp("made"), name)
    with Producer(made.root, name) as producer:
        producer.send({"x": 1})
        producer.flush()
        files = {path.name: path.read_bytes() for path in made.path.iterdir()}
    folder = StreamFolder(shared.root if target == shared.ingest else target, name)
    folder.path.mkdir()
    for file, content in files.items():
        (folder.path / file).write_bytes(content)
    folder.file(0, OPEN if harm == "record" else JOURNAL).write_bytes(b"noise" * 20)
    if harm == "no journal":
        folder.file(0, JOURNAL).unlink()
    run("seal", target, name, status=1)
    run("rm", target, name, "--yes")
    assert not folder.path.exists()
    fill(target, name, 3)


def test_nothing_but_a_stream_is_removed(tmp_path):
    root = tmp_path / "root"
    send(root, 0, 5)
    send(tmp_path / "elsewhere", 0, 5)
    tfstream.open(root, "s").annotate(0, a=1)
    (root / "notes").mkdir()
    (root / "notes/file").touch()
    (root / "link").symlink_to(tmp_path / "elsewhere/s")
    (root / "s/link").symlink_to(tmp_path / "elsewhere/s")
    for name in ("notes", "link", "absent", ".annotations", "s/.annotations", "..", "", "*"):
        run("rm", root, name, "--yes", status=1)
    assert "Give its root" in run("rm", root / "s", "readers", "--yes", status=2)
    assert "no stream" in run("rm", tmp_path / "absent", "s", "--yes", status=1)
    run("rm", root, "s", "--yes")
    assert sorted(os.listdir(root)) == ["link", "notes"] and not (tmp_path / "absent").exists()
    assert offsets(root, "link") == list(range(5))


def test_deleting_needs_a_grant_of_its_own(serve, tmp_path):
    keys = Keyring(tmp_path)
    auth = keys.auth()
    auth["clients"]["trainer"]["admin"] = ["sim-a"]
    daemon = serve(auth=auth)
    everything = ("--keys", keys["admin"])  # it may write and read every stream
    for name in ("sim-a", "sim-b"):
        with Producer(daemon.ingest, name, keys=keys["sim"]) as producer:
            producer.send({"x": 1})
    run("seal", daemon.ingest, "sim-a", *everything)
    run("seal", daemon.ingest, "sim-a", "--keys", keys["trainer"])
    assert "clients.trainer.write" in run("seal", daemon.ingest, "sim-b", "--keys", keys["trainer"], status=1)
    for command in (["rm"], ["trim", "--before", 1]):
        assert "clients.admin.admin" in run(*command, daemon.ingest, "sim-a", "--yes", *everything, status=1)
        assert "may not" in run(*command, daemon.ingest, "sim-b", "--yes", "--keys", keys["trainer"], status=1)
    run("rm", daemon.ingest, "sim-a", "--yes", "--keys", keys["trainer"])
    run("rm", daemon.root, "sim-b", "--yes")
    assert tfstream.streams(daemon.root) == []


def test_a_daemon_without_keys_deletes_nothing_for_the_network():
    grants = Grants(AuthSettings(allow_unauthenticated_network=True))
    for address in ("tcp://127.0.0.1:1", "tcp://[::1]:1", "ipc:///run/ingest"):
        grants.admin("", "s", address)
    for address in ("tcp://0.0.0.0:1", "tcp://[::]:1", "tcp://eth0:1", "tcp://192.0.2.1:1"):
        with pytest.raises(RefusedError, match="with its root"):
            grants.admin("", "s", address)


def test_what_the_archive_lacks_is_deleted_only_on_demand(serve, tmp_path):
    url = f"file://{tmp_path}/archive"
    daemon = serve(archive={"url": url})

    def archived(name):
        wait_until(lambda: not ask(daemon.ingest, name, dry_run=True, **REMOVE).lacking, what="the upload")

    fill(daemon.ingest, "s", 10)
    archived("s")
    send(daemon.ingest, 10, 20)
    for command in (["rm"], ["trim", "--before", 20]):
        assert "lacks offsets 10 up to 20" in run(*command, daemon.ingest, "s", "--yes", status=1)
    with pytest.raises(RefusedError, match="lacks"):
        ask(daemon.ingest, "s", token=ask(daemon.ingest, "s", dry_run=True, **REMOVE).token, **REMOVE)
    tfstream.open(daemon.reader, "s").annotate(0, a=1)
    run("seal", daemon.ingest, "s")
    archived("s")
    run("trim", daemon.ingest, "s", "--before", 10, "--yes")
    assert offsets(daemon.reader, "s") == list(range(20))
    run("rm", daemon.ingest, "s", "--yes")
    assert offsets(url, "s") == list(range(20)) and tfstream.streams(daemon.reader) == []

    fill(daemon.ingest, "s", 3)
    archived("s")
    assert offsets(daemon.reader, "s") == offsets(url, "s") == [0, 1, 2]
    send(daemon.ingest, 3, 6)
    daemon.kill()
    assert "lacks offsets 3 up to 6" in run("rm", daemon.root, "s", "--yes", status=1)
    tfstream.open(daemon.root, "s").annotate(0, a=1)
    run("trim", daemon.root, "s", "--before", 6, "--yes", "--unarchived")
    assert "lacks 1 of the annotations" in run("rm", daemon.root, "s", "--yes", status=1)
    daemon.start()
    send(daemon.ingest, 6, 9)
    run("seal", daemon.ingest, "s")
    archived("s")
    assert checked(Reader(url, "s", follow=False, on_gap="skip")) == [0, 1, 2, 6, 7, 8]


def test_no_stale_or_missing_note_lets_the_only_copy_go(serve, tmp_path):
    url = f"file://{tmp_path}/archive"
    daemon = serve(archive={"url": url, "stop_timeout": "1s"})
    fill(daemon.ingest, "s", 10)
    wait_until(lambda: not ask(daemon.ingest, "s", dry_run=True, **REMOVE).lacking, what="the upload")
    daemon.kill()
    shutil.rmtree(tmp_path / "archive" / "s")
    other = serve(archive={"url": url})
    fill(other.ingest, "s", 3)
    wait_until(lambda: not ask(other.ingest, "s", dry_run=True, **REMOVE).lacking, what="the other upload")
    daemon.start()
    wait_until(lambda: "another stream of this name" in daemon.log())
    daemon.kill()
    assert "lacks offsets 0 up to 10" in run("rm", daemon.root, "s", "--yes", status=1)

    del daemon.settings["archive"]
    daemon.start().kill()
    assert "lacks offsets 0 up to 10" in run("rm", daemon.root, "s", "--yes", status=1)

    (daemon.root / ".archive" / "store").write_text("{")
    assert "no note" in run("rm", daemon.root, "s", "--yes", status=1)
    shutil.rmtree(daemon.root / ".archive")
    (daemon.root / ".lock").write_text('{"pid": 1, "ingest": "tcp://127.0.0.1:7450"}')
    for command in (["rm"], ["trim", "--before", 10]):
        assert "an older daemon" in run(*command, daemon.root, "s", "--yes", status=1)
    daemon.start().kill()
    run("rm", daemon.root, "s", "--yes")
