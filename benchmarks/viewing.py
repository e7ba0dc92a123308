"""What a live view costs ingest: `python -m benchmarks.viewing [--json]`.

One producer sends as fast as it can. `tfstream view --follow --web` reads from the daemon, and is stopped for every
other turn. A client takes each update at once, as a fast browser on another machine would.
"""

from __future__ import annotations

import itertools
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import tfstream
from benchmarks import camera, workloads
from benchmarks.command_line import parser_for, show, table
from benchmarks.turns import calls_per_second
from tests.support import COMMAND, Daemon

TURNS = 8
SECONDS = 0.7

_BROWSER = """
import sys, urllib.request
last = 0
while True:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{sys.argv[1]}after/{last}") as answer:
        answer.read()
        last = answer.headers["Piece"]
    print(last, flush=True)
"""


def sender(workload: str, address: str) -> tuple[tfstream.Producer, Callable[[], Any], int]:
    """A producer, a call that sends with it, and the samples of one call."""
    if workload == "step":
        producer = tfstream.Producer(address, "s")
        columns = workloads.columns("step", 4096)
        return producer, lambda: producer.send_batch(columns), 4096
    frames = camera.frames()
    field = tfstream.Field("uint8", camera.SHAPE, encoding=workload.split()[1])
    producer = tfstream.Producer(address, "s", schema=dict.fromkeys(frames, field))
    counter = itertools.count()

    def send() -> None:
        episode, step = divmod(next(counter), camera.FRAMES)
        sample = {name: video[step] for name, video in frames.items()}
        producer.send({**sample, "episode_id": episode, "step": step, "is_last": step == camera.FRAMES - 1})

    return producer, send, 1


def compare(workload: str, folder: Path) -> dict[str, object]:
    rates: dict[bool, list[float]] = {False: [], True: []}
    with Daemon(folder, retention={"max_bytes": "1GiB"}) as daemon:
        producer, send, count = sender(workload, daemon.ingest)
        command = [*COMMAND, "view", daemon.reader, "s", "--follow", "--web", "--listen", "0"]
        view = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        url = view.stdout.readline().split()[1]
        browser = subprocess.Popen([sys.executable, "-c", _BROWSER, url], stdout=subprocess.PIPE, text=True)
        try:
            calls_per_second(send, 1)
            producer.flush()
            browser.stdout.readline()
            cpu = -sum(psutil.Process(view.pid).cpu_times()[:2])
            for turn in range(2 * TURNS):
                watched = turn % 4 in (1, 2)
                view.send_signal(signal.SIGCONT if watched else signal.SIGSTOP)
                began = time.perf_counter()
                calls = calls_per_second(send, SECONDS) * (time.perf_counter() - began)
                producer.flush()
                rates[watched].append(calls * count / (time.perf_counter() - began))
            assert view.poll() is None, "the view has failed"
            cpu += sum(psutil.Process(view.pid).cpu_times()[:2])
        finally:
            browser.kill()
            view.kill()
            view.communicate()
            producer.close()
        updates = len(set(browser.communicate()[0].split()))
    alone, viewed = (statistics.median(rates[watched]) for watched in (False, True))
    return {
        "workload": workload,
        "alone_per_s": round(alone),
        "viewed_per_s": round(viewed),
        "ratio": round(viewed / alone, 2),
        "updates_per_s": round(updates / (1 + TURNS * SECONDS), 1),
        "ms_per_update": round(1000 * cpu / updates, 1),  # of the view's CPU
    }


def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    rows = []
    for workload in ("step", "camera raw", "camera h264"):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(compare(workload, Path(folder)))
    show(arguments, rows, table(rows))


if __name__ == "__main__":
    main()
