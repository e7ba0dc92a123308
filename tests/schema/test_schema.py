"""Declarations, their evolution, their JSON, and rows from outside."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tfrecord.strategies import columns_of, datasets
from tfstream import Error, Field, SchemaError, limits
from tfstream.schema import json_form
from tfstream.schema.infer import infer
from tfstream.schema.packer import Packer
from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder

NOTHING = Schema.of(None)
RICH = Schema.of(
    {
        "a": (Field("float32", (2, None), encoding="zlib", doc="é"), {}),
        "nan": Field("float64", 3, default=float("nan")),
        "words": Field(str, (None,), default=["a\0", ""]),
        "label": Field("uint8", labels=["x", "y"], default="y"),
        "photo": Field(bytes, encoding="jpeg", default=b""),
    }
)


@pytest.mark.parametrize(
    "arguments",
    [{"dtype": dtype} for dtype in (None, "float33", object, "i4,f4", np.longdouble)]
    + [{"shape": shape} for shape in ((-1,), 1.5, "ab", (1,) * (limits.AXES + 1), (1 << 20, 1 << 20))]
    + [
        {"encoding": "lz4"},
        {"encoding": "png"},
        {"dtype": "uint8", "shape": (4, 4, 4), "encoding": "jpeg"},
        {"dtype": str, "encoding": "zlib"},
        {"dtype": "M8[s]", "encoding": "tensor"},
        {"default": 0.5},
        {"shape": (None,), "default": 0},
        {"labels": ["a", "a"]},
        {"dtype": "float32", "labels": ["a"]},
        {"shape_from": "shape"},
    ],
    ids=str,
)
def test_bad_declarations(arguments):
    with pytest.raises(SchemaError):
        Field(**{"dtype": "int64", **arguments})


def test_inference():
    sample = {"i": 1, "f": 1.0, "b": True, "s": "a", "y": b"a", "l": [[1, 2]], "a": np.ones(2, ">u2")}
    fields = [
        Field("int64"),
        Field("float64"),
        Field(bool),
        Field(str),
        Field(bytes),
        Field("int64", (1, 2)),
        Field("u2", 2),
    ]
    assert infer(sample, NOTHING).nested() == dict(zip(sample, fields, strict=True))
    assert infer({"x": [[], [1, 2], [3]]}, NOTHING, batched=True).nested() == {"x": Field("int64", (None,))}


def test_limits():
    deep = loop = {}
    loop["again"] = deep
    many = {f"k{n}": 1 for n in range(limits.FIELDS + 1)}
    for sample in (deep, many, {"k" * (limits.KEY_BYTES + 1): 1}):
        with pytest.raises(SchemaError, match="limit"):
            infer(sample, NOTHING)
    with pytest.raises(SchemaError, match="limit"):
        json_form.dumps(Schema.of({"x": Field("int8", doc="x" * limits.SCHEMA_BYTES)}))
    del many["k0"]
    packer = Packer(infer(many, NOTHING))
    records = Encoder(packer.schema).encode(packer.layout.collect([packer.row(many)] * 2))
    assert Decoder(packer.schema).decode(records)[f"k{limits.FIELDS}"].tolist() == [1, 1]


def test_a_schema_gains_only_fields_with_defaults():
    old = Schema.of({"a": Field("int64"), "b": Field("float32", default=1)})
    new = old.extend(Schema.of({"c": Field(str, default=""), "b": Field("float32")}))
    assert (list(new.fields), new.prefix(2)) == (["a", "b", "c"], old)
    for change in ({"c": Field(str)}, {"a": Field("int32")}, {"b": Field("float32", default=2)}):
        with pytest.raises(SchemaError, match=f"differs from the stream's: {next(iter(change))} is"):
            old.extend(Schema.of(change))


@pytest.mark.parametrize("known", [1, 2, 3, 4])
def test_older_rows_widen_to_the_defaults(known):
    sample, old, new = {"a": (np.ones((2, 1), "f4"), {})}, Packer(RICH.prefix(known)), Packer(RICH)
    assert bytes(new.widen(old.layout.collect([old.row(sample)] * 2), old.layout).data) == new.row(sample) * 2


def test_selection():
    schema = Schema.of({"arm": {"q": Field("f4"), "v": Field("f4")}, "armed": Field(bool)})
    assert list(schema.select(["arm"]).fields) == ["arm/q", "arm/v"]
    with pytest.raises(SchemaError, match=r"leg: no such field\. The fields are arm/q"):
        schema.select("leg")


def test_the_document_keeps_everything():
    schema = infer({"t": 1, "a": (np.ones((2, 1)), {})}, RICH)
    again = json_form.loads(json_form.dumps(schema))
    assert (again, again.inferred) == (schema, {"t"})
    with pytest.raises(SchemaError, match="Upgrade"):
        json_form.loads('{"version": 2, "fields": []}')


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "int8", "png", "AA=="]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["shape", "base64"]), inner),
    max_leaves=4,
)


@given(st.integers(0, 4), st.sampled_from(["path", "dtype", "shape", "encoding", "default", "doc", "labels"]), JSON)
def test_any_document_is_refused_or_can_be_saved_again(index, name, junk):
    tree = json.loads(json_form.dumps(RICH))
    tree["fields"][index][name] = junk
    try:
        schema = json_form.loads(json.dumps(tree))
    except SchemaError:
        return
    assert json_form.loads(json_form.dumps(schema)) == schema


@given(datasets(fixed=False, counts=(2,)), st.integers(0, 200), st.integers(1, 255))
def test_rows_from_outside_are_refused_or_can_be_stored_and_read(dataset, place, flip):
    schema, samples = dataset
    data, layout = bytearray(Packer(schema).rows(columns_of(schema, samples)).data), RowLayout(schema)
    with pytest.raises(SchemaError):
        layout.parse(data + b"\0", 2)
    if data:
        data[place % len(data)] ^= flip
    try:
        rows = layout.parse(data, 2)
    except SchemaError:
        return
    records = Encoder(schema).encode(rows)
    try:
        assert {len(column) for column in Decoder(schema).decode(records).values()} == {2}
    except Error:
        assert {field.encoding for field in schema.fields.values()} & {"zlib", "tensor"}, "only these go unchecked"


def test_rows_split_within_both_bounds():
    packer = Packer(Schema.of({"x": Field(bytes)}))
    rows = packer.rows({"x": [bytes(size) for size in (6, 6, 6, 100, 0, 0, 0, 0)]})
    parts = list(rows.split(25, 3))
    assert [part.count for part in parts] == [2, 1, 1, 3, 1]
    joined = packer.layout.join(parts)
    assert (bytes(joined.data), joined.edges.tolist(), rows.largest()) == (rows.data, rows.edges.tolist(), 104)


def test_a_schema_with_no_fields_has_a_packer():
    assert not Packer(Schema(())).row({})
