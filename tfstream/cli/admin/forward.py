"""`tfstream forward`."""

from __future__ import annotations

import signal
import sys
from contextlib import closing
from functools import partial

import click

from tfstream.cli.locations import refuse_stream_folder
from tfstream.client.producer.annotation_forwarder import AnnotationForwarder
from tfstream.client.producer.forwarder import forward
from tfstream.client.sources.annotation_source import AnnotationSource
from tfstream.client.sources.opening import open_source
from tfstream.client.transport.ingest_channel import link_to
from tfstream.store.format.layout import annotations_of, check_name
from tfstream.store.policy import Policy


@click.command("forward")
@click.argument("source")
@click.argument("target")
@click.argument("stream")
@click.option("--to", metavar="NAME", help="The stream's name at the target, if it differs.")
@click.option("--follow/--no-follow", default=True, help="Go on until the stream is finished, or stop at its end now.")
@click.option("--name", help="Commit progress at the source as this named reader, for its lag and for wait_for.")
@click.option("--on-gap", type=click.Choice(["raise", "skip"]), default="raise", help="If samples expire on the way.")
@click.option("--timeout", type=click.FloatRange(0), help="Give up if either side stalls for so many seconds.")
@click.option("--source-keys", metavar="FILE", help="The client's key file for the source.")
@click.option("--target-keys", metavar="FILE", help="The client's key file for the target.")
def command(
    source: str,
    target: str,
    stream: str,
    to: str | None,
    follow: bool,
    name: str | None,
    on_gap: str,
    timeout: float | None,
    source_keys: str | None,
    target_keys: str | None,
) -> None:
    """Copy a stream and its annotations to a daemon, once each and in order. Run again, it goes on where it was.

    SOURCE is a reader address, a root, a spool or an archive's URL. TARGET is an ingest address, or a root.
    """
    refuse_stream_folder(source)
    refuse_stream_folder(target)
    # Stopping is safe at any moment, because the target records which samples it has.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    patience = None if follow else 10.0
    skip = on_gap == "skip"
    open_stream = partial(open_source, source, keys=source_keys, timeout=timeout, patience=patience)
    connect = partial(link_to, target, to or stream, target_keys, Policy())
    with closing(open_stream(check_name(stream))) as opened, closing(connect()) as link:
        annotated = AnnotationSource(opened, open_stream(annotations_of(stream)), f"stream {stream} at {source}")
        with closing(AnnotationForwarder(annotated, connect, skip_gaps=skip, timeout=timeout)) as annotations:
            end = forward(
                opened,
                link,
                to or stream,
                follow=follow,
                name=name,
                skip_gaps=skip,
                timeout=timeout,
                annotations=annotations,
            )
    click.echo(f"{stream} is forwarded up to offset {end}")
