"""What `tfstream convert` reads. The kind of an input is told from its content."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tfstream.datasets.inputs import arrays, pictures, records
from tfstream.datasets.inputs.field_choice import FieldChoice, Input
from tfstream.errors import BadArgument
from tfstream.tfrecord.discovery import paths, sidecars, stream_folder
from tfstream.tfrecord.discovery.natural_order import in_natural_order, without_numbers
from tfstream.tfrecord.tfds import tfds_folder


def open_input(arguments: Sequence[str], choice: FieldChoice, treatment: pictures.Treatment) -> Input:
    """Reads as much as it takes to know the schema and the counts."""
    given = [paths.as_text(argument) for argument in arguments]
    dataset = tfds_folder.find(given[0]) if len(given) == 1 else None
    if dataset is None and any(os.path.isdir(path) and pictures.holds_images(path) for path in given):
        if len(given) > 1:
            raise BadArgument("give one folder of images, with a subfolder for each class")
        return pictures.Pictures(given[0], treatment)
    for name, value in treatment._asdict().items():
        if value:
            raise BadArgument(f"--{name.replace('_', '-')} is for a folder of images, and {given[0]} is not one")
    if dataset is not None:
        return records.of_dataset(dataset)
    ordered = in_natural_order(given) if _comes_from_a_glob(given) else given
    files = paths.files_of(file for path in ordered for file in arrays.files_in(path) or [path])
    source = _of_files(files, choice)
    if ordered != given:
        source.note("Files that were read in the order of their numbers", ordered)
    source.skip("other files and folders", _passed_over(given, files))
    return source


def _of_files(files: list[str], choice: FieldChoice) -> Input:
    others = [file for file in files if arrays.format_of(file) is None]
    if not others:
        return arrays.Arrays(files, choice)
    if pictures.is_image(others[0]):
        raise BadArgument(f"{others[0]} is an image. Give the folder that holds the images")
    if len(others) < len(files):
        raise BadArgument(f"{others[0]} is not a .npy, .npz or HDF5 file, as the other inputs are")
    return records.of_files(files)


def _comes_from_a_glob(given: list[str]) -> bool:
    """Whether this is a numbered series as a shell sorts it: as text, with or without its punctuation."""
    series = [path for path in given if not path.endswith(sidecars.DESCRIPTIONS)]
    if len(set(map(without_numbers, series))) != 1:
        return False
    return series in (sorted(series), sorted(series, key=lambda path: re.sub(r"[\W_]", "", path)))


def _passed_over(given: list[str], files: list[str]) -> list[str]:
    """What was named, or lies in a folder that was named, and is not read. Our own indexes and schemas do not count."""
    known = {name for file in files for name in (file, paths.index_path(file), paths.schema_path(file))}
    found = [path for path in given if os.path.isfile(path)]
    for folder in filter(os.path.isdir, given):
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
        if all(stream_folder.first_offset(name) is None for name in names):
            found += [os.path.join(folder, name) for name in names]
    return in_natural_order(path for path in found if path not in known and stream_folder.first_offset(path) is None)
