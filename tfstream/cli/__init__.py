"""The `tfstream` command. Exit status: 0 fine, 1 the data or the daemon has a problem, 2 wrong usage.

The commands parse arguments and print. Their work is done by the packages below this one.

    admin/      commands that run a daemon and look after streams and files
    data/       commands that show samples or move them between formats
    options     shared options, and parsers of option values
    locations   tells whether arguments name a stream, a dataset or files
    printing    escaped lines, tables and JSON

To add a command, write NAME.py with a click command called `command`, and list NAME in `_COMMANDS`. A command lets
`tfstream.Error` and `OSError` propagate: they are printed as one line. `tfstream --help` imports every command's
module, so import an optional or slow package inside the function that needs it.
"""

from __future__ import annotations

import importlib
from typing import Any

import click

from tfstream import __version__
from tfstream.errors import Error
from tfstream.text import printable

__all__ = ["main"]

# Each command and its package, in the order of `--help`. A command's module is imported only when it is needed.
_COMMANDS = {
    "serve": "admin",
    "demo": "data",
    "ls": "data",
    "inspect": "data",
    "tail": "data",
    "stats": "data",
    "view": "data",
    "episodes": "data",
    "annotate": "data",
    "verify": "admin",
    "repair": "admin",
    "restore": "admin",
    "seal": "admin",
    "trim": "admin",
    "rm": "admin",
    "finish": "admin",
    "forward": "admin",
    "index": "admin",
    "convert": "data",
    "export": "data",
    "keygen": "admin",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"tfstream.cli.{_COMMANDS[cmd_name]}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Error, OSError) as error:
            raise click.ClickException(_shown(error, str(error))) from None
        except click.ClickException as error:
            # The message may quote an untrusted file name, which a shell's glob has filled in.
            error.message = _shown(error.__cause__, error.message)  # type: ignore[misc]
            raise


def _shown(cause: BaseException | None, message: str) -> str:
    """One escaped line. Only the error of a condition keeps its lines, which point at the place."""
    from tfstream.client.selection.syntax import ConditionError

    lines = message.split("\n") if isinstance(cause, ConditionError) else [message]
    return "\n".join(map(printable, lines))


@click.group("tfstream", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tfstream")
def main() -> None:
    """A durable log for numpy samples, stored as TFRecord shards."""
