"""Where `tfstream convert` writes: a file, a dataset or a stream.

A constructor refuses a bad target before any input is read. `write` returns the count of samples in each split.
`name` is the target as the report shows it.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from typing import Any

from tfstream.client.producer import Producer
from tfstream.client.transport.ingest_channel import check_target
from tfstream.datasets.converting import Conversion
from tfstream.datasets.formats import FORMATS
from tfstream.datasets.formats.shard_output import DatasetWriter, distribute
from tfstream.datasets.shuffle_split import SplitFractions
from tfstream.errors import BadArgument, Error, RefusedError
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.tfds import tfds_features
from tfstream.tfrecord.writer import Writer


class FileTarget:
    """One TFRecord file, with its index and its schema."""

    def __init__(self, path: str, compression: str | None, overwrite: bool) -> None:
        self.name = paths.as_text(path)
        self._compression = compression or ("gzip" if path.lower().endswith(".gz") else None)
        if "://" in path:
            raise BadArgument(f"a file is written to a local disk, got {path!r:.200}")
        if os.path.lexists(self.name) and not overwrite:
            raise RefusedError(f"{path} exists. To replace it, give --overwrite")

    def write(self, conversion: Conversion) -> dict[str, int]:
        split = conversion.only_split("a file")
        folder = os.path.dirname(os.path.abspath(self.name))
        os.makedirs(folder, exist_ok=True)
        with Writer(self.name, schema=conversion.schema, compression=self._compression) as writer:
            for records in conversion.records(split, folder):
                for payload in records.payloads():
                    writer.write_record(payload)
        return {split: writer.count}


class DatasetTarget:
    """A dataset, with the input's splits or with new ones. `options` are those of `DatasetWriter`."""

    def __init__(
        self, folder: str, splits: Mapping[str, float] | None, seed: int, info: dict[str, Any] | None, **options: Any
    ) -> None:
        self._fractions = None if splits is None else SplitFractions(splits, seed)
        self._folder = folder
        self._info = info or {}
        self._options = {**options, "format": FORMATS[options["format"]]}
        # The input decides the final splits and info, so this first writer only checks the arguments.
        self.name = DatasetWriter(folder, list(splits or ()), info=info, **self._options).folder

    def write(self, conversion: Conversion) -> dict[str, int]:
        fractions = self._fractions
        if self._options["format"].for_tfds:
            conversion.require_fields("a TFDS dataset")
        if fractions is not None:
            conversion.only_split("--splits")
        names = list(conversion.splits) if fractions is None else fractions.names
        output = DatasetWriter(self._folder, names, info={**conversion.info, **self._info}, **self._options)
        with output.open(conversion.schema) as writers:
            stage = writers[names[0]].stage
            for split in conversion.splits:
                if fractions is None:
                    for records in conversion.records(split, stage):
                        writers[split].add(records)
                    continue
                for indexes, records in conversion.records_with_splits(split, stage, fractions):
                    distribute(records, indexes, list(writers.values()))
                fractions.require_filled((writer.count for writer in writers.values()), conversion.split_unit)
        return {name: writer.count for name, writer in writers.items()}


class StreamTarget:
    """The end of a stream. An append cannot be undone, so all of the input is checked before any is sent."""

    def __init__(self, target: str, stream: str, keys: str | None) -> None:
        check_target(target, stream)
        self._target = target
        self._stream = stream
        self._keys = keys
        self.name = f"stream {stream} at {target}"

    def write(self, conversion: Conversion) -> dict[str, int]:
        split = conversion.only_split("a stream")
        schema = conversion.schema
        conversion.require_fields("a stream")
        for _ in conversion.records(split, None, "checking"):
            pass
        decoder = Decoder(tfds_features.with_image_files(schema))
        producer = Producer(self._target, self._stream, schema=schema.nested(), keys=self._keys)
        try:
            with producer:
                for records in conversion.records(split, tempfile.gettempdir()):
                    producer.send_batch(schema.nest(decoder.decode(records)))
        except Error as error:
            if stored := producer.stats.confirmed:
                error.args = (f"{error}. The first {stored} samples are in the stream",)
            raise
        return {split: producer.stats.confirmed}
