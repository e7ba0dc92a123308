"""`adapters.ray.read` against Ray's own `read_tfrecords`: `python -m benchmarks.ray_read [--json]`.

Both read the same shards into the object store of a cluster of two nodes, and take turns. Both check CRCs. The cluster
runs in a network namespace with only loopback. Ray's reader needs TensorFlow, and is so slow that the default is few
samples. Then most of tfstream's time is Ray's start of a job, and the ratio grows with `--samples`.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tfstream
from benchmarks import workloads
from benchmarks.command_line import parser_for, show
from tests import ray_cluster

TURNS = 3
TARGET = 3.0


def measure(folder: Path, samples: int) -> dict[str, Any]:
    ray_cluster.start(folder / "ray", store_bytes=1 << 30)
    import ray.data

    from tfstream.adapters.ray import read

    with tfstream.Producer(folder / "root", "step", schema=workloads.SCHEMAS["step"], shard_bytes=samples * 24) as out:
        out.send_batch(workloads.columns("step", samples))
    paths = [str(shard.path) for shard in tfstream.open(folder / "root", "step").shards()]
    readers = {"tfstream": lambda: read(folder / "root", "step"), "ray": lambda: ray.data.read_tfrecords(paths)}

    def rate(name: str) -> float:
        began = time.perf_counter()
        dataset = readers[name]().materialize()
        seconds = time.perf_counter() - began
        total = sum(sum(table["t"].to_pylist()) for table in ray.get(dataset.to_arrow_refs()))
        assert total == samples * (samples - 1) // 2, name
        return samples / seconds

    turns = [{name: rate(name) for name in readers} for _ in range(1 + TURNS)][1:]  # the first loads the modules
    result = {name: round(statistics.median(turn[name] for turn in turns)) for name in readers}
    ratio = statistics.median(turn["tfstream"] / turn["ray"] for turn in turns)
    return {**result, "ratio": round(ratio, 1), "target": TARGET}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--samples", type=int, default=8000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ray_cluster.namespace() as namespace:
        row = namespace.run(measure, Path(folder), arguments.samples, timeout=3600)

    def lines() -> Iterator[str]:
        yield f"{'samples/s':10}{'tfstream':>12}{'Ray':>12}{'ratio':>8}{'target':>8}"
        yield f"{'step':10}{row['tfstream']:12,}{row['ray']:12,}{row['ratio']:8.1f}{row['target']:8.1f}"

    show(arguments, {"step": row}, lines())


if __name__ == "__main__":
    main()
