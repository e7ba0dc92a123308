"""`tfstream serve`."""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path

import click
import yaml

from tfstream.cli.options import json_option
from tfstream.daemon import logging_setup
from tfstream.daemon.config.loading import ConfigError, Settings, load


class _BadSetting(click.ClickException):
    exit_code = 2


@click.command("serve")
@click.option("--config", type=click.Path(path_type=Path), envvar="TFSTREAM_CONFIG", help="A YAML file of settings.")
@click.option("--root", metavar="FOLDER", help="Where streams are kept.  [default: ./tfstream-data]")
@click.option("--ingest", metavar="ADDRESS", help="Where producers connect.  [default: tcp://127.0.0.1:7450]")
@click.option("--reader", metavar="ADDRESS", help="Where readers connect.  [default: tcp://127.0.0.1:7451]")
@click.option("--metrics", metavar="HOST:PORT", help="Where metrics are served, or off.  [default: 127.0.0.1:7452]")
@click.option("--shard-bytes", metavar="SIZE", help="The size at which a shard is sealed.  [default: 256MiB]")
@click.option("--log-level", metavar="LEVEL", help="debug, info, warning or error.  [default: info]")
@click.option("--log-format", metavar="FORMAT", help="text or json.  [default: text]")
@click.option("--check", is_flag=True, help="Print the settings in force, and start nothing.")
@json_option("With --check, print JSON.")
def command(config: Path | None, check: bool, as_json: bool, **flags: str | None) -> None:
    """Run the daemon.

    Flags override TFSTREAM_* variables, which override the file. SIGHUP reads the file again. SIGTERM seals the open
    shards, uploads what the archive lacks, and stops. A second one ends the uploading.
    """
    if as_json and not check:
        raise click.UsageError("--json goes with --check. For a log in JSON, use --log-format json")
    read = functools.partial(load, config, flags, os.environ)
    try:
        settings = read()
        if check:
            _print_settings(settings, as_json)
            return
        logging_setup.configure(settings.log.level, settings.log.format)

        from tfstream.daemon.server import serve

        sys.exit(serve(settings, read))
    except ConfigError as error:
        raise _BadSetting(str(error)) from None


def _print_settings(settings: Settings, as_json: bool) -> None:
    if settings.archive.url is not None:
        from tfstream.daemon.archiving.archiver import Archiver

        Archiver(settings.archive, settings.root)  # checks the settings, and does not contact the object store
    document = settings.document()
    click.echo(json.dumps(document, indent=2) if as_json else yaml.safe_dump(document, sort_keys=False).rstrip())
