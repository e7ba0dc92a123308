"""`seal`, `trim` and `rm` on the simulated disk, with a fault at every file operation.

The real `Manager` and logs run, with their threads. Before each operation a `Trial` notes what a power cut would leave,
and what has been promised so far. After a fault the command is given again, as an operator would.
"""

import contextlib
import dataclasses
import itertools
import logging
import queue
import random
import threading
from unittest import mock

from tests.faults import mutants
from tests.faults.crashes import _SCHEMAS, Promises, _folder, _payload, _piece, check
from tests.faults.simdisk import SimDisk, UnsyncedDisk, failure, restore
from tfstream import Error
from tfstream.store.format.layout import OPEN, StreamFolder, annotations_of
from tfstream.store.fs import named_readers
from tfstream.store.policy import Policy
from tfstream.store.read.root_source import RootSource
from tfstream.store.write import removal
from tfstream.store.write.annotation_log import AnnotationLog
from tfstream.store.write.housekeeping import sealing
from tfstream.store.write.registry import LogRegistry
from tfstream.store.write.shard_writer import ShardWriter
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_server import Intake
from tfstream.wire.manager import Manager

_IDENTITY = b"the first stream"
_SHARDS = (0, 3, 6, 9)  # the last is open, and ends at 12
_ONE_AT_A_TIME = ("open", "close", "write", "truncate", "sync", "sync_folder", "mkdir", "rmdir", "rename", "unlink")


class _Dead(Exception):
    """The process was killed, and can change nothing more."""


def _prepare(top):
    restore(((".", None),), top)
    folder, disk = _folder(top), UnsyncedDisk()
    disk.make_folder(folder.path)
    writer = ShardWriter(folder, disk, lambda first: sealing.seal(folder, first, disk))
    writer.set_schema(_SCHEMAS[0], _IDENTITY)
    for first in _SHARDS:
        writer.rotate()
        writer.append([_piece(1, first, first + 3)], 1 << 20)
    writer.close()
    named_readers.commit(folder, "reader", 2, {}, disk)
    AnnotationLog(folder, _IDENTITY, disk, 60).append([(0, '{"a":1}')])


def _check(top, promised, stage):
    """The stream is whole, or gone with all its files. `stage` says which of the two it may be."""
    folder = _folder(top)
    removal.sweep(folder.root, UnsyncedDisk())
    names = {path.name for path in folder.root.iterdir()}
    assert names <= {"s"}, "files are left over"
    if not names:
        assert stage != "kept", "the stream was lost"
        return
    assert stage != "removed", "the stream has come back"
    check(top, promised)
    with contextlib.closing(RootSource(folder.root, annotations_of("s"))) as annotations:
        assert annotations.refresh().end == 1, "an annotation was lost"


class Trial:
    """`faults` maps the number of an operation to "kill" or "error". Power cuts are imagined after each."""

    def __init__(self, scratch, seed, faults, skipped=None):
        self._top, self._copy, self._faults = scratch / "live", scratch / "copy", faults
        _prepare(self._top)
        self._disk = SimDisk(self._top, random.Random(seed), self._before, skipped)
        self._lock = threading.RLock()
        for name in _ONE_AT_A_TIME:
            setattr(self._disk, name, self._alone(getattr(self._disk, name)))
        samples = {offset: _payload(1, offset) for offset in range(12)}
        self._promised, self._stage = Promises(_IDENTITY, samples=samples, position=2), "kept"
        self._watched = range(min(faults), max(faults) + 20) if faults else range(1 << 30)
        self._logs, self._dead, self._failed = None, False, False
        self.operations, self.images = [], {}

    def run(self):
        with mock.patch("os.fsync", self._alone(self._disk.fsync)):
            try:
                for step in (lambda: self._trim(7, 6), self._seal, lambda: self._trim(12, 12), self._remove):
                    self._until_done(step)
                    self._note_images()
            finally:
                self._stop()
            assert not list(_folder(self._top).root.iterdir()), "files are left over"
            for (image, _), (promised, stage) in self.images.items():
                restore(image, self._copy)
                _check(self._copy, promised, stage)
        return self

    def _alone(self, call):
        def locked(*arguments, **options):
            with self._lock:
                return call(*arguments, **options)

        return locked

    def _before(self, operation):
        if self._dead:
            raise _Dead
        number = len(self.operations)
        self.operations.append(operation)
        if number in self._watched:
            self._note_images()
        if fault := self._faults.get(number):
            self._failed, self._dead = True, fault == "kill"
            raise _Dead if self._dead else failure(operation)

    def _note_images(self):
        with self._lock:
            for share in (0, 1, 0.5):
                key = self._disk.image(share), repr((self._promised, self._stage))
                self.images[key] = self._promised, self._stage

    def _promise(self, **changes):
        self._promised = dataclasses.replace(self._promised, **changes)

    def _until_done(self, step):
        for _ in range(1000):
            if self._logs is None:
                self._start()
            try:
                return step()
            except Error:
                if not self._failed:
                    raise
            if self._dead:
                self._stop()
        raise AssertionError("the command never succeeds")

    def _start(self):
        self._dead, self._jobs = False, queue.SimpleQueue()
        self._logs = LogRegistry(self._top / "root", lambda name: Policy(min_free=0), lambda log: None, disk=self._disk)
        intake = Intake(self._logs, lambda peer, reply: None)
        self._manager = Manager(self._logs, lambda: intake, self._jobs.put)
        self._manager.removed.append(self._told_clients)

    def _stop(self):
        if self._logs is not None:
            assert self._logs.close(60)
        self._disk.close_all()
        self._logs = None

    def _told_clients(self, name):
        if not self._failed:
            self._stage = "removed"
            self._note_images()

    def _call(self, **asked):
        replies = []
        self._manager.handle(pb.Request(stream="s", manage=pb.Manage(**asked)), replies.append)
        while not replies:
            self._jobs.get(timeout=60)()
        if (reply := messages.parse_reply(replies[0])).HasField("refusal"):
            raise messages.error_of(reply.refusal)
        return reply.effect

    def _delete(self, **action):
        return self._call(token=self._call(dry_run=True, **action).token, **action)

    def _seal(self):
        assert self._call(seal=pb.Empty()).end == 12
        assert not StreamFolder(self._top / "root", "s").scan()[OPEN]
        self._promise(sealed=frozenset(_SHARDS))

    def _trim(self, before, first):
        self._promise(released=first)
        if self._delete(trim_offset=before).stop < first:
            raise Error("it has deleted less")
        self._promise(deleted=first)

    def _remove(self):
        self._stage = "either" if self._stage == "kept" else self._stage
        try:
            self._delete(remove=pb.Empty())
        except Error as error:
            if "there is no stream" not in str(error) or removal.leftovers(self._top / "root"):
                raise
        self._stage = "removed"


def _is_caught(scratch, site, renamed):
    """The sweep's sync matters only after a kill that follows the folder's rename."""
    for seed, faults in enumerate([{}, {renamed + 1: "kill"}] * 10):
        try:
            Trial(scratch, seed, faults, skipped=site).run()
        except (AssertionError, Error):
            return True
    return False


def deletions(scratch, long):
    logging.disable(logging.CRITICAL)
    with mock.patch("tfstream.store.write.commit_log._FIRST_DELAY", 0.001):
        first = Trial(scratch, 0, {}).run()
        rng, count, images = random.Random(0), len(first.operations), len(first.images)
        singles = [{number: kind} for number, kind in itertools.product(range(count), ("kill", "error"))]
        doubles = [{**plan, min(plan) + rng.randint(1, 8): rng.choice(("kill", "error"))} for plan in singles]
        plans = singles + doubles if long else rng.sample(singles, 12)
        for seed, faults in enumerate(plans):
            try:
                images += len(Trial(scratch, seed, faults).run().images)
            except Exception as error:
                raise AssertionError(f"seed {seed}, faults {faults}") from error
        renamed = max(number for number, operation in enumerate(first.operations) if operation == "rename")
        for name, site in mutants.sites([removal]):
            assert _is_caught(scratch, site, renamed), f"NOT CAUGHT without {name}"
    return {"operations": count, "trials": 1 + len(plans), "power cuts recovered": images}
