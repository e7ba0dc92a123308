"""A camera whose frames are exact image files, in the rows: depth, and what came from LeRobot in that form."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfstream.datasets.formats.lerobot.features import Feature
from tfstream.datasets.formats.lerobot.statistics import CameraStatistics
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import IMAGES, encoding_of
from tfstream.schema.field import Field


class ImageColumn:
    """If it `copies`, it takes the stored files, and otherwise pixels. One in `stride` counts for the statistics."""

    def __init__(self, feature: Feature, source: Field, stride: int) -> None:
        self.feature = feature
        self.copies = source.encoding in IMAGES and source.default is ...
        self._field = source if self.copies else Field(source.dtype, feature.field.shape, encoding="png")
        self._stride = stride
        self._shape = [size or 0 for size in (*feature.field.shape, 1)[:3]]
        self.statistics = CameraStatistics(feature.name, self._shape[2], source.dtype)

    def files(self, block: Columns, frames: Array) -> Array:
        """`frames` are the rows' numbers in their episode."""
        field = self._field
        encoding = encoding_of(field)
        files = block[self.feature.keys[0]]
        if not self.copies:
            files = objects(encoding.pack(field, pixels) for pixels in self.feature.column(block))
        for file in files[frames % self._stride == 0]:
            self.statistics.add_frame(encoding.unpack(field, file, field.shape))
        return files

    def description(self) -> dict[str, Any]:
        """The feature's entry in info.json."""
        depth = {"info": {"is_depth_map": True, "depth_unit": "mm"}} if self._field.dtype == np.uint16 else {}
        return {"dtype": "image", "shape": self._shape, "names": self.feature.names, **depth}
