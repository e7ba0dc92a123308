"""The chosen keys of an environment's `info`, as fields.

Every row has every field. Where a key is absent, the row holds a blank and `has_info` is False, so no value ever
moves to another step.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfstream.client.waiting import log
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema import tree
from tfstream.schema.arrays import as_array, objects
from tfstream.schema.batch import Array
from tfstream.schema.field import Field, default_value, is_text
from tfstream.schema.infer import infer
from tfstream.schema.schema import Schema
from tfstream.schema.tree import Path, key_of

InfoValues = dict[Path, Any]
VectorInfo = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""The `info` of a vector environment: columns, or a dict for each environment as from `DictInfoToList`."""

_STATISTICS = {"r": "float64", "l": "int64", "t": "float64"}  # what RecordEpisodeStatistics puts under "episode"


def blank(field: Field) -> Any:
    """The zero of a field, or its empty string."""
    shape = [n or 0 for n in field.shape]
    return (np.full(shape, field.dtype.type().item(), object) if is_text(field) else np.zeros(shape, field.dtype))[()]


def _absent(field: Field) -> Any:
    """The value that a row holds if the info lacks the key."""
    return blank(field) if field.default is ... else default_value(field)[()]


class InfoFields:
    def __init__(self, keys: str | Iterable[str]) -> None:
        self.keys = list(dict.fromkeys([keys] if isinstance(keys, str) else keys))
        if not all(isinstance(key, str) and key for key in self.keys):
            raise BadArgument(f"info_keys must be names, as in ['speed', 'episode/r'], got {self.keys!r:.200}")
        for key in self.keys:
            if inside := [other for other in self.keys if other.startswith(f"{key}/")]:
                raise BadArgument(f"info_keys has both {key} and {inside[0]}, which is part of it. Leave one out")
        self.names = {name for key in self.keys for name in (key, key.partition("/")[0])}
        self._absent: InfoValues = {}  # `_absent` of each field, once the schema is known
        self._float_paths: set[Path] = set()
        self._missing = set(self.keys)  # the keys that no info has had; emptied once they are logged
        self._seen_keys: set[str] = set()

    def copy_chosen(self, info: Mapping[str, Any]) -> InfoValues:
        """Copies of the chosen values."""
        values = {path: value for key in self.keys for path, value in _copies((key,), _find(info, key))}
        if self._missing:
            self._missing.difference_update(path[0] for path in values)
        return values

    def copy_chosen_per_env(self, infos: VectorInfo, count: int) -> Array:
        """`copy_chosen` for each environment in the `info` of a vector environment."""
        return objects(self.copy_chosen(info_of_env(infos, self.names, index, count)) for index in range(count))

    def note_keys(self, info: VectorInfo) -> None:
        """Remembers the info's keys, to suggest them if a chosen key is misspelt."""
        if self._missing:
            self._seen_keys.update(key.removeprefix("final_info/") for key in _keys_of(info))

    def report_missing(self, info: VectorInfo = ()) -> None:
        """Logs the chosen keys that no info has had, once. This is no error: some keys come only rarely."""
        if self._missing:
            self.note_keys(info)
            log.warning(
                "tfstream: no info has had %s so far, so has_info is False on every row. The keys seen are: %.400s. "
                "Check info_keys, and that the wrapper which adds the key lies inside the recorder",
                ", ".join(sorted(self._missing)),
                ", ".join(sorted(self._seen_keys)) or "none",
            )
            self._missing.clear()

    def _refuse_misspelt(self, key: str) -> None:
        for other in sorted(self._seen_keys - {*self.keys}):
            if _is_misspelling(key, other):
                raise BadArgument(
                    f"info_keys has {key!r}, but info has {other!r}. Correct it, or if {key!r} comes in later steps, "
                    f"declare it: Producer(..., schema={{'info': {{{key!r}: Field('float64')}}}})"
                )

    def lacking(self, known: Schema, seen: Iterable[InfoValues]) -> list[tuple[Path, Field]]:
        """The fields to add to `known`. A key that none of the `seen` infos has is assumed to be a number."""
        examples: InfoValues = {}
        for values in seen:
            for path, value in values.items():
                if not _is_huge(examples.get(path)) or (_is_huge(value) and value > examples[path]):
                    examples[path] = value
        fields = []
        paths = self._paths(known)
        for key in self.keys:
            own = {path: _field(path, value) for path, value in examples.items() if path[0] == key}
            if not own and not any(path[0] == key for path in paths):
                self._refuse_misspelt(key)
                leaves = {(key, n): dtype for n, dtype in _STATISTICS.items()} if key == "episode" else {(key,): "f8"}
                own = {path: _optional(Field(dtype)) for path, dtype in leaves.items()}
            fields += [(("info", *path), field) for path, field in own.items()]
            paths += own
        return fields + [(("has_info", *path), Field("bool", default=False)) for path in dict.fromkeys(paths)]

    def use_schema(self, schema: Schema) -> None:
        self._absent = {path: _absent(schema.fields[key_of(("info", *path))]) for path in self._paths(schema)}
        self._float_paths = {path for path, other in self._absent.items() if isinstance(other, np.float64)}

    def row(self, values: InfoValues) -> dict[str, Any]:
        self._check(values)
        return {
            "info": tree.build((path, values.get(path, other)) for path, other in self._absent.items()),
            "has_info": tree.build((path, path in values) for path in self._absent),
        }

    def columns(self, rows: Sequence[InfoValues]) -> dict[str, Any]:
        for values in rows:
            self._check(values)
        items = self._absent.items()
        return {
            "info": tree.build((path, objects(row.get(path, other) for row in rows)) for path, other in items),
            "has_info": tree.build((path, np.array([path in row for row in rows])) for path, _ in items),
        }

    def _paths(self, schema: Schema) -> list[Path]:
        return [path[1:] for path in schema.paths.values() if path[0] == "info" and path[1:] and path[1] in self.keys]

    def _check(self, values: InfoValues) -> None:
        for path, value in values.items():
            if type(value) is float and path in self._float_paths:
                continue
            if path not in self._absent:
                fault = "has no field, as it was absent from the first step"
            elif path in self._float_paths and (isinstance(value, (str, bytes)) or getattr(value, "shape", ()) != ()):
                fault = "is not a number, which a key is taken for if the first step lacks it"
            elif path in self._float_paths and _is_huge(value) and float(value) != int(value):
                fault = f"{value} does not fit float64, which a number is stored as unless the first one is as large"
            else:
                continue
            declared = tree.build([(("info", *path), _field(path, value))])
            raise SchemaError(
                f"info/{key_of(path)}: {fault}. Declare it for a new stream: Producer(..., schema={declared})"
            )


def _find(info: Any, key: str) -> Any:
    if not isinstance(info, Mapping):
        return None
    name, _, rest = key.partition("/")
    return info.get(key) if key in info or not rest else _find(info.get(name), rest)


def _copies(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, (bool, int, float, str, bytes, np.generic)):
        yield path, value
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _copies((*path, str(name)), inner)
    elif value is not None:
        try:
            yield path, as_array(value).copy()
        except SchemaError as error:
            raise SchemaError(f"info/{key_of(path)}: {error}") from None


def info_of_env(infos: VectorInfo, names: Iterable[str], index: int, count: int) -> dict[str, Any]:
    """One environment's part of a vector's info. Gymnasium's mask `_key` says which environments have `key`."""
    if type(infos) is not dict and not isinstance(infos, Mapping):
        return {name: infos[index][name] for name in names if name in infos[index]}
    own: dict[str, Any] = {}
    for name in names:
        if name in infos and ((mask := infos.get(f"_{name}")) is None or mask[index]):
            value = infos[name]
            if type(value) is not np.ndarray and isinstance(value, Mapping):
                own[name] = info_of_env(value, _unmasked(value), index, count)
            else:
                own[name] = value[index] if _is_column(value, count) else value
    return own


def _is_column(value: Any, count: int) -> bool:
    """Whether `value` has an item for each environment. Any other value holds for all of them."""
    return len(value) == count if isinstance(value, list | tuple) else getattr(value, "shape", ())[:1] == (count,)


def _unmasked(info: Mapping[str, Any]) -> list[str]:
    return [key for key in info if not (str(key).startswith("_") and key[1:] in info)]


def _keys_of(info: VectorInfo) -> Iterator[str]:
    """Every key, the nested ones too."""
    for mapping in [info] if isinstance(info, Mapping) else info:
        for name in _unmasked(mapping):
            yield str(name)
            if isinstance(mapping[name], Mapping):
                yield from (f"{name}/{inner}" for inner in _keys_of(mapping[name]))


def _is_misspelling(key: str, other: str) -> bool:
    """Compares word by word, so that siblings such as `x_speed` and `y_speed`, or `goal1` and `goal2`, differ."""
    words, others = (re.findall(r"[^\W\d_]+|\d+", name.lower()) for name in (key, other))
    if "".join(words) == "".join(others):
        return True
    return len(words) == len(others) and all(
        word == twin or (word.isalpha() and difflib.SequenceMatcher(None, word, twin).ratio() >= 0.8)
        for word, twin in zip(words, others, strict=True)
    )


def _is_huge(value: Any) -> bool:
    """Whether this is an integer that a float64 may not hold."""
    return isinstance(value, (int, np.integer)) and abs(int(value)) >= 2**53


def _field(path: Path, value: Any) -> Field:
    key = key_of(("info", *path))
    if type(value) is int and value >= 2**63:
        return _optional(Field("uint64"))
    field = infer({key: value}, Schema(())).fields[key]
    # An environment may give 0 on one step and 0.5 on the next. Only a huge integer would not survive as a float.
    if not field.shape and (field.dtype.kind == "f" or (field.dtype.kind in "iu" and not _is_huge(int(value)))):
        field = Field("float64")
    return _optional(field)


def _optional(field: Field) -> Field:
    default = np.nan if field.dtype.kind in "fc" else blank(Field(field.dtype))
    return Field(field.dtype, field.shape, default=default)
