"""An archive against a plain download of its objects: `python -m benchmarks.archive [--json]`.

The store is SeaweedFS on this machine, in a network namespace with only loopback, so it shares the cores with its
reader. There are two plain downloads: one throws the bytes away, and one writes them to files, without a sync. Each
turn tries one connection and four for the first, and uses the better for both. tfstream checks every CRC and
decodes. The CPU costs are those from which docs/scale.md works. Four hosts are four ranks, one after the other,
each with an empty cache. They shuffle with a `shuffle_run` of 1 MiB.
Needs `weed` on PATH, and the test requirements.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import tfstream
from benchmarks import workloads
from tests.isolated import run_isolated
from tests.objectstore import BUCKET, ObjectStore, s3_client
from tests.store.archive.streams import upload
from tests.support import Daemon
from tfstream.objects.s3_backend import S3Backend

TARGET = 0.7
HOSTS = 4
HOSTS_TARGET = 1.5
RUN_BYTES = 1 << 20
RECORD_BYTES = {"step": 188, "signal": 8300, "frame": 151_000}
BATCH = {"step": 4096, "signal": 256, "frame": 32}


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds by the clock, and of this process's CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def download(client: Any, keys: list[str], connections: int, folder: Path | None) -> None:
    def fetch(key: str) -> None:
        body = client.get_object(Bucket=BUCKET, Key=key)["Body"]
        with open(folder / key.rpartition("/")[2] if folder else os.devnull, "wb") as file:
            shutil.copyfileobj(body, file, 1 << 20)

    with ThreadPoolExecutor(connections) as threads:
        list(threads.map(fetch, keys))


def downloads(client: Any, keys: list[str], parent: Path) -> tuple[float, float]:
    """The seconds of a download that throws the bytes away, and of one to files."""
    plain, connections = min((timed(partial(download, client, keys, n, None))[0], n) for n in (1, 4))
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return plain, timed(partial(download, client, keys, connections, Path(folder)))[0]


def read(source: str, workload: str, count: int, shuffle: int | None = None) -> None:
    with tfstream.Reader(source, workload, batch_size=BATCH[workload], stop=count, shuffle=shuffle) as reader:
        assert sum(len(batch.offsets) for batch in reader) == count


def requests_of(work: Callable[[], object]) -> list[int]:
    """The bytes of each request."""
    sizes, original = [], S3Backend.read
    S3Backend.read = lambda *given: sizes.append(given[3]) or original(*given)  # type: ignore[method-assign]
    try:
        work()
    finally:
        S3Backend.read = original  # type: ignore[method-assign]
    return sizes


def read_on_hosts(url: str, workload: str, count: int, shuffle: int | None, folder: Path) -> None:
    """One pass by ranks that each have a cache of their own."""
    options = {"batch_size": BATCH[workload], "stop": count, "shuffle": shuffle, "world_size": HOSTS}
    if shuffle is not None:
        options["shuffle_run"] = RUN_BYTES // RECORD_BYTES[workload]
    for rank in range(HOSTS):
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            os.environ["TFSTREAM_CACHE_DIR"] = cache
            with tfstream.Reader(url, workload, rank=rank, **options) as reader:
                assert sum(1 for _ in reader) == count // (HOSTS * BATCH[workload])


def record(workload: str, folder: Path, megabytes: int) -> tuple[Path, dict[str, float]]:
    """A root, and the CPU seconds that its daemon took to fill it and to serve it."""
    columns = workloads.columns(workload, 16_000_000 // RECORD_BYTES[workload])
    repeats = max(1, megabytes // 16)
    count = repeats * len(columns[workloads.counter(workload)])
    with Daemon(folder / f"daemon-{workload}", shard={"max_bytes": f"{megabytes // 4 + 2}MB"}) as daemon:
        marks = [daemon.metric("process_cpu_seconds_total")]
        with tfstream.Producer(daemon.ingest, workload, schema=workloads.SCHEMAS[workload]) as producer:
            for _ in range(repeats):
                producer.send_batch(columns)
        marks.append(daemon.metric("process_cpu_seconds_total"))
        read(daemon.reader, workload, count)
        marks.append(daemon.metric("process_cpu_seconds_total"))
        daemon.stop()
    return daemon.root, {"ingest": marks[1] - marks[0], "serve": marks[2] - marks[1]}


def measure(workload: str, root: Path, cpu: dict[str, float], folder: Path, url: str, turns: int) -> dict[str, Any]:
    tfstream.streams(url)  # the first request pays for the client
    uploading = timed(partial(upload, root, url, workload))
    shutil.rmtree(root)

    shards = tfstream.open(url, workload).shards()
    size, keys = sum(shard.size for shard in shards), [str(s.path).removeprefix(f"s3://{BUCKET}/") for s in shards]
    count = sum(shard.count for shard in shards)
    client, reading = s3_client(), partial(read, url, workload, count)
    download(client, keys, 4, None)
    plain, saved, ours = [], [], []
    for _ in range(turns):
        discarding, saving = downloads(client, keys, folder)
        plain.append(discarding)
        saved.append(saving)
        ours.append(timed(reading))
    os.environ["TFSTREAM_CACHE_DIR"] = str(folder / workload)
    requests = len(requests_of(partial(read, url, workload, count // 4, 0)))
    shutil.rmtree(folder / workload, ignore_errors=True)
    hosts = {}
    part = max(1, count // 4 // (HOSTS * BATCH[workload])) * HOSTS * BATCH[workload]  # whole rounds
    for name, seed in {"in_order": None, "shuffled": 0}.items():
        sizes = requests_of(partial(read_on_hosts, url, workload, part, seed, folder))
        ratio = sum(sizes) / (size * part / count)
        hosts[name] = {"ratio": round(ratio, 2), "kb_per_request": sum(sizes) // len(sizes) // 1000}
    cpu = {**cpu, "upload": uploading[1], "read": statistics.median(used for _, used in ours)}
    return {
        "plain_mb_s": round(size / 1e6 / statistics.median(plain)),
        "tfstream_mb_s": round(size / 1e6 / statistics.median(wall for wall, _ in ours)),
        "ratio": round(statistics.median(theirs / wall for theirs, (wall, _) in zip(plain, ours, strict=True)), 2),
        "to_files_mb_s": round(size / 1e6 / statistics.median(saved)),
        "ratio_to_files": round(statistics.median(s / wall for s, (wall, _) in zip(saved, ours, strict=True)), 2),
        "target": TARGET,
        "upload_mb_s": round(size / 1e6 / uploading[0]),
        "shuffle_samples_per_request": round(count // 4 / requests),
        "four_hosts": {**hosts, "target": HOSTS_TARGET},
        "cpu_seconds_per_gb": {work: round(seconds * 1e9 / size, 2) for work, seconds in cpu.items()},
    }


def scenario(folder: Path, names: list[str], megabytes: int, turns: int) -> dict[str, Any]:
    store = ObjectStore(folder / "store")
    with ThreadPoolExecutor(1) as thread:  # the store idles for a quarter of a minute before it takes objects
        starting = thread.submit(store.start)
        recorded = {name: record(name, folder, megabytes) for name in names}
        starting.result()
    try:
        return {name: measure(name, *recorded[name], folder, store.url(), turns) for name in names}
    finally:
        store.kill()
        store.tidy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=RECORD_BYTES, help="may be repeated")
    parser.add_argument("--megabytes", type=int, default=256, help="of each workload")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--folder", help="where the files go, by default the temporary folder")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if shutil.which("weed") is None:
        parser.error("SeaweedFS's `weed` is not on PATH. conda-forge has it as seaweedfs")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        arguments = Path(folder), options.workload or list(RECORD_BYTES), options.megabytes, options.turns
        results = run_isolated(scenario, *arguments, timeout=3600, TFSTREAM_CACHE_GIB="10")
    if options.json:
        print(json.dumps(results, indent=2))
        return
    heads = f"{'tfstream':>10}{'plain':>8}{'ratio':>8}{'to files':>10}{'ratio':>8}{'upload':>8}"
    print(f"{'MB/s':8}{heads}  samples/request  CPU seconds/GB")
    for name, row in results.items():
        costs = ", ".join(f"{part} {seconds}" for part, seconds in row["cpu_seconds_per_gb"].items())
        rates = f"{row['tfstream_mb_s']:10}{row['plain_mb_s']:8}{row['ratio']:8.2f}"
        rates += f"{row['to_files_mb_s']:10}{row['ratio_to_files']:8.2f}{row['upload_mb_s']:8}"
        print(f"{name:8}{rates}{row['shuffle_samples_per_request']:17}  {costs}")
    print("\nBytes that four hosts download for one pass, over the data")
    for name, row in results.items():
        passes = {order: row["four_hosts"][order] for order in ("in_order", "shuffled")}
        print(
            f"{name:8}", ", ".join(f"{o} {p['ratio']} ({p['kb_per_request']} kB a request)" for o, p in passes.items())
        )


if __name__ == "__main__":
    main()
