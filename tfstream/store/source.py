"""The one interface through which a stream is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from tfstream.schema.batch import Array
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import Records


class Source(Protocol):
    """One stream of a root, a daemon or an archive. It gives stored records, and leaves their CRCs to the decoder.

    Calls come from one thread at a time. A source may be used after `fork`, but cannot be pickled.
    Once it has seen the stream, finding another identity under that name is a `StorageError`.
    Offsets that are gone raise `ExpiredError`, whose `start` and `stop` span the gap from the offset asked for.
    `keys` names the only fields that are needed; the records may hold more.
    """

    @property
    def state(self) -> StreamState | None:
        """The stream as the last call saw it; None before it was seen to exist."""

    def refresh(self, until: int = 0, wait: float = 0.0) -> StreamState | None:
        """Looks again. Waits up to `wait` seconds for the stream to exist and to reach the end `until` or finish."""

    def read(self, start: int, stop: int, keys: Sequence[str] | None = None, wait: float = 0.0) -> Records:
        """Records from `start`: a few MiB at most, and none at or past `stop`, a gap, or the stream's end.

        If `start` is not there yet, waits up to `wait` seconds for it, and then may give no record.
        """

    def take(self, offsets: Array, keys: Sequence[str] | None = None) -> Records:
        """The records at `offsets` (int64, all below `state.end`), in that order, repeats included."""

    def steps(self, start: int, stop: int) -> Array:
        """As `read`, but only the samples' episode fields (dtype `STEP`), and without touching the shards."""

    def offset_at(self, time_ns: int) -> int:
        """The first offset that was committed at or after this time, or the end.

        If that sample is gone, its exact offset is gone with it. Then this is the start of the gap that it lies in.
        """

    def shards(self, start: int = 0) -> list[Shard]:
        """The shards that hold offsets from `start` on, the open one too if it has any."""

    def commit(self, name: str, offset: int, position: Any) -> None:
        """Stores a named reader's position durably. `offset` is the lowest that the reader still needs."""

    def committed(self) -> dict[str, tuple[int, Any]]:
        """The offset and position of each named reader."""

    def close(self) -> None: ...
