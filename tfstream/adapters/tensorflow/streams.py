"""A stream as a tf.data.Dataset. A Reader checks and decodes the records, and TensorFlow takes its columns."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfstream.adapters.ranges import Range
from tfstream.adapters.tensorflow.polling import polled
from tfstream.adapters.tensorflow.tensors import dtype_of, flattened, plain, ragged
from tfstream.adapters.windows import MASK, all_steps, mask_sizes, step_axis
from tfstream.client.reader.reader import Start
from tfstream.client.sequences.window import EPISODES, Window, WindowArgument
from tfstream.schema import tree
from tfstream.schema.batch import Array, Batch
from tfstream.schema.field import Field, Shape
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
    where: str | None = None,
    annotations_at: int | Sequence[int | None] | None = None,
    window: WindowArgument = None,
    stride: int = 1,
    pad: bool = False,
    by: tuple[str, str] = EPISODES,
    rank: int = 0,
    world_size: int = 1,
    shuffle: int | None = None,
    shuffle_run: int | None = None,
    name: str | None = None,
    on_gap: str = "raise",
    timeout: float | None = None,
    keys: PathLike | None = None,
    positions: bool = False,
) -> Any:
    """A `tf.data.Dataset` of the batches of a `Reader`, which also has the arguments. It waits for the stream.

    The range, the fields and the number of annotations are fixed here. A pass that has been read to its end is
    followed by a whole new one. With `pad`, a batch has its mask under the key "window_mask".
    With `positions`, an element is a pair: the batch, and its position as a JSON string.
    """
    whole = Range.of(source, stream, batch_size=batch_size, fields=fields, shuffle=shuffle, on_gap=on_gap)
    whole = whole.changed(start=start, stop=stop, follow=follow, name=name, timeout=timeout, keys=keys)
    whole = whole.changed(where=where, annotations_at=annotations_at, shuffle_run=shuffle_run)
    whole = whole.changed(rank=rank, world_size=world_size)
    if windows := Window.parse(window, pad, by, stride):
        whole = whole.changed(**windows.dump())
    whole = whole.changed(**whole.bounds())
    passes = _Passes(whole, positions)
    size = batch_size if world_size > 1 and on_gap == "raise" else None  # a single rank's last batch may be short

    def restore(_: Any, position: Any, *parts: Any) -> Any:
        rest = iter(parts)
        batch = passes.schema.nest({key: column.restore(rest, size) for key, column in passes.columns.items()})
        if masks := {name: tf.ensure_shape(next(rest), [size, steps]) for name, steps in passes.masks.items()}:
            batch[MASK] = masks.get(None, masks)
        return (batch, position) if positions else batch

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
            window = plan.window
            self.first_count = plan.batch_count()
            self._first_epoch = self._epoch = plan.epoch
        self.later_count = whole.count(self._first_epoch + 1)
        self.columns = {key: _Column(field, step_axis(window, key)) for key, field in self.schema.fields.items()}
        self.masks = mask_sizes(window, self.schema)
        specs = [spec for column in self.columns.values() for spec in column.specs()]
        specs += [tf.TensorSpec([None, steps], tf.bool) for steps in self.masks.values()]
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
        parts = [part for key, column in self.columns.items() for part in column.parts(columns[self.schema.paths[key]])]
        return parts + [batch.mask if name is None else batch.mask[name] for name in self.masks]


class _Column(NamedTuple):
    """One field on its way to TensorFlow: as dense arrays of all its steps, and for episodes their lengths."""

    field: Field
    axis: Shape  # that windows add

    def specs(self) -> list[Any]:
        shape = self.field.shape
        if None in shape:
            specs = [tf.TensorSpec([None], dtype_of(self.field)), tf.TensorSpec([None, len(shape)], tf.int64)]
        else:
            specs = [tf.TensorSpec([None, *shape], dtype_of(self.field))]
        return specs + [tf.TensorSpec([None], tf.int64)] * (None in self.axis)

    def parts(self, column: Array) -> list[Array]:
        steps = all_steps(column, self.axis)
        parts = list(flattened(steps, self.field)) if None in self.field.shape else [plain(steps, self.field)]
        return [*parts, np.fromiter(map(len, column), np.int64)] if None in self.axis else parts

    def restore(self, parts: Iterator[Any], size: int | None) -> Any:
        """The tensor of a batch of `size` draws, from the next of these parts."""
        field = self.field
        length = self.axis[0] if self.axis else 1
        count = size and length and size * length
        varies = None in field.shape
        if varies:
            steps = ragged(next(parts), next(parts), field, count)
        else:
            steps = tf.ensure_shape(next(parts), [count, *field.shape])
        if not self.axis:
            return steps
        if length is None:
            return tf.RaggedTensor.from_row_lengths(steps, tf.ensure_shape(next(parts), [size]), validate=False)
        if varies:
            return tf.RaggedTensor.from_uniform_row_length(steps, length, size, validate=False)
        return tf.reshape(steps, [size or tf.shape(steps)[0] // length, length, *field.shape])
