"""Reads and writes dataset_info.json. The metadata of a new dataset is checked before any shard is written."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tfstream.datasets.origin import ORIGIN, path_of, read_annotations, read_origin
from tfstream.errors import BadArgument, CorruptionError
from tfstream.schema import json_form
from tfstream.schema.schema import Schema
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.io.storage import NotFound
from tfstream.tfrecord.tfds import tfds_folder

TEXTS = ("description", "homepage", "citation", "license")
_NAME = re.compile(r"[a-z][a-z0-9_]{0,99}")
_SPLIT = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")


@dataclass(frozen=True)
class Info:
    """A dataset. `splits` counts the samples of each split, and `labels` holds the class names by key."""

    folder: str
    name: str
    version: str
    description: str
    homepage: str
    citation: str
    license: str
    supervised_keys: tuple[Any, ...] | None
    splits: dict[str, int]
    schema: dict[str, Any] | None
    labels: dict[str, tuple[str, ...]]
    extended: dict[str, Any]
    origin: dict[str, Any] | None = None  # of an export: its streams, their ranges, and what it selected

    @functools.cached_property
    def annotations(self) -> dict[int, dict[str, Any]]:
        """Of an export: the annotations of its episodes, by id. They are read at first use."""
        return read_annotations(self.folder)


def info(folder: paths.PathLike) -> Info:
    """Describes the dataset in a folder, whoever wrote it. No shard is read."""
    folder = paths.as_text(folder)
    dataset = tfds_folder.find(folder)
    origin = read_origin(folder if dataset is None else dataset.folder)
    if dataset is None and "dataset" not in (origin or ()):
        raise NotFound(f"{folder}: not the folder of a dataset, which has a {tfds_folder.INFO} with its splits")
    try:
        if dataset is not None:
            splits = {name: sum(shards.values()) for name, shards in dataset.splits.items()}
            return _info(dataset.folder, dataset.info, splits, dataset.schema, dataset.extended(), origin)
        assert origin is not None
        own = origin.pop("dataset")  # see `Metadata.summary`
        return _info(folder, own, own["splits"], json_form.loads(json.dumps(own["schema"])), own["extended"], origin)
    except (KeyError, TypeError, AttributeError) as error:
        path = path_of(folder, ORIGIN) if dataset is None else os.path.join(dataset.folder, tfds_folder.INFO)
        raise CorruptionError(f"{path} is not valid: {error!r:.200}") from None


def _info(
    folder: str,
    document: dict[str, Any],
    splits: dict[str, int],
    schema: Schema | None,
    extended: dict[str, Any],
    origin: dict[str, Any] | None,
) -> Info:
    keys = document.get("supervisedKeys")
    return Info(
        folder=folder,
        name=document["name"],
        version=document.get("version", ""),
        description=document.get("description", ""),
        homepage=(document.get("location", {}).get("urls") or [""])[0],
        citation=document.get("citation", ""),
        license=document.get("redistributionInfo", {}).get("license", ""),
        supervised_keys=_decode_keys(keys) if keys else None,
        splits=splits,
        schema=None if schema is None else schema.nested(),
        labels={key: f.labels for key, f in schema.fields.items() if f.labels} if schema else {},
        extended=extended,
        origin=origin,
    )


class Metadata:
    """The name, version and `info` of a dataset that is about to be written to `folder`."""

    def __init__(self, folder: str, name: str | None, given: Mapping[str, Any] | None, fallback: str | None) -> None:
        if not isinstance(given, Mapping | None):
            raise BadArgument(f"info is a dict such as {{'description': '...'}}, got {given!r:.80}")
        rest = dict(given or {})
        parent, last = os.path.split(folder)
        versioned = tfds_folder.VERSION.fullmatch(last) is not None
        self.version = rest.pop("version", last if versioned else "1.0.0")
        if not isinstance(self.version, str) or not tfds_folder.VERSION.fullmatch(self.version):
            raise BadArgument(f"a version is three numbers such as '1.0.0', got {self.version!r:.80}")
        if versioned and self.version != last:
            raise BadArgument(f"the version is {self.version}, but the folder {folder} is named for {last}")
        if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise BadArgument(f"tfds.load could not find the name {name!r:.120}. Use {_tfds_name(str(name))!r}")
        self.name = name or _tfds_name(os.path.basename(parent) if versioned else fallback or last)
        # Whether the folder is NAME/VERSION, but with a NAME that tfds.load would spell differently.
        self.misnamed = versioned and not name and self.name != os.path.basename(parent)
        # The subfolder where tfds.load(name, data_dir=folder) looks. It gets a copy of the metadata.
        self.alias = os.path.join(self.name, self.version) if name and not versioned else None
        self._texts = {key: rest.pop(key, None) or "" for key in TEXTS}
        for key, text in self._texts.items():
            if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
                raise BadArgument(f"info: {key} must be text, got {text!r:.80}")
        self._supervised = rest.pop("supervised_keys", None)
        try:
            self.extended = json.dumps(rest, indent=2, allow_nan=False, default=_jsonable) + "\n" if rest else None
        except (TypeError, ValueError, RecursionError) as error:
            raise BadArgument(f"info must be JSON: {error}") from None

    def document(self, schema: Schema) -> dict[str, Any]:
        """The content of dataset_info.json, without the splits."""
        texts = self._texts
        document: dict[str, Any] = {"name": self.name, "version": self.version, "fileFormat": "tfrecord"}
        document.update({key: texts[key] for key in ("description", "citation") if texts[key]})
        if texts["homepage"]:
            document["location"] = {"urls": [texts["homepage"]]}
        if texts["license"]:
            document["redistributionInfo"] = {"license": texts["license"]}
        if self._supervised is not None:
            if not isinstance(self._supervised, list | tuple) or len(self._supervised) not in (2, 3):
                raise BadArgument(f"supervised_keys is a pair such as ('image', 'label'), got {self._supervised!r:.80}")
            document["supervisedKeys"] = _encode_keys(
                self._supervised, [key for key, node in schema.nested().items() if node]
            )
        return document

    def summary(self, format: str, schema: Schema, splits: dict[str, int]) -> dict[str, Any]:
        """For a format with no dataset_info.json: what `info` needs. It is kept in the origin's file."""
        return self.document(schema) | {
            "fileFormat": format,
            "splits": splits,
            "schema": json.loads(json_form.dumps(schema)),
            "extended": json.loads(self.extended or "{}"),
        }


def check_splits(names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or not _SPLIT.fullmatch(name) or name == "all":
            raise BadArgument(f"{name!r:.120} cannot name a split. Use letters, digits, '_' and '-', and not 'all'")


def _tfds_name(name: str) -> str:
    """The name as tfds.load spells it."""
    name = re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", re.sub(r"(.)([A-Z][a-z0-9]+)", r"\1_\2", name))
    name = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:90]
    return name if _NAME.fullmatch(name) else f"dataset_{name}".rstrip("_")


def _jsonable(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _encode_keys(keys: Any, known: list[str]) -> dict[str, Any]:
    """`supervised_keys` as the JSON of TFDS's `SupervisedKeys.Nest` message."""
    if isinstance(keys, Mapping):
        return {"dict": {"dict": {str(name): _encode_keys(item, known) for name, item in keys.items()}}}
    if isinstance(keys, list | tuple):
        return {"tuple": {"items": [_encode_keys(item, known) for item in keys]}}
    if keys not in known:
        raise BadArgument(f"supervised_keys: {keys!r:.80} is not one of the top-level keys {', '.join(known):.400}")
    return {"featureKey": keys}


def _decode_keys(nest: dict[str, Any]) -> Any:
    if "input" in nest:  # the form that old versions of TFDS write
        return nest["input"], nest["output"]
    if "tuple" in nest:
        return tuple(map(_decode_keys, nest["tuple"]["items"]))
    return (
        {name: _decode_keys(item) for name, item in nest["dict"]["dict"].items()}
        if "dict" in nest
        else nest["featureKey"]
    )
