"""A stream that is open for writing: group commit on a thread of its own.

One caller at a time greets producers, offers their rows and submits them; none of that waits for the disk. The commit
thread takes whatever has gathered, and makes it durable with two syncs. If a write fails, all that ran ahead of the
disk is dropped and the stream is recovered. Producers still hold those samples, and send them again.
"""

from __future__ import annotations

import errno
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Literal

from tfstream.errors import Busy, Error, RefusedError, StorageError
from tfstream.schema import json_form
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import StreamFolder
from tfstream.store.format.producer_table import ProducerKey, behind
from tfstream.store.fs.disk import Disk
from tfstream.store.fs.lock import Lock
from tfstream.store.policy import Policy
from tfstream.store.state import StreamState
from tfstream.store.write.housekeeping import Housekeeper
from tfstream.store.write.sequencer import Encoded, Seat, Sequencer
from tfstream.store.write.shard_writer import ShardWriter
from tfstream.text import logger

log = logger("tfstream.store")

_Job = Encoded | Schema | Literal["finish", "rotate", "look", "abandon"]
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE)
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 2.0  # seconds between a failure and the next recovery
_UNSEALED_SHARDS = 64  # commits wait when sealing is this far behind, or retention could not bound the disk


class _Abandoned(Exception):
    pass


class Log:
    """`changed` is called, on any thread, whenever there is news for producers or readers."""

    def __init__(
        self,
        folder: StreamFolder,
        policy: Policy,
        disk: Disk,
        changed: Callable[[Log], None],
        *,
        ingest: str | None = None,
        committed: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.folder, self.name = folder, folder.name
        self.policy, self._disk, self._ingest, self._committed = policy, disk, ingest, committed
        self._changed: Callable[[], None] = lambda: changed(self)
        self._mutex = threading.Condition()
        self._jobs: deque[_Job] = deque()
        self._writer: ShardWriter | None = None
        self._sequencer: Sequencer | None = None
        self._state: StreamState | None = None
        self._advanced: set[Seat] = set()
        self._open_bytes = self._queued_bytes = 0
        self._finishing = self._closing = self._new_shard = False
        self._delay = 0.0  # before the next recovery; it grows until a commit succeeds
        self._aging = (-1, 0.0)  # the open shard, and when it was first seen to hold samples
        self._free = (0.0, 0)  # when the disk was last asked, and its answer
        self.keeper = Housekeeper(folder, disk, lambda: self.policy, lambda: self._open_bytes, self._changed)
        self.opened = False
        """Whether the first recovery has ended, in whatever way."""
        self.failure = ""
        """Why the stream cannot be written at the moment. It is being recovered."""
        self.error: Error | None = None
        """Why the log has given up. It has released the stream."""
        self.busy_since: float | None = None
        """When the commit thread began its present work, by the monotonic clock."""
        self.samples = self.bytes = self.trimmed = self.errors = 0
        self._thread = threading.Thread(target=self._run, name=f"tfstream-commit-{self.name}", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self.error = StorageError(f"cannot open {self.folder.path}: {error}. Raise the limit on threads")
            self.opened = True

    @property
    def state(self) -> StreamState | None:
        """What is durable. None before the stream is recovered or created, and once the log has given up."""
        state = self._state
        if state is not None and state.first != self.keeper.first:
            state = replace(state, first=min(self.keeper.first, state.end))
        return state

    @property
    def buffered_bytes(self) -> int:
        sequencer = self._sequencer
        return self._queued_bytes + (sequencer.waiting_bytes if sequencer else 0)

    def set_policy(self, policy: Policy) -> None:
        with self._mutex:
            self.policy = policy
            self._mutex.notify()
        self.keeper.wake()

    def pause(self) -> str:
        """Why producers have to hold their samples back, if they do."""
        policy, now = self.policy, time.monotonic()
        if policy.full_bytes is not None and self.keeper.stored_bytes + self.buffered_bytes >= policy.full_bytes:
            return f"room in {self.folder.path}, which has reached its bound of {policy.full_bytes} bytes"
        if self.keeper.backlog >= _UNSEALED_SHARDS and (problem := self.keeper.problem):
            return f"the shards of {self.folder.path} to be sealed: {problem}"
        if now - self._free[0] > 0.02:
            try:
                self._free = now, self._disk.free(self.folder.root)
            except OSError as error:
                return f"the root {self.folder.root}: {error.strerror}"
        if self._free[1] < policy.min_free:
            return (
                f"free disk space: {self.folder.root} has {self._free[1] >> 20} MiB, "
                f"and min_free is {policy.min_free >> 20} MiB"
            )
        return ""

    def greet(
        self, key: ProducerKey, proposal: Schema | None, *, identity: bytes, confirmed: int, sent: int, seen: int
    ) -> tuple[StreamState, Seat] | Literal["absent", "later"]:
        """Seats a producer, once the stream's schema covers its proposal on disk. "later": ask after `changed`."""
        with self._mutex:
            if not self._ready():
                return "later"
            state, writer = self.state, self._writer
            if identity and (state is None or state.identity != identity):
                raise behind(f"{self.name} is not the one that this producer has been writing to")
            if proposal is not None and not self._finishing:
                self._adopt(proposal)
                if state is None or not proposal.fields.keys() <= state.schema.fields.keys():
                    return "later"
            if state is None or writer is None or self._sequencer is None:
                return "absent" if self._sequencer is None else "later"
            if self._finishing and not state.finished:
                return "later"
            seat = self._sequencer.seats.get(key)
            if seat is None:
                number = writer.journal.producers.number(key, confirmed=confirmed, sent=sent, seen=seen)
                mark = writer.journal.producers.marks.get(key, b"")
                seat = self._sequencer.seats[key] = Seat(key, number, number, self._sequencer, mark)
            if seat.durable < confirmed or state.end < seen:
                raise behind(f"{self.name} has fewer samples than it confirmed to this producer")
            return state, seat

    def holds(self, seat: Seat) -> bool:
        """Whether the seat is still good. It is not after a failed write."""
        return seat.sequencer is self._sequencer

    def offer(self, seat: Seat, number: int, count: int, fields: int, data: Buffer, skipped: int, mark: bytes) -> None:
        """Takes a producer's rows, or raises `Busy` if it has to greet again."""
        sequencer = seat.sequencer
        if sequencer is not self._sequencer:
            raise Busy(self.failure or f"{self.name} to be recovered", "storage")
        if self._finishing:
            raise Busy(f"{self.name} to finish", "finished")
        if reason := self.pause():
            raise Busy(reason, "disk_full")
        trimmed = sequencer.trimmed
        whole = sequencer.offer(seat, number, count, fields, data, skipped, mark)
        self.trimmed += sequencer.trimmed - trimmed
        if not whole:
            raise Busy(f"samples from {seat.expected} to be sent again", "gap")

    def submit(self) -> None:
        """Encodes what was offered, and hands it to the commit thread."""
        sequencer = self._sequencer
        if sequencer is None:
            return
        if self._new_shard:
            self._new_shard = False
            sequencer.encoder.reset()
        encoded = sequencer.encode()
        with self._mutex:
            if encoded and sequencer is self._sequencer:
                self._jobs.extend(encoded)
                self._queued_bytes += sum(len(job.piece.records.data) for job in encoded)
                self._mutex.notify()

    def advanced(self) -> set[Seat]:
        """The seats whose `durable` has grown since the last call."""
        with self._mutex:
            seats, self._advanced = self._advanced, set()
        return seats

    def finish(self) -> StreamState | None:
        """Ends the stream after what was offered. Returns None until that is durable: ask after `changed`."""
        with self._mutex:
            if not self._ready():
                return None
            if self._sequencer is None:
                raise RefusedError(f"there is no stream {self.name} in {self.folder.root}")
            if not self._finishing:
                self._finishing = True
                self._enqueue("finish")
            state = self.state
            return state if state is not None and state.finished else None

    def rotate(self) -> None:
        """Completes the open shard soon."""
        with self._mutex:
            if self._state is not None and self._writer is not None:
                self._jobs.append("rotate")
                self._mutex.notify()

    def abandon(self) -> None:
        """Drops what was not submitted, and recovers the stream. Producers have to greet again."""
        with self._mutex:
            self._writer = self._sequencer = None
            self._jobs.append("abandon")
            self._mutex.notify()

    def close(self) -> None:
        """Commits what was submitted, seals the open shard and releases the stream. `join` waits for that."""
        with self._mutex:
            self._closing = True
            self._mutex.notify()

    def join(self, timeout: float | None = None) -> bool:
        if self._thread.ident is not None:
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _ready(self) -> bool:
        if self.error is not None:
            raise self.error
        if self.failure:
            raise Busy(self.failure, "storage")
        if self._writer is not None and not self._writer.in_place():
            self._enqueue("look")  # only the commit thread can tell removed files from a journal that it is replacing
            return False
        return self._writer is not None

    def _adopt(self, proposal: Schema) -> None:
        if self._sequencer is None:
            json_form.dumps(proposal)
            self._sequencer = Sequencer(proposal)
            self._enqueue(proposal)
        elif (schema := self._sequencer.schema.extend(proposal)) is not self._sequencer.schema:
            json_form.dumps(schema)  # refuses one that has outgrown the limit
            self.submit()
            self._sequencer.set_schema(schema)
            self._enqueue(schema)

    def _enqueue(self, job: _Job) -> None:
        self.submit()
        self._jobs.append(job)
        self._mutex.notify()

    def _run(self) -> None:
        lock = None
        try:
            while True:
                try:
                    if lock is None:
                        self._disk.make_folder(self.folder.path, in_stream=False)
                        cure = "Send the samples to that writer, or choose another stream"
                        lock = Lock(self.folder.lock, f"stream {self.folder.path}", cure, self._ingest)
                    self._serve()
                    return
                except _Abandoned:
                    with self._mutex:
                        self._discard()
                except OSError as error:
                    if not self.opened and error.errno not in _PASSING:
                        raise StorageError(f"cannot open {self.folder.path} for writing: {error.strerror}") from None
                    if error.errno == errno.ENOENT:  # a new log will take the lock again, and see what is left
                        raise Busy(
                            f"{self.folder.path} to be opened again: its files were removed", "storage"
                        ) from None
                    self._delay = min(2 * self._delay or _FIRST_DELAY, _LONGEST_DELAY)
                    self._fail(f"the disk of {self.folder.path} to work again: {error.strerror or error}")
                    with self._mutex:
                        if self._mutex.wait_for(lambda: self._closing, self._delay):
                            return
        except Error as error:
            self.error = error
        except Exception as error:
            log.exception("%s: the commit thread failed", self.name)
            self.error = StorageError(f"the writer of {self.name} failed: {error!r}")
        finally:
            self.keeper.stop()
            if lock is not None:
                lock.release()
            with self._mutex:
                self._discard()
                if self.error is not None:
                    self._state = None
                self.opened = True
                self.errors += self.error is not None
            self._changed()

    def _serve(self) -> None:
        """Recovers the stream, and then commits until the log is closed."""
        self.busy_since = time.monotonic()
        try:
            writer = ShardWriter(self.folder, self._disk, self._completed)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.keeper.start()  # retention may free the room that recovery needs
            raise
        try:
            self.keeper.start()
            with self._mutex:
                self._advanced.clear()  # those seats know nothing of what recovery has found
                self._writer = writer
                self._sequencer = Sequencer(writer.journal.schema) if writer.exists else None
                self._finishing = writer.exists and writer.journal.header.finished
                if self.failure:
                    log.info("%s: recovered", self.name)
                self._note(writer)  # under the same hold: a Hello that found no state would think the root emptied
                self.failure, self.opened = "", True
            self._changed()
            while jobs := self._next_jobs(writer):
                self._do(writer, jobs)
                jobs.clear()  # or their records would stay in memory while the stream rests
            if writer.exists:
                writer.rotate()
        finally:
            writer.close()

    def _next_jobs(self, writer: ShardWriter) -> list[_Job]:
        """Waits for work. Returns none once the log is closed and drained."""
        with self._mutex:
            self.busy_since = None
            while True:
                due = self._rotation_due(writer)
                if due == 0 or self._closing or (self._jobs and self.keeper.backlog < _UNSEALED_SHARDS):
                    self.busy_since = time.monotonic()
                    if due == 0:
                        return ["rotate"]
                    jobs = list(self._jobs)
                    self._jobs.clear()
                    return jobs
                self._mutex.wait(0.01 if self._jobs else due and min(due, 3600))

    def _rotation_due(self, writer: ShardWriter) -> float | None:
        """In how many seconds the open shard is too old. Its own time lies ahead if the clock was set back."""
        if self.policy.shard_age is None or not writer.exists or not writer.journal.map.size:
            return None
        current, now = writer.journal, time.monotonic()
        if self._aging[0] != current.map.first:
            self._aging = current.map.first, now
        return max(0.0, self.policy.shard_age - max(time.time() - current.started / 1e9, now - self._aging[1]))

    def _do(self, writer: ShardWriter, jobs: list[_Job]) -> None:
        for _, run in groupby(jobs, lambda job: isinstance(job, Encoded)):
            group = []
            for job in run:
                if isinstance(job, Encoded):
                    group.append(job)
                elif isinstance(job, Schema):
                    writer.set_schema(job)
                elif job == "finish":
                    writer.finish()
                elif job == "look":
                    writer.check_place()
                elif job == "abandon":
                    raise _Abandoned
                else:
                    writer.rotate()
            if group:
                began = time.monotonic()
                writer.append([job.piece for job in group], self.policy.shard_limit)
                self._committed(time.monotonic() - began)
                self._delay = 0.0
            self._publish(writer, group)

    def _publish(self, writer: ShardWriter, group: list[Encoded]) -> None:
        size = sum(len(job.piece.records.data) for job in group)
        with self._mutex:
            # Numbers first: the end that a producer is told must not cover samples that it thinks unconfirmed.
            for job in group:
                for seat, number in job.reached.items():
                    seat.durable = number
                self._advanced.update(job.reached)
                self.samples += len(job.piece.records)
            self._note(writer)
            self._queued_bytes -= size
            self.bytes += size
        self._changed()

    def _note(self, writer: ShardWriter) -> None:
        if not writer.exists:
            self._state = None
            return
        current = writer.journal
        header = current.header
        self._state = StreamState(header.identity, current.schema, self.keeper.first, current.map.end, header.finished)
        self._open_bytes = current.map.size + current.size

    def _completed(self, first: int) -> None:
        self._new_shard, self._open_bytes = True, 0
        self.keeper.completed(first)

    def _fail(self, reason: str) -> None:
        if reason != self.failure:
            log.error("%s: producers are waiting for %s", self.name, reason)
        with self._mutex:
            self._discard()
            self.failure, self.opened, self.busy_since = reason, True, None
            self.errors += 1
        self._changed()

    def _discard(self) -> None:
        self._writer = self._sequencer = None
        self._jobs.clear()
        self._queued_bytes = 0
