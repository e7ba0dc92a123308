"""How ranks and workers divide a pass, with no communication among them.

A *round* is `world_size * batch_size` consecutive samples of the pass's order. Rank r gets the r-th batch of every
round, and a rank's loader workers take the rounds in turn.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class ReaderShare:
    """Which batches are this reader's."""

    batch_size: int | None
    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    skips_gaps: bool = False

    @property
    def whole(self) -> bool:
        """Whether this reader gets every batch."""
        return self.world_size == self.workers == 1

    @property
    def round_size(self) -> int:
        return self.world_size * (self.batch_size or 1)

    @property
    def owner(self) -> list[int]:
        """This share as `Position.owner` stores it."""
        owner = [self.rank, self.world_size, self.batch_size or 0, self.workers]
        return [*owner, self.worker] if self.workers > 1 else owner

    @classmethod
    def of_owner(cls, owner: list[int]) -> ReaderShare:
        rank, world_size, batch_size, workers = owner[:4]
        return cls(batch_size, rank, world_size, owner[4] if len(owner) > 4 else 0, workers)

    def rounds(self, samples: int) -> int:
        """The number of rounds in so many samples. Only a single rank reads a last partial round."""
        return samples // self.round_size if self.world_size > 1 else -(-samples // self.round_size)
