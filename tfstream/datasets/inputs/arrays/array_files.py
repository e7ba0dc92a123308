"""Files of arrays as an input, in which each row is a sample. They are read block by block."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from tfstream.datasets.episode_keys import EPISODE
from tfstream.datasets.field_choice import FieldChoice
from tfstream.datasets.inputs.array_io.array_formats import format_of
from tfstream.datasets.inputs.array_io.disk_array import Table, blocks_of, reading
from tfstream.datasets.inputs.base import SPLIT_NAMES, TRAIN, Input, InputRequest
from tfstream.errors import BadArgument, RefusedError, SchemaError
from tfstream.schema.batch import Columns
from tfstream.schema.packer import batch_length
from tfstream.schema.schema import Schema
from tfstream.text import first_few

_EPISODES_HINT = "For episodes, give --episodes, --episode-start or --episode-end; for time steps, --sample-per-file"
_SPLIT = "|".join(SPLIT_NAMES)


class ArrayFiles(Input):
    """Files with the same keys are concatenated. Files whose keys all differ are joined, as columns of one table."""

    def __init__(self, request: InputRequest) -> None:
        super().__init__()
        self._tables: dict[str, list[Table]] = {}  # by split
        self._left_out: dict[str, list[str]] = {}  # the names of what was skipped, by its kind
        tables = list(map(self._table_in, request.files))
        for what, names in self._left_out.items():
            self.skip(what, names)
        merged = {key: column for table in tables for key, column in table.items()}
        if len(merged) == sum(map(len, tables)):
            tables = [merged]
        for path, table in zip(request.files, tables, strict=False):
            for split, columns in _splits(table, request.choice).items():
                try:
                    chosen = _chosen(columns, request.choice)
                    self._note_unusable_ids({key: column for key, column in columns.items() if key not in chosen})
                    self._add(split, chosen)
                except BadArgument as error:
                    raise BadArgument(f"{error}{self._link_hint()}") from None
                except SchemaError as error:
                    raise SchemaError(f"{path}: {error}" if len(tables) > 1 else str(error)) from None
        request.note_files(self)
        if len(tables) > 1 and re.search("episode|demo|traj", os.path.basename(request.files[0]), re.IGNORECASE):
            self.notes.append("The files' rows were joined. To keep each file as an episode, give --episodes")

    def _table_in(self, path: str) -> Table:
        format = format_of(path)
        assert format is not None
        with reading(path):
            arrays = list(format.arrays_in(path, self._leave_out))
        table: Table = {}
        for key, column in arrays:
            if not column.shape:
                self._note_unusable_ids({key: column})
                self._leave_out("values with no leading axis", column.where)
            elif table.setdefault(key, column) is not column:
                raise RefusedError(f"{table[key].where} and {column.where} would both be the field {key}")
        if not table:
            raise RefusedError(f"{path} holds no array with a leading axis, so it has no samples{self._link_hint()}")
        return table

    def _leave_out(self, what: str, name: str) -> None:
        self._left_out.setdefault(what, []).append(name)
        if what == "attributes" and name.startswith(f"{EPISODE} of / "):
            self.unusable_ids.append(f"the attribute {name}")

    def _link_hint(self) -> str:
        """For an error about missing arrays, which a skipped link may explain."""
        links = {what: names for what, names in self._left_out.items() if what.startswith("links")}
        return "".join(f". Skipped {what}: {first_few(names)}" for what, names in links.items())

    def _note_unusable_ids(self, unread: Table) -> None:
        self.unusable_ids += [column.where for key, column in unread.items() if key.partition("/")[0] == EPISODE]

    def _add(self, split: str, table: Table) -> None:
        try:
            count = batch_length(table)
        except SchemaError as error:
            raise SchemaError(f"{error}. Choose some of one length with --fields. {_EPISODES_HINT}") from None
        schema = Schema((tuple(key.split("/")), column.field()) for key, column in table.items())
        if not self._tables:
            self.schema = schema
        for key in {**self.schema.fields, **schema.fields}:
            here, before = (s.fields.get(key, "missing") for s in (schema, self.schema))
            if here != before:
                raise SchemaError(f"{key} is {here} in split {split} here, and {before} before. {_EPISODES_HINT}")
        self._tables.setdefault(split, []).append(table)
        self.counts[split] = self.counts.get(split, 0) + count

    def blocks(self, split: str) -> Iterator[Columns]:
        for table in self._tables[split]:
            yield from blocks_of(table)


def _chosen(table: Table, choice: FieldChoice) -> Table:
    """The columns to read. They include `episode_id`, which decides a sample's split even if it is not stored."""
    chosen = {key: table[key] for key in choice.sources(table).values()}
    ids = table.get(EPISODE)
    if ids is not None and len(ids) == len(next(iter(chosen.values()))) and ids.can_be_ids():
        chosen.setdefault(EPISODE, ids)
    return chosen


def _splits(table: Table, choice: FieldChoice) -> dict[str, Table]:
    """The table of each split. Keys such as x_train and x_test, or train/x and test/x, are one field."""
    found: dict[str, Table] = {}
    for key, column in table.items():
        match = re.fullmatch(rf"(?P<split>{_SPLIT})[/_](?P<key>.+)", key)
        match = match or re.fullmatch(rf"(?P<key>.+)_(?P<split>{_SPLIT})", key)
        if match is None:
            return {TRAIN: table}
        found.setdefault(match["split"], {})[match["key"]] = column
    named_in_full = any(old.strip("/") in (*table, *found) for old in (choice.fields or {}).values())
    alike = len({frozenset(columns) for columns in found.values()}) == 1
    return found if len(found) > 1 and alike and not named_in_full else {TRAIN: table}
