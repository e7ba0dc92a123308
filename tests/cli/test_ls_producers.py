"""`tfstream ls --producers`, with real daemons and producers."""

import json
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.support import COMMAND, Daemon, wait_until
from tfstream import Producer
from tfstream.cli import main
from tfstream.client.sources.source_set import SourceSet
from tfstream.wire import sockets

HOST = os.uname().nodename
SIMULATOR = """
import os, signal, sys, tfstream
producer = tfstream.Producer(sys.argv[1], "fates", name=sys.argv[2])
producer.send({"x": 1})
producer.flush()
exec(sys.argv[2])
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as running:
        yield running


def ls(*arguments):
    return CliRunner().invoke(main, ["ls", "--producers", *map(str, arguments)])


def rows(source, stream, *options):
    result = ls(source, "--json", *options)
    assert result.exit_code == 0, result.output
    return {row["name"]: row for row in json.loads(result.stdout) if row["stream"] == stream}


def states(daemon, stream):
    return {name: row["state"] for name, row in rows(daemon.reader, stream).items()}


def test_it_tells_how_each_process_has_ended(daemon):
    fates = {
        "pass": "closed",
        "producer.close(); os._exit(0)": "closed",
        "os.kill(os.getpid(), signal.SIGTERM); signal.pause()": "closed",
        "1 / 0": "failed",
        "os.kill(os.getpid(), signal.SIGKILL)": "lost",
    }
    for code in fates:
        subprocess.run([sys.executable, "-c", SIMULATOR, daemon.ingest, code], capture_output=True, timeout=120)
    wait_until(lambda: states(daemon, "fates") == fates, what="the states")
    assert daemon.metric("tfstream_producer_silent_seconds", stream="fates", state="lost") > 0
    assert 'producer="pass"' not in daemon.get("/metrics")[1]
    assert CliRunner().invoke(main, ["finish", daemon.ingest, "fates"]).exit_code == 0
    assert 'stream="fates"' not in "".join(line for line in daemon.get("/metrics")[1].splitlines() if "silent" in line)


def test_a_listener_can_tell_that_a_connection_has_closed():
    listener = sockets.Listener("tcp://127.0.0.1:*", "ingest", largest=100, queued=10, ipc_mode=0)
    connection = sockets.Connection(listener.address)
    connection.send(b"hello")
    ((peer, _, _),) = wait_until(lambda: list(listener.messages(1, 100)))
    assert listener.reaches(peer)
    connection.close()
    wait_until(lambda: not list(listener.messages(1, 100)) and not listener.reaches(peer))
    listener.send(peer, b"this raises nothing")
    listener.close()


def send_one(producer):
    producer.send({"x": 1})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_default_name_is_that_of_the_process_which_sends(daemon):
    with Producer(daemon.ingest, "copies") as producer:
        send_one(producer)
        child = multiprocessing.get_context("fork").Process(target=send_one, args=(producer,))
        child.start()
        child.join()
        with pickle.loads(pickle.dumps(Producer(daemon.ingest, "copies", name="given"))) as copy:
            send_one(copy)
    names = [f"{HOST}:{os.getpid()}", f"{HOST}:{child.pid}", "given"]
    wait_until(lambda: states(daemon, "copies") == dict.fromkeys(names, "closed"))
    assert rows(daemon.root, "copies")["given"]["process"] == names[0]
    assert len(json.loads(ls(daemon.root / "copies", "--json").stdout)) == 3


def test_names_go_through_spools_and_are_given_to_forwarders_and_publishers(daemon, tmp_path):
    with Producer(daemon.ingest, "spooled", name="robot", spool=tmp_path / "spool") as producer:
        send_one(producer)
    wait_until(lambda: states(daemon, "spooled") == {"robot": "closed"})

    with tfstream.Publisher(daemon.ingest, "weights") as publisher:
        publisher.publish({"w": np.zeros(3)})
    wait_until(lambda: states(daemon, "weights") == {f"{HOST}:{os.getpid()}": "closed"})

    with subprocess.Popen([*COMMAND, "forward", daemon.reader, daemon.ingest, "spooled", "--to", "copy"]) as forwarder:
        try:
            wait_until(lambda: any(row["samples"] for row in rows(daemon.reader, "copy").values()))
        finally:
            forwarder.send_signal(signal.SIGTERM)
    wait_until(lambda: states(daemon, "copy") == {f"{HOST}:{forwarder.pid}": "closed"})


@pytest.mark.parametrize("spooled", [False, True])
def test_it_shows_the_backlog_and_the_drops_of_a_producer_that_is_held_up(serve, tmp_path, spooled):
    daemon = serve(min_free="1000TB")
    options = {"spool": tmp_path / "spool"} if spooled else {"when_full": "drop", "buffer_bytes": 800}
    daemon.settings["min_free"] = "1MiB"
    with Producer(daemon.ingest, "s", name="held", **options) as producer:
        producer.send({"x": 0})
        producer.send_batch({"x": np.arange(999)})
        stats = producer.stats
        assert spooled or stats.dropped

        def counts():
            return [(row["backlog"], row["dropped"]) for row in rows(daemon.reader, "s").values()]

        wait_until(lambda: counts() == [(stats.sent, stats.dropped)])
        daemon.config.write_text(json.dumps(daemon.settings))
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: counts() == [(0, stats.dropped)])


def test_a_name_stays_text_and_has_a_limit(daemon):
    name = 'a\x1b[2J\n"}\\\udc80'
    with Producer(daemon.ingest, "odd", name=name) as producer:
        send_one(producer)
        producer.flush()
        assert daemon.metric("tfstream_producer_silent_seconds", producer='a\\x1b[2J\\n"}\\?') > 0
    header, row = ls(daemon.root / "odd").stdout.splitlines()
    assert (header.split()[:4], row.split()[:3]) == (
        ["NAME", "STREAM", "KEY", "STATE"],
        ['a\\x1b[2J\\n"}\\?', "odd", "-"],
    )
    for bad in ("", "x" * 129, 7):
        with pytest.raises(ValueError, match="1 to 128 characters"):
            Producer(daemon.ingest, "odd", name=bad)


def test_a_client_sees_the_keys_and_the_producers_of_the_streams_that_it_may_read(serve, tmp_path):
    CliRunner().invoke(main, ["keygen", str(tmp_path / "daemon")])
    grants = {"simulator": {"write": ["*"]}, "trainer": {"read": ["open"]}}
    for name, grant in grants.items():
        CliRunner().invoke(main, ["keygen", str(tmp_path / name), "--daemon", str(tmp_path / "daemon.pub")])
        grant["key"] = str(tmp_path / f"{name}.pub")
    daemon = serve(auth={"keys": str(tmp_path / "daemon.key"), "clients": grants})
    for stream in ("open", "secret"):
        with Producer(daemon.ingest, stream, keys=tmp_path / "simulator.key") as producer:
            send_one(producer)
    for source in (daemon.reader, daemon.ingest, daemon.root):
        (row,) = json.loads(ls(source, "--json", "--keys", tmp_path / "trainer.key").stdout)
        assert (row["stream"], row["key"], row["samples"]) == ("open", "simulator", 1)
        said = ls(source, "--keys", tmp_path / "simulator.key").stdout
        assert "no producers lately of streams that this key may read" in said
    said = CliRunner().invoke(main, ["ls", daemon.reader, "--keys", str(tmp_path / "simulator.key")]).stdout
    assert "no streams that this key may read" in said
    for name, hint in {"simulator": "no streams that this key may read", "trainer": "This key may read open$"}.items():
        sources = SourceSet(daemon.reader, "other", keys=tmp_path / f"{name}.key")
        assert re.search(hint, str(sources.missing()))
    assert "--keys" in ls(daemon.reader).stderr


def test_watching_goes_on_and_a_root_needs_its_daemon(daemon, tmp_path):
    assert "only a daemon knows its producers" in ls(tmp_path).output
    command = [*COMMAND, "ls", daemon.reader, "--producers", "--watch", "--interval", "0.05", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
        try:
            assert "late" not in {row["name"] for row in json.loads(watching.stdout.readline())}
            with Producer(daemon.ingest, "watched", name="late") as producer:
                send_one(producer)
            assert any("late" in {row["name"] for row in json.loads(line)} for line in watching.stdout)
        finally:
            watching.kill()
