import json
import signal
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.support import COMMAND, free_port, tfstream_command, wait_until
from tfstream import tfrecord
from tfstream.cli import main
from tfstream.cli.data import ls
from tfstream.client.sources.daemon_source import DaemonSource


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def fill(target):
    with tfstream.Producer(target, "s") as producer:
        for n in range(25):
            producer.send({"n": n, "arm": {"q": np.full(20, np.nan), "name\x1b[2J": "a\nb"}, "raw": b"\0\xff"})


@pytest.mark.parametrize("through", ["reader", "root"])
def test_ls_and_tail_show_a_stream(daemon, through):
    source = getattr(daemon, through)
    assert "no streams yet" in tfstream_command("ls", source).stdout
    fill(daemon.ingest)
    reader = tfstream.Reader(source, "s", batch_size=10, name="trainer")
    reader.commit(next(reader).position)

    header, row = tfstream_command("ls", source).stdout.splitlines()
    assert (header.split()[:2], row.split()[:5]) == (["STREAM", "SAMPLES"], ["s", "25", "0", "25", "1"])
    assert row.endswith("trainer (lag 15)")
    lines = tfstream_command("tail", source, "s").stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [[f"{n}:", f"n={n}"] for n in range(15, 25)]
    assert "\x1b" not in lines[0] and "arm/q=float64[20](nan nan nan ...)" in lines[0]
    shown = json.loads(tfstream_command("tail", source, "s", "-n", 1, "--json", "--fields", "arm/q, raw").stdout)
    assert shown == {"offset": 24, "sample": {"arm": {"q": ["nan"] * 20}, "raw": {"base64": "AP8="}}}
    missing = tfstream_command("tail", source, "other")
    assert (missing.returncode, f"no stream other at {source}. Its streams are s" in missing.stderr) == (1, True)


def test_ls_counts_what_is_on_the_disk_and_says_what_is_only_archived(serve, tmp_path):
    daemon = serve(archive={"url": f"file://{tmp_path}/archive"})
    for _ in range(2):
        fill(daemon.ingest)
        invoke("seal", daemon.ingest, "s")
    wait_until(
        lambda: (
            [
                row.get("end")
                for row in json.loads(invoke("ls", "--json", daemon.settings["archive"]["url"]).stdout or "[]")
            ]
            == [50]
        )
    )
    watch = ls._stream_looks(daemon.reader, "", None, True)
    assert next(watch)[0]["samples"] == 50
    for first in (25, 50):
        wait_until(lambda first=first: invoke("trim", daemon.ingest, "s", "--before", first, "--yes").exit_code == 0)
        [local] = json.loads(invoke("ls", "--json", daemon.root).stdout)
        for [row] in (next(watch), json.loads(invoke("ls", "--json", daemon.reader).stdout)):
            assert (row["first"], row["samples"], row["end"], row["only_archived"]) == (first, 50 - first, 50, first)
            assert (row["bytes"], row["shards"]) == (local["bytes"], local["shards"])
    assert "s: 50 earlier samples are only in the archive" in invoke("ls", daemon.reader).stdout


def test_ls_takes_the_count_and_the_end_from_one_moment(daemon, monkeypatch):
    fill(daemon.ingest)
    committed = DaemonSource.committed
    monkeypatch.setattr(DaemonSource, "committed", lambda source: fill(daemon.ingest) or committed(source))
    [row] = json.loads(invoke("ls", "--json", daemon.reader).stdout)
    assert row["samples"] == row["end"] == 25


def test_watch_and_follow_go_on_until_they_are_ended(daemon):
    fill(daemon.ingest)
    options = {"stdout": subprocess.PIPE, "text": True}
    watching = subprocess.Popen([*COMMAND, "ls", daemon.reader, "--watch", "--interval", "0.05", "--json"], **options)
    following = subprocess.Popen([*COMMAND, "tail", daemon.reader, "s", "-f", "-n", "1", "--fields", "n"], **options)
    try:
        assert json.loads(watching.stdout.readline())[0]["end"] == 25
        assert following.stdout.readline() == "24:  n=24\n"
        fill(daemon.ingest)
        assert next(row for line in watching.stdout if (row := json.loads(line)[0])["end"] == 50)["rate"] > 0
        watching.send_signal(signal.SIGINT)
        tfstream_command("finish", daemon.ingest, "s")
        assert following.stdout.read().splitlines() == [f"{25 + n}:  n={n}" for n in range(25)]
        watching.communicate(timeout=60)
        assert (watching.returncode, following.wait(60)) == (0, 0)
    finally:
        watching.kill()
        following.kill()


def test_ls_lists_the_sound_streams_beside_a_damaged_one(tmp_path):
    fill(tmp_path)
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / f"{0:020d}.journal").write_bytes(b"junk")
    result = tfstream_command("ls", "--json", tmp_path)
    bad, good = json.loads(result.stdout)
    assert (result.returncode, "damaged" in bad["error"], good["samples"]) == (1, True, 25)


def test_no_daemon_or_no_root_is_one_line(tmp_path):
    for source, words in ((f"tcp://127.0.0.1:{free_port()}", "tfstream serve"), (tmp_path / "none", "No such file")):
        result = tfstream_command("ls", source)
        assert (result.returncode, words in result.stderr.splitlines()[-1], "Traceback" in result.stderr) == (
            1,
            True,
            False,
        )


def test_tail_shows_what_a_torn_file_has_and_then_the_error(tmp_path):
    path = tmp_path / "data.tfrecord"
    tfrecord.write(path, {"n": np.arange(5)})
    path.write_bytes(path.read_bytes()[:-3])
    result = tfstream_command("tail", path, "-n", 2)
    assert (result.returncode, result.stdout, "record 4" in result.stderr) == (1, "2:  n=2\n3:  n=3\n", True)


def test_ls_takes_the_folder_of_one_stream(tmp_path):
    fill(tmp_path)
    assert [row["samples"] for row in json.loads(invoke("ls", "--json", tmp_path / "s").output)] == [25]


@pytest.mark.parametrize("interval", ["nan", "0", "-1", "1e30", "soon"])
def test_a_bad_interval_is_wrong_usage(tmp_path, interval):
    result = invoke("ls", tmp_path, "--interval", interval)
    assert (result.exit_code, "--interval" in result.output) == (2, True)


def entry(number, key, value):
    """A length-delimited protobuf field that holds one entry of a map."""
    inner = b"\n" + bytes([len(key)]) + key + b"\x12" + bytes([len(value)]) + value
    return bytes([number << 3 | 2, len(inner) + 2, 10, len(inner)]) + inner


SEVEN = b"\x1a\x03\n\x01\x07"  # a Feature with the int64 list [7]
FOREIGN = {
    entry(1, b"n", SEVEN): "n=[7]",
    entry(1, b"", SEVEN): '""=[7]',
    entry(1, b"n", SEVEN) + entry(2, b"steps", (b"\n\x05" + SEVEN) * 2): "context/n=[7]  feature_lists/steps=[[7] [7]]",
    b"\xffno protobuf": "payload=b'\\xffno protobuf'",
}


@pytest.mark.parametrize("payload", FOREIGN, ids=FOREIGN.values())
def test_tail_shows_any_kind_of_record(tmp_path, payload):
    with tfrecord.Writer(tmp_path / "data.tfrecord") as writer:
        writer.write_record(payload)
    assert invoke("tail", tmp_path / "data.tfrecord").output == f"0:  {FOREIGN[payload]}\n"
    assert json.loads(invoke("tail", tmp_path / "data.tfrecord", "--json").output)["offset"] == 0


@pytest.mark.parametrize("command", ["tail", "inspect"])
def test_a_source_alone_stands_for_its_only_stream(tmp_path, command):
    fill(tmp_path)
    assert invoke(command, tmp_path).output == invoke(command, tmp_path, "s").output
    with tfstream.Producer(tmp_path, "t") as producer:
        producer.send({"n": 0})
    result = invoke(command, tmp_path)
    assert (result.exit_code, "Name one of its streams: s, t" in result.output) == (2, True)
