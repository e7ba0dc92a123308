"""`tfstream finish`."""

from __future__ import annotations

import click

from tfstream.cli.subjects import stream_in
from tfstream.client.producer.finish import finish


def refuse_stream_folder(place: str) -> None:
    """Taken for a root, a stream's folder would seem empty, or get another stream inside it."""
    if (stream := stream_in(place)) is not None:
        raise click.UsageError(f"{place} is the folder of a stream. Give its root, {stream.source}")


@click.command("finish")
@click.argument("target")
@click.argument("stream")
@click.option("--keys", metavar="FILE", help="The client's key file, if the daemon asks for one.")
def command(target: str, stream: str, keys: str | None) -> None:
    """End a stream for good: producers are refused, and following readers stop at its end.

    TARGET is a daemon's ingest address, or a root.
    """
    refuse_stream_folder(target)
    click.echo(f"{stream} is finished at offset {finish(target, stream, keys=keys)}")
