"""`export(format="lerobot")`, read with pyarrow and PyAV, and in one process by the real LeRobot."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import av
import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests import lerobot_judge
from tests.support import blocks_of, run_page, tfstream_command
from tfstream import Field
from tfstream.adapters.gymnasium import Record
from tfstream.datasets.formats.lerobot import layout
from tfstream.errors import BadArgument, RefusedError, SchemaError
from tfstream.schema.video import stored

TOP = "observation.images.top"


def picture(number, shape=(32, 48, 3)):
    """Smooth, and far from the pictures of nearby numbers."""
    y, x = np.ogrid[: shape[0], : shape[1]]
    channels = [128 + 90 * np.sin(number * turn + x / 30 + y / 40) for turn in (0.9, 1.3, 2.1)]
    return (np.dstack(channels) if shape[2:] else channels[0]).astype(np.uint8)


def depth(number):
    return np.full((40, 40), 60_000 + number, np.uint16)


def video(shape=(32, 48, 3), **options):
    return Field("uint8", shape, encoding="h264", options={"keyframes": 5, **options})


def record(root, lengths, sample, schema=None, stream="s"):
    """The episodes take turns. `sample` gets a step's number: 100 times its episode's id, plus its step."""
    with tfstream.Producer(root, stream, schema=schema) as producer:
        for step in range(max(lengths)):
            for episode, length in enumerate(lengths):
                if step < length:
                    marks = {"episode_id": episode, "step": step, "is_last": step == length - 1}
                    producer.send({**marks, **sample(100 * episode + step)})


def numbered(number):
    return {"state": np.float32([number, 1]), "action": np.float32([number, -1])}


def export(root, folder="out", stream="s", **options):
    return tfstream.datasets.export(root, stream, root / folder, **{"format": "lerobot", "fps": 10, **options})


class Written:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.info = json.loads((self.folder / layout.INFO).read_text())
        self.features = {k: v for k, v in self.info["features"].items() if k not in layout.OWN_COLUMNS}
        self.stats = json.loads((self.folder / layout.STATS).read_text())
        self.episodes = pq.read_table(self.folder / "meta/episodes").to_pylist()
        self.tasks = pq.read_table(self.folder / layout.TASKS)["task"].to_pylist()
        self.rows = {name: np.array(values) for name, values in pq.read_table(self.folder / "data").to_pydict().items()}

    def numbers(self):
        """Those of each episode's steps, for `numbered` samples."""
        states = self.rows["observation.state"][:, 0].astype(int).tolist()
        return [states[each["dataset_from_index"] : each["dataset_to_index"]] for each in self.episodes]

    def files(self, name):
        return sorted((self.folder / "videos" / name).rglob("*.mp4"))

    def packets(self, name):
        with av.open(str(*self.files(name))) as container:
            return [bytes(packet) for packet in container.demux() if packet.size]

    def frames(self, name):
        with av.open(str(*self.files(name))) as container:
            return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])


def exported(root, folder="out", **options):
    return Written(export(root, folder, **options).folder)


def assert_frames(frames, numbers, shape=(32, 48, 3)):
    expected = np.array([picture(number, shape) for number in np.ravel(numbers)], int)
    expected = expected if shape[2:] else np.stack([expected] * 3, axis=-1)
    assert np.abs(frames.reshape(-1, *frames.shape[-3:]) - expected).mean(axis=(1, 2, 3)).max() < 6


def test_the_outcome_on_a_final_row_is_kept(tmp_path):
    def sample(number):
        observation = {"goal": np.float32([number, 1]), "top": picture(number)}
        marks = {"has_action": number not in (2, 103), "infos": {"success": number == 2}}
        return {"observation": observation, "action": np.ones(2), **marks}

    record(tmp_path, [3, 4], sample)
    done = export(tmp_path)
    written = Written(done.folder)
    assert written.rows["next.success"].tolist() == [False, True, False, False, False]
    finals = [(each["final/infos/success"], each["final/observation/goal"]) for each in written.episodes]
    assert finals == [(True, [2, 1]), (False, [103, 1])]
    assert done.notes[0] == "observation.state is made of observation/goal"
    assert done.notes[-1].endswith("Their observation/top are not kept")


# Names


@pytest.mark.parametrize(
    ("sample", "shapes"),
    [
        (
            {"observation": {"qpos": np.ones(3), "time": 1.0, "open": True, "images": {"top": picture(0)}}},
            {"observation.state": [4], "observation.time": [1], TOP: [32, 48, 3]},
        ),
        (
            {"obs": {"state": np.ones(3), "effort": np.ones(2), "top": np.moveaxis(picture(0), 2, 0)}},
            {"observation.state": [3], "observation.effort": [2], TOP: [32, 48, 3]},
        ),
        (
            {"top": picture(0), "joint_pos": np.ones(6), "gripper": 0.5, "joint_target": np.ones(6), "timestamp": 9.0},
            {TOP: [32, 48, 3], "observation.state": [7], "joint_target": [6], "recorded.timestamp": [1]},
        ),
        (
            {"observation": {"image": np.ones((7, 7, 3), np.uint8), "direction": 1, "note": "a"}, "reward": 1.0},
            {
                "observation.state": [148],
                "observation.environment_state": [148],
                "recorded.observation.note": [1],
                "next.reward": [1],
            },
        ),
        (
            {"observation": picture(0), "next_obs": picture(1), "mask": picture(2), "blob": b"x", "phase": 1j},
            {"observation.images.camera": [32, 48, 3], "mask": [32, 48, 3]},
        ),
        ({"actions": {"arm": np.ones(3, np.float32), "grip": np.int8(1)}}, {"action": [4]}),
    ],
)
def test_default_names(tmp_path, sample, shapes):
    record(tmp_path, [2], lambda _: sample)
    features = exported(tmp_path).features
    assert {name: feature["shape"] for name, feature in features.items()} == shapes
    assert all((feature["dtype"] == "video") == (".images." in name) for name, feature in features.items())


def test_rename_joins_in_its_order_and_displaces_defaults(tmp_path):
    record(tmp_path, [2], lambda n: {**numbered(n), "arm": {"q": [0.1, 0.2]}, "grip": 3, "ir": picture(n, (32, 48))})
    written = exported(tmp_path, rename={"grip": "action", "arm": "action", "ir": "observation.images.ir"})
    assert written.rows["action"].tolist() == [[3, 0.1, 0.2]] * 2
    assert written.features["action"] == {"dtype": "float64", "shape": [3], "names": ["grip", "arm.q.0", "arm.q.1"]}
    assert written.rows["recorded.action"].tolist() == [[0, -1], [1, -1]]
    assert_frames(written.frames("observation.images.ir"), [0, 1], (32, 48))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": None}, "give fps"),
        ({"fps": 0}, "fps is a number from"),
        ({"fps": "30"}, "fps must be"),
        ({"rename": ["state"]}, "rename is a dict"),
        ({"rename": {"stat": "x"}}, "stat: no such field"),
        ({"rename": {"state": "../x"}}, "no '/'"),
        ({"rename": {"state": "index"}}, "keeps for itself"),
        ({"rename": {"blob": "x"}}, "no type for it"),
        ({"rename": {"state": "x"}, "fields": ["action"]}, "not among the fields"),
        ({"rename": {"state": "x", "top": "x"}}, "only vectors can be joined"),
        ({"task": "sentense"}, "Did you mean sentence"),
        ({"task": "state"}, "neither a text"),
        ({"action_classes": 3}, "one integer"),
        ({"action_classes": 3, "rename": {"choice": "action"}}, "there is an action 3"),
    ],
)
def test_bad_options_leave_nothing(tmp_path, options, message):
    record(tmp_path, [2], lambda n: {**numbered(n), "blob": b"", "sentence": "a", "top": picture(n), "choice": 3})
    with pytest.raises(BadArgument, match=message):
        export(tmp_path, "new/out", **options)
    assert not (tmp_path / "new").exists()


def test_images_of_any_size_take_that_of_the_first(tmp_path):
    schema = {"top": Field("uint8", (None, None, 3), encoding="jpeg")}
    record(tmp_path, [3, 4], lambda n: {"top": picture(n, (32 + n // 100, 48, 3))}, schema)
    assert_frames(exported(tmp_path, where="episode_id == 0").frames(TOP), [0, 1, 2])
    with pytest.raises(SchemaError, match=r"top has the shapes \(32, 48, 3\) and \(33, 48, 3\)"):
        export(tmp_path, "both")


# Rows


@pytest.mark.parametrize(
    ("actions", "more", "lengths"),
    [
        ([[1.0, 0.0], [2.0, 0.0]], {}, [1, 1]),
        ([[1.0, np.nan], [np.nan]], {}, [1]),
        ([[1.0, 0.0], [2.0, 3.0]], {}, [2, 2]),  # one episode ends at rest
        ([[0.0, 0.0], [0.0, 0.0]], {}, [2, 2]),
        ([[1.0, 0.0], [2.0, 0.0]], {"reward": 1.0}, [2, 2]),
        ([[1, 0], [2, 0]], {}, [2, 2]),
        ([[1, 0], [2, 0]], {"is_first": False, "is_terminal": False}, [1, 1]),
        ([[1, 0], [2, 1]], {"is_first": False, "is_terminal": False}, [2, 2]),
        ([[1.0, 0.0], [2.0, 3.0]], {"is_first": False, "is_terminal": False}, [1, 2]),
        ([[1.0, 0.0], [2.0, 0.0]], {"is_first": False, "is_terminal": False, "has_action": True}, [2, 2]),
    ],
)
def test_only_a_last_step_with_no_action_is_left_out(tmp_path, actions, more, lengths):
    record(tmp_path, list(map(len, actions)), lambda n: {"action": actions[n // 100][n % 100], **more})
    assert [episode["length"] for episode in exported(tmp_path).episodes] == lengths


def record_cartpole(root):
    with tfstream.Producer(root, "cartpole") as producer:
        env = Record(gymnasium.make("CartPole-v1"), producer)
        for seed in range(3):
            env.reset(seed=seed)
            while not env.step(seed % 2)[2]:
                pass
        env.reset()
        env.step(1)
        env.close()
    return tfstream.open(root, "cartpole").read()


def test_a_recorded_environment(tmp_path, caplog):
    steps = record_cartpole(tmp_path)
    acted = ~steps["is_last"]
    rows = exported(tmp_path, stream="cartpole").rows
    assert "action_classes" in caplog.text
    assert np.array_equal(rows["observation.state"], steps["observation"][acted])
    assert np.array_equal(rows["action"], steps["action"][acted])
    assert np.array_equal(rows["next.reward"], steps["reward"][acted])
    assert np.array_equal(rows["next.done"], np.roll(steps["is_terminal"], -1)[acted]) and rows["next.done"].sum() == 3
    hot = exported(tmp_path, "hot", stream="cartpole", action_classes=2).rows["action"]
    assert np.array_equal(hot, np.eye(2)[steps["action"][acted]])
    with pytest.raises(RefusedError, match="no selected step has an action"):
        export(tmp_path, "none", stream="cartpole", where="is_last")


@settings(max_examples=8)
@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=14), min_size=1, max_size=3).filter(lambda e: any(e[0])))
def test_each_run_of_selected_steps_is_an_episode(tmp_path_factory, kept):
    root = tmp_path_factory.mktemp("runs")
    sample = lambda n: {**numbered(n), "top": picture(n), "kept": kept[n // 100][n % 100]}  # noqa: E731
    record(root, list(map(len, kept)), sample, {"top": video()})
    runs = []
    for episode, flags in enumerate(kept):
        for step, flag in enumerate(flags):
            if flag and not (step and flags[step - 1]):
                runs.append([])
            if flag:
                runs[-1].append(100 * episode + step)
    written = exported(root, where="kept")
    assert sorted(written.numbers()) == runs
    assert [100 * e["episode_id"] + e["first_step"] for e in written.episodes] == [run[0] for run in written.numbers()]
    assert written.rows["frame_index"].tolist() == [step for run in written.numbers() for step in range(len(run))]
    assert_frames(written.frames(TOP), np.concatenate(written.numbers()))


def test_incomplete_episodes_are_left_out(tmp_path):
    with tfstream.Producer(tmp_path, "s") as producer:
        for episode, steps in enumerate([[0, 1, 2], [0, 1, 2], [0, 2], [0, 1]]):
            for step in steps:
                producer.send({"episode_id": episode, "step": step, "is_last": step == 2, **numbered(step + 1)})
    done = export(tmp_path, start=1)
    assert done.incomplete == 3 and [episode["episode_id"] for episode in Written(done.folder).episodes] == [1]


def test_tasks_and_annotations(tmp_path):
    schema = {"skill": Field("int8", labels=["push", "pull"])}
    record(tmp_path, [2, 2], lambda n: {**numbered(n), "mission": f"part {n % 2}", "skill": n // 100}, schema)
    with tfstream.open(tmp_path, "s") as stream:
        stream.annotate(0, goal="Fold", score=0.5, fps=25, robot_type="so101")
        stream.annotate(1, goal="Wipe", fps=25)
    for task, tasks in [
        (None, ["part 0", "part 1"] * 2),
        ("skill", ["push", "push", "pull", "pull"]),
        ("goal", ["Fold", "Fold", "Wipe", "Wipe"]),
        ("Tidy up", ["Tidy up"] * 4),
    ]:
        written = exported(tmp_path, task=task, fps=None, overwrite=True)
        assert [written.tasks[index] for index in written.rows["task_index"]] == tasks
        assert written.episodes[0]["tasks"] == list(dict.fromkeys(tasks[:2]))
    assert (written.info["fps"], written.info["robot_type"]) == (25, "so101")
    assert [episode["annotations/has_score"] for episode in written.episodes] == [True, False]
    assert tfstream.datasets.info(written.folder).annotations[0]["score"] == 0.5
    with pytest.raises(RefusedError, match="episode 1 has no annotation score"):
        export(tmp_path, "refused", task="score")


def test_a_step_with_no_label_does_not_get_the_last_task(tmp_path):
    schema = {"skill": Field("int8", labels=["push", "pull"])}
    record(tmp_path, [2, 2], lambda n: {**numbered(n), "skill": -(n // 100)}, schema)
    with pytest.raises(RefusedError, match="episode 1 has a step with no label in skill"):
        export(tmp_path, "refused", task="skill")
    assert list(exported(tmp_path, task="skill", where="skill >= 0").tasks) == ["push"]


def test_each_split_is_a_dataset_with_its_own_statistics(tmp_path):
    record(tmp_path, [6] * 8, lambda n: {**numbered(n), "top": picture(n)}, {"top": video()})
    arguments = ["--format", "lerobot", "--fps", "29.97", "--splits", "train=0.5,test=0.5", "--json"]
    result = tfstream_command("export", tmp_path, "s", tmp_path / "out", *arguments)
    assert result.returncode == 0, result.stderr
    parts = {split: Written(tmp_path / "out" / split) for split in ("train", "test")}
    assert json.loads(result.stdout)["splits"] == {split: len(part.episodes) for split, part in parts.items()}
    assert sorted(episode["episode_id"] for part in parts.values() for episode in part.episodes) == list(range(8))
    for part in parts.values():
        assert part.info["fps"] == 29.97
        assert np.array_equal(part.rows["timestamp"], (part.rows["frame_index"] / 29.97).astype(np.float32))
        state = part.rows["observation.state"]
        for name, statistic in [("min", np.min), ("mean", np.mean), ("std", np.std), ("q50", np.median)]:
            assert np.allclose(part.stats["observation.state"][name], statistic(state, axis=0))
            assert np.allclose(part.episodes[1][f"stats/observation.state/{name}"], statistic(state[6:12], axis=0))
            expected = statistic(part.frames(TOP) / 255, axis=(0, 1, 2)).reshape(3, 1, 1)
            assert np.allclose(part.stats[TOP][name], expected, atol=0.02)


# Files


def test_packets_are_copied_and_few_are_decoded(tmp_path):
    record(tmp_path, [99, 99], lambda n: {"top": picture(n)}, {"top": video()})
    written = exported(tmp_path)
    values = tfstream.tfrecord.load(tmp_path / "s", schema={"top": Field(bytes)})["top"]
    slices = [bytes(stored.parse(value)[1]).split(b"\0\0\1")[-1] for value in [*values[::2], *values[1::2]]]
    assert all(packet.endswith(end) for packet, end in zip(written.packets(TOP), slices, strict=True))
    assert 20 < written.stats[TOP]["count"][0] < 70
    with av.open(str(*written.files(TOP))) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.colorspace, codec.color_range) == (6, 1)


def test_streams_with_other_settings_share_a_file_and_may_be_live(tmp_path, daemon):
    for stream, crf in [("a", 10), ("b", 30)]:
        record(daemon.ingest, [7], lambda n, crf=crf: {"top": picture(n + crf)}, {"top": video(crf=crf)}, stream)
    done = tfstream.datasets.export(daemon.reader, ["a", "b"], tmp_path / "out", format="lerobot", fps=10)
    stored_frames = [tfstream.open(daemon.reader, stream).read()["top"] for stream in "ab"]
    assert np.array_equal(Written(done.folder).frames(TOP), np.concatenate(stored_frames))


def test_arrays_that_are_not_photos_stay_exact(tmp_path):
    mask = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)
    record(tmp_path, [2], lambda n: {"depth": depth(n), "mask": mask, "half": np.float16([0.1, 0.2])})
    written = exported(tmp_path)
    assert [written.features[name]["dtype"] for name in ("depth", "mask", "half")] == ["uint16", "uint8", "float32"]
    assert np.array_equal(written.rows["depth"], [depth(0), depth(1)])
    assert np.array_equal(written.rows["mask"], [mask] * 2)
    assert np.array_equal(written.rows["half"], np.float16([[0.1, 0.2]] * 2))


def test_files_end_between_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "FILES_IN_CHUNK", 2)
    monkeypatch.setattr(layout, "DATA_FILE_MIB", 1e-6)
    monkeypatch.setattr(layout, "VIDEO_FILE_MIB", 1e-6)
    monkeypatch.setattr("tfstream.datasets.formats.lerobot.dataset._GROUP_BLOCKS", 1)
    monkeypatch.setattr("tfstream.datasets.formats.lerobot.dataset._GROUP_VALUES", 1)
    record(tmp_path, [3, 3, 3], lambda n: {**numbered(n), "top": picture(n)})
    written = exported(tmp_path)
    assert written.numbers() == [[0, 1, 2], [100, 101, 102], [200, 201, 202]] and len(written.files(TOP)) == 3
    for episode, place in zip(written.episodes, [(0, 0), (0, 1), (1, 0)], strict=True):
        for kind in ("data", f"videos/{TOP}"):
            assert (episode[f"{kind}/chunk_index"], episode[f"{kind}/file_index"]) == place
        rows = pq.read_table(written.folder / layout.DATA.format(chunk_index=place[0], file_index=place[1]))
        assert rows["episode_index"].to_pylist() == [episode["episode_index"]] * 3


# The real LeRobot

CAMERAS = {
    "top": video(),
    "grey": video((32, 48)),
    "odd": video((31, 45, 3)),
    "raw": Field("uint8", (32, 48, 3)),
    "jpeg": Field("uint8", (32, 48, 3), encoding="jpeg"),
}
LONG = [300, 1290, 1400, 7000]  # at 3 frames a second, three fill a file, and the last takes 2,333 s
SMALL_ACT = (
    "--steps=3 --batch_size=4 --num_workers=0 --save_checkpoint=false --dataset.video_backend=pyav --policy.device=cpu "
    "--policy.pretrained_backbone_weights=null --policy.dim_model=32 --policy.dim_feedforward=32 --policy.n_heads=2 "
    "--policy.n_encoder_layers=1 --policy.n_vae_encoder_layers=1 --policy.chunk_size=4 --policy.n_action_steps=4"
)


def mixed(number):
    cameras = {name: picture(number, field.shape) for name, field in CAMERAS.items()}
    sometimes = {"spare": picture(number)} if number % 4 else {}
    depths = dict.fromkeys(["depth", "range"], depth(number))
    return {**numbered(number), **cameras, **sometimes, **depths, "note": f"é {number}"}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """The folder in which LeRobot has trained, and has saved what it read."""
    root = tmp_path_factory.mktemp("judged")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        run_page("docs/lerobot.md")
    spare = Field("uint8", (32, 48, 3), encoding="h264", default=77)
    record(root, [13, 9], mixed, {**CAMERAS, "spare": spare})
    export(root, "mixed", where="step != 1 and step != 6", rename={"range": "observation.images.range"})
    record(root, LONG, lambda n: {**numbered(n), "top": picture(n, (16, 16, 3))}, {"top": video((16, 16, 3))}, "long")
    export(root, "late", stream="long", fps=3, where="episode_id < 3 or step > 1", task="Wait a while")
    record_cartpole(root)
    export(root, "choices", stream="cartpole", action_classes=2)
    count = sum(LONG) - 2
    late = sorted({*range(2950, 3000), *range(0, count, 97), *range(count - 40, count)})
    command = shlex.split(blocks_of("docs/lerobot.md", "sh")[0] + SMALL_ACT)
    job = {
        "train": [command, [*command, "--dataset.root=choices", "--output_dir=second"]],
        "read": {
            "mixed": ("mixed", None, None),
            "window": ("mixed", None, {TOP: [-0.2, 0, 0.1], "action": [0, 0.1]}),
            "late": ("late", late, {TOP: [-1 / 3, 0]}),
            **{name.replace("/", "-"): (name, None, None) for name in ("stacking", "deleted", "split/rest", "merged")},
        },
    }
    (root / "job.json").write_text(json.dumps(job))
    lerobot_judge.run(Path(__file__).with_name("lerobot_reader.py"), folder=root)
    return root


def as_bytes(frames):
    return np.moveaxis(frames * 255, -3, -1).round()


def test_lerobot_gives_every_row_its_frames_and_values(judged):
    items = np.load(judged / "mixed.npz")
    numbers = items["observation.state"][:, 0].astype(int)
    assert sorted(numbers) == [n for n in [*range(13), *range(100, 109)] if n % 100 not in (1, 6)]
    for name, field in CAMERAS.items():
        assert_frames(as_bytes(items[f"observation.images.{name}"]), numbers, field.shape)
    spare = as_bytes(items["observation.images.spare"])
    assert_frames(spare[numbers % 4 > 0], numbers[numbers % 4 > 0])
    assert np.abs(spare[numbers % 4 == 0] - 77).max() < 3
    assert np.array_equal(items["depth"], [depth(number) for number in numbers])
    assert np.array_equal(items["observation.images.range"][:, 0], items["depth"])
    assert items["note"].tolist() == [f"é {number}" for number in numbers]


def test_lerobot_takes_only_neighbours_for_neighbours(judged):
    items = np.load(judged / "window.npz")
    numbers = items["observation.state"][:, :1].astype(int)
    for name, deltas in [(TOP, [-2, 0, 1]), ("action", [0, 1])]:
        wanted = numbers + deltas
        real = ~items[f"{name}_is_pad"]
        between = [
            [set(range(min(n, w), max(n, w) + 1)) for w in row] for (n,), row in zip(numbers, wanted, strict=True)
        ]
        assert real.tolist() == [[steps <= set(numbers.ravel()) for steps in row] for row in between]
        if name == TOP:
            assert_frames(as_bytes(items[name][real]), wanted[real])
        else:
            assert np.array_equal(items[name][real][:, 0], wanted[real])


def test_lerobot_finds_frames_late_in_a_file_and_in_a_long_episode(judged):
    ends = [episode[f"videos/{TOP}/to_timestamp"] for episode in Written(judged / "late").episodes]
    assert 990 < sorted(ends)[-2] < 1024 < max(ends)
    items = np.load(judged / "late.npz")
    numbers = items["observation.state"][:, :1].astype(int) + np.array([-1, 0])
    real = ~items[f"{TOP}_is_pad"]
    assert_frames(as_bytes(items[TOP][real]), numbers[real], (16, 16, 3))
    assert set(items["task"]) == {"Wait a while"}


def test_without_pyarrow_the_error_names_the_extra_that_is_enough(tmp_path):
    with tfstream.Producer(tmp_path / "root", "s") as producer:
        producer.send({"action": [0.5, 0.5], "episode_id": 0, "step": 0, "is_last": True})
    script = """
import sys
sys.modules["pyarrow"] = None
import tfstream
tfstream.datasets.export(sys.argv[1], "s", sys.argv[2], format="lerobot", fps=30)
"""
    command = [sys.executable, "-c", script, tmp_path / "root", tmp_path / "out"]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert error.endswith("'tfstream[lerobot]'\n") and not (tmp_path / "out").exists()


def test_lerobot_trains_as_the_page_says(judged):
    losses = np.array(json.loads((judged / "results.json").read_text())["losses"])
    assert losses.shape == (2, 3) and np.isfinite(losses).all()


def test_lerobots_tools_work(judged):
    assert json.loads((judged / "results.json").read_text())["filtered"] == [0, 1, 3]
    frames = tfstream.open(judged / "data", "arm").read(0, 20)["observation"]["top"]
    for name, episodes, tolerance in [("stacking", 3, 1), ("merged", 4, 1), ("deleted", 3, 6), ("split-rest", 2, 6)]:
        items = np.load(judged / f"{name}.npz")
        (camera,) = (key for key in items if ".images." in key)
        assert (
            np.abs(as_bytes(items[camera]) - np.concatenate([frames] * episodes)).mean(axis=(1, 2, 3)).max() < tolerance
        )
        assert set(items["task"]) == {"Stack the cubes"}
    assert np.allclose(
        Written(judged / "merged").stats["action"]["std"], Written(judged / "stacking").stats["action"]["std"]
    )
