"""Memory and speed of `tfstream convert` for each layout of episodes: python -m benchmarks.converting [--json]

Memory is the peak resident size of a process that does nothing else, for an input and for one ten times as large.
"""

from __future__ import annotations

import contextlib
import io
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from benchmarks.command_line import parser_for, show
from benchmarks.datasets import in_new_process
from tfstream.cli import main as tfstream_main

_STEPS = 100  # of an episode
_RANDOM = np.random.default_rng(0)


def robomimic(folder: Path, count: int) -> None:
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number in range(count):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs.update(num_samples=_STEPS, model_file="<mujoco/>" * 5000)
            demo.update(actions=_RANDOM.random((_STEPS, 7)), rewards=np.ones(_STEPS))
            demo["obs/state"] = _RANDOM.random((_STEPS, 100))


def aloha(folder: Path, count: int) -> None:
    for number in range(count):
        jpeg = io.BytesIO()
        Image.fromarray(_RANDOM.integers(0, 255, (120, 160, 3), np.uint8)).save(jpeg, "jpeg")
        row = np.frombuffer(jpeg.getvalue() + bytes(100), np.uint8)
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.update(action=_RANDOM.random((_STEPS, 14)), compress_len=np.full((1, _STEPS), jpeg.tell()))
            file["observations/images/top"] = np.tile(row, (_STEPS, 1))


def d4rl(folder: Path, count: int) -> None:
    rows = count * _STEPS
    with h5py.File(folder / "flat.hdf5", "w") as file:
        file.update(observations=_RANDOM.random((rows, 100), "f4"), actions=_RANDOM.random((rows, 6), "f4"))
        file.update(
            rewards=np.ones(rows), terminals=np.zeros(rows, bool), timeouts=np.arange(1, rows + 1) % _STEPS == 0
        )


def solver(folder: Path, count: int) -> None:
    for number in range(count):
        with h5py.File(folder / f"step_{number}.h5", "w") as file:
            file["u"] = _RANDOM.random((128, 128), "f4")
            file.attrs["time"] = number / 100


# For each layout: what writes it, its episodes or files in the smaller input, and its options.
LAYOUTS: dict[str, tuple[Callable[[Path, int], None], int, list[str]]] = {
    "a group for each episode": (robomimic, 200, []),
    "a file for each episode": (aloha, 20, ["--episodes"]),
    "flat arrays with marks": (d4rl, 400, ["--episode-end", "terminals,timeouts"]),
    "a file for each time step": (solver, 300, ["--sample-per-file"]),
}


def convert(arguments: list[str]) -> tuple[int, float]:
    """The peak memory in MiB, and the seconds of CPU."""
    start = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        tfstream_main(["convert", *arguments], standalone_mode=False)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024
    return peak, time.process_time() - start


def measure(scale: float = 1.0) -> list[dict[str, Any]]:
    results = []
    for name, (write, count, options) in LAYOUTS.items():
        peaks = []
        for size in (int(count * scale), 10 * int(count * scale)):
            with tempfile.TemporaryDirectory(prefix="tfstream-benchmark-") as scratch:
                (folder := Path(scratch, "input")).mkdir()
                write(folder, size)
                megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
                peak, seconds = in_new_process(convert, [str(folder), f"{scratch}/output", *options])
                peaks.append(peak)
        speed = {"mb_at_10x": round(megabytes), "mb_per_cpu_second": round(megabytes / seconds)}
        results.append({"name": name, "peak_mib": peaks[0], "peak_mib_at_10x": peaks[1], **speed})
    return results


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of episodes or files")
    arguments = parser.parse_args()
    results = measure(arguments.scale)
    show(arguments, results, _lines(results))


def _lines(results: list[dict[str, Any]]) -> Iterator[str]:
    for r in results:
        large = f"{r['peak_mib_at_10x']} MiB for 10x ({r['mb_at_10x']} MB, at {r['mb_per_cpu_second']} MB/s)"
        yield f"{r['name']:<27}{r['peak_mib']:>4} MiB, {large}"


if __name__ == "__main__":
    main()
