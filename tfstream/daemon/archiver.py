"""The threads that upload sealed shards. No commit waits for them, and retention deletes only what they have sent."""

from __future__ import annotations

import ipaddress
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tfstream.daemon.config.loading import ConfigError
from tfstream.daemon.config.settings import ArchiveSettings
from tfstream.errors import Error, RefusedError
from tfstream.objects.backend import Access
from tfstream.objects.bucket import Bucket
from tfstream.objects.cache import host_cache
from tfstream.objects.workers import Workers
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.archive.upload import Upload
from tfstream.store.state import StreamState
from tfstream.store.write.commit_log import Log
from tfstream.text import logger

log = logger("tfstream.archive")

_STREAMS_AT_ONCE = 4
_RETRY_SECONDS = 2.0  # within one call; after that it counts as an error
_SILENCE_SECONDS = 30.0
_LONGEST_PAUSE = 10.0
_REMINDER_SECONDS = 600.0
_SURVEY_SECONDS = 3600.0  # between looks for shards that the archive has lost, while the disk still has them


@dataclass
class _Job:
    log: Log
    upload: Upload
    errors: int = 0
    busy: bool = False
    pause: float = 0.0  # after the last failure; 0 if the last upload went well
    due: float = 0.0
    surveyed: float = field(default_factory=time.monotonic)
    told: tuple[type, float] | None = None  # the kind of error that was logged last, and when


class Archiver(Collector):
    """Does nothing unless `settings` have a URL."""

    def __init__(self, settings: ArchiveSettings) -> None:
        self._jobs: dict[str, _Job] = {}
        self._wake = threading.Event()
        self._objects = None if settings.url is None else _connect(settings.url, settings)
        if self._objects is not None:
            self._workers = Workers("tfstream-archive", _STREAMS_AT_ONCE)
            threading.Thread(target=self._run, name="tfstream-archiver", daemon=True).start()

    def opening(self, opened: Log) -> None:
        if self._objects is not None:
            opened.keeper.held = 0
            earlier = self._jobs.get(opened.name)
            self._jobs[opened.name] = _Job(
                opened, Upload(opened.folder, self._objects), earlier.errors if earlier else 0
            )

    def changed(self, changed: Log) -> None:
        """Safe on any thread, and cheap enough for every commit."""
        job = self._jobs.get(changed.name)
        if job is not None and (changed.keeper.sealed_end > job.upload.noticed or self._is_ready(job)):
            self._wake.set()

    def view(self, stream: str) -> ArchiveSource | None:
        """The stream's side in the archive, if there is an archive."""
        job = self._jobs.get(stream)
        return None if job is None else job.upload.view

    def drain(self, seconds: float) -> None:
        """Goes on uploading for a while, once the logs are closed."""
        deadline = time.monotonic() + seconds
        self._wake.set()
        while (
            any(self._is_behind(job) and not job.pause for job in self._jobs.values()) and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        for name, job in self._jobs.items():
            if count := job.upload.backlog[0]:
                log.warning("%s: %d sealed shards are not archived yet. The next start uploads them", name, count)

    def collect(self) -> Iterator[Metric]:
        if self._objects is None:
            return
        what = "sealed shards that are not known to be in the archive."
        shards = GaugeMetricFamily("tfstream_archive_backlog_shards", f"The {what}", labels=["stream"])
        size = GaugeMetricFamily("tfstream_archive_backlog_bytes", f"Bytes of the {what}", labels=["stream"])
        errors = CounterMetricFamily("tfstream_archive_errors", "Failed attempts to upload.", labels=["stream"])
        for name, job in list(self._jobs.items()):
            count, total = job.upload.backlog
            shards.add_metric([name], count)
            size.add_metric([name], total)
            errors.add_metric([name], job.errors)
        yield from (shards, size, errors)

    @staticmethod
    def _is_behind(job: _Job) -> bool:
        state = job.log.state
        return state is not None and (job.log.keeper.sealed_end > job.upload.noticed or job.upload.has_work(state))

    def _is_ready(self, job: _Job) -> bool:
        return not job.busy and self._is_behind(job) and time.monotonic() >= job.due

    def _run(self) -> None:
        while True:
            self._wake.clear()
            for job in list(self._jobs.values()):
                try:
                    job.upload.notice(job.log.keeper.sealed_end)
                except Exception as error:
                    self._failed(job, error)
                if not job.busy and time.monotonic() - job.surveyed >= _SURVEY_SECONDS:
                    job.surveyed = time.monotonic()
                    job.upload.survey_again()
                if self._is_ready(job) and (state := job.log.state) is not None:
                    job.busy = True
                    self._workers.submit(partial(self._step, job, state))
            pauses = [job.due - time.monotonic() for job in list(self._jobs.values()) if job.pause and not job.busy]
            self._wake.wait(max(0.1, min(pauses, default=_SURVEY_SECONDS / 10)))

    def _step(self, job: _Job, state: StreamState) -> None:
        upload, keeper = job.upload, job.log.keeper
        try:
            upload.step(state)
        except Exception as error:
            self._failed(job, error)
        else:
            if job.pause and (upload.end != keeper.held or not upload.has_work(state)):
                log.info("%s: archiving works again", job.log.name)
                job.pause, job.told = 0.0, None
        if upload.end != keeper.held:
            log.debug("%s: archived up to offset %d", job.log.name, upload.end)
            keeper.held = upload.end
            keeper.wake()
        job.busy = False
        self._wake.set()

    def _failed(self, job: _Job, error: Exception) -> None:
        now = time.monotonic()
        job.errors += 1
        job.pause = min(2 * job.pause or 0.25, _LONGEST_PAUSE)
        job.due = now + job.pause
        if job.told is None or job.told[0] is not type(error) or now - job.told[1] > _REMINDER_SECONDS:
            job.told = type(error), now
            # An unforeseen error may quote a request, with its credentials.
            said = error if isinstance(error, (Error, OSError)) else type(error).__name__
            log.error("%s: cannot archive, and keeps its shards until it can: %s", job.log.name, said)


def _connect(url: str, settings: ArchiveSettings) -> Bucket:
    secrets = [value and value.get_secret_value() for value in (settings.access_key_id, settings.secret_access_key)]
    try:
        access = Access(settings.endpoint, settings.region, *(secret or None for secret in secrets))
        objects = Bucket(url, access, _RETRY_SECONDS, silence=_SILENCE_SECONDS)
        host_cache()
    except RefusedError as error:
        raise ConfigError(f"archive: {error}") from None
    if objects.url.startswith(("memory:", "local:")):  # fsspec's, of which neither syncs
        raise ConfigError(f"archive: {objects.url} would not survive a power cut. For a folder, write file:///path")
    allowed = settings.allow_http or os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true", "yes")
    if objects.url.startswith("s3:") and not allowed and _is_open_to_eavesdroppers(objects.resolved_endpoint() or ""):
        raise ConfigError(
            "archive: the endpoint is on another host and has no TLS. Use https, or set archive.allow_http"
        )
    return objects


def _is_open_to_eavesdroppers(endpoint: str) -> bool:
    if not endpoint.lower().startswith("http://"):
        return False
    try:
        host = urlsplit(endpoint).hostname or ""
        return host != "localhost" and not ipaddress.ip_address(host).is_loopback
    except ValueError:
        return True
