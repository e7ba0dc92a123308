"""`tfstream inspect`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from tfstream.cli.locations import StreamLocation, locate
from tfstream.cli.options import json_option, keys_option
from tfstream.cli.printing import counted, echo, echo_json, table
from tfstream.client.sources.opening import PATIENCE
from tfstream.client.sources.source_set import SourceSet
from tfstream.datasets.inspect import preview
from tfstream.datasets.inspect import summary as summaries
from tfstream.datasets.inspect.html import page
from tfstream.datasets.inspect.summary import Summary
from tfstream.schema.field import Field
from tfstream.text import size_text

_MOST_ROWS = 12  # of shards or files; --json lists all of them
_MESSAGES = {
    "example": "tf.train.Example",
    "sequence": "tf.train.SequenceExample; read them with tfstream.tfrecord.read_sequences",
    "opaque": "not Examples; read their bytes with tfstream.tfrecord.records",
}


@click.command("inspect")
@click.argument("arguments", metavar="SOURCE STREAM | FOLDER | FILE...", nargs=-1, required=True)
@click.option("--html", metavar="FILE", help="Also write a page with charts and thumbnails, from a bounded sample.")
@keys_option()
@json_option()
def command(arguments: tuple[str, ...], html: str | None, keys: str | None, as_json: bool) -> None:
    """Show the schema, counts and shards of a stream, a dataset or TFRecord files.

    SOURCE is a daemon's reader address, a root or an s3:// URL. FOLDER is that of a stream, of a dataset or of
    files. For files that have no schema, one is suggested. The last lines parse the data with stock TensorFlow.
    """
    if html is not None and not html.lower().endswith((".html", ".htm")) and os.path.lexists(html):
        raise click.UsageError(f"--html would overwrite {html}. Give it a name such as page.html")
    if html is not None and not Path(html).expanduser().parent.is_dir():
        raise click.UsageError(f"--html: the folder of {html} does not exist")
    location = locate(arguments, keys)
    if isinstance(location, StreamLocation):
        with contextlib.closing(SourceSet(location.source, location.name, None, keys, PATIENCE)) as sources:
            summary = summaries.of_stream(sources)
            sample = None if html is None else preview.of_stream(sources.all[0])
    else:
        summary = summaries.of_files(location) if isinstance(location, list) else summaries.of_dataset(location)
        sample = None if html is None else preview.of_files(summary.counts, summary.schema)
    if html is not None and sample is not None:
        summary.problems += [problem for problem in sample.problems if problem not in summary.problems]
        Path(html).expanduser().write_text(page(summary, sample), "utf-8")
    if as_json:
        echo_json(summary.json())
    else:
        echo(*_lines(summary))
    if summary.problems:
        echo(*(f"Error: {problem}" for problem in summary.problems), err=True)
        raise SystemExit(1)


def _lines(summary: Summary) -> Iterator[str]:
    facts = summary.facts
    yield from {"stream": _stream, "dataset": _dataset, "files": _files}[facts["kind"]](facts)
    if summary.schema is not None:
        yield ""
        yield "Suggested schema, from the first records:" if facts.get("suggested") else "Schema:"
        yield from _declaration(summary.schema.nested(), "schema = ", "")
    if facts["tensorflow"]:
        yield ""
        yield "In TensorFlow, from the sealed shards:" if facts["kind"] == "stream" else "In TensorFlow:"
        if facts["kind"] == "stream" and not any(shard["sealed"] for shard in facts["shards"]):
            yield "# No shard is sealed yet, so this finds no file. `tfstream seal` seals the open one."
        yield from facts["tensorflow"].rstrip("\n").split("\n")


def _stream(facts: dict[str, Any]) -> Iterator[str]:
    yield f"Stream {facts['stream']} at {facts['source']}" + (", finished" if facts["finished"] else "")
    yield f"{_totals(facts)}, at offsets {facts['first']} up to {facts['end']}"
    if facts["lost"]:
        yield f"{facts['lost']} more were lost to damage"
    for name, offset in facts["readers"].items():
        yield f"Reader {name} has committed offset {offset}"
    rows = [
        [os.path.basename(s["path"]), s["samples"], size_text(s["bytes"]), s["started"], s["ended"]]
        for s in facts["shards"]
    ]
    yield from _table(["shard", "samples", "size", "first commit", "last commit"], rows)


def _dataset(facts: dict[str, Any]) -> Iterator[str]:
    yield f"Dataset {facts['name']} {facts['version']} in {facts['folder']}"
    yield from str(facts["description"]).strip().splitlines()[:3]
    yield _totals(facts)
    rows = [[name, s["samples"], size_text(s["bytes"]), s["shards"]] for name, s in facts["splits"].items()]
    yield from _table(["split", "samples", "size", "shards"], rows)


def _files(facts: dict[str, Any]) -> Iterator[str]:
    yield _totals(facts, "record") + (f": {_MESSAGES[facts['message']]}" if facts["message"] else "")
    rows = [
        [f["path"], f["samples"], size_text(f["bytes"]), f["compression"] or "none", "yes" if f["index"] else "no"]
        for f in facts["files"]
    ]
    yield from _table(["file", "records", "size", "compression", "index"], rows)
    for part in ("context", "feature_lists"):
        yield from _table([part.replace("_", " "), "kind"], [list(pair) for pair in facts.get(part, {}).items()], None)


def _totals(facts: dict[str, Any], noun: str = "sample") -> str:
    return f"{counted(facts['samples'], noun)} in {size_text(facts['bytes'])}"


def _table(head: list[str], rows: list[list[Any]], most: int | None = _MOST_ROWS) -> Iterator[str]:
    if not rows:
        return
    if most is not None and len(rows) > most:
        rows = [*rows[: most // 2], [f"... {len(rows) - most} more"] + [""] * (len(head) - 1), *rows[-most // 2 :]]
    yield ""
    yield from table([head, *rows])


def _declaration(node: Any, lead: str, indent: str) -> Iterator[str]:
    """The schema as Python, one field a line."""
    comma = "," if indent else ""
    if isinstance(node, Field):
        yield f"{indent}{lead}{node!r}{comma}"
        return
    named = isinstance(node, dict)
    yield f"{indent}{lead}{'{' if named else '('}"
    for name, child in node.items() if named else enumerate(node):
        yield from _declaration(child, f"{name!r}: " if named else "", indent + "    ")
    yield f"{indent}{'}' if named else ')'}{comma}"
