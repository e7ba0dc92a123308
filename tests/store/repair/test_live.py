"""Repair beside a daemon, from the archive, and on a device with sectors that cannot be read."""

import contextlib
import functools
import itertools
import shutil
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests import bad_disk
from tests.store.archive.streams import checked, read, samples, send, upload
from tests.support import Daemon, wait_until, wait_until_sealed
from tfstream.cli import main
from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.fs.lock import Lock
from tfstream.store.read.root_source import RootSource
from tfstream.store.repair.repair_stream import Repair
from tfstream.store.write import replacement
from tfstream.tfrecord.io import salvage


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def position_of(root, offset):
    """The shard that has this offset, and the middle of its record."""
    shard = next(each for each in RootSource(root, "s").shards() if each.first + each.count > offset)
    size = shard.size // shard.count
    return shard.path, (offset - shard.first) * size + size // 2


def damage(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(b"\xde\xad\xbe\xef")


def knows_the_gap(stream):
    with pytest.raises((tfstream.ExpiredError, tfstream.CorruptionError)) as error:
        stream.take([200])
    return "200 to 201 were lost" in str(error.value)


def without(end, *lost):
    return [offset for offset in range(end) if offset not in lost]


def test_producers_and_readers_go_on_through_the_repair_of_sealed_and_open_shards(serve):
    daemon = serve(shard={"max_bytes": "20kB"})
    send(daemon.ingest, 0, 1000)
    wait_until_sealed(daemon.root / "s")
    sources = (daemon.root, daemon.reader)
    streams = [tfstream.open(source, "s") for source in sources]
    replays = [tfstream.Replay(source, "s", batch_size=4000, seed=0) for source in sources]
    checked([each.sample() for each in replays] + [each.take(np.arange(1000)) for each in streams])
    for offset in (200, 999):
        damage(*position_of(daemon.root, offset))
    done, failures = threading.Event(), []

    def neighbours(stream):
        try:
            while not done.wait(0.002):
                checked([stream.take([199, 201, 205]), stream.read(201, 204)])
        except Exception as error:
            failures.append(error)

    readers = [threading.Thread(target=neighbours, args=[tfstream.open(source, "s")]) for source in sources]
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send_batch(samples([1000]))
        producer.flush()
        assert "offsets 999 to 1000 become a gap" in run("repair", "--dry-run", daemon.root).output
        for thread in readers:
            thread.start()
        result = run("repair", "--yes", daemon.root)
        done.set()
        producer.send_batch(samples(range(1001, 1100)))
    for thread in readers:
        thread.join()
    assert result.exit_code == 0 and not failures
    assert run("verify", daemon.root).exit_code == 0
    assert daemon.metric("tfstream_storage_errors_total") == 0
    for source, stream, replay in zip(sources, streams, replays, strict=True):
        assert not {200, 999} & set(checked(replay.sample() for _ in range(3)))
        wait_until(functools.partial(knows_the_gap, stream))  # a mapping is looked at eight times a second
        assert read(source, on_gap="skip") == without(1100, 200, 999)


def test_a_whole_copy_in_the_archive_loses_nothing_and_a_shard_that_it_lacks_goes_on_to_it(serve, tmp_path):
    archive = tmp_path / "archive"
    daemon = serve(archive={"url": f"file://{archive}"}, shard={"max_bytes": "20kB"})
    send(daemon.ingest, 0, 1000)
    assert run("seal", daemon.ingest, "s").exit_code == 0
    wait_until(lambda: tfstream.streams(f"file://{archive}") and tfstream.open(f"file://{archive}", "s").end == 1000)
    damage(*position_of(daemon.root, 5))
    path, position = position_of(daemon.root, 400)
    for copy in (path, archive / "s" / path.name):
        damage(copy, position)
    for each in daemon.root.glob(f"s/{position_of(daemon.root, 700)[0].stem}.*"):
        each.unlink()

    archive.rename(tmp_path / "away")
    archive.symlink_to(archive)
    refused = run("repair", "--yes", daemon.root)
    assert refused.exit_code == 1 and "--no-archive" in refused.output
    assert "offsets 5 to 6 become a gap" in run("repair", "--dry-run", "--no-archive", daemon.root).output
    archive.unlink()
    (tmp_path / "away").rename(archive)

    said = run("repair", "--yes", daemon.root).output
    assert said.count("by the archive's copy") == 2 and "the archive's copy is damaged too" in said
    assert read(daemon.reader, on_gap="skip") == without(1000, 400)

    send(daemon.ingest, 1000, 1010)
    damage(*position_of(daemon.root, 1005))
    assert run("seal", daemon.ingest, "s").exit_code == 0
    wait_until(lambda: "offset 1005 is damaged. Run: tfstream repair" in daemon.log())
    assert run("repair", "--yes", daemon.root).exit_code == 0
    assert daemon.stop() == 0
    assert read(f"file://{archive}", start=1000, on_gap="skip") == without(1010, *range(1000), 1005)


def test_the_shard_of_a_copy_that_went_its_own_way_is_no_repair(tmp_path):
    send(tmp_path / "a", 0, 10)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with tfstream.Producer(tmp_path / "b", "s") as producer:
        producer.send_batch(samples(range(510, 520)))
    upload(tmp_path / "b", url := f"file://{tmp_path}/archive")
    send(tmp_path / "a", 10, 20)
    damage(*position_of(tmp_path / "a", 15))
    (config := tmp_path / "settings.yaml").write_text(f"archive: {{url: '{url}'}}")
    assert "offsets 15 to 16 become a gap" in run("repair", "--yes", "--config", config, tmp_path / "a").output
    assert read(tmp_path / "a", on_gap="skip") == without(20, 15)


class Crash(BaseException):
    pass


class Crashing(Disk):
    def __init__(self, steps):
        self.steps = steps

    def _step(self):
        self.steps -= 1
        if self.steps < 0:
            raise Crash

    def rename(self, old, new):
        self._step()
        super().rename(old, new)

    def unlink(self, path):
        self._step()
        super().unlink(path)


def test_a_writer_that_is_killed_while_it_takes_a_repaired_shard_completes_that_at_its_start(tmp_path):
    class Writer:
        def take_ready(self):
            shutil.copytree(tmp_path / "root", tmp_path / "offered")
            shutil.rmtree(tmp_path / "root/s/.repair/ready")

    send(tmp_path / "root", 0, 20)
    damage(*position_of(tmp_path / "root", 5))
    lock = Lock(tmp_path / "root/s/lock", "the stream", "")
    with contextlib.closing(Repair(tmp_path / "root/s", writer=Writer())) as repair:
        repair.carry_out(*repair.plan())
    lock.release()
    for steps in itertools.count(1):
        root = shutil.copytree(tmp_path / "offered", tmp_path / str(steps))
        disk = Crashing(steps)
        with contextlib.suppress(Crash):
            replacement.take_ready(StreamFolder(root, "s"), disk)
        send(root, 20, 25)
        assert read(root, on_gap="skip") == without(25, 5)
        if disk.steps >= 0:
            break
    assert steps > 6


needs_a_device = pytest.mark.skipif(not bad_disk.is_possible(), reason="needs root, FUSE and loop devices")


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    with bad_disk.bad_disk(tmp_path_factory.mktemp("disk")) as made:
        yield made


@needs_a_device
def test_a_bad_sector_is_named_kills_no_daemon_and_costs_only_its_own_records(disk, tmp_path):
    root = disk.path / "live"
    with Daemon(tmp_path, root=str(root), shard={"max_bytes": "100kB"}) as daemon:
        send(daemon.ingest, 0, 7000)
        wait_until_sealed(daemon.root / "s")
        shards = tfstream.open(root, "s").shards()
        size = shards[0].size // shards[0].count
        disk.fail(shards[0].path, 51_200)
        disk.fail(shards[1].path.with_suffix(".journal"), 0)
        disk.fail(shards[2].index_path, 0)
        lost = range(51_200 // size, 51_711 // size + 1)
        with pytest.raises(tfstream.StorageError, match="Input/output error"):
            tfstream.open(daemon.reader, "s").take([lost[1]])
        said = run("verify", root).output
        assert f"byte 51200, offsets {lost.start} to {lost.stop}: 512 bytes cannot be read" in said
        assert said.count("cannot be read") == 3

        assert run("repair", "--yes", root).exit_code == 0
        send(daemon.ingest, 7000, 7010)
        assert read(daemon.reader, on_gap="skip") == without(7010, *lost)
        assert run("verify", root).exit_code == 0
        assert len(list(root.glob("s/damaged/*/*.tfrecord"))) == 2


@needs_a_device
def test_a_bad_sector_in_the_open_shard_is_damage_and_its_original_is_copied_where_links_fail(
    disk, tmp_path, monkeypatch
):
    root = disk.path / "open"
    with Daemon(tmp_path, root=str(root)) as daemon:
        send(daemon.ingest, 0, 1000)
        daemon.kill()
        path, position = position_of(root, 500)
        original = path.read_bytes()
        disk.fail(path, position)
        daemon.start()
        with pytest.raises(tfstream.CorruptionError, match=r"cannot be read\. Run: tfstream repair"):
            send(daemon.ingest, 1000, 1001)

        def no_links(*arguments, **options):
            raise PermissionError

        monkeypatch.setattr("os.link", no_links)
        assert run("repair", "--yes", root).exit_code == 0
        send(daemon.ingest, 1000, 1001)
        kept = read(daemon.reader, on_gap="skip")
    assert 500 not in kept and len(kept) > 994 and kept[-1] == 1000
    low = position // 512 * 512
    assert next(root.glob("s/damaged/*/*.open")).read_bytes() == original[:low] + bytes(512) + original[low + 512 :]


@needs_a_device
@pytest.mark.parametrize("in_memory", [1 << 30, 0])
def test_a_lone_file_is_saved_around_a_bad_sector(disk, monkeypatch, in_memory):
    monkeypatch.setattr(salvage, "_IN_MEMORY", in_memory)
    path = disk.path / f"lone{in_memory}.tfrecord"
    with tfstream.tfrecord.Writer(path) as writer:
        for n in range(1000):
            writer.write({"n": n, "pad": bytes([1]) * 100})
    disk.fail(path, 70_000)
    assert "byte 69632: 512 bytes cannot be read" in run("verify", path).output
    assert run("repair", "--yes", path).exit_code == 0
    kept = tfstream.tfrecord.load(path)["n"].tolist()
    assert 994 < len(kept) < 1000 and kept == sorted(kept) and kept[-1] == 999
