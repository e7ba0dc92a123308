"""`tfstream verify`."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from tfstream.errors import Error
from tfstream.store.format.layout import INDEX, JOURNAL, OPEN, SEALED, parse_file_name
from tfstream.store.repair import verify
from tfstream.text import printable
from tfstream.tfrecord.discovery import paths
from tfstream.wire.sockets import is_address

Shards = dict[str, dict[int, str]]
"""For a stream's folder, the first offsets of the shards that were named, each with the name that was given."""


def subjects(places: tuple[str, ...]) -> tuple[list[str], Shards, list[str], tqdm[Any]]:
    """The streams, the shards and the lone files that the arguments name, and a progress bar over their bytes."""
    if any(map(is_address, places)):
        raise click.UsageError("this needs the files, not a daemon's address. Give its root, on the daemon's host")
    is_stream = functools.cache(lambda folder: any(Path(folder).glob(f"*{JOURNAL}")))
    # A shell's `STREAM/*` also names these, which hold no samples.
    extras = [p for p in places if Path(p).name in ("lock", "readers", "damaged") and is_stream(os.path.dirname(p))]
    named = [place for place in places if place not in extras] or places
    found = [verify.subjects(paths.as_text(place)) for place in named]
    streams, files = ([path for pair in found for path in pair[kind]] for kind in (0, 1))
    # A shell's `data/*` also names what lies beside each file, which is not made of records.
    beside = {companion for file in files for companion in (paths.index_beside(file), paths.schema_path(file))}
    streams, files = list(dict.fromkeys(streams)), [file for file in dict.fromkeys(files) if file not in beside]
    total = verify.size_of(streams, files)
    # Only its journal knows a shard's offsets, and how much of an open one is committed.
    shards: Shards = {}
    lone = []
    for file in files:
        folder, name = os.path.split(file)
        if (parsed := parse_file_name(name)) and parsed[1] in (JOURNAL, OPEN, SEALED, INDEX) and is_stream(folder):
            shards.setdefault(folder or ".", {})[parsed[0]] = file
        else:
            lone.append(file)
    return streams, shards, lone, tqdm(total=total, unit="B", unit_scale=True, leave=False, delay=0.5, disable=None)


@click.command("verify")
@click.argument("places", metavar="ROOT|STREAM_FOLDER|FILE...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(places: tuple[str, ...], as_json: bool) -> None:
    """Check every CRC, index and journal. Exits with 1 if anything is damaged.

    It changes nothing, and is safe while the root is being written.
    """
    streams, shards, files, bar = subjects(places)
    reports = []
    with bar:
        for report, text in _results(streams, shards, files, bar.update):
            reports.append(report)
            if not as_json:
                tqdm.write(text, sys.stdout)
    if as_json:
        click.echo(json.dumps([{"ok": not r.problems, **dataclasses.asdict(r)} for r in reports], indent=2))
    elif not reports:
        click.echo("no streams yet")
    if any(report.problems for report in reports):
        raise SystemExit(1)


def _results(
    streams: list[str], shards: Shards, files: list[str], progress: verify.Progress
) -> Iterator[tuple[verify.Report, str]]:
    def of_shards(folder: str) -> Iterator[verify.Report]:
        for report in verify.verify_shards(folder, progress, shards[folder]):
            yield dataclasses.replace(report, path=shards[folder].get(int(Path(report.path).stem), folder))

    checks: list[tuple[Iterable[str], Callable[[str], Iterable[verify.Report]]]] = [
        (streams, lambda path: [verify.verify_stream(path, progress)]),
        (shards, of_shards),
        (files, lambda path: [verify.verify_file(path, progress)]),
    ]
    for named, check in checks:
        for path in named:
            try:
                yield from ((report, _describe(report)) for report in check(path))
            except (Error, OSError) as error:  # a newer format or a missing permission is nothing to repair
                report = verify.Report(path, 0, [verify.Problem(path, str(error))], [])
                yield report, printable(f"{path}: NOT CHECKED: {error}")


def _describe(report: verify.Report) -> str:
    lost = sum(stop - start for start, stop in report.gaps)
    gaps = f"; {lost} offsets were given up in an earlier repair" if lost else ""
    gaps += "".join(f"; recovery has kept the records of a torn entry in {path}" for path in report.cut)
    if not report.problems:
        return printable(f"{report.path}: ok, {report.records} records{gaps}")
    lines = [f"{report.path}: DAMAGED{gaps}", *(f"  {problem}" for problem in report.problems)]
    lines.append(f"  To see what can be saved: tfstream repair {shlex.quote(report.path)}")
    return "\n".join(map(printable, lines))
