"""A tf.data pipeline over TFRecord files. Once it is made, no Python runs in it."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tfstream.adapters.tensorflow.parsing import parser_with
from tfstream.client.arguments import integer, seed_of
from tfstream.errors import BadArgument, SchemaError
from tfstream.objects.backend import is_url
from tfstream.objects.bucket import checked_url
from tfstream.schema.field import is_text
from tfstream.schema.rows import Kind
from tfstream.schema.schema import Schema, stores_shape
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.discovery import paths as files
from tfstream.tfrecord.discovery.paths import Declared, Paths
from tfstream.tfrecord.guess_schema import suggest_schema
from tfstream.tfrecord.io import compression, scan
from tfstream.tfrecord.io.storage import OpenShard, storage_of
from tfstream.tfrecord.untyped import Untyped

_BUFFER_BYTES = 1 << 20
_INTERLEAVED = 8  # files that a shuffled pass reads in turn


def file_dataset(
    paths: Paths,
    schema: Declared = None,
    *,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: int | None = None,
    shuffle_buffer: int = 10_000,
    split: str | None = None,
) -> Any:
    """A `tf.data.Dataset` of the samples in some files. Each file's compression is detected.

    Args:
        paths: a file, a glob or a folder, or a list of them. A URL needs a scheme that TensorFlow reads itself.
        schema: the fields to read. By default it is the schema beside the files, or else a guess from their start.
        batch_size: parse and yield batches, which is much faster. None yields single samples.
        drop_remainder: leave out a last batch that is smaller.
        shuffle: a seed. The files, and the records within `shuffle_buffer`, get a new order in each pass.
        shuffle_buffer: how many records are held for shuffling.
        split: which split to read, where `paths` is the folder of a TensorFlow Datasets dataset.
    """
    selection = files.select(_checked_urls(paths), schema, split)
    known = selection.common_schema() or Schema.of(suggest_schema(selection.files))
    if not len(known):
        raise SchemaError(f"{selection.files[0]}: there is no feature to guess a schema from. Pass one")
    parse = parser_with(known, _other_kinds(selection.files, known))
    names = tf.data.Dataset.from_tensor_slices(
        tuple(map(list, zip(*map(_file_arguments, selection.files), strict=True)))
    )
    read = tf.autograph.experimental.do_not_convert(_records)
    if shuffle is None or shuffle is False:
        records = names.flat_map(read)
    else:
        seed = seed_of(shuffle) % (2**31 - 1)
        records = names.shuffle(len(selection.files), seed).interleave(read, _INTERLEAVED)
        records = records.shuffle(integer("shuffle_buffer", shuffle_buffer, 1), seed)
    if batch_size is not None:
        records = records.batch(integer("batch_size", batch_size, 1), bool(drop_remainder))
    return records.map(parse, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)


def _checked_urls(paths: Paths) -> Paths:
    """Returns the paths. Refuses a URL that TensorFlow cannot read, which would fail only in the first pass."""
    single = isinstance(paths, str | bytes | os.PathLike) or hasattr(paths, "read")
    listed: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    for path in listed:
        text = os.fsdecode(path) if isinstance(path, bytes) else path
        if is_url(text) and (scheme := text.partition("://")[0]) not in tf.io.gfile.get_registered_schemes():
            raise BadArgument(
                f"TensorFlow cannot read {checked_url(text)}, because it has no file system for {scheme}://. "
                "For a stream's archive, use tfstream.adapters.tensorflow.dataset(url, stream). For other files, "
                "copy them to a disk, or give tfstream.tfrecord.read to tf.data.Dataset.from_generator"
            )
    return paths if single else listed


def _file_arguments(path: str) -> tuple[str, str, int, str, str]:
    """The arguments of `_records` for a file."""
    if not isinstance(path, OpenShard):
        return path, _compression(path), -1, "", ""
    return str(path), "", path.records, glob.escape(path), path.removesuffix(".open") + ".tfrecord"


def _records(name: Any, kind: Any, count: Any, open_pattern: Any, sealed_name: Any) -> Any:
    """The first `count` records of a file, or all for -1. An open shard may be sealed and renamed before a pass."""
    is_sealed = tf.cond(count < 0, lambda: False, lambda: tf.size(tf.io.matching_files(open_pattern)) == 0)
    records = tf.data.TFRecordDataset(tf.where(is_sealed, sealed_name, name), kind, _BUFFER_BYTES)
    return records.take(tf.cast(count, tf.int64))


def _compression(path: str) -> str:
    with storage_of(path).stream(path) as file:
        return (compression.detect(file.read(framing.HEAD.size)) or "").upper()


def _require_features(path: str, first: Collection[str], schema: Schema) -> None:
    """Refuses a field that the first record lacks. TensorFlow would fail later, or give a misspelt list as empty."""
    for key, field in schema.fields.items():
        if field.default is ... and not any(name == key or name.startswith(f"{key}/") for name in first):
            raise SchemaError(
                f"{path}: record 0: {key}: no such feature, and the field has no default. "
                f"The features are {', '.join(map(repr, first)):.1000}"
            )


def _other_kinds(paths: list[str], schema: Schema) -> dict[str, Kind]:
    """The fields that the first record holds as int or float lists. Other writers use those for any number."""
    for path in paths:
        with contextlib.closing(scan.blocks(path)) as blocks:  # type: ignore[type-var]
            for block in blocks:
                first = next(block.slice(0, 1).apply(Untyped().decode)).samples()[0]
                _require_features(path, first, schema)
                kinds: dict[str, Kind] = {}
                for key, field in schema.fields.items():
                    if len(first.get(key, ())) and not (is_text(field) or field.encoding or stores_shape(field)):
                        if first[key].dtype.kind == "i" and field.dtype.kind in "biu":
                            kinds[key] = "int"
                        elif first[key].dtype.kind == "f" and field.dtype.kind in "fV":
                            kinds[key] = "float"
                return kinds
    return {}
