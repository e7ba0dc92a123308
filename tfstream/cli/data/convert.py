"""`tfstream convert`."""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import Any

import click
from click.core import ParameterSource

from tfstream.cli.data.dataset_options import dataset_options, report, writing_output
from tfstream.cli.options import comma_list, parsed_by, read_text, unique_dict
from tfstream.cli.printing import counted
from tfstream.datasets.appending import to_stream
from tfstream.datasets.converting import Conversion, to_dataset, to_file
from tfstream.datasets.field_choice import FieldChoice
from tfstream.datasets.formats import SAMPLE_FORMATS
from tfstream.datasets.inputs import open_input, table_files
from tfstream.datasets.inputs.array_io import array_formats
from tfstream.datasets.inputs.base import EpisodeOptions, ImageOptions, InputRequest, OutputNeeds
from tfstream.datasets.inputs.episodes import EpisodeInput
from tfstream.wire.sockets import is_address

_FILE_SUFFIX = re.compile(r"\.(tfr|tfrecs?|(tf)?records?|gz)$", re.IGNORECASE)
_DATASET_OPTIONS = ("format", "splits", "seed", "name", "info", "shard_bytes", "shard_samples")
# For each kind of output: the function that writes it, and its options. Another kind's option is refused.
_TARGETS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "stream": (to_stream, ("stream", "keys", "again", "reader")),
    "file": (to_file, ("compression", "overwrite")),
    "dataset": (to_dataset, (*_DATASET_OPTIONS, "compression", "overwrite")),
}


def _renames(text: str) -> dict[str, str]:
    pairs = [[side.strip() for side in item.split("=", 1)] for item in comma_list(text)]
    if not all(map(all, pairs)):
        raise ValueError(f"{text!r:.200} is not like signal=X,label=Y,snr")
    return unique_dict((pair[0].strip("/"), pair[-1]) for pair in pairs)


def _labels(given: tuple[str, ...]) -> dict[str, list[str]]:
    pairs = []
    for key, _, names in (text.partition("=") for text in given):
        if not names:
            raise ValueError(f"{key!r:.200} is not like label=cat,dog or label=@names.txt")
        pairs.append((key, _names_in(names[1:]) if names.startswith("@") else comma_list(names)))
    return unique_dict(pairs)


def _names_in(path: str) -> list[str]:
    """Class names, one a line. The line number is the label, so an empty line before the last name is an error."""
    names = [line.strip() for line in re.split(r"\r*\n|\r", read_text(path).rstrip())]
    if "" in names:
        raise ValueError(f"line {names.index('') + 1} of {path} is empty. Give its class a name, or delete the line")
    return names


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,3})(?:[xX]([1-9][0-9]{0,3}))?", text)
    if match is None:
        raise ValueError(f"{text!r:.80} is not like 224x224, with sides from 1 to 9999")
    return int(match[1]), int(match[2] or match[1])


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r:.200} is not a regular expression such as '^(cat|dog)': {error}") from None


@click.command("convert")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.argument("output")
@click.option("--stream", metavar="NAME", help="Append to this stream. OUTPUT is then an ingest address or a root.")
@click.option("--again", is_flag=True, help="Append the input even if the stream already has all of it.")
@click.option("--reader", metavar="ADDRESS", help="The daemon's reader address, if a tunnel gives it another port.")
@click.option("--fields", metavar="[NEW=]KEY,...", callback=parsed_by(_renames), help="Choose fields, and rename them.")
@click.option("--one-hot", metavar="KEY,...", callback=parsed_by(comma_list), help="Turn these fields into labels.")
@click.option(
    "--labels", metavar="KEY=A,B|KEY=@FILE", multiple=True, callback=parsed_by(_labels), help="Name a field's classes."
)
@click.option("--split", metavar="NAME", help="Read this split of an input that has several, or 'all'.")
@click.option("--shuffle", metavar="SEED", type=click.IntRange(0), help="Store the samples in random order.")
@click.option("--episodes", is_flag=True, help="Each group or file is an episode.")
@click.option("--episode-start", metavar="KEY", callback=parsed_by(comma_list), help="It marks each first step.")
@click.option("--episode-end", metavar="KEY,...", callback=parsed_by(comma_list), help="Any of them marks a last step.")
@click.option("--sample-per-file", is_flag=True, help="Each file is a time step, and each folder an episode.")
@click.option("--swap-red-blue", is_flag=True, help="ALOHA: encode its JPEG files again, in its loader's colours.")
@click.option("--header/--no-header", default=None, help="CSV: whether the first row names the columns.")
@click.option("--resize", metavar="HEIGHTxWIDTH", callback=parsed_by(_size), help="Images: scale each to this size.")
@click.option(
    "--resample", type=click.Choice(["nearest", "bilinear"]), help="Images: how to resize. Default: by their kind."
)
@click.option("--channels", type=click.IntRange(1, 4), help="Images: 1 is grey, 3 is RGB, 4 is RGBA.")
@click.option(
    "--encoding",
    type=click.Choice(["png", "jpeg", "raw", "h264"]),
    help="Images: jpeg if all are, or else png. Video: png, or from LeRobot into a stream h264.",
)
@click.option(
    "--label-pattern", metavar="REGEX", callback=parsed_by(_pattern), help="Images: its first group is a name's label."
)
@click.option("--skip-unreadable", is_flag=True, help="Images: count those that cannot be read, and go on.")
@click.option("--format", type=click.Choice(SAMPLE_FORMATS), default="tfds", help="Of a dataset.")
@dataset_options
def command(inputs: tuple[str, ...], output: str, as_json: bool, **options: Any) -> None:
    """Convert arrays, episodes, tables, images or TFRecord files to a file, a dataset or a stream.

    INPUT is .npy, .npz, HDF5, Parquet, CSV or TFRecord files; a TFDS, RLDS or LeRobot dataset; or a folder of images,
    with a subfolder for each class. An OUTPUT that ends in .tfrecord or .gz is one file, and any other is a dataset's
    folder.

    \b
        tfstream convert x.npy y.npy train.tfrecord
        tfstream convert radio.h5 data/radio/1.0.0 --fields signal=X,label=Y --one-hot label
        tfstream convert photos/ tcp://127.0.0.1:7450 --stream photos --resize 224x224
        tfstream convert hopper.hdf5 tfstream-data --stream hopper --episode-end terminals,timeouts
    """
    stream = options["stream"]
    if stream is None and is_address(output):
        raise click.UsageError("the output is a daemon's address, so name the stream with --stream")
    if stream is None and (
        output.lower().endswith(tuple(array_formats.BY_SUFFIX)) or table_files.SUFFIX.search(output)
    ):
        raise click.UsageError(
            f"the last argument is the output, which cannot be {output}: convert writes no Parquet, CSV or arrays. "
            "Add one. For Parquet, convert with --stream, and then run `tfstream export --format parquet`"
        )
    kind = "stream" if stream is not None else "file" if _FILE_SUFFIX.search(output) else "dataset"
    write, accepted = _TARGETS[kind]
    context = click.get_current_context()
    for name in sorted({name for _, names in _TARGETS.values() for name in names} - set(accepted)):
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"the output is a {kind}, which takes no --{name.replace('_', '-')}")
    if context.get_parameter_source("seed") is not ParameterSource.DEFAULT and options["splits"] is None:
        raise click.UsageError("--seed only deals out --splits. For a random order, give --shuffle SEED")
    if options["resample"] and not options["resize"]:
        raise click.UsageError("--resample only says how to resize. Give --resize too")
    choice = FieldChoice(options["fields"], options["one_hot"] or [], options["labels"] or {})
    images = ImageOptions(**{name: options[name] for name in ImageOptions._fields})
    episodes = EpisodeOptions(**{name: options[name] for name in EpisodeOptions._fields})
    if episodes.sample_per_file and (episodes.episode_start or episodes.episode_end):
        raise click.UsageError("with --sample-per-file each folder is an episode, so there are no marks to name")
    needs = OutputNeeds(
        split=options["split"],
        keeps_splits=kind == "dataset" and options["splits"] is None,
        keeps_video=kind == "stream" and options["shuffle"] is None,
        keeps_annotations=kind == "stream",
    )

    @functools.cache
    def load() -> Conversion:
        source = open_input(
            InputRequest(inputs, choice, images, episodes, needs, options["header"], options["swap_red_blue"])
        )
        return Conversion(source, choice, options["split"], options["shuffle"])

    with writing_output():
        name, splits = write(output, load, **{name: options[name] for name in accepted})
    source = load().source
    facts = {"output": name, "kind": kind, "splits": splits, "skipped": source.skipped, "notes": source.notes}
    if isinstance(source, EpisodeInput):
        lengths = sum(source.lengths.values(), Counter[int]())
        count, shortest, longest = lengths.total(), min(lengths), max(lengths)
        facts["episodes"] = {"count": count, "shortest": shortest, "longest": longest}
        if not as_json:
            span = f"{shortest} to " * (shortest < longest) + counted(longest, "step")
            source.notes.insert(0, f"The input has {counted(count, 'episode')} of {span}")
    report(facts, "sample", as_json)
