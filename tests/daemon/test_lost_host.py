"""A host is stopped or lost, and another goes on from its archive."""

import json
import os
import shutil
import signal
import socket
import sys

import pytest
from click.testing import CliRunner

import tfstream
from tests.store.archive.streams import archive_of, checked, finish, finished_in, read, samples, send
from tests.support import wait_until
from tfstream.cli import main
from tfstream.client.transport import ingest_channel

SHARDS = {"max_bytes": "10kB"}


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/archive"


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_after_a_clean_stop_another_host_goes_on_with_every_client(serve, url):
    daemon = serve(archive={"url": url}, shard=SHARDS)
    send(daemon.ingest, 0, 30, stream="done")
    run("finish", daemon.ingest, "done")
    producer = tfstream.Producer(daemon.ingest, "s")
    producer.send_batch(samples(range(500)))
    producer.flush()
    tfstream.open(daemon.reader, "s").annotate(3, success=True)
    reader = tfstream.Reader(daemon.reader, "s", batch_size=495, name="trainer")
    position = next(reader).position
    reader.commit(position)
    replay = tfstream.Replay(daemon.reader, "s", batch_size=32, seed=1)
    replay.sample()
    state = replay.state_dict()
    drawn = checked([replay.sample()])
    assert daemon.stop() == 0
    shards = tfstream.open(daemon.root, "s").shards()
    shutil.rmtree(daemon.root)

    daemon.start()
    with pytest.raises(tfstream.RefusedError, match=f"tfstream restore {url} {daemon.root} done"):
        send(daemon.ingest, 0, 1, stream="done")
    assert not list(daemon.root.glob("[a-z]*"))
    for trainer in (lambda: list(reader), lambda: next(tfstream.Reader(daemon.reader, "s", start=position))):
        with pytest.raises(tfstream.StorageError, match="tfstream restore"):
            trainer()
    assert "done: restored offsets 0 to 30, finished" in run("restore", url, daemon.root, "done")
    assert daemon.metric("tfstream_end_offset", stream="done") == 30
    producer.send_batch(samples(range(500, 600)))
    with pytest.raises(tfstream.Timeout):
        producer.flush(timeout=0.5)
    daemon.kill()  # so that the replay is resumed before the producer's samples are in
    run("restore", url, daemon.root, "--newest", "10MB")
    resumed = tfstream.Replay(daemon.root, "s", batch_size=32, seed=1)
    resumed.load_state_dict(state)
    assert checked([resumed.sample()]) == drawn
    assert tfstream.open(daemon.root, "s").shards() == shards

    daemon.start()
    producer.close()
    assert read(daemon.reader, start=position) == list(range(495, 600))
    assert read(daemon.reader, name="trainer", start="committed") == list(range(495, 600))
    tfstream.open(daemon.reader, "s").annotate(55, success=True)
    assert daemon.stop() == 0
    assert read(url, where="episode.success == True") == [*range(30, 40), *range(550, 560)]
    assert "cannot archive" not in daemon.log()


def test_all_are_told_the_cure_while_producers_wait_for_a_restore(serve, url, caplog, monkeypatch):
    monkeypatch.setattr(ingest_channel, "_WARN_AFTER", 0.3)
    daemon = serve(archive={"url": url})
    send(daemon.ingest, 0, 10, stream="removed")
    with tfstream.Producer(daemon.ingest, "s", name="arm") as producer:
        # A signal handler that sends could deadlock with a line that is logged under the lock. Such a line is dropped.
        monkeypatch.setattr(ingest_channel.log, "filters", [lambda record: not producer._sender.lock._is_owned()])
        producer.send_batch(samples(range(10)))
        producer.flush()
        assert daemon.stop() == 0
        run("rm", daemon.root, "removed", "--yes")
        shutil.rmtree(daemon.root / "s")
        daemon.start()
        producer.send_batch(samples(range(10, 15)))
        cure = f"tfstream restore {url} {daemon.root}"
        wait_until(lambda: f"the root lacks: s. Run: {cure}\n" in daemon.log())
        wait_until(lambda: f"only the archive has this stream. Run: {cure} s\n" in daemon.log())
        wait_until(lambda: producer.stats and "holding the samples of s" in caplog.text)
        assert daemon.metric("tfstream_refusals_total", reason="restore") > 0

        def listed():
            rows = json.loads(run("ls", daemon.reader, "--producers", "--json"))
            return [(row["name"], row["state"], row["backlog"]) for row in rows]

        wait_until(lambda: listed() == [("arm", "blocked", 5)])
        run("restore", url, daemon.root)
    wait_until(lambda: listed() == [("arm", "closed", 0)])
    assert read(daemon.reader) == list(range(15)) and caplog.text.count("holding the samples") == 1


def test_the_newest_part_is_restored_beside_a_daemon_past_the_upload_that_the_host_died_in(serve, url, tmp_path):
    archive_of(tmp_path / "lost", url, 100, 200, 300)
    (tmp_path / f"archive/s/{200:020d}.journal").unlink()
    daemon = serve(archive={"url": url}, shard=SHARDS)
    assert "restored offsets 100 to 200" in run("restore", url, daemon.root, "--newest", "0")
    assert read(daemon.reader) == list(range(200))
    send(daemon.ingest, 200, 250)
    finish(daemon)
    finished_in(url)
    assert read(url) == list(range(250))
    assert len(tfstream.tfrecord.load(f"{url}/s/.abandoned/{200:020d}.tfrecord")["t"]) == 100
    run("verify", url)


def test_the_name_of_a_removed_stream_is_free_and_its_archive_is_kept_aside(serve, url, tmp_path):
    daemon = serve(archive={"url": url}, shard=SHARDS)
    send(daemon.ingest, 0, 500, width=4)
    tfstream.open(daemon.reader, "s").annotate(3, success=True)
    assert daemon.stop() == 0
    run("rm", daemon.root, "s", "--yes")
    assert "left out" in run("restore", url, daemon.root)
    assert len(read(url)) == 500

    daemon.start()
    send(daemon.ingest, 0, 200)
    assert read(daemon.reader) == list(range(200))
    run("rm", daemon.ingest, "s", "--yes", "--unarchived")
    send(daemon.ingest, 0, 100)
    assert daemon.stop() == 0
    assert read(url) == list(range(100))
    aside = [name for name in tfstream.streams(url) if name != "s" and tfstream.open(url, name).end == 500]
    assert checked(tfstream.Reader(url, *aside, follow=False, where="episode.success == True")) == list(range(30, 40))
    assert run("restore", url, tmp_path / "new") == "s: restored offsets 0 to 100\n"


def test_a_restore_frees_a_name_whose_host_was_lost_before_its_first_upload(serve, url, tmp_path):
    (tmp_path / "archive/s").mkdir(parents=True)
    (tmp_path / "archive/s/identity").write_text("ab" * 16 + "\n")
    daemon = serve(archive={"url": url})
    assert "no shard of it is in the archive" in run("restore", url, daemon.root)
    send(daemon.ingest, 0, 10)
    assert daemon.stop() == 0
    assert read(url) == list(range(10))


# The daemon, whose store does not answer uploads of shards until a file exists.
UNANSWERED = """
import os, runpy, sys
from tfstream.objects.backend import Unreachable
from tfstream.objects.folder_backend import FolderBackend
write, flag = FolderBackend.write, sys.argv[1]
def failing(backend, url, content, **options):
    if url.endswith(".tfrecord") and not os.path.exists(flag):
        raise Unreachable("no answer")
    write(backend, url, content, **options)
FolderBackend.write = failing
sys.argv = sys.argv[4:]
runpy.run_module("tfstream", run_name="__main__")
"""


@pytest.mark.parametrize("ending", ["the store is back", "a second signal", "stop_timeout"])
def test_a_stop_waits_for_the_store_and_has_systemd_wait(serve, url, tmp_path, ending):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := f"\0tfstream-test-{os.urandom(8).hex()}")
        systemd.settimeout(60)
        daemon = serve(
            prefix=[sys.executable, "-c", UNANSWERED, str(tmp_path / "back")],
            env={**os.environ, "NOTIFY_SOCKET": "@" + address[1:]},
            archive={"url": url, "stop_timeout": "0.5s" if ending == "stop_timeout" else "5m"},
        )
        send(daemon.ingest, 0, 10)
        daemon.process.send_signal(signal.SIGTERM)
        while ending != "stop_timeout" and b"Uploading 1 shards\nEXTEND_TIMEOUT_USEC=" not in systemd.recv(4096):
            pass
        if ending == "a second signal":
            wait_until(lambda: "A second signal ends that" in daemon.log())
            daemon.process.send_signal(signal.SIGINT)
        elif ending == "the store is back":
            (tmp_path / "back").touch()
        assert daemon.process.wait(25) == 0
    assert ("1 sealed shards are not archived" in daemon.log()) == (ending != "the store is back")
    assert tfstream.streams(url) == ["s"] * (ending == "the store is back")
