"""Daemons that are named by their host. Each scenario has a hosts file of its own, and no name server."""

import subprocess
import urllib.request

import pytest
from click.testing import CliRunner

import tfstream
from tests.isolated import assert_isolated, run_isolated
from tests.support import Daemon, wait_until
from tfstream.cli import main

OPEN = {"allow_unauthenticated_network": True}


def name_hosts(folder):
    assert_isolated()
    files = {"hosts": "127.0.0.1 localhost four both\n::1 six both\n", "nsswitch.conf": "hosts: files\n"}
    for name, text in (files | {"host.conf": "multi on\n"}).items():
        (folder / name).write_text(text)
        subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)


def listening_on(folder, host, **settings):
    return Daemon(folder / "daemon", ingest=f"tcp://{host}:7450", reader=f"tcp://{host}:7451", **settings)


def exchange(host, keys=""):
    """Sends one sample, and returns the stream's length."""
    with tfstream.Producer(f"tcp://{host}:7450", "s", timeout=30, keys=keys) as producer:
        producer.send({"x": 1})
    return len(tfstream.open(f"tcp://{host}:7451", "s", keys=keys))


def connecting(folder):
    name_hosts(folder)
    with listening_on(folder, "[::1]") as daemon:
        assert [exchange(host) for host in ("six", "both", "localhost")] == [1, 2, 3]
        producer = tfstream.Producer("tcp://both:7450", "s", timeout=100)
        producer.send({"x": 1})
        producer.flush()
        daemon.stop()
    with listening_on(folder, "127.0.0.1"):
        assert [exchange(host) for host in ("four", "both", "localhost")] == [5, 6, 7]
        producer.send({"x": 1})
        producer.close()
        assert exchange("both") == 9


def test_a_name_is_tried_in_both_families(tmp_path):
    run_isolated(connecting, tmp_path)


def connecting_with_keys(folder):
    name_hosts(folder)
    for name, more in (("daemon", []), ("client", ["--daemon", f"{folder}/daemon.pub"])):
        assert CliRunner().invoke(main, ["keygen", str(folder / name), *more]).exit_code == 0
    client = {"key": str(folder / "client.pub"), "write": ["*"], "read": ["*"]}
    with listening_on(folder, "[::1]", auth={"keys": str(folder / "daemon.key"), "clients": {"client": client}}):
        with pytest.raises(tfstream.RefusedError, match="needs a key"):
            tfstream.streams("tcp://six:7451")
        assert exchange("both", folder / "client.key") == 1


def test_keys_work_and_are_asked_for_in_the_other_family(tmp_path):
    run_isolated(connecting_with_keys, tmp_path)


def binding(folder):
    name_hosts(folder)
    with listening_on(folder, "six", auth=OPEN, metrics="six:7452"):
        assert exchange("[::1]") == 1
        assert urllib.request.urlopen("http://[::1]:7452/healthz").status == 200
    with listening_on(folder, "both", auth=OPEN, metrics="both:7452"):
        assert [exchange("[::1]"), exchange("127.0.0.1")] == [2, 3]
    with listening_on(folder, "lo"):
        assert exchange("127.0.0.1") == 4
    daemon = listening_on(folder, "nowhere", auth=OPEN).start(wait=False)
    wait_until(daemon.process.poll)
    assert "cannot listen on tcp://nowhere:7450: Name or service not known" in daemon.log()


def test_the_daemon_listens_on_the_addresses_of_a_name(tmp_path):
    run_isolated(binding, tmp_path)
