"""Writing and reading beside the peers and the machine's limits. They take turns, and each figure is a median."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfstream.store.read.root_source import RootSource

SYSTEMS = {
    "tfstream": "ours:Tfstream",
    "disk": "limits:Disk",
    "redis": "redis_streams:Redis",
    "nats": "jetstream:JetStream",
    "reverb": "reverb_table:Reverb",
    "torchrl": "torchrl_buffer:TorchRL",
    "tensorflow": "tf_files:TensorFlow",
    "tfrecord": "tfrecord_package:TFRecordPackage",
    "zeromq": "limits:ZeroMQ",
}
_FILE_READERS = ("tensorflow", "tfrecord")  # they read our shards, so that all three read the same bytes
_FIXED_SHAPES = ("torchrl", "reverb")
_READS_FILES = ("nats",)

# What is compared with what, and the ratio that tfstream aims for.
TARGETS = [
    ("write tfstream send", ["write redis"], {"step": 10, "signal": 5, "frame": 3, "caption": 1}),
    ("write tfstream send_batch", ["write redis"], {"step": 40, "caption": 1}),
    ("write tfstream send_batch", ["write disk"], {"signal": 0.8, "frame": 0.8}),
    ("read tfstream socket", ["read redis"], {"step": 6, "signal": 2.5, "frame": 3, "caption": 1.5}),
    ("read tfstream socket", ["read zeromq"], {"frame": 0.7}),
    ("read tfstream root", ["read tensorflow", "read tfrecord"], {"step": 10, "signal": 3, "frame": 1.5}),
]


class Worker:
    def __init__(self, name: str) -> None:
        command = [sys.executable, "-m", "benchmarks.worker", SYSTEMS[name]]
        if name == "reverb":
            # Its server listens on every interface, so it gets a network of its own.
            isolate = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
            command = [*isolate, os.environ.get("REVERB_PYTHON", ".venv-reverb/bin/python"), *command[1:]]
        quiet = {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
        self.name = name
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | quiet
        )

    def ask(self, do: str, **arguments: Any) -> dict[str, Any]:
        print(json.dumps({"do": do, **arguments}), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} failed to {do}. Install it, or choose the others with --system")
        return json.loads(line)

    @contextlib.contextmanager
    def opened(self, folder: str, workload: str) -> Iterator[None]:
        self.ask("open", folder=folder, workload=workload)
        yield
        self.ask("close")


def measure(names: list[str], workloads: list[str], turns: int, seconds: float, where: str | None) -> dict[str, Any]:
    workers = {name: Worker(name) for name in names}
    runs: dict[str, dict[str, list[dict[str, Any]]]] = {workload: defaultdict(list) for workload in workloads}
    try:
        for workload in workloads:
            for _ in range(turns):
                for name in names:
                    if workload != "caption" or name not in _FIXED_SHAPES:
                        for label, run in _turn(workers, name, workload, seconds, where):
                            print(f"{workload:8}{label:36}{run['rate']:14,.0f}/s", file=sys.stderr)
                            runs[workload][label].append(run)
    finally:
        for worker in workers.values():
            worker.process.communicate()
    figures = {workload: {label: _summary(each) for label, each in runs[workload].items()} for workload in workloads}
    return {"figures": figures, "ratios": list(_ratios(figures))}


def _turn(workers: dict[str, Worker], name: str, workload: str, seconds: float, where: str | None) -> Iterator[Any]:
    worker = workers[name]
    # A disk's first gigabyte may be a burst, so whatever runs at the disk's rate goes on for longer.
    sustained = {"seconds": 4 * seconds, "most_bytes": seconds * 1.5e9}
    # What is read back must not fit in the processor's cache.
    brief = {"seconds": seconds, "most_bytes": seconds * 6e8, "least_bytes": 0 if workload == "step" else 1e8}
    if name == "tfstream":
        with _folder(where) as folder, worker.opened(folder, workload):
            yield "write tfstream send_batch", worker.ask("write", how="send_batch", **sustained)
    with _folder(where) as folder:
        with worker.opened(folder, workload):
            written = worker.ask("write", how="send", **(sustained if name == "disk" else brief))
            yield f"write {name}{' send' if name == 'tfstream' else ''}", written
            reads = name not in ("disk", *_FILE_READERS) and (name != "zeromq" or workload in ("signal", "frame"))
            for how in ["socket", "root"] if name == "tfstream" else [""] * reads:
                for cold in (False, True) if name in ("tfstream", *_READS_FILES) else (False,):
                    label = " ".join(filter(None, ["read", name, how, "cold" * cold]))
                    yield (
                        label,
                        worker.ask(
                            "read", how=how, cold=cold, count=written["count"], seconds=0 if cold else seconds / 2
                        ),
                    )
        for other in [other for other in _FILE_READERS if other in workers and name == "tfstream"]:
            for shard in Path(folder).rglob("*.open"):
                with contextlib.closing(RootSource(shard.parent.parent, shard.parent.name)) as view:
                    os.truncate(shard, view.shards()[-1].size)  # to its committed records
                shard.rename(shard.with_suffix(".tfrecord"))
            with workers[other].opened(folder, workload):
                for cold in (True, False) if other == "tensorflow" else (False,):
                    yield (
                        f"read {other}{' cold' * cold}",
                        workers[other].ask(
                            "read", how="", cold=cold, count=written["count"], seconds=0 if cold else seconds / 2
                        ),
                    )


@contextlib.contextmanager
def _folder(where: str | None) -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="tfstream-bench-", dir=where)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)
        os.sync()  # or the next system would pay for this one's deletions


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    rates = [run["rate"] for run in runs]
    return {
        "median": statistics.median(rates),
        "low": min(rates),
        "high": max(rates),
        "durable": runs[0]["durable"],
        **{key: max(run.get(key, 0) for run in runs) for key in ("bytes", "client_bytes", "server_bytes")},
    }


def _ratios(figures: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for ours, peers, targets in TARGETS:
        for workload, found in figures.items():
            rates = [found[peer]["median"] for peer in peers if peer in found]
            if workload in targets and ours in found and rates:
                ratio = found[ours]["median"] / max(rates)
                yield {"workload": workload, "ours": ours, "peers": peers, "ratio": ratio, "target": targets[workload]}
