"""Streams for the tests of the read side. In a counter stream, field `n` of each sample is its offset."""

import itertools

import numpy as np
import pytest

import tfstream
from tests.support import Daemon, tfstream_command, wait_until
from tfstream.client.producer.finish import finish
from tfstream.client.sources import source_set

RETAINED = [f"retained{n}" for n in range(24)]


def counters(start, stop):
    n = np.arange(start, stop)
    return {"n": n, "arm": {"q": np.stack([n, -n], 1).astype(np.float32), "grip": n % 2 == 0}}


def write(target, stream, columns, **options):
    with tfstream.Producer(target, stream, **options) as producer:
        producer.send_batch(columns)


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


def steps(rows):
    """Columns from (episode_id, step, is_last) rows. `code` tells which row a sample was."""
    ids, step, last = (np.array(column) for column in zip(*rows, strict=True))
    return {"episode_id": ids, "step": step, "is_last": last.astype(bool), "code": ids % 1000 * 1000 + step}


def interleaved(lengths, lanes=3, seed=0):
    """Rows of episodes 1, 2, ... with these lengths, as `lanes` producers would mix them."""
    queues = [[] for _ in range(lanes)]
    for index, length in enumerate(lengths):
        queues[index % lanes] += [(index + 1, step, step == length - 1) for step in range(length)]
    turns = np.random.default_rng(seed).permutation([lane for lane, queue in enumerate(queues) for _ in queue])
    rows = [iter(queue) for queue in queues]
    return [next(rows[lane]) for lane in turns]


def damage(root, stream, offset, shards=None):
    """Flips a bit in the record at `offset`, which must be in a sealed shard."""
    shard = next(s for s in shards or tfstream.open(root, stream).shards() if s.first <= offset < s.first + s.count)
    position, size = np.loadtxt(shard.index_path, np.int64, ndmin=2)[offset - shard.first]
    shard.path.chmod(0o644)
    with open(shard.path, "r+b") as file:
        file.seek(position + size - 6)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def lose(root, stream, offsets):
    """Makes a gap of these offsets, as damage and its repair do."""
    for offset in offsets:
        damage(root, stream, offset)
    done = tfstream_command("repair", root / stream, "--yes")
    for offset in offsets:
        with pytest.raises(tfstream.ExpiredError):
            tfstream.open(root, stream).take([offset])
            pytest.fail(done.stdout + done.stderr)


def expire(root, below, stream="s"):
    """Deletes the shards that start below an offset, as retention does."""
    for shard in tfstream.open(root, stream).shards():
        if shard.first < below:
            shard.path.with_suffix(".journal").unlink()
            for path in shard.path.parent.glob(f"{shard.path.stem}.*"):
                path.unlink()


class Place:
    """A stream that a daemon writes, read through `source`: the daemon's socket or its root."""

    def __init__(self, daemon, source, stream):
        self.daemon, self.source, self.stream, self.end = daemon, source, stream, 0

    def write(self, columns, **options):
        write(self.daemon.ingest, self.stream, columns, **options)

    def count(self, more):
        self.write(counters(self.end, self.end + more))
        self.end += more

    def finish(self):
        finish(self.daemon.ingest, self.stream, timeout=60)

    def retain(self):
        """Changes to a stream that keeps only its newest 16 KiB."""
        self.stream = self.daemon.retained.pop()

    def settled_first(self):
        """The first offset, once retention has caught up with what was written."""

        def settled():
            folder = self.daemon.root / self.stream
            try:
                paths = sorted(folder.glob("0*"))
                size = sum(path.stat().st_size for path in paths)
            except FileNotFoundError:
                return False
            unsealed = [path for path in paths if path.suffix == ".open"]
            if size > 16384 or len(unsealed) > 1 or paths != sorted(folder.glob("0*")):
                return False
            # The daemon tells of a deletion only once it is durable.
            return self.open().first == min(int(path.stem) for path in paths if path.suffix == ".journal")

        wait_until(settled)
        return self.open().first

    def open(self):
        return tfstream.open(self.source, self.stream)

    def reader(self, **options):
        return tfstream.Reader(self.source, self.stream, **{"timeout": 60, **options})

    def replay(self, **options):
        return tfstream.Replay(self.source, self.stream, **{"timeout": 60, "seed": 0, **options})


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    retained = {name: {"retention": {"max_bytes": 16384}} for name in RETAINED}
    with Daemon(tmp_path_factory.mktemp("daemon"), shard={"max_bytes": 4096}, streams=retained) as daemon:
        daemon.names, daemon.retained = itertools.count(), list(RETAINED)
        yield daemon


@pytest.fixture(params=["socket", "root"])
def place(request, shared_daemon, monkeypatch):
    monkeypatch.setattr(source_set, "LEAST_TIMEOUT", 60)  # a short timeout must not catch a daemon on a busy machine
    source = shared_daemon.reader if request.param == "socket" else shared_daemon.root
    return Place(shared_daemon, source, f"s{next(shared_daemon.names)}")
