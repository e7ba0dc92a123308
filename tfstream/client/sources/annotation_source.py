"""A stream's annotations, decoded from the stream of their own in which they are stored."""

from __future__ import annotations

import time

from tfstream.errors import CorruptionError, ExpiredError, RefusedError, StorageError
from tfstream.store.format import annotation
from tfstream.store.format.annotation import Annotation
from tfstream.store.source import Source
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import BadRecord

_UPGRADE_SECONDS = 60.0  # between two questions to a daemon that knows no annotations, which logs each


class AnnotationSource:
    """`stream` is the annotated stream, `log` is its annotations at the same place, and `name` is for messages."""

    def __init__(self, stream: Source, log: Source, name: str) -> None:
        self.stream = stream
        self.log = log
        self._name = name
        self._decoder: Decoder | None = None
        self._count = 0
        self._ask_at = 0.0

    def count(self) -> int:
        """How many annotations there are now. A daemon from before annotations has none."""
        if time.monotonic() < self._ask_at:
            return 0
        try:
            state = self.log.refresh(self._count + 1)  # as a poll, which an archive answers from a recent listing
        except RefusedError as error:
            if "is not a valid stream name" not in str(error):
                raise
            self._ask_at = time.monotonic() + _UPGRADE_SECONDS
            return 0
        if state is not None and state.end != self._count:
            stream = self.stream.state or self.stream.refresh()
            if stream is not None and state.identity != annotation.identity_for(stream.identity):
                self.stream.refresh()  # raises if they belong to a new stream of its name
                raise annotation.foreign(f"the folder .annotations of {self._name}")
            self._count = state.end
        return self._count

    def read(self, start: int, stop: int) -> list[Annotation]:
        """At least one annotation from `start`, and none from `stop` on. `ExpiredError` spans those that are lost."""
        if stop > self._count and stop > self.count():
            raise StorageError(
                f"{self._name} has {self._count} annotations, and {stop} are needed. "
                "Was it restored, or is it a copy that is behind?"
            )
        try:
            records = self.log.read(start, stop)
        except ExpiredError as gap:
            lost = f"{self._name}: the annotations from {gap.start} up to {gap.stop} were lost"
            if self.log.state is not None and gap.start < self.log.state.first:
                raise CorruptionError(f"{lost}: their files are missing. Run `tfstream verify`") from None
            raise ExpiredError(lost, gap.start, gap.stop) from None
        self._decoder = self._decoder or Decoder(annotation.SCHEMA)
        try:
            columns = self._decoder.decode(records)
        except BadRecord as error:
            raise CorruptionError(
                f"{self._name}: annotation {start + error.index} is damaged: {error}. "
                "`tfstream verify` shows the extent, and `tfstream repair` saves the rest"
            ) from error
        return list(zip(columns["episode_id"].tolist(), map(annotation.loads, columns["values"]), strict=True))

    def close(self) -> None:
        self.log.close()
