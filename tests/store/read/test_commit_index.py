"""Episode steps and times, read from the journals by readers that share one source."""

import itertools
import os
import time

import numpy as np
import pytest

from tests.store.archive.streams import upload
from tfstream import CorruptionError, Producer
from tfstream.client.sources.opening import open_source
from tfstream.store.format.layout import JOURNAL, StreamFolder
from tfstream.store.read.root_source import RootSource

COMMITS = [3, 1, 5000, *[7] * 30, 2000, 20_000, *[1] * 10, 900]
EDGES = np.cumsum([0, *COMMITS]).tolist()


def commit(producer, start, stop):
    producer.send_batch({"episode_id": np.arange(start, stop) // 50, "step": np.arange(start, stop)})
    producer.flush()


def fill(root):
    """Returns a time just before each commit."""
    moments = []
    with Producer(root, "s") as producer:
        for start, stop in itertools.pairwise(EDGES):
            moments.append(time.time_ns())
            commit(producer, start, stop)
    return moments


@pytest.fixture
def preads(monkeypatch):
    """The size of each read."""
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: sizes.append(len(data := pread(*arguments))) or data)
    return sizes


@pytest.mark.parametrize("place", ["root", "archive"])
def test_any_range_and_any_time_in_any_order(tmp_path, place):
    moments = fill(tmp_path / "root")
    address = tmp_path / "root" if place == "root" else upload(tmp_path / "root", f"file://{tmp_path}/archive")
    for seed in range(5):
        source, random = open_source(address, "s"), np.random.default_rng(seed)
        for number in random.permutation(len(COMMITS)):
            start = max(0, EDGES[number] + int(random.integers(-2, COMMITS[number])))
            stop = min(EDGES[-1], start + int(random.choice([1, 10, 300, 30_000])))
            steps = source.steps(start, stop)
            assert steps["step"].tolist() == list(range(start, stop))
            assert (steps["episode_id"] == steps["step"] // 50).all()
            assert source.offset_at(moments[-number]) == EDGES[:-1][-number]
        assert source.offset_at(time.time_ns()) == EDGES[-1]


def test_one_pass_reads_the_journal_once_and_a_second_search_hardly_at_all(tmp_path, preads):
    moments, source = fill(tmp_path), RootSource(tmp_path, "s")
    size = StreamFolder(tmp_path, "s").file(0, JOURNAL).stat().st_size
    source.shards()
    preads.clear()
    for start in range(0, EDGES[-1], 4000):
        source.steps(start, start + 4000)
    assert size * 0.9 < sum(preads) < size * 1.2
    preads.clear()
    assert source.offset_at(moments[-2]) == EDGES[-3]
    assert sum(preads) < size / 20


def test_readers_that_follow_a_growing_journal_do_not_read_it_again(tmp_path, preads):
    source, costs = RootSource(tmp_path, "s"), []
    with Producer(tmp_path, "s") as producer:
        for start in range(0, 2000, 10):
            commit(producer, start, start + 10)
            source.refresh()
            preads.clear()
            for low in (start, start, max(0, start - 15)):
                assert source.steps(low, start + 10)["step"].tolist() == list(range(low, start + 10))
            costs.append(sum(preads))
        assert max(costs[100:]) < 1.2 * max(costs[20:40])
        assert source.steps(3, 200)["step"].tolist() == list(range(3, 200))


@pytest.mark.parametrize("offset", [1000, EDGES[10]])
def test_damage_that_comes_after_the_first_pass_is_noticed(tmp_path, offset):
    fill(tmp_path)
    source, path = RootSource(tmp_path, "s"), StreamFolder(tmp_path, "s").file(0, JOURNAL)
    stored = source.steps(0, EDGES[-1])[offset].tobytes()
    with open(path, "r+b") as file:
        file.seek(path.read_bytes().index(stored) + 8)
        file.write(b"\xff")
    with pytest.raises(CorruptionError, match="an entry is damaged"):
        source.steps(offset, offset + 1)
