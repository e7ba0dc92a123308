"""A restored stream is the same stream, whatever the archive lacks and wherever the restore is interrupted."""

import contextlib
import itertools
import os
import random
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.store.archive.streams import archive_of, checked, read, send, upload
from tfstream.cli import main
from tfstream.objects.bucket import Bucket
from tfstream.store.archive.restore import StreamRestore
from tfstream.store.format.layout import stream_names
from tfstream.store.fs.disk import Disk

ENDS = range(20, 121, 20)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    archive_of(folder / "lost", f"file://{folder}/archive", *ENDS)
    return folder


@pytest.fixture
def archive(original, tmp_path):
    return shutil.copytree(original / "archive", tmp_path / "archive") / "s"


@pytest.fixture
def url(archive):
    return f"file://{archive.parent}"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "new" / "root"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("0*")}


def test_the_files_are_the_same_and_a_position_beyond_them_is_refused_for_good(original, archive, url, root, tmp_path):
    lost = shutil.copytree(original / "lost", tmp_path / "lost")
    send(lost, 120, 130)
    inside, beyond = (next(tfstream.Reader(lost, "s", batch_size=size)).position for size in (120, 125))
    assert run("restore", url, root).output == "s: restored offsets 0 to 120\n"
    assert files(archive).items() < files(root / "s").items()
    assert run("restore", url, root).output == f"s: {root} has it already\n"
    for end in (120, 140):
        with pytest.raises(tfstream.StorageError):
            read(root, start=beyond)
        assert read(root, start=inside) == list(range(120, end))
        send(root, end, end + 20)


@pytest.mark.parametrize("seed", range(8))
def test_holes_become_gaps_and_uploads_go_on(archive, url, root, seed):
    chance = random.Random(seed)
    kept = []
    for first in range(0, 120, 20):
        gone = chance.choice(["", "", "*", ".tfrecord", ".tfindex"] if first < 100 else ["", ".tfrecord"])
        for path in archive.glob(f"{first:020d}{gone}") if gone else ():
            path.unlink()
        kept += range(first, first + 20) if gone in ("", ".tfindex") else []
    assert run("restore", url, root, "s").exit_code == 0
    assert run("verify", root).exit_code == 0
    send(root, 120, 130)
    upload(root, url)
    kept += range(120, 130)
    for source in (root, url):
        assert read(source, on_gap="skip") == kept
    assert set(checked([tfstream.Replay(root, "s", batch_size=500, seed=0).sample()])) <= set(kept)
    assert len(tfstream.open(root, "s").episodes()) == len(kept) // 10


def test_a_restore_that_is_interrupted_at_any_step_shows_nothing_and_goes_on(archive, url, tmp_path):
    class Crashing(Disk):
        def rename(self, old, new):
            if next(self.steps) <= 0:
                raise KeyboardInterrupt
            super().rename(old, new)

        def unlink(self, path):
            if path.suffix != ".tmp":  # a killed process leaves those
                super().unlink(path)

    for path in [*archive.glob(f"{0:020d}.*"), *archive.glob(f"{20:020d}.*"), *archive.glob(f"{80:020d}.*")]:
        path.unlink()
    rooms = []
    for steps in itertools.count():
        root, disk = tmp_path / str(steps), Crashing()
        disk.steps = itertools.count(steps, -1)
        with contextlib.suppress(KeyboardInterrupt):
            StreamRestore(Bucket(url), root, "s", disk=disk).run()
            break
        assert stream_names(root) == []
        again = StreamRestore(Bucket(url), root, "s", newest_bytes=None if steps % 2 else 0)
        rooms.append(again.room)
        again.run()
        assert read(root, on_gap="skip") == [*range(40, 80)] * (steps % 2) + [*range(100, 120)]
        assert run("verify", root).exit_code == 0 and not list(root.glob("s/*.tmp"))
    assert steps > 12 and rooms[1] > 0 == rooms[-1]


def test_damage_is_found_and_can_be_repaired_afterwards(archive, url, root):
    for name, position in ((f"{20:020d}.tfrecord", 30), (f"{60:020d}.journal", -10)):
        data = bytearray((archive / name).read_bytes())
        data[position] ^= 1
        (archive / name).write_bytes(data)
    for _ in range(2):
        refused = run("restore", url, root)
        assert refused.exit_code == 1 and f"{url}/s/{20:020d}.tfrecord, byte 0: offset 20 is damaged" in refused.output
        assert stream_names(root) == []
    assert run("restore", url, root, "--keep-damaged").output.count("DAMAGED") == 2
    assert run("repair", "--yes", root).exit_code == 0
    assert read(root, on_gap="skip") == [*range(20), *range(21, 120)]


def test_nothing_in_the_root_is_overwritten_and_the_other_streams_come(original, archive, url, root):
    for name in ("other", "older", "taken", "fine"):
        shutil.copytree(archive, archive.with_name(name))
    send(root, 0, 5, stream="other")
    (root / "older").mkdir()
    for path in archive.glob(f"{0:020d}.*"):
        shutil.copy(path, root / "older")
    (root / "taken").mkdir()
    (root / "taken/notes.txt").touch()
    before = files(root / "other"), files(root / "older")
    result = run("restore", url, root, "other", "older", "taken", "absent", "fine")
    assert result.exit_code == 1
    for said in ("has another stream", "up to offset 20", "is in the way", "no stream absent", "fine: restored"):
        assert said in result.output
    assert before == (files(root / "other"), files(root / "older")) and (root / "taken/notes.txt").exists()
    assert "there is no stream in" in run("restore", f"{url}/typo", root).output
    assert run("restore", root, url).exit_code == 2


def test_what_cannot_fit_is_refused_before_anything_is_written(url, root, monkeypatch):
    monkeypatch.setattr(Disk, "free", lambda disk, path: 12_000)
    refused = run("restore", url, root)
    assert refused.exit_code == 1 and not root.parent.exists()
    advised = refused.output.partition("--newest ")[2].partition(":")[0]
    assert run("restore", url, root, "--newest", advised).output.startswith("s: restored offsets 100 to 120")


def test_weights_come_back_with_their_newest_version(root, tmp_path):
    url = f"file://{tmp_path}/weights"
    for version in range(5):
        with tfstream.Publisher(tmp_path / "lost", "w", keep=2) as publisher:
            publisher.publish({"a": np.full(3, version)})
        if version % 2 == 0:
            upload(tmp_path / "lost", url, "w")
    assert run("restore", url, root).exit_code == 0 and run("verify", root).exit_code == 0
    with tfstream.Subscriber(root, "w") as subscriber:
        assert subscriber.wait(timeout=60)[1]["a"].tolist() == [4, 4, 4]


@pytest.mark.skipif(os.geteuid() != 0, reason="only the superuser can give files away")
def test_under_sudo_everything_belongs_to_the_owner_of_the_root(url, root):
    root.mkdir(0o750, parents=True)
    os.chown(root, 4321, 4321)
    assert run("restore", url, root).exit_code == 0
    assert {(path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 7) for path in root.rglob("*")} == {
        (4321, 4321, 0)
    }
