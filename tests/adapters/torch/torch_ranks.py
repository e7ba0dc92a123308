"""A trainer for torchrun, which notes in its checkpoint every sample that all ranks have trained on."""

import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import tfstream
from tfstream.adapters.torch import ReplayDataset, StreamDataset, TFRecordDataset


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def save(value, path):
    if dist.get_rank() == 0:
        torch.save(value, path.with_suffix(".new"))
        path.with_suffix(".new").rename(path)


def failure(call):
    try:
        call()
    except tfstream.Error as error:
        return str(error)


def train(source, folder, batch_size, hang_at):
    checkpoint = folder / "checkpoint"
    state = torch.load(checkpoint) if checkpoint.exists() else {"epoch": 0, "data": "earliest", "seen": [[], []]}
    dataset = StreamDataset(source, "s", batch_size=batch_size, start=state["data"], follow=False, shuffle=7)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    for epoch in range(state["epoch"], 2):
        dataset.set_epoch(epoch)
        steps = len(loader)
        for step, batch in enumerate(loader, 1):
            state["seen"][epoch] += [t for part in gathered(batch["t"].tolist()) for t in part]
            state["epoch"], state["data"] = epoch, batch.position
            if step % 5 == 0 or step == steps:
                save(state, checkpoint)
            if step == hang_at:
                save(gathered(os.getpid()), folder / "pids")
                threading.Event().wait()
        assert step == steps


def main(source, folder, batch_size, hang_at):
    early_stream, early_files = StreamDataset(source, "s", batch_size=1), TFRecordDataset(folder / "a.tfrecord", None)
    dist.init_process_group("gloo")
    train(source, folder, batch_size, hang_at)
    pair = dist.new_group([1, 2])
    group = {"group": pair} if dist.get_rank() else {"world_size": 1}
    spawned = DataLoader(early_files, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    report = {
        "files": [int(sample["t"][0]) for sample in (early_files if dist.get_rank() else spawned)],
        "replay": next(iter(ReplayDataset(source, "s", batch_size=16, seed=0)))["t"].tolist(),
        "group": next(iter(StreamDataset(source, "s", batch_size=2, follow=False, **group)))["t"].tolist(),
        "early": failure(lambda: next(iter(early_stream))),
        "absent": failure(lambda: StreamDataset(source, "absent", batch_size=1, follow=False)),
    }
    save(gathered(report), folder / "report")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
