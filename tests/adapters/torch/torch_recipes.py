"""The recipes of docs/training.md, and the datasets and the model that the tests give them."""

import ast
import os

import numpy as np
import torch

import tfstream
from tests.client.reading import lose
from tests.support import blocks_of
from tfstream.adapters.torch import MultiTFRecordDataset, StreamDataset, TFRecordDataset

COUNT, BATCH = 80, 4
KINDS = "stream", "files", "mix"


def recipe(name):
    """A function of the page, with the imports and classes of its example."""
    (block,) = (block for block in blocks_of("docs/training.md") if f"def {name}(" in block)
    definitions = [node for node in ast.parse(block).body if not isinstance(node, ast.Expr)]
    names = {"torch": torch, "os": os, "__name__": __name__}
    exec(compile(ast.Module(definitions, []), "docs/training.md", "exec"), names)
    return names[name]


def write(folder):
    with tfstream.Producer(folder / "root", "s") as producer:
        producer.send_batch({"t": np.arange(COUNT)})
    # The same numbers, among samples that a condition leaves out and a gap.
    rows = np.arange(2 * COUNT)
    with tfstream.Producer(folder / "root", "marked") as producer:
        producer.send_batch({"episode_id": rows % 2, "step": rows // 2, "t": rows // 2})
    tfstream.open(folder / "root", "marked").annotate(0, good=True)
    lose(folder / "root", "marked", [31, 33])
    for number, (start, stop) in enumerate([(0, 24), (24, 32), (32, COUNT)]):
        tfstream.tfrecord.write(folder / f"part-{number}.tfrecord", {"t": np.arange(start, stop)})
    return folder


def write_uneven(folder):
    """Files of unlike sizes, with no index."""
    for count in 49, 50, 51:
        (folder / f"uneven-{count}").mkdir()
        for number, (start, stop) in enumerate([(0, 7), (7, 30), (30, count)]):
            tfstream.tfrecord.write(folder / f"uneven-{count}/{number}.tfrecord", {"t": np.arange(start, stop)})
            (folder / f"uneven-{count}/{number}.tfindex").unlink()


def dataset_of(kind, folder, **options):
    if kind == "stream":
        return StreamDataset(folder / "root", "s", batch_size=BATCH, **{"follow": False, "shuffle": 1, **options})
    if kind == "selected":
        options = {"follow": False, "shuffle": 1, "where": "episode.good", "on_gap": "skip", **options}
        return StreamDataset(folder / "root", "marked", batch_size=BATCH, **options)
    options = {"shuffle_queue_size": 6, "seed": 1, "schema": True, **options}
    if kind == "files":
        return TFRecordDataset(folder / "part-*.tfrecord", **options)
    return MultiTFRecordDataset(str(folder / "part-{}.tfrecord"), None, {0: 1, 1: 2, 2: 3}, infinite=False, **options)


def loader_of(kind, folder, workers=0, persistent=False, make=torch.utils.data.DataLoader, **options):
    size = None if kind in ("stream", "selected") else BATCH
    return make(dataset_of(kind, folder, **options), size, num_workers=workers, persistent_workers=persistent)


class Passing(torch.utils.data.IterableDataset):
    """A user's wrapper that passes the state on."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return map(dict, self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Crash(Exception):
    pass


class Recorder(torch.nn.Linear):
    """A model that notes the samples of each step, and crashes after so many."""

    def __init__(self, steps=None):
        super().__init__(1, 1)
        self.steps = steps
        self.seen = []

    def forward(self, batch):
        if len(self.seen) == self.steps:
            raise Crash
        self.seen.append(batch["t"].tolist())
        return super().forward(batch["t"].to(self.weight.dtype)[:, None] / COUNT).square().mean()


def run(train, steps=None):
    """The samples of each step of `train(model)`."""
    model = Recorder(steps)
    try:
        train(model)
    except Crash:
        pass
    else:
        assert steps is None
    return model.seen


def crashed_and_resumed(train, saved):
    """The same, when the job crashes a step after its checkpoint of step `saved`, and is started again."""
    return run(train, saved + 1)[:saved] + run(train)


def assert_epochs(ranks, epochs, count=COUNT):
    """That the steps of all ranks make so many passes, each in another order."""
    assert len({len(steps) for steps in ranks}) == 1, ranks
    seen = [t for step in zip(*ranks, strict=True) for batch in step for t in batch]
    assert len(seen) == epochs * count, ranks
    passes = [tuple(seen[start : start + count]) for start in range(0, len(seen), count)]
    assert [sorted(one) for one in passes] == [list(range(count))] * epochs, ranks
    assert len(set(passes)) == epochs, ranks
