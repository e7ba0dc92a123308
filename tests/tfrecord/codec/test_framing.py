import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tfrecord import wire
from tfstream.tfrecord.codec import framing, varint
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.index import index_text

SIZES = {"few": [3, 0, 9], "uniform": [5] * 20, "mixed": [0, 1, 7, 2] * 5, "empty payloads": [0] * 20}


def block(sizes):
    rng = np.random.default_rng(0)
    return framing.frame_all([rng.bytes(size) for size in sizes])


@pytest.fixture(params=["small", "large"])
def either_check(request, monkeypatch):
    """Small records are checked in a copy, and large ones where they lie."""
    if request.param == "large":
        monkeypatch.setattr(framing, "LARGE_RECORD", 0)


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_small_intact_records_are_not_checked_one_by_one(sizes, monkeypatch):
    records = block(sizes * 5)
    unsigned = Records(np.array(records.data), records.sizes)
    unsigned.data[records.sizes.cumsum() - 1] ^= 1
    monkeypatch.setattr(framing, "masked_crc", None)
    framing.sign(unsigned)
    framing.check(unsigned)
    assert unsigned.data.tobytes() == records.data.tobytes()


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_a_flipped_bit_anywhere_is_blamed_on_its_record(sizes, either_check):
    records = block(sizes)
    framing.check(records)
    for position, owner in enumerate(np.repeat(np.arange(len(sizes)), records.sizes)):
        with pytest.raises(BadRecord) as caught:
            framing.check(wire.damaged(records, position, 1 << position % 8))
        assert caught.value.index == owner


@pytest.mark.parametrize("sizes", [[170] * 5000, [100, 300] * 2500], ids=["uniform", "mixed"])
def test_a_block_of_many_pieces_is_checked_by_few_calls(sizes, monkeypatch):
    records, calls, crc32c = block(sizes), [], framing.crc32c
    monkeypatch.setattr(framing, "crc32c", lambda data: calls.append(1) or crc32c(data))
    framing.check(records)
    assert len(calls) < 10
    with pytest.raises(BadRecord) as caught:
        framing.check(wire.damaged(records, len(records.data) - 5))
    assert caught.value.index == 4999


@pytest.mark.parametrize("first", [(20, 22), (42, 0), (21, 22), (21, 20), (-1, 43), (1 << 62, 21)])
def test_sizes_that_are_not_the_records_are_refused(first, either_check):
    records = block([5] * 20)
    with pytest.raises(BadRecord):
        framing.check(Records(records.data, np.array([*first, *records.sizes[2:]])))


def test_records_that_trade_their_crcs_are_refused(either_check):
    data = np.array(block([5] * 20).data).reshape(20, -1)
    data[[3, 4], -4:] = data[[4, 3], -4:]
    with pytest.raises(BadRecord):
        framing.check(Records(data.reshape(-1), np.full(20, 21)))


@given(st.lists(st.integers(16, 1 << 31), max_size=30), st.integers(0, 10**15))
def test_index_text_is_one_line_for_each_record(sizes, position):
    starts = np.cumsum([position, *sizes]).tolist()
    expected = "".join(f"{start} {size}\n" for start, size in zip(starts, sizes, strict=False))
    assert index_text(np.array(sizes, np.int64), position).decode() == expected


def test_index_text_goes_on_across_its_pieces():
    assert index_text(np.full(40_000, 25)).decode() == "".join(f"{25 * n} 25\n" for n in range(40_000))


@given(st.lists(st.lists(st.integers(0, 64).flatmap(lambda n: st.integers(0, (1 << n) - 1)), max_size=5), max_size=5))
def test_varints_by_the_array_are_those_made_one_by_one(runs):
    values, edges = np.array([v for run in runs for v in run], np.uint64), np.cumsum([0, *map(len, runs)])
    data, places = varint.encode(values, edges)
    pieces = [b"".join(map(wire.varint, run)) for run in runs]
    assert (data.tobytes(), places.tolist()) == (b"".join(pieces), np.cumsum([0, *map(len, pieces)]).tolist())
    decoded, counts = varint.decode(data, places)
    assert (decoded.tolist(), counts.tolist()) == (values.tolist(), edges.tolist())
