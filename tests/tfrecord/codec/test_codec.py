"""The vectorised paths against the general one, on our records and on anyone's."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tfrecord import wire
from tests.tfrecord.codec.reference import only_the_reference
from tests.tfrecord.strategies import bits, columns_of, datasets
from tfstream import Error, Field, SchemaError
from tfstream.schema.packer import Packer
from tfstream.schema.rows import Rows
from tfstream.schema.schema import Schema
from tfstream.tfrecord import untyped
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.framing import BadRecord, Records, frame_all
from tfstream.tfrecord.codec.projection import project


def encoded(schema, samples, encoder=None):
    packer = Packer(schema)
    return (encoder or Encoder(schema)).encode(packer.layout.collect([packer.row(sample) for sample in samples]))


def decoded(payloads, **declared):
    return Decoder(Schema.of(declared)).decode(frame_all(payloads))


@settings(max_examples=150)
@given(datasets())
def test_every_path_returns_the_bits_that_went_in(dataset):
    schema, samples = dataset
    columns, packer = columns_of(schema, samples), Packer(schema)
    rows = packer.rows(columns)
    assert bytes(rows.data) == b"".join(map(packer.row, samples)) == b"".join(map(packer.general_row, samples))
    records = Encoder(schema).encode(packer.layout.parse(bytes(rows.data), len(samples)))
    result = Decoder(schema).decode(records)
    assert bits(result) == bits(columns)
    assert bytes(Decoder(schema).rows(records).data) == bytes(rows.data)
    with only_the_reference():
        assert bits(Decoder(schema).decode(records)) == bits(columns)
    for column in result.values():
        for array in [column, *(item for item in column.flat if isinstance(item, np.ndarray))]:
            assert array.flags.writeable
            assert not np.shares_memory(array, records.data)


@settings(max_examples=40)
@given(datasets(counts=(3, 60)), st.randoms(use_true_random=True))
def test_blocks_may_mix_layouts_and_be_projected(dataset, random):
    schema, samples = dataset
    singles = [encoded(schema, [sample]) for sample in samples]
    wide = encoded(schema, samples)
    records = Records.join([random.choice([one, wide.slice(n, n + 1)]) for n, one in enumerate(singles)])
    assert bits(Decoder(schema).decode(records)) == bits(columns_of(schema, samples))
    chosen = schema.select(next(iter(schema.fields)))
    projected = project(records, chosen)
    assert bits(Decoder(chosen).decode(projected)) == bits(columns_of(chosen, samples))
    assert set(untyped.Untyped().decode(projected).samples()[0]) == {s.feature for s in Packer(chosen).layout.slots}


def outcome(decode, records):
    try:
        return bits(decode(records))
    except Error:
        return None


@settings(max_examples=200)
@given(datasets(counts=(40,)), st.integers(0, 10**6), st.sampled_from([1, 2, 4, 0x10, 0x80, 0xFF]), st.booleans())
def test_any_payload_gives_an_error_of_ours_or_what_the_general_path_reads(dataset, place, flip, everywhere):
    schema, samples = dataset
    payloads = [bytearray(payload) for payload in encoded(schema, samples).payloads()]
    for payload in payloads if everywhere else payloads[17:18]:
        payload[place % len(payload) % 90] ^= flip
    records = frame_all(payloads)

    def loose(records):
        return untyped.Untyped().decode(records).samples()

    fast, fast_loose = outcome(Decoder(schema).decode, records), outcome(loose, records)
    outcome(lambda r: bytes(Decoder(schema).rows(r).data), records)
    outcome(lambda r: project(r, schema).data, records)
    with only_the_reference():
        assert fast == outcome(Decoder(schema).decode, records)
        assert fast_loose == outcome(loose, records)


def test_repeated_layouts_are_never_parsed_one_by_one():
    fixed = [wire.example(t=wire.ints(t), x=wire.floats(t, 1)) for t in range(100, 200)]
    varying = [wire.example(t=wire.ints(*range(t, 200)), s=wire.strings(b"x" * t)) for t in range(100, 201)]
    with mock.patch("tfstream.tfrecord.codec.example_bytes.parse", side_effect=AssertionError):
        with mock.patch.object(FeatureTable, "of", side_effect=AssertionError):
            assert decoded(fixed, t=Field("int64"), x=Field("float32", 2))["t"].tolist() == list(range(100, 200))
        columns = decoded(varying, t=Field("int32", [None]), s=Field(bytes))
    assert [len(t) + len(s) for t, s in zip(*columns.values(), strict=True)] == [200] * 101


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5])
def test_a_table_reads_lengths_of_up_to_four_bytes(width):
    values = [b"%c" % n * size for n, size in enumerate([0, 1, 127, 128, 16_383, 16_384] * 5 + [2**21 + 12_345])]
    features = [wire.field(1, wire.field(1, value, width), width) for value in values]
    records = frame_all([wire.example(s=feature) for feature in features])
    runs = FeatureTable.of(records).runs("s", "raw", empty=False)
    assert runs == (values if width < 5 else None)
    assert Decoder(Schema.of({"s": Field(bytes)})).decode(records)["s"].tolist() == values


def test_a_table_is_not_misled_by_a_key_that_one_record_has_twice_and_another_lacks():
    once, twice = wire.example(x=wire.ints(1)), wire.field(1, wire.entry("x", wire.ints(2)) * 2)
    columns = decoded([once] * 30 + [twice, wire.example(y=wire.ints(3))], x=Field("int64", [None], default=[]))
    assert [x.tolist() for x in columns["x"][-3:]] == [[1], [2], []]


def test_widths_that_cost_little_are_kept_until_reset():
    schema = Schema.of({"t": Field("int64", 2), "x": Field("float32", 40, default=0)})
    encoder = Encoder(schema)
    sizes = [int(encoded(schema, [{"t": [0, t]}], encoder).sizes[0]) for t in (1, 300, 1, -1, 1)]
    assert [size - sizes[0] for size in sizes] == [0, 2, 2, 18, 18]
    encoder.reset()
    assert encoded(schema, [{"t": [0, 1]}], encoder).sizes[0] == sizes[0]


@pytest.mark.parametrize("count", [5000, 1])
@pytest.mark.parametrize("high", [1 << 20, 1 << 62, -5])
def test_many_wide_integers(count, high):
    schema, column = Schema.of({"t": Field("int64", 5000 // count)}), np.arange(high, high + 5000).reshape(count, -1)
    records = Encoder(schema).encode(Packer(schema).rows({"t": column}))
    assert bits(Decoder(schema).decode(records)["t"]) == bits(column)


def test_any_byte_but_zero_is_true():
    for shape, row in ((3, b"\0\2\xff"), ([None], b"\3\0\0\0\0\2\xff")):
        schema = Schema.of({"b": Field(bool, shape)})
        rows = Rows(row, 1, None if shape == 3 else np.array([0, 7]))
        assert Decoder(schema).decode(Encoder(schema).encode(rows))["b"][0].tobytes() == b"\0\1\1"


def test_no_records_give_empty_columns():
    columns = decoded([], a=Field("float32", (2, 3)), b=Field(str), c=Field("int8", [None]))
    assert {key: (c.dtype.name, c.shape) for key, c in columns.items()} == {
        "a": ("float32", (0, 2, 3)),
        "b": ("object", (0,)),
        "c": ("object", (0,)),
    }


@pytest.mark.parametrize("shape", [(), (None,)])
@pytest.mark.parametrize("count", [1, 50])
def test_older_records_read_as_the_default(shape, count):
    default = [9] if shape else 9
    schema = Schema.of({"a": Field("int64"), "b": Field("int16", shape, default=default, encoding="raw")})
    new = encoded(schema, [{"a": 2, "b": [3] if shape else 3}] * count)
    records = Records.join([encoded(schema.prefix(1), [{"a": 1}] * count), new])
    for block in (records, Encoder(schema).encode(Decoder(schema).rows(records)), project(records, schema)):
        assert np.hstack(Decoder(schema).decode(block)["b"]).tolist() == [9] * count + [3] * count


FORMS = {
    "unpacked": wire.example(i=wire.ints(1, -2, packed=False), f=wire.floats(0.5, 2, packed=False)),
    "two runs": wire.example(
        i=wire.field(3, wire.field(1, b"\1") + wire.field(1, wire.varint(-2))), f=wire.floats(0.5, 2)
    ),
    "other order": wire.example(f=wire.floats(0.5, 2), more=wire.strings(b"a", b"b"), i=wire.ints(1, -2)),
    "value first": wire.field(
        1, wire.field(1, wire.field(2, wire.ints(1, -2)) + wire.field(1, b"i")) + wire.entry("f", wire.floats(0.5, 2))
    ),
    "key twice": wire.field(
        1, wire.entry("i", wire.ints(7, -7)) + wire.entry("i", wire.ints(1, -2)) + wire.entry("f", wire.floats(0.5, 2))
    ),
    "merged": wire.example(i=wire.ints(1, -2)) + wire.example(f=wire.floats(0.5, 2)),
    "padded length": wire.field(1, wire.entry("i", wire.ints(1, -2)) + wire.entry("f", wire.floats(0.5, 2)), 5),
}


@pytest.mark.parametrize(
    "payloads", [*([form] * 40 for form in FORMS.values()), [*FORMS.values()] * 7], ids=[*FORMS, "all"]
)
@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_other_writers_forms(payloads, shape):
    columns = decoded(payloads, i=Field("int32", shape), f=Field("float32", shape))
    assert np.stack(columns["i"]).tolist() == [[1, -2]] * len(payloads)
    assert np.stack(columns["f"]).tolist() == [[0.5, 2]] * len(payloads)


@pytest.mark.parametrize(
    ("field", "good", "bad", "message"),
    [
        (Field("uint8"), wire.ints(255), wire.ints(256), "256 does not fit uint8"),
        (Field("uint32", [None]), wire.ints(1), wire.ints(-1), "-1 does not fit uint32"),
        (Field(bool), wire.ints(1), wire.ints(2), "2 does not fit bool"),
        (Field("uint8", 2), wire.ints(1, 2), wire.ints(1, 300), "300 does not fit uint8"),
        (Field("int64"), wire.ints(1), wire.floats(1), "float_list does not fit"),
        (Field("int64"), wire.ints(1), wire.ints(), "holds no value"),
        (Field("int32"), wire.ints(1), wire.strings(b"1234"), "encoding='raw'"),
        (Field("float32", 2), wire.floats(1, 2), wire.floats(1, 2, 3), r"3 values do not make float32 of shape \(2,\)"),
        (Field("float16"), wire.floats(1), wire.floats(1e30), "does not fit"),
        (Field("uint16", [None]), wire.strings(b"ab"), wire.strings(b"abc"), "3 bytes do not make uint16"),
        (Field(str), wire.strings(b"a"), wire.strings(b"\xff"), "not valid UTF-8"),
        (Field(bytes), wire.strings(b"a"), wire.strings(b"a", b"b"), "2 values, not one"),
    ],
)
def test_a_value_that_does_not_fit_is_named(field, good, bad, message):
    with pytest.raises(SchemaError, match=f"x: .*{message}") as caught:
        decoded([wire.example(x=good)] * 30 + [wire.example(x=bad)] * 30, x=field)
    assert caught.value.index == 30


def test_a_missing_feature_is_named_with_those_that_exist():
    with pytest.raises(SchemaError, match=r"lable: no such feature.*'image', 'label'"):
        decoded([wire.example(label=wire.ints(1), image=wire.strings(b""))], lable=Field("int64"))


@pytest.mark.parametrize("run", [b"\x80", b"\x80" * 10 + b"\1"])
def test_a_broken_varint_is_a_bad_record(run):
    payloads = [wire.example(x=wire.ints(1))] * 30 + [wire.example(x=wire.field(3, wire.field(1, run)))]
    with pytest.raises(BadRecord) as caught:
        decoded(payloads, x=Field("int64", [None]))
    assert caught.value.index == 30


@pytest.mark.parametrize("shape", [(4,), (None,)])
def test_damage_is_found_in_a_feature_that_is_not_read(shape):
    schema = Schema.of({"t": Field("int64"), "x": Field("float32", shape)})
    records, chosen = encoded(schema, [{"t": 1, "x": np.ones(4, "f4")}] * 100), schema.select("t")
    records = wire.damaged(records, int(records.sizes[:71].sum()) - 6)
    for read in (Decoder(chosen).decode, Decoder(chosen).rows, lambda block: project(block, chosen)):
        with pytest.raises(BadRecord) as caught:
            read(records)
        assert caught.value.index == 70


def test_packed_values_are_forwarded_and_projected_unopened():
    schema = Schema.of({"z": Field("uint8", 4, encoding="zlib"), "p": Field("uint8", (2, 2), encoding="png")})
    records = frame_all([wire.example(z=wire.strings(b"no zlib"), p=wire.strings(b"no png"))])
    assert Encoder(schema).encode(Decoder(schema).rows(records)).data.tobytes() == records.data.tobytes()
    assert project(records, schema).data.tobytes() == records.data.tobytes()


def test_the_codec_imports_nothing_heavy():
    heavy = {"PIL", "tqdm", "tensorflow", "torch", "zmq"}
    code = f"import sys, tfstream.tfrecord.codec.projection; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
