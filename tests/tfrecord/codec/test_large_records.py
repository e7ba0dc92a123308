"""What treats a large record in its own way agrees with the reference."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfstream import Field
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import example_bytes, framing, projection, stored_record, varint
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.stored_record import StoredRecord


def encoded(schema, sample):
    packer = Packer(schema)
    return Encoder(schema).encode(packer.layout.collect([packer.row(sample)]))


def stored(data):
    def read_into(buffer, position):
        buffer[:] = data[position : position + len(buffer)]

    return StoredRecord(len(data), read_into)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from([0, 5, 200, 20_000]), st.booleans()), min_size=1, max_size=8), st.data())
def test_an_outline_is_the_projection_and_notices_any_damage(features, data):
    sample = {f"{number}" * (1 + number * 140): bytes([number]) * size for number, (size, _) in enumerate(features)}
    keys = [key for key, (_, kept) in zip(sample, features, strict=True) if kept] or list(sample)
    schema = Schema.of(dict.fromkeys(sample, Field("bytes")))
    records = encoded(schema, sample)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_record, "PIECE_BYTES", 2 * data.draw(st.integers(100, 30_000)))
        record = stored(records.data)
        record.check()
        found = record.assemble(record.outline(keys)).data.tobytes()
        assert found in (projection.project(records, schema.select(keys)).data.tobytes(), records.data.tobytes())
        records.data[data.draw(st.integers(0, 40) | st.integers(0, 1 << 20)) % record.size] ^= 0x81
        with pytest.raises(BadRecord):
            record.check()
        with pytest.raises(BadRecord):
            framing.check(record.assemble(record.outline(keys)))


@pytest.mark.parametrize("shape", [(2_000_000,), (None,)])
@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_a_large_value_is_decoded_with_one_copy(dtype, shape):
    rng = np.random.default_rng(0)
    value = (rng.integers(-5, 1 << 30, 2_000_000) >> rng.integers(0, 32, 2_000_000)).astype(dtype)
    schema = Schema.of({"x": Field(dtype, shape), "pad": Field("uint8", (5 << 20,)), "name": Field("str")})
    records = encoded(schema, {"x": value, "pad": np.zeros(5 << 20, np.uint8), "name": "n"})
    tracemalloc.start()
    try:
        columns = Decoder(schema.select(["x", "name"])).decode(records)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(columns["x"][0], value) and columns["x"][0].flags.writeable
    assert not np.shares_memory(columns["x"][0], records.data)
    assert peak < value.nbytes + (4 << 20)


@pytest.mark.parametrize(("bad", "error"), [(b"\xff" * 11, BadRecord), (varint.one(300), example_bytes.Mismatch)])
@pytest.mark.parametrize("place", [0, 65_530, 300_000])
def test_a_bad_integer_in_a_long_run_names_its_record(bad, error, place):
    with pytest.raises(error) as caught:
        example_bytes.integer_arrays("k", [b"\1", bytes(place) + bad + bytes(300_000)], np.dtype("int8"))
    assert caught.value.index == 1


def test_features_are_found_past_lengths_of_five_bytes():
    size = 1 << 28
    last = example_bytes.entry_opening("t", "int", 1) + b"\7"
    first = example_bytes.entry_opening("x", "raw", size)
    opening = example_bytes.opening(example_bytes.FIRST, len(first) + size + len(last)) + first
    data = np.zeros(framing.OVERHEAD + len(opening) + size + len(last), np.uint8)  # most of it is never touched
    data.data[12 : 12 + len(opening)] = opening
    data.data[-4 - len(last) : -4] = last
    table = FeatureTable.of(Records(data, np.array([len(data)])))
    assert len(table.runs("x", "raw", empty=False)[0]) == size
    assert table.runs("t", "int", empty=False) == [b"\7"]
