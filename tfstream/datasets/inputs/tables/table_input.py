"""Parquet or CSV files with the same columns, one after the other. Each row is a sample."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Container, Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from tfstream import limits
from tfstream.client.episodes import signed_id
from tfstream.datasets import origin
from tfstream.datasets.inputs import table_files
from tfstream.datasets.inputs.base import SPLIT_NAMES, TRAIN, Input, InputRequest
from tfstream.datasets.inputs.tables.columns import Column, TypedValues, Values, flattened
from tfstream.datasets.inputs.tables.csv_file import CsvFile
from tfstream.datasets.inputs.tables.image_values import ImageValues
from tfstream.datasets.inputs.tables.parquet_file import ParquetFile
from tfstream.datasets.inputs.tables.text_values import Habits, TextValues
from tfstream.errors import BadArgument, CorruptionError, RefusedError, SchemaError
from tfstream.schema.arrow.from_arrow import from_lists, from_scalars, levels_of
from tfstream.schema.arrow.to_arrow import is_picture
from tfstream.schema.batch import Array, Columns
from tfstream.schema.dtypes import BYTES
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.schema.tree import Path
from tfstream.text import first_few
from tfstream.tfrecord.writer_input import BLOCK_SAMPLES


class _Table:
    """One file. Its columns have distinct `names`, and the folders KEY=VALUE above it add one each, as in Hive."""

    def __init__(self, path: str, request: InputRequest) -> None:
        self.path = path
        self.file = ParquetFile(path) if table_files.is_parquet(path) else CsvFile(path, request.header)
        if len(self.file.names) > limits.FIELDS:
            raise SchemaError(f"{path} has {len(self.file.names)} columns, over the limit of {limits.FIELDS} fields")
        self.names = _distinct(self.file.names)
        given = next((folder for folder in request.paths if path.startswith(os.path.join(folder, ""))), None)
        self.folders = [] if given is None else os.path.relpath(path, given).split(os.sep)[:-1]
        pairs = [unquote(folder).split("=", 1) for folder in self.folders if "=" in folder[1:]]
        self.constants = {key: text.replace("__HIVE_DEFAULT_PARTITION__", "") for key, text in pairs}
        for name in self.names:
            self.constants.pop(name, None)
        self.rows = 0

    def empty_batch(self) -> dict[str, Any]:
        types = self.file.arrow_schema.types if isinstance(self.file, ParquetFile) else [pa.string()] * len(self.names)
        batch = {name: pa.nulls(0, kind) for name, kind in zip(self.names, types, strict=True)}
        return batch | dict.fromkeys(self.constants, pa.nulls(0))

    def keys(self) -> set[str]:
        return {key for name, array in self.empty_batch().items() for key, _, _ in flattened(name, array)}

    def split(self) -> str | None:
        """The split that an export has noted in the file, or that the file or a folder above it is named for."""
        if isinstance(self.file, ParquetFile) and self.file.split:
            return self.file.split
        words = [re.split("[-_.]", os.path.basename(self.path))[0], *self.folders]
        return next((word.lower() for word in words if word.lower() in SPLIT_NAMES), None)

    def batches(self, names: Container[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        own = {name: index for index, name in enumerate(self.names) if name in names}
        for count, arrays in self.file.batches(list(own.values())):
            for start in range(0, count, BLOCK_SAMPLES):
                size = min(BLOCK_SAMPLES, count - start)
                batch = {name: array.slice(start, size) for name, array in zip(own, arrays, strict=True)}
                yield size, batch | {key: pa.repeat(text, size) for key, text in self.constants.items() if key in names}


class TableInput(Input):
    """Only the columns that the request chooses are read, so another cannot make the conversion fail."""

    def __init__(self, request: InputRequest) -> None:
        super().__init__()
        self._remarks: dict[str, list[str]] = {}  # the files or columns under each heading of the report
        tables = [_Table(path, request) for path in request.files]
        self.skip("files with no columns", [table.path for table in tables if not table.names])
        self._tables = [table for table in tables if table.names]
        if not self._tables:
            raise RefusedError(f"{tables[0].path} is empty, so there is nothing to write")
        first = self._tables[0]
        for table in self._tables:
            _require_alike(first, table)
            for remark in table.file.notes:
                self._remark(table.path, remark)
        self._exported = _exported(self._tables)
        csv_files = [table.file for table in self._tables if isinstance(table.file, CsvFile)]
        self._habits = Habits(semicolons=any(file.delimiter == ";" for file in csv_files))
        self._columns: dict[str, Column] = {}  # by key. An export's fields need none
        self._choose(first, request)
        self._survey()
        parquet_files = [table.file for table in self._tables if isinstance(table.file, ParquetFile)]
        for name, kind in {name: kind for file in parquet_files for name, kind in file.unknown_types.items()}.items():
            if name in self._keys:
                self._remark(name, f"Columns whose type no field has, which hold what the file stores\n{kind:.100}")
        self.schema = self._schema(first, every_column=request.choice.fields is None)
        named = [table.split() for table in self._tables]
        self._splits: dict[str, list[_Table]] = {}
        for table, split in zip(self._tables, named, strict=True):
            self._splits.setdefault(split if split and all(named) else TRAIN, []).append(table)
        self.counts = {split: sum(table.rows for table in tables) for split, tables in self._splits.items()}
        if len(self._splits) == 1:
            self.rows_by_file = {table.path: table.rows for table in self._tables}
        for heading, names in self._remarks.items():
            self.note(heading, names)
        request.note_files(self)
        self._read_annotations(request)

    def blocks(self, split: str) -> Iterator[Columns]:
        for table in self._splits[split]:
            rows = 0
            for count, batch in table.batches(self._keys):
                block = {}
                for key, array, _ in self._flat(batch):
                    if key in self.schema.fields:
                        with _naming(table, key):
                            column = self._columns.get(key)
                            block[key] = column.convert(array) if column else _restored(self.schema.fields[key], array)
                rows += count
                yield block
            if rows != table.rows:
                raise CorruptionError(f"{table.path} changed while it was read. Convert it once it is complete")

    def _flat(self, batch: dict[str, Any]) -> Iterator[tuple[str, Any, bool]]:
        for name, array in batch.items():
            yield from [(name, array, False)] if name in self._exported.fields else flattened(name, array)

    def _choose(self, first: _Table, request: InputRequest) -> None:
        """Sets `_keys`: the columns to read, each with the chosen keys that it holds."""
        keys = {name: [key for key, _, _ in self._flat({name: array})] for name, array in first.empty_batch().items()}
        every = [key for inner in keys.values() for key in inner]
        if len(set(every)) < len(every):
            twice = next(key for key in every if every.count(key) > 1)
            raise SchemaError(f"{first.path}: two columns would be the field {twice}. Rename one")
        chosen = set(request.choice.sources(every).values())
        if request.choice.fields is None and isinstance(first.file, ParquetFile):
            self.skip("columns that the export added", [key for key in every if key in first.file.added])
            chosen.difference_update(first.file.added)
        chosen.update({"episode_id"} & set(every))  # it decides the splits
        self._keys = {name: found for name, inner in keys.items() if (found := [k for k in inner if k in chosen])}

    def _survey(self) -> None:
        for table in self._tables:
            for count, batch in table.batches(self._keys.keys() - self._exported.fields.keys()):
                table.rows += count
                for name, column in batch.items():
                    for key, array, holds_files in flattened(name, column):
                        if key not in self._keys[name]:
                            continue
                        if key not in self._columns:
                            is_text = isinstance(table.file, CsvFile) or name in table.constants
                            self._columns[key] = Column(self._values(array, is_text, holds_files))
                        with _naming(table, key):
                            self._columns[key].see(array)
        if not any(table.rows for table in self._tables):
            raise RefusedError(f"{self._tables[0].path} has no rows, so there is nothing to write")
        for column in self._columns.values():
            if isinstance(column.values, TextValues):
                column.values.settle()

    def _values(self, array: Any, is_text: bool, holds_files: bool) -> Values:
        if is_text or pa.types.is_decimal(levels_of(array)[-1].type):
            return TextValues(self._habits, exact=not is_text)
        return ImageValues() if holds_files else TypedValues()

    def _schema(self, first: _Table, every_column: bool) -> Schema:
        given = dict(zip(first.names, first.file.names, strict=True))
        labels = first.file.labels if isinstance(first.file, ParquetFile) else {}
        fields: dict[str, Field] = {}
        empty = []
        for key in (key for inner in self._keys.values() for key in inner):
            if key in self._exported.fields:
                fields[key] = self._exported.fields[key]
                continue
            column = self._columns[key]
            with _naming(first, key):
                field = column.field(functools.partial(self._remark, key))
            name = given.get(key, key)
            if field is None or (not name and isinstance(column.values, TextValues) and column.values.is_blank):
                empty.append(key)
            elif every_column and len(given) > 1 and _is_index(first, key) and field == Field("int64"):
                self.skip("the column of row numbers that pandas adds", [key])
            else:
                if name != key:
                    self._remark(key, f"Columns that were renamed, since their names were empty or taken\n{name!r:.80}")
                fields[key] = _labelled(field, labels.get(key))
        self.skip("columns with no values", empty)
        paths = {key: self._exported.paths.get(key) or _path(key, fields) for key in fields}
        return Schema(((paths[key], field) for key, field in fields.items()), (), self._exported.empty.items())

    def _read_annotations(self, request: InputRequest) -> None:
        """Those of an export go back into a stream, unless the ids of several exports could be mixed up."""
        folders = {os.path.dirname(table.path) for table in self._tables} if len(self._exported) else set()
        files = list(filter(os.path.exists, (origin.path_of(folder, origin.ANNOTATIONS) for folder in sorted(folders))))
        if len(folders) == 1 and request.output.keeps_annotations:
            with contextlib.suppress(RefusedError):  # two of its streams have annotated one id
                by_id = origin.read_annotations(*folders)
                self.annotations = {signed_id(id): values for id, values in by_id.items()}
                return
        self.skip("the annotations of exports", files)

    def _remark(self, name: str, text: str) -> None:
        heading, _, detail = text.partition("\n")
        self._remarks.setdefault(heading, []).append(f"{name}: {detail}" if detail else name)


def _distinct(names: list[str]) -> list[str]:
    """An empty name becomes column_N, and a second x becomes x_2."""
    taken = set(names)
    result: dict[str, None] = {}
    for index, name in enumerate(names):
        if not name or name in result:
            stem = name or "column"
            number = 2 if name else index
            while (name := f"{stem}_{number}") in taken:
                number += 1
            taken.add(name)
        result[name] = None
    return list(result)


def _require_alike(first: _Table, table: _Table) -> None:
    if type(table.file) is not type(first.file):
        raise BadArgument(f"of {first.path} and {table.path}, one is Parquet and one is CSV. Convert each by itself")
    if differing := sorted(first.keys() ^ table.keys()):
        raise SchemaError(
            f"{first.path} and {table.path} do not have the same columns: only one has {first_few(differing):.400}. "
            "Convert each by itself"
        )


def _exported(tables: list[_Table]) -> Schema:
    """The fields that an export has declared alike in every file."""
    schemas = [table.file.exported if isinstance(table.file, ParquetFile) else Schema(()) for table in tables]
    first = schemas[0]
    keys = [key for key, field in first.fields.items() if all(other.fields.get(key) == field for other in schemas)]
    return first if len(keys) == len(first) else first.select(keys)


def _restored(field: Field, array: Any) -> Array:
    """A column of an export."""
    if is_picture(field):
        return from_scalars(BYTES, array.flatten()[0])
    if field.dtype.kind not in "mM" and any(level.null_count for level in levels_of(array)):
        raise SchemaError("holds a null, which the export did not write")
    return from_lists(array, field.shape, functools.partial(from_scalars, field.dtype))


def _is_index(table: _Table, key: str) -> bool:
    return key == "__index_level_0__" or (key == table.names[0] and table.file.names[0] in ("", "Unnamed: 0"))


def _labelled(field: Field, labels: list[str] | None) -> Field:
    with contextlib.suppress(SchemaError):  # the names repeat, or the column has become floats
        return field if labels is None else Field(field.dtype, field.shape, labels=labels)
    return field


def _path(key: str, keys: dict[str, Field]) -> Path:
    """A key such as arm/q is nested, unless there is a column arm too."""
    parts = key.split("/")
    inside_another = any("/".join(parts[:end]) in keys for end in range(1, len(parts)))
    return (key,) if inside_another or not all(parts) else tuple(parts)


@contextlib.contextmanager
def _naming(table: _Table, key: str) -> Iterator[None]:
    try:
        yield
    except (SchemaError, pa.ArrowException) as error:
        raise SchemaError(f"{table.path}: {key}: {error!s:.400}. --fields can leave the column out") from None
