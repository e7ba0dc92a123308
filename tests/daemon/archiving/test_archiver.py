"""The daemon's side, with a folder as the archive. What is particular to S3 is in test_s3.py."""

import shutil
import sys
import time
from datetime import datetime, timezone

import numpy as np
import pytest

import tfstream
from tests.store.archive.streams import archive_of, checked, finish, finished_in, read, samples, send
from tests.support import Daemon, tfstream_command, wait_until

SMALL = {"shard": {"max_bytes": "10kB"}, "retention": {"max_bytes": "40kB"}}


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def url(archive):
    return f"file://{archive}"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def settled(daemon):
    wait_until(lambda: daemon.metric("tfstream_first_offset") and not daemon.metric("tfstream_archive_backlog_shards"))


def test_readers_of_the_daemon_see_one_stream_from_the_archive_to_the_open_shard(serve, url, archive):
    daemon = serve(archive={"url": url}, **SMALL)
    send(daemon.ingest, 0, 500)
    time.sleep(0.01)
    moment = datetime.now(timezone.utc)
    send(daemon.ingest, 500, 2000)
    wait_until(lambda: daemon.metric("tfstream_first_offset") > 1000)
    assert tfstream.open(daemon.root, "s").first > 1000

    stream = tfstream.open(daemon.reader, "s")
    assert (stream.first, stream.end) == (0, 2000)
    assert read(daemon.reader) == list(range(2000))
    assert read(daemon.reader, start=moment) == list(range(500, 2000))
    assert sorted(read(daemon.reader, shuffle=1, batch_size=64)) == list(range(2000))
    assert checked([stream.take([1999, 3, 3, 1998, 700, 0])]) == [1999, 3, 3, 1998, 700, 0]
    assert list(next(tfstream.Reader(daemon.reader, "s", fields=["t"]))) == ["t"]
    assert len(stream.episodes()) == 200
    windows = tfstream.Replay(daemon.reader, "s", batch_size=256, window=4, seed=0).sample()
    assert np.array_equal(windows["t"], windows.offsets[:, None] + np.arange(4))
    assert windows.offsets.min() < 500
    shards = stream.shards()
    assert [shard.first for shard in shards] == [0, *(shard.first + shard.count for shard in shards[:-1])]
    assert shards[0].path == f"{url}/s/{0:020d}.tfrecord"

    assert daemon.stop() == 0
    assert read(url) == list(range(2000))  # a clean stop uploads the last shard
    local = {name: data for name, data in files(daemon.root / "s").items() if name[:20] < f"{2000:020d}"}
    assert local and local.items() <= files(archive / "s").items()
    assert tfstream_command("verify", url).stdout.endswith("ok, 2000 records\n")


def test_a_follower_of_the_archive_waits_for_it_and_ends_with_the_stream(serve, url):
    follower = tfstream.Reader(url, "s", batch_size=100, timeout=120)
    daemon = serve(archive={"url": url}, **SMALL)
    send(daemon.ingest, 0, 300)
    assert checked([next(follower)]) == list(range(100))
    send(daemon.ingest, 300, 750)
    finish(daemon)
    assert checked(follower) == list(range(100, 750))


def test_while_the_archive_is_down_nothing_is_deleted_and_no_reader_skips_it(serve, url, archive, tmp_path):
    daemon = serve(archive={"url": url}, **SMALL)
    send(daemon.ingest, 0, 1000)
    settled(daemon)
    daemon.kill()
    first = tfstream.open(daemon.root, "s").first
    archive.rename(tmp_path / "away")
    archive.symlink_to(archive)  # every access fails

    daemon.start()
    send(daemon.ingest, 1000, 3000)
    wait_until(lambda: daemon.metric("tfstream_archive_errors_total", stream="s") >= 2)
    wait_until(lambda: daemon.metric("tfstream_archive_backlog_bytes", stream="s") > 200_000)
    assert tfstream.open(daemon.root, "s").first == first
    assert read(daemon.reader, start=first) == list(range(first, 3000))
    with pytest.raises(tfstream.StorageError, match="cannot list"):
        read(daemon.reader)
    assert daemon.log().count("cannot archive") == 1

    archive.unlink()
    (tmp_path / "away").rename(archive)
    wait_until(lambda: daemon.metric("tfstream_first_offset") > 2000)
    assert read(daemon.reader) == list(range(3000))
    assert "archiving works again" in daemon.log()


def test_an_archive_that_was_emptied_gets_the_local_shards_again(serve, url, archive):
    daemon = serve(archive={"url": url}, shard=SMALL["shard"])
    send(daemon.ingest, 0, 500)
    wait_until(lambda: daemon.metric("tfstream_shards_sealed_total") > 1)
    wait_until(lambda: tfstream.streams(url) and not daemon.metric("tfstream_archive_backlog_shards"))
    archive.rename(archive.with_name("gone"))
    send(daemon.ingest, 500, 1000)
    finish(daemon)
    finished_in(url)
    assert read(url) == list(range(1000))


def test_another_stream_of_the_same_name_is_refused_and_keeps_its_shards(serve, url, archive, tmp_path):
    owner = serve(archive={"url": url}, **SMALL)
    send(owner.ingest, 0, 300)
    owner.stop()
    before = files(archive / "s")
    archive.rename(tmp_path / "away")
    archive.symlink_to(archive)  # every access fails, so the stream is begun
    other = serve(archive={"url": url}, **SMALL)
    with tfstream.Producer(other.ingest, "s") as producer:
        producer.send_batch(samples(range(5000, 6000)))
        producer.flush()
        archive.unlink()
        (tmp_path / "away").rename(archive)
        wait_until(lambda: "holds another stream of this name" in other.log())
        with pytest.raises(tfstream.RefusedError, match="holds another stream named s"):
            send(other.ingest, 0, 1)
        producer.send_batch(samples(range(6000, 7000)))
    assert tfstream.open(other.reader, "s").read()["t"].tolist() == list(range(5000, 7000))
    assert other.metric("tfstream_first_offset") == 0
    assert files(archive / "s") == before


def test_what_a_lifecycle_rule_deletes_is_reported_through_the_daemon(serve, url, archive):
    daemon = serve(archive={"url": url}, **SMALL)
    send(daemon.ingest, 0, 2000)
    wait_until(lambda: daemon.metric("tfstream_first_offset") > 1000)
    second = tfstream.open(url, "s").shards()[1].first
    for path in (archive / "s").glob(f"{0:020d}.*"):
        path.unlink()
    assert read(daemon.reader) == list(range(second, 2000))
    with pytest.raises(tfstream.ExpiredError) as gone:
        read(daemon.reader, start=0)
    assert (gone.value.start, gone.value.stop) == (0, second)


def test_forward_restores_a_lost_host(serve, url):
    lost = serve(archive={"url": f"{url}/a"}, **SMALL)
    send(lost.ingest, 0, 1500)
    finish(lost)
    finished_in(f"{url}/a")
    lost.kill()
    shutil.rmtree(lost.root)
    new = serve(archive={"url": f"{url}/b"}, **SMALL)
    for _ in range(2):
        done = tfstream_command("forward", f"{url}/a", new.ingest, "s", "--no-follow")
        assert done.returncode == 0, done.stderr
    send(new.ingest, 1500, 1600)
    assert read(new.reader) == list(range(1600))


def test_a_copy_of_the_newest_shard_restores_a_lost_host_as_the_same_stream(serve, url, archive, tmp_path):
    archive_of(tmp_path / "lost", url, 100, 200, 300)
    (archive / "s" / f"{200:020d}.journal").unlink()  # the host was lost in mid-upload
    position = next(tfstream.Reader(url, "s", batch_size=50)).position
    (tmp_path / "new" / "s").mkdir(parents=True)
    for path in (archive / "s").glob(f"{100:020d}.*"):
        shutil.copy(path, tmp_path / "new" / "s")

    daemon = serve(root=str(tmp_path / "new"), archive={"url": url}, **SMALL)
    send(daemon.ingest, 200, 400)
    assert read(daemon.reader, start=position) == list(range(50, 400))
    wait_until(lambda: f"holds a different {200:020d}.tfindex" in daemon.log())
    for path in (archive / "s").glob(f"{200:020d}.*"):
        path.unlink()
    finish(daemon)
    finished_in(url)
    assert read(url) == list(range(400))


def test_a_finished_stream_is_restored_from_its_last_journal_and_shard(serve, url, archive, tmp_path):
    lost = serve(archive={"url": url}, **SMALL)
    send(lost.ingest, 0, 300)
    finish(lost)
    finished_in(url)
    (tmp_path / "new" / "s").mkdir(parents=True)
    for path in sorted((archive / "s").glob("0*"))[-4:]:
        shutil.copy(path, tmp_path / "new" / "s")
    assert read(serve(root=str(tmp_path / "new"), archive={"url": url}).reader, follow=True) == list(range(300))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"url": "nosuchstore://bucket"}, "cannot use nosuchstore://"),
        ({"url": "file://relative/path"}, "three slashes"),
        ({"url": "memory://x"}, "would not survive"),
    ],
)
def test_an_archive_that_cannot_work_stops_the_start(tmp_path, settings, problem):
    daemon = Daemon(tmp_path, archive=settings).start(wait=False)
    assert daemon.process.wait(120) != 0
    assert problem in daemon.log() and "Traceback" not in daemon.log()


def test_an_idle_daemon_sends_again_what_the_archive_has_lost(serve, tmp_path):
    hurried = (
        "import runpy, sys; from tfstream.daemon.archiving import uploads; uploads._SURVEY_SECONDS = 0.2\n"
        "sys.argv = sys.argv[3:]; runpy.run_module('tfstream', run_name='__main__')"
    )
    url, folder = f"file://{tmp_path}/archive", tmp_path / "archive/s"
    daemon = serve(prefix=[sys.executable, "-c", hurried], archive={"url": url}, shard={"max_bytes": "4KiB"})
    send(daemon.ingest, 0, 100)
    finish(daemon)
    finished_in(url)
    for path in (min(folder.glob("*.tfrecord")), max(folder.glob("*.journal"))):
        path.unlink()
        wait_until(path.exists, 30)
    assert read(url) == list(range(100))


# The daemon, whose archiving threads hang when they open a file of the stream `hung`.
HANGING = """
import os, runpy, sys, threading
original, flag = os.open, sys.argv[1]
def hanging(path, *arguments, **options):
    if "/root/hung/" in str(path) and "archive" in threading.current_thread().name:
        open(flag, "w").close()
        threading.Event().wait()
    return original(path, *arguments, **options)
os.open = hanging
sys.argv = sys.argv[4:]
runpy.run_module("tfstream", run_name="__main__")
"""


def test_a_stream_whose_files_hang_does_not_stop_the_archiving_of_another(tmp_path):
    prefix = [sys.executable, "-c", HANGING, str(tmp_path / "hanging")]
    settings = {"archive": {"url": f"file://{tmp_path}/archive"}, "shard": {"max_age": "100ms"}}
    with Daemon(tmp_path, prefix=prefix, **settings) as daemon:
        for stream, sign in (("hung", "hanging"), ("other", "archive/other/*.journal")):
            with tfstream.Producer(daemon.ingest, stream) as producer:
                producer.send({"n": 7})
            wait_until(lambda: list(tmp_path.glob(sign)))  # noqa: B023
    assert tfstream.open(settings["archive"]["url"], "other").read()["n"].tolist() == [7]


# The daemon, which is slow to count a sealed shard into the archive's backlog.
SLOW_TO_NOTICE = """
import runpy, sys, time
from tfstream.store.archive.upload import Upload
notice = Upload.notice
Upload.notice = lambda upload, end, **options: (time.sleep(0.3), notice(upload, end, **options))
sys.argv = sys.argv[3:]
runpy.run_module("tfstream", run_name="__main__")
"""


def test_a_stop_reports_the_shard_that_it_sealed_while_the_archive_is_down(serve, url, archive):
    archive.symlink_to(archive)  # every access fails
    daemon = serve(prefix=[sys.executable, "-c", SLOW_TO_NOTICE], archive={"url": url})
    send(daemon.ingest, 0, 10)
    wait_until(lambda: "cannot archive" in daemon.log())
    assert daemon.stop() == 0
    assert "1 sealed shards are not archived" in daemon.log()
