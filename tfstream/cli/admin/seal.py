"""`tfstream seal`."""

from __future__ import annotations

import click

from tfstream.cli.locations import refuse_stream_folder
from tfstream.cli.options import keys_option
from tfstream.cli.printing import echo
from tfstream.client.transport.manage import manage
from tfstream.wire import messages_pb2 as pb


@click.command("seal")
@click.argument("target")
@click.argument("stream")
@keys_option()
def command(target: str, stream: str, keys: str | None) -> None:
    """Seal a stream's open shard now, so that it can be copied, archived or trimmed. Producers go on.

    TARGET is a daemon's ingest address, or a root.
    """
    refuse_stream_folder(target)
    sealed = manage(target, stream, pb.Manage(seal=pb.Empty()), keys=keys).effect
    already = "" if sealed.start < sealed.stop else "already "
    echo(f"{stream} is {already}sealed up to offset {sealed.end}")
