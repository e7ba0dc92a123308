"""`tfstream trim`."""

from __future__ import annotations

import time
from datetime import datetime

import click

from tfstream.cli.admin import deleting
from tfstream.cli.options import parsed_by
from tfstream.cli.printing import echo
from tfstream.daemon.config.units import parse_duration
from tfstream.wire import messages_pb2 as pb

_LARGEST = (1 << 63) - 1


def _cut(text: str) -> pb.Manage:
    text = text.strip()
    if text.isascii() and text.isdecimal() and len(text) < 100:
        return pb.Manage(trim_offset=min(int(text), _LARGEST))
    age = text.removesuffix("ago").strip()
    try:
        if age[-1:].isalpha() and not age.endswith("Z"):  # a number with no unit is no age
            seconds = time.time() - parse_duration(age)
        else:
            seconds = datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r:.200} is not an offset, a time such as 2030-01-31T12:00Z, or an age such as 7d"
        ) from None
    return pb.Manage(trim_time=max(0, min(round(seconds * 1e6) * 1000, _LARGEST)))


@click.command("trim")
@click.option(
    "--before",
    "asked",
    required=True,
    metavar="OFFSET_OR_TIME",
    callback=parsed_by(_cut),
    help="An offset, a time such as 2030-01-31T12:00Z (local, if it has no zone), or an age such as 7d.",
)
@deleting.parameters
def command(deletion: deleting.Deletion, asked: pb.Manage) -> None:
    """Delete a stream's oldest samples. Shows what will go, and asks.

    TARGET is a daemon's ingest address, or a root. Only whole shards are deleted, so some samples before the cut may
    stay. None at or after it is deleted, nor the newest weights, nor a keyframe that later video needs.
    """
    stream = deletion.stream
    plan = deletion.plan(asked)
    stays = f"offsets {plan.stop} up to {plan.before}, whose shards also hold samples that must stay"
    if plan.start == plan.stop:
        why = f"It keeps {stays}" if plan.stop < plan.before else f"It begins at offset {plan.start}"
        echo(f"Nothing to trim from {stream}. {why}")
        return
    facts = deleting.facts(plan)
    if plan.stop < plan.before:
        facts["kept"] = stays
    deleting.show(f"This deletes from the stream {stream} at {deletion.target}:", facts)
    done = deletion.carry_out(pb.Manage(trim_offset=plan.before), plan)
    echo(f"Trimmed {stream}: {deleting.amount(done)}. It begins at offset {done.stop}")
    if done.stop < plan.stop:
        echo("That is less than was shown: the last shard has grown past the cut, or cannot be sealed", err=True)
