"""One leaf of a schema, and the check that a value fits it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.attributes import StrictAttributes
from tfstream.errors import SchemaError
from tfstream.schema import dtypes
from tfstream.schema.arrays import BYTES_LIKE, as_array, objects
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import BYTES, STR
from tfstream.schema.encoding_table import ENCODINGS, encoding_of

Shape = tuple[int | None, ...]


class Misfit(SchemaError):
    """A value that does not fit its field. `cure` is a declaration, as source code, that would accept the value."""

    def __init__(self, message: str, cure: str = "") -> None:
        super().__init__(message)
        self.cure = cure


class Field(StrictAttributes):
    """The dtype, shape and encoding of one leaf of a sample.

    Args:
        dtype: a numpy dtype or its name, or `bytes` or `str`.
        shape: the shape in one sample. `None` marks an axis that varies.
        encoding: how the value is stored; by default the dtype decides.
        options: settings of the encoding, such as `{"quality": 75}` for "jpeg".
        default: the value of a sample that lacks this field. A scalar fills a fixed shape.
        doc: what the field means.
        labels: the names of an integer field's classes. A value may then be given by name.
        shape_from: for reading other people's files: the integer feature or features that hold the whole
            shape, or else the sizes of the axes that vary.
    """

    __slots__ = ("_classes", "_options", "default", "doc", "dtype", "encoding", "labels", "shape", "shape_from")

    dtype: dtypes.DType
    shape: Shape
    encoding: str | None
    default: Any
    doc: str
    labels: tuple[str, ...] | None
    shape_from: tuple[str, ...]

    def __init__(
        self,
        dtype: Any,
        shape: int | Iterable[int | None] = (),
        *,
        encoding: str | None = None,
        options: Mapping[str, int] | None = None,
        default: Any = ...,
        doc: str = "",
        labels: Sequence[str] | None = None,
        shape_from: str | Sequence[str] | None = None,
    ) -> None:
        put = functools.partial(object.__setattr__, self)  # later assignments are refused
        put("dtype", dtypes.resolve(dtype))
        put("shape", _shape(shape))
        put("encoding", encoding)
        put("doc", doc)
        put("labels", None if labels is None else _labels(labels, self.dtype))
        self._classes = {name: index for index, name in enumerate(self.labels or ())}
        if not isinstance(doc, str):
            raise SchemaError(f"doc must be a str, got {type(doc).__name__}")
        if encoding is not None:
            if encoding not in ENCODINGS:
                raise SchemaError(f"unknown encoding {encoding!r:.80}. Choose from {', '.join(ENCODINGS)}")
            encoding_of(self).check(self)
        self._options = {} if options is None else _options(self, options)
        put("shape_from", () if shape_from is None else _shape_from(self, shape_from))
        put("default", ... if default is ... else _default(self, default))

    @property
    def options(self) -> dict[str, int]:
        """The options that were given, as a copy."""
        return dict(self._options)

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """Bypasses the refusal of assignments, for pickle and `copy`. `state[0]` holds a subclass's attributes."""
        self._options = {}  # an older pickle has none
        for name, value in {**(state[0] or {}), **state[1]}.items():
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Field):
            return NotImplemented
        return stored_form(self) == stored_form(other) and (self.doc, self._options) == (other.doc, other._options)

    def __hash__(self) -> int:
        return hash(stored_form(self))

    def __repr__(self) -> str:
        parts = [repr(self.dtype.name)]
        if self.shape:
            parts.append(repr(self.shape))
        if self.encoding:
            parts.append(f"encoding={self.encoding!r}")
        if self._options:
            parts.append(f"options={self._options!r}")
        if self.default is not ...:
            parts.append(f"default={self.default.tolist()!r}")
        if self.doc:
            parts.append(f"doc={self.doc!r}")
        if self.labels:
            parts.append(f"labels={list(self.labels)!r}")
        if self.shape_from:
            parts.append(f"shape_from={self.shape_from!r}")
        return f"Field({', '.join(parts)})"


def is_text(field: Field) -> bool:
    """Whether the field holds `bytes` or `str`."""
    return field.dtype.kind in "SU"


def stored_form(field: Field) -> tuple[Any, ...]:
    """Everything about a field that decides what its samples mean."""
    default = field.default
    if default is not ...:
        default = (default.shape, tuple(default.flat) if is_text(field) else default.tobytes())
    return field.dtype.name, field.shape, field.encoding, default, field.labels, field.shape_from


def default_value(field: Field) -> Array:
    """The default at the field's full shape. It is read-only."""
    default: Array = field.default
    return default if None in field.shape else np.broadcast_to(default, [n or 0 for n in field.shape])


def fit(field: Field, value: Any, *, rounds: bool = True, batched: bool = False) -> Array:
    """`value` as an array of the field's dtype and shape. A `batched` value has one more leading axis.

    With `rounds`, floats may lose precision. Any other change of a value raises `Misfit`.
    """
    array = as_array(value)
    shape = array.shape[1:] if batched else array.shape
    if len(shape) != len(field.shape) or any(n not in (None, m) for n, m in zip(field.shape, shape, strict=True)):
        varying = tuple(n if n == m else None for n, m in zip(field.shape, shape, strict=False))
        cure = f"Field({field.dtype.name!r}, {varying})" if len(shape) == len(field.shape) else ""
        raise Misfit(f"shape {shape} does not fit the field's shape {field.shape}", cure)
    return _convert(field, array, rounds)


def check_shape(field: Field, shape: tuple[Any, ...]) -> None:
    """Refuses a shape that was stored with a value, unless it fits the field's shape."""
    if len(shape) != len(field.shape) or any(
        m < 0 or n not in (None, m) for n, m in zip(field.shape, shape, strict=True)
    ):
        raise SchemaError(f"shape {shape!r:.200} does not fit the field's shape {field.shape}")
    if math.prod(n or 1 for n in shape) >= 1 << 58:  # numpy refuses these even for an array of no values
        raise SchemaError(f"shape {shape} is larger than an array can be")


def check_value_size(size: int) -> None:
    """Refuses to encode a value that readers would refuse to decode."""
    if size > limits.INFLATED_BYTES:
        raise SchemaError(f"{size} bytes are over the limit of {limits.INFLATED_BYTES} for one value")


def _convert(field: Field, array: Array, rounds: bool) -> Array:
    if is_text(field):
        return objects(_text(item, field.dtype) for item in array.flat).reshape(array.shape)
    if array.size == 0:
        return np.empty(array.shape, field.dtype)
    if field.labels and array.dtype.kind == "O":
        array = np.array([_class(field, item) for item in array.flat]).reshape(array.shape)
    result, lost = dtypes.cast(array, field.dtype, rounds=rounds)
    if lost is not False and np.any(lost):
        value = array.ravel()[int(np.argmax(lost)) :][:1].tolist()[0]
        shape = f", {field.shape}" if field.shape else ""
        wider = "float32" if array.dtype.kind == "f" and field.dtype.kind in "biu" else array.dtype.name
        cure = "" if array.dtype.kind == "O" else f"Field({wider!r}{shape})"
        raise Misfit(f"{value!r:.80} does not fit {field.dtype.name}", cure)
    # -1 is the customary mark of an example with no label.
    if field.labels and not -1 <= int(result.min()) <= int(result.max()) < len(field.labels):
        value = result.max() if int(result.max()) >= len(field.labels) else result.min()
        raise SchemaError(f"{value} is not one of the field's {len(field.labels)} labels")
    return result


def _text(item: Any, dtype: dtypes.DType) -> bytes | str:
    if dtype == BYTES and isinstance(item, BYTES_LIKE):
        return item if type(item) is bytes else bytes(memoryview(item))
    if dtype == STR and isinstance(item, str):
        try:
            return item.encode().decode()
        except UnicodeEncodeError:
            raise SchemaError(f"{item!r:.80} is not valid Unicode. Send it as bytes") from None
    raise Misfit(f"{item!r:.80} does not fit {dtype.name}")


def _class(field: Field, item: Any) -> Any:
    if not isinstance(item, str):
        return item
    if item not in field._classes:
        raise SchemaError(f"{item!r:.80} is not one of the labels {list(field._classes)!r:.400}")
    return field._classes[item]


def _shape(shape: Any) -> Shape:
    try:
        axes = tuple(shape) if isinstance(shape, Iterable) else (operator.index(shape),)
        result = tuple(None if n is None else operator.index(n) for n in axes)
    except TypeError:
        raise SchemaError(f"a shape is a tuple of integers and None, got {shape!r:.80}") from None
    if any(n is not None and n < 0 for n in result):
        raise SchemaError(f"shape {result} has a negative axis. Write None for an axis that varies")
    if len(result) > limits.AXES:
        raise SchemaError(f"a shape of {len(result)} axes is over the limit of {limits.AXES}")
    if math.prod(n or 1 for n in result) > limits.RECORD_BYTES:
        raise SchemaError(f"shape {result} is larger than a record can be ({limits.RECORD_BYTES} bytes)")
    return result


def _options(field: Field, options: Any) -> dict[str, int]:
    if not isinstance(options, Mapping):
        raise SchemaError(f"options are a dict such as {{'quality': 75}}, got {options!r:.80}")
    known = encoding_of(field).options
    for name, value in options.items():
        if name not in known:
            owner = f"the encoding {field.encoding!r}" if field.encoding else "a field with no encoding"
            raise SchemaError(f"unknown option {name!r:.80}: {owner} takes {', '.join(known) or 'none'}")
        _, low, high = known[name]
        if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or not low <= value <= high:
            raise SchemaError(f"the option {name} must be a whole number from {low} to {high}, got {value!r:.80}")
    return {name: int(options[name]) for name in known if name in options}


def _shape_from(field: Field, names: Any) -> tuple[str, ...]:
    result = tuple(names) if isinstance(names, (list, tuple)) else (names,)
    if not all(isinstance(name, str) for name in result):
        raise SchemaError(f"shape_from names a feature or a list of them, got {names!r:.200}")
    if result and (None not in field.shape or encoding_of(field).holds_shape):
        raise SchemaError("shape_from needs a shape with an axis that varies, and an encoding that holds no shape")
    return result


def _labels(labels: Any, dtype: dtypes.DType) -> tuple[str, ...]:
    if dtype.kind not in "iu":
        raise SchemaError(f"labels need an integer dtype, got {dtype.name}")
    if isinstance(labels, (Mapping, set, frozenset)):  # their order would number the classes wrongly, and silently
        raise SchemaError(f"labels are a list of names in the order of their numbers, not a {type(labels).__name__}")
    names = tuple(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else ()
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise SchemaError(f"labels must be a list of distinct names, got {labels!r:.200}")
    if len(names) - 1 > dtypes.bounds(dtype)[1]:
        raise SchemaError(f"{len(names)} labels do not fit {dtype.name}")
    return tuple(map(str, names))


def _default(field: Field, default: Any) -> Array:
    try:
        array = as_array(default)
        fills = array.ndim == 0 and None not in field.shape
        result = (_convert(field, array, True) if fills else fit(field, array)).copy()
    except SchemaError as error:
        raise SchemaError(f"default: {error}") from None
    result.flags.writeable = False
    return result
