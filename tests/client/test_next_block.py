"""Reading a root's next block on another thread changes no batch and no error."""

import multiprocessing
import threading

import numpy as np
import pytest

import tfstream
from tests.client.reading import damage, numbers, write
from tests.support import wait_until
from tfstream.client.sources import next_block
from tfstream.store.read import base_source
from tfstream.store.read.root_source import RootSource


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A stream of about ten blocks."""
    monkeypatch.setenv("TFSTREAM_DECODE_THREADS", "2")
    monkeypatch.setattr(base_source, "_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(next_block, "_LEAST_BYTES", 5000)
    write(tmp_path, "s", {"n": np.arange(100), "x": np.zeros((100, 900), np.uint8)})
    return tmp_path


def patiently(reader):
    """Lets each block that was begun arrive, or the caller might take the read back."""
    for batch in reader:
        if begun := reader._sources.asked._next_block._begun:
            wait_until(begun.future.done)
        yield batch


@pytest.mark.parametrize("threads", [1, 2])
def test_every_block_but_the_first_is_read_once_by_a_worker(root, monkeypatch, threads):
    monkeypatch.setenv("TFSTREAM_DECODE_THREADS", str(threads))
    monkeypatch.setattr("tfstream.client.prefetch._ABSENCES", 10**9)
    reads, read = [], RootSource.read
    monkeypatch.setattr(
        RootSource, "read", lambda *a: reads.append((a[1], threading.current_thread().name)) or read(*a)
    )
    assert numbers(patiently(tfstream.Reader(root, "s", follow=False))) == list(range(100))
    assert [start for start, _ in reads] == list(range(0, 100, 10))
    assert [name for _, name in reads[1:]] == ["tfstream-read" if threads > 1 else "MainThread"] * 9


def test_a_failed_read_is_made_again_by_the_caller(root, monkeypatch):
    def read(*arguments, original=RootSource.read):
        if threading.current_thread().name == "tfstream-read":
            raise tfstream.StorageError("only here")
        return original(*arguments)

    monkeypatch.setattr(RootSource, "read", read)
    assert numbers(patiently(tfstream.Reader(root, "s", follow=False))) == list(range(100))


def test_damage_is_raised_in_its_place(root):
    damage(root, "s", 55)
    seen = []
    with pytest.raises(tfstream.CorruptionError, match="offset 55"):
        seen.extend(patiently(tfstream.Reader(root, "s", follow=False)))
    assert numbers(seen) == list(range(55))


def test_a_child_of_fork_does_not_wait_for_its_parents_worker(root, monkeypatch):
    held, free = threading.Event(), threading.Event()

    def read(*arguments, original=RootSource.read):
        if arguments[1] == 10 and threading.current_thread().name == "tfstream-read":
            held.set()
            free.wait(120)
        return original(*arguments)

    def child():
        assert numbers(reader) == list(range(10, 100))

    monkeypatch.setattr(RootSource, "read", read)
    reader = tfstream.Reader(root, "s", follow=False)
    next(reader)
    assert held.wait(60)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    free.set()
    assert process.exitcode == 0
    assert numbers(reader) == list(range(10, 100))
