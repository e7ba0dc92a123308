"""A LeRobot dataset's rows as steps: `observation.images.top` becomes `observation/images/top`, and a task its text."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfstream.datasets import origin
from tfstream.datasets.episode_keys import EPISODE
from tfstream.datasets.formats.lerobot import layout
from tfstream.datasets.formats.rlds import METADATA
from tfstream.datasets.inputs.base import InputRequest
from tfstream.datasets.inputs.episodes import EpisodeInput, SourceEpisode, fingerprint
from tfstream.datasets.inputs.lerobot import rows, videos
from tfstream.datasets.inputs.lerobot.folder import Episode, Folder, reading
from tfstream.errors import BadArgument, CorruptionError, RefusedError, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import options_of
from tfstream.schema.encodings import parallel
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.tfrecord.writer_input import BLOCK_BYTES, BLOCK_SAMPLES

_TASK = "task"
_PLACES = ("episode_index", "frame_index", "index", "task_index")  # columns that the steps' own fields replace
_ANNOTATIONS = "annotations/"  # the export's columns for them, in meta/episodes
_VALUE_DTYPES = {(bool,): "bool", (int,): "int64", (float,): "float64", (float, int): "float64", (str,): "str"}


class LeRobotDataset(EpisodeInput):
    """`paths` has the folder of each split, or one folder under None. Fields are kept by their names in LeRobot."""

    def __init__(self, request: InputRequest, paths: dict[str | None, str]) -> None:
        super().__init__()
        self._folders = [Folder(path, split) for split, path in paths.items()]
        self._episodes = [episode for folder in self._folders for episode in folder.episodes]
        first = self._folders[0]
        if any(folder.features.keys() != first.features.keys() for folder in self._folders):
            raise RefusedError(f"the LeRobot datasets in {request.paths[0]} differ in their features. Name one of them")
        if not all(folder.episodes for folder in self._folders):
            raise RefusedError(f"{request.paths[0]} has no episodes, so there is nothing to write")
        for episode in self._episodes:
            self.counts[episode.split] = self.counts.get(episode.split, 0) + episode.length
        self._fingerprint = functools.cache(lambda path: fingerprint([path]) if os.path.isfile(path) else b"")
        self._fields = self._row_fields(first)
        self._paths = _paths_of([*self._fields, *first.cameras])
        self.has_own_ids = _are_ids([episode.extras for episode in self._episodes])
        if self.has_own_ids and request.output.keeps_annotations:
            self.annotations = _annotations_of(request.paths[0])
        self._value_fields = self._episode_fields()
        # A camera that --fields leaves out is never opened, so its files may be absent.
        given = [key.strip("/") for key in (request.choice.fields or {"": ""}).values()]
        chosen = [name for name in first.cameras if any(_is_inside(self._key(name), key) for key in given)]
        self._cameras: dict[str, videos.Camera] = {}
        self._copied: set[tuple[str, str, float]] = set()  # the feature, file and start of each video that is copied
        self._add_cameras(request, chosen)
        self._steps = Schema((self._paths[name], field) for name, field in self._fields.items())
        self.declare(self._steps, self._value_fields)

    def episodes(self, split: str) -> Iterator[SourceEpisode]:
        names = [name for name in self._fields if name != _TASK and name not in self._cameras]
        for folder, episode, batches in self._runs(split, [*names, "timestamp", "task_index"]):
            files = [episode.data, *(path for path, _ in episode.videos.values())]
            digest = b"".join(map(self._fingerprint, files))
            yield SourceEpisode(
                name=str(episode.extras.get("source_episode", episode.index)),
                origin=digest + b"%d" % episode.index,
                steps=self._blocks(folder, episode, batches, names, digest),
                values=self._values_of(folder, episode),
                id=episode.extras[EPISODE] if self.has_own_ids else None,
            )

    def _key(self, name: str) -> str:
        return "/".join(self._paths[name])

    def _row_fields(self, folder: Folder) -> dict[str, Field]:
        path = folder.episodes[0].data
        with contextlib.closing(rows.batches(path, None, 1)) as batches:  # type: ignore[type-var]
            first = next(batches, None)
        if first is None:
            raise CorruptionError(f"{path} has no rows, though it should hold episode {folder.episodes[0].index}")
        fields = {}
        unfit = []
        for name in first.schema.names:
            if name not in (*_PLACES, _TASK, *folder.cameras):
                try:
                    with _blaming(path, name):
                        fields[name] = rows.field_of(folder.features.get(name, {}), first[name], folder)
                except SchemaError:
                    unfit.append(name)
        self.skip("columns that hold nulls or structs", unfit)
        self.skip("columns that the text of the task replaces", [_TASK] if _TASK in first.schema.names else [])
        return {**fields, _TASK: Field("str")}

    def _values_of(self, folder: Folder, episode: Episode) -> dict[str, Any]:
        """An episode's own values. What comes back as its id, its name or its annotations is not kept twice."""
        restored = ("source_episode", *((EPISODE, "first_step") if self.has_own_ids else ()))
        values = {name: folder.info.get(name) for name in layout.KEPT_INFO}
        for name, value in episode.extras.items():
            if name not in restored and not (self.annotations and name.startswith(_ANNOTATIONS)):
                values[name.removeprefix(f"{METADATA}/").removeprefix(_ANNOTATIONS)] = value
        return values

    def _episode_fields(self) -> dict[str, Field]:
        found = [self._values_of(folder, episode) for folder in self._folders for episode in folder.episodes]
        fields = {name: _value_field([values.get(name) for values in found]) for name in _names_in(found)}
        present = [name for name in fields if any(values.get(name) is not None for values in found)]
        self.skip("values of episodes that have no one type", [name for name in present if fields[name] is None])
        return {name: field for name, field in fields.items() if field is not None}

    def _add_cameras(self, request: InputRequest, names: list[str]) -> None:
        first = self._folders[0]
        encoding = request.images.encoding or ("h264" if request.output.keeps_video else "png")
        if request.images.encoding and not first.cameras:
            raise BadArgument(f"--encoding is for videos, and {request.paths[0]} has none. Its images stay as they are")
        if encoding == "h264" and not request.output.keeps_video:
            raise BadArgument("only a stream that is not shuffled holds video. Give --encoding jpeg or png")
        for name in names:
            with reading(first.inside(layout.INFO)):
                camera = videos.Camera(first.features[name], first.fps, first.episodes[0].videos[name][0])
            self._cameras[name] = camera
            if camera.is_depth:
                self._fields[name] = Field("uint16", camera.shape, encoding="png", doc="Depth in millimetres")
            else:
                self._fields[name] = Field("uint8", camera.shape, encoding=None if encoding == "raw" else encoding)
        self.note("Depth videos that became png images", [name for name in names if self._cameras[name].is_depth])
        names = [name for name in names if not self._cameras[name].is_depth]
        if encoding == "h264":
            self._plan_copies(names, request.output.split)
        else:
            hint = " (--encoding jpeg takes less)" if encoding != "jpeg" else ""
            self.note(f"Videos that became {encoding} images, which take more room{hint}", names)

    def _plan_copies(self, names: list[str], split: str | None) -> None:
        """Finds the episodes whose packets can be copied, and gives each field a chain length that covers theirs."""
        again = dict.fromkeys(names, 0)
        total = 0
        for _, episode, batches in self._runs(None if split == "all" else split, ["timestamp"]) if names else ():
            with reading(episode.data):
                times = np.concatenate([rows.numbers(batch, "timestamp") for batch in batches])
            total += 1
            for name in names:
                path, start = episode.videos[name]
                camera = self._cameras[name]
                longest = camera.longest_chain(path, (start + times).tolist()) if camera.codec == "h264" else 0
                if longest > options_of(self._fields[name])["keyframes"]:
                    self._fields[name] = Field("uint8", camera.shape, encoding="h264", options={"keyframes": longest})
                if longest:
                    self._copied.add((name, path, start))
                again[name] += not longest
        self.note("Videos that were copied as they are", [name for name in names if not again[name]])
        parts = {name: f", {again[name]} of {total} episodes" if again[name] < total else "" for name in names}
        self.note(
            "Videos that were encoded again as H.264, with a small loss (--encoding png keeps each pixel)",
            [f"{name} from {self._cameras[name].codec}{parts[name]}" for name in names if again[name]],
        )

    def _runs(self, split: str | None, names: list[str]) -> Iterator[tuple[Folder, Episode, Iterator[Any]]]:
        """The episodes of one split or of all, each with batches of these columns. Their rows must be as listed."""
        step_bytes = Schema(((name,), field) for name, field in self._fields.items()).sample_bytes
        count = min(max(1, 4 * BLOCK_BYTES // max(1, step_bytes)), BLOCK_SAMPLES)
        for folder in self._folders:
            waiting = {each.index: each for each in folder.episodes if each.length and split in (None, each.split)}
            others = {each.index for each in folder.episodes if split not in (None, each.split)}
            for path in dict.fromkeys(episode.data for episode in waiting.values()):
                for index, batches in rows.runs(path, names, count):
                    if index in waiting:
                        episode = waiting.pop(index)
                        yield folder, episode, _counted(batches, episode)
                    elif index not in others:
                        raise CorruptionError(f"{path} has rows of episode {index} that meta/episodes does not list")
            for episode in waiting.values():
                raise CorruptionError(f"{episode.data} has no rows of episode {episode.index}, though it is listed")

    def _blocks(
        self, folder: Folder, episode: Episode, batches: Iterator[Any], names: list[str], digest: bytes
    ) -> Iterator[Columns]:
        times: dict[str, list[float]] = {name: [] for name in self._cameras}
        frames = {name: self._frames(name, episode, _drained(times[name]), digest) for name in self._cameras}
        for batch in batches:
            columns = {}
            for name in names:
                with _blaming(episode.data, name):
                    columns[self._key(name)] = rows.column_of(self._fields[name], batch[name], folder)
            with _blaming(episode.data, "task_index"):
                columns[self._key(_TASK)] = objects(
                    _task(folder, n) for n in rows.numbers(batch, "task_index").tolist()
                )
            with _blaming(episode.data, "timestamp"):
                for name in self._cameras:
                    times[name] += (episode.videos[name][1] + rows.numbers(batch, "timestamp")).tolist()
            taken = parallel.run(functools.partial(_take, len(batch)), frames.values())
            yield columns | dict(zip(map(self._key, frames), taken, strict=True))

    def _frames(self, name: str, episode: Episode, times: Iterator[float], digest: bytes) -> Iterator[Any]:
        """The values of a camera's field, one for each time as it comes."""
        camera = self._cameras[name]
        field = self._fields[name]
        path, start = episode.videos[name]
        if field.encoding != "h264":
            return camera.pixels(path, times)
        is_copied = (name, path, start) in self._copied
        packets = camera.copied(path, times) if is_copied else camera.encoded(field, path, times)
        return videos.chained(packets, digest + f"{name} {episode.index}".encode())


@contextlib.contextmanager
def _blaming(path: str, name: str) -> Iterator[None]:
    try:
        with reading(path):
            yield
    except (SchemaError, CorruptionError) as error:
        raise type(error)(f"{path}: {name}: {error}") from None


def _counted(batches: Iterator[Any], episode: Episode) -> Iterator[Any]:
    count = 0
    for batch in batches:
        count += len(batch)
        yield batch
    if count != episode.length:
        raise CorruptionError(f"{episode.data} has {count} rows of episode {episode.index}, not {episode.length}")


def _drained(queue: list[float]) -> Iterator[float]:
    """What is put in the list, which has to be filled before more is taken."""
    while queue:
        taken = queue.copy()
        queue.clear()
        yield from taken


def _take(count: int, values: Iterator[Any]) -> Array:
    taken = list(itertools.islice(values, count))
    return objects(taken) if isinstance(taken[0], bytes) or len({v.shape for v in taken}) > 1 else np.stack(taken)


def _task(folder: Folder, index: int) -> str:
    if index not in folder.tasks:
        raise CorruptionError(f"there is no task {index}")
    return folder.tasks[index]


def _paths_of(names: list[str]) -> dict[str, tuple[str, ...]]:
    """Dots nest a name, unless that would put it inside another: `action.gripper` beside `action` stays as it is."""
    paths = {}
    for name in names:
        parts = name.split(".")
        is_free = all(parts) and not any(".".join(parts[:n]) in names for n in range(1, len(parts)))
        paths[name] = tuple(parts) if is_free else (name,)
    return paths


def _is_inside(key: str, group: str) -> bool:
    return not group or f"{key}/".startswith(f"{group}/")


def _are_ids(extras: list[dict[str, Any]]) -> bool:
    """Whether the episodes are whole ones of tfstream's export, each with an id of its own."""
    ids = {
        values.get(EPISODE) for values in extras if type(values.get(EPISODE)) is int and values.get("first_step") == 0
    }
    return len(ids) == len(extras)


def _annotations_of(path: str) -> dict[int, dict[str, Any]]:
    """An export keeps them at its top, which for one split is the folder above."""
    above = os.path.dirname(os.path.abspath(path))
    exports = [folder for folder in (path, above) if os.path.isfile(os.path.join(folder, origin.ORIGIN))]
    return origin.read_annotations(exports[0]) if exports else {}


def _names_in(found: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for values in found for name in values))


def _value_field(values: list[Any]) -> Field | None:
    """For scalars of one type, or lists of them. Only text and floats have a value that stands for none."""
    given = [value for value in values if value is not None]
    are_lists = all(isinstance(value, list) for value in given)
    items = [item for value in given for item in value] if are_lists else given
    dtype = _VALUE_DTYPES.get(tuple(sorted(set(map(type, items)), key=str)))
    if dtype is None or (dtype == "int64" and not all(-(2**63) <= item < 2**63 for item in items)):
        return None
    return Field(dtype, (None,) if are_lists or (len(given) < len(values) and dtype in ("bool", "int64")) else ())
