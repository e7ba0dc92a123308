"""What `rm` and `trim` share: their arguments, showing what will go, and asking."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import click

from tfstream.cli.locations import refuse_stream_folder
from tfstream.cli.options import keys_option
from tfstream.cli.printing import echo, table
from tfstream.client.transport.manage import manage
from tfstream.errors import BadArgument
from tfstream.store.format.layout import ANNOTATIONS
from tfstream.text import size_text
from tfstream.wire import effects
from tfstream.wire import messages_pb2 as pb

_MOST_NAMES = 10


@dataclass(frozen=True)
class Deletion:
    target: str
    stream: str
    keys: str | None
    yes: bool
    unarchived: bool

    def plan(self, asked: pb.Manage) -> pb.Effect:
        """What the request would delete."""
        refuse_stream_folder(self.target)
        if self.stream.rpartition("/")[2] == ANNOTATIONS:
            raise BadArgument("annotations are not a stream of their own here: `rm` deletes them with their stream")
        return self._call(pb.Manage(dry_run=True), asked)

    def carry_out(self, asked: pb.Manage, plan: pb.Effect) -> pb.Effect:
        """Asks the user, and then deletes no more than `plan` has shown."""
        if not self.unarchived:
            effects.spare_unarchived(self.stream, plan)
        if not self.yes:
            if sys.stdin is None or not sys.stdin.isatty():
                raise click.ClickException("nothing was deleted, since there is no terminal to ask on. Add --yes")
            click.confirm("Delete this for good?", abort=True, err=True)
        return self._call(pb.Manage(token=plan.token, unarchived=self.unarchived), asked)

    def _call(self, request: pb.Manage, asked: pb.Manage) -> pb.Effect:
        request.MergeFrom(asked)
        return manage(self.target, self.stream, request, keys=self.keys).effect


def parameters(command: Callable[..., None]) -> Callable[..., None]:
    """Declares the shared parameters, which the command gets as one `Deletion`."""

    @click.argument("target")
    @click.argument("stream")
    @click.option("--yes", "-y", is_flag=True, help="Do not ask.")
    @click.option("--unarchived", is_flag=True, help="Delete even what the archive still lacks.")
    @keys_option()
    @functools.wraps(command)
    def run(target: str, stream: str, keys: str | None, yes: bool, unarchived: bool, **own: Any) -> None:
        command(Deletion(target, stream, keys, yes, unarchived), **own)

    return run


def amount(effect: pb.Effect) -> str:
    size = size_text(effect.size)
    if effect.damage and not effect.stop:
        return size
    return f"{_samples(effect.stop - effect.start)}, {size}"


def facts(plan: pb.Effect) -> dict[str, str]:
    """What the user should know before a deletion, under short headings."""
    readers = [f"{each.name} ({_samples(plan.stop - max(plan.start, each.offset))})" for each in plan.readers]
    found = {
        "size": amount(plan),
        "offsets": f"{plan.start} up to {plan.stop}" if plan.start < plan.stop else "",
        "written": f"{_moment(plan.started)} to {_moment(plan.ended)}" if plan.ended else "",
        "damage": plan.damage,
        "not read by": _some(readers),
        "producers": _some(list(plan.producers)),
        "archive": plan.lacking or "none",
    }
    if plan.HasField("archived"):
        found["archive"] = f"has it up to offset {plan.archived}" if plan.archived else "has none of it"
        found["NOT ARCHIVED"] = plan.lacking
    return found


def show(heading: str, found: dict[str, str]) -> None:
    echo(heading, *table([[f"  {name}", text] for name, text in found.items() if text]))


def _samples(count: int) -> str:
    return f"{count:,} sample{'' if count == 1 else 's'}"


def _moment(nanoseconds: int) -> str:
    return datetime.fromtimestamp(nanoseconds / 1e9).astimezone().isoformat(" ", "seconds")


def _some(names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
