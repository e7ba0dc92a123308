"""Options that several commands share, each declared once, and the parsers of their values."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from tfstream.tfrecord.discovery import paths

Command = TypeVar("Command", bound=Callable[..., Any])


def keys_option() -> Callable[[Command], Command]:
    return click.option("--keys", metavar="FILE", help="The client's key file, if the daemon asks for one.")


def json_option(help: str = "Print the result as JSON.") -> Callable[[Command], Command]:
    """The command gets the flag as `as_json`."""
    return click.option("--json", "as_json", is_flag=True, help=help)


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback that parses a value. A ValueError or OSError from `parse` becomes a usage error."""

    def callback(_context: click.Context, _parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except (ValueError, OSError) as error:
            raise click.BadParameter(str(error)) from None

    return callback


def comma_list(text: str) -> list[str]:
    items = [item.strip() for item in text.split(",")]
    if not all(items):
        raise ValueError(f"{text!r:.200} has an empty item. Write A,B,C")
    return items


def unique_dict(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As `dict(pairs)`, but refuses a name that is given twice."""
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result:
            raise ValueError(f"{name:.200} is given twice")
        result[name] = value
    return result


def read_text(path: str) -> str:
    """Reads a file that an option names. Expands `~`, which a shell does not do after `@` or `=`."""
    data = Path(paths.as_text(path)).read_bytes()
    try:  # PowerShell's `>` writes UTF-16
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text at byte {error.start}. Save it as UTF-8") from None
