"""Ranks on several hosts, each with a cache of its own, download only their own parts of an archive."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.store.archive.streams import archive_of, checked, read
from tfstream.adapters.ranges import Range
from tfstream.client.reader.permutation import WindowedPermutation
from tfstream.objects import cache
from tfstream.objects.folder_backend import FolderBackend

COUNT = 12_000
BATCH = 50  # of 200 kB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    archive_of(folder / "root", f"file://{folder}/archive", 5003, COUNT, width=1000)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def url(folder):
    return f"file://{folder}/archive"


@pytest.fixture
def reads(monkeypatch, tmp_path, url):
    """The size of each read of a shard."""
    sizes, original = [], FolderBackend.read

    def counted(backend, entry, position, size):
        sizes.extend([size] * (entry.url.startswith(url) and entry.url.endswith(".tfrecord")))
        return original(backend, entry, position, size)

    monkeypatch.setattr(FolderBackend, "read", counted)
    monkeypatch.setattr(cache, "_SPARE_BYTES", 0)
    monkeypatch.setenv("TFSTREAM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TFSTREAM_CACHE_GIB", "1")
    yield sizes
    shutil.rmtree(tmp_path, ignore_errors=True)


def stored(url):
    return sum(shard.size for shard in tfstream.open(url, "s").shards())


def on_hosts(url, tmp_path, workers=1, **options):
    """Each rank's offsets. The range is fixed before the ranks are known, as the adapters do it."""
    whole = Range.of(url, "s", follow=False, batch_size=BATCH, **options)
    whole = whole.changed(**whole.bounds())
    ranks = []
    for rank in range(4):
        os.environ["TFSTREAM_CACHE_DIR"] = str(tmp_path / f"host-{rank}")
        share = whole.changed(rank=rank, world_size=4)
        ranks.append([n for worker in range(workers) for n in checked(share.reader(worker=worker, workers=workers))])
    return ranks


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("shuffle", "most"), [(None, 1.0), (5, 1.5)])
def test_four_hosts_download_the_data_about_once(url, tmp_path, reads, shuffle, most, workers):
    ranks = on_hosts(url, tmp_path, workers, shuffle=shuffle)
    assert sorted(np.array(ranks).ravel()) == list(range(COUNT))
    assert stored(url) <= sum(reads) <= most * stored(url)
    assert sum(reads) / len(reads) > 100_000


def test_a_second_pass_in_order_comes_from_the_cache(url, tmp_path, reads):
    first = on_hosts(url, tmp_path)
    reads.clear()
    assert on_hosts(url, tmp_path) == first
    assert sum(reads) < 4 * stored(url) / COUNT  # a batch's sliver at the first shard's end is too small to keep


def test_tiny_batches_cost_no_request_each(url, reads):
    assert len(read(url, batch_size=2, world_size=4, stop=2000)) == 500
    assert len(reads) < 10


def test_a_failed_download_is_made_again(url, reads, monkeypatch):
    def fail(backend, entry, position, size):
        if entry.url.endswith(".tfrecord"):
            raise tfstream.StorageError("refused")
        return original(backend, entry, position, size)

    original = FolderBackend.read
    reader = tfstream.Reader(url, "s", batch_size=BATCH, world_size=4, stop=1000)
    with monkeypatch.context() as patch, pytest.raises(tfstream.StorageError, match="refused"):
        patch.setattr(FolderBackend, "read", fail)
        next(reader)
    assert checked(reader) == [n for n in range(1000) if n // BATCH % 4 == 0]


def test_a_position_with_lanes_holds_for_other_ranks_and_sources(url, folder, reads):
    options = {"shuffle": 1, "stop": COUNT}
    readers = [tfstream.Reader(url, "s", batch_size=BATCH, rank=rank, world_size=4, **options) for rank in range(4)]
    batches = [next(reader) for _ in range(6) for reader in readers]
    position = json.loads(json.dumps(batches[-1].position))
    assert all(batch.position == position for batch in batches[-4:]) and len(position["window"]) == 3
    for ranks in (1, 3):
        rest = [
            read(folder / "root", batch_size=90, rank=rank, world_size=ranks, start=position, **options)
            for rank in range(ranks)
        ]
        assert sorted([*checked(batches), *np.array(rest).ravel()]) == list(range(COUNT))


def test_a_position_without_lanes_keeps_its_order(url, folder, reads):
    options = {"shuffle": 1, "stop": COUNT, "batch_size": BATCH}
    position = next(tfstream.Reader(url, "s", **options)).position
    assert position == next(tfstream.Reader(folder / "root", "s", **options)).position
    options.update(start=position, rank=1, world_size=4)
    assert read(url, **options) == read(folder / "root", **options)


@given(st.integers(0, 400), st.integers(2, 70), st.integers(1, 9), st.integers(1, 40))
@settings(max_examples=40)
def test_an_order_with_lanes_has_each_item_once(size, run, runs, lanes):
    assert sorted(WindowedPermutation(size, 5, 0, run, runs, lanes)(np.arange(size)).tolist()) == list(range(size))


def test_the_order_with_lanes_never_changes():
    assert WindowedPermutation(1000, 1, 0, 10, 8, 4)(np.array([0, 1, 2, 500, 999])).tolist() == [
        290,
        130,
        546,
        889,
        386,
    ]


def test_an_order_with_lanes_mixes_well():
    size, places = 256_000, np.arange(256_000)
    first, second = (WindowedPermutation(size, 0, epoch, 1000, 256, 16)(places) for epoch in (0, 1))
    assert abs(np.corrcoef(first, places)[0, 1]) < 0.01 and abs(np.corrcoef(first, second)[0, 1]) < 0.1
    # The means of rounds vary as little as those of independent draws.
    assert first.reshape(-1, 256).mean(axis=1).std() < 1.1 * places.std() / 16
    assert np.mean(np.abs(np.diff(first[::4])) < 10) < 0.001
    assert 0.15 < np.isin(first[::4], second[::4]).mean() < 0.35  # a rank gets other samples in each epoch
