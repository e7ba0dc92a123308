"""Peak memory of `convert` from RLDS and LeRobot, at ten times the input: python -m benchmarks.imports [--json]

Each episode has 100 steps with a 160x120 camera and a state of 16 KiB. Memory is the peak resident size of a process
that does nothing else. The inputs are tfstream's exports; for "AV1", their videos are encoded as LeRobot's would be.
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

import numpy as np

import tfstream
from benchmarks.command_line import parser_for, show
from benchmarks.datasets import in_new_process
from tfstream import Field, datasets

JOBS = ("RLDS, JPEG", "LeRobot, H.264 copied", "LeRobot, AV1 encoded again")
_STEPS = 100
_SHAPE = (120, 160, 3)


def prepare(job: str, folder: Path, episodes: int) -> None:
    random = np.random.default_rng(0)
    scene = random.integers(0, 255, (15, 40, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    frames = np.stack([scene[:, step : step + _SHAPE[1]] for step in range(_STEPS)])
    camera = Field("uint8", _SHAPE, encoding="jpeg" if "RLDS" in job else "h264")
    with tfstream.Producer(folder / "root", "s", schema={"top": camera}) as producer:
        for episode in range(episodes):
            step = np.arange(_STEPS)
            marks = {"episode_id": np.full(_STEPS, episode), "step": step, "is_last": step == _STEPS - 1}
            state = random.random((_STEPS, 4096), np.float32)
            producer.send_batch({**marks, "top": frames, "observation": state, "action": state[:, :7]})
    options: dict[str, Any] = (
        {"format": "rlds"} if "RLDS" in job else {"format": "lerobot", "fps": 30, "task": "pan left"}
    )
    datasets.export(folder / "root", "s", folder / "input", **options)
    for path in (folder / "input").rglob("*.mp4") if "AV1" in job else ():
        _as_av1(path)


def _as_av1(path: Path) -> None:
    import av

    with av.open(path) as source, av.open(path.with_suffix(".new"), "w", "mp4") as target:
        stream: Any = target.add_stream("libsvtav1", 30, {"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width = _SHAPE[:2]
        for frame in source.decode(video=0):
            target.mux(stream.encode(frame))
        target.mux(stream.encode())
    path.with_suffix(".new").replace(path)


def convert(folder: Path) -> tuple[int, float]:
    """The peak in MiB, and the seconds of CPU."""
    from tfstream.cli import main

    began = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        main(["convert", str(folder / "input"), str(folder / "out"), "--stream", "s"], standalone_mode=False)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024
    return peak, time.process_time() - began


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def measure(episodes: int = 4) -> list[dict[str, Any]]:
    results = []
    for job in JOBS:
        result: dict[str, Any] = {"name": job, "steps": episodes * _STEPS}
        for key, count in (("peak_mib", episodes), ("peak_mib_at_10x", 10 * episodes)):
            with tempfile.TemporaryDirectory(prefix="tfstream-benchmark-") as name:
                folder = Path(name)
                in_new_process(prepare, job, folder, count)
                result[key], seconds = in_new_process(convert, folder)
                result["steps_per_cpu_second"] = round(count * _STEPS / seconds)
                result["size_ratio"] = round(_bytes_in(folder / "out") / _bytes_in(folder / "input"), 2)
        results.append(result)
    return results


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--episodes", type=int, default=4, help="of the smaller input")
    arguments = parser.parse_args()
    results = measure(arguments.episodes)
    show(arguments, results, _lines(results))


def _lines(results: list[dict[str, Any]]) -> Iterator[str]:
    for r in results:
        memory = f"{r['peak_mib']:>4} MiB for {r['steps']:,} steps, {r['peak_mib_at_10x']} MiB for 10x"
        yield f"{r['name']:<28}{memory}; {r['steps_per_cpu_second']:,} steps a CPU second, {r['size_ratio']}x the size"


if __name__ == "__main__":
    main()
