"""The interface of every input."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from tfstream.datasets.reporting import first_few
from tfstream.schema.batch import Columns
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec.framing import Records

TRAIN = "train"
SPLIT_NAMES = (TRAIN, "test", "val", "valid", "validation", "dev")


class Input(ABC):
    """Samples in splits, which can be read many times. Records that are not Examples have an empty `schema`."""

    schema: Schema

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # of samples, by split
        self.info: dict[str, Any] = {}  # as the argument of `datasets.write`
        self.notes: list[str] = []  # for the user's report
        self.skipped = 0  # files, arrays, links or attributes
        self.decoded: set[str] = set()  # the keys of fields that are stored compressed, but that `blocks` decodes
        self.unusable_ids: list[str] = []  # the place of each episode_id that is not one value for each sample
        self.first_offset = 0  # above 0 for a stream whose oldest samples were deleted

    @abstractmethod
    def blocks(self, split: str) -> Iterator[Columns | Records]:
        """Flat columns, a few MiB at a time. An image may be given encoded. With no schema, the records themselves."""

    def skip(self, what: str, names: list[str]) -> None:
        """Counts and reports what is left out."""
        self.skipped += len(names)
        self.note(f"Skipped {what}", names)

    def note(self, what: str, names: list[str]) -> None:
        """Tells the user what happened to these files or fields, if there are any."""
        if names:
            self.notes.append(f"{what}: {len(names)} ({first_few(names)})")
