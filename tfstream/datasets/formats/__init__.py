"""The formats that a dataset is written in, and the code that writes its folder.

    shard_output       `DatasetWriter` cuts records into shards, and writes the files that describe them. Start here
    staging            makes the folder appear whole or not at all
    tfds, rlds         what one format needs beyond plain shards. The format "tfrecord" needs nothing
    rlds_annotations   the fields of an episode's annotations

To add a format, put its code in a file of its own, and list it in `FORMATS`. `write`, `export` and the commands take
their choices from this table.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tfstream.datasets.formats import rlds, tfds
from tfstream.schema.schema import Schema
from tfstream.tfrecord.tfds.tfds_folder import TEMPLATE


class Format(NamedTuple):
    shard_template: str  # a shard's name, in the syntax of TFDS's `filepathTemplate`
    # Describes a schema to TFDS, whose shards are never compressed and need no indexes. None if TFDS does not load it.
    feature_files: Callable[[Schema], tfds.FileContents] | None = None
    by_episode: bool = False  # whether a record holds a whole episode, as opposed to one sample


FORMATS = {
    "tfds": Format(TEMPLATE, tfds.feature_files),
    "rlds": Format(TEMPLATE, functools.partial(tfds.feature_files, steps=rlds.STEPS), by_episode=True),
    "tfrecord": Format("{SPLIT}-{SHARD_X_OF_Y}.tfrecord"),
}
SAMPLE_FORMATS = [name for name, format in FORMATS.items() if not format.by_episode]
