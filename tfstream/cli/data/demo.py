"""`tfstream demo`."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import sys
from pathlib import Path

import click

from tfstream.client.stream import Stream
from tfstream.text import size_text


@click.command("demo")
@click.option(
    "--root",
    type=click.Path(file_okay=False, path_type=Path),
    default="./tfstream-demo",
    show_default=True,
    help="Where the stream is kept. A later run appends to it.",
)
@click.option("--episodes", type=click.IntRange(5, 10**6), default=600, show_default=True, help="For each simulator.")
def command(root: Path, episodes: int) -> None:
    """Watch simulators feed a trainer through a daemon."""
    if importlib.util.find_spec("gymnasium") is None:
        raise click.ClickException("the demo needs Gymnasium. In a clone of tfstream: pip install '.[gymnasium]'")
    from tfstream.demo.run import SIMULATORS, DemoRun
    from tfstream.demo.simulator import ENVIRONMENT, STREAM

    root = root.expanduser()
    with DemoRun(root.absolute(), episodes) as run:
        run.serve()
        click.echo(f"daemon      ingest tcp://{run.ingest}, reader tcp://{run.reader}")
        click.echo(f"metrics     http://{run.metrics}/metrics")
        click.echo(f"simulators  {SIMULATORS} processes, each recording {episodes} episodes of {ENVIRONMENT}")
        click.echo("trainer     tails the reader socket, and learns to predict the next observation\n")
        click.echo(f"{'seconds':>8}{'samples':>10}{'samples/s':>11}{'shards':>8}{'held-out error':>16}")
        errors = []
        for step in run.train():
            rate = f"{step.samples / step.seconds:,.0f}" if step.seconds > 0.1 else "-"
            click.echo(f"{step.seconds:8.1f}{step.samples:10,}{rate:>11}{step.shards:8}{step.error:16.6f}")
            errors.append(step.error)
    with Stream(root, STREAM) as stream:
        shards = stream.shards()
        held = f"{len(stream):,} samples in {len(shards)} TFRecord shards ({size_text(sum(s.size for s in shards))})"
    click.echo(f"\nThe held-out error fell {errors[0] / errors[-1]:,.0f} times.")
    click.echo(f"{root.absolute() / STREAM} holds {held}.\n\nTry next:")
    program = _program()
    place = shlex.quote(str(root))
    for arguments in (f"ls {place}", f"inspect {place} {STREAM}", f"tail {place} {STREAM}", "serve"):
        click.echo(f"  {program} {arguments}")


def _program() -> str:
    """The shell command that runs this installation, whose virtual environment may not be active."""
    script = Path(sys.executable).with_name("tfstream")
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m tfstream"
    if (found := shutil.which("tfstream")) and script.samefile(found):
        return "tfstream"
    return shlex.quote(os.path.relpath(script) if Path.cwd() in script.parent.parents else str(script))
