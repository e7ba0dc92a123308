"""What the names in a condition stand for: fields first, then the facts and annotations of episodes."""

from __future__ import annotations

import ast
import dataclasses
import functools
import keyword
import math
import unicodedata

import numpy as np

from tfstream.client.selection import exact
from tfstream.client.selection.episode_table import FACT_FIELDS, has_fact
from tfstream.client.selection.inputs import Inputs
from tfstream.client.selection.syntax import ConditionError, Syntax, nearest
from tfstream.client.selection.terms import Level, Term, constant
from tfstream.schema.batch import Array
from tfstream.schema.field import is_text
from tfstream.schema.schema import Schema
from tfstream.store.format import annotation
from tfstream.store.state import has_steps

FINAL_FACTS = frozenset({"length", "terminated", "total_reward"})  # not known until an episode is complete
FACTS = FINAL_FACTS | {"id", "hash", "complete"}
NO_EPISODES = "the stream has no episodes: that takes the integer scalars episode_id and step in every sample"

_FOREIGN_WORDS = {"true": "True", "false": "False", "none": "None", "null": "None"}


@dataclasses.dataclass
class Needs:
    """What a condition reads."""

    keys: set[str] = dataclasses.field(default_factory=set)
    facts: set[str] = dataclasses.field(default_factory=set)
    annotations: set[str] = dataclasses.field(default_factory=set)

    @property
    def episodes(self) -> bool:
        return bool(self.facts or self.annotations)

    @property
    def table(self) -> bool:
        """Whether it takes more than an episode's id to judge it."""
        return not self.facts <= {"id", "hash"}


class Names:
    """Gives the term for each name, and notes it in `needs`. With no schema, any name may be a field of any type."""

    def __init__(self, syntax: Syntax, schema: Schema | None) -> None:
        self.needs = Needs()
        self._error = syntax.error
        self._schema = schema
        self._fields = schema.fields if schema else {}

    def term(self, node: ast.expr, path: list[str]) -> Term:
        key = "/".join(path)
        if key not in self._fields:
            key = self._by_dotted_name.get(".".join(path), key)
        if key not in self._fields and len(path) == 2 and path[0] == "episode":
            return self._of_episode(node, path[1])
        if key == "inf" and key not in self._fields and self._schema is not None:
            return constant(math.inf)
        return self.field(node, key)

    def field(self, node: ast.expr, key: str) -> Term:
        def column(inputs: Inputs) -> Array:
            return exact.native(inputs.columns[key])

        term = Term(Level.SAMPLE, column, is_name=True)
        if self._schema is None:
            return dataclasses.replace(term, text=column, is_bool=True)
        if (field := self._fields.get(key)) is None:
            raise self._unknown(node, key)
        if field.shape:
            raise self._not_scalar(node, key)
        if field.dtype.kind in "cmM":
            raise self._error(node, f"{key:.200} is {field.dtype}. A condition takes real numbers, bools and strings")
        self.needs.keys.add(key)
        if is_text(field):
            return dataclasses.replace(term, number=None, text=column, is_bytes=field.dtype.kind == "S")
        if field.labels is None:
            return dataclasses.replace(term, dtype=field.dtype, is_bool=field.dtype == bool)
        names = np.array([*field.labels, None], object)  # -1 marks a sample with no label
        labels = {name: index for index, name in enumerate(field.labels)}
        return dataclasses.replace(term, text=lambda inputs: names[column(inputs)], labels=labels)

    def fact(self, name: str) -> Term:
        self.needs.facts.add(name)
        is_bool = name in ("complete", "terminated")
        return Term(Level.EPISODE, lambda inputs: inputs.episodes.fact(name), is_bool=is_bool, is_name=True)

    def _of_episode(self, node: ast.expr, name: str) -> Term:
        if self._schema is not None and not has_steps(self._schema):
            raise self._error(node, NO_EPISODES)
        if self._schema is not None and name in FACT_FIELDS and not has_fact(self._schema, name):
            raise self._error(node, f"this needs a field {FACT_FIELDS[name]} that is one number or bool in each sample")
        if name in FACTS:
            return self.fact(name)
        if self._schema is not None and name in annotation.FACTS:
            raise self._error(node, f"a condition cannot use this. An episode's facts are {', '.join(sorted(FACTS))}")
        self.needs.annotations.add(name)
        return Term(
            Level.EPISODE,
            lambda inputs: inputs.episodes.annotations.numbers(name, inputs.episodes.ids),
            lambda inputs: inputs.episodes.annotations.texts(name, inputs.episodes.ids),
            lambda inputs: inputs.episodes.annotations.unset(name, inputs.episodes.ids),
        )

    @functools.cached_property
    def _by_dotted_name(self) -> dict[str, str]:
        """A key may have dots of its own. Python's parser normalizes the names in a condition."""
        return {unicodedata.normalize("NFKC", key.replace("/", ".")): key for key in self._fields}

    def _not_scalar(self, node: ast.expr, key: str) -> ConditionError:
        shape = self._fields[key].shape
        return self._error(node, f"{key:.200} has the shape {shape}, and a condition can use only scalar fields")

    def _unknown(self, node: ast.expr, key: str) -> ConditionError:
        if (parent := key.rpartition("/")[0]) in self._fields and self._fields[parent].shape:
            return self._not_scalar(node, parent)
        if inside := [other for other in self._fields if other.startswith(f"{key}/")]:
            return self._error(node, f"{key:.200} is a group, not a scalar field. Name one, as in {_spelt(inside[0])}")
        scalars = [other for other, field in self._fields.items() if not field.shape]
        facts = [f"episode/{fact}" for fact in sorted(FACTS)] if self._schema and has_steps(self._schema) else []
        if key.lower() in _FOREIGN_WORDS:
            hint = f"Did you mean {_FOREIGN_WORDS[key.lower()]}?"
        elif near := nearest(key, [*self._fields, *facts]):
            hint = f"Did you mean {_spelt(near)}?"
        else:
            hint = f"A string needs quotes. The scalar fields are {', '.join(map(_spelt, scalars)) or 'none':.400}"
        if facts and "/" not in key and key not in FACTS and key.lower() not in _FOREIGN_WORDS:
            hint += f"{'.' * (not hint.endswith('?'))} An annotation is written episode.{key:.200}"
        return self._error(node, f"there is no field {key:.200}. {hint}")


def path_of(node: ast.expr) -> list[str] | None:
    """The parts of a name such as `a.b`, `a[0]` or `a["b"]`. None if `node` is not a name."""
    parts = []
    while not isinstance(node, ast.Name):
        match node:
            case ast.Attribute(value=parent, attr=part) | ast.Subscript(parent, ast.Constant(str(part) | int(part))):
                parts.append(str(part) if not isinstance(part, int) or part < 2**64 else "")
                node = parent
            case _:
                return None
    return [node.id, *reversed(parts)]


def _spelt(key: str) -> str:
    """A key as a condition names it."""
    parts = key.replace("/", ".").split(".")
    return ".".join(parts) if all(p.isidentifier() and not keyword.iskeyword(p) for p in parts) else f"field({key!r})"
