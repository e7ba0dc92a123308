"""The encoding `shuffle`, against a plain reading of its description in docs/schema.md."""

import tracemalloc
import zlib

import numpy as np
import pytest

from benchmarks import workloads
from tfstream import CorruptionError, Field, SchemaError, limits, tfrecord
from tfstream.schema.encodings import deflate, shuffle
from tfstream.schema.encodings.shuffle import ENCODING

DTYPES = ["bool", "uint8", "uint16", "float16", "float32", "float64", "complex64", "complex128", "datetime64[ns]"]
SHAPES = [(), (0,), (3,), (700,), (5, 0), (300, 3), (2, 8), (40, 9), (None,), (None, 2), (3, None), (None, None, 2)]


def planes_of(field, value):
    size = min(value.itemsize, 8)
    channels = field.shape[-1] if len(field.shape) > 1 and field.shape[-1] in range(1, 9) else 1
    lag = channels * value.itemsize // size
    raw = value.tobytes()
    words = [0] * lag + [int.from_bytes(raw[start : start + size], "little") for start in range(0, len(raw), size)]
    bias = int.from_bytes(b"\x80" * size, "little")
    changes = [(word - before + bias) % 256**size for before, word in zip(words, words[lag:], strict=False)]
    data = b"".join(change.to_bytes(size, "little") for change in changes)
    return b"".join(data[plane :: lag * size] for plane in range(lag * size))


@pytest.fixture(params=["isal", "zlib"])
def library(request, monkeypatch):
    if request.param == "zlib":
        monkeypatch.setattr(deflate, "library", lambda: zlib)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_bits_of_any_shape_come_back_from_the_documented_form(tmp_path, monkeypatch, library, dtype):
    monkeypatch.setattr(shuffle, "_BLOCK_BYTES", 256)
    monkeypatch.setattr(shuffle, "_PART_BYTES", 300)
    monkeypatch.setattr(deflate, "INFLATE_BYTES", 333)
    monkeypatch.setattr(deflate, "_STEP_BYTES", 101)
    rng = np.random.default_rng(0)
    schema = {str(n): Field(dtype, shape, encoding="shuffle") for n, shape in enumerate(SHAPES)}
    samples = [{}, {}, {}]
    for key, field in schema.items():
        for number, sample in enumerate(samples):
            shape = [7 * number if n is None else n for n in field.shape]
            noise = rng.integers(0, 2 if dtype == "bool" else 256, (*shape, field.dtype.itemsize), np.uint8)
            sample[key] = value = np.array(noise.view(field.dtype)[..., 0], order="F")
            assert zlib.decompress(ENCODING.pack(field, value)) == planes_of(field, value)
    tfrecord.write(tmp_path / "a.tfrecord", samples, schema=schema)
    loaded = tfrecord.load(tmp_path / "a.tfrecord")
    for number, sample in enumerate(samples):
        for key, value in sample.items():
            found = np.asarray(loaded[key][number])
            assert (found.dtype, found.shape, found.tobytes()) == (value.dtype, value.shape, value.tobytes())


def test_a_turbulent_field_shrinks_and_noise_does_not_grow(library):
    smooth = workloads.field(1, (256, 256), steps=2)[0]
    noise = np.random.default_rng(0).integers(0, 2**32, smooth.shape, np.uint32).view(np.float32)
    field = Field("float32", smooth.shape, encoding="shuffle")
    for value, most in (smooth, 0.75), (noise, 1.001):
        data = ENCODING.pack(field, value)
        assert len(data) < most * value.nbytes
        assert ENCODING.unpack(field, data, field.shape).tobytes() == value.tobytes()


@pytest.mark.parametrize("encoding", ["shuffle", "zlib"])
@pytest.mark.parametrize("shape", [(200,), (None,)])
def test_damaged_bytes_are_an_error_or_change_nothing(tmp_path, library, encoding, shape):
    schema = {"x": Field("float32", shape, encoding=encoding)}
    value = np.linspace(0, 1, 200, dtype=np.float32)
    tfrecord.write(tmp_path / "good.tfrecord", [{"x": value}], schema=schema)
    data = tfrecord.load(tmp_path / "good.tfrecord", {"x": Field("bytes")})["x"][0]
    places = range(0, len(data), 23)
    cut = [data[:size] for size in (*places, len(data) - 1)] + [zlib.compress(bytes(n)) for n in (799, 801)]
    flipped = [data[:place] + bytes([data[place] ^ 16]) + data[place + 1 :] for place in places]
    for damaged in cut + flipped:
        tfrecord.write(tmp_path / "bad.tfrecord", [{"x": data}, {"x": damaged}])
        try:
            found = tfrecord.load(tmp_path / "bad.tfrecord", schema)["x"][1]
        except (CorruptionError, SchemaError) as error:
            assert "record 1" in str(error)
        else:
            assert damaged in flipped and np.array_equal(found, value)


def test_inflation_is_bounded(monkeypatch, library):
    bomb = zlib.compress(bytes(32 << 20), 1)
    monkeypatch.setattr(limits, "INFLATED_BYTES", 2 << 20)
    field = Field("float32", (None, None), encoding="shuffle")
    tracemalloc.start()
    try:
        for shape in (4, 4), (None, 4), (1 << 20, 1 << 20):
            with pytest.raises(CorruptionError, match="more than the limit"):
                ENCODING.unpack(field, bomb, shape)
        with pytest.raises(SchemaError, match="4 bytes do not make"):
            ENCODING.unpack(field, zlib.compress(bytes(4)), (1 << 9, 1 << 9))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
