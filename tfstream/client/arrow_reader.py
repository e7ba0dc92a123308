"""`Stream.to_arrow`: a fixed range of a stream as a `pyarrow.RecordBatchReader`.

Each pass has a `Reader` of its own, since DuckDB pulls batches from its threads while the `Stream` may be in use.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

import tfstream.schema.arrow  # noqa: F401  # says what to install, before the next import fails

# isort: split
import pyarrow as pa

from tfstream.client.annotations import Annotations
from tfstream.client.arguments import integer, skips_gaps
from tfstream.client.reader.reader import Reader
from tfstream.client.selection.condition import Condition
from tfstream.client.sources.feed import Feed
from tfstream.errors import RefusedError
from tfstream.schema import tree
from tfstream.schema.arrow.to_arrow import OFFSET, free_name, to_array
from tfstream.store.state import StreamState, has_steps

Batches = Generator[Any, None, None]


def arrow_reader(feed: Feed, state: StreamState, start: int | None, stop: int | None, **options: Any) -> Any:
    """`options` are a `Reader`'s. The columns are those of `state`, whatever fields the stream gains later."""
    schema = state.schema if options["fields"] is None else state.schema.select(options["fields"])
    stop = state.end if stop is None else min(integer("stop", stop), state.end)
    is_empty = stop <= (state.first if start is None else integer("start", start))
    skips_gaps(options["on_gap"])
    if (condition := Condition.parse(options["where"])) is not None:
        condition.check(state.schema)
        if has_steps(state.schema):
            options["annotations_at"] = Annotations(feed).count()
    options |= {"start": "earliest" if start is None else start, "stop": stop, "follow": False}
    types = {key: to_array(field, np.empty(0, object)).type for key, field in schema.fields.items()}
    arrow_schema = pa.schema({**types, free_name(OFFSET, types): pa.int64()})

    def batches() -> Batches:
        if is_empty:
            return
        with Reader(feed.address, feed.stream, **options) as reader:
            for batch in reader:
                columns = dict(tree.leaves(batch))
                arrays = [to_array(field, columns[path]) for path, field in schema.items()]
                yield pa.RecordBatch.from_arrays([*arrays, pa.array(batch.offsets)], schema=arrow_schema)

    return _ArrowReader(arrow_schema, batches)


class _ArrowReader(pa.ipc.RecordBatchStreamReader):  # type: ignore[misc]
    """A reader that is used up looks like an empty table to Polars and pandas. This one gives each of them all rows.

    pyarrow's own reader of an iterator cannot be subclassed. So this is its reader of a file, which only those use
    that call the C++ object directly. All others get the batches with no copy.
    """

    def __init__(self, schema: Any, new_pass: Callable[[], Batches]) -> None:
        self._new_pass = new_pass
        self._file = _IpcFile(schema, new_pass())
        super().__init__(pa.PythonFile(self._file, "r"))

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self.schema, self._new_pass()).__arrow_c_stream__(requested_schema)

    def read_next_batch(self) -> Any:
        return self._file.next_batch()

    def read_all(self) -> Any:
        if self._file.ended:
            raise RefusedError("this reader has been read to its end. Call to_arrow again for another")
        return pa.Table.from_batches(list(self), self.schema)

    def close(self) -> None:
        self._file.batches.close()
        self._file.ended = True


class _IpcFile(io.RawIOBase):
    """Batches in Arrow's streaming format. Its reader never asks for bytes of two messages at once."""

    def __init__(self, schema: Any, batches: Batches) -> None:
        self.batches = batches
        self.ended = False
        self._error: BaseException | None = None
        self._message = pa.BufferReader(schema.serialize())

    def next_batch(self) -> Any:
        """A generator that has raised seems to have ended, so its error is raised again."""
        if self._error is not None:
            raise self._error
        try:
            return next(self.batches)
        except StopIteration:
            self.ended = True
            raise
        except BaseException as error:
            self._error = error
            raise

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if size and self._message.tell() == self._message.size():
            with contextlib.suppress(StopIteration):
                self._message = pa.BufferReader(self.next_batch().serialize())
        return self._message.read_buffer(size)
