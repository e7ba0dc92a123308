"""The part of a `Log` that belongs to its commit task alone: the stream's lock, its shard writer and their deadlines.

Nothing here takes the log's mutex or knows its phase.
"""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from itertools import groupby

from tfstream.schema.schema import Schema
from tfstream.store.format import shard_files
from tfstream.store.format.layout import JOURNAL, StreamFolder
from tfstream.store.fs.lock import Lock
from tfstream.store.policy import Policy, holds_weights
from tfstream.store.write.context import WriteContext
from tfstream.store.write.housekeeping.housekeeper import Housekeeper
from tfstream.store.write.sequencer import Encoded
from tfstream.store.write.shard_writer import ShardWriter

_IDLE_SECONDS = 1.0  # after a write; then the shard and its journal are closed

Job = Encoded | Schema | Callable[[ShardWriter], None]
"""Samples, a grown schema, or a method of the shard writer."""


class Committer:
    def __init__(self, folder: StreamFolder, context: WriteContext, housekeeper: Housekeeper) -> None:
        self._folder = folder
        self._context = context
        self._housekeeper = housekeeper
        self._lock: Lock | None = None
        self._aging = (-1, 0.0)  # the open shard, and when it was first seen to hold samples
        self._idle_at = 0.0
        self._has_file_slot = False

        # The ingest thread also reads these.
        self.writer: ShardWriter | None = None
        self.completed_shards = 0

    def recover(self) -> ShardWriter:
        disk = self._context.disk
        if self._lock is None:
            disk.make_folder(self._folder.path, in_stream=False)
            cure = "Send the samples to that writer, or choose another stream"
            self._lock = Lock(self._folder.lock, f"stream {self._folder.path}", cure, self._context.ingest)
        try:
            self.writer = ShardWriter(self._folder, disk, self._completed, scalars=self._housekeeper.scalars)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                if firsts := self._folder.scan()[JOURNAL]:
                    self._housekeeper.note_journal(shard_files.open_journal(self._folder, firsts[-1]))
                self._housekeeper.start(self._lock)  # retention may free the room that recovery needs
            raise
        if self.writer.exists:
            self._housekeeper.note_journal(self.writer.journal)
        self._housekeeper.start(self._lock)
        return self.writer

    def check_place(self, writer: ShardWriter) -> None:
        """Raises `FileNotFoundError` if the stream's files were removed or replaced."""
        if self._lock is not None and not self._lock.in_place():
            raise FileNotFoundError(errno.ENOENT, "its lock was removed", str(self._folder.lock))
        writer.check_place()

    def commit(self, writer: ShardWriter, jobs: list[Job]) -> Iterator[list[Encoded]]:
        """Does the jobs in order. After each step that is durable, yields the samples that the step committed."""
        if self._rotation_due(writer) == 0:
            jobs = [ShardWriter.rotate, *jobs]
        for _, run in groupby(jobs, lambda job: isinstance(job, Encoded)):
            group = []
            for job in run:
                if isinstance(job, Encoded):
                    group.append(job)
                elif isinstance(job, Schema):
                    writer.set_schema(job)
                else:
                    job(writer)
            if group:
                began = time.monotonic()
                writer.append([job.piece for job in group], self._policy(writer).shard_limit)
                self._context.committed(time.monotonic() - began)
            self._idle_at = time.monotonic() + _IDLE_SECONDS
            yield group

    def close_if_idle(self, writer: ShardWriter) -> float | None:
        """Closes the files unless another commit is likely soon. Returns the seconds until the next deadline."""
        rotation = self._rotation_due(writer)
        idle = self._idle_at - time.monotonic()
        if idle > 0 and writer.has_open_files and not self._context.short_of_descriptors:
            self._has_file_slot = self._has_file_slot or self._context.file_slots.acquire(blocking=False)
            if self._has_file_slot:
                return idle if rotation is None else min(idle, rotation)
        self._close_files()
        return rotation

    def drop_writer(self) -> None:
        with contextlib.suppress(OSError):  # all that was confirmed is synced
            self._close_files()
        self.writer = None

    def release(self) -> None:
        """Seals the complete shards, and releases the stream's lock."""
        self.drop_writer()
        self._housekeeper.stop()
        if self._lock is not None:
            with contextlib.suppress(OSError):
                self._lock.release()

    def _policy(self, writer: ShardWriter) -> Policy:
        policy = self._housekeeper.policy
        return policy.for_weights() if holds_weights(writer.journal.schema) else policy

    def _rotation_due(self, writer: ShardWriter) -> float | None:
        """In how many seconds the open shard is too old. Its stored time lies ahead if the clock was set back."""
        if not writer.exists or not writer.journal.map.size or (max_age := self._policy(writer).shard_age) is None:
            return None
        now = time.monotonic()
        if self._aging[0] != writer.journal.map.first:
            self._aging = (writer.journal.map.first, now)
        age = max(time.time() - writer.journal.started / 1e9, now - self._aging[1])
        return max(0.0, min(max_age - age, 3600))

    def _completed(self, first: int) -> None:
        self.completed_shards += 1
        self._housekeeper.completed(first)

    def _close_files(self) -> None:
        if self._has_file_slot:
            self._has_file_slot = False
            self._context.file_slots.release()
        if self.writer is not None:
            self.writer.close()
