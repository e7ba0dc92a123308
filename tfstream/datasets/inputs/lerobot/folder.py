"""The metadata of a LeRobot dataset. No path in it may lead outside the dataset's folder."""

from __future__ import annotations

import contextlib
import glob
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tfstream.datasets.formats.lerobot import layout
from tfstream.datasets.inputs.base import TRAIN
from tfstream.errors import CorruptionError, Error, RefusedError
from tfstream.tfrecord.io.storage import NotFound

# What LeRobot itself lists for an episode. Anything else is the user's.
_OWN = re.compile(r"(episode_index|tasks|length|dataset_(from|to)_index|(data|videos|meta|stats)/.*)")


@dataclass(frozen=True)
class Episode:
    index: int
    length: int
    split: str
    data: str  # the Parquet file with its rows
    videos: dict[str, tuple[str, float]]  # by feature: the file, and the time in it at which the episode begins
    extras: dict[str, Any]


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Makes an error of a parser, or of what it gave, one that names the file."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise NotFound(f"{path} is missing. Download or copy all of the dataset") from None
    except (pa.ArrowException, OSError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        unfinished = ". Was its recording killed before LeRobot finalized it?" if "magic bytes" in str(error) else ""
        raise CorruptionError(f"{path} is not valid: {error!r:.300}{unfinished}") from None


class Folder:
    """`split` is that of all its episodes. With None, they have those that the dataset lists."""

    def __init__(self, path: str, split: str | None) -> None:
        self.path = os.path.abspath(path)
        self._split = split
        with self._opened(layout.INFO) as file:
            self.info: dict[str, Any] = json.load(file)
            version = str(self.info["codebase_version"])
            if not re.match(r"v?[23]\.", version):
                raise RefusedError(f"{path} is a LeRobot dataset of version {version:.40}. tfstream reads v2 and v3")
            self.fps = float(self.info["fps"])
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features: dict[str, dict[str, Any]] = {key: dict(f) for key, f in self.info["features"].items()}
            self.cameras = [name for name, feature in self.features.items() if feature["dtype"] == "video"]
            ranges = {name: str(text).split(":") for name, text in (self.info.get("splits") or {}).items()}
            self._ranges = {name: range(*map(int, ends)) for name, ends in ranges.items() if len(ranges) > 1}
        is_v3 = version.lstrip("v")[0] == "3"
        self.tasks = self._tasks_v3() if is_v3 else self._tasks_v2()
        self.episodes = list(self._episodes_v3() if is_v3 else self._episodes_v2())

    def inside(self, name: str) -> str:
        """The path of a file that the dataset names. It may be a link, as all files in Hugging Face's cache are."""
        if os.path.isabs(name) or ".." in name.split("/") or "\0" in name:
            raise RefusedError(f"{self.path} names the file {name!r:.200}, which lies outside it. Correct its metadata")
        return os.path.join(self.path, name)

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        with reading(self.inside(name)), open(self.inside(name), "rb") as file:
            try:
                yield file
            except RecursionError:
                raise ValueError("it is nested too deeply") from None

    def _file(self, template: str, **values: Any) -> str:
        """Fills in a template of info.json. `str.format` would let the template reach into objects, or fill memory."""
        with reading(self.inside(layout.INFO)):
            pattern = r"\{(\w+)(?::(0?\d?)d)?\}"
            return self.inside(re.sub(pattern, lambda m: str(values[m[1]]).zfill(int(m[2] or 0)), self.info[template]))

    def _tasks_v2(self) -> dict[int, str]:
        with self._opened("meta/tasks.jsonl") as file:
            return {int(row["task_index"]): str(row["task"]) for row in _json_lines(file)}

    def _tasks_v3(self) -> dict[int, str]:
        """LeRobot finds a task by its row, and takes its text from pandas' index, which older versions do not name."""
        with self._opened(layout.TASKS) as file:
            table = pq.ParquetFile(file).read(use_threads=False)
            name = "task" if "task" in table.column_names else "__index_level_0__"
            return dict(enumerate(map(str, table[name].to_pylist())))

    def _episodes_v2(self) -> Iterator[Episode]:
        with self._opened("meta/episodes.jsonl") as file:
            for row in sorted(_json_lines(file), key=lambda row: row["episode_index"]):
                index = int(row["episode_index"])
                place = {"episode_index": index, "episode_chunk": index // self.info.get("chunks_size", 1000)}
                videos = {key: (self._file("video_path", video_key=key, **place), 0.0) for key in self.cameras}
                yield self._episode(row, self._file("data_path", **place), videos)

    def _episodes_v3(self) -> Iterator[Episode]:
        def file(template: str, row: dict[str, Any], group: str, **values: str) -> str:
            indexes = {name: int(row[f"{group}/{name}"]) for name in ("chunk_index", "file_index")}
            return self._file(template, **indexes, **values)

        names = sorted(glob.glob("meta/episodes/*/*.parquet", root_dir=self.path))
        if not names:
            raise NotFound(f"{self.path} has no meta/episodes. Was its recording killed before LeRobot finalized it?")
        for name in names:
            with self._opened(name) as opened:
                parquet = pq.ParquetFile(opened)
                columns = [column for column in parquet.schema_arrow.names if not column.startswith("stats/")]
                for row in parquet.read(columns, use_threads=False).to_pylist():
                    videos = {}
                    for key in self.cameras:
                        path = file("video_path", row, f"videos/{key}", video_key=key)
                        videos[key] = path, float(row[f"videos/{key}/from_timestamp"])
                    yield self._episode(row, file("data_path", row, "data"), videos)

    def _episode(self, row: dict[str, Any], data: str, videos: dict[str, tuple[str, float]]) -> Episode:
        index = int(row["episode_index"])
        split = self._split or next((name for name, indexes in self._ranges.items() if index in indexes), TRAIN)
        extras = {name: value for name, value in row.items() if not _OWN.fullmatch(name)}
        return Episode(index, int(row["length"]), split, data, videos, extras)


def _json_lines(file: Any) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file if line.strip()]
