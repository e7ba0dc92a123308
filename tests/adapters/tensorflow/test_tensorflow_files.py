"""The parser, the dataset over files, and stock tf.data as the judge of a daemon's shards."""

import io

import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.adapters import zoo
from tests.support import tfstream_command
from tfstream import Field, SchemaError, tfrecord
from tfstream.schema import tree
from tfstream.tfrecord.codec.schemaless_encoder import example


def assert_files(adapter, paths, schema=None):
    expected = list(tfrecord.read(paths, schema))
    batches = list(adapter.file_dataset(paths, schema, batch_size=4))
    for start, batch in zip(range(0, len(expected), 4), batches, strict=True):
        zoo.assert_batch(batch, expected[start : start + 4])
    for found, sample in zip(adapter.file_dataset(paths, schema), expected, strict=True):
        zoo.assert_same(found, sample)


def numbers(batches):
    return [t for batch in batches for t in batch["t"].numpy().tolist()]


def test_files_of_every_kind_of_field_and_compression(adapter, tmp_path):
    samples = zoo.samples(zoo.SCHEMA, 9)
    for number, compression in enumerate([None, "gzip", "zlib"]):
        tfrecord.write(tmp_path / f"{number}.tfrecord", samples[number::3], schema=zoo.SCHEMA, compression=compression)
    assert_files(adapter, tmp_path)


def test_older_records_read_as_the_default(adapter, tmp_path):
    schema = {"t": Field("int64"), **zoo.DEFAULTS}
    tfrecord.write(tmp_path / "0.tfrecord", {"t": np.arange(2)})
    tfrecord.write(tmp_path / "1.tfrecord", zoo.samples(schema, 3), schema=schema)
    assert_files(adapter, tmp_path)


def test_other_writers_files(adapter, tmp_path):
    path = tmp_path / "a.tfrecord"
    with tfrecord.Writer(path) as writer:
        for h in 1, 3, 2:
            rest = {"small": [h, 255], "double": [0.5] * h, "t": h}
            writer.write_record(example({"pixels": bytes(range(6 * h)), "h": h, "w": 2, "all": [h, 2, 3], **rest}))
    schema = {"h": Field("int64"), "small": Field("uint8", (2,)), "double": Field("float64", (None,))}
    for source in ("h", "w"), "all":
        assert_files(adapter, path, {**schema, "pixels": Field("uint8", (None, None, 3), shape_from=source)})
    assert numbers(adapter.file_dataset(path, batch_size=2)) == [1, 3, 2]


def test_the_parser_is_a_graph_of_stock_ops_with_static_shapes(tf, adapter):
    schema = {key: zoo.SCHEMA[key] for key in ("pair", "rows", "columns", "png", "png_any", "str")}
    function = tf.function(adapter.parser(schema)).get_concrete_function(tf.TensorSpec([8], tf.string))
    assert "PyFunc" not in str(function.graph.as_graph_def())
    shapes = {path: column.shape.as_list() for path, column in tree.leaves(function.structured_outputs)}
    assert shapes == {path: [8, *field.shape] for path, field in tree.leaves(schema)}


@pytest.mark.parametrize(
    ("value", "field", "message"),
    [
        (300, Field("uint8"), "v: a value does not fit uint8"),
        (b"abc", Field("uint8", (2,)), r"v: its bytes do not make uint8 of shape \(2,\)"),
        (b"abc", Field("int16", (None,)), "v: its bytes do not make int16"),
        ([1, 2, 3], Field("int64", (None, 2)), "v: its values do not make the shape"),
    ],
)
def test_the_parser_neither_wraps_nor_reshapes(tf, adapter, value, field, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        list(tf.data.Dataset.from_tensors([example({"v": value})] * 2).map(adapter.parser({"v": field})))


def test_shuffled_files_have_a_new_order_in_each_pass(adapter, tmp_path):
    for number in range(3):
        tfrecord.write(tmp_path / f"{number}.tfrecord", {"t": np.arange(30) + 30 * number})
    dataset = adapter.file_dataset(tmp_path, batch_size=10, drop_remainder=True, shuffle=0)
    assert dataset.element_spec["t"].shape == [10]
    first, second = numbers(dataset), numbers(dataset)
    assert sorted(first) == sorted(second) == list(range(90)) and first != second
    assert numbers(adapter.file_dataset(tmp_path, batch_size=10, shuffle=0)) == first


def test_stock_tf_data_reads_shards_as_they_are_sealed(tf, serve):
    daemon = serve(shard={"max_bytes": 8_000})
    sent = {"obs": np.random.default_rng(0).random((400, 17), np.float32), "t": (np.arange(400) - 200) ** 7}
    features = {"obs": tf.io.FixedLenFeature([17], tf.float32), "t": tf.io.FixedLenFeature([], tf.int64)}

    def shards():
        for shard in tfstream.open(daemon.root, "s").shards(follow=True):
            yield str(shard.path)

    names = tf.data.Dataset.from_generator(shards, output_signature=tf.TensorSpec([], tf.string))
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send_batch({key: column[:200] for key, column in sent.items()})
        producer.flush()
        batches = iter(tf.data.TFRecordDataset(names).batch(20).map(lambda x: tf.io.parse_example(x, features)))
        found = [next(batches)]
        producer.send_batch({key: column[200:] for key, column in sent.items()})
    assert tfstream_command("finish", daemon.ingest, "s").returncode == 0
    found += batches
    zoo.assert_same({key: np.concatenate([batch[key] for batch in found]) for key in sent}, sent)


@pytest.mark.parametrize("shape", [(), (None,)])
def test_a_misspelt_feature_is_named_with_those_that_exist(adapter, tmp_path, shape):
    tfrecord.write(tmp_path / "a", {"label": [1]})
    with pytest.raises(SchemaError, match=r"lable: no such feature.*'label'"):
        adapter.file_dataset(tmp_path / "a", {"lable": Field("int64", shape)})


@pytest.mark.parametrize("url", ["s3://bucket/data/*.tfrecord", "memory://data"])
def test_a_url_that_tensorflow_cannot_read_is_refused_at_once(adapter, tmp_path, url):
    tfrecord.write(tmp_path / "a.tfrecord", {"t": np.arange(3)})
    for paths in (url, iter([tmp_path, url])):
        with pytest.raises(tfstream.RefusedError, match=r"no file system for .*dataset\(url, stream\)"):
            adapter.file_dataset(paths)
    assert numbers(adapter.file_dataset(iter([f"file://{tmp_path}"]), batch_size=2)) == [0, 1, 2]


def test_a_live_folder_gives_what_was_committed_when_the_dataset_was_made(adapter, serve, tmp_path):
    daemon = serve(root=str(tmp_path / "a [b]*"), shard={"max_bytes": "4KiB"})
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send_batch({"t": np.arange(150)})
        producer.flush()
        shard = max((daemon.root / "s").glob("*.open"))
        assert 0 < int(shard.stem) < 150
        datasets = [adapter.file_dataset(daemon.root / "s", batch_size=32, shuffle=seed) for seed in (None, 0)]
        producer.send_batch({"t": np.arange(150, 155)})
        producer.flush()
        assert [sorted(numbers(dataset)) for dataset in datasets] == [list(range(150))] * 2
    daemon.stop()
    assert not shard.exists()
    assert numbers(datasets[0]) == list(range(150))


def test_other_peoples_palette_masks_give_their_classes(adapter, tmp_path):
    files = []
    for top, palette in ((255, [0, 0, 0, 128, 0, 0, 0, 128, 0, *[9] * 759]), (2, [7] * 3 + [80] * 6), (9, None)):
        image, file = Image.fromarray(np.array([[0, 1], [2, top]], np.uint8)), io.BytesIO()
        if palette:
            image.putpalette(palette)
        image.save(file, "png")
        files.append({"mask": file.getvalue()})
    tfrecord.write(tmp_path / "masks.tfrecord", files)
    schema = {"mask": Field("uint8", (2, 2), encoding="png")}
    found = next(iter(adapter.file_dataset(tmp_path / "masks.tfrecord", schema, batch_size=3)))["mask"]
    assert found.numpy().reshape(3, 4).tolist() == [[0, 1, 2, 255], [7, 80, 80, 80], [0, 1, 2, 9]]
    assert_files(adapter, tmp_path / "masks.tfrecord", schema)
