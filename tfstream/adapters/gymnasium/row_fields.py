"""The fields of a Gymnasium recorder's rows: those of its spaces, its own, the extras and the infos."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfstream.adapters.gymnasium.info_fields import InfoFields, InfoValues, blank
from tfstream.adapters.gymnasium.spaces import IMMUTABLE, batch_copier, copier, fields_of_spaces, snapshot
from tfstream.client.producer.producer import Producer, declare_fields
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema import tree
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
        of_spaces: dict[str, Any] | None = None,  # a copy's: finding them may have taken a call to the daemon
    ) -> None:
        if not isinstance(producer, Producer):
            raise BadArgument(f"producer must be a tfstream.Producer, got {producer!r:.80}")
        if not isinstance(unrolls, bool | np.bool_):
            raise BadArgument(f"unrolls is True or False, got {unrolls!r:.80}. Their length is the reader's window=")
        unroll_fields = _UNROLL_FIELDS if unrolls else {}
        self._of_spaces = of_spaces or fields_of_spaces(observations, actions, lambda: _known_fields(producer))
        self._implied = Schema.of({**self._of_spaces, **_EPISODE_FIELDS, **unroll_fields})
        self._reserved = _RESERVED_NAMES.union(unroll_fields)
        self._spaces = observations, actions
        self._extras: set[str] = set()
        self._blanks: dict[str, Any] | None = None
        self.producer = producer
        self.infos = InfoFields(info_keys)
        self.unrolls = bool(unrolls)
        self.carry = _carried_names(carry, self._reserved)
        self.copy_observation = copier(observations, "observation")
        self.copy_action = copier(actions, "action")
        self.copy_observations = batch_copier(observations, "observation")  # of a vector environment
        self.copy_actions = batch_copier(actions, "action")
        self.scalar_reward = True
        self.declared = False
        self.sent = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFields, (*self._spaces, self.producer, self.infos.keys, self.unrolls, self.carry, self._of_spaces)

    def add_extras(self, row: dict[str, Any], extras: Mapping[str, Any]) -> None:
        """Copies `extras` into `row`."""
        for name, value in extras.items():
            if name not in self._extras:
                if name in self._reserved:
                    raise SchemaError(f"{name}: the recorder writes this itself. Give the extra another name")
                self._extras.add(name)
                self._blanks = None
            row[name] = value if type(value) in IMMUTABLE else snapshot(value)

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
            schema = _known_fields(self.producer)
            names = {"action", "reward", *self._extras}
            self._blanks = tree.build((path, blank(field)) for path, field in schema.items() if path[0] in names)
        return self._blanks


def _known_fields(producer: Producer) -> Schema:
    return declare_fields(producer, lambda known: Schema(()))


def _carried_names(carry: Any, reserved: frozenset[str]) -> list[str]:
    names = list(carry) if isinstance(carry, Iterable) and not isinstance(carry, str) else [carry]
    for name in names:
        if not isinstance(name, str) or name in reserved:
            raise BadArgument(f"carry must name extras of your own, as in ['version'], got {name!r:.80}")
    return names
