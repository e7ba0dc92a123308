"""One small stream with video, for the tests of all that reads it."""

import numpy as np

import tfstream
from tests import filming
from tests.client.reading import expire, lose

STEPS = [(episode, step, step == 9) for pair in (0, 3) for step in range(10) for episode in range(pair, pair + 3)]
ALL = list(range(len(STEPS)))


class Filmed:
    """The stream "s": three episodes at a time, in shards that are shorter than a chain. `t` is the offset."""

    def __init__(self, root):
        self.root = root
        with tfstream.Producer(root, "s", schema=filming.schema(), shard_bytes=3000) as producer:
            for t, step in enumerate(STEPS):
                producer.send({**filming.sample(*step), "t": t, "note": "x" * (t % 3)})
        self.columns = tfstream.open(root, "s").read()
        filming.assert_right(self.columns)
        self._gone = set()

    def shards(self):
        return tfstream.open(self.root, "s").shards()

    def offsets(self, got):
        """Checks that columns, or samples or batches, have a Reader's frames, bit for bit. Returns their offsets."""
        found = []
        for part in [got] if isinstance(got, dict) else got:
            t = np.asarray(part["t"])
            cameras = part.keys() & set(filming.CAMERAS)
            assert cameras and all(np.array_equal(part[key], self.columns[key][t]) for key in cameras)
            found += t.ravel().tolist()
        return found

    def trim(self):
        first = self.shards()[1].first
        expire(self.root, first)
        self._gone.update(range(first))

    def damage(self):
        """Loses a keyframe of episode 4, and a later frame of episode 3."""
        lose(self.root, "s", [31, 45])
        self._gone.update([31, 45])

    def stored(self):
        return [t for t in ALL if t not in self._gone]

    def decodable(self):
        """A model: each episode has a keyframe at every fourth step."""
        chains = [[STEPS.index((e, s, s == 9)) for s in range(step - step % 4, step + 1)] for e, step, _ in STEPS]
        found = [t for t, chain in enumerate(chains) if self._gone.isdisjoint(chain)]
        assert found != self.stored()
        return found
