"""`tfstream convert`: any input becomes records of one schema, and those go to a file, a dataset or a stream."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfstream.client.producer import Producer
from tfstream.client.transport.ingest_channel import check_target
from tfstream.datasets.episode_keys import EPISODE, RULE, EpisodeKeys, has_episodes
from tfstream.datasets.formats.shard_output import Output, distribute
from tfstream.datasets.inputs.field_choice import TRAIN, FieldChoice, Input, Recast, few
from tfstream.datasets.inputs.pictures import is_image
from tfstream.datasets.shuffle_split import Fractions, Keyed, shuffled, shuffled_with_owners
from tfstream.datasets.supply import encoded
from tfstream.datasets.writing import progress_bar
from tfstream.errors import BadArgument, Error, RefusedError, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field
from tfstream.schema.packer import Packer
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.codec.projection import Decoder
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.tfds import tfds_features
from tfstream.tfrecord.writer import Writer

KeysOf = Callable[[Columns, int], Array]
"""The keys that decide the splits of a block, given the number of its first sample."""


class Conversion:
    """An input, with the user's choice of fields, split and order. `parts` lists the input's splits in each of ours."""

    def __init__(self, source: Input, choice: FieldChoice, split: str | None, shuffle: int | None) -> None:
        self._source, self._shuffle = source, shuffle
        if split not in (None, "all", *source.counts):
            raise BadArgument(f"the input has no split {split!r:.80}. It has {', '.join(source.counts)}")
        self.parts = {name: [name] for name, count in source.counts.items() if count and split in (None, name)}
        if split == "all":
            self.parts = {TRAIN: list(source.counts)}
        self.counts = {name: sum(source.counts[own] for own in part) for name, part in self.parts.items()}
        if not any(self.counts.values()):
            raise RefusedError("the input has no samples, so there is nothing to write")
        self._recast = Recast(source.schema, choice)
        self.schema, self.info = self._recast.schema, dict(source.info)
        if choice.fields is not None and (keys := self.info.pop("supervised_keys", None)):
            if all(isinstance(key, str) and choice.fields.get(key) == key for key in keys):
                self.info["supervised_keys"] = keys
            else:
                source.notes.append("The supervised keys were left out with --fields. --info sets them")
        if split is None:
            source.skip("splits with no samples", [name for name, count in source.counts.items() if not count])
        self._note_decoded()
        self.dealt = "samples"  # what goes to a split as a whole

    def _note_decoded(self) -> None:
        decoded = [key for key in self.schema.fields if self._recast.source_of(key) in self._source.decoded]
        if decoded:
            self._source.notes.append(
                f"Images and compressed tensors inside sequences are stored decoded, which takes more room: "
                f"{few(decoded)}. tfrecord.read takes the input as it is. For a smaller copy, write a .gz file or give "
                "--format tfrecord --compression gzip, or leave them out with --fields"
            )

    def only_split(self, output: str) -> str:
        if len(self.parts) > 1:
            raise BadArgument(
                f"the input has the splits {', '.join(self.parts)}, and {output} takes one. "
                "Choose it with --split NAME, or join them with --split all"
            )
        return next(iter(self.parts))

    def require_fields(self, output: str) -> None:
        if not len(self.schema):
            raise RefusedError(
                f"these records are not Examples with features, so they cannot become {output}. "
                "Write a .tfrecord file, or a dataset with --format tfrecord"
            )

    def records(self, split: str, scratch: str | None, title: str | None = None) -> Iterator[Records]:
        """A shuffle keeps what does not fit in memory in the folder `scratch`. With none, the order is the input's."""
        blocks = (records for _, records in self._keyed(split, title, None))
        return blocks if self._shuffle is None or scratch is None else shuffled(blocks, self._shuffle, split, scratch)

    def dealt_records(self, split: str, scratch: str, fractions: Fractions) -> Iterator[Keyed]:
        """As `records`, with the place of each record's split. The shuffle has no say in that."""
        keys_of = self._choose_keys() if len(fractions.names) > 1 else None
        blocks = ((fractions.split_of(keys), records) for keys, records in self._keyed(split, None, keys_of))
        return blocks if self._shuffle is None else shuffled_with_owners(blocks, self._shuffle, split, scratch)

    def _choose_keys(self) -> KeysOf | None:
        """Samples go to splits by their episodes or by their images' names. With None, they go by their offsets."""
        given = self._source.schema
        if has_episodes(self.schema) or has_episodes(given):
            key = self._recast.source_of(EPISODE) if EPISODE in self.schema.fields else EPISODE
            if EPISODE not in self.schema.fields and has_episodes(self.schema):
                given = self.schema  # it is a group there, which is refused
            episodes = EpisodeKeys(given, key, "the input")
            self.dealt = "episodes"
            return lambda block, first: episodes.of(block[key], first)
        if self._source.unread_ids:
            raise SchemaError(f"{few(self._source.unread_ids)} cannot decide the splits. {RULE}")
        if {"image", "file"} <= given.fields.keys() and given.fields["file"] == Field("str"):
            self.dealt = "images"
            return lambda block, _: objects(map(_without_suffix, block["file"]))
        if alike := [key for key in given.fields if "episode" in key.lower()]:
            self._source.notes.append(
                f"Each row got its split by itself, whatever {few(alike)} says. If an episode has several rows, "
                "keep it whole with --fields episode_id=KEY,..."
            )
        return None

    def _keyed(self, split: str, title: str | None, keys_of: KeysOf | None) -> Iterator[Keyed]:
        """The records in the order of the input, with the keys that decide their splits."""
        packer = Packer(self.schema) if len(self.schema) else None
        with progress_bar(title or split, self.counts[split], None) as bar:
            for own in self.parts[split]:
                first = 0
                for block in self._source.blocks(own):
                    records = block if isinstance(block, Records) else self._encoded(packer, block, first)
                    if keys_of is None or isinstance(block, Records):
                        keys: Array = self._source.first_offset + np.arange(first, first + len(records))
                    else:
                        keys = keys_of(block, first)
                    first += len(records)
                    bar.update(len(records))
                    yield keys, records

    def _encoded(self, packer: Packer | None, block: Columns, first: int) -> Records:
        assert packer is not None
        columns = self._recast.apply(block, first)
        try:
            rows = packer.flat_rows(columns)
        except SchemaError as error:
            raise SchemaError(f"{error}, in sample {first + _first_misfit(packer, columns)}") from None
        return next(encoded(self.schema, [rows]))


def _without_suffix(name: str) -> str:
    """So that a photo 7.jpg and its mask 7.png get one split."""
    return os.path.splitext(name)[0] if is_image(name) else name


def _first_misfit(packer: Packer, columns: dict[str, Any]) -> int:
    for number in range(len(next(iter(columns.values())))):
        try:
            packer.flat_rows({key: column[number : number + 1] for key, column in columns.items()})
        except SchemaError:
            return number
    return 0


class ToFile:
    """One TFRecord file, with its index and its schema."""

    def __init__(self, path: str, compression: str | None, overwrite: bool) -> None:
        self._path = paths.as_text(path)
        self._compression = compression or ("gzip" if path.lower().endswith(".gz") else None)
        if "://" in path:
            raise BadArgument(f"a file is written to a local disk, got {path!r:.200}")
        if os.path.lexists(self._path) and not overwrite:
            raise RefusedError(f"{path} exists. To replace it, give --overwrite")

    def __str__(self) -> str:
        return self._path

    def take(self, conversion: Conversion) -> dict[str, int]:
        split = conversion.only_split("a file")
        os.makedirs(os.path.dirname(os.path.abspath(self._path)), exist_ok=True)  # as for a dataset
        with Writer(self._path, schema=conversion.schema, compression=self._compression) as writer:
            for records in conversion.records(split, os.path.dirname(os.path.abspath(self._path))):
                for payload in records.payloads():
                    writer.write_record(payload)
        return {split: writer.count}


class ToDataset:
    """A dataset, with the input's splits or with new ones. `options` are those of `Output`."""

    def __init__(
        self, folder: str, splits: Mapping[str, float] | None, seed: int, info: dict[str, Any] | None, **options: Any
    ) -> None:
        self._fractions = None if splits is None else Fractions(splits, seed)
        self._given = folder
        self._info = info or {}
        self._options = options
        self._folder = Output(folder, list(splits or ()), info=info, **options).folder  # refuses before any reading

    def __str__(self) -> str:
        return self._folder

    def take(self, conversion: Conversion) -> dict[str, int]:
        fractions = self._fractions
        if self._options["format"] == "tfds":
            conversion.require_fields("a TFDS dataset")
        if fractions is not None:
            conversion.only_split("--splits")
        names = list(conversion.parts) if fractions is None else fractions.names
        output = Output(self._given, names, info={**conversion.info, **self._info}, **self._options)
        with output.open(conversion.schema) as targets:
            stage = targets[names[0]].stage
            for split in conversion.parts:
                if fractions is None:
                    for records in conversion.records(split, stage):
                        targets[split].add(records)
                    continue
                for owners, records in conversion.dealt_records(split, stage, fractions):
                    distribute(records, owners, list(targets.values()))
                fractions.require_filled((target.count for target in targets.values()), conversion.dealt)
        return {name: target.count for name, target in targets.items()}


class ToStream:
    """The end of a stream. A stream takes nothing back, so all of the input is checked before any is sent."""

    def __init__(self, target: str, stream: str, keys: str | None) -> None:
        check_target(target, stream)
        self._target, self._stream, self._keys = target, stream, keys

    def __str__(self) -> str:
        return f"stream {self._stream} at {self._target}"

    def take(self, conversion: Conversion) -> dict[str, int]:
        split, schema = conversion.only_split("a stream"), conversion.schema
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
