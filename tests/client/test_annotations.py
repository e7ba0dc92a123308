"""Annotations on a root and through a daemon, in the archive, at a forwarder's target, and after damage."""

import fcntl
import json
import math
import multiprocessing
import random
import shutil
import signal
import subprocess
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.daemon.test_auth import Keyring
from tests.support import COMMAND, Daemon, run_page, wait_until
from tfstream import CorruptionError, Producer, RefusedError, StorageError
from tfstream.cli import main
from tfstream.client.annotations import Annotations
from tfstream.client.transport.requests import Requester
from tfstream.store.write import annotation_log
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import Connection


def record(target, episodes=(1, 2, 3), stream="s", **options):
    with Producer(target, stream, **options) as producer:
        producer.send_batch({"episode_id": np.array(episodes), "step": np.zeros(len(episodes), int)})


def annotate(source, pairs, stream="s", **options):
    with tfstream.open(source, stream, timeout=60, **options) as opened:
        for episode, values in pairs:
            opened.annotate(episode, **values)
    return pairs


def stored(source, stream="s", **options):
    with tfstream.open(source, stream, timeout=60, **options) as opened:
        return Annotations(opened._feed).read(0, opened.annotation_count)


def numbered(start, stop, episode=1):
    return [(episode, {"n": number}) for number in range(start, stop)]


def run(*arguments, status=0):
    """Runs a command in this process, and returns what it printed."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon


@pytest.fixture
def name():
    """A stream of the shared daemon that no other test uses."""
    return f"s{random.SystemRandom().getrandbits(60)}"


@pytest.fixture
def root(tmp_path):
    record(tmp_path / "root")
    return tmp_path / "root"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(annotation_log, "_SHARD_BYTES", 300)


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/annotations.md")


def test_writers_of_the_root_and_of_the_daemon_make_one_log(shared, name, small_shards):
    record(shared.ingest, stream=name)
    rng, made = random.Random(0), []
    streams = [tfstream.open(source, name, timeout=60) for source in (shared.root, shared.root, shared.reader)]
    for _ in range(60):
        values = {
            key: rng.choice([None, True, 2**63 + 1, -0.5, "é\0\n"]) for key in rng.sample("abc", rng.randint(1, 3))
        }
        made.append((rng.randint(1, 3), values))
        rng.choice(streams).annotate(made[-1][0], **values)
        assert rng.choice(streams).annotation_count == len(made)
    assert stored(shared.root, name) == stored(shared.reader, name) == made
    assert len(Annotations(streams[0]._feed)._source.log.refresh().terms.entries) == 1, "a turn began with recovery"
    assert all("annotations" not in each for each in (*tfstream.streams(shared.reader), shared.get("/metrics")[1]))


def test_values_keep_their_types(root):
    given = {"a": np.float32(0.7), "b": np.array([[2**64 - 1]], np.uint64), "c": np.bool_(True), "d": np.str_("x")}
    annotate(root, [(np.int64(1), {**given, "e": -math.inf, "f": 1.0, "größe": np.longdouble(2), "h": math.nan})])
    expected = {"a": 0.7, "b": 2**64 - 1, "c": True, "d": "x", "e": -math.inf, "f": 1.0, "größe": 2.0, "h": math.nan}
    assert repr(stored(root)) == repr([(1, expected)])


def test_an_unsigned_id(tmp_path):
    record(tmp_path, np.array([2**64 - 2], np.uint64))
    annotate(tmp_path, [(2**64 - 2, {"a": 1})])
    assert tfstream.open(tmp_path, "s").episodes()[0].annotations == {"a": 1}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "at least one"),
        ({"length": 1}, "is a fact"),
        *(({key: 1}, "cannot name") for key in ("a b", "1a", "", "class", "ﬁt")),
        *(({"a": value}, "one number") for value in ([1], b"x", np.zeros(2), 1j, np.datetime64(1, "ns"))),
        ({"a": 2**64}, "over 64 bits"),
        ({"a": "é" * 513}, "1024 bytes"),
        ({"a" * 1025: 1}, "1024 bytes"),
        ({"a": "\ud800"}, "not valid Unicode"),
        ({f"a{n}": 1 for n in range(257)}, "limit of 256"),
    ],
)
def test_what_is_refused_leaves_nothing(root, values, message):
    with pytest.raises(RefusedError, match=message):
        annotate(root, [(1, values)])
    assert not (root / "s/.annotations").exists()


def test_processes_take_turns_beside_a_producer_and_after_the_end(root):
    with Producer(root, "s") as producer:
        producer.send({"episode_id": 4, "step": 0})
        producer.flush()
        with multiprocessing.get_context("spawn").Pool(3) as pool:
            pool.starmap(annotate, [(root, numbered(0, 40, episode)) for episode in (1, 2, 3)], 1)
    run("finish", root, "s")
    annotate(root, numbered(40, 41))
    assert sorted(stored(root), key=lambda pair: pair[0]) == numbered(0, 41) + numbered(0, 40, 2) + numbered(0, 40, 3)
    assert len(list(root.glob("s/.annotations/*.journal"))) == 1


def test_they_are_no_stream_and_no_files_of_the_stream(root, small_shards):
    annotate(root, numbered(0, 10))
    assert tfstream.streams(root) == ["s"]
    for files in (root / "s", f"{root}/**/*.tfrecord"):
        assert tfstream.tfrecord.load(files)["episode_id"].tolist() == [1, 2, 3]
    for opener in (Producer, tfstream.open):
        with pytest.raises(RefusedError, match="not a valid stream name"):
            opener(root, "s/.annotations")
    assert json.loads(run("ls", root, "--json"))[0]["annotations"] == 10
    assert "ANNOTATIONS" in run("ls", root)


def test_a_new_stream_does_not_inherit_them(root):
    annotate(root, numbered(0, 1))
    for path in root.glob("s/0*"):
        path.unlink()
    record(root)
    for use in (lambda: stored(root), lambda: annotate(root, numbered(0, 1))):
        with pytest.raises(StorageError, match="an earlier stream"):
            use()
    assert "an earlier stream" in run("verify", root, status=1)


def call(address, stream, keys=None, **fields):
    fields = {"writer": bytes(16), "episodes": [1], "values": ['{"n":0}'], **fields}
    with closing(Requester(lambda: Connection(address, keys), 60, 60)) as requester:
        return requester.call(pb.Request(stream=stream, annotate=pb.Annotate(**fields)))[0].welcome.expected


@pytest.mark.parametrize("socket", ["reader", "ingest"])
def test_the_daemon_stores_a_repeat_once_and_nothing_malformed(shared, name, socket):
    address = getattr(shared, socket)
    with pytest.raises(RefusedError, match="there is no stream"):
        call(address, name)
    record(shared.ingest, stream=name)
    assert call(address, name) == call(address, name) == 1
    assert call(address, name, number=5, values=['{"n":1}']) == call(address, name, number=4) == 6
    assert call(address, name, forwarder=True, number=3) == 0
    for text in ("[]", "{", "[" * 10_000, '{"a":[]}', '{"id":1}', '{"a":"\\ud800"}'):
        with pytest.raises(RefusedError):
            call(address, name, number=9, values=[text])
    for stream, fields in [(name, {"writer": b"x"}), (name, {"episodes": []}), (f"{name}/.annotations", {})]:
        with pytest.raises(RefusedError):
            call(address, stream, number=9, **fields)
    assert stored(shared.reader, name) == numbered(0, 2)


def test_grants(serve, tmp_path):
    keys = Keyring(tmp_path)
    daemon = serve(auth=keys.auth())
    for stream in ("sim-a", "private"):
        record(daemon.ingest, stream=stream, keys=keys["admin"])
        annotate(daemon.reader, numbered(0, 1), stream, keys=keys["admin"])
    with pytest.raises(RefusedError, match="may not write 'sim-a'"):
        annotate(daemon.reader, numbered(1, 2), "sim-a", keys=keys["trainer"])
    with pytest.raises(RefusedError, match="may not write 'private'"):
        call(daemon.ingest, "private", keys["sim"])
    requester = Requester(lambda: Connection(daemon.reader, keys["trainer"]), 60, 60)
    with closing(requester), pytest.raises(RefusedError, match="may not read 'private'"):
        requester.call(pb.Request(stream="private/.annotations", watch=pb.Watch()))
    assert stored(daemon.reader, "sim-a", keys=keys["trainer"]) == numbered(0, 1)


def test_they_reach_the_archive_and_outlast_retention(serve, tmp_path):
    url = f"file://{tmp_path}/archive"
    daemon = serve(archive={"url": url}, shard={"max_bytes": "10kB"}, retention={"max_bytes": "20kB"})
    record(daemon.ingest)
    annotate(daemon.reader, numbered(0, 2))
    record(daemon.ingest, range(4, 2000))
    run("finish", daemon.ingest, "s")
    annotate(daemon.root, numbered(2, 3, 1999))
    made = numbered(0, 2) + numbered(2, 3, 1999)
    wait_until(lambda: tfstream.open(daemon.root, "s").first and stored(url) == made)
    assert stored(daemon.root) == made
    with pytest.raises(RefusedError, match="an archive cannot be annotated"):
        annotate(url, numbered(0, 1))
    made += annotate(daemon.root, numbered(3, 4, 1999))
    assert daemon.stop() == 0
    assert stored(url) == made or "not archived yet" in daemon.log() or "no time" in daemon.log()
    assert ".annotations: ok" in run("verify", url)
    assert tfstream.streams(url) == ["s"]


@pytest.mark.parametrize("kind", ["root", "daemon"])
def test_a_target_gathers_each_source_once(tmp_path, shared, name, kind, small_shards):
    target, reader = (tmp_path / "target",) * 2 if kind == "root" else (shared.ingest, shared.reader)
    for episode in (1, 2):
        record(tmp_path / f"host{episode}", [episode])
    made = []
    for start in (0, 10):
        for episode in (1, 2):
            made += annotate(tmp_path / f"host{episode}", numbered(start, start + 10, episode))
            for _ in range(2):
                run("forward", tmp_path / f"host{episode}", target, "s", "--to", name, "--no-follow")
        made += annotate(reader, [(1, {"own": start})], name)
    assert stored(reader, name) == made


def test_forward_follows_them_to_the_end(root, shared, name):
    with subprocess.Popen([*COMMAND, "forward", root, shared.ingest, "s", "--to", name]) as process:
        try:
            made = annotate(root, numbered(0, 3))
            wait_until(lambda: name in tfstream.streams(shared.reader) and stored(shared.reader, name) == made)
            made += annotate(root, numbered(3, 5))
            run("finish", root, "s")
            assert process.wait(120) == 0
        finally:
            process.kill()
    assert stored(shared.reader, name) == made


@pytest.mark.parametrize("kind", ["daemon", "root"])
def test_a_held_lock_at_the_target_holds_up_no_samples(root, shared, name, tmp_path, kind):
    target, copy = (shared.ingest, shared.root) if kind == "daemon" else (tmp_path / "target",) * 2
    made = annotate(root, numbered(0, 1))
    run("forward", root, target, "s", "--to", name, "--no-follow")
    made += annotate(root, numbered(1, 2))
    command = [*COMMAND, "forward", root, target, "s", "--to", name]
    with open(f"{copy}/{name}/.annotations/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(command, stderr=subprocess.PIPE)
        try:
            assert any(b"to release" in line for line in process.stderr)
            record(root, [4])
            wait_until(lambda: tfstream.open(copy, name).end == 4)
            lock.close()
            wait_until(lambda: stored(copy, name) == made)
        finally:
            process.kill()
            process.communicate()


@pytest.mark.parametrize("follow", ["--follow", "--no-follow"])
def test_damaged_ones_fail_a_forward_only_after_the_samples(root, tmp_path, follow):
    annotate(root, numbered(0, 2))
    [journal] = root.glob("s/.annotations/*.journal")
    flip(journal, 20)
    run("finish", root, "s")
    run("forward", root, tmp_path / "target", "s", follow, status=1)
    assert tfstream.open(tmp_path / "target", "s").end == 3


def test_forward_refuses_a_restored_source(root, tmp_path):
    annotate(root, numbered(0, 2))
    backup = shutil.copytree(root, tmp_path / "backup")
    annotate(root, numbered(2, 4))
    run("forward", root, tmp_path / "target", "s", "--no-follow")
    for more in ([], [(2, {"other": 1}), *numbered(3, 5)]):
        annotate(backup, more)
        assert "restored or copied" in run("forward", backup, tmp_path / "target", "s", "--no-follow", status=1)
    assert stored(tmp_path / "target") == numbered(0, 4)


def test_a_spool_forwards_its_own(root, shared, name):
    record(root, stream=name)
    made = annotate(root, numbered(0, 2), name)
    with Producer(shared.ingest, name, spool=root):
        wait_until(lambda: name in tfstream.streams(shared.reader) and stored(shared.reader, name) == made)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def test_a_damaged_one_is_an_error_and_then_a_gap(root, tmp_path, caplog):
    annotate(root, numbered(0, 5))
    [shard] = root.glob("s/.annotations/*.open")
    flip(shard, shard.read_bytes().index(b'{"n":2}'))
    for use in (lambda: stored(root), lambda: annotate(root, numbered(5, 6))):
        with pytest.raises(CorruptionError, match="tfstream repair"):
            use()
    assert "offset 2" in run("verify", root, status=1)
    run("repair", root / "s", "--yes")
    assert "1 offsets were given up" in run("verify", root)
    annotate(root, numbered(5, 6))
    left = [*numbered(0, 2), (0, {}), *numbered(3, 6)]
    assert stored(root) == left
    assert "from 2 up to 3 were lost" in caplog.text
    assert "were lost" in run("forward", root, tmp_path / "target", "s", "--no-follow", status=1)
    run("forward", root, tmp_path / "target", "s", "--no-follow", "--on-gap", "skip")
    assert stored(tmp_path / "target") == left


@pytest.mark.parametrize("count", [3, 12])
def test_a_missing_journal_is_an_error_and_loses_nothing(root, small_shards, count):
    made = annotate(root, numbered(0, count))
    max(root.glob("s/.annotations/*.journal")).unlink()
    with pytest.raises(CorruptionError, match="is missing"):
        stored(root)
    run("verify", root, status=1)
    run("repair", root, "--yes")
    assert stored(root) == made


def test_a_missing_first_shard_is_not_taken_for_retention(root, small_shards, caplog):
    annotate(root, numbered(0, 12))
    for path in root.glob(f"s/.annotations/{0:020d}.*"):
        path.unlink()
    with pytest.raises(CorruptionError, match="files are missing"):
        stored(root)
    run("verify", root, status=1)
    run("repair", root, "--yes")
    assert stored(root)[-3:] == numbered(9, 12)
    assert "from 0 up to" in caplog.text


def test_the_command(tmp_path):
    record(tmp_path, [-5])
    words = "a=true b=False c=none d=-3 e=1e3 f=1_000 g='007' h=x=y i=\"\" j=-inf k=1234e567"
    assert not run("annotate", tmp_path, "s", -5, *words.split())
    values = {"a": True, "b": False, "c": None, "d": -3, "e": 1e3, "f": "1_000", "g": "007", "h": "x=y", "i": ""}
    for bad in (["a"], ["a="], ["a=1", "a=2"], ["length=3"], ["episode_id=1"], ["--key=x"], []):
        run("annotate", tmp_path, "s", -5, *bad, status=2)
    assert "no episode 6" in run("annotate", tmp_path, "s", 6, "a=1", status=1)
    assert repr(stored(tmp_path)) == repr([(-5, {**values, "j": -math.inf, "k": "1234e567"})])
