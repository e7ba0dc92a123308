"""The options --fields, --one-hot and --labels of `tfstream convert`, applied to a schema and to its columns."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.arrays import as_array, objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema


@dataclass(frozen=True)
class FieldChoice:
    """`fields` maps each output key to its input key; None keeps all. `one_hot` and `labels` use the output keys."""

    fields: dict[str, str] | None
    one_hot: list[str]
    labels: dict[str, list[str]]
    if_present: bool = False  # whether `fields` may name what the input lacks

    def sources(self, keys: Collection[str]) -> dict[str, str]:
        """As `fields`, with each group replaced by its members. `keys` are those of the input."""
        if self.fields is None:
            return {key: key for key in keys}
        sources: dict[str, str] = {}
        for new, given in self.fields.items():
            old = given if given in keys else given.strip("/")
            members = [old] if old in keys else [key for key in keys if key.startswith(f"{old}/")]
            if not members and not self.if_present:
                raise BadArgument(f"the input has no field {given!r:.200}. It has {', '.join(keys):.1000}")
            for key in members:
                if sources.setdefault(new + key[len(old) :], key) != key:
                    raise BadArgument(f"two fields would be named {new + key[len(old) :]}")
        return sources


class FieldMapper:
    """Maps an input's columns to the output's. `schema` is the output's, and `sources` has each key's input key."""

    def __init__(
        self, schema: Schema, choice: FieldChoice, always_kept: Collection[str], copies: Mapping[str, str]
    ) -> None:
        """A key of `copies` is kept as long as the field that it copies is, under its own name."""
        self._choice = choice
        self.sources = choice.sources(schema.fields)
        kept = [*always_kept, *(new for new, old in copies.items() if self.sources.get(old) == old)]
        self.sources.update({key: key for key in kept if key not in self.sources})
        for key in (*choice.one_hot, *choice.labels):
            if key not in self.sources:
                raise BadArgument(f"the output has no field {key!r:.200}. It has {', '.join(self.sources):.1000}")
        fields = [
            (schema.paths[old] if new == old else tuple(new.split("/")), self._field(new, schema.fields[old]))
            for new, old in self.sources.items()
        ]
        self.schema = Schema(fields, (), schema.empty.items() if choice.fields is None else ())
        self._input_labels = {key: schema.fields[self.sources[key]].labels for key in choice.labels}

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
        result = {new: columns[old] for new, old in self.sources.items()}
        for key in self._choice.one_hot:
            result[key] = _from_one_hot(key, result[key], first)
        for key, labels in self._input_labels.items():
            result[key] = _to_names(result[key], labels)
        return result


def _from_one_hot(key: str, column: Array, first: int) -> Array:
    if column.dtype == object:
        return objects(_from_one_hot(key, value[None], first + n)[0] for n, value in enumerate(column))
    wrong = ((column != 0).sum(-1) != 1) | (column.max(-1) != 1)
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise SchemaError(f"{key}: sample {first + place[0]} is not one-hot: {column[place].tolist()!r:.200}")
    result: Array = column.argmax(-1)
    return result


def _to_names(column: Any, labels: tuple[str, ...] | None) -> Any:
    """Replaces labels by their names in the input, so that the packer gives each class its new number."""
    if isinstance(column, bytes):
        return column.decode(errors="backslashreplace")
    if not np.ndim(column):
        return labels[column] if labels and column >= 0 else column
    array = column if isinstance(column, np.ndarray) and column.dtype == object else as_array(column)
    return [_to_names(item, labels) for item in array] if labels or array.dtype == object else array
