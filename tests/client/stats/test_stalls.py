"""Which values count as having stopped."""

import numpy as np
import pytest

from tfstream import Field
from tfstream.client.stats.stalls import Stall, StallFinder
from tfstream.schema.arrays import objects
from tfstream.schema.schema import Schema

SCHEMA = Schema.of(
    {
        "episode_id": Field("int64"),
        "is_last": Field("bool"),
        "camera": Field("uint8", (16, 16)),
        "joints": Field("float32", 3),
        "reward": Field("float32"),
        "task": Field("str"),
        "wave": Field("complex128"),
        "points": Field("float32", (None, 2)),
    }
)


def healthy(ids):
    rng = np.random.default_rng(0)
    n = len(ids)
    return {
        "episode_id": ids,
        "is_last": np.zeros(n, bool),
        "camera": rng.integers(0, 256, (n, 16, 16), np.uint8),
        "joints": rng.random((n, 3), np.float32),
        "reward": (np.arange(n) == 40).astype(np.float32),
        "task": objects(f"task {episode}" for episode in ids),
        "wave": rng.random(n) * 1j,
        "points": objects(rng.random((row % 3 + 1, 2), np.float32) for row in range(n)),
    }


def stalls_in(columns, size):
    finder = StallFinder(SCHEMA)
    for start in range(0, len(columns["task"]), size):
        part = {key: column[start : start + size] for key, column in columns.items()}
        finder.add(part, start + np.arange(len(part["task"])))
    return finder.look()


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_one_frozen_simulator_shows_among_three(size):
    columns = healthy(np.arange(300) % 3)
    assert stalls_in(columns, size) == {}
    columns["camera"][100::3] = 0
    columns["joints"][152::3, 2] = np.nan
    assert stalls_in(columns, size) == {"camera": Stall("camera", [], 100, 1), "joints": Stall("joints", [2], 152, 2)}
    columns["camera"][298] = 1
    columns["is_last"][299] = True
    assert stalls_in(columns, size) == {}


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_frozen_simulator_keeps_its_mark_in_its_later_episodes(size):
    rows = np.arange(400)
    columns = healthy(1000 - rows // 75 * 3 - rows % 3)
    columns["is_last"] = rows % 75 >= 72
    columns["camera"][181::3] = 0
    assert stalls_in(columns, size) == {"camera": Stall("camera", [], 181, 984)}


def test_a_stall_shows_through_short_episodes():
    columns = healthy(np.arange(300) // 15)
    columns["is_last"][14::15] = True
    columns["wave"][200:] = 1
    assert stalls_in(columns, 64) == {"wave": Stall("wave", [], 200, None)}
