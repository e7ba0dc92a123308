"""TensorFlow and the `tfrecord` package read what we write, and we read what they write."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings

from tests.tfrecord.strategies import NUMBERS, bits, columns_of, datasets, value
from tfstream import Field, SchemaError, tfrecord
from tfstream.schema.packer import Packer
from tfstream.schema.schema import stores_shape
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import frame_all


def restored(field, values):
    """A field's value from the values of its feature, as TensorFlow's parser gave them."""
    if field.encoding == "tensor":
        tensor = tf.io.parse_tensor(values[0], tf.string if field.dtype.kind in "SU" else field.dtype)
        values = np.asarray(tensor.numpy(), object if field.dtype.kind in "SU" else None).reshape(-1)
    elif field.encoding == "zlib":
        values = np.frombuffer(tf.io.decode_compressed(values[0], "ZLIB").numpy(), field.dtype)
    elif values.dtype == object and field.dtype.kind not in "SU":
        values = np.frombuffer(values[0], field.dtype)
    if field.dtype.kind in "SU":
        return [item.decode() if field.dtype.kind == "U" else item for item in values]
    return values.astype(field.dtype).tobytes()


@settings(max_examples=60)
@given(datasets(counts=(1, 5, 30)))
def test_tensorflow_parses_our_records_and_we_parse_its_copies(dataset):
    schema, samples = dataset
    packer, columns = Packer(schema), columns_of(schema, samples)
    payloads = [bytes(payload) for payload in Encoder(schema).encode(packer.rows(columns)).payloads()]
    kinds = {"float": tf.float32, "int": tf.int64, "raw": tf.string, "strings": tf.string}
    spec = {slot.feature: tf.io.VarLenFeature(kinds[slot.kind]) for slot in packer.layout.slots}
    parsed = {
        key: np.split(sparse.values.numpy(), np.searchsorted(sparse.indices[:, 0], range(1, len(samples))))
        for key, sparse in tf.io.parse_example(payloads, spec).items()
    }
    for key, field in schema.fields.items():
        for index, sample in enumerate(samples[:5]):
            expected = list(sample[key].flat) if field.dtype.kind in "SU" else sample[key].tobytes()
            assert restored(field, parsed[f"{key}/value" if stores_shape(field) else key][index]) == expected
            assert not stores_shape(field) or tuple(parsed[f"{key}/shape"][index]) == sample[key].shape
    copies = frame_all([tf.train.Example.FromString(payload).SerializeToString() for payload in payloads])
    assert bits(Decoder(schema).decode(copies)) == bits(columns)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_files_go_both_ways(tmp_path, compression):
    columns = {"x": np.random.default_rng(0).random((30_000, 9), np.float32), "t": np.arange(30_000) - 9}
    tfrecord.write(tmp_path / "ours", columns, compression=compression)
    payloads = next(iter(tf.data.TFRecordDataset(str(tmp_path / "ours"), compression).batch(10**5))).numpy()
    spec = {"x": tf.io.FixedLenFeature([9], tf.float32), "t": tf.io.FixedLenFeature([], tf.int64)}
    assert bits({key: column.numpy() for key, column in tf.io.parse_example(payloads, spec).items()}) == bits(columns)
    with tf.io.TFRecordWriter(str(tmp_path / "theirs"), compression) as writer:
        for payload in payloads:
            writer.write(tf.train.Example.FromString(payload).SerializeToString())
    assert bits(tfrecord.load(tmp_path / "theirs", {"x": Field("float32", 9), "t": Field("int64")})) == bits(columns)
    assert bits(tfrecord.load(tmp_path / "theirs")) == bits({**columns, "t": columns["t"][:, None]})


def bytes_file(path, values):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for data in values:
            feature = {"x": tf.train.Feature(bytes_list=tf.train.BytesList(value=[data]))}
            writer.write(tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString())
    return path


@pytest.mark.parametrize("dtype", [*NUMBERS, "complex128", "bytes"])
def test_serialized_tensors(tmp_path, dtype):
    field = Field(dtype, (None, None), encoding="tensor")
    array = value(Field(dtype, (2, 3)), np.random.default_rng(0))
    filled = np.full((2, 2), b"x" if dtype == "bytes" else 1, array.dtype)
    listed = tf.make_tensor_proto(filled[0, 0], tf.as_dtype(array.dtype), (2, 2))
    values = [
        tf.io.serialize_tensor(array).numpy(),
        tf.io.serialize_tensor(array[:0]).numpy(),
        listed.SerializeToString(),
    ]
    path = bytes_file(tmp_path / "a", values)
    assert bits(list(tfrecord.load(path, {"x": field})["x"])) == bits([array, array[:0], filled])
    with pytest.raises(SchemaError, match=f"record 0 .*x: the tensor holds {dtype}, not"):
        tfrecord.load(path, {"x": Field("int8" if dtype != "int8" else "bool", (None, None), encoding="tensor")})


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 1), ("uint8", 2), ("uint8", 3), ("uint8", 4), ("uint16", 1)])
def test_png_goes_both_ways(tmp_path, dtype, channels):
    image = value(Field(dtype, (5, 7, channels)), np.random.default_rng(0))
    schema = {"x": Field(dtype, (None, None, channels), encoding="png")}
    theirs = bytes_file(tmp_path / "theirs", [tf.io.encode_png(image).numpy()])
    assert bits(tfrecord.load(theirs, schema)["x"][0]) == bits(image)
    tfrecord.write(tmp_path / "ours", [{"x": image}], schema=schema)
    stored = tfrecord.load(tmp_path / "ours", {"x": Field(bytes)})["x"][0]
    assert bits(tf.io.decode_png(stored, dtype=dtype).numpy()) == bits(image)


def test_sequence_examples(tmp_path):
    with tfrecord.Writer(tmp_path / "a") as writer:
        steps = {"ids": [[1, -2], [], np.arange(200)], "x": np.full((2, 3), 0.1), "words": [["é", b"\0"], "b"]}
        writer.write_sequence({"id": 7, "name": "n"}, steps)
    (payload,) = tfrecord.records(tmp_path / "a")
    context, lists = tf.io.parse_single_sequence_example(
        payload,
        {"id": tf.io.FixedLenFeature([], tf.int64), "name": tf.io.FixedLenFeature([], tf.string)},
        {
            key: tf.io.RaggedFeature(kind)
            for key, kind in {"ids": tf.int64, "x": tf.float32, "words": tf.string}.items()
        },
    )
    expected = {
        "ids": [[1, -2], [], list(range(200))],
        "x": [[float(np.float32(0.1))] * 3] * 2,
        "words": [["é".encode(), b"\0"], [b"b"]],
    }
    assert (context["id"], context["name"]) == (7, b"n")
    assert {key: ragged.to_list() for key, ragged in lists.items()} == expected
    ((context, lists),) = tfrecord.read_sequences(tmp_path / "a")
    assert bits(context) == bits({"id": np.array([7]), "name": np.array([b"n"], object)})
    assert {key: [step.tolist() for step in steps] for key, steps in lists.items()} == expected
    assert lists["ids"][1].dtype == np.int64


def test_the_tfrecord_package_reads_our_file_and_makes_the_same_index(tmp_path):
    tfrecord.write(tmp_path / "a.tfrecord", {"t": np.arange(300), "s": [b"x" * n for n in range(300)]})
    code = """
from tfrecord.reader import tfrecord_loader
from tfrecord.tools.tfrecord2idx import create_index
create_index("a.tfrecord", "theirs")
samples = list(tfrecord_loader("a.tfrecord", "a.tfindex", {"t": "int", "s": "byte"}, shard=(1, 3)))
assert [(s["t"][0], len(s["s"])) for s in samples] == [(n, n) for n in range(100, 200)]
"""
    # Its protobuf messages clash with TensorFlow's, and it imports PyTorch if it can.
    subprocess.run([sys.executable, "-c", "import sys; sys.modules['torch'] = None" + code], cwd=tmp_path, check=True)
    assert (tmp_path / "theirs").read_bytes() == (tmp_path / "a.tfindex").read_bytes()
