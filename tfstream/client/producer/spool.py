"""A producer's spool: a local root, and a thread that forwards it. Samples are deleted only once they are delivered.

There is no lock. Each field that changes has one writing thread, and the other threads poll it.
"""

from __future__ import annotations

import copy
import os
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tfstream import limits
from tfstream.client.producer.annotation_forwarder import AnnotationForwarder
from tfstream.client.producer.forwarder import Forwarder
from tfstream.client.sources.annotation_source import AnnotationSource
from tfstream.client.transport.ingest_channel import IngestChannel
from tfstream.client.transport.local_link import LocalLink
from tfstream.client.waiting import Wait
from tfstream.errors import Error, RefusedError, StorageError, Timeout
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import annotations_of
from tfstream.store.read.root_source import RootSource
from tfstream.store.state import StreamState, removed
from tfstream.wire.ingest_client import Outbox

if TYPE_CHECKING:
    from tfstream.client.producer.sender import SenderSettings

READER = "forward"
"""The named reader under which a spool keeps its progress."""

_LARGEST_SHARD = 64 * limits.MIB
_ASK_SECONDS = 1.0


class Spool:
    def __init__(self, root: Path, settings: SenderSettings, outbox: Outbox) -> None:
        self._outbox = outbox  # the producer's
        self._root = root
        self._settings = settings
        shard_bytes = max(1, min(_LARGEST_SHARD, settings.spool_bytes // 8))
        policy = replace(settings.policy, shard_bytes=shard_bytes, shard_age=60, full_bytes=settings.spool_bytes)
        self.link = LocalLink(root, settings.stream, policy)
        self.link.open_existing()

        # Written by the producer's threads.
        self._stopping = False

        # Written by the spool's thread.
        self._source = RootSource(root, settings.stream, trusted=self._durable)
        self._forwarder: Forwarder | None = None
        self.error: Error | None = None  # what has ended the forwarding. The samples stay in the spool

        self._thread = threading.Thread(target=self._run, name="tfstream-spool", daemon=True)
        self._thread.start()

    def target_schema(self) -> Schema | None:
        """The schema of the target's stream, if it exists and the target answers promptly."""
        settings = self._settings
        # A target that is out of reach must not use up the producer's whole timeout.
        seconds = _ASK_SECONDS if settings.stall_timeout is None else min(_ASK_SECONDS, settings.stall_timeout / 4)
        channel = IngestChannel(settings.link(settings.target), Outbox(settings.stream, os.urandom(16)))
        try:
            return channel.greet(None, Wait(seconds))
        except Timeout:
            return None
        finally:
            channel.close()

    def undelivered(self) -> int:
        """How many samples are on the spool's disk, and not yet on the target's."""
        state = self._durable()
        forwarder = self._forwarder
        return 0 if state is None else max(0, state.end - (forwarder.delivered if forwarder else state.first))

    @property
    def progress(self) -> int:
        """Grows while the target takes the pieces of a large sample."""
        forwarder = self._forwarder
        return 0 if forwarder is None else forwarder.outbox.progress

    def drain(self, wait: Wait) -> None:
        """Waits until the target has every sample that is now in the spool."""
        goal = None
        while self.error is None:
            log = self.link.log
            forwarder = self._forwarder
            if log is None:
                return
            if goal is None and log.writable:
                goal = log.state.end if log.state else 0
            if goal == 0 or (goal is not None and forwarder is not None and forwarder.delivered >= goal):
                return
            if self._stopping:
                raise RefusedError(f"the producer was closed. Undelivered samples stay in the spool {self._root}")
            target = forwarder.channel.explain() if forwarder else "the target"
            wait.check(f"{self.undelivered()} samples, safe in the spool {self._root}, but unconfirmed by {target}")
            time.sleep(0.001)
        raise copy.copy(self.error)

    def stop(self) -> None:
        self._stopping = True
        self._thread.join()

    def _durable(self) -> StreamState | None:
        log = self.link.log
        return None if log is None else log.state

    def _run(self) -> None:
        try:
            while not self._stopping and (state := self._opened()) is None:
                time.sleep(0.005 if self.link.log else 0.05)
            if not self._stopping and state is not None:
                self._forward(state)
        except Error as error:
            self.error = self._explained(error)
        except Exception as error:
            self.error = StorageError(f"forwarding the spool {self._root} failed: {error!r}")
            raise
        finally:
            self._source.close()

    def _explained(self, error: Error) -> Error:
        stream = self._settings.stream
        text = f"{str(error).rstrip('.')} (undelivered samples stay in the spool {self._root})"
        if str(error) == str(removed(stream)):
            text += (
                f". To send what it holds to a new stream: tfstream forward --no-follow {self._root} "
                f"{self._settings.target} {stream}. Then, to use the spool again: tfstream rm {self._root} {stream}"
            )
        return type(error)(text)

    def _opened(self) -> StreamState | None:
        """The state of the spool's stream, once it has been created or recovered."""
        log = self.link.log
        if log is not None and log.error is not None:
            raise log.error
        return self._source.refresh() if self._durable() else None

    def _forward(self, state: StreamState) -> None:
        log = self.link.log
        assert log is not None
        stream = self._settings.stream
        connect = partial(self._settings.link, self._settings.target)
        link = connect()
        annotated = AnnotationSource(
            self._source, RootSource(self._root, annotations_of(stream)), f"stream {stream} in the spool {self._root}"
        )
        annotations = AnnotationForwarder(annotated, connect, skip_gaps=True, timeout=_ASK_SECONDS)
        housekeeper = log.housekeeper
        try:
            forwarder = Forwarder(
                self._source, state, link, stream, name=READER, skip_gaps=True, saved=housekeeper.release_below
            )
            forwarder.outbox.name = self._settings.name
            self._forwarder = forwarder
            while not self._stopping:
                self._pass_on(forwarder.outbox)
                forwarder.step()
                if log.pause() and forwarder.outbox.confirmed >= housekeeper.sealed_end > housekeeper.released:
                    forwarder.save()  # the producer is waiting for this room
                if forwarder.outbox.ready:
                    annotations.follow(forwarder.channel, forwarder.delivered)
            if forwarder.outbox.ready:
                annotations.follow(forwarder.channel, forwarder.delivered, last=True)
            forwarder.save()
            self._pass_on(forwarder.outbox)
            forwarder.channel.say_bye()
        finally:
            annotations.close()
            link.close(linger=0.1)

    def _pass_on(self, outbox: Outbox) -> None:
        """Tells the forwarder's outbox what the target's operators should know of the producer."""
        outbox.dropped = self._outbox.dropped
        outbox.crashed = self._outbox.crashed
        outbox.source_end = state.end if (state := self._durable()) else 0
