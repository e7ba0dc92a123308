"""Checks a condition's syntax tree against a schema, and turns it into a function from `Inputs` to a mask.

A part that names only episodes is computed once for each episode, and then spread over the samples.
An unset annotation is NaN as a number and None as a string, so that it is neither equal to nor less than anything.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.selection import exact
from tfstream.client.selection.names import Names, path_of
from tfstream.client.selection.syntax import Syntax, nearest
from tfstream.client.selection.terms import Level, Term, combine, constant, joined
from tfstream.schema.batch import Array

_MOST_TERMS = 2048  # each is a pass over the samples. The items of a list do not count
_LITERAL_BITS = 256

_COMPARISONS: dict[type, exact.Operator] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ARITHMETIC: dict[type, exact.Operator] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_LISTS = (ast.List, ast.Tuple, ast.Set)
_NO_BITS = "&, | and ~ work only on whole comparisons in brackets, and on bools. Write `and`, `or` and `not`"
_NO_NONE = "nothing compares with None. Write `is None` or `is not None`"


class Compiler:
    """`test` is the whole condition."""

    def __init__(self, syntax: Syntax, names: Names) -> None:
        self._names = names
        self._error = syntax.error
        self._depth = 0
        self._terms = 0
        with np.errstate(all="ignore"):
            self.test = self._test(syntax.tree)

    def _descend(self, node: ast.expr, compile_node: Callable[[ast.expr], Term]) -> Term:
        self._terms += 1
        if self._depth >= limits.CONDITION_DEPTH:
            raise self._error(node, f"it is nested deeper than the limit of {limits.CONDITION_DEPTH}")
        if self._terms > _MOST_TERMS:
            raise self._error(node, f"it has over {_MOST_TERMS} terms. To allow many values, use `in [...]`")
        self._depth += 1
        term = compile_node(node)
        self._depth -= 1
        return term

    def _test(self, node: ast.expr, bitwise: bool = False) -> Term:
        """`node` as true or false. `bitwise` is for an operand of &, | or ~, where a number would mean its bits."""
        if _is_logic(node):
            return self._descend(node, self._logic)
        term = self._value(node)
        if term.is_bool:
            return term
        if bitwise and not (term.number and term.text and term.labels is None):  # else its type is not known
            raise self._error(node, _NO_BITS)
        if term.level is Level.CONSTANT:
            raise self._error(node, "a value alone is not a condition. Compare a field with it, or use `in [...]`")
        tests = [combine(exact.truth, term.as_number())] if term.number else []
        if term.text and term.labels is None:
            tests.append(combine(lambda texts: texts.astype(bool), term.as_text()))
        return joined(operator.or_, tests)

    def _logic(self, node: ast.expr) -> Term:
        if isinstance(node, ast.BoolOp):
            op = operator.and_ if isinstance(node.op, ast.And) else operator.or_
            return joined(op, [self._test(value) for value in node.values])
        if isinstance(node, ast.BinOp):
            op = operator.and_ if isinstance(node.op, ast.BitAnd) else operator.or_
            return joined(op, [self._test(node.left, True), self._test(node.right, True)])
        assert isinstance(node, ast.UnaryOp)
        return _negated(self._test(node.operand, isinstance(node.op, ast.Invert)))

    def _value(self, node: ast.expr) -> Term:
        return self._descend(node, self._term)

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant():
                return constant(self._literal(node))
            case ast.Compare():
                return self._chain(node)
            case ast.BoolOp():
                return self._logic_as_value(node)
            case ast.UnaryOp(op=ast.Not()):
                return self._logic(node)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return self._signed(operator.neg if isinstance(node.op, ast.USub) else operator.pos, node.operand)
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                return self._arithmetic(node)
            case ast.BinOp(op=ast.BitXor()):
                raise self._error(node, "there is no ^. Write ** for a power, or != between two bools")
            case ast.Call(func=ast.Name("abs"), args=[operand], keywords=[]):
                return self._signed(operator.abs, operand)
            case ast.Call(func=ast.Name("field"), args=[ast.Constant(str(key))], keywords=[]):
                return self._names.field(node, key)
            case ast.Call(func=ast.Attribute(value=ast.Name("np"))):
                raise self._error(node, "write plain numbers. To put an array into a condition, use its .tolist()")
            case ast.Call():
                raise self._error(node, 'the only calls are abs(x) and field("key"). Use operators, `in` or `is None`')
            case ast.List() | ast.Tuple() | ast.Set():
                raise self._error(node, "a list can only follow `in` or `not in`")
        if path := path_of(node):
            return self._names.term(node, path)
        if _is_logic(node):
            raise self._error(node, _NO_BITS)
        raise self._error(node, "a condition has only names, literals, comparisons, arithmetic, `and`, `or` and `not`")

    def _logic_as_value(self, node: ast.BoolOp) -> Term:
        """Python's `a or b` gives one of its operands, which is a bool only if they all are."""
        terms = [self._value(part) for part in node.values]
        if not all(term.is_bool for term in terms):
            raise self._error(node, "`and` and `or` join comparisons, not values. To allow several, use `in [...]`")
        return joined(operator.and_ if isinstance(node.op, ast.And) else operator.or_, terms)

    def _literal(self, node: ast.Constant) -> Any:
        if node.value is None:
            raise self._error(node, _NO_NONE)
        if not isinstance(node.value, int | float | str | bytes):
            raise self._error(node, "a literal is a real number, a bool or a string")
        return self._bounded(node, node.value)

    def _bounded(self, node: ast.expr, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _LITERAL_BITS:
            raise self._error(node, f"this integer has over {_LITERAL_BITS} bits")
        return value

    def _number(self, node: ast.expr) -> Term:
        term = self._value(node)
        if term.number is None:
            raise self._error(node, "this is a string, and arithmetic needs numbers")
        return term.as_number()

    def _signed(self, op: Callable[[Any], Any], operand: ast.expr) -> Term:
        term = self._number(operand)
        return replace(combine(functools.partial(exact.signed, op), term, is_bool=False), dtype=term.dtype)

    def _arithmetic(self, node: ast.BinOp) -> Term:
        op = _ARITHMETIC[type(node.op)]
        left = self._number(node.left)
        right = self._number(node.right)
        if right.value == 0 and op in (operator.truediv, operator.floordiv, operator.mod):
            raise self._error(node.right, "this divides by zero")
        if op is operator.pow and isinstance(left.value, int) and isinstance(right.value, int) and right.value >= 0:
            if right.value * math.log2(abs(left.value) or 1) > _LITERAL_BITS:
                raise self._error(node, f"this integer has over {_LITERAL_BITS} bits")
            return constant(left.value**right.value)
        term = combine(functools.partial(exact.calculate, op), left, right, is_bool=False)
        self._bounded(node, term.value)
        return term

    def _chain(self, node: ast.Compare) -> Term:
        operands = [node.left, *node.comparators]
        for operand in operands:  # first, since a & among comparisons also garbles the rest
            if _is_logic(operand) and not isinstance(getattr(operand, "op", None), ast.boolop | ast.Not):
                raise self._error(operand, _NO_BITS)
        value = functools.cache(self._value)  # an operand between two operators is compiled once
        tests = []
        for op, (left, right) in zip(node.ops, itertools.pairwise(operands), strict=True):
            if isinstance(op, ast.Is | ast.IsNot):
                test = self._is_none(value(left), right)
            elif isinstance(op, ast.In | ast.NotIn) and isinstance(right, _LISTS):
                test = self._in_list(value(left), right.elts)
            elif isinstance(op, ast.In | ast.NotIn):
                test = self._in_text(value(left), value(right), right)
            else:
                test = self._comparison(_COMPARISONS[type(op)], value(left), value(right), left, right)
            tests.append(_negated(test) if isinstance(op, ast.NotEq | ast.IsNot | ast.NotIn) else test)
        return joined(operator.and_, tests)

    def _is_none(self, term: Term, right: ast.expr) -> Term:
        if not (isinstance(right, ast.Constant) and right.value is None):
            raise self._error(right, "only None can follow `is`. Write == to compare")
        if term.unset is not None:
            return Term(term.level, term.unset, is_bool=True)
        if term.level is not Level.CONSTANT and not term.is_name:
            raise self._error(right, "only an annotation can be None, not what is computed from it")
        return constant(False)

    def _comparison(self, op: exact.Operator, left: Term, right: Term, *nodes: ast.expr) -> Term:
        if right.level is Level.CONSTANT:
            right = constant(self._fitted(right.value, left, nodes[1]))
        elif left.level is Level.CONSTANT:
            left = constant(self._fitted(left.value, right, nodes[0]))
        tests = []
        if left.number and right.number:
            tests.append(combine(functools.partial(exact.compare, op), left.as_number(), right.as_number()))
        if left.text and right.text and not (left.labels and right.labels):
            tests.append(_text_test(op, left, right))
        if not tests:
            raise self._error(nodes[1], _mismatch(right.text is not None))
        return joined(operator.or_, tests)

    def _fitted(self, value: Any, other: Term, node: ast.expr) -> Any:
        """A constant in the form in which `other` holds such a value."""
        if not isinstance(value, str | bytes):
            if other.number is None:
                raise self._error(node, _mismatch(False))
            return exact.rounded(value, other.dtype)
        if other.text is None:
            raise self._error(node, _mismatch(True))
        if other.is_bytes:
            return _encoded(value)
        name = value if isinstance(value, str) else value.decode(errors="surrogateescape")
        if other.labels is None:
            return name
        if name not in other.labels:
            near = nearest(name, other.labels)
            hint = f"Did you mean {near!r}?" if near else f"The labels are {', '.join(other.labels):.400}"
            raise self._error(node, f"the field has no label {name!r:.80}. {hint}")
        return other.labels[name]

    def _in_list(self, term: Term, items: list[ast.expr]) -> Term:
        values = [self._fitted(self._item(item), term, item) for item in items]
        texts = [value for value in values if isinstance(value, str | bytes)]
        numbers = [value for value in values if not isinstance(value, str | bytes)]
        tests = [combine(exact.Members(numbers).holds, term.as_number())] if numbers else []
        if texts:
            tests.append(combine(exact.Members(texts).holds, term.as_text()))
        return joined(operator.or_, tests or [constant(False)])

    def _item(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return self._literal(node)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(int() | float()) as number):
                return -self._literal(number)
        term = self._value(node)
        if term.level is not Level.CONSTANT:
            raise self._error(node, "a list holds only literals. Put a string in quotes; compare fields with ==")
        return term.value

    def _in_text(self, part: Term, whole: Term, node: ast.expr) -> Term:
        """A string among the characters of another. After a literal, the user has more likely forgotten a comma."""
        if part.text is None or whole.text is None or whole.level is Level.CONSTANT:
            raise self._error(node, "`in` needs a list, as in x in [1, 2], or a string field, as in 'cup' in task")
        return _text_test(np.frompyfunc(operator.contains, 2, 1), whole, part)


def _is_logic(node: ast.expr) -> bool:
    return isinstance(getattr(node, "op", None), ast.boolop | ast.Not | ast.BitAnd | ast.BitOr | ast.Invert)


def _negated(test: Term) -> Term:
    return combine(operator.invert, test)


def _mismatch(is_text: bool) -> str:
    this, other = ("string", "number") if is_text else ("number", "string")
    return f"this is a {this}, and it is compared with a {other}"


def _encoded(text: Any) -> Any:
    return text.encode(errors="surrogatepass") if isinstance(text, str) else text


def _text_test(op: exact.Operator, left: Term, right: Term) -> Term:
    """`op` on two strings. It is false where either is missing. Beside bytes, a str counts as its UTF-8."""
    sparse = any(term.unset or term.labels for term in (left, right))
    encode = np.frompyfunc(_encoded, 1, 1)

    def test(first: Array, second: Array) -> Array:
        if left.is_bytes != right.is_bytes:
            first, second = (first, encode(second)) if left.is_bytes else (encode(first), second)
        if not sparse:
            return np.asarray(op(first, second), bool)
        first, second = np.broadcast_arrays(first, second)
        none = exact.constant(None)
        result: Array = (first != none) & (second != none)
        result[result] = op(first[result], second[result])
        return result

    return combine(test, left.as_text(), right.as_text())
