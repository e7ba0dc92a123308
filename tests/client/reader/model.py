"""A stream of interleaved episodes, and what a Reader must make of it, in plain Python."""

import random
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from tfstream.adapters.ranges import Range

UNROLLS = ("env_id", "env_step")


class Row(NamedTuple):
    n: int  # its offset
    episode_id: int
    step: int
    is_last: bool
    env_id: int
    env_step: int
    v: int


def simulate(count, seed):
    """Rows of four environments. They pause, drop steps and die, and a dead one is replaced."""
    rng, rows, ids = random.Random(seed), [], iter(range(1, 10**6))

    def fresh():
        return {"env_id": -next(ids), "env_step": 0, "episode_id": next(ids), "step": 0, "asleep": 0}

    envs = [fresh() for _ in range(4)]
    while len(rows) < count:
        lane = rng.randrange(4)
        env, luck = envs[lane], rng.random()
        if lane and env["asleep"] > len(rows):
            continue
        last = rng.random() < 0.15
        if luck > 0.02:
            rows.append(Row(len(rows), env["episode_id"], env["step"], last, *map(env.get, UNROLLS), rng.randrange(10)))
        env.update(env_step=env["env_step"] + 1, step=env["step"] + 1)
        if last:
            env.update(episode_id=next(ids), step=0)
        if luck > 0.98:
            envs[lane] = fresh()
        elif luck > 0.96:
            env["asleep"] = len(rows) + 60
    return rows


def columns(rows):
    return {key: np.array(column) for key, column in zip(Row._fields, zip(*rows, strict=True), strict=True)}


def draws(rows, where=None, window=None, stride=1, pad=False, by=("episode_id", "step")):
    """The selected draws among these rows, in order. Each is its current offset, and its offsets by relative step."""
    selects = CONDITIONS[where]
    if window is None:
        return [(row.n, {0: row.n}) for row in rows if selects(row)]
    at = {(getattr(row, by[0]), getattr(row, by[1])): row for row in rows}
    found = []
    for (sequence, step), row in at.items():
        if window == "episode":
            back, ahead = 0, len(rows)
        elif isinstance(window, int):
            back, ahead = 0, window - 1
        else:
            back, ahead = -min(0, *map(min, window.values())), max(0, *map(max, window.values()))
        low = high = 0
        while -low < back and (sequence, step + low - 1) in at:
            low -= 1
        while high < ahead and (sequence, step + high + 1) in at:
            high += 1
        ended = by != UNROLLS and at[sequence, step + high].is_last
        if window == "episode":
            whole = step == 0 and ended
        else:
            whole = (-low == back or (pad and step + low == 0)) and (high == ahead or (pad and ended))
        judged = [at[sequence, step + k] for k in range(high + 1)] if window == "episode" else [row]
        if whole and step % stride == 0 and any(map(selects, judged)):
            found.append((row.n, {k: at[sequence, step + k].n for k in range(low, high + 1)}))
    return sorted(found, key=lambda draw: (max(draw[1].values()), draw[0]))


CONDITIONS = {
    None: lambda row: True,
    "v < 7": lambda row: row.v < 7,
    "v == 3": lambda row: row.v == 3,
    "episode.id % 2 == 0 and step != 1": lambda row: row.episode_id % 2 == 0 and row.step != 1,
}


def check_values(batch, expected, window=None, **_):
    """Checks the field `n` of a batch, and its mask, against the model's draws."""
    for index, offset in enumerate(batch.offsets.tolist()):
        steps, got = expected[offset], batch["n"][index].tolist()
        if window is None:
            assert got == steps[0]
        elif window == "episode":
            assert got == list(steps.values())
        elif isinstance(window, int):
            assert got == [steps.get(k, 0) for k in range(window)]
            assert batch.mask[index].tolist() == [k in steps for k in range(window)]
        else:
            assert got == [steps[min(max(k, min(steps)), max(steps))] for k in window["n"]]
            assert batch.mask["n"][index].tolist() == [k in steps for k in window["n"]]


def currents(batches):
    return [offset for batch in batches for offset in batch.offsets.tolist()]


def loader(source, stream, workers, **options):
    """One rank's batches, as a DataLoader takes them from its workers. Also checks the announced count."""
    whole = Range.of(source, stream, **{"timeout": 60, **options})
    loop = whole.changed(start=whole.start_of(0)) if workers > 1 else whole
    readers = [loop.reader(worker=n, workers=workers) for n in range(workers)]
    batches = [batch for turn in zip_longest(*readers) for batch in turn if batch is not None]
    assert len(batches) == whole.count(None)
    return batches
