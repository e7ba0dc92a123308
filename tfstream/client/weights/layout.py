"""The structure that all versions of a stream share, and its mapping to a schema, a row and a record.

Each array is a field with the encoding "raw", so any reader can read it. The last field is `TREE_FIELD`, whose doc
holds the structure as JSON. It has no values, unless the arrays are too many to be fields or their keys are not fit
for that. Then it is the only field, and holds all their bytes. In both forms a row is the arrays' bytes back to back.

That JSON is only ever data: nothing is imported or called by a name in it.
"""

from __future__ import annotations

import collections
import copy
import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfstream import limits
from tfstream.client.weights import leaves
from tfstream.client.weights.leaves import Leaf
from tfstream.errors import SchemaError
from tfstream.schema import encoding_table, json_form
from tfstream.schema.batch import Array
from tfstream.schema.field import Field
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.schema.tree import Path, key_of
from tfstream.store.policy import TREE_FIELD, holds_weights
from tfstream.tfrecord.codec import example_bytes, framing
from tfstream.tfrecord.codec.framing import BadRecord, Records

_FORM = 1  # of the JSON
_LISTED_DIFFERENCES = 10
_MOST_AXES = 64  # of a numpy array
_ALIGNMENT = 64  # bytes. With it, JAX takes an array on the CPU without a copy
_COPY_WITH_GIL = 4 * limits.MIB  # a thread that gives up the GIL beside a busy one waits 5 ms to get it back

encoding_table.load("raw")  # here, because a child of `fork` would hang on an import that a fetcher's thread had begun


class Branch(NamedTuple):
    kind: str  # "dict", "OrderedDict", "list", "tuple" or "namedtuple"
    detail: Any = None  # a named tuple's module and class, or the `_metadata` of a PyTorch state_dict

    def __str__(self) -> str:
        if self.kind == "namedtuple":
            return f"a named tuple {self.detail[1]}"
        return "a dict" if self.kind == "OrderedDict" else f"a {self.kind}"


class Constant(NamedTuple):
    value: str | None

    def __str__(self) -> str:
        return repr(self.value)


Node = Leaf | Branch | Constant
Nodes = dict[Path, Node]
"""Every node of a tree by its path, parents first. Two nodes agree if they are equal as text."""


def flatten(tree: Any) -> tuple[Nodes, dict[Path, Array]]:
    """A tree's structure and its arrays, which may share memory with it."""
    nodes: Nodes = {}
    arrays: dict[Path, Array] = {}
    unvisited: list[tuple[Path, Any]] = [((), tree)]
    while unvisited:
        path, value = unvisited.pop()
        try:
            if len(path) > limits.NESTING:
                raise SchemaError(f"nested deeper than the limit of {limits.NESTING}")
            if value is None or isinstance(value, str):
                nodes[path] = Constant(None if value is None else str.__str__(value))
            elif isinstance(value, Mapping | list | tuple):
                nodes[path], children = _open(value)
                unvisited += [((*path, key), child) for key, child in reversed(children)]
            else:
                nodes[path], arrays[path] = leaves.to_numpy(value)
        except SchemaError as error:
            raise SchemaError(f"{_name(path)}: {error}") from None
    return nodes, arrays


def _open(branch: Any) -> tuple[Branch, list[tuple[Any, Any]]]:
    if isinstance(branch, Mapping):
        children = [(_key(key), child) for key, child in branch.items()]
        if isinstance(branch, collections.OrderedDict):
            return Branch("OrderedDict", getattr(branch, "_metadata", None)), children
        return Branch("dict"), children
    if isinstance(branch, tuple) and hasattr(branch, "_fields"):
        named = Branch("namedtuple", (type(branch).__module__, type(branch).__name__))
        return named, list(zip(branch._fields, branch, strict=True))
    return Branch("list" if isinstance(branch, list) else "tuple"), list(enumerate(branch))


def _key(key: Any) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise SchemaError(f"a key must be a str or an int, got {key!r:.80}")


def _name(path: Path) -> str:
    return f"{key_of(path):.200}" if path else "the tree"


def schema_for(nodes: Nodes) -> Schema:
    """The schema of a new stream for trees of this structure."""
    found = {path: node for path, node in nodes.items() if isinstance(node, Leaf)}
    size = sum(map(_size, found.values()))
    if not size:
        raise SchemaError("the tree holds no values to publish")
    if size > limits.SAMPLE_BYTES:
        raise SchemaError(
            f"a tree of {size} bytes is over the limit of {limits.SAMPLE_BYTES}. Publish its parts on several streams"
        )
    entries = [[len(path), path[-1] if path else "", type(node).__name__, *node] for path, node in nodes.items()]
    try:
        doc = json.dumps({"form": _FORM, "nodes": entries}, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the tree's _metadata is not plain data: {error}. Pass dict(tree)") from None

    def last_field(size: int) -> tuple[Path, Field]:
        return (TREE_FIELD,), Field("uint8", (size,), encoding="raw", doc=doc)

    try:
        fields = [(tuple(map(str, path)), _field(leaf)) for path, leaf in found.items()]
        return json_form.loads(json_form.dumps(Schema([*fields, last_field(0)])))  # the checks that a daemon makes
    except SchemaError:
        return Schema([last_field(size)])


def _field(leaf: Leaf) -> Field:
    dtype = leaves.stored_dtype(leaf.dtype)
    doc = "" if dtype.name == leaf.dtype else f"the bits of {leaf.dtype} values"
    return Field(dtype, leaf.shape, encoding="raw", doc=doc)


def _size(leaf: Leaf) -> int:
    return math.prod(leaf.shape) * leaves.stored_dtype(leaf.dtype).itemsize


class Layout:
    """The structure that a stream's schema holds. `where` names the stream in errors."""

    def __init__(self, schema: Schema, where: str) -> None:
        if not holds_weights(schema):
            raise SchemaError(f"{where} holds samples, not a Publisher's weights. Choose another stream")
        self._where = where
        self.fields = len(schema)
        try:
            self._nodes = _parse(schema.fields[TREE_FIELD].doc)
            self._leaves = {path: node for path, node in self._nodes.items() if isinstance(node, Leaf)}
            self._sizes = list(map(_size, self._leaves.values()))
        except (ValueError, TypeError, LookupError, RecursionError, SchemaError) as error:
            raise SchemaError(f"{where} does not describe its tree in a form known here: {error!r:.200}") from None
        # What comes before each array in a record, after the record's own opening, and what comes after the last.
        if len(schema) == 1:
            self._openings = [example_bytes.entry_opening(TREE_FIELD, "raw", sum(self._sizes))]
            self._openings += [b""] * len(self._sizes)
        else:
            sizes = [*self._sizes, 0]
            self._openings = [
                example_bytes.entry_opening(k, "raw", n) for k, n in zip(schema.fields, sizes, strict=False)
            ]
        self._named_tuples: dict[tuple[Any, ...], type] = {}

    def check(self, nodes: Nodes) -> None:
        """Refuses another structure. The order of a dict's keys, and the framework of an array, may differ."""
        if nodes != self._nodes and (differences := self._differences(nodes)):
            more = len(differences) - _LISTED_DIFFERENCES
            raise SchemaError(
                f"the tree differs from those in {self._where}: {'; '.join(differences[:_LISTED_DIFFERENCES])}"
                f"{f'; and {more} more' if more > 0 else ''}. For another model, use a new stream"
            )

    def row(self, arrays: Mapping[Path, Array]) -> list[Buffer]:
        """The row of a tree that `check` has accepted, in parts. There are always several, so an `Outbox` copies."""
        return [*(arrays[path].ravel().view(np.uint8).data for path in self._leaves), b""]

    def _differences(self, nodes: Nodes) -> list[str]:
        found = []
        for path, own in self._nodes.items():
            if path not in nodes:
                if path[:-1] in nodes:
                    found.append(f"{_name(path)} is missing")
            elif nodes[path] != own and str(nodes[path]) != str(own):
                found.append(f"{_name(path)} is {nodes[path]!s:.200}, not {own!s:.200}")
        added = (path for path in nodes if path not in self._nodes and path[:-1] in self._nodes)
        return found + [f"{_name(path)} is new" for path in added]

    def locate(self, record: Records) -> list[memoryview]:
        """Checks one record, and gives the bytes of each array in it."""
        framing.check(record)
        payload = next(record.payloads())
        position = example_bytes.only_field_start(payload)
        parts = []
        for opening, size in zip(self._openings, [*self._sizes, 0], strict=False):
            start = position + len(opening)
            if payload[position:start] != opening:
                break
            position = start + size
            parts.append(payload[start:position])
        if len(parts) <= len(self._sizes) or position != len(payload):
            raise BadRecord("it does not hold the stream's tree")
        return parts[:-1]

    def copy(self, parts: Sequence[memoryview]) -> list[Array]:
        """Copies what `locate` gave into arrays. They lie in one block, whose huge pages save most page faults."""
        block = np.empty(sum(self._sizes) + _ALIGNMENT * len(parts), np.uint8)
        address = block.__array_interface__["data"][0]
        position = 0
        arrays = []
        for leaf, part in zip(self._leaves.values(), parts, strict=True):
            position += -(address + position) % _ALIGNMENT
            target = block[position : position + len(part)]
            position += len(part)
            if len(part) <= _COPY_WITH_GIL:
                target.data[:] = part
            else:
                target[:] = np.frombuffer(part, np.uint8)
            arrays.append(leaves.prepare(leaf, target.view(leaves.stored_dtype(leaf.dtype)).reshape(leaf.shape)))
        return arrays

    def build(self, arrays: Sequence[Array]) -> Any:
        """The tree with the arrays that `copy` gave."""
        left = list(arrays)
        children: dict[Path, list[tuple[Any, Any]]] = collections.defaultdict(list)
        for path, node in reversed(self._nodes.items()):
            if isinstance(node, Leaf):
                value = leaves.restore(node, left.pop())
            elif isinstance(node, Branch):
                value = self._close(node, dict(reversed(children.pop(path, []))))
            else:
                value = node.value
            if path:
                children[path[:-1]].append((path[-1], value))
        return value

    def _close(self, branch: Branch, children: dict[Any, Any]) -> Any:
        if branch.kind == "dict":
            return children
        if branch.kind == "OrderedDict":
            ordered = collections.OrderedDict(children)
            if branch.detail is not None:  # `load_state_dict` reads the modules' versions there, and may write to it
                vars(ordered)["_metadata"] = copy.deepcopy(branch.detail)
            return ordered
        if branch.kind == "namedtuple":
            names = (branch.detail[0], branch.detail[1], tuple(children))
            if names not in self._named_tuples:
                self._named_tuples[names] = _named_tuple(*names)
            return tuple.__new__(self._named_tuples[names], children.values())
        return list(children.values()) if branch.kind == "list" else tuple(children.values())


def _parse(doc: str) -> Nodes:
    document = json.loads(doc)
    if document["form"] != _FORM:
        raise ValueError("upgrade tfstream")
    nodes: Nodes = {}
    path: Path = ()
    for depth, key, name, *values in document["nodes"]:
        path = (*path[: depth - 1], _key(key)) if depth else ()
        if name == "Leaf":
            nodes[path] = Leaf(values[0], values[1], tuple(map(operator.index, values[2])))
        elif name == "Branch":
            nodes[path] = Branch(*values)
        else:
            nodes[path] = Constant(*values)
        if not _is_sound(nodes[path]):
            raise ValueError(f"{_name(path)} is not valid")
    if () not in nodes:
        raise ValueError("it has no root")
    return nodes


def _is_sound(node: Node) -> bool:
    if isinstance(node, Leaf):
        if len(node.shape) > _MOST_AXES or min(node.shape, default=0) < 0 or (node.kind == "number" and node.shape):
            return False
        return _size(node._replace(shape=tuple(filter(None, node.shape)))) < 1 << 62  # numpy's bound, even if empty
    if isinstance(node, Branch) and node.kind == "namedtuple":
        return isinstance(node.detail, list) and list(map(type, node.detail)) == [str, str]
    return True


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> type:
    """The class that this process already has under this name, or else a new one. JAX tells trees apart by it."""
    classes: list[type] = [tuple]
    for known in classes:
        classes += type.__subclasses__(known)
    alike = [kind for kind in classes if kind.__name__ == name and getattr(kind, "_fields", None) == fields]
    # A script's classes are in `__mp_main__` for the processes that it spawns, so the module only breaks a tie.
    best = max(reversed(alike), key=lambda kind: (kind.__module__ == module, kind.__module__ != __name__), default=None)
    return best or collections.namedtuple(name if name.isidentifier() else "Node", fields, rename=True)
