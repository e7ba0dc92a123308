"""Annotations as fields of RLDS's `episode_metadata`, where every episode has every field, each of one type.

An episode that lacks a value holds a filler, and `has_NAME` tells the two apart, as in the Open X datasets. Values
that no one type holds exactly become JSON text. So nothing is rounded, and nothing is made up.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tfstream.client.waiting import log
from tfstream.schema.field import Field
from tfstream.store.format.annotation import Value


class _Column(NamedTuple):
    name: str  # of the annotation
    field: Field
    convert: Callable[[Any], Any]
    filler: Any


class AnnotationFields:
    """The fields for the annotations of `episodes`, which are all those of a dataset. They avoid the `taken` keys."""

    def __init__(self, episodes: Collection[Mapping[str, Value]], taken: Collection[str]) -> None:
        by_name: dict[str, list[Value]] = {}
        for values in episodes:
            for name, value in values.items():
                by_name.setdefault(name, []).append(value)
        self._columns: dict[str, _Column] = {}
        used = {*taken, *by_name}
        for name, found in sorted(by_name.items()):
            key = _free(name, used) if name in taken else name
            self._columns[key] = _column(name, found)
            if len(found) < len(episodes):
                flag = Field("bool", doc=f"Whether the episode has the annotation {name}")
                self._columns[_free(f"has_{name}", used)] = _Column(name, flag, lambda _: True, False)
        self.fields = {key: column.field for key, column in self._columns.items()}

    def sample(self, values: Mapping[str, Value]) -> dict[str, Any]:
        """One episode's value for each field."""
        return {key: c.convert(values[c.name]) if c.name in values else c.filler for key, c in self._columns.items()}


def _column(name: str, values: list[Any]) -> _Column:
    kinds = set(map(type, values))
    doc = f"The annotation {name}"
    if kinds == {str}:
        return _Column(name, Field(str, doc=doc), str, "")
    if kinds == {bool}:
        return _Column(name, Field("bool", doc=doc), bool, False)
    if kinds <= {bool, int} and (max(values) < 2**63 or min(values) >= 0):
        return _Column(name, Field("int64" if max(values) < 2**63 else "uint64", doc=doc), int, 0)
    if float in kinds and str not in kinds and all(isinstance(v, float) or float(v) == v for v in values):
        return _Column(name, Field("float64", doc=doc), float, math.nan)
    log.warning("tfstream: no one type holds all values of the annotation %s, so each is exported as JSON text", name)
    return _Column(name, Field(str, doc=f"{doc}, as JSON"), json.dumps, "null")


def _free(wanted: str, used: set[str]) -> str:
    """`wanted`, with as many underscores after it as make it a new key. Adds that to `used`."""
    key = wanted
    while key in used:
        key += "_"
    if key != wanted:
        log.warning("tfstream: episode_metadata has another %s, so the one for annotations is named %s", wanted, key)
    used.add(key)
    return key
