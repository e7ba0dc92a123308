"""The format "lerobot": Parquet rows, a few MP4 files for each camera, and the files that describe them.

    layout      paths and columns, which `convert` shares
    writing     checks the options, and sends each episode to its split. Start here
    features    which fields become which of LeRobot's features
    rows        which steps become rows, and what their task is
    dataset     writes one dataset, which is one split
    videos      one camera's MP4 files
    images      one camera whose frames are exact image files, in the rows
    statistics  features' statistics, as LeRobot lists them

It needs pyarrow, and PyAV for cameras, but never the package `lerobot`. `layout` needs neither.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfstream.datasets.formats.export import Export


def write(export: Export, **options: Any) -> dict[str, int]:
    importlib.import_module("tfstream.schema.arrow")  # says what to install if pyarrow is missing
    from tfstream.datasets.formats.lerobot.writing import write_splits

    return write_splits(export, **options)
