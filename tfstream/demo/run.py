"""Starts the demo's processes, and trains on what they record. The work is counted in samples, not in seconds."""

from __future__ import annotations

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfstream.client.reader.reader import Reader
from tfstream.client.stream import Stream, streams
from tfstream.client.waiting import Wait
from tfstream.demo import simulator
from tfstream.demo.child_process import ChildProcess
from tfstream.demo.model import Dynamics, Transitions
from tfstream.demo.simulator import STREAM
from tfstream.errors import Timeout
from tfstream.schema.batch import Batch

SIMULATORS = 2
_REPORTS = 10
_SHARDS = 6
_SAMPLE_BYTES = 230
_BATCH = 1024
_UPDATES = 16  # for each batch


@dataclass(frozen=True)
class TrainingProgress:
    seconds: float
    samples: int
    shards: int  # sealed in this run
    error: float  # on episodes that the model never trains on


class DemoRun(ExitStack):
    """One run of the demo. Leaving its `with` block stops every process."""

    def __init__(self, root: Path, episodes: int) -> None:
        super().__init__()
        self._root = root
        self._episodes = episodes
        self._samples = SIMULATORS * episodes * (simulator.STEPS + 1)
        self._children: list[ChildProcess] = []
        self.ingest, self.reader, self.metrics = _free_addresses(3)

    def serve(self) -> None:
        """Starts the daemon, and waits for it."""
        flags = [f"--root={self._root}", f"--ingest={self.ingest}", f"--reader={self.reader}"]
        flags += [f"--metrics={self.metrics}", f"--shard-bytes={max(self._samples * _SAMPLE_BYTES // _SHARDS, 65536)}"]
        daemon = self._start(ChildProcess("daemon", "tfstream", "serve", *flags, TFSTREAM_MIN_FREE="16MiB"))
        wait = Wait(120)
        host, port = self.reader.split(":")
        while True:
            daemon.check()
            with socket.socket() as probe:
                if not probe.connect_ex((host, int(port))):
                    return
            wait.check("the demo's daemon to start")
            time.sleep(0.05)

    def train(self) -> Iterator[TrainingProgress]:
        """Starts the simulators, and follows them to their end. An earlier run's samples are left as they are."""
        source = f"tcp://{self.reader}"
        start = 0
        if STREAM in streams(source):
            with Stream(source, STREAM) as stream:
                start = stream.end
        for _ in range(SIMULATORS):
            arguments = f"tcp://{self.ingest}", self._episodes, 1 + secrets.randbits(32)
            self._start(ChildProcess("simulator", simulator.__name__, *arguments))
        held_out = [np.stack(column) for column in zip(*simulator.swing(simulator.make(), 10, seed=0), strict=True)]
        model = Dynamics()
        transitions = Transitions()
        random = np.random.default_rng(0)
        yield TrainingProgress(0.0, 0, 0, model.error(*held_out))

        began = None
        samples = reports = 0
        fields = ["observation", "action", "episode_id", "is_last"]
        stop = start + self._samples
        reader = Reader(source, STREAM, batch_size=_BATCH, start=start, stop=stop, fields=fields, timeout=1)
        for batch in self._batches(self.enter_context(reader)):
            began = began or time.monotonic()
            steps = transitions.of(batch)
            for rows in np.array_split(random.permutation(len(steps[0])), min(_UPDATES, len(steps[0]))):
                model.fit(*(column[rows] for column in steps))
            samples += len(batch.offsets)
            if samples * _REPORTS // self._samples > reports:
                reports = samples * _REPORTS // self._samples
                with Stream(source, STREAM) as stream:
                    shards = sum(shard.first >= start for shard in stream.shards())
                yield TrainingProgress(time.monotonic() - began, samples, shards, model.error(*held_out))

    def _start(self, child: ChildProcess) -> ChildProcess:
        self._children.append(self.enter_context(child))
        return child

    def _batches(self, reader: Reader) -> Iterator[Batch]:
        """The reader's batches. Raises if a child process has failed, where the reader would wait for ever."""
        wait = Wait(None)
        while True:
            try:
                for batch in reader:
                    yield batch
                    wait = Wait(None)
                return
            except Timeout:
                for child in self._children:
                    child.check()
                wait.check("the simulators")


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]
