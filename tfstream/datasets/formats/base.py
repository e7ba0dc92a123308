"""What differs between the formats of a dataset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfstream.schema.schema import Schema

FileContents = dict[str, dict[str, Any] | str]
"""Small files by name, each as JSON or as text."""


@dataclass(frozen=True)
class Format:
    shard_template: str  # a shard's name, in the syntax of TFDS's `filepathTemplate`
    feature_files: Callable[[Schema], FileContents] | None = None  # describes a schema to TFDS, or raises SchemaError
    by_episode: bool = False  # whether a record holds a whole episode, as opposed to one sample

    @property
    def for_tfds(self) -> bool:
        """Whether TFDS loads it. If so, its shards are never compressed, and need no indexes."""
        return self.feature_files is not None
