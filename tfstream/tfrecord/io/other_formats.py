"""Names what a file or a folder holds when that is not TFRecord, and says what to do with it.

Readers ask only after they have failed, so this never decides what is read. In any doubt there is no name, and a
damaged TFRecord file is then reported as damaged.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
from typing import NamedTuple

from tfstream.errors import CorruptionError, Error
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.io.compression import Decompressed
from tfstream.tfrecord.io.storage import storage_of

_HEAD_BYTES = 1 << 16
_PROBED_FILES = 16  # of a folder

_CONVERT = "Only `tfstream convert` reads it: convert it first"
_QUERY = f"{_CONVERT}. Outside tfstream, DuckDB, Polars and pandas read it as it is"
_WRITE = "give its arrays to tfstream.datasets.write or to a Producer"
_UNPACK = "tfstream does not support it. Unpack it, and give the files that it holds"


class _Format(NamedTuple):
    start: bytes  # a regular expression for a file's first bytes
    name: str
    cure: str
    suffix: str = ""  # a regular expression that the end of its name has to match too


def _load(how: str) -> str:
    return f"tfstream does not support it. Read it with {how}, and {_WRITE}"


_PICKLED = f"tfstream does not support it, since loading it can run code. If you trust it, load it and {_WRITE}"
_ZIP = rb"PK\x03\x04"
# A record's length has zeros in it, so no TFRecord file passes for text. In UTF-16, text has them too.
_TEXT = rb"(?:[^\x00-\x08\x0e-\x1a]{5,}\Z|\xff\xfe(?:[^\0]\0){3}|\xfe\xff(?:\0[^\0]){3})"
_LEAD = rb"(?=" + _TEXT + rb")(?:\xef\xbb\xbf)?\s*"
_ZARR = _Format(b"", "a Zarr store", _load("zarr"))
_LEROBOT = _Format(b"", "a LeRobot dataset", f"{_CONVERT}. Outside tfstream, LeRobotDataset reads it as it is")
_PLAIN_TEXT = _Format(_TEXT, "plain text", f"A table has to be named .csv or .tsv. Otherwise parse it, and {_WRITE}")

# The first that matches names a file.
_FORMATS = [
    _Format(rb"\x93NUMPY", "a .npy file", _CONVERT),
    _Format(_ZIP + rb".{26}[^\0]{1,300}?\.npy", "a .npz file", _CONVERT),
    _Format(rb"(?:.{512})?\x89HDF\r\n\x1a\n", "an HDF5 file", _CONVERT),
    _Format(rb"PAR1", "a Parquet file", _QUERY),
    _Format(_TEXT, "a CSV file", _CONVERT, r"\.[ct]sv(\.gz)?"),
    _Format(
        rb"\x89PNG\r\n|\xff\xd8\xff[\xdb-\xfe].[^\0]|GIF8[79]a|RIFF....WEBP|II\*\0[^\0]|MM\0\*",
        "an image",
        "Only `tfstream convert` reads images: give it their folder",
    ),
    _Format(_ZIP + rb".{26}[^\0]{0,300}?/data\.pkl", "a PyTorch file", _PICKLED),
    _Format(rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02-\x05][\]}()cXBC\x8a].{1,4}[^\0]", "a pickle", _PICKLED),
    _Format(rb"[(c\]}]", "a pickle", _PICKLED, r"\.(pkl|pickle)"),
    _Format(_ZIP, "a spreadsheet", "tfstream does not support .xlsx or .ods. Save it as CSV", r"\.(xls[xm]|ods)"),
    _Format(rb"\xd0\xcf\x11\xe0", "a spreadsheet", "tfstream does not support .xls. Save it as CSV", r"\.xls"),
    _ZARR._replace(start=_ZIP, suffix=r"\.zarr\.zip"),
    _Format(_ZIP + rb"|PK\x05\x06", "a zip archive", _UNPACK),
    _Format(rb".{257}ustar", "a tar archive, such as a shard of WebDataset", _UNPACK),
    _Format(rb"BZh[1-9]1AY", "a bzip2 file", _UNPACK),
    _Format(rb"\xfd7zXZ\0", "an xz file", _UNPACK),
    _Format(rb"\x28\xb5\x2f\xfd", "a Zstandard file", _UNPACK),
    _Format(rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    _Format(rb"\x89MCAP", "an MCAP file", _load("mcap")),
    _Format(rb"#ROSBAG", "a ROS bag", _load("rosbags")),
    _Format(rb"SQLite format 3\0", "a ROS 2 bag in SQLite", _load("rosbags"), r"\.db3"),
    _Format(rb"SQLite format 3\0", "an SQLite database", "tfstream does not support it. Save its table as CSV"),
    _Format(rb'.{4}\0{4}\{\s*"[ -~]{4}', "a safetensors file", _load("safetensors")),
    _Format(rb".{4}ftyp", "an MP4 video", _load("PyAV")),
    _Format(rb"\x1a\x45\xdf\xa3|RIFF....AVI ", "a video", _load("PyAV")),
    _Format(rb"RIFF....WAVE", "a WAV file", _load("soundfile")),
    _Format(rb"CDF[\x01\x02\x05]", "a classic NetCDF file", _load("xarray")),
    _Format(rb"# vtk DataFile|\s*(?:<\?xml[^>]*>\s*)?<VTKFile", "a VTK file", _load("pyvista")),
    _Format(rb"MATLAB 5", "a MATLAB .mat file", _load("scipy.io.loadmat") + ". Or save it with -v7.3, which is HDF5"),
    _Format(
        rb"ARROW1|FEA1|\xff{4}..\0\0\x10\0\0\0",
        "an Arrow IPC (Feather) file",
        "tfstream does not support it. Save it as Parquet, with pyarrow",
    ),
    _Format(rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord or Riegeli file", _load("array_record")),
    _Format(
        rb"ORC(?!.?\0{4})(?=.*[\0-\x08])",
        "an ORC file",
        "tfstream does not support it. Save it as Parquet, with pyarrow",
    ),
    _Format(
        rb".{8}DUCK", "a DuckDB database", "tfstream does not support it. In DuckDB, COPY a table TO 'table.parquet'"
    ),
    _Format(rb"Obj\x01", "an Avro file", _load("fastavro")),
    _Format(rb"RRF[0-9]", "a Rerun recording", _load("rerun")),
    _Format(rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file itself, with `git lfs pull`"),
    _Format(_LEAD + rb"(?i:<!doctype html|<html)", "an HTML page", "If it is a failed download, fetch the file again"),
    _Format(_LEAD + rb'(?:\{\s*["}]|\[\s*[-\d"{\[\]])', "JSON or JSON Lines", _load("json")),
    _PLAIN_TEXT,
]


class OtherFormat(CorruptionError):
    """A file is not a TFRecord file at all, so there is nothing to repair."""


def refuse(path: str) -> None:
    """Raises `OtherFormat` if the file's format is known to be another."""
    if (found := _format_of(path)) is not None:
        raise OtherFormat(f"{path} is {found.name}, not a TFRecord file. {found.cure}") from None


def about_file(path: str) -> str:
    """Sentences to add to an error, about a file of another format. They may be none."""
    found = _format_of(path)
    return "" if found is None else f". It is {found.name}. {found.cure}"


def about_folder(folder: str, names: list[str]) -> str:
    """Sentences to add to an error, about a folder with these files and no TFRecord file. They may be none."""
    storage = storage_of(folder)
    if storage.size(os.path.join(folder, "meta", "info.json")) is not None:
        return f". It is {_LEROBOT.name}. {_LEROBOT.cure}"
    if {".zarray", ".zgroup", "zarr.json"}.intersection(names):
        return f". It is {_ZARR.name}. {_ZARR.cure}"
    if "_tfstream.origin.json" in names:
        return f". It is a Parquet dataset that tfstream exported. {_QUERY}"
    names = [*names, *_in_first_partition(folder)]
    # One file of each suffix is enough. Notes and metadata are text, so any other format says more.
    by_suffix = {os.path.splitext(name)[1]: name for name in sorted(names, reverse=True) if not name.startswith(".")}
    probed = ((name, _format_of(os.path.join(folder, name))) for name in sorted(by_suffix.values())[:_PROBED_FILES])
    known = [(name, found) for name, found in probed if found is not None and found is not _PLAIN_TEXT]
    if not known:
        return ""
    name, found = min(known, key=lambda pair: _FORMATS.index(pair[1]))
    return f". {name} in it is {found.name}. {found.cure}"


def _in_first_partition(folder: str) -> list[str]:
    """The files that lie deepest in the first of the folders KEY=VALUE, into which a table is partitioned."""
    first = min(glob.glob("*=*/", root_dir=folder), default=None)
    if first is None:
        return []
    inner = os.path.join(folder, first)
    return [first + name for name in _in_first_partition(inner) or glob.glob("*", root_dir=inner)]


def _format_of(path: str) -> _Format | None:
    storage = storage_of(path)
    head = b""
    with contextlib.suppress(Error, OSError):
        if storage.size(path) is None:  # the start of a pipe cannot be read again
            return None
        with storage.stream(path) as file:
            head = file.read(_HEAD_BYTES)
        with storage.stream(path) as file:
            content = Decompressed(file)
            inflated = b""
            while len(inflated) < _HEAD_BYTES and (more := content.read(_HEAD_BYTES - len(inflated))):
                head = inflated = inflated + more
    if framing.length_in(head) is not None:
        return None
    named = (each for each in _FORMATS if re.search(f"{each.suffix}$", path, re.IGNORECASE))
    found = next((each for each in named if re.match(each.start, head, re.DOTALL)), None)
    # Damage can look like text, so a TFRecord file's name outweighs that.
    return None if found is _PLAIN_TEXT and ".tfrec" in os.path.basename(path) else found
