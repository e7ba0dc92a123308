"""Records that lie apart in mapped shards decode as a copy of them does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.tfrecord.codec.reference import only_the_reference
from tfstream.schema.schema import Schema
from tfstream.store.read.root_source import RootSource
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.fixed_layout import FixedLayoutReader
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.scattered import Scattered


def batch(count, values, number, pair=0):
    return {
        "x": np.random.default_rng(number % 99).random((count, values), np.float32),
        "n": number + np.arange(count),
        "pair": np.full((count, 2), pair, np.int32),
        "flag": np.arange(count) % 2 == 0,
        "pixels": np.full((count, 3), number % 251, np.uint8),
    }


def stored(root, values):
    """Twelve samples in each of several layouts and shards."""
    for numbers in ([0, 300], [1 << 30], [-20], [5, 1 << 50]):
        with tfstream.Producer(root, "s") as producer:
            for number in numbers:
                producer.send_batch(batch(12, values, number, -1 if number == 300 else 0))
                producer.flush()
    view = RootSource(root, "s")
    return view, Decoder(view.refresh().schema)


@pytest.fixture(scope="module", params=[3, 600, 1100, 4200], ids=["small", "medium", "large", "larger"])
def stream(request, tmp_path_factory):
    return stored(tmp_path_factory.mktemp("root"), request.param)


def reference(decoder, records):
    with only_the_reference():
        return Decoder(decoder.schema).decode(records)


def same(ours, theirs):
    assert list(ours) == list(theirs)
    for key, column in ours.items():
        np.testing.assert_array_equal(column, theirs[key], strict=True)
        assert column.flags.writeable and column.flags.c_contiguous and column.flags.aligned


@settings(max_examples=40)
@given(st.lists(st.integers(0, 71), min_size=1, max_size=40), st.sampled_from([None, ["n", "pixels"]]))
def test_any_draw_is_what_the_decoder_gives(stream, offsets, fields):
    view, decoder = stream
    decoder = Decoder(decoder.schema.select(fields)) if fields else decoder
    offsets = np.array([*offsets, 0, 71])
    records = view.take(offsets)
    assert view.scatter(offsets).collect().data.tobytes() == records.data.tobytes()
    same(decoder.decode(view.scatter(offsets)), reference(decoder, records))


@pytest.mark.parametrize("apart", [False, True])
def test_no_damaged_byte_gets_through(stream, apart):
    view, decoder = stream
    records = view.take(np.arange(72))
    same(decoder.decode(view.scatter(np.arange(72))), reference(decoder, records))
    assert FixedLayoutReader(decoder.layout).read(records)[1] == []
    starts, last = records.sizes.cumsum() - records.sizes, int(records.sizes[-1])
    for back in {*range(1, 100), *range(last - 60, last + 1), last // 2}:
        data = records.data.copy()
        data[-back] ^= 4
        with pytest.raises(BadRecord) as raised:
            decoder.decode(Scattered(data, starts, records.sizes) if apart else Records(data, records.sizes))
        assert raised.value.index == 71


@pytest.mark.parametrize("first", range(0, 72, 12))
def test_a_draw_of_one_layout_is_what_the_decoder_gives_unless_any_byte_is_damaged(stream, first):
    view, decoder = stream
    for count in (1, 30, 20):
        offsets = first + np.arange(count) % 12
        records = view.take(offsets)
        same(decoder.decode(view.scatter(offsets)), reference(decoder, records))
    size = records.common_size()
    for place in {*range(60), *range(size)[-110:]}:
        data = records.data.copy()
        data[7 * size + place] ^= 1 << place % 8
        with pytest.raises(BadRecord) as raised:
            decoder.decode(Scattered(data, size * np.arange(20), records.sizes))
        assert raised.value.index == 7


def test_a_crowd_with_a_few_odd_records(stream):
    view, decoder = stream
    offsets = np.random.default_rng(0).integers(24, 36, 1500)
    offsets[::25] = np.arange(60)
    records = view.take(offsets)
    same(decoder.decode(view.scatter(offsets)), reference(decoder, records))
    ends = records.sizes.cumsum()
    for row in (50, 51):
        data = records.data.copy()
        data[ends[row] - 6] ^= 1
        with pytest.raises(BadRecord) as raised:
            decoder.decode(Scattered(data, ends - records.sizes, records.sizes))
        assert raised.value.index == row


def test_two_layouts_of_one_size_and_values_that_do_not_fit(tmp_path):
    for a, b in ((1 << 20, 0), (0, 1 << 20), (0, 0)):
        with tfstream.Producer(tmp_path, "s") as producer:
            producer.send({"a": a, "b": b})
    view = RootSource(tmp_path, "s")
    assert Decoder(view.refresh().schema).decode(view.take(np.arange(3)))["a"].tolist() == [1 << 20, 0, 0]
    assert tfstream.open(tmp_path, "s").take([0, 1, 2])["b"].tolist() == [0, 1 << 20, 0]
    narrow = Decoder(Schema.of({"a": tfstream.Field("int8")}))
    for records in (view.take(np.array([0, 2])), view.scatter(np.array([0, 0]))):
        with pytest.raises(tfstream.SchemaError, match="does not fit int8"):
            narrow.decode(records)
    assert tfstream.open(tmp_path, "s").take([0, 1])["b"].tolist() == [0, 1 << 20]


def test_mappings_follow_a_growing_shard_and_end_with_the_view(tmp_path):
    def mapped():
        with open("/proc/self/maps") as maps:
            return sum(str(tmp_path) in line for line in maps)

    view = RootSource(tmp_path, "s")
    with tfstream.Producer(tmp_path, "s", shard_bytes=100_000) as producer:
        for start in range(0, 200, 5):
            producer.send_batch(batch(5, 600, start))
            producer.flush()
            offsets = np.arange(start + 5)[::-1]
            found = view.scatter(offsets)
            assert Decoder(view.state.schema).decode(found)["n"].tolist() == offsets.tolist()
    assert mapped() == len(view.shards()) > 4
    view.close()
    assert len(found.collect()) == 200
    del found
    assert mapped() == 0
