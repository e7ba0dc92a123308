"""The threads that decode."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from tfstream import CorruptionError, Field, tfrecord
from tfstream.schema.encodings import parallel

PRELUDE = """
import atexit, multiprocessing, os, signal, threading
from tfstream.schema.encodings import parallel

def together():
    barrier = threading.Barrier(3, timeout=60)
    return sorted(parallel.run(lambda _: barrier.wait(), range(3)))
"""


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv(parallel.VARIABLE, "3")


def output_of(program):
    done = subprocess.run([sys.executable, "-c", PRELUDE + program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_results_are_in_order_from_a_bounded_number_of_threads_even_when_calls_nest():
    barrier = threading.Barrier(3, timeout=60)
    threads = set()

    def job(item):
        barrier.wait()
        threads.add(threading.get_ident())
        return sum(parallel.run(abs, [-item, item]))

    assert parallel.run(job, range(30)) == list(range(0, 60, 2))
    assert len(threads) == 3


def test_the_first_items_error_is_raised_even_if_a_later_one_fails_sooner():
    failed = threading.Event()

    def job(item):
        if item == 0:
            assert failed.wait(60)
        failed.set()
        raise KeyError(item)

    with pytest.raises(KeyError, match="0"):
        parallel.run(job, range(100))


def test_the_default_follows_the_affinity_and_shares_the_cores(monkeypatch):
    for name in parallel.VARIABLE, "LOCAL_WORLD_SIZE", "RAY_RAYLET_PID":
        monkeypatch.delenv(name, raising=False)
    for cores, ranks, expected in (1, "", 1), (6, "", 6), (96, "", 8), (16, "8", 2), (2, "8", 1):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: range(cores))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        assert parallel.thread_count() == expected
    for wrong in "0", "-1", "many":
        monkeypatch.setenv(parallel.VARIABLE, wrong)
        with pytest.raises(ValueError, match="TFSTREAM_DECODE_THREADS must be"):
            parallel.thread_count()


def test_a_forked_worker_has_one_thread_unless_told_otherwise_and_a_call_at_exit_works():
    assert output_of("""
def child():
    print(together())
    del os.environ[parallel.VARIABLE]
    print(parallel.thread_count())

together()
worker = multiprocessing.get_context("fork").Process(target=child)
worker.start()
worker.join()
atexit.register(lambda: print(parallel.run(abs, [-1, -2, -3])))
""") == ["[0, 1, 2]", "1", "[1, 2, 3]"]


def test_ctrl_c_stops_the_work_and_leaves_the_threads_usable():
    assert output_of("""
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupted = threading.Event()
begun = []

def job(item):
    begun.append(item)
    if threading.current_thread() is threading.main_thread():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            interrupted.set()
    interrupted.wait(60)
    os.sched_yield()

try:
    parallel.run(job, range(500_000))
except KeyboardInterrupt:
    print(len(begun) < 500_000, together())
""") == ["True [0, 1, 2]"]


@pytest.mark.parametrize("encoding", ["zlib", "shuffle", "png", "jpeg"])
@pytest.mark.parametrize("shape", [(200, 200, 3), (None, 200, 3)])
def test_large_values_decode_alike_on_threads_and_an_error_keeps_its_record(tmp_path, monkeypatch, encoding, shape):
    path = tmp_path / "a.tfrecord"
    schema = {"x": Field("uint8", shape, encoding=encoding)}
    tfrecord.write(path, {"x": np.random.default_rng(0).integers(0, 256, (20, 200, 200, 3), np.uint8)}, schema=schema)
    counts = []
    submit = parallel._submit
    monkeypatch.setattr(parallel, "_submit", lambda threads, *rest: (counts.append(threads), submit(threads, *rest)))
    threaded = tfrecord.load(path)["x"]
    assert set(counts) == {2}
    stored = tfrecord.load(path, {"x": Field("bytes")})["x"]
    for row in 11, 12, 19:
        stored[row] = stored[row][:20_000]
    tfrecord.write(tmp_path / "bad.tfrecord", {"x": stored})
    with pytest.raises(CorruptionError, match="record 11"):
        tfrecord.load(tmp_path / "bad.tfrecord", schema)
    monkeypatch.setenv(parallel.VARIABLE, "1")
    assert np.array_equal(list(threaded), list(tfrecord.load(path)["x"]))


def test_small_values_use_no_threads(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (100, 84, 84), np.uint8)
    tfrecord.write(tmp_path / "a.tfrecord", {"x": frames}, schema={"x": Field("uint8", (84, 84), encoding="zlib")})
    monkeypatch.delattr(parallel, "run")
    assert np.array_equal(tfrecord.load(tmp_path / "a.tfrecord")["x"], frames)


def test_a_thread_that_outlives_the_main_one_can_import_it_and_decode():
    script = """
import threading
def late():
    threading.main_thread().join()
    from tfstream.schema.encodings import parallel
    print(parallel.run(abs, [-1, -2, -3]))
threading.Thread(target=late).start()
"""
    env = {**os.environ, "TFSTREAM_DECODE_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "[1, 2, 3]\n"
