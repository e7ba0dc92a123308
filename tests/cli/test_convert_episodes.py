"""Episodes in array files, laid out as robomimic, Minari, ALOHA, D4RL, Stable-Baselines and solvers write them."""

import io
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.cli.test_convert import convert, noise, picture, refused
from tests.datasets.judge import run
from tests.support import blocks_of, run_page
from tfstream import Field, datasets, tfrecord
from tfstream.datasets import appending
from tfstream.datasets.inputs import episodes as episode_inputs
from tfstream.datasets.inputs.array_io import disk_array

MODEL = "<mujoco>" + "x" * 50_000


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def imported(line, stream=None):
    """The stream that a command line makes, its rows and the report."""
    stream = stream or f"s{len(list(Path('root').glob('s*')))}"
    notes = "\n".join(convert(f"{line} root --stream {stream}")["notes"])
    opened = tfstream.open("root", stream)
    return opened, opened.read(), notes


def lengths(stream):
    return [len(episode) if episode.complete else -len(episode) for episode in stream.episodes()]


def image_file(seed, format="jpeg", **options):
    file = io.BytesIO()
    Image.fromarray(noise(8 + seed, 12, 3)[-8:] // (seed % 5 + 1)).save(file, format, **options)
    return file.getvalue()


def stored_files(path, key):
    return tfrecord.load(path, schema={key: Field("bytes")})[key].tolist()


def robomimic(path, sizes, seed=0):
    random = np.random.default_rng(seed)
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update(total=sum(sizes), env_args="{}")
        for number, size in enumerate(sizes):
            demo = data.create_group(f"demo_{number}")
            demo.attrs.update(num_samples=size, model_file=MODEL, success=number % 2 == 0)
            demo["actions"] = random.random((size, 7))
            demo["rewards"] = np.arange(size, dtype=float)
            demo["dones"] = (np.arange(size) >= size - 2).astype(int)
            demo["obs/eef"], demo["next_obs/eef"] = random.random((2, size, 3))
            demo["calibration"] = np.eye(20)
        names = np.array(list(data), "S")
        file["mask/train"], file["mask/valid"], file["mask/few"] = names[1:], names[:1], names[:2]


def test_robomimic():
    sizes = [3, 5, 2, 4, 6, 1, 3, 3, 3, 3, 7]
    robomimic("demos.hdf5", sizes)
    stream, rows, notes = imported("demos.hdf5")
    assert lengths(stream) == sizes and rows["has_action"].all()
    assert rows["source_episode"][rows["is_first"]].tolist() == [f"demo_{n}" for n in range(11)]
    with h5py.File("demos.hdf5") as file:
        for key, column in (("actions", rows["actions"]), ("next_obs/eef", rows["next_obs"]["eef"])):
            wanted = np.concatenate([file[f"data/demo_{n}/{key}"] for n in range(11)])
            assert np.array_equal(column, wanted)
    assert [episode.total_reward for episode in stream.episodes()] == [sum(range(size)) for size in sizes]
    assert rows["episode_metadata"]["model_file"].tolist() == [MODEL if first else "" for first in rows["is_first"]]
    assert len(stream.read(where="episode_metadata.success")["step"]) == sum(sizes[::2])
    assert len(stream.read(where="episode_metadata.mask_valid")["step"]) == sizes[0]
    assert all(name in notes for name in ("calibration", "env_args of data", "model_file", "few"))
    assert "calibration" not in rows and "is_terminal" not in rows
    with tfstream.Reader("root", "s0", window=3, batch_size=1, stop=sum(sizes)) as reader:
        assert sum(1 for _ in reader) == sum(max(size - 2, 0) for size in sizes)
    assert datasets.export("root", "s0", "rlds", format="rlds").splits == {"train": 11}
    assert run("episodes", "root", "s0").exit_code == 0

    assert convert("demos.hdf5 kept")["splits"] == {"train": sum(sizes[1:]), "valid": sizes[0]}
    assert convert("demos.hdf5 few.tfrecord --split few")["splits"] == {"few": sum(sizes[:2])}
    assert tfrecord.load("kept", split="valid")["episode_id"][0] == rows["episode_id"][0]
    convert("demos.hdf5 dealt --splits a=0.5,b=0.5")
    ids = [set(tfrecord.load("dealt", split=split)["episode_id"]) for split in "ab"]
    assert len(ids[0]) + len(ids[1]) == 11

    _, chosen, _ = imported("demos.hdf5 --fields action=actions,reward,k=episode_metadata/calibration")
    assert {"action", "reward", "k", "episode_id", "step", "is_last"} <= set(chosen) and "obs" not in chosen
    assert np.array_equal(chosen["episode_id"], rows["episode_id"]) and np.array_equal(chosen["k"][0], np.eye(20))


def test_an_id_depends_on_its_episode_alone():
    robomimic("a.hdf5", [3, 4])
    robomimic("more.hdf5", [3, 4, 5])
    robomimic("other.hdf5", [3, 4], seed=1)
    shutil.copy("a.hdf5", "copy.hdf5")
    a, more, other, both = (
        [episode.id for episode in imported(line)[0].episodes()]
        for line in ("a.hdf5", "more.hdf5", "other.hdf5", "a.hdf5 copy.hdf5")
    )
    assert a == more[:2] == both[:2] and len({*more, *other, *both}) == 7
    np.savez("pinned.npz", x=np.arange(3, dtype="<i4"), name="é", words=["a", "bc", ""])
    assert imported("pinned.npz --episodes")[1]["episode_id"][0] == 904627947596910429  # it can never change


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
def test_minari_gets_a_row_for_its_final_observation(block_bytes, monkeypatch):
    monkeypatch.setattr(disk_array, "BLOCK_BYTES", block_bytes)
    os.makedirs("door-v0/data")
    with h5py.File("door-v0/data/main_data.hdf5", "w") as file:
        for number, (size, seed) in enumerate([(3, 5), (0, 6), (1, 2**63 + 1), (4, None)]):
            episode = file.create_group(f"episode_{number}")
            episode.attrs.update({"id": number} if seed is None else {"id": number, "seed": seed})
            episode["observations/goal"] = np.arange(size + 1.0) + 1
            episode["observations/mission"] = np.array(["go"] * (size + 1), h5py.string_dtype())
            episode["actions"] = np.ones(size, int)
            episode["rewards"] = np.ones(size)
            episode["rewards"].attrs["sum"] = float(size)
            episode["terminations"] = (np.arange(size) == size - 1) & (number < 3)
            episode["infos/cause"] = np.array(["none"] * size, h5py.string_dtype())
    stream, rows, notes = imported("door-v0")
    assert lengths(stream) == [4, 2, 5] and "episodes with no steps: 1 (episode_1)" in notes
    assert rows["observations"]["goal"].tolist() == [1, 2, 3, 4, 1, 2, 1, 2, 3, 4, 5]
    assert rows["actions"].tolist() == rows["has_action"].tolist() == (~rows["is_last"]).tolist()
    assert np.flatnonzero(rows["is_terminal"]).tolist() == [3, 5]
    assert [(e.total_reward, e.terminated) for e in stream.episodes()] == [(3, True), (1, True), (4, False)]
    metadata = rows["episode_metadata"]
    assert [seed.tolist() for seed in metadata["seed"][rows["is_first"]]] == [[5], [2**63 + 1], []]
    assert metadata["rewards_sum"][rows["is_first"]].tolist() == [3, 1, 4]
    fields = ["reward", "is_terminal", "is_last"]
    with tfstream.Replay("root", "s0", window=6, pad=True, batch_size=8, fields=fields, where="step == 0") as replay:
        returns = tfstream.n_step_returns(replay.sample(), 1.0)
    assert set(zip(returns.returns, returns.discounts, strict=True)) <= {(3, 0), (1, 0), (4, 1)}
    assert lengths(imported("door-v0 --fields actions")[0]) == [4, 2, 5]


def groups(path, **shapes):
    with h5py.File(path, "w") as file:
        for key, shape in shapes.items():
            file[key.replace("__", "/")] = np.ones(shape)
    return path


def test_which_groups_are_episodes():
    assert lengths(imported(groups("a.h5", run1__x=2, run2__x=3, run10__x=4))[0]) == [2, 3, 4]
    assert lengths(imported(groups("a.h5", traj_0__x=2, traj_1__x=2))[0]) == [2, 2]
    assert lengths(imported(groups("a.h5", task0__demo_0__x=2, task1__demo_0__x=2))[0]) == [2, 2]
    assert list(imported("a.h5 --fields x=task0/demo_0/x")[1]) == ["x"]
    assert list(imported(groups("a.h5", cam0__x=2, cam1__x=2))[1]) == ["cam0", "cam1"]
    assert lengths(imported("a.h5 --episodes")[0]) == [2, 2]
    assert lengths(imported(groups("a.h5", cam0__x=2, cam1__x=2, action=2) + " --episodes")[0]) == [2]
    assert lengths(imported(groups("a.h5", monday__x=2, tuesday__x=3) + " --episodes")[0]) == [2, 3]
    assert "a group for each time step" in refused(groups("a.h5", ep0__step_0__x=3, ep0__step_1__x=3) + " out")
    assert "a group for each time step" in refused(groups("a.h5", step_0__x=3, step_1__x=4) + " out --episodes")
    groups("a.h5", train__cam0__x=3, train__cam1__x=3, test__cam0__x=2, test__cam1__x=2)
    assert convert("a.h5 cameras")["splits"] == {"train": 3, "test": 2}
    assert "step" not in tfrecord.load("cameras", split="test")
    assert convert(groups("a.h5", train__ep0__x=3, test__ep0__x=2) + " split")["splits"] == {"train": 3, "test": 2}


def test_what_differs_between_episodes():
    with h5py.File("a.h5", "w") as file:
        for number, size in enumerate([1, 3, 5]):
            group = file.create_group(f"trajectory{number}")
            group["step"] = np.full(size, 5, "f4" if number else "i8")
            group["nodes"] = np.zeros((size, number + 1))
            group["index"], group["label"], group["gain"] = number, np.bytes_(f"n{number}"), [0.5]
            group.attrs["seed"] = "None" if number else 3
        group.attrs["success"] = True
        group["extra"] = np.zeros(5)
    stream, rows, notes = imported("a.h5")
    assert rows["source_step"].tolist() == [5] * 9 and rows["step"].tolist() == [0, 0, 1, 2, 0, 1, 2, 3, 4]
    assert [len(nodes) for nodes in rows["nodes"]] == [1, 2, 2, 2, 3, 3, 3, 3, 3]
    firsts = {key: column[rows["is_first"]].tolist() for key, column in rows["episode_metadata"].items()}
    assert np.array_equal(firsts.pop("success"), [np.nan, np.nan, 1], equal_nan=True)
    assert firsts == {"index": [0, 1, 2], "label": ["n0", "n1", "n2"], "gain": [0.5] * 3, "seed": ["3", "None", "None"]}
    assert len(stream.read(where="episode_metadata.label == 'n1'")["step"]) == 3
    assert "only some episodes have: 1 (extra)" in notes

    groups("b.h5", ep0__action=2, ep0__x=2, ep1__action=3, ep1__x=3, ep2__action=5, ep2__x=2)
    assert "episode ep2, x has 2 rows, and action has 5" in refused("b.h5 out")
    assert lengths(imported("b.h5 --fields action")[0]) == [2, 3, 5]
    groups("b.h5", ep0__x=2, ep1__x=(3, 2))
    assert "ep1 in b.h5" in refused("b.h5 out")


@pytest.mark.parametrize("form", ["padded", "ragged", "strings", "npz"])
def test_aloha_images_stay_as_they_were_encoded(form):
    os.mkdir("in")
    Path("in/episode_2_qpos.png").write_bytes(image_file(0, "png"))
    files = []
    for number, size in ((2, 3), (10, 2)):
        frames = [image_file(number + step, quality=10 * number - 5) for step in range(size)]
        files += frames
        column = np.array(frames)
        if form == "ragged":
            column = np.array([np.frombuffer(frame, np.uint8) for frame in frames], h5py.vlen_dtype(np.uint8))
        elif form != "strings":
            column = column.view(np.uint8).reshape(size, -1)
        arrays = {"action": np.ones((size, 14)), "top": column, "compress_len": np.ones((2, size))}
        if form == "npz":
            np.savez(f"in/episode_{number}.npz", **arrays, sim=True)
        else:
            with h5py.File(f"in/episode_{number}.hdf5", "w") as file:
                file.update(arrays)
                file.attrs["sim"] = True
    notes = "\n".join(convert("in a.tfrecord --episodes")["notes"])
    rows = tfrecord.load("a.tfrecord")
    assert stored_files("a.tfrecord", "top") == files and rows["top"].shape == (5, 8, 12, 3)
    assert rows["source_episode"].tolist() == ["episode_2"] * 3 + ["episode_10"] * 2
    assert rows["episode_metadata"]["sim"].all() and "compress_len" not in rows
    assert "compress_len" in notes and "episode_2_qpos.png" in notes


def test_arrays_of_one_value_describe_their_episode():
    np.savez("a.npz", x=np.ones(3), time=[7.5], episode=[4])
    stream, rows, _ = imported("a.npz --episodes")
    assert lengths(stream) == [3] and {key: own[0] for key, own in rows["episode_metadata"].items()} == {
        "time": 7.5,
        "episode": 4,
    }


def test_a_folder_of_npy_files_for_each_episode():
    for name, size in (("train/a", 2), ("train/b", 3), ("test/c", 4)):
        os.makedirs(f"in/{name}")
        np.save(f"in/{name}/u.npy", np.ones((size, 6, 6)))
        np.save(f"in/{name}/t.npy", np.arange(size))
        np.save(f"in/{name}/x.npy", np.arange(6))
    report = convert("in out --episodes")
    assert report["splits"] == {"test": 4, "train": 5} and report["notes"] == [
        "Skipped arrays that belong to no step: 1 (x)"
    ]


@pytest.mark.parametrize("seed", range(4))
def test_marks_against_a_model(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(disk_array, "BLOCK_SAMPLES", 7)
    monkeypatch.setattr(episode_inputs, "BLOCK_SAMPLES", 5)
    marks = dict(zip(("terminals", "timeouts", "first"), random.random((3, 60)) < 0.1, strict=True))
    marks["timeouts"][-1] = seed % 2
    columns = {"n": np.arange(60), **marks, "timeouts": marks["timeouts"].astype("f4")[:, None]}
    np.savez("a.npz", **columns)
    tfrecord.write("a.tfrecord", columns)
    for flags, starts, ends in (
        ("--episode-end terminals,timeouts", np.zeros(60, bool), marks["terminals"] | marks["timeouts"]),
        ("--episodes", np.zeros(60, bool), marks["terminals"] | marks["timeouts"]),
        ("--episode-start first --fields n", marks["first"], np.arange(60) == 59),
        ("--episode-start first --episode-end terminals", marks["first"], marks["terminals"]),
    ):
        last = [ends[n] or (n < 59 and starts[n + 1]) for n in range(60)]
        steps = [0]
        for is_last in last[:-1]:
            steps.append(0 if is_last else steps[-1] + 1)
        for path in ("a.npz", "a.tfrecord"):
            convert(f"{path} out.tfrecord --overwrite {flags}")
            rows = tfrecord.load("out.tfrecord")
            assert (rows["n"].tolist(), rows["step"].tolist(), rows["is_last"].tolist()) == ([*range(60)], steps, last)
            assert np.array_equal(np.diff(rows["episode_id"]) != 0, last[:-1])
            assert len(set(rows["episode_id"])) == steps.count(0)


def test_d4rl_and_stable_baselines():
    with h5py.File("d4rl.hdf5", "w") as file:
        file.update(rewards=np.ones(7), terminals=np.arange(7) == 1, timeouts=np.arange(7) == 4, actions=np.zeros(7))
        file.update({"metadata/algorithm": "SAC", "metadata/policy/bias": np.ones(3)})
    stream, rows, notes = imported("d4rl.hdf5 --episode-end terminals,timeouts")
    assert lengths(stream) == [2, 3, -2] and [e.terminated for e in stream.episodes()[:2]] == [True, False]
    assert rows["has_action"].all() and all(name in notes for name in ("algorithm", "policy/bias", "incomplete"))
    assert "no field 'done'" in refused("d4rl.hdf5 out --episode-end done", 2)

    np.savez("sb.npz", rewards=np.arange(5.0), episode_starts=[1, 0, 1, 0, 0], episode_returns=[1.0, 9.0])
    assert "--episode-start" in refused("sb.npz out")
    stream, rows, _ = imported("sb.npz --episode-start episode_starts")
    assert rows["episode_metadata"]["episode_returns"].tolist() == [1, 1, 9, 9, 9]
    assert [episode.total_reward for episode in stream.episodes()] == [1, 9]
    assert "rewards is 2.0 in row 2" in refused("sb.npz out --episode-end rewards")
    assert "marks no steps" in refused("sb.npz out --episode-end episode_returns")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_listed_rows_mark_episodes_and_nothing_is_unpickled():
    infos = np.array([Trap()] * 5)
    np.savez("a.npz", obs=np.arange(7), acts=np.ones(5), rews=np.ones(5), indices=[2], terminal=[1, 0], infos=infos)
    stream, rows, notes = imported("a.npz --episodes")
    assert lengths(stream) == [3, 4] and rows["obs"].tolist() == [*range(7)]
    assert "never loaded: 1 (infos)" in notes and not os.path.exists("unpickled")
    np.savez("b.npz", action=np.ones(5), episode_ends=[2, 5], wrong=[3, 2])
    assert lengths(imported("b.npz --episode-end episode_ends")[0]) == [2, 3]
    assert "rising row numbers" in refused("b.npz out --episode-end wrong")


def test_a_column_of_ids_marks_episodes():
    tfrecord.write("a.tfrecord", {"episode_id": ["a", "a", "b"], "x": [1, 2, 3]})
    stream, rows, _ = imported("a.tfrecord --episodes")
    assert lengths(stream) == [2, 1] and rows["source_episode_id"].tolist() == ["a", "a", "b"]
    assert np.array_equal(imported("root/s0 --episodes")[1]["episode_id"], rows["episode_id"])
    np.savez("b.npz", episode=[1, 2, 1])
    assert "not together" in refused("b.npz out --episodes")
    tfrecord.write("c.tfrecord", {"x": [1]})
    assert "--episode-start" in refused("c.tfrecord out --episodes")
    tfrecord.write("d.tfrecord", {"step_type": [0, 1, 2, 0, 2]})
    assert lengths(imported("d.tfrecord --episode-start step_type=0 --episode-end step_type=2")[0]) == [3, 2]
    assert "whole number" in refused("d.tfrecord out --episode-end step_type=last", 2)
    assert "--sample-per-file is for" in refused("c.tfrecord out --sample-per-file", 2)


def test_a_file_for_each_time_step():
    for name, nodes in (("run_2", 4), ("run_10", 6)):
        os.makedirs(f"in/{name}")
        groups(f"in/{name}/mesh.h5", points=nodes)
        Path(f"in/{name}/residuals.csv").write_text("r\n1\n")
        for step in (0, 20, 100):
            with h5py.File(f"in/{name}/snap_{step}.h5", "w") as file:
                file["fields/u"] = np.full((nodes, 2), step, "f4")
                file.attrs.update(time=step / 8, step=step, solver="rk4")
                file["energy"] = 1.5
                if not step:
                    file["initial"] = [1]
    stream, rows, notes = imported("in --sample-per-file")
    assert lengths(stream) == [3, 3] and rows["source_episode"].tolist() == ["run_2"] * 3 + ["run_10"] * 3
    assert (rows["time"].tolist(), rows["source_step"].tolist()) == ([0, 2.5, 12.5] * 2, [0, 20, 100] * 2)
    assert [(len(u), u[0, 0]) for u in rows["fields"]["u"]] == [(n, step) for n in (4, 6) for step in (0, 20, 100)]
    assert set(rows["solver"]) == {"rk4"} and "mesh.h5" in notes and "initial" in notes
    one = imported("in/run_2/snap_*.h5 --sample-per-file")[1]
    assert one["fields"]["u"].shape == (3, 4, 2) and one["episode_id"][0] == rows["episode_id"][0]
    groups("in/run_2/snap_200.h5", energy=())
    assert "snap_200.h5 has no" in refused("in out --sample-per-file")
    Path("in/run_2/snap_200.h5").write_bytes(b"cut")
    assert "cannot read in/run_2/snap_200.h5" in refused("in out --sample-per-file")


def test_npy_files_of_one_number_are_one_time_step():
    os.mkdir("in")
    for run_number, time in ((1, 0.25), (1, 0.5), (1, 10.0), (2, 0.25)):
        np.save(f"in/run{run_number}_u_{time}.npy", [time, time])
        np.save(f"in/run{run_number}_p_{time}.npy", -time)
    stream, rows, _ = imported("in --sample-per-file")
    assert lengths(stream) == [3, 1] and rows["run_p"].tolist() == (-rows["run_u"][:, 0]).tolist()
    assert rows["run_u"][:, 0].tolist() == [0.25, 0.5, 10, 0.25]


def test_a_table_for_each_episode_or_with_marks():
    Path("a.csv").write_text("x,done\n1,false\n2,true\n3,false\n")
    Path("b.csv").write_text("x,done\n4,false\n5,true\n")
    assert lengths(imported("a.csv b.csv --episodes")[0]) == [3, 2]
    stream, rows, _ = imported("a.csv b.csv --episode-end done --fields x")
    assert lengths(stream) == [2, -1, 2] and rows["x"].tolist() == [1, 2, 3, 4, 5] and "done" not in rows


def test_the_manual():
    x = np.random.default_rng(0).random((10, 4))
    np.save("x.npy", x)
    np.save("y.npy", np.arange(10))
    with h5py.File("radio.h5", "w") as file:
        file["X"], file["Y"] = x, np.eye(2)[(x[:, 0] > 0.5).astype(int)]
    for label in ("cat", "dog"):
        picture(f"photos/{label}/1.png", noise(5, 9, 3))
    robomimic("lift.hdf5", [3, 4, 5])
    for folder in ("aloha", "runs/run_1"):
        os.makedirs(folder)
        groups(f"{folder}/file_0.hdf5", action=(3, 2))
    with h5py.File("hopper.hdf5", "w") as file:
        file.update(rewards=np.ones(4), terminals=[0, 1, 0, 0], timeouts=[0, 0, 0, 1])
    for line in "".join(blocks_of("docs/converting.md", "sh")).replace("\\\n", "").splitlines():
        result = run(*shlex.split(line)[1:])
        assert result.exit_code == 0, (line, result.output)
    run_page("docs/converting.md")
    radio = tfrecord.load("data/radio/1.0.0", split="all")
    pairs = zip(radio["signal"].tolist(), radio["label"], strict=True)
    assert sorted(pairs) == sorted((row.tolist(), row[0] > 0.5) for row in x)
    assert tfrecord.load("data/photos")["image"].shape == (2, 64, 64, 3)


def aloha(number, size=3):
    """An episode whose camera sees orange, as ALOHA's recorder compresses it. Returns the files."""
    files = []
    for step in range(size):
        file = io.BytesIO()
        Image.fromarray(np.uint8([40, 120, 220]) + noise(16, 24, 3) // 32 + np.uint8(step)).save(
            file, "jpeg", quality=50
        )
        files.append(file.getvalue())
    os.makedirs("in", exist_ok=True)
    with h5py.File(f"in/episode_{number}.hdf5", "w") as file:
        file["observations/images/top"] = np.array(files).view(np.uint8).reshape(size, -1)
        file["action"] = np.full((size, 2), number)
        file.attrs["compress"] = True
    return files


def test_compressed_aloha_keeps_its_files_or_gets_the_colours_of_its_loader():
    files = aloha(0)
    key = "observations/images/top"
    convert("in a.tfrecord --episodes --swap-red-blue")
    for old, new in zip(files, stored_files("a.tfrecord", key), strict=True):
        before, after = (np.array(Image.open(io.BytesIO(file)), int) for file in (old, new))
        assert len(new) <= len(old) and np.abs(after - before[..., ::-1]).mean() < 2
    assert "--swap-red-blue" in convert("in b.tfrecord --episodes")["notes"][0]
    assert stored_files("b.tfrecord", key) == files


@pytest.mark.parametrize("through_daemon", [False, True])
def test_a_folder_that_has_grown_adds_only_its_new_episodes(serve, through_daemon):
    daemon = serve() if through_daemon else None
    line = f"in {daemon.ingest if daemon else 'root'} --stream s --episodes"
    reader = f" --reader {daemon.reader}" if daemon else ""
    for number in (0, 2, 4):
        aloha(number, 2 + number)
    convert(line)
    for number in (1, 3):
        aloha(number, 2 + number)
    done = convert(line)
    assert done["splits"] == {"train": 8} and "already has: 3 (12 samples)" in done["notes"][0]
    assert done["episodes"] == {"count": 5, "shortest": 2, "longest": 6}
    assert convert(line + reader)["splits"] == {"train": 0}
    assert "an id names one episode" in refused(f"{line}{reader} --again")
    with tfstream.open(daemon.reader if daemon else "root", "s") as stream:
        assert lengths(stream) == [2, 4, 6, 3, 5]


def test_a_conversion_waits_for_another_that_has_some_of_its_episodes(serve, monkeypatch):
    daemon = serve()
    files = [f"in/episode_{number}.hdf5" for number in range(3)]
    for number in range(3):
        aloha(number, 2 + number)
    target = [daemon.ingest, "--stream", "s", "--episodes"]
    program = (  # it says at once what it waits for
        "from tfstream.client import waiting; waiting.FIRST_NOTICE = 0; from tfstream.cli import main; main()"
    )
    send = appending._send

    def send_once_another_has_come(*arguments):
        command = [sys.executable, "-c", program, "convert", *files[1:], *target]
        others.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True))
        assert any("another conversion of episodes into s" in line for line in others[0].stderr)
        return send(*arguments)

    others = []
    monkeypatch.setattr(appending, "_send", send_once_another_has_come)
    convert(shlex.join([*files[:2], *target]))
    _, said = others[0].communicate(timeout=120)
    assert others[0].returncode == 0, said
    with tfstream.open(daemon.reader, "s") as stream:
        assert lengths(stream) == [2, 3, 4]


def test_an_episode_that_a_stream_has_in_part_is_completed():
    aloha(0, 5)
    whole = imported("in --episodes", "whole")[0]
    with tfstream.Producer("root", "s", schema=whole.schema) as producer:
        producer.send_batch(whole.read(stop=2))
    stream, rows, _ = imported("in --episodes", "s")
    assert lengths(stream) == [5] and rows["step"].tolist() == [*range(5)]


def test_ids_that_an_export_keeps_are_not_taken_for_the_same_episodes():
    for name, value in (("a", 1.0), ("b", 2.0)):
        with tfstream.Producer("root", name) as producer:
            producer.send({"episode_id": 0, "step": 0, "is_last": True, "x": value})
        datasets.export("root", name, name, format="rlds")
    convert("a root --stream both")
    assert "has 1 of them already" in refused("b root --stream both")


def test_fields_keeps_copies_and_the_report_names_only_what_is_stored():
    with h5py.File("a.h5", "w") as file:
        file.update({"demo_0/actions": np.ones(2), "demo_0/rewards": np.ones(2), "demo_0/dones": [0, 1]})
        file["demo_0"].attrs["model_file"] = MODEL
    stream, _, notes = imported("a.h5 --fields is_terminal=dones,actions,rewards")
    assert [(e.total_reward, e.terminated) for e in stream.episodes()] == [(2, True)] and "model_file" not in notes
    assert imported("a.h5 --fields actions")[2] == ""


def test_tf_agents_step_types_mark_episodes():
    types = [np.int32(kind).tobytes() for kind in (0, 1, 2, 0, 2)]
    tfrecord.write("a.tfrecord", [{"step_type": kind, "name": b"first"} for kind in types])
    assert lengths(imported("a.tfrecord --episode-start step_type=0")[0]) == [3, 2]
    assert "such as b'first'" in refused("a.tfrecord out --episode-start name=0", 2)


def test_terminals_that_stay_true_are_refused():
    row = np.arange(20)
    np.savez("a.npz", actions=row, timeouts=row % 10 == 9, terminals=(row > 4) & (row < 10))
    for flags in ("--episodes", "--episode-end terminals,timeouts"):
        assert "give --episode-end timeouts" in refused(f"a.npz out {flags}")
    assert "2 episodes of 10 steps" in run("convert", "a.npz", "out", "--episode-end", "timeouts").stdout
    assert lengths(imported("a.npz --episode-end terminals=1,timeouts")[0]) == [6, 1, 1, 1, 1, 10]
    assert "give --episodes" in imported("a.npz")[2]


def test_the_terminal_of_an_episode_goes_on_its_last_row():
    np.savez("a.npz", obs=np.arange(7), acts=np.ones(5), indices=[2], terminal=[True, False])
    stream, rows, _ = imported("a.npz --episodes")
    assert [e.terminated for e in stream.episodes()] == [True, False] and rows["is_terminal"].sum() == 1
    with pytest.raises(ValueError, match=r"An annotation is written episode\.success"):
        stream.episodes(where="success")


@pytest.mark.parametrize("flags", [[0, 0, 1], [0, 0, 0, 1]])
def test_a_terminal_flag_of_an_action_or_of_an_observation_ends_on_the_final_row(flags):
    np.savez("a.npz", obs=np.arange(4), actions=np.ones(3), terminated=np.array(flags, bool))
    assert imported("a.npz --episodes")[1]["is_terminal"].tolist() == [False, False, False, True]


def test_array_files_in_subfolders_get_a_hint():
    os.makedirs("runs/a")
    np.save("runs/a/u_0.npy", np.ones(3))
    assert "--sample-per-file" in refused("runs out", 2)
