"""Runs in LeRobot's environment: trains, edits and reads the datasets that `job.json` lists, and saves what it got."""

import json
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets import dataset_tools
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.scripts import lerobot_train


def load(folder, **options):
    return LeRobotDataset(f"local/{folder}", root=folder, video_backend="pyav", **options)


def train(arguments):
    """The loss of each step."""
    losses = []
    update = lerobot_train.update_policy

    def recorded(*args, **kwargs):
        result = update(*args, **kwargs)
        losses.append(result[0].loss.val)
        return result

    sys.argv = arguments
    lerobot_train.update_policy = recorded
    lerobot_train.main()
    lerobot_train.update_policy = update
    return losses


job = json.loads(Path("job.json").read_text())
results = {"losses": [train(arguments) for arguments in job["train"]]}
results["filtered"] = load("renamed", episode_filter=lambda episode: episode["annotations/success"]).episodes
dataset_tools.delete_episodes(load("renamed"), [1], "deleted", "local/deleted")
dataset_tools.split_dataset(load("stacking"), {"first": [0], "rest": [1, 2]}, "split")
dataset_tools.merge_datasets([load("parts/train"), load("parts/test")], "local/merged", "merged")
for name, (folder, rows, deltas) in job["read"].items():
    dataset = load(folder, delta_timestamps=deltas)
    items = [dataset[row] for row in rows or range(len(dataset))]
    np.savez(name, **{key: np.array([np.asarray(item[key]) for item in items]) for key in items[0]})
Path("results.json").write_text(json.dumps(results))
