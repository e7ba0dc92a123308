"""LeRobot as an input of `convert`: what the real package wrote, version 2.1, and round trips through our export."""

import json
import shutil
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfstream
from tests import lerobot_judge
from tests.cli.test_convert import _in_a_new_folder, convert, refused  # noqa: F401
from tests.datasets.judge import assert_same, run
from tfstream import Field, Producer, datasets, tfrecord
from tfstream.datasets import appending
from tfstream.wire.ingest_client import Outbox

# Writes a dataset with LeRobot's defaults, and saves each row as LeRobot then gives it.
_RECORD = """
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

axes = ["height", "width", "channels"]
features = {
    "observation.state": {"dtype": "float32", "shape": (3,), "names": ["pan", "lift", "grip"]},
    "action": {"dtype": "float32", "shape": (2,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "grid": {"dtype": "float64", "shape": (2, 3), "names": None},
    "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": axes},
    "observation.images.wrist": {"dtype": "image", "shape": (3, 16, 24), "names": ["channels", *axes[:2]]},
    "observation.images.depth": {"dtype": "video", "shape": (64, 96, 1), "names": axes, "info": {"is_depth_map": True}},
    "observation.images.near": {"dtype": "image", "shape": (8, 8, 1), "names": axes, "info": {"is_depth_map": True}},
}
random = np.random.default_rng(0)
dataset = LeRobotDataset.create("test/real", 30, root="real", features=features, robot_type="so100")
for episode, length in enumerate((14, 3, 6)):
    for step in range(length):
        top = np.full((64, 96, 3), (30, 80 * episode, 90), np.uint8)
        top[:, 6 * step : 6 * step + 12] = 230
        dataset.add_frame({
            "observation.state": random.random(3, np.float32),
            "action": np.float32([length - 1 - step, 0]),
            "next.done": np.array([step == length - 1]),
            "grid": random.random((2, 3)),
            "observation.images.top": top,
            "observation.images.wrist": random.integers(0, 255, (16, 24, 3), np.uint8),
            "observation.images.depth": np.full((64, 96, 1), 500 + 90 * step, np.uint16),
            "observation.images.near": random.integers(0, 9000, (8, 8, 1), np.uint16),
            "task": ["pick it up", "lege es hin é"][(episode + step // 9) % 2],
        })
    dataset.save_episode(parallel_encoding=False)
dataset.finalize()
dataset = LeRobotDataset("test/real", root="real", video_backend="pyav")
rows = [dataset[n] for n in range(len(dataset))]
np.savez("rows.npz", **{name: np.stack([np.asarray(row[name]) for row in rows]) for name in rows[0]})
"""
PLAIN = ("observation.state", "action", "next.done", "timestamp")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    lerobot_judge.run(_RECORD, folder=folder)
    rows = dict(np.load(folder / "rows.npz"))
    for name in ("top", "wrist", "depth", "near"):
        values = rows[f"observation.images.{name}"].transpose(0, 2, 3, 1)
        rows[name] = np.rint(values * 255).astype(np.uint8) if values.shape[-1] == 3 else values
    return folder / "real", rows


def read(root):
    with tfstream.open(root, "s") as stream:
        return dict(stream.read())


def at(sample, name):
    for part in name.split("."):
        sample = sample[part]
    return sample


def errors(got, wanted):
    """The mean difference between each frame of one list and each of the other."""
    return np.abs(got[:, None].astype(int) - wanted[None]).mean(axis=(2, 3, 4))


def test_what_lerobot_wrote(real):
    folder, rows = real
    notes = " ".join(convert(f"{folder} root --stream s")["notes"])
    assert "encoded again as H.264" in notes and "observation.images.top from av1" in notes
    got = read("root")
    for name in PLAIN:
        assert_same(at(got, name), rows[name], name)
    assert np.allclose(got["grid"], rows["grid"]) and got["grid"].dtype == np.float64  # LeRobot gives float32
    assert got["task"].tolist() == rows["task"].tolist() and got["step"].tolist() == rows["frame_index"].tolist()
    assert np.flatnonzero(got["is_last"]).tolist() == [13, 16, 22] and got["has_action"].all()
    assert [got["episode_metadata"][name][0] for name in ("fps", "robot_type")] == [30, "so100"]
    images = got["observation"]["images"]
    assert_same(images["wrist"], rows["wrist"])
    assert np.array_equal(images["near"], rows["near"]) and np.abs(images["depth"] - rows["depth"]).max() <= 1
    differences = errors(images["top"], rows["top"])
    assert differences.argmin(axis=1).tolist() == list(range(23)) and differences.diagonal().max() < 3
    convert(f"{folder} exact.tfrecord")
    # LeRobot's environment has another FFmpeg, which may round a colour the other way.
    assert np.abs(tfrecord.load("exact.tfrecord")["observation"]["images"]["top"] - rows["top"].astype(int)).max() <= 2


def test_lerobot_to_a_stream_and_back(real):
    folder, _ = real
    convert(f"{folder} first --stream s")
    datasets.export("first", "s", "back", format="lerobot")
    before, after = (json.loads(Path(each, "meta/info.json").read_text()) for each in (folder, "back"))
    assert [before[key] for key in ("fps", "robot_type")] == [after[key] for key in ("fps", "robot_type")]
    assert before["features"].keys() == after["features"].keys()
    assert after["features"]["observation.state"] == before["features"]["observation.state"]
    columns = [*PLAIN, "grid", "frame_index", "episode_index", "index"]
    assert (
        pq.read_table("back/data", columns=columns).to_pydict()
        == pq.read_table(folder / "data", columns=columns).to_pydict()
    )
    assert "copied as they are: 1" in " ".join(convert("back second --stream s")["notes"])
    assert_same(read("second"), read("first"))


def frames(episode, count, height=32, width=48):
    """Each is unlike all others."""
    result = np.full((count, height, width, 3), (40, 30 * episode, 90), np.uint8)
    for step in range(count):
        result[step, :, step : step + 8] = 230
    return result


@pytest.mark.parametrize("splits", [None, {"train": 0.5, "test": 0.5}])
def test_a_stream_to_lerobot_and_back(splits):
    schema = {"top": Field("uint8", (32, 48, 3), encoding="h264", options={"keyframes": 15})}
    with Producer("first", "s", schema=schema) as producer:
        for id in range(4):
            steps = {"episode_id": np.full(20, id - 1), "step": np.arange(20), "is_last": np.arange(20) == 19}
            producer.send_batch({**steps, "top": frames(id, 20), "action": np.arange(1, 41, dtype="f4").reshape(20, 2)})
    with tfstream.open("first", "s") as stream:
        stream.annotate(-1, success=True, mixed="one")
        stream.annotate(2, mixed=2)
    datasets.export("first", "s", "out", format="lerobot", fps=30, task="stack", splits=splits)
    assert "copied as they are: 1" in " ".join(convert("out second --stream s --split all")["notes"])
    with tfstream.open("first", "s") as first, tfstream.open("second", "s") as second:
        assert {e.id: e.annotations for e in second.episodes()} == {e.id: e.annotations for e in first.episodes()}
        assert second.schema["observation"]["images"]["top"].options == {"keyframes": 15}
        got, wanted = second.read(), first.read()
    order = np.argsort(got["episode_id"], kind="stable")
    assert_same(got["observation"]["images"]["top"][order], wanted["top"])
    for key in ("action", "episode_id", "step", "is_last"):
        assert_same(got[key][order], wanted[key])


def write_v2(folder, lengths=(30, 5, 9), stride=1, **info):
    """Version 2.1, with H.264 that has B-frames. Each row has every `stride`th frame. Returns the rows' frames."""
    folder = Path(folder)
    (folder / "meta").mkdir(parents=True)
    features = {
        "observation.images.top": {"dtype": "video", "shape": [3, 32, 48]},
        "action": {"dtype": "float32", "shape": [2]},
        "action.gripper": {"dtype": "float32", "shape": [1]},
    }
    document = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 2, "robot_type": None, "features": features}
    document["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    document["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(document | info))
    (folder / "meta/tasks.jsonl").write_text('{"task_index": 1, "task": "b"}\n{"task_index": 0, "task": "a"}\n')
    listed = [{"episode_index": n, "length": size, "score": n / 2, "plan": {}} for n, size in enumerate(lengths)]
    (folder / "meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))
    wanted = []
    for index, length in enumerate(lengths):
        place = {"episode_chunk": index // 2, "episode_index": index, "video_key": "observation.images.top"}
        data, video = (folder / document[key].format(**place) for key in ("data_path", "video_path"))
        for path in (data, video):
            path.parent.mkdir(parents=True, exist_ok=True)
        steps = np.arange(length)
        rows = {"action": pa.array([[index, n] for n in steps], pa.list_(pa.float32())), "action.gripper": steps / 2}
        rows |= {"timestamp": np.float32(steps * stride / 10), "frame_index": steps, "task_index": steps % 2}
        pq.write_table(pa.table({**rows, "episode_index": np.full(length, index), "calls": [{"a": 1}] * length}), data)
        with av.open(video, "w") as file:
            stream = file.add_stream("libx264", 10, {"g": "8", "bf": "2", "b_strategy": "0"}, width=48, height=32)
            for pixels in frames(index, length * stride):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            file.mux(stream.encode())
        with av.open(video) as file:
            wanted += [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)][::stride]
    return np.stack(wanted)


@pytest.mark.parametrize("stride", [1, 25])
def test_version_2(stride):
    wanted = write_v2("v2", (4, 2, 3), stride, splits={"train": "0:2", "val": "2:3"})
    done = convert("v2 out")
    assert done["splits"] == {"train": 6, "val": 3}
    assert "nulls or structs: 1 (calls)" in done["notes"][0] and "no one type: 1 (plan)" in done["notes"][1]
    got = tfrecord.load("out", split="all")
    assert_same(got["observation"]["images"]["top"], wanted)
    assert got["action"].tolist() == [[e, n] for e, length in enumerate((4, 2, 3)) for n in range(length)]
    assert_same(got["action.gripper"], got["step"] / 2)
    assert (
        "".join(got["task"]) == "ababababa"
        and got["episode_metadata"]["score"].tolist() == [0] * 4 + [0.5] * 2 + [1] * 3
    )


def test_the_choice_of_encoding_and_cameras():
    wanted = write_v2("v2")
    assert "from h264" in convert("v2 video --stream s")["notes"][-1]
    assert errors(read("video")["observation"]["images"]["top"], wanted).argmin(axis=1).tolist() == list(range(44))
    for root, options, encoding in (("a", "--shuffle 0", "png"), ("b", "--encoding jpeg", "jpeg")):
        convert(f"v2 {root} --stream s {options}")
        assert tfstream.open(root, "s").schema["observation"]["images"]["top"].encoding == encoding
    assert "not shuffled" in refused("v2 c --stream s --shuffle 0 --encoding h264", 2)
    shutil.rmtree("v2/videos")
    assert "--fields" in refused("v2 c --stream s")
    convert("v2 c --stream s --fields action")
    assert read("c")["episode_id"].shape == (44,)


def test_a_conversion_resumes_inside_a_chain_of_video(monkeypatch):
    add = Outbox.add

    def interrupted(self, *arguments, **options):
        add(self, *arguments, **options)
        if self.number == 5:
            channel.until(lambda: self.confirmed == 5, appending.Wait(60), str)
            raise KeyboardInterrupt

    def remembering(given, schema):
        nonlocal channel
        channel = given
        return agree(given, schema)

    channel, agree = None, appending._agree
    write_v2("v2")
    with monkeypatch.context() as patch:
        patch.setattr(appending, "_agree", remembering)
        patch.setattr(Outbox, "add", interrupted)
        patch.setattr(Outbox, "message_bytes", 1)
        assert run("convert", "v2", "root", "--stream", "s").exit_code == 1
    assert "the first 5 of the 44" in convert("v2 root --stream s")["notes"][0]
    convert("v2 whole --stream s")
    assert_same(read("root"), read("whole"))


@pytest.mark.parametrize(
    ("info", "said"),
    [
        ({"data_path": "../v2/data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"}, "lies outside"),
        ({"video_path": "/{video_key}.mp4"}, "lies outside"),
        ({"features": {"../../top": {"dtype": "video"}}}, "lies outside"),
        ({"video_path": "{video_key.__class__}{episode_index:999999999d}"}, "is missing"),
        ({"video_path": "meta/info.json"}, "is not an MP4 video"),
        ({"data_path": "meta/tasks.jsonl"}, "tasks.jsonl is not valid"),
        ({"data_path": "data/chunk-000/episode_000000.parquet"}, "has no rows of episode 1"),
        ({"video_path": "videos/chunk-000/{video_key}/episode_000001.mp4"}, "has no frame at 0.2000 s"),
        ({"codebase_version": "v1.6"}, "reads v2 and v3"),
        ({"fps": 0}, "info.json is not valid"),
    ],
)
def test_metadata_that_is_wrong(info, said):
    write_v2("v2", (4, 2), **info)
    assert said in refused("v2 root --stream s")
