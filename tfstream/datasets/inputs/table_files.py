"""Finds Parquet and CSV files. It needs no pyarrow, since every input passes through here."""

from __future__ import annotations

import glob
import os
import re

from tfstream.datasets.inputs.array_io import array_formats
from tfstream.errors import BadArgument
from tfstream.tfrecord.discovery import sidecars
from tfstream.tfrecord.discovery.natural_order import in_natural_order

SUFFIX = re.compile(r"\.(parquet|pq|[ct]sv(\.gz)?)$", re.IGNORECASE)


def is_parquet(path: str) -> bool:
    """By its first bytes, and failing that by its suffix."""
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1" or path.lower().endswith((".parquet", ".pq"))


def tables_in(paths: list[str]) -> list[str]:
    """The tables of these files, folders and globs. There are none unless each of them has some."""
    found = [_in_folder(path) if os.path.isdir(path) else _matches(path) for path in paths]
    if all(found):
        return [file for files in found for file in files]
    if any(found) and not any(map(_holds_samples, filter(os.path.isfile, paths))):
        other = paths[found.index([])]
        fault = "is not a Parquet or CSV file, as the other inputs are" if os.path.exists(other) else "does not exist"
        raise BadArgument(f"{other} {fault}")
    return []


def _matches(path: str) -> list[str]:
    files = [path] if os.path.lexists(path) else in_natural_order(glob.glob(path, recursive=True))
    tables = [file for file in files if os.path.isfile(file) and (SUFFIX.search(file) or is_parquet(file))]
    return tables if len(tables) == len(files) else []


def _in_folder(folder: str) -> list[str]:
    """Its Parquet files at any depth, or else its CSV files. A table beside arrays or records only describes them."""
    tables = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        for path in (os.path.join(parent, name) for name in names if not name.startswith((".", "_"))):
            if SUFFIX.search(path):
                tables.append(path)
            elif os.path.isfile(path) and _holds_samples(path):
                return []
    return in_natural_order(list(filter(is_parquet, tables)) or tables)


def _holds_samples(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name.endswith(tuple(array_formats.BY_SUFFIX)) or ".tfrec" in name or sidecars.starts_with_record(path)
