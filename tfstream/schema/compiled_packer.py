"""The fast paths of `Packer.row` and `Packer.rows`: generates functions with straight-line code for a schema.

`send` is called for every step of a simulation, and this packs a small sample 20 to 30 times as fast as
`Packer.general_row`. A function only recognises values that need no conversion. It hands any other value or nesting
to the general code, which alone decides what is refused. Keys reach the generated source as variables, never as text.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfstream.errors import SchemaError
from tfstream.limits import KIB
from tfstream.schema.batch import Array
from tfstream.schema.field import Field
from tfstream.schema.rows import COPY_BYTES, Buffer, RowLayout, Rows, array_bytes, is_plain_bytes, is_plain_vector

_CODES = {np.dtype(code).name: code for code in "?bBhHiIqQd"}
# In a larger batch the copies are the cost, and the general code makes them faster.
_SMALL_BATCH_ROWS = 256
_SMALL_BATCH_BYTES = 64 * KIB


class _Unusual(Exception):
    """Leaves the work to the general code, as for anything not nested in plain dicts and tuples as the schema is."""


class _FieldCode(NamedTuple):
    """The expressions for a field's head and tail. With no `struct` code, the head is joined as it is."""

    code: str | None
    head: str
    tail: str = ""


def compile_row_function(
    layout: RowLayout,
    value: Callable[[str, Any], tuple[Buffer, Buffer]],
    general: Callable[[Any], Buffer],
    longest: int,
    join: Callable[[Any], Buffer],
) -> Callable[[Any], Any]:
    """A function with the same results as `general`, which it calls for an unusual sample.

    It calls `value` for the head and tail of an unusual value, or of a varying one of more than `longest` bytes.
    `join` makes the row of its parts.
    """
    if not len(layout.schema):
        return general
    source = _RowFunction(layout, longest)
    source.names.update(value=value, join=join)
    source.finish([source.pack(key) for key in layout.schema.fields])
    return source.compile(general)


def compile_rows_function(
    layout: RowLayout, fit: Callable[[str, Any], Array], general: Callable[[Any], Rows]
) -> Callable[[Any], Rows]:
    """A function with the same results as `general`, which it calls for all but small batches of arrays.

    It calls `fit` for a column that needs a conversion or a check of its values.
    """
    if layout.tail or not 0 < layout.head_size <= COPY_BYTES:
        return general
    source = _Function(layout)
    source.names.update(fit=fit, empty=np.empty, Rows=Rows)
    columns = [(source.variables[key], key, field) for key, field in layout.schema.fields.items()]
    first = columns[0][0]
    source.lines += [
        f"count = len({first}) if type({first}) is ndarray and {first}.ndim else 0",
        f"if not 0 < count <= {min(_SMALL_BATCH_ROWS, _SMALL_BATCH_BYTES // layout.head_size)}: raise Unusual",
    ]
    for v, _, field in columns:
        shape = f"(count, {', '.join(map(str, field.shape))})"
        source.lines.append(f"if type({v}) is not ndarray or {v}.shape != {shape}: raise Unusual")
    head = np.dtype([(v, field.dtype, field.shape) for v, _, field in columns])
    source.lines.append(f"heads = empty(count, {source.name(head)})")
    for v, key, field in columns:
        usual = "False" if field.labels else f"{v}.dtype is {source.name(field.dtype)}"
        source.lines.append(f"heads['{v}'] = {v} if {usual} else fit({source.name(key)}, {v})")
    source.lines.append("return Rows(heads.tobytes(), count)")
    return source.compile(general)


class _Function:
    """The source lines of a function, and the globals that they use. It begins by taking its argument apart."""

    def __init__(self, layout: RowLayout) -> None:
        self.lines: list[str] = []
        self.variables: dict[str, str] = {}
        self.names: dict[str, Any] = {"array_bytes": array_bytes, "ndarray": np.ndarray, "Unusual": _Unusual}
        self.visit(layout.schema.nest({key: key for key in layout.schema.fields}), "given")

    def compile(self, general: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """The function, which calls `general` if its own lines give up."""
        body = "\n        ".join(self.lines)
        refusals = f"except {self.name((_Unusual, SchemaError, struct.error, OverflowError, KeyError))}: pass"
        fallback = f"return {self.name(general)}(given)"
        exec(f"def pack(given):\n    try:\n        {body}\n    {refusals}\n    {fallback}", self.names)
        function: Callable[[Any], Any] = self.names["pack"]
        return function

    def name(self, value: Any) -> str:
        """Makes `value` a global of the function, and returns its name."""
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def visit(self, node: Any, variable: str) -> None:
        """Binds every leaf below `node` to a variable."""
        if isinstance(node, str):
            self.variables[node] = variable
            return
        if node is None:
            self.lines.append("raise Unusual")
            return
        kind = "dict" if isinstance(node, dict) else "tuple"
        self.lines.append(f"if type({variable}) is not {kind} or len({variable}) != {len(node)}: raise Unusual")
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            inner = f"v{len(self.lines)}"
            self.lines.append(f"{inner} = {variable}[{self.name(name)}]")
            self.visit(child, inner)


class _RowFunction(_Function):
    def __init__(self, layout: RowLayout, longest: int) -> None:
        super().__init__(layout)
        self.longest = longest
        self.schema = layout.schema
        self.slots = {slot.key: slot for slot in layout.slots}

    def pack(self, key: str) -> _FieldCode:
        """Adds the lines that check one field."""
        field = self.schema.fields[key]
        slot = self.slots[key]
        v = self.variables[key]
        general = f"value({self.name(key)}, {v})"
        if slot.count is None:
            if not (usual := self._varying(field, v)):
                self.lines.append(f"{v}h, {v}t = {general}")
                return _FieldCode(None, f"{v}h", f"{v}t")
            self.lines.append(f"{v} = {usual[1]} if {usual[0]} else {general}[1]")
            return _FieldCode("I", f"len({v})", v)
        if not field.shape and field.dtype.name == "float32":
            # Copy a float32 as bytes: a double would change signalling NaNs, and subnormals under flush-to-zero.
            own = f"type({v}) is {self.name(np.float32)}"
            narrow = self.name(struct.Struct("<f").pack)
            other = f"{narrow}({v}) if {self._is_scalar(key, field, v)} else {general}[0]"
            self.lines.append(f"{v} = join(({v},)) if {own} else {other}")
            return _FieldCode("4s", v)
        if not field.shape and (code := _CODES.get(field.dtype.name)):
            self.lines += [
                f"if not ({self._is_scalar(key, field, v)}):",
                f"    {v}, = {self.name(struct.Struct('<' + code).unpack)}({general}[0])",
            ]
            return _FieldCode(code, v)
        test = f"{self._is_array(field, v)} and {v}.shape == {self.name(field.shape)}" if not field.labels else "False"
        in_place = slot.size > COPY_BYTES
        data = f"array_bytes({v})" if in_place else f"{v}.tobytes()"
        if in_place and field.dtype.kind in "biufc":  # `join` takes such an array as it is
            data = f"({v} if {v}.flags.c_contiguous else {data})"
        self.lines.append(f"{v} = {data} if {test} else {general}[0]")
        return _FieldCode(None if in_place else f"{slot.size}s", v)

    def finish(self, parts: list[_FieldCode]) -> None:
        """Adds the lines that make the row. Adjacent fields share one `struct` call, which also checks their ranges."""
        pieces = []
        for packed, group in itertools.groupby(parts, lambda part: part.code is not None):
            codes, heads, _ = zip(*group, strict=True)
            listed = ", ".join(heads)
            pieces.append(f"{self.name(struct.Struct('<' + ''.join(codes)).pack)}({listed})" if packed else listed)
        pieces += [part.tail for part in parts if part.tail]
        whole = pieces[0] if len(pieces) == 1 and parts[0].code else f"join(({', '.join(pieces)},))"
        self.lines.append(f"return {whole}")

    def _is_array(self, field: Field, v: str) -> str:
        dtype = self.name(field.dtype)
        return f"type({v}) is ndarray and ({v}.dtype is {dtype} or {v}.dtype == {dtype})"

    def _is_scalar(self, key: str, field: Field, v: str) -> str:
        dtype = field.dtype
        own = f"type({v}) is {self.name(dtype.type)}"
        if dtype.kind == "b":
            return f"type({v}) is bool or {own}"
        if dtype.kind in "iu":
            return f"(type({v}) is int or {own})" + (f" and 0 <= {v} < {len(field.labels)}" if field.labels else "")
        whole = f"type({v}) is int and -16777216 <= {v} <= 16777216"  # every such integer is exact in a float32
        if dtype.name == "float64":
            return f"type({v}) is float or {own} or {whole}"
        wide = "" if key in self.schema.inferred else f"type({v}) is float or type({v}) is {self.name(np.float64)} or "
        return wide + whole

    def _varying(self, field: Field, v: str) -> tuple[str, str] | None:
        """For a field of varying size: the expression that tests for a usual value, and the one for its bytes."""
        if is_plain_bytes(field):
            return f"type({v}) is bytes and len({v}) <= {self.longest}", v
        if is_plain_vector(field):
            return f"{self._is_array(field, v)} and {v}.ndim == 1 and {v}.nbytes <= {self.longest}", f"{v}.tobytes()"
        return None
