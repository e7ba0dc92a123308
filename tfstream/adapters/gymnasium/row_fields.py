"""The fields of a Gymnasium recorder's rows, and copies of the values that go into them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfstream.adapters.gymnasium.info_fields import InfoFields, InfoValues, blank
from tfstream.client.producer.producer import Producer, declare_fields
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema import tree
from tfstream.schema.arrays import as_array
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema

_EPISODE_FIELDS = {
    "reward": Field("float64"),
    "episode_id": Field("int64"),
    "step": Field("int64"),
    "is_first": Field("bool"),
    "is_last": Field("bool"),
    "is_terminal": Field("bool"),
}
_UNROLL_FIELDS = {"env_id": Field("int64"), "env_step": Field("int64")}
_RESERVED_NAMES = frozenset({"observation", "action", "info", "has_info", *_EPISODE_FIELDS})
_IMMUTABLE = frozenset({int, float, bool, str, np.int64, np.int32, np.float32, np.float64})


class RowFields:
    """One recorder's fields in one producer. A copy starts afresh: it has not declared its fields or sent a row."""

    def __init__(
        self,
        observations: Any,
        actions: Any,
        producer: Producer,
        info_keys: Iterable[str] = (),
        unrolls: bool = False,
        carry: Iterable[str] = (),
    ) -> None:
        if not isinstance(producer, Producer):
            raise BadArgument(f"producer must be a tfstream.Producer, got {producer!r:.80}")
        if not isinstance(unrolls, bool | np.bool_):
            raise BadArgument(f"unrolls is True or False, got {unrolls!r:.80}. Their length is the reader's window=")
        unroll_fields = _UNROLL_FIELDS if unrolls else {}
        self._implied = Schema.of({**fields_of_spaces(observations, actions), **_EPISODE_FIELDS, **unroll_fields})
        self._reserved = _RESERVED_NAMES.union(unroll_fields)
        self._spaces = observations, actions
        self._extras: set[str] = set()
        self._blanks: dict[str, Any] | None = None
        self.producer = producer
        self.infos = InfoFields(info_keys)
        self.unrolls = bool(unrolls)
        self.carry = _carried_names(carry, self._reserved)
        self.copy_observation = _copier(observations, "observation")
        self.copy_action = _copier(actions, "action")
        self.scalar_reward = True
        self.declared = False
        self.sent = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFields, (*self._spaces, self.producer, self.infos.keys, self.unrolls, self.carry)

    def add_extras(self, row: dict[str, Any], extras: Mapping[str, Any]) -> None:
        """Copies `extras` into `row`."""
        for name, value in extras.items():
            if name not in self._extras:
                if name in self._reserved:
                    raise SchemaError(f"{name}: the recorder writes this itself. Give the extra another name")
                self._extras.add(name)
                self._blanks = None
            row[name] = value if type(value) in _IMMUTABLE else _snapshot(value)

    def carried(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The extras in `row` that a final row repeats."""
        try:
            return {name: row[name] for name in self.carry}
        except KeyError as error:
            extras = ", ".join(str(name) for name in row if name not in self._reserved) or "none"
            raise BadArgument(
                f"carry names {error}, which is not among this step's extras: {extras:.400}. Give it in "
                "step(..., extras=), or correct the name"
            ) from None

    def declare(self, seen: Iterable[InfoValues]) -> None:
        """Adds the fields that the producer and its stream lack. The `seen` infos give the types of the info fields."""

        def lacking(known: Schema) -> Schema:
            wanted = self._implied.items() + (self.infos.lacking(known, seen) if self.infos.keys else [])
            return Schema((path, field) for path, field in wanted if tree.key_of(path) not in known.fields)

        schema = declare_fields(self.producer, lacking)
        self.infos.use_schema(schema)
        self.scalar_reward = "reward" in schema.fields and not schema.fields["reward"].shape
        self.declared = True

    def explained(self, error: SchemaError) -> SchemaError:
        """The error of a refused row, in terms of `unrolls` if the recorder and its stream disagree about that."""
        if self.sent or "env_step" in self._extras or "env_step" not in str(error):
            return error
        recorded, cure = ("without", "Leave it out") if self.unrolls else ("with", "Pass it")
        return SchemaError(f"the stream was recorded {recorded} unrolls=True. {cure}, or use a new stream ({error})")

    def blanks(self) -> dict[str, Any]:
        """The action, reward and extras of a final row. Their fields are known only after a row was sent."""
        if self._blanks is None:
            schema = declare_fields(self.producer, lambda known: Schema(()))
            names = {"action", "reward", *self._extras}
            self._blanks = tree.build((path, blank(field)) for path, field in schema.items() if path[0] in names)
        return self._blanks


def _carried_names(carry: Any, reserved: frozenset[str]) -> list[str]:
    names = list(carry) if isinstance(carry, Iterable) and not isinstance(carry, str) else [carry]
    for name in names:
        if not isinstance(name, str) or name in reserved:
            raise BadArgument(f"carry must name extras of your own, as in ['version'], got {name!r:.80}")
    return names


def _snapshot(value: Any) -> Any:
    """A copy that later writes to `value` do not reach. What cannot be stored is left for the producer to refuse."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, Mapping):
        return {name: _snapshot(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_snapshot(inner) for inner in value]
    if isinstance(value, tuple):
        return tuple(map(_snapshot, value))
    if isinstance(value, np.generic) or not hasattr(value, "__array__"):
        return value
    try:
        return as_array(value).copy()
    except SchemaError:
        return value


def fields_of_spaces(observations: Any, actions: Any) -> dict[str, Any]:
    return {"observation": _space_fields(observations, "observation"), "action": _space_fields(actions, "action")}


def _space_fields(space: Any, key: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _space_fields(inner, f"{key}/{name}") for name, inner in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_space_fields(inner, f"{key}/{index}") for index, inner in enumerate(space.spaces))
    if isinstance(space, spaces.Text):
        return Field(str)
    if isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        return Field(space.dtype, space.shape or ())
    raise SchemaError(
        f"{key}: a {type(space).__name__} space cannot be recorded. Wrap the environment so that it has only "
        "Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple spaces"
    )


def _copier(space: Any, key: str) -> Callable[[Any], Any]:
    """A function that copies a value of `space`, or a batch of them, into plain dicts, tuples and arrays."""
    if not isinstance(space, (spaces.Dict, spaces.Tuple)):

        def leaf(value: Any) -> Any:
            if type(value) is np.ndarray and not value.dtype.hasobject:
                return value.copy()
            if type(value) in _IMMUTABLE:
                return value
            try:
                return as_array(value).copy()
            except SchemaError as error:
                raise SchemaError(f"{key}: {error}") from None

        return leaf
    named = isinstance(space, spaces.Dict)
    members: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    inner = {name: _copier(member, f"{key}/{name}") for name, member in members}

    def branch(value: Any) -> Any:
        try:
            parts = [value[name] for name in inner] if len(value) == len(inner) else None
        except (LookupError, TypeError):
            parts = None
        if parts is None:
            raise SchemaError(f"{key}: its space has the members {list(inner)!r:.200}, got {value!r:.200}")
        copies = [copier(part) for copier, part in zip(inner.values(), parts, strict=True)]
        return dict(zip(inner, copies, strict=True)) if named else tuple(copies)

    return branch


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """`function` of the leaves of trees that are nested alike."""
    if type(first) is np.ndarray:
        return function(first, *others)
    if isinstance(first, Mapping):
        return {key: map_leaves(function, inner, *[other[key] for other in others]) for key, inner in first.items()}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *inner) for inner in zip(first, *others, strict=True))
    return function(first, *others)


def same_values(one: Any, other: Any) -> bool:
    """Whether two trees that are nested alike have equal leaves. NaN equals NaN."""
    equal = []

    def compare(left: Any, right: Any) -> None:
        left = as_array(left)
        right = as_array(right)
        if left.dtype.kind == right.dtype.kind == "f":  # a final observation has not been cast to its space's dtype
            equal.append(np.array_equal(left.astype(right.dtype), right, equal_nan=True))
        else:
            equal.append(np.array_equal(left, right))

    map_leaves(compare, one, other)
    return all(equal)
