"""Processes that send large samples and then end, each in its own way. `test_endings.py` runs this as a script."""

import concurrent.futures
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

from tfstream import Producer

FRAME = np.zeros((84, 84, 4), np.uint8)
BURST = 100
AT_ONCE = 4


def open_producer(cell):
    return Producer(cell["target"], cell["stream"], spool=cell["spool"])


def fail(*_):
    raise ZeroDivisionError


def signal_at_call(count, number):
    """Raises a real signal as the product enters its `count`-th function from now on."""
    calls = itertools.count(1)

    def watch(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("tfstream.") and next(calls) == count:
            sys.setprofile(None)
            signal.raise_signal(number)

    sys.setprofile(watch)


def work(cell):
    """Notes in a file how many samples `send` has taken, since it may have no chance to say so later."""
    global producer
    note = os.open(cell["note"], os.O_WRONLY | os.O_CREAT)
    ending, phase = cell["ending"], cell["phase"]
    number = getattr(signal, ending, signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, fail if ending == "exception" else lambda *_: sys.exit())
    producer = open_producer(cell)
    producer.send_batch({"t": np.arange(BURST), "frame": np.broadcast_to(FRAME, (BURST, *FRAME.shape))})
    for t in itertools.count(BURST):
        os.pwrite(note, b"%9d" % t, 0)
        if t == BURST + 5 and ending == "return":
            return
        if t == BURST + 5:
            signal_at_call(cell["call"], number)
        if t >= BURST + 5 and phase != "send":
            getattr(producer, phase)()
            signal.raise_signal(number)  # the call was over sooner
        producer.send({"t": t, "frame": FRAME})


def run_cells(kind, cells):
    """Returns their exit statuses."""
    running, statuses = [], []
    for index, cell in enumerate(cells):
        if kind == "main":
            running.append(subprocess.Popen([sys.executable, __file__, "work", json.dumps(cell)]))
        else:
            running.append(multiprocessing.get_context(kind).Process(target=work, args=(cell,)))
            running[-1].start()
        while len(running) >= (1 if index == len(cells) - 1 else AT_ONCE):
            process = running.pop(0)
            statuses.append(process.wait() if kind == "main" else process.join() or process.exitcode)
    return statuses


def start_worker(cell):
    global producer
    producer = open_producer(cell)


def task(first, given=None):
    for t in range(first, first + BURST // 2):
        (given or producer).send({"t": t, "frame": FRAME})


def run_pools(kind, cells):
    context = multiprocessing.get_context(kind)
    for cell in cells:
        pickled = open_producer(cell) if cell["ending"] == "pickled" else None
        arguments = [(first, pickled) for first in range(0, 2 * BURST, BURST // 2)]
        workers = 2 if cell["place"] == "daemon" else 1  # a root and a spool have one writing process
        start = () if pickled else (start_worker, (cell,))
        if cell["ending"] == "executor":
            with concurrent.futures.ProcessPoolExecutor(workers, context, *start) as executor:
                list(executor.map(task, *zip(*arguments, strict=True)))
        else:
            with context.Pool(workers, *start) as pool:
                pool.starmap(task, arguments, 1)
        Path(cell["note"]).write_text(str(2 * BURST))
    return []


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["tfstream.client.producer.producer"])
    if sys.argv[1] == "work":
        work(json.loads(sys.argv[2]))
    else:
        print(json.dumps({"cells": run_cells, "pools": run_pools}[sys.argv[1]](sys.argv[2], json.load(sys.stdin))))
