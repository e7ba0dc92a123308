"""Values that are stored as an image file, a tensor or deflated."""

import io
import pickle
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.tfrecord import wire
from tests.tfrecord.strategies import bits, value
from tfstream import CorruptionError, Error, Field, SchemaError, tfrecord
from tfstream.schema import encodings, json_form
from tfstream.schema.encoding_table import ENCODINGS
from tfstream.schema.encodings import tensor_pb2
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import frame_all

PIXELS = np.arange(48, dtype="u1").reshape(4, 4, 3)


def file_of(pixels, kind):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def decoded(field, data):
    return Decoder(Schema.of({"x": field})).decode(frame_all([wire.example(x=wire.strings(data))]))["x"][0]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("uint8", (3, 5)),
        ("uint8", (3, 5, 1)),
        ("uint8", (3, 5, 4)),
        ("uint16", (3, 5)),
        ("float32", (3, 5, 1)),
        ("float32", (3, 5)),
    ],
)
@pytest.mark.parametrize("varying", [False, True])
def test_png_is_lossless(tmp_path, dtype, shape, varying):
    images = value(Field(dtype, (2, *shape)), np.random.default_rng(0))
    field = Field(dtype, [None] * len(shape) if varying else shape, encoding="png")
    tfrecord.write(tmp_path / "a", {"x": images}, schema={"x": field})
    assert bits(list(tfrecord.load(tmp_path / "a")["x"])) == bits(list(images))


@pytest.mark.parametrize("kind", ["png", "jpeg"])
@pytest.mark.parametrize("declared", [("uint8", (4, 4, 3)), (bytes, ())])
def test_a_file_is_stored_untouched_and_an_array_is_encoded(tmp_path, kind, declared):
    file = file_of(PIXELS, kind)
    tfrecord.write(tmp_path / "a", {"x": [file, PIXELS]}, schema={"x": Field(*declared, encoding=kind)})
    assert tfrecord.load(tmp_path / "a", {"x": Field(bytes, encoding=kind)})["x"][0] == file
    pixels = tfrecord.load(tmp_path / "a", {"x": Field("uint8", (4, 4, 3), encoding=kind)})["x"]
    assert np.abs(pixels.astype(int) - PIXELS).max() <= (8 if kind == "jpeg" else 0)


def test_a_grey_file_fits_a_colour_field():
    field, file = Field("uint8", (None, None, 3), encoding="png"), file_of(PIXELS[:, :, 0], "png")
    assert Packer(Schema.of({"x": field})).row({"x": file}).endswith(file)
    assert bits(decoded(field, file)) == bits(PIXELS[:, :, [0, 0, 0]])


@pytest.mark.parametrize(
    ("field", "given", "message"),
    [
        (Field(bytes, encoding="png"), file_of(PIXELS, "jpeg"), "it is a jpeg"),
        (Field(bytes, encoding="png"), "photo.png", "does not fit"),
        (Field("uint8", (5, 4, 3), encoding="png"), file_of(PIXELS, "png"), r"\(4, 4, 3\) does not fit"),
        (Field("uint8", (4, 4), encoding="png"), file_of(PIXELS, "png"), "3 channels"),
        (Field("uint8", (4, 4), encoding="png"), file_of(np.ones((4, 4), "u2"), "png"), "16 bits"),
        (Field("uint8", (4, 4, 3), encoding="png"), file_of(PIXELS, "png")[:20], "damaged"),
        (Field("uint16", (4, 4, 3), encoding="png"), PIXELS, "encoding='zlib'"),
        (Field("uint8", (4, 4, 3), encoding="jpeg"), PIXELS / 255, "does not fit uint8"),
    ],
    ids=range(8),
)
def test_an_image_that_does_not_fit(field, given, message):
    with pytest.raises(SchemaError, match=f"x: .*{message}"):
        Packer(Schema.of({"x": field})).row({"x": given})


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_damaged_image_gives_pixels_or_an_error_of_ours(kind):
    file, refused = file_of(PIXELS, kind), 0
    for position in range(min(len(file), 250)):
        for data in (file[:position], file[:position] + b"\xfe" + file[position + 1 :]):
            try:
                assert decoded(Field("uint8", (4, 4, 3), encoding=kind), data).shape == (4, 4, 3)
            except Error:
                refused += 1
    assert refused > 50


def test_small_values_that_claim_to_be_huge():
    header = b"IHDR" + struct.pack(">II5B", 100_000, 100_000, 8, 2, 0, 0, 0)
    file = file_of(PIXELS, "png")
    with pytest.raises(CorruptionError, match="over the limit"):
        decoded(
            Field("uint8", (None, None, 3), encoding="png"),
            file[:12] + header + zlib.crc32(header).to_bytes(4, "big") + file[33:],
        )
    tensor = tensor_pb2.Tensor(dtype=1, shape={"axes": [{"size": 1 << 40}]}, floats=[1])
    with pytest.raises(CorruptionError, match="1 values do not make"):
        decoded(Field("float32", (None,), encoding="tensor"), tensor.SerializeToString())
    with pytest.raises(CorruptionError, match="more than the limit of 4 bytes"):
        decoded(Field("uint8", 4, encoding="zlib"), zlib.compress(bytes(1 << 20)))


def test_image_files_as_bytes_need_no_pillow(monkeypatch):
    file = file_of(PIXELS, "png")
    for name in ("PIL.Image", "PIL.PngImagePlugin"):
        monkeypatch.setitem(sys.modules, name, None)
    assert Packer(Schema.of({"x": Field(bytes, encoding="png")})).row({"x": file}).endswith(file)
    with pytest.raises(SchemaError, match="pip install pillow"):
        decoded(Field("uint8", (4, 4, 3), encoding="png"), file)


_REVERSED = """
from tfstream.schema.encodings.raw import Raw

class Reversed(Raw):
    def pack(self, field, value):
        return value.tobytes()[::-1]

    def unpack(self, field, data, shape):
        return super().unpack(field, bytes(data)[::-1], shape)

ENCODING = Reversed()
"""


def test_a_new_encoding_is_one_file_and_one_name(tmp_path, monkeypatch):
    (tmp_path / "reversed.py").write_text(_REVERSED)
    monkeypatch.setattr(encodings, "__path__", [*encodings.__path__, str(tmp_path)])
    monkeypatch.setattr("tfstream.schema.field.ENCODINGS", (*ENCODINGS, "reversed"))
    schema = {"x": Field("uint8", (None, None, 3), encoding="reversed")}
    with tfstream.Producer(tmp_path / "root", "s", schema=schema) as producer:
        producer.send({"x": PIXELS})
    assert np.array_equal(tfstream.open(tmp_path / "root", "s").read()["x"][0], PIXELS)
    [shard] = (tmp_path / "root" / "s").glob("*.tfrecord")
    assert PIXELS.tobytes()[::-1] in shard.read_bytes()


def jpeg_of(pixels, quality):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg", quality=quality)
    return file.getvalue()


@pytest.mark.parametrize("form", [("uint8", (4, 4, 3)), ("bytes", ())])
@pytest.mark.parametrize(("options", "quality"), [(None, 95), ({}, 95), ({"quality": np.int64(30)}, 30)])
def test_a_jpeg_has_the_quality_of_its_field(form, options, quality):
    field = Field(*form, encoding="jpeg", options=options)
    assert Packer(Schema.of({"x": field})).row({"x": PIXELS})[4:] == jpeg_of(PIXELS, quality)
    text = json_form.dumps(Schema.of({"x": field}))
    assert ("options" in text) == bool(options)
    for copy in (json_form.loads(text).fields["x"], pickle.loads(pickle.dumps(field)), eval(repr(field))):
        assert copy == field and copy.options == (options or {})
    assert (field == Field(*form, encoding="jpeg")) == (not options)


@pytest.mark.parametrize(
    ("encoding", "options", "said"),
    [
        ("jpeg", {"qualty": 75}, "unknown option 'qualty': the encoding 'jpeg' takes quality"),
        ("png", {"quality": 75}, "unknown option 'quality': the encoding 'png' takes none"),
        (None, {"quality": 75}, "a field with no encoding takes none"),
        ("jpeg", 75, "options are a dict"),
        *[("jpeg", {"quality": bad}, "whole number from 1 to 100") for bad in (0, 101, 0.75, True, "75", None)],
    ],
)
def test_a_wrong_option_is_refused(encoding, options, said):
    with pytest.raises(SchemaError, match=said):
        Field("uint8", (4, 4, 3), encoding=encoding, options=options)


def test_producers_follow_a_streams_options_and_readers_ignore_them(tmp_path):
    def send(root, **options):
        with tfstream.Producer(root, "s", schema={"x": Field("bytes", encoding="jpeg", options=options)}) as producer:
            producer.send({"x": PIXELS})

    roots = [tmp_path / "a", tmp_path / "b"]
    send(roots[0], quality=30)
    send(roots[0])
    with pytest.raises(SchemaError, match=r"x has the options .*30. in the stream, not .*95"):
        send(roots[0], quality=95)
    send(roots[1])
    send(roots[1], quality=95)
    send(tmp_path / "c", quality=60)
    batches = tfstream.Reader([*roots, tmp_path / "c"], "s", batch_size=1, follow=False)
    assert sorted(batch["x"][0] for batch in batches) == sorted(jpeg_of(PIXELS, q) for q in (30, 30, 95, 95, 60))


def test_zlib_data_of_many_steps_comes_back_writable():
    values = np.random.default_rng(0).integers(0, 1000, 200_000)
    back = decoded(Field("int64", (None,), encoding="zlib"), zlib.compress(values.tobytes()))
    assert np.array_equal(back, values) and back.flags.writeable and back.flags.aligned
