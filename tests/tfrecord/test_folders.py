"""Which files a folder, a glob or a list stands for, and in what order."""

import gzip
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfstream
from tests.datasets.judge import run
from tests.support import wait_until
from tests.tfrecord import wire
from tfstream import CorruptionError, RefusedError, StorageError, compat, datasets, tfrecord
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.discovery import paths

SPEC = wire.field(53, wire.field(1, b"a message that is no Example"))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def examples(path, *numbers):
    Path(path).parent.mkdir(exist_ok=True)
    return wire.save(Path(path), [wire.example(t=wire.ints(n)) for n in numbers])


def loaded(where):
    return tfrecord.load(where)["t"].ravel().tolist()


def send(producer, start, stop):
    producer.send_batch({"t": np.arange(start, stop)})
    producer.flush()


@pytest.fixture
def live():
    """A producer whose stream has 150 samples, of which the last are in the open shard."""
    with tfstream.Producer("root", "s", shard_bytes=2000) as producer:
        send(producer, 0, 150)
        wait_until(lambda: len(list(Path("root/s").glob("*.open"))) == 1)
        assert 0 < len(loaded("root/s/*.tfrecord")) < 150
        yield producer


def copy_of_stream(name):
    shutil.copytree("root/s", name)
    return next(Path(name).glob("*.open"))


def test_a_live_streams_folder_gives_all_that_is_committed(live):
    from tfstream.adapters.torch import TFRecordDataset, TFRecordMapDataset

    wanted = list(range(150))
    assert loaded("root/s") == loaded("root/s/0*") == loaded(sorted(Path("root/s").glob("0*"))) == wanted
    assert [sample["t"] for sample in tfrecord.read("root/s")] == wanted
    assert len(list(tfrecord.records("root/s"))) == 150
    halves = [compat.tfrecord_loader("root/s", shard=(part, 2)) for part in range(2)]
    assert sorted(sample["t"][0] for half in halves for sample in half) == wanted
    assert [sample["t"] for sample in TFRecordDataset("root/s", schema=True)] == wanted
    indexed = TFRecordMapDataset("root/s", schema=True)
    assert (len(indexed), indexed[149]["t"]) == (150, 149)
    assert run("convert", "root/s", "all.tfrecord").stdout == "Wrote 150 samples to all.tfrecord\n"
    assert loaded("all.tfrecord") == wanted


def test_a_stream_with_no_sealed_shard_yet():
    with tfstream.Producer("root", "s") as producer:
        send(producer, 0, 3)
        assert loaded("root/s") == [0, 1, 2]


def test_what_was_never_committed_is_not_read(live):
    shard = copy_of_stream("s")
    with open(shard, "ab") as file:
        file.write(framing.frame(wire.example(t=wire.ints(999))) + b"torn")
    assert loaded("s") == list(range(150))
    assert loaded(shard)[-1] == tfrecord.File(shard)[-1]["t"] == 149


def test_a_listing_holds_while_the_shard_grows_and_is_sealed(live):
    files = pickle.loads(pickle.dumps(paths.files_of("root/s")))
    samples = tfrecord.read("root/s")
    send(live, 150, 400)
    live.close()
    assert loaded(files) == [sample["t"] for sample in samples] == list(range(150))


def test_committed_samples_that_are_missing_are_an_error(live):
    os.truncate(copy_of_stream("cut"), 0)
    with pytest.raises(CorruptionError, match="which its journal covers"):
        loaded("cut")
    copy_of_stream("holed")
    os.remove(f"holed/{0:020d}.tfrecord")
    with pytest.raises(StorageError, match="this shard is missing"):
        loaded("holed")


def test_what_cannot_give_the_open_shard_says_so(live):
    with pytest.raises(RefusedError, match="only be read by a local path"):
        loaded(Path("root/s").absolute().as_uri())
    result = run("index", "root/s")
    assert result.exit_code == 0 and "gets its index when it is sealed" in result.stderr
    assert not list(Path("root/s").glob("*.open.*"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.tfrecord.spec", framing.frame(SPEC)),
        ("x.tfrecord.meta", framing.frame(SPEC)),
        ("x.tfrecord.yaml", b"records: 2\n"),
        ("x.tfrecord.sha1", b"da39a3ee5e6b4b0d3255bfef95601890afd80709\n"),
        ("x.tfrecord.npy", b"\x93NUMPY\1\0v\0{'descr'"),
        ("x.tfrecord.done", b""),
    ],
)
def test_a_sidecar_is_not_read_as_records(name, content):
    examples("d/x.tfrecord", 1, 2)
    Path("d", name).write_bytes(content)
    assert loaded("d") == loaded("d/x*") == loaded(["d/x.tfrecord", f"d/{name}"]) == [1, 2]
    assert run("convert", "d", "out.tfrecord").exit_code == 0
    assert loaded("out.tfrecord") == [1, 2]


def test_sidecars_of_shards_scripts_and_backups():
    examples("d/x.tfrecord-00000-of-00002", 1)
    examples("d/x.tfrecord-00001-of-00002", 2)
    examples("d/x.tfrecord-00001-of-00002.bak", 2)
    wire.save(Path("d/x.tfrecord.spec"), [SPEC])
    Path("d/make-tfrecords.py").write_text("import tensorflow\n")
    assert loaded("d") == [1, 2]
    assert list(tfrecord.records("d/x.tfrecord.spec")) == list(tfrecord.records("d/*.spec")) == [SPEC]


def test_records_under_a_longer_name_are_no_sidecar():
    examples("d/x.tfrecord", 1)
    examples("d/x.tfrecord.1", 2)
    Path("d/x.tfrecord.gz").write_bytes(gzip.compress(examples("other", 3).read_bytes()))
    examples("d/x.tfrecord.more", 4)
    assert loaded("d") == [1, 2, 3, 4]


def test_a_damaged_or_missing_file_of_a_series_is_not_passed_over():
    examples("d/part-0", 1)
    second = examples("d/part-1", 2)
    second.write_bytes(b"\xff" + second.read_bytes()[1:])
    with pytest.raises(CorruptionError, match="part-1"):
        loaded("d")
    second.unlink()
    second.symlink_to("elsewhere")
    for where in ("d", "d/part-*"):
        with pytest.raises(FileNotFoundError, match="part-1: it links to elsewhere"):
            loaded(where)


@pytest.mark.parametrize(
    "names",
    [
        ["part-2", "part-10", "part-010a"],
        ["t_0.125", "t_0.25", "t_0.5", "t_1", "t_1.5", "t_10.0"],
        ["run_1.1", "run_1.2", "run_1.10", "run_2.1"],
        ["v1.2.3", "v1.2.10", "v1.10.1"],
    ],
)
def test_natural_order(names):
    for place in random.Random(0).sample(range(len(names)), len(names)):
        examples(f"d/{names[place]}.tfrecord", place)
    assert loaded("d") == loaded("d/*") == list(range(len(names)))


def test_an_assignment_that_would_be_ignored_is_refused():
    class Tagged(tfrecord.File):
        pass

    examples("a.tfrecord", 1)
    with tfrecord.Writer("b.tfrecord") as writer, compat.TFRecordWriter("c.tfrecord") as theirs:
        for target in (tfrecord.File("a.tfrecord"), writer, theirs, datasets.Shards()):
            for name in ("path", "count", "compresion"):
                with pytest.raises(AttributeError, match=f"{name} cannot be set"):
                    setattr(target, name, 1)
    tagged = Tagged("a.tfrecord")
    tagged.tag = 7
    assert (tagged.tag, pickle.loads(pickle.dumps(tfrecord.File("a.tfrecord"))).path) == (7, "a.tfrecord")
