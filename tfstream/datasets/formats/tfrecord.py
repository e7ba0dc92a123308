"""The format "tfrecord": plain shards that hold any schema. Each shard has an index, unless it is compressed."""

from tfstream.datasets.formats.base import Format

TFRECORD = Format("{SPLIT}-{SHARD_X_OF_Y}.tfrecord")
