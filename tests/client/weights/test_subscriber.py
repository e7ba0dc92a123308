"""`poll` and `wait`, whatever is down."""

import functools
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfstream
from tests.client.reading import damage
from tests.client.weights.versions import hang, number_in, publish, run, tree
from tests.daemon.test_auth import Keyring
from tests.support import Daemon, free_port, run_page, wait_until
from tfstream import CorruptionError, Publisher, RefusedError, StorageError, Subscriber
from tfstream.store.read.root_source import RootSource


def error_of(subscriber):
    try:
        subscriber.poll()
    except tfstream.Error as error:
        return error
    return None


def test_poll_gives_each_version_once_and_wait_gives_the_newest_again(place):
    with (
        Subscriber(place.source, place.stream) as subscriber,
        Publisher(place.daemon.ingest, place.stream) as publisher,
    ):
        assert subscriber.poll() is None
        with pytest.raises(tfstream.Timeout, match="version 0 of stream"):
            subscriber.wait(timeout=0)
        sent = tree(5)
        assert publisher.publish(sent) == 0
        sent["layer"]["w"][:] = -1
        version, got = wait_until(subscriber.poll)
        assert (version, number_in(got), subscriber.poll()) == (0, 5, None)
        got["layer"]["w"] += 1
        assert number_in(subscriber.wait(-2, timeout=0)[1]) == 5
        assert [publisher.publish(tree(n)) for n in (6, 7)] == [1, 2]
        assert number_in(subscriber.wait(2, 60)[1]) == 7
        assert subscriber.poll() is None
        with Subscriber(place.source, place.stream) as late:
            assert late.wait(0, 60)[0] == 2
    for call in (subscriber.poll, subscriber.wait):
        with pytest.raises(RefusedError, match="closed"):
            call()


def test_a_subscriber_outlasts_a_daemon_that_is_absent_hung_or_killed(tmp_path):
    daemon = Daemon(tmp_path)
    with Subscriber(daemon.reader, "w") as subscriber:
        assert subscriber.poll() is None
        with daemon:
            publish(daemon.ingest, "w", [0])
            assert wait_until(subscriber.poll)[0] == 0
            hang(daemon)
            assert subscriber.poll() is None
            assert subscriber.wait(0)[0] == 0
        assert subscriber.poll() is None
        publish(daemon.root, "w", range(1, 6), keep=1)
        with daemon:
            version, got = wait_until(subscriber.poll)
            assert version == number_in(got) == 5


def names_cause(subscriber, cause):
    with pytest.raises(tfstream.Timeout) as raised:
        subscriber.wait(5, 0.01)
    return cause in str(raised.value)


def test_a_subscriber_that_gets_nothing_says_why(daemon, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("tfstream.client.waiting.FIRST_NOTICE", 0.05)
    publish(daemon.ingest, "policy", range(2))
    for source, cause in [
        (daemon.reader, "There is no such stream. The streams there are policy"),
        (daemon.root, "There is no such stream. The streams there are policy"),
        (tmp_path / "nowhere", "There is no such stream: cannot list the root"),
    ]:
        with Subscriber(source, "polcy") as subscriber:
            wait_until(lambda logged=f"stream polcy at {source}. {cause}": logged in caplog.text)
            assert subscriber.poll() is None
            wait_until(functools.partial(names_cause, subscriber, cause))
    with Subscriber(daemon.reader, "policy") as subscriber:
        wait_until(lambda: names_cause(subscriber, "Its newest version so far is 1"))
        daemon.kill()
        wait_until(lambda: names_cause(subscriber, "There has been no answer for"))
    with Subscriber(daemon.reader, "policy") as subscriber:
        assert names_cause(subscriber, "There has been no answer")


def test_a_hung_root_holds_up_no_call_and_a_version_trimmed_in_mid_fetch_is_no_error(tmp_path, monkeypatch):
    reading, released = threading.Event(), threading.Event()
    read = RootSource._read

    def hanging(*arguments):
        reading.set()
        released.wait()
        return read(*arguments)

    monkeypatch.setattr(RootSource, "_read", hanging)
    publish(tmp_path, "w", [0])
    with Subscriber(tmp_path, "w") as subscriber:
        assert reading.wait(60) and subscriber.poll() is None
        Subscriber(tmp_path, "w").close()
        publish(tmp_path, "w", range(1, 4), keep=1)
        released.set()
        assert subscriber.wait(0, 60)[0] == 3


def test_a_busy_simulator_gets_whole_versions_that_are_trimmed_as_fast_as_they_come(place):
    program = """
        import sys, tfstream
        from tests.client.weights.versions import number_in
        subscriber = tfstream.Subscriber(*sys.argv[1:])
        versions = []
        while len(versions) < 5:
            sum(range(10_000))
            if update := subscriber.poll():
                assert update[0] == number_in(update[1])
                versions.append(update[0])
        print(versions == sorted(set(versions)))
    """
    with ThreadPoolExecutor() as pool, Publisher(place.daemon.ingest, place.stream, keep=1) as publisher:
        actor = pool.submit(run, program, place.source, place.stream)
        version = -1
        while not actor.done():
            version = publisher.publish(tree(version + 1))
            time.sleep(0.005)
        assert actor.result() == "True"


def test_damage_is_raised_until_a_good_version_comes(place):
    root = place.daemon.root
    publish(place.daemon.ingest, place.stream, [0], keep=1)
    wait_until(lambda: place.open().shards())
    damage(root, place.stream, 0)
    with Subscriber(place.source, place.stream) as subscriber:
        with pytest.raises(CorruptionError, match="version 0 is damaged"):
            subscriber.wait(0, 60)
        with pytest.raises(CorruptionError):
            subscriber.poll()
        publish(place.daemon.ingest, place.stream, [1], keep=1)
        wait_until(lambda: error_of(subscriber) is None)
        assert number_in(subscriber.wait(0, 60)[1]) == 1


def test_a_replaced_stream_is_raised(place):
    publish(place.daemon.ingest, place.stream, [0])
    with Subscriber(place.source, place.stream) as subscriber:
        subscriber.wait(0, 60)
        wait_until(lambda: place.open().shards())
        shutil.rmtree(place.daemon.root / place.stream)
        assert publish(place.daemon.ingest, place.stream, range(3)) == [0, 1, 2]
        assert isinstance(wait_until(lambda: error_of(subscriber)), StorageError)
        with pytest.raises(StorageError):
            subscriber.wait(0, 60)


def test_keys_are_used_and_a_missing_grant_is_raised(serve, tmp_path):
    keys = Keyring(tmp_path)
    daemon = serve(auth=keys.auth())
    publish(daemon.ingest, "sim-w", [0], keys=keys["sim"])
    with pytest.raises(RefusedError):
        publish(daemon.ingest, "sim-w", [1], keys=keys["trainer"])
    with Subscriber(daemon.reader, "sim-w", keys=keys["trainer"]) as subscriber:
        pickled = pickle.dumps(subscriber)
    with pickle.loads(pickled) as copy:
        assert copy.wait(0, 60)[0] == 0
    with Subscriber(daemon.reader, "sim-w", keys=keys["sim"]) as subscriber:
        assert isinstance(wait_until(lambda: error_of(subscriber)), RefusedError)


def test_a_child_of_fork_starts_afresh(place):
    def actor():
        assert wait_until(subscriber.poll)[0] == 0
        publish(place.daemon.ingest, place.stream, [1])
        assert subscriber.wait(1, 60)[0] == 1
        subscriber.close()

    publish(place.daemon.ingest, place.stream, [0])
    with Subscriber(place.source, place.stream) as subscriber:
        subscriber.wait(0, 60)
        child = multiprocessing.get_context("fork").Process(target=actor)
        child.start()
        child.join(120)
        assert child.exitcode == 0
        assert subscriber.wait(1, 60)[0] == 1


def test_the_thread_imports_nothing_that_a_fork_could_leave_half_done(place):
    publish(place.daemon.ingest, place.stream, [0])
    program = """
        import sys, threading
        from tfstream import Subscriber
        late = []
        def note(event, details):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                late.append(details[0])
        sys.addaudithook(note)
        Subscriber(*sys.argv[1:]).wait(0, 60)
        print(late)
    """
    assert run(program, place.source, place.stream) == "[]"


def test_ctrl_c_interrupts_a_wait_and_the_subscriber_goes_on(tmp_path):
    with Subscriber(tmp_path, "w") as subscriber:

        def interrupt():
            wait_until(lambda: subscriber._fetcher.awaited)
            os.kill(os.getpid(), signal.SIGINT)

        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            subscriber.wait()
        publish(tmp_path, "w", [0])
        assert subscriber.wait(0, 60)[0] == 0


def test_a_dropped_subscriber_ends_its_thread(tmp_path):
    before = set(threading.enumerate())
    subscribers = [Subscriber(source, "w") for source in (tmp_path, f"tcp://127.0.0.1:{free_port()}")]
    threads = set(threading.enumerate()) - before
    assert len(threads) >= len(subscribers)
    del subscribers
    wait_until(lambda: not any(thread.is_alive() for thread in threads if thread.name == "tfstream-subscriber"))


def test_the_examples_of_the_docs_work_with_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_page("docs/weights.md")["version"] == 3
