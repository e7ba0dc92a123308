"""What may enter an archive, and what a reader makes of one that has lost objects."""

import errno
import itertools
import os
import shutil

import numpy as np
import pytest

import tfstream
from tests.store.archive.streams import archive_of, read, samples, send, upload
from tests.store.repair.test_repair import mend
from tfstream.objects import folder_backend
from tfstream.objects.bucket import Bucket
from tfstream.objects.folder_backend import FolderBackend
from tfstream.store.archive.upload import Upload
from tfstream.store.format.layout import StreamFolder
from tfstream.store.read.root_source import RootSource
from tfstream.store.repair import verify


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "archive" / "s"


@pytest.fixture
def url(folder):
    return f"file://{folder.parent}"


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_ino) for path in folder.iterdir()}


@pytest.mark.parametrize("applied", [False, True])
def test_an_upload_cut_at_any_write_shows_whole_shards_only_and_resumes(root, tmp_path, monkeypatch, applied):
    for start in (0, 20):
        send(root, start, start + 20)
    write = FolderBackend.write
    for cut in range(7):  # the claim, and three files of each shard
        url, calls = f"file://{tmp_path}/{cut}", itertools.count()

        def failing(*arguments, calls=calls, cut=cut, **options):
            due = next(calls) == cut
            if applied or not due:
                write(*arguments, **options)
            if due:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(FolderBackend, "write", failing)
            upload(root, url)
        whole = 20 * ((cut + applied - 1) // 3) if cut else 0
        assert tfstream.streams(url) == (["s"] if whole else [])
        assert not whole or read(url) == list(range(whole))
        assert not verify.verify_stream(f"{url}/s").problems
        assert read(upload(root, url)) == list(range(40))


def test_a_second_upload_writes_nothing(root, url, folder):
    archive_of(root, url, 20, 40)
    before = contents(folder)
    upload(root, url)
    assert contents(folder) == before


def test_a_claim_keeps_out_a_stream_that_began_at_the_same_time(root, url, folder):
    folder.mkdir(parents=True)
    (folder / "identity").write_text("00" * 16 + "\n")
    with pytest.raises(tfstream.StorageError, match="another stream of this name"):
        archive_of(root, url, 20)
    assert list(contents(folder)) == ["identity"]


@pytest.mark.parametrize("ends", [(40,), (30,), (30, 50), (70,)])
@pytest.mark.parametrize("deleted", [0, 20, 30])
def test_a_copied_root_that_went_its_own_way_is_refused(root, url, folder, tmp_path, ends, deleted):
    send(root, 0, 20)
    copy = shutil.copytree(root, tmp_path / "copy")
    send(root, 20, 40)
    upload(root, url)
    before = contents(folder)
    for start, stop in itertools.pairwise((20, *ends)):
        send(copy, start + 1000, stop + 1000)
    for path in (copy / "s").glob("0*"):
        if int(path.stem) < min(deleted, (20, *ends)[-2]):
            path.unlink()
    with pytest.raises(tfstream.StorageError, match="restored or copied"):
        upload(copy, url)
    assert contents(folder) == before


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def test_a_root_is_not_its_own_archive(root, tmp_path):
    send(root, 0, 20)
    (tmp_path / "link").symlink_to(root)
    for place in (root, tmp_path / "link"):
        with pytest.raises(tfstream.StorageError, match="own folder"):
            upload(root, f"file://{place}")


@pytest.mark.parametrize("first", [0, 20])
def test_a_shard_that_is_cut_short_in_the_archive_does_not_count(root, url, folder, first):
    archive_of(root, url, 20, 40)
    os.truncate(folder / f"{first:020d}.tfrecord", 100)
    with pytest.raises(tfstream.CorruptionError, match="its journal covers"):
        upload(root, url)


@pytest.mark.parametrize("ours", [True, False])
def test_the_start_of_a_shard_that_a_store_has_kept_is_completed(root, url, folder, ours):
    archive_of(root, url, 20, 40)
    (folder / f"{20:020d}.journal").unlink()
    os.truncate(path := folder / f"{20:020d}.tfrecord", 100)
    if ours:
        assert read(upload(root, url)) == list(range(40))
        return
    flip(path, 50)
    with pytest.raises(tfstream.StorageError, match="holds a different"):
        upload(root, url)
    assert path.stat().st_size == 100


def test_nothing_is_written_beneath_an_empty_mount_point(root, tmp_path, monkeypatch):
    (point := tmp_path / "far away").mkdir()
    (tmp_path / "fstab").write_text(f"/dev/sda / ext4 defaults\nfiler:/x {tmp_path}/far\\040away nfs nofail 0 0\n")
    monkeypatch.setattr(folder_backend, "_FSTAB", tmp_path / "fstab", raising=False)
    with pytest.raises(tfstream.StorageError, match=r"far away is in .*, but is not mounted"):
        archive_of(root, f"file://{point}/archive", 20)
    assert not list(point.iterdir())
    assert read(upload(root, f"file://{tmp_path}/near")) == list(range(20))


@pytest.mark.parametrize("deleted", [True, False])
def test_a_stale_handle_of_nfs_is_a_gap_only_if_the_file_is_gone(root, url, folder, monkeypatch, deleted):
    stream = tfstream.open(archive_of(root, url, 20, 40, 60), "s")
    path, fstat = folder / f"{20:020d}.tfrecord", os.fstat
    stale = [path.stat().st_ino]

    def failing(fd):
        if fstat(fd).st_ino in stale:
            stale.clear()
            if deleted:
                path.unlink()
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return fstat(fd)

    monkeypatch.setattr(os, "fstat", failing)
    if deleted:
        with pytest.raises(tfstream.ExpiredError, match="20 to 40"):
            stream.read()
    else:
        assert stream.read()["t"].tolist() == list(range(60))
    assert not stale


@pytest.mark.parametrize("left", [".journal", ".tfrecord"])
def test_nothing_is_put_beside_what_is_left_of_another_shard(root, url, folder, tmp_path, left):
    send(root, 0, 20)
    copy = shutil.copytree(root, tmp_path / "copy")
    send(root, 20, 40)
    upload(root, url)
    for path in folder.glob(f"{20:020d}.*"):
        if path.suffix != left:
            path.unlink()
    before = contents(folder)
    send(copy, 1020, 1040)
    with pytest.raises(tfstream.StorageError, match="holds a different"):
        upload(copy, url)
    assert contents(folder) == before
    assert read(url) == list(range(20))


@pytest.mark.parametrize("suffix", [".tfrecord", ".journal"])
def test_a_repaired_shard_counts_only_if_the_archive_has_its_records(root, url, folder, tmp_path, suffix):
    send(root, 0, 20)
    copy = shutil.copytree(root, tmp_path / "copy")
    for place, start in ((root, 20), (copy, 1020)):
        send(place, start, start + 20)
    upload(root, url)
    before = contents(folder)
    for place in (root, copy):
        flip(place / "s" / f"{20:020d}{suffix}", 300 if suffix == ".tfrecord" else -30)
        assert mend(place / "s")
    upload(root, url)
    with pytest.raises(tfstream.StorageError, match="restored or copied"):
        upload(copy, url)
    assert contents(folder) == before


@pytest.mark.parametrize("suffix", [".tfrecord", ".tfindex", ".journal"])
def test_damage_is_not_uploaded(root, url, suffix):
    send(root, 0, 20)
    send(root, 20, 40)
    flip(root / "s" / f"{20:020d}{suffix}", 30)
    with pytest.raises(tfstream.CorruptionError, match="tfstream repair"):
        upload(root, url)
    assert read(url) == list(range(20))


@pytest.mark.parametrize("suffixes", [[".tfrecord"], [".journal"], [".tfrecord", ".tfindex", ".journal"]])
def test_a_missing_shard_is_a_gap_until_the_host_fills_it(root, url, folder, suffixes):
    archive_of(root, url, 20, 40, 60)
    early = tfstream.open(url, "s")
    for suffix in suffixes:
        (folder / f"{20:020d}{suffix}").unlink()
    for attempt in (lambda: read(url), early.read, lambda: early.take([50, 20, 1])):
        with pytest.raises(tfstream.ExpiredError) as gone:
            attempt()
        assert (gone.value.start, gone.value.stop) == (20, 40)
    assert read(url, on_gap="skip") == [*range(20), *range(40, 60)]
    assert sorted(read(url, on_gap="skip", shuffle=0)) == [*range(20), *range(40, 60)]
    assert verify.verify_stream(f"{url}/s").problems
    upload(root, url)
    assert early.read()["t"].tolist() == list(range(60))


def test_a_damaged_object_is_named_by_its_offset(root, url, folder):
    archive_of(root, url, 20, 40)
    path = folder / f"{20:020d}.tfrecord"
    data = path.read_bytes()
    path.write_bytes(data[:-5] + b"\xff" + data[-4:])
    with pytest.raises(tfstream.CorruptionError, match="offset 39"):
        read(url)
    path.write_bytes(data[:-5])
    with pytest.raises(tfstream.CorruptionError, match="its journal covers"):
        read(url)


def test_a_replaced_archive_is_not_read_on(root, url, folder, tmp_path):
    stream = tfstream.open(archive_of(root, url, 20), "s")
    shutil.rmtree(folder)
    archive_of(tmp_path / "other", url, 20, 40)
    with pytest.raises(tfstream.StorageError, match="no longer the stream"):
        stream.read()


def test_a_field_that_joined_later_has_its_default_in_older_shards(root, url):
    send(root, 0, 20)
    with tfstream.Producer(root, "s", schema={"note": tfstream.Field("str", default="-")}) as producer:
        producer.send_batch({**samples(range(20, 23)), "note": ["a", "bb" * 50_000, ""]})
    assert tfstream.open(upload(root, url), "s").read(19)["note"].tolist() == ["-", "a", "bb" * 50_000, ""]


def test_a_copy_of_a_root_reads_as_an_archive(root):
    send(root, 0, 20)
    assert read(f"file://{root}/") == list(range(20))


def test_any_store_of_fsspec_serves(root, tmp_path):
    url = archive_of(root, f"memory://{tmp_path.name}/x", 20, 40)
    reader = tfstream.Reader(url, "s", batch_size=25, name="r")
    reader.commit(next(reader).position)
    assert read(url, start="committed", name="r") == list(range(25, 40))
    assert tfstream.tfrecord.load(f"{url}/s")["t"].tolist() == list(range(40))
    with pytest.raises(tfstream.StorageError, match="another stream"):
        archive_of(tmp_path / "other", url, 20)


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3:///x",
        "s3://key:hunter2@bucket/x",
        "s3://key:hun/ter2@bucket",
        "file://x",
        "sftp://me:hunter2@host:22/x",
        "sftp://me@work:2/hunter2@host",
        "s3://b/x?region=r&secret_access_key=hunter2",
        "memory://b?sv=1&sig=hunter2",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated_if_it_holds_a_secret(url):
    with pytest.raises(tfstream.RefusedError) as refusal:
        Bucket(url)
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize("zeroed", [False, True])
def test_of_weights_the_newest_is_uploaded_even_if_it_is_deleted_meanwhile(root, url, folder, monkeypatch, zeroed):
    for version in range(3):
        with tfstream.Publisher(root, "s", keep=9) as publisher:
            publisher.publish({"w": np.full(4, version)})
    state = RootSource(root, "s").refresh()
    copy = Upload(StreamFolder(root, "s"), Bucket(url, timeout=60))
    copy.notice(2, newest_only=True)
    write = FolderBackend.write

    def deleting(backend, url, *arguments, **options):
        for path in root.glob(f"s/{1:020d}.*") if url.endswith(".tfrecord") else ():
            if zeroed:
                path.write_bytes(bytes(path.stat().st_size))
            path.unlink()
        write(backend, url, *arguments, **options)

    monkeypatch.setattr(FolderBackend, "write", deleting)
    for end in (2, 3):
        copy.notice(end, newest_only=True)
        while copy.has_work(state):
            copy.step(state)
    assert sorted(int(path.stem) for path in folder.glob("*.journal")) == ([2] if zeroed else [1, 2])
    assert tfstream.open(url, "s").read(start=2)["w"].tolist() == [[2] * 4]


def test_a_shard_goes_without_a_column_file_that_cannot_be_made(root, url, monkeypatch):
    def fail(*arguments):
        raise tfstream.CorruptionError("a record does not decode")

    with tfstream.Producer(root, "s") as producer:
        producer.send({"x": 1})
    monkeypatch.setattr("tfstream.store.write.housekeeping.sealing.columns_of", fail)
    assert tfstream.open(upload(root, url), "s").read()["x"].tolist() == [1]
