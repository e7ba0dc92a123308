"""Streams whose every sample follows from its offset, for the tests of archives."""

import numpy as np

import tfstream
from tests.support import tfstream_command, wait_until
from tfstream.objects.bucket import Bucket
from tfstream.store.archive.upload import Upload
from tfstream.store.format.layout import StreamFolder
from tfstream.store.read.root_source import RootSource

EPISODE = 10


def samples(offsets, width=8):
    offsets = np.asarray(offsets, np.int64)
    return {
        "t": offsets,
        "x": (offsets[:, None] + np.arange(width)).astype(np.float32),
        "episode_id": offsets // EPISODE,
        "step": offsets % EPISODE,
    }


def send(target, start, stop, width=8, stream="s"):
    with tfstream.Producer(target, stream) as producer:
        producer.send_batch(samples(range(start, stop), width))


def checked(batches):
    """The offsets of these batches, once each value is seen to be that of its offset."""
    found = []
    for batch in batches:
        wanted = samples(batch.offsets, batch["x"].shape[1])
        assert all(np.array_equal(batch[key], wanted[key]) for key in wanted)
        found += batch.offsets.tolist()
    return found


def read(source, **options):
    return checked(tfstream.Reader(source, "s", **{"follow": False, "timeout": 120, **options}))


def upload(root, url, stream="s"):
    """Archives a stream that nobody is writing, as a daemon would."""
    state = RootSource(root, stream).refresh()
    copy = Upload(StreamFolder(root, stream), Bucket(url, timeout=60))
    copy.notice(state.end)
    while copy.has_work(state):
        copy.step(state)
    return url


def archive_of(root, url, *ends, width=8):
    """An archive with a shard that ends at each of `ends`."""
    for start, stop in zip((0, *ends), ends, strict=False):
        send(root, start, stop, width)
    return upload(root, url)


def finish(daemon):
    done = tfstream_command("finish", daemon.ingest, "s")
    assert done.returncode == 0, done.stderr


def finished_in(url):
    wait_until(lambda: "s" in tfstream.streams(url) and tfstream.open(url, "s").finished, 120, "the archive to finish")
