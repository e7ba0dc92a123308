"""The tree of a stream's fields.

Fields keep the order in which they joined, and a schema only ever grows at its end. So every earlier
schema of a stream is a prefix of the present one, and is identified by its number of fields.
"""

from __future__ import annotations

import difflib
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema import tree
from tfstream.schema.encoding_table import encoding_of, options_of, video_keys
from tfstream.schema.field import Field, Misfit, is_text, stored_form
from tfstream.schema.tree import Path, key_of

DECODED_BYTES = 8 * limits.MIB  # of the samples that are decoded at once, unless a batch needs more


class Schema:
    """Fields by key, and the nesting that they came in.

    `inferred` holds the keys that nobody declared: their floats are never rounded.
    `empty` holds the dicts and tuples that have no field, so that readers get them back too.
    """

    def __init__(
        self,
        fields: Iterable[tuple[Path, Field]],
        inferred: Iterable[str] = (),
        empty: Iterable[tuple[Path, type]] = (),
    ) -> None:
        self.fields: dict[str, Field] = {}
        self.paths: dict[str, Path] = {}
        for path, field in fields:
            key = _checked_key(path)
            if key in self.fields:
                raise SchemaError(f"{key}: two fields have this key, at {self.paths[key]} and {path}. Rename one")
            if len(self.fields) == limits.FIELDS:
                raise SchemaError(f"more fields than the limit of {limits.FIELDS}. Put them in arrays")
            self.fields[key] = field
            self.paths[key] = path
        self.inferred = frozenset(inferred) & self.fields.keys()
        branches = {path[:n] for path in self.paths.values() for n in range(1, len(path))}
        self.empty = {path: kind for path, kind in empty if path not in branches}
        self._keys = {path: key for key, path in self.paths.items()}
        self.is_flat = not branches and not self.empty
        self.nested()  # raises if the paths do not form a tree
        for key, field in self.fields.items():
            if stores_shape(field) and {f"{key}/shape", f"{key}/value"} & self.fields.keys():
                raise SchemaError(f"{key}: is stored as {key}/shape and {key}/value, which another field uses")

    @classmethod
    def of(cls, declared: Mapping[str, Any] | Schema | None) -> Schema:
        """The schema that a nested dict of `Field` declares."""
        if isinstance(declared, Schema):
            return declared
        fields = []
        empty = []
        if not isinstance(declared, Mapping | None):
            raise SchemaError(f"expected a dict of fields, got {type(declared).__name__}")
        for path, leaf in tree.leaves({} if declared is None else declared):
            if isinstance(leaf, Field):
                fields.append((path, leaf))
            elif tree.is_branch(leaf):
                empty.append((path, tuple if isinstance(leaf, tuple) else dict))
            else:
                raise SchemaError(f"{key_of(path)}: expected a Field such as Field('float32', (3,)), got {leaf!r:.80}")
        return cls(fields, (), empty)

    def __len__(self) -> int:
        return len(self.fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.items() == other.items() and self.empty == other.empty

    def __repr__(self) -> str:
        return f"Schema({self.nested()!r})"

    @functools.cached_property
    def sample_bytes(self) -> int:
        """The memory that a decoded sample takes however small its record is: for fixed shapes and defaults."""
        return sum(map(_value_bytes, self.fields.values()))

    @property
    def affordable(self) -> int:
        """How many records to turn into rows at once, within `DECODED_BYTES`. Compressed values are not counted."""
        return max(1, DECODED_BYTES // max(1, self.sample_bytes))

    def items(self) -> list[tuple[Path, Field]]:
        return [(self.paths[key], field) for key, field in self.fields.items()]

    def nested(self) -> dict[str, Any]:
        """The schema as users write it."""
        return self.nest(self.fields)

    def nest(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        """Values by key, put back into the nesting of a sample."""
        if self.is_flat:
            return {key: flat[key] for key in self.fields}
        values = [(path, flat[key]) for key, path in self.paths.items()]
        return tree.build(values + [(path, kind()) for path, kind in self.empty.items()])

    def flatten(self, sample: Any) -> dict[str, Any]:
        """A sample's or a batch's values by key. Only fields with a default may be absent."""
        flat = {}
        for path, value in tree.leaves(sample, self._keys):
            if path in self._keys:
                flat[self._keys[path]] = value
            elif not tree.is_branch(value) or not self._has_branch(path):
                raise SchemaError(self._unknown(path))
        if len(flat) < len(self.fields):
            missing = [key for key, field in self.fields.items() if key not in flat and field.default is ...]
            if missing:
                raise SchemaError(f"{', '.join(missing):.400}: missing, and has no default")
        return flat

    def prefix(self, count: int) -> Schema:
        """This schema as it was when it had `count` fields."""
        return self if count == len(self) else Schema(self.items()[:count], self.inferred, self.empty.items())

    def select(self, names: str | Iterable[str]) -> Schema:
        """The fields with these keys, and those inside the groups with these keys."""
        chosen: set[str] = set()
        for name in [names] if isinstance(names, str) else names:
            inside = [name] if name in self.fields else [k for k in self.fields if k.startswith(f"{name}/")]
            if not inside:
                raise SchemaError(f"{name}: no such field. The fields are {', '.join(self.fields):.1000}")
            chosen.update(inside)
        return Schema([(self.paths[k], f) for k, f in self.fields.items() if k in chosen], self.inferred)

    def extend(self, other: Schema) -> Schema:
        """This schema with the fields that only `other` has. Any other difference is refused."""
        added = []
        differences = []
        for key, field in other.fields.items():
            own = self.fields.get(key)
            if own is None:
                added.append((other.paths[key], field))
                if field.default is ...:
                    differences.append(f"{key} is new, so it needs a default for the older samples")
            elif self.paths[key] != other.paths[key]:
                differences.append(f"{key} is nested as {self.paths[key]} in the stream, not {other.paths[key]}")
            elif not _agrees(own, field):
                differences.append(f"{key} is {own!r:.300} in the stream, not {field!r:.300}")
        if differences:
            raise SchemaError(
                f"the schema differs from the stream's: {'; '.join(differences):.2000}. "
                "A stream can only gain fields that have a default; for any other change, use a new stream"
            )
        if not added:
            return self
        return Schema(self.items() + added, self.inferred | (other.inferred - self.fields.keys()), self.empty.items())

    def check_options(self, declared: Schema) -> None:
        """Refuses a writer's options that contradict this schema's. Readers need not agree on them."""
        for key, field in declared.fields.items():
            if field.options and not field.options.items() <= (own := options_of(self.fields[key])).items():
                raise SchemaError(
                    f"{key} has the options {own} in the stream, not {field.options}. "
                    "Leave them out, or use a new stream"
                )

    def declaring(self, keys: Iterable[str]) -> Schema:
        """This schema with `keys` not counted as inferred, for a writer that has declared them."""
        return Schema(self.items(), self.inferred.difference(keys), self.empty.items())

    def check_writable(self) -> None:
        for key, field in self.fields.items():
            if field.shape_from:
                raise SchemaError(f"{key}: shape_from is only for reading. Leave it out: a writer stores the shape")

    def refuse_video(self) -> None:
        """For writers of files, whose records are shuffled, split and read one by one."""
        for key in video_keys(self.fields):
            raise SchemaError(
                f"{key}: video is written only to streams, where readers can find the frames that a frame depends on. "
                "Send it with a Producer, or use encoding='jpeg' in a file"
            )

    def blame(self, key: str, error: SchemaError) -> SchemaError:
        """`error` with its field's key. For an inferred field, it also suggests a declaration."""
        if not isinstance(error, Misfit) or key not in self.inferred:
            return SchemaError(f"{key}: {error}")
        message = f"{key}: {error}, which comes from the first sample"
        if error.cure:
            declared = repr(tree.build([(self.paths[key], "\0")])).replace(repr("\0"), error.cure)
            message += f". Declare it from the start: schema={declared}"
        return SchemaError(message)

    def _has_branch(self, path: Path) -> bool:
        return path in self.empty or any(own[: len(path)] == path for own in self._keys)

    def _unknown(self, path: Path) -> str:
        key = key_of(path)
        if key in self.paths:
            return f"{key}: nested as {path}, but the schema has it as {self.paths[key]}"
        near = difflib.get_close_matches(key[: limits.KEY_BYTES], self.fields, 1)
        hint = f"Did you mean {near[0]}?" if near else f"The fields are {', '.join(self.fields):.400}."
        return f"{key:.200}: not in the schema. {hint} To add a field, declare it with a default"


def stores_shape(field: Field) -> bool:
    """Whether a value's shape must be stored beside the value, because its length does not imply the shape."""
    if field.shape_from or encoding_of(field).holds_shape:
        return False
    varying = field.shape.count(None)
    return varying > 1 or (varying == 1 and 0 in field.shape)


def _value_bytes(field: Field) -> int:
    count = math.prod(n or 0 for n in field.shape)
    if field.default is not ... and None in field.shape:
        count = field.default.size
    if not is_text(field):
        return count * field.dtype.itemsize
    return count * (8 + (0 if field.default is ... else max(map(len, field.default.flat), default=0)))


def _agrees(own: Field, declared: Field) -> bool:
    """A declaration may leave out the default and the labels, but not contradict them."""
    ours, theirs = stored_form(own), stored_form(declared)
    return ours[:3] == theirs[:3] and theirs[3] in (..., ours[3]) and theirs[4] in (None, ours[4])


def _checked_key(path: Path) -> str:
    key = key_of(path)
    try:
        size = len(key.encode())
    except UnicodeEncodeError:
        raise SchemaError(f"{key!r:.200}: a key must be valid Unicode") from None
    if size > limits.KEY_BYTES:
        raise SchemaError(f"{key:.80}...: a key of {size} bytes is over the limit of {limits.KEY_BYTES}")
    return key
