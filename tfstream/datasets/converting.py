"""`tfstream convert`: turns an input into records of one schema, and writes them to a file or a dataset.

`to_file`, `to_dataset` and `appending.to_stream` refuse a bad target before they call `load`, which may read much.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfstream.datasets.episode_keys import EPISODE, RULE, EpisodeKeys, has_episodes
from tfstream.datasets.field_choice import FieldChoice, FieldMapper
from tfstream.datasets.formats.shard_output import DatasetWriter, distribute
from tfstream.datasets.inputs.base import TRAIN, Input
from tfstream.datasets.inputs.image_headers import is_image
from tfstream.datasets.shuffle_split import Keyed, SplitFractions, shuffled, shuffled_with_splits
from tfstream.errors import BadArgument, RefusedError, SchemaError
from tfstream.progress import progress_bar
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field
from tfstream.schema.packer import Packer
from tfstream.text import first_few
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.writer import Writer

KeysOf = Callable[[Columns, int], Array]
"""Gives the keys that decide the splits of a block's samples. It also takes the number of the first sample."""
Load = Callable[[], "Conversion"]
Written = tuple[str, dict[str, int]]  # the target as the report names it, and the samples in each split


class Conversion:
    """`splits` maps each split that is read to the input's splits that it joins. `shuffle` is a seed."""

    def __init__(self, source: Input, choice: FieldChoice, split: str | None, shuffle: int | None) -> None:
        self.source = source
        self.shuffle = shuffle
        if split not in (None, "all", *source.counts):
            raise BadArgument(f"the input has no split {split!r:.80}. It has {', '.join(source.counts)}")
        self.splits = {name: [name] for name, count in source.counts.items() if count and split in (None, name)}
        if split == "all":
            self.splits = {TRAIN: list(source.counts)}
        self._counts = {name: sum(source.counts[part] for part in parts) for name, parts in self.splits.items()}
        if not any(self._counts.values()):
            raise RefusedError("the input has no samples, so there is nothing to write")
        self._mapper = FieldMapper(source.schema, choice, source.always_kept, source.copies)
        source.unused = source.schema.fields.keys() - self._mapper.sources.values()
        for what, names in source.field_notes.items():
            source.note(what, [name for key, name in names.items() if key not in source.unused])
        self.schema = self._mapper.schema
        self.info = dict(source.info)
        self.keeps_ids = self._mapper.sources.get(EPISODE) == EPISODE
        self.annotations = source.annotations if self.keeps_ids else {}
        if choice.fields is not None and (keys := self.info.pop("supervised_keys", None)):
            if all(isinstance(key, str) and choice.fields.get(key) == key for key in keys):
                self.info["supervised_keys"] = keys
            else:
                source.notes.append("The supervised keys were left out with --fields. --info sets them")
        if split is None:
            source.skip("splits with no samples", [name for name, count in source.counts.items() if not count])
        self._note_decoded()
        self.split_unit = "samples"  # for messages: what is assigned to a split as a whole

    def _note_decoded(self) -> None:
        decoded = [key for key in self.schema.fields if self._mapper.sources[key] in self.source.decoded]
        if decoded:
            self.source.notes.append(
                f"Images and compressed tensors inside sequences are stored decoded, which takes more room: "
                f"{first_few(decoded)}. tfrecord.read takes the input as it is. For a smaller copy, write a .gz "
                "file or give --format tfrecord --compression gzip, or leave them out with --fields"
            )

    def only_split(self, output: str) -> str:
        """For an output that takes one split. `output` names it in the error."""
        if len(self.splits) > 1:
            raise BadArgument(
                f"the input has the splits {', '.join(self.splits)}, and {output} takes one. "
                "Choose it with --split NAME, or join them with --split all"
            )
        return next(iter(self.splits))

    def require_fields(self, output: str) -> None:
        if not len(self.schema):
            raise RefusedError(
                f"these records are not Examples with features, so they cannot become {output}. "
                "Write a .tfrecord file, or a dataset with --format tfrecord"
            )

    def records(self, split: str, scratch: str | None, title: str | None = None) -> Iterator[Records]:
        """A shuffle spills to the folder `scratch`. With None, there is no shuffle. `title` is the progress bar's."""
        blocks = (records for _, records in self._keyed(split, title, None))
        return blocks if scratch is None else self.ordered(blocks, split, scratch)

    def ordered(self, blocks: Iterator[Records], split: str, scratch: str) -> Iterator[Records]:
        """Records in the order of the input, as records in the order of the output."""
        return blocks if self.shuffle is None else shuffled(blocks, self.shuffle, split, scratch)

    def records_with_splits(self, split: str, scratch: str, fractions: SplitFractions) -> Iterator[Keyed]:
        """As `records`, with the index of each record's new split, which does not depend on the shuffle."""
        keys_of = self._choose_keys() if len(fractions.names) > 1 else None
        blocks = ((fractions.split_of(keys), records) for keys, records in self._keyed(split, None, keys_of))
        return blocks if self.shuffle is None else shuffled_with_splits(blocks, self.shuffle, split, scratch)

    def _choose_keys(self) -> KeysOf | None:
        """Samples are split by their episode's id, or else by their image's name. None means by their offset."""
        schema = self.source.schema
        if has_episodes(self.schema) or has_episodes(schema):
            key = self._mapper.sources.get(EPISODE, EPISODE)
            if EPISODE not in self.schema.fields and has_episodes(self.schema):
                schema = self.schema  # it is a group of fields there, which `EpisodeKeys` refuses
            episodes = EpisodeKeys(schema, key, "the input")
            self.split_unit = "episodes"
            return lambda block, first: episodes.of(block[key], first)
        if self.source.unusable_ids:
            raise SchemaError(f"{first_few(self.source.unusable_ids)} cannot decide the splits. {RULE}")
        if {"image", "file"} <= schema.fields.keys() and schema.fields["file"] == Field("str"):
            self.split_unit = "images"
            return lambda block, _: objects(map(_without_suffix, block["file"]))
        if alike := [key for key in schema.fields if "episode" in key.lower()]:
            self.source.notes.append(
                f"Each row got its split by itself, whatever {first_few(alike)} says. If an episode has several rows, "
                "keep it whole with --fields episode_id=KEY,..."
            )
        return None

    def _keyed(self, split: str, title: str | None, keys_of: KeysOf | None) -> Iterator[Keyed]:
        """The records in the order of the input, with the keys that decide their splits."""
        packer = Packer(self.schema) if len(self.schema) else None
        with progress_bar(title or split, self._counts[split]) as bar:
            for part in self.splits[split]:
                first = 0
                for block in self.source.blocks(part):
                    records = block if isinstance(block, Records) else self._encoded(packer, block, first)
                    if keys_of is None or isinstance(block, Records):
                        keys: Array = self.source.first_offset + np.arange(first, first + len(records))
                    else:
                        keys = keys_of(block, first)
                    first += len(records)
                    bar.update(len(records))
                    yield keys, records

    def _encoded(self, packer: Packer | None, block: Columns, first: int) -> Records:
        assert packer is not None
        columns = self._mapper.apply(block, first)
        try:
            rows = packer.flat_rows(columns)
        except SchemaError as error:
            raise SchemaError(f"{error}, in sample {first + _first_misfit(packer, columns)}") from None
        return Encoder(self.schema).encode(rows)


def _without_suffix(name: str) -> str:
    """A photo 7.jpg and its mask 7.png must get the same split."""
    return os.path.splitext(name)[0] if is_image(name) else name


def _first_misfit(packer: Packer, columns: dict[str, Any]) -> int:
    """The index of the first sample that the packer refuses."""
    for number in range(len(next(iter(columns.values())))):
        try:
            packer.flat_rows({key: column[number : number + 1] for key, column in columns.items()})
        except SchemaError:
            return number
    return 0


def to_file(path: str, load: Load, compression: str | None, overwrite: bool) -> Written:
    """One TFRecord file, with its index and its schema."""
    name = paths.as_text(path)
    if "://" in path:
        raise BadArgument(f"a file is written to a local disk, got {path!r:.200}")
    if os.path.lexists(name) and not overwrite:
        raise RefusedError(f"{path} exists. To replace it, give --overwrite")
    compression = compression or ("gzip" if path.lower().endswith(".gz") else None)
    conversion = load()
    split = conversion.only_split("a file")
    folder = os.path.dirname(os.path.abspath(name))
    os.makedirs(folder, exist_ok=True)
    with Writer(name, schema=conversion.schema, compression=compression) as writer:
        for records in conversion.records(split, folder):
            for payload in records.payloads():
                writer.write_record(payload)
    return name, {split: writer.count}


def to_dataset(
    folder: str, load: Load, splits: Mapping[str, float] | None, seed: int, info: dict[str, Any] | None, **options: Any
) -> Written:
    """A dataset, with the input's splits or with new ones. `options` are those of `DatasetWriter`."""
    fractions = None if splits is None else SplitFractions(splits, seed)
    # The input decides the final splits and info, so this first writer only checks the arguments.
    checked = DatasetWriter(folder, list(splits or ()), info=info, **options)
    conversion = load()
    if checked.format.feature_files:
        conversion.require_fields("a TFDS dataset")
    names = list(conversion.splits) if fractions is None else fractions.names
    output = DatasetWriter(folder, names, info={**conversion.info, **(info or {})}, **options)
    conversion.schema = output.storable(conversion.schema)
    with output.open(conversion.schema) as writers:
        if fractions is None:
            for split, writer in writers.items():
                for records in conversion.records(split, writer.stage):
                    writer.add(records)
        else:
            split = conversion.only_split("--splits")
            for indexes, records in conversion.records_with_splits(split, writers[names[0]].stage, fractions):
                distribute(records, indexes, list(writers.values()))
            fractions.require_filled((writer.count for writer in writers.values()), conversion.split_unit)
    return output.folder, {name: writer.count for name, writer in writers.items()}
