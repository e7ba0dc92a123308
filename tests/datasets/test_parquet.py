"""`to_arrow` and the format "parquet", as DuckDB, Polars, pandas and Hugging Face `datasets` read them."""

import json
import os
import pickle
import shlex

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import tfstream
from tests import lerobot_judge
from tests.adapters import zoo
from tests.cli.test_convert import convert
from tests.cli.test_other_formats import run as command
from tests.datasets.judge import run
from tests.datasets.test_export import send, steps
from tests.support import Daemon, blocks_of, run_page
from tfstream import Field, Reader, RefusedError, datasets
from tfstream.schema import tree
from tfstream.schema.batch import Batch

SCHEMA = {
    **zoo.SCHEMA,
    "label": Field("int64", labels=["a", "b"], doc="A class"),
    "times": {"s": Field("M8[s]", 2), "day": Field("M8[D]"), "hours": Field("m8[h]"), "span": Field("m8[us]", [None])},
    "nothing": {},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The stream `s` has every kind of field, and its export is in the folder `out`."""
    root = tmp_path_factory.mktemp("root")
    with tfstream.Producer(root, "s", schema=SCHEMA) as producer:
        for n, sample in enumerate(zoo.samples(zoo.SCHEMA, 6)):
            times = {"s": np.array([n, -n], "M8[s]"), "day": np.datetime64(n, "D"), "hours": np.timedelta64(n, "h")}
            producer.send({**sample, "label": n % 2, "times": {**times, "span": np.arange(n).astype("m8[us]")}})
    datasets.export(root, "s", root / "out", format="parquet", shard_samples=4)
    return root


def plain(value):
    """Any library's value as Python's lists, numbers and strings."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "c":
            value = np.stack([value.real, value.imag], -1)
        value = value.astype(np.float32) if value.dtype.name.startswith(("bfloat", "float8")) else value
        value = value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def expected_of(root, pictures):
    """The text of each column's values. Times are left out, since each library has its own classes for them."""
    stream = tfstream.open(root, "s")
    batch = stream.read()
    fields = dict(tree.leaves(stream.schema))
    columns = {
        tree.key_of(path): column
        for path, column in tree.leaves(batch)
        if len(column) and fields[path].dtype.kind not in "mM"
        if pictures or fields[path].encoding not in ("png", "jpeg") or path == ("height",)
    }
    return {key: repr(plain(column)) for key, column in {**columns, "offset": batch.offsets}.items()}


@pytest.mark.parametrize("library", ["duckdb", "polars", "pandas"])
@pytest.mark.parametrize("source", ["batch", "reader", "parquet"])
def test_libraries_read_equal_values(root, library, source):
    stream = tfstream.open(root, "s")
    table = stream.read().to_arrow() if source == "batch" else stream.to_arrow()
    files = str(root / "out/*.parquet")
    if library == "duckdb":
        rows = duckdb.read_parquet(files) if source == "parquet" else duckdb.from_arrow(table)
        found = dict(zip(rows.columns, zip(*rows.fetchall(), strict=True), strict=True))
    elif library == "polars":
        found = (pl.read_parquet(files) if source == "parquet" else pl.DataFrame(table)).to_dict(as_series=False)
    else:
        frame = pd.read_parquet(root / "out") if source == "parquet" else pa.table(table).to_pandas()
        found = {key: frame[key].to_numpy() for key in frame}
    expected = expected_of(root, pictures=source != "parquet")
    assert {key: repr(plain(found[key])) for key in expected} == expected
    assert [np.datetime64(day, "D") for day in found["times/day"]] == list(np.arange(6).astype("M8[D]"))


HUGGING_FACE = """
import json, sys, datasets, numpy, pyarrow
loaded = datasets.load_dataset(sys.argv[1])["train"]
assert loaded.features["label"].names == ["a", "b"]
found = []
for dataset in (loaded, datasets.Dataset(pyarrow.ipc.open_stream("table.arrow").read_all())):
    columns = dataset.remove_columns("when")[:]
    for key, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            columns[key] = [numpy.asarray(image).tolist() for image in columns[key]]
    found.append({key: repr(column) for key, column in columns.items()})
print(json.dumps(found))
"""


def test_hugging_face_reads_equal_values_and_shows_images(root, tmp_path):
    table = tfstream.open(root, "s").to_arrow().read_all()
    with pa.ipc.new_stream(tmp_path / "table.arrow", table.schema) as file:
        file.write(table)
    expected = expected_of(root, pictures=True)
    for found in json.loads(lerobot_judge.run(HUGGING_FACE, root / "out", folder=tmp_path)):
        assert {key: found[key] for key in expected} == expected


def test_parquet_converts_back(root, tmp_path):
    convert(f"{root}/out {tmp_path} --stream back")
    stream, back = tfstream.open(root, "s"), tfstream.open(tmp_path, "back")
    assert back.schema == stream.schema
    for (path, column), (_, found) in zip(tree.leaves(stream.read()), tree.leaves(back.read()), strict=True):
        assert repr(plain(found)) == repr(plain(column)), path
    assert datasets.info(root / "out").schema == stream.schema


def test_types_do_not_depend_on_values(root):
    stream = tfstream.open(root, "s")
    batches = [stream.read(0, 0), stream.take([0]), stream.read().copy(), next(Reader(root, "s", batch_size=2))]
    types = stream.to_arrow().schema
    assert all(batch.to_arrow().schema == types for batch in batches)
    assert types.field("rows").type == pa.large_list(pa.list_(pa.float32(), 3))
    for empty in (stream.to_arrow(4, 2), stream.to_arrow(99), stream.to_arrow(where="label > 5")):
        assert empty.read_all() == types.empty_table()
    assert b"Schema" not in pickle.dumps(stream.read())


def test_windows_episodes_and_weights(tmp_path):
    columns = steps([3, 2], name=lambda c: c["t"].astype(str), hits=lambda c: [np.ones(n) for n in c["step"]])
    send(tmp_path, columns, schema={"hits": Field("float64", [None])})
    for options in ({"window": 2, "pad": True}, {"window": {"t": [0, 1]}, "pad": True}, {"window": "episode"}):
        batch = next(Reader(tmp_path, "s", batch_size=2, **options))
        table = batch.to_arrow()
        assert all(table[key].to_pylist() == plain(column) for key, column in batch.items())
        masks = batch.mask if isinstance(batch.mask, dict) else {"": batch.mask} if options.get("pad") else {}
        assert [table[f"window_mask/{key}".strip("/")].to_pylist() for key in masks] == plain(list(masks.values()))
    with tfstream.Replay(tmp_path, "s", batch_size=3) as replay:
        batch = next(replay)
    assert batch.to_arrow()["weight"].to_pylist() == batch.weights.tolist()


def test_a_batch_that_was_changed_or_rebuilt(root):
    batch = tfstream.open(root, "s").read(fields=["rows", "str"])
    batch["rows"] = np.fromiter((value[:, :2] for value in batch["rows"]), object)
    batch["str"] = np.ones((6, 2))
    assert batch.to_arrow().to_pydict() == {"offset": [*range(6)], **{key: plain(batch[key]) for key in batch}}
    assert Batch(a=["x"]).to_arrow().to_pydict() == {"a": ["x"]}
    with pytest.raises(tfstream.SchemaError, match="one length"):
        Batch(a=[1], b=[1, 2]).to_arrow()


def test_a_field_named_offset_keeps_its_name(tmp_path):
    stream = tfstream.open(send(tmp_path, {"offset": [7, 8]}), "s")
    datasets.export(tmp_path, "s", tmp_path / "out", format="parquet")
    for table in (stream.read().to_arrow(), stream.to_arrow().read_all(), pq.read_table(tmp_path / "out")):
        assert table.to_pydict() == {"offset": [7, 8], "offset_": [0, 1]}


def test_a_reader_is_fixed_when_it_is_made_and_never_seems_empty(tmp_path):
    stream = tfstream.open(send(tmp_path, steps([2, 2])), "s")
    stream.annotate(1, good=True)
    reader = stream.to_arrow(where="episode.good")
    stream.annotate(0, good=True)
    send(tmp_path, steps([1], 5, late=lambda c: c["t"]), schema={"late": Field("int64", default=0)})
    for _ in range(2):
        frame = pl.DataFrame(reader)
        assert frame["t"].to_list() == [1000, 1001] and "late" not in frame
    assert len(reader.read_all()) == 2
    with pytest.raises(RefusedError, match="to_arrow again"):
        reader.read_all()
    assert pyarrow.dataset.Scanner.from_batches(stream.to_arrow()).to_table() == stream.read().to_arrow()
    with pytest.raises(tfstream.Error, match="nowhere"):
        stream.to_arrow(where="nowhere > 1")


def test_duckdb_joins_two_readers_of_one_stream_at_a_daemon(tmp_path):
    with Daemon(tmp_path) as daemon:
        with tfstream.Producer(daemon.ingest, "s") as producer:
            producer.send_batch({"t": np.arange(5000), "x": np.ones((5000, 100))})
        with tfstream.open(daemon.reader, "s") as stream:
            sql = duckdb.connect()
            sql.register("a", stream.to_arrow(10))
            sql.register("b", stream.to_arrow(fields="t", where="t < 4000"))
            assert sql.sql("SELECT count(*), sum(x[1]) FROM a JOIN b USING (t)").fetchall() == [(3990, 3990)]


def test_a_gap_raises_each_time_unless_it_is_skipped(tmp_path):
    stream = tfstream.open(send(tmp_path, {"t": np.arange(1000)}), "s")
    second = stream.shards()[1]
    os.remove(second.path)
    run("repair", "--yes", tmp_path)
    reader = stream.to_arrow()
    for _ in range(2):
        with pytest.raises(tfstream.ExpiredError):
            reader.read_all()
    table = stream.to_arrow(on_gap="skip").read_all()
    assert len(table) == 1000 - second.count and table["t"] == table["offset"]
    assert datasets.export(tmp_path, "s", tmp_path / "out", format="parquet").lost == second.count
    assert pq.read_table(tmp_path / "out").to_pydict() == table.to_pydict()


def test_an_export_selects_as_the_other_formats_do(tmp_path):
    send(tmp_path, steps([3] * 20))
    send(tmp_path, steps([3] * 5, 20, late=lambda c: c["t"]), "other", schema={"late": Field("int64", default=-1)})
    tfstream.open(tmp_path, "s").annotate(1, good=True)
    options = {"where": "step > 0", "exclude": [2], "splits": {"train": 0.7, "held": 0.3}, "overwrite": True}
    theirs = datasets.export(tmp_path, ["s", "other"], tmp_path / "out", format="tfrecord", **options)
    expected = {split: tfstream.tfrecord.load(tmp_path / "out", split=split) for split in theirs.splits}
    for _ in range(2):  # the first replaces another format, and the second its own
        ours = datasets.export(tmp_path, ["s", "other"], tmp_path / "out", format="parquet", shard_bytes=500, **options)
    assert ours == theirs and ours.annotations == {1: {"good": True}}
    for split, columns in expected.items():
        tables = list(map(pq.read_table, sorted((tmp_path / "out").glob(f"{split}-*-of-*.parquet"))))
        found = pa.concat_tables(tables).to_pydict()
        assert len(tables) > 1 and all(found[key] == column.tolist() for key, column in columns.items())
        assert found["stream"] == [int(episode >= 20) for episode in found["episode_id"]]
    assert convert(f"{tmp_path}/out {tmp_path}/back")["splits"] == ours.splits
    assert convert(f"{tmp_path}/out {tmp_path} --stream again --split all")["splits"] == {"train": 48}
    assert [episode.id for episode in tfstream.open(tmp_path, "again").episodes("episode.good")] == [1]
    with pytest.raises(RefusedError, match="fps is for format='lerobot'"):
        datasets.export(tmp_path, "s", tmp_path / "new", format="parquet", fps=3)
    with pytest.raises(RefusedError, match="gets none"):
        datasets.export(tmp_path, "s", tmp_path / "new", format="parquet", stop=1, splits={"a": 0.5, "b": 0.5})
    assert not (tmp_path / "new").exists()


def test_video_becomes_frames_and_pictures(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), np.uint8)
    send(tmp_path, steps([5], camera=lambda _: frames), schema={"camera": Field("uint8", (16, 16, 3), encoding="h264")})
    stream = tfstream.open(tmp_path, "s")
    expected = stream.read(2)["camera"].tolist()
    assert stream.to_arrow(2).read_all()["camera"].to_pylist() == expected
    datasets.export(tmp_path, "s", tmp_path / "out", format="parquet", start=2)
    convert(f"{tmp_path}/out {tmp_path} --stream back")
    assert tfstream.open(tmp_path, "back").read()["camera"].tolist() == expected


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/arrow.md")
    for line in "".join(blocks_of("docs/arrow.md", "sh")).splitlines():
        result = run(*shlex.split(line)[1:])
        assert result.exit_code == 0, (line, result.output)


def test_annotations_that_json_has_no_number_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = [0.5] * 101 + [np.nan, -np.inf, None]
    with tfstream.Producer("root", "s") as producer:
        for episode in range(len(scores)):
            producer.send({"episode_id": episode, "step": 0, "is_last": True})
    with tfstream.open("root", "s") as stream:
        for episode, score in enumerate(scores[:-1]):
            stream.annotate(episode, score=score)
    datasets.export("root", "s", "out", format="parquet")
    path = "out/_annotations.jsonl"
    for column in (
        pl.read_ndjson(path, infer_schema_length=None)["annotations"],
        pd.read_json(path, lines=True)["annotations"],
        [row[0] for row in duckdb.sql(f"SELECT annotations FROM '{path}'").fetchall()],
    ):
        assert [values["score"] for values in column] == [0.5] * 101 + [None] * 2
    convert("out root --stream back")
    assert repr([each.annotations.get("score") for each in tfstream.open("root", "back").episodes()]) == repr(scores)


def test_the_commands_say_which_format_is_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tfstream.Producer("root", "s") as producer:
        producer.send({"x": 1, "t": np.datetime64("2030-01-01", "ms")})
    for line, said in {
        "export root s out.parquet": "give --format parquet",
        "export root s out --fields x": "The format is tfds",
        "export root s tables --format parquet": "Wrote 1 sample",
        "inspect tables": "a Parquet dataset that tfstream exported",
        "convert tables other": "Give --format tfrecord",
        "convert tables out.parquet": "writes no Parquet",
        "export tables/train-00000-of-00001.parquet s other": "It is a Parquet file",
    }.items():
        assert said in command(*line.split()).output, line
