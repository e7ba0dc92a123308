"""`tfstream finish`."""

from __future__ import annotations

import click

from tfstream.cli.locations import refuse_stream_folder
from tfstream.cli.options import keys_option
from tfstream.cli.printing import echo
from tfstream.client.producer.finish import finish


@click.command("finish")
@click.argument("target")
@click.argument("stream")
@keys_option()
def command(target: str, stream: str, keys: str | None) -> None:
    """End a stream for good: producers are refused, and following readers stop at its end.

    TARGET is a daemon's ingest address, or a root.
    """
    refuse_stream_folder(target)
    echo(f"{stream} is finished at offset {finish(target, stream, keys=keys)}")
