"""A sample's split depends on the seed and on its episode, offset or name, and on nothing else."""

import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.datasets.judge import run
from tfstream import RefusedError, datasets, tfrecord
from tfstream.datasets import chance

SPLITS = {"train": 0.9, "test": 0.1}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def send(columns, stream="s"):
    with tfstream.Producer("root", stream, shard_bytes=20_000) as producer:
        producer.send_batch(columns)


def episodes(start, stop):
    ids = np.repeat(np.arange(start, stop), 3)
    step = np.tile(np.arange(3), stop - start)
    return {"episode_id": ids, "step": step, "is_last": step == 2, "n": ids}


def held_out(folder, key="n"):
    found = {split: set(tfrecord.load(folder, split=split)[key].tolist()) for split in SPLITS}
    assert not found["train"] & found["test"]
    return found["test"]


def exported(folder, key="n", stream="s", **options):
    datasets.export("root", stream, folder, **{"splits": SPLITS, **options})
    return held_out(folder, key)


def converted(source, folder, options="", key="n"):
    result = run("convert", source, folder, "--splits", "train=0.9,test=0.1", *shlex.split(options))
    assert result.exit_code == 0, result.output
    return held_out(folder, key)


@pytest.mark.parametrize("format", ["tfds", "rlds"])
def test_an_episode_keeps_its_split_when_others_come_and_go(format):
    send(episodes(0, 1000))
    options = {"key": "episode_id", "format": format}
    first = exported("first", **options)
    assert 70 < len(first) < 130
    assert exported("excluded", exclude=[3], **options) == first - {3}
    assert exported("reordered", splits={"test": 0.1, "train": 0.9}, **options) == first
    assert len(exported("reseeded", seed=1, **options) & first) < 30
    send(episodes(1000, 1010))
    assert exported("grown", start=30, **options) - set(range(1000, 1010)) == first - set(range(10))


def test_export_and_convert_agree_on_episodes():
    columns = episodes(0, 300)
    send(columns)
    wanted = exported("steps")
    assert exported("episodes", "episode_id", format="rlds") == exported("few", fields="n") == wanted
    send({"episode_id": columns["episode_id"], "n": columns["n"]}, "stepless")
    assert exported("stepless", stream="stepless", fields="n") == wanted
    np.savez("a.npz", **columns)
    np.savez("b.npz", trial=columns["n"].astype(np.int16), n=columns["n"])
    assert converted("root/s", "folder") == converted("a.npz", "chosen", "--fields n --shuffle 4") == wanted
    assert converted("b.npz", "renamed", "--fields episode_id=trial,n") == wanted


def test_episodes_that_are_named_by_strings_stay_whole():
    numbers = np.repeat(np.arange(200), 3)
    columns = {"episode_id": [f"run {n}" for n in numbers], "n": numbers}
    send(columns)
    np.savez("a.npz", **columns)
    assert exported("exported") == converted("a.npz", "converted") != set()


def test_a_sample_with_no_episode_goes_by_its_offset(monkeypatch):
    send({"n": np.arange(2000)})
    first = exported("first")
    assert exported("part", start=100, stop=900) == first & set(range(100, 900))
    np.save("n.npy", np.arange(2500))
    monkeypatch.setattr(chance, "MEMORY_BYTES", 20_000)  # so that the shuffle goes through the disk
    assert converted("n.npy", "longer", "--shuffle 7") & set(range(2000)) == first
    for file in Path("root/s").glob(f"{0:020d}.*"):  # as retention does
        file.unlink()
    oldest = tfstream.open("root", "s").first
    assert converted("root/s", "rest") == {n for n in first if n >= oldest} != first


def test_an_image_goes_by_its_name():
    os.mkdir("photos")
    for n in range(100):
        Image.new("L", (1, 1)).save(f"photos/{n}.png")
    first = converted("photos", "first", key="file")
    os.remove("photos/0.png")
    assert converted("photos", "second", "--shuffle 1", "file") == first - {"0.png"}
    assert converted("first", "again", "--split all", "file") == first


def test_a_split_that_comes_out_empty_is_refused():
    send(episodes(0, 5))
    splits = {"train": 0.999, "test": 0.001}
    for format in ("tfds", "rlds"):
        with pytest.raises(RefusedError, match=r"the split test gets none of the .*episodes"):
            datasets.export("root", "s", "out", splits=splits, format=format)
    with pytest.raises(RefusedError, match="no episodes left"):
        datasets.export("root", "s", "out", exclude=range(5))
    result = run("convert", "root/s", "out", "--splits", "train=0.999,test=0.001")
    assert result.exit_code == 1 and "the split test gets none of the episodes" in result.stderr
    with pytest.raises(RefusedError, match="split test has no samples"):
        datasets.write("out", {"train": [{"n": 1}], "test": []})
    assert os.listdir() == ["root"]


def test_the_hash_is_even_and_never_changes():
    from tfstream.client.hashing import unit_hash

    for ids in (np.arange(20_000), np.arange(20_000) << 32, -np.arange(20_000)):
        counts = np.histogram(unit_hash(ids), 10, (0, 1))[0]
        assert counts.sum() == 20_000 and np.abs(counts - 2000).max() < 170
    assert unit_hash(np.array([-1], np.int8)) == unit_hash(np.array([2**64 - 1], np.uint64))
    assert unit_hash(np.array([0, 7])).tolist() == [0.8585574417713638, 0.7572318973837976]
    assert unit_hash(np.array(["cat/1.png", b"cat/1.png"], object), 5).tolist() == [0.6367637803765385] * 2
