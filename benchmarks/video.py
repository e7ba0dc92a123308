"""Video against JPEG and against bare PyAV, on the workload `camera`: `python -m benchmarks.video [--json]`.

Times are CPU milliseconds for one frame, of all threads, each the least of its turns. Decoding uses one thread.
`send` goes to a daemon, whose time is not counted; `send_root` also writes the stream, with a commit for most frames.
Bare PyAV has the encoder's own settings, converts colours, and stores nothing. A random frame is one `Stream.take`.
"""

from __future__ import annotations

import io
import math
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

import tfstream
from benchmarks import camera, columns
from benchmarks.command_line import parser_for, show
from tfstream.limits import MIB
from tfstream.schema.encoding_table import options_of
from tfstream.schema.video.codec import ChainEncoder

VIDEO = tfstream.Field("uint8", camera.SHAPE, encoding="h264")
TURNS = 3
ENVIRONMENTS = 64
DRAWS = 100


def least(jobs: dict[str, Callable[[], object]], count: int) -> dict[str, float]:
    """The jobs take turns. Each handles `count` frames."""
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(TURNS):
        for name, job in jobs.items():
            began = time.process_time()
            job()
            best[name] = min(best[name], 1000 * (time.process_time() - began) / count)
    return best


def psnr(decoded: Any, frames: Any) -> float:
    errors = [np.mean(np.square(ours.astype(np.float32) - frame)) for ours, frame in zip(decoded, frames, strict=True)]
    return 10 * math.log10(255**2 / np.mean(errors))


def send(target: Path | str, frames: Any) -> None:
    if isinstance(target, Path):
        shutil.rmtree(target, ignore_errors=True)
    with tfstream.Producer(target, "s", schema={"frame": VIDEO}) as producer:
        for step, frame in enumerate(frames):
            producer.send({"frame": frame, "episode_id": 0, "step": step})


def bare_encode(frames: Any) -> list[Any]:
    context = ChainEncoder(VIDEO)._context  # so that the settings cannot differ
    converter = VideoReformatter()
    length = options_of(VIDEO)["keyframes"]
    packets = []
    for number, pixels in enumerate(frames):
        frame = converter.reformat(av.VideoFrame.from_ndarray(pixels, "rgb24"), format="yuv420p", threads=1)
        frame.pict_type = av.video.frame.PictureType.P if number % length else av.video.frame.PictureType.I
        frame.pts = number
        packets += context.encode(frame)
    return packets


def bare_decode(packets: list[Any]) -> None:
    context = av.CodecContext.create("h264", "r")
    context.thread_count = 1
    converter = VideoReformatter()
    for packet in packets:
        for frame in context.decode(packet):
            converter.reformat(frame, format="rgb24", threads=1).to_ndarray()


def to_jpeg(frame: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "jpeg", quality=95)
    return file.getvalue()


def from_jpeg(file: bytes) -> Any:
    return np.asarray(Image.open(io.BytesIO(file)))


def of_camera(root: Path, ingest: str, frames: Any) -> dict[str, float]:
    count = len(frames)
    sends = {"send": lambda: send(ingest, frames), "send_root": lambda: send(root, frames)}
    times = least({**sends, "bare_encode": lambda: bare_encode(frames)}, count)
    packets = bare_encode(frames)
    files = list(map(to_jpeg, frames))
    drawn = np.random.default_rng(0).integers(count, size=DRAWS).tolist()

    def read() -> None:
        with tfstream.Reader(root, "s", batch_size=8, follow=False) as reader:
            assert sum(len(batch.offsets) for batch in reader) == count

    times |= least({"read": read, "bare_decode": lambda: bare_decode(packets)}, count)
    with tfstream.open(root, "s") as stream:
        jobs = {
            "random": lambda: sum(len(stream.take([offset])["frame"]) for offset in drawn),
            "jpeg_decode": lambda: sum(len(from_jpeg(files[offset])) for offset in drawn),
        }
        times |= least(jobs, DRAWS)
        size = sum(shard.size for shard in stream.shards()) / count
        quality = psnr(stream.read()["frame"], frames)
    jpeg_size = sum(map(len, files)) / count
    return {
        "kB": size / 1000,
        "jpeg_kB": jpeg_size / 1000,
        "size_ratio": size / jpeg_size,
        "psnr": quality,
        "jpeg_psnr": psnr(map(from_jpeg, files), frames),
        **{f"{name}_ms": ms for name, ms in times.items()},
        "send_ratio": times["send"] / times["bare_encode"],
        "send_root_ratio": times["send_root"] / times["bare_encode"],
        "read_ratio": times["read"] / times["bare_decode"],
        "random_ratio": times["random"] / times["jpeg_decode"],
    }


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def producer_growth(root: str) -> float:
    """The MiB that this process gains while all environments send both cameras, for more than a chain's length."""
    steps = options_of(VIDEO)["keyframes"] + 2
    frames = {key: column[:steps].copy() for key, column in camera.frames().items()}
    before = most = resident_bytes()
    with tfstream.Producer(root, "s", schema=dict.fromkeys(frames, VIDEO)) as producer:
        for step in range(steps):
            for episode in range(ENVIRONMENTS):
                producer.send({**{key: frames[key][step] for key in frames}, "episode_id": episode, "step": step})
            most = max(most, resident_bytes())
    return (most - before) / MIB


def main() -> None:
    arguments = parser_for(__doc__, folder=True).parse_args()
    os.environ["TFSTREAM_DECODE_THREADS"] = "1"
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, columns.daemon(Path(folder)):
        ingest = f"ipc://{folder}/ingest"
        cameras = {name: of_camera(Path(folder, name), ingest, frames) for name, frames in camera.frames().items()}
        program = "import sys; from benchmarks import video; print(video.producer_growth(sys.argv[1]))"
        growth = float(subprocess.check_output([sys.executable, "-c", program, f"{folder}/many"]))

    def lines() -> Iterator[str]:
        yield " ".join([f"{'':16}", *(f"{name:>8}" for name in cameras)])
        for figure in cameras["front"]:
            yield " ".join([f"{figure:16}", *(f"{row[figure]:8.3g}" for row in cameras.values())])
        yield f"a producer with {ENVIRONMENTS} environments of {len(cameras)} cameras grows by {growth:.0f} MiB"

    show(arguments, {**cameras, "producer_MiB": growth}, lines())


if __name__ == "__main__":
    main()
