"""A schema as JSON: in journals, on the wire, and beside files. docs/schema.md defines it."""

from __future__ import annotations

import base64
import json
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema import dtypes
from tfstream.schema.arrays import objects
from tfstream.schema.field import Field, is_text
from tfstream.schema.schema import Schema
from tfstream.schema.tree import Path

VERSION = 1


def dumps(schema: Schema, *, indent: int | None = None) -> str:
    schema.check_writable()
    document: dict[str, Any] = {"version": VERSION, "fields": [_entry(schema, key) for key in schema.fields]}
    if schema.empty:
        document["empty"] = [{"path": path, "type": kind.__name__} for path, kind in schema.empty.items()]
    text = json.dumps(document, indent=indent, separators=None if indent else (",", ":"))
    _check_size(text)
    return text


def loads(text: str | bytes) -> Schema:
    _check_size(text)
    try:
        document = json.loads(text)
        if document.get("version", VERSION) != VERSION:
            raise SchemaError(
                f"schema version {document['version']!r:.20} is not the version that this tfstream reads "
                f"({VERSION}). Upgrade tfstream"
            )
        entries = document["fields"]
        empty = document.get("empty", [])
        if len(entries) + len(empty) > limits.FIELDS:
            raise SchemaError(f"more fields than the limit of {limits.FIELDS}. Put them in arrays")
        return Schema(
            [(_path(entry["path"]), _field(entry)) for entry in entries],
            ["/".join(map(str, entry["path"])) for entry in entries if entry.get("inferred")],
            [(_path(entry["path"]), {"dict": dict, "tuple": tuple}[entry["type"]]) for entry in empty],
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        raise SchemaError(f"not a valid schema: {type(error).__name__}: {error!s:.200}") from None


def _check_size(text: str | bytes) -> None:
    if len(text) > limits.SCHEMA_BYTES:
        raise SchemaError(f"a schema of {len(text)} bytes is over the limit of {limits.SCHEMA_BYTES}")


def _entry(schema: Schema, key: str) -> dict[str, Any]:
    field = schema.fields[key]
    entry: dict[str, Any] = {"path": schema.paths[key], "dtype": field.dtype.name, "shape": field.shape}
    extras = {
        "encoding": field.encoding,
        "options": field.options,
        "doc": field.doc,
        "labels": field.labels,
        "inferred": key in schema.inferred,
    }
    entry.update({name: value for name, value in extras.items() if value})
    if field.default is not ...:
        values = list(field.default.flat) if is_text(field) else [field.default.tobytes()]
        data = [base64.b64encode(v.encode() if isinstance(v, str) else v).decode() for v in values]
        entry["default"] = {"shape": field.default.shape, "base64": data}
    return entry


def _field(entry: dict[str, Any]) -> Field:
    dtype = dtypes.resolve(str(entry["dtype"]))
    default: Any = ...
    if "default" in entry:
        data = [base64.b64decode(item, validate=True) for item in entry["default"]["base64"]]
        if dtype.kind in "SU":
            default = objects(item.decode() if dtype.kind == "U" else item for item in data)
        else:
            default = np.frombuffer(b"".join(data), dtype)
        default = default.reshape(entry["default"]["shape"])
    return Field(
        dtype,
        entry.get("shape", ()),
        encoding=entry.get("encoding"),
        options=entry.get("options"),
        default=default,
        doc=entry.get("doc", ""),
        labels=entry.get("labels"),
    )


def _path(names: Any) -> Path:
    def valid(name: Any) -> bool:
        return (type(name) is str and name != "") or (type(name) is int and 0 <= name < limits.FIELDS)

    if type(names) is not list or not 0 < len(names) <= limits.NESTING:
        raise SchemaError(f"a path is a list of 1 to {limits.NESTING} names, got {names!r:.200}")
    if type(names[0]) is not str or not all(map(valid, names)):
        raise SchemaError(f"a path holds keys and tuple indexes, and starts with a key; got {names!r:.200}")
    return tuple(names)
