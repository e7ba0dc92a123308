"""Runs the benchmarks, and writes results.json and throughput.png. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from benchmarks import chart, load, report, throughput, workloads

# Each of these is a module with its own peers, which also runs alone.
LIBRARIES = (
    *("files", "replay", "recording", "datasets", "encryption", "archive", "ray_read"),
    *("selection", "reading", "columns", "episodes", "annotations", "weights", "sb3", "large", "encodings", "video"),
    *("prefetch", "stats", "viewing", "arrow", "lerobot", "converting", "imports"),
)
PARTS = ("throughput", *load.SCENARIOS, *LIBRARIES)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of: {', '.join(PARTS)}")
    parser.add_argument("--system", action="append", choices=throughput.SYSTEMS, help="for throughput; may be repeated")
    parser.add_argument(
        "--workload", action="append", choices=workloads.SCHEMAS, help="for throughput; may be repeated"
    )
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of a short measurement")
    parser.add_argument("--folder", help="a folder on the disk to measure; by default the temporary folder")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    results = {"machine": {"cores": os.cpu_count(), "system": platform.platform(), "python": platform.python_version()}}
    for part in options.parts or PARTS:
        if part == "throughput":
            names, chosen = options.system or list(throughput.SYSTEMS), options.workload or list(workloads.SCHEMAS)
            results[part] = throughput.measure(names, chosen, options.turns, options.seconds, options.folder)
            chart.draw(results[part]["figures"], options.output / "throughput.png")
            print(report.tables(results[part]))
        else:
            if part in LIBRARIES:
                results[part] = json.loads(
                    subprocess.check_output([sys.executable, "-m", f"benchmarks.{part}", "--json"])
                )
            else:
                results[part] = load.SCENARIOS[part](options.folder, 3 * options.seconds)
            rounded = json.loads(json.dumps(results[part]), parse_float=lambda text: float(f"{float(text):.3g}"))
            print(part, json.dumps(rounded), flush=True)
        (options.output / "results.json").write_text(json.dumps(results, indent=2))
    print(f"written to {options.output}")


if __name__ == "__main__":
    main()
