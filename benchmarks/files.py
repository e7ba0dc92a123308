"""`tfstream.tfrecord` beside TensorFlow and the `tfrecord` package: python -m benchmarks.files [--json]

The two sides take turns, and each counts with its best round. Files are read from the page cache. Our writer
also writes an index and syncs to disk; TensorFlow's does neither. Our readers check every CRC.
"""

from __future__ import annotations

import collections
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.command_line import against_peer, parser_for, show
from tfstream import compat, tfrecord

Result = dict[str, Any]
Run = Callable[[], int]
"""Does the work once, and returns the number of samples."""


def compare(name: str, ours: Run, peer: str, theirs: Run, rounds: int, target: float | None = None) -> Result:
    rates = [0.0, 0.0]
    for _ in range(rounds):
        for side, run in enumerate((ours, theirs)):
            start = time.perf_counter()
            count = run()
            rates[side] = max(rates[side], count / (time.perf_counter() - start))
    return {
        "name": name,
        "samples_per_second": round(rates[0]),
        "peer": peer,
        "peer_samples_per_second": round(rates[1]),
        "ratio": round(rates[0] / rates[1], 2),
        "target": target,
    }


def beside_tensorflow(folder: Path, scale: float, rounds: int) -> list[Result]:
    os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2", CUDA_VISIBLE_DEVICES="")
    import tensorflow as tf

    schema, count = workloads.SCHEMAS["step"], int(100_000 * scale)
    columns, samples = workloads.columns("step", 10 * count), workloads.samples("step", count)
    ours, theirs = folder / "ours.tfrecord", str(folder / "theirs.tfrecord")

    def write_theirs(count: int, path: str = theirs, options: str = "") -> int:
        with tf.io.TFRecordWriter(path, options) as writer:
            for sample in samples[:count]:
                floats = {
                    "obs": sample["obs"].tolist(),
                    "action": sample["action"].tolist(),
                    "reward": [sample["reward"]],
                }
                feature = {key: tf.train.Feature(float_list=tf.train.FloatList(value=v)) for key, v in floats.items()}
                for key in ("done", "t"):
                    feature[key] = tf.train.Feature(int64_list=tf.train.Int64List(value=[int(sample[key])]))
                writer.write(tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString())
        return count

    def load_theirs(path: str, compression: str = "") -> int:
        spec = {
            key: tf.io.FixedLenFeature(f.shape, "float32" if f.dtype.kind == "f" else "int64")
            for key, f in schema.items()
        }
        dataset = tf.data.TFRecordDataset(path, compression, buffer_size=1 << 20).batch(4096)
        dataset = dataset.map(lambda batch: tf.io.parse_example(batch, spec), num_parallel_calls=tf.data.AUTOTUNE)
        batches = list(dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())
        return checked({key: np.concatenate([batch[key] for batch in batches]) for key in spec})

    def checked(loaded: dict[str, Any]) -> int:
        if not np.array_equal(loaded["t"].reshape(-1), np.arange(len(loaded["t"])) % count):
            raise AssertionError("the samples that were read are not those that were written")
        return len(loaded["t"])

    def short() -> int:
        return write_theirs(count // 5)

    writer = "tf.io.TFRecordWriter"
    results = [
        compare("step: write columns", lambda: tfrecord.write(ours, columns), writer, short, rounds, 30),
        compare("step: write samples", lambda: tfrecord.write(ours, samples, schema=schema), writer, short, rounds),
    ]
    # Files that follow each other are a file, and five copies outweigh the time that tf.data takes to start.
    zipped = theirs + ".gz"
    for path, options in ((theirs, ""), (zipped, "GZIP")):
        write_theirs(count, path, options)
        Path(path).write_bytes(Path(path).read_bytes() * 5)
    loads: list[tuple[str, Run, Run, float | None]] = [
        ("", lambda: checked(tfrecord.load(theirs, schema)), lambda: load_theirs(theirs), 3),
        (", no schema", lambda: checked(tfrecord.load(theirs)), lambda: load_theirs(theirs), 3),
        (", GZIP", lambda: checked(tfrecord.load(zipped, schema)), lambda: load_theirs(zipped, "GZIP"), None),
    ]
    for variant, run, peer, target in loads:
        results.append(compare(f"step: load TensorFlow's file{variant}", run, "tf.data, batched", peer, rounds, target))
    return results


def beside_tfrecord(folder: Path, scale: float, rounds: int) -> list[Result]:
    from tfrecord.reader import tfrecord_loader
    from tfrecord.writer import TFRecordWriter

    def count(samples: Iterator[Any]) -> int:
        ((number, last),) = collections.deque(enumerate(samples, 1), 1)
        if np.ravel(last["t"])[0] != distinct - 1 or number % distinct:
            raise AssertionError("the samples that were read are not those that were written")
        return number

    distinct = int(5_000 * scale)
    steps, kinds = str(folder / "steps.tfrecord"), {"obs": "float", "action": "float", "reward": "float", "t": "int"}
    pairs = [{key: (step[key], kind) for key, kind in kinds.items()} for step in workloads.samples("step", distinct)]

    def write(writer_class: Any) -> int:
        writer = writer_class(steps)
        for pair in pairs * 4:
            writer.write(pair)
        writer.close()
        return 4 * distinct

    moved: list[tuple[str, Run, Run]] = [
        ("TFRecordWriter", lambda: write(compat.TFRecordWriter), lambda: write(TFRecordWriter)),
        (
            "tfrecord_loader",
            lambda: count(compat.tfrecord_loader(steps, None, kinds)),
            lambda: count(tfrecord_loader(steps, None, kinds)),
        ),
    ]
    results = [compare(f"step: compat.{name}", ours, "tfrecord", theirs, rounds) for name, ours, theirs in moved]
    for name, keys, size in (("caption", ("tokens", "jpeg", "t"), 5_000), ("tokens", ("tokens", "t"), 20_000)):
        path = str(folder / f"{name}.tfrecord")
        schema = {key: workloads.SCHEMAS["caption"][key] for key in keys}
        description = {key: "byte" if key == "jpeg" else "int" for key in keys}
        writer = TFRecordWriter(path)
        samples = workloads.samples("caption", distinct)
        for sample in samples * (size // 5_000):
            writer.write({key: (sample[key], kind) for key, kind in description.items()})
        writer.close()
        for variant, declared in (("", schema), (", no schema", None)):
            results.append(
                compare(
                    f"{name}: read the tfrecord package's file{variant}",
                    lambda path=path, declared=declared: count(tfrecord.read(path, declared)),
                    "tfrecord",
                    lambda path=path, description=description: count(tfrecord_loader(path, None, description)),
                    rounds,
                    1.5,
                )
            )
    return results


def measure(scale: float = 1.0, rounds: int = 3) -> list[Result]:
    results = []
    with tempfile.TemporaryDirectory(prefix="tfstream-benchmark-") as folder:
        # The two peers cannot be imported into one process.
        for part in (beside_tensorflow, beside_tfrecord):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results += pool.submit(part, Path(folder), scale, rounds).result()
    return results


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of samples")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    results = measure(arguments.scale, arguments.rounds)
    show(arguments, results, map(against_peer, results))


if __name__ == "__main__":
    main()
