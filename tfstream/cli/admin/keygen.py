"""`tfstream keygen`."""

from __future__ import annotations

import json
import os
import secrets
from pathlib import Path

import click

from tfstream.cli.options import json_option
from tfstream.cli.printing import echo_json
from tfstream.text import printable
from tfstream.wire.keys import VARIABLE, Keys, read_public, write_keys


@click.command("keygen")
@click.argument("name")
@click.option("--daemon", metavar="KEY", help="Make a client's keys, for the daemon with this public key or .pub file.")
@json_option("Print JSON.")
def command(name: str, daemon: str | None, as_json: bool) -> None:
    """Make keys for a daemon or a client.

    Writes the secret NAME.key, which only you can read, and the public NAME.pub. NAME may be a path.

    \b
      tfstream keygen daemon
      tfstream keygen simulator --daemon daemon.pub
    """
    stem = os.path.expanduser(name).removesuffix(".key")
    if not os.path.basename(stem) or os.path.isdir(stem):
        raise click.UsageError(f"NAME must name the files to write, not a folder. Try {os.path.join(name, 'daemon')}")
    secret_path = Path(f"{stem}.key").absolute()
    public_path = Path(f"{stem}.pub").absolute()
    keys = Keys(secrets.token_bytes(32), {} if daemon is None else {"": read_public(daemon, Path())})
    write_keys(keys, secret_path, public_path)
    public = keys.public.hex()
    if as_json:
        echo_json({"secret_file": str(secret_path), "public_file": str(public_path), "public_key": public}, None)
        return
    click.echo(f"Wrote {printable(secret_path)} (secret) and {printable(public_path)}.\n")
    if daemon is None:
        click.echo(f"Add to the daemon's configuration:\n\nauth:\n  keys: {json.dumps(str(secret_path))}\n")
        click.echo(f"Then, for each client: tfstream keygen NAME --daemon {public}")
    else:
        click.echo("Add to the daemon's configuration, with the streams that this client may use, and reload it:\n")
        click.echo(f"auth:\n  clients:\n    {json.dumps(secret_path.stem)}:\n      key: {public}")
        click.echo('      write: ["*"]\n      read: ["*"]\n')
        click.echo(f"Give the client {printable(secret_path.name)} as --keys or keys=, or in {VARIABLE}.")
