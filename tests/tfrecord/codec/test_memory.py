"""The codec reuses its own buffers, and leaves the process's allocator alone."""

import platform
import subprocess
import sys

import numpy as np
import pytest

import tfstream
from tfstream import tfrecord
from tfstream.tfrecord.codec import scratch

SIZE = 1 << 20

# glibc maps a large block by itself, unless `mallopt` or the freeing of a larger block has raised its threshold.
MAPS_A_LARGE_BLOCK = """
import ctypes
import tfstream.client.producer, tfstream.client.reader, tfstream.client.replay, tfstream.daemon.server
import tfstream.datasets, tfstream.tfrecord

class Statistics(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 3), ("mapped_blocks", ctypes.c_int), ("after", ctypes.c_int * 6)]

libc = ctypes.CDLL(None)
libc.mallinfo.restype = Statistics
before = libc.mallinfo().mapped_blocks
libc.malloc(6 << 20)
print(libc.mallinfo().mapped_blocks - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads glibc's statistics")
def test_importing_leaves_malloc_as_it_was():
    assert subprocess.check_output([sys.executable, "-c", MAPS_A_LARGE_BLOCK], text=True).strip() == "1"


@pytest.mark.parametrize(
    "view_of",
    [lambda a: a, lambda a: a[5:][1:].view("V1"), lambda a: a.data[3:], lambda a: np.ndarray(4, "u4", a[8:])],
    ids=["array", "slice", "memoryview", "ndarray"],
)
def test_a_buffer_is_reused_only_when_no_view_of_it_is_left(view_of):
    array = scratch.empty(SIZE)
    address = array.ctypes.data
    view = view_of(array)
    del array
    others = [scratch.empty(SIZE) for _ in range(6)]
    assert address not in [other.ctypes.data for other in others]
    del view
    assert scratch.empty(SIZE).ctypes.data == address


@pytest.mark.parametrize("shape", [(2000,), (None,)])
def test_later_reads_never_overwrite_what_was_handed_out(tmp_path, shape):
    schema = {"x": tfstream.Field("float32", shape)}
    values = np.random.default_rng(0).random((1500, 2000), np.float32)
    with tfstream.Producer(tmp_path / "root", "s", schema=schema) as producer:
        producer.send_batch({"x": values})
    tfrecord.write(tmp_path / "a.tfrecord", {"x": values}, schema=schema)
    batches = list(tfstream.Reader(tmp_path / "root", "s", follow=False))
    samples = list(tfrecord.read(tmp_path / "a.tfrecord"))
    for _ in range(4):
        scratch.empty(4 * SIZE).fill(0)
    assert np.array_equal([row for batch in batches for row in batch["x"]], values)
    assert np.array_equal([sample["x"] for sample in samples], values)
