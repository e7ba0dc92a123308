"""The folder of a dataset, as TensorFlow Datasets lays it out: its splits, their shards and its schema."""

from __future__ import annotations

import functools
import glob
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from tfstream import limits
from tfstream.errors import BadArgument, CorruptionError, RefusedError, SchemaError
from tfstream.schema import json_form
from tfstream.schema.schema import Schema
from tfstream.tfrecord.io.storage import NotFound, storage_of
from tfstream.tfrecord.tfds import tfds_features

INFO, FEATURES, EXTENDED = "dataset_info.json", "features.json", "extended_dataset_info.json"
SCHEMA = "tfstream.schema.json"  # what features.json cannot express: tuples, defaults, narrow labels
TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
VERSION = re.compile(r"(?:(?:0|[1-9][0-9]{0,8})\.){2}(?:0|[1-9][0-9]{0,8})")

_TEXT_BYTES = 64 * limits.MIB  # of one file of metadata


@dataclass(frozen=True)
class TfdsFolder:
    """`info` is its dataset_info.json. `splits` gives the path of each shard, with its number of records."""

    folder: str
    info: dict[str, Any]
    splits: dict[str, dict[str, int]]

    def has(self, name: str) -> bool:
        path = os.path.join(self.folder, name)
        return storage_of(path).size(path) is not None

    @functools.cached_property
    def schema(self) -> Schema | None:
        try:
            if self.has(SCHEMA):
                return json_form.loads(_text(self.folder, SCHEMA))
            if self.has(FEATURES):
                return tfds_features.schema_of(self.leaves)
        except SchemaError as error:
            raise SchemaError(f"{self.folder}: {error}") from None
        return None

    @functools.cached_property
    def leaves(self) -> list[tfds_features.Leaf]:
        """The fields as features.json has them."""
        return tfds_features.leaves_of(_json(self.folder, FEATURES), self._labels)

    def is_sequence(self, name: str) -> bool:
        """Whether each record has a sequence of dicts under this name."""
        if self.has(SCHEMA) or self.schema is None or name not in self.schema.nested():
            return False
        return tfds_features.is_sequence(_json(self.folder, FEATURES), name)

    def extended(self) -> dict[str, Any]:
        return _json(self.folder, EXTENDED) if self.has(EXTENDED) else {}

    def files(self, split: str | None) -> list[str]:
        """The shards of a split, of several that are joined by "+", or of "all"."""
        known = ", ".join(self.splits) or "none"
        if split is None and len(self.splits) > 1 and self.has(FEATURES):
            raise BadArgument(f"{self.folder} has the splits {known:.400}. Choose one with split=, or 'all'")
        names = list(self.splits) if split in (None, "all") else [name.strip() for name in str(split).split("+")]
        for name in names:
            if name not in self.splits:
                hint = ". Slices are for TFDS: read the whole split" if "[" in name else ""
                raise BadArgument(f"{self.folder} has no split {name!r:.80}. Its splits are {known:.400}{hint}")
        shards = [pair for name in names for pair in self.splits[name].items()]
        for path, count in shards:
            size = storage_of(path).size(path)
            if size is None:
                raise NotFound(f"{path}: this shard is missing, though {INFO} lists it")
            if count and not size:
                raise CorruptionError(f"{path}: this shard is empty, though {INFO} lists {count} records in it")
        return [path for path, _ in shards]

    def _labels(self, name: str) -> list[str]:
        lines = _text(self.folder, name).split("\n") if self.has(name) else []
        return [line.strip() for line in lines if line.strip()]


def find(path: str) -> TfdsFolder | None:
    """The dataset in a folder, or in the newest of the version folders inside it, or inside its only entry."""
    storage = storage_of(path)
    if storage.size(path) is not None or (re.search(r"[*?\[]", path) and not storage.exists(path)):
        return None
    if storage.size(os.path.join(path, INFO)) is None:
        inside = map(os.path.dirname, storage.glob(os.path.join(glob.escape(path), "[0-9]*.*.*", INFO)))
        versions = [folder for folder in inside if VERSION.fullmatch(os.path.basename(folder))]
        if not versions:
            return _find_in_data_dir(path)
        path = max(versions, key=lambda folder: [int(n) for n in os.path.basename(folder).split(".")])
    info = _json(path, INFO)
    if not isinstance(info.get("splits"), list):
        return None  # other libraries have a file of this name too
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise RefusedError(f"{path}: its shards are {info['fileFormat']!r:.40} files, not TFRecord files")
    try:
        return TfdsFolder(path, info, {str(split["name"]): _shards(path, info, split) for split in info["splits"]})
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CorruptionError(f"{os.path.join(path, INFO)}: its splits are not valid: {error!r:.200}") from None


def _find_in_data_dir(path: str) -> TfdsFolder | None:
    """For a local folder that holds NAME/VERSION and nothing else."""
    entries = glob.glob(os.path.join(glob.escape(path), "*")) if os.path.isdir(path) else []
    has_versions = len(entries) == 1 and glob.glob(os.path.join(glob.escape(entries[0]), "[0-9]*.*.*", INFO))
    return find(entries[0]) if has_versions else None


def shard_name(template: str, dataset: str, split: str, index: int, count: int) -> str:
    digits = max(5, len(str(count)))
    values = {"DATASET": dataset, "SPLIT": split, "FILEFORMAT": "tfrecord"}
    values.update(SHARD_INDEX=f"{index:0{digits}d}", NUM_SHARDS=f"{count:0{digits}d}")
    values["SHARD_X_OF_Y"] = f"{values['SHARD_INDEX']}-of-{values['NUM_SHARDS']}"
    return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], template)


def _shards(folder: str, info: dict[str, Any], split: dict[str, Any]) -> dict[str, int]:
    lengths = split.get("shardLengths", [])
    template = split.get("filepathTemplate") or TEMPLATE
    names = (shard_name(template, info["name"], split["name"], i, len(lengths)) for i in range(len(lengths)))
    return {os.path.join(folder, name): int(length) for name, length in zip(names, lengths, strict=True)}


def _text(folder: str, name: str) -> str:
    path = os.path.join(folder, name)
    storage = storage_of(path)
    if (storage.size(path) or 0) > _TEXT_BYTES:
        raise RefusedError(f"{path} is over the limit of {_TEXT_BYTES} bytes")
    with storage.stream(path) as file:
        try:
            return file.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise CorruptionError(f"{path} is not UTF-8 text: {error}") from None


def _json(folder: str, name: str) -> dict[str, Any]:
    try:
        value = json.loads(_text(folder, name))
    except (ValueError, RecursionError) as error:
        raise CorruptionError(f"{os.path.join(folder, name)} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CorruptionError(f"{os.path.join(folder, name)} does not hold a JSON object")
    return value
