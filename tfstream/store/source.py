"""The one interface through which a stream is read. Callers use it without knowing the kind of source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tfstream.errors import RefusedError
from tfstream.schema.batch import Array, Columns
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.codec.scattered import Scattered


class Source(ABC):
    """One stream of a root, a daemon or an archive. It gives stored records, and leaves their CRCs to the decoder.

    Calls come from one thread at a time. A source may be used after `fork`, but cannot be pickled.
    Once it has seen the stream, finding another identity under that name is a `StorageError`.
    Offsets that are gone raise `ExpiredError`, whose `start` and `stop` span the gap from the offset asked for.
    `keys` names the only fields that are needed; the records may hold more.
    """

    is_local = False
    """Whether it reads this host's files. Then no call raises `Timeout`, and the paths of `shards` can be opened."""
    answers_with_state = False
    """Whether `take` brings `state` up to date, as `refresh` does."""
    downloads_to_cache = False
    """Whether `take` fetches large chunks into a bounded cache, so that a shuffle should keep to a few at a time."""

    @property
    @abstractmethod
    def state(self) -> StreamState | None:
        """The stream as the last call saw it; None before it was seen to exist."""

    @abstractmethod
    def refresh(self, until: int = 0, wait: float = 0.0) -> StreamState | None:
        """Looks again. Waits up to `wait` seconds for the stream to exist and to reach the end `until` or finish."""

    @abstractmethod
    def read(
        self,
        start: int,
        stop: int,
        keys: Sequence[str] | None = None,
        wait: float = 0.0,
        *,
        max_bytes: int | None = None,
    ) -> Records:
        """Records from `start`, and none at or past `stop`, a gap, or the stream's end. It may prefetch up to `stop`.

        If `start` is not there yet, waits up to `wait` seconds for it, and then may give no record.
        `max_bytes` asks for another block size than the usual few MiB. A source may ignore it.
        """

    @abstractmethod
    def take(self, offsets: Array, keys: Sequence[str] | None = None) -> Records:
        """The records at `offsets` (int64, all below `state.end`), in that order, repeats included."""

    def expect_spans(self, spans: Sequence[tuple[int, int]], needed: int, apart: int) -> None:  # noqa: B027
        """Says that the next `take` lies in the first `needed` of these ranges of offsets, and later ones in the rest.

        Between two of them lie about `apart` samples that other hosts may be reading.
        """

    def expect_runs(self, length: int) -> None:  # noqa: B027
        """Says that later calls of `take` will use up runs of `length` neighbours, and not the samples around them."""

    def scatter(self, offsets: Array) -> Scattered | None:
        """As `take`, but without copying the records. None unless the source has them mapped into memory."""
        return None

    @abstractmethod
    def steps(self, start: int, stop: int) -> Array:
        """As `read`, but only the samples' episode fields (dtype `STEP`), and without touching the shards."""

    def prefetch_steps(self, ranges: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """Says that the next calls are `steps` of these ranges, so that all of them may take one round trip."""

    @abstractmethod
    def columns(self, start: int, stop: int, keys: Sequence[str]) -> Columns:
        """As `read`, but the checked and decoded values of these scalar fields, in columns of one length.

        Strings come in object arrays. A sample that is older than a field has its default.
        """

    @abstractmethod
    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The ranges within `start` and `stop` that were lost to damage, or that an archive lacks. No record is read.

        They are sorted, and none touch. Offsets below `state.first` or past `state.end` are not among them.
        """

    @abstractmethod
    def times(self, offsets: Array) -> Array:
        """When each of these sorted offsets was committed, in nanoseconds since 1970. No record is read.

        It is -1 for an offset that is gone or still to come, and for all if the daemon is too old to tell.
        """

    @abstractmethod
    def offset_at(self, time_ns: int) -> int:
        """The first offset that was committed at or after this time, or the end.

        If that sample is gone, its exact offset is gone with it. Then this is the start of the gap that it lies in.
        """

    @abstractmethod
    def shards(self, start: int = 0, most: int | None = None) -> list[Shard]:
        """The shards that hold offsets from `start` on, the open one too if it has any. With `most`, the first few."""

    @abstractmethod
    def commit(self, name: str, offset: int, position: Any) -> None:
        """Stores a named reader's position durably. `offset` is the lowest that the reader still needs."""

    @abstractmethod
    def committed(self) -> dict[str, tuple[int, Any]]:
        """The offset and position of each named reader."""

    def annotate(self, writer: bytes, number: int, seen: int, episode_id: int, values: str) -> None:
        """Has a daemon store one annotation, as `Annotate` in messages.proto says."""
        raise RefusedError("an archive cannot be annotated. Annotate the stream at its daemon or in its root")

    @abstractmethod
    def close(self) -> None:
        """Releases sockets, mappings and downloads. A later call opens them again."""


def add_gap(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    """Appends a range to sorted gaps, unless it is empty. One that touches the last gap extends it."""
    if start < stop:
        gaps.append((gaps.pop()[0] if gaps and gaps[-1][1] >= start else start, stop))
