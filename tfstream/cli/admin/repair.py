"""`tfstream repair`: shows a plan, and changes nothing until the user agrees."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from tfstream.cli.admin.restore import config_option, open_archive
from tfstream.cli.admin.verify import Targets
from tfstream.cli.options import json_option
from tfstream.cli.printing import echo, echo_json
from tfstream.client.transport.manage import manage
from tfstream.errors import CorruptionError, Error, StorageError
from tfstream.store.archive import download
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import ANNOTATIONS, StreamFolder, is_name
from tfstream.store.fs import archive_notes
from tfstream.store.fs.disk import Disk
from tfstream.store.repair import repair_file, verify
from tfstream.store.repair.repair_stream import Fetch, Repair, RepairPlan
from tfstream.store.repair.salvage_plan import BorrowedSchema
from tfstream.text import printable
from tfstream.wire import messages_pb2 as pb


@dataclass(frozen=True)
class _Step:
    """The repair of one shard or file. `lost` holds ranges of offsets."""

    path: str
    problems: list[verify.Problem]
    action: str
    kept: int
    lost: list[tuple[int, int]]
    run: Callable[[], object]


@click.command("repair")
@click.argument("places", metavar="ROOT|STREAM_FOLDER|FILE...", nargs=-1, required=True)
@click.option("-y", "--yes", is_flag=True, help="Carry out the plan without asking.")
@click.option("--dry-run", is_flag=True, help="Only show the plan.")
@click.option("--no-archive", is_flag=True, help="Do not look for whole copies in the root's archive.")
@config_option
@json_option("Print the plan, and whether it was carried out, as JSON.")
def command(
    places: tuple[str, ...], yes: bool, dry_run: bool, no_archive: bool, config: Path | None, as_json: bool
) -> None:
    """Save every whole record of a damaged stream or file. Shows its plan, and asks before it changes anything.

    A daemon may be running. A shard of which the archive has a whole copy is replaced by that. The damaged
    originals are kept. Offsets never shift: the lost ones become a gap that readers are told about.
    """
    if any("://" in place for place in places):
        raise click.UsageError("repair works on local files. Run it on the host that has the root")
    targets = Targets(places)
    # A shard can be repaired only as part of its stream, and each stream's lock can be taken only once.
    streams = {os.path.realpath(path): path for path in (*targets.streams, *targets.shards)}
    with contextlib.ExitStack() as locks:
        with targets.progress_bar() as bar:
            fetcher = (lambda folder: None) if no_archive else functools.partial(_fetcher, config)
            steps = [step for path in streams.values() for step in _stream_steps(path, locks, fetcher, bar.update)]
            steps += [step for path in targets.files for step in _file_steps(path, bar.update)]
        for step in () if as_json else steps:
            echo(*step.problems, f"  plan: {step.action}")
        asks = steps and not (yes or dry_run or as_json) and sys.stdin.isatty()
        agreed = not dry_run and (yes or bool(asks and click.confirm("Carry out this plan?")))
        for step in steps if agreed else ():
            step.run()
    if as_json:
        echo_json([{**vars(step), "problems": list(map(vars, step.problems)), "run": agreed} for step in steps])
    else:
        echo("nothing to repair" if not steps else "repaired" if agreed else "nothing was changed. Add --yes")
    if steps and not agreed:
        raise SystemExit(1)


@dataclass(frozen=True)
class _Writer:
    """The daemon or the producer that is writing a stream."""

    folder: Path

    def seal(self) -> None:
        manage(self.folder.parent, self.folder.name, pb.Manage(seal=pb.Empty()))

    def take_ready(self) -> None:
        manage(self.folder.parent, self.folder.name, pb.Manage(repair=pb.Empty()))


def _fetcher(config: Path | None, path: Path) -> Fetch | None:
    """Fetches from the archive that the root's daemon has noted, or else from that of the settings."""
    stream = path.parent if path.name == ANNOTATIONS else path
    known = archive_notes.store_of(stream.parent)
    if not is_name(stream.name) or (known is None and config is None):
        return None
    folder = StreamFolder(stream.parent, str(path.relative_to(stream.parent)))
    identity = verify.identity_in(str(path))
    archived = archive_notes.archived_end(folder, identity) if identity else None
    connect = functools.cache(lambda: open_archive(known, config))

    def fetch(first: int, staging: StreamFolder) -> Journal | None:
        try:
            archive = connect()
            return archive and download.fetch_shard(archive[0], folder.name, first, staging, Disk())
        except CorruptionError as error:
            echo(f"the archive's copy is damaged too: {error}", err=True)
        except Error as error:
            if archived is None or first < archived:
                raise StorageError(
                    f"the archive may have a whole copy of shard {first} of {path}, but: {error}. Give this command "
                    "the daemon's AWS_* variables or its --config, or add --no-archive to give up the damaged records"
                ) from None
        return None

    return fetch


def _stream_steps(
    path: str, locks: contextlib.ExitStack, fetcher: Callable[[Path], Fetch | None], progress: verify.OnProgress
) -> Iterator[_Step]:
    folder = Path(path).resolve()
    # An undamaged stream is not locked, so a daemon can go on writing it while another is repaired.
    interrupted = any(StreamFolder.at(folder).staged.glob("*"))
    if not verify.verify_stream(path, progress).problems and not interrupted:
        return
    writer = _Writer(folder) if is_name(folder.name) else None  # those of annotations take turns, and keep no lock
    repair = locks.enter_context(contextlib.closing(Repair(folder, None, writer, fetcher(folder))))
    if interrupted:
        echo(f"{path}: completing a repair that was interrupted", err=True)
    for plan in repair.plan():
        action = _action(plan, repair.originals)
        yield _Step(path, plan.problems, action, plan.kept, plan.lost, functools.partial(repair.carry_out, plan))


def _action(plan: RepairPlan, originals: Path) -> str:
    action = f"rebuild the index and any column file of shard {plan.first}"
    if plan.rewrite:
        gaps = ", ".join(f"{start} to {stop}" for start, stop in plan.lost[:10]) + (", ..." * (len(plan.lost) > 10))
        action = f"rewrite shard {plan.first} with its {plan.kept} whole records"
        if plan.from_archive:
            action = f"replace shard {plan.first} by the archive's copy, whose {plan.kept} records are whole"
        action += f"; offsets {gaps} become a gap" if gaps else "; no offset is lost"
        if gaps and plan.has_video:
            action += "; the video frames after a lost one are gone too, until the next keyframe of their episode"
    if plan.unplaced:
        action += f"; {plan.unplaced} whole records whose offsets are not certain go to unplaced.tfrecord"
    action += f"; keep the originals in {originals}"
    return action + _borrowing(plan.borrowed) if plan.borrowed else action


def _borrowing(borrowed: BorrowedSchema) -> str:
    text = "; take its schema from another shard"
    if borrowed.absent:
        text += f". But its records lack {printable(', '.join(borrowed.absent)):.1000}, so they may be another stream's"
    if borrowed.unknown:
        text += (
            f". But its records also hold {printable(', '.join(borrowed.unknown)):.1000}, which no reader will get "
            "until a producer declares each again, with its dtype and shape as before: "
            "schema={KEY: Field(..., default=...)}"
        )
    return text


def _file_steps(path: str, progress: verify.OnProgress) -> Iterator[_Step]:
    report = verify.verify_file(path, progress)
    if any(problem.file == path for problem in report.problems):
        kept = sum(count for _, count in repair_file.whole_records(path))
        if not kept:
            raise CorruptionError(f"{path} has no whole record. Is it a TFRecord file?")
        action = f"rewrite it with its {kept} whole records; keep the original as .{os.path.basename(path)}.damaged"
        yield _Step(path, report.problems, action, kept, [], functools.partial(repair_file.rewrite, path))
    elif report.problems:
        run = functools.partial(repair_file.reindex, path)
        yield _Step(path, report.problems, "rebuild the index", report.records, [], run)
