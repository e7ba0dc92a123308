"""`tfstream export`."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import click
from click.core import ParameterSource

from tfstream.cli.data.dataset_options import dataset_options, report, writing_output
from tfstream.cli.locations import refuse_file
from tfstream.cli.options import comma_list, parsed_by, read_text, unique_dict
from tfstream.datasets.episode_keys import WHOLE_NUMBER
from tfstream.datasets.exporting import export
from tfstream.datasets.formats import FORMATS
from tfstream.datasets.inputs import table_files
from tfstream.schema.encoding_table import IMAGES
from tfstream.text import first_few

_NOTES = {
    "linked": "Shards that are hard links, and take no space of their own",
    "incomplete": "Incomplete episodes left out",
    "excluded": "Episodes excluded",
    "skipped": "Left out by --where",
    "partly_selected": "Episodes of which --where selects only some steps (rlds keeps them whole, lerobot cuts them)",
    "lost": "Samples lost to damage",
    "undecodable": "Samples left out, since their video depends on an earlier frame that is gone",
}


def _bounds(text: str) -> Any:
    try:
        bounds = [
            int(item) if item.isdecimal() else datetime.fromisoformat(item.replace("Z", "+00:00"))
            for item in comma_list(text)
        ]
    except ValueError:
        raise ValueError(f"{text!r:.200} is neither an offset nor a time such as 2030-01-31T12:00Z") from None
    return bounds if len(bounds) > 1 else bounds[0]


def _counts(text: str) -> int | list[int]:
    items = comma_list(text)
    if not all(item.isdecimal() for item in items):
        raise ValueError(f"{text!r:.200} is not a number of annotations")
    return list(map(int, items)) if len(items) > 1 else int(items[0])


def _ids(text: str) -> list[str]:
    """Commas and line breaks separate ids. Spaces separate only numbers, because a string id may contain spaces."""
    if text.startswith("@"):
        text = read_text(text[1:])
    ids = []
    for item in filter(None, map(str.strip, text.replace(",", "\n").splitlines())):
        words = item.split()
        ids += words if all(map(WHOLE_NUMBER.fullmatch, words)) else [item]
    return ids


def _renames(text: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in comma_list(text)]
    if not all(key and name for key, _, name in pairs):
        raise ValueError(f"{text!r:.200} is not like observation/top=observation.images.top")
    return unique_dict([(key.strip(), name.strip()) for key, _, name in pairs])


@click.command("export")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("streams", metavar="STREAM[,STREAM...]", callback=parsed_by(comma_list))
@click.argument("folder")
@click.option("--format", type=click.Choice([*FORMATS]), default="tfds", help="rlds and lerobot keep episodes whole.")
@click.option("--start", metavar="OFFSET|TIME", callback=parsed_by(_bounds), help="Default: the oldest sample.")
@click.option("--stop", metavar="OFFSET|TIME", callback=parsed_by(_bounds), help="Default: the stream's end now.")
@click.option("--fields", metavar="KEY,...", callback=parsed_by(comma_list), help="Export only these fields.")
@click.option("--where", metavar="CONDITION", help="Export only what it selects, as in 'episode.total_reward > 100'.")
@click.option("--annotations-at", metavar="N", callback=parsed_by(_counts), help="Use only the first N annotations.")
@click.option("--exclude", metavar="ID,...|@FILE", callback=parsed_by(_ids), help="Episodes to leave out.")
@click.option(
    "--episode-metadata", metavar="KEY,...", callback=parsed_by(comma_list), help="Store these once an episode."
)
@click.option(
    "--frames", type=click.Choice(IMAGES), help="The images that video becomes. Default: png, which is exact."
)
@click.option("--fps", type=float, help="For lerobot: the steps in a second.")
@click.option("--rename", metavar="KEY=NAME,...", callback=parsed_by(_renames), help="For lerobot: its names for keys.")
@click.option("--task", metavar="KEY|TEXT", help="For lerobot: the task, or the field or annotation that holds it.")
@click.option("--action-classes", type=int, metavar="N", help="For lerobot: make an integer action a one-hot vector.")
@dataset_options
def command(sources: tuple[str, ...], streams: list[str], folder: str, as_json: bool, **options: Any) -> None:
    """Freeze a range of streams as a TFDS, RLDS, TFRecord, Parquet or LeRobot dataset.

    SOURCE is a reader address, a root or an archive's URL. The streams may be live. FOLDER appears whole or not at
    all; for tfds.load(NAME, data_dir=DIR), make it DIR/NAME/1.0.0. With several streams, --start, --stop and
    --annotations-at may list one value for each.
    """
    for source in sources:
        refuse_file(source)
    by_default = click.get_current_context().get_parameter_source("format") is ParameterSource.DEFAULT
    if by_default and table_files.SUFFIX.search(folder.rstrip("/")):
        raise click.UsageError(f"{folder} would be a TFDS folder. For a folder of tables, give --format parquet")
    with writing_output():
        done = export(sources, streams, folder, **{name: value for name, value in options.items() if value is not None})
    counts = {name: getattr(done, name) for name in _NOTES}
    notes = [*(f"{_NOTES[name]}: {count}" for name, count in counts.items() if count), *done.notes]
    if by_default:
        notes.insert(0, "The format is tfds. --format chooses another")
    not_found = list(map(str, done.not_found))
    if not_found:
        notes.append(f"Ids to exclude that are not in this range: {len(not_found)} ({first_few(not_found)})")
    facts = {"output": done.folder, "splits": done.splits, **counts, "not_found": not_found, "notes": notes}
    report(facts, "episode" if FORMATS[options["format"]].by_episode else "sample", as_json)
