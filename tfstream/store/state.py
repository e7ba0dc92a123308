"""What a stream looks like to its readers, whatever the source."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tfstream.errors import StorageError
from tfstream.schema.encoding_table import is_packed
from tfstream.schema.schema import Schema
from tfstream.store.terms import Terms

STEP = np.dtype([("episode_id", "<i8"), ("step", "<i8"), ("is_last", "?")])
"""The copy of a sample's episode fields that the journal keeps."""


def has_steps(schema: Schema) -> bool:
    """Whether the samples are steps of episodes: `episode_id` and `step` are integer scalars."""
    fields = [schema.fields.get(key) for key in ("episode_id", "step")]
    return all(f is not None and f.dtype.kind in "iu" and not f.shape and not is_packed(f) for f in fields)


def step_keys(schema: Schema) -> list[str]:
    """The fields that the journal copies. `is_last` is among them only if it is one number, stored as it is."""
    if not has_steps(schema):
        return []
    last = schema.fields.get("is_last")
    if last is None or last.dtype.kind not in "biuf" or is_packed(last) or any(size != 1 for size in last.shape):
        return ["episode_id", "step"]
    return ["episode_id", "step", "is_last"]


def removed(stream: object) -> StorageError:
    """What a client is told when the stream that it knows is gone, or another has its name."""
    return StorageError(
        f"the stream {stream} that this client knows was removed, or the root was emptied or restored. "
        "A new stream of that name is another stream. `tfstream restore` brings a lost one back from its archive"
    )


@dataclass(frozen=True)
class StreamState:
    """A stream at one moment. It holds the offsets from `first` up to `end`, all of them durable."""

    identity: bytes
    schema: Schema
    first: int
    end: int
    finished: bool
    terms: Terms = field(default_factory=Terms)

    def reaches(self, end: int) -> bool:
        """Whether a wait for this end is over."""
        return self.end >= end or self.finished

    def sharing_schema(self, earlier: StreamState | None) -> StreamState:
        """Keeps the earlier `Schema` object unless the schema has grown, since decoders are cached by its identity."""
        if earlier is None or earlier.schema is self.schema or len(self.schema) > len(earlier.schema):
            return self
        return replace(self, schema=earlier.schema)

    def continues(self, earlier: StreamState) -> bool:
        """False if this stream was emptied, replaced or restored from an older copy since it was in that state."""
        if self.identity != earlier.identity or self.end < earlier.end:
            return False
        return self.terms == earlier.terms or not self.terms.contradict(earlier.end, earlier.terms.before(earlier.end))


@dataclass(frozen=True)
class Shard:
    """One file of a stream. The paths are those on the host that holds the stream."""

    path: Path | str
    index_path: Path | str
    first: int
    count: int  # of offsets; the file holds `count - lost` records
    size: int  # in bytes
    sealed: bool
    fields: int  # its records hold the first so many fields of the stream's schema
    lost: int
    started: int  # the times of its first and last commit, in nanoseconds since 1970
    ended: int
