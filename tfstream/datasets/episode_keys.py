"""Episode ids as the keys that decide splits and exclusions: one integer or one string for each sample.

An id gives the same key however it is stored: as 7, 7.0 or [7]. An `episode_id` of any other form is refused,
because splitting by anything else would put steps of one episode into both train and test.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tfstream.client.episodes import episode_id, episode_ids, exclude_list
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
        self._are_text = is_text(field)
        if not (self._are_text or field.dtype.kind in "iuf") or any(size not in (1, None) for size in field.shape):
            raise SchemaError(f"{self._where} is {field!r:.200}. {RULE}")
        self._field = field

    def of(self, column: Any, first: int) -> Array:
        """The key of each sample, as int64 or `bytes`. `first` is the number of the first sample, for errors."""
        if None in self._field.shape:
            for number, value in enumerate(column, first):
                if np.size(value) != 1:
                    raise SchemaError(f"{self._where} has {np.size(value)} values in sample {number}. {RULE}")
            column = [np.ravel(value)[0] for value in column]
        if self._are_text:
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

    def of_given(self, ids: list[Any]) -> dict[Any, Any]:
        """Maps each id that a user gave to its key. 7 and "7" are the same, as they are on a command line."""
        if self._are_text:
            return {given: _as_bytes(given) for given in ids}
        keys = {}
        for given in ids:
            if not isinstance(given, int) and not (isinstance(given, str) and WHOLE_NUMBER.fullmatch(given)):
                raise BadArgument(f"{self._where} holds numbers, so {given!r:.80} cannot be excluded")
            keys[given] = int(episode_ids([int(given)])[0])
        return keys


def listed_ids(exclude: Any) -> list[int | str | bytes]:
    """The ids in an `exclude` argument, as Python values. An `Episode` stands for its id."""
    ids = [item if isinstance(item, str | bytes) else episode_id(item) for item in exclude_list(exclude)]
    return [item.item() if isinstance(item, np.generic) else item for item in ids]


def is_among(keys: Array, wanted: set[Any]) -> Array:
    if keys.dtype.kind == "O":
        return np.array([key in wanted for key in keys], bool)
    return np.isin(keys, np.fromiter(wanted, np.int64))


def _as_bytes(value: Any) -> bytes:
    return bytes(value) if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
