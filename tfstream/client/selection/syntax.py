"""The text of a condition and its syntax tree. Python's parser makes the tree, which is never compiled or executed."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Iterable

from tfstream import limits
from tfstream.errors import BadArgument, SchemaError
from tfstream.text import printable

_CONTEXT = 60  # characters that an error shows on each side of its place
_MOST_OPERATORS = 4096  # checked before parsing: Python 3.10's parser crashes on a chain of very many
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
_OPERATOR = re.compile(r"""[*/%&|^@<>(\[]|(?<![,\s])(?<!\d[eE])\s*[-+]|\.(?!\d)""")
_CURES = {
    r"[\u2018\u2019\u201c\u201d]": "these are typographic quotes. Write \" or '",
    r"`": 'write field("a/b-c") for a key that is not a plain name',
    r"@\w": "a condition cannot see variables. Put in the value, as in f'version >= {oldest}'",
    r"(?i:\bis\s+(not\s+)?null\b)": "write `is None` or `is not None`",
    r"\b(AND|OR|NOT|IN|IS|And|Or|Not)\b": "write and, or, not, in and is in lower case",
    r"&&": "write `and`",
    r"\|\|": "write `or`",
    r"<>|!==|\u2260": "write !=",
    r"=>|\u2265": "write >=",
    r"=<|\u2264": "write <=",
    r"===|(?<![=!<>:])=(?!=)": "write == to compare",
    r"!(?!=)": "write `not`",
    r"(?i:\bbetween\b)": "write a range as in 3 <= version <= 7",
    r"\b(class|lambda|return|from|global|pass|yield)\b": 'a keyword of Python. Write such a key as field("class")',
}


class ConditionError(BadArgument, SchemaError):
    """A condition that is malformed, or does not fit the stream. The message has lines that point at the place."""

    def __str__(self) -> str:
        return "\n".join(map(printable, Exception.__str__(self).split("\n")))


class Syntax:
    """`tree` is the parsed `text`."""

    def __init__(self, text: str) -> None:
        if len(text) > limits.CONDITION_CHARACTERS:
            raise ConditionError(
                f"where has {len(text):,} characters, over the limit of {limits.CONDITION_CHARACTERS:,}. "
                "To choose very many episodes, annotate them"
            )
        if not text.strip():
            raise ConditionError("where is empty. To select everything, leave it out or give None")
        self.text = text
        # The brackets let a condition be indented, and span lines.
        self._source = "(" + text.replace("\r", " ") + "\n)"
        self.tree = self._parse()

    def error(self, node: ast.expr, problem: str) -> ConditionError:
        """An error that points at this node."""
        start = self._index(node.lineno, node.col_offset)
        stop = self._index(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return self._error_at(start, stop, problem)

    def _parse(self) -> ast.expr:
        if odd := re.search(r"[\0\ud800-\udfff]", self.text):
            raise self._error_at(*odd.span(), "this character cannot be in a condition. Write it as an escape")
        code = _without_strings(self.text)
        if len(_OPERATOR.findall(" ".join(code.split()))) > _MOST_OPERATORS:
            raise self._error_at(0, 1, f"it has over {_MOST_OPERATORS} operators. To allow many values, use `in [...]`")
        try:
            tree = ast.parse(self._source, mode="eval").body
        except SyntaxError as error:
            raise self._malformed(error, code) from None
        except (RecursionError, MemoryError):
            raise self._error_at(0, 1, f"it is nested deeper than the limit of {limits.CONDITION_DEPTH}") from None
        if (tree.lineno, tree.col_offset) == (1, 0):  # it has used the added brackets, as `a) or (b` and `a, b` do
            raise self._error_at(0, len(self.text), "this is not one condition. Join several with `and` or `or`")
        return tree

    def _malformed(self, error: SyntaxError, code: str) -> ConditionError:
        for pattern, cure in _CURES.items():
            if found := re.search(pattern, code):
                return self._error_at(*found.span(), cure)
        if (bracket := _unmatched_bracket(code)) is not None and "unterminated" not in error.msg:
            return self._error_at(bracket, bracket + 1, "this bracket has no partner")
        lines = self._source.split("\n")[: (error.lineno or 1) - 1]
        place = min(max(0, sum(len(line) + 1 for line in lines) + (error.offset or 1) - 2), len(self.text.rstrip()))
        problem = re.sub(r" \(detected at .*|\. Perhaps you forgot a comma\?", "", error.msg)
        return self._error_at(
            place, place + 1, f"{problem:.200}. Write it in Python's syntax, as in a > 1 and b == 'x'"
        )

    def _index(self, line: int, column: int) -> int:
        """The place in `text` of a node's line and column. Columns count bytes."""
        lines = self._source.split("\n")
        return (
            sum(len(earlier) + 1 for earlier in lines[: line - 1]) + len(lines[line - 1].encode()[:column].decode()) - 1
        )

    def _error_at(self, start: int, stop: int, problem: str) -> ConditionError:
        stop = min(stop, start + _CONTEXT)
        text = re.sub(r"[\t\r\n]", " ", self.text)
        before = ("..." if start > _CONTEXT else "") + printable(text[max(0, start - _CONTEXT) : start])
        marked = printable(text[start:stop])
        after = printable(text[stop : stop + _CONTEXT]) + ("..." if len(text) > stop + _CONTEXT else "")
        carets = " " * len(before) + "^" * max(1, len(marked))
        return ConditionError(f"where: {printable(problem)}\n    {before}{marked}{after}\n    {carets}")


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a slip for."""
    names = list(known)
    close = difflib.get_close_matches(name[: limits.KEY_BYTES], names, 1)
    return next((other for other in names if re.split("[/._]", other)[-1] == name), close[0] if close else None)


def _without_strings(text: str) -> str:
    """`text` with each string overwritten by zeros, so that a search finds only code."""
    pieces = []
    end = 0
    quotes = re.compile("[\"']")
    while (quote := quotes.search(text, end)) and (string := _STRING.match(text, quote.start())):
        pieces += [text[end : string.start()], "0" * len(string[0])]
        end = string.end()
    return "".join(pieces) + text[end:]


def _unmatched_bracket(code: str) -> int | None:
    opened = []
    for bracket in re.finditer(r"[][(){}]", code):
        if bracket[0] in "([{":
            opened.append(bracket.start())
        elif not opened or code[opened.pop()] + bracket[0] not in ("()", "[]", "{}"):
            return bracket.start()
    return opened[-1] if opened else None
