"""A sample's split depends on the seed and on its episode, offset or name, and on nothing else."""

import json
import os
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import tfstream
from tests.datasets.judge import run
from tfstream import Field, RefusedError, SchemaError, datasets, tfrecord
from tfstream.client.episodes import scan
from tfstream.datasets import shuffle_split, stream_range
from tfstream.errors import BadArgument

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


IDS = np.repeat(np.arange(-20, 180), 3)


@pytest.mark.parametrize("ids", [IDS[:, None], IDS * 1.0, IDS.astype(np.float32)[:, None, None], IDS.astype(">f2")])
def test_an_id_gives_one_split_however_it_is_stored(ids):
    send({"episode_id": IDS, "n": IDS}, "plain")
    wanted = exported("plain", stream="plain")
    send({"episode_id": ids, "n": IDS})
    np.savez("a.npz", episode_id=ids, n=IDS)
    assert exported("exported") == converted("a.npz", "converted") == converted("root/s", "folder") == wanted
    assert converted("a.npz", "chosen", "--fields n") == wanted
    assert exported("fewer", exclude=[min(wanted)]) == wanted - {min(wanted)}


@pytest.mark.parametrize("shape", [(1,), (None,)])
@pytest.mark.parametrize("ids", [IDS, IDS.astype(str)])
def test_an_id_may_be_a_list_of_one(ids, shape):
    np.savez("plain.npz", episode_id=ids, n=IDS)
    schema = {"episode_id": Field("int64" if ids is IDS else "str", shape)}
    with tfstream.Producer("root", "s", schema=schema) as producer:
        producer.send_batch({"episode_id": ids[:, None], "n": IDS})
    assert exported("exported") == converted("root/s", "converted") == converted("plain.npz", "plain")


@pytest.mark.parametrize(
    "ids",
    [
        IDS / 2,
        np.where(IDS == 9, np.nan, IDS),
        np.where(IDS == 9, np.inf, IDS),
        (IDS + 2**24).astype(np.float32),
        np.stack([IDS, IDS], 1),
        [np.arange(n % 3) for n in range(len(IDS))],
        IDS > 0,
        {"worker": IDS, "count": IDS},
    ],
)
def test_what_is_no_id_is_refused_only_where_it_would_decide(ids):
    send({"episode_id": ids, "n": IDS})
    with pytest.raises(SchemaError, match="one whole number or one string"):
        exported("out")
    result = run("convert", "root/s", "out", "--splits", "train=0.9,test=0.1")
    assert result.exit_code == 1 and "one whole number or one string" in result.stderr
    assert os.listdir() == ["root"]
    assert datasets.export("root", "s", "whole").splits == {"train": len(IDS)}
    assert run("convert", "root/s", "copy").exit_code == 0


@pytest.mark.parametrize("ids", [np.stack([IDS, IDS], 1), IDS[:5], IDS > 0, 7, np.zeros(len(IDS), "i4,i4")])
def test_what_is_no_id_is_refused_even_if_it_is_left_out(ids):
    np.savez("a.npz", episode_id=ids, n=IDS)
    result = run("convert", "a.npz", "out", "--fields", "n", "--splits", "train=0.9,test=0.1")
    assert result.exit_code == 1 and "one whole number or one string" in result.stderr
    assert converted("a.npz", "renamed", "--fields episode_id=n,n")


def test_an_id_in_an_attribute_is_refused():
    with h5py.File("a.h5", "w") as file:
        file["n"] = IDS
        file.attrs["episode_id"] = 7
    result = run("convert", "a.h5", "out", "--splits", "train=0.9,test=0.1")
    assert result.exit_code == 1 and "the attribute episode_id" in result.stderr


def test_convert_points_out_an_id_under_another_name():
    np.savez("a.npz", episode_index=IDS)
    assert "episode_index" in run("convert", "a.npz", "out", "--splits", "train=0.9,test=0.1").stdout


@pytest.mark.parametrize("format", ["tfds", "rlds"])
def test_an_id_to_exclude_that_is_not_there_is_refused_or_named(format, caplog):
    send(episodes(0, 20))
    with pytest.raises(BadArgument, match=r"not in .*: 99999"):
        datasets.export("root", "s", "out", format=format, exclude=[5, 99999])
    with pytest.raises(BadArgument, match="holds numbers"):
        datasets.export("root", "s", "out", format=format, exclude=["five"])
    assert os.listdir() == ["root"]
    done = datasets.export("root", "s", "part", format=format, start=9, exclude=np.array([1, 5]))
    assert (done.excluded, done.not_found) == (1, (1,))
    assert "not in the range" in caplog.text
    result = run("export", "root", "s", "cli", "--format", format, "--stop", 30, "--exclude", "5 17", "--json")
    facts = json.loads(result.stdout)
    assert (facts["excluded"], facts["not_found"]) == (1, ["17"])
    assert "(17)" in facts["notes"][-1]


def test_episodes_that_are_named_by_strings_can_be_excluded():
    send({"episode_id": ["run 1", "run 1", "007", "7", "é"], "n": np.arange(5)})
    assert datasets.export("root", "s", "a", exclude=["é", b"run 1", 7]).excluded == 3
    assert tfrecord.load("a")["n"].tolist() == [2]
    assert run("export", "root", "s", "b", "--exclude", "run 1,007").exit_code == 0
    assert tfrecord.load("b")["n"].tolist() == [3, 4]
    assert run("export", "root", "s", "c", "--exclude", "run 2").exit_code == 2


def test_a_photo_and_its_mask_get_one_split():
    found = []
    for suffix in ("jpg", "PNG"):
        os.mkdir(suffix)
        for n in range(100):
            Image.new("L", (1, 1)).save(f"{suffix}/v1.{n}.{suffix}")
        found.append({Path(name).stem for name in converted(suffix, f"{suffix}-out", key="file")})
    assert found[0] == found[1]


def test_a_sample_with_no_episode_goes_by_its_offset(monkeypatch):
    send({"n": np.arange(2000)})
    first = exported("first")
    assert exported("part", start=100, stop=900) == first & set(range(100, 900))
    np.save("n.npy", np.arange(2500))
    monkeypatch.setattr(shuffle_split, "MEMORY_BYTES", 20_000)  # so that the shuffle goes through the disk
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
    from tfstream.client.id_hash import unit_hash

    for ids in (np.arange(20_000), np.arange(20_000) << 32, -np.arange(20_000)):
        counts = np.histogram(unit_hash(ids), 10, (0, 1))[0]
        assert counts.sum() == 20_000 and np.abs(counts - 2000).max() < 170
    assert unit_hash(np.array([-1], np.int8)) == unit_hash(np.array([2**64 - 1], np.uint64))
    assert unit_hash(np.array([0, 7])).tolist() == [0.8585574417713638, 0.7572318973837976]
    assert unit_hash(np.array(["cat/1.png", b"cat/1.png"], object), 5).tolist() == [0.6367637803765385] * 2


@pytest.mark.parametrize(("format", "passes"), [("tfds", 1), ("rlds", 2)])
def test_exclude_costs_no_extra_pass_over_the_ids(monkeypatch, format, passes):
    columns = episodes(0, 20)
    send(columns)
    scanned = []

    def counting_scan(feed, start, stop):
        scanned.append(stop - start)
        return scan(feed, start, stop)

    monkeypatch.setattr(stream_range, "scan", counting_scan)
    assert datasets.export("root", "s", "out", format=format, exclude=[5]).excluded == 1
    assert sum(scanned) == passes * len(columns["n"])


@pytest.mark.parametrize("format", ["tfds", "rlds"])
def test_an_unknown_id_is_refused_before_any_sample_is_read(monkeypatch, format):
    send(episodes(0, 20))
    for method in ("records", "take"):
        monkeypatch.setattr(stream_range.StreamRange, method, lambda *_: pytest.fail("a sample was read"))
    with pytest.raises(BadArgument, match="99999"):
        datasets.export("root", "s", "out", format=format, exclude=[5, 99999])
