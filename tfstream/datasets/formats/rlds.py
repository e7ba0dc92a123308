"""The format "rlds": one Example for each episode, whose features `steps/KEY` hold the values of all its steps.

An Example's list of N steps is the N lists of the single steps, back to back. So each feature is encoded once for a
whole block of steps, and an episode's record is joined from slices of those bytes.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tfstream import limits
from tfstream.client.episodes import Episode
from tfstream.datasets.formats.rlds_annotations import AnnotationFields
from tfstream.errors import RefusedError, SchemaError
from tfstream.schema.field import Field, is_text
from tfstream.schema.packer import Packer
from tfstream.schema.rows import RowLayout, Rows, Slot, kind_of, split_strings
from tfstream.schema.schema import Schema
from tfstream.store.format.annotation import Value
from tfstream.tfrecord.codec import example_bytes, framing, varint
from tfstream.tfrecord.codec.framing import Records

STEPS = "steps"
METADATA = "episode_metadata"

EncodedLists = dict[Slot, tuple[memoryview, list[int]]]
"""For each feature: its encoded values in many steps, and the positions between which each step lies."""


class EpisodeEncoder:
    """`schema` describes a record: the fields of a step under `steps`, `episode_id`, and the metadata."""

    def __init__(self, steps: Schema, metadata: Sequence[str]) -> None:
        self._packer = Packer(steps)
        # `convert` puts an episode's values in a group of this name, and leaves large ones empty after step 0.
        self._grouped = {
            key for key in steps.fields if key.startswith(f"{METADATA}/") and "source_episode" in steps.fields
        }
        self._metadata = (set(steps.select(metadata).fields) if metadata else set()) - self._grouped
        stored = Schema((path, _per_step(field)) for path, field in steps.items())
        self._layout = RowLayout(stored)
        self._adds_first = "is_first" not in stored.nested()
        fields = [((*self._group_of(key), *stored.paths[key]), field) for key, field in stored.fields.items()]
        if self._adds_first:
            fields.append(((STEPS, "is_first"), Field("bool")))
        self.schema = Schema([*fields, (("episode_id",), Field("int64"))])
        self._annotations = AnnotationFields((), ())
        self._annotation_packer: Packer | None = None

    def _group_of(self, key: str) -> tuple[str, ...]:
        """The start of a field's path in a record."""
        return () if key in self._grouped else (METADATA,) if key in self._metadata else (STEPS,)

    def add_annotations(self, episodes: Collection[Mapping[str, Value]]) -> None:
        """Extends `schema`, given the annotations of every episode that will be encoded."""
        self._annotations = AnnotationFields(episodes, self.schema.nested().get(METADATA, {}))
        added = (((METADATA, key), field) for key, field in self._annotations.fields.items())
        self.schema = Schema([*self.schema.items(), *added])
        self._annotation_packer = Packer(Schema.of(self._annotations.fields)) if self._annotations.fields else None

    def least_bytes(self, steps: int) -> int:
        """A lower bound on the size of a record of so many steps."""
        slots = [slot for slot in self._layout.slots if self._group_of(slot.key) == (STEPS,)]
        return steps * sum(slot.count if slot.kind == "int" else slot.size for slot in slots if slot.count is not None)

    def encode(self, rows: Rows, episodes: Sequence[Episode], annotations: Sequence[Mapping[str, Value]]) -> Records:
        """`rows` holds the steps of the episodes, one episode after the other."""
        return framing.frame_all(self._payloads(rows, episodes, annotations))

    def _payloads(
        self, rows: Rows, episodes: Sequence[Episode], annotations: Sequence[Mapping[str, Value]]
    ) -> list[bytes]:
        """A function of its own, so that its copy of the steps is freed before framing makes another."""
        lists = _encoded_lists(self._layout, rows)
        annotation_lists = self._encoded_annotations(annotations)
        defaults = self._default_values()
        payloads = []
        start = 0
        for number, episode in enumerate(episodes):
            stop = start + len(episode)
            entries: list[tuple[str, str, bytes | memoryview]] = [("episode_id", "int", varint.one(episode.id % 2**64))]
            if self._adds_first:
                entries.append((f"{STEPS}/is_first", "int", b"\1".ljust(len(episode), b"\0")))
            chosen = {
                key: self._metadata_step(key, lists, range(start, stop), defaults, episode) for key in self._metadata
            }
            chosen.update(dict.fromkeys(self._grouped, start))
            for slot, (data, edges) in lists.items():
                low, high = (chosen[slot.key], chosen[slot.key] + 1) if slot.key in chosen else (start, stop)
                name = "/".join((*self._group_of(slot.key), slot.feature))
                entries.append((name, _list_kind(slot), data[edges[low] : edges[high]]))
            for slot, (data, edges) in annotation_lists.items():
                value = data[edges[number] : edges[number + 1]]
                entries.append((f"{METADATA}/{slot.feature}", _list_kind(slot), value))
            pieces = [
                p for key, kind, data in entries for p in (example_bytes.entry_opening(key, kind, len(data)), data)
            ]
            opening = example_bytes.opening(example_bytes.FIRST, sum(map(len, pieces)))
            check_size(episode, len(opening) + sum(map(len, pieces)))
            payloads.append(b"".join([opening, *pieces]))
            start = stop
        return payloads

    def _encoded_annotations(self, annotations: Sequence[Mapping[str, Value]]) -> EncodedLists:
        if (packer := self._annotation_packer) is None:
            return {}
        rows = [packer.row(self._annotations.sample(values)) for values in annotations]
        return _encoded_lists(packer.layout, packer.layout.collect(rows))

    def _default_values(self) -> dict[str, tuple[bytes, ...]]:
        """The encoded default of each metadata field that has one."""
        found = {}
        for key in self._metadata:
            if self._packer.schema.fields[key].default is not ...:
                layout = RowLayout(self._layout.schema.select(key))
                lists = _encoded_lists(layout, layout.collect([b"".join(self._packer.default(key))]))
                found[key] = tuple(bytes(data) for data, _ in lists.values())
        return found

    def _metadata_step(
        self, key: str, lists: EncodedLists, steps: range, defaults: dict[str, tuple[bytes, ...]], episode: Episode
    ) -> int:
        """A step that holds the episode's one value of a metadata field. Steps that hold the default are ignored."""
        features = [pair for slot, pair in lists.items() if slot.key == key]
        values = {tuple(bytes(data[edges[n] : edges[n + 1]]) for data, edges in features): n for n in steps}
        non_default = [step for value, step in values.items() if value != defaults.get(key)]
        if len(non_default) > 1:
            raise SchemaError(f"{key} changes within episode {episode.id}, so it cannot be metadata. Leave it a step's")
        return non_default[0] if non_default else steps[0]


def check_size(episode: Episode, size: int) -> None:
    if size > limits.RECORD_BYTES:
        raise RefusedError(
            f"episode {episode.id} ({len(episode)} steps) takes at least {size} bytes, and one record holds "
            f"{limits.RECORD_BYTES}. Leave it out with exclude=[{episode.id}] or its large fields with fields=, "
            "or export one record a step with format='tfds'. Video takes less room with frames='jpeg'"
        )


def _list_kind(slot: Slot) -> str:
    return "strings" if slot.kind == "raw" else slot.kind


def _per_step(field: Field) -> Field:
    """Numbers of varying shape become one string of bytes a step, so that the steps can be told apart."""
    if None not in field.shape or is_text(field) or kind_of(field) == "raw":
        return field
    return Field(field.dtype, field.shape, encoding="raw", doc=field.doc)


def _encoded_lists(layout: RowLayout, rows: Rows) -> EncodedLists:
    heads = layout.heads(rows)
    view = memoryview(rows.data)
    count = rows.count
    starts = None if rows.edges is None else rows.edges[:-1] + layout.head_size
    found = {}
    for slot in layout.slots:
        column = np.ascontiguousarray(heads[:, slot.offset : slot.offset + slot.size])
        if slot.count is None:  # the head of a row holds the value's size, and the tail its bytes
            assert starts is not None
            stops = starts + column.view(np.uint32)[:, 0]
            values = [view[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
            pieces = [example_bytes.string_list(split_strings(v) if slot.kind == "strings" else [v]) for v in values]
            found[slot] = memoryview(b"".join(pieces)), [0, *itertools.accumulate(map(len, pieces))]
            starts = stops
        elif slot.kind == "int" and slot.count:
            numbers = column.reshape(-1).view(np.uint8 if slot.dtype == bool else slot.dtype)
            data, edges = varint.encode(numbers, np.arange(count + 1) * slot.count)
            found[slot] = data.data, edges.tolist()
        else:
            if slot.kind == "raw":
                opening = np.frombuffer(example_bytes.opening(example_bytes.FIRST, slot.size), np.uint8)
                column = np.hstack([np.broadcast_to(opening, (count, len(opening))), column])
            found[slot] = column.reshape(-1).data, (np.arange(count + 1) * column.shape[1]).tolist()
    return found
