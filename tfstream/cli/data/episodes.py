"""`tfstream episodes`."""

from __future__ import annotations

import json
from typing import Any

import click

from tfstream.cli.data.tail import jsonable
from tfstream.cli.locations import StreamLocation, locate
from tfstream.cli.options import json_option, keys_option
from tfstream.cli.printing import echo, echo_json, table
from tfstream.client.episodes import Episode
from tfstream.client.stream import Stream

_TIMEOUT = 3.0
_SHOWN_CHARACTERS = 60


@click.command("episodes")
@click.argument("arguments", metavar="SOURCE STREAM", nargs=-1, required=True)
@click.option("--where", metavar="CONDITION", help="Only the episodes of which this selects a sample.")
@keys_option()
@json_option("Print a JSON list, with every value in full.")
def command(arguments: tuple[str, ...], where: str | None, keys: str | None, as_json: bool) -> None:
    """List a stream's episodes, with their rewards and annotations.

    SOURCE is a reader address, a root or an archive's URL. A condition is as in "episode.total_reward > 100 and
    episode.reviewed is None". In JSON, NaN and the infinities are strings.
    """
    location = locate(arguments, keys, _TIMEOUT)
    if not isinstance(location, StreamLocation):
        raise click.UsageError("give a source and the name of a stream. Files have no list of episodes")
    with Stream(location.source, location.name, keys=keys) as stream:
        episodes = stream.episodes(where)
    if as_json:
        echo_json([_as_json(episode) for episode in episodes])
    elif episodes:
        header = ["ID", "STARTED", "LENGTH", "REWARD", "END", "ANNOTATIONS"]
        echo(*table([header, *map(_as_row, episodes)], right=(0, 2, 3)))
    elif where is None:  # otherwise the stream has logged why
        echo(f"{location.name} has no episodes yet")


def _as_json(episode: Episode) -> Any:
    facts = {name: getattr(episode, name) for name in ("id", "length", "complete", "terminated", "total_reward")}
    started = episode.started and episode.started.isoformat()
    return jsonable({**facts, "started": started, "annotations": episode.annotations})


def _as_row(episode: Episode) -> list[object]:
    end = {True: "terminated", False: "truncated", None: "complete"}[episode.terminated]
    return [
        episode.id,
        "-" if episode.started is None else f"{episode.started.astimezone():%Y-%m-%d %H:%M:%S}",
        f"{episode.length:,}",
        "-" if episode.total_reward is None else f"{episode.total_reward:.6g}",
        end if episode.complete else "incomplete",
        " ".join(f"{name}={_brief(value)}" for name, value in sorted(episode.annotations.items())) or "-",
    ]


def _brief(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value[:_SHOWN_CHARACTERS], ensure_ascii=False) + "..." * (len(value) > _SHOWN_CHARACTERS)
    return f"{value:.6g}" if isinstance(value, float) else str(value)
