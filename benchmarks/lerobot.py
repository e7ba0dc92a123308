"""The LeRobot export of the workload `camera`, beside LeRobot's own writer: python -m benchmarks.lerobot [--json]

Rates are steps of two cameras in a second of wall time, imports not counted. We sync every file; LeRobot does not.
LeRobot's writer starts from pixels, and the export from H.264 that `send` has encoded, so "record and export" counts
that too. Memory is the peak resident size of a process that does nothing else. tests/lerobot_judge.py finds LeRobot.
"""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tfstream
from benchmarks import camera
from benchmarks.command_line import against_peer, parser_for, show
from benchmarks.datasets import in_new_process
from tests import lerobot_judge

EPISODES = 10
TARGET = 10
_JOINTS = 7

_THEIR_WRITER = """
import sys, time
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

cameras = {f"observation.images.{name}": frames for name, frames in np.load("frames.npz").items()}
video = {"dtype": "video", "names": ["height", "width", "channels"]}
features = {name: {**video, "shape": frames.shape[1:]} for name, frames in cameras.items()}
joints = dict.fromkeys(["observation.state", "action"], np.ones(int(sys.argv[1]), np.float32))
features |= {name: {"dtype": "float32", "shape": value.shape, "names": None} for name, value in joints.items()}
for number, options in enumerate([{}, {"streaming_encoding": True, "encoder_queue_maxsize": 1000}]):
    began = time.perf_counter()
    dataset = LeRobotDataset.create("local/camera", 30, features, root=f"theirs{number}", **options)
    for frames in zip(*cameras.values()):
        dataset.add_frame({**dict(zip(cameras, frames)), **joints, "task": "Sweep the table"})
    dataset.save_episode()
    dataset.finalize()
    print("seconds", time.perf_counter() - began)
"""


def record(root: Path) -> None:
    frames = camera.frames()
    schema = {"observation": dict.fromkeys(frames, tfstream.Field("uint8", camera.SHAPE, encoding="h264"))}
    random = np.random.default_rng(0)
    with tfstream.Producer(root, "s", schema=schema) as producer:
        for episode in range(EPISODES):
            for step in range(camera.FRAMES):
                state, action = random.random((2, _JOINTS), np.float32)
                observation = {"state": state, **{name: each[step] for name, each in frames.items()}}
                marks = {"episode_id": episode, "step": step, "is_last": step == camera.FRAMES - 1}
                producer.send({"observation": observation, "action": action, **marks})


def export(folder: Path, stop: int | None = None) -> float:
    began = time.perf_counter()
    options: dict[str, Any] = {"fps": camera.RATE, "stop": stop, "overwrite": True, "progress": False}
    tfstream.datasets.export(folder / "root", "s", folder / "ours", format="lerobot", **options)
    return time.perf_counter() - began


def peak_mib(folder: Path, stop: int) -> int:
    export(folder, stop)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def measure(folder: Path) -> dict[str, Any]:
    np.savez(folder / "frames.npz", **camera.frames())
    began = time.perf_counter()
    record(folder / "root")
    recording = time.perf_counter() - began
    exporting = min(export(folder) for _ in range(3))
    steps = EPISODES * camera.FRAMES
    ours = {"export": steps / exporting, "record and export": steps / (recording + exporting)}
    printed = lerobot_judge.run(_THEIR_WRITER, _JOINTS, folder=folder)
    rates = [camera.FRAMES / float(seconds) for seconds in re.findall(r"seconds (\S+)", printed)]
    theirs = dict(zip(["LeRobot's writer", "LeRobot's writer, streaming"], rates, strict=True))
    speed = [
        {
            "name": f"camera: {name}",
            "samples_per_second": round(rate),
            "peer": peer,
            "peer_samples_per_second": round(peer_rate, 1),
            "ratio": round(rate / peer_rate, 1),
            "target": TARGET if name == "export" else None,
        }
        for name, rate in ours.items()
        for peer, peer_rate in theirs.items()
    ]
    peaks = [in_new_process(peak_mib, folder, stop) for stop in (steps // 10, steps)]
    memory = {"name": "export LeRobot", "samples": steps // 10, "peak_mib": peaks[0], "peak_mib_at_10x": peaks[1]}
    return {"speed": speed, "memory": [memory]}


def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="tfstream-benchmark-") as folder:
        results = measure(Path(folder))
    show(arguments, results, _lines(results))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    yield from map(against_peer, results["speed"])
    for r in results["memory"]:
        yield f"{r['name']}: {r['peak_mib']} MiB for {r['samples']:,} steps, {r['peak_mib_at_10x']} MiB for 10x"


if __name__ == "__main__":
    main()
