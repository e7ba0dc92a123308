"""Replay from a root against TorchRL's memory-mapped buffer: `python -m benchmarks.replay [--json]`.

Both draw batches of 256 from the same samples, in files that are in the page cache, and take turns. Rates are draws/s.
tfstream checks the CRCs of every record; TorchRL has none. TorchRL's figure is the better of one thread and all.
The `atari` cases compare a replay through a daemon with one from its root: single `zlib` frames, and stacks of 4.
Needs `pip install torchrl ale-py`.
"""

from __future__ import annotations

import argparse
import functools
import json
import logging
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, RandomSampler, SliceSampler, TensorDictReplayBuffer

import tfstream
from benchmarks import workloads
from benchmarks.systems.ours import Tfstream
from benchmarks.turns import calls_per_second

BATCH = 256
EPISODE = 200
TURNS = 7
ATARI_STEPS = 20_000
THREADS = (torch.get_num_threads(), 1)


@dataclass(frozen=True)
class Case:
    workload: str
    samples: int
    target: float
    window: int | None = None


CASES = {
    "step": Case("step", 1_000_000, 2.0),
    "signal": Case("signal", 30_000, 1.0),
    "frame": Case("frame", 2_000, 2.0),
    "windows": Case("step", 1_000_000, 2.0, window=16),
}
ATARI_STACKS = {"atari": 1, "atari_stacks": 4}


def measure(case: Case, folder: Path, seconds: float) -> dict[str, Any]:
    columns = workloads.columns(case.workload, case.samples)
    if case.window:
        episode, step = np.divmod(np.arange(case.samples), EPISODE)
        columns.update(episode_id=episode, step=step, is_last=step == EPISODE - 1)
    with tfstream.Producer(folder / "root", "bench", schema=workloads.SCHEMAS[case.workload]) as producer:
        producer.send_batch(columns)
    replay = tfstream.Replay(folder / "root", "bench", batch_size=BATCH, window=case.window, seed=0)

    # With cache_values, the slice sampler finds the episodes once instead of for every batch: its fastest setting.
    sampler = SliceSampler(slice_len=case.window, traj_key="episode_id", cache_values=True) if case.window else None
    storage = LazyMemmapStorage(case.samples, scratch_dir=folder / "torchrl")
    rows = BATCH * (case.window or 1)
    buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler or RandomSampler(), batch_size=rows)
    buffer.extend(TensorDict({key: torch.from_numpy(column) for key, column in columns.items()}, [case.samples]))

    check(replay.sample(), columns, case)
    check(buffer.sample(), columns, case)
    turns = []
    for _ in range(1 + TURNS):
        theirs = []
        for threads in THREADS:
            torch.set_num_threads(threads)
            theirs.append(rate(buffer.sample, seconds))
        turns.append((rate(replay.sample, seconds), *theirs))
    ours, *peers = (statistics.median(rates) for rates in zip(*turns[1:], strict=True))  # the first turn warms up
    best = max(peers)
    return {"tfstream": round(ours), "torchrl": round(best), "ratio": round(ours / best, 2), "target": case.target}


def through_daemon(stack: int, folder: Path, seconds: float) -> dict[str, Any]:
    columns = atari_columns()
    window = {"observation": range(1 - stack, 1)} if stack > 1 else None
    schema = {"observation": tfstream.Field("uint8", (84, 84), encoding="zlib")}
    daemon = Tfstream(folder, "step")
    try:
        with tfstream.Producer(daemon.ingest, "atari", schema=schema) as producer:
            producer.send_batch(columns)
        replays = [
            tfstream.Replay(source, "atari", batch_size=BATCH, window=window, pad=bool(window), seed=0)
            for source in (daemon.reader, folder)
        ]
        for batch in (replay.sample() for replay in replays):
            newest = batch["observation"].reshape(BATCH, stack, 84, 84)[:, -1]
            assert np.array_equal(newest, columns["observation"][batch.offsets])
        turns = [[rate(replay.sample, seconds) for replay in replays] for _ in range(1 + TURNS)]
    finally:
        daemon.close()
    remote, local = (statistics.median(rates) for rates in zip(*turns[1:], strict=True))
    return {"daemon": round(remote), "root": round(local), "ratio": round(remote / local, 2), "target": 0.7}


@functools.cache
def atari_columns() -> dict[str, Any]:
    return workloads.atari(ATARI_STEPS)


def check(batch: Any, columns: dict[str, Any], case: Case) -> None:
    """Both sides must really deliver the samples."""
    rows = np.asarray(batch[workloads.counter(case.workload)]).reshape(BATCH, case.window or 1)
    assert (np.diff(rows) == 1).all()
    for key, column in columns.items():
        assert np.array_equal(np.asarray(batch[key]).ravel(), column[rows].ravel()), key


def rate(draw: Callable[[], Any], seconds: float) -> float:
    return BATCH * calls_per_second(draw, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = {name: functools.partial(measure, case) for name, case in CASES.items()}
    cases |= {name: functools.partial(through_daemon, stack) for name, stack in ATARI_STACKS.items()}
    parser.add_argument("--case", action="append", choices=cases, help="run only this case; may be repeated")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of one turn")
    parser.add_argument("--folder", help="where the files go, by default the temporary folder")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)  # it logs to standard output
    results = {}
    for name in arguments.case or cases:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            results[name] = cases[name](Path(folder), arguments.seconds)
    if arguments.json:
        print(json.dumps(results, indent=2))
        return
    for name, row in results.items():
        print(f"{name:14}" + "".join(f"{key:>10} {value:<10,}" for key, value in row.items()))


if __name__ == "__main__":
    main()
