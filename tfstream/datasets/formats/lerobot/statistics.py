"""Features' statistics, as LeRobot lists them: for each episode, which its dataset tools need, and for all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfstream.client.stats import FieldStats
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field, is_text

_QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
_KINDS = ("min", "max", "mean", "std", *_QUANTILES)
_SAMPLE_ROWS = 10_000  # that quantiles are taken from, at most
_PIXELS_ACROSS = 64  # about so many of a frame's longer side are counted

Listed = dict[str, dict[str, Any]]  # by feature, and then by kind


class Statistics:
    """Of some features, whose statistics have these `shapes`. They are counted side by side, as one matrix."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: Any, scale: int = 1) -> None:
        self._shapes = shapes
        self._scale = scale
        self._field = Field(dtype, (sum(shape[0] for shape in shapes.values()),))
        self._episode = self._empty()
        self._whole = self._empty()
        self._count = 0  # rows
        self._count_before_episode = 0

    def add(self, columns: Columns) -> None:
        parts = [columns[name].reshape(-1, shape[0]) for name, shape in self._shapes.items()]
        matrix = np.concatenate(parts, axis=1, dtype=self._field.dtype)
        self._episode.add(matrix, np.broadcast_to(self._count, len(matrix)))
        self._count += len(columns[next(iter(self._shapes))])

    def end_episode(self) -> Listed:
        """The statistics of the rows that were added since the last call."""
        listed = self._listed(self._episode, self._count - self._count_before_episode)
        self._whole.merge(self._episode)
        self._episode = self._empty()
        self._count_before_episode = self._count
        return listed

    def whole(self) -> Listed:
        return self._listed(self._whole, self._count)

    def with_nans(self) -> list[str]:
        """The features that have had a value that is not finite."""
        return [name for name, finite in self._by_feature(self._whole.finite) if finite.min() < self._whole.count]

    def _empty(self) -> FieldStats:
        return FieldStats(self._field, quantiles=True, sample_rows=_SAMPLE_ROWS)

    def _listed(self, stats: FieldStats, count: int) -> Listed:
        rows = [stats.min, stats.max, stats.mean, stats.std, *stats.quantile(list(_QUANTILES.values()))]
        return {
            name: {**dict(zip(_KINDS, table.tolist(), strict=True)), "count": [count]}
            for name, table in self._by_feature(np.array(rows, np.float64) / self._scale)
        }

    def _by_feature(self, table: Array) -> list[tuple[str, Array]]:
        parts = []
        for name, shape in self._shapes.items():
            parts.append((name, table[..., : shape[0]].reshape(*table.shape[:-1], *shape)))
            table = table[..., shape[0] :]
        return parts


class CameraStatistics(Statistics):
    """One value for each of the `channels` that LeRobot gives, from 0 to 1. Depth, of 16 bits, keeps its unit."""

    def __init__(self, name: str, channels: int, dtype: Any = np.uint8) -> None:
        super().__init__({name: (channels, 1, 1)}, dtype, scale=255 if dtype == np.uint8 else 1)
        self._name = name
        self._channels = channels

    def add_frame(self, frame: Array) -> None:
        step = max(1, max(frame.shape[:2]) // _PIXELS_ACROSS)
        pixels = np.atleast_3d(frame[::step, ::step])
        self.add({self._name: np.broadcast_to(pixels, (1, *pixels.shape[:2], self._channels))})


def of_columns(fields: Mapping[str, Field]) -> list[Statistics]:
    """A vector has a value for each element. A larger array has one for all."""
    vectors = {}
    others = []
    for name, field in fields.items():
        if is_text(field):
            continue
        if "image" in name:  # LeRobot's tools refuse any other shape for such a name
            others.append(Statistics({name: (1, 1, 1)}, field.dtype))
        elif len(field.shape) > 1:
            others.append(Statistics({name: (1,)}, field.dtype))
        else:
            vectors[name] = (field.shape[0] or 1,) if field.shape else (1,)
    return [Statistics(vectors, np.float64), *others]
