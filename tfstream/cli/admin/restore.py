"""`tfstream restore`: finds out all that stands in the way first, and then downloads."""

from __future__ import annotations

import contextlib
import os
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import click
from tqdm import tqdm

from tfstream.cli.options import parsed_by
from tfstream.cli.printing import echo
from tfstream.client.transport.manage import ingest_address_of, manage
from tfstream.daemon.config.units import parse_size
from tfstream.errors import Error, RefusedError
from tfstream.limits import GIB
from tfstream.objects.backend import is_url
from tfstream.objects.bucket import Bucket
from tfstream.store.archive import claims
from tfstream.store.archive.listing import holds_stream
from tfstream.store.archive.restore import Restored, StreamRestore
from tfstream.store.format.layout import StreamFolder, check_name, is_name, root_lock
from tfstream.store.fs import archive_notes
from tfstream.store.fs.archive_notes import Store
from tfstream.store.fs.disk import Disk
from tfstream.store.fs.lock import Lock
from tfstream.store.read.root_source import RootSource
from tfstream.text import size_text
from tfstream.wire import messages_pb2 as pb

_Command = TypeVar("_Command", bound=Callable[..., object])
_OUTAGE_SECONDS = 300.0  # that are waited out, once the store has answered


def config_option(command: _Command) -> _Command:
    return click.option(
        "--config",
        type=click.Path(path_type=Path),
        envvar="TFSTREAM_CONFIG",
        help="The daemon's settings, for the archive's endpoint and keys.  [default: the AWS_* variables]",
    )(command)


def open_archive(known: Store | None, config: Path | None) -> tuple[Bucket, Store] | None:
    """The `known` archive, or else the one of the daemon's settings, if they have one."""
    from tfstream.daemon.archiving.archiver import access_of
    from tfstream.daemon.config.loading import load

    flags = {"archive_url": known.url, "archive_endpoint": known.endpoint} if known else {}
    settings = load(config, {**flags, "archive_region": known and known.region}, os.environ).archive
    if settings.url is None:
        return None
    objects = Bucket(settings.url, access_of(settings), _OUTAGE_SECONDS)
    return objects, Store(objects.url, settings.endpoint, settings.region)


@click.command("restore")
@click.argument("url")
@click.argument("root", type=click.Path(path_type=Path))
@click.argument("streams", metavar="[STREAM]...", nargs=-1)
@click.option(
    "--newest",
    metavar="SIZE",
    callback=parsed_by(parse_size),
    help="Download only so much of each stream, and at least one shard. The daemon serves the rest from the archive.",
)
@click.option("--keep-damaged", is_flag=True, help="Copy a damaged shard as it is, for tfstream repair.")
@config_option
def command(
    url: str, root: Path, streams: tuple[str, ...], newest: int | None, keep_damaged: bool, config: Path | None
) -> None:
    """Rebuild streams in ROOT from the archive at URL, as the same streams: saved positions stay valid.

    With no STREAM, it restores all. It overwrites no stream, a daemon may be serving ROOT, and if it is interrupted,
    running it again goes on from there.
    """
    if not is_url(url) or is_url(str(root).replace(":/", "://", 1)):
        raise click.UsageError("give the archive's URL, as in s3://bucket/host-1 or file:///mnt/archive, then a folder")
    archive = open_archive(Store(url), config)
    assert archive is not None
    objects, store = archive
    root = root.expanduser()
    names = list(dict.fromkeys(map(check_name, streams)))
    job = _Job(objects, root)
    for name in names or [n for n in objects.list(objects.url).folders if is_name(n) and not claims.is_set_aside(n)]:
        with job.apart(name):
            job.plan(name, newest, is_named=bool(names))
    if not job.has_found_any:
        raise RefusedError(f"there is no stream in {objects.url}. Give the archive.url of the daemon that wrote it")
    if job.restores or job.unused:
        _refuse_unless_room(root, job.restores)
        job.run(store, keep_damaged)
    if job.has_failed:
        raise SystemExit(1)


class _Job:
    def __init__(self, objects: Bucket, root: Path) -> None:
        self._objects = objects
        self._root = root
        self._disk = Disk()
        self.restores: list[StreamRestore] = []
        self.unused: dict[str, bytes] = {}  # the names that were claimed and got no shard, and by which stream
        self.has_found_any = self.has_failed = False

    @contextlib.contextmanager
    def apart(self, name: str) -> Iterator[None]:
        """What is wrong with one stream does not stop the others. A store or a disk that fails does."""
        try:
            yield
        except Error as error:
            if isinstance(error, TimeoutError):
                raise
            with tqdm.external_write_mode():
                echo(f"{name}: NOT RESTORED: {error}", err=True)
            self.has_found_any = self.has_failed = True

    def plan(self, name: str, newest: int | None, *, is_named: bool) -> None:
        objects, root = self._objects, self._root
        identity = claims.holder(objects, name)
        if identity is None and not is_named:
            return
        self.has_found_any = True
        with contextlib.closing(RootSource(root, name)) as source:
            local = source.refresh() if StreamFolder(root, name).exists() else None
        if identity and not is_named and archive_notes.removal_note(root, identity).exists():
            echo(f"{name}: left out, since it was removed from {root}. Name it to restore it")
        elif identity and local is not None and local.identity != identity:
            raise RefusedError(f"{root} has another stream of this name. Restore into another root, or remove that one")
        elif identity and not holds_stream(objects, f"{objects.url}/{name}"):
            if local is None:
                self.unused[name] = identity
        else:
            restore = StreamRestore(objects, root, name, newest)
            if local is None:
                self.restores.append(restore)
            elif local.end < restore.end:
                raise RefusedError(
                    f"{root} has it up to offset {local.end}, and the archive up to {restore.end}. "
                    "Remove the root's copy with tfstream rm, and restore the stream by its name"
                )
            else:
                echo(f"{name}: {root} has it already")

    def run(self, store: Store, keep_damaged: bool) -> None:
        root, disk = self._root, self._disk
        disk.make_folder(root, in_stream=False)
        disk.make_folder(archive_notes.restoring(root))
        lock = Lock(archive_notes.restore_lock(root), f"the root {root}", "Wait for that restore to end")
        with contextlib.ExitStack() as held:
            held.callback(lock.release)
            if not root_lock(root).exists():  # a daemon notes its own archive
                archive_notes.note_store(root, store, disk)
            for name, identity in self.unused.items():
                archive_notes.note_removal(root, identity, disk)
                echo(f"{name}: no shard of it is in the archive. Producers may begin a new stream of this name")
            for restore in self.restores:
                disk.make_folder(restore.staging)  # a daemon has the producers of these streams wait
            total = sum(restore.size for restore in self.restores)
            bar = held.enter_context(tqdm(total=total, unit="B", unit_scale=True, leave=False, delay=0.5, disable=None))
            counting = threading.Lock()

            def progress(size: int) -> None:
                with counting:
                    bar.update(size)

            for restore in self.restores:
                bar.set_description_str(restore.name, refresh=False)
                with self.apart(restore.name):
                    self._hand_over(restore, restore.run(progress, keep_damaged=keep_damaged))

    def _hand_over(self, restore: StreamRestore, result: Restored) -> None:
        if not claims.is_set_aside(restore.name):
            self._disk.unlink(archive_notes.removal_note(self._root, restore.identity))
        if ingest_address_of(self._root):
            with contextlib.suppress(Error):  # then the daemon opens the stream for its first producer
                manage(self._root, restore.name, pb.Manage(repair=pb.Empty()))  # nothing is ready, so it only opens it
        with tqdm.external_write_mode():
            echo(*_report(restore, result, self._root))


def _report(restore: StreamRestore, result: Restored, root: Path) -> Iterator[str]:
    yield f"{restore.name}: restored offsets {result.first} to {result.end}{', finished' * restore.finished}"
    if restore.is_partial:
        yield "  A daemon with this archive.url serves the earlier ones from the archive"
    if gaps := result.gaps:
        ranges = ", ".join(f"{start} to {stop}" for start, stop in gaps[:10]) + ", ..." * (len(gaps) > 10)
        yield f"  The archive has no records for offsets {ranges}, which are gaps"
    yield from (f"  DAMAGED: {problem}" for problem in result.damaged)
    if result.damaged:
        yield f"  To save its whole records: tfstream repair {shlex.quote(str(root / restore.name))}"


def _refuse_unless_room(root: Path, restores: Sequence[StreamRestore]) -> None:
    """Leaves a daemon's default `min_free`, or a tenth of a small disk."""
    free = Disk().free(next(path for path in (root.absolute(), *root.absolute().parents) if path.exists()))
    spare = min(GIB, free // 10)
    if (needed := sum(restore.room for restore in restores)) > free - spare:
        share = size_text((free - spare) // 2 // len(restores)).replace(" ", "")
        raise RefusedError(
            f"the restore needs {size_text(needed)}, and {root} has {size_text(free)} free, of which "
            f"{size_text(spare)} must stay so. Name fewer streams, or add --newest {share}: the daemon serves the "
            "rest from the archive"
        )
