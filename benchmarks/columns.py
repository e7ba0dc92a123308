"""What selecting reads, and what column files cost: `python -m benchmarks.columns [--json]`.

The share is the bytes that a condition on `t` reads of `frame` shards that are not in the page cache, over their size.
It counts the reader and the daemon: what they asked for or what the disk gave, whichever is more.
The cost is the CPU time of `send_batch` into a root with column files over that without, each the least of its turns.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import tfstream
from benchmarks import workloads
from benchmarks.command_line import parser_for, show
from tfstream.limits import MIB
from tfstream.objects.bucket import Bucket
from tfstream.store.archive.upload import Upload
from tfstream.store.format import scalar_copy
from tfstream.store.format.layout import COLUMNS, SEALED, StreamFolder
from tfstream.store.read.root_source import RootSource

BATCHES = {"step": (50_000, 10), "signal": (1000, 16), "frame": (100, 12)}  # the size of a batch, and how many
SHARD_BYTES = 64 * MIB
TURNS = 4  # of each


def write(root: Path, workload: str) -> float:
    """Returns the CPU time, with that of sealing."""
    size, count = BATCHES[workload]
    batch = workloads.columns(workload, size)
    began = time.process_time()
    with tfstream.Producer(root, "s", schema=workloads.SCHEMAS[workload], shard_bytes=SHARD_BYTES) as producer:
        for _ in range(count):
            producer.send_batch(batch)
    return time.process_time() - began


def size_of(root: Path, suffix: str) -> int:
    return sum(path.stat().st_size for path in root.glob(f"s/*{suffix}"))


def cost(root: Path, workload: str) -> dict[str, float]:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for with_files in [False, True, True, False] * (TURNS // 2):
        with mock.patch.object(scalar_copy, "SHARE", scalar_copy.SHARE if with_files else 1 << 40):
            seconds[with_files].append(write(root, workload))
        if with_files:
            disk = size_of(root, COLUMNS) / size_of(root, SEALED)
        shutil.rmtree(root)
    return {"cpu_ratio": round(min(seconds[True]) / min(seconds[False]), 3), "disk_share": round(disk, 6)}


def share(folder: Path, source: str, pids: list[int]) -> float:
    def counts() -> list[int]:
        tables = [dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines()) for pid in pids]
        return [sum(int(table[key]) for table in tables) for key in ("rchar", "read_bytes")]

    tfstream.open(source, "s").read(stop=1, fields=["t"], where="t == 0")  # imports
    for path in folder.glob("*/s/0*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = counts()
    assert not len(tfstream.open(source, "s").read(fields=["t"], where="t > 1000000").offsets)
    read = max(after - earlier for after, earlier in zip(counts(), before, strict=True))
    return round(read / size_of(folder / "archive", SEALED), 6)


@contextlib.contextmanager
def daemon(folder: Path) -> Iterator[tuple[str, list[int]]]:
    """Its reader address, and the ids of its process and of this one."""
    reader = f"ipc://{folder}/reader"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        metrics = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"root": f"{folder}/root", "ingest": f"ipc://{folder}/ingest", "reader": reader, "metrics": metrics}
    (folder / "daemon.yaml").write_text(json.dumps({**settings, "archive": {"url": f"file://{folder}/archive"}}))
    command = [sys.executable, "-m", "tfstream", "serve", "--config", f"{folder}/daemon.yaml"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield reader, [process.pid, os.getpid()]
        finally:
            process.terminate()


def shares(folder: Path) -> dict[str, float]:
    root = folder / "root"
    url = f"file://{folder}/archive"
    write(root, "frame")
    state = RootSource(root, "s").refresh()
    assert state is not None
    upload = Upload(StreamFolder(root, "s"), Bucket(url))
    upload.notice(state.end)
    while upload.has_work(state):
        upload.step(state)
    found = {"root": share(folder, str(root), [os.getpid()]), "url": share(folder, url, [os.getpid()])}
    with daemon(folder) as (reader, pids):
        found["daemon"] = share(folder, reader, pids)
    for path in root.glob("s/0*"):
        if int(path.name[:20]) < state.end:
            path.unlink()
    with daemon(folder) as (reader, pids):
        found["daemon's archive"] = share(folder, reader, pids)
    return found


def main() -> None:
    arguments = parser_for(__doc__, folder=True).parse_args()
    os.environ["TFSTREAM_CACHE_GIB"] = "0"
    logging.getLogger("tfstream").setLevel(logging.ERROR)  # it says that the condition selects nothing
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        costs = {workload: cost(Path(folder, workload), workload) for workload in BATCHES}
        read = shares(Path(folder))

    def lines() -> Iterator[str]:
        for source, part in read.items():
            yield f"selecting reads {part:8.3%} of frame shards: {source}"
        for workload, row in costs.items():
            yield f"{workload:7} ingest takes {row['cpu_ratio']:.2f}x the CPU, and {row['disk_share']:.3%} more disk"

    show(arguments, {"read_share": read, "cost": costs}, lines())


if __name__ == "__main__":
    main()
