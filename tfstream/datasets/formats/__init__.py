"""The formats that a dataset is written in, and the code that writes its folder.

    shard_output       `DatasetWriter` cuts records into shards, and writes the files that describe them. Start here
    staging            makes the folder appear whole or not at all
    tfds, rlds         what one format needs beyond plain shards. The format "tfrecord" needs nothing
    rlds_annotations   the fields of an episode's annotations
    export             what `export` hands to a format that is not TFRecord
    parquet, lerobot   those formats

To add a format, put its code in a file of its own, and list it in `FORMATS`. `write`, `export` and the commands take
their choices from this table. A format that is not TFRecord is a module with a function `write(export, **options)`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tfstream.datasets.formats import rlds, tfds
from tfstream.schema.schema import Schema
from tfstream.tfrecord.tfds.tfds_folder import TEMPLATE

_SHARDS = ("shard_bytes", "shard_samples")


class Format(NamedTuple):
    shard_template: str | None = None  # a TFRecord shard's name, in the syntax of TFDS's `filepathTemplate`
    # Describes a schema to TFDS, whose shards are never compressed and need no indexes. None if TFDS does not load it.
    feature_files: Callable[[Schema], tfds.FileContents] | None = None
    by_episode: bool = False  # whether it holds whole episodes, as opposed to single samples
    options: tuple[str, ...] = ("frames", *_SHARDS, "compression")  # those of `export` that not every format takes
    hides_sidecars: bool = False  # whether their names start with `_`, so that pyarrow and Spark read the folder


FORMATS = {
    "tfds": Format(TEMPLATE, tfds.feature_files),
    "rlds": Format(
        TEMPLATE,
        functools.partial(tfds.feature_files, steps=rlds.STEPS),
        by_episode=True,
        options=("frames", *_SHARDS, "compression", "episode_metadata"),
    ),
    "tfrecord": Format("{SPLIT}-{SHARD_X_OF_Y}.tfrecord"),
    "parquet": Format(hides_sidecars=True),
    "lerobot": Format(by_episode=True, options=("fps", "rename", "task", "action_classes")),
}
SAMPLE_FORMATS = [name for name, format in FORMATS.items() if format.shard_template and not format.by_episode]
