"""The reference decoder for one slot: takes its values out of Examples, whichever program wrote them.

A record's part is the bytes that a row would hold for the slot, except that a list of strings stays a list.
The part is None where the record has no value.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tfstream.schema import dtypes
from tfstream.schema.encoding_table import is_packed
from tfstream.schema.field import Field, is_text
from tfstream.schema.rows import Slot
from tfstream.tfrecord.codec import example_bytes
from tfstream.tfrecord.codec.example_bytes import LISTS, Mismatch
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.framing import Records


class Examples:
    """Records whose CRCs were checked. Protobuf parses them only when `table`, the fast path, declines."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self.table = FeatureTable.of(records)
        self._maps: list[Any] | None = None

    def maps(self) -> list[Any]:
        """Each record's map of features."""
        if self._maps is None:
            self._maps = [example.features.feature for example in example_bytes.parse(self.records.payloads())]
        return self._maps


def parts_of(slot: Slot, field: Field, examples: Examples) -> list[Any]:
    """A part for each record."""
    parts = stored_parts(slot, field, examples)
    return _integers(slot, parts) if slot.kind == "int" else parts


def stored_parts(slot: Slot, field: Field, examples: Examples) -> list[Any]:
    """`parts_of`, except that an "int" slot's parts are still runs of varints."""
    runs = examples.table.runs(slot.feature, slot.kind, empty=None in field.shape) if examples.table else None
    return runs or [_part(slot, field, present.get(slot.feature), n) for n, present in enumerate(examples.maps())]


def _integers(slot: Slot, runs: list[Any]) -> list[Any]:
    """Turns runs of varints into parts of the slot's dtype."""
    parts = []
    size = slot.dtype.itemsize
    for values, edges in example_bytes.integers(slot.feature, [run or b"" for run in runs], slot.dtype):
        data = values.view(np.uint8).data
        parts += [data[start * size : stop * size] for start, stop in itertools.pairwise(edges)]
    return [None if run is None else part for run, part in zip(runs, parts, strict=True)]


def _part(slot: Slot, field: Field, feature: Any, index: int) -> Any:
    """The part of one parsed Feature, for `stored_parts`."""
    if feature is None:
        return None
    name = feature.WhichOneof("kind")
    values = feature.bytes_list.value if name == "bytes_list" else name and getattr(feature, name)
    if values and name == LISTS[slot.kind]:
        if slot.kind == "strings":
            return values[:]
        if slot.kind != "raw":
            return example_bytes.packed(values, slot.kind, index)
        if len(values) == 1:
            return values[0]
    plain = not is_text(field) and not is_packed(field)
    if not values:
        if (None in field.shape or 0 in field.shape) and (plain or slot.kind == "strings"):
            return [] if slot.kind == "strings" else b""
        return None
    if name == LISTS[slot.kind]:
        if plain:
            return b"".join(values)
        raise Mismatch(f"{slot.feature}: holds {len(values)} values, not one. Declare Field('bytes', (None,))", index)
    if slot.kind == "raw" and plain and field.encoding is None:
        # Other writers keep small integers, and floats of every width, in lists.
        if name == "int64_list" and field.dtype.kind in "biu":
            with example_bytes.renumbered([index]):
                return _integers(slot, [example_bytes.packed(values, "int", 0)])[0]
        if name == "float_list" and field.dtype.kind in "fV":
            floats = np.frombuffer(example_bytes.packed(values, "float", index), np.float32)
            result, lost = dtypes.cast(floats, field.dtype, rounds=True)
            if not np.any(lost):
                return result.tobytes()
    cure = {"float_list": "'float32'", "int64_list": "'int64'"}.get(name, "'bytes', or with encoding='raw'")
    raise Mismatch(f"{slot.feature}: its {name} does not fit {field!r:.200}. Declare it as {cure}", index)
