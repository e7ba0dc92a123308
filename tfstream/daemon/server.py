"""Starts the daemon's parts, runs until a signal comes, and stops them in order."""

from __future__ import annotations

import gc
import math
import os
import resource
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable

from prometheus_client import Gauge

from tfstream import __version__, limits
from tfstream.daemon import malloc
from tfstream.daemon.annotator import Annotator
from tfstream.daemon.archiving.archiver import Archiver
from tfstream.daemon.auth import Grants
from tfstream.daemon.config.loading import ConfigError, Settings
from tfstream.daemon.http import HttpEndpoint
from tfstream.daemon.ingest_loop import IngestLoop
from tfstream.daemon.logging_setup import configure
from tfstream.daemon.metrics import Gauges, TimedDisk, Timings
from tfstream.daemon.readers.reader_loop import ReaderLoop
from tfstream.daemon.systemd import Notifier
from tfstream.errors import StorageError
from tfstream.store.format.layout import root_lock, stream_names
from tfstream.store.fs.lock import Lock
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.text import logger
from tfstream.wire import sockets
from tfstream.wire.sockets import Listener

log = logger("tfstream.daemon")

_DRAIN_SECONDS = 0.5
_STOP_SECONDS = 4.5  # with no archive. The rest of 5 s is for the exit
_ECHO_SECONDS = 0.05  # a wrapper such as `timeout` passes one signal on twice
_EXTENSION_USEC = 30_000_000  # that systemd is asked for, each second
_STUCK_SECONDS = 30.0
_STUCK_COMMIT_SECONDS = 600.0
_REPORT_SECONDS = 5.0
# A commit needs the GIL between each two system calls, so while the daemon serves, threads switch often. That would
# only waste CPU at the start and the stop, when all workers are busy and nobody waits for a single commit.
_SERVING_SWITCH_SECONDS = 0.0005
_BULK_SWITCH_SECONDS = 0.005


def serve(settings: Settings, reload: Callable[[], Settings]) -> int:
    """Runs the daemon on the main thread, and returns its exit status."""
    malloc.keep_freed()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if most == resource.RLIM_INFINITY else most, most))
    status = _Daemon(settings, reload).run()
    gc.freeze()  # so the exit does not spend time on freeing each stream's objects
    return status


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class _Daemon:
    """Runs on the main thread, except `_changed`, `_admit`, `_stuck` and `_unready`, which other threads call."""

    def __init__(self, settings: Settings, reload: Callable[[], Settings]) -> None:
        self._settings = settings
        self._reload = reload
        self._stopping = self._ready = self._reload_requested = False
        self._stop_began = self._extended = -math.inf
        self._hurried = False
        self._systemd = Notifier(os.environ)
        self._grants = Grants(settings.auth)
        self._reported = (time.monotonic(), 0)  # when the status was last sent, and the samples until then
        self._archiver = Archiver(settings.archive, settings.root)
        root = settings.root
        timings = Timings()
        disk = TimedDisk(timings.sync.observe)
        try:
            disk.make_folder(root, in_stream=False)
            # Before any socket: binding an ipc address would take it from a daemon that is running.
            self._lock = Lock(root_lock(root), f"the root {root}", "Stop it, or choose another --root", settings.ingest)
        except OSError as error:
            raise StorageError(f"cannot use {root} as the root: {error.strerror}. Choose another --root") from None
        self._archiver.start()
        mode = settings.ipc_mode
        keys = settings.auth.keys
        self._refusals: Counter[str] = Counter()
        if keys is not None:
            sockets.guard(self._admit)
        self._ingest_socket = Listener(
            settings.ingest, "ingest", largest=limits.MESSAGE_BYTES, queued=256, ipc_mode=mode, keys=keys
        )
        reader_socket = Listener(
            settings.reader, "reader", largest=limits.SCHEMA_BYTES, queued=8, ipc_mode=mode, keys=keys
        )
        ingest = self._ingest_socket.address
        reader = reader_socket.address
        self._logs = LogRegistry(
            root,
            settings.policy,
            self._changed,
            disk=disk,
            ingest=ingest,
            committed=timings.commit.observe,
            opening=self._archiver.opening,
        )
        annotator = Annotator(self._logs, self._grants.write, disk)
        self._ingest = IngestLoop(self._ingest_socket, self._logs, self._grants, reader, annotator)
        self._reader_loop = ReaderLoop(
            reader_socket,
            self._logs,
            self._grants.read,
            ingest,
            self._ingest.throttle,
            self._archiver,
            annotator.answer,
            self._ingest.producers,
        )
        self._ingest.manager.sealed = [self._archiver.hurry]
        self._ingest.manager.removed = [self._archiver.removed, self._reader_loop.removed]
        timings.registry.register(Gauges(root, self._logs, self._ingest.intake, self._reader_loop))
        timings.registry.register(self._archiver)
        self._ingest.intake.refusals = self._refusals
        self._ingest.intake.admit = self._archiver.admit
        self._reloaded = Gauge(
            "tfstream_config_last_reload_successful", "0 if the file was refused.", registry=timings.registry
        )
        self._reloaded.set(1)
        self._where = f"root {root}, ingest {ingest}, reader {reader}"
        self._http = None
        if settings.metrics is not None:
            self._http = HttpEndpoint(
                settings.metrics, timings.registry, {"/healthz": self._stuck, "/readyz": self._unready}
            )
            self._where += f", metrics http://{settings.metrics[0]}:{self._http.server_address[1]}/metrics"

    def run(self) -> int:
        signal.set_wakeup_fd(self._ingest.loop.bell, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._signalled)
        self._reader_loop.start()
        if self._http is not None:
            self._http.start()
        self._recover()
        if self._stopping:
            return self._stop()
        sys.setswitchinterval(_SERVING_SWITCH_SECONDS)
        self._ready = True
        log.info("tfstream %s is ready: %s", __version__, self._where)
        self._systemd.send(ready=1, status=self._status())
        period = min(_REPORT_SECONDS, (self._systemd.watchdog or 60) / 4) if self._systemd.active else None
        while not self._stopping:
            if self._reload_requested:
                self._reload_requested = False
                taken = self._take_new_settings()
                self._reloaded.set(taken)
                self._systemd.reloaded(taken)
            self._ingest.turn(period)
            if period is not None and time.monotonic() - self._reported[0] >= period:
                # This thread runs the ingest loop, so if that loop hangs, the watchdog hears nothing.
                stuck = self._stuck()
                self._systemd.send(status=self._status(stuck), **{} if stuck else {"watchdog": 1})
        return self._stop()

    def _recover(self) -> None:
        """Opens every stream, and serves producers meanwhile."""
        self._ingest.manager.sweep()
        for name in stream_names(self._settings.root)[: limits.STREAMS]:
            self._logs.open(name, create=False)
        reported = -math.inf
        for stream in self._logs.all():
            while not self._stopping and not stream.opened:
                if time.monotonic() - reported >= 1:
                    reported = time.monotonic()
                    left = _count(sum(not each.opened for each in self._logs.all()), "stream")
                    self._systemd.send(status=f"Recovering {left}", extend_timeout_usec=_EXTENSION_USEC)
                self._ingest.turn(1.0)

    def _signalled(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            self._reload_requested = True
        elif not self._stopping:
            self._stopping = True
            self._stop_began = time.monotonic()
        elif time.monotonic() - self._stop_began > _ECHO_SECONDS:
            self._hurried = True

    def _admit(self, user: str, host: str) -> bool:
        if self._grants.knows(user):
            return True
        self._refusals["unknown_key"] += 1
        log.warning("refused the key %s from %s: it is not in auth.clients", user, host or "this host")
        return False

    def _take_new_settings(self) -> bool:
        try:
            new = self._reload()
        except Exception as error:  # whatever goes wrong, a daemon that was working goes on
            log.error("kept the old settings: %s", error, exc_info=not isinstance(error, ConfigError))
            return False
        waiting = self._settings.needs_restart(new)
        self._grants.update(new.auth)
        configure(new.log.level, new.log.format)
        # Retention that was meant for another root, or that counts on an archive, would delete the wrong shards.
        if {"root", "archive"} & {*waiting}:
            waiting += ["shard", "retention", "min_free", "streams"]
        else:
            self._logs.set_policy(new.policy)
        if waiting:
            log.warning("reloaded the settings, but these wait for a restart: %s", ", ".join(waiting))
        else:
            log.info("reloaded the settings")
        return True

    def _status(self, stuck: str = "") -> str:
        logs = self._logs.all()
        then, before = self._reported
        now = time.monotonic()
        samples = sum(each.samples for each in logs)
        self._reported = (now, samples)
        parts = [
            _count(len(logs), "stream"),
            _count(self._ingest.intake.producers.total(), "producer"),
            _count(self._reader_loop.readers().total(), "reader"),
            f"{max(0, samples - before) / max(now - then, 1e-3):,.0f} samples/s",
        ]
        problems = [f"{each.name}: {why}" for each in logs if (why := each.error or each.failure or each.pause())]
        return "; ".join(filter(None, [", ".join(parts), stuck, *problems[:2]]))

    def _changed(self, changed: Log) -> None:
        if changed.error is not None:
            log.error("%s cannot be written: %s", changed.name, changed.error)
        self._reader_loop.changed(changed)
        self._archiver.changed(changed)
        self._ingest.loop.post(changed)

    def _stuck(self) -> str:
        """Says which loop or commit is stuck, if any. A commit is given much longer, since it waits for the disk."""
        if not self._reader_loop.alive and not self._stopping:
            return "the reader loop has died"
        for name, since in (("ingest", self._ingest.loop.busy_since), ("reader", self._reader_loop.loop.busy_since)):
            if since is not None and time.monotonic() - since > _STUCK_SECONDS:
                return f"the {name} loop has been busy for {time.monotonic() - since:.0f} s"
        for each in self._logs.all():
            if each.opened and (since := each.busy_since) and time.monotonic() - since > _STUCK_COMMIT_SECONDS:
                return f"a commit has taken {time.monotonic() - since:.0f} s"
        return ""

    def _unready(self) -> str:
        return "stopping" if self._stopping else "" if self._ready else "recovering"

    def _stop(self) -> int:
        began = time.monotonic()
        self._systemd.send(stopping=1, status="Sealing")
        log.info("stopping: committing what has arrived, and sealing")
        while self._ingest.turn(0.02) and time.monotonic() - began < _DRAIN_SECONDS:
            pass
        sys.setswitchinterval(_BULK_SWITCH_SECONDS)
        reads_stopped = self._reader_loop.stop()
        if self._settings.archive.url is not None:
            self._seal_for_upload()
        sealed = self._logs.close(max(_DRAIN_SECONDS, _STOP_SECONDS - (time.monotonic() - began)))
        self._ingest.answer()
        self._ingest_socket.close()
        if reads_stopped:
            sockets.finish_sending()
        self._archiver.drain(self._may_go_on)
        if not sealed:
            log.warning("there was no time to seal every open shard. They stay readable, and the next run seals them")
            now = time.monotonic()
            hung = [each.name for each in self._logs.all() if now - (each.busy_since or now) > _STOP_SECONDS * 0.75]
            if hung:
                log.error("%s: the disk does not answer. Nothing confirmed is lost", ", ".join(hung))
            return 1 if hung else 0
        self._lock.release()
        log.info("stopped")
        return 0

    def _seal_for_upload(self) -> None:
        """Waits for slow disks, since the host may not come back, but not for one that hangs."""
        logs = self._logs.all()
        for each in logs:
            each.submit()
            each.close()
        for each in logs:
            while not each.join(0.02) and self._may_go_on("Sealing"):
                self._ingest.answer()
                if (since := each.busy_since) is not None and time.monotonic() - since > _STUCK_SECONDS:
                    break

    def _may_go_on(self, status: str) -> bool:
        """Whether the stop has time left for the archive. If so, systemd is told to wait."""
        now = time.monotonic()
        if self._hurried or now - self._stop_began >= self._settings.archive.stop_timeout:
            return False
        if now - self._extended >= 1:
            if now - self._stop_began >= 1 > self._extended - self._stop_began:
                log.info("still archiving, for up to archive.stop_timeout. A second signal ends that")
            self._extended = now
            self._systemd.send(status=status, extend_timeout_usec=_EXTENSION_USEC, watchdog=1)
        return True
