"""Episode ids as the keys that decide splits and exclusions: one integer or one string for each sample.

An id gives the same key however it is stored: as 7, 7.0 or [7]. What is no id is refused, since splitting by
anything else would put steps of one episode into both train and test.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfstream.client.episodes import episode_ids
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array
from tfstream.schema.field import is_text
from tfstream.schema.schema import Schema

EPISODE = "episode_id"
WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,30}")
RULE = "To keep episodes whole, each sample needs one whole number or one string as its episode_id"


def has_episodes(schema: Schema) -> bool:
    """Whether there is an `episode_id`, usable or not."""
    return EPISODE in schema.nested()


class EpisodeKeys:
    """Reads the field `key` of a schema as ids. `where` names the data in errors."""

    def __init__(self, schema: Schema, key: str, where: str) -> None:
        self._where = f"{where}: {key}"
        field = schema.fields.get(key)
        if field is None:
            raise SchemaError(f"{self._where} is a group of fields. {RULE}")
        self.are_text = is_text(field)
        if not (self.are_text or field.dtype.kind in "iuf") or any(size not in (1, None) for size in field.shape):
            raise SchemaError(f"{self._where} is {field!r:.200}. {RULE}")
        self._field = field

    def of(self, column: Any, first: int) -> Array:
        """An int64 or a `bytes` for each sample. `first` is the number of the first, for errors."""
        if None in self._field.shape:
            for number, value in enumerate(column, first):
                if np.size(value) != 1:
                    raise SchemaError(f"{self._where} has {np.size(value)} values in sample {number}. {RULE}")
            column = [np.ravel(value)[0] for value in column]
        if self.are_text:
            return objects(map(_as_bytes, np.asarray(column, object).reshape(-1)))
        ids: Array = np.asarray(column, self._field.dtype).reshape(-1)
        if ids.dtype.kind == "f":
            self._require_whole(ids, first)
        return ids.astype(np.int64)

    def _require_whole(self, ids: Array, first: int) -> None:
        exact = 2.0 ** min(np.finfo(ids.dtype).nmant + 1, 63)  # from here on, several integers round to one float
        wrong = np.flatnonzero((ids != np.floor(ids)) | (np.abs(ids) >= exact))
        if len(wrong):
            raise SchemaError(
                f"{self._where} is {ids[wrong[0]]} in sample {first + wrong[0]}, which is not a whole number that "
                f"{ids.dtype.name} holds exactly. {RULE}"
            )

    def named(self, ids: list[Any]) -> dict[Any, Any]:
        """For each id that a user gave, its key. A command line cannot tell 7 from "7", so neither does this."""
        if self.are_text:
            return {one: _as_bytes(one) for one in ids}
        keys = {}
        for one in ids:
            if not isinstance(one, int) and not (isinstance(one, str) and WHOLE_NUMBER.fullmatch(one)):
                raise BadArgument(f"{self._where} holds numbers, so {one!r:.80} cannot be excluded")
            keys[one] = int(episode_ids([int(one)])[0])
        return keys


def listed_ids(exclude: Any) -> list[int | str | bytes]:
    """The ids in an `exclude` argument. An episode stands for its id."""
    if isinstance(exclude, str | bytes) or not isinstance(exclude, Iterable):
        raise BadArgument(f"exclude is a list of episode ids, got {exclude!r:.80}. To choose fields, use fields=")
    ids: list[int | str | bytes] = []
    for one in exclude:
        if isinstance(one, float | np.floating) and float(one).is_integer():
            one = int(one)
        if isinstance(one, str | bytes):
            ids.append(one.item() if isinstance(one, np.generic) else one)
        else:
            episode_ids([one])  # refuses what is not an integer of 64 bits
            ids.append(int(one.id if hasattr(one, "id") else one))
    return ids


def is_among(keys: Array, wanted: set[Any]) -> Array:
    if keys.dtype.kind == "O":
        return np.array([key in wanted for key in keys], bool)
    return np.isin(keys, np.fromiter(wanted, np.int64))


def _as_bytes(value: Any) -> bytes:
    return bytes(value) if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
