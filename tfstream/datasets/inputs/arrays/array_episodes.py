"""Episodes of arrays as an input, in any of the `layouts`.

A first pass reads every episode, for its id and to learn which arrays have a row for each step. It keeps a few
numbers for each episode, and nothing for a step.
"""

from __future__ import annotations

import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.datasets.formats.rlds import METADATA
from tfstream.datasets.inputs.array_io.disk_array import Table, blocks_of, ignore, reading
from tfstream.datasets.inputs.arrays import layouts
from tfstream.datasets.inputs.arrays.hdf5_groups import TIME_STEP
from tfstream.datasets.inputs.arrays.layouts import Found
from tfstream.datasets.inputs.arrays.surveyed import SurveyedInput
from tfstream.datasets.inputs.arrays.values import CommonFields, conformed, feed, plain, with_red_and_blue_exchanged
from tfstream.datasets.inputs.base import SPLIT_NAMES, InputRequest
from tfstream.datasets.inputs.episodes import SourceEpisode
from tfstream.errors import CorruptionError, RefusedError, SchemaError
from tfstream.progress import progress_bar
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field, is_text

_MISSING = -1


class ArrayEpisodes(SurveyedInput):
    def __init__(self, request: InputRequest) -> None:
        super().__init__(request)
        self._names: list[str] = []
        self._lengths: dict[str, array[int]] = {}  # of each array, in each episode
        self._sizes: Counter[str] = Counter()
        self._masks: dict[str, list[int]] = {}  # the episodes of each named subset
        self._arrays = CommonFields()
        self._episode_values = CommonFields(as_text=True)
        with progress_bar("reading", None) as bar:
            for found in layouts.episodes_in(request.files, request.episodes, self.leave_out):
                self._survey(found)
                bar.update(max(map(len, found.contents.arrays.values()), default=0))
        self._steps: dict[str, int] = {}  # the arrays of steps, each with 1 if it has a final observation, or else 0
        self._longest = ""  # one of them that has all rows, and is therefore always read
        self._whole: list[str] = []  # the arrays that are values of an episode
        rows = self._choose_steps()
        self._final_row = any(self._steps.values())
        self._rows = np.where(rows > 0, rows + self._final_row, 0)
        if self._final_row:
            what = "Fields that are zero on each episode's last row, which holds its final observation"
            self.field_notes[what] = {key: key for key, extra in self._steps.items() if not extra}
        for number in np.flatnonzero(rows == 0):
            self.leave_out("episodes with no steps", self._names[number])
        self._members = self._choose_splits()
        self.counts = {split: int(self._rows[members].sum()) for split, members in self._members.items()}
        self._value_fields = self._choose_values()
        self._swapped = self._choose_swapped()
        self.finish(self._arrays, list(self._steps), self._value_fields)

    def _survey(self, found: Found) -> None:
        number = len(self._names)
        self._names.append(found.name)
        arrays, values = found.contents
        self._sizes.update(layouts.sizes_of(arrays))
        digest = hashlib.sha256()
        for key, column in arrays.items():
            if len(column):
                self._arrays.add(key, column.field(), found.where)
            lengths = self._lengths.setdefault(key, array("q"))
            lengths.extend([_MISSING] * (number - len(lengths)))
            lengths.append(len(column))
        if len(self._lengths) > limits.FIELDS:
            raise RefusedError(f"with {found.where}, the episodes have over {limits.FIELDS} different arrays")
        for key in sorted(arrays):
            feed(digest.update, f"{key} {len(arrays[key])}")
            try:
                for block in blocks_of({key: arrays[key]}):
                    feed(digest.update, block[key])
            except CorruptionError:
                if self.wants(key):
                    raise
        for key, value in values.items():
            self._episode_values.add_value(key, value, found.where)
        self.add_episode(found.key, digest, values)
        for name, is_member in found.masks.items():
            self._masks.setdefault(name, []).extend([number] * is_member)

    def _choose_steps(self) -> Array:
        """Sorts the arrays into those of steps, those of episodes, and the rest. Returns each episode's length."""
        count = len(self._names)
        lengths = {
            key: np.pad(np.asarray(own), (0, count - len(own)), constant_values=_MISSING)
            for key, own in self._lengths.items()
            if key in self._arrays.fields
        }
        usual = {key: self._sizes[key] for key, own in lengths.items() if 2 * np.sum(own != _MISSING) > count}
        if not usual:
            raise RefusedError(
                f"the episodes of {self.request.paths[0]} have no array in common that could hold their steps"
            )
        # Where meshes differ in size, a length that varies may count nodes and not steps.
        meshes = any(None in field.shape and not field.encoding for field in self._arrays.fields.values())
        series = {key: size for key, size in usual.items() if lengths[key].max() > 1} or usual
        leader = layouts.leading_key(series, [key for key in usual if np.ptp(lengths[key]) and not meshes])
        if TIME_STEP.search(os.path.dirname(leader)):  # then the first axis of an array is not time
            raise RefusedError(
                f"{self.request.paths[0]} has a group for each time step, as in {leader}, which convert does not "
                "read. Stack the steps into arrays, or send them with a Producer"
            )
        rows = lengths[leader]
        empty = np.all([lengths[key] <= 0 for key in usual], axis=0) | (rows == 0)
        has_images = any(field.encoding for field in self._arrays.fields.values())
        for key, own in {leader: rows, **lengths}.items():
            extra = int(layouts.counts_actions(leader) and np.sum(own == rows + 1) > np.sum(own == rows))
            wrong = np.flatnonzero(((own != rows + extra) | (own == _MISSING)) & ~empty)
            sizes = set(own[own != _MISSING].tolist())
            if key == "compress_len" and has_images:  # ALOHA's lengths of the padded images
                self.leave_out("arrays that belong to no step", key)
            elif not len(wrong):
                self._steps[key] = extra
            elif sizes == {1} or f"{METADATA}/{key}" in (self.request.choice.fields or {}).values():
                self._whole.append(key)
            elif 2 * len(wrong) < np.sum(~empty) and (len(sizes) > 1 or _MISSING in own) and self.wants(key):
                at = wrong[0]
                fault = "is missing" if own[at] == _MISSING else f"has {own[at]} rows, and {leader} has {rows[at]}"
                raise SchemaError(
                    f"in the episode {self._names[at]}, {key} {fault}. Elsewhere it has a row for each step. "
                    "Leave it out with --fields"
                )
            elif _MISSING in own:
                self.leave_out("arrays that only some episodes have", key)
            else:
                self.leave_out("arrays that belong to no step", key)
        if leader not in self._steps:
            raise SchemaError(f"the episode {self._names[np.argmax((rows < 0) & ~empty)]} has no {leader}")
        self._steps = {key: self._steps[key] for key in lengths if key in self._steps}
        self._longest = max([leader, *self._steps], key=self._steps.__getitem__)
        return np.where(empty, 0, rows)

    def _choose_values(self) -> dict[str, Field]:
        values = self._episode_values
        for key in self._whole:
            field = self._arrays.fields[key]
            sizes = set(self._lengths[key]) - {_MISSING}
            if key in self._arrays.conflicts or key in values.fields or field.encoding or None in field.shape:
                self.leave_out("arrays that belong to no step", key)
                continue
            leading = () if sizes == {1} else (sizes.pop() if len(sizes) == 1 else None,)
            values.fields[key] = Field(field.dtype, (*leading, *field.shape))
            values.counts[key] = self._arrays.counts[key]
        self._whole = [key for key in self._whole if key in values.fields]
        for conflict in values.conflicts.values():
            self.leave_out("values that differ in kind between episodes", conflict)
        kept = [key for key in values.fields if key not in values.conflicts]
        partial = [key for key in kept if values.counts[key] < len(self._names)]
        what = "Values that are NaN or empty in the episodes that lack them"
        self.field_notes[what] = {f"{METADATA}/{key}": key for key in partial}
        fields = {key: values.optional(key) if key in partial else values.fields[key] for key in kept}
        return {**fields, **{f"mask_{name}": Field("bool") for name in self._masks}}

    def _choose_swapped(self) -> list[str]:
        """ALOHA's recorder gives RGB to OpenCV, which takes it for BGR. So its files have red and blue swapped."""
        is_aloha = "compress_len" in self._lengths or "compress" in self._episode_values.fields
        fields = {key: self._arrays.fields[key] for key in self._steps if key.startswith("observations/images/")}
        keys = [key for key, field in fields.items() if is_aloha and field.encoding == "jpeg" and field.shape[2] == 3]
        what = (
            "Cameras that keep their JPEG files. If ALOHA's own recorder wrote them, RED AND BLUE ARE SWAPPED: "
            "look with `tfstream view`, and give --swap-red-blue"
        )
        if self.request.swap_red_blue:
            what = "Cameras of ALOHA that were encoded again, with red and blue exchanged"
        self.field_notes[what] = {key: key for key in keys}
        return keys if self.request.swap_red_blue else []

    def _choose_splits(self) -> dict[str, Array]:
        """For each split, whether each episode is in it."""
        output = self.request.output
        masks = {name: np.isin(np.arange(len(self._names)), members) for name, members in self._masks.items()}
        if output.split in masks:
            return {str(output.split): masks[str(output.split)]}
        splits = {name: members for name, members in masks.items() if name in SPLIT_NAMES}
        if output.keeps_splits and output.split != "all" and np.all(sum(splits.values()) == 1):
            return splits
        if masks:
            self.note("Masks that --split can choose; without it, all episodes are read", list(masks))
        return self.splits_by_folder(self._names)

    def episodes(self, split: str) -> Iterator[SourceEpisode]:
        found_episodes = layouts.episodes_in(self.request.files, self.request.episodes, ignore)
        for number, found in enumerate(found_episodes):
            if number >= len(self._names) or found.name != self._names[number]:
                raise RefusedError(f"{found.where} was added while the input was read. Convert it when it is whole")
            if not (self._members[split][number] and self._rows[number]):
                continue
            arrays, given = found.contents
            values = {**given, **{f"mask_{name}": found.masks.get(name, False) for name in self._masks}}
            for key in arrays.keys() & set(self._whole):
                whole = arrays[key].whole()
                values[key] = plain(whole[0] if whole.ndim > len(self._episode_values.fields[key].shape) else whole)
            values = {key: conformed(values[key], item) for key, item in self._value_fields.items() if key in values}
            steps = self._steps_of({key: arrays[key] for key in (self._longest, *self.read)})
            ended = found.ended or self._final_row
            yield SourceEpisode(found.name, b"", steps, values, self._final_row, ended, self.ids[number])

    def _steps_of(self, table: Table) -> Iterator[Columns]:
        for block in blocks_of(table):
            columns = {}
            for key, column in block.items():
                field = self._arrays.fields[key]
                if key in self._swapped:
                    with reading(table[key].where):
                        column = objects(with_red_and_blue_exchanged(field, file) for file in column)
                if len(column) < max(map(len, block.values())):
                    column = _with_blank_row(column, field)
                columns[key] = conformed(column, field) if key in self._arrays.widened else column
            yield columns


def _with_blank_row(column: Array, field: Field) -> Array:
    """As on a recorder's final row."""
    blank: Any = np.zeros((1, *column.shape[1:]), column.dtype)
    if column.dtype == object and is_text(field) and not field.encoding:
        blank[:] = "" if field.dtype.kind == "U" else b""
    elif column.dtype == object:
        blank = objects([np.zeros([size or bool(field.encoding) for size in field.shape], field.dtype)])
    return np.concatenate([column, blank])
