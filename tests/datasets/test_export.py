import json
import os
import shlex
import shutil
import subprocess
import sys
from datetime import datetime, timezone

import numpy as np
import pytest

import tfstream
from tests.datasets.judge import assert_same, run
from tests.isolated import run_isolated
from tests.objectstore import ObjectStore
from tests.programs import need
from tests.store.archive.streams import upload
from tests.support import wait_until
from tfstream import CorruptionError, Error, ExpiredError, Field, RefusedError, SchemaError, datasets, limits, tfrecord
from tfstream.client.id_hash import unit_hash
from tfstream.datasets.stream_range import StreamRange


def send(root, columns, stream="s", **options):
    with tfstream.Producer(root, stream, **{"shard_bytes": 4000, **options}) as producer:
        producer.send_batch(columns)
    return root


def steps(lengths, first_id=0, **extra):
    """Episodes that take turns step by step. `t` is 1000 times the id, plus the step."""
    rows = [(first_id + n, step, step == length - 1) for n, length in enumerate(lengths) for step in range(length)]
    ids, numbers, lasts = map(np.array, zip(*sorted(rows, key=lambda row: row[1]), strict=True))
    columns = {"episode_id": ids, "step": numbers, "is_last": lasts, "t": 1000 * ids + numbers}
    return {**columns, **{key: make(columns) for key, make in extra.items()}}


def column(folder, split=None, key="t"):
    return tfrecord.load(folder, split=split)[key].tolist()


def episodes(folder, split=None):
    return {int(e["episode_id"]): e["steps"]["t"].tolist() for e in tfrecord.read(folder, split=split)}


def test_whole_shards_are_hard_links_that_outlive_the_stream(tmp_path):
    root = send(tmp_path / "root", {"t": np.arange(1000)})
    shards = tfstream.open(root, "s").shards()
    result = datasets.export(root, "s", tmp_path / "out", format="tfrecord", start=3, stop=998)
    files = sorted((tmp_path / "out").glob("*.tfrecord"))
    assert result.linked == len(shards) - 2 > 2
    assert [os.path.samefile(f, s.path) for f, s in zip(files, shards, strict=True)].count(True) == result.linked
    shutil.rmtree(root)
    assert column(tmp_path / "out") == list(range(3, 998))
    assert sum(len(tfrecord.File(file)) for file in files) == 995


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"shard_samples": 7}, {"fields": "t"}])
def test_records_are_copied_where_a_link_will_not_do(tmp_path, options):
    root = send(tmp_path / "root", {"t": np.arange(200), "x": np.ones(200)})
    result = datasets.export(root, "s", tmp_path / "out", format="tfrecord", **options)
    assert result.linked == 0 and column(tmp_path / "out") == list(range(200))
    assert ("x" in result.schema) == ("fields" not in options)


def test_a_link_across_file_systems_becomes_a_copy(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    root = send(tmp_path / "root", {"t": np.arange(500)})
    monkeypatch.setattr(os, "link", refuse)
    assert datasets.export(root, "s", tmp_path / "out").linked == 0
    assert column(tmp_path / "out") == list(range(500))


def test_several_streams_with_a_bound_for_each_and_a_field_that_came_late(tmp_path):
    root = send(tmp_path / "root", {"t": np.arange(200)}, "a")
    send(root, {"t": np.arange(200, 300)}, "b")
    send(root, {"t": np.arange(300, 310), "late": np.ones(10, int)}, "b", schema={"late": Field("int64", default=7)})
    datasets.export(root, ["a", "b"], tmp_path / "out", start=[150, 10])
    os.remove(tmp_path / "out" / "tfstream.schema.json")  # TFDS knows no defaults, so every record must hold the field
    assert column(tmp_path / "out") == [*range(150, 200), *range(210, 310)]
    assert column(tmp_path / "out", key="late") == [7] * 140 + [1] * 10
    send(root, {"t": np.zeros(3)}, "c")
    with pytest.raises(SchemaError, match=r"stream c .* does not match stream a"):
        datasets.export(root, ["a", "c"], tmp_path / "other")


def test_a_range_of_time(tmp_path):
    root = send(tmp_path / "root", {"t": np.arange(5)})
    moment = datetime.now(timezone.utc)
    send(root, {"t": np.arange(5, 9)})
    assert run("export", root, "s", tmp_path / "after", "--start", moment.isoformat()).exit_code == 0
    datasets.export(root, "s", tmp_path / "before", stop=moment)
    assert (column(tmp_path / "before"), column(tmp_path / "after")) == ([0, 1, 2, 3, 4], [5, 6, 7, 8])


def test_an_archive_and_a_root_together(tmp_path):
    url = upload(send(tmp_path / "far", steps([40, 60, 50])), f"file://{tmp_path}/archive")
    shutil.rmtree(tmp_path / "far")
    near = send(tmp_path / "near", steps([5], 3))
    datasets.export([url, near], "s", tmp_path / "rlds", format="rlds")
    assert {n: len(t) for n, t in episodes(tmp_path / "rlds").items()} == {0: 40, 1: 60, 2: 50, 3: 5}
    assert run("export", url, "s", tmp_path / "flat").exit_code == 0
    assert column(tmp_path / "flat") == steps([40, 60, 50])["t"].tolist()
    assert run("inspect", url, "s", "--html", tmp_path / "page.html").exit_code == 0
    assert "3 complete episodes" in (tmp_path / "page.html").read_text()


def from_s3(folder, store):
    url = upload(send(folder / "root", steps([40, 60, 50])), store.start().url())
    datasets.export(url, "s", folder / "rlds", format="rlds")
    return datasets.export(url, "s", folder / "flat", start=2).linked, run("inspect", f"{url}/s", "--json").stdout


def test_an_archive_in_s3(tmp_path):
    need("seaweedfs", "weed")
    store = ObjectStore(tmp_path / "store")
    linked, inspected = run_isolated(from_s3, tmp_path, store)
    store.tidy()
    assert (linked, json.loads(inspected)["samples"]) == (0, 150)
    assert column(tmp_path / "flat") == steps([40, 60, 50])["t"].tolist()[2:]
    assert episodes(tmp_path / "rlds")[1] == list(range(1000, 1060))


def test_splits_have_their_fractions_and_follow_the_seed(tmp_path):
    root = send(tmp_path / "root", {"t": np.arange(500)})
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        result = datasets.export(root, "s", tmp_path / name, splits={"train": 0.9, "test": 0.1}, seed=seed)
        assert sum(result.splits.values()) == 500 and 30 < result.splits["test"] < 70
    assert column(tmp_path / "a", "test") == column(tmp_path / "b", "test") != column(tmp_path / "c", "test")
    assert sorted(column(tmp_path / "a", "all")) == list(range(500))


@pytest.mark.parametrize("format", ["tfds", "rlds"])
def test_no_split_has_a_part_of_an_episode(tmp_path, format):
    root = send(tmp_path / "root", steps(range(3, 25)))
    options = {"format": format, "splits": {"train": 0.75, "test": 0.25}, "exclude": [4, 9]}
    assert datasets.export(root, "s", tmp_path / "out", **options).excluded == 2
    found = {}
    for split in ("train", "test"):
        loaded = tfrecord.load(tmp_path / "out", split=split)
        values = np.concatenate(loaded["steps"]["t"]) if format == "rlds" else loaded["t"]
        found[split] = dict(zip(*np.unique(values // 1000, return_counts=True), strict=True))
    assert len(found["train"]) + len(found["test"]) == 20
    assert {**found["train"], **found["test"]} == {n: n + 3 for n in range(22) if n not in (4, 9)}


def test_rlds_gathers_episodes_and_counts_those_that_the_range_cuts(daemon, tmp_path):
    for part in (steps([4, 4]), steps([3, 1, 5], 2), steps([2, 6], 5)):
        send(daemon.ingest, part)
    arguments = "--format", "rlds", "--start", 1, "--stop", 23, "--exclude", "4", "--json"
    facts = json.loads(run("export", daemon.reader, "s", tmp_path / "out", *arguments).stdout)
    assert (facts["splits"], facts["incomplete"], facts["excluded"]) == ({"train": 4}, 2, 1)
    wanted = {1: [1000, 1001, 1002, 1003], 2: [2000, 2001, 2002], 3: [3000], 5: [5000, 5001]}
    assert episodes(tmp_path / "out") == wanted


@pytest.mark.parametrize("format", ["tfds", "tfrecord", "rlds"])
@pytest.mark.parametrize("seed", range(3))
def test_a_condition_against_a_model(tmp_path, format, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 9, 60)
    made = steps(lengths, reward=lambda c: random.integers(0, 3, len(c["t"])))
    root = send(tmp_path / "root", made)
    stream = tfstream.open(root, "s")
    scores = {}
    for episode in random.integers(0, 60, 50).tolist():
        scores[episode] = random.random()
        stream.annotate(episode, score=scores[episode])
    stream.annotate(min(set(range(60)) - set(scores)), score=1.0)  # past `annotations_at`
    start, stop = 3, len(made["t"]) - 5
    rows = [{key: values[n].item() for key, values in made.items()} for n in range(len(made["t"]))]
    totals = np.bincount(made["episode_id"], made["reward"])
    ended = {row["episode_id"] for row in rows[:stop] if row["is_last"]}
    models = {
        "episode.score > 0.2 and reward > 0": lambda row: scores.get(row["episode_id"], 0) > 0.2 and row["reward"] > 0,
        "episode.total_reward >= 3": lambda row: row["episode_id"] in ended and totals[row["episode_id"]] >= 3,
    }
    options = {"format": format, "start": start, "stop": stop, "splits": {"a": 0.5, "b": 0.5}, "exclude": [7, 8]}
    for number, (where, model) in enumerate(models.items()):
        done = datasets.export(root, "s", tmp_path / str(number), where=where, annotations_at=50, **options)
        wanted = [row for row in rows[start:stop] if model(row) and row["episode_id"] not in (7, 8)]
        ids = {row["episode_id"] for row in wanted}
        if format == "rlds":
            ids &= ended - set(range(start))
            assert episodes(done.folder, "all") == {n: list(range(1000 * n, 1000 * n + lengths[n])) for n in ids}
            selected = np.bincount([row["episode_id"] for row in wanted])
            assert done.partly_selected == sum(selected[n] < lengths[n] for n in ids)
        else:
            assert sorted(column(done.folder, "all")) == sorted(row["t"] for row in wanted)
            assert done.skipped == sum(not model(row) for row in rows[start:stop])
        low = {episode.id for episode in stream.episodes() if unit_hash(np.array([episode.id])) < 0.5}
        assert set(column(done.folder, "a", "episode_id")) == ids & low
        described = datasets.info(done.folder)
        assert described.annotations == {n: {"score": scores[n]} for n in ids & set(scores)}
        assert (described.origin["where"], described.origin["streams"][0]["annotations_at"]) == (where, 50)


def test_a_condition_links_whole_shards_and_reads_only_what_it_selects(tmp_path, monkeypatch):
    root = send(tmp_path / "root", {"t": np.arange(1000)})
    send(root, {"t": np.arange(1000, 1010), "late": np.ones(10, int)}, "b", schema={"late": Field("int64", default=0)})
    shards = tfstream.open(root, "s").shards()
    taken = []
    take = StreamRange._take
    monkeypatch.setattr(StreamRange, "_take", lambda self, at, keys: taken.extend(at) or take(self, at, keys))
    done = datasets.export(root, "s", tmp_path / "out", where=f"t >= {shards[2].first - 1} or t == 3")
    assert (done.linked, taken) == (len(shards) - 2, [3, shards[2].first - 1])
    assert column(done.folder) == [3, *range(shards[2].first - 1, 1000)]
    done = datasets.export(root, ["s", "b"], tmp_path / "both", where="late == 0 and t < 2 or t == 1005")
    assert column(done.folder) == [0, 1, 1005]


def test_a_condition_leaves_out_and_counts_what_was_lost(tmp_path):
    root = send(tmp_path / "root", {"t": np.arange(500)})
    with open(tfstream.open(root, "s").shards()[1].path, "r+b") as file:
        file.seek(20)
        file.write(b"\xff")
    run("repair", "--yes", root)
    whole = datasets.export(root, "s", tmp_path / "whole")
    even = datasets.export(root, "s", tmp_path / "even", where="t % 2 == 0")
    assert even.lost == whole.lost > 0
    assert column(even.folder) == [t for t in column(whole.folder) if t % 2 == 0]


def test_the_annotations_of_two_streams_are_kept_apart(daemon, tmp_path):
    for name in "ab":
        send(daemon.ingest, steps([2]), name)
        tfstream.open(daemon.reader, name).annotate(0, who=name)
    done = datasets.export(daemon.reader, ["a", "b"], tmp_path / "out", format="rlds")
    assert [episode["episode_metadata"] for episode in tfrecord.read(done.folder)] == [{"who": "a"}, {"who": "b"}]
    with pytest.raises(RefusedError, match=r"annotations\.jsonl"):
        assert done.annotations
    assert run("export", daemon.reader, "a,b", tmp_path / "one", "--annotations-at", "0,1").exit_code == 0
    assert datasets.info(tmp_path / "one").annotations == {0: {"who": "b"}}


def test_episode_metadata_is_stored_once_and_must_not_change(tmp_path):
    made = steps([2, 3], task=lambda c: [f"task {n}" for n in c["episode_id"]], won=lambda c: c["is_last"] * 5)
    root = send(tmp_path / "root", made, schema={"won": Field("int64", default=0)})
    datasets.export(root, "s", tmp_path / "out", format="rlds", episode_metadata=["task", "won"], fields="t")
    assert_same(
        next(tfrecord.read(tmp_path / "out")),
        {
            "episode_id": np.int64(0),
            "episode_metadata": {"task": "task 0", "won": np.int64(5)},
            "steps": {"t": np.arange(2), "is_first": np.array([True, False]), "is_last": np.array([False, True])},
        },
    )
    with pytest.raises(SchemaError, match="t changes within episode 0"):
        datasets.export(root, "s", tmp_path / "other", format="rlds", episode_metadata="t")


@pytest.mark.parametrize("make", [lambda c: np.zeros((len(c["t"]), 500), "u1"), lambda c: [bytes(500)] * len(c["t"])])
def test_an_episode_too_large_for_a_record_is_refused_with_the_cure(tmp_path, monkeypatch, make):
    root = send(tmp_path / "root", steps([3, 50], image=make))
    monkeypatch.setattr(limits, "RECORD_BYTES", 20_000)
    with pytest.raises(RefusedError, match=r"episode 1 \(50 steps\) .* exclude=\[1\]"):
        datasets.export(root, "s", tmp_path / "out", format="rlds")
    assert os.listdir(tmp_path) == ["root"]
    assert datasets.export(root, "s", tmp_path / "out", format="rlds", exclude=[1]).splits == {"train": 1}


def test_rlds_does_not_hold_the_episodes_that_are_under_way(tmp_path):
    made = steps([10] * 400, image=lambda c: np.zeros((len(c["t"]), 32768), np.uint8))
    root = send(tmp_path / "root", made, shard_bytes=1 << 25)
    code = """
import re, sys
from tfstream import datasets
def peak():
    return 1024 * int(re.findall(r"VmHWM:\\s*([0-9]+)", open("/proc/self/status").read())[0])
before = peak()
print(datasets.export(sys.argv[1], "s", sys.argv[2], format="rlds").splits["train"], peak() - before)
"""
    count, growth = map(int, subprocess.check_output([sys.executable, "-c", code, root, tmp_path / "out"]).split())
    shutil.rmtree(tmp_path)
    assert count == 400 and growth < made["image"].nbytes / 2


def test_damage_is_not_copied(tmp_path):
    root = send(tmp_path / "root", {"t": np.arange(500)})
    with open(tfstream.open(root, "s").shards()[1].path, "r+b") as file:
        file.seek(20)
        file.write(b"\xff")
    with pytest.raises(CorruptionError, match=r"offset \d+ is damaged"):
        datasets.export(root, "s", tmp_path / "out", shard_samples=10)
    assert not (tmp_path / "out").exists()


def test_a_start_that_retention_has_passed(serve, tmp_path):
    daemon = serve(shard={"max_bytes": "4KiB"}, retention={"max_bytes": "12KiB"})
    send(daemon.ingest, {"t": np.arange(2000)})
    wait_until(lambda: tfstream.open(daemon.reader, "s").first)
    with pytest.raises(ExpiredError, match="retention has deleted offsets 0 to"):
        datasets.export(daemon.reader, "s", tmp_path / "out", start=0)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("nope out", 1, "Its streams are s"),
        ("s out --format rlds", 1, "has no episodes"),
        ("s out --fields x", 1, "x: no such field"),
        ("s out --where t>8", 1, "`t>8` selects none of the 9 samples"),
        ("s out --where tt>8", 2, "Did you mean t?"),
        ("s out --annotations-at 1", 2, "has only 0 annotations"),
        ("s out --start 9", 1, "nothing to export"),
        ("s out --start 10", 2, "past the end"),
        ("s out --start soon", 2, "neither an offset nor a time"),
        ("s,s out", 2, "List only one"),
        ("s out --splits train=0.5,test=0.1", 2, "add up to 1"),
        ("s out --splits train", 2, "train=0.9,test=0.1"),
        ("s out --compression gzip", 2, "TFDS could not read"),
        ("s out --episode-metadata t", 2, "is for format='rlds'"),
        ("s out --info missing.json", 2, "No such file"),
        ("s out --shard-bytes lots", 2, "not a size"),
        ("s root", 1, "holds other files"),
    ],
)
def test_the_command_names_what_is_wrong(tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    send("root", {"t": np.arange(9)})
    result = run("export", "root", *arguments.split())
    assert (result.exit_code, message in result.stderr) == (status, True), result.output
    assert os.listdir() == ["root"]


def test_the_command_reports(tmp_path):
    root = send(tmp_path / "root", steps([2] * 4))
    options = shlex.split("--format rlds --splits train=0.5,test=0.5 --stop 6 --seed 1")
    options += ["--info", '{"description": "Pushes"}']
    result = run("export", root, "s", tmp_path / "out", *options)
    assert result.stdout == f"Wrote 2 episodes (train 1, test 1) to {tmp_path}/out\nIncomplete episodes left out: 2\n"
    assert datasets.info(tmp_path / "out").description == "Pushes"
    with pytest.raises(Error, match="holds a dataset"):
        datasets.export(root, "s", tmp_path / "out")
