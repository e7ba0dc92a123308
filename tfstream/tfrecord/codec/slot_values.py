"""Takes one slot's values out of parsed Examples, whoever wrote them.

The part of a record is what a row would hold for the slot, except that a list of strings stays a list.
It is None where the record has no value.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tfstream.schema import dtypes
from tfstream.schema.field import Field, is_text
from tfstream.schema.rows import Slot
from tfstream.tfrecord.codec import example_bytes
from tfstream.tfrecord.codec.example_bytes import LISTS, Mismatch
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.framing import Records


class Examples:
    """Checked records, parsed no further than their features require."""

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
    key, kind = slot.feature, slot.kind
    runs = examples.table and examples.table.runs(key, kind, empty=None in field.shape)
    if runs:
        return _integers(slot, runs) if kind == "int" else runs
    maps = examples.maps()
    parts: list[Any] = []
    if kind in ("float", "int"):
        name, packed = LISTS[kind], example_bytes.packed
        for index, present in enumerate(maps):
            feature = present.get(key)
            body = None if feature is None else getattr(feature, name)
            parts.append(packed(body, kind, index) if body else _unusual(slot, field, feature, index))
        return _integers(slot, parts) if kind == "int" else parts
    for index, present in enumerate(maps):
        feature = present.get(key)
        values: Any = () if feature is None else feature.bytes_list.value
        if kind == "raw" and len(values) == 1:
            parts.append(values[0])
        elif kind == "strings" and values:
            parts.append(values[:])
        else:
            parts.append(_unusual(slot, field, feature, index))
    return parts


def _integers(slot: Slot, runs: list[Any]) -> list[Any]:
    parts, size = [], slot.dtype.itemsize
    for values, edges in example_bytes.integers(slot.feature, [run or b"" for run in runs], slot.dtype):
        data = values.view(np.uint8).data
        parts += [data[start * size : stop * size] for start, stop in itertools.pairwise(edges)]
    return [None if run is None else part for run, part in zip(runs, parts, strict=True)]


def _unusual(slot: Slot, field: Field, feature: Any, index: int) -> Any:
    """The part of a feature that is absent, is empty, has several values for one, or is of another kind."""
    if feature is None:
        return None
    name = feature.WhichOneof("kind")
    values = feature.bytes_list.value if name == "bytes_list" else name and getattr(feature, name)
    plain = not is_text(field) and field.encoding in (None, "raw")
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
