"""A LeRobot dataset, of version 2 or 3, as an input. It needs pyarrow, and PyAV for videos, but not LeRobot.

    dataset   `LeRobotDataset`: rows of Parquet as steps. Start here
    folder    the files under meta/: features, tasks and episodes, and where each episode's rows and frames are
    rows      the columns of the Parquet files, as fields and values
    videos    the frames of one camera: copied as packets, encoded again, or decoded

Only `open_dataset` imports those. Several cameras are decoded on the threads of `schema/encodings/parallel`.
"""

from __future__ import annotations

import os

from tfstream.datasets.formats.lerobot.layout import INFO
from tfstream.datasets.inputs.base import SPLIT_NAMES, Input, InputRequest
from tfstream.datasets.origin import ORIGIN
from tfstream.errors import BadArgument


def recognises(request: InputRequest) -> bool:
    return any(map(_folders_in, request.paths))


def open_dataset(request: InputRequest) -> Input:
    if len(request.paths) > 1:
        raise BadArgument("convert one LeRobot dataset at a time. A stream can gather several")
    import tfstream.schema.arrow  # noqa: F401  # it says so if pyarrow is missing
    from tfstream.datasets.inputs.lerobot.dataset import LeRobotDataset

    return LeRobotDataset(request, _folders_in(request.paths[0]))


def _folders_in(path: str) -> dict[str | None, str]:
    """The dataset at `path`, under None; or those in its subfolders, by split, as an export with splits has them."""
    if os.path.isfile(os.path.join(path, INFO)):
        return {None: path}
    names = sorted(os.listdir(path)) if os.path.isdir(path) else []
    inside = {name: os.path.join(path, name) for name in names if ORIGIN in names or name in SPLIT_NAMES}
    return {name: folder for name, folder in inside.items() if os.path.isfile(os.path.join(folder, INFO))}
