"""A CSV file as batches of text. Python's `csv` checks it first, since pyarrow reads past a stray quote in silence."""

from __future__ import annotations

import bisect
import codecs
import collections
import contextlib
import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tfstream import limits
from tfstream.datasets.inputs.tables.text_values import MISSING
from tfstream.errors import CorruptionError, SchemaError

_DELIMITERS = "\t;|,"  # the first wins a tie, since 1,5;2,5 has decimal commas
_HEAD_LINES = 100
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)

Row = list[str]


class CsvFile:
    """`header` says whether the first row names the columns. With None, a row with no number in it does."""

    def __init__(self, path: str, header: bool | None) -> None:
        self.path = path
        self.notes: list[str] = []  # about this file
        self.names: list[str] = []
        self.delimiter = ","
        self._skipped_lines = 0
        self._quoted = True
        self._header: Row = []  # if a row that equals it can only be the header again
        self._repeats: list[int] = []  # the indexes of such rows, among those that are not empty
        self._rows = self._empty_rows = self._longest_row = 0
        csv.field_size_limit(limits.RECORD_BYTES - 1)
        with self._naming_errors():
            with open(path, "rb") as file:
                self._zipped = file.read(2) == b"\x1f\x8b"
            with (gzip.open if self._zipped else open)(path, "rb") as file:
                start = file.read(4096)
            self._encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            if b"\0" in start and self._encoding != "utf-16":
                raise CorruptionError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'")
            self._read_head(header)
            try:
                self._check()
            except CorruptionError:
                if self.delimiter != "\t":
                    raise
                self._quoted = False  # many programs write tabs with no quoting at all
                self._check()
                self.notes.append("Files whose quotes were kept as text, since they do not enclose cells")

    def batches(self, columns: Collection[int]) -> Iterator[tuple[int, list[Any]]]:
        """A number of rows, and the columns that have these indexes."""
        if not self._rows:
            return
        names = list(map(str, range(len(self.names))))
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=max(limits.MIB // 4, 8 * self._longest_row, 2048 * len(names)),
            skip_rows=self._skipped_lines,
            column_names=names,
            encoding=self._encoding.replace("utf-8-sig", "utf8"),
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char='"' if self._quoted else False,
            newlines_in_values=True,
            invalid_row_handler=(lambda _: "skip") if self._empty_rows else None,  # `_check` has refused any other
        )
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        with self._naming_errors(), pa.input_stream(self.path, "gzip" if self._zipped else None) as file:
            end = 0
            for batch in pyarrow.csv.open_csv(file, reading, parsing, as_text):
                if self._empty_rows and len(names) > 1:
                    sizes = [pc.binary_length(pc.utf8_trim_whitespace(cells)).to_numpy() for cells in batch.columns]
                    batch = batch.filter(np.any(sizes, axis=0))
                start, end = end, end + len(batch)
                if here := self._repeats[
                    bisect.bisect_left(self._repeats, start) : bisect.bisect_left(self._repeats, end)
                ]:
                    batch = batch.filter(np.isin(np.arange(start, end), here, invert=True))
                yield len(batch), [batch.column(index) for index in columns]

    def _text(self) -> IO[str]:
        file: IO[str] = (gzip.open if self._zipped else open)(self.path, "rt", encoding=self._encoding, newline="")
        return file

    def _read_head(self, header: bool | None) -> None:
        with self._text() as file:
            lines = list(itertools.islice(file, _HEAD_LINES))
        stated = re.fullmatch(r'"?sep=(.)"?[,;\t]*', lines[0].strip("\r\n"), re.IGNORECASE) if lines else None
        if stated:  # Excel's own line
            lines[0] = "\n"
        is_tsv = re.search(r"\.tsv(\.gz)?$", self.path.lower()) and any("\t" in line for line in lines)
        self.delimiter = stated[1] if stated else "\t" if is_tsv else _delimiter(lines)
        rows = _rows(lines, self.delimiter)
        if not rows:
            return
        table = [cells for _, _, cells in rows]
        start = _table_start(table)
        if start:
            self.notes.append(f"Files in which the lines above the table were skipped, from {table[0][0]!r:.60} on")
        before, after, first = rows[start]
        body = [(above + 1, cells) for above, _, cells in rows[start + 1 :] if cells != first]
        if header is None:
            header = self._is_header(first, before + 1, table[start + 1 :])
            if header and body and _are_units(body[0][1], [cells for _, cells in body[1:]]):
                raise SchemaError(
                    f"{self.path}: line {body[0][0]} has text above columns of numbers, like units or a second header: "
                    f"{self.delimiter.join(body[0][1])!r:.200}. Delete the line, or give --header if it is a row"
                )
        if header and (len(first) > 1 or any(_NUMBER.fullmatch(cells[0]) for _, cells in body)):
            self._header = first
        self._skipped_lines = after if header else before
        self.names = [first[0].removeprefix("# "), *first[1:]] if header else _numbered(len(first))

    def _is_header(self, row: Row, line: int, rest: list[Row]) -> bool:
        numbers = [bool(_NUMBER.fullmatch(cell)) for cell in row if cell and cell.lower() not in ("nan", "inf", "-inf")]
        counting = _counting(len(row))
        if not any(numbers) or row == ["", *counting[:-1]]:  # pandas numbers the columns that have no names
            return True
        if all(numbers) and (row != counting or not rest or (len(row) == 1 and rest[0][0].isdecimal())):
            self.notes.append("Files with no header, whose columns were named column_0 and so on")
            return False
        raise SchemaError(
            f"{self.path}: line {line} may be a header or the first row: {self.delimiter.join(row)!r:.200}. "
            "Say which with --header or --no-header"
        )

    def _check(self) -> None:
        """Reads every row, and counts them."""
        self._rows = self._empty_rows = gaps = 0
        self._repeats = []
        width = len(self.names)
        name = self._header[-1] if self._header else None
        line = self._skipped_lines  # at which the last good row ended
        with self._text() as file:
            quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
            rows = csv.reader(
                itertools.islice(file, line, None), delimiter=self.delimiter, quoting=quoting, strict=True
            )
            try:
                for row in rows:
                    text = "".join(row)
                    if not text.strip() and (width > 1 or len(row) != 1):
                        self._empty_rows += 1
                    elif len(row) != width:
                        one_number = _NUMBER.fullmatch(self.delimiter.join(row))
                        raise CorruptionError(
                            f"{self.path}: line {line + 1} has {len(row)} cells, and the table has {width} columns: "
                            f"{self.delimiter.join(row)!r:.200}. Put quotes around a cell that holds "
                            f"{self.delimiter!r}, and delete lines that are not rows"
                            + (". For one column with decimal commas, put the line sep=; first" if one_number else "")
                        )
                    else:
                        if name is not None and name in row[-1] and _bare(row) == self._header:
                            if not self._repeats:
                                self.notes.append(
                                    f"Files in which a repeated header was skipped\nfirst at line {line + 1}"
                                )
                            self._repeats.append(self._rows)
                        self._rows += 1
                        self._longest_row = max(self._longest_row, len(text) + width)
                        gaps = self._empty_rows
                    line = self._skipped_lines + rows.line_num
            except csv.Error as error:
                raise CorruptionError(
                    f"{self.path}: the row at line {line + 1} has a stray quote ({error}). "
                    'Enclose the whole cell in quotes, spaces too, and write each quote inside it as ""'
                ) from None
        if gaps:
            self.notes.append("Files in which empty rows were skipped")

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise CorruptionError(
                f"{self.path} is not UTF-8 text, near {near!r}. It may be in Windows-1252 or another code page, "
                "as Excel's plain 'CSV' is. Save it as 'CSV UTF-8'"
            ) from None
        except (pa.ArrowException, csv.Error, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise CorruptionError(f"{self.path} cannot be read as CSV: {error!s:.300}") from None


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, int, Row]]:
    """The rows that are not empty, each with the number of lines before it and up to its end."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows = []
    before = 0
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            rows.append((before, reader.line_num, cells))
        before = reader.line_num
    return rows


def _bare(row: Row) -> Row:
    """Files that were joined have a byte order mark before each header, which also hides its first quotes."""
    return [cell.strip().lstrip("\ufeff").strip('"') for cell in row]


def _are_units(row: Row, rest: list[Row]) -> bool:
    """Whether a row has no number, and words above columns of numbers. One word beside other text may be a value."""
    filled = {index: cell for index, cell in enumerate(row) if cell not in MISSING}
    if any(re.match(r"(?i)[+-]?([.,]?[0-9](?!/[a-z])|(nan|inf|infinity)$)", cell) for cell in filled.values()):
        return False
    numbers = collections.Counter(i for cells in rest for i, cell in enumerate(cells) if _NUMBER.fullmatch(cell))
    words = sum(2 * numbers[index] > len(rest) for index in filled)
    return words > 1 or words == len(filled) == 1


def _usual_width(table: list[Row]) -> tuple[int, int]:
    """The most common number of cells, and how many rows have it. In a tie the later rows win over a title."""
    widths = collections.Counter(map(len, reversed(table))).most_common(1)
    return widths[0] if widths else (0, 0)


def _delimiter(lines: list[str]) -> str:
    """The one that cuts the most rows into equally many cells."""

    def score(delimiter: str) -> int:
        width, count = _usual_width([cells for _, _, cells in _rows(lines, delimiter)])
        return count if width > 1 else 0

    name, *cells = [line.strip() for line in lines if line.strip()] or [""]
    is_one_name = not re.search(f"^#|[{_DELIMITERS}]", name)
    if is_one_name and "," in "".join(cells) and all(cell in MISSING or _NUMBER.fullmatch(cell) for cell in cells):
        return ";"  # one column with decimal commas
    best = max(_DELIMITERS, key=score)
    if score(best):
        return best
    words = lines[-1].split() if lines else []
    return " " if len(words) > 1 and all(map(_NUMBER.fullmatch, words)) else ","  # as numpy.savetxt writes them


def _table_start(table: list[Row]) -> int:
    """How many rows above the table are comments or titles. Titles count only above a row that looks like a header."""
    width, _ = _usual_width(table)
    # Above two columns of text, "name," is a header.
    may_have_title = width > 2 or (width == 2 and any(_NUMBER.fullmatch(cell) for row in table for cell in row))
    comments = 0
    for index, row in enumerate(table):
        has_numbers = any(map(_NUMBER.fullmatch, row))
        names_follow = index + 1 < len(table) and not any(map(_NUMBER.fullmatch, table[index + 1]))
        if row[0].startswith("#") and (len(row) != width or (row[0].startswith("# ") and names_follow)):
            comments += comments == index
        elif not (len(row) < width - 1 or (may_have_title and not has_numbers and not any(row[1:]))):
            return comments if has_numbers else index
    return 0


def _counting(count: int) -> Row:
    return list(map(str, range(count)))


def _numbered(count: int) -> Row:
    return [f"column_{number}" for number in range(count)]
