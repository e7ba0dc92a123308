"""Crashes at every file operation, on the simulated disk.

A `Trial` takes one stream through its whole life, with faults at chosen operations. Near each fault, and at every
operation of a trial with none, it also asks what a power cut at that instant would leave, recovers a copy of that, and
compares it with all that has been promised so far.
"""

import copy
import itertools
import logging
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from tests.faults.simdisk import Crash, SimDisk, UnsyncedDisk, failure, restore
from tfstream import CorruptionError, Field
from tfstream.schema.schema import Schema
from tfstream.store.format import trailer
from tfstream.store.format.layout import EXPIRED, INDEX, JOURNAL, OPEN, SEALED, StreamFolder
from tfstream.store.fs import named_readers
from tfstream.store.policy import Policy
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.housekeeping import sealing
from tfstream.store.write.housekeeping.retention import Retention
from tfstream.store.write.shard_writer import Piece, ShardWriter
from tfstream.tfrecord.codec import framing

KINDS = ("kill", "error", "power cut")
_SHARD_BYTES = 150
_SCHEMAS = [Schema.of({"a": Field(bytes)}), Schema.of({"a": Field(bytes), "b": Field("int64", default=0)})]
_AFTER_A_FAULT = 28  # operations: those of recovery, and of the commit or the seal that follows it


def _key(producer):
    return bytes([producer]) * 16, False


def _payload(producer, number):
    return b"%d %d " % (producer, number) + b"x" * (number * 7 % 20)


def _piece(producer, start, stop):
    records = framing.frame_all([_payload(producer, number) for number in range(start, stop)])
    return Piece(records, [(_key(producer), start, stop - start)])


def _folder(top):
    return StreamFolder(top / "root", "s")


def _caller():
    frame = sys._getframe(2)
    while frame.f_code.co_filename.endswith(("disk.py", "atomic.py")):
        frame = frame.f_back
    return frame.f_code.co_name


def _read(view, start, stop):
    payloads = []
    while start + len(payloads) < stop:
        records = view.read(start + len(payloads), stop)
        framing.check(records)
        payloads += map(bytes, records.payloads())
    return payloads


@dataclass
class Promises:
    """What a producer, a reader or the archive has been told. None of it may be taken back."""

    identity: bytes = b""
    fields: int = 0
    finished: bool = False
    samples: dict = field(default_factory=dict)  # by offset
    sealed: frozenset = frozenset()
    deleted: int = 0  # the offset below which all is gone
    released: int = 0  # the offset below which all may be gone
    position: int = 0

    def note(self, view):
        if (state := view.refresh()) is not None:
            assert self.identity in (b"", state.identity), "the stream has another identity"
            assert len(state.schema) >= self.fields, "a field was taken back"
            assert state.finished >= self.finished, "the stream is no longer finished"
            assert state.end > max(self.samples, default=-1), "samples were lost"
            assert self.deleted <= state.first <= self.released, f"the stream begins at {state.first}"
            self.identity, self.fields, self.finished = state.identity, len(state.schema), state.finished
            for offset, payload in enumerate(_read(view, state.first, state.end), state.first):
                assert self.samples.setdefault(offset, payload) == payload, f"offset {offset} has changed"
        assert state is not None or not self.identity, "the stream was lost"


def check(top, promised):
    """Recovers the root under `top`, which must keep every promise and leave nothing but sound, sealed shards."""
    folder, disk, promised = _folder(top), UnsyncedDisk(), copy.copy(promised)
    promised.samples = dict(promised.samples)
    files = folder.scan()
    assert set(files[SEALED]) - set(files[EXPIRED]) <= set(files[INDEX]), "a sealed shard has no index"
    assert not promised.sealed & set(files[OPEN]), "a sealed shard is open again"
    assert named_readers.committed(folder).get("reader", (0,))[0] >= promised.position, "a position was lost"
    folder.path.mkdir(parents=True, exist_ok=True)
    writer, view = (
        ShardWriter(folder, disk, lambda first: sealing.seal(folder, first, disk)),
        RootSource(folder.root, folder.name),
    )
    try:
        if writer.exists:
            writer.rotate()
        with mock.patch("os.fsync", lambda fd: None):
            promised.note(view)
        if writer.exists:
            _check_files(folder, view.state, promised.samples)
            _check_numbers(writer, promised.samples)
    finally:
        writer.close()
        view.close()


def _check_files(folder, state, samples):
    firsts = folder.scan()[JOURNAL]
    expected = {folder.file(state.end, JOURNAL)}
    for first, end in itertools.pairwise(firsts):
        records = framing.frame_all([samples[offset] for offset in range(first, end)])
        starts = np.cumsum(records.sizes) - records.sizes
        index = "".join(f"{start} {size}\n" for start, size in zip(starts, records.sizes, strict=True))
        assert folder.file(first, SEALED).read_bytes() == records.data.tobytes(), f"shard {first} has wrong bytes"
        assert folder.file(first, INDEX).read_text() == index, f"shard {first} has a wrong index"
        expected |= {folder.file(first, suffix) for suffix in (JOURNAL, SEALED, INDEX)}
    assert set(folder.path.glob("0*")) == expected, "files are left over"


def _check_numbers(writer, samples):
    counts = Counter()
    for offset in range(len(samples)):
        producer = int(samples[offset].split()[0])
        assert samples[offset] == _payload(producer, counts[producer]), f"offset {offset} is repeated or out of order"
        counts[producer] += 1
    assert all(_number(writer, p) == counts[p] for p in (1, 2)), "the journal disagrees about a producer's number"


def _number(writer, producer):
    return writer.journal.producers.number(_key(producer), confirmed=0, sent=0, seen=0)


class Trial:
    """`faults` maps the number of an operation to a kind. With `tailed`, a reader of the root follows the writer.

    Without `trailers`, the writer is one that leaves none, and its entries are never torn.
    """

    def __init__(self, scratch, seed, faults, *, tailed=False, skipped=None, trailers=True):
        self._trailers = trailers
        self._top, self._copy = scratch / "live", scratch / "copy"
        self._rng, self._faults, self._tailed, self._skipped = random.Random(seed), faults, tailed, skipped
        self._promised, self._checked = Promises(), {}
        self._watch_until = 0 if faults else float("inf")
        self._writer = self._tail = self._fault = None
        self._failing = False
        self.operations, self.images = [], 0
        self._boot(((".", None),))

    def run(self):
        steps = [
            lambda: self._set_schema(1),
            lambda: self._append({1: 1}),
            lambda: self._append({1: 2, 2: 1}),
            lambda: self._append({2: 4, 1: 7}),  # over two shards
            self._seal,
            lambda: self._commit_position(3),
            lambda: self._append({2: 5}),
            lambda: self._set_schema(2),
            lambda: self._append({1: 8}),
            lambda: self._commit_position(9),
            self._retain,
            lambda: self._append({2: 7}),
            lambda: self._writer.journal.header.finished or self._writer.finish(),
            self._seal,
        ]
        pack = trailer.pack if self._trailers else lambda payload: b""
        with mock.patch("os.fsync", lambda fd: self._disk.fsync(fd)), mock.patch.object(trailer, "pack", pack):
            try:
                while steps:
                    try:
                        if self._writer is None:
                            self._recover()
                        steps[0]()
                        self._publish()
                        del steps[0]
                    except (Crash, OSError):
                        if self._fault is None:
                            raise
                        self._restart()
                self._imagine_power_cuts()
                assert len(self._promised.samples) == 15 and self._promised.finished
            finally:
                self._disk.close_all()
        return self

    def _boot(self, image):
        restore(image, self._top)
        self._disk = SimDisk(self._top, self._rng, self._before, self._skipped)
        self._folder = _folder(self._top)
        self._tail = RootSource(self._folder.root, self._folder.name) if self._tailed else None

    def _before(self, operation):
        if self._fault in ("kill", "power cut"):
            raise Crash
        number = len(self.operations)
        self.operations.append(f"{_caller()}: {operation}")
        # With no trailer, a reader cannot tell an entry whose sync has failed until recovery has rewritten it.
        if self._tail is not None and (self._trailers or not self._failing) and self._rng.random() < 0.5:
            self._promised.note(self._tail)
        if number < self._watch_until:
            self._imagine_power_cuts()
        if number in self._faults:
            self._fault, self._watch_until = self._faults[number], number + _AFTER_A_FAULT
            self._failing |= self._fault == "error"
            raise failure(operation) if self._fault == "error" else Crash

    def _restart(self):
        self._disk.close_all()
        if self._fault == "power cut":
            self._boot(self._disk.image(self._rng.random()))
        self._writer = self._fault = None
        if self._tail is not None and self._trailers:
            self._promised.note(self._tail)
            self._imagine_power_cuts()

    def _imagine_power_cuts(self):
        told = repr(self._promised)
        for share in (0, 1, 0.5, 0.5, 0.8) if self._trailers else (0, 1):
            image = self._disk.image(share)
            if self._checked.get(image) != told:
                self._checked[image] = told
                self.images += 1
                restore(image, self._copy)
                check(self._copy, self._promised)

    def _recover(self):
        self._complete = []
        self._disk.make_folder(self._folder.path)
        self._writer = ShardWriter(self._folder, self._disk, self._complete.append)
        self._failing = False
        self._publish()
        if self._writer.exists and self._rng.random() < 0.5:  # as if the shard had grown old meanwhile
            self._writer.rotate()
            self._seal()

    def _publish(self):
        """All that the writer knows is now confirmed to producers and given to the daemon's readers."""
        view = RootSource(self._folder.root, self._folder.name)
        with mock.patch("os.fsync", lambda fd: None):
            self._promised.note(view)
        view.close()

    def _set_schema(self, fields):
        if not self._writer.exists or len(self._writer.journal.schema) < fields:
            self._writer.set_schema(_SCHEMAS[fields - 1])

    def _append(self, goals):
        starts = {producer: _number(self._writer, producer) for producer in goals}
        self._writer.append([_piece(p, starts[p], goals[p]) for p in goals if starts[p] < goals[p]], _SHARD_BYTES)

    def _seal(self):
        while self._complete:
            sealing.seal(self._folder, self._complete[0], self._disk)
            self._promised.sealed |= {self._complete.pop(0)}

    def _commit_position(self, offset):
        named_readers.commit(self._folder, "reader", offset, {}, self._disk)
        self._promised.position = offset

    def _retain(self):
        self._seal()
        self._promised.released = 11
        retention = Retention(self._folder, self._disk)
        retention.count(self._folder.scan()[JOURNAL])
        while True:
            try:
                retention.apply(Policy(), time.time_ns(), 0, released=11, held=None)
                break
            except OSError:  # the keeper goes on after an error, with no recovery
                if self._fault != "error":
                    raise
                self._fault = None
        self._promised.deleted = retention.first


def plans(scratch):
    """Every single fault, and endless runs of faults that each fall into the recovery from the last.

    The single ones come by the step that they hit, which is named as in "_commit: sync".
    """
    rng, operations = random.Random(0), Trial(scratch, 0, {-1: "kill"}).run().operations
    count, singles = len(operations), {}
    for number, kind in rng.sample(list(itertools.product(range(count), KINDS)), count * len(KINDS)):
        singles.setdefault(operations[number], []).append({number: kind})

    def several():
        while True:
            gaps = [rng.randrange(count), *(rng.randint(1, 10) for _ in range(rng.randint(1, 3)))]
            yield {number: rng.choice(("kill", *KINDS)) for number in itertools.accumulate(gaps)}

    return singles, several()


def crashes(scratch, long):
    logging.disable(logging.WARNING)
    singles, several = plans(scratch)
    chosen = [{}] * (10 if long else 2) + [plan for some in singles.values() for plan in some[: None if long else 1]]
    chosen += itertools.islice(several, 200 if long else 10)
    images = Trial(scratch, 0, {}, tailed=True, trailers=False).run().images
    for seed, faults in enumerate(chosen):
        try:
            images += Trial(scratch, seed, faults, tailed=seed % 2 == 1).run().images
        except Exception as error:
            raise AssertionError(f"seed {seed}, faults {faults}") from error
    operations = sum(map(len, singles.values())) // len(KINDS)
    return {"operations": operations, "trials": len(chosen), "power cuts recovered": images}


def cuts(scratch, long):
    """Cuts the open shard and its journal at every byte, and damages each byte of them in turn."""
    logging.disable(logging.WARNING)
    top, disk = scratch / "live", UnsyncedDisk()
    folder = _folder(top)
    disk.make_folder(folder.path)
    writer = ShardWriter(folder, disk, lambda first: None)
    writer.set_schema(_SCHEMAS[0])
    paths = folder.file(0, JOURNAL), folder.file(0, OPEN)
    commits = [(writer.journal.size, 0, 0)]  # after each: the sizes of the journal and the shard, and the end
    shards = [b""]  # after each, with its trailer
    for count in (1, 3, 2) * (4 if long else 1):
        writer.append([_piece(1, commits[-1][2], commits[-1][2] + count)], 1 << 20)
        commits.append((writer.journal.size, writer.journal.map.size, writer.journal.map.end))
        shards.append(paths[1].read_bytes())
    writer.close()
    journal, shard = (path.read_bytes() for path in paths)
    outcomes = Counter()

    def expect(end, *contents):
        """An `end` of None means damage, which must be reported with nothing changed."""
        restore([("root/s", None), *zip((p.relative_to(top) for p in paths), contents, strict=True)], top)
        outcomes["reported" if end is None else "recovered"] += 1
        try:
            check(top, Promises(samples={offset: _payload(1, offset) for offset in range(end or 0)}))
        except CorruptionError as error:
            assert end is None and "tfstream repair" in str(error), error
            assert tuple(path.read_bytes() for path in paths) == contents
        else:
            assert max(folder.scan()[JOURNAL]) == end

    def flipped(data, byte):
        return data[:byte] + bytes([data[byte] ^ 1 << byte % 8]) + data[byte + 1 :]

    _, covered, last = commits[-1]
    for byte in range(len(journal)):
        # Only the last entry has a copy. To lose more than that is damage.
        end = last if byte >= commits[-2][0] else None
        expect(end, journal[:byte], shard)
        if journal[byte]:
            expect(end, journal[:byte].ljust(len(journal), b"\0"), shard)
        expect(end, flipped(journal, byte), shard)
        if end is None and (done := sum(size <= byte for size, _, _ in commits)):
            expect(commits[done][2], journal[:byte], shards[done])
    for byte in range(len(shard)):
        size, _, end = max(commit for commit in commits if commit[1] <= byte)
        expect(end, journal[:size], shard[:byte])
        expect(last if byte >= covered else None, journal, shard[:byte])
        expect(last if byte >= covered else None, journal, flipped(shard, byte))
    return {"bytes": len(journal) + len(shard), **outcomes}
