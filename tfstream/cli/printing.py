"""Output of the commands. Keys and file names are untrusted, so every line is escaped before it reaches a terminal."""

from __future__ import annotations

import json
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


def table(rows: Sequence[Sequence[object]], right: Container[int] = ()) -> Iterator[str]:
    """The rows as lines with aligned columns. The columns whose numbers are in `right` are aligned to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row))
        yield "  ".join(padded).rstrip()
