"""Each fast path gives what its reference gives, errors included, on seeded random records."""

import collections
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings

from tests.tfrecord import wire
from tests.tfrecord.codec.reference import only_the_reference
from tests.tfrecord.strategies import bits, datasets
from tfstream import Error, Field
from tfstream.schema.packer import Packer
from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import framing, projection, schemaless_encoder, varint
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.fixed_layout import FixedLayoutReader
from tfstream.tfrecord.codec.scattered import Scattered
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.untyped import Untyped

SEEDS = range(300)


def random_case(seed, fixed):
    """A schema of some of the features, and records in a few layouts. Most cases are damaged in some way."""
    rng = np.random.default_rng(seed)
    floats = int(rng.choice([1, 3, 3, 3, 1100]))
    keys = [key for key in ("i", "f", "größe", "s") if rng.random() < 0.8] or ["i"]

    def payload():
        length = 2 if fixed else int(rng.integers(0, 4))
        features = {
            "i": wire.ints(*[int(rng.choice([1, 1, 1, 1, 300]))] * length),
            "f": wire.field(2, wire.field(1, rng.bytes(4 * floats))),
            "größe": wire.ints(int(rng.choice([5, 5, 5, -5]))),
            "s": wire.strings(rng.bytes(length)),
        }
        order = keys[::-1] if rng.random() < 0.2 else keys
        return bytearray(wire.example(**{key: features[key] for key in order if rng.random() < 0.998}))

    payloads = [payload() for _ in range(60)]
    damage = rng.choice(["none", "one payload", "one payload", "every payload", "framing"])
    place = int(rng.integers(-40, 40))
    flip = 1 << int(rng.integers(8))
    for data in {"one payload": payloads[seed % 60 :][:1], "every payload": payloads}.get(damage, []):
        data[place % len(data)] ^= flip
    records = framing.frame_all(payloads)
    if damage == "framing":
        records = wire.damaged(records, (int(records.sizes[: seed % 60].sum()) + place) % len(records.data), flip)
    fields = {
        "i": Field(str(rng.choice(["int64", "int32", "int32", "bool"])), (2 if fixed else None,)),
        "f": Field("float32", floats),
        "größe": Field("int64", default=7),
        "s": Field("uint8", 2) if fixed else Field(bytes),
    }
    chosen = [key for key in fields if key in (keys[0], "größe") or (key in keys and rng.random() < 0.6)]
    return Schema.of({key: fields[key] for key in chosen}), records


def outcome(work, *arguments):
    try:
        return bits(work(*arguments))
    except Error as error:
        return type(error), str(error), getattr(error, "index", None)


def assert_same(work, *arguments):
    """Returns the type of the outcome."""
    fast = outcome(work, *arguments)
    with only_the_reference():
        assert fast == outcome(work, *arguments)
    return fast[0] if isinstance(fast, tuple) and isinstance(fast[0], type) else "decoded"


def scattered(records):
    """The same records in reverse order in memory, with gaps between them."""
    pieces = [records.slice(n, n + 1).data.tobytes() + b"gap" for n in range(len(records))]
    data = np.frombuffer(b"".join(reversed(pieces)), np.uint8)
    return Scattered(data, len(data) - (records.sizes + 3).cumsum(), records.sizes)


def decode(schema, records):
    return Decoder(schema).decode(records)


def test_the_fixed_layout_equals_the_reference():
    outcomes = collections.Counter()
    for seed in SEEDS:
        schema, records = random_case(seed, fixed=True)
        outcomes[assert_same(decode, schema, scattered(records) if seed % 2 else records)] += 1
        outcomes["fast"] += FixedLayoutReader(RowLayout(schema)).read(records) is not None
    assert len(outcomes) == 5 and outcomes["fast"] > 100 and outcomes["decoded"] > 50


def test_the_feature_table_equals_the_reference():
    outcomes = collections.Counter()
    for seed in SEEDS:
        schema, records = random_case(seed, fixed=False)
        outcomes[assert_same(decode, schema, records)] += 1
        outcomes["fast"] += FeatureTable.of(records) is not None
    assert len(outcomes) == 5 and outcomes["fast"] > 100 and outcomes["decoded"] > 50


def test_padded_scalars_equal_the_reference():
    outcomes = collections.Counter()
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        digits = rng.integers(0, rng.choice([1, 2, 128, 128]), (rng.choice([30, 300]), seed % 11 + 1), np.uint8)
        digits[:, :-1] |= 0x80
        runs = [row.tobytes() for row in digits]
        if seed % 3 == 0:  # another width, several values, or no end
            runs[7] = [b"\x01", bytes(digits.shape[1]), b"\x80" * digits.shape[1], b""][seed % 4]
        records = framing.frame_all([wire.example(i=wire.field(3, wire.field(1, run))) for run in runs])
        field = Field(str(rng.choice(["int64", "uint64", "int32", "uint8", "bool"])))
        outcomes[assert_same(decode, Schema.of({"i": field, "s": Field(bytes, default=b"")}), records)] += 1
        outcomes["fast"] += FeatureTable.of(records).padded_scalars("i") is not None
    assert len(outcomes) == 4 and outcomes["fast"] > 100 and outcomes["decoded"] > 50


@pytest.mark.parametrize("fixed", [True, False])
def test_reading_with_no_schema_equals_the_reference(fixed):
    def samples(records):
        block = scan.RecordBlock("file", None, 0, 0, records)  # which finds the first of several bad records
        return [decoded.samples() for decoded in block.apply(Untyped().decode)]

    assert len({assert_same(samples, random_case(seed, fixed)[1]) for seed in SEEDS[:150]}) == 3


@pytest.mark.parametrize("unread", [b"\x0a\x01\xff\x12\x00", b"\x0a\x01y\x12\x02\x07\x00"], ids=["key", "feature"])
@pytest.mark.parametrize("shape", [(1,), (None,)])
def test_a_malformed_feature_is_refused_even_if_nobody_reads_it(unread, shape):
    records = framing.frame_all([wire.field(1, wire.entry("x", wire.ints(1)) + wire.field(1, unread))] * 40)
    assert assert_same(decode, Schema.of({"x": Field("int64", shape)}), records).__name__ == "NotExample"


@pytest.mark.parametrize("key", ["i", "f"])
def test_vectors_equal_the_columns_of_the_general_loop(key):
    def flattened(field, records):
        return [value.reshape(-1) for value in decode(Schema.of({key: field}), records)[key]]

    for seed in SEEDS[:60]:
        records = random_case(seed, fixed=False)[1]
        dtype = "int32" if key == "i" else "float32"
        vectors, matrices = (outcome(flattened, Field(dtype, shape), records) for shape in ([None], [None, 1]))
        # An error's message may quote the shape.
        assert vectors[::2] == matrices[::2] if isinstance(vectors, tuple) else vectors == matrices


def test_projection_equals_the_reference():
    def through_projection(schema, records):
        return decode(schema, projection.project(records, schema))

    for seed in SEEDS[:100]:
        schema, records = random_case(seed, fixed=True)
        with mock.patch.object(projection, "_FEW", len(records)):
            expected = outcome(through_projection, schema, records)
        assert outcome(through_projection, schema, records) == expected


@pytest.mark.parametrize("large", [0, 20 * framing.LARGE_RECORD])
def test_the_block_check_equals_the_reference(large):
    def checked(records):
        return scan.checked(records).data

    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        lengths = rng.integers(0, 9, 20) if seed % 2 else [seed % 7] * 20
        records = framing.frame_all([rng.bytes(length) for length in (*lengths[:-1], lengths[-1] + large)])
        small_part = int(records.sizes[:-1].sum()) if large and seed % 5 else len(records.data)
        assert framing._intact(records)
        size = records.common_size()
        assert not size or framing.intact_copy(records.data.copy(), size)
        records.sizes[rng.integers(20, size=2)] += rng.choice([0, 0, 1, -1, 1 << 62], 2)
        for place in rng.integers(small_part, size=seed % 3):
            records = wire.damaged(records, place, 1 << seed % 8)
        result = assert_same(checked, records)
        if size and records.common_size():
            assert framing.intact_copy(records.data.copy(), size) == (result == "decoded")


@settings(max_examples=60, derandomize=True)
@given(datasets(fixed=True))
def test_the_template_encoder_equals_the_reference(dataset):
    schema, samples = dataset
    packer = Packer(schema)
    rows = packer.layout.collect([packer.row(sample) for sample in samples])
    fast, reference = Encoder(schema).encode(rows), Encoder(schema)._encode_pieces(rows)
    assert bits([fast.data, fast.sizes]) == bits([reference.data, reference.sizes])
    assert framing.frame_all(list(fast.payloads())).data.tobytes() == fast.data.tobytes()


def test_a_usual_feature_equals_the_reference():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        numbers = rng.integers(-5, 9, seed % 4) ** rng.integers(0, 21)
        dtype = str(rng.choice(["bool", "uint8", "int64", "uint64", "float32", "float64"]))
        for value in (
            numbers.astype(dtype),
            (numbers * 1e25).tolist(),
            [rng.bytes(seed % 3), "é" if seed % 2 else b""],
        ):
            with mock.patch.object(schemaless_encoder, "usual_feature", return_value=None):
                expected = outcome(schemaless_encoder.feature, value)
            assert outcome(schemaless_encoder.feature, value) == expected


def test_short_varints_decode_as_they_do_beside_a_long_one():
    for seed in SEEDS:
        values = np.random.default_rng(seed).integers(0, 1 << seed % 28 + 1, 30).tolist()
        for run in (values, [*values, 1 << 60]):
            data = np.frombuffer(b"".join(map(wire.varint, run)), np.uint8)
            assert varint.decode(data, np.array([0, len(data)]))[0].tolist() == run


def test_runs_of_one_size_are_split_as_records_one_by_one():
    for seed in SEEDS[:50]:
        rng = np.random.default_rng(seed)
        records = framing.frame_all([bytes(n) for n in np.repeat(rng.integers(0, 3, 8), rng.integers(1, 40, 8))])
        sizes, end = scan._sizes(records.data[:-1].data)
        expected = records.slice(0, len(records) - 1)
        assert (sizes.tolist(), end) == (expected.sizes.tolist(), len(expected.data))
