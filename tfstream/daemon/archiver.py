"""Uploads sealed shards to the archive. No commit waits for this, and retention deletes only what is uploaded.

Annotations are too few to fill shards, and any process may write them. So the archiver looks for them, and seals them.
"""

from __future__ import annotations

import ipaddress
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from urllib.parse import urlsplit

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tfstream.daemon.annotator import TURN_SECONDS
from tfstream.daemon.config.loading import ConfigError
from tfstream.daemon.config.settings import ArchiveSettings
from tfstream.errors import Busy, Error, RefusedError
from tfstream.objects.backend import Access
from tfstream.objects.bucket import Bucket
from tfstream.objects.cache import host_cache
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.archive.upload import Upload
from tfstream.store.format.layout import ANNOTATIONS, StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import holds_weights
from tfstream.store.read.root_source import RootSource
from tfstream.store.state import StreamState
from tfstream.store.write.annotation_log import AnnotationLog
from tfstream.store.write.commit_log import Log
from tfstream.store.write.scheduler import Scheduler
from tfstream.text import logger

log = logger("tfstream.archive")

_STREAMS_AT_ONCE = 4
_RETRY_SECONDS = 2.0  # within one call; after that it counts as an error
_SILENCE_SECONDS = 30.0
_LONGEST_BACKOFF = 10.0
_REMINDER_SECONDS = 600.0
_SURVEY_SECONDS = 3600.0  # between looks for shards that the archive has lost, while the disk still has them
_WEIGHTS_SECONDS = 10.0  # between two uploads of weights, which may come many times a second
_LOOK_SECONDS = 2.0  # between looks for new annotations
_LONGEST_UNSEALED = 600.0  # for annotations


class _Uploads(ABC):
    """One folder's two tasks. `notice` reads only the local disk, so the backlog is known even if an upload hangs."""

    def __init__(self, folder: StreamFolder, bucket: Bucket, noticing: Scheduler, uploading: Scheduler) -> None:
        self.name = folder.name
        self.upload = Upload(folder, bucket)
        self._noticing = noticing
        self._uploading = uploading
        self.errors = 0
        self.retired = False
        """Set when another log has taken over the stream."""
        self.stopping = False
        """Set when the daemon stops. Work that was put off is then due."""

        # The upload task's, but a failure of `_notice` also sets the backoff.
        self.claimed = False
        """Whether the folder in the archive is known to be this stream's."""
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
        """Whether the backlog is still being counted, or there is something to upload and no attempt has failed."""
        return self._has_unnoticed_shards() or (not self._backoff and self._has_work())

    @property
    def holds_weights(self) -> bool:
        """Then only the newest version is uploaded, and retention does not wait for that."""
        state = self._state
        return state is not None and holds_weights(state.schema)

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
        try:
            self.upload.notice(self._sealed_end, newest_only=self.holds_weights)
        except Exception as error:
            return self._failed(error)
        self._uploading.wake(self._upload)
        return None

    def _upload(self) -> float | None:
        """Takes one step, so that the streams take turns."""
        state = self._state
        if self.retired or state is None:
            return None
        now = time.monotonic()
        if now < (due := max(self._retry_at, 0.0 if self.stopping else self._rest_until)):
            return due - now
        if now - self._surveyed_at >= _SURVEY_SECONDS:
            self._surveyed_at = now
            self.upload.survey_again()
        if not self.upload.has_work(state):
            if not self._has_unnoticed_shards():
                self._worked()
            return self._surveyed_at + _SURVEY_SECONDS - now
        before = self.upload.end
        try:
            self.upload.step(state)
        except Exception as error:
            self._failed(error)
        else:
            self.claimed = True
            if self.upload.end != before:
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
            self._reported = None

    def _failed(self, error: Exception) -> float:
        """Returns the seconds until the next attempt."""
        now = time.monotonic()
        self.errors += 1
        self._backoff = min(2 * self._backoff or 0.25, _LONGEST_BACKOFF)
        self._retry_at = now + self._backoff
        kind, when = self._reported or (None, now)
        if kind is not type(error) or now - when > _REMINDER_SECONDS:
            self._reported = (type(error), now)
            # An unforeseen error may quote a request, with its credentials.
            said = error if isinstance(error, (Error, OSError)) else type(error).__name__
            kept = "" if self.holds_weights else ", and keeps its shards until it can"
            log.error("%s: cannot archive%s: %s", self.name, kept, said)
        return self._backoff


class _StreamUploads(_Uploads):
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


class _AnnotationUploads(_Uploads):
    """Has a third task, which seals new annotations. They are uploaded only into a folder that is their stream's."""

    def __init__(
        self, stream: _StreamUploads, identity: bytes, bucket: Bucket, noticing: Scheduler, uploading: Scheduler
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

    def look(self) -> None:
        self._noticing.wake(self._seal)

    @property
    def _state(self) -> StreamState | None:
        return self._source.state if self.stream.claimed else None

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
            pass  # the next look tries again
        except Exception as error:
            self._failed(error)
        self._sealed_for_stop = stopping
        if self._has_unnoticed_shards() or self._has_work():
            self._noticing.wake(self._notice)


class Archiver(Collector):
    """Does nothing unless `settings` have a URL. Its workers are its own, so a slow store delays no commit."""

    def __init__(self, settings: ArchiveSettings) -> None:
        self._streams: dict[str, _StreamUploads] = {}
        self._annotations: dict[str, _AnnotationUploads] = {}  # of the streams that have any; changed under the lock
        self._lock = threading.Lock()
        self._bucket = None if settings.url is None else _connect(settings.url, settings)
        self._noticing = Scheduler("tfstream-archive-notice", _STREAMS_AT_ONCE)
        self._uploading = Scheduler("tfstream-archive", _STREAMS_AT_ONCE)

    def opening(self, stream: Log) -> None:
        if self._bucket is not None:
            stream.housekeeper.hold_from(0)
            uploads = _StreamUploads(stream, self._bucket, self._noticing, self._uploading)
            if (earlier := self._streams.get(stream.name)) is not None:
                earlier.retired = True
                uploads.errors = earlier.errors
            self._streams[stream.name] = uploads
            if len(self._streams) == 1:
                self._noticing.wake(self._look_at_annotations)

    def changed(self, stream: Log) -> None:
        """Safe on any thread, and cheap enough for every commit."""
        if (uploads := self._streams.get(stream.name)) is not None:
            uploads.wake()

    def removed(self, name: str) -> None:
        """Call on the ingest thread, once the stream's folder has gone."""
        with self._lock:
            for table in (self._streams, self._annotations):
                if (uploads := table.pop(name, None)) is not None:
                    uploads.retired = True

    def hurry(self, name: str) -> None:
        """Has the stream's annotations sealed and uploaded now."""
        self._find_annotations()
        if (uploads := self._annotations.get(name)) is not None:
            uploads._seal_at = 0.0
            uploads.look()

    def view(self, stream: str) -> ArchiveSource | None:
        """The archived part of the stream, if there is an archive. Readers of weights never wait for one."""
        uploads = self._streams.get(stream)
        return None if uploads is None or uploads.holds_weights else uploads.upload.archive

    def drain(self, seconds: float) -> None:
        """Goes on uploading for a while, once the logs are closed."""
        deadline = time.monotonic() + seconds
        self._find_annotations()
        everything = [*self._streams.values(), *self._annotations.values()]
        for uploads in everything:
            uploads.stopping = True
            uploads.wake()
        self._look_at_annotations()
        while any(uploads.is_progressing for uploads in everything) and time.monotonic() < deadline:
            time.sleep(0.01)
        for uploads in everything:
            if count := uploads.upload.backlog[0]:
                log.warning(
                    "%s: %d sealed shards are not archived yet. The next start uploads them", uploads.name, count
                )

    def _look_at_annotations(self) -> float:
        """One task for all streams, so that a stream without annotations costs it a single system call."""
        self._find_annotations()
        for uploads in list(self._annotations.values()):
            uploads.look()
        return _LOOK_SECONDS

    def _find_annotations(self) -> None:
        for name, stream in list(self._streams.items()):
            state = stream.log.state
            if self._bucket is None or state is None or not os.path.isdir(f"{stream.log.folder.path}/{ANNOTATIONS}"):
                continue
            with self._lock:
                uploads = self._annotations.get(name)
                if uploads is None or uploads.stream is not stream:
                    if uploads is not None:
                        uploads.retired = True
                    uploads = _AnnotationUploads(stream, state.identity, self._bucket, self._noticing, self._uploading)
                    self._annotations[name] = uploads

    def collect(self) -> Iterator[Metric]:
        if self._bucket is None:
            return
        what = "sealed shards that are not known to be in the archive."
        shards = GaugeMetricFamily("tfstream_archive_backlog_shards", f"The {what}", labels=["stream"])
        size = GaugeMetricFamily("tfstream_archive_backlog_bytes", f"Bytes of the {what}", labels=["stream"])
        errors = CounterMetricFamily("tfstream_archive_errors", "Failed attempts to upload.", labels=["stream"])
        for name, uploads in list(self._streams.items()):
            both = [each for each in (uploads, self._annotations.get(name)) if each is not None]
            shards.add_metric([name], sum(each.upload.backlog[0] for each in both))
            size.add_metric([name], sum(each.upload.backlog[1] for each in both))
            errors.add_metric([name], sum(each.errors for each in both))
        yield from (shards, size, errors)


def _connect(url: str, settings: ArchiveSettings) -> Bucket:
    secrets = [value and value.get_secret_value() for value in (settings.access_key_id, settings.secret_access_key)]
    try:
        access = Access(settings.endpoint, settings.region, *(secret or None for secret in secrets))
        bucket = Bucket(url, access, _RETRY_SECONDS, silence=_SILENCE_SECONDS)
        host_cache()
    except RefusedError as error:
        raise ConfigError(f"archive: {error}") from None
    if bucket.url.startswith(("memory:", "local:")):  # fsspec's, of which neither syncs
        raise ConfigError(f"archive: {bucket.url} would not survive a power cut. For a folder, write file:///path")
    allowed = settings.allow_http or os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true", "yes")
    if bucket.url.startswith("s3:") and not allowed and _is_open_to_eavesdroppers(bucket.resolved_endpoint() or ""):
        raise ConfigError(
            "archive: the endpoint is on another host and has no TLS. Use https, or set archive.allow_http"
        )
    return bucket


def _is_open_to_eavesdroppers(endpoint: str) -> bool:
    if not endpoint.lower().startswith("http://"):
        return False
    try:
        host = urlsplit(endpoint).hostname or ""
        return host != "localhost" and not ipaddress.ip_address(host).is_loopback
    except ValueError:
        return True
