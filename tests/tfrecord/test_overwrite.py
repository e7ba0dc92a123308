"""However a write over a file ends, records are never read with the schema of other records."""

import contextlib
import errno
import os
import pickle
import shutil

import numpy as np
import pytest

from tests.tfrecord.strategies import bits
from tfstream import RefusedError, SchemaError, StorageError, tfrecord

OLD = {"x": np.ones((2, 2), np.float16)}
NEW = {"x": np.full((2, 2), 7, np.uint16)}


def write(path, data, described=True):
    """A file that is not `described` has no schema."""
    if described:
        tfrecord.write(path, data)
    else:
        with tfrecord.Writer(path) as writer:
            for row in data["x"]:
                writer.write_sequence({"x": row.tobytes()}, {})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def before_each_call(hook, links=True):
    """Runs `hook` before each rename and each sync."""

    def hooked(call):
        return lambda *arguments: (hook(), call(*arguments))

    def no_link(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "fsync"):
            patch.setattr(os, name, hooked(getattr(os, name)))
        if not links:
            patch.setattr(os, "link", no_link)
        yield


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(("was", "becomes"), [(True, True), (True, False), (False, True), (None, True)])
def test_a_failure_at_any_step_leaves_what_was_there(tmp_path, was, becomes, links):
    def fail():
        nonlocal left
        left -= 1
        if left == -1:
            raise OSError(errno.EIO, "Input/output error")

    if was is not None:
        write(tmp_path / "f.tfrecord", OLD, was)
    before = contents(tmp_path)
    for step in range(100):
        left = step
        with contextlib.suppress(StorageError), before_each_call(fail, links):
            write(tmp_path / "f.tfrecord", NEW, becomes)
            break
        assert contents(tmp_path) == before
    assert left == 0 < step
    assert set(contents(tmp_path)) == {"f.tfrecord", "f.tfindex", *["f.schema.json"] * becomes}


@pytest.mark.parametrize(("was", "becomes"), [(True, True), (True, False), (False, True)])
def test_a_kill_at_any_step_leaves_the_old_the_new_or_an_error(tmp_path, was, becomes):
    path, states = tmp_path / "live" / "f.tfrecord", []
    path.parent.mkdir()
    write(path, OLD, was)
    old = bits(tfrecord.load(path))
    with before_each_call(lambda: states.append(shutil.copytree(path.parent, tmp_path / str(len(states))))):
        write(path, NEW, becomes)
    for state in states:
        try:
            assert bits(tfrecord.load(state)) in (old, bits(tfrecord.load(path)))
        except SchemaError as error:
            assert "Write the file again" in str(error)
            write(state / path.name, NEW)
            assert bits(tfrecord.load(state)) == bits(NEW)


def test_a_file_that_keeps_its_schema_can_be_loaded_at_every_step(tmp_path):
    write(tmp_path / "f", OLD)
    with before_each_call(lambda: tfrecord.load(tmp_path)):
        write(tmp_path / "f", {"x": OLD["x"] * 2})


@pytest.mark.parametrize("through", ["f", "link"])
def test_an_index_describes_the_records_beside_it_at_every_step(tmp_path, through):
    def check():
        if (tmp_path / "f.tfindex").exists():
            seen.add(((tmp_path / "f").read_bytes(), (tmp_path / "f.tfindex").read_text()))

    seen = set()
    tfrecord.write(tmp_path / "f", [{"x": b"a"}, {"x": b"bbb"}])
    (tmp_path / "link").symlink_to("f")
    with before_each_call(check):
        tfrecord.write(tmp_path / through, [{"x": b"bbb"}, {"x": b"a"}])
    assert len(seen) == len({records for records, _ in seen}) == len({index for _, index in seen}) == 2
    assert tfrecord.File(tmp_path / "f")[1] == {"x": b"a"}


def test_a_write_through_a_link_replaces_the_schema_of_its_target(tmp_path):
    write(tmp_path / "f", OLD)
    (tmp_path / "link").symlink_to("f")
    write(tmp_path / "link", NEW)
    assert bits(tfrecord.load(tmp_path / "f")) == bits(tfrecord.load(tmp_path / "link")) == bits(NEW)


def test_a_schema_that_is_shared_by_a_link_stays_with_the_other_file(tmp_path):
    write(tmp_path / "f", OLD)
    (tmp_path / "g.schema.json").symlink_to("f.schema.json")
    write(tmp_path / "g", NEW)
    assert bits([tfrecord.load(tmp_path / "f"), tfrecord.load(tmp_path / "g")]) == bits([OLD, NEW])


@pytest.mark.parametrize(("first", "second"), [("f", "f.tfrecord"), ("f.tfrecord", "f")])
def test_two_files_cannot_have_one_schema_file(tmp_path, first, second):
    write(tmp_path / first, OLD)
    with pytest.raises(RefusedError, match="would share"):
        write(tmp_path / second, NEW)
    assert bits(tfrecord.load(tmp_path)) == bits(OLD)


@pytest.mark.parametrize(("was", "becomes"), [(True, True), (True, False), (False, True)])
def test_a_reader_refuses_a_file_that_got_another_schema_before_it_was_opened(tmp_path, was, becomes):
    path = tmp_path / "f.tfrecord"
    write(path, OLD)
    if not was:
        (tmp_path / "f.schema.json").unlink()
    samples = tfrecord.read(path)
    with tfrecord.File(path) as file:
        first, saved = bits(file[0]), pickle.dumps(file)
        write(path, NEW)
        if not becomes:
            (tmp_path / "f.schema.json").unlink()
        assert bits(file[0]) == first
    for late in (lambda: next(samples), lambda: pickle.loads(saved)):
        with pytest.raises(SchemaError, match="has changed since this reader was made"):
            late()


def test_a_reader_takes_new_records_of_the_same_schema(tmp_path):
    write(tmp_path / "f", OLD)
    samples = tfrecord.read(tmp_path / "f")
    write(tmp_path / "f", {"x": OLD["x"] * 2})
    assert next(samples)["x"].tolist() == [2, 2]
