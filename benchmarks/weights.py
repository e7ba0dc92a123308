"""From `publish` to a subscriber, and an idle `poll`: `python -m benchmarks.weights [--json]`.

A version goes from this process through a daemon to a subscriber in a third process. The floor is one synced write of
as many bytes to a new file, plus one bare ZeroMQ send of them to that third process. The three take turns, at a
learner's pace. An idle `poll` is compared with a step of Gymnasium's CartPole.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import zmq

import tfstream
from benchmarks.command_line import parser_for, show
from tests.support import Daemon

CASES = {"1 MB": (10**6, 21), "100 MB": (10**8, 7)}  # bytes and turns
LEAVES = 20
REST = 0.2  # seconds before each measurement
TARGET = 2.0


def actor(reader: str, name: str, bare_address: str, pipe: Connection) -> None:
    """Waits for each version or bare message that it is told of, and answers with the time at which it had it."""
    with tfstream.Subscriber(reader, name) as subscriber, zmq.Context() as context, context.socket(zmq.PULL) as bare:
        bare.connect(bare_address)
        while (version := pipe.recv()) != "stop":
            got = bare.recv(copy=False) if version == "bare" else subscriber.wait(version, 60)[1]
            arrived = time.monotonic()
            assert version == "bare" or all(leaf[0] == leaf[-1] == version for leaf in got.values())
            pipe.send(arrived)
            del got


def synced_write(path: Path, data: Any) -> float:
    began = time.monotonic()
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fdatasync(file.fileno())
    seconds = time.monotonic() - began
    path.unlink()
    return seconds


def latency(daemon: Daemon, size: int, turns: int) -> dict[str, Any]:
    name = f"weights{size}"
    data = np.empty((LEAVES, size // 4 // LEAVES), np.float32)
    tree = {f"layer{index}.weight": leaf for index, leaf in enumerate(data)}
    spawning = multiprocessing.get_context("spawn")
    pipe, actors_pipe = spawning.Pipe()
    timings = []
    with (
        tfstream.Publisher(daemon.ingest, name) as publisher,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as bare,
    ):
        address = f"tcp://127.0.0.1:{bare.bind_to_random_port('tcp://127.0.0.1')}"
        child = spawning.Process(target=actor, args=(daemon.reader, name, address, actors_pipe), daemon=True)
        child.start()
        actors_pipe.close()

        def delivery(what: Any, send: Any) -> float:
            pipe.send(what)
            time.sleep(REST)
            began = time.monotonic()
            send()
            return pipe.recv() - began

        for version in range(1 + turns):
            data[...] = version
            ours = delivery(version, lambda: publisher.publish(tree))
            send = delivery("bare", lambda: bare.send(data, copy=False))
            time.sleep(REST)
            timings.append((ours, synced_write(daemon.folder / "bare", data), send))
        pipe.send("stop")
        child.join()
    ours, write, send = (
        1000 * statistics.median(each) for each in zip(*timings[1:], strict=True)
    )  # the first warms up
    figures = {
        "tfstream_ms": ours,
        "write_ms": write,
        "send_ms": send,
        "ratio": ours / (write + send),
        "target": TARGET,
    }
    return {key: round(value, 2) for key, value in figures.items()}


def idle_poll(daemon: Daemon) -> dict[str, Any]:
    import gymnasium

    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)

    def step() -> None:
        if any(env.step(0)[2:4]):
            env.reset()

    def microseconds(call: Any, count: int = 10_000) -> float:
        began = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - began) / count * 1e6

    with (
        tfstream.Publisher(daemon.ingest, "idle") as publisher,
        tfstream.Subscriber(daemon.reader, "idle") as subscriber,
    ):
        subscriber.wait(publisher.publish({"w": np.zeros(4)}), 60)
        turns = [(microseconds(subscriber.poll), microseconds(step)) for _ in range(5)]
    poll, cartpole = map(statistics.median, zip(*turns, strict=True))
    return {
        "poll_us": round(poll, 2),
        "cartpole_us": round(cartpole, 2),
        "ratio": round(poll / cartpole, 3),
        "target": 1,
    }


def main() -> None:
    parser = parser_for(__doc__, folder=True)
    parser.add_argument("--case", action="append", choices=CASES, help="run only this size; may be repeated")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, Daemon(folder) as daemon:
        results = {case: latency(daemon, *CASES[case]) for case in arguments.case or CASES}
        results["idle poll"] = idle_poll(daemon)
    show(arguments, results, _lines(results))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    for case, row in results.items():
        yield " ".join([f"{case:10}", *(f"{key} {value:<8}" for key, value in row.items())])


if __name__ == "__main__":
    main()
