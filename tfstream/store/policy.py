"""The settings that a stream's writer follows, and what differs for a stream of weights."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tfstream.limits import GIB, MIB
from tfstream.schema.schema import Schema

TREE_FIELD = "tfstream.tree"
"""The field that a `Publisher` adds to a tree's leaves. It marks the stream as one of weights."""

_WEIGHTS_SHARD_BYTES = 4 * MIB
_WEIGHTS_SHARD_SECONDS = 1.0


def holds_weights(schema: Schema) -> bool:
    """Whether each sample is a version that replaces the one before. Retention then never takes the newest."""
    return TREE_FIELD in schema.fields


@dataclass(frozen=True)
class Policy:
    """Sizes are in bytes and ages in seconds. None means no bound."""

    shard_bytes: int = 256 * MIB
    shard_age: float | None = 600.0
    keep_bytes: int | None = None
    keep_age: float | None = None
    wait_for: tuple[str, ...] = ()
    min_free: int = GIB
    full_bytes: int | None = None  # a spool's bound: producers wait while the stream is this large

    @property
    def shard_limit(self) -> int:
        """Retention deletes whole shards, so a shard must be well below what is kept."""
        return min(self.shard_bytes, max(1, self.keep_bytes // 2)) if self.keep_bytes else self.shard_bytes

    def for_weights(self) -> Policy:
        """Retention deletes whole shards, so only small versions in quick succession share one."""
        shard_age = _WEIGHTS_SHARD_SECONDS if self.shard_age is None else min(self.shard_age, _WEIGHTS_SHARD_SECONDS)
        return replace(self, shard_bytes=min(self.shard_bytes, _WEIGHTS_SHARD_BYTES), shard_age=shard_age)
