"""Torn and damaged files give all that is sound, and then an error that says where."""

import gzip
import tracemalloc

import numpy as np
import pytest

from tests.tfrecord import wire
from tfstream import CorruptionError, Field, SchemaError, tfrecord
from tfstream.tfrecord.codec import framing

PAYLOADS = [wire.example(t=wire.ints(n)) for n in range(3)]
DATA = b"".join(map(framing.frame, PAYLOADS))
SIZE = len(DATA) // 3


def until_error(items, kind=CorruptionError):
    """How many items came, and the message after them."""
    count = 0
    with pytest.raises(kind) as caught:
        for _ in items:
            count += 1
    return count, str(caught.value)


@pytest.mark.parametrize("read", [tfrecord.records, tfrecord.read, tfrecord.read_sequences])
def test_cut_or_flipped_anywhere(tmp_path, read):
    path = tmp_path / "a"
    for position in range(len(DATA)):
        flipped = DATA[:position] + bytes([DATA[position] ^ 0x10]) + DATA[position + 1 :]
        for data in [flipped, DATA[:position]] if position % SIZE else [flipped]:
            path.write_bytes(data)
            count, message = until_error(read(path))
            assert count == position // SIZE
            assert message.startswith(f"{path}: record {count} at byte {count * SIZE}: ")


def test_a_torn_last_record_says_what_repair_keeps(tmp_path):
    (tmp_path / "a").write_bytes(DATA + DATA[:5])
    assert (
        f"repair` would keep the 3 records before it ({len(DATA)} bytes)"
        in until_error(tfrecord.read(tmp_path / "a"))[1]
    )
    for read in (tfrecord.load, tfrecord.File):
        with pytest.raises(CorruptionError, match=f"record 3 at byte {len(DATA)}"):
            read(tmp_path / "a")


def test_zeros_from_preallocation(tmp_path):
    (tmp_path / "a").write_bytes(DATA + bytes(4096))
    assert until_error(tfrecord.records(tmp_path / "a"))[0] == 3


def test_damage_deep_in_a_file(tmp_path):
    path = tmp_path / "a.tfrecord"
    tfrecord.write(path, {"x": np.zeros((50_000, 8))})
    data, size = bytearray(path.read_bytes()), path.stat().st_size // 50_000
    data[41_234 * size + 40] ^= 1
    path.write_bytes(data)
    message = f"{path}: record 41234 at byte {41_234 * size}: its CRC does not match"
    assert until_error(tfrecord.read(path)) == (41_234, message)
    file = tfrecord.File(path)
    assert len(file[41_235:]["x"]) == 8765
    assert until_error(file[chosen] for chosen in [[7, 41_234]]) == (0, message)


def test_the_first_misfit_is_reported_whichever_field_has_it(tmp_path):
    good, one = wire.ints(1), wire.floats(1)
    payloads = [wire.example(a=good, b=good), wire.example(a=good, b=one), wire.example(a=one, b=good)]
    samples = tfrecord.read(wire.save(tmp_path / "a", payloads), {"a": Field("int64"), "b": Field("int64")})
    count, message = until_error(samples, SchemaError)
    assert count == 1
    assert f"record 1 at byte {len(payloads[0]) + 16}: b: " in message


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [(1 << 31) - 1, 1 << 31, 1 << 63])
def test_a_false_length_allocates_nothing(tmp_path, wrap, length):
    (tmp_path / "a").write_bytes(wrap(DATA + framing.head(length) + bytes(100)))
    tracemalloc.start()
    try:
        count, message = until_error(tfrecord.records(tmp_path / "a"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (count, peak < 16 << 20) == (3, True)
    assert ("cut short" if length < 1 << 31 else "over the limit") in message


@pytest.mark.parametrize(
    "data", [b"a,b,c\n1,2,3\n4,5,6\n", b"x^ looks like zlib", gzip.compress(b"some other text", mtime=0)]
)
def test_what_is_not_a_tfrecord_file(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    assert "not a TFRecord file" in until_error(tfrecord.records(tmp_path / "a"))[1]


def test_compressed_data_that_is_cut_or_damaged(tmp_path):
    whole = gzip.compress(DATA, 0)
    for data, count in ((whole[:-3], 3), (whole[:-20], 2), (whole + b"more than a header of junk", 3)):
        (tmp_path / "a").write_bytes(data)
        assert until_error(tfrecord.records(tmp_path / "a"))[0] == count
    (tmp_path / "a").write_bytes(whole[:-8] + bytes(8))
    assert "gzip data is damaged" in until_error(tfrecord.records(tmp_path / "a"))[1]


@pytest.mark.parametrize("other", [[1, 2, 3], [3, 2], [2] * 300 + [3, 1] + [2] * 300])
def test_swapped_indexes_are_named_and_never_give_wrong_bytes(tmp_path, other):
    own = [2] * 602 if len(other) > 3 else [2, 3]
    for name, sizes in (("a", own), ("b", other)):
        tfrecord.write(tmp_path / f"{name}.tfrecord", {"x": [bytes(size) for size in sizes]})
    (tmp_path / "b.tfindex").replace(tmp_path / "a.tfindex")
    with pytest.raises(CorruptionError, match=r"the index .*a\.tfindex does not match"):
        tfrecord.File(tmp_path / "a.tfrecord")[:]


@pytest.mark.parametrize("text", ["0 {0} 1\n", "zero\n", "0 {0}\n0 {0}\n", "0 -5\n", "0 " + "9" * 30, "\xff", ""])
def test_a_bad_index_is_named(tmp_path, text):
    (tmp_path / "a.idx").write_bytes(text.format(SIZE).encode("latin-1"))
    with pytest.raises(CorruptionError, match=r"a\.idx"):
        tfrecord.File(wire.save(tmp_path / "a", PAYLOADS))


def test_an_index_and_a_schema_as_an_editor_saves_them(tmp_path):
    (tmp_path / "own").write_bytes(f"\ufeff0 {SIZE}\r\n{SIZE}\t{SIZE} \r\n\r\n{2 * SIZE} {SIZE}".encode())
    (tmp_path / "a.schema.json").write_bytes('\ufeff{"fields": [\r\n{"path": ["t"], "dtype": "int8"}]}\r\n'.encode())
    file = tfrecord.File(wire.save(tmp_path / "a", PAYLOADS), index=tmp_path / "own")
    assert file[:]["t"].tobytes() == b"\0\1\2"
    (tmp_path / "a.schema.json").write_text("{")
    with pytest.raises(SchemaError, match=r"a\.schema\.json: not a valid schema"):
        tfrecord.load(tmp_path / "a")
