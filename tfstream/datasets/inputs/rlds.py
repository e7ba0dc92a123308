"""An RLDS dataset as an input. Each record is an episode, whose `steps` become samples. Images stay files.

All that lies beside `steps` is the episode's metadata. Of tfstream's own exports, the ids and annotations come back.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfstream.datasets import origin
from tfstream.datasets.episode_keys import EPISODE
from tfstream.datasets.formats.rlds import METADATA, STEPS
from tfstream.datasets.inputs import tfrecord_files
from tfstream.datasets.inputs.base import InputRequest
from tfstream.datasets.inputs.episodes import EpisodeInput, SourceEpisode
from tfstream.errors import SchemaError
from tfstream.schema.batch import Columns
from tfstream.schema.encoding_table import IMAGES
from tfstream.schema.encodings import images
from tfstream.schema.field import Field, is_text
from tfstream.schema.packer import batch_length
from tfstream.schema.schema import Schema
from tfstream.schema.tree import key_of
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.tfds.tfds_features import Assembled, Leaf, decoder_for
from tfstream.tfrecord.writer_input import BLOCK_BYTES

_FLAGS = {"is_first": 0, "is_last": -1}  # and the step that has each
_ANNOTATION_DOCS = ("The annotation ", "Whether the episode has the annotation ")  # as `rlds_annotations` writes them


def recognises(request: InputRequest) -> bool:
    """With --fields that name `steps`, the records are wanted as they are: one sample for each episode."""
    if request.dataset is None or not request.dataset.is_sequence(STEPS):
        return False
    return all(key.strip("/").partition("/")[0] != STEPS for key in (request.choice.fields or {}).values())


class RldsDataset(EpisodeInput):
    def __init__(self, request: InputRequest) -> None:
        super().__init__()
        assert request.dataset is not None
        self._dataset = dataset = request.dataset
        leaves = {key_of(leaf.path): leaf for leaf in dataset.leaves}
        self._steps = {key_of(leaf.path[1:]): leaf for leaf in leaves.values() if leaf.path[0] == STEPS}
        self._images = {key for key, leaf in self._steps.items() if _is_image(leaf, 1)}
        self._decoder = decoder_for(Assembled(list(map(_with_image_files, leaves.values()))))
        self._inflates = any(_with_image_files(leaf).item.encoding in (*IMAGES, "zlib") for leaf in leaves.values())
        self.info = tfrecord_files.info_of(dataset)
        self.info.pop("supervised_keys", None)  # they name parts of a record
        is_export = dataset.has(origin.ORIGIN) or EPISODE in self._steps
        is_export = is_export and EPISODE in leaves and leaves[EPISODE].field() == Field("int64")
        self._formats: dict[str, str] = {}  # of each field's first image
        self._telling: set[str] = set()  # the flags that say more than a step's place does
        self.has_own_ids = self._survey(leaves, is_export) and is_export
        if self.has_own_ids and request.output.keeps_annotations:
            self.annotations = origin.read_annotations(dataset.folder)
        self._metadata = self._metadata_in(leaves)
        dropped = set() if self.has_own_ids else _FLAGS.keys() - self._telling
        fields = ((leaf.path[1:], self._step_field(key)) for key, leaf in self._steps.items() if key not in dropped)
        self._step_schema = Schema(fields)
        values = {name: _with_image_files(leaf).field() for name, leaf in self._metadata.items()}
        self.declare(self._step_schema, values, marked=self.has_own_ids)
        self.decoded = {key for key, leaf in self._steps.items() if leaf.lengths[1:] and leaf.item.encoding in IMAGES}
        self.notes.append("Each step of RLDS became a sample. For one sample an episode, give --fields steps,...")

    def episodes(self, split: str) -> Iterator[SourceEpisode]:
        for number, (payload, record) in enumerate(self._records(split, self._decoder)):
            steps = {key: record[f"{STEPS}/{key}"] for key in self._step_schema.fields}
            yield SourceEpisode(
                name=str(number),
                origin=hashlib.sha256(payload).digest(),
                steps=self._pieces(steps, len(payload)),
                values={name: record[key_of(leaf.path)] for name, leaf in self._metadata.items()},
                final_row=_ends_without_action(record),
                id=int(record[EPISODE]) if self.has_own_ids else None,
            )

    def _survey(self, leaves: dict[str, Leaf], has_ids: bool) -> bool:
        """Counts the steps, and looks at flags and images. Returns whether the episodes' ids are all different."""
        keys = {next(iter(self._steps)), *self._images, *(_FLAGS.keys() & self._steps.keys())}
        read = [self._steps[key] for key in keys] + ([leaves[EPISODE]] if has_ids else [])
        decoder = decoder_for(Assembled(list(map(_with_image_files, read))))
        ids = []
        empty = []
        for split in self._dataset.splits:
            lengths: list[int] = []
            for _, record in self._records(split, decoder):
                steps = {key: record[f"{STEPS}/{key}"] for key in keys}
                lengths.append(_length(steps, f"episode {len(lengths)} of {split}"))
                if not lengths[-1]:
                    empty.append(f"{len(lengths) - 1} of {split}")
                    continue
                ids += [int(record[EPISODE])] if has_ids else []
                for key in self._images:
                    self._formats.setdefault(key, images.format_of(steps[key][0]) or "")
                self._telling.update(key for key in _FLAGS if key in steps and _is_telling(steps[key], _FLAGS[key]))
            tfrecord_files.check_count(self._dataset, split, len(lengths))
            self.counts[split] = sum(lengths)
        self.skip("episodes with no steps", empty)
        return len(set(ids)) == len(ids)

    def _metadata_in(self, leaves: dict[str, Leaf]) -> dict[str, Leaf]:
        """By the names that they get. What comes back as an id or an annotation is not kept twice."""
        found: dict[str, Leaf] = {}
        for key, leaf in sorted(leaves.items(), key=lambda item: item[1].path[0] != METADATA):
            is_annotation = self.annotations and leaf.item.doc.startswith(_ANNOTATION_DOCS)
            if leaf.path[0] != STEPS and not is_annotation and not (self.has_own_ids and key == EPISODE):
                name = key.removeprefix(f"{METADATA}/")
                while name in found or f"{METADATA}/{name}" in self._steps:
                    name = f"source_{name}"
                found[name] = leaf
        return found

    def _step_field(self, key: str) -> Field:
        """TFDS stores an image file as it came, so its first image tells a field's format better than its feature."""
        leaf = self._steps[key]
        item = leaf.item
        if self._formats.get(key) and item.dtype == np.uint8 and item.shape[2] in (1, 3, None):
            return Field(item.dtype, item.shape, encoding=self._formats[key], doc=item.doc)
        return Leaf(leaf.path, item, leaf.lengths[1:]).field()

    def _records(self, split: str, decoder: Decoder) -> Iterator[tuple[memoryview, dict[str, Any]]]:
        """Each record's bytes and values. Those that inflate are decoded one at a time, which bounds the memory."""
        decode = functools.partial(_with_payloads, decoder)
        for block in (block for path in self._dataset.files(split) for block in scan.blocks(path)):
            count = len(block.records)
            for part in (block.slice(n, n + 1) for n in range(count)) if self._inflates else [block]:
                for payloads, columns in part.apply(decode):
                    for row, payload in enumerate(payloads):
                        yield payload, {key: column[row] for key, column in columns.items()}

    def _pieces(self, steps: Columns, stored_bytes: int) -> Iterator[Columns]:
        count = _length(steps, "an episode")
        size = max(stored_bytes, sum(column.nbytes for column in steps.values()))
        rows = max(1, BLOCK_BYTES * count // size)
        for start in range(0, count, rows):
            piece = {key: column[start : start + rows] for key, column in steps.items()}
            for key in self._images:
                piece[key] = tfrecord_files.in_declared_format(self, key, self._step_schema.fields[key], piece[key])
            yield piece


def _is_image(leaf: Leaf, depth: int) -> bool:
    """Whether it is an image inside so many sequences."""
    return leaf.item.encoding in IMAGES and not is_text(leaf.item) and len(leaf.lengths) == depth


def _with_image_files(leaf: Leaf) -> Leaf:
    """The leaf that reads a step's image, or an episode's, as the bytes of its file."""
    is_file = _is_image(leaf, int(leaf.path[0] == STEPS))
    return Leaf(leaf.path, Field("bytes", doc=leaf.item.doc), leaf.lengths) if is_file else leaf


def _with_payloads(decoder: Decoder, records: Records) -> tuple[list[memoryview], Columns]:
    return list(records.payloads()), decoder.decode(records)


def _length(steps: Columns, where: str) -> int:
    try:
        return batch_length(steps)
    except SchemaError as error:
        raise SchemaError(f"in the steps of {where}, {error}") from None


def _is_telling(flags: Any, place: int) -> bool:
    """Whether a flag is set anywhere but at its own place. Many datasets never set theirs."""
    return flags.dtype.kind not in "biu" or flags.ndim != 1 or bool(np.delete(flags, place).any())


def _ends_without_action(record: dict[str, Any]) -> bool:
    """By RLDS's rule a last step has no valid action. Many datasets have a real one there, so it must be 0 too."""
    actions = [value for key, value in record.items() if f"{key}/".startswith(f"{STEPS}/action/")]
    is_marked = np.any(record.get(f"{STEPS}/is_last", np.zeros(1))[-1:])
    return bool(is_marked and actions and all(a.dtype.kind in "biuf" and not a[-1:].any() for a in actions))
