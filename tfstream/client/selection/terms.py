"""A compiled part of a condition, and how parts are put together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from tfstream.client.selection import exact
from tfstream.client.selection.inputs import Compute, Inputs
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import DType


class Level(IntEnum):
    """What a term has one value for."""

    CONSTANT = 0
    EPISODE = 1
    SAMPLE = 2


@dataclass(frozen=True)
class Term:
    """It can be computed as numbers, as strings, or as either: an annotation, or a field with labels."""

    level: Level
    number: Compute | None
    text: Compute | None = None
    unset: Compute | None = None  # for an annotation: where it is None
    value: Any = None  # of a constant
    is_bool: bool = False
    is_bytes: bool = False
    is_name: bool = False  # of a field or a fact, with nothing computed from it
    dtype: DType | None = None  # of a field, to which the floats that it is compared with are rounded
    labels: Mapping[str, int] | None = None

    def as_number(self) -> Term:
        return replace(self, text=None)

    def as_text(self) -> Term:
        return replace(self, number=None)

    def at(self, level: Level) -> Compute:
        """Its function, for use in a term of this level."""
        compute = self.number or self.text
        assert compute is not None
        if self.level is Level.EPISODE and level is Level.SAMPLE:
            return lambda inputs: inputs.spread(compute)
        return compute


def constant(value: Any) -> Term:
    column = exact.constant(value)
    if isinstance(value, str | bytes):
        return Term(Level.CONSTANT, None, lambda _: column, value=value, is_bytes=isinstance(value, bytes))
    if isinstance(value, bool):
        column = column.astype(bool)
    return Term(Level.CONSTANT, lambda _: column, value=value, is_bool=isinstance(value, bool))


def combine(function: Callable[..., Array], *terms: Term, is_bool: bool = True) -> Term:
    """The term that applies `function` to the columns of these terms."""
    level = max(term.level for term in terms)
    parts = [term.at(level) for term in terms]

    def compute(inputs: Inputs) -> Array:
        return function(*[part(inputs) for part in parts])

    return constant(compute(Inputs(1, {})).item()) if level is Level.CONSTANT else Term(level, compute, is_bool=is_bool)


def joined(op: exact.Operator, tests: list[Term]) -> Term:
    """The tests joined by `op`. Those of episodes are joined first, so that they are spread only once."""
    coarse = [test for test in tests if test.level < Level.SAMPLE]
    if 1 < len(coarse) < len(tests):
        tests = [joined(op, coarse), *(test for test in tests if test.level is Level.SAMPLE)]
    if len(tests) == 1:
        return tests[0]
    level = max(test.level for test in tests)
    if level is Level.CONSTANT:
        return constant(functools.reduce(op, [test.value for test in tests]))
    parts = [test.at(level) for test in tests]
    return Term(level, lambda inputs: functools.reduce(op, (part(inputs) for part in parts)), is_bool=True)
