"""Random draws that miss the page cache are announced to the kernel together, and give the same records."""

import itertools
import os

import numpy as np
import pytest

import tfstream
from tests.client.reading import write
from tfstream.store.read import cold_reads, mmaps
from tfstream.store.read.root_source import RootSource

ROWS = {"n": np.arange(300), "x": np.random.default_rng(0).integers(256, size=(300, 5000), dtype=np.uint8)}
DRAW = np.random.default_rng(1).permutation(np.arange(0, 300, 3))[:40]


@pytest.fixture
def disk(monkeypatch):
    """Makes the process seem to read from a disk, or not."""
    return lambda busy: monkeypatch.setattr(cold_reads, "_sectors_read", itertools.count(step=1000 * busy).__next__)


@pytest.mark.parametrize("busy", [False, True])
def test_mapped_records_are_announced_only_while_the_disk_is_read(tmp_path, monkeypatch, disk, busy):
    write(tmp_path, "s", ROWS)
    disk(busy)
    source = RootSource(tmp_path, "s")
    source.scatter(DRAW)
    calls, madvise = [], mmaps._libc.madvise
    monkeypatch.setattr(mmaps._libc, "madvise", lambda *call: calls.append((*call[:2], madvise(*call))))
    found = source.scatter(DRAW)
    assert len(calls) == busy * len(DRAW)
    for (page, size, result), start, length in zip(calls, found.starts, found.sizes, strict=False):
        assert result == 0 and page <= found.data.ctypes.data + start == page + size - length
    assert np.array_equal(tfstream.open(tmp_path, "s").take(DRAW)["x"], ROWS["x"][DRAW])


@pytest.mark.parametrize(("busy", "offsets", "advised"), [(False, DRAW, 0), (True, DRAW, 40), (True, np.arange(40), 0)])
def test_so_are_copied_ones_unless_they_are_adjacent(tmp_path, monkeypatch, disk, busy, offsets, advised):
    write(tmp_path, "s", ROWS)
    expected = RootSource(tmp_path, "s").read(0, 300).take(offsets).data
    disk(busy)
    calls, fadvise = [], os.posix_fadvise
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: calls.append(fadvise(*call)))
    assert np.array_equal(RootSource(tmp_path, "s", mapped=False).take(offsets).data, expected)
    assert len(calls) == advised
