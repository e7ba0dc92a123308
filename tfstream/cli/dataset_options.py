"""What `tfstream convert` and `tfstream export` share: the options of a dataset, and the report."""

from __future__ import annotations

import codecs
import contextlib
import json
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from tfstream.daemon.config.units import parse_size
from tfstream.errors import BadArgument
from tfstream.text import printable
from tfstream.tfrecord.discovery import paths

Command = TypeVar("Command", bound=Callable[..., Any])


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback that makes a usage error of a ValueError."""

    def callback(_context: click.Context, _parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except (ValueError, OSError) as error:
            raise click.BadParameter(str(error)) from None

    return callback


def text_in(path: str) -> str:
    """A shell leaves a `~` that follows `@` or `=` as it is."""
    data = Path(paths.as_text(path)).read_bytes()
    try:  # PowerShell's `>` writes UTF-16
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text at byte {error.start}. Save it as UTF-8") from None


def items(text: str) -> list[str]:
    found = [item.strip() for item in text.split(",")]
    if not all(found):
        raise ValueError(f"{text!r:.200} has an empty item. Write A,B,C")
    return found


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name:.200} is given twice")
        found[name] = value
    return found


def _fractions(text: str) -> dict[str, float]:
    try:
        pairs = [(name.strip(), float(share)) for name, share in (item.split("=") for item in items(text))]
    except ValueError:
        raise ValueError(f"{text!r:.200} is not like train=0.9,test=0.1") from None
    return unique(pairs)


def _info(value: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError):
        if not value.lstrip().startswith("{"):
            value = text_in(value)
        if isinstance(info := json.loads(value), dict):
            return info
    raise ValueError('it must be a JSON object, such as {"description": "..."}')


def dataset_options(command: Command) -> Command:
    """Each is named as the argument of `datasets.export` that it gives, but for `as_json`."""
    option, count = click.option, click.IntRange(1)
    options = [
        option("--splits", metavar="NAME=FRACTION,...", callback=parsed_by(_fractions), help="As train=0.9,test=0.1."),
        option("--seed", type=click.IntRange(0), default=0, help="With an id, offset or name, decides its split."),
        option("--name", help="The dataset's name, for tfds.load."),
        option("--info", metavar="JSON|FILE", callback=parsed_by(_info), help="description, supervised_keys and more."),
        option("--shard-bytes", metavar="SIZE", callback=parsed_by(parse_size), help="No shard is larger: 256MiB."),
        option("--shard-samples", metavar="N", type=count, help="No shard holds more records."),
        option("--compression", type=click.Choice(["gzip"], False), help="For plain TFRecord only: TFDS reads none."),
        option("--overwrite", is_flag=True, help="Replace the output if it exists."),
        option("--keys", metavar="FILE", help="The client's key file, if the daemon asks for one."),
        option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    ]
    for decorate in reversed(options):
        command = decorate(command)
    return command


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """SIGTERM removes what is half written, as Ctrl-C does, and a bad argument is wrong usage."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except BadArgument as error:
        raise click.UsageError(str(error)) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def report(facts: dict[str, Any], noun: str, as_json: bool) -> None:
    """`facts` has the `output`, the counts of its `splits`, and `notes`."""
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    splits = facts["splits"]
    total = sum(splits.values())
    each = f" ({', '.join(f'{name} {count}' for name, count in splits.items())})" if len(splits) > 1 else ""
    for line in (f"Wrote {total} {noun}{'s' * (total != 1)}{each} to {facts['output']}", *facts["notes"]):
        click.echo(printable(line))
