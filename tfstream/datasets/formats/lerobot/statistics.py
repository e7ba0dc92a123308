"""One feature's statistics, as LeRobot lists them: for each episode, which its dataset tools need, and for all."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfstream.client.stats import FieldStats
from tfstream.schema.batch import Array
from tfstream.schema.field import Field

_QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
_PIXELS_ACROSS = 64  # about so many of a frame's longer side are counted


class Statistics:
    """A vector has one value for each element, and a camera one for each channel, from 0 to 1. Others have one."""

    def __init__(self, name: str, field: Field, channels: int = 0) -> None:
        """`channels` are those of a camera's frames as LeRobot gives them."""
        self._is_camera = bool(channels)
        # LeRobot's tools refuse any other shape for a feature with "image" in its name.
        is_image = self._is_camera or "image" in name
        self._width = channels or (field.shape[0] if len(field.shape) == 1 and not is_image else None) or 1
        self._shape = (self._width, 1, 1) if is_image else (self._width,)
        self._field = Field(field.dtype, (self._width,))
        self._episode = FieldStats(self._field, quantiles=True)
        self._whole = FieldStats(self._field, quantiles=True)
        self._count = 0  # rows
        self._count_before_episode = 0

    def add(self, column: Array) -> None:
        values = column
        if self._is_camera:
            step = max(1, max(column.shape[1:3]) // _PIXELS_ACROSS)
            pixels = column[:, ::step, ::step]
            values = np.broadcast_to(pixels.reshape(*pixels.shape[:3], -1), (*pixels.shape[:3], self._width))
        values = values.reshape(-1, self._width)
        self._episode.add(values, np.broadcast_to(self._count, len(values)))
        self._count += len(column)

    def end_episode(self) -> dict[str, Any]:
        """The statistics of the rows that were added since the last call."""
        listed = self._listed(self._episode, self._count - self._count_before_episode)
        self._whole.merge(self._episode)
        self._episode = FieldStats(self._field, quantiles=True)
        self._count_before_episode = self._count
        return listed

    def whole(self) -> dict[str, Any]:
        return self._listed(self._whole, self._count)

    @property
    def nans(self) -> int:
        return self._whole.nans

    def _listed(self, stats: FieldStats, count: int) -> dict[str, Any]:
        quantiles = [stats.quantile(q) for q in _QUANTILES.values()]
        table = np.array([stats.min, stats.max, stats.mean, stats.std, *quantiles], np.float64)
        table = table.reshape(-1, *self._shape) / (255 if self._is_camera else 1)
        return {**dict(zip(("min", "max", "mean", "std", *_QUANTILES), table.tolist(), strict=True)), "count": [count]}
