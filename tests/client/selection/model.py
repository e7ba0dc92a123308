"""A plain Python model of selection, and random streams and conditions to compare the real one with."""

import math
from types import SimpleNamespace

import numpy as np

import tfstream
from tests.client.reading import write
from tfstream.client.id_hash import unit_hash
from tfstream.client.sources.source_set import SourceSet
from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.write.housekeeping import retention

SAMPLE_TESTS = [
    "version >= 3",
    "1 < version <= 4",
    "version % 2 == step % 2",
    "version * 100 - 300 > step",
    "task == 'pick'",
    "task not in ('pick', 'pour')",
    "reward < 0",
    "is_last",
]
ID_TESTS = ["episode.hash < 0.5", "episode.id % 3 == 1", "episode.id in [1, 2, -3, 5, 8, 13, 21, 34, 55, 89]"]
ANNOTATION_TESTS = [
    "episode.score > 1",
    "episode.score != 2",
    "episode.score is None",
    "episode.score == 'bad'",
    "episode.score in (1, 'bad')",
    "episode.score >= version",
    "episode.good",
    "episode.good is not None",
]
FINAL_TESTS = ["episode.length > 4", "episode.total_reward > 0.3", "episode.terminated", "step == episode.length - 2"]
ALL_TESTS = [*SAMPLE_TESTS, *ID_TESTS, *ANNOTATION_TESTS, *FINAL_TESTS, "episode.complete", "True"]


def random_condition(random, depth=2):
    kind = random.choice(["test", "test", "and", "or", "not"]) if depth else "test"
    if kind == "test":
        return random.choice(ALL_TESTS)
    if kind == "not":
        return f"not ({random_condition(random, depth - 1)})"
    return f"({random_condition(random, depth - 1)}) {kind} ({random_condition(random, depth - 1)})"


def random_rows(random, count, lanes=3, reused=0.2):
    """Interleaved episodes. Some reuse an id, skip or swap steps, or never end."""
    queues = [[] for _ in range(lanes)]
    rows = []
    while len(rows) < count:
        queue = random.choice(queues)
        if not queue:
            numbers = list(range(random.randint(1, 9)))
            fault = random.random()
            if fault < 0.05:
                numbers[0] += 1
            elif fault < 0.1 and len(numbers) > 2:
                numbers[:2] = 1, 0
            episode = random.randint(-5, 5) if random.random() < reused else len(rows) + 6
            queue += [(episode, step, fault < 0.95 and n == len(numbers) - 1) for n, step in enumerate(numbers)]
        episode, step, last = queue.pop(0)
        rows.append(
            {
                "episode_id": episode,
                "step": step,
                "is_last": last,
                "is_terminal": last and random.random() < 0.5,
                "reward": float(np.float32(random.uniform(-1, 1) * 10 ** random.randint(-9, 1))),
                "version": random.randint(0, 5),
                "task": random.choice(["pick", "place", "pour"]),
            }
        )
    return rows


def random_values(random):
    return random.choice([{"score": random.choice([0, 1, 2, 2.5, "bad", None])}, {"good": random.random() < 0.6}])


def write_rows(target, stream, rows, **options):
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    narrow = {"reward": np.array(columns["reward"], np.float32), "version": np.array(columns["version"], np.uint8)}
    write(target, stream, {**columns, **narrow}, **options)


def trim(root, stream, keep):
    """Deletes all but the newest `keep` sealed shards, as retention does. Returns the first offset."""
    for shard in tfstream.open(root, stream).shards()[:-keep]:
        retention.delete(StreamFolder(root, stream), shard.first, Disk())
    return tfstream.open(root, stream).first


def feed_of(source, stream):
    sources = SourceSet(source, stream)
    feed = sources.all[0]
    feed.sources = sources  # which closes the feed when it is dropped
    feed.refresh()
    return feed


class Loose:
    """An annotation's value. A comparison that Python would refuse is false."""

    def __init__(self, value):
        self.value = value

    def __bool__(self):
        return bool(self.value)

    def __eq__(self, other):
        return self.value == other

    def __gt__(self, other):
        return isinstance(self.value, int | float) and self.value > other

    def __ge__(self, other):
        return self > other or self == other


def episodes_of(stored, annotations=()):
    """`stored` has the rows by offset. `annotations` are pairs of an id and values."""
    found, running, values = [], {}, {}
    for episode, given in annotations:
        values.setdefault(episode, {}).update(given)
    for offset, row in stored.items():
        if row["episode_id"] not in running:
            found.append(running.setdefault(row["episode_id"], SimpleNamespace(id=row["episode_id"], offsets=[])))
        running[row["episode_id"]].offsets.append(offset)
        if row["is_last"]:
            del running[row["episode_id"]]
    for episode in found:
        rows = [stored[offset] for offset in episode.offsets]
        episode.offsets.sort(key=lambda offset: stored[offset]["step"])
        episode.length = len(rows)
        counted = sorted(row["step"] for row in rows) == list(range(len(rows)))
        episode.complete = rows[-1]["is_last"] and rows[-1]["step"] == len(rows) - 1 and counted
        episode.terminated = rows[-1]["is_terminal"]
        episode.total_reward = 0.0
        for row in rows:
            episode.total_reward += row["reward"]
        episode.hash = float(unit_hash(np.array([episode.id]))[0])
        episode.annotations = {name: value for name, value in values.get(episode.id, {}).items() if value is not None}
        episode.score, episode.good = (Loose(episode.annotations.get(name)) for name in ("score", "good"))
    return found


def selected(where, stored, annotations=(), exclude=(), start=0, stop=math.inf):
    code = compile((where or "True").replace(" is ", ".value is "), "where", "eval")
    final = any(fact in (where or "") for fact in ("length", "total_reward", "terminated"))
    return sorted(
        offset
        for episode in episodes_of(stored, annotations)
        if episode.id not in exclude and (episode.complete or not final)
        for offset in episode.offsets
        if start <= offset < stop and eval(code, {"episode": episode, **stored[offset]})
    )
