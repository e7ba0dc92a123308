"""Real TFDS loads what we write and export, and we read what it writes. All that needs TensorFlow is here."""

import io
import json
import os
import runpy
import shlex
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.datasets.judge import assert_same, builder, every_kind, loaded, run, tfds
from tests.filmed import ALL, Filmed
from tests.support import CORPUS, REPOSITORY, blocks_of, run_page, wait_until_sealed
from tfstream import Field, datasets, tfrecord


def test_every_dtype_shape_and_encoding(tmp_path):
    schema, sample = every_kind()
    samples = [sample(n) for n in range(4)]
    datasets.write(tmp_path / "all", {"train": samples}, schema=schema, shard_samples=3)
    assert_same(loaded(tmp_path / "all"), samples)
    assert_same(list(tfrecord.read(tmp_path / "all", split="train")), samples)
    os.remove(tmp_path / "all" / "tfstream.schema.json")
    assert_same(list(tfrecord.read(tmp_path / "all")), samples)


def test_every_dtype_shape_and_encoding_as_steps(tmp_path):
    schema, sample = every_kind()
    marks = [{"episode_id": np.int64(7), "step": np.int64(n), "is_last": np.bool_(n == 2)} for n in range(3)]
    steps = [{**sample(n), **marks[n]} for n in range(3)]
    with tfstream.Producer(tmp_path / "root", "s", schema=schema) as producer:
        for step in steps:
            producer.send(step)
    datasets.export(tmp_path / "root", "s", tmp_path / "out", format="rlds")
    wanted = [{**step, "is_first": np.bool_(n == 0)} for n, step in enumerate(steps)]
    assert_same(loaded(tmp_path / "out"), [{"episode_id": np.int64(7), "steps": wanted}])
    (ours,) = tfrecord.read(tmp_path / "out")
    for group in ("float64", "int32", "uint8", "png", "text"):
        for key, column in ours["steps"][group].items():
            assert_same(list(column), [step[group][key] for step in steps], f"{group}/{key}")


def test_video_loads_as_images(tmp_path):
    filmed = Filmed(tmp_path / "root")
    datasets.export(filmed.root, "s", tmp_path / "steps", start=7)
    assert filmed.offsets(loaded(tmp_path / "steps")) == ALL[7:]
    datasets.export(filmed.root, "s", tmp_path / "episodes", format="rlds")
    episodes = [filmed.offsets(episode["steps"]) for episode in loaded(tmp_path / "episodes")]
    assert episodes == [ALL[first : first + 28 : 3] for first in (0, 1, 2, 30, 31, 32)]


def test_load_by_name_with_slices_labels_and_info(tmp_path):
    x = np.random.default_rng(0).standard_normal((100, 3))
    schema = {
        "y": Field("int32", labels=["cat", "dog", "éel"], doc="The animal"),
        "tags": Field("int64", (None,), labels=["big", "wet"]),
        "text": Field("str", (None,)),
    }
    columns = {
        "x": x,
        "y": ["dog", "éel", "cat", "dog"] * 25,
        "tags": [["wet"], []] * 50,
        "text": [["a", "b"], []] * 50,
    }
    info = {"description": "Pets", "homepage": "https://example.org", "citation": "@misc{x}", "license": "CC0"}
    info.update(supervised_keys=("x", "y"), rig={"gain": np.float32(2)})
    splits = {"train": columns, "test": {key: column[:7] for key, column in columns.items()}}
    written = datasets.write(tmp_path / "pets" / "2.1.0", splits, schema=schema, info=info, shard_samples=30)

    data, seen = tfds().load("pets", data_dir=tmp_path, split="train[:10%]", as_supervised=True, with_info=True)
    got_x, got_y = next(data.batch(100).as_numpy_iterator())
    assert_same(got_x, x[:10])
    assert got_y.tolist() == [1, 2, 0, 1, 1, 2, 0, 1, 1, 2]
    assert (seen.description, seen.homepage, seen.citation) == ("Pets", "https://example.org", "@misc{x}")
    assert (str(seen.version), seen.redistribution_info.license) == ("2.1.0", "CC0")
    assert seen.features["y"].names == ["cat", "dog", "éel"] and seen.features["y"].doc.desc == "The animal"
    assert seen.features["tags"].names == ["big", "wet"]
    assert seen.splits["train"].shard_lengths == [30, 30, 30, 10] and seen.splits["test"].num_examples == 7
    middle = loaded(written.folder, "train[28:32]")
    assert_same(np.stack([sample["x"] for sample in middle]), x[28:32])
    assert [(s["tags"].tolist(), s["text"].tolist()) for s in middle[:2]] == [([1], [b"a", b"b"]), ([], [])]
    assert written == datasets.info(tmp_path / "pets")
    assert (written.supervised_keys, written.extended) == (("x", "y"), {"rig": {"gain": 2.0}})
    assert written.labels == {"y": ("cat", "dog", "éel"), "tags": ("big", "wet")}


def test_a_named_dataset_loads_with_its_folder_as_data_dir(tmp_path):
    schema = {"n": Field("int64", labels=list("abcde"))}
    datasets.write(tmp_path / "out", {"train": {"n": np.arange(5)}}, name="counts", schema=schema, shard_samples=2)
    shutil.move(tmp_path / "out", tmp_path / "moved")
    data, seen = tfds().load("counts", data_dir=tmp_path / "moved", split="train[1:]", with_info=True)
    assert sorted(sample["n"] for sample in data.as_numpy_iterator()) == [1, 2, 3, 4]
    assert seen.features["n"].names == list("abcde")
    assert len(loaded(tmp_path / "moved")) == 5


def test_image_files_and_images_of_two_axes(tmp_path):
    pixels = np.full((8, 8, 3), 120, np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg")
    schema = {
        "photo": Field("uint8", (8, 8, 3), encoding="jpeg"),
        "file": Field("bytes", encoding="jpeg"),
        "mask": Field("uint8", (8, 8), encoding="png"),
    }
    sample = {"photo": pixels, "file": file.getvalue(), "mask": pixels[..., 0]}
    datasets.write(tmp_path / "d", {"train": [sample]}, schema=schema)
    assert all(isinstance(feature, tfds().features.Image) for feature in builder(tmp_path / "d").info.features.values())
    assert_same(loaded(tmp_path / "d"), [{"photo": pixels, "file": pixels, "mask": pixels[..., :1]}])


def test_linked_shards_of_a_live_stream(serve, tmp_path):
    daemon = serve(shard={"max_bytes": "4KiB"})
    columns = {"obs": np.random.default_rng(0).random((300, 4)), "t": np.arange(300) * 1000 - 5000}
    with tfstream.Producer(daemon.ingest, "Cart-Pole") as producer:
        producer.send_batch(columns)
        producer.flush()
        wait_until_sealed(daemon.root / "Cart-Pole")
        result = datasets.export(daemon.reader, "Cart-Pole", tmp_path / "out", start=5)
    assert result.linked >= 3 and result.name == "cart_pole"
    assert_same(loaded(tmp_path / "out"), [{key: c[n] for key, c in columns.items()} for n in range(5, 300)])


def test_recorded_episodes_as_rlds(tmp_path):
    import gymnasium

    from tfstream.adapters.gymnasium import RecordVector

    class Stacks(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 255, (2, 4, 4, 3), np.uint8)
        action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, length):
            self.length = length

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return np.full((2, 4, 4, 3), self.length, np.uint8), {}

        def step(self, action):
            self.t += 1
            frames = np.random.default_rng(self.t).integers(0, 256, (2, 4, 4, 3), np.uint8)
            return frames, np.float64(0.1 * self.t), self.t == self.length, False, {}

    with tfstream.Producer(tmp_path / "root", "s") as producer:
        envs = RecordVector(gymnasium.vector.SyncVectorEnv([lambda: Stacks(2), lambda: Stacks(3)]), producer)
        envs.reset(seed=0)
        for _ in range(9):
            envs.step(np.array([0, 1]))
    stream = tfstream.open(tmp_path / "root", "s")
    wanted = {episode.id: stream.take(episode.offsets) for episode in stream.episodes() if episode.complete}
    result = datasets.export(tmp_path / "root", "s", tmp_path / "stacks" / "1.0.0", format="rlds")
    assert result.splits == {"train": 6} and result.incomplete == len(stream.episodes()) - 6  # one was truncated
    episodes = list(tfds().load("stacks", data_dir=tmp_path, split="train"))
    assert sorted(int(episode["episode_id"]) for episode in episodes) == sorted(wanted)
    for episode in episodes:
        steps = next(episode["steps"].batch(10).as_numpy_iterator())
        assert_same(steps, dict(wanted[int(episode["episode_id"])]))
        assert steps["observation"].shape[1:] == (2, 4, 4, 3)


def test_annotations_are_episode_metadata_of_exact_types(tmp_path):
    values = {
        "flag": [True, False, None],
        "count": [True, -2, 3],
        "seed": [2**64 - 1, 0, 1],
        "score": [0.1, 2, None],
        "note": ["é", None, ""],
        "mixed": ["1", 1, None],
        "inexact": [2**53 + 1, 0.5, 1],
        "has_flag": [7, 8, 9],
        "task": ["x", "y", "z"],
    }
    with tfstream.Producer(tmp_path / "root", "s") as producer:
        producer.send_batch({"episode_id": [0, 1, 2], "step": [0] * 3, "is_last": [True] * 3, "task": [4, 5, 6]})
    for n in range(3):
        tfstream.open(tmp_path / "root", "s").annotate(n, **{name: column[n] for name, column in values.items()})
    datasets.export(tmp_path / "root", "s", tmp_path / "out", format="rlds", episode_metadata="task")
    wanted = {
        "flag": np.array([True, False, False]),
        "has_flag_": np.array([True, True, False]),
        "count": np.array([1, -2, 3]),
        "seed": np.array(values["seed"], np.uint64),
        "score": np.array([0.1, 2, np.nan]),
        "has_score": np.array([True, True, False]),
        "note": ["é", "", ""],
        "has_note": np.array([True, False, True]),
        "mixed": ['"1"', "1", "null"],
        "has_mixed": np.array([True, True, False]),
        "inexact": ["9007199254740993", "0.5", "1"],
        "has_flag": np.array([7, 8, 9]),
        "task": np.array([4, 5, 6]),
        "task_": values["task"],
    }
    found = [episode["episode_metadata"] for episode in loaded(tmp_path / "out")]
    assert_same(found, [{name: column[n] for name, column in wanted.items()} for n in range(3)])


def serialize_with_tfds(folder, features, examples):
    folder.mkdir(exist_ok=True)
    features.save_config(folder)
    with tfrecord.Writer(folder / "theirs-train.tfrecord-00000-of-00001") as writer:
        for example in examples:
            writer.write_record(features.serialize_example(example))
    split = {"name": "train", "shardLengths": [str(len(examples))]}
    (folder / "dataset_info.json").write_text(json.dumps({"name": "theirs", "version": "1.0.0", "splits": [split]}))


def test_we_read_the_features_of_tfds(tmp_path):
    kinds = tfds().features
    features = kinds.FeaturesDict(
        {
            "image": kinds.Image(),
            "label": kinds.ClassLabel(names=["no", "yes"]),
            "text": kinds.Text(),
            "small": kinds.Tensor(shape=(2, 2), dtype=np.uint8),
            "wide": kinds.Tensor(shape=(None,), dtype=np.float64),
            "packed": kinds.Tensor(shape=(None, None), dtype=np.int16, encoding="zlib"),
            "objects": kinds.Sequence({"box": kinds.BBoxFeature(), "kind": kinds.ClassLabel(names=["a", "b"])}),
            "frames": kinds.Sequence(kinds.Image(shape=(2, 2, 1))),
            "rows": kinds.Sequence(kinds.Sequence(np.int32)),
            "pair": kinds.Translation(["de", "en"]),
            "sound": kinds.Audio(),
            "short_sound": kinds.Audio(dtype=np.int16),
        }
    )
    jpeg = io.BytesIO()
    Image.new("RGB", (3, 2), (100, 100, 100)).save(jpeg, "jpeg")
    examples = [
        {
            "image": jpeg.getvalue() if n else np.full((2, 3, 3), 100, np.uint8),
            "label": "yes",
            "text": "é",
            "small": np.full((2, 2), 200 + n, np.uint8),
            "wide": np.arange(n) / 2,
            "packed": np.full((n + 1, 2), -n, np.int16),
            "objects": [{"box": kinds.BBox(0.0, 0.0, 0.5, 1.0), "kind": "b"}] * n,
            "frames": [np.full((2, 2, 1), n, np.uint8)] * n,
            "rows": [[1, 2], [], [n]],
            "pair": {"de": "ja", "en": "yes"},
            "sound": np.arange(n + 1),
            "short_sound": np.arange(n + 1, dtype=np.int16),
        }
        for n in range(3)
    ]
    serialize_with_tfds(tmp_path, features, examples)
    ours, theirs = list(tfrecord.read(tmp_path, split="train")), loaded(tmp_path)
    for mine, other in zip(ours, theirs, strict=True):
        assert [row.tolist() for row in mine.pop("rows")] == other.pop("rows").to_list()
        assert_same(other, mine)
    assert datasets.info(tmp_path).labels == {"label": ("no", "yes"), "objects/kind": ("a", "b")}
    assert tfrecord.load(tmp_path)["small"][:, 0, 0].tolist() == [200, 201, 202]


@pytest.mark.skipif(not CORPUS, reason="TFRECORD_CORPUS names no folder of other projects' files")
def test_the_features_of_a_published_rlds_dataset(tmp_path):
    described = datasets.info(CORPUS / "files/tfds-bridge-metadata")
    assert (described.name, described.splits) == ("bridge_dataset", {"train": 25, "val": 25})
    features = tfds().features.FeatureConnector.from_config(str(CORPUS / "files/tfds-bridge-metadata"))

    def filled(spec):
        if isinstance(spec, dict):
            return {key: filled(inner) for key, inner in spec.items()}
        return "text" if np.dtype(spec.np_dtype).hasobject else np.ones(spec.shape, spec.np_dtype)

    episode = filled(features.get_tensor_info())
    serialize_with_tfds(tmp_path, features, [{**episode, "steps": [episode["steps"]] * n} for n in (1, 3)])
    ours = tfrecord.load(tmp_path, split="train")
    assert [frames.shape for frames in ours["steps"]["observation"]["image_0"]] == [(1, 64, 64, 3), (3, 64, 64, 3)]
    assert (ours["steps"]["observation"]["image_0"][1] == 1).all()
    assert ours["steps"]["language_instruction"][1].tolist() == ["text"] * 3
    assert_same(ours["steps"]["action"][1], np.ones((3, 7), np.float32))
    assert_same(ours["episode_metadata"]["episode_id"], np.ones(2, np.int32))


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")


def test_radio_example(tmp_path, monkeypatch):
    import h5py

    signals = np.random.default_rng(0).standard_normal((50, 1024, 2), np.float32)
    with h5py.File(tmp_path / "radio.h5", "w") as file:
        file["X"], file["Y"], file["Z"] = signals, np.eye(4, dtype=int)[np.arange(50) % 4], np.arange(50)[:, None] - 20
    run_example(monkeypatch, "radio_to_tfds.py", tmp_path / "radio.h5", tmp_path / "data")
    data, seen = tfds().load("radio", data_dir=tmp_path / "data", as_supervised=True, with_info=True)
    assert len(data["train"]) + len(data["test"]) == 50 and 5 <= len(data["test"]) <= 15
    assert seen.features["label"].names == ["BPSK", "QPSK", "8PSK", "16QAM"]
    samples = sorted(loaded(tmp_path / "data" / "radio" / "1.0.0", "all"), key=lambda sample: sample["snr"])
    wanted = [{"rf_signal": signals[n], "label": np.int64(n % 4), "snr": np.float32(n - 20)} for n in range(50)]
    assert_same(samples, wanted)


def test_images_example(tmp_path, monkeypatch, capsys):
    for label, colour in (("cats", (255, 0, 0)), ("dogs", (0, 0, 255))):
        (tmp_path / "pets" / label).mkdir(parents=True)
        for n, suffix in enumerate(("png", "JPG", "jpeg")):
            Image.new("RGB", (20 + n, 30), colour).save(tmp_path / "pets" / label / f"{n}.{suffix}")
    run_example(monkeypatch, "images_to_tfrecord.py", tmp_path / "pets", tmp_path / "pets.tfrecord")
    assert "(6, 64, 64, 3) {'cats': 3, 'dogs': 3}" in capsys.readouterr().out
    columns = tfrecord.load(tmp_path / "pets.tfrecord")
    assert (columns["image"][:, 0, 0].argmax(axis=1) == 2 * columns["label"]).all()


def test_the_manual(tmp_path, monkeypatch):
    import h5py

    monkeypatch.chdir(tmp_path)
    tfds()
    run_page("docs/datasets.md")
    x = np.random.default_rng(0).random((10, 4))
    np.save("x.npy", x)
    np.save("y.npy", np.arange(10))
    with h5py.File("radio.h5", "w") as file:
        file["X"], file["Y"] = x, np.eye(2)[(x[:, 0] > 0.5).astype(int)]
    for label, mode in (("cat", "L"), ("dog", "RGBA")):
        os.makedirs(f"photos/{label}")
        Image.new(mode, (5, 9), "white").save(f"photos/{label}/1.png")
    converting = blocks_of("docs/converting.md", "sh")[0]
    for line in "".join([converting, *blocks_of("docs/datasets.md", "sh")]).replace("\\\n", "").splitlines():
        result = run(*shlex.split(line)[1:])
        assert result.exit_code == 0, (line, result.output)
    radio = loaded("data/radio/1.0.0", "all")
    assert sorted((s["signal"].tolist(), s["label"]) for s in radio) == sorted((r.tolist(), r[0] > 0.5) for r in x)
    images, labels = next(
        tfds().load("photos", data_dir="data", as_supervised=True)["train"].batch(2).as_numpy_iterator()
    )
    assert_same(images, np.full((2, 64, 64, 3), 255, np.uint8))
    assert sorted(labels) == [0, 1]


def test_tf_data_reads_a_gzip_export(tmp_path):
    import tensorflow as tf

    with tfstream.Producer(tmp_path / "root", "s") as producer:
        producer.send_batch({"t": np.arange(50)})
    datasets.export(tmp_path / "root", "s", tmp_path / "d", format="tfrecord", compression="gzip", shard_samples=20)
    records = next(iter(tf.data.TFRecordDataset(sorted(map(str, tmp_path.glob("d/*.gz"))), "GZIP").batch(99)))
    assert tf.io.parse_example(records, {"t": tf.io.FixedLenFeature([], tf.int64)})["t"].numpy().tolist() == [
        *range(50)
    ]
