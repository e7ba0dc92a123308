"""What `send` promises, against a real daemon and against a root."""

import logging
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc

import numpy as np
import pytest

import tfstream
from tests.support import Daemon, free_port, wait_until
from tfstream import Field, Producer, SchemaError, limits


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as running:
        yield running


@pytest.fixture(params=["daemon", "root"])
def place(request, shared, tmp_path):
    """A target, the source that reads it, and a stream name that is still free."""
    if request.param == "daemon":
        return shared.ingest, shared.reader, tmp_path.name
    return tmp_path, tmp_path, "s"


def run(script, *arguments):
    command = [sys.executable, "-c", "import os, sys, tfstream, numpy as np\n" + textwrap.dedent(script)]
    return subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def stored(source, stream):
    return tfstream.open(source, stream).read()


def test_what_goes_in_comes_out_bit_for_bit(place):
    target, source, stream = place
    blobs = [bytes(16), b"ab\0\0", b"\0ab", b""]
    doubles = np.array([0.1, 1 + 2**-40, 1e300, 5e-324, np.nan, np.inf, -np.inf, -0.0])
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    views = [np.asfortranarray(grid[:, :3]), grid[:3, :4].T, grid[::-1, ::2], (grid[:, :3] + 1j).real]
    samples = [
        {
            "blob": blob,
            "doubles": doubles,
            "view": view,
            "shapes": (np.float32(1), np.ones(1, np.int16), np.empty((0, 3), np.uint8)),
            "cam/left": 1,
            "arm": {"q": 2, "name": "é\0"},
        }
        for blob, view in zip(blobs, views, strict=True)
    ]
    with Producer(target, stream) as producer:
        for sample in samples:
            producer.send(sample)
        producer.flush()
        producer.send_batch(stored(source, stream))
    batch = stored(source, stream)
    assert list(batch["blob"]) == blobs * 2
    assert batch["doubles"].tobytes() == doubles.tobytes() * 8
    np.testing.assert_array_equal(batch["view"], np.stack(views * 2), strict=True)
    assert [(c.shape, c.dtype.name) for c in batch["shapes"]] == [
        ((8,), "float32"),
        ((8, 1), "int16"),
        ((8, 0, 3), "uint8"),
    ]
    assert (batch["cam/left"][0], batch["arm"]["q"][0], batch["arm"]["name"][7]) == (1, 2, "é\0")


def test_a_wrong_sample_is_refused_in_its_own_send_and_the_others_are_stored(place):
    target, source, stream = place
    with Producer(target, stream) as producer:
        producer.send({"x": np.ones(3), "reward": 0})
        producer.send({"x": np.ones(3), "reward": 0})
        with pytest.raises(SchemaError, match=r"x: shape \(5,\) does not fit .*\(3,\)"):
            producer.send({"x": np.ones(5), "reward": 0})
        with pytest.raises(SchemaError, match=r"reward: 0\.5 does not fit int64.*Field\('float32'\)"):
            producer.send({"x": np.ones(3), "reward": 0.5})
        with pytest.raises(SchemaError, match=r"reward: 0\.5"):
            producer.send_batch({"x": np.ones((3, 3)), "reward": [1, 2, 0.5]})
        producer.send({"x": np.ones(3), "reward": -1})
    assert stored(source, stream)["reward"].tolist() == [0, 0, -1]
    assert (producer.stats.sent, producer.stats.confirmed, producer.stats.unconfirmed) == (3, 3, 0)


def test_a_wrong_first_sample_or_an_empty_batch_creates_no_stream(place):
    target, source, stream = place
    with Producer(target, stream, schema={"n": Field("uint8")}) as producer:
        for wrong in ({"n": 300}, {"n": 1, "arm/q": 1, "arm": {"q": 2}}, {"n": 1, "x": None}, [1], {}):
            with pytest.raises(SchemaError):
                producer.send(wrong)
        producer.send_batch({"n": []})
        producer.flush()
        assert stream not in tfstream.streams(source)
        producer.send({"n": 3})
    assert stored(source, stream)["n"].tolist() == [3]


def test_send_copies_so_a_simulator_may_reuse_its_buffers(place):
    target, source, stream = place
    small, large = np.zeros(3), np.zeros(100_000, np.uint8)
    with Producer(target, stream) as producer:
        for n in range(40):
            small[:], large[:] = n, n
            if n % 2:
                producer.send({"small": small, "large": large})
            else:
                producer.send_batch({"small": small[None], "large": large[None]})
    batch = stored(source, stream)
    assert batch["small"][:, -1].tolist() == batch["large"][:, -1].tolist() == list(range(40))


def test_the_last_samples_of_a_burst_arrive_with_no_flush(place):
    target, source, stream = place
    with Producer(target, stream) as producer:
        for burst in range(1, 4):
            for n in range(5):
                producer.send({"n": n})
            wait_until(lambda burst=burst: tfstream.open(source, stream).end == 5 * burst)


def test_a_lone_sample_leaves_in_its_own_call(place, monkeypatch):
    target, source, name = place
    monkeypatch.setattr("tfstream.client.producer.timer.SenderTimer._run", lambda self: setattr(self, "_idle", True))
    with Producer(target, name) as producer:
        calls = [lambda: producer.send({"t": 0}), lambda: producer.send_batch({"t": [0]})]
        for count, call in enumerate(2 * calls, 1):
            call()
            wait_until(lambda count=count: producer.stats.confirmed == count)
            time.sleep(0.01)
    assert len(tfstream.open(source, name)) == 4


def test_the_timer_does_not_spin_beside_a_busy_sender(shared, monkeypatch):
    looks, sender = [], threading.current_thread()

    def clock():
        if threading.current_thread() is not sender:
            looks.append(None)
        return time.monotonic()

    monkeypatch.setattr("tfstream.client.producer.timer.monotonic", clock)
    began = time.monotonic()
    with Producer(shared.ingest, "busy") as producer:
        for _ in range(3):
            for t in range(10_000):
                producer.send({"t": t})
            wait_until(lambda: not producer.stats.unconfirmed)
    assert 0 < len(looks) < 100 + 3000 * (time.monotonic() - began)


def test_threads_share_a_producer_and_each_keeps_its_order(place):
    target, source, stream = place
    with Producer(target, stream, buffer_bytes=4096) as producer:

        def work(who):
            for n in range(0, 1500, 3):
                producer.send({"who": who, "n": n})
                producer.send_batch({"who": [who, who], "n": [n + 1, n + 2]})
                if n % 300 == 0:
                    producer.flush()

        threads = [threading.Thread(target=work, args=(who,)) for who in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    batch = stored(source, stream)
    assert [batch["n"][batch["who"] == who].tolist() for who in range(4)] == [list(range(1500))] * 4


def test_producers_that_race_to_create_a_stream_agree_on_one_order_of_fields(place):
    target, source, stream = place

    def work(who):
        with Producer(target, stream) as producer:
            producer.send({"a": who, "b": -who} if who % 2 else {"b": -who, "a": who})

    threads = [threading.Thread(target=work, args=(who,)) for who in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    batch = stored(source, stream)
    assert (sorted(batch["a"].tolist()), (batch["a"] + batch["b"]).any()) == (list(range(8)), False)


def test_a_schema_gains_fields_while_old_and_new_producers_write(place):
    target, source, stream = place
    added = {"speed": Field("float32", (2,), default=1.5), "note": Field(str, default="none")}
    with Producer(target, stream) as old, Producer(target, stream, schema=added) as new:
        old.send({"n": 0})
        old.flush()
        new.send({"n": 1, "speed": [2, 3], "note": "fast"})
        new.send({"n": 2})
        new.flush()
        old.send_batch({"n": [3, 4]})
    batch = stored(source, stream)
    assert batch["speed"].tolist() == [[1.5, 1.5], [2, 3], *[[1.5, 1.5]] * 3]
    assert list(batch["note"]) == ["none", "fast", "none", "none", "none"]
    with pytest.raises(SchemaError, match=r"n is Field\('int64'\) in the stream, not Field\('int32'\).*x is new"):
        Producer(target, stream, schema={"n": Field("int32"), "x": Field("bool")}).send({"n": 1, "x": True})
    with pytest.raises(SchemaError, match="extra: not in the schema"):
        Producer(target, stream).send({"n": 1, "extra": 2})


def test_a_sample_over_the_limit_is_refused_and_leaves_no_trace(place):
    target, source, stream = place
    with Producer(target, stream) as producer:
        producer.send({"blob": b"small"})
        with pytest.raises(SchemaError, match=f"over the limit of {limits.SAMPLE_BYTES}"):
            producer.send({"blob": bytes(limits.SAMPLE_BYTES)})
        producer.send({"blob": b"after"})
    assert list(stored(source, stream)["blob"]) == [b"small", b"after"]


def test_a_closed_producer_says_so_and_a_pickled_one_is_a_new_one(place):
    target, source, stream = place
    with Producer(target, stream) as producer:
        producer.send({"n": 0})
    producer.close()
    for call in (lambda: producer.send({"n": 1}), lambda: producer.send_batch({"n": [1]}), producer.flush):
        with pytest.raises(tfstream.RefusedError, match="closed"):
            call()
    with pickle.loads(pickle.dumps(producer)) as copy:
        copy.send({"n": 2})
    assert stored(source, stream)["n"].tolist() == [0, 2]


def test_a_process_that_just_exits_has_flushed(place):
    target, source, stream = place
    child = run("p = tfstream.Producer(*sys.argv[1:])\nfor n in range(50): p.send({'n': n})", target, stream)
    assert child.communicate(timeout=60) == ("", "")
    assert stored(source, stream)["n"].tolist() == list(range(50))


def test_children_of_fork_send_their_own_samples_and_none_of_the_parents(shared):
    script = """
        import multiprocessing
        producer = tfstream.Producer(sys.argv[1], "forked")
        def work(who):
            for n in range(200):
                producer.send({"who": who, "n": n})
        work(0)
        children = [multiprocessing.get_context("fork").Process(target=work, args=(who,)) for who in (1, 2)]
        [child.start() for child in children]
        if not (pid := os.fork()):
            work(3)
            sys.stdout.flush()
            producer.close()
            os._exit(0)
        work(4)
        os.waitpid(pid, 0)
        [child.join() for child in children]
    """
    child = run(script, shared.ingest)
    assert child.wait(60) == 0, child.stderr.read()
    batch = stored(shared.reader, "forked")
    assert [batch["n"][batch["who"] == who].tolist() for who in range(5)] == [list(range(200))] * 5


def test_children_of_fork_are_separate_producers_although_the_parent_has_sent_nothing(shared):
    script = """
        import multiprocessing
        producer = tfstream.Producer(sys.argv[1], "unused")
        for who in range(3):
            child = multiprocessing.get_context("fork").Process(target=producer.send_batch, args=({"who": [who] * 5},))
            child.start()
            child.join()
    """
    assert run(script, shared.ingest).communicate(timeout=60) == ("", "")
    assert stored(shared.reader, "unused")["who"].tolist() == [0] * 5 + [1] * 5 + [2] * 5


def test_producers_that_are_dropped_unclosed_are_flushed_and_freed(place):
    target, source, stream = place
    script = """
        import gc, threading, time
        def held():
            return threading.active_count(), len(os.listdir("/proc/self/fd"))
        gc.disable()
        with tfstream.Producer(*sys.argv[1:]) as producer:
            producer.send({"n": -1})
        descriptors = held()[1]
        for n in range(100):
            tfstream.Producer(*sys.argv[1:]).send_batch({"n": [n] * 100})
        deadline = time.monotonic() + 60
        while held()[0] > 1 or held()[1] > descriptors:
            assert time.monotonic() < deadline, held()
            time.sleep(0.01)
        os._exit(0)
    """
    child = run(script, target, stream)
    assert (child.communicate(timeout=120)[1], child.returncode) == ("", 0)
    assert sorted(stored(source, stream)["n"]) == [-1, *np.arange(100).repeat(100)]


def huge(count, dtype=np.uint8):
    """An array that takes no memory until it is copied."""
    return np.broadcast_to(np.zeros((), dtype), count)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("schema", "sample"),
    [
        ({"x": Field("uint8", (None,))}, {"x": huge(3 << 29)}),
        ({"x": Field("float64", (None, None))}, {"x": huge((1 << 14, 1 << 14))}),
        ({"x": Field("uint8", (None, None))}, {"x": [huge(1 << 20)] * 2048}),
        ({"x": Field("float64", (None,), encoding="zlib")}, {"x": huge(1 << 28)}),
        ({"x": Field(bytes)}, {"x": memoryview(huge(3 << 29))}),
        ({key: Field("uint8", (None,)) for key in "abcd"}, dict.fromkeys("abcd", huge(300 << 20))),
        (None, {"x": huge(3 << 29)}),
    ],
)
def test_a_sample_far_over_the_limit_is_refused_before_it_is_copied(tmp_path, schema, sample, batched):
    if batched:
        sample = {key: value[None] if type(value) is np.ndarray else [value] for key, value in sample.items()}
    with Producer(tmp_path, "s", schema=schema) as producer:
        tracemalloc.start()
        try:
            with pytest.raises(SchemaError, match="over the limit"):
                (producer.send_batch if batched else producer.send)(sample)
            assert tracemalloc.get_traced_memory()[1] < 32 * limits.MIB
        finally:
            tracemalloc.stop()


def test_an_assignment_to_a_producer_is_refused_but_a_subclass_has_its_own_attributes(tmp_path):
    class Counting(Producer):
        pass

    with Producer(tmp_path, "s") as producer, Counting(tmp_path, "s") as counting:
        with pytest.raises(AttributeError, match="timeout cannot be set"):
            producer.timeout = 5
        counting.steps = 5
        assert counting.steps == 5


def test_a_second_process_cannot_write_the_same_root(tmp_path):
    with Producer(tmp_path, "s") as producer:
        producer.send({"n": 0})
        error = run("tfstream.Producer(sys.argv[1], 's').send({'n': 1})", tmp_path).communicate(timeout=60)[1]
        assert "StorageError" in error and "in use by another writer (process" in error
    with Producer(tmp_path, "s") as producer:
        producer.send({"n": 2})
    assert stored(tmp_path, "s")["n"].tolist() == [0, 2]


def test_fifty_samples_to_a_slow_daemon_over_ipc_are_stored_once_or_counted(serve, tmp_path_factory):
    daemon = serve(ingest=f"ipc://{tmp_path_factory.mktemp('i')}/in")
    script = """
        producer = tfstream.Producer(sys.argv[1], sys.argv[2], timeout=float(sys.argv[3]))
        producer.send({"n": 0})
        producer.flush(60)
        os.kill(int(sys.argv[4]), 19)
        for n in range(1, 51):
            producer.send({"n": n})
        print("exiting", flush=True)
    """
    patient = run(script, daemon.ingest, "patient", 60, daemon.process.pid)
    assert patient.stdout.readline() == "exiting\n"
    daemon.process.send_signal(signal.SIGCONT)
    assert patient.wait(60) == 0
    assert stored(daemon.reader, "patient")["n"].tolist() == list(range(51))
    hasty = run(script, daemon.ingest, "hasty", 3, daemon.process.pid)
    assert "50 samples unconfirmed" in hasty.communicate(timeout=60)[1]
    assert hasty.returncode == 120


def test_a_restart_loses_and_repeats_nothing(daemon):
    with Producer(daemon.ingest, "s") as producer:
        for n in range(9000):
            producer.send({"n": n})
            if n == 3000:
                daemon.kill()
                daemon.start()
            if n == 6000:
                assert daemon.stop() == 0
                daemon.start(wait=False)
    assert stored(daemon.reader, "s")["n"].tolist() == list(range(9000))


def test_a_full_buffer_blocks_until_the_timeout_or_drops_the_newest(daemon):
    row = np.zeros(1000, np.uint8)
    blocking = Producer(daemon.ingest, "block", buffer_bytes=10_000, timeout=3)
    dropping = Producer(daemon.ingest, "drop", buffer_bytes=10_000, when_full="drop")
    for producer in (blocking, dropping):
        producer.send({"n": 0, "row": row})
        producer.flush(60)
    daemon.process.send_signal(signal.SIGSTOP)
    for n in range(1, 100):
        dropping.send({"n": n, "row": row})
    dropping.send_batch({"n": np.arange(100, 200), "row": np.zeros((100, 1000), np.uint8)})
    assert (dropping.stats.sent, dropping.stats.dropped) == (10, 190)
    assert dropping.stats.buffered_bytes <= 10_000
    with pytest.raises(TimeoutError, match="9 samples unconfirmed by the daemon"):
        for n in range(1, 100):
            blocking.send({"n": n, "row": row})
    daemon.process.send_signal(signal.SIGCONT)
    for producer in (blocking, dropping):
        producer.flush(60)
        producer.send({"n": 500, "row": row})
        producer.flush(60)
        producer.close()
    assert (
        stored(daemon.reader, "drop")["n"].tolist() == stored(daemon.reader, "block")["n"].tolist() == [*range(10), 500]
    )
    assert daemon.metric("tfstream_dropped_samples_total", stream="drop") == 190


def test_close_says_how_many_samples_are_unconfirmed(daemon):
    producer = Producer(daemon.ingest, "s", timeout=3)
    producer.send({"n": 0})
    producer.flush(60)
    daemon.kill()
    producer.send_batch({"n": np.arange(7)})
    with pytest.raises(tfstream.Timeout, match="7 samples unconfirmed"):
        producer.close()


def test_with_no_daemon_the_wait_is_logged_and_the_error_names_the_cure(caplog, monkeypatch):
    monkeypatch.setattr("tfstream.client.waiting.FIRST_NOTICE", 0.0)
    address = f"tcp://127.0.0.1:{free_port()}"
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(tfstream.Timeout, match=f"{address}.*tfstream serve"),
        Producer(address, "s", timeout=1) as producer,
    ):
        producer.send({"n": 0})
    assert f"for an answer from the daemon at {address}" in caplog.text


def test_ctrl_c_interrupts_a_wait():
    child = run("tfstream.Producer(sys.argv[1], 's', timeout=None).send({'n': 1})", f"tcp://127.0.0.1:{free_port()}")
    assert "waiting" in child.stderr.readline()
    child.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in child.communicate(timeout=60)[1]


def test_the_wrong_socket_names_the_right_one(shared):
    with pytest.raises(tfstream.RefusedError, match=f"reader socket. Write to {shared.ingest}"):
        Producer(shared.reader, "s").send({"n": 0})
    with pytest.raises(tfstream.RefusedError, match=f"ingest socket. Read from {shared.reader}"):
        tfstream.open(shared.ingest, "s")


@pytest.mark.parametrize("name", ["", ".", "..", "../up", "a/b", "/abs", ".lock", "a\0", "a\n", "é", "x" * 129, 7])
def test_a_name_cannot_leave_the_root(tmp_path, name):
    with pytest.raises(tfstream.RefusedError, match="not a valid stream name"):
        Producer(tmp_path / "root", name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target", ["127.0.0.1:7450", "localhost:7450", "tcp://localhost", "tcp:/x:1", "s3://b/p", ""])
def test_a_mistyped_address_does_not_become_a_folder(target):
    with pytest.raises(tfstream.RefusedError, match="address"):
        Producer(target, "s")


def test_a_root_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tfstream.StorageError, match=r"cannot open .*file"):
        Producer(tmp_path / "file" / "root", "s").send({"n": 0})
