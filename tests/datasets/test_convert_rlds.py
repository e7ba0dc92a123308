"""RLDS as an input of `convert`: a dataset that TensorFlow Datasets wrote, and the round trips through our export."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.cli.test_convert import _in_a_new_folder, convert, noise, refused  # noqa: F401
from tests.datasets.judge import assert_same, loaded, tfds
from tfstream import Field, Producer, Reader, datasets, tfrecord

LENGTHS = {"train": (3, 1, 0, 4), "val": (2,)}


def jpeg(seed):
    Image.fromarray(noise(8, 12, 3) + np.uint8(seed)).save(file := io.BytesIO(), "jpeg")
    return file.getvalue()


def episode(number, length):
    """Its `is_last` is never set, and its camera holds JPEGs although the feature names no format."""
    steps = [
        {
            "observation": {"camera": io.BytesIO(jpeg(10 * number + n)), "field": np.full((4, 4), n / 3)},
            "action": np.float32([number, n]),
            "words": ["a"] * n,
            "is_first": n == 0,
            "is_last": False,
        }
        for n in range(length)
    ]
    return {"steps": steps, "episode_id": 0, "episode_metadata": {"episode_id": number, "path": "p" * 700 * number}}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    features = tfds().features
    observation = {
        "camera": features.Image(shape=(8, 12, 3)),
        "field": features.Tensor(shape=(4, 4), dtype=np.float64, encoding="zlib"),
    }
    step = {"observation": observation, "action": features.Tensor(shape=(2,), dtype=np.float32)}
    step |= {"words": features.Sequence(features.Text()), "is_first": np.bool_, "is_last": np.bool_}
    metadata = {"episode_id": np.int32, "path": features.Text()}
    spec = features.FeaturesDict(
        {"steps": features.Dataset(step), "episode_id": np.int64, "episode_metadata": metadata}
    )
    data_dir = tmp_path_factory.mktemp("data")
    (folder := data_dir / "robot" / "1.0.0").mkdir(parents=True)
    for split, lengths in LENGTHS.items():
        with tfrecord.Writer(folder / f"robot-{split}.tfrecord-00000-of-00001") as writer:
            for number, length in enumerate(lengths):
                writer.write_record(spec.serialize_example(episode(number, length)))
    splits = [tfds().core.SplitInfo(name, [len(lengths)], 0) for name, lengths in LENGTHS.items()]
    tfds().folder_dataset.write_metadata(data_dir=str(folder), features=spec, split_infos=splits, check_data=False)
    return data_dir


def test_each_step_becomes_a_sample(foreign):
    done = convert(f"{foreign} out --format tfrecord")
    assert (
        done["splits"] == {"train": 8, "val": 2} and "Skipped episodes with no steps: 1 (2 of train)" in done["notes"]
    )
    got = tfrecord.load("out", split="train")
    assert got["step"].tolist() == [0, 1, 2, 0, 0, 1, 2, 3] and len(set(got["episode_id"])) == 3
    assert np.flatnonzero(got["is_last"]).tolist() == [2, 3, 7] and got["has_action"].all()
    assert got["action"][:, 0].tolist() == got["episode_metadata"]["episode_id"].tolist() == [0, 0, 0, 1, 3, 3, 3, 3]
    assert_same(got["observation"]["field"][:, 0, 0], got["step"] / 3)
    assert [len(words) for words in got["words"]] == got["step"].tolist()
    files = tfrecord.load("out", {"observation": {"camera": Field("bytes")}}, split="train")["observation"]["camera"]
    assert files.tolist() == [jpeg(seed) for seed in (0, 1, 2, 10, 30, 31, 32, 33)]
    assert convert(f"{foreign} whole --fields steps/action")["splits"] == {"train": 4, "val": 1}


def test_rlds_to_a_stream_and_back(foreign):
    assert "--split" in refused(f"{foreign} root --stream s", 2)
    convert(f"{foreign} root --stream s --split train --fields action,observation,episode_metadata")
    with Reader("root", "s", batch_size=10, window=2, follow=False) as reader:
        assert sum(len(batch["step"]) for batch in reader) == 5
    datasets.export("root", "s", "back", format="rlds")
    for got, number in zip(loaded("back"), (0, 1, 3), strict=True):
        wanted = episode(number, LENGTHS["train"][number])
        assert got["episode_metadata"] == {"episode_id": number, "source_episode_id": 0, "path": b"p" * 700 * number}
        assert_same([step["action"] for step in got["steps"]], [step["action"] for step in wanted["steps"]])
    camera = {"steps": {"observation": {"camera": Field("bytes", (None,))}}}
    assert next(tfrecord.read("back", camera))["steps"]["observation"]["camera"].tolist() == [jpeg(n) for n in range(3)]


def record(root, episodes):
    schema = {
        "frame": Field("uint8", (8, 12, 3), encoding="jpeg"),
        "points": Field("float64", (None, 2)),
        "kind": Field("int64", labels=["a", "b"]),
    }
    with Producer(root, "s", schema=schema) as producer:
        for id in episodes:
            for n in range(3):
                marks = {"episode_id": id, "step": n, "is_first": n == 0, "is_last": n == 2}
                sample = {"frame": jpeg(n), "points": np.full((n, 2), id / 7), "kind": n % 2, "action": np.int8(n)}
                producer.send({**sample, **marks, "task": f"task {id}"})


@pytest.mark.parametrize("metadata", [[], ["task"]])
def test_our_export_comes_back_with_its_ids_and_annotations(metadata):
    record("first", (-5, 2**62, 7))
    with tfstream.open("first", "s") as stream:
        stream.annotate(-5, success=True, mixed=1)
        stream.annotate(7, success=False, mixed="one")
    datasets.export("first", "s", "one", format="rlds", episode_metadata=metadata)
    convert("one second --stream s")
    with tfstream.open("first", "s") as first, tfstream.open("second", "s") as second:
        got = dict(second.read())
        if metadata:
            got |= got.pop("episode_metadata")
            del got["source_episode"]
        assert_same(got, dict(first.read()))
        assert [(e.id, e.annotations) for e in second.episodes()] == [(e.id, e.annotations) for e in first.episodes()]
    datasets.export("second", "s", "two", format="rlds")
    again = tfrecord.load("two")
    again["steps"].pop("source_episode", None)
    assert_same(again, tfrecord.load("one"))
    convert("one a.tfrecord")
    assert tfrecord.load("a.tfrecord")["episode_metadata"]["has_success"][::3].tolist() == [True, False, True]


def test_one_split_gets_only_its_annotations_and_equal_ids_are_told_apart():
    record("first", range(8))
    with tfstream.open("first", "s") as stream:
        for id in range(8):
            stream.annotate(id, n=id)
    done = datasets.export("first", "s", "halves", format="rlds", splits={"train": 0.5, "test": 0.5})
    convert("halves second --stream s --split test")
    assert tfstream.open("second", "s").annotation_count == done.splits["test"]
    record("other", range(2))
    datasets.export(["first", "other"], "s", "both", format="rlds")
    convert("both third --stream s")
    assert [len(episode) for episode in tfstream.open("third", "s").episodes()] == [3] * 10


def test_a_shard_that_lacks_records_is_refused():
    record("first", range(2))
    datasets.export("first", "s", "one", format="rlds")
    [shard] = Path("one").glob("*.tfrecord-*")
    shard.write_bytes(shard.read_bytes()[: len(next(tfrecord.records(shard))) + 16])
    assert "has 1 records, and dataset_info.json lists 2" in refused("one root --stream s")
