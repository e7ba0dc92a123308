"""The fields that Gymnasium's spaces imply, and copies of their values as plain dicts, tuples and arrays.

A Sequence becomes the fields of its items, each with a first axis that varies. In a batch, such a field's column is
*ragged*: an object array with one array for each environment.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfstream.adapters.gymnasium.info_fields import blank
from tfstream.errors import SchemaError
from tfstream.schema import tree
from tfstream.schema.arrays import as_array, objects
from tfstream.schema.field import Field, Shape
from tfstream.schema.schema import Schema

IMMUTABLE = frozenset({int, float, bool, str, np.int64, np.int32, np.float32, np.float64})

Copier = Callable[[Any], Any]


def fields_of_spaces(observations: Any, actions: Any, declared: Callable[[], Schema] | None = None) -> dict[str, Any]:
    """`declared` gives the user's and the stream's fields. It is called only for a space that implies none."""

    def of_declared(space: Any, key: str) -> Any:
        fields = [(path, field) for path, field in (declared().items() if declared else ()) if _lies_in(path, key)]
        if not fields:
            raise SchemaError(
                f"{key}: a {type(space).__name__} space does not say how to store its values. Declare a Field for "
                "them in the producer's schema, or wrap the environment so that it has another space"
            )
        node: Any = tree.build(fields)
        for name in fields[0][0][: key.count("/") + 1]:
            node = node[name]
        return node

    return {
        name: _fields(space, name, (), of_declared)
        for name, space in (("observation", observations), ("action", actions))
    }


def _lies_in(path: tree.Path, key: str) -> bool:
    return f"{tree.key_of(path)}/".startswith(f"{key}/")


def _fields(space: Any, key: str, axes: Shape, of_declared: Callable[[Any, str], Any]) -> Any:
    """`axes` are those of the Sequences that the space lies in."""
    if (members := _members(space)) is not None:
        inner = {name: _fields(member, f"{key}/{name}", axes, of_declared) for name, member in members.items()}
        return inner if isinstance(space, spaces.Dict) else tuple(inner.values())
    if isinstance(space, spaces.Sequence):
        return _fields(space.feature_space, key, (*axes, None), of_declared)
    if _is_text(space):
        return Field(str, axes)
    if _is_array(space):
        return Field(space.dtype, (*axes, *space.shape))
    return of_declared(space, key)


def _members(space: Any) -> dict[Any, Any] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _is_text(space: Any) -> bool:
    """Text, and spaces of an environment's own that say so, as MiniGrid's missions do."""
    return space.dtype is not None and space.dtype.kind == "U"


def _is_array(space: Any) -> bool:
    return space.dtype is not None and space.dtype.kind in "biufc" and space.shape is not None


def copier(space: Any, key: str) -> Copier:
    """A function that copies a value of `space`."""
    if (members := _members(space)) is not None:
        return _branch_copier(space, key, {name: copier(member, f"{key}/{name}") for name, member in members.items()})
    if isinstance(space, spaces.Sequence):
        return _sequence_copier(space, key)
    if not (_is_text(space) or _is_array(space)):
        return snapshot

    def leaf(value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if type(value) in IMMUTABLE:
            return value
        try:
            return as_array(value).copy()
        except SchemaError as error:
            raise SchemaError(f"{key}: {error}") from None

    return leaf


def batch_copier(space: Any, key: str) -> Copier:
    """A function that copies a vector environment's values of `space` into columns."""
    if (members := _members(space)) is not None:
        inner = {name: batch_copier(member, f"{key}/{name}") for name, member in members.items()}
        return _branch_copier(space, key, inner)
    one = copier(space, key)
    if _is_text(space) or _is_array(space):
        return one
    # Gymnasium batches the values of any other space as a tuple.
    return lambda values: map_leaves(_ragged_column, *map(one, values))


def _ragged_column(*values: Any) -> Any:
    return objects(map(as_array, values)) if np.ndim(values[0]) else as_array(values)


def is_ragged(column: Any) -> bool:
    return type(column) is np.ndarray and column.dtype == object and isinstance(next(column.flat, None), np.ndarray)


def _branch_copier(space: Any, key: str, inner: dict[Any, Copier]) -> Copier:
    named = isinstance(space, spaces.Dict)

    def branch(value: Any) -> Any:
        try:
            parts = [value[name] for name in inner] if len(value) == len(inner) else None
        except (LookupError, TypeError):
            parts = None
        if parts is None:
            raise SchemaError(f"{key}: its space has the members {list(inner)!r:.200}, got {value!r:.200}")
        copies = [copy(part) for copy, part in zip(inner.values(), parts, strict=True)]
        return dict(zip(inner, copies, strict=True)) if named else tuple(copies)

    return branch


def _sequence_copier(space: Any, key: str) -> Copier:
    if space.stack:  # its values are batches of items already
        return batch_copier(space.feature_space, key)
    item = copier(space.feature_space, key)
    empty = map_leaves(blank, _fields(space, key, (), lambda *_: Field("int64", (None,))))

    def sequence(value: Any) -> Any:
        if not isinstance(value, tuple | list | np.ndarray):
            raise SchemaError(f"{key}: its space is a Sequence, got {value!r:.200}")
        items = list(map(item, value))
        try:
            return map_leaves(lambda *values: as_array(values), *items) if items else empty
        except SchemaError as error:
            raise SchemaError(f"{key}: the items of a Sequence must have one shape: {error}") from None

    return sequence


def snapshot(value: Any) -> Any:
    """A copy that later writes to `value` do not reach. What cannot be stored is left for the producer to refuse."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, Mapping):
        return {name: snapshot(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [snapshot(inner) for inner in value]
    if isinstance(value, tuple):
        return tuple(map(snapshot, value))
    if isinstance(value, np.generic) or not hasattr(value, "__array__"):
        return value
    try:
        return as_array(value).copy()
    except SchemaError:
        return value


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """`function` of the leaves of trees that are nested alike."""
    if type(first) is np.ndarray:
        return function(first, *others)
    if type(first) is dict or isinstance(first, Mapping):
        # A plain loop that does not recurse for arrays, since `RecordVector` comes here on most steps.
        mapped = {}
        for key, inner in first.items():
            parts = (inner, *map(operator.itemgetter(key), others)) if others else (inner,)
            mapped[key] = function(*parts) if type(inner) is np.ndarray else map_leaves(function, *parts)
        return mapped
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *inner) for inner in zip(first, *others, strict=True))
    return function(first, *others)


def same_values(one: Any, other: Any) -> bool:
    """Whether two trees that are nested alike have equal leaves. NaN equals NaN."""
    equal = []

    def compare(left: Any, right: Any) -> None:
        if is_ragged(left):
            equal.append(all(map(same_values, left, right)))
            return
        left = as_array(left)
        right = as_array(right)
        if left.dtype.kind == right.dtype.kind == "f":  # a final observation has not been cast to its space's dtype
            equal.append(np.array_equal(left.astype(right.dtype), right, equal_nan=True))
        else:
            equal.append(np.array_equal(left, right))

    map_leaves(compare, one, other)
    return all(equal)
