"""However a process ends, every `send` that returned is stored, or the exit status says that it was not."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

import tfstream
from tests.support import Daemon, free_port
from tfstream.cli import main

METHODS = ["fork", "spawn", "forkserver"]
PLACES = ["daemon", "root", "spool"]
LOSS = 120


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon")) as running:
        yield running


def stored(source, stream="s"):
    return [t for batch in tfstream.Reader(source, stream, fields=["t"], follow=False) for t in batch["t"].tolist()]


def make_cell(shared, folder, place, ending, phase=""):
    name = f"{folder.name[-12:]}-{place}-{ending}-{phase}"
    return {
        "place": place,
        "ending": ending,
        "phase": phase,
        "stream": name,
        "target": str(folder / "root") if place == "root" else shared.ingest,
        "source": str(folder / "root" if place == "root" else shared.root),
        "spool": str(folder / name) if place == "spool" else None,
        "note": str(folder / f"{name}.sent"),
        "call": random.Random(name).randrange(2, 40),
    }


def drive(job, kind, cells):
    """Returns the cells' exit statuses, and for each cell that has lost or repeated samples, what it has stored."""
    command = [sys.executable, Path(__file__).with_name("endings.py"), job, kind]
    result = subprocess.run(command, input=json.dumps(cells), capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    wrong = {}
    for cell in cells:
        if cell["spool"]:
            tfstream.Producer(cell["target"], cell["stream"], spool=cell["spool"]).close()
        numbers, sent = stored(cell["source"], cell["stream"]), int(Path(cell["note"]).read_text())
        if len(numbers) < sent or (sorted(numbers) if job == "pools" else numbers) != list(range(len(numbers))):
            wrong[cell["stream"]] = f"{len(numbers)} of {sent}"
    return json.loads(result.stdout), wrong


@pytest.mark.parametrize("kind", ["main", *METHODS])
def test_every_ending_of_every_process_stores_all(shared, tmp_path_factory, kind):
    statuses = {"return": 0, "exit": 0, "exception": 1, "SIGTERM": -signal.SIGTERM, "SIGHUP": -signal.SIGHUP}
    statuses["SIGINT"] = 1
    folder = tmp_path_factory.mktemp(kind)
    cells = [
        make_cell(shared, folder, place, ending, phase)
        for place, ending, phase in itertools.product(PLACES, statuses, ["send", "flush", "close"])
        if ending != "return" or phase == "send"
    ]
    found, wrong = drive("cells", kind, cells)
    # After a KeyboardInterrupt, Python ends a main process with SIGINT, unless any thread has run `exec` meanwhile.
    found = [1 if status == -signal.SIGINT else status for status in found]
    assert (found, wrong) == ([statuses[cell["ending"]] for cell in cells], {})


@pytest.mark.parametrize("method", METHODS)
def test_pools_and_executors_lose_nothing(shared, tmp_path_factory, method):
    folder = tmp_path_factory.mktemp(f"p{method}")
    cells = [make_cell(shared, folder, *pair) for pair in itertools.product(PLACES, ["pool", "executor"])]
    cells += [make_cell(shared, folder, place, "pickled") for place in ("daemon", "root")]
    assert drive("pools", method, cells)[1] == {}


_PRELUDE = """\
import atexit, multiprocessing, os, signal, sys, threading, time
import numpy as np
import tfstream
TARGET, STREAM = sys.argv[1:3]

def burst(producer, first=0):
    producer.send_batch({"t": first + np.arange(300), "frame": np.zeros((300, 28_000), np.uint8)})

def one(t):
    return {"t": t, "frame": np.zeros(28_000, np.uint8)}

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""
BURST = list(range(300))


@pytest.fixture
def start(shared, tmp_path):
    """Starts a script, and kills it and its children after the test. `start.stored()` reads its stream."""
    processes = []

    def run(script, *arguments, target=shared.ingest):
        path = tmp_path / "script.py"
        path.write_text(_PRELUDE + textwrap.dedent(script))
        command = [sys.executable, path, target, tmp_path.name, *map(str, arguments)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen(command, text=True, cwd=tmp_path, start_new_session=True, **pipes))
        return processes[-1]

    run.stored = lambda source=shared.root: stored(source, tmp_path.name)
    yield run
    for process in processes:
        with process, contextlib.suppress(ProcessLookupError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def outcome(process):
    out, errors = process.communicate(timeout=100)
    return process.returncode, out, errors


@pytest.mark.parametrize("method", METHODS)
def test_a_producer_that_a_child_makes_while_it_imports_is_flushed(start, method):
    script = """
        if __name__ != "__main__" or sys.argv[3] == "fork":
            producer = tfstream.Producer(TARGET, STREAM)
            producer.send_batch({"t": [-1], "frame": np.zeros((1, 28_000), np.uint8)})
            producer.flush()
        def work():
            burst(producer)
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload([])
            multiprocessing.get_context(sys.argv[3]).Process(target=work).start()
    """
    assert outcome(start(script, method)) == (0, "", "")
    assert start.stored() == [-1, *BURST]


@pytest.mark.parametrize("method", METHODS)
def test_a_childs_thread_may_make_its_producer_after_the_target_has_returned(start, method):
    script = """
        def late():
            global producer
            threading.main_thread().join()
            burst(producer := tfstream.Producer(TARGET, STREAM))
        def work():
            threading.Thread(target=late).start()
        if __name__ == "__main__":
            child = multiprocessing.get_context(sys.argv[3]).Process(target=work)
            child.start()
            child.join()
    """
    assert outcome(start(script, method)) == (0, "", "")
    assert start.stored() == BURST


def test_a_spool_that_is_left_open_is_delivered_at_exit(start):
    assert outcome(start("burst(producer := tfstream.Producer(TARGET, STREAM, spool='spool'))")) == (0, "", "")
    assert start.stored() == BURST


def test_samples_that_are_safe_in_a_spool_are_no_loss(start, tmp_path):
    script = """
        producer = tfstream.Producer(TARGET, STREAM, spool="spool", timeout=4)
        producer.send(one(0))
    """
    status, _, errors = outcome(start(script, target=f"tcp://127.0.0.1:{free_port()}"))
    assert (status, start.stored(tmp_path / "spool")) == (0, [0]) and "safe in the spool" in errors


@pytest.mark.parametrize("place", ["daemon", "root"])
def test_exit_hooks_may_send_whenever_they_were_registered(start, shared, tmp_path, place):
    script = """
        atexit.register(lambda: burst(producer, 600))
        producer = tfstream.Producer(TARGET, STREAM)
        burst(producer)
        atexit.register(burst, producer, 300)
    """
    root = shared.root if place == "daemon" else tmp_path / "root"
    assert outcome(start(script, target=shared.ingest if place == "daemon" else root)) == (0, "", "")
    assert start.stored(root) == list(range(900))
    assert not list(tmp_path.glob("root/*/*.open"))


@pytest.mark.parametrize("how", ["main", "dropped", "hook", *METHODS])
def test_a_loss_reaches_the_exit_status_and_skips_no_cleanup(start, tmp_path, how):
    script = """
        def work(how):
            global producer, file
            producer = tfstream.Producer(TARGET, STREAM)
            producer.send(one(0))
            producer.flush()
            say("finish the stream")
            while not os.path.exists("finished"):
                time.sleep(0.01)
            try:
                burst(producer)
            except tfstream.RefusedError:
                pass
            print("buffered")
            if how == "dropped":
                del producer
                while any(thread.name.startswith("tfstream") for thread in threading.enumerate()):
                    time.sleep(0.01)
            elif how == "hook":
                atexit.register(producer.close)
            file = open("unclosed", "w")
            file.write("kept")
        if __name__ == "__main__":
            atexit.register(print, "hook")
            if sys.argv[3] in multiprocessing.get_all_start_methods():
                child = multiprocessing.get_context(sys.argv[3]).Process(target=work, args=("",))
                child.start()
                child.join()
                sys.exit(child.exitcode)
            work(sys.argv[3])
    """
    process = start(script, how)
    assert process.stdout.readline() == "finish the stream\n"
    assert CliRunner().invoke(main, ["finish", *process.args[2:4]]).exit_code == 0
    (tmp_path / "finished").touch()
    status, out, errors = outcome(process)
    assert (status, out) == (LOSS, "buffered\nhook\n") and "300 samples" in errors
    assert how in ("fork", "forkserver") or (tmp_path / "unclosed").read_text() == "kept"


@pytest.mark.parametrize("ending", ["return", "SIGTERM"])
def test_no_send_of_another_thread_returns_after_the_last_flush(start, ending):
    script = """
        producer = tfstream.Producer(TARGET, STREAM)
        def work(who):
            note = os.open(f"sent{who}", os.O_WRONLY | os.O_CREAT)
            for t in range(who, 10**7, 3):
                producer.send_batch({"t": [t]}) if who else producer.send({"t": t})
                os.pwrite(note, b"%9d" % t, 0)
                if t == who + 300:
                    started.release()
        started = threading.Semaphore(0)
        for who in range(3):
            threading.Thread(target=work, args=(who,), daemon=True).start()
        for who in range(3):
            started.acquire()
        if sys.argv[3] == "SIGTERM":
            signal.raise_signal(signal.SIGTERM)
    """
    process = start(script, ending)
    assert outcome(process) == (0 if ending == "return" else -signal.SIGTERM, "", "")
    numbers = set(start.stored())
    for who in range(3):
        assert set(range(who, int(process.args[1].with_name(f"sent{who}").read_text()) + 1, 3)) <= numbers


def test_a_main_thread_that_is_stuck_in_c_does_not_hold_up_sigterm(start):
    script = """
        import ctypes
        tfstream.Producer(TARGET, STREAM).close()
        producer = tfstream.Producer(TARGET, STREAM)
        def work():
            while open(f"/proc/self/task/{os.getpid()}/stat").read().split()[2] != "S" or not mutex.raw.strip(b"\\0"):
                time.sleep(0.01)
            burst(producer)
            os.kill(os.getpid(), signal.SIGTERM)
        mutex = ctypes.create_string_buffer(64)
        threading.Thread(target=work).start()
        list(map(ctypes.CDLL(None).pthread_mutex_lock, [mutex, mutex]))
    """
    assert outcome(start(script)) == (-signal.SIGTERM, "", "")
    assert start.stored() == BURST


_STALLED = """
    from tfstream.client.producer import signals
    signals.FLUSH_SECONDS = float(sys.argv[3])
    producer = tfstream.Producer(TARGET, STREAM)
    producer.send(one(-1))
    producer.flush()
    say("stop the daemon")
    input()
    burst(producer)
    tfstream.client.waiting.FIRST_NOTICE = 0.3
    signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.parametrize("end", ["the bound", "a second signal"])
def test_the_flush_after_a_signal_cannot_hang_the_process(start, daemon, end):
    process = start(_STALLED, 0.5 if end == "the bound" else 1000, target=daemon.ingest)
    process.stdout.readline()
    daemon.process.send_signal(signal.SIGSTOP)
    print(file=process.stdin, flush=True)
    assert "300 samples unconfirmed" in process.stderr.readline()
    if end == "a second signal":
        process.terminate()
    assert process.wait(100) == -signal.SIGTERM


def test_handlers_are_taken_only_where_there_are_none_and_are_given_back(start):
    script = """
        def handlers():
            return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with tfstream.Producer(TARGET, STREAM) as producer:
            tfstream.Producer(TARGET, STREAM).close()
            assert callable(handlers()[0]) and handlers()[1] == signal.SIG_IGN
            signal.raise_signal(signal.SIGHUP)
        assert handlers() == (signal.SIG_DFL, signal.SIG_IGN) and signal.set_wakeup_fd(-1) == -1
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, print)
        with tfstream.Producer(TARGET, STREAM):
            signal.signal(signal.SIGHUP, repr)
            assert handlers() == (print, repr)
        assert handlers() == (print, repr)
    """
    assert outcome(start(script)) == (0, "", "")


def test_a_handler_that_calls_ours_gets_a_flush_and_the_producer_goes_on(start, shared):
    script = """
        sys.path.append(sys.argv[4])
        from endings import signal_at_call
        def chained(number, frame):
            found(number, frame)
            assert tfstream.open(sys.argv[3], STREAM).end >= first
            signal.signal(number, found)
        producer = tfstream.Producer(TARGET, STREAM)
        burst(producer)
        for first in range(300, 3000, 300):
            found = signal.signal(signal.SIGTERM, chained)
            signal_at_call(first // 60, signal.SIGTERM)
            burst(producer, first)
            while signal.getsignal(signal.SIGTERM) is chained:
                producer.stats
        producer.flush()
        time.sleep(0.3)  # long enough to be killed by mistake
        say("alive")
        signal.raise_signal(signal.SIGTERM)
    """
    assert outcome(start(script, shared.root, Path(__file__).parent)) == (-signal.SIGTERM, "alive\n", "")
    assert start.stored() == list(range(3000))


@pytest.mark.parametrize("first", ["loop", "producer"])
def test_asyncio_keeps_its_signal_handlers(start, first):
    script = """
        import asyncio
        async def main():
            stopped = asyncio.Event()
            producer = tfstream.Producer(TARGET, STREAM) if sys.argv[3] == "producer" else None
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
            with producer or tfstream.Producer(TARGET, STREAM) as producer:
                burst(producer)
                signal.raise_signal(signal.SIGTERM)
                await stopped.wait()
            stopped.clear()
            signal.raise_signal(signal.SIGTERM)
            await stopped.wait()
        asyncio.run(main())
    """
    assert outcome(start(script, first)) == (0, "", "")
    assert start.stored() == BURST


def test_a_forked_child_with_no_producer_dies_at_once_and_alone(start):
    script = """
        producer = tfstream.Producer(TARGET, STREAM)
        producer.send(one(-1))
        for wait in 10 * [0] + [0.2]:
            child = multiprocessing.get_context("fork").Process(target=sum, args=(range(10**12),))
            child.start()
            time.sleep(wait)
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        burst(producer)
    """
    assert outcome(start(script))[0] == 0
    assert start.stored() == [-1, *BURST]


def test_the_persistent_workers_of_a_torch_loader_are_flushed_and_end_quietly(start, tmp_path):
    script = """
        import torch
        def roll(producer, started):
            note = os.open("sent", os.O_WRONLY | os.O_CREAT)
            for t in range(10**7):
                producer.send({"t": t})
                os.pwrite(note, b"%9d" % (t + 1), 0)
                started.set()
        class Rollouts(torch.utils.data.IterableDataset):
            def __iter__(self):
                started = threading.Event()
                threading.Thread(target=roll, args=(tfstream.Producer(TARGET, STREAM), started), daemon=True).start()
                yield started.wait()
        loader = torch.utils.data.DataLoader(Rollouts(), num_workers=1, persistent_workers=True)
        list(loader)
    """
    assert outcome(start(script)) == (0, "", "")
    assert len(start.stored()) >= int((tmp_path / "sent").read_text())


@pytest.mark.parametrize("how", ["thread", "default put back"])
def test_sigterm_flushes_where_the_main_thread_had_no_chance_to_take_it_over(daemon, how):
    """The main thread does nothing but wait for the other. The daemon is stopped until the signal has come."""
    program = f"""
        import os, signal, threading, time, numpy as np, tfstream
        make = lambda: tfstream.Producer({daemon.ingest!r}, "s")
        producer = None
        if {how!r} != "thread":
            producer = make()
            producer.send({{"t": 0, "x": np.zeros(30_000, np.uint8)}})
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

        def simulate():
            time.sleep(0.2)
            own = producer or make()
            if not producer:
                own.send({{"t": 0, "x": np.zeros(30_000, np.uint8)}})
            for _ in range(1000):
                if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                    time.sleep(0.01)
            os.kill({daemon.process.pid}, signal.SIGSTOP)
            for t in range(1, 1000):
                own.send({{"t": t, "x": np.zeros(30_000, np.uint8)}})
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill({daemon.process.pid}, signal.SIGCONT)
            time.sleep(60)

        thread = threading.Thread(target=simulate)
        thread.start()
        thread.join()
    """
    status = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], timeout=120).returncode
    daemon.process.send_signal(signal.SIGCONT)
    assert status == -signal.SIGTERM
    assert stored(daemon.reader) == list(range(1000))
