"""`Stream.stats` and `tfstream stats`."""

import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import tfstream
from tests.client.reading import interleaved, lose, place, shared_daemon, steps, write  # noqa: F401
from tests.support import run_page, tfstream_command, wait_until
from tfstream.client.producer.finish import finish
from tfstream.client.stats.live import LiveStats


def arm(count):
    rng = np.random.default_rng(0)
    columns = {"arm": {"q": rng.normal(3, 2, (count, 4)).astype(np.float32)}, "n": np.arange(count)}
    return {**columns, "note": np.array(["a"] * count)}


def test_stats_cover_every_selected_sample(place):  # noqa: F811
    columns = {**arm(2300), **steps(interleaved([100] * 23))}
    q = columns["arm"]["q"]
    q[1234, 2] = np.nan
    q[2000, 0] = np.inf
    place.write(columns)
    stream = place.open()
    stats = stream.stats()
    assert "note" not in stats
    assert (stats["arm/q"].count, stats["arm/q"].nans, stats["arm/q"].first_nan) == (2300, 2, 1234)
    np.testing.assert_allclose(stats["arm/q"].std, np.ma.masked_invalid(q.astype(float)).std(axis=0))
    stream.annotate(7, good=True)
    chosen = stream.stats("arm", where="episode.good == True and episode.length == 100 and not is_last")
    rows = (columns["episode_id"] == 7) & ~columns["is_last"]
    assert list(chosen) == ["arm/q"] and chosen["arm/q"].count == 99
    np.testing.assert_allclose(chosen["arm/q"].mean, q[rows].astype(float).mean(axis=0))
    assert stream.stats("n", where="n < 0")["n"].count == 0
    with pytest.raises(tfstream.RefusedError, match="note holds str"):
        stream.stats("note")
    with pytest.raises(tfstream.SchemaError, match="nope"):
        stream.stats("nope")


def test_lost_samples_are_left_out(tmp_path):
    write(tmp_path, "s", arm(100))
    lose(tmp_path, "s", [0, 50])
    stats = tfstream.open(tmp_path, "s").stats()["n"]
    assert (stats.count, stats.min, stats.mean) == (98, 1, pytest.approx((4950 - 50) / 98))


def test_the_command_names_the_first_nan_and_dead_elements(tmp_path):
    columns = arm(23_000)
    columns["arm"]["q"][17_001, 1] = np.nan
    columns["arm"]["q"][:, 3] = 0
    write(tmp_path, "s", {**columns, "image": np.ones((23_000, 1, 1), np.uint8)})
    shown = tfstream_command("stats", tmp_path, "s").stdout
    assert "FIRST NaN or infinity at offset 17001 in [1]; constant in [3]" in shown
    rows = [line.split() for line in tfstream_command("stats", tmp_path / "s", "--fields", "arm,n").stdout.splitlines()]
    assert ["[3]", "0", "0", "0", "0", "0"] in rows
    assert ["n", "int64", "23,000", "0", "22999", "11499.5", "6639.53", "0"] in rows
    found = json.loads(tfstream_command("stats", tmp_path, "s", "--where", "n >= 17000", "--json").stdout)["arm/q"]
    assert (found["count"], found["nans"], found["first_nan"], len(found["mean"])) == (6000, 1, 17_001, 4)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_following_marks_nans_and_stalls(tmp_path, flags):
    columns = {**arm(2000), **steps(interleaved([1000, 1000], lanes=2))}
    q = columns["arm"]["q"]
    q[1700, 0] = np.nan
    frozen = np.flatnonzero(columns["episode_id"] == 2)[-100:]
    q[frozen, 1] = 5
    columns["is_last"][:] = False

    def part(rows):
        return {key: {"q": q[rows]} if key == "arm" else column[rows] for key, column in columns.items()}

    write(tmp_path, "s", part(slice(1500)))
    command = [sys.executable, "-m", "tfstream", "stats", tmp_path, "s", "--follow", "--fields", "arm,note", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline()
            write(tmp_path, "s", part(slice(1500, None)))
            finish(tmp_path, "s")
            shown = process.stdout.read()
            assert process.wait(60) == 0
        finally:
            process.kill()
    if flags:
        last = json.loads(shown.splitlines()[-1])
        found = last["fields"]["arm/q"]
        assert (last["samples"], found["first_nan"], found["stopped_at"]) == (1500, 1700, frozen[0])
    else:
        assert "1,500 samples at offsets 500 to 1999, finished" in shown
        assert f"STOPPED changing at offset {frozen[0]} in [1], in episode 2; FIRST NaN" in shown


def test_a_stall_is_found_across_batches_beside_an_empty_group(tmp_path):
    write(tmp_path, "s", {"x": np.arange(20.0), "info": {}})
    with closing(LiveStats(tmp_path, "s", None, None, None)) as live:
        wait_until(lambda: live.read_for(0) or live.count == 20)
        write(tmp_path, "s", {"x": np.full(40, 19.0), "info": {}})
        wait_until(lambda: live.read_for(0) or live.count == 60)
        assert live.stalls()["x"].since == 19


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert abs(run_page("docs/stats.md")["normalized"].mean()) < 0.2
