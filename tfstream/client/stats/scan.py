"""Reads the selected samples of a stream through `FieldStats`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tfstream import limits
from tfstream.client.arguments import field_names
from tfstream.client.reader.reader import Reader
from tfstream.client.stats.field_stats import FieldStats
from tfstream.errors import BadArgument
from tfstream.progress import progress_bar
from tfstream.schema import tree
from tfstream.schema.batch import Batch, Columns
from tfstream.schema.field import is_text
from tfstream.schema.schema import Schema
from tfstream.store.state import StreamState
from tfstream.tfrecord.discovery.paths import PathLike

_BATCH_ROWS = 64
_BATCH_BYTES = 32 * limits.MIB


def scan(
    source: PathLike,
    stream: str,
    state: StreamState,
    fields: str | Iterable[str] | None,
    where: str | None,
    *,
    keys: PathLike | None,
    timeout: float | None,
    progress: bool | None,
) -> dict[str, FieldStats]:
    """Covers the stream as far as `state` shows it. Samples that are gone are logged and skipped."""
    stats = _for_fields(state.schema, field_names(fields))
    if not stats:
        return stats
    wanted = None if len(stats) == len(state.schema) else list(stats)  # a daemon sends whole records faster
    options: dict[str, Any] = {"fields": wanted, "where": where, "on_gap": "skip", "keys": keys, "timeout": timeout}
    with (
        Reader(source, stream, stop=state.end, batch_size=_batch_size(state.schema), **options) as reader,
        progress_bar(stream, state.end - state.first, progress) as bar,
    ):
        for batch in reader:
            columns = columns_of(batch)
            for key, field_stats in stats.items():
                field_stats.add(columns[key], batch.offsets)
            bar.update(int(batch.offsets[-1]) + 1 - state.first - bar.n)
        bar.update(state.end - state.first - bar.n)
    return stats


def _batch_size(schema: Schema) -> int | None:
    """Each `add` makes a few passes over one sample's elements, so large samples should come many at a time."""
    is_unbounded = any(None in field.shape or field.dtype.kind == "S" for field in schema.fields.values())
    if is_unbounded or schema.sample_bytes * _BATCH_ROWS <= 4 * limits.MIB:
        return None
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // schema.sample_bytes))


def _for_fields(schema: Schema, names: Iterable[str] | None) -> dict[str, FieldStats]:
    """Text is left out, unless it is asked for by its own key."""
    chosen = (schema if names is None else schema.select(names)).fields
    for key in names or ():
        if key in chosen and is_text(chosen[key]):
            raise BadArgument(
                f"{key} holds {chosen[key].dtype.name}, and only numbers, bools and times have statistics"
            )
    return {key: FieldStats(field) for key, field in chosen.items() if not is_text(field)}


def columns_of(batch: Batch) -> Columns:
    """Empty groups are no columns."""
    return {tree.key_of(path): column for path, column in tree.leaves(batch) if not tree.is_branch(column)}
