"""Versions are true, and `keep` bounds the disk."""

import errno
import gc
import multiprocessing
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfstream
from tests.client.weights.versions import hang, number_in, publish, run, tree
from tests.support import Daemon, free_port, tfstream_command, wait_until
from tfstream import Field, Publisher, RefusedError, SchemaError, Subscriber
from tfstream.client.producer.finish import finish
from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs import lock
from tfstream.store.policy import Policy
from tfstream.store.write import recovery
from tfstream.store.write.registry import LogRegistry

LARGE = 600_000  # values: a version that shares no shard


def stored(source, name="w"):
    stream = tfstream.open(source, name)
    return range(stream.first, stream.end)


def numbers_by_version(source, name="w"):
    batch = tfstream.open(source, name).read()
    return dict(zip(batch.offsets.tolist(), batch["n"].tolist(), strict=True))


def test_each_of_several_publishers_learns_its_own_versions_while_the_daemon_is_killed(daemon):
    published = {}
    going = True

    def learner(n):
        with Publisher(daemon.ingest, "w", keep=100_000, timeout=None) as publisher:
            while going:
                assert published.setdefault(publisher.publish(tree(n)), n) == n
                n += 3

    with ThreadPoolExecutor() as pool:
        learners = [pool.submit(learner, n) for n in range(3)]
        try:
            for _ in range(3):
                enough = len(published) + 30
                wait_until(lambda enough=enough: len(published) > enough or any(each.done() for each in learners))
                daemon.kill()
                daemon.start()
        finally:
            going = False
        for each in learners:
            each.result()
    assert numbers_by_version(daemon.reader) == published
    assert len(set(published.values())) == len(published) > 90


def test_a_version_that_was_given_up_on_is_not_taken_for_the_next(daemon):
    with Publisher(daemon.ingest, "w", keep=10) as publisher:
        publisher.publish(tree(0))
        hang(daemon)
        publisher._timeout = 0.05
        for n in (1, 2):
            with pytest.raises(tfstream.Timeout, match="a version of w to be stored by the daemon"):
                publisher.publish(tree(n))
        daemon.process.send_signal(signal.SIGCONT)
        publisher._timeout = 60
        assert publisher.publish(tree(3)) == 2
    assert numbers_by_version(daemon.reader) == {0: 0, 1: 1, 2: 3}


def test_a_large_array_is_copied_even_if_publish_gives_up(daemon):
    weights = np.zeros(LARGE, np.float32)
    with Publisher(daemon.ingest, "bare") as publisher:
        publisher.publish(weights)
        hang(daemon)
        publisher._timeout = 0
        with pytest.raises(tfstream.Timeout):
            publisher.publish(weights)
        weights += 1
        daemon.process.send_signal(signal.SIGCONT)
        publisher._timeout = 60
        assert publisher.publish(weights) == 2
    assert not tfstream.open(daemon.reader, "bare").take([1])["tfstream.tree"].any()


def test_a_wait_for_the_daemon_is_logged_and_ends_with_close(caplog, monkeypatch):
    monkeypatch.setattr("tfstream.client.waiting.FIRST_NOTICE", 0.01)
    publisher = Publisher(f"tcp://127.0.0.1:{free_port()}", "w", timeout=None)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(publisher.publish, tree(0))
        try:
            wait_until(lambda: "Is it running?" in caplog.text)
        finally:
            publisher.close()
        with pytest.raises(RefusedError, match="closed"):
            waiting.result()


def test_streams_of_samples_and_of_weights_are_kept_apart(shared_daemon):
    with tfstream.Producer(shared_daemon.ingest, "samples") as producer:
        for n in range(5):
            producer.send(tree(n))
    with pytest.raises(SchemaError, match="holds samples"):
        publish(shared_daemon.ingest, "samples", [0], keep=1)
    with Subscriber(shared_daemon.reader, "samples") as subscriber, pytest.raises(SchemaError, match="holds samples"):
        subscriber.wait(0, 60)
    marking = {"tfstream.tree": Field("uint8", default=0)}
    producer = tfstream.Producer(shared_daemon.ingest, "samples", schema=marking)
    with producer, pytest.raises(SchemaError, match="nor become one"):
        producer.send(tree(0))
    assert stored(shared_daemon.reader, "samples") == range(5)


def test_a_finished_stream_refuses_versions_and_ends_a_wait(tmp_path):
    publish(tmp_path, "w", range(2))
    finish(tmp_path, "w", timeout=60)
    with pytest.raises(RefusedError, match="finished"):
        publish(tmp_path, "w", [2], keep=1)
    with Subscriber(tmp_path, "w") as subscriber:
        with pytest.raises(RefusedError, match="never have version 2"):
            subscriber.wait(2, 60)
        assert subscriber.wait(1, 60)[0] == 1


@pytest.mark.parametrize("keep", [0, -1, 1.5, None, True, 2**32])
def test_a_bad_keep_is_refused(tmp_path, keep):
    with pytest.raises(ValueError, match="keep must be"):
        Publisher(tmp_path, "w", keep=keep)


@pytest.mark.parametrize("size", [4, LARGE])
def test_keep_trims_a_root_and_a_later_publisher_may_change_it(tmp_path, size):
    assert publish(tmp_path, "w", range(20), size) == list(range(20))
    assert stored(tmp_path)[-3:] == range(17, 20) and len(stored(tmp_path)) <= (5 if size == 4 else 3)
    assert publish(tmp_path, "w", [20], size, keep=1) == [20]
    assert numbers_by_version(tmp_path) == {20: 20}
    assert sum(path.stat().st_size for path in (tmp_path / "w").iterdir()) < 4 * size + 8192
    assert tfstream_command("verify", tmp_path / "w").returncode == 0


def test_no_setting_takes_the_newest_and_no_reader_or_restart_lifts_the_bound(serve):
    harsh = {"retention": {"max_bytes": "1KiB", "max_age": "1s", "wait_for": []}}
    waiting = {"max_age": "1s", "wait_for": ["trainer"]}
    daemon = serve(retention=waiting, shard={"max_age": None}, streams={"harsh": harsh, "witness": harsh})
    publish(daemon.ingest, "harsh", range(4), LARGE)
    with Publisher(daemon.ingest, "w", keep=2) as publisher:
        publisher.publish(tree(0, LARGE))
        with tfstream.Reader(daemon.reader, "w", name="trainer", batch_size=1) as reader:
            reader.commit(next(reader).position)
        for n in range(1, 6):
            publisher.publish(tree(n, LARGE))
        daemon.kill()  # before the last trimming
    daemon.start()
    wait_until(lambda: stored(daemon.root) == range(4, 6))
    with tfstream.Producer(daemon.ingest, "witness") as producer:
        producer.send(tree(0, LARGE))
    wait_until(lambda: not stored(daemon.root, "witness"))
    assert daemon.stop() == 0
    assert numbers_by_version(daemon.root, "harsh") == {3: 3}


def test_a_disk_too_full_for_recovery_does_not_cost_the_newest_version(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    publish(tmp_path, "w", range(3), LARGE)
    monkeypatch.setattr(recovery, "recover", full)
    logs = LogRegistry(tmp_path, lambda name: Policy(keep_bytes=1), lambda log: None)
    log = logs.open("w", create=False)
    wait_until(lambda: log.housekeeper.deleted)
    assert logs.close(60)
    assert numbers_by_version(tmp_path) == {2: 2}


def test_an_archive_that_is_down_holds_nothing_back_and_gets_the_newest_in_the_end(tmp_path):
    archive = tmp_path / "archive"
    archive.mkdir()
    (archive / "w").write_text("a file, in the place of the stream's folder")
    with Daemon(tmp_path / "daemon", archive={"url": f"file://{archive}"}) as daemon:
        with Subscriber(daemon.reader, "w") as subscriber:
            publish(daemon.ingest, "w", range(10), LARGE, keep=1)
            assert number_in(subscriber.wait(9, 60)[1]) == 9
        wait_until(lambda: stored(daemon.root) == range(9, 10))
        (archive / "w").unlink()
        with Subscriber(f"file://{archive}", "w") as subscriber:
            wait_until(lambda: list(archive.glob("w/*9.journal")))
            assert number_in(subscriber.wait(9, 60)[1]) == 9
        assert "repair" not in daemon.log()


def test_a_child_of_fork_publishes_by_itself(shared_daemon):
    original = Publisher(shared_daemon.ingest, "forked", keep=10)
    with pickle.loads(pickle.dumps(original)) as publisher:
        publisher.publish(tree(0))
        child = multiprocessing.get_context("fork").Process(target=publisher.publish, args=(tree(1),))
        child.start()
        child.join(60)
        assert publisher.publish(tree(2)) == 2
    assert numbers_by_version(shared_daemon.reader, "forked") == {0: 0, 1: 1, 2: 2}


def test_a_publisher_that_is_dropped_or_left_open_at_exit_frees_its_root(tmp_path):
    Publisher(tmp_path, "w").publish(tree(0))
    gc.collect()
    wait_until(lambda: not lock.holder_of(StreamFolder(tmp_path, "w").lock))
    program = """
        import sys, tfstream
        from tests.client.weights.versions import tree
        publisher = tfstream.Publisher(sys.argv[1], "w", keep=1)
        subscriber = tfstream.Subscriber(sys.argv[1], "w")
        print(subscriber.wait(publisher.publish(tree(1)), 60)[0])
    """
    assert run(program, tmp_path) == "1"
    assert stored(tmp_path) == range(1, 2)
