"""`datasets.write`: arrays or samples to a finished dataset, in bounded memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tqdm import tqdm

from tfstream.client.arguments import integer
from tfstream.client.reader.position import seed_of
from tfstream.datasets import metadata
from tfstream.datasets.formats.shard_output import Output, Split
from tfstream.datasets.shuffle_split import shuffled
from tfstream.datasets.supply import Shards, Supply, Transform
from tfstream.errors import BadArgument, RefusedError
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.text import printable
from tfstream.tfrecord.codec.framing import Records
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
    if format not in ("tfds", "tfrecord"):
        raise BadArgument(f"format is 'tfds' or 'tfrecord', got {format!r:.80}. `export` makes 'rlds' from a stream")
    if not isinstance(splits, Mapping) or not splits:
        raise BadArgument(f"splits maps each name to its data, as in {{'train': columns}}, got {splits!r:.80}")
    seed = None if shuffle is None or shuffle is False else seed_of(shuffle)
    workers = integer("workers", workers, 0, 1024)
    output = Output(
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
    laid_out = {split for split, data in splits.items() if _is_laid_out(data, transform)}
    supplies = {
        split: [Supply(f"split {split}, shard {n}", shard, transform) for n, shard in enumerate(data)]
        if split in laid_out
        else [Supply(f"split {split}", data, transform)]
        for split, data in splits.items()
    }
    every = [supply for listed in supplies.values() for supply in listed]
    whole = next(filter(None, (supply.schema(Schema.of(schema)) for supply in every)), None)
    if whole is None:
        raise RefusedError("no split has a sample, so there is no dataset to write")
    packer, counts = Packer(whole), [supply.count for supply in every]
    total = None if None in counts else sum(filter(None, counts))
    with output.open(whole) as targets, progress_bar(output.metadata.name, total, progress) as bar:
        for split, listed in supplies.items():
            for number, supply in enumerate(listed):
                with contextlib.closing(supply.records(packer, workers)) as blocks:  # type: ignore[type-var]
                    fill(targets[split], counted(blocks, bar), seed, number, bounded=split not in laid_out)
    return metadata.info(output.folder)


def fill(split: Split, blocks: Iterable[Records], seed: int | None, number: int = 0, *, bounded: bool = True) -> None:
    for records in blocks if seed is None else shuffled(blocks, seed, f"{split.name} {number}", split.stage):
        split.add(records, bounded=bounded)
    split.cut()


def progress_bar(name: str, total: int | None, progress: bool | None) -> tqdm[Any]:
    return tqdm(total=total, desc=printable(name), unit=" samples", disable=None if progress is None else not progress)


def counted(blocks: Iterable[Records], bar: tqdm[Any]) -> Iterator[Records]:
    for records in blocks:
        bar.update(len(records))
        yield records


def _is_laid_out(data: Any, transform: Transform | None) -> bool:
    """A list of lists or of generators cannot be samples, so it needs no `Shards` around it."""
    if isinstance(data, Shards):
        return True
    nested = isinstance(data, list | tuple) and all(isinstance(item, list | Iterator) for item in data)
    return transform is None and nested
