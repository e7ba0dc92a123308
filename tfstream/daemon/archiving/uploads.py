"""The tasks that archive one stream: they notice sealed shards, upload them, and try again after a failure.

Annotations are too few to fill shards, and any process may write them. So they have a task that seals them.
"""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod

from tfstream.daemon.annotator import TURN_SECONDS
from tfstream.errors import Busy, Error, Timeout
from tfstream.objects.bucket import Bucket
from tfstream.store.archive.upload import Upload
from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import holds_weights
from tfstream.store.read.root_source import RootSource
from tfstream.store.state import StreamState
from tfstream.store.write.annotation_log import AnnotationLog
from tfstream.store.write.commit_log import Log
from tfstream.store.write.scheduler import Scheduler
from tfstream.text import logger

log = logger("tfstream.archive")

_LONGEST_BACKOFF = 10.0
_STOPPING_BACKOFF = 1.0
OUTAGE_SECONDS = 30.0  # a stop waits no longer for a store that does not answer
_REMINDER_SECONDS = 600.0
_SURVEY_SECONDS = 3600.0  # between looks for shards that the archive has lost, while the disk still has them
_WEIGHTS_SECONDS = 10.0  # between two uploads of weights, which may come many times a second
_LONGEST_UNSEALED = 600.0  # for annotations


class Uploads(ABC):
    """One folder's two tasks. `notice` reads only the local disk, so the backlog is known even if an upload hangs."""

    def __init__(self, folder: StreamFolder, bucket: Bucket, noticing: Scheduler, uploading: Scheduler) -> None:
        self.name = folder.name
        self.upload = Upload(folder, bucket)
        self._noticing = noticing
        self._uploading = uploading
        self.errors = 0
        self.retired = False
        """Set when another log has taken over the stream, or it was removed."""
        self.awaited: list[Uploads] = []
        """Those of a removed stream of this name, whose last steps have to end before this one's first."""
        self.stopping = False
        """Set when the daemon stops. Work that was put off is then due."""

        # The upload task's, but a failure of `_notice` also sets the backoff.
        self.is_busy = False
        self._given_up = False  # during a stop
        self._cannot_notice = False
        self._failing_since = 0.0
        self.has_met_outage = False
        """Whether a stop has given up because the store does not answer."""
        self.advanced_at = -math.inf
        self._backoff = 0.0  # after the last failure; 0 if the last upload went well
        self._retry_at = 0.0
        self._rest_until = 0.0
        self._surveyed_at = time.monotonic()
        self._reported: tuple[type, float] | None = None  # the kind of error that was logged last, and when

    @property
    @abstractmethod
    def _state(self) -> StreamState | None:
        """None while nothing may be uploaded."""

    @property
    @abstractmethod
    def _sealed_end(self) -> int: ...

    @abstractmethod
    def _archived(self, end: int) -> None:
        """Is told whenever the archive's end has moved."""

    @property
    def is_progressing(self) -> bool:
        """During a stop: whether the backlog is being counted, or there is work that may still succeed."""
        if self._given_up:
            return self._has_unnoticed_shards() and not self._cannot_notice
        return self._has_unnoticed_shards() or self._has_work() or self.is_busy

    @property
    def holds_weights(self) -> bool:
        """Then only the newest version is uploaded, and retention does not wait for that."""
        state = self._state
        return state is not None and holds_weights(state.schema)

    def stop(self) -> None:
        self.stopping = True
        self.upload.positions_due = True
        self._retry_at = 0.0
        self._noticing.wake(self._notice)

    def wake(self) -> None:
        if self._has_unnoticed_shards():
            self._noticing.wake(self._notice)
        elif not self._backoff and self._has_work():
            self._uploading.wake(self._upload)

    def _has_unnoticed_shards(self) -> bool:
        return self._sealed_end > self.upload.noticed

    def _has_work(self) -> bool:
        state = self._state
        return state is not None and self.upload.has_work(state)

    def _notice(self) -> float | None:
        if self.retired:
            return None
        self._cannot_notice = False
        try:
            self.upload.notice(self._sealed_end, newest_only=self.holds_weights)
        except Exception as error:
            self._cannot_notice = True
            return self._failed(error)
        self._uploading.wake(self._upload)
        return None

    def _upload(self) -> float | None:
        self.is_busy = True  # before `retired` is read
        try:
            return self._step()
        finally:
            self.is_busy = False

    def _step(self) -> float | None:
        """Takes one step, so that the streams take turns."""
        state = self._state
        if self.retired or state is None:
            return None
        self.awaited = [earlier for earlier in self.awaited if earlier.is_busy]
        if self.awaited:
            return 0.1
        now = time.monotonic()
        if now < (due := max(self._retry_at, 0.0 if self.stopping else self._rest_until)):
            return due - now
        if now - self._surveyed_at >= _SURVEY_SECONDS:
            self._surveyed_at = now
            self.upload.survey_again()
            self.upload.positions_due = True
        if not self.upload.has_work(state):
            if not self._has_unnoticed_shards():
                self._worked()
            return self._surveyed_at + _SURVEY_SECONDS - now
        before = self.upload.end
        try:
            self.upload.step(state)
        except Exception as error:
            self._failed(error, now)
        else:
            if self.upload.end != before:
                self.advanced_at = time.monotonic()
                self._worked()
        if self.upload.end != before:
            log.debug("%s: archived up to offset %d", self.name, self.upload.end)
            self._archived(self.upload.end)
            if self.holds_weights:
                self._rest_until = time.monotonic() + _WEIGHTS_SECONDS
        return 0.0

    def _worked(self) -> None:
        if self._backoff:
            log.info("%s: archiving works again", self.name)
            self._backoff = 0.0
            self._given_up = False
            self._reported = None

    def _failed(self, error: Exception, began: float | None = None) -> float:
        """Returns the seconds until the next attempt. `began` is when this one did."""
        if self.retired:
            return _LONGEST_BACKOFF
        now = time.monotonic()
        self.errors += 1
        if not self._backoff:
            self._failing_since = began or now
        if self.stopping:
            self.has_met_outage = isinstance(error, Timeout) and now - self._failing_since >= OUTAGE_SECONDS
            self._given_up = self.has_met_outage or not isinstance(error, Timeout)
        self._backoff = min(2 * self._backoff or 0.25, _STOPPING_BACKOFF if self.stopping else _LONGEST_BACKOFF)
        self._retry_at = now + self._backoff
        kind, when = self._reported or (None, now)
        if kind is not type(error) or now - when > _REMINDER_SECONDS:
            self._reported = (type(error), now)
            # An unforeseen error may quote a request, with its credentials.
            said = error if isinstance(error, (Error, OSError)) else type(error).__name__
            kept = "" if self.holds_weights else ", and keeps its shards until it can"
            log.error("%s: cannot archive%s: %s", self.name, kept, said)
        return self._backoff


class StreamUploads(Uploads):
    def __init__(self, stream: Log, bucket: Bucket, noticing: Scheduler, uploading: Scheduler) -> None:
        super().__init__(stream.folder, bucket, noticing, uploading)
        self.log = stream

    @property
    def _state(self) -> StreamState | None:
        return self.log.state

    @property
    def _sealed_end(self) -> int:
        return self.log.housekeeper.sealed_end

    def _archived(self, end: int) -> None:
        self.log.housekeeper.hold_from(end)


class AnnotationUploads(Uploads):
    """Has a third task, which seals new annotations. They are uploaded only into a folder that is their stream's."""

    def __init__(
        self, stream: StreamUploads, identity: bytes, bucket: Bucket, noticing: Scheduler, uploading: Scheduler
    ) -> None:
        self.stream = stream
        self._log = AnnotationLog(stream.log.folder, identity, Disk(), TURN_SECONDS)
        folder = self._log.folder
        super().__init__(folder, bucket, noticing, uploading)
        self._source = RootSource(folder.root, folder.name, mapped=False, keep_open=False)

        # The sealing task's.
        self._sealed = 0
        self._seal_at = 0.0
        self._sealed_for_stop = False

    @property
    def is_progressing(self) -> bool:
        self.wake()  # the stream may just have claimed its folder
        return (self.stopping and not self._sealed_for_stop) or super().is_progressing

    def look(self, *, hurry: bool = False) -> None:
        if hurry:
            self._seal_at = 0.0
        self._noticing.wake(self._seal)

    @property
    def _state(self) -> StreamState | None:
        return self._source.state if self.stream.upload.claimed else None

    @property
    def _sealed_end(self) -> int:
        return self._sealed

    def _archived(self, end: int) -> None:
        """Nothing waits for this, since annotations are never deleted."""

    def _seal(self) -> None:
        stopping = self.stopping
        try:
            state = None if self.stream.retired or self.stream.log.error else self._source.refresh()
            if state is not None and state.end > self._sealed and (stopping or time.monotonic() >= self._seal_at):
                self._sealed = self._log.seal()
                # A second more for each shard: the first go at once, and steady annotating makes few objects.
                shards = len(self.upload.archive.listing.firsts) + self.upload.backlog[0]
                longest = min(self.stream.log.policy.shard_age or _LONGEST_UNSEALED, _LONGEST_UNSEALED)
                self._seal_at = time.monotonic() + min(shards, longest)
        except Busy:
            return  # the next look tries again
        except Exception as error:
            self._failed(error)
        self._sealed_for_stop = stopping
        if self._has_unnoticed_shards() or self._has_work():
            self._noticing.wake(self._notice)
