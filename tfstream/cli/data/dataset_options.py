"""What `tfstream convert` and `tfstream export` share: the options of a dataset, and the report."""

from __future__ import annotations

import contextlib
import json
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from tfstream.cli.options import Command, comma_list, json_option, keys_option, parsed_by, read_text, unique_dict
from tfstream.cli.printing import counted, echo, echo_json
from tfstream.daemon.config.units import parse_size
from tfstream.errors import BadArgument


def _fractions(text: str) -> dict[str, float]:
    try:
        pairs = [(name.strip(), float(share)) for name, share in (item.split("=") for item in comma_list(text))]
    except ValueError:
        raise ValueError(f"{text!r:.200} is not like train=0.9,test=0.1") from None
    return unique_dict(pairs)


def _info(value: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError):
        if not value.lstrip().startswith("{"):
            value = read_text(value)
        if isinstance(info := json.loads(value), dict):
            return info
    raise ValueError('it must be a JSON object, such as {"description": "..."}')


def dataset_options(command: Command) -> Command:
    """Adds the shared options. Apart from `as_json`, each has the name of an argument of `datasets.export`."""
    option = click.option
    options: list[Any] = [
        option("--splits", metavar="NAME=FRACTION,...", callback=parsed_by(_fractions), help="As train=0.9,test=0.1."),
        option("--seed", type=click.IntRange(0), default=0, help="With an id, offset or name, decides its split."),
        option("--name", help="The dataset's name, for tfds.load."),
        option("--info", metavar="JSON|FILE", callback=parsed_by(_info), help="description, supervised_keys and more."),
        option("--shard-bytes", metavar="SIZE", callback=parsed_by(parse_size), help="No shard is larger: 256MiB."),
        option("--shard-samples", metavar="N", type=click.IntRange(1), help="No shard holds more records."),
        option("--compression", type=click.Choice(["gzip"], False), help="For plain TFRecord only: TFDS reads none."),
        option("--overwrite", is_flag=True, help="Replace the output if it exists."),
        keys_option(),
        json_option(),
    ]
    for decorate in reversed(options):
        command = decorate(command)
    return command


@contextlib.contextmanager
def writing_output() -> Iterator[None]:
    """Makes SIGTERM unwind the stack, as Ctrl-C does, to remove partial output. A `BadArgument` is a usage error."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except BadArgument as error:
        raise click.UsageError(str(error)) from error
    finally:
        signal.signal(signal.SIGTERM, before)


def report(facts: dict[str, Any], noun: str, as_json: bool) -> None:
    """Prints what was written. `facts` has the `output`, the counts of its `splits`, and `notes`."""
    if as_json:
        echo_json(facts)
        return
    splits = facts["splits"]
    each = f" ({', '.join(f'{name} {count}' for name, count in splits.items())})" if len(splits) > 1 else ""
    echo(f"Wrote {counted(sum(splits.values()), noun)}{each} to {facts['output']}", *facts["notes"])
