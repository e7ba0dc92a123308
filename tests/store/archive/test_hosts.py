"""Ranks on several hosts, each with a cache of its own, split one order and download only their parts of it."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.store.archive.streams import archive_of, checked, read
from tests.support import Daemon
from tfstream.adapters.ranges import Range
from tfstream.client.reader import shuffling
from tfstream.client.reader.permutation import WindowedPermutation
from tfstream.objects import cache
from tfstream.objects.folder_backend import FolderBackend

COUNT = 12_000
BATCH = 50  # of 200 kB
RUN = 125


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    archive_of(folder / "root", f"file://{folder}/archive", 5003, COUNT, width=1000)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def daemon(folder):
    shutil.copytree(folder / "root", folder / "served")
    with Daemon(folder / "daemon", root=str(folder / "served")) as daemon:
        yield daemon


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
@pytest.mark.parametrize(("order", "most"), [({}, 1.0), ({"shuffle": 5, "shuffle_run": RUN}, 1.5)])
def test_four_hosts_download_the_data_about_once(url, tmp_path, reads, order, most, workers):
    ranks = on_hosts(url, tmp_path, workers, **order)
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
    first = {"batch_size": BATCH, "world_size": 4, "shuffle_run": RUN}
    readers = [tfstream.Reader(url, "s", rank=rank, **first, **options) for rank in range(4)]
    batches = [next(reader) for _ in range(6) for reader in readers]
    position = json.loads(json.dumps(batches[-1].position))
    assert all(batch.position == position for batch in batches[-4:]) and len(position["window"]) == 3
    for ranks, run in ((1, None), (3, 7)):
        options["shuffle_run"] = run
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
    assert read(url, shuffle_run=RUN, **options) == read(folder / "root", **options)


@pytest.mark.parametrize("options", [{}, {"shuffle_run": RUN}, {"shuffle_run": RUN, "where": "t % 3 > 0"}])
@pytest.mark.parametrize("windowed_from", [2**32, 2**20])
def test_ranks_at_an_archive_a_root_and_a_daemon_split_one_order(
    url, folder, daemon, reads, monkeypatch, options, windowed_from
):
    monkeypatch.setattr(shuffling, "WINDOWED_FROM", windowed_from)
    options = {"shuffle": 2, "batch_size": BATCH, "world_size": 4, "stop": COUNT, "fields": "t", **options}
    sources = [url, folder / "root", daemon.reader, url]
    ranks = [list(tfstream.Reader(source, "s", rank=rank, **options)) for rank, source in enumerate(sources)]
    wanted = [n for n in range(COUNT) if n % 3 or "where" not in options]
    assert sorted(n for batches in ranks for batch in batches for n in batch["t"].tolist()) == wanted
    assert all([batch.position for batch in batches] == [batch.position for batch in ranks[0]] for batches in ranks)


def test_ranks_take_their_batches_of_a_single_readers_order(url, folder, reads):
    options = {"shuffle": 2, "batch_size": BATCH, "stop": COUNT}
    order = np.reshape(read(folder / "root", **options), (-1, 4, BATCH))
    assert read(url, rank=1, world_size=4, **options) == order[:, 1].ravel().tolist()


def test_ranks_are_refused_a_request_for_each_sample(url, folder, reads, monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOWED_FROM", 2**20)
    monkeypatch.setenv("TFSTREAM_CACHE_GIB", "0.01")
    options = {"shuffle": 2, "batch_size": BATCH, "stop": COUNT, "world_size": 2}
    with pytest.raises(tfstream.RefusedError, match=r"Give every rank shuffle_run=5\d\d,"):
        read(url, **options)
    assert not reads
    # One position for all, as rank 0 of the torch adapter hands out, settles the order at every source.
    start = Range.of(url, "s", shuffle=2, stop=COUNT).bounds()["start"]
    ranks = [
        tfstream.Reader(source, "s", rank=rank, start=start, **options)
        for rank, source in enumerate([url, folder / "root"])
    ]
    assert next(ranks[0]).position == next(ranks[1]).position and len(start["window"]) == 2


def test_the_next_epoch_has_lanes_for_the_present_ranks(folder):
    options = {"shuffle": 1, "shuffle_run": RUN, "stop": COUNT, "batch_size": BATCH}
    start = next(tfstream.Reader(folder / "root", "s", world_size=4, **options)).position
    resumed = Range.of(folder / "root", "s", start=start, world_size=3, **options)
    assert [next(resumed.reader(epoch=epoch)).position["window"] for epoch in (0, 1)] == [
        [RUN, 256, 16],
        [RUN, 252, 12],
    ]


@pytest.mark.parametrize(
    "options", [{"shuffle_run": 5}, *({"shuffle": 0, "shuffle_run": n} for n in (0, 1.5, True, 2**31))]
)
def test_a_shuffle_run_that_cannot_work_is_refused(url, options):
    with pytest.raises(tfstream.RefusedError, match="shuffle_run"):
        tfstream.Reader(url, "s", follow=False, **options)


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
