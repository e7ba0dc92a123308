"""The `tfstream` command. Exit status: 0 fine, 1 the data or the daemon has a problem, 2 wrong usage."""

from __future__ import annotations

import importlib
from typing import Any

import click

from tfstream import __version__
from tfstream.errors import Error
from tfstream.text import printable

__all__ = ["main"]

# Each is the attribute `command` of the module of that name, loaded only when it runs.
_COMMANDS = (
    "serve",
    "demo",
    "ls",
    "inspect",
    "tail",
    "verify",
    "repair",
    "finish",
    "forward",
    "index",
    "convert",
    "export",
    "keygen",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"tfstream.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Error, OSError) as error:
            raise click.ClickException(printable(error)) from None
        except click.ClickException as error:
            # It may quote an argument that a shell's glob has filled in.
            error.message = printable(error.message)  # type: ignore[misc]
            raise


@click.group("tfstream", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tfstream")
def main() -> None:
    """A durable log for numpy samples, stored as TFRecord shards."""
