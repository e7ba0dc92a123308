"""TFRecord files and datasets as an input. Encoded images are passed on without being decoded."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfstream.datasets import metadata
from tfstream.datasets.frames import with_images
from tfstream.datasets.inputs.base import TRAIN, Input, InputRequest
from tfstream.errors import BadArgument, CorruptionError, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import IMAGES, video_keys
from tfstream.schema.encodings import images
from tfstream.schema.field import Field, is_text
from tfstream.schema.schema import Schema
from tfstream.schema.tree import key_of
from tfstream.tfrecord import guess_schema, reading, untyped
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery import stream_folder
from tfstream.tfrecord.discovery.paths import FoundFiles
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.tfds import tfds_features, tfds_folder

_PROBED = 64  # records of a file that tell what kind of message it holds


def open_dataset(request: InputRequest) -> Input:
    """The folder of a dataset. Its splits and its `info` are kept."""
    dataset = request.dataset
    assert dataset is not None
    source = TfrecordFiles({split: dataset.files(split) for split in dataset.splits}, dataset.schema)
    for split in dataset.splits:
        check_count(dataset, split, source.counts[split])
    source.info = info_of(dataset)
    return source


def check_count(dataset: tfds_folder.TfdsFolder, split: str, count: int) -> None:
    if count != (listed := sum(dataset.splits[split].values())):
        raise CorruptionError(
            f"{dataset.folder}: split {split} has {count} records, and {tfds_folder.INFO} lists {listed}. "
            "Copy the dataset again, or name its shards to convert them as they are"
        )


def info_of(dataset: tfds_folder.TfdsFolder) -> dict[str, Any]:
    """As the argument of `datasets.write`."""
    info = metadata.info(dataset.folder)
    return {**info.extended, **{key: getattr(info, key) for key in (*metadata.TEXTS, "supervised_keys")}}


def open_files(request: InputRequest) -> Input:
    schema = FoundFiles(request.files, None).common_schema()
    frames = request.images.encoding
    if frames and (frames not in IMAGES or schema is None or not video_keys(schema.fields)):
        raise BadArgument(
            f"--encoding is for a folder of images, and {request.paths[0]} is not one. Video takes png or jpeg"
        )
    source = TfrecordFiles({TRAIN: request.files}, schema)
    if schema is not None and video_keys(schema.fields):
        source.decode_video(schema, request.choice.sources(schema.fields).values(), frames or "png")
    source.first_offset = stream_folder.first_offset(request.files[0]) or 0
    request.note_files(source)
    return source


class TfrecordFiles(Input):
    """`splits` lists the files of each split. With no `schema`, one is inferred from all of the records."""

    def __init__(self, splits: dict[str, list[str]], schema: Schema | None) -> None:
        super().__init__()
        self._splits = splits
        for split, files in splits.items():
            self.counts[split] = sum(len(block.records) for path in files for block in scan.blocks(path))
        all_files = [path for files in splits.values() for path in files]
        if schema is None:
            schema = _inferred_schema(all_files) if all(map(_holds_examples, all_files)) else Schema(())
            optional = [key for key, field in schema.fields.items() if field.default is not ...]
            self.note("Features that became lists, which are empty where a record has no value", optional)
        else:
            self.skip("features that the schema does not name", _features_outside(all_files, schema))
        self.schema = Schema(schema.items(), (), schema.empty.items())
        self._stored = tfds_features.with_image_files(schema)
        if isinstance(schema, tfds_features.Assembled):
            in_sequences = {key: leaf.item for key, leaf in schema.leaves.items() if leaf.lengths}
            self.decoded = {key for key, item in in_sequences.items() if item.encoding in (*IMAGES, "zlib")}

    def decode_video(self, schema: Schema, chosen: Iterable[str], encoding: str) -> None:
        """Makes images of the video fields that are `chosen`. The others are not read."""
        unread = set(video_keys(schema.fields)).difference(chosen)
        read = Schema((item for item in schema.items() if key_of(item[0]) not in unread), (), schema.empty.items())
        self.schema = with_images(read, encoding)
        self._stored = tfds_features.with_image_files(read)
        became = f"Video fields that became {encoding} images, which take more room (`tfstream forward` copies video)"
        self.note(became, video_keys(read.fields))

    def blocks(self, split: str) -> Iterator[Columns | Records]:
        if not len(self.schema):
            yield from (records for path in self._splits[split] for records in scan.checked_blocks(path))
            return
        reader = reading.ColumnReader(self._stored)
        image_fields = {key: f for key, f in self.schema.fields.items() if f.encoding in IMAGES and not is_text(f)}
        for path in self._splits[split]:
            for columns in reader.columns(path):
                for key, field in image_fields.items():
                    columns[key] = in_declared_format(self, key, field, columns[key])
                yield columns
        note = f"Samples left out, since their video frames depend on samples that are gone: {reader.gone}"
        if reader.gone and note not in self.notes:
            self.notes.append(note)
            self.skipped += reader.gone


def _is_other_format(field: Field, value: object) -> bool:
    """TFDS stores an image file unchanged, whatever format its feature names."""
    return isinstance(value, bytes) and images.format_of(value) != field.encoding


def in_declared_format(source: Input, key: str, field: Field, column: Array) -> Array:
    """A column of image files, with pixels in place of those of another format. `source` gets a note of them."""
    note = f"{key} is declared as {field.encoding}, so its images of another format were encoded again"
    if note not in source.notes and any(_is_other_format(field, value) for value in column):
        source.notes.append(note)
    return objects(tfds_features.unpack(field, v, field.shape) if _is_other_format(field, v) else v for v in column)


def _features_outside(files: list[str], schema: Schema) -> list[str]:
    """The features of each file's first record that belong to no field. A field may be stored as KEY/PART."""
    found: set[str] = set()
    for path in files:
        for block in itertools.islice(scan.blocks(path), 1):
            found.update(next(block.slice(0, 1).apply(untyped.Untyped().decode)).samples()[0])
    return sorted(name for name in found if not {name, name.rpartition("/")[0]} & schema.fields.keys())


def _holds_examples(path: str) -> bool:
    first = next(scan.checked_blocks(path), Records.join([]))
    return all(untyped.message_of(payload) == "example" for payload in itertools.islice(first.payloads(), _PROBED))


def _inferred_schema(files: list[str]) -> Schema:
    """Reads every record, so that a feature which first appears late is not lost."""
    decode = untyped.Untyped().decode
    fields = None
    filled: set[str] = set()  # keys that have had a value, so that their dtype is known
    for part in (part for path in files for block in scan.blocks(path) for part in block.apply(decode)):
        columns = untyped.columns_of([part])
        found = {key: guess_schema.field_of(column) for key, column in columns.items()}
        fields = dict(found) if fields is None else fields
        for key in {**fields, **found}:
            before = fields.get(key)
            here = found.get(key)
            has_values = key in columns and any(map(len, columns[key]))
            if before and here and has_values and key in filled and before.dtype != here.dtype:
                raise SchemaError(f"{key}: some records hold {before.dtype.name}, and others {here.dtype.name}")
            typed = here if has_values or before is None else before
            assert typed is not None
            if before and here and before.shape == here.shape == ():
                fields[key] = here if before == here else Field(typed.dtype)
            elif before != here:
                fields[key] = Field(
                    typed.dtype, (None,), default=np.empty(0, object if is_text(typed) else typed.dtype)
                )
            if has_values:
                filled.add(key)
    return Schema.of(fields)
