"""Fields with the encoding `shuffle` in datasets, judged by TensorFlow Datasets."""

import numpy as np
import pytest

import tfstream
from tests.datasets.judge import assert_same, loaded, run
from tfstream import Field, datasets, tfrecord

SCHEMA = {
    "flow": Field("float32", (6, 5, 2), encoding="shuffle"),
    "depth": Field("uint16", (None, None), encoding="shuffle"),
    "time": Field("float64", encoding="shuffle", default=0.5),
}


def sample(n):
    rng = np.random.default_rng(n)
    depth = rng.integers(0, 2**16, (n + 1, 3), np.uint16)
    return {"flow": rng.standard_normal((6, 5, 2), np.float32), "depth": depth, "time": np.float64(n / 3)}


SAMPLES = list(map(sample, range(4)))


@pytest.mark.parametrize("format", ["tfds", "rlds", "tfrecord"])
def test_an_export_has_the_same_bits(tmp_path, format):
    with tfstream.Producer(tmp_path / "root", "s", schema=SCHEMA) as producer:
        for n, values in enumerate(SAMPLES):
            producer.send({**values, "episode_id": 0, "step": n, "is_last": n == 3})
    exported = datasets.export(tmp_path / "root", "s", tmp_path / "d", format=format)
    if format == "tfrecord":
        assert exported.schema["flow"] == SCHEMA["flow"]
        assert_same(list(tfrecord.load(tmp_path / "d")["flow"]), [values["flow"] for values in SAMPLES])
        return
    found = loaded(tmp_path / "d")[0]["steps"] if format == "rlds" else loaded(tmp_path / "d")
    assert_same([{key: values[key] for key in SCHEMA} for values in found], SAMPLES)


def test_write_and_convert_make_datasets_that_tfds_reads(tmp_path):
    datasets.write(tmp_path / "written", {"train": SAMPLES}, schema=SCHEMA)
    tfrecord.write(tmp_path / "a.tfrecord", SAMPLES, schema=SCHEMA)
    assert run("convert", tmp_path / "a.tfrecord", tmp_path / "converted").exit_code == 0
    for name in "written", "converted":
        assert_same(loaded(tmp_path / name), SAMPLES)
