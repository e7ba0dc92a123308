"""What `write` is given, the readers return."""

import collections
import gc
import io
import logging
import os
import pickle
import resource
import signal
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.tfrecord.strategies import bits, columns_of, datasets
from tfstream import Field, RefusedError, SchemaError, StorageError, compat, tfrecord
from tfstream.schema import json_form
from tfstream.schema.encodings import deflate
from tfstream.schema.schema import Schema
from tfstream.tfrecord import writer
from tfstream.tfrecord.codec import framing


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


def names(folder):
    return sorted(os.listdir(folder))


def numbers(paths, **options):
    return [int(np.ravel(sample["t"])[0]) for sample in tfrecord.read(paths, **options)]


@settings(max_examples=40)
@given(datasets(), st.sampled_from([None, "gzip", "zlib"]), st.booleans())
def test_round_trip(tmp_path_factory, dataset, compression, as_columns):
    (schema, samples), path = dataset, tmp_path_factory.mktemp("trip") / "a"
    columns = columns_of(schema, samples)
    count = tfrecord.write(
        path, columns if as_columns else iter(samples), schema=schema.nested(), compression=compression
    )
    assert count == len(samples)
    assert bits(tfrecord.load(path)) == bits(columns)
    assert bits(list(tfrecord.read(path))) == bits(samples)
    with tfrecord.File(path) as file:
        assert (len(file), file.schema) == (count, schema.nested())
        assert bits([file[-1], list(file), file[::-2]]) == bits(
            [samples[-1], samples, columns_of(schema, samples[::-2])]
        )


def test_columns_need_no_schema(path):
    rng = np.random.default_rng(0)
    columns = {
        "X": rng.random((3, 2, 1, 4)),
        "arm": {"q": np.arange(3, dtype="u2"), "pair": (np.ones(3, bool), np.ones((3, 0, 3), "c8")), "none": {}},
        "cam/left": np.array(["2020", "NaT", "1969"], "M8[s]"),
        "name": np.array(["é\0", "", "c"], object),
    }
    ragged = [np.arange(n, dtype="i4") for n in (2, 0, 5)]
    tfrecord.write(path, {**columns, "ids": ragged})
    loaded = tfrecord.load(path)
    assert bits(list(loaded.pop("ids"))) == bits(ragged)
    assert bits(loaded) == bits(columns)
    assert names(path.parent) == ["data.schema.json", "data.tfindex", "data.tfrecord"]


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_files_with_no_records(path, compression):
    tfrecord.write(path, {"x": np.ones((0, 3))}, compression=compression)
    assert bits(tfrecord.load(path)) == bits(tfrecord.File(path)[:]) == bits({"x": np.ones((0, 3))})
    tfrecord.write(path, [], compression=compression)
    assert (tfrecord.load(path), len(tfrecord.File(path)), list(tfrecord.records(path))) == ({}, 0, [])


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_memory_does_not_grow_with_the_file(tmp_path, path, compression):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (8000, 1024))
    tracemalloc.start()
    try:
        tfrecord.write(path, {"x": mapped}, compression=compression)
        count = sum(1 for _ in tfrecord.read(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 8000
    assert peak < mapped.nbytes / 4


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_records_larger_than_a_block(path, compression):
    values = [b"a", np.random.default_rng(0).bytes(9 << 20), b"", bytes(3 << 20)]
    tfrecord.write(path, ({"x": value} for value in values), compression=compression)
    assert tfrecord.load(path)["x"].tolist() == tfrecord.File(path)[:]["x"].tolist() == values


def test_the_standard_zlib_serves_where_there_is_no_faster_one(path, monkeypatch):
    monkeypatch.setattr(deflate, "library", lambda: zlib)
    tfrecord.write(path, {"t": np.arange(50_000)}, compression="gzip")
    assert tfrecord.load(path)["t"].tolist() == list(range(50_000))


@pytest.mark.parametrize("data", [{"t": np.arange(7)}, [{"t": 1}] * 7])
def test_progress(path, capsys, data):
    tfrecord.write(path, data, progress=True)
    assert "7/7" in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file(path):
    def samples():
        yield from ({"t": 1, "x": bytes(1 << 20)} for _ in range(3))
        raise KeyboardInterrupt

    tfrecord.write(path, {"t": [5]})
    before = {name: (path.parent / name).read_bytes() for name in names(path.parent)}
    with pytest.raises(KeyboardInterrupt):
        tfrecord.write(path, samples())
    with pytest.raises(SchemaError, match=r"sample 1: t: 0\.5 does not fit int64"):
        tfrecord.write(path, [{"t": 1}, {"t": 0.5}])
    with pytest.raises(SchemaError, match="a has 2, b has 1"):
        tfrecord.write(path, {"a": [1, 2], "b": [1]})
    assert {name: (path.parent / name).read_bytes() for name in names(path.parent)} == before


def test_a_disk_that_takes_no_more_breaks_the_writer_and_leaves_nothing(path):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    out = tfrecord.Writer(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limit[1]))
    try:
        with pytest.raises(StorageError, match=r"cannot write .*data\.tfrecord"):
            out.write_batch({"x": np.zeros((1000, 1000))})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    with pytest.raises(RefusedError, match="earlier error"):
        out.close()
    assert names(path.parent) == []


@pytest.mark.parametrize("held", [0, 1 << 30])
def test_a_refused_sample_or_batch_leaves_no_trace(path, monkeypatch, held):
    monkeypatch.setattr(writer, "_HELD_BYTES", held)
    with tfrecord.Writer(path, schema={"t": Field("int16")}) as out:
        with pytest.raises(SchemaError):
            out.write({"t": "one", "other": 1})
        out.write({"t": 1})
        with pytest.raises(SchemaError, match="32768 does not fit"):
            out.write_batch({"t": np.arange(40_000)})
        out.write_batch({"t": np.arange(2, 20_000)})
        out.write({"t": 20_000})
        assert not path.exists()
    assert (out.count, numbers(path)) == (20_000, list(range(1, 20_001)))
    with pytest.raises(RefusedError, match="closed"):
        out.write({"t": 1})


def test_payloads_and_samples_keep_their_order_and_are_copied(path):
    buffer, array = bytearray(b"ab"), np.zeros(2)
    with tfrecord.Writer(path) as out:
        out.write_record(buffer)
        out.write({"x": array})
        out.write_record(b"")
        buffer[0], array[0] = 0, 1
        with pytest.raises(SchemaError, match="bytes, got str"):
            out.write_record("text")
    file = tfrecord.File(path)
    assert (file.record(0), file[1]["x"].tolist(), file.record(2)) == (b"ab", [0, 0], b"")


def test_a_writer_that_is_never_closed_says_so(path, caplog):
    tfrecord.Writer(path).write({"t": 1})
    with caplog.at_level(logging.WARNING):
        gc.collect()
    assert "never closed" in caplog.text
    assert names(path.parent) == []


def test_a_forked_child_leaves_the_writer_alone(path):
    code = """
import os, sys
from tfstream import tfrecord
out = tfrecord.Writer(sys.argv[1])
out.write({"t": 4})
if not os.fork():
    sys.exit()
os.wait()
out.close()
"""
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert numbers(path) == [4]


def test_where_a_file_cannot_be(tmp_path):
    with pytest.raises(StorageError, match=r"nowhere/a: No such file"):
        tfrecord.write(tmp_path / "nowhere" / "a", [])
    os.mkfifo(tmp_path / "pipe")
    for target in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(RefusedError, match="not a regular file"):
            tfrecord.write(target, [])
    with pytest.raises(RefusedError, match="written to a disk"):
        tfrecord.write("s3://bucket.invalid/a", [])
    with pytest.raises(ValueError, match="Choose 'gzip'"):
        tfrecord.write(tmp_path / "a", [], compression="lz4")
    assert names(tmp_path) == ["pipe"]


def test_paths_globs_folders_and_lists(tmp_path):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    for number in (10, 2, 1):
        tfrecord.write(folder / f"part-{number}", {"t": [number]}, compression="gzip" if number == 2 else None)
    (folder / "README").write_text("These are our files.")
    assert (
        numbers(folder) == numbers(str(tmp_path / "run*" / "part-*")) == numbers(f"{tmp_path}/**/part-*") == [1, 2, 10]
    )
    assert numbers([folder / "part-10", str(folder / "part-2")]) == [10, 2]
    for missing in (tmp_path, tmp_path / "a.tfrecord", tmp_path / "*.tfrecord"):
        with pytest.raises(FileNotFoundError, match=r"no (such |TFRecord )?file"):
            tfrecord.read(missing)


def test_shards_are_read_with_the_newest_journals_schema(tmp_path):
    newest = Schema.of({"t": Field("int32"), "gain": Field("float64", default=0.5)})
    for first, schema, sample in ((0, newest.prefix(1), {"t": 0}), (1, newest, {"t": 1, "gain": 2})):
        tfrecord.write(tmp_path / f"{first:020}.tfrecord", [sample], schema=schema)
        (tmp_path / f"{first:020}.schema.json").unlink()
        journal = framing.frame(json_form.dumps(schema).encode()) + framing.frame(b"commits")
        (tmp_path / f"{first:020}.journal").write_bytes(journal)
    (tmp_path / f"{2:020}.open").write_bytes(framing.frame(b"not committed"))
    assert bits(tfrecord.load(tmp_path)) == bits({"t": np.array([0, 1], "i4"), "gain": np.array([0.5, 2])})


def test_files_whose_schemas_disagree(tmp_path):
    tfrecord.write(tmp_path / "a", {"x": np.ones((1, 2), "f4")})
    tfrecord.write(tmp_path / "b", {"x": np.ones((1, 3), "f4")})
    assert [sample["x"].shape for sample in tfrecord.read(tmp_path)] == [(2,), (3,)]
    with pytest.raises(SchemaError, match=r"/a and .*/b have different schemas: see x"):
        tfrecord.load(tmp_path)
    assert [len(x) for x in tfrecord.load(tmp_path, {"x": Field("float32", [None])})["x"]] == [2, 3]


def test_a_schema_is_not_lent_to_a_file_that_has_none(tmp_path):
    tfrecord.write(tmp_path / "a", {"x": [0]})
    tfrecord.write(tmp_path / "b", {"x": [1], "y": [2]})
    (tmp_path / "b.schema.json").unlink()
    with pytest.raises(SchemaError, match=r"/a has a schema, and .*/b has none.*copy the schema to .*/b\.schema\.json"):
        tfrecord.load(tmp_path)
    assert [list(sample) for sample in tfrecord.read(tmp_path)] == [["x"], ["x", "y"]]
    assert tfrecord.load(tmp_path, {"y": Field("int64", default=-1)})["y"].tolist() == [-1, 2]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_file_with_no_records_needs_no_schema(tmp_path, compression):
    tfrecord.write(tmp_path / "a", {"x": [7]})
    tfrecord.write(tmp_path / "b", [], compression=compression)
    assert tfrecord.load([tmp_path / "a", tmp_path / "b"])["x"].tolist() == [7]


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("indexed", [True, False])
def test_random_access(path, compression, indexed):
    tfrecord.write(path, {"t": np.arange(1000), "s": ["x" * (n % 9) for n in range(1000)]}, compression=compression)
    if not indexed:
        path.with_suffix(".tfindex").unlink()
    file = pickle.loads(pickle.dumps(tfrecord.File(path)))
    assert (len(file), file[np.int64(10)], file[-1]["t"]) == (1000, {"t": 10, "s": "x"}, 999)
    assert file[[5, -1, 5]]["t"].tolist() == [5, 999, 5]
    assert file[990:2000]["t"].tolist() == list(range(990, 1000))
    assert [sample["t"] for sample in file.__getitems__([3, 1])] == [3, 1]
    assert [sample["t"] for sample in file] == list(range(1000))
    for outside in (1000, -1001, [0, 1000]):
        with pytest.raises(IndexError):
            file[outside]
    with pytest.raises(TypeError):
        file[[True, False]]


def test_a_list_from_a_glob_may_hold_indexes_and_schemas_but_not_nothing(path):
    tfrecord.write(path, {"n": [1, 2]})
    assert tfrecord.load(path.parent.glob("data*"))["n"].tolist() == [1, 2]
    with pytest.raises(FileNotFoundError, match="list of paths is empty"):
        tfrecord.read(path.parent.glob("dtaa*"))
    with path.open("rb") as file, pytest.raises(RefusedError, match="open file"):
        tfrecord.load(file)


def test_tables_deques_and_map_style_datasets(path):
    class Squares:
        def __len__(self):
            return 3

        def __getitem__(self, number):
            return {"n": number**2}

    table = np.array([(0,), (1,), (4,)], [("n", "i8")])
    for data in (Squares(), table, {"n": collections.deque([0, 1, 4])}):
        assert tfrecord.write(path, data) == 3
        assert tfrecord.load(path)["n"].tolist() == [0, 1, 4]


@pytest.mark.parametrize(("column", "said"), [((1, 2), "A tuple is a group"), ([1, None], "None among numbers")])
def test_a_column_that_is_refused_says_why(path, column, said):
    with pytest.raises(SchemaError, match=said):
        tfrecord.write(path, {"n": column})


@pytest.mark.parametrize(
    "call",
    [
        lambda path: tfrecord.write(path, [], compression="lz4"),
        lambda path: tfrecord.write(path.parent, []),
        lambda path: tfrecord.write("s3://bucket.invalid/a", []),
        lambda path: tfrecord.load(path, split="train"),
        lambda path: tfrecord.load(path.parent / "dataset", split="c"),
        lambda path: tfrecord.load(path.parent / "dataset"),
        lambda path: tfrecord.load(io.BytesIO()),
        lambda path: tfrecord.File(path.parent),
        lambda path: compat.tfrecord_loader(path, [path, path]),
        lambda path: compat.multi_tfrecord_loader("{}", None, {path: -1}),
        lambda path: compat.multi_tfrecord_loader("{name}", None, {path: 1}),
    ],
)
def test_a_bad_argument_is_both_refused_and_a_value_error(path, call):
    tfrecord.write(path, {"t": [1]})
    tfstream.datasets.write(path.parent / "dataset", {"a": {"t": [1]}, "b": {"t": [2]}})
    with pytest.raises(RefusedError) as raised:
        call(path)
    assert isinstance(raised.value, ValueError)
