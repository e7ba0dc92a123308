"""`tfstream view`."""

from __future__ import annotations

import contextlib
import functools
import getpass
import importlib.util
import ipaddress
import os
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from tfstream.cli.locations import StreamLocation, locate
from tfstream.cli.options import comma_list, keys_option, parsed_by
from tfstream.cli.printing import echo
from tfstream.client.episodes import episode_id
from tfstream.client.selection.condition import Condition
from tfstream.client.sources.opening import PATIENCE
from tfstream.client.sources.source_set import SourceSet

if TYPE_CHECKING:
    from tfstream.viewing.outputs import Output

_NICENESS = 10  # of a live view, so that on a busy host it drops frames, and the daemon keeps its rate


def _ids(text: str) -> list[int]:
    try:
        return [episode_id(int(item), "an id") for item in comma_list(text)]
    except ValueError:
        raise ValueError(f"{text!r:.200} is no list of ids, such as 7,12. `tfstream episodes` shows them") from None


def _address(text: str) -> tuple[str, int | None]:
    parts = urlsplit(f"//:{text}" if text.isdecimal() else f"//{text}")
    if parts.path or not parts.netloc:
        raise ValueError(f"{text!r:.200} is no address. Write PORT, HOST or HOST:PORT")
    return parts.hostname or "127.0.0.1", parts.port


@click.command("view")
@click.argument("arguments", metavar="SOURCE STREAM", nargs=-1, required=True)
@click.option("-f", "--follow", is_flag=True, help="Show new steps as they come, one episode at a time.")
@click.option("--where", metavar="CONDITION", help="Show only the samples that this selects.")
@click.option("--episodes", metavar="ID,...", callback=parsed_by(_ids), help="Show only these episodes.")
@click.option("--fields", metavar="KEY,...", callback=parsed_by(comma_list), help="Show only these fields.")
@click.option(
    "--steps", type=click.IntRange(1), help="The most steps to show. By default, what a viewer holds with ease."
)
@click.option("--save", metavar="FILE.rrd", type=click.Path(dir_okay=False), help="Write a file for Rerun.")
@click.option("--overwrite", is_flag=True, help="Replace the file of --save if it exists.")
@click.option("--web", is_flag=True, help="Serve the viewer to a browser.")
@click.option(
    "--listen", metavar="[HOST:]PORT", callback=parsed_by(_address), help="For --web.  [default: 127.0.0.1:9090]"
)
@click.option("--connect", metavar="URL", help="Send to a Rerun viewer that is running, at HOST:PORT or its URL.")
@keys_option()
def command(
    arguments: tuple[str, ...],
    follow: bool,
    where: str | None,
    episodes: list[int] | None,
    fields: list[str] | None,
    steps: int | None,
    save: str | None,
    overwrite: bool,
    web: bool,
    listen: tuple[str, int | None] | None,
    connect: str | None,
    keys: str | None,
) -> None:
    """Show a stream's cameras, fields, curves and text in Rerun.

    SOURCE is a reader address, a root or an archive's URL. With no choice, it shows the newest episodes. With none of
    --save, --web and --connect, it opens a window.
    """
    outputs = (save is not None) + web + (connect is not None)
    if outputs > 1:
        raise click.UsageError("give only one of --save, --web and --connect")
    if listen and not web:
        raise click.UsageError("--listen is for --web")
    if save is not None and not overwrite and os.path.lexists(os.path.expanduser(save)):
        raise click.ClickException(f"{save} exists. To replace it, give --overwrite")
    if steps and follow:
        raise click.UsageError("--steps is not for a live view, which has no end")
    if not outputs and sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise click.UsageError(
            "there is no display to open a window on. Add --web to watch in a browser, "
            "--save FILE.rrd to write a file, or --connect HOST:PORT for a viewer that is running"
        )
    if not importlib.util.find_spec("rerun_bindings"):
        raise click.ClickException("viewing needs Rerun. In a clone of tfstream: pip install '.[view]'")
    location = locate(arguments, keys)
    if not isinstance(location, StreamLocation):
        raise click.UsageError("give a source and the name of a stream. `tfstream convert` makes a stream of files")
    os.environ.setdefault("RUST_LOG", "error")
    from tfstream.viewing.outputs import Closed
    from tfstream.viewing.showing import View

    # Not mapped: the shards that a live view has read would count as its memory.
    sources = SourceSet(location.source, location.name, fields, keys, PATIENCE, mapped=False)
    with contextlib.ExitStack() as stack:
        stack.callback(sources.close)
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        view = View(sources, Condition.parse(where), episodes or (), functools.partial(echo, err=True))
        view.check(follow)
        chosen = None if follow else view.choose(steps)
        if follow or not save:  # for all else, Ctrl-C is the usual end
            stack.enter_context(contextlib.suppress(KeyboardInterrupt, Closed))
        output = _open(location.name, follow, save, listen or ("127.0.0.1", None) if web else None, connect)
        stack.callback(_close, output)
        if chosen:
            view.show(output, *chosen)
        else:
            os.nice(_NICENESS)
            with contextlib.suppress(KeyboardInterrupt) if save else contextlib.nullcontext():
                view.follow(output)
        output.finish()
        if save:
            echo(f"Wrote {save}. Open it with: rerun {save}")
        output.linger()


def _open(
    stream: str, follow: bool, save: str | None, listen: tuple[str, int | None] | None, connect: str | None
) -> Output:
    from tfstream.viewing import outputs, web

    if save is not None:
        return outputs.File(stream, Path(save).expanduser(), follow)
    if connect is not None:
        return outputs.Connection(stream, connect, follow)
    if listen is None:
        return outputs.Window(stream)
    server = web.Web(stream, *listen)
    host, port = server.address
    address = ipaddress.ip_address(host)
    host = socket.gethostname() if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    echo(f"Open http://{host}:{port}/{server.secret}/")
    if address.is_loopback:
        echo(f"From another machine, first run: ssh -C -N -L {port}:{host}:{port} {_user()}{socket.gethostname()}")
    else:
        echo("It is not encrypted. Whoever has this address, or sees the traffic, can read what it shows.")
    echo("Ctrl-C stops it.")
    return server


def _user() -> str:
    try:
        return f"{getpass.getuser()}@"
    except (KeyError, OSError):  # as in a container whose user has no name
        return ""


def _close(output: Output) -> None:
    output.close()
    if output.is_stuck and isinstance(sys.exc_info()[1], KeyboardInterrupt):
        os._exit(0)
