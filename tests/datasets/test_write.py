import gzip
import json
import os
import signal
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pandas
import pytest

from tests.datasets.judge import assert_same
from tfstream import Error, Field, RefusedError, SchemaError, StorageError, datasets, tfrecord
from tfstream.datasets import shuffle_split

NUMBERS = {"n": np.arange(100)}


def lengths(folder):
    splits = json.loads((folder / "dataset_info.json").read_text())["splits"]
    return {split["name"]: list(map(int, split["shardLengths"])) for split in splits}


def numbers(folder, split=None):
    return tfrecord.load(folder, split=split)["n"].tolist()


def test_columns_on_disk_and_samples_of_unknown_length(tmp_path):
    x = np.random.default_rng(0).random((3000, 130))
    np.save(tmp_path / "n.npy", np.arange(3000))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(700, 9), compression="lzf")
        file["name"] = np.array([b"a", b"bc"] * 1500, h5py.string_dtype("ascii"))
        ragged = file.create_dataset("ragged", (3,), h5py.vlen_dtype(np.int16))
        ragged[1] = [1, 2]
        datasets.write(tmp_path / "ragged", {"train": {"r": ragged}})
        train = {"x": file["x"], "n": np.load(tmp_path / "n.npy", mmap_mode="r"), "name": file["name"]}
        test = ({"x": x[n], "n": n, "name": b""} for n in range(5))
        written = datasets.write(tmp_path / "d", {"train": train, "test": test})
    assert [row.tolist() for row in tfrecord.load(tmp_path / "ragged")["r"]] == [[], [1, 2], []]
    assert written.splits == {"train": 3000, "test": 5}
    wanted = {"x": x, "n": np.arange(3000), "name": np.array([b"a", b"bc"] * 1500, object)}
    assert_same(tfrecord.load(tmp_path / "d", split="train"), wanted)
    assert numbers(tmp_path / "d", "test+train")[:7] == [0, 1, 2, 3, 4, 0, 1]
    with pytest.raises(RefusedError, match="has the splits train, test"):
        tfrecord.load(tmp_path / "d")


def test_shards_that_the_user_lays_out(tmp_path):
    laid_out = datasets.Shards([{"n": np.arange(3)}, ({"n": n} for n in range(3, 10))])
    datasets.write(tmp_path / "d", {"a": laid_out, "b": [[{"n": 1}], [{"n": 2}, {"n": 3}]]}, shard_samples=1)
    assert lengths(tmp_path / "d") == {"a": [3, 7], "b": [1, 2]}
    assert numbers(tmp_path / "d", "a") == list(range(10))


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_no_shard_is_over_the_bound_unless_it_holds_one_record(tmp_path, compression):
    random = np.random.default_rng(0)
    samples = [{"b": random.bytes(9000 if n == 50 else random.integers(900))} for n in range(200)]
    datasets.write(tmp_path / "d", {"train": samples}, shard_bytes=4000, format="tfrecord", compression=compression)
    shards = sorted((tmp_path / "d").glob("*.tfrecord*"))
    sizes = [path.stat().st_size for path in shards]
    assert [count for count, size in zip(lengths(tmp_path / "d")["train"], sizes, strict=True) if size > 4000] == [1]
    assert np.median(sizes) > 3000
    assert list(tfrecord.read(tmp_path / "d")) == samples
    if compression:
        assert gzip.decompress(shards[0].read_bytes())
    else:
        assert tfrecord.File(shards[0])[1] == samples[1] and shards[0].with_suffix(".tfindex").exists()


def test_a_shuffle_follows_from_its_seed_however_little_memory_there_is(tmp_path, monkeypatch):
    def order(name, seed, data):
        datasets.write(tmp_path / name, {"train": data}, shuffle=seed)
        return numbers(tmp_path / name)

    columns = {"n": np.arange(4000), "b": [bytes(n % 50) for n in range(4000)]}
    roomy = order("roomy", 0, columns)
    assert sorted(roomy) == list(range(4000)) and abs(np.corrcoef(roomy, range(4000))[0, 1]) < 0.05
    assert order("other", 1, columns) != roomy
    monkeypatch.setattr(shuffle_split, "MEMORY_BYTES", 50_000)
    assert order("tight", 0, columns) == roomy
    assert len(os.listdir(tmp_path / "tight")) == len(os.listdir(tmp_path / "roomy"))


@pytest.mark.parametrize("shuffle", [None, 0])
def test_memory_is_flat_at_ten_times_the_input(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(shuffle_split, "MEMORY_BYTES", 2 << 20)

    def peak(count):
        tracemalloc.start()
        try:
            samples = ({"x": np.zeros(8192, np.float32)} for _ in range(count))
            datasets.write(tmp_path / str(count), {"train": samples}, shuffle=shuffle)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < peak(200) + (4 << 20)  # of 64 MiB


def test_workers_keep_the_order(tmp_path):
    datasets.write(tmp_path / "d", {"train": range(300)}, transform=lambda n: {"n": n, "pid": os.getpid()}, workers=2)
    assert numbers(tmp_path / "d") == list(range(300))
    assert os.getpid() not in tfrecord.load(tmp_path / "d")["pid"][1:]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: {"n": 0.5}, SchemaError, r"split train: sample 70 \(from 70\): n: 0.5"),
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: os._exit(1), Error, "a worker process died"),
    ],
)
def test_a_failure_leaves_the_old_dataset_and_nothing_else(tmp_path, fault, error, message):
    datasets.write(tmp_path / "d", {"train": NUMBERS})
    options = {"transform": lambda n: fault() if n == 70 else {"n": -n}, "workers": 2, "shard_samples": 9}
    for folder in (tmp_path / "d", tmp_path / "new" / "1.0.0"):
        with pytest.raises(error, match=message):
            datasets.write(folder, {"train": range(99)}, overwrite=True, **options)
    assert os.listdir(tmp_path) == ["d"] and numbers(tmp_path / "d") == list(range(100))


def test_a_killed_writer_leaves_no_dataset_and_the_next_one_tidies_up(tmp_path):
    code = """
import os, sys, tfstream.datasets
def samples():
    yield from ({"b": bytes(100_000)} for _ in range(30))
    os.kill(os.getpid(), 9)
tfstream.datasets.write(sys.argv[1], {"train": samples()}, shard_samples=5)
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "d"]).returncode == -signal.SIGKILL
    (left,) = os.listdir(tmp_path)
    assert left.endswith(".incomplete")
    datasets.write(tmp_path / "d", {"train": NUMBERS})
    assert os.listdir(tmp_path) == ["d"]


def test_only_a_dataset_is_replaced_and_only_when_asked(tmp_path):
    datasets.write(tmp_path / "d", {"train": NUMBERS}, shard_samples=10)
    with pytest.raises(RefusedError, match="overwrite=True"):
        datasets.write(tmp_path / "d", {"train": [{"n": 7}]})
    datasets.write(tmp_path / "d", {"train": [{"n": 7}]}, overwrite=True)
    assert numbers(tmp_path / "d") == [7] and len(list((tmp_path / "d").glob("*.tfrecord*"))) == 1
    with pytest.raises(RefusedError, match="holds other files"):
        datasets.write(tmp_path, {"train": NUMBERS}, overwrite=True)
    with pytest.raises(StorageError, match="cannot write"):
        datasets.write(tmp_path / "d" / "features.json" / "x", {"train": NUMBERS})


@pytest.mark.parametrize(
    "field",
    [
        Field("float32", (2,), encoding="tensor"),
        Field("datetime64[s]"),
        Field("uint32", (2,), encoding="zlib"),
        Field("float32", (0, 3)),
        Field("str", (None, None)),
        Field("int64", labels=["a\nb", "c"]),
    ],
    ids=repr,
)
def test_what_tfds_could_not_read_is_refused_before_writing(tmp_path, field):
    value = np.zeros([1 if n is None else n for n in field.shape], field.dtype)
    with pytest.raises(SchemaError, match="x: TFDS could not read"):
        datasets.write(tmp_path / "a" / "d", {"train": [{"x": value}]}, schema={"x": field})
    assert not os.listdir(tmp_path)
    datasets.write(tmp_path / "d", {"train": [{"x": value}]}, schema={"x": field}, format="tfrecord")
    assert datasets.info(tmp_path / "d").schema == {"x": field}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": {"train": {"a": np.zeros(3), "b": np.zeros(4)}}}, "split train: .*a has 3, b has 4"),
        ({"splits": {"train": NUMBERS, "test": []}}, "split test has no samples"),
        ({"splits": {"train": NUMBERS, "test": {"m": [1]}}}, "split test: m: not in the schema"),
        ({"splits": NUMBERS}, "split n: expected a dict of columns"),
        ({"splits": {"../up": NUMBERS}}, "cannot name a split"),
        ({"splits": {"all": NUMBERS}}, "cannot name a split"),
        ({"name": "My Data"}, "Use 'my_data'"),
        ({"compression": "gzip"}, "TFDS could not read compressed"),
        ({"compression": "zlib", "format": "tfrecord"}, "Choose 'gzip' or None"),
        ({"format": "rlds"}, "`export` makes 'rlds'"),
        ({"shard_samples": 0}, "shard_samples must be"),
        ({"info": {"version": "1"}}, "three numbers"),
        ({"info": {"supervised_keys": ("n", "y")}}, "'y' is not one of"),
        ({"info": {"rig": object()}}, "info must be JSON"),
        ({"schema": {"n": Field("int64", labels=["a", "b"])}}, "n: 99 is not one of"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing(tmp_path, options, message):
    with pytest.raises(Error, match=message):
        datasets.write(tmp_path / "d", **{"splits": {"train": NUMBERS}, **options})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["tfds", "tfrecord"])
@pytest.mark.parametrize("compression", ["none", "NONE", ""])
def test_no_compression_is_spelled_as_for_a_file(tmp_path, format, compression):
    datasets.write(tmp_path / "d", {"train": NUMBERS}, format=format, compression=compression)
    assert len(tfrecord.load(tmp_path / "d")["n"]) == len(NUMBERS["n"])
    assert not list(tmp_path.glob("d/*.gz"))


def test_a_progress_bar(tmp_path, capsys):
    datasets.write(tmp_path / "quiet", {"train": NUMBERS})
    assert not capsys.readouterr().err
    datasets.write(tmp_path / "loud", {"train": NUMBERS}, progress=True)
    assert "100/100" in capsys.readouterr().err


def test_a_damaged_dataset_is_named(tmp_path):
    datasets.write(tmp_path / "d", {"train": NUMBERS}, shard_samples=50)
    os.remove(tmp_path / "d" / "d-train.tfrecord-00001-of-00002")
    with pytest.raises(Error, match="00001-of-00002: this shard is missing"):
        tfrecord.load(tmp_path / "d")
    (tmp_path / "d" / "dataset_info.json").write_text("{")
    with pytest.raises(Error, match=r"dataset_info\.json is not valid JSON"):
        datasets.info(tmp_path / "d")


@pytest.mark.parametrize("transform", [None, dict])
def test_a_data_frames_rows_go_by_position(tmp_path, transform):
    frame = pandas.DataFrame({"n": [10, 11, 12], "name": ["a", "b", "c"]}, index=[2, 0, 1])
    mixed = {"n": frame["n"], "name": ["a", "b", "c"]}
    datasets.write(tmp_path / "d", {"train": frame, "test": mixed}, transform=transform)
    columns = tfrecord.load(tmp_path / "d", split="all")
    assert (columns["n"].tolist(), columns["name"].tolist()) == ([10, 11, 12] * 2, ["a", "b", "c"] * 2)


def test_a_folder_that_tfds_load_would_miss_gets_a_warning(tmp_path, caplog):
    datasets.write(tmp_path / "my_set/1.0.0", {"train": NUMBERS})
    assert not caplog.text
    datasets.write(tmp_path / "MySet/1.0.0", {"train": NUMBERS})
    assert "looks for DIR/my_set/1.0.0" in caplog.text
