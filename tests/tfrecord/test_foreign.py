"""Other people's files."""

import gzip
import os
import threading
import zlib

import numpy as np
import pytest

from tests.tfrecord import wire
from tests.tfrecord.strategies import bits
from tfstream import Field, SchemaError, tfrecord
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.guess_schema import suggest_schema


@pytest.mark.parametrize("schema", [None, {"x": Field("int64", (None,))}])
@pytest.mark.parametrize("times", [1, 20])
def test_no_kind_then_empty_then_values(tmp_path, schema, times):
    features = [b"", wire.ints(), wire.ints(7), wire.ints(7, 8)] * times
    path = wire.save(tmp_path / "a", [wire.example(x=feature) for feature in features])
    expected = bits([np.array(values, np.int64) for values in ([], [], [7], [7, 8])] * times)
    assert bits([sample["x"] for sample in tfrecord.read(path, schema)]) == expected
    assert bits(list(tfrecord.load(path, schema)["x"])) == expected


def test_with_no_schema_a_feature_may_appear_late_or_change(tmp_path):
    early = [wire.example(x=wire.floats(n, 0), t=wire.ints(n)) for n in range(100)] * 400
    late = [wire.example(x=wire.floats(1, 2), t=wire.ints(1, 2), s=wire.strings(b"a\0", b""))]
    path = wire.save(tmp_path / "a", early + late + early[:50])
    columns = tfrecord.load(path)
    assert (columns["x"].shape, columns["x"][39_999, 0]) == ((40_051, 2), 99)
    assert [t.tolist() for t in columns["t"][39_999:40_002]] == [[99], [1, 2], [0]]
    assert [s.tolist() for s in columns["s"][39_999:40_002]] == [[], [b"a\0", b""], []]
    assert [n for n, sample in enumerate(tfrecord.read(path)) if "s" in sample] == [40_000]


def test_declared_dtypes_and_shapes(tmp_path):
    image = np.arange(12, dtype="u2").reshape(2, 2, 3)
    payload = wire.example(
        raw=wire.strings(image.tobytes()),
        frames=wire.strings(image[0].tobytes(), image[1].tobytes()),
        listed=wire.ints(*range(12)),
        floats=wire.floats(*range(12)),
        height=wire.ints(2),
        width=wire.ints(2),
        shape=wire.ints(2, 2, 3),
    )
    path = wire.save(tmp_path / "a", [payload] * 30)
    for key, field in [
        ("raw", Field("uint16", (2, 2, 3))),
        ("raw", Field("uint16", (None, 2, 3), encoding="raw")),
        ("raw", Field("uint16", (None, None, 3), shape_from=("height", "width"))),
        ("raw", Field("uint16", (None, None, None), shape_from="shape")),
        ("frames", Field("uint16", (None, 2, 3))),
        ("listed", Field("uint16", (2, 2, 3))),
        ("floats", Field("float64", (2, 2, 3))),
        ("floats", Field("float32", (None, None, 3), shape_from="shape")),
    ]:
        assert bits(tfrecord.load(path, {key: field})[key][29]) == bits(image.astype(field.dtype))
    with pytest.raises(SchemaError, match=r"record 0 .*depth: no such feature"):
        tfrecord.load(path, {"raw": Field("uint8", (None,), shape_from="depth")})
    with pytest.raises(SchemaError, match=r"24 bytes do not make uint8 of shape \(2, 2, 3\)"):
        tfrecord.load(path, {"raw": Field("uint8", (None, None, 3), shape_from="shape")})
    with pytest.raises(SchemaError, match="only for reading"):
        tfrecord.write(tmp_path / "b", [], schema={"raw": Field("uint8", (None,), shape_from="shape")})


@pytest.mark.parametrize("length", [0x8B1F, 0x088B1F, 0x9C78, 0x0178])
def test_a_plain_file_may_start_like_a_compressed_one(tmp_path, length):
    assert list(tfrecord.records(wire.save(tmp_path / "a.gz", [bytes(length), b"b"]))) == [bytes(length), b"b"]


@pytest.mark.parametrize("level", [0, 1, 9])
def test_compression_is_found_by_content(tmp_path, level):
    data = framing.frame(b"first") + framing.frame(b"second")
    (tmp_path / "members").write_bytes(b"".join(gzip.compress(part, level) for part in (data[:7], b"", data[7:])))
    (tmp_path / "zlib.gz").write_bytes(zlib.compress(data, level))
    assert list(tfrecord.records(tmp_path)) == [b"first", b"second"] * 2


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    payloads = [bytes(3 << 20), b"b"]
    feeder = threading.Thread(target=wire.save, args=(tmp_path / "pipe", payloads), daemon=True)
    feeder.start()
    assert list(tfrecord.records(tmp_path / "pipe")) == payloads


def test_other_messages_are_not_read_as_defaults(tmp_path):
    path = wire.save(tmp_path / "a", [wire.field(3, b"an event")])
    with pytest.raises(SchemaError, match=r"tfrecord\.records"):
        tfrecord.load(path, {"x": Field("int64", default=0)})


def test_the_suggested_schema(tmp_path):
    common = {"x": wire.floats(1, 2), "t": wire.ints(1), "photo": wire.strings(b"\xff\xd8\xff...")}
    payloads = [
        wire.example(**common, ids=wire.ints(1), tag=wire.strings(b"a")),
        wire.example(**common, ids=wire.ints(1, 2)),
    ]
    assert suggest_schema(wire.save(tmp_path / "a", payloads)) == {
        "x": Field("float32", (2,)),
        "t": Field("int64"),
        "photo": Field("bytes", encoding="jpeg"),
        "ids": Field("int64", (None,)),
        "tag": Field("bytes", (None,), default=[]),
    }


@pytest.mark.parametrize("widths", [(2, 2, 2), (2, 2, 3, 2)])
def test_files_with_no_schema_load_whole_when_their_lengths_agree_and_when_they_change(tmp_path, widths):
    columns = [np.arange(60_000 * width).reshape(-1, width) % 100 + number for number, width in enumerate(widths)]
    for number, column in enumerate(columns):
        tfrecord.write(tmp_path / f"{number}.tfrecord", {"x": column})
        (tmp_path / f"{number}.schema.json").unlink()
    loaded = tfrecord.load(tmp_path)["x"]
    assert (loaded.dtype == object) == (len(set(widths)) > 1)
    assert [row.tolist() for row in loaded] == [row for column in columns for row in column.tolist()]
