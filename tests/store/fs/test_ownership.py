"""What root writes into a service's root, under any umask and wherever it is killed, stays the service's."""

import itertools
import os
import stat
import sys

import pytest
from click.testing import CliRunner

import tfstream
from tests.programs import missing
from tfstream.cli import main
from tfstream.store.fs.disk import Disk
from tfstream.store.fs.lock import Lock

SERVICE = (1234, 5678)
RIGHT = {(*SERVICE, stat.S_IFDIR | 0o750), (*SERVICE, stat.S_IFREG | 0o640)}


@pytest.fixture
def umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


@pytest.fixture
def root(tmp_path, umask):
    if os.geteuid():
        missing("only root can write as another user")
    (tmp_path / "root").mkdir()
    os.chown(tmp_path / "root", *SERVICE)
    (tmp_path / "root").chmod(0o750)
    return tmp_path / "root"


def rights(paths):
    return {(status.st_uid, status.st_gid, status.st_mode) for status in map(os.lstat, paths)}


def send(root):
    with tfstream.Producer(root, "s") as producer:
        producer.send_batch({"n": [1, 2, 3]})


def test_a_producer_a_commit_a_repair_and_finish_leave_everything_to_the_service(root):
    with tfstream.Producer(root, "s") as producer:
        producer.send({"n": 0})
        producer.flush()
        assert rights(root.rglob("*")) == RIGHT
    send(root)
    with tfstream.Reader(root, "s", name="admin") as reader:
        reader.commit(next(reader).position)
    os.truncate(max(root.glob("s/*.tfrecord")), 40)
    assert CliRunner().invoke(main, ["repair", "--yes", str(root)]).output.endswith("repaired\n")
    assert CliRunner().invoke(main, ["finish", str(root), "s"]).exit_code == 0
    assert {"readers", "damaged"} < set(os.listdir(root / "s"))
    assert rights(root.rglob("*")) == RIGHT


def test_no_folder_or_lock_is_ever_seen_with_the_wrong_owner(root):
    """A kill leaves what there is between two system calls."""
    looks = itertools.count()
    seen = set()

    def look(frame, event, function):
        if event == "c_return" and function.__module__ == "posix":
            next(looks)
            seen.update(rights(path for path in root.rglob("*") if "/.new-" not in str(path)))

    sys.setprofile(look)
    try:
        Disk().make_folder(root / "s", in_stream=False)
        Lock(root / "s/lock", "it", "").release()
        Disk().make_folder(root / "s/damaged/staging")
    finally:
        sys.setprofile(None)
    assert seen == RIGHT and next(looks) > 10
    assert not list(root.rglob(".*"))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_that_is_linked_under_a_new_files_name_is_left_alone(root, tmp_path, link):
    outside = tmp_path / "outside"
    outside.write_text("mine")
    before = rights([outside])
    link(outside, root / "a.tmp")
    Disk().replace(root / "a", [b"new"])
    assert (outside.read_text(), rights([outside])) == ("mine", before)


def test_root_follows_no_link_of_the_service_to_what_is_not_the_services(root, tmp_path):
    send(root)
    outside = tmp_path / "outside"
    outside.mkdir()
    (root / "s/lock").unlink()
    for name, target in (("readers", outside), ("lock", outside / "lock")):
        (root / "s" / name).symlink_to(target)
        os.lchown(root / "s" / name, *SERVICE)
    with tfstream.Reader(root, "s", name="admin") as reader, pytest.raises(tfstream.StorageError, match="link"):
        reader.commit(next(reader).position)
    with pytest.raises(tfstream.StorageError, match="link"):
        send(root)
    assert os.listdir(outside) == []


@pytest.mark.parametrize("mode", [0o755, 0o775, 0o777, 0o1777])
def test_a_stream_in_ones_own_folder_is_as_private_as_the_umask_says(tmp_path, umask, mode):
    tmp_path.chmod(mode)
    send(tmp_path)
    assert {stat.S_IMODE(mode) for _, _, mode in rights(tmp_path.rglob("*"))} == {0o700, 0o600}
