"""`Stream.episodes`, `Stream.annotate`, and `fields=`."""

import copy
import gc
import pickle
import shutil
import tempfile
import tracemalloc
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

import tfstream
from tests.client.reading import counters, interleaved, steps, write
from tests.client.selection.model import trim
from tests.support import run_page
from tfstream.client.selection import blocks, listing, offset_log


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/selecting.md")


def test_only_the_chosen_fields_are_read(place):
    place.count(120)
    stream = place.open()
    batch = stream.read(5, 100, fields="arm")
    assert batch.keys() == {"arm"} and batch["arm"]["q"][:, 0].tolist() == list(range(5, 100))
    batch = stream.take([7, 3, 7], fields=["n", "arm/grip"])
    assert batch["n"].tolist() == [7, 3, 7] and batch["arm"].keys() == {"grip"}
    assert stream.read(10, 20, where="arm.grip and n > 13")["n"].tolist() == [14, 16, 18]
    for empty in (stream.take([], fields="n"), stream.read(7, 7, fields="n"), stream.read(where="n < 0", fields="n")):
        assert empty.keys() == {"n"} and empty["n"].shape == empty.offsets.shape == (0,)
    for call in (
        lambda: stream.read(fields="m"),
        lambda: stream.take([], fields="m"),
        lambda: stream.read(7, 7, where="m"),
    ):
        with pytest.raises(tfstream.SchemaError, match=r"no (such )?field"):
            call()


def test_a_selection_from_a_deleted_offset_is_an_error(tmp_path):
    write(tmp_path, "s", counters(0, 600), shard_bytes=4000)
    stream = tfstream.open(tmp_path, "s")
    first = trim(tmp_path, "s", 2)
    for where in ("n > 0", "True"):
        assert stream.read(where=where).offsets[0] == first
        with pytest.raises(tfstream.ExpiredError):
            stream.read(0, where=where)


def test_an_episode_says_when_it_started(place):
    times = [datetime.now(timezone.utc)]
    for episode in (1, 2):
        place.write(steps([(episode, 0, False), (episode, 1, True)]))
        times.append(datetime.now(timezone.utc))
    first, second = place.open().episodes()
    slack = timedelta(seconds=1)
    assert times[0] - slack < first.started < second.started < times[2] + slack
    assert next(place.reader(start=second.started)).offsets[0] == 2
    assert (first.total_reward, first.terminated, first.annotations) == (None, None, {})


def test_a_vector_reward_has_no_total(tmp_path):
    write(tmp_path, "s", {**steps([(1, 0, True)]), "reward": np.ones((1, 2))})
    assert tfstream.open(tmp_path, "s").episodes()[0].total_reward is None


def test_offsets_outlive_their_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(offset_log, "MEMORY_BYTES", 100)
    rows = interleaved([30] * 6)
    write(tmp_path / "root", "s", steps(rows), shard_bytes=3000)
    with tfstream.open(tmp_path / "root", "s") as stream:
        episodes = stream.episodes()
    del stream
    gc.collect()
    shutil.rmtree(tmp_path / "root")
    for episode in (*pickle.loads(pickle.dumps(episodes[:2])), copy.deepcopy(episodes[2]), *episodes):
        assert episode.offsets.tolist() == [offset for offset, row in enumerate(rows) if row[0] == episode.id]
        assert len(episode) == episode.length == 30 and episode.started is not None


def test_no_room_for_the_offsets_is_a_clear_error(tmp_path, monkeypatch):
    write(tmp_path, "s", steps(interleaved([30] * 6)))
    monkeypatch.setattr(offset_log, "MEMORY_BYTES", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(tfstream.StorageError, match="TMPDIR"):
        tfstream.open(tmp_path, "s").episodes()


def test_a_listing_takes_no_memory_for_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(offset_log, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(blocks, "BLOCK_SAMPLES", 2000)
    peaks = []
    for length in (1000, 6000):
        write(tmp_path, f"s{length}", steps(interleaved([length] * 10, lanes=5)), shard_bytes=200_000)
        stream = tfstream.open(tmp_path, f"s{length}")
        stream.episodes("code > 0")  # the source fills its caches
        tracemalloc.start()
        assert len(stream.episodes("code > 0 and episode.length > 1")) == 10
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 3 * 50_000


def test_annotating(place):
    place.write(steps([(1, 0, True), (-2, 0, True)]))
    stream = place.open()
    stream.annotate(1, good=True, note="a", self=np.float32(0.5))
    stream.annotate(stream.episodes()[1], good=False)
    stream.annotate(episode_id=np.int64(1), note=None)
    assert [episode.annotations for episode in place.open().episodes()] == [
        {"good": True, "self": 0.5},
        {"good": False},
    ]
    for episode, values in ((3, {"a": 1}), (None, {"a": 1}), ("1", {"a": 1}), (1, {"episode_id": 1}), (1, {})):
        with pytest.raises(tfstream.RefusedError):
            stream.annotate(episode, **values)
    place.write(steps([(3, 0, False)]))
    stream.annotate(3, a=1)
    assert stream.annotation_count == 4


def test_annotating_reads_each_step_at_most_once(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "BLOCK_SAMPLES", 10)
    write(tmp_path, "s", steps(interleaved([10] * 10, lanes=1)))
    stream = tfstream.open(tmp_path, "s")
    real, read = listing.scan, []
    monkeypatch.setattr(listing, "scan", lambda feed, *bounds: read.extend(range(*bounds)) or real(feed, *bounds))
    stream.annotate(10, a=1)
    assert read == list(range(90, 100))
    write(tmp_path, "s", steps([(11, 0, True)]))
    for episode in (5, 11, 1, 7):
        stream.annotate(episode, a=1)
    with pytest.raises(tfstream.RefusedError, match="no episode 12"):
        stream.annotate(12, a=1)
    assert sorted(read) == list(range(101))


def test_an_episode_that_retention_took_cannot_be_annotated(tmp_path):
    write(tmp_path, "s", steps(interleaved([1, 600], lanes=1)), shard_bytes=4000)
    stream = tfstream.open(tmp_path, "s")
    stream.annotate(1, a=1)
    assert trim(tmp_path, "s", 2) > 0
    with pytest.raises(tfstream.RefusedError, match="no episode 1"):
        stream.annotate(1, a=2)
