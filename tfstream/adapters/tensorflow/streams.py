"""A stream as a tf.data.Dataset. A Reader checks and decodes the records, and TensorFlow takes its columns."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfstream.adapters.ranges import Range
from tfstream.adapters.tensorflow.polling import polled
from tfstream.adapters.tensorflow.tensors import dtype_of, flattened, plain, ragged
from tfstream.client.reader.reader import Start
from tfstream.schema import tree
from tfstream.schema.batch import Array, Batch
from tfstream.tfrecord.discovery.paths import PathLike


def dataset(
    source: PathLike | Sequence[PathLike],
    stream: str,
    *,
    batch_size: int | None = None,
    start: Start | Sequence[Start] = "earliest",
    stop: int | Sequence[int | None] | None = None,
    follow: bool = True,
    fields: str | Iterable[str] | None = None,
    rank: int = 0,
    world_size: int = 1,
    shuffle: int | None = None,
    name: str | None = None,
    on_gap: str = "raise",
    timeout: float | None = None,
    keys: PathLike | None = None,
    positions: bool = False,
) -> Any:
    """A `tf.data.Dataset` of the batches of a `Reader`, which also has the arguments. It waits for the stream.

    The range and the fields are fixed here. A pass that has been read to its end is followed by a whole new one.
    With `positions`, an element is a pair: the batch, and its position as a JSON string.
    """
    whole = Range.of(source, stream, batch_size=batch_size, fields=fields, shuffle=shuffle, on_gap=on_gap)
    whole = whole.changed(start=start, stop=stop, follow=follow, name=name, timeout=timeout, keys=keys)
    whole = whole.changed(rank=rank, world_size=world_size)
    whole = whole.changed(**whole.bounds())
    passes = _Passes(whole, positions)
    schema = passes.schema
    size = batch_size if world_size > 1 and on_gap == "raise" else None  # a single rank's last batch may be short

    def restore(_: Any, position: Any, *parts: Any) -> Any:
        rest = iter(parts)
        columns = {}
        for key, field in schema.fields.items():
            if None in field.shape:
                columns[key] = ragged(next(rest), next(rest), field, size)
            else:
                columns[key] = tf.ensure_shape(next(rest), [size, *field.shape])
        return (schema.nest(columns), position) if positions else schema.nest(columns)

    unconverted = tf.autograph.experimental.do_not_convert
    result = tf.data.Dataset.from_generator(passes.elements, output_signature=passes.signature)
    result = result.filter(unconverted(lambda real, *_: real)).map(unconverted(restore))
    # TensorFlow knows one count for all passes, and a resumed pass is shorter than the later ones.
    if on_gap == "raise" and passes.stored and passes.first_count == passes.later_count is not None:
        result = result.apply(tf.data.experimental.assert_cardinality(passes.first_count))
    return result


class _Passes:
    """The generator behind a dataset. An element is a flat tuple: whether it is real, the position, and the arrays.

    While the stream is idle it yields empty elements that are not real, so that TensorFlow can stop between them.
    """

    def __init__(self, whole: Range, positions: bool) -> None:
        self._range = whole
        self._positions = positions
        with whole.plan() as plan:
            self.stored = plan.is_stored()
            self.schema = plan.schema()
            self.first_count = plan.batch_count()
            self._first_epoch = self._epoch = plan.epoch
        self.later_count = whole.count(self._first_epoch + 1)
        specs = []
        for field in self.schema.fields.values():
            if None in field.shape:
                specs += [tf.TensorSpec([None], dtype_of(field)), tf.TensorSpec([None, len(field.shape)], tf.int64)]
            else:
                specs.append(tf.TensorSpec([None, *field.shape], dtype_of(field)))
        self.signature = (tf.TensorSpec([], tf.bool), tf.TensorSpec([], tf.string), *specs)
        self._idle = (False, "", *(np.empty([0, *spec.shape[1:]], spec.dtype.as_numpy_dtype) for spec in specs))

    def elements(self) -> Iterator[tuple[Any, ...]]:
        epoch = self._epoch
        left = self.first_count if epoch == self._first_epoch else self.later_count
        for batch in polled(self._range.batches(epoch)):
            if batch is None:
                yield self._idle
                continue
            if left is not None and not (left := left - 1):
                self._finish(epoch)  # a caller that knows the count never asks for more
            yield True, json.dumps(batch.position) if self._positions else "", *self._parts(batch)
        self._finish(epoch)

    def _finish(self, epoch: int) -> None:
        self._epoch = max(self._epoch, epoch + 1)  # an older iterator may end after a newer one

    def _parts(self, batch: Batch) -> list[Array]:
        columns = dict(tree.leaves(batch))
        parts: list[Array] = []
        for path, field in self.schema.items():
            parts += flattened(columns[path], field) if None in field.shape else [plain(columns[path], field)]
        return parts
