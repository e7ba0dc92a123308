"""The arrays of .npy, .npz and HDF5 files as columns. They are read piece by piece, and nothing is unpickled."""

from __future__ import annotations

import contextlib
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator

from tfstream import limits
from tfstream.datasets.episode_keys import EPISODE
from tfstream.datasets.inputs import hdf5, npy
from tfstream.datasets.inputs.columns import DiskArray
from tfstream.datasets.inputs.field_choice import SPLIT_NAMES, TRAIN, FieldChoice, Input, few
from tfstream.errors import BadArgument, CorruptionError, RefusedError, SchemaError
from tfstream.schema.batch import Columns
from tfstream.schema.packer import batch_length
from tfstream.schema.schema import Schema
from tfstream.tfrecord.discovery.natural_order import in_natural_order
from tfstream.tfrecord.io.storage import storage_of

_MAGIC = {npy.MAGIC: "npy", b"PK\3\4": "npz", b"\x89HDF\r\n\x1a\n": "hdf5"}
_SUFFIXES = {".npy": "npy", ".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5"}
_READERS = {"npy": npy.npy_columns, "npz": npy.npz_columns, "hdf5": hdf5.columns_in}
_FAILURES = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)
_BLOCK_BYTES = limits.MIB
_BLOCK_SAMPLES = 8192
_SPLIT = "|".join(SPLIT_NAMES)


def format_of(path: str) -> str | None:
    by_name = _SUFFIXES.get(os.path.splitext(path)[1].lower())
    if not os.path.isfile(path):
        return by_name if os.path.islink(path) and not os.path.exists(path) else None
    with open(path, "rb") as file:
        start = file.read(520)
    for magic, name in _MAGIC.items():
        if start.startswith(magic) or (name == "hdf5" and start[512:] == magic):  # MATLAB puts 512 bytes first
            return name
    return by_name


def files_in(folder: str) -> list[str]:
    """The array files of a folder, in natural order. One that is named for a TFRecord file only accompanies it."""
    names = set(storage_of(folder).names(folder) or ()) if os.path.isdir(folder) else set()
    found = []
    for name in names:
        stem, suffix = os.path.splitext(name)
        if suffix.lower() in _SUFFIXES and not name.startswith(".") and not (".tfrec" in stem and stem in names):
            found.append(os.path.join(folder, name))
    return in_natural_order(found)


class Arrays(Input):
    """Files with the same keys follow one another, and files with different keys stand side by side."""

    def __init__(self, files: list[str], choice: FieldChoice) -> None:
        super().__init__()
        tables = []
        skipped: dict[str, list[str]] = {}

        def skip(what: str, name: str) -> None:
            skipped.setdefault(what, []).append(name)
            if what == "attributes" and name.startswith(f"{EPISODE} of / "):
                self.unread_ids.append(f"the attribute {name}")

        for path in files:
            table: dict[str, DiskArray] = {}
            with _reading(path):
                found = list(_READERS[str(format_of(path))](path, skip))
            for key, column in found:
                if not column.shape:
                    self._note_unread_ids({key: column})
                    skip("values with no leading axis", column.where)
                elif table.setdefault(key, column) is not column:
                    raise RefusedError(f"{table[key].where} and {column.where} would both be the field {key}")
            if not table:
                raise RefusedError(f"{path} holds no array with a leading axis, so it has no samples{_hint(skipped)}")
            tables.append(table)
        for what, names in skipped.items():
            self.skip(what, names)
        merged = {key: column for table in tables for key, column in table.items()}
        if len(merged) == sum(map(len, tables)):
            tables = [merged]
        self._tables: dict[str, list[dict[str, DiskArray]]] = {}
        for path, table in zip(files, tables, strict=False):
            for split, own in _splits(table, choice).items():
                try:
                    chosen = _chosen(own, choice)
                    self._note_unread_ids({key: column for key, column in own.items() if key not in chosen})
                    self._add(split, chosen)
                except BadArgument as error:
                    raise BadArgument(f"{error}{_hint(skipped)}") from None
                except SchemaError as error:
                    raise SchemaError(f"{path}: {error}" if len(tables) > 1 else str(error)) from None

    def _note_unread_ids(self, unread: dict[str, DiskArray]) -> None:
        self.unread_ids += [column.where for key, column in unread.items() if key.partition("/")[0] == EPISODE]

    def _add(self, split: str, table: dict[str, DiskArray]) -> None:
        try:
            count = batch_length(table)
        except SchemaError as error:
            raise SchemaError(f"{error}. Choose some of one length with --fields") from None
        schema = Schema((tuple(key.split("/")), column.field()) for key, column in table.items())
        if not self._tables:
            self.schema = schema
        for key in {**self.schema.fields, **schema.fields}:
            here, before = (s.fields.get(key, "missing") for s in (schema, self.schema))
            if here != before:
                raise SchemaError(f"{key} is {here} in split {split} here, and {before} before")
        self._tables.setdefault(split, []).append(table)
        self.counts[split] = self.counts.get(split, 0) + count

    def blocks(self, split: str) -> Iterator[Columns]:
        for table in self._tables[split]:
            with contextlib.ExitStack() as stack:
                reads = {}
                for key, column in table.items():
                    with _reading(column.where):
                        reads[key] = column.opened(stack)
                start, step, count = 0, 1, batch_length(table)
                while start < count:
                    stop, block = min(start + step, count), {}
                    for key, read in reads.items():
                        with _reading(table[key].where):
                            block[key] = read(start, stop)
                    yield block
                    size = sum(c.nbytes + (sum(map(len, c.flat)) if c.dtype == object else 0) for c in block.values())
                    start, step = stop, min(_BLOCK_BYTES * step // (size + 1) + 1, 8 * step, _BLOCK_SAMPLES)


def _chosen(table: dict[str, DiskArray], choice: FieldChoice) -> dict[str, DiskArray]:
    """The columns to read. The episode's id decides a sample's split even if it is not stored."""
    chosen = {key: table[key] for key in choice.sources(table).values()}
    ids = table.get(EPISODE)
    if ids is not None and len(ids) == len(next(iter(chosen.values()))) and ids.holds_keys():
        chosen.setdefault(EPISODE, ids)
    return chosen


def _hint(skipped: dict[str, list[str]]) -> str:
    return "".join(f". Skipped {what}: {few(names)}" for what, names in skipped.items() if what.startswith("links"))


def _splits(table: dict[str, DiskArray], choice: FieldChoice) -> dict[str, dict[str, DiskArray]]:
    """Keys such as x_train and x_test, or train/x and test/x, are one field in two splits."""
    found: dict[str, dict[str, DiskArray]] = {}
    for key, column in table.items():
        match = re.fullmatch(rf"(?P<split>{_SPLIT})[/_](?P<key>.+)", key)
        match = match or re.fullmatch(rf"(?P<key>.+)_(?P<split>{_SPLIT})", key)
        if match is None:
            return {TRAIN: table}
        found.setdefault(match["split"], {})[match["key"]] = column
    named_in_full = any(old.strip("/") in (*table, *found) for old in (choice.fields or {}).values())
    alike = len({frozenset(own) for own in found.values()}) == 1
    return found if len(found) > 1 and alike and not named_in_full else {TRAIN: table}


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except RefusedError:
        raise
    except _FAILURES as error:
        raise CorruptionError(f"cannot read {where}: {error}") from None
