"""The interface of every input, and the request that one is opened from."""

from __future__ import annotations

import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tfstream.datasets.field_choice import FieldChoice
from tfstream.datasets.inputs import table_files
from tfstream.datasets.inputs.array_io import array_formats
from tfstream.datasets.inputs.image_headers import is_image
from tfstream.errors import BadArgument
from tfstream.schema.batch import Columns
from tfstream.schema.schema import Schema
from tfstream.text import first_few
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery import paths, sidecars, stream_folder
from tfstream.tfrecord.discovery.natural_order import in_natural_order, without_numbers
from tfstream.tfrecord.io.storage import NotFound
from tfstream.tfrecord.tfds import tfds_folder

TRAIN = "train"
SPLIT_NAMES = (TRAIN, "test", "val", "valid", "validation", "dev")


class Input(ABC):
    """Samples in splits, which can be read many times. Records that are not Examples have an empty `schema`."""

    schema: Schema

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # of samples, by split
        self.info: dict[str, Any] = {}  # as the argument of `datasets.write`
        self.annotations: dict[int, dict[str, Any]] = {}  # by episode_id, as a signed number. Only a stream takes them
        self.notes: list[str] = []  # for the user's report
        self.skipped = 0  # files, arrays, links or attributes
        self.decoded: set[str] = set()  # the keys of fields that are stored compressed, but that `blocks` decodes
        self.unusable_ids: list[str] = []  # the place of each episode_id that is not one value for each sample
        self.always_kept: list[str] = []  # the keys of fields that --fields does not leave out
        self.copies: dict[str, str] = {}  # the keys of added fields, each with that of the field that it copies
        self.unused: set[str] = set()  # the keys of fields that the output leaves out. `blocks` need not give them
        self.field_notes: dict[str, dict[str, str]] = {}  # as `note`'s names, by key. Only stored ones are reported
        self.rows_by_file: dict[str, int] = {}  # in order, for an input of one split whose files may be episodes
        self.first_offset = 0  # above 0 for a stream whose oldest samples were deleted

    @abstractmethod
    def blocks(self, split: str) -> Iterator[Columns | Records]:
        """Flat columns, a few MiB at a time. An image may be given encoded. With no schema, the records themselves."""

    def skip(self, what: str, names: list[str], most: int = 5) -> None:
        """Counts and reports what is left out."""
        self.skipped += len(names)
        self.note(f"Skipped {what}", names, most)

    def note(self, what: str, names: list[str], most: int = 5) -> None:
        """Tells the user what happened to these files or fields, if there are any."""
        if names:
            self.notes.append(f"{what}: {len(names)} ({first_few(names, most)})")


class ImageOptions(NamedTuple):
    """The options of `tfstream convert` for a folder of images."""

    resize: tuple[int, int] | None = None
    channels: int | None = None
    encoding: str | None = None
    label_pattern: re.Pattern[str] | None = None
    skip_unreadable: bool = False
    resample: str | None = None


class EpisodeOptions(NamedTuple):
    """The options of `tfstream convert` that say where the episodes are."""

    episodes: bool = False
    episode_start: Sequence[str] | None = None
    episode_end: Sequence[str] | None = None
    sample_per_file: bool = False


class OutputNeeds(NamedTuple):
    """What an input may want to know about its output."""

    split: str | None = None  # the option --split
    keeps_splits: bool = False  # whether it is a dataset that gets the input's splits
    keeps_video: bool = False  # whether it is a stream that gets the steps in order
    keeps_annotations: bool = False  # whether it is a stream


class InputRequest:
    """What the user asked to read."""

    def __init__(
        self,
        arguments: Sequence[str],
        choice: FieldChoice,
        images: ImageOptions,
        episodes: EpisodeOptions,
        output: OutputNeeds,
        header: bool | None = None,
        swap_red_blue: bool = False,
    ) -> None:
        self.paths = [paths.as_text(argument) for argument in arguments]
        self.choice = choice
        self.images = images
        self.episodes = episodes
        self.output = output
        self.header = header  # whether a CSV file's first row names its columns, if the user has said
        self.swap_red_blue = swap_red_blue  # whether ALOHA's images are encoded again, in its loader's colours
        self.dataset = tfds_folder.find(self.paths[0]) if len(self.paths) == 1 else None
        self._ordered = in_natural_order(self.paths) if _comes_from_a_glob(self.paths) else self.paths

    @functools.cached_property
    def tables(self) -> list[str]:
        return table_files.tables_in(self._ordered)

    @functools.cached_property
    def files(self) -> list[str]:
        """With folders and globs expanded. They are all tables, all array files, or all taken for TFRecord files."""
        if self.tables:
            return self.tables
        try:
            files = paths.files_of(file for path in self._ordered for file in self.array_files_in(path) or [path])
        except NotFound:
            for path in self._ordered:
                if not self.array_files_in(path) and (below := array_formats.files_below(path)):
                    raise BadArgument(
                        f"{path} has array files in subfolders, such as {below[0]}. If each is an episode, give "
                        "--episodes; if each is a time step, --sample-per-file; or else name the files"
                    ) from None
            raise
        others = [file for file in files if array_formats.format_of(file) is None]
        if others and is_image(others[0]):
            raise BadArgument(f"{others[0]} is an image. Give the folder that holds the images")
        if 0 < len(others) < len(files):
            raise BadArgument(f"{others[0]} is not a .npy, .npz or HDF5 file, as the other inputs are")
        return files

    def array_files_in(self, folder: str) -> list[str]:
        """Episodes may lie in subfolders. Minari keeps its file in one."""
        is_deep = any(self.episodes) or os.path.isfile(os.path.join(folder, "data", "main_data.hdf5"))
        return (array_formats.files_below if is_deep else array_formats.files_in)(folder)

    def note_files(self, source: Input) -> None:
        """For an input that reads `files`: reports those that were reordered or left out."""
        if self._ordered != self.paths:
            source.note("Files that were read in the order of their numbers", self._ordered)
        source.skip("other files and folders", _unread(self.paths, self.files))


def _comes_from_a_glob(given: list[str]) -> bool:
    """Whether this is a numbered series as a shell sorts it: as text, with or without its punctuation."""
    series = [path for path in given if not path.endswith(sidecars.DESCRIPTIONS)]
    if len(set(map(without_numbers, series))) != 1:
        return False
    return series in (sorted(series), sorted(series, key=lambda path: re.sub(r"[\W_]", "", path)))


def _unread(given: list[str], files: list[str]) -> list[str]:
    """What is named, or in a named folder, and is not read. Indexes, schemas and a stream's files do not count."""
    known = {name for file in files for name in (file, paths.index_path(file), paths.schema_path(file))}
    found = [path for path in given if os.path.isfile(path)]
    folders = set(filter(os.path.isdir, given))
    inside = tuple(os.path.join(folder, "") for folder in folders)
    for folder in set(map(os.path.dirname, files)):
        while folder.startswith(inside) and folder not in known:  # a subfolder that was read
            known.add(folder)
            folders.add(folder)
            folder = os.path.dirname(folder)
    for folder in folders:
        names = [name for name in os.listdir(folder) if not name.startswith((".", "_tfstream.", "_annotations."))]
        if all(stream_folder.first_offset(name) is None for name in names):
            found += [os.path.join(folder, name) for name in names]
    return in_natural_order(path for path in found if path not in known and stream_folder.first_offset(path) is None)
