"""Arrow beside `Reader`, and tables at ten times the data: python -m benchmarks.arrow [--json]

The two sides take turns, and each counts with its best round. Memory is the peak resident size of a process that does
nothing else.
"""

from __future__ import annotations

import contextlib
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

import tfstream
from benchmarks import workloads
from benchmarks.command_line import against_peer, parser_for, show
from benchmarks.datasets import in_new_process
from benchmarks.files import Result, compare

COUNTS = {"step": 1_000_000, "signal": 20_000, "frame": 1_000}
JOBS = ("export Parquet", "convert Parquet", "convert CSV")
_SIGNALS = 6_000  # in the smaller Parquet job
_CSV_ROWS = 30_000  # of 17 floats


def fill(root: Path, workload: str, count: int) -> None:
    block = workloads.columns(workload, count // 20)
    with tfstream.Producer(root, workload, schema=workloads.SCHEMAS[workload]) as producer:
        for _ in range(20):
            producer.send_batch(block)


def beside_reader(workload: str, rounds: int) -> Result:
    with tempfile.TemporaryDirectory(prefix="tfstream-benchmark-") as root:
        fill(Path(root), workload, COUNTS[workload])
        stream = tfstream.open(root, workload)

        def arrow() -> int:
            """Through the C stream interface, as DuckDB and Polars read it."""
            return sum(map(len, pa.RecordBatchReader.from_stream(stream.to_arrow())))

        def reader() -> int:
            return sum(len(batch.offsets) for batch in tfstream.Reader(root, workload, follow=False))

        return compare(f"{workload}: to_arrow", arrow, "Reader", reader, rounds, 0.5)


def write_csv(path: Path, blocks: int) -> None:
    values = workloads.columns("step", _CSV_ROWS)["obs"]
    table = pa.table({f"obs_{n}": column for n, column in enumerate(values.T)})
    pyarrow.csv.write_csv(pa.concat_tables([table] * blocks), path)


def run(job: str, folder: Path) -> tuple[int, float]:
    """The peak memory in MiB, and the seconds."""
    from tfstream.cli import main

    arguments = {
        "export Parquet": ["export", folder / "root", "signal", folder / "parquet", "--format", "parquet"],
        "convert Parquet": ["convert", folder / "parquet", folder / "from-parquet"],
        "convert CSV": ["convert", folder / "in.csv", folder / "from-csv"],
    }
    start = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        main(list(map(str, arguments[job])), standalone_mode=False)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024
    return peak, time.perf_counter() - start


def measure(rounds: int) -> dict[str, list[Result]]:
    runs: dict[str, list[Any]] = {job: [] for job in JOBS}
    for times in (1, 10):
        with tempfile.TemporaryDirectory(prefix="tfstream-benchmark-") as folder:
            fill(Path(folder, "root"), "signal", _SIGNALS * times)
            write_csv(Path(folder, "in.csv"), times)
            for job in JOBS:
                runs[job].append(in_new_process(run, job, Path(folder)))
    memory = []
    for job, ((peak, _), (peak_at_10x, seconds)) in runs.items():
        count = _CSV_ROWS if "CSV" in job else _SIGNALS
        rate = round(10 * count / seconds)
        memory.append(
            {
                "name": job,
                "samples": count,
                "peak_mib": peak,
                "peak_mib_at_10x": peak_at_10x,
                "samples_per_second": rate,
            }
        )
    return {"speed": [beside_reader(workload, rounds) for workload in COUNTS], "memory": memory}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    results = measure(arguments.rounds)
    show(arguments, results, _lines(results))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    yield from map(against_peer, results["speed"])
    for r in results["memory"]:
        peaks = f"{r['peak_mib']:>4} MiB for {r['samples']:,} rows, {r['peak_mib_at_10x']} MiB for 10x"
        yield f"{r['name']:<17}{peaks}, at {r['samples_per_second']:,}/s"


if __name__ == "__main__":
    main()
