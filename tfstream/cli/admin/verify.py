"""`tfstream verify`: prints a report for each stream, shard or file as soon as it is checked."""

from __future__ import annotations

import dataclasses
import functools
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from tfstream.cli.options import json_option
from tfstream.cli.printing import echo, echo_json
from tfstream.errors import Error
from tfstream.store.format import annotation
from tfstream.store.format.layout import ANNOTATIONS, COLUMNS, INDEX, JOURNAL, OPEN, SEALED, is_name, parse_file_name
from tfstream.store.repair import verify
from tfstream.text import printable
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.io.storage import storage_of
from tfstream.wire.sockets import is_address


class Targets:
    """The streams (and their annotations), single shards and lone files that the arguments name."""

    def __init__(self, places: Sequence[str]) -> None:
        if any(map(is_address, places)):
            raise click.UsageError("this needs the files, not a daemon's address. Give its root, on the daemon's host")
        self.streams: dict[str, None] = {}  # an ordered set
        self.shards: dict[str, dict[int, str]] = {}  # by stream folder and first offset: the name that was given
        self.files: list[str] = []
        is_stream = functools.cache(lambda folder: any(Path(folder).glob(f"*{JOURNAL}")))
        # A shell's `STREAM/*` also names these, which hold no samples.
        extra = [p for p in places if Path(p).name in ("lock", "readers", "damaged") and is_stream(os.path.dirname(p))]
        files = []
        for path in map(paths.as_text, [place for place in places if place not in extra] or places):
            if (streams := _streams_in(path)) is None:
                files += paths.files_of(path)
            else:
                for stream in streams:
                    self.streams[stream] = None
                    if verify.shard_firsts(annotations := os.path.join(stream, ANNOTATIONS)):
                        self.streams[annotations] = None
        # A shell's `data/*` also names the index and the schema beside each file.
        sidecars = {sidecar for file in files for sidecar in (paths.index_beside(file), paths.schema_path(file))}
        for file in dict.fromkeys(file for file in files if file not in sidecars):
            folder, name = os.path.split(file)
            # A shard is checked against its journal, which knows its offsets and how much of it is committed.
            if (
                (parsed := parse_file_name(name))
                and parsed[1] in (JOURNAL, OPEN, SEALED, INDEX, COLUMNS)
                and is_stream(folder)
            ):
                self.shards.setdefault(folder or ".", {})[parsed[0]] = file
            else:
                self.files.append(file)

    def progress_bar(self) -> tqdm[Any]:
        files = list(self.files)
        for folder, firsts in {**self.shards, **{path: verify.shard_firsts(path) for path in self.streams}}.items():
            files += [verify.shard_path(folder, first, suffix) for first in firsts for suffix in (SEALED, OPEN)]
        total = sum(storage_of(path).size(path) or 0 for path in files)
        return tqdm(total=total, unit="B", unit_scale=True, leave=False, delay=0.5, disable=None)


def _streams_in(path: str) -> list[str] | None:
    """The stream folders of a root, or `path` if it is one. None if it is neither."""
    if verify.shard_firsts(path):
        return [path]
    folders = [os.path.join(path, name) for name in storage_of(path).folders(path) if is_name(name)]
    streams = [folder for folder in folders if verify.shard_firsts(folder)]
    return streams if streams or storage_of(path).exists(os.path.join(path, ".lock")) else None


@click.command("verify")
@click.argument("places", metavar="ROOT|STREAM_FOLDER|FILE...", nargs=-1, required=True)
@json_option()
def command(places: tuple[str, ...], as_json: bool) -> None:
    """Check every CRC, index and journal, of annotations too. Exits with 1 if anything is damaged.

    It changes nothing, and is safe while the root is being written.
    """
    targets = Targets(places)
    reports = []
    with targets.progress_bar() as bar:
        for report, text in _results(targets, bar.update):
            reports.append(report)
            if not as_json:
                tqdm.write(text, sys.stdout)
    if as_json:
        echo_json([{"ok": not report.problems, **dataclasses.asdict(report)} for report in reports])
    elif not reports:
        echo("no streams yet")
    if any(report.problems for report in reports):
        raise SystemExit(1)


def _results(targets: Targets, progress: verify.OnProgress) -> Iterator[tuple[verify.Report, str]]:
    """Each report with its text. A target that cannot be checked does not stop the others."""

    def check(path: str) -> Iterator[verify.Report]:
        if path in targets.streams:
            if (expected := verify.annotations_identity(path)) and verify.identity_in(path) not in (expected, None):
                raise annotation.foreign("it")
            yield verify.verify_stream(path, progress)
        elif named := targets.shards.get(path):
            for first, report in verify.verify_shards(path, progress, named):
                yield dataclasses.replace(report, path=named.get(first, path))
        else:
            yield verify.verify_file(path, progress)

    for path in dict.fromkeys([*targets.streams, *targets.shards, *targets.files]):
        try:
            yield from ((report, _describe(report)) for report in check(path))
        except (Error, OSError) as error:  # a newer format or a missing permission is nothing to repair
            report = verify.Report(path, problems=[verify.Problem(path, str(error))])
            yield report, printable(f"{path}: NOT CHECKED: {error}")


def _describe(report: verify.Report) -> str:
    lost = sum(stop - start for start, stop in report.gaps)
    notes = f"; {lost} offsets were given up in an earlier repair" if lost else ""
    notes += "".join(f"; recovery has kept the records of a torn entry in {path}" for path in report.cut)
    if not report.problems:
        return printable(f"{report.path}: ok, {report.records} records{notes}")
    lines = [f"{report.path}: DAMAGED{notes}", *(f"  {problem}" for problem in report.problems)]
    lines.append(f"  To see what can be saved: tfstream repair {shlex.quote(report.path)}")
    return "\n".join(map(printable, lines))
