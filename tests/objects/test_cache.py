"""The cache, scattered reads through it, and the shuffle that keeps to it."""

import errno
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.isolated import run_isolated
from tests.store.archive.streams import archive_of, checked, read
from tfstream.client.reader import shuffling
from tfstream.client.reader.permutation import WindowedPermutation
from tfstream.objects import cache, prefetch
from tfstream.objects.bucket import Bucket
from tfstream.objects.folder_backend import FolderBackend

CHUNK = 8192


@pytest.fixture
def chunks(tmp_path, monkeypatch):
    """Makes a cache of so many small chunks, and gives its folder."""

    def make(count):
        for module in (cache, prefetch):
            monkeypatch.setattr(module, "CHUNK_BYTES", CHUNK)
        monkeypatch.setattr(prefetch, "_NEAR", CHUNK // 16)
        monkeypatch.setattr(cache, "_SPARE_BYTES", 0)
        monkeypatch.setenv("TFSTREAM_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("TFSTREAM_CACHE_GIB", str(count * CHUNK / 2**30))
        return tmp_path / "cache" / "chunks"

    return make


def kept(folder):
    return [path for path in folder.rglob("?" * 32) if path.is_file()]


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a shard."""
    sizes, original = [], FolderBackend.read

    def counted(backend, entry, position, size):
        sizes.extend([size] * entry.url.endswith(".tfrecord"))
        return original(backend, entry, position, size)

    monkeypatch.setattr(FolderBackend, "read", counted)
    return sizes


@pytest.mark.parametrize("size", [0, 3, 100])
def test_any_ranges_come_back_right_and_the_cache_keeps_its_bound(tmp_path, chunks, size):
    folder, data = chunks(size), np.random.default_rng(0).bytes(10 * CHUNK + 17)
    (tmp_path / "object").write_bytes(data)
    objects = Bucket(f"file://{tmp_path}")
    entry, gatherer = objects.head(f"file://{tmp_path}/object"), prefetch.Gatherer(objects)

    @given(st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(1, 3 * CHUNK)), max_size=12))
    @settings(max_examples=40)
    def check(wanted):
        runs, expected = [], b""
        for position, length in wanted:
            runs.append((position, len(data[position : position + length]), len(expected)))
            expected += data[position : position + length]
        target = bytearray(len(expected))
        gatherer.gather([(entry, runs)], memoryview(target), len(data))
        assert target == expected
        assert sum(path.stat().st_size for path in kept(folder)) <= size * CHUNK

    check()
    assert bool(kept(folder)) == bool(size)


def test_a_replaced_object_is_not_read_from_the_cache(tmp_path, chunks):
    chunks(100)
    for value in (1, 2):
        tfstream.tfrecord.write(tmp_path / "a.tfrecord", {"x": np.full(50, value)})
        file = tfstream.tfrecord.File(f"file://{tmp_path}/a.tfrecord")
        assert [file[i]["x"] for i in (3, 40, 3)] == [value] * 3


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, chunks, caplog):
    chunks(100).parent.write_text("a file")
    url = archive_of(tmp_path / "root", f"file://{tmp_path}/archive", 500)
    assert sorted(read(url, shuffle=0)) == list(range(500))
    assert caplog.text.count("reading without the cache") == 1


@pytest.mark.parametrize("call", ["fstat", "preadv", "pread", "short"])
def test_a_chunk_that_goes_stale_while_it_is_open_is_fetched_again(tmp_path, chunks, monkeypatch, call):
    """NFS says ESTALE, or gives too few bytes, once another host has deleted the file."""
    folder, data = chunks(100), np.random.default_rng(0).bytes(CHUNK)
    (tmp_path / "object").write_bytes(data)
    objects = Bucket(f"file://{tmp_path}")
    entry, gatherer = objects.head(f"file://{tmp_path}/object"), prefetch.Gatherer(objects)
    runs = [(0, 10, 0), (10, 10, 10)] if call == "pread" else [(0, 20, 0)]
    gatherer.gather([(entry, runs)], memoryview(bytearray(20)), 0)
    (chunk,) = kept(folder)
    name = "preadv" if call == "short" else call
    original, failures = getattr(os, name), []

    def stale(fd, *arguments):
        if os.readlink(f"/proc/self/fd/{fd}") != str(chunk):
            return original(fd, *arguments)
        failures.append(fd)
        if call == "short":
            return 0
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(os, name, stale)
    gatherer.gather([(entry, runs)], memoryview(target := bytearray(20)), 0)
    assert target == data[:20] and failures


def test_a_full_quota_is_given_back_and_the_cache_is_tried_again_later(tmp_path, chunks, monkeypatch):
    folder = chunks(100)
    url = archive_of(tmp_path / "root", f"file://{tmp_path}/archive", 2000)
    write = os.pwritev

    def within_quota(*arguments):
        if len(kept(folder)) >= 10:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", within_quota)
        stream = tfstream.open(url, "s")
        assert checked(stream.take([offset]) for offset in range(0, 2000, 20)) == list(range(0, 2000, 20))
    assert len(kept(folder)) == 5
    monkeypatch.setattr(cache, "_PAUSE_SECONDS", 0)
    assert sorted(read(url, shuffle=0)) == list(range(2000))
    assert len(kept(folder)) > 20


def hosts_that_share_a_home(folder):
    def fill(host, name):
        """Another host is another boot's id. Each object is two chunks, and a cache holds three."""
        (folder / "boot").write_text(host)
        (folder / name).write_bytes(bytes(8 << 20))
        program = (
            "import sys; from tfstream.tfrecord.io.storage import storage_of\n"
            "file = storage_of(sys.argv[1]).open(sys.argv[1])\n"
            "[file.read_at(position << 20, 1) for position in (0, 1, 4, 5)]"
        )
        subprocess.run([sys.executable, "-c", program, f"file://{folder}/{name}"], check=True)
        return set(kept(folder / "cache"))

    os.environ.update(TFSTREAM_CACHE_DIR=str(folder / "cache"), TFSTREAM_CACHE_GIB=str(12 / 1024))
    (folder / "boot").touch()
    subprocess.run(["mount", "--bind", folder / "boot", "/proc/sys/kernel/random/boot_id"], check=True)
    first = fill("one", "a")
    both = fill("two", "b")
    assert len(first) == 2 and len(both) == 4 and first < both

    idle, long_ago = next(iter(first)).parent, time.time() - 2 * 3600
    (notes := idle.with_name("notes")).write_text("not the cache's")
    for path in (idle, notes):
        os.utime(path, (long_ago, long_ago))
    last = fill("three", "c")
    assert not idle.exists() and both - first < last and notes.exists()


def test_each_host_has_its_own_bound_and_an_idle_hosts_chunks_are_deleted(tmp_path):
    run_isolated(hosts_that_share_a_home, tmp_path)


def test_a_size_that_is_no_number_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TFSTREAM_CACHE_GIB", "10GB")
    with pytest.raises(tfstream.RefusedError, match="plain number"):
        tfstream.open(f"file://{tmp_path}", "s")


@given(st.integers(0, 3000), st.integers(1, 70), st.integers(1, 9), st.integers(0, 3))
@settings(max_examples=60)
def test_a_windowed_order_has_each_item_once(size, run, runs, epoch):
    assert sorted(WindowedPermutation(size, 5, epoch, run, runs)(np.arange(size)).tolist()) == list(range(size))


def test_the_windowed_order_never_changes():
    assert WindowedPermutation(1000, 1, 0, 10, 4)(np.array([0, 1, 2, 500, 999])).tolist() == [766, 290, 284, 118, 388]


def test_a_shuffle_of_more_than_the_cache_holds_costs_few_requests(tmp_path, chunks, reads, monkeypatch):
    chunks(40)
    count = 20_000
    url = archive_of(tmp_path / "root", f"file://{tmp_path}/archive", 5000, 12_000, count)
    stored = sum(shard.size for shard in tfstream.open(url, "s").shards())
    assert stored > 6 * 40 * CHUNK
    monkeypatch.setattr(shuffling, "WINDOWED_FROM", 16 * CHUNK)
    monkeypatch.setattr(shuffling, "RUN_BYTES", 2 * CHUNK)
    monkeypatch.setattr(shuffling, "WINDOW_RUNS", 8)
    monkeypatch.setattr("tfstream.client.sources.chosen_fields.FETCH_BYTES", 4 * CHUNK)
    batches = list(tfstream.Reader(url, "s", shuffle=3, batch_size=100, follow=False))
    order = checked(batches)
    assert sorted(order) == list(range(count))
    assert len(reads) < count / 20 and sum(reads) < 2 * stored
    assert abs(np.corrcoef(order, range(count))[0, 1]) < 0.3
    assert np.mean(np.abs(np.diff(order)) == 1) < 0.01

    # The position carries the order, to any source and any number of ranks.
    options = {"shuffle": 3, "batch_size": 100, "start": batches[99].position, "world_size": 2}
    ranks = [np.reshape(read(tmp_path / "root", rank=rank, **options), (-1, 100)) for rank in (0, 1)]
    assert np.stack(ranks, axis=1).ravel().tolist() == order[10_000:]


def test_the_stores_library_is_imported_only_for_its_urls(tmp_path):
    program = (
        "import sys, tfstream, tfstream.daemon.server; tfstream.Reader, tfstream.tfrecord.load\n"
        "assert not {'botocore', 'fsspec'} & set(sys.modules)\n"
        "sys.modules['botocore'] = None\n"
        "tfstream.streams('s3://bucket')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "RefusedError: s3:// needs the package botocore" in done.stderr and ".[s3]" in done.stderr


@pytest.mark.parametrize(("scheme", "extra"), [("gs", "gcs"), ("abfs", "azure")])
def test_a_missing_library_is_named_with_the_extra_of_its_store(scheme, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, "tfstream.objects.fsspec_backend", None)
    with pytest.raises(tfstream.RefusedError, match=rf"pip install '\.\[{extra}\]'"):
        tfstream.streams(f"{scheme}://bucket")
