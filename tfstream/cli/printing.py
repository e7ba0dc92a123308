"""Output of the commands. Keys and file names are untrusted, so every line is escaped before it reaches a terminal."""

from __future__ import annotations

import json
import time
from collections.abc import Container, Iterator, Sequence

import click

from tfstream.text import printable


def echo(*lines: object, err: bool = False) -> None:
    """Prints each argument as one escaped line."""
    click.echo("\n".join(map(printable, lines)), err=err)


def echo_json(value: object, indent: int | None = 2) -> None:
    click.echo(json.dumps(value, indent=indent))


def counted(count: int, noun: str) -> str:
    """As in "1 record" and "2 records"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def ago(moment: float | None) -> str:
    """A time in seconds since 1970, as in "5m ago"."""
    if moment is None:
        return "-"
    seconds = max(0.0, time.time() - moment)
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit} ago"
    return f"{seconds:.0f}s ago"


def table(rows: Sequence[Sequence[object]], right: Container[int] = ()) -> Iterator[str]:
    """The rows as lines with aligned columns. The columns whose numbers are in `right` are aligned to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row))
        yield "  ".join(padded).rstrip()
