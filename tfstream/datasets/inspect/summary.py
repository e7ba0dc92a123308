"""The facts about a stream, a dataset or files: what `tfstream inspect` prints."""

from __future__ import annotations

import collections
import glob
import itertools
import os
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import SEALED
from tfstream.store.fs.rank_entries import named_readers
from tfstream.tfrecord import untyped
from tfstream.tfrecord.codec import example_bytes
from tfstream.tfrecord.codec.example_pb2 import SequenceExample
from tfstream.tfrecord.discovery.paths import FoundFiles, index_beside
from tfstream.tfrecord.guess_schema import suggest_schema
from tfstream.tfrecord.index import read_index
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.storage import storage_of
from tfstream.tfrecord.tf_snippet import tensorflow_lines
from tfstream.tfrecord.tfds import tfds_folder

_PROBED = 64  # records that tell what kind of message a file holds


@dataclass
class Summary:
    """`facts` is JSON. `problems` holds what is wrong with the data; the rest is described all the same."""

    title: str
    facts: dict[str, Any]
    schema: Schema | None
    problems: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # the records in each file, unless it is a stream

    def json(self) -> dict[str, Any]:
        fields = None if self.schema is None else {key: _describe_field(f) for key, f in self.schema.fields.items()}
        return {**self.facts, "schema": fields, "problems": self.problems}


def of_stream(sources: SourceSet) -> Summary:
    feed = sources.all[0]
    if feed.refresh() is None:
        raise sources.missing()
    shards = feed.source.shards()
    state = feed.source.state
    assert state is not None
    lost = sum(shard.lost for shard in shards)
    folder = os.path.dirname(shards[0].path) if shards else os.path.join(feed.address, sources.stream)
    facts = {
        "kind": "stream",
        "source": feed.address,
        "stream": sources.stream,
        "identity": state.identity.hex(),
        "first": state.first,
        "end": state.end,
        "samples": sum(shard.count for shard in shards) - lost,  # an archive may have holes
        "lost": lost,
        "bytes": sum(shard.size for shard in shards),
        "finished": state.finished,
        "readers": {name: offset for name, (offset, _) in sorted(named_readers(feed.source.committed()).items())},
        "shards": [
            {
                "path": str(shard.path),
                "first": shard.first,
                "samples": shard.count - shard.lost,
                "bytes": shard.size,
                "sealed": shard.sealed,
                "started": _iso_time(shard.started),
                "ended": _iso_time(shard.ended),
            }
            for shard in shards
        ],
        "tensorflow": tensorflow_lines(state.schema, os.path.join(glob.escape(folder), f"*{SEALED}")),
    }
    return Summary(sources.stream, facts, state.schema)


def of_dataset(dataset: tfds_folder.TfdsFolder) -> Summary:
    summary = Summary(str(dataset.info.get("name", dataset.folder)), {}, None)
    try:
        summary.schema = dataset.schema
    except SchemaError as error:
        summary.problems.append(str(error))
    splits = {}
    for name, shards in dataset.splits.items():
        summary.counts.update(shards)
        sizes = {path: storage_of(path).size(path) for path in shards}
        missing = [path for path, size in sizes.items() if size is None]
        if missing:
            summary.problems.append(f"split {name} lacks {len(missing)} of its shards, such as {missing[0]}")
        splits[name] = {
            "samples": sum(shards.values()),
            "shards": len(shards),
            "bytes": sum(filter(None, sizes.values())),
        }
    summary.facts = {
        "kind": "dataset",
        "folder": dataset.folder,
        **{key: dataset.info.get(key, "") for key in ("name", "version", "description")},
        **{key: sum(split[key] for split in splits.values()) for key in ("samples", "bytes")},
        "splits": splits,
        "tensorflow": _dataset_lines(dataset, summary.schema),
    }
    return summary


def of_files(files: list[str]) -> Summary:
    summary = Summary(files[0] if len(files) == 1 else _glob_for(files), {}, None)
    entries = [_describe_file(path, summary.problems) for path in files]
    summary.counts = {entry["path"]: entry["samples"] for entry in entries}
    non_empty = [entry["path"] for entry in entries if entry["samples"]]
    facts = summary.facts = {
        "kind": "files",
        **{key: sum(entry[key] for entry in entries) for key in ("samples", "bytes")},
        "files": entries,
        "message": None,
        "suggested": False,
        "tensorflow": None,
    }
    try:
        summary.schema = FoundFiles(files, None).common_schema()
        if non_empty:
            payloads = list(itertools.islice(next(scan.checked_blocks(non_empty[0])).payloads(), _PROBED))
            kinds = set(map(untyped.message_of, payloads))
            facts["message"] = next(kind for kind in ("opaque", "sequence", "example") if kind in kinds)
            if facts["message"] == "sequence":
                facts.update(_sequence_keys(payloads))
            elif facts["message"] == "example" and summary.schema is None:
                undamaged = [entry["path"] for entry in entries if entry["samples"] and not entry["damaged"]]
                most = 1000 if undamaged else next(min(e["samples"], 1000) for e in entries if e["samples"])
                summary.schema = Schema.of(suggest_schema(undamaged or non_empty[:1], records=most)) or None
                facts["suggested"] = summary.schema is not None
    except (SchemaError, CorruptionError) as error:
        if str(error) not in summary.problems:
            summary.problems.append(str(error))
    if summary.schema is not None:
        facts["tensorflow"] = tensorflow_lines(summary.schema, _glob_for(files), entries[0]["compression"])
    return summary


def _describe_file(path: str, problems: list[str]) -> dict[str, Any]:
    """Records are counted by the index if it covers the file exactly, and otherwise by reading them."""
    size = storage_of(path).size(path) or 0
    index = index_beside(path)
    entry = {"path": path, "bytes": size, "compression": None, "index": index, "damaged": False}
    try:
        edges = None if index is None else read_index(index)
    except CorruptionError as error:
        problems.append(str(error))
        edges = None
    if edges is not None and edges[-1] == size:
        return {**entry, "samples": len(edges) - 1}
    count = 0
    try:
        for block in scan.blocks(path):
            entry["compression"] = block.compression
            for records in block.apply(scan.checked):
                count += len(records)
    except CorruptionError as error:
        problems.append(str(error))
        entry["damaged"] = True
    return {**entry, "samples": count}


def _sequence_keys(payloads: list[memoryview]) -> dict[str, dict[str, str]]:
    """The keys of SequenceExamples, each with the kind of its list."""
    found: dict[str, dict[str, str]] = {"context": {}, "feature_lists": {}}
    for message in example_bytes.parse(payloads, SequenceExample):
        lists = {key: steps.feature[0] for key, steps in message.feature_lists.feature_list.items() if steps.feature}
        for part, present in (("context", message.context.feature), ("feature_lists", lists)):
            for key, feature in present.items():
                found[part][key] = feature.WhichOneof("kind") or found[part].get(key, "empty")
    return {part: dict(sorted(keys.items())) for part, keys in found.items()}


def _dataset_lines(dataset: tfds_folder.TfdsFolder, schema: Schema | None) -> str | None:
    """Python code that loads the dataset in TensorFlow."""
    split = next((name for name, shards in dataset.splits.items() if shards), None)
    if split is not None and dataset.has(tfds_folder.FEATURES):
        return (
            "import tensorflow_datasets as tfds\n\n"
            f"dataset = tfds.builder_from_directory({dataset.folder!r}).as_dataset(split={split!r})\n"
        )
    if split is None or schema is None:
        return None
    files = list(dataset.splits[split])
    return tensorflow_lines(schema, _glob_for(files), "gzip" if files[0].endswith(".gz") else None)


def _glob_for(files: list[str]) -> str:
    """A glob that matches the paths, from their common prefix and suffix."""
    if len(set(files)) == 1:
        return glob.escape(files[0])
    start = os.path.commonprefix(files)  # noqa: RUF071
    end = os.path.commonprefix([path[len(start) :][::-1] for path in files])[::-1]  # noqa: RUF071
    lengths = collections.Counter(len(path) - len(start) - len(end) for path in files)
    # Where it can, the glob fixes the length, so that it does not match the indexes beside the files.
    middle = "?" * next(iter(lengths)) if len(lengths) == 1 and not end else "*"
    return glob.escape(start) + middle + glob.escape(end)


def _describe_field(field: Field) -> dict[str, Any]:
    return {
        "dtype": field.dtype.name,
        "shape": field.shape,
        "encoding": field.encoding,
        "default": None if field.default is ... else repr(field.default.tolist()),
        "doc": field.doc,
        "labels": field.labels,
    }


def _iso_time(nanoseconds: int) -> str:
    return datetime.fromtimestamp(nanoseconds / 1e9, timezone.utc).isoformat(timespec="seconds")
