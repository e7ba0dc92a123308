"""The printed lines, run by stock TensorFlow."""

import subprocess
import sys

import numpy as np
import pytest

import tfstream
from tests.adapters import zoo
from tests.filmed import ALL, Filmed
from tfstream import Field, tfrecord
from tfstream.tfrecord.tf_snippet import tensorflow_lines


def run(lines):
    import tensorflow as tf

    # Lines that have no file have no source for AutoGraph, which they do not need.
    names = {}
    head, last = lines.rstrip().rsplit("\n", 1)
    exec(head, names)
    names["parse"] = tf.autograph.experimental.do_not_convert(names["parse"])
    exec(last, names)
    return list(names["dataset"])


def check(path, schema, count, compression=None):
    lines = tensorflow_lines(schema, str(path), compression)
    assert "tfstream" not in lines.replace(str(path.parent), "")
    assert all(line.isprintable() for line in lines.split("\n"))
    found = run(lines)
    assert len(found) == count
    for sample, expected in zip(found, tfrecord.read(path, schema), strict=True):
        zoo.assert_same(sample, expected)


def test_every_kind_of_field_comes_back(tmp_path):
    path = tmp_path / 'it\'s "odd".tfrecord'
    tfrecord.write(path, zoo.samples(zoo.SCHEMA, 6), schema=zoo.SCHEMA)
    check(path, zoo.SCHEMA, 6)


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_older_records_read_as_the_default(tmp_path, compression):
    schema = {"t": Field("int64"), **zoo.DEFAULTS}
    tfrecord.write(tmp_path / "0.tfrecord", {"t": np.arange(2)}, compression=compression)
    tfrecord.write(tmp_path / "1.tfrecord", zoo.samples(schema, 3), schema=schema, compression=compression)
    check(tmp_path / "*.tfrecord", schema, 5, compression)


def test_shapes_in_other_features(tmp_path):
    path = tmp_path / "a.tfrecord"
    rows = [{"pixels": bytes(range(6 * h)), "h": h, "w": 2, "whole": np.array([h, 2, 3])} for h in (1, 3)]
    tfrecord.write(path, rows)
    for source in ("h", "w"), "whole":
        check(path, {"h": Field("int64"), "pixels": Field("uint8", (None, None, 3), shape_from=source)}, 2)


def test_video_is_left_out(tmp_path):
    Filmed(tmp_path)
    samples = run(tensorflow_lines(tfstream.open(tmp_path, "s").schema, f"{tmp_path}/s/*.tfrecord"))
    assert [int(sample["t"]) for sample in samples] == ALL and "front" not in samples[0]


def test_it_needs_no_tensorflow():
    code = "import sys, tfstream.tfrecord.tf_snippet; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
