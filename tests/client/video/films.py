"""Streams of tiny video, and a plain model of what can be read from them."""

from unittest import mock

import numpy as np

import tfstream
from tests.client.reading import expire
from tfstream import Field
from tfstream.client.producer.finish import finish
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainDecoder, ChainEncoder

CAMERAS = {
    "front": Field("uint8", (16, 18, 3), encoding="h264", options={"keyframes": 5}),
    "wrist": Field("uint8", (15, 16), encoding="h264", options={"keyframes": 3}),
}
SCHEMA = {"episode_id": Field("int64"), "step": Field("int64"), "is_last": Field("bool"), "n": Field("int64")} | CAMERAS


def turns(lanes, count, length=1000):
    """(lane, episode_id, step, is_last) rows of lanes that step together, and whose episodes are out of phase."""
    rows = []
    for n in range(count):
        lane = n % lanes
        episode, step = divmod(n // lanes, length + lane % 4)
        rows.append((lane, episode * lanes + lane, step, step == length + lane % 4 - 1))
    return rows


def random_turns(seed, count, ids):
    """Lanes in bursts. Their `ids` are "own", "reused" by each lane, or "shared" by all at once."""
    random = np.random.default_rng(seed)
    lanes = int(random.integers(2, 7))
    episodes = np.zeros(lanes, int)
    steps = np.zeros(lanes, int)
    rows = []
    while len(rows) < count:
        lane = int(random.integers(lanes))
        for _ in range(random.integers(1, 4)):
            last = random.random() < 0.06
            episode = {"own": episodes[lane] * lanes + lane, "reused": lane, "shared": 0}[ids]
            rows.append((lane, int(episode), int(steps[lane]), last))
            steps[lane] = 0 if last else steps[lane] + 1
            episodes[lane] += last
    return rows[:count]


def send_stored(producer, sample):
    """Sends a sample whose cameras are given as stored values."""
    values = {field.shape: sample[key] for key, field in CAMERAS.items() if key in sample}
    blank = {key: np.zeros(field.shape, np.uint8) for key, field in CAMERAS.items() if key in sample}
    with mock.patch.object(ChainEncoder, "encode", lambda _, pixels: values[pixels.shape]):
        producer.send(sample | blank)


class Film:
    """Writes these rows to a root, with each lane encoded as by a producer of its own. Field `n` is the offset."""

    def __init__(self, root, rows, name="s", unsent=(), finished=True):
        self.root, self.name, self.rows = root, name, []
        self.frames = {key: [] for key in CAMERAS}  # as a decoder of its own gives each lane, in order
        self.needs = []  # for each offset, those of its chains; -1 stands for a row that was never sent
        self._codecs, self._chains = {}, {}
        self.append(rows, unsent)
        if finished:
            finish(root, name)

    def append(self, rows, unsent=()):
        with tfstream.Producer(self.root, self.name, schema=SCHEMA, shard_bytes=16384) as producer:
            for number, (lane, episode, step, last) in enumerate(rows):
                offset = -1 if number in unsent else len(self.rows)
                sample = {"episode_id": episode, "step": step, "is_last": last, "n": offset}
                for key in CAMERAS:
                    sample[key] = self._encode(key, lane, step, offset)
                if offset >= 0:
                    self.rows.append((lane, episode, step, last))
                    self.needs.append({n for key in CAMERAS for n in self._chains[key, lane]})
                    send_stored(producer, sample)

    def _encode(self, key, lane, step, offset):
        field = CAMERAS[key]
        if (key, lane) not in self._codecs:
            self._codecs[key, lane] = ChainEncoder(field), ChainDecoder(field)
        encoder, decoder = self._codecs[key, lane]
        pixels = np.random.default_rng(lane).integers(64, 192, field.shape, np.uint8)
        pixels[:4] = offset * 37 % 256
        if step == 0:
            encoder.restart()
        value = encoder.encode(pixels)
        earlier = self._chains[key, lane] if stored.parse(value)[0].back else []
        self._chains[key, lane] = [*earlier, offset]
        frame = decoder.decode(value)
        if offset >= 0:
            self.frames[key].append(frame)
        return value

    def trim(self, below):
        expire(self.root, below, self.name)
        return tfstream.open(self.root, self.name).first

    def readable(self, first=0, lost=()):
        return [n for n, needs in enumerate(self.needs) if min(needs) >= first and not needs & set(lost)]

    def check(self, batches):
        """Compares every frame with that of its sample, and returns the batches' offsets."""
        offsets = []
        for batch in batches:
            for key in batch.keys() & CAMERAS:
                for numbers, frames in zip(batch["n"], batch[key], strict=True):
                    expected = [self.frames[key][n] for n in np.ravel(numbers)]
                    assert np.array_equal(np.ravel(expected), frames.ravel()), (key, numbers)
            offsets += batch.offsets.tolist()
        return offsets
