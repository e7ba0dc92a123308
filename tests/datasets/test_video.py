"""A stream with video: as files, as exports, and under the commands. The frames must be a Reader's, bit for bit."""

import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfstream
from tests import filming
from tests.datasets.judge import run
from tests.filmed import STEPS, Filmed
from tfstream import Field, compat, datasets, tfrecord


@pytest.fixture
def filmed(tmp_path):
    return Filmed(tmp_path / "root")


@pytest.fixture
def root(filmed):
    return filmed.root


def test_shards_give_frames_in_order_alone_and_at_random(root, filmed):
    shards = filmed.shards()
    assert len(shards) > 6
    assert filmed.offsets(tfrecord.load(root / "s")) == filmed.offsets(tfrecord.read(root / "s")) == list(range(60))
    random = np.random.default_rng(0)
    for shard in shards:
        offsets = list(range(shard.first, shard.first + shard.count))
        assert filmed.offsets(tfrecord.load(shard.path)) == offsets
        with tfrecord.File(shard.path) as file, ThreadPoolExecutor(3) as threads:
            numbers = random.integers(shard.count, size=6).tolist()
            for got in (file[numbers], threads.map(file.__getitem__, numbers), file.__getitems__(numbers)):
                assert filmed.offsets(got) == [offsets[number] for number in numbers]
            assert filmed.offsets(iter(pickle.loads(pickle.dumps(file)))) == offsets
            assert file[0:0]["front"].shape == (0, *filming.SHAPE)
    declared = {"wrist": Field("uint8", filming.SHAPE, encoding="h264"), "t": Field("int64")}
    assert filmed.offsets(tfrecord.load(shards[2].path, declared))[0] == shards[2].first
    assert type(next(compat.tfrecord_loader(root / "s"))["front"]) is bytes
    with pytest.raises(tfstream.SchemaError, match="front"):
        tfrecord.load(root / "s", {"front": Field("uint8", filming.SHAPE)})


def test_files_skip_frames_whose_chain_is_broken(root, filmed, caplog, tmp_path):
    filmed.trim()
    filmed.damage()
    wanted = filmed.decodable()
    assert filmed.offsets(tfrecord.load(root / "s")) == wanted
    assert "whose video frames depend on samples that are gone" in caplog.text
    assert [sample["t"] for shard in filmed.shards() for sample in tfrecord.read(shard.path)] == wanted
    with pytest.raises(tfstream.ExpiredError, match=r"record 0: .*tfstream export"):
        tfrecord.File(filmed.shards()[0].path)[0]

    report = json.loads(run("convert", root / "s", tmp_path / "a.tfrecord", "--shuffle", 1, "--json").stdout)
    assert report["skipped"] == len(filmed.stored()) - len(wanted)
    shuffled = filmed.offsets(tfrecord.load(tmp_path / "a.tfrecord"))
    assert shuffled != wanted == sorted(shuffled)
    assert tfrecord.load(tmp_path / "a.tfrecord")["note"].tolist() == ["x" * (t % 3) for t in shuffled]
    assert run("convert", root / "s", tmp_path / "b.tfrecord", "--fields", "t").exit_code == 0
    assert len(tfrecord.load(tmp_path / "b.tfrecord")["t"]) == len(filmed.stored())
    assert run("convert", root / "s", tmp_path / "copy", "--stream", "s", "--encoding", "jpeg").exit_code == 0
    filming.assert_right(tfstream.open(tmp_path / "copy", "s").read())


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"format": "tfrecord"}, range(60)),
        ({"start": 7, "stop": 50, "fields": ["wrist", "t"]}, range(7, 50)),
        ({"where": "step % 4 == 3", "exclude": [4]}, [t for t, (e, s, _) in enumerate(STEPS) if s % 4 == 3 and e != 4]),
        ({"splits": {"a": 0.5, "b": 0.5}}, range(60)),
    ],
)
def test_an_export_has_images(root, filmed, tmp_path, options, wanted):
    done = datasets.export(root, "s", tmp_path / "out", **options)
    assert (done.linked, done.lost) == (0, 0)
    shutil.rmtree(root)
    found = [t for split in done.splits for t in filmed.offsets(tfrecord.load(tmp_path / "out", split=split))]
    assert sorted(found) == list(wanted)
    if "fields" not in options:
        assert sorted(tfrecord.load(tmp_path / "out", split="all")["note"]) == sorted("x" * (t % 3) for t in found)


def test_an_export_counts_orphans_as_lost(root, filmed, tmp_path):
    filmed.trim()
    filmed.damage()
    wanted = filmed.decodable()
    present = 60 - filmed.shards()[0].first
    for name, where in ("all", None), ("selected", "t != 59"):
        done = datasets.export(root, "s", tmp_path / name, where=where)
        assert filmed.offsets(tfrecord.load(tmp_path / name)) == wanted[: -1 if where else None]
        assert (done.lost + done.undecodable, done.skipped) == (present - len(wanted), bool(where))
        assert 0 < done.lost < done.undecodable
    assert datasets.export(root, "s", tmp_path / "rlds", format="rlds").splits == {"train": 1}
    (episode,) = tfrecord.read(tmp_path / "rlds")
    assert filmed.offsets(episode["steps"]) == list(range(32, 60, 3))
    assert run("export", root, "s", tmp_path / "jpeg", "--frames", "jpeg").exit_code == 0
    filming.assert_right(tfrecord.load(tmp_path / "jpeg"))
    assert tfrecord.load(tmp_path / "jpeg", {"front": Field("bytes")})["front"][0].startswith(b"\xff\xd8")


def test_a_camera_that_joined_later_or_that_one_stream_lacks(tmp_path):
    for name in "ab":
        with tfstream.Producer(tmp_path, name) as producer:
            producer.send({"episode_id": 0, "step": 0})
    camera = Field("uint8", (5, 7), encoding="h264", default=9)
    with tfstream.Producer(tmp_path, "b", schema={"arm": {"camera": camera}}) as producer:
        for step in (1, 2):
            producer.send({"episode_id": 0, "step": step, "arm": {"camera": np.full((5, 7), 100 * step, np.uint8)}})
    frames = tfstream.open(tmp_path, "b").read()["arm"]["camera"]
    assert (frames[0] == 9).all() and np.array_equal(tfrecord.load(tmp_path / "b")["arm"]["camera"], frames)
    datasets.export(tmp_path, ["a", "b"], tmp_path / "out")
    assert np.array_equal(tfrecord.load(tmp_path / "out")["arm"]["camera"], frames[[0, 0, 1, 2]])


def test_write_refuses_video(tmp_path):
    with pytest.raises(tfstream.SchemaError, match=r"front: .*encoding='jpeg'"):
        datasets.write(tmp_path / "out", {"train": filming.batch(STEPS[:2])}, schema=filming.schema())
    assert not list(tmp_path.iterdir())


def test_inspect_and_tail_show_frames(root, filmed, tmp_path):
    filmed.trim()
    for place in [root, "s"], [shard.path for shard in filmed.shards()]:
        result = run("inspect", *place, "--html", tmp_path / "page.html", "--json")
        assert result.exit_code == 0, result.output
        facts = json.loads(result.stdout)
        assert facts["bytes"] == sum(shard.size for shard in filmed.shards())
        assert '# Left out: ["front", "wrist"]' in facts["tensorflow"] and 'example["front"]' not in facts["tensorflow"]
        assert (tmp_path / "page.html").read_text().count("<img") >= 8
        last = json.loads(run("tail", *place, "-n", 1, "--json").stdout)
        assert np.array_equal(last["sample"]["front"], filmed.columns["front"][-1])


def test_what_needs_no_frames_needs_no_pyav(root, filmed, tmp_path):
    path = filmed.shards()[2].path
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)
    commands = [
        ["verify", root],
        ["repair", root, "--yes"],
        ["verify", root],
        ["ls", root],
        ["inspect", root, "s"],
        ["tail", root, "s", "--fields", "t"],
        ["export", root, "s", tmp_path / "scalars", "--fields", "t"],
        ["export", root, "s", tmp_path / "frames"],
    ]
    program = (
        "import sys, json; sys.modules['av'] = None; from tests.datasets.judge import run;"
        "print(json.dumps([(r.exit_code, r.output) for r in (run(*each) for each in json.loads(sys.argv[1]))]))"
    )
    results = json.loads(subprocess.check_output([sys.executable, "-c", program, json.dumps(commands, default=str)]))
    assert [code for code, _ in results] == [1, 0, 0, 0, 0, 0, 0, 1], results
    assert "until the next keyframe" in results[1][1] and "pip install 'tfstream[video]'" in results[-1][1]
