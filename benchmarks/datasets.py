"""`datasets.write` beside a TFDS builder, and memory at ten times the input: python -m benchmarks.datasets [--json]

The two sides take turns, and each counts with its best round. We sync every shard to disk; the builder does not.
Memory is the peak resident size of a process that does nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tfstream
from benchmarks import workloads
from benchmarks.command_line import against_peer, parser_for, show
from benchmarks.files import Result, compare
from tfstream import datasets

SCHEMA = workloads.SCHEMAS["signal"]
JOBS = ("write", "write, shuffled", "convert HDF5", "export RLDS")
_BLOCK = 500


def beside_tfds(folder: Path, count: int, rounds: int) -> list[Result]:
    os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2", CUDA_VISIBLE_DEVICES="")
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    columns, samples = workloads.columns("signal", count), workloads.samples("signal", count)
    places = (folder / str(number) for number in itertools.count())

    def ours(data: Any, shuffle: int | None) -> int:
        return datasets.write(next(places), {"train": data}, schema=SCHEMA, shuffle=shuffle).splits["train"]

    class Signals(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def __init__(self, encoding: str, shuffle: bool, **options: Any) -> None:
            self.encoding, self.shuffle = encoding, shuffle
            super().__init__(**options)

        def _info(self) -> Any:
            signal = tfds.features.Tensor(shape=(1024, 2), dtype=np.float32, encoding=self.encoding)
            features = tfds.features.FeaturesDict({"rf_signal": signal, "label": np.int64, "snr": np.float32})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=not self.shuffle)

        def _split_generators(self, dl_manager: Any) -> Any:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Any:
            return enumerate(samples[: count // 2])

    def theirs(encoding: str, shuffle: bool) -> int:
        builder = Signals(encoding, shuffle, data_dir=next(places))
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        return int(builder.info.splits["train"].num_examples)

    results = []
    for name, data, shuffle, encoding, target in (
        ("columns", columns, None, "none", 5),
        ("samples", samples, None, "none", 5),
        ("columns, shuffled", columns, 0, "none", 5),
        ("columns", columns, None, "bytes", None),
    ):
        run, peer_run = functools.partial(ours, data, shuffle), functools.partial(theirs, encoding, shuffle is not None)
        peer = "TFDS builder" + (", raw bytes" if encoding == "bytes" else "")
        results.append(compare(f"signal: write {name}", run, peer, peer_run, rounds, target))
        for written in folder.iterdir():
            shutil.rmtree(written)
    return results


def prepare(job: str, folder: Path, blocks: int) -> None:
    block = workloads.columns("signal", _BLOCK)
    if job == "convert HDF5":
        import h5py

        with h5py.File(folder / "input.h5", "w") as file:
            for key, column in block.items():
                stored = file.create_dataset(key, (blocks * _BLOCK, *column.shape[1:]), column.dtype)
                for start in range(0, len(stored), _BLOCK):
                    stored[start : start + _BLOCK] = column
    elif job == "export RLDS":
        with tfstream.Producer(folder / "root", "s") as producer:
            for number in range(blocks):  # each block is one step of all the episodes
                marks = {"step": np.full(_BLOCK, number % 20), "is_last": np.full(_BLOCK, number % 20 == 19)}
                producer.send_batch({**block, **marks, "episode_id": np.arange(_BLOCK) + number // 20 * _BLOCK})


def peak_mib(job: str, folder: Path, blocks: int) -> int:
    if job == "convert HDF5":
        from tfstream.cli import main

        with contextlib.redirect_stdout(sys.stderr):
            main(["convert", str(folder / "input.h5"), str(folder / "out")], standalone_mode=False)
    elif job == "export RLDS":
        datasets.export(folder / "root", "s", folder / "out", format="rlds")
    else:
        samples = itertools.chain.from_iterable(itertools.repeat(workloads.samples("signal", _BLOCK), blocks))
        datasets.write(folder / "out", {"train": samples}, schema=SCHEMA, shuffle=0 if "shuffled" in job else None)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def measure(scale: float = 1.0, rounds: int = 3) -> dict[str, list[Result]]:
    scratch = functools.partial(tempfile.TemporaryDirectory, prefix="tfstream-benchmark-")
    with scratch() as folder:
        speed = in_new_process(beside_tfds, Path(folder), int(10_000 * scale), rounds)
    memory, blocks = [], 20 * max(round(scale), 1)
    for job in JOBS:
        peaks = []
        for size in (blocks, 10 * blocks):
            with scratch() as folder:
                prepare(job, Path(folder), size)
                peaks.append(in_new_process(peak_mib, job, Path(folder), size))
        memory.append({"name": job, "samples": blocks * _BLOCK, "peak_mib": peaks[0], "peak_mib_at_10x": peaks[1]})
    return {"speed": speed, "memory": memory}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of samples")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    results = measure(arguments.scale, arguments.rounds)
    show(arguments, results, _lines(results))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    yield from map(against_peer, results["speed"])
    for r in results["memory"]:
        yield f"{r['name']:<17}{r['peak_mib']:>4} MiB for {r['samples']:,} signals, {r['peak_mib_at_10x']} MiB for 10x"


if __name__ == "__main__":
    main()
