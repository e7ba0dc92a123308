"""`tfstream verify`: prints a report for each stream, shard or file as soon as it is checked."""

from __future__ import annotations

import dataclasses
import shlex
import sys
from collections.abc import Iterator
from typing import Any

import click
from tqdm import tqdm

from tfstream.cli.options import json_option
from tfstream.cli.printing import echo, echo_json
from tfstream.errors import Error
from tfstream.store.repair import verify
from tfstream.store.repair.targets import Targets
from tfstream.text import printable
from tfstream.wire.sockets import is_address


def targets_of(places: tuple[str, ...]) -> Targets:
    if any(map(is_address, places)):
        raise click.UsageError("this needs the files, not a daemon's address. Give its root, on the daemon's host")
    return Targets(places)


def progress_bar(targets: Targets) -> tqdm[Any]:
    return tqdm(total=targets.size(), unit="B", unit_scale=True, leave=False, delay=0.5, disable=None)


@click.command("verify")
@click.argument("places", metavar="ROOT|STREAM_FOLDER|FILE...", nargs=-1, required=True)
@json_option()
def command(places: tuple[str, ...], as_json: bool) -> None:
    """Check every CRC, index and journal. Exits with 1 if anything is damaged.

    It changes nothing, and is safe while the root is being written.
    """
    targets = targets_of(places)
    reports = []
    with progress_bar(targets) as bar:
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
