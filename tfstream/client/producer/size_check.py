"""Refuses a sample that its target would refuse for its size. The target's refusal would end the producer."""

from __future__ import annotations

from tfstream import limits
from tfstream.schema.packer import too_large
from tfstream.schema.rows import LENGTH, RowLayout, Rows
from tfstream.store.write.large_record import LargeRecord


def check_sizes(layout: RowLayout, rows: Rows, limit: int) -> None:
    """Raises `SchemaError` for a row that is over `limit`, has too many strings, or would make too large a record."""
    harmless = min(limit, LENGTH.size * limits.SAMPLE_STRINGS)
    if len(rows.data) <= harmless:
        return
    for part in rows.split(harmless, rows.count):
        if len(part.data) > limit:
            raise too_large(len(part.data), limit)
        if len(part.data) > harmless:  # so it is one row
            layout.parse(part.data, 1)
            LargeRecord(layout.values(part.data))
