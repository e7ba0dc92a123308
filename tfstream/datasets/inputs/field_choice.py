"""The one shape that every input has, and the user's choice of its fields."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.arrays import as_array, objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec.framing import Records

TRAIN = "train"
SPLIT_NAMES = (TRAIN, "test", "val", "valid", "validation", "dev")


class Input(ABC):
    """Samples in splits, which can be read many times. Records that are not Examples have an empty `schema`."""

    schema: Schema

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self.info: dict[str, Any] = {}
        self.notes: list[str] = []
        self.skipped = 0  # files, arrays, links or attributes
        self.decoded: set[str] = set()  # the keys of fields that the input holds compressed, and `blocks` gives decoded
        self.unread_ids: list[str] = []  # where an episode_id is that has no single value for each sample
        self.first_offset = 0  # not 0 for a stream whose oldest samples were deleted

    @abstractmethod
    def blocks(self, split: str) -> Iterator[Columns | Records]:
        """Flat columns, a few MiB at a time, in which an image is its file. With no schema, the records."""

    def skip(self, what: str, names: list[str]) -> None:
        self.skipped += len(names)
        self.note(f"Skipped {what}", names)

    def note(self, what: str, names: list[str]) -> None:
        """Tells the user what happened to these files or fields, if there are any."""
        if names:
            self.notes.append(f"{what}: {len(names)} ({few(names)})")


def few(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


@dataclass(frozen=True)
class FieldChoice:
    """`fields` gives the key in the input for each new key. `one_hot` and `labels` go by the new keys."""

    fields: dict[str, str] | None
    one_hot: list[str]
    labels: dict[str, list[str]]

    def sources(self, keys: Collection[str]) -> dict[str, str]:
        """As `fields`, with each group replaced by its members."""
        if self.fields is None:
            return {key: key for key in keys}
        found: dict[str, str] = {}
        for new, given in self.fields.items():
            old = given if given in keys else given.strip("/")
            inside = [old] if old in keys else [key for key in keys if key.startswith(f"{old}/")]
            if not inside:
                raise BadArgument(f"the input has no field {given!r:.200}. It has {', '.join(keys):.1000}")
            for key in inside:
                if found.setdefault(new + key[len(old) :], key) != key:
                    raise BadArgument(f"two fields would be named {new + key[len(old) :]}")
        return found


class Recast:
    """Applies a choice to the columns of one schema. `schema` is that of the result."""

    def __init__(self, schema: Schema, choice: FieldChoice) -> None:
        self._choice, self._sources = choice, choice.sources(schema.fields)
        for key in (*choice.one_hot, *choice.labels):
            if key not in self._sources:
                raise BadArgument(f"the output has no field {key!r:.200}. It has {', '.join(self._sources):.1000}")
        fields = [
            (schema.paths[old] if new == old else tuple(new.split("/")), self._field(new, schema.fields[old]))
            for new, old in self._sources.items()
        ]
        self.schema = Schema(fields, (), schema.empty.items() if choice.fields is None else ())
        self._named = {new: schema.fields[old].labels for new, old in self._sources.items() if new in choice.labels}

    def source_of(self, key: str) -> str:
        """The key in the input of a field of the result."""
        return self._sources[key]

    def _field(self, key: str, field: Field) -> Field:
        names = self._choice.labels.get(key)
        if key in self._choice.one_hot:
            if not field.shape or not field.shape[-1] or field.dtype.kind not in "biuf":
                raise SchemaError(f"{key} is {field!r:.200}, and one-hot values are numbers along a fixed last axis")
            if names is not None and len(names) != field.shape[-1]:
                raise SchemaError(f"{key} has {field.shape[-1]} classes, and {len(names)} labels were given")
            names = names or list(map(str, range(field.shape[-1])))
            return Field("int64", field.shape[:-1], doc=field.doc, labels=names)
        try:
            return field if names is None else Field("int64", field.shape, doc=field.doc, labels=names)
        except SchemaError as error:
            raise BadArgument(f"{key}: {error}") from None

    def apply(self, columns: Columns, first: int) -> Columns:
        """`first` is the number of the first sample, for errors."""
        result = {new: columns[old] for new, old in self._sources.items()}
        for key in self._choice.one_hot:
            result[key] = _hot(key, result[key], first)
        for key, own in self._named.items():
            result[key] = _by_name(result[key], own)
        return result


def _hot(key: str, column: Array, first: int) -> Array:
    if column.dtype == object:
        return objects(_hot(key, value[None], first + n)[0] for n, value in enumerate(column))
    wrong = ((column != 0).sum(-1) != 1) | (column.max(-1) != 1)
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise SchemaError(f"{key}: sample {first + place[0]} is not one-hot: {column[place].tolist()!r:.200}")
    result: Array = column.argmax(-1)
    return result


def _by_name(column: Any, own: tuple[str, ...] | None) -> Any:
    """Classes that have names already keep them, whatever their new numbers are."""
    if isinstance(column, bytes):
        return column.decode(errors="backslashreplace")
    if not np.ndim(column):
        return own[column] if own and column >= 0 else column
    array = column if isinstance(column, np.ndarray) and column.dtype == object else as_array(column)
    return [_by_name(item, own) for item in array] if own or array.dtype == object else array
