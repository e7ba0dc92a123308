"""`datasets.write`: arrays or samples to a finished dataset, in bounded memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from tfstream.client.arguments import integer, seed_of
from tfstream.datasets import metadata
from tfstream.datasets.formats import SAMPLE_FORMATS
from tfstream.datasets.formats.shard_output import DatasetWriter
from tfstream.datasets.shuffle_split import shuffled
from tfstream.datasets.supply import Shards, SplitData, Transform
from tfstream.errors import BadArgument, RefusedError
from tfstream.progress import progress_bar
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.tfrecord.discovery.paths import Declared, PathLike


def write(
    folder: PathLike,
    splits: Mapping[str, Any],
    *,
    name: str | None = None,
    format: str = "tfds",
    schema: Declared = None,
    shard_bytes: int | None = None,
    shard_samples: int | None = None,
    shuffle: int | None = None,
    info: Mapping[str, Any] | None = None,
    transform: Transform | None = None,
    workers: int = 0,
    compression: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> metadata.Info:
    """Writes a dataset, which appears whole or not at all, and returns its description.

    Args:
        folder: the dataset's own folder. For `tfds.load(NAME, data_dir=DIR)`, that is DIR/NAME/VERSION.
        splits: for each name a dict of columns, which may be on disk; an iterable of samples; or `Shards`.
        name: the dataset's name. By default it comes from the folder.
        format: "tfds", or "tfrecord" for plain shards with indexes.
        schema: a nested dict of `Field`, for all fields or some. The rest come from the first split.
        shard_bytes: no shard is larger, unless it holds one record. With neither bound given, it is 256 MiB.
        shard_samples: no shard holds more samples.
        shuffle: a seed, to store each split in random order.
        info: description, homepage, citation, license, version and supervised_keys, and any other JSON.
        transform: a function that turns each item of a split (an index, a path, a row of columns) into a sample.
        workers: how many processes run `transform` and pack its samples. The order stays the same.
        compression: "gzip", for the format "tfrecord".
        overwrite: whether a dataset that is in `folder` may be replaced.
        progress: whether to show a progress bar. By default only a terminal gets one.
    """
    if format not in SAMPLE_FORMATS:
        choices = " or ".join(map(repr, SAMPLE_FORMATS))
        raise BadArgument(f"format is {choices}, got {format!r:.80}. `export` makes 'rlds' from a stream")
    if not isinstance(splits, Mapping) or not splits:
        raise BadArgument(f"splits maps each name to its data, as in {{'train': columns}}, got {splits!r:.80}")
    seed = None if shuffle is None or shuffle is False else seed_of(shuffle)
    workers = integer("workers", workers, 0, 1024)
    output = DatasetWriter(
        folder,
        list(splits),
        format=format,
        name=name,
        info=info,
        shard_bytes=shard_bytes,
        shard_samples=shard_samples,
        compression=compression,
        overwrite=overwrite,
    )
    sharded = {split for split, data in splits.items() if _lists_shards(data, transform)}
    parts = {
        split: [SplitData(f"split {split}, shard {n}", shard, transform) for n, shard in enumerate(data)]
        if split in sharded
        else [SplitData(f"split {split}", data, transform)]
        for split, data in splits.items()
    }
    all_parts = [part for split in parts for part in parts[split]]
    full_schema = next(filter(None, (part.schema(Schema.of(schema)) for part in all_parts)), None)
    if full_schema is None:
        raise RefusedError("no split has a sample, so there is no dataset to write")
    full_schema.refuse_video()
    full_schema = output.storable(full_schema)
    packer = Packer(full_schema)
    counts = [part.count for part in all_parts]
    total = None if None in counts else sum(filter(None, counts))
    with output.open(full_schema) as writers, progress_bar(output.metadata.name, total, progress) as bar:
        for split, writer in writers.items():
            for number, part in enumerate(parts[split]):
                with contextlib.closing(part.records(packer, workers, bar.update)) as blocks:
                    salt = f"{split} {number}"
                    for records in blocks if seed is None else shuffled(blocks, seed, salt, writer.stage):
                        writer.add(records, bounded=split not in sharded)
                writer.end_shard()
    return metadata.info(output.folder)


def _lists_shards(data: Any, transform: Transform | None) -> bool:
    """Whether each item is a shard. A list of lists or of generators cannot be samples, so it needs no `Shards`."""
    if isinstance(data, Shards):
        return True
    nested = isinstance(data, list | tuple) and all(isinstance(item, list | Iterator) for item in data)
    return transform is None and nested
