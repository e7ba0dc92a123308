"""A Parquet file as batches of a few MiB, and what tfstream or Hugging Face has noted in it about its columns."""

from __future__ import annotations

import contextlib
import json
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


class ParquetFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.notes: list[str] = []
        with self._open() as file:
            self.arrow_schema = file.schema_arrow
        self.names: list[str] = self.arrow_schema.names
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
            self.added = list(own["added"])
        with contextlib.suppress(*_BAD_METADATA):
            for name, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                    self.labels[name] = feature["names"]

    def batches(self, columns: Collection[int]) -> Iterator[tuple[int, list[Any]]]:
        """A number of rows, and the columns that have these indexes."""
        with self._open() as file:
            # pyarrow takes the name a.b for the member b of a struct a too, so columns are found again by their names.
            names = [self.names[index] for index in columns]
            unique = len(set(self.names)) == len(self.names)
            for number in range(file.num_row_groups):
                size = _batch_rows(file.metadata.row_group(number))
                for batch in file.iter_batches(size, [number], names if unique else None, use_threads=False):
                    yield len(batch), [batch.column(key) for key in (names if unique else columns)]

    def _holds(self, key: str, field: Field) -> bool:
        if self.names.count(key) != 1:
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


def _type_text(kind: Any) -> str:
    """A type as Parquet gives it back: it names the items of lists, and has no timestamps in seconds."""
    return str(kind).replace("<item:", "<element:").replace("timestamp[s]", "timestamp[ms]")


def _batch_rows(group: Any) -> int:
    """Runs and dictionaries make the stored size far too small a guess, so values are counted too."""
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    size = max(group.total_byte_size, 4 * values, 1)
    return int(min(2 * BLOCK_BYTES * group.num_rows // size + 1, BLOCK_SAMPLES))
