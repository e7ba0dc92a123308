"""Other programs' Parquet files as an input. tests/datasets/test_parquet.py converts our own."""

import datetime
import io
import json
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import tfstream
from tests.cli.test_convert import convert, refused
from tfstream import Field, datasets, tfrecord
from tfstream.schema import tree


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(columns, path="in.parquet", **metadata):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=1)


def read(source="in.parquet"):
    """By key, each field with its values as lists. And the notes as one text."""
    notes = convert(f"{source} root --stream s")["notes"]
    stream = tfstream.open("root", "s")
    fields = dict(tree.leaves(stream.schema))
    columns = tree.leaves(stream.read())
    return {tree.key_of(path): (fields[path], [np.asarray(v).tolist() for v in c]) for path, c in columns}, str(notes)


def test_every_type():
    noon = datetime.datetime(2030, 1, 31, 12)
    write(
        {
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "arm": [{"q": [1.0, 2.0], "on": True}, {"q": [3.0, 4.0], "on": False}],
            "arm.q": pa.array([1, 2], pa.uint8()),
            "tokens": [[1], [2, 3]],
            "boxes": [[{"xy": [1, 2], "name": "a"}], []],
            "counts": pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int32())),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 1, 2), np.float32)),
            "when": pa.array([noon, noon], pa.timestamp("ms", "UTC")),
            "day": [noon.date(), None],
            "clock": [noon.time(), noon.time()],
            "price": [Decimal("1.50"), Decimal("-0.01")],
            "whole": pa.array([Decimal(5), Decimal(2**62 + 1)], pa.decimal128(38, 0)),
            "precise": [Decimal("0.12345678901234567890"), Decimal("1.00000000000000000000")],
            "hash": pa.array([b"ab", b"cd"], pa.binary(2)),
            "label": [1, 0],
        },
        huggingface=json.dumps({"info": {"features": {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}),
    )
    found, notes = read()
    assert found == {
        "kind": (Field(str), ["a", "b"]),
        "arm/q": (Field("float64", 2), [[1, 2], [3, 4]]),
        "arm/on": (Field("bool"), [True, False]),
        "arm.q": (Field("uint8"), [1, 2]),
        "tokens": (Field("int64", [None]), [[1], [2, 3]]),
        "boxes/xy": (Field("int64", (None, 2)), [[[1, 2]], []]),
        "boxes/name": (Field(str, [None]), [["a"], []]),
        "counts/key": (Field(str, 1), [["a"], ["b"]]),
        "counts/value": (Field("int32", 1), [[1], [2]]),
        "tensor": (Field("float32", (1, 2)), [[[1, 1]]] * 2),
        "when": (Field("M8[ms]"), [noon, noon]),
        "day": (Field("M8[D]"), [noon.date(), None]),
        "clock": (Field("m8[us]"), [datetime.timedelta(hours=12)] * 2),
        "price": (Field("float64"), [1.5, -0.01]),
        "whole": (Field("int64"), [5, 2**62 + 1]),
        "precise": (Field(str), ["0.12345678901234567890", "1.00000000000000000000"]),
        "hash": (Field(bytes), [b"ab", b"cd"]),
        "label": (Field("int64", labels=["no", "yes"]), [1, 0]),
    }
    assert "UTC: 1 (when)" in notes and "precise: a float would round" in notes


def test_nulls():
    pair = pa.array([[1, 2], [None, 4]], pa.list_(pa.int8(), 2))
    columns = {"n": [1, None], "b": [None, True], "s": ["a", None], "l": [None, [1]], "pair": pair}
    write({**columns, "g": [None, {"x": 0.5}], "nothing": [None, None]})
    found, notes = read()
    nan = float("nan")
    expected = {"n": [1.0, nan], "b": [nan, 1.0], "s": ["a", ""], "l": [[], [1]], "pair": [[1.0, 2.0], [nan, 4.0]]}
    assert repr({key: values for key, (_, values) in found.items()}) == repr({**expected, "g/x": [nan, 0.5]})
    assert "4 (n, b, pair, g/x)" in notes and "2 (s, l)" in notes and "no values: 1 (nothing)" in notes


@pytest.mark.parametrize(
    ("values", "cause"), [([2**53 + 1, None], "a float would round"), ([[[1], [2, 3]], []], "differ in length")]
)
def test_what_no_field_holds_is_refused_and_can_be_left_out(values, cause):
    write({"bad": values, "good": [1, 2]})
    message = refused("in.parquet out.tfrecord")
    assert "in.parquet: bad: " in message and cause in message
    assert read("in.parquet --fields good")[0] == {"good": (Field("int64"), [1, 2])}


def test_a_damaged_file_is_named():
    write({"x": [1]})
    Path("in.parquet").write_bytes(Path("in.parquet").read_bytes()[:-9])
    assert "in.parquet cannot be read as Parquet" in refused("in.parquet out.tfrecord")


def test_images_stay_encoded():
    def file(mode, width, format):
        data = io.BytesIO()
        Image.new(mode, (width, 4), "white").save(data, format)
        return {"bytes": data.getvalue(), "path": None}

    photos = [file("RGB", 5, "jpeg"), file("L", 6, "jpeg")]
    mixed = [photos[0], {**file("L", 6, "png"), "path": "b.png"}]
    write({"photo": photos, "mixed": mixed})
    found, notes = read()
    assert found["photo"][0] == Field("uint8", (4, None, 3), encoding="jpeg")
    assert found["photo"][1][1] == np.full((4, 6, 3), 255).tolist() and found["mixed_path"][1] == ["", "b.png"]
    stored = Path(tfstream.open("root", "s").shards()[0].path).read_bytes()
    assert all(image["bytes"] in stored for image in photos + mixed) and "stored as bytes" in notes


def test_a_folder_with_splits_and_types_that_widen():
    write({"x": pa.array([1], pa.int32()), "y": [None]}, "in/data/train-00000-of-00002.parquet")
    write({"y": ["a"], "x": [2**40]}, "in/data/train-00001-of-00002.parquet")
    write({"x": [3], "y": ["b"]}, "in/data/test-00000-of-00001.parquet")
    report = convert("in out")
    assert datasets.info("out").splits == {"test": 1, "train": 2} and report["skipped"] == 0
    assert tfrecord.load("out", split="train")["x"].tolist() == [1, 2**40]


def test_the_folders_of_a_partitioned_table_are_a_column():
    duckdb.sql("COPY (SELECT range AS x, range // 2 AS run FROM range(4)) TO 'in' (FORMAT parquet, PARTITION_BY run)")
    assert read("in")[0] == {"x": (Field("int64"), [0, 1, 2, 3]), "run": (Field("int64"), [0, 0, 1, 1])}


def test_the_row_numbers_of_pandas_are_left_out():
    pd.DataFrame({"x": [1.0, 2.0, 3.0]}, index=[0, 5, 6]).to_parquet("in.parquet")
    assert read()[0] == {"x": (Field("float64"), [1, 2, 3])}


@pytest.mark.parametrize("options", ["", "--fields frame"])
def test_a_named_range_index_is_a_column(options):
    pd.DataFrame({"v": [1, 2, 3]}, pd.RangeIndex(10, 40, 10, name="frame")).to_parquet("in.parquet", row_group_size=2)
    assert read(f"in.parquet {options}")[0]["frame"] == (Field("int64"), [10, 20, 30])


def test_a_range_index_of_other_rows_is_named():
    pq.write_table(pa.table(pd.DataFrame({"v": [1, 2]}, pd.RangeIndex(2, name="frame")))[1:], "in.parquet")
    found, notes = read()
    assert list(found) == ["v"] and "frame" in notes


def test_unknown_types_are_named():
    duckdb.sql("COPY (SELECT [INTERVAL 3 DAY] AS spans, uuid() AS id, 1::VARIANT AS v, 1 AS plain) TO 'in.parquet'")
    notes = read()[1]
    assert "spans: Interval" in notes and "id: UUID" in notes and "v: Variant" in notes and "plain" not in notes
    pd.DataFrame({"month": pd.period_range("2030-01", periods=2, freq="M")}).to_parquet("in.parquet")
    assert "month: pandas.period" in str(convert("in.parquet out.tfrecord")["notes"])
