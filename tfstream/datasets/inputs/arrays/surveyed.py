"""What the inputs of episodes in array files share: the ids, the splits and the notes."""

from __future__ import annotations

import os
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfstream.datasets.inputs import marks
from tfstream.datasets.inputs.arrays.values import CommonFields, feed
from tfstream.datasets.inputs.base import SPLIT_NAMES, TRAIN, InputRequest
from tfstream.datasets.inputs.episodes import EpisodeInput, distinct_id, widened
from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema

_MOST_NAMES = 100  # in one note


class SurveyedInput(EpisodeInput):
    """A subclass reads all episodes once, with a call of `add_episode` for each, and then calls `finish`."""

    def __init__(self, request: InputRequest) -> None:
        super().__init__()
        self.request = request
        self.ids = array("q")
        self.read: list[str] = []  # the keys of steps that the output needs
        self._taken: set[int] = set()
        self._left_out: dict[str, dict[str, None]] = {}  # the names of what was skipped, by its kind
        request.note_files(self)

    def leave_out(self, what: str, name: str) -> None:
        self._left_out.setdefault(what, {})[name] = None

    def wants(self, key: str) -> bool:
        return bool(widened(self.request.choice).sources([key]))

    def add_episode(self, name: str, digest: Any, values: Mapping[str, Any]) -> None:
        """The id depends on the episode's name and content alone, so that it stays when others are added."""
        for key in sorted(values):
            feed(digest.update, key)
            feed(digest.update, values[key])
        self.ids.append(distinct_id(digest.digest(), name, self._taken))

    def splits_by_folder(self, names: list[str]) -> dict[str, Array]:
        """For each split, whether each episode is in it. Top folders or groups such as train and test are splits."""
        tops = [name.partition(os.sep)[0] for name in names]
        if not set(tops) <= set(SPLIT_NAMES):
            return {TRAIN: np.ones(len(names), bool)}
        return {split: np.array(tops) == split for split in dict.fromkeys(tops)}

    def finish(self, steps: CommonFields, keys: list[str], values: Mapping[str, Field]) -> None:
        """`keys` are those of `steps` that are kept."""
        self._taken.clear()
        for key in steps.conflicts.keys() & set(keys):
            if self.wants(key):
                raise SchemaError(f"{steps.conflicts[key]}. Leave it out with --fields")
        fields = {key: steps.fields[key] for key in keys if key not in steps.conflicts}
        self.read = list(filter(self.wants, fields))
        for what, names in self._left_out.items():
            if what in (marks.NO_START, marks.NO_END):
                self.note(what, list(names))
            else:
                self.skip(what, list(names), _MOST_NAMES)
        widths = [f"{key} as {fields[key].dtype.name}" for key in self.read if key in steps.widened]
        self.note("Fields whose dtype differs in the input", widths)
        self.declare(Schema((tuple(key.split("/")), field) for key, field in fields.items()), values)
