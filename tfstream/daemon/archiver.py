"""Uploads sealed shards to the archive. No commit waits for this, and retention deletes only what is uploaded."""

from __future__ import annotations

import ipaddress
import os
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tfstream.daemon.config.loading import ConfigError
from tfstream.daemon.config.settings import ArchiveSettings
from tfstream.errors import Error, RefusedError
from tfstream.objects.backend import Access
from tfstream.objects.bucket import Bucket
from tfstream.objects.cache import host_cache
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.archive.upload import Upload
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


class _StreamUploads:
    """One stream's two tasks. `notice` reads only the local disk, so the backlog is known even if an upload hangs."""

    def __init__(self, stream: Log, bucket: Bucket, noticing: Scheduler, uploading: Scheduler) -> None:
        self.log = stream
        self.upload = Upload(stream.folder, bucket)
        self._noticing = noticing
        self._uploading = uploading
        self.errors = 0
        self.retired = False
        """Set when another log has taken over the stream."""

        # The upload task's, but a failure of `_notice` also sets the backoff.
        self._backoff = 0.0  # after the last failure; 0 if the last upload went well
        self._retry_at = 0.0
        self._surveyed_at = time.monotonic()
        self._reported: tuple[type, float] | None = None  # the kind of error that was logged last, and when

    @property
    def is_progressing(self) -> bool:
        """Whether the backlog is still being counted, or there is something to upload and no attempt has failed."""
        return self._has_unnoticed_shards() or (not self._backoff and self._has_work())

    def wake(self) -> None:
        if self._has_unnoticed_shards():
            self._noticing.wake(self._notice)
        elif not self._backoff and self._has_work():
            self._uploading.wake(self._upload)

    def _has_unnoticed_shards(self) -> bool:
        return self.log.housekeeper.sealed_end > self.upload.noticed

    def _has_work(self) -> bool:
        state = self.log.state
        return state is not None and self.upload.has_work(state)

    def _notice(self) -> float | None:
        if self.retired:
            return None
        try:
            self.upload.notice(self.log.housekeeper.sealed_end)
        except Exception as error:
            return self._failed(error)
        self._uploading.wake(self._upload)
        return None

    def _upload(self) -> float | None:
        """Takes one step, so that the streams take turns."""
        state = self.log.state
        if self.retired or state is None:
            return None
        now = time.monotonic()
        if now < self._retry_at:
            return self._retry_at - now
        if now - self._surveyed_at >= _SURVEY_SECONDS:
            self._surveyed_at = now
            self.upload.survey_again()
        if not self.upload.has_work(state):
            if not self._has_unnoticed_shards():
                self._worked()
            return self._surveyed_at + _SURVEY_SECONDS - now
        housekeeper = self.log.housekeeper
        try:
            self.upload.step(state)
        except Exception as error:
            self._failed(error)
        else:
            if self.upload.end != housekeeper.held:
                self._worked()
        if self.upload.end != housekeeper.held:
            log.debug("%s: archived up to offset %d", self.log.name, self.upload.end)
            housekeeper.hold_from(self.upload.end)
        return 0.0

    def _worked(self) -> None:
        if self._backoff:
            log.info("%s: archiving works again", self.log.name)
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
            log.error("%s: cannot archive, and keeps its shards until it can: %s", self.log.name, said)
        return self._backoff


class Archiver(Collector):
    """Does nothing unless `settings` have a URL. Its workers are its own, so a slow store delays no commit."""

    def __init__(self, settings: ArchiveSettings) -> None:
        self._streams: dict[str, _StreamUploads] = {}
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

    def changed(self, stream: Log) -> None:
        """Safe on any thread, and cheap enough for every commit."""
        if (uploads := self._streams.get(stream.name)) is not None:
            uploads.wake()

    def view(self, stream: str) -> ArchiveSource | None:
        """The archived part of the stream, if there is an archive."""
        uploads = self._streams.get(stream)
        return None if uploads is None else uploads.upload.archive

    def drain(self, seconds: float) -> None:
        """Goes on uploading for a while, once the logs are closed."""
        deadline = time.monotonic() + seconds
        while any(uploads.is_progressing for uploads in self._streams.values()) and time.monotonic() < deadline:
            time.sleep(0.01)
        for name, uploads in self._streams.items():
            if count := uploads.upload.backlog[0]:
                log.warning("%s: %d sealed shards are not archived yet. The next start uploads them", name, count)

    def collect(self) -> Iterator[Metric]:
        if self._bucket is None:
            return
        what = "sealed shards that are not known to be in the archive."
        shards = GaugeMetricFamily("tfstream_archive_backlog_shards", f"The {what}", labels=["stream"])
        size = GaugeMetricFamily("tfstream_archive_backlog_bytes", f"Bytes of the {what}", labels=["stream"])
        errors = CounterMetricFamily("tfstream_archive_errors", "Failed attempts to upload.", labels=["stream"])
        for name, uploads in list(self._streams.items()):
            count, total = uploads.upload.backlog
            shards.add_metric([name], count)
            size.add_metric([name], total)
            errors.add_metric([name], uploads.errors)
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
