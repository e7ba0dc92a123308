"""What a dataset says about itself. All of it is checked before a shard is written."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tfstream.errors import BadArgument, CorruptionError
from tfstream.schema.schema import Schema
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.io.storage import NotFound
from tfstream.tfrecord.tfds import tfds_folder

_TEXTS = ("description", "homepage", "citation", "license")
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


def info(folder: paths.PathLike) -> Info:
    """Describes the dataset in a folder, whoever wrote it. No shard is read."""
    dataset = tfds_folder.find(paths.as_text(folder))
    if dataset is None:
        raise NotFound(f"{folder}: not the folder of a dataset, which has a {tfds_folder.INFO} with its splits")
    stated, schema = dataset.info, dataset.schema
    try:
        keys = stated.get("supervisedKeys")
        return Info(
            folder=dataset.folder,
            name=stated["name"],
            version=stated.get("version", ""),
            description=stated.get("description", ""),
            homepage=(stated.get("location", {}).get("urls") or [""])[0],
            citation=stated.get("citation", ""),
            license=stated.get("redistributionInfo", {}).get("license", ""),
            supervised_keys=None if not keys else (keys["input"], keys["output"]) if "input" in keys else _keys(keys),
            splits={name: sum(shards.values()) for name, shards in dataset.splits.items()},
            schema=None if schema is None else schema.nested(),
            labels={key: f.labels for key, f in schema.fields.items() if f.labels} if schema else {},
            extended=dataset.extended(),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise CorruptionError(
            f"{os.path.join(dataset.folder, tfds_folder.INFO)} is not valid: {error!r:.200}"
        ) from None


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
            raise BadArgument(f"tfds.load could not find the name {name!r:.120}. Use {_usable(str(name))!r}")
        self.name = name or _usable(os.path.basename(parent) if versioned else fallback or last)
        self.misnamed = versioned and not name and self.name != os.path.basename(parent)
        # Where tfds.load(name, data_dir=folder) looks, if the folder is not such a place itself.
        self.alias = os.path.join(self.name, self.version) if name and not versioned else None
        self._texts = {key: rest.pop(key, None) or "" for key in _TEXTS}
        for key, text in self._texts.items():
            if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
                raise BadArgument(f"info: {key} must be text, got {text!r:.80}")
        self._supervised = rest.pop("supervised_keys", None)
        try:
            self.extended = json.dumps(rest, indent=2, allow_nan=False, default=_plain) + "\n" if rest else None
        except (TypeError, ValueError, RecursionError) as error:
            raise BadArgument(f"info must be JSON: {error}") from None

    def document(self, schema: Schema) -> dict[str, Any]:
        """dataset_info.json, but for its splits."""
        texts = self._texts
        stated: dict[str, Any] = {"name": self.name, "version": self.version, "fileFormat": "tfrecord"}
        stated.update({key: texts[key] for key in ("description", "citation") if texts[key]})
        if texts["homepage"]:
            stated["location"] = {"urls": [texts["homepage"]]}
        if texts["license"]:
            stated["redistributionInfo"] = {"license": texts["license"]}
        if self._supervised is not None:
            if not isinstance(self._supervised, list | tuple) or len(self._supervised) not in (2, 3):
                raise BadArgument(f"supervised_keys is a pair such as ('image', 'label'), got {self._supervised!r:.80}")
            stated["supervisedKeys"] = _nest(self._supervised, [key for key, node in schema.nested().items() if node])
        return stated


def check_splits(names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or not _SPLIT.fullmatch(name) or name == "all":
            raise BadArgument(f"{name!r:.120} cannot name a split. Use letters, digits, '_' and '-', and not 'all'")


def _usable(name: str) -> str:
    """The name as tfds.load spells it."""
    name = re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", re.sub(r"(.)([A-Z][a-z0-9]+)", r"\1_\2", name))
    name = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:90]
    return name if _NAME.fullmatch(name) else f"dataset_{name}".rstrip("_")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _nest(keys: Any, known: list[str]) -> dict[str, Any]:
    if isinstance(keys, Mapping):
        return {"dict": {"dict": {str(name): _nest(item, known) for name, item in keys.items()}}}
    if isinstance(keys, list | tuple):
        return {"tuple": {"items": [_nest(item, known) for item in keys]}}
    if keys not in known:
        raise BadArgument(f"supervised_keys: {keys!r:.80} is not one of the top-level keys {', '.join(known):.400}")
    return {"featureKey": keys}


def _keys(nest: dict[str, Any]) -> Any:
    if "tuple" in nest:
        return tuple(map(_keys, nest["tuple"]["items"]))
    return {name: _keys(item) for name, item in nest["dict"]["dict"].items()} if "dict" in nest else nest["featureKey"]
