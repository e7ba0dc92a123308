"""The checked arguments that decide what a Replay draws. The sampler and all pools share one instance."""

from __future__ import annotations

from dataclasses import dataclass

from tfstream.client.replay.saved_state import Capacity
from tfstream.errors import BadArgument
from tfstream.schema.batch import Array


@dataclass
class DrawRules:
    """The fields are `Replay`'s arguments of the same names, apart from `highest`."""

    batch_size: int
    window: int | None
    pad: bool
    min_size: int
    alpha: float | None
    max_ratio: float | None
    exclude: Array  # sorted
    weights: list[float] | None
    rank: int
    world_size: int
    # These change while the replay is in use.
    beta: float
    capacity: Capacity = Capacity(None, None, None)  # noqa: RUF009
    highest: float = 1.0  # the largest mass so far, which a new sample gets

    def __post_init__(self) -> None:
        if self.max_ratio == 0:
            raise BadArgument("max_ratio=0 allows no draw. Leave it out for no limit")
        if self.pad and self.window is None:
            raise BadArgument("pad=True fills up windows: add window=")

    @property
    def episodic(self) -> bool:
        """Whether it depends on a sample's episode if the sample can be drawn."""
        return self.window is not None or len(self.exclude) > 0

    @property
    def steps_needed(self) -> int:
        """How many consecutive steps must be stored before the first of them can be drawn."""
        return 1 if self.pad or self.window is None else self.window
