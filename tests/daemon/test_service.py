"""What a service manager sees of a real daemon: notifications, reloads and the log."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest
import yaml

import tfstream
from tests.isolated import assert_isolated, run_isolated
from tests.support import COMMAND, REPOSITORY, Daemon, wait_until


def reload(daemon, text=None):
    before = daemon.log().count(" settings")
    daemon.config.write_text(text or yaml.safe_dump(daemon.settings))
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.log().count(" settings") > before)
    return [line for line in daemon.log().splitlines() if " settings" in line][-1]


def fill(producer, count=8):
    for _ in range(count):
        producer.send({"x": bytes(600)})
    producer.flush()


def serve_with_no_arguments(folder):
    assert_isolated()
    with subprocess.Popen([*COMMAND, "serve"], cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stderr.readline()
            with tfstream.Producer("tcp://127.0.0.1:7450", "s") as producer:
                producer.send({"x": 7})
            assert tfstream.open("tcp://127.0.0.1:7451", "s").read()["x"].tolist() == [7]
            assert b'tfstream_samples_total{stream="s"} 1.0' in urlopen("http://127.0.0.1:7452/metrics").read()
            assert urlopen(Request("http://127.0.0.1:7452/healthz", method="HEAD")).status == 200
        finally:
            process.terminate()
        return ready, process.wait()


def test_serve_needs_no_arguments(tmp_path):
    ready, status = run_isolated(serve_with_no_arguments, tmp_path)
    assert f"is ready: root {tmp_path}/tfstream-data, ingest tcp://127.0.0.1:7450" in ready
    assert status == 0
    assert [path.name for path in tmp_path.glob("tfstream-data/s/*.tfrecord")] == [f"{0:020}.tfrecord"]


def test_reload(serve):
    daemon = serve(log={"level": "error"})
    with tfstream.Producer(daemon.ingest, "s") as producer:
        fill(producer)
        daemon.settings |= {"shard": {"max_bytes": "1kB"}, "log": {"format": "json"}, "ipc_mode": "600"}
        assert json.loads(reload(daemon))["message"].endswith("wait for a restart: ipc_mode")
        fill(producer)
        wait_until(lambda: daemon.metric("tfstream_shards_sealed_total") == 8)

        assert ":2: shrad: unknown key" in reload(daemon, "retention: {max_bytes: 1}\nshrad: {}")
        wait_until(lambda: daemon.metric("tfstream_config_last_reload_successful") == 0)
        daemon.settings |= {"retention": {"max_bytes": "4kB"}, "archive": {"url": "s3://bucket"}}
        assert "archive, shard, retention" in reload(daemon)
        fill(producer)
        wait_until(lambda: daemon.metric("tfstream_shards_sealed_total") == 16)
        assert daemon.metric("tfstream_first_offset") == 0

        del daemon.settings["archive"]
        reload(daemon)
        wait_until(lambda: daemon.metric("tfstream_first_offset") > 0)
        assert daemon.metric("tfstream_config_last_reload_successful") == 1


# The daemon, except that recovery waits for the file `go`, and the reader loop hangs once there is a file `hang`.
HINDERED = """
import os, runpy, sys, time
from tfstream.daemon import server
from tfstream.daemon.readers import reader_loop
from tfstream.store.write import commit_log

def hinder(owner, name, blocked):
    original = getattr(owner, name)
    def hindered(*arguments):
        while blocked():
            time.sleep(0.01)
        return original(*arguments)
    setattr(owner, name, hindered)

folder = sys.argv[1]
hinder(commit_log.Log, "_recover", lambda: not os.path.exists(folder + "/go"))
hinder(reader_loop.ReaderLoop, "_sweep", lambda: os.path.exists(folder + "/hang"))
server._STUCK_SECONDS = 0.2
sys.argv = sys.argv[4:]
runpy.run_module("tfstream", run_name="__main__")
"""


@pytest.fixture
def systemd():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        listener.settimeout(60)
        yield listener


def until(systemd, text):
    """The notifications up to the first that holds `text`."""
    told = []
    for _ in range(2000):
        told.append(systemd.recv(4096).decode())
        if text in told[-1]:
            return told
    raise AssertionError(f"{text} never came: {told[-1]}")


def test_ready_after_recovery_and_a_watchdog_that_follows_the_loops(tmp_path, systemd):
    variables = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(), "WATCHDOG_USEC": "400000"}
    daemon = Daemon(tmp_path, prefix=[sys.executable, "-c", HINDERED, str(tmp_path)], env=os.environ | variables)
    with tfstream.Producer(daemon.root, "s") as producer:
        fill(producer)
    try:
        daemon.start(wait=False)
        recovering = until(systemd, "Recovering") + until(systemd, "Recovering")
        assert recovering == ["STATUS=Recovering 1 stream\nEXTEND_TIMEOUT_USEC=30000000"] * 2
        (tmp_path / "go").touch()
        until(systemd, "READY=1")
        until(systemd, "WATCHDOG=1")
        assert len(tfstream.open(daemon.reader, "s")) == 8
        until(systemd, "STATUS=1 stream, 0 producers, 1 reader, 0 samples/s")
        (tmp_path / "hang").touch()
        with contextlib.suppress(tfstream.Timeout):
            tfstream.streams(daemon.reader, timeout=0.1)  # an idle loop does not wake by itself
        assert "WATCHDOG" not in until(systemd, "the reader loop has been busy")[-1]
        (tmp_path / "hang").unlink()
        until(systemd, "WATCHDOG=1")
        daemon.process.terminate()
        until(systemd, "STOPPING=1")
    finally:
        daemon.kill()


def test_the_reload_command_of_the_unit_ends_with_the_verdict_of_the_daemon(serve, tmp_path):
    (tmp_path / "tfstream").mkdir()
    variables = {"NOTIFY_SOCKET": str(tmp_path / "nobody"), "RUNTIME_DIRECTORY": str(tmp_path / "tfstream")}
    daemon = serve(env=os.environ | variables)
    unit = (REPOSITORY / "systemd/tfstream.service").read_text().replace("\\\n", " ").replace("%t", str(tmp_path))
    command = shlex.split(re.search(r"(?m)^ExecReload=(.+)", unit)[1].replace("$MAINPID", str(daemon.process.pid)))
    good = daemon.config.read_text()
    for text, status in ((good, 0), (good + "shrad:", 1), (good, 0)):
        daemon.config.write_text(text)
        assert subprocess.run(command, timeout=60).returncode == status
        assert daemon.metric("tfstream_config_last_reload_successful") == 1 - status


def test_a_daemon_that_is_stopped_while_it_recovers_never_says_ready(tmp_path, systemd):
    variables = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode()}
    daemon = Daemon(tmp_path, prefix=[sys.executable, "-c", HINDERED, str(tmp_path)], env=os.environ | variables)
    with tfstream.Producer(daemon.root, "s") as producer:
        fill(producer)
    try:
        daemon.start(wait=False)
        until(systemd, "Recovering")
        assert daemon.get("/readyz") == (503, "recovering\n")
        daemon.process.terminate()
        assert "READY" not in "".join(until(systemd, "STOPPING=1"))
    finally:
        daemon.kill()


def test_a_client_cannot_flood_the_log(daemon):
    for number in range(200):
        with pytest.raises(tfstream.RefusedError, match="reader socket"):
            tfstream.Producer(daemon.reader, f"s{number}").send({"x": 1})
    assert daemon.metric("tfstream_refusals_total", reason="wrong_socket") >= 200
    assert 50 <= daemon.log().count("refused") < 200
