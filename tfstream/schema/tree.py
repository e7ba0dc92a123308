"""Nested dicts and tuples, and the flat keys that name their leaves."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError

Path = tuple[str | int, ...]
"""The path to a leaf: a str key for each dict on the way, and an int index for each tuple."""


def key_of(path: Path) -> str:
    return "/".join(map(str, path))


def is_branch(value: Any) -> bool:
    return isinstance(value, (Mapping, tuple))


def leaves(tree: Any, stop: Container[Path] = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with its path. An empty branch counts as a leaf, and so does whatever is at a `stop` path."""
    if not isinstance(tree, Mapping):
        tree = as_sample(tree)
    if not isinstance(tree, Mapping):
        raise SchemaError(f"expected a dict of fields, got {type(tree).__name__}")
    return _walk(tree, (), stop)


def _walk(branch: Any, path: Path, stop: Container[Path]) -> Iterator[tuple[Path, Any]]:
    if len(path) >= limits.NESTING:
        raise SchemaError(f"{key_of(path):.200}: nested deeper than the limit of {limits.NESTING}")
    named = isinstance(branch, Mapping)
    for name, value in branch.items() if named else enumerate(branch):
        if named and not (isinstance(name, str) and name):
            where = f"{key_of(path)}: " if path else ""
            raise SchemaError(f"{where}a key must be a str that is not empty, got {name!r:.80}")
        child = (*path, str.__str__(name) if named else name)
        if child not in stop and is_branch(value := _as_group(value)) and value:
            yield from _walk(value, child, stop)
        else:
            yield child, value


def _as_group(value: Any) -> Any:
    """A dataclass or a structured array as a dict. Anything else stays as it is."""
    if dataclasses.is_dataclass(type(value)) and not (is_branch(value) or hasattr(value, "__array__")):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (np.ndarray, np.void)) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return value


def as_sample(value: Any) -> Any:
    """A whole sample or batch as a dict. At the top level, named tuples and pandas tables count as dicts too."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series)):
        if not value.keys().is_unique:
            raise SchemaError(f"two columns have one name: {list(value.keys())!r:.200}")
        return dict((_with_index(value) if isinstance(value, pandas.DataFrame) else value).items())
    return _as_group(value)


def _with_index(frame: Any) -> Any:
    """A DataFrame with each named level of its index as a column. Integers with no name only number the rows."""
    kept = []
    for number, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(number)
        if name is None:
            if len(level) and level.inferred_type != "integer":
                raise SchemaError(
                    f"the DataFrame's index holds values such as {level[0]!r:.80}, and has no name to store them "
                    "under. Name it with rename_axis('NAME'), or drop it with reset_index(drop=True)"
                )
        elif name not in frame.columns and frame.index.names.count(name) == 1:
            kept.append(name)
        elif name not in frame.columns or not level.to_series().array.equals(frame[name].array):
            raise SchemaError(
                f"{name!r:.80} names both the DataFrame's index and other values. Rename the index with "
                "rename_axis, or drop it with reset_index(drop=True)"
            )
    if kept:
        frame = frame.reset_index(kept)
    # Some versions of pandas slice a float index by label, not by position.
    return frame if frame.index.dtype.kind in "iu" else frame.reset_index(drop=True)


class _Branch(dict[Any, Any]):
    """A dict or a tuple under construction."""


def build(items: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """The tree that has these leaves."""
    root = _Branch()
    for path, value in items:
        node = root
        for name in path[:-1]:
            node = node.setdefault(name, _Branch())
            if type(node) is not _Branch:
                raise SchemaError(f"{key_of(path)}: lies inside another field")
        if path[-1] in node:
            raise SchemaError(f"{key_of(path)}: is both a field and a group of fields")
        node[path[-1]] = value
    return {name: _finish(value) for name, value in root.items()}


def _finish(node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    if all(isinstance(name, str) for name in node):
        return {name: _finish(value) for name, value in node.items()}
    if not all(isinstance(name, int) for name in node):
        raise SchemaError(f"one group is both a dict and a tuple: it has the keys {list(node)!r:.200}")
    # A selection of fields may leave out some of a tuple's items. They become None.
    return tuple(_finish(node.get(index)) for index in range(max(node) + 1))
