"""The daemon's side of the archive. No commit waits for it, and retention deletes only what is uploaded."""

from __future__ import annotations

import contextlib
import ipaddress
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tfstream.daemon.archiving.admission import Admission
from tfstream.daemon.archiving.uploads import OUTAGE_SECONDS, AnnotationUploads, StreamUploads, Uploads
from tfstream.daemon.config.loading import ConfigError
from tfstream.daemon.config.settings import ArchiveSettings
from tfstream.errors import RefusedError
from tfstream.objects.backend import Access
from tfstream.objects.bucket import Bucket
from tfstream.objects.cache import host_cache
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.format.layout import ANNOTATIONS, OutOfDescriptors, StreamFolder, check_name, is_name, owner_of
from tfstream.store.fs import archive_notes
from tfstream.store.fs.disk import Disk
from tfstream.store.write.commit_log import Log
from tfstream.store.write.scheduler import Scheduler
from tfstream.text import logger

log = logger("tfstream.archive")

_STREAMS_AT_ONCE = 4
_RETRY_SECONDS = 2.0  # within one call; after that it counts as an error
_SILENCE_SECONDS = 30.0
_LOOK_SECONDS = 2.0  # between looks for new annotations


class Archiver(Collector):
    """Does nothing unless `settings` have a URL. Its workers are its own, so a slow store delays no commit."""

    def __init__(self, settings: ArchiveSettings, root: Path) -> None:
        self._settings = settings
        self._root = root
        self._leaving: list[Uploads] = []  # of removed streams, while they are in a step; the ingest thread's
        self._streams: dict[str, StreamUploads] = {}
        self._annotations: dict[str, AnnotationUploads] = {}  # of the streams that have any; changed under the lock
        self._lock = threading.Lock()
        self._bucket = None if settings.url is None else _connect(settings.url, settings)
        self._admission = None if self._bucket is None else Admission(self._bucket, root)
        self._noticing = Scheduler("tfstream-archive-notice", _STREAMS_AT_ONCE)
        self._uploading = Scheduler("tfstream-archive", _STREAMS_AT_ONCE)

    def opening(self, stream: Log) -> None:
        if self._bucket is not None:
            stream.housekeeper.hold_from(0)
            uploads = StreamUploads(stream, self._bucket, self._noticing, self._uploading)
            uploads.awaited = [gone for gone in self._leaving if owner_of(gone.name) == stream.name]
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

    def start(self) -> None:
        """Call once the root is locked."""
        url = None if self._bucket is None else self._bucket.url
        store = None if url is None else archive_notes.Store(url, self._settings.endpoint, self._settings.region)
        try:
            archive_notes.note_store(self._root, store, Disk())
        except OSError as error:
            log.warning("cannot note in %s where it is archived: %s", self._root, error.strerror)
        if self._admission is not None:
            self._admission.survey()

    def admit(self, name: str, identity: bytes) -> None:
        """Raises unless a producer may write to this stream. `identity` is set if it has done so before."""
        if self._admission is None:
            return
        uploads = self._streams.get(check_name(name))
        if uploads is not None and uploads.log.state is not None:
            if uploads.upload.is_shut_out and not identity:
                raise self._admission.conflict(name)
            return
        with contextlib.suppress(OutOfDescriptors):  # opening the stream then has the producer wait
            if not StreamFolder(self._root, name).exists():
                self._admission.check(name, identity)

    def removed(self, name: str) -> None:
        """Call on the ingest thread, once the stream's folder has gone."""
        with self._lock:
            found = (self._streams.pop(name, None), self._annotations.pop(name, None))
            gone = [uploads for uploads in found if uploads is not None]
            for uploads in gone:
                uploads.retired = True
        self._leaving = [uploads for uploads in (*self._leaving, *gone) if uploads.is_busy]
        if self._admission is not None:
            self._admission.forget(name)

    def hurry(self, name: str) -> None:
        """Has the stream's annotations sealed and uploaded now."""
        self._find_annotations()
        if (uploads := self._annotations.get(name)) is not None:
            uploads.look(hurry=True)

    def view(self, stream: str) -> ArchiveSource | None:
        """The archived part of the stream, if there is an archive. Readers of weights never wait for one."""
        if (uploads := self._streams.get(stream)) is not None:
            return None if uploads.holds_weights else uploads.upload.archive
        # A stream that has just been restored is read before it is opened for writing.
        return ArchiveSource(self._bucket, stream, shared=True) if self._bucket and is_name(stream) else None

    def drain(self, may_go_on: Callable[[str], bool]) -> None:
        """Uploads all that is left, once the logs are closed. `may_go_on` is asked often, and told how far that is."""
        self._find_annotations()
        everything = [*self._streams.values(), *self._annotations.values()]
        for uploads in everything:
            uploads.stop()
        self._look_at_annotations()
        status = ""
        counted_at = -math.inf
        while any(uploads.is_progressing for uploads in everything):
            if (now := time.monotonic()) >= counted_at + 0.5:
                counted_at = now
                status = f"Uploading {sum(uploads.upload.backlog[0] for uploads in everything)} shards"
                # Each of many streams would take its turn to find out that the store is down.
                is_down = any(uploads.has_met_outage for uploads in everything)
                if is_down and all(now - uploads.advanced_at >= OUTAGE_SECONDS for uploads in everything):
                    break
            if not may_go_on(status):
                break
            time.sleep(0.02)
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
                if not stream.retired and (uploads is None or uploads.stream is not stream):
                    if uploads is not None:
                        uploads.retired = True
                    uploads = AnnotationUploads(stream, state.identity, self._bucket, self._noticing, self._uploading)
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


def access_of(settings: ArchiveSettings) -> Access:
    secrets = [value and value.get_secret_value() for value in (settings.access_key_id, settings.secret_access_key)]
    return Access(settings.endpoint, settings.region, *(secret or None for secret in secrets))


def _connect(url: str, settings: ArchiveSettings) -> Bucket:
    try:
        bucket = Bucket(url, access_of(settings), _RETRY_SECONDS, silence=_SILENCE_SECONDS)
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
