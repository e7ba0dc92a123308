"""A file for each time step as an input, as solvers write them. The files of one folder are an episode."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfstream.datasets.inputs.array_io.disk_array import Skip, ignore
from tfstream.datasets.inputs.arrays.layouts import NUMBER, contents_of, joined_npy, short_names
from tfstream.datasets.inputs.arrays.surveyed import SurveyedInput
from tfstream.datasets.inputs.arrays.values import (
    CommonFields,
    conformed,
    feed,
    field_of,
    image_field,
    image_file,
    plain,
)
from tfstream.datasets.inputs.base import InputRequest
from tfstream.datasets.inputs.episodes import SourceEpisode
from tfstream.errors import RefusedError, SchemaError
from tfstream.progress import progress_bar
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Columns

# The start of a name that has the number of a run before that of the step, as run3_0010.h5 has.
_RUN = re.compile(
    r".*?(?<![a-z])(run|sim|case|seed|traj|trajectory|ep|episode)[_-]?[0-9]+(?=[_-].*[0-9])", re.IGNORECASE
)

Step = list[str]
"""The files of one step: those with the same numbers in their names."""


class StepFiles(SurveyedInput):
    def __init__(self, request: InputRequest) -> None:
        super().__init__(request)
        runs = self._find_runs()
        self._runs = list(zip(short_names(list(runs)), runs.values(), strict=True))
        self._fields = CommonFields()
        total = sum(map(len, runs.values()))
        lacking: dict[str, str] = {}  # for each key, the first file that lacks it
        with progress_bar("reading", total) as bar:
            first = next(iter(runs.values()))[0][0]
            for name, steps in self._runs:
                digest = hashlib.sha256()
                for step in steps:
                    sample = _sample(step, self.leave_out)
                    for key in sample.keys() ^ self._fields.fields.keys() if step[0] != first else ():
                        lacking.setdefault(key, first if key in sample else step[0])
                    for key, value in sample.items():
                        self._fields.add(key, image_field(value) or field_of(value), step[0])
                    for key in sorted(sample):
                        feed(digest.update, key)
                        feed(digest.update, sample[key])
                    bar.update()
                self.add_episode(os.path.basename(name), digest, {})
        for key, path in lacking.items():
            if 2 * self._fields.counts[key] > total and self.wants(key):
                raise SchemaError(f"{path} has no {key}, which most files have. Leave out the file, or use --fields")
            self.leave_out("values that only some files have", key)
        keys = [key for key in self._fields.fields if key not in lacking]
        if not keys:
            raise RefusedError(f"the files of {request.paths[0]} have no array in common. Give one series of files")
        self._members = self.splits_by_folder([name for name, _ in self._runs])
        lengths = np.array([len(steps) for _, steps in self._runs])
        self.counts = {split: int(lengths[members].sum()) for split, members in self._members.items()}
        self.finish(self._fields, keys, {})
        self.read = self.read or keys[:1]

    def _find_runs(self) -> dict[str, list[Step]]:
        runs: dict[str, dict[tuple[str, ...], Step]] = {}
        stems = {path: os.path.splitext(os.path.basename(path))[0] for path in self.request.files}
        is_series = any(map(NUMBER.search, stems.values()))
        for path, stem in stems.items():
            numbers = tuple(NUMBER.findall(stem))
            if is_series and not numbers:  # such as the mesh
                self.leave_out("files with no number, which are no time steps", path)
                continue
            run = _RUN.match(stem)
            place = os.path.join(os.path.dirname(path), run[0]) if run else os.path.dirname(path) or "."
            runs.setdefault(place, {}).setdefault(numbers or (stem,), []).append(path)
        return {place: list(steps.values()) for place, steps in runs.items()}

    def episodes(self, split: str) -> Iterator[SourceEpisode]:
        for (name, steps), id, is_member in zip(self._runs, self.ids, self._members[split], strict=True):
            if is_member:
                yield SourceEpisode(name, b"", map(self._row, steps), id=id)

    def _row(self, step: Step) -> Columns:
        sample = _sample(step, ignore)
        row = {}
        for key in self.read:
            field = self._fields.fields[key]
            value = image_file(sample[key]) if field.encoding else conformed(sample[key], field)
            row[key] = value[None] if isinstance(value, np.ndarray) else objects([value])
        return row


def _sample(step: Step, skip: Skip) -> dict[str, Any]:
    with contents_of(joined_npy(step, by_number=True), skip) as (arrays, values):
        sample = {}
        for key, array in arrays.items():
            if array.dtype == object and (array.image or array.field().shape[-1:] == (None,)):
                skip("ragged arrays", key)
            else:
                sample[key] = plain(array.whole())
        for key, value in values.items():
            is_taken = key in sample or any(other.startswith(f"{key}/") for other in sample)
            sample[f"{key}_attribute" if is_taken else key] = value
        return sample
