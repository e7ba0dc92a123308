"""`tfstream annotate`."""

from __future__ import annotations

import contextlib
import math
import re

import click

from tfstream.cli.locations import refuse_stream_folder
from tfstream.cli.options import keys_option
from tfstream.client.stream import Stream
from tfstream.errors import BadArgument
from tfstream.store.format import annotation
from tfstream.store.format.annotation import Value

_WORDS = {"true": True, "false": False, "none": None}
_INTEGER = re.compile(r"[+-]?[0-9]+")
_FLOAT = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|nan)", re.IGNORECASE)


# Unknown options pass as arguments, because an episode's id may be negative.
@click.command("annotate", context_settings={"ignore_unknown_options": True})
@click.argument("source")
@click.argument("stream")
@click.argument("episode_id", type=int)
@click.argument("assignments", metavar="NAME=VALUE...", nargs=-1, required=True)
@keys_option()
def command(source: str, stream: str, episode_id: int, assignments: tuple[str, ...], keys: str | None) -> None:
    """Store values for an episode, which conditions then name as episode.NAME.

    SOURCE is a reader address or a root. A VALUE is a number, true, false, none (which removes the name), or else
    text. Text that looks like one of those needs quotes inside the shell's: build='"007"'.
    """
    refuse_stream_folder(source)
    values: dict[str, Value] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or not text:
            raise click.UsageError(f"{assignment!r:.80} is not NAME=VALUE. To remove a name, give it the value none")
        if name in values:
            raise click.UsageError(f"{name!r:.80} is given twice")
        values[name] = _value(text)
    try:
        annotation.dumps(values)
    except BadArgument as error:
        raise click.UsageError(str(error)) from None
    with Stream(source, stream, keys=keys) as opened:
        opened.annotate(episode_id, **values)


def _value(text: str) -> Value:
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if _INTEGER.fullmatch(text):
        with contextlib.suppress(ValueError):  # it has thousands of digits
            return int(text)
    elif _FLOAT.fullmatch(text) and (not math.isinf(float(text)) or "inf" in text.lower()):  # 1234e567 is a hash
        return float(text)
    return _WORDS.get(text.lower(), text)
