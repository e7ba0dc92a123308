"""Episodes with each kind of shape, and the windows that tf.data and Ray must make of them, which are a Reader's."""

import numpy as np

import tfstream
from tests.client.reading import interleaved, steps
from tfstream import Field
from tfstream.schema import tree

SCHEMA = {"x": Field("float32", (2,)), "arm": {"points": Field("int32", (None, 2))}, "words": Field(str, (None,))}
QUERIES = [
    {"where": "episode.good and step > 0"},
    {"window": 3, "stride": 2},
    {"window": 2, "pad": True, "where": "t % 3 > 0"},
    {"window": {"arm": range(-2, 1), "t": [0, 2], "name": [1], "words": [0, 1]}, "pad": True, "where": "episode.good"},
    {"window": "episode", "where": "episode.length > 2"},
]


def write(root):
    columns = steps(interleaved([4, 1, 7, 3, 2, 9, 5]))
    t = np.arange(len(columns["step"]))
    columns.update(t=t, x=np.float32(t[:, None] + [0, 0.5]), name=t.astype(str))
    columns.update(arm={"points": [np.full((n % 3, 2), n, np.int32) for n in t]}, words=[["w"] * (n % 2) for n in t])
    with tfstream.Producer(root, "s", schema=SCHEMA) as producer:
        producer.send_batch(columns)
    stream = tfstream.open(root, "s")
    for episode in stream.episodes()[::2]:
        stream.annotate(episode.id, good=True)
    return root


def annotate_the_rest(root):
    stream = tfstream.open(root, "s")
    for episode in stream.episodes():
        stream.annotate(episode.id, good=True)


def plain(value):
    """Nested lists, with bytes for strings."""
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if isinstance(value, list) or np.ndim(value):
        return [plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def expected(root, **arguments):
    """Each column by its key, as nested lists."""
    columns = {}
    for batch in tfstream.Reader(root, "s", follow=False, **arguments):
        for path, column in tree.leaves({**batch, "window_mask": batch.mask} if arguments.get("pad") else batch):
            columns.setdefault(tree.key_of(path), []).extend(plain(column))
    return columns
