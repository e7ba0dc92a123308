"""A stream that is open for writing, with group commit. `log_phases` has its life cycle.

The ingest thread greets producers, offers their rows and submits them, and never waits for a sync. The commit task
takes all the jobs that have gathered, and makes them durable with two syncs. If a write fails, everything that is not
durable is dropped and the stream is recovered. Producers still hold those samples, and send them again.
"""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from enum import Enum, auto
from typing import TypeVar

from tfstream.errors import Busy, Error, RefusedError, SchemaError, StorageError
from tfstream.schema import json_form
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import NO_DESCRIPTOR, StreamFolder
from tfstream.store.format.producer_table import ProducerKey, behind
from tfstream.store.policy import Policy, holds_weights
from tfstream.store.state import StreamState, removed
from tfstream.store.write.committer import Committer, Job
from tfstream.store.write.context import WriteContext
from tfstream.store.write.housekeeping.housekeeper import Housekeeper
from tfstream.store.write.log_phases import TRANSITIONS, LogEvent, LogPhase
from tfstream.store.write.sequencer import Encoded, Seat, Sequencer, check_defaults
from tfstream.store.write.shard_writer import ShardWriter
from tfstream.text import logger

log = logger("tfstream.store")

_T = TypeVar("_T")
_TRANSIENT = (errno.ENOSPC, errno.EDQUOT, errno.EIO, *NO_DESCRIPTOR)
_FIRST_DELAY = 0.1  # seconds between a failure and the next recovery
_LONGEST_DELAY = 2.0
_LOOK_SECONDS = 0.01
_UNSEALED_SHARDS = 64  # commits wait when sealing is this far behind, or retention could not bound the disk


class NoSeat(Enum):
    """Why `Log.greet` has not seated a producer."""

    LATER = auto()  # greet again after the next `changed`
    ABSENT = auto()  # the stream does not exist, and the producer has proposed no schema


class Log:
    """`changed` is called, on any thread, whenever there is news for producers or readers."""

    def __init__(
        self, folder: StreamFolder, policy: Policy, context: WriteContext, changed: Callable[[Log], None]
    ) -> None:
        self.folder = folder
        self.name = folder.name
        self.housekeeper = Housekeeper(folder, policy, context, self._on_housekeeping)
        self._context = context
        self._changed = changed
        self._released = threading.Event()

        # Shared, and changed only under `_mutex`. Any thread may read one field without it. A stale `_phase`,
        # `_sequencer` or `_jobs` is harmless: `submit` checks again under `_mutex`, and a wake-up follows each change.
        self._mutex = threading.RLock()
        self._phase = LogPhase.OPENING
        self._state: StreamState | None = None
        self._sequencer: Sequencer | None = None  # only the ingest thread calls it
        self._jobs: list[Job] = []
        self._queued_bytes = 0  # of the jobs, and of the commit in progress
        self._advanced: set[Seat] = set()
        self._close_requested = False
        self._check_requested = False
        self._backoff = 0.0  # it grows until a commit succeeds
        self._retry_at = 0.0
        self.failure = ""
        """Why the stream cannot be written at the moment."""
        self.error: Error | None = None
        """Why the log has given up. It has released the stream."""
        self.samples = self.bytes = self.errors = 0

        # The ingest thread's.
        self._encoded_shards = 0  # `completed_shards` when the encoder was last reset
        self.trimmed = 0

        # The commit task's, which takes no lock for them. The ingest thread only calls the shard writer's `in_place`,
        # and reads its producer table: `greet` says why that is safe.
        self._committer = Committer(folder, context, self.housekeeper)
        self.busy_since: float | None = None
        """When the commit task began its present run, by the monotonic clock."""

    # On any thread.

    @property
    def opened(self) -> bool:
        """Whether the first recovery has ended, in whatever way."""
        return self._phase is not LogPhase.OPENING

    @property
    def writable(self) -> bool:
        return self._phase is LogPhase.WRITING or self._phase is LogPhase.FINISHING

    @property
    def state(self) -> StreamState | None:
        """What is durable. None before the stream is recovered or created, and once the log has given up."""
        state = self._state
        if state is not None and state.first != self.housekeeper.first:
            state = replace(state, first=min(self.housekeeper.first, state.end))
        return state

    @property
    def buffered_bytes(self) -> int:
        sequencer = self._sequencer
        return self._queued_bytes + (sequencer.waiting_bytes if sequencer else 0)

    @property
    def policy(self) -> Policy:
        return self.housekeeper.policy

    def set_policy(self, policy: Policy) -> None:
        self.housekeeper.policy = policy
        self.housekeeper.wake()
        self._wake()

    def pause(self, coming: int = 0) -> str:
        """Why producers have to hold their samples back, if they do. `coming` bytes more must leave `min_free`."""
        bound = self.policy.full_bytes
        if bound is not None and self.housekeeper.stored_bytes + self.buffered_bytes >= bound:
            return f"room in {self.folder.path}, which has reached its bound of {bound} bytes"
        if self.housekeeper.backlog >= _UNSEALED_SHARDS and (problem := self.housekeeper.problem):
            return f"the shards of {self.folder.path} to be sealed: {problem}"
        try:
            free = self._context.free_bytes()
        except OSError as error:
            return f"the root {self.folder.root}: {error.strerror}"
        if free - coming < (least := self.policy.min_free):
            has = f"{free >> 20} MiB" + (f", large samples need {coming >> 20} MiB" if free >= least else "")
            return f"free disk space: {self.folder.root} has {has}, and min_free is {least >> 20} MiB"
        return ""

    def check_place(self) -> None:
        """Has the commit task give the stream up, if its files were removed or replaced."""
        with self._mutex:
            self._check_requested = True
        self._wake()

    def close(self) -> None:
        """Commits what was submitted, seals the open shard and releases the stream. `join` waits for that."""
        with self._mutex:
            self._close_requested = True
        self._wake()

    def join(self, timeout: float | None = None) -> bool:
        return self._released.wait(timeout)

    def join_opening(self) -> bool:
        """Waits for the first recovery to end. Returns whether the log holds the stream."""
        while self._phase in (LogPhase.OPENING, LogPhase.RELEASING):
            time.sleep(_LOOK_SECONDS)
        return self._phase is not LogPhase.CLOSED

    def run(self, job: Callable[[ShardWriter], _T]) -> _T:
        """Has the commit task run `job` between two commits, and waits for it. Not for the ingest thread or a task.

        Raises `Busy` if the stream has to be recovered first, as it has after an `OSError` of the job's.
        """
        result: futures.Future[_T] = futures.Future()

        def attempt(writer: ShardWriter) -> None:
            try:
                result.set_result(job(writer))
            except Error as error:
                result.set_exception(error)

        with self._mutex:
            writer = self._committer.writer
            if queued := self.writable:
                self._jobs.append(attempt)
        self._wake()
        while queued and self.writable and self._committer.writer is writer and not result.done():
            futures.wait([result], _LOOK_SECONDS)
            with self._mutex:
                if self.housekeeper.backlog >= _UNSEALED_SHARDS and attempt in self._jobs:
                    self._jobs.remove(attempt)  # or a caller that has paused the housekeeper would wait for ever
                    raise Busy(f"the shards of {self.name} to be sealed", "storage")
        if not result.done():
            raise self.error or Busy(self.failure or f"{self.name} to be recovered", "storage")
        return result.result()

    def _wake(self) -> None:
        if self._phase is not LogPhase.CLOSED:
            self._context.scheduler.wake(self._run, urgent=True)

    def _move(self, event: LogEvent) -> None:
        """Call under `_mutex`, after setting the fields that the new phase promises."""
        self._phase = TRANSITIONS[self._phase, event]

    def _on_housekeeping(self) -> None:
        if self.housekeeper.displaced:
            self.check_place()
        elif self._jobs:  # they may have been waiting for shards to be sealed
            self._wake()
        self._changed(self)

    def _fail(self, reason: str) -> None:
        """Drops all that is not durable, and has the commit task recover the stream after a delay."""
        if reason != self.failure:
            log.error("%s: producers are waiting for %s", self.name, reason)
        with self._mutex:
            self._backoff = min(2 * self._backoff or _FIRST_DELAY, _LONGEST_DELAY)
            self._retry_at = time.monotonic() + self._backoff
            self._drop_jobs(reason, LogEvent.FAIL)
        self._wake()
        self._changed(self)

    def _drop_jobs(self, failure: str, event: LogEvent) -> None:
        self.failure = failure
        self.errors += bool(failure)
        self._sequencer = None
        self._jobs = []
        self._queued_bytes = 0
        self._move(event)

    # On the ingest thread.

    def start(self) -> None:
        try:
            self._wake()
        except RuntimeError as error:
            self._release(StorageError(f"cannot open {self.folder.path}: {error}. Raise the limit on threads"))

    def greet(
        self,
        key: ProducerKey,
        proposal: Schema | None,
        *,
        identity: bytes,
        confirmed: int,
        sent: int,
        seen: int,
        keep: int = 0,
    ) -> tuple[StreamState, Seat] | NoSeat:
        """Seats a producer, once the stream's schema on disk covers the producer's proposal.

        `keep` is a publisher's. It is stored ahead of the publisher's first version.
        """
        with self._mutex:
            if (writer := self._usable_writer()) is None:
                return NoSeat.LATER
            state = self.state
            if identity and (state is None or state.identity != identity):
                raise removed(self.name)
            if proposal is not None and self._phase is LogPhase.WRITING:
                self._adopt(proposal)
                if not self.writable or state is None or not proposal.fields.keys() <= state.schema.fields.keys():
                    return NoSeat.LATER
            if self._sequencer is None:
                return NoSeat.ABSENT
            if state is None or (self._phase is LogPhase.FINISHING and not state.finished):
                return NoSeat.LATER
            seat = self._sequencer.seats.get(key)
            if seat is None:
                # The commit task changes this table without `_mutex`, but only the entries of producers whose jobs
                # it is committing. A job keeps its seats alive, so a key without a seat has a settled entry. A new
                # journal's table is complete before it replaces the old one.
                table = writer.journal.producers
                number = table.number(key, confirmed=confirmed, sent=sent, seen=seen)
                seat = Seat(key, number, number, self._sequencer, table.marks.get(key, b""), table.end(key))
                self._sequencer.seats[key] = seat
            if seat.durable < confirmed or state.end < seen:
                raise behind(f"{self.name} has fewer samples than it confirmed to this producer")
            if keep and not holds_weights(state.schema):
                raise RefusedError(f"{self.name} holds samples, which `keep` would delete. Choose another stream")
            if keep and self._phase is LogPhase.WRITING:  # even if the journal has it: a change may be queued
                self._enqueue(lambda writer: writer.set_keep(keep))
            return state, seat

    def holds(self, seat: Seat) -> bool:
        """Whether the seat is still valid. A failed write ends all seats."""
        return seat.sequencer is self._sequencer

    def offer(self, seat: Seat, number: int, count: int, fields: int, data: Buffer, skipped: int, mark: bytes) -> None:
        """Takes a producer's rows, or raises `Busy` if the producer has to greet again."""
        if not self.holds(seat):
            raise Busy(self.failure or f"{self.name} to be recovered", "storage")
        if self._phase is LogPhase.FINISHING:
            raise Busy(f"{self.name} to finish", "finished")
        if reason := self.pause():
            raise Busy(reason, "disk_full")
        sequencer = seat.sequencer
        trimmed = sequencer.trimmed
        whole = sequencer.offer(seat, number, count, fields, data, skipped, mark)
        self.trimmed += sequencer.trimmed - trimmed
        if not whole:
            raise Busy(f"samples from {seat.expected} to be sent again", "gap")

    def submit(self) -> None:
        """Encodes what was offered, and queues it for the commit task. A failing encoder fails only this stream."""
        sequencer = self._sequencer
        if sequencer is None:
            return
        try:
            if self._encoded_shards != self._committer.completed_shards:
                self._encoded_shards = self._committer.completed_shards
                sequencer.encoder.reset()
            encoded = sequencer.encode()
        except Exception as error:
            log.exception("%s: encoding failed, and will be tried again", self.name)
            self.abandon(error)
            return
        with self._mutex:
            if not encoded or sequencer is not self._sequencer:
                return
            self._jobs += encoded
            self._queued_bytes += sum(job.piece.memory for job in encoded)
        self._wake()

    def advanced(self) -> set[Seat]:
        """The seats whose `durable` has grown since the last call."""
        with self._mutex:
            seats = self._advanced
            self._advanced = set()
        return seats

    def finish(self) -> StreamState | None:
        """Ends the stream after what was offered. Returns None until that is durable: ask again after `changed`."""
        with self._mutex:
            if self._usable_writer() is None:
                return None
            if self._sequencer is None:
                raise RefusedError(f"there is no stream {self.name} in {self.folder.root}")
            if self._phase is LogPhase.WRITING:
                self._move(LogEvent.FINISH)
                self._enqueue(ShardWriter.finish)
            state = self.state
            return state if state is not None and state.finished else None

    def abandon(self, error: Exception) -> None:
        """Drops what is not durable and recovers the stream, since samples may be counted but not queued."""
        with self._mutex:
            if self.writable:
                self._fail(f"the writer of {self.folder.path} to work again: {error!r}")

    def _usable_writer(self) -> ShardWriter | None:
        """None if the caller has to ask again after `changed`."""
        if self.error is not None:
            raise self.error
        if self._phase is LogPhase.RECOVERING:
            raise Busy(self.failure, "storage")
        writer = self._committer.writer
        if not self.writable or writer is None:
            return None
        if not writer.in_place():
            # Only the commit task can tell removed files from a journal that it is replacing.
            self._enqueue(ShardWriter.check_place)
            return None
        return writer

    def _adopt(self, proposal: Schema) -> None:
        sequencer = self._sequencer
        schema = proposal if sequencer is None else sequencer.schema.extend(proposal)
        if sequencer is not None and schema is sequencer.schema:
            return
        if sequencer is not None and holds_weights(schema):
            raise SchemaError(f"{self.name} can neither gain a field as a stream of weights, nor become one")
        json_form.dumps(schema)  # refuses a schema that is over the size limit
        if sequencer is None:
            self._sequencer = Sequencer(schema)
        else:
            check_defaults(self.name, sequencer.schema, schema)
            self.submit()
            sequencer.set_schema(schema)
        self._enqueue(schema)

    def _enqueue(self, job: Job) -> None:
        """Queues a job behind all that was offered."""
        self.submit()
        if self.writable:
            self._jobs.append(job)
            self._wake()

    # In the commit task.

    def _run(self) -> float | None:
        if self._phase is LogPhase.CLOSED:
            return None
        self.busy_since = time.monotonic()
        try:
            with self._context.taking_turns():
                return self._step()
        except OSError as error:
            if not self.opened and error.errno not in _TRANSIENT:
                self._release(StorageError(f"cannot open {self.folder.path} for writing: {error.strerror}"))
            elif error.errno == errno.ENOENT:  # a new log will take the lock again, and see what is left
                self._release(Busy(f"{self.folder.path} to be opened again: its files were removed", "storage"))
            elif error.errno in NO_DESCRIPTOR:
                self._context.note_shortage()
                self._fail(
                    "a free file descriptor. Each connection takes one: raise the limit on open files (ulimit -n)"
                )
            else:
                self._fail(f"the disk of {self.folder.path} to work again: {error.strerror or error}")
        except Error as error:
            self._release(error)
        except Exception as error:
            log.exception("%s: a commit failed", self.name)
            self._release(StorageError(f"the writer of {self.name} failed: {error!r}"))
        finally:
            self.busy_since = None
        return None

    def _step(self) -> float | None:
        """Does all pending work. Returns the seconds until there is more."""
        if self._phase is LogPhase.RECOVERING:
            self._committer.drop_writer()
            if self._close_requested:
                self._release(None)
                return None
            if (wait := self._retry_at - time.monotonic()) > 0:
                return wait
        writer = self._committer.writer or self._recover()
        jobs = []
        with self._mutex:
            closing = self._close_requested
            checking = self._check_requested
            self._check_requested = False
            if closing or self.housekeeper.backlog < _UNSEALED_SHARDS:
                jobs = self._jobs
                self._jobs = []
        if checking:
            self._committer.check_place(writer)
        for group in self._committer.commit(writer, jobs):
            self._publish(writer, group)
        if not closing:
            return self._committer.close_if_idle(writer)
        self.housekeeper.stopping = True
        if writer.exists:
            writer.rotate()
        self._release(None)
        return None

    def _recover(self) -> ShardWriter:
        writer = self._committer.recover()
        with self._mutex:
            if self.failure:
                log.info("%s: recovered", self.name)
            self._advanced.clear()  # those seats know nothing of what recovery has found
            self._sequencer = Sequencer(writer.journal.schema) if writer.exists else None
            self._note_state(writer)  # before the phase: a Hello that found no state would think the root emptied
            self.failure = ""
            self._move(LogEvent.RECOVERED)
            if self._state is not None and self._state.finished:
                self._move(LogEvent.FINISH)
        self._changed(self)
        return writer

    def _publish(self, writer: ShardWriter, group: list[Encoded]) -> None:
        memory = sum(job.piece.memory for job in group)
        with self._mutex:
            # Numbers first: the end that a producer is told must not cover samples that it thinks unconfirmed.
            for job in group:
                for seat, number in job.reached.items():
                    seat.end = writer.journal.producers.end(seat.key)  # first, since an Ack reads it last
                    seat.durable = number
                self._advanced.update(job.reached)
                self.samples += len(job.piece.records)
                self._backoff = 0.0
            self._note_state(writer)
            self._queued_bytes = max(0, self._queued_bytes - memory)  # `abandon` may have zeroed it meanwhile
            self.bytes += sum(job.piece.size for job in group)
        self._changed(self)

    def _note_state(self, writer: ShardWriter) -> None:
        if not writer.exists:
            self._state = None
            return
        journal = writer.journal
        first = self.housekeeper.first
        self._state = StreamState(
            journal.header.identity, journal.schema, first, journal.map.end, journal.header.finished
        )
        self.housekeeper.note_journal(journal)

    def _release(self, error: Error | None) -> None:
        """`self.error` is set last: whoever sees it may open the stream again, and must find the lock free."""
        with self._mutex:
            self._drop_jobs("" if error is None else str(error), LogEvent.STOP)
        self._committer.release()
        with self._mutex:
            if error is not None:
                self._state = None
            self.error = error
            self._move(LogEvent.RELEASED)
        self._changed(self)
        self._released.set()
