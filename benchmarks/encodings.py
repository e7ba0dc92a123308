"""What each encoding saves and costs: `python -m benchmarks.encodings [--json]`.

Times are CPU microseconds for one value, on one thread, each the least of its turns. Encoding is from an array to its
record, and decoding from a batch of records to its column. `threads` is how much sooner the default threads finish.
The rows `blosc2` are the bare library, with zstd at its default level and shuffle. `benchmarks.video` measures h264.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import blosc2
import numpy as np

from benchmarks import camera, workloads
from benchmarks.command_line import parser_for, show
from tfstream import Field
from tfstream.schema.encodings import parallel
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder

TURNS = 5
LOSSLESS = ("raw", "zlib", "shuffle")
WORKLOADS: dict[str, tuple[Callable[[], Any], tuple[str, ...]]] = {
    "atari": (lambda: workloads.atari(1024)["observation"], (*LOSSLESS, "png")),
    "field 256x256": (lambda: workloads.field(16, (256, 256)), (*LOSSLESS, "blosc2")),
    "field 64x64x64": (lambda: workloads.field(4, (64, 64, 64), steps=5), (*LOSSLESS, "blosc2")),
    "depth": (lambda: workloads.depth(12), (*LOSSLESS, "png", "blosc2")),
    "camera": (lambda: np.concatenate([c[::25] for c in camera.frames().values()]), (*LOSSLESS, "png", "jpeg")),
}


def least(job: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    best = math.inf
    for _ in range(TURNS):
        began = clock()
        job()
        best = min(best, clock() - began)
    return best


def figures(values: Any, size: int, encode: Callable[[], object], decode: Callable[[], object]) -> dict[str, float]:
    return {
        "kB": round(size / len(values) / 1000, 2),
        "ratio": round(values.nbytes / size, 2),
        "encode": round(1e6 * least(encode) / len(values), 1),
        "decode": round(1e6 * least(decode) / len(values), 1),
    }


def ours(values: Any, encoding: str) -> dict[str, float]:
    schema = Schema.of({"x": Field(values.dtype, values.shape[1:], encoding=encoding)})
    packer, encoder, decoder = Packer(schema), Encoder(schema), Decoder(schema)

    def encode() -> Any:
        return encoder.encode(packer.rows({"x": values}))

    def decode() -> Any:
        return decoder.decode(records)["x"]

    records = encode()
    assert encoding == "jpeg" or decode().tobytes() == values.tobytes()
    with mock.patch.dict(os.environ, {parallel.VARIABLE: "1"}):
        result = figures(values, len(records.data), encode, decode)
        alone = least(decode, time.perf_counter)
    return {**result, "threads": round(alone / least(decode, time.perf_counter), 2)}


def peer(values: Any) -> dict[str, float]:
    def encode() -> list[Any]:
        options = {"codec": blosc2.Codec.ZSTD, "filters": [blosc2.Filter.SHUFFLE], "filters_meta": [0], "clevel": 5}
        return [blosc2.compress2(value, typesize=values.itemsize, nthreads=1, **options) for value in values]

    stored = encode()
    return figures(values, sum(map(len, stored)), encode, lambda: [blosc2.decompress2(s, nthreads=1) for s in stored])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--part", action="append", choices=WORKLOADS, help="run only this workload; may be repeated")
    arguments = parser.parse_args()
    results = {}
    for name in arguments.part or WORKLOADS:
        make, encodings = WORKLOADS[name]
        values = make()
        for encoding in encodings:
            results[f"{name}, {encoding}"] = peer(values) if encoding == "blosc2" else ours(values, encoding)
    lines = (f"{name:26}" + "".join(f"{k} {v:<10,}" for k, v in row.items()) for name, row in results.items())
    show(arguments, results, lines)


if __name__ == "__main__":
    main()
