"""The index of a DataFrame is stored, or refused, unless it only numbers the rows."""

import numpy as np
import pandas as pd
import pytest

import tfstream
from tfstream import SchemaError, datasets, tfrecord

FRAME = pd.DataFrame({"time": [0.5, 0.25], "run": ["a", "b"], "x": [1, 2]})


def sent(folder, frame):
    with tfstream.Producer(folder / "root", "s") as producer:
        producer.send_batch(frame)
    return tfstream.open(folder / "root", "s").read()


def written(folder, frame):
    tfrecord.write(folder / "a.tfrecord", frame)
    return tfrecord.load(folder / "a.tfrecord")


def written_as_a_batch(folder, frame):
    with tfrecord.Writer(folder / "a.tfrecord") as writer:
        writer.write_batch(frame)
    return tfrecord.load(folder / "a.tfrecord")


def written_as_a_dataset(folder, frame):
    datasets.write(folder / "d", {"train": frame}, format="tfrecord")
    return tfrecord.load(folder / "d")


every_way = pytest.mark.parametrize("through", [sent, written, written_as_a_batch, written_as_a_dataset])


@every_way
@pytest.mark.parametrize(
    "frame",
    [
        FRAME.set_index("time"),
        FRAME.set_index(["run", "time"]),
        FRAME.set_index("run", append=True),
        FRAME.set_index("time", drop=False),
        FRAME.set_index("run", drop=False),
        FRAME.set_axis([7, 3]),
    ],
)
def test_a_named_index_is_a_field(tmp_path, through, frame):
    assert {key: column.tolist() for key, column in through(tmp_path, frame).items()} == FRAME.to_dict("list")


@every_way
@pytest.mark.parametrize("index", [pd.date_range("2030", periods=2), pd.Index(np.array([5, 6]), name="x")])
def test_an_index_with_no_name_of_its_own_is_refused(tmp_path, through, index):
    with pytest.raises(SchemaError, match="rename_axis"):
        through(tmp_path, FRAME.set_axis(index))
