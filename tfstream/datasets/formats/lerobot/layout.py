"""Facts of LeRobot's folder, version 3.0, that the export and `convert` share. Paths are relative to the folder."""

from __future__ import annotations

import json
from typing import Any

VERSION = "v3.0"
INFO = "meta/info.json"
STATS = "meta/stats.json"
TASKS = "meta/tasks.parquet"
EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_IN_CHUNK = 1000
DATA_FILE_MIB = 100
VIDEO_FILE_MIB = 200

# The columns that every dataset has, with their dtypes. They follow from a row's place and its task.
OWN_COLUMNS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}

# `convert` keeps these entries of `INFO` as values of each episode. A stream with the first came from LeRobot.
KEPT_INFO = ("codebase_version", "fps", "robot_type")

_NAMES = "names: "


def place(number: int) -> dict[str, int]:
    """Where the file with this number is, for the templates above."""
    return {"chunk_index": number // FILES_IN_CHUNK, "file_index": number % FILES_IN_CHUNK}


def names_doc(names: Any) -> str:
    """The `Field.doc` that keeps a feature's `names`, such as those of its joints."""
    return "" if names is None else _NAMES + json.dumps(names)


def names_in(doc: str) -> Any:
    """The reverse of `names_doc`. None for any other text."""
    try:
        return json.loads(doc.removeprefix(_NAMES)) if doc.startswith(_NAMES) else None
    except (ValueError, RecursionError):
        return None
