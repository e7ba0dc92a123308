"""The settings that a stream's writer follows."""

from __future__ import annotations

from dataclasses import dataclass

from tfstream.limits import GIB, MIB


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
