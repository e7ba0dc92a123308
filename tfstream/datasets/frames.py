"""Video as images. A dataset's records are split, shuffled and read singly, so none may depend on another."""

from __future__ import annotations

import itertools

from tfstream.schema.batch import Columns
from tfstream.schema.encoding_table import encoding_of, video_keys
from tfstream.schema.encodings import parallel
from tfstream.schema.field import Field
from tfstream.schema.rows import LENGTH, RowLayout, Rows
from tfstream.schema.schema import Schema


def with_images(schema: Schema, encoding: str) -> Schema:
    """The schema in which each video field holds images of this encoding. Its rows have the same layout."""
    return with_encoding(schema, video_keys(schema.fields), encoding)


def with_encoding(schema: Schema, keys: list[str], encoding: str) -> Schema:
    """The schema in which these fields have this encoding."""
    if not keys:
        return schema
    fields = dict(schema.fields)
    for key in keys:
        old = fields[key]
        fields[key] = Field(
            old.dtype, old.shape, encoding=encoding, default=old.default, doc=old.doc, labels=old.labels
        )
    return Schema(zip(schema.paths.values(), fields.values(), strict=True), schema.inferred, schema.empty.items())


def put_images(layout: RowLayout, rows: Rows, frames: Columns) -> Rows:
    """`rows` with these frames or other values, encoded as `layout` says, in place of what they hold."""
    fields = layout.schema.fields
    places = list(itertools.product(frames, range(rows.count)))
    files = parallel.run(lambda at: encoding_of(fields[at[0]]).pack(fields[at[0]], frames[at[0]][at[1]]), places)
    images = dict(zip(places, files, strict=True))
    result = []
    for number, row in enumerate(rows.singles()):
        head = bytearray(row[: layout.head_size])
        position = layout.head_size
        tail = []
        for slot in layout.tail:
            (size,) = LENGTH.unpack_from(head, slot.offset)
            tail.append(images.get((slot.key, number)) or row[position : position + size])
            LENGTH.pack_into(head, slot.offset, len(tail[-1]))
            position += size
        result.append(b"".join([head, *tail]))
    return layout.collect(result)
