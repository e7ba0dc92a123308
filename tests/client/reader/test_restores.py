"""A root that was restored from an older copy gives used offsets to other samples. Nobody may take them for the old."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfstream
from tests.client.reading import numbers, write
from tests.store.archive.streams import upload
from tests.support import Daemon, tfstream_command
from tfstream import Reader, StorageError, limits
from tfstream.store.terms import UNKNOWN, Terms


def put(target, start, stop):
    write(target, "s", {"n": np.arange(start, stop)})


class Host:
    """A stream of 600 samples, with a backup of the first 100. It is read at its daemon, its root or its archive."""

    def __init__(self, folder, kind):
        self.kind, self.folder = kind, folder
        self.daemon = Daemon(folder)
        self.root = self.daemon.root
        self.target = self.daemon.ingest if kind == "daemon" else self.root
        self.source = {"daemon": self.daemon.reader, "root": self.root, "archive": f"file://{folder}/archive"}[kind]
        self.grow(0, 100)
        self.daemon.kill()  # so the backup has an open shard, which both histories go on with
        shutil.copytree(self.root, folder / "backup")
        self.grow(100, 600)

    def grow(self, start, stop):
        if self.kind == "daemon":
            self.daemon.kill()
            self.daemon.start()
        put(self.target, start, stop)
        if self.kind == "archive":
            upload(self.root, self.source)

    def restore_and_grow(self):
        self.daemon.kill()
        shutil.rmtree(self.root)
        shutil.rmtree(self.folder / "archive", ignore_errors=True)
        shutil.copytree(self.folder / "backup", self.root)
        self.grow(10_000, 12_000)


@pytest.fixture(params=["daemon", "root", "archive"])
def host(request, tmp_path):
    made = Host(tmp_path, request.param)
    yield made
    made.daemon.kill()


def test_a_reader_that_looks_only_after_the_stream_has_grown_again(host):
    reader = Reader(host.source, "s", batch_size=600, timeout=60)
    stream = tfstream.open(host.source, "s")
    assert len(next(reader).offsets) == 600
    host.restore_and_grow()
    for _ in range(2):
        with pytest.raises(StorageError, match=r"restored|replaced"):
            next(reader)
        with pytest.raises(StorageError, match=r"restored|replaced"):
            stream.read(600, 700)


def test_saved_positions_hold_up_to_the_backup_and_no_further(host):
    positions = [batch.position for batch in Reader(host.source, "s", batch_size=50, follow=False)]
    shuffled = {stop: next(Reader(host.source, "s", batch_size=10, stop=stop, shuffle=1)) for stop in (100, 101)}
    looked_up = tfstream.open(host.source, "s").read(0, 101).position
    host.restore_and_grow()
    for position, offset in zip(positions[:2], (50, 100), strict=True):
        rest = numbers(Reader(host.source, "s", start=position, follow=False))
        assert rest == [*range(offset, 100), *range(10_000, 12_000)]
    rest = Reader(host.source, "s", start=shuffled[100].position, shuffle=1)
    assert sorted(numbers([shuffled[100], *rest])) == list(range(100))
    for position in (*positions[2:], looked_up):
        with pytest.raises(StorageError, match="restored"):
            next(Reader(host.source, "s", start=position))
    with pytest.raises(StorageError, match="restored"):
        next(Reader(host.source, "s", start=shuffled[101].position, shuffle=1))


def test_a_position_from_before_is_not_committed(host):
    reader = Reader(host.source, "s", batch_size=600, name="trainer", timeout=60)
    position = next(reader).position
    host.restore_and_grow()
    with pytest.raises(StorageError, match="restored"):
        reader.commit(position)
    assert next(Reader(host.source, "s", name="trainer", start="committed")).offsets[0] == 0


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_a_replay_and_its_state_are_not_used_on_other_samples(host, alpha):
    replay = tfstream.Replay(host.source, "s", batch_size=4, alpha=alpha, timeout=60)
    replay.sample()
    state = replay.state_dict()
    host.restore_and_grow()
    with pytest.raises(StorageError, match=r"restored|replaced"):
        replay.sample()
    with pytest.raises(StorageError, match="restored"):
        tfstream.Replay(host.source, "s", batch_size=4, alpha=alpha).load_state_dict(state)


def test_restarts_are_no_restore(host):
    reader = Reader(host.source, "s", batch_size=600, timeout=60)
    position = next(reader).position
    for start in range(600, 1200, 300):
        host.grow(start, start + 300)
    assert numbers([next(reader)]) == list(range(600, 1200))
    assert numbers(Reader(host.source, "s", start=position, follow=False)) == list(range(600, 1200))


def test_a_position_outlives_a_repair_of_any_byte_of_the_newest_journal(serve, tmp_path):
    daemon = serve()
    for start in range(0, 30, 10):
        put(daemon.ingest, start, start + 5)
        put(daemon.ingest, start + 5, start + 10)
        daemon.kill()
        daemon.start()
    daemon.kill()
    positions = [batch.position for batch in Reader(daemon.root, "s", batch_size=5, stop=25)]
    journal = Path("s") / f"{0:020}.journal"
    size = (daemon.root / journal).stat().st_size
    for byte in range(size - 350, size - 90, 65):
        root = shutil.copytree(daemon.root, tmp_path / str(byte))
        data = bytearray((root / journal).read_bytes())
        data[byte] ^= 1
        (root / journal).write_bytes(data)
        assert tfstream_command("repair", "--yes", root).returncode == 0
        put(root, 30, 35)
        for count, position in enumerate(positions, 1):
            assert numbers(Reader(root, "s", start=position, follow=False)) == list(range(5 * count, 35))


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 3)), max_size=12), st.integers(0, 30))
def test_the_table_gives_each_sample_the_term_of_its_commit(commits, first):
    terms, each = Terms(), []
    for count, term in commits:
        terms = terms.extended(len(each), term)
        each += [term] * count
    assert [terms.before(offset + 1) for offset in range(len(each))] == each
    assert [terms.since(first).before(offset + 1) for offset in range(first, len(each))] == each[first:]
    assert terms.before(0) == UNKNOWN


def test_a_term_that_has_left_the_table_contradicts_nothing(monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_TERMS", 2)
    terms = Terms().extended(0, 7).extended(10, 8).extended(20, 9)
    assert terms.entries == [(10, 8), (20, 9)]
    assert not terms.contradict(5, 7)
    assert terms.contradict(15, 7)
