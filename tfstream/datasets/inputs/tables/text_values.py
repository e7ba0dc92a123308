"""The type of a column of text. It gets one only if every cell has it, and otherwise each cell stays as it is written.

So 007 is never 7, an integer is never rounded, and 1,234 is a number only where the file shows what its comma means.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfstream.datasets.inputs.tables.columns import MISSING_NUMBERS, ZONED, Note
from tfstream.schema.batch import Array
from tfstream.schema.field import Field

# Spreadsheets write #N/A, TRUE and FALSE in their user's language.
MISSING = ("", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None", "NaT", r"\N", "#N/A", "#NV", "#N/D", "#N/B")
_TRUE = "(?i:true)|WAHR|VRAI|VERDADERO|VERDADEIRO|VERO|WAAR"
_FALSE = "(?i:false)|FALSCH|FAUX|FALSO|ONWAAR"
_WHOLE = "(0|[1-9][0-9]*)"
_EXPONENT = "e([+-]?([012]?[0-9]?[0-9]|30[0-8])|-3[0-2][0-9])"  # that a float has
_FLOAT = f"(?i)[+-]?(({_WHOLE}(MARK[0-9]*)?|MARK[0-9]+)({_EXPONENT})?|nan|inf(inity)?)"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_CLOCK = r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,9})?)?"
# A float's kind is its decimal mark.
_PATTERNS = {
    "int": f"[+-]?{_WHOLE}",
    ".": _FLOAT.replace("MARK", r"\."),
    ",": _FLOAT.replace("MARK", ","),
    "bool": f"{_TRUE}|{_FALSE}",
    "date": _DATE,
    "time": f"{_DATE}({_CLOCK})?",
    "zoned": f"{_DATE}{_CLOCK}(Z|[+-][0-9]{{2}}(:?[0-9]{{2}})?)",
}
_WIDER = {"int": (".", ","), "date": ("time",)}  # the kinds that all cells of a kind have too
_TYPED_LOOK = rf"[^\pL]*[0-9]([eE][+-]?[0-9])?[^\pL]*|#[\pL/0]+[!?]|{_TRUE}|{_FALSE}"  # with errors like #DIV/0!
_KEPT = "Columns that stay text, although they have numbers\n"


@dataclass
class Habits:
    """What the columns of one table show of how it was written."""

    semicolons: bool = False
    padded: bool = False  # whether there are spaces around numbers
    marks: set[str] = field(default_factory=set)  # decimal marks that cannot be separators of thousands


class TextValues:
    """`exact` is for decimals, which become floats only if those print as the same digits."""

    def __init__(self, habits: Habits, exact: bool = False) -> None:
        self._habits = habits
        self._exact = exact
        self._kinds = list(_PATTERNS)  # that all cells so far have. At the end the first is the column's
        self._filled = self._missing = self._padded = self._negative = False
        self._largest = 0  # of the integers with 16 digits or more
        self._rounded: str | None = None  # a cell that a float would not hold
        self._sure_of_mark = False
        self._unit = "us"
        self._why_text = ""
        self._dtype: np.dtype[Any] = np.dtype(str)

    @property
    def is_blank(self) -> bool:
        return not self._filled

    def see(self, values: Any) -> None:
        values = values.cast(pa.string())
        cells = _trimmed(values)
        self._padded |= cells is not values
        if not self._kinds:
            return
        cells = _present(cells).drop_null()
        self._missing |= len(cells) < len(values)
        if not len(cells):
            return
        before = self._kinds
        self._kinds = []
        for kind in before:
            if any(kind in _WIDER.get(found, ()) for found in self._kinds) or (
                (not self._kinds or kind == ",") and self._fits(kind, cells)
            ):
                self._kinds.append(kind)
        if not self._kinds:
            self._why_text = self._misfit(cells, before)
        elif self._kinds[0] in ("int", ".", ","):
            self._see_numbers(cells)
        self._filled = True

    def settle(self) -> None:
        """Adds to the table's habits. All columns do so before any gives its field."""
        if self._kinds and self._filled:
            self._habits.padded |= self._padded
            self._habits.marks.update(self._kinds[:1] if self._sure_of_mark else ())

    def field(self, note: Note) -> Field:
        kind = self._kinds[0] if self._kinds and self._filled else "text"
        is_float = kind in ".," or (kind == "int" and self._missing)
        marks = self._habits.marks or {"," if self._habits.semicolons else "."}
        if is_float and self._rounded:
            self._why_text = f"a float would round {self._rounded:.60}"
        elif kind == "int" and not is_float and self._largest >= (2**63 if self._negative else 2**64):
            self._why_text = "64 bits do not hold them"
        elif kind in ".," and kind not in marks and len(self._kinds) == 1:
            self._why_text = f"its {kind!r} may separate thousands"
        if self._why_text:
            note(_KEPT + self._why_text)
        if self._why_text or kind == "text":
            if self._padded:
                note(f"Columns with spaces around their text, which were {'cut' if self._habits.padded else 'kept'}")
            return Field(str)
        if self._missing:
            note(MISSING_NUMBERS)
        if kind in (",", "zoned"):
            note(ZONED if kind == "zoned" else "Columns that were read with decimal commas")
        if is_float or (kind == "bool" and self._missing):
            self._dtype = np.dtype(float)
        elif kind == "int":
            self._dtype = np.dtype(np.int64 if self._largest < 2**63 else np.uint64)
        else:
            self._dtype = np.dtype({"bool": "bool", "date": "M8[D]"}.get(kind, f"M8[{self._unit}]"))
        return Field(self._dtype)

    def convert(self, values: Any) -> Array:
        values = values.cast(pa.string())
        if self._dtype.kind == "U":
            cells = (_trimmed(values) if self._habits.padded else values).fill_null("")
            return np.asarray(cells.to_numpy(zero_copy_only=False))
        cells = _trimmed(values) if self._padded else values
        cells = _present(cells) if self._missing else cells
        kind = self._kinds[0]
        if kind == "bool":
            cells = _match(cells, _TRUE).cast(pa.int8())
        elif self._dtype.kind == "M":
            cells = cells.cast(self._time_type(kind))
        else:
            cells = pc.replace_substring(cells, ",", ".") if kind == "," else cells
            cells = pc.ascii_ltrim(cells, "+").cast(pa.from_numpy_dtype(self._dtype))
        return np.asarray(cells.to_numpy(zero_copy_only=False), self._dtype)

    def _fits(self, kind: str, cells: Any) -> bool:
        if not all(pc.all(_match(part, _PATTERNS[kind])).as_py() for part in (cells[:8], cells)):
            return False
        if kind in ("date", "time", "zoned"):
            if pc.any(_match(cells, r".*\.[0-9]{7}.*")).as_py():
                self._unit = "ns"
            try:
                cells.cast(self._time_type(kind))
            except pa.ArrowInvalid:  # such as the 30th of February
                return False
        return True

    def _time_type(self, kind: str) -> Any:
        return pa.date32() if kind == "date" else pa.timestamp(self._unit, "UTC" if kind == "zoned" else None)

    def _see_numbers(self, cells: Any) -> None:
        mark = self._kinds[0]
        self._negative = self._negative or pc.any(pc.starts_with(cells, "-")).as_py()
        if mark != "int" and not self._sure_of_mark:
            marked = cells.filter(pc.match_substring(cells, mark))
            self._sure_of_mark = pc.all(_match(marked, "[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")).as_py() is False
        long = cells.filter(pc.greater(pc.binary_length(cells), 15))
        for text in long.filter(_match(long, "[+-]?[0-9]+")).to_pylist():
            number = int(text[:40])
            self._largest = max(self._largest, ~number if number < 0 else number)
            if len(text) > 40 or float(number) != number:
                self._rounded = self._rounded or text
        for text in long.to_pylist() if self._exact and mark != "int" else ():
            if len(text.partition("E")[0].replace(".", "").strip("-0")) > 15:
                self._rounded = self._rounded or text

    def _misfit(self, cells: Any, kinds: list[str]) -> str:
        """Why the column is text, if it looked like something else."""
        if not self._filled and pc.mean(_match(cells, _TYPED_LOOK).cast(pa.int8())).as_py() < 0.5:
            return ""
        misfits = (cells.filter(pc.invert(_match(cells, _PATTERNS[kind]))) for kind in kinds)
        fewest = min(misfits, key=len)
        return f"it has {fewest[0].as_py()!r:.60}" if len(fewest) else "it has a date that does not exist"


def _match(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _present(cells: Any) -> Any:
    """With nulls for the cells that stand for no value."""
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), pa.scalar(None, pa.string()), cells)


def _trimmed(values: Any) -> Any:
    """`values` itself, if no cell has spaces around it. Quotes that follow a space were not seen by the parser."""
    if pc.utf8_trim_whitespace(values).equals(values):
        return values
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(values, r'^ +"([^"]*)" *$', r"\1"))
