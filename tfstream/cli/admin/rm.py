"""`tfstream rm`."""

from __future__ import annotations

import click

from tfstream.cli.admin import deleting
from tfstream.cli.printing import echo
from tfstream.wire import messages_pb2 as pb


@click.command("rm")
@deleting.parameters
def command(deletion: deleting.Deletion) -> None:
    """Delete a stream, with its annotations and its readers' positions. Shows what will go, and asks.

    TARGET is a daemon's ingest address, or a root. The stream's clients get an error, and its name can be used again.
    An archive keeps its copy.
    """
    stream = deletion.stream
    asked = pb.Manage(remove=pb.Empty())
    plan = deletion.plan(asked)
    facts = deleting.facts(plan)
    if plan.annotations:
        facts["annotations"] = f"{plan.annotations:,}"
    if plan.producers:
        facts["producers"] += ". What they send meanwhile goes too, and then they fail"
    if plan.archived:
        facts["archive"] += f". It keeps that copy, as {stream}.removed-{plan.token[:4].hex()} once the name is reused"
    deleting.show(f"This removes the stream {stream} at {deletion.target}:", facts)
    echo(f"Removed {stream}: {deleting.amount(deletion.carry_out(asked, plan))}")
