"""`Condition`: which samples a `where` and an `exclude` list select."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.client.episodes import episode_ids
from tfstream.client.selection.annotation_table import AnnotationTable
from tfstream.client.selection.compiler import Compiler
from tfstream.client.selection.exact import Members
from tfstream.client.selection.inputs import Compute, Inputs
from tfstream.client.selection.names import FACTS, FINAL_FACTS, NO_EPISODES, Names, Needs
from tfstream.client.selection.syntax import Syntax, nearest
from tfstream.client.selection.terms import Level, Term, joined
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema
from tfstream.store.state import has_steps

_SHOWN_IDS = 5


@dataclass(frozen=True)
class Plan:
    """A condition compiled for one schema."""

    schema: Schema | None
    needs: Needs
    _compute: Compute

    def judge(self, inputs: Inputs) -> Array:
        """A new mask of the selected samples."""
        with np.errstate(all="ignore"):
            mask = self._compute(inputs)
        return mask.copy() if len(mask) == inputs.count else np.full(inputs.count, mask[0])


class Condition:
    """Make one with `parse`. Two are equal if they have the same `where` and `exclude`."""

    def __init__(self, where: str | None, exclude: Array) -> None:
        self.where = where
        self.exclude = exclude  # sorted, and signed as in the journal
        self._syntax = Syntax("True" if where is None else where)
        self._plan = self._compile(None)

    @classmethod
    def parse(cls, where: Any, exclude: Any = ()) -> Condition | None:
        """None if everything is selected. Refuses what is wrong with any stream; `check` refuses the rest."""
        if not isinstance(where, str | None):
            raise BadArgument(f"where is a condition in a string, such as 'version >= 7', got {where!r:.80}")
        ids = episode_ids(exclude)
        return None if where is None and not len(ids) else cls(where, ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Condition, (self.where, self.exclude)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Condition) and self.where == other.where and np.array_equal(self.exclude, other.exclude)
        )

    def __hash__(self) -> int:
        return hash(self.where)

    @property
    def text(self) -> str:
        """The `where` as it was given. With `exclude`, a description of both for messages."""
        if not len(self.exclude):
            return self._syntax.text
        ids = ", ".join([*map(str, self.exclude[:_SHOWN_IDS]), *["..."] * (len(self.exclude) > _SHOWN_IDS)])
        return ("" if self.where is None else f"({self.where}) and ") + f"episode.id not in [{ids}]"

    @property
    def needs_complete(self) -> bool:
        """Whether it names an episode's length, completeness, reward or termination.

        A field can have such a name too. So this and `uses_annotations` may turn false in `check`.
        """
        return self._plan.needs.table

    @property
    def uses_annotations(self) -> bool:
        return bool(self._plan.needs.annotations)

    @property
    def names_fields(self) -> bool:
        """Whether the steps of one episode can get different verdicts."""
        return bool(self._plan.needs.keys)

    def check(self, schema: Schema) -> None:
        """Raises unless it can be judged on samples of this schema."""
        self.plan(schema)

    def plan(self, schema: Schema) -> Plan:
        plan = self._plan
        if plan.schema is not schema:
            plan = self._plan = self._compile(schema)
        return plan

    def _compile(self, schema: Schema | None) -> Plan:
        names = Names(self._syntax, schema)
        tests = [Compiler(self._syntax, names).test]
        if names.needs.facts & FINAL_FACTS:
            tests.append(names.fact("complete"))
        if len(self.exclude):
            if schema is not None and not has_steps(schema):
                raise SchemaError(f"exclude names episodes, but {NO_EPISODES}")
            names.needs.facts.add("id")
            excluded = Members(self.exclude.tolist())
            tests.append(Term(Level.EPISODE, lambda inputs: ~excluded.holds(inputs.episodes.ids), is_bool=True))
        return Plan(schema, names.needs, joined(operator.and_, tests).at(Level.SAMPLE))

    def explain(self, judged: str, annotations: AnnotationTable, complete: int | None) -> str:
        """A sentence for when it has selected nothing of `judged`, among which are `complete` complete episodes."""
        text = " ".join(self.text[:1000].split())
        sentence = f"the condition `{text:.200}{'...' * (len(text) > 200)}` selects none of {judged}"
        known = annotations.names()
        for name in sorted(self._plan.needs.annotations.difference(known))[:3]:
            sentence += f"; {self._unset(name, known)[0]}"
        if self.needs_complete and complete == 0:
            sentence += "; no episode is complete, from step 0 to one with is_last"
        return sentence

    def warn_of_misspellings(self, annotations: AnnotationTable) -> None:
        """Under `not` or `!=`, an annotation that no episode has selects everything. Each name is logged once."""
        for name in self._plan.needs.annotations:
            if annotations.spelling_checked.get(name, -1) < annotations.count:
                known = annotations.names()
                clause, suspect = ("", False) if name in known else self._unset(name, known)
                if suspect:
                    log.warning("tfstream: where: %s", clause)
                annotations.spelling_checked[name] = math.inf if suspect or not clause else annotations.count

    def _unset(self, name: str, known: list[str]) -> tuple[str, bool]:
        """A clause about an annotation that no episode has, and whether it resembles another name."""
        near = nearest(name, [*known, *sorted(FACTS)])
        meant = near and f"episode.{near}"
        if self._plan.schema is not None and f"episode_metadata/{name}" in self._plan.schema.fields:
            meant = f"episode_metadata.{name}"
        hint = f" (did you mean {meant}?)" if meant else ""
        return f"no episode has the annotation {name:.80}{hint}", bool(meant)
