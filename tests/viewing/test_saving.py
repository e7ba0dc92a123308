"""What `tfstream view --save` writes, as Rerun reads it. Saving opens no socket."""

import io
import os
import resource
import shlex

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from rerun.chunk import RrdReader

import tfstream
from tests.support import blocks_of, run_page, tfstream_command, wait_until
from tests.viewing.recordings import curve, read_back, values_of
from tfstream import Field
from tfstream.cli import main
from tfstream.viewing import choosing, showing

ORANGE = (240, 130, 20)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUST_LOG", "error")


def view(*arguments, status=0):
    result = CliRunner().invoke(main, ["view", "root", "s", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def save(*arguments):
    said = view("--save", "out.rrd", "--overwrite", *arguments)
    return read_back("out.rrd"), said


def record(samples, schema=None):
    with tfstream.Producer("root", "s", schema=schema) as producer:
        for sample in samples:
            producer.send(sample)


def interleave(episodes=3, steps=10):
    record(
        {"episode_id": episode, "step": step, "is_last": step == steps - 1, "x": 100.0 * episode + step, "y": 0}
        for step in range(steps)
        for episode in range(episodes)
    )


def picture(recording, path, time):
    if (path, "EncodedImage:blob") in recording:
        return np.asarray(Image.open(io.BytesIO(bytes(recording[path, "EncodedImage:blob"][time][0]))))
    size = recording[path, "Image:format"][time][0]
    pixels = np.array(recording[path, "Image:buffer"][time][0], np.uint8)
    return pixels.reshape(size["height"], size["width"], -1).squeeze()


def test_every_kind_of_camera_shows_its_picture():
    def sample(step):
        frame = np.zeros((24, 32, 3), np.uint8)
        frame[:, 16 * step :][:, :16] = ORANGE
        file = io.BytesIO()
        Image.fromarray(frame).save(file, "png")
        return {
            "episode_id": 1,
            "step": step,
            "raw": frame,
            "jpeg": frame,
            "png": frame,
            "h264": frame,
            "file": file.getvalue(),
            "large": frame.repeat(8, 0).repeat(8, 1),
            "first": frame.transpose(2, 0, 1),
            "rgb": (frame.transpose(2, 0, 1) / 255).astype(np.float32),
            "rgba": np.dstack([frame, np.full((24, 32), 255, np.uint8)]),
            "grey": frame[..., 0],
            "stack": np.stack([frame[..., 1], frame[..., 0]] * 2),
            "stack_last": np.dstack([frame[..., 1], frame[..., 0]] * 2),
        }

    record(
        map(sample, range(2)), {name: Field("uint8", (24, 32, 3), encoding=name) for name in ("jpeg", "png", "h264")}
    )
    recording, _ = save()
    for step in range(2):
        for key in ("raw", "jpeg", "png", "h264", "file", "large", "first", "rgb", "rgba"):
            pixels = picture(recording, f"/{key}", step).astype(int)
            halves = pixels[10, [pixels.shape[1] // 8, -pixels.shape[1] // 8]]
            assert abs(halves[step] - ORANGE).max() < 8 and halves[1 - step].max() < 8, key
        frame = sample(step)["raw"]
        assert np.array_equal(picture(recording, "/grey", step), frame[..., 0])
        for key in ("stack", "stack_last"):
            assert np.array_equal(picture(recording, f"/{key}", step), np.hstack([frame[..., 1], frame[..., 0]] * 2))


def test_other_fields_get_a_fitting_view_with_nans_too():
    def sample(step):
        value = [1.0, np.nan, np.inf, 4.0][step]
        return {
            "depth": np.full((6, 8), value, np.float32),
            "u": np.full((6, 8), value),
            "volume": np.full((70, 70, 70) if step == 3 else (5, 5, 5), value, np.float16),
            "cloud": np.full((step, 3), value, np.float32),
            "spectrum": np.full(100, value, np.complex64),
            "joints": np.array([value, 2, 3], np.float32),
            "segmentation": np.full((6, 8), step, np.int32),
            "mode": step // 2,
            "task": "lift" if step < 3 else "drop",
            "nothing": np.zeros(0),
        }

    schema = {
        "cloud": Field("float32", (None, 3)),
        "volume": Field("float16", (None, None, None)),
        "mode": Field("int64", labels=["walk", "run"]),
    }
    record(map(sample, range(4)), schema)
    recording, said = save()
    assert np.frombuffer(bytes(recording["/depth", "DepthImage:buffer"][3][0]), np.float32).tolist() == [4] * 48
    assert recording["/u", "Tensor:data"][0] == [{"shape": [6, 8], "names": None, "buffer": [1] * 48}]
    assert recording["/volume", "Tensor:data"][3][0]["shape"] == [35, 35, 35]
    assert recording["/cloud", "Points3D:positions"] == {1: [], 2: [], 3: [[4, 4, 4]] * 3}
    assert recording["/spectrum", "BarChart:values"][3][0]["buffer"] == [4] * 100
    np.testing.assert_equal(curve(recording, "/joints"), {0: 1, 1: np.nan, 2: np.nan, 3: 4})
    assert recording["/joints", "Scalars:scalars"][3] == [4, 2, 3]
    assert len(recording["/segmentation", "SegmentationImage:buffer"]) == 4
    assert recording["/mode", "StateChange:state"] == {0: ["walk"], 2: ["run"]}
    assert recording["/task", "TextDocument:text"] == {0: ["lift"], 3: ["drop"]}
    assert "offset 1. NaN or infinity in depth, u," in recording["/_sample", "TextDocument:text"][1][0]
    assert "joints has a NaN or an infinity at offset 1" in said
    assert "volume is drawn at a lower resolution" in said and "Left out: the fields nothing" in said


def test_any_field_can_be_drawn():
    rng = np.random.default_rng(0)
    dtypes = ["bool", "uint8", "int16", "uint64", "float16", "bfloat16", "float64", "complex64", "datetime64[s]", "str"]
    schema = {}
    for number in range(60):
        shape = [[1, 2, 3, 4, 6, 30, None][index] for index in rng.integers(7, size=rng.integers(5))]
        schema[f"{rng.choice(['x', 'depth', 'mask', 'image'])}{number}"] = Field(dtypes[number % 10], shape)

    def value(field, size):
        return rng.integers(3, size=[size if each is None else each for each in field.shape]).astype(field.dtype)

    record(({key: value(field, size) for key, field in schema.items()} for size in (9, 1, 0)), schema)
    recording, _ = save()
    assert {path for (path, _), values in recording.items() if 0 in values} >= {f"/{key}" for key in schema}


def test_names_and_values_stay_text():
    keys = ["**", "$origin", "__properties", "a b", "a_b", "+ x\n- y", "\x1b[2J", "温度", "_sample"]
    record([dict.fromkeys(keys, "# [a](http://b)\x1b")])
    recording, said = save()
    assert "\x1b" not in said
    reader = RrdReader("out.rrd")
    layout = values_of(reader.stream(store=reader.blueprints()[0]))
    paths = {
        names[None][0]: layout[view, "ViewBlueprint:space_origin"][None][0]
        for (view, component), names in layout.items()
        if component == "ViewBlueprint:display_name"
    }
    del paths["sample"]
    assert paths.keys() == {key.replace("\n", r"\n").replace("\x1b", r"\x1b") for key in keys}
    assert len(set(paths.values())) == len(keys)
    for path in paths.values():
        assert recording[path, "TextDocument:text"] == {0: [r"# [a](http://b)\x1b"]}
        assert recording[path, "TextDocument:media_type"] == {0: ["text/plain"]}


def test_interleaved_episodes_lie_end_to_end():
    interleave()
    recording, said = save()
    assert curve(recording, "/x") == {time: 100 * (time // 10) + time % 10 for time in range(30)}
    assert recording["/_episode", "StateChange:state"] == {0: ["0"], 10: ["1"], 20: ["2"]}
    assert recording["/_sample", "TextDocument:text"][13] == ["episode 1, step 3, offset 10"]
    assert "Showing 30 of the 30 samples of s: 3 episodes" in said and "Left out" not in said


def test_choosing_episodes_steps_and_fields():
    interleave()
    recording, said = save("--episodes", "1,9", "--where", "step >= 4 and step != 6", "--fields", "x")
    assert curve(recording, "/x") == {step: 100 + step for step in (4, 5, 7, 8, 9)}
    assert ("/y", "Scalars:scalars") not in recording and "Not found: episode 9" in said
    with tfstream.open("root", "s") as stream:
        stream.annotate(2, good=True)
    recording, _ = save("--where", "episode.good and episode.length == 10")
    assert list(curve(recording, "/x").values()) == list(range(200, 210))


def test_a_long_stream_shows_its_newest_episodes_whole(monkeypatch):
    monkeypatch.setattr(choosing, "_CANDIDATES", 60)
    monkeypatch.setattr(choosing, "BLOCK_SAMPLES", 8)
    monkeypatch.setattr(showing, "_GLANCE", (25, 1 << 20))
    interleave(episodes=40)
    record([{"episode_id": 40, "step": 0, "is_last": False, "x": 0.0, "y": 0}])
    recording, said = save()
    assert list(curve(recording, "/x").values()) == [*range(3800, 3810), *range(3900, 3910)]
    assert "Showing 20 of the 401 samples" in said and "Left out: the other samples" in said
    assert len(curve(save("--steps", "500")[0], "/x")) == 401


def test_a_stream_without_episodes_is_shown_by_offset_within_a_size(monkeypatch):
    monkeypatch.setattr(showing, "_GLANCE", (1000, 50_000))
    record({"x": float(offset), "u": np.zeros((50, 50), np.float32)} for offset in range(30))
    recording, said = save()
    assert curve(recording, "/x") == {offset: offset for offset in range(26, 30)} and "offsets 26 to 29" in said


def test_frames_whose_keyframe_retention_has_deleted_are_left_out(serve):
    daemon = serve(root=os.path.abspath("root"), shard={"max_bytes": "64KiB"}, retention={"max_bytes": "256KiB"})
    schema = {"camera": Field("uint8", (16, 16, 3), encoding="h264", options={"keyframes": 55})}
    with tfstream.Producer(daemon.ingest, "s", schema=schema) as producer:
        for step in range(60):
            frame = np.full((16, 16, 3), step, np.uint8)
            producer.send({"episode_id": 1, "step": step, "camera": frame, "ballast": bytes(10_000)})
    wait_until(lambda: tfstream.open("root", "s").first > 0)
    daemon.stop()
    recording, said = save()
    assert list(recording["/camera", "Image:buffer"]) == list(range(55, 60)) and "has lost its keyframe" in said


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "no display to open a window on. Add --web"),
        ("--web --save out.rrd", 2, "only one of"),
        ("--save out.rrd --episodes one", 2, "no list of ids"),
        ("--save out.rrd --episodes 7", 1, "no such episode"),
        ("--save out.rrd --where x<0", 1, "selects none of the 30 samples"),
        ("--save out.rrd --fields z", 1, "no such field"),
        ("--save out.rrd --follow --where episode.length>3", 1, "Leave out --follow"),
        ("--save none/out.rrd", 1, "cannot write none/out.rrd"),
        ("--connect http://", 1, "no viewer's address"),
    ],
)
def test_mistakes_say_what_to_do(arguments, status, message, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    interleave()
    assert message in view(*arguments.split(), status=status)
    assert os.listdir() == ["root"]


def test_a_failed_write_leaves_the_old_file():
    interleave()
    save()
    size = os.path.getsize("out.rrd")
    before = os.stat("out.rrd")
    assert "out.rrd exists. To replace it, give --overwrite" in view("--save", "out.rrd", status=1)
    for limit in (size // 2, size - 2000):  # in the data, and in the footer
        result = tfstream_command(
            *["view", "root", "s", "--save", "out.rrd", "--overwrite"],
            preexec_fn=lambda limit=limit: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        )
        assert result.returncode == 1 and "cannot write out.rrd: File too large" in result.stderr, result.stderr
        assert os.stat("out.rrd") == before and sorted(os.listdir()) == ["out.rrd", "root"]


def test_the_page():
    run_page("docs/viewing.md")
    lines = [line for block in blocks_of("docs/viewing.md", "sh") for line in block.splitlines() if "--save" in line]
    assert lines
    for words in (shlex.split(line, comments=True) for line in lines):
        assert CliRunner().invoke(main, words[1:]).exit_code == 0
        assert ("/observation/camera", "Image:buffer") in read_back(words[words.index("--save") + 1])
