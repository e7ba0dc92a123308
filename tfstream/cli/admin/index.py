"""`tfstream index`: writes the index of each file that has no damage."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click
from tqdm import tqdm

from tfstream.cli.options import json_option
from tfstream.cli.printing import counted, echo, echo_json
from tfstream.errors import Error
from tfstream.store.format.layout import COLUMNS, JOURNAL, SEALED, StreamFolder, parse_file_name, storage_error
from tfstream.store.fs.disk import Disk
from tfstream.store.write.housekeeping import sealing
from tfstream.text import printable
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.index import write_index
from tfstream.tfrecord.io.storage import OpenShard
from tfstream.tfrecord.tfds import tfds_folder


@click.command("index")
@click.argument("sources", metavar="FILE|FOLDER...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="INDEX", help="Where to write the index of one file. Default: beside it.")
@json_option()
def command(sources: tuple[str, ...], output: str | None, as_json: bool) -> None:
    """Write the index of each TFRecord file.

    The index of NAME.tfrecord is NAME.tfindex, the text that the tfrecord package and NVIDIA DALI read.
    Every record is checked. A damaged file gets no index, and does not stop the others.
    A sealed shard in a stream's folder also gets its column file, if it lacks one. The stream may be in use.
    """
    datasets = [tfds_folder.find(paths.as_text(source)) for source in sources]
    files = paths.files_of(found.folder if found else source for found, source in zip(datasets, sources, strict=True))
    for path in files:
        if isinstance(path, OpenShard):
            echo(f"{path} is open, and gets its index when it is sealed", err=True)
    files = [path for path in files if not isinstance(path, OpenShard)]
    if output is not None and len(files) != 1:
        raise click.UsageError(f"--output takes the index of one file, but there are {len(files)}")
    if output is not None and os.path.realpath(paths.as_text(output)) == os.path.realpath(files[0]):
        raise click.UsageError("--output names the file itself. Give the index a name of its own")
    results: list[dict[str, object]] = []
    for path in tqdm(files, unit=" files", leave=False, delay=1, disable=None):
        index = paths.index_path(path) if output is None else paths.as_text(output)
        try:
            count = write_index(path, index)
            if output is None:
                _restore_columns(path)
        except Error as error:
            results.append({"path": path, "error": str(error)})
            tqdm.write(f"Error: {error}", sys.stderr)
        else:
            results.append({"path": path, "index": index, "records": count})
            if not as_json:
                tqdm.write(f"{printable(index)}: {counted(count, 'record')}")
    if as_json:
        echo_json(results)
    if any("error" in result for result in results):
        raise SystemExit(1)


def _restore_columns(path: str) -> None:
    """Does nothing unless `path` is a sealed shard on this host, beside its journal."""
    folder = StreamFolder.at(Path(path).parent)
    first, suffix = parse_file_name(os.path.basename(path)) or (0, "")
    if suffix == SEALED and folder.file(first, JOURNAL).is_file():
        try:
            sealing.restore_columns(folder, first, Disk())
        except OSError as error:
            raise storage_error(f"cannot write {folder.file(first, COLUMNS)}", error) from None
