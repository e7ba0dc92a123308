"""The format "parquet": one row for each sample, in files named SPLIT-00000-of-00001.parquet.

The columns are those of `to_arrow`, but images stay encoded, in the form that Hugging Face `datasets` shows. A file's
metadata has the schema, from which `tfstream convert` gets back what Arrow's types do not say.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

import numpy as np

import tfstream.schema.arrow  # noqa: F401  # says what to install, before the next import fails

# isort: split
import pyarrow as pa
import pyarrow.parquet as pq

from tfstream import limits
from tfstream.datasets.formats.export import Export
from tfstream.schema import json_form
from tfstream.schema.arrow.to_arrow import IMAGE, OFFSET, free_name, image_array, is_picture, to_array

_GROUP_BYTES = 16 * limits.MIB  # of a row group, which is written and read as a whole
_LEAST_GROUP_BYTES = limits.MIB


def write(export: Export) -> dict[str, int]:
    fields = export.schema.fields
    images = [key for key, field in fields.items() if is_picture(field)]
    added = [free_name(name, fields) for name in (OFFSET, "stream")[: 1 + (export.streams > 1)]]
    types = {key: IMAGE if key in images else to_array(f, np.empty(0, object)).type for key, f in fields.items()}
    features = {key: {"_type": "Image"} for key in images} | {
        key: {"_type": "ClassLabel", "names": field.labels}
        for key, field in fields.items()
        if field.labels and not field.shape and field.dtype == np.int64
    }
    schema = pa.schema(types | dict.fromkeys(added, pa.int64()))
    with contextlib.ExitStack() as stack:
        splits = []
        for name in export.splits:
            own = {"schema": json.loads(json_form.dumps(export.schema)), "split": name, "added": added}
            metadata = {"tfstream": json.dumps(own), "huggingface": json.dumps({"info": {"features": features}})}
            splits.append(stack.enter_context(contextlib.closing(_Split(export, name, schema.with_metadata(metadata)))))
        for block in export.samples(images):
            columns = block.columns
            arrays = [image_array(columns[k]) if k in images else to_array(f, columns[k]) for k, f in fields.items()]
            arrays += [block.offsets, np.full(len(block.offsets), block.stream)][: len(added)]
            table = pa.Table.from_arrays(arrays, schema=schema)
            for index in np.unique(block.splits).tolist():
                members = block.splits == index
                splits[index].add(table if members.all() else table.filter(members))
        return {split.name: split.finish() for split in splits}


class _Split:
    """Writes one split's files. They get their final names once their count is known."""

    def __init__(self, export: Export, name: str, schema: Any) -> None:
        self.name = name
        self._stage = export.stage
        self._shards = export.shards
        self._schema = schema
        # A dictionary pays for scalars, and for pixels, to which Parquet gives four bytes each. Floats only lose time.
        fields = export.schema.fields.items()
        small = [(key, field) for key, field in fields if not field.shape or field.dtype.itemsize <= 1]
        self._in_dictionaries = [key + ".list.element" * len(field.shape) for key, field in small]
        self._group_bytes = max(_GROUP_BYTES // len(export.splits), _LEAST_GROUP_BYTES)
        self._writer: Any = None
        self._counts: list[int] = []  # of rows in each file
        self._file_bytes = 0.0  # of the open file's values, before compression
        self._held: list[Any] = []  # the tables of the next row group
        self._held_bytes = 0

    def add(self, table: Any) -> None:
        row_bytes = table.nbytes / len(table)
        while len(table):
            if self._writer is None:
                self._open()
            fitting = int((self._shards.bytes - self._file_bytes) / row_bytes)
            count = min(len(table), self._shards.samples - self._counts[-1], max(fitting, not self._counts[-1]))
            if count > 0:
                self._held.append(table.slice(0, count))
                self._held_bytes += int(count * row_bytes)
                self._file_bytes += count * row_bytes
                self._counts[-1] += count
                table = table.slice(count)
            if len(table) or self._held_bytes >= self._group_bytes or len(self._held) >= 1024:
                self._write_group()
            if len(table):
                self.close()

    def finish(self) -> int:
        """Returns the number of rows."""
        self._write_group()
        self.close()
        for number in range(len(self._counts)):
            os.rename(self._path(number), f"{self._path(number)}-of-{len(self._counts):05}.parquet")
        return sum(self._counts)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _path(self, number: int) -> str:
        return os.path.join(self._stage, f"{self.name}-{number:05}")

    def _open(self) -> None:
        self._writer = pq.ParquetWriter(
            self._path(len(self._counts)),
            self._schema,
            compression=self._shards.compression or "zstd",
            use_dictionary=self._in_dictionaries,
            write_page_checksum=True,
        )
        self._counts.append(0)
        self._file_bytes = 0

    def _write_group(self) -> None:
        if self._held:
            self._writer.write_table(pa.concat_tables(self._held))
        self._held = []
        self._held_bytes = 0
