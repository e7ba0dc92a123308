"""A durable log for numpy samples, stored as TFRecord shards.

    Producer             sends samples to a daemon (`tfstream serve`), or writes them to a folder
    Reader               reads a stream in batches, each sample once, and resumes from a saved position
    Replay, Mix          draw random batches, with priorities and windows, from one stream or several
    Publisher            sends a model's weights back to the simulators, which each have a Subscriber
    open, streams        look at a stream, and read samples by offset
    Field                declares a dtype, a shape or an encoding
    tfrecord, datasets   read and write plain TFRecord files, and datasets that TensorFlow Datasets loads
    adapters             PyTorch, TensorFlow, Gymnasium and Ray

docs/tutorial.md is the place to start. CONTRIBUTING.md has a map of the packages.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfstream import lazy
from tfstream.errors import (
    CorruptionError,
    Error,
    ExpiredError,
    RefusedError,
    SchemaError,
    StorageError,
    Timeout,
)
from tfstream.schema.batch import Batch
from tfstream.schema.field import Field

if TYPE_CHECKING:
    from tfstream.client.episodes import Episode
    from tfstream.client.producer import Producer, Stats
    from tfstream.client.reader.reader import Reader
    from tfstream.client.replay.mix import Mix
    from tfstream.client.replay.replay import Replay
    from tfstream.client.returns import Returns, n_step_returns
    from tfstream.client.stats import FieldStats
    from tfstream.client.stream import Stream, open, streams
    from tfstream.client.weights.publisher import Publisher
    from tfstream.client.weights.subscriber import Subscriber
    from tfstream.store.state import Shard

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "CorruptionError",
    "Episode",
    "Error",
    "ExpiredError",
    "Field",
    "FieldStats",
    "Mix",
    "Producer",
    "Publisher",
    "Reader",
    "RefusedError",
    "Replay",
    "Returns",
    "SchemaError",
    "Shard",
    "Stats",
    "StorageError",
    "Stream",
    "Subscriber",
    "Timeout",
    "n_step_returns",
    "open",
    "streams",
]

# Loaded on first use, so that `import tfstream` costs neither ZeroMQ nor protobuf.
lazy.export(
    __name__,
    {
        "Episode": "client.episodes",
        "FieldStats": "client.stats",
        "Mix": "client.replay.mix",
        "Producer": "client.producer",
        "Publisher": "client.weights.publisher",
        "Reader": "client.reader.reader",
        "Replay": "client.replay.replay",
        "Returns": "client.returns",
        "Shard": "store.state",
        "Stats": "client.producer",
        "Stream": "client.stream",
        "Subscriber": "client.weights.subscriber",
        "n_step_returns": "client.returns",
        "open": "client.stream",
        "streams": "client.stream",
        **{name: name for name in ("adapters", "compat", "datasets", "tfrecord")},
    },
)
