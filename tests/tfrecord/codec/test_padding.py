"""Integers take little more room than the shortest varints, whichever way they are written."""

import numpy as np
import pytest

import tfstream
from tests.tfrecord import wire
from tfstream import Field, tfrecord
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import varint
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import Records


def tokens(kind, shape):
    rng = np.random.default_rng(0)
    values = rng.integers(20_000, 50_000, shape, np.int32)
    if kind == "zipf":
        values = np.exp(rng.random(shape) * np.log(50_000)).astype(np.int32)
    elif kind == "one large":
        values %= 100
        values[0, 3] = 2**30
    elif kind == "one -100":
        values[0, 3] = -100
    else:
        values[rng.random(shape) < kind] = -100
    return values


def plain_bytes(values):
    """The size of these rows as records, with the shortest varints."""
    unsigned = values.astype(np.uint64)
    return values.size + sum(np.count_nonzero(unsigned >> np.uint64(n)) for n in range(7, 64, 7)) + 32 * len(values)


@pytest.mark.parametrize("kind", ["one -100", "one large", "zipf", 0.01, 0.5, 0.95])
@pytest.mark.parametrize("shape", [(256,), (None,), (4, 64)])
def test_streams_and_files_stay_near_the_shortest_varints(tmp_path, kind, shape):
    values = tokens(kind, (300, 256)).reshape(300, *[n or -1 for n in shape])
    schema = {"x": Field("int32", shape)}
    with tfstream.Producer(tmp_path, "s", schema=schema) as producer:
        for block in np.split(values, [1, 2, 100]):
            producer.send_batch({"x": block})
            producer.flush()
    tfrecord.write(tmp_path / "file.tfrecord", {"x": values}, schema=schema)
    for path in [tmp_path / "file.tfrecord", *(tmp_path / "s").glob("*.tfrecord*")][:2]:
        assert plain_bytes(values) * 0.9 < path.stat().st_size < plain_bytes(values) * 1.2
    assert np.array_equal(list(tfrecord.load(tmp_path / "file.tfrecord")["x"]), values)
    batch = tfstream.Replay(tmp_path, "s", batch_size=200, seed=0).sample()
    assert np.array_equal(list(batch["x"]), values[batch.offsets])


def test_a_large_sample_stays_near_the_shortest_varints(tmp_path):
    values = tokens("one -100", (1, 1_100_000))
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send({"x": values[0]})
    assert sum(path.stat().st_size for path in (tmp_path / "s").glob("*.*")) < plain_bytes(values) * 1.01
    assert np.array_equal(tfstream.Replay(tmp_path, "s", batch_size=1).sample()["x"], values)


def test_an_outlier_costs_only_its_own_block_and_field_their_layout():
    schema = Schema.of({"x": Field("int32", 64), "y": Field("int32", 64), "t": Field("int64")})
    encoder = Encoder(schema)
    clean = {"x": tokens(0, (50, 64)), "y": tokens(0, (50, 64)), "t": np.arange(50)}
    clean["y"][7, 7] = 0
    blocks = [clean, {**clean, "x": tokens("one -100", (50, 64))}, clean]
    before, odd, after = (encoder.encode(Packer(schema).rows(block)) for block in blocks)
    assert before.common_size() and after.data.tobytes() == before.data.tobytes()
    assert (odd.sizes - before.sizes).tolist() == [7] + [0] * 49
    decoded = Decoder(schema).decode(Records.join([before, odd, after]))
    assert all(np.array_equal(decoded[key], np.concatenate([block[key] for block in blocks])) for key in clean)


def test_negative_scalars_keep_the_layout():
    schema = Schema.of({"reward": Field("int64")})
    assert Encoder(schema).encode(Packer(schema).rows({"reward": np.arange(-1, 50)})).common_size()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_arrays_of_varints_equal_those_made_one_by_one(monkeypatch, dtype):
    monkeypatch.setattr(varint, "_PIECE", 64)
    rng = np.random.default_rng(0)
    for most_bits in (7, 14, 28, 29, 56, 57, 64):
        bits = rng.integers(0, 2**64, 500, np.uint64) >> rng.integers(64 - most_bits, 64, 500, np.uint64)
        values = bits.astype(dtype)
        edges = np.sort([0, 0, 64, 500, 500, *rng.integers(0, 500, 20)])
        expected = [wire.varint(value % 2**64) for value in values.tolist()]
        data, positions = varint.encode(values, edges)
        assert data.tobytes() == b"".join(expected) and varint.total_bytes(values) == len(data)
        assert positions.tolist() == [sum(map(len, expected[:edge])) for edge in edges]
        decoded, counts = varint.decode(data, positions)
        assert np.array_equal(decoded.astype(dtype), values) and np.array_equal(counts, edges)
