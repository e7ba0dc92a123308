"""A table's nested columns as flat ones, and the field of each: from all its values, which it sees in a first pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfstream.errors import SchemaError
from tfstream.schema.arrow.from_arrow import from_lists, is_list, lengths_of, levels_of, shapes_of, text_dtype
from tfstream.schema.arrow.to_arrow import to_lists
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import DType
from tfstream.schema.field import Field, Shape

Note = Callable[[str], None]
"""Takes a heading of the report, under which the column is then listed. A detail may follow after a line break."""

MISSING_NUMBERS = "Columns whose missing values became NaN or NaT, with integers and bools as float64"
MISSING_OTHERS = "Columns whose missing strings or lists became empty ones"
ZONED = "Columns whose times are stored in UTC"


class Values(Protocol):
    """Finds the dtype of a column's elements, and then converts them."""

    def see(self, values: Any) -> None: ...

    def field(self, note: Note) -> Field | None:
        """The field of one element. None leaves the column out."""

    def convert(self, values: Any) -> Array: ...


class Column:
    """Lists that have one length in every row are an axis of a fixed size."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self._sizes: list[set[int]] | None = None  # for each axis, the least and greatest lengths of each batch
        self._null_lists = False
        self._shape: Shape = ()

    def see(self, array: Any) -> None:
        *levels, leaves = levels_of(array)
        if self._sizes is None:
            self._sizes = [set() for _ in levels]
        if len(levels) != len(self._sizes):
            raise SchemaError(f"has {len(levels)} levels of lists, and {len(self._sizes)} in an earlier file")
        for sizes, level in zip(self._sizes, levels, strict=True):
            self._null_lists |= level.null_count > 0
            if len(level) and len(sizes) < 2:
                lengths = lengths_of(level)
                sizes.update((int(lengths.min()), int(lengths.max())))
        self._shape = tuple(max(sizes) or None if len(sizes) == 1 else None for sizes in self._sizes)
        if None in self._shape[1:]:
            shapes_of(levels, self._shape)  # refuses lists that make no array
        self.values.see(leaves)

    def field(self, note: Note) -> Field | None:
        element = self.values.field(note)
        if self._null_lists:
            note(MISSING_OTHERS)
        return Field(element.dtype, self._shape) if element is not None and self._shape else element

    def convert(self, array: Any) -> Array:
        return from_lists(array, self._shape, self.values.convert)


class TypedValues:
    """Numbers, bools, times and strings, which have their type already. Files may differ in its width."""

    def __init__(self) -> None:
        self._dtypes: set[DType] = set()
        self._dtype: DType = np.dtype(float)
        self._nulls = self._zoned = False
        self._largest = 0  # of the integers

    def see(self, values: Any) -> None:
        self._nulls |= values.null_count > 0
        if pa.types.is_null(values.type):
            return
        dtype = text_dtype(values.type)
        dtype = _to_numpy(values[:0]).dtype if dtype is None else dtype
        if dtype.kind == "O":
            raise SchemaError(f"has the type {values.type}, which no field holds")
        for other in self._dtypes:
            if other.kind != dtype.kind and not {other.kind, dtype.kind} <= set("iuf"):
                raise SchemaError(f"is {dtype.name}, and {other.name} in an earlier file")
        self._dtypes.add(dtype)
        self._zoned |= bool(getattr(values.type, "tz", None))
        if dtype.kind in "iu":
            self._largest = max(self._largest, *(abs(bound or 0) for bound in pc.min_max(values).as_py().values()))

    def field(self, note: Note) -> Field | None:
        if not self._dtypes:
            return None
        dtype = np.result_type(*self._dtypes)
        self._dtype = np.dtype(float) if self._nulls and dtype.kind in "biu" else dtype
        if self._dtype.kind == "f" and self._largest > 2**53:
            raise SchemaError(f"has nulls or floats, and integers up to {self._largest}, which a float would round")
        if self._nulls:
            note(MISSING_OTHERS if dtype.kind in "SU" else MISSING_NUMBERS)
        if self._zoned:
            note(ZONED)
        return Field(self._dtype)

    def convert(self, values: Any) -> Array:
        kind = self._dtype.kind
        if kind in "SU":
            values = values.cast(pa.large_string() if kind == "U" else pa.large_binary()).fill_null("")
            return _to_numpy(values)
        if pa.types.is_null(values.type):
            return np.full(len(values), "NaT" if kind in "mM" else np.nan, self._dtype)
        return _to_numpy(values).astype(self._dtype, copy=False)


def _to_numpy(values: Any) -> Array:
    if pa.types.is_time(values.type):  # since midnight
        unit = values.type.unit
        values = values.cast(pa.int32() if unit in ("s", "ms") else pa.int64()).cast(pa.int64()).cast(pa.duration(unit))
    elif pa.types.is_boolean(values.type) and values.null_count:
        values = values.cast(pa.int8())
    array: Array = values.to_numpy(zero_copy_only=False)
    return array


def flattened(key: str, array: Any) -> Iterator[tuple[str, Any, bool]]:
    """The columns with no structs in them that an array holds: each one's key, its array, and whether it holds files.

    A list of structs gives a list for each member. A struct of `bytes` and `path` is how Hugging Face stores a file.
    """
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        if isinstance(kind, pa.FixedShapeTensorType) and len(array) and not array.null_count:
            tensors = array.to_numpy_ndarray()
            yield key, to_lists(tensors, tensors.shape[1:], pa.array), False
        else:
            yield from flattened(key, array.storage)
    elif pa.types.is_dictionary(kind):
        yield from flattened(key, array.dictionary_decode())
    elif pa.types.is_map(kind):
        yield from flattened(key, array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    elif pa.types.is_struct(kind):
        members = dict(zip((member.name for member in kind), array.flatten(), strict=True))
        if members.keys() == {"bytes", "path"} and members["bytes"].type in (pa.binary(), pa.large_binary()):
            yield key, members["bytes"], True
            paths = members["path"]
            yield f"{key}_path", pa.nulls(len(paths)) if paths.null_count == len(paths) else paths, False
            return
        for name, member in members.items():
            yield from flattened(f"{key}/{name}", member)
    elif is_list(kind) or pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        ends = np.append(0, np.cumsum(lengths_of(array)))
        nulls = array.is_null() if array.null_count else None
        for inner_key, items, _ in flattened(key, array.flatten()):
            yield inner_key, pa.LargeListArray.from_arrays(ends, items, mask=nulls), False
    elif pa.types.is_string_view(kind):
        yield key, array.cast(pa.large_string()), False
    elif pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        yield key, array.cast(pa.large_binary()), False
    else:
        yield key, array, False
