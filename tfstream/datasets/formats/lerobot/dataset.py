"""Writes one LeRobot dataset. LeRobot finds episodes and tasks by position, so both are numbered from 0."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfstream import limits
from tfstream.client.waiting import log
from tfstream.datasets.formats.export import SelectedEpisode
from tfstream.datasets.formats.lerobot import layout
from tfstream.datasets.formats.lerobot.features import ACTION, DONE, STATE, SUCCESS, Feature
from tfstream.datasets.formats.lerobot.images import ImageColumn
from tfstream.datasets.formats.lerobot.rows import Tasks
from tfstream.datasets.formats.lerobot.statistics import of_columns
from tfstream.datasets.formats.lerobot.videos import VideoWriter
from tfstream.schema.arrow.to_arrow import image_array, to_array
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field, is_text
from tfstream.schema.schema import Schema

_GROUP_BYTES = 4 * limits.MIB  # of a Parquet row group
_GROUP_BLOCKS = 1024
_GROUP_VALUES = 1 << 15  # cells of a row group of meta/episodes, which wait as Python objects

# pandas takes the column `task` for the index, which is where LeRobot looks for the text.
_TASKS_FOR_PANDAS = {
    "index_columns": ["task"],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


@dataclass(frozen=True)
class Plan:
    """What all splits have in common."""

    schema: Schema
    features: list[Feature]
    tasks: Tasks
    fps: Fraction
    robot_type: str | None
    episode_fields: Mapping[str, Field]  # columns of meta/episodes, besides LeRobot's
    stride: int  # about one frame in so many counts for the statistics


class _ParquetFile:
    """Is created with its first table."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: Any = None

    def write(self, table: Any) -> None:
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(self._path, table.schema)
        self._writer.write_table(table)

    def size(self) -> int:
        return self._path.stat().st_size if self._writer else 0

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Dataset(contextlib.ExitStack):
    """Call `add` for each episode, and then `finish`. Leaving its `with` block closes the files."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        super().__init__()
        self._folder = folder
        self._plan = plan
        self._columns = [feature for feature in plan.features if not feature.camera]
        self._fields = {feature.name: feature.field for feature in self._columns}
        self._fields |= {name: Field(dtype) for name, dtype in layout.OWN_COLUMNS.items()}
        self._videos = [
            VideoWriter(folder, feature, plan.schema.fields[feature.keys[0]], plan.fps, plan.stride)
            for feature in plan.features
            if feature.camera == "video"
        ]
        self._images = {
            feature.name: ImageColumn(feature, plan.schema.fields[feature.keys[0]], plan.stride)
            for feature in plan.features
            if feature.camera == "image"
        }
        cameras: list[VideoWriter | ImageColumn] = [*self._videos, *self._images.values()]
        self._column_statistics = of_columns(self._fields)
        self._statistics = [*self._column_statistics, *(camera.statistics for camera in cameras)]
        keys = [*(key for feature in plan.features for key in feature.keys), *filter(None, [plan.tasks.key])]
        self._keys = list(dict.fromkeys(keys)) or ["step"]
        self._packed = [camera.feature.keys[0] for camera in cameras if camera.copies]
        self._task_indexes: dict[str, int] = {}
        self._data_file = 0
        self._data = self._open(layout.DATA, 0)
        self._blocks: list[Columns] = []  # that wait for their row group
        self._waiting_bytes = 0
        self._index = self._open(layout.EPISODES, 0)
        self._entries: list[dict[str, Any]] = []  # of episodes, which wait for theirs
        self._rows = 0
        self.episodes = 0
        for camera in self._videos:
            self.callback(camera.close)

    def add(
        self, episode: SelectedEpisode, steps: Array, values: Mapping[str, Any], terminates: bool, success: Array | None
    ) -> None:
        """Makes an episode of these consecutive steps. `values` are those of `Plan.episode_fields`.

        `terminates` says that the last of the steps leads to a terminal state, whose own row is left out.
        `success` is the column `next.success` of these steps, if that is made from another.
        """
        if self._data.size() >= layout.DATA_FILE_MIB * limits.MIB:
            self._flush_data()
            self._data.close()
            self._data_file += 1
            self._data = self._open(layout.DATA, self._data_file)
        for camera in self._videos:
            camera.begin(len(steps))
        first = self._rows
        tasks: dict[str, None] = {}
        for offsets, block in episode.range.blocks(episode.offsets[steps], self._keys, self._packed):
            self._add_frames(episode, offsets, block)
            texts = self._plan.tasks.of(episode, block, len(offsets))
            tasks.update(dict.fromkeys(texts))
            columns = {feature.name: feature.column(block) for feature in self._columns}
            frames = np.arange(len(offsets)) + (self._rows - first)
            if terminates and DONE in columns:
                columns[DONE] = np.where(frames == len(steps) - 1, True, columns[DONE])
            if success is not None:
                columns[SUCCESS] = success[frames]
            columns |= {name: images.files(block, frames) for name, images in self._images.items()}
            self._add_rows(columns, frames, texts)
        entry = {"episode_index": self.episodes, "tasks": list(tasks), "length": len(steps)}
        entry |= {f"data/{name}": number for name, number in layout.place(self._data_file).items()}
        entry |= {"dataset_from_index": first, "dataset_to_index": self._rows}
        for camera in self._videos:
            entry |= camera.end()
        for statistics in self._statistics:
            for name, listed in statistics.end_episode().items():
                entry |= {f"stats/{name}/{kind}": value for kind, value in listed.items()}
        entry |= {f"meta/episodes/{name}": number for name, number in layout.place(0).items()}
        self._entries.append({**entry, "episode_id": episode.id, "first_step": int(steps[0]), **values})
        self.episodes += 1
        if len(self._entries) * len(entry) >= _GROUP_VALUES:
            self._flush_entries()

    def finish(self) -> None:
        self._flush_data()
        self._flush_entries()
        tasks = pa.table({"task_index": list(self._task_indexes.values()), "task": list(self._task_indexes)})
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_FOR_PANDAS)})
        pq.write_table(tasks, self._folder / layout.TASKS)
        statistics = {name: listed for each in self._statistics for name, listed in each.whole().items()}
        for path, content in ((layout.STATS, statistics), (layout.INFO, self._info())):
            (self._folder / path).write_text(json.dumps(content, indent=4) + "\n")
        for name in self._column_statistics[0].with_nans():
            if name in (STATE, ACTION):
                log.warning("tfstream: %s has values that are NaN or infinite, which would spoil training", name)

    def _open(self, template: str, number: int) -> _ParquetFile:
        file = _ParquetFile(self._folder / template.format(**layout.place(number)))
        self.callback(file.close)
        return file

    def _add_frames(self, episode: SelectedEpisode, offsets: Array, block: Columns) -> None:
        def decode(key: str, indexes: Array) -> Iterator[Array]:
            for _, columns in episode.range.blocks(offsets[indexes], [key], ()):
                yield from columns[key]

        for camera in self._videos:
            (key,) = camera.feature.keys
            if camera.copies:
                camera.add(block[key], functools.partial(decode, key))
            else:
                for pixels in camera.feature.column(block):
                    camera.encode(pixels)

    def _add_rows(self, columns: Columns, frames: Array, tasks: list[str]) -> None:
        fps = self._plan.fps
        known = self._task_indexes
        columns["timestamp"] = (frames * fps.denominator / fps.numerator).astype(np.float32)
        columns["frame_index"] = frames
        columns["episode_index"] = np.full(len(frames), self.episodes)
        columns["index"] = self._rows + np.arange(len(frames))
        columns["task_index"] = np.array([known.setdefault(task, len(known)) for task in tasks])
        for statistics in self._column_statistics:
            statistics.add(columns)
        for column in columns.values():
            self._waiting_bytes += sum(map(len, column)) if column.dtype == object else column.nbytes
        self._rows += len(frames)
        self._blocks.append(columns)
        if self._waiting_bytes >= _GROUP_BYTES or len(self._blocks) >= _GROUP_BLOCKS:
            self._flush_data()

    def _flush_data(self) -> None:
        if self._blocks:
            joined = {name: np.concatenate([block[name] for block in self._blocks]) for name in self._blocks[0]}
            arrays = {name: to_array(field, joined[name]) for name, field in self._fields.items()}
            self._data.write(pa.table(arrays | {name: image_array(joined[name]) for name in self._images}))
        self._blocks = []
        self._waiting_bytes = 0

    def _flush_entries(self) -> None:
        if self._entries:
            fields = self._plan.episode_fields
            columns = {name: [entry[name] for entry in self._entries] for name in self._entries[0]}
            arrays = {name: to_array(field, np.concatenate(columns[name])) for name, field in fields.items()}
            self._index.write(pa.table(columns | arrays))
        self._entries = []

    def _info(self) -> dict[str, Any]:
        fps = int(self._plan.fps) if self._plan.fps.denominator == 1 else float(self._plan.fps)
        names = {feature.name: feature.names for feature in self._columns}
        features = {camera.feature.name: camera.description(fps) for camera in self._videos}
        features |= {name: images.description() for name, images in self._images.items()}
        for name, field in self._fields.items():
            dtype = "string" if is_text(field) else field.dtype.name
            features[name] = {"dtype": dtype, "shape": list(field.shape) or [1], "names": names.get(name)}
        return {
            "codebase_version": layout.VERSION,
            "robot_type": self._plan.robot_type,
            "total_episodes": self.episodes,
            "total_frames": self._rows,
            "total_tasks": len(self._task_indexes),
            "chunks_size": layout.FILES_IN_CHUNK,
            "data_files_size_in_mb": layout.DATA_FILE_MIB,
            "video_files_size_in_mb": layout.VIDEO_FILE_MIB,
            "fps": fps,
            "splits": {"train": f"0:{self.episodes}"},  # as LeRobot writes it for any dataset. Nothing reads it
            "data_path": layout.DATA,
            "video_path": layout.VIDEO if self._videos else None,
            "features": features,
        }
