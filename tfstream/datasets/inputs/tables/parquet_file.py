"""A Parquet file as batches of a few MiB, and what tfstream or Hugging Face has noted in it about its columns."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfstream import limits
from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema import json_form
from tfstream.schema.arrow.to_arrow import IMAGE, is_picture, to_array
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.tfrecord.writer_input import BLOCK_BYTES, BLOCK_SAMPLES

_BAD_METADATA = (ValueError, LookupError, TypeError, AttributeError, RecursionError, SchemaError)
# The logical types of Parquet and the extension types of Arrow whose values mean what they are read as.
_UNDERSTOOD = re.compile(
    r"(None|Null|String|JSON|Int|Float16|Decimal|Date|Time|Timestamp)\b|arrow\.(json|fixed_shape_tensor)|datasets\."
)
_STORED_AS = {
    "Interval": "Interval, as months, days and milliseconds in three little-endian uint32",
    "pandas.period": "pandas.period, as the number of periods since 1970",
}


class ParquetFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.notes: list[str] = []
        with self._open() as file:
            self.arrow_schema = file.schema_arrow
            rows = file.metadata.num_rows
            self.unknown_types = _unknown_types(file)
        self._stored: list[str] = self.arrow_schema.names
        self._index = range(0)  # pandas stores a RangeIndex as its bounds. One with a name becomes the last column
        metadata = self.arrow_schema.metadata or {}
        self.exported = Schema(())  # the fields of an export, whose columns still have the types that it gave them
        self.split: str | None = None
        self.added: list[str] = []  # the columns that the export put beside the fields
        self.labels: dict[str, list[str]] = {}
        with contextlib.suppress(*_BAD_METADATA):
            own = json.loads(metadata[b"tfstream"])
            schema = json_form.loads(json.dumps(own["schema"]))
            kept = [(schema.paths[key], field) for key, field in schema.fields.items() if self._holds(key, field)]
            self.exported = Schema(kept, (), schema.empty.items())
            self.split = str(own["split"])
            self.added = list(map(str, own["added"]))
        with contextlib.suppress(*_BAD_METADATA):
            for name, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                    self.labels[name] = feature["names"]
        with contextlib.suppress(*_BAD_METADATA, OverflowError):
            (index,) = json.loads(metadata[b"pandas"])["index_columns"]
            if index["name"] is not None:
                self._index = range(index["start"], index["stop"], index["step"])
                if len(self._index) == rows:
                    self.arrow_schema = self.arrow_schema.append(pa.field(str(index["name"]), pa.int64()))
                else:
                    self.notes.append(
                        f"Files whose pandas index was left out, since it does not fit the rows\n{index['name']}"
                    )
        self.names: list[str] = self.arrow_schema.names

    def batches(self, columns: Collection[int]) -> Iterator[tuple[int, list[Any]]]:
        """A number of rows, and the columns that have these indexes."""
        with self._open() as file:
            # pyarrow takes the name a.b for the member b of a struct a too, so columns are found again by their names.
            names = {index: self._stored[index] for index in columns if index < len(self._stored)}
            unique = len(set(self._stored)) == len(self._stored)
            rest = self._index
            for number in range(file.num_row_groups):
                size = _batch_rows(file.metadata.row_group(number))
                for batch in file.iter_batches(
                    size, [number], [*names.values()] if unique else None, use_threads=False
                ):
                    arrays = {index: batch.column(name if unique else index) for index, name in names.items()}
                    own, rest = rest[: len(batch)], rest[len(batch) :]
                    yield len(batch), [arrays[i] if i in arrays else pa.array(own, pa.int64()) for i in columns]

    def _holds(self, key: str, field: Field) -> bool:
        if self._stored.count(key) != 1:
            return False
        expected = IMAGE if is_picture(field) else to_array(field, np.empty(0, object)).type
        return _type_text(self.arrow_schema.field(key).type) == _type_text(expected)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            options = {"buffer_size": limits.MIB, "pre_buffer": False, "page_checksum_verification": True}
            with pq.ParquetFile(self.path, **options) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise CorruptionError(f"{self.path} cannot be read as Parquet: {error!s:.300}") from None


def _unknown_types(file: Any) -> dict[str, str]:
    """By column, a type in it of which only the stored form is read."""
    fields = file.schema_arrow
    found = {field.name: kind for field in fields for kind in _extensions(field) if not _UNDERSTOOD.match(kind)}
    # pyarrow shows the logical type of a group only in print.
    variants = tuple(f".{name}.metadata" for name in re.findall(r"field_id=\S+ (.+) \(Variant", str(file.schema)))
    for leaf in file.schema:
        kind = "Variant" if f".{leaf.path}".endswith(variants) else str(leaf.logical_type)
        if not _UNDERSTOOD.match(kind):
            found |= {name: kind for name in fields.names if f"{leaf.path}.".startswith(f"{name}.")}
    return {name: _STORED_AS.get(kind, kind) for name, kind in found.items()}


def _extensions(field: Any) -> Iterator[str]:
    """The names of the extension types in a field. One that no library has registered is only in the metadata."""
    kind = field.type
    if isinstance(kind, pa.BaseExtensionType):
        yield kind.extension_name
    elif name := (field.metadata or {}).get(b"ARROW:extension:name"):
        yield name.decode(errors="replace")
    for index in range(kind.num_fields):
        yield from _extensions(kind.field(index))


def _type_text(kind: Any) -> str:
    """A type as Parquet gives it back: it names the items of lists, and has no timestamps in seconds."""
    return str(kind).replace("<item:", "<element:").replace("timestamp[s]", "timestamp[ms]")


def _batch_rows(group: Any) -> int:
    """Runs and dictionaries make the stored size far too small a guess, so values are counted too."""
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    size = max(group.total_byte_size, 4 * values, 1)
    return int(min(2 * BLOCK_BYTES * group.num_rows // size + 1, BLOCK_SAMPLES))
