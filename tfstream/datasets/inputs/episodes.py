"""Inputs whose samples are the steps of episodes. Every kind gets the fields that say so from `EpisodeInput`.

    episode_id, step, is_first, is_last   as the recorders write them
    source_episode                        what the input calls the episode
    episode_metadata/NAME                 the episode's own values, on each step
    has_action                            where there are actions: false on a row that holds only a final observation

A field of the input that has one of these names is kept as `source_NAME`.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfstream.datasets.field_choice import FieldChoice
from tfstream.datasets.formats.rlds import METADATA
from tfstream.datasets.inputs.base import Input
from tfstream.errors import SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field, fit, is_text
from tfstream.schema.schema import Schema
from tfstream.tfrecord.io.storage import storage_of
from tfstream.tfrecord.writer_input import BLOCK_BYTES, BLOCK_SAMPLES

REPEATED_BYTES = 1024  # a larger value of an episode is stored on its first step only

_MARKS = {"episode_id": "int64", "step": "int64", "is_first": "bool", "is_last": "bool", "source_episode": "str"}
_NEEDED_MARKS = ("episode_id", "step", "is_last")
# The fields that total rewards and n-step returns read, and what other libraries call them.
_USUAL_NAMES = {"reward": ("rewards", "rews"), "is_terminal": ("terminals", "terminations", "terminated", "terminal")}


@dataclass
class SourceEpisode:
    """One episode, as an input gives it."""

    name: str  # such as "demo_7" or "12"
    origin: bytes  # with `name`, it decides the id: a `fingerprint` of what holds the episode, never a path
    steps: Iterable[Columns]  # blocks of flat columns, in order. Encoded values are `bytes` in object arrays
    values: Mapping[str, Any] = field(default_factory=dict)  # by the keys that `declare` got
    final_row: bool = False  # whether the last row holds only the final observation, with no real action
    ended: bool = True  # false if the input stops in mid-episode. It is read after `steps`
    id: int | None = None  # replaces the derived id


def fingerprint(paths: Iterable[str]) -> bytes:
    """A digest of the content of files."""
    digest = hashlib.sha256()
    for path in paths:
        with storage_of(path).stream(path) as file:
            while data := file.read(BLOCK_BYTES):
                digest.update(data)
    return digest.digest()


def distinct_id(origin: bytes, name: str, taken: set[int]) -> int:
    """An id that is not `taken`, to which it is added. Only the copies of an episode need a second try.

    It has 63 bits, like a recorder's. Users' test sets depend on these exact numbers, so they can never change.
    """
    digest = origin + name.encode(errors="surrogateescape")
    while (id := int.from_bytes((digest := hashlib.sha256(digest).digest())[:8], "little") >> 1) in taken:
        digest += len(taken).to_bytes(8, "little")
    taken.add(id)
    return id


def widened(choice: FieldChoice, also: Iterable[str] = ()) -> FieldChoice:
    """Chooses the fields of steps, as far as an input has them, from which those of `choice` are made."""
    if choice.fields is None:
        return choice
    keys = [key.strip("/") for key in choice.fields.values()]
    keys += [key.removeprefix("source_") for key in keys] + [old for key in keys for old in _USUAL_NAMES.get(key, ())]
    return replace(choice, fields={key: key for key in (*keys, *also)}, if_present=True)


class EpisodeInput(Input):
    """A subclass calls `declare`, sets `counts` to its numbers of steps, and gives `episodes`."""

    has_own_ids = False  # whether the ids come from the input. If not, an id is a digest of its episode

    def __init__(self) -> None:
        super().__init__()
        self.lengths: dict[str, Counter[int]] = {}  # for each split that was read: how many episodes have each length

    @abstractmethod
    def episodes(self, split: str) -> Iterator[SourceEpisode]:
        """Each one's `steps` are read to their end before the next is asked for."""

    def declare(self, steps: Schema, values: Mapping[str, Field], marked: bool = False) -> None:
        """Sets `schema`, from the fields of a step and those of an episode's values.

        An episode may lack a value that is text, a float or a list. Any other must be declared as a list then.
        `marked` steps were exported from a stream. They keep their fields, and gain only what windows need.
        """
        groups = steps.nested().keys()
        marks = dict(_MARKS)
        if any(str(name).startswith("action") or name in ("act", "acts") for name in groups):
            marks["has_action"] = "bool"
        if marked:
            needed = (*_NEEDED_MARKS, "source_episode") if values else _NEEDED_MARKS  # exports know metadata by it
            marks = {name: marks[name] for name in needed if name not in groups}
        self._marks = list(marks)
        moved: dict[Any, Any] = {name: _free_name(name, {*groups, *marks}) for name in groups if name in marks}
        if values and METADATA in groups and not marked:
            moved[METADATA] = _free_name(METADATA, set(groups))
        fields = [((moved.get(path[0], path[0]), *path[1:]), item) for path, item in steps.items()]
        self._keys = {old: "/".join(map(str, path)) for old, (path, _) in zip(steps.fields, fields, strict=True)}
        prefixed = {new: old for old, new in self._keys.items() if new != old}
        self.field_notes["Fields that got the prefix source_, since episodes need their names"] = prefixed
        self.copies = {} if marked else _usual_copies(steps)
        copied = {new: f"{new} of {old}" for new, old in self.copies.items()}
        self.field_notes["Fields that were added as copies"] = copied
        added = {name: Field(dtype) for name, dtype in marks.items()}
        for new, old in self.copies.items():
            added[new] = Field("bool" if new == "is_terminal" else steps.fields[old].dtype)
        self._terminal = None if marked or "is_terminal" in (*groups, *added) else _terminal_among(values)
        if self._terminal:
            added["is_terminal"] = Field("bool")
            copied["is_terminal"] = f"is_terminal of {METADATA}/{self._terminal}, on the last step"
        self._values = {key: _repeatable(item) for key, item in values.items()}
        added.update({f"{METADATA}/{key}": item for key, item in self._values.items()})
        fields += [(tuple(key.split("/")), item) for key, item in added.items()]
        self.schema = Schema(fields, (), [item for item in steps.empty.items() if item[0][0] not in added])
        self.always_kept = [name for name in (*_MARKS, "has_action") if name in self.schema.fields]

    def blocks(self, split: str) -> Iterator[Columns]:
        lengths: Counter[int] = Counter()
        yield from _joined(block for each in self.episodes(split) for block in self._blocks_of(each, split, lengths))
        self.lengths[split] = lengths

    def _blocks_of(self, episode: SourceEpisode, split: str, lengths: Counter[int]) -> Iterator[Columns]:
        id = distinct_id(episode.origin, f"\0{split}\0{episode.name}", set()) if episode.id is None else episode.id
        first = 0
        terminal = False
        filled = (block for block in episode.steps if _length(block))
        for block, following in itertools.pairwise(itertools.chain(filled, [None])):
            assert block is not None
            count = _length(block)
            step = np.arange(first, first + count)
            is_last = (step == step[-1]) & (following is None and episode.ended)
            marks = {
                "episode_id": np.full(count, id, np.int64),
                "step": step,
                "is_first": step == 0,
                "is_last": is_last,
                "source_episode": _repeated(episode.name, count),
                "has_action": ~(is_last & episode.final_row),
            }
            columns = {self._keys[key]: column for key, column in block.items() if key in self._keys}
            columns.update({key: marks[key] for key in self._marks})
            for new, old in self.copies.items():
                if old in block:  # it is not, if --fields leaves it out
                    columns[new] = np.asarray(block[old], self.schema.fields[new].dtype).reshape(count)
            if episode.final_row and "is_terminal" in self.copies.keys() & columns.keys():
                # The input marks the last action, and `is_terminal` the observation that it led to.
                # A flag that the input has on the final row itself stays there.
                shifted = np.append(terminal, columns["is_terminal"])
                columns["is_terminal"] = shifted[:-1] | (shifted[1:] & is_last)
                terminal = shifted[-1]
            if self._terminal:
                columns["is_terminal"] = is_last & (episode.values.get(self._terminal) == 1)
            for key in self._values:
                if f"{METADATA}/{key}" not in self.unused:
                    columns[f"{METADATA}/{key}"] = self._value_column(key, episode.values.get(key), step)
            first += count
            yield columns
        if first:
            lengths[first] += 1

    def _value_column(self, key: str, value: Any, step: Array) -> Array:
        item = self._values[key]
        value = _blank(item) if value is None else value
        if None not in item.shape and not is_text(item):
            try:
                return np.repeat(fit(Field(item.dtype, item.shape), value)[None], len(step), axis=0)
            except SchemaError as error:
                raise SchemaError(f"{METADATA}/{key}: {error}") from None
        if item.shape:
            value = np.asarray(value, object if is_text(item) else item.dtype)
            value = value.reshape(1, *value.shape) if value.ndim < len(item.shape) else value
        if _size(value) <= REPEATED_BYTES:
            return _repeated(value, len(step))
        note = f"{METADATA}/{key} is on an episode's first step only, where it is over {REPEATED_BYTES} bytes"
        if note not in self.notes:
            self.notes.append(note)
        column = _repeated(_blank(item), len(step))
        if step[0] == 0:
            column[0] = value
        return column


def _free_name(name: Any, taken: set[Any]) -> str:
    while name in taken:
        name = f"source_{name}"
    return str(name)


def _usual_copies(steps: Schema) -> dict[str, str]:
    """For `reward` and `is_terminal`, if they are missing: the field that holds them under another name."""
    scalars = {key for key, f in steps.fields.items() if f.shape in ((), (1,)) and f.dtype.kind in "biuf"}
    missing = {new: names for new, names in _USUAL_NAMES.items() if new not in steps.nested()}
    return {new: old for new, names in missing.items() for old in reversed(names) if old in scalars}


def _terminal_among(values: Mapping[str, Field]) -> str | None:
    """The value that says whether an episode ended in a terminal state, as the package `imitation` has one."""
    flags = {key for key, item in values.items() if not item.shape and item.dtype.kind in "biuf"}
    return next((key for key in _USUAL_NAMES["is_terminal"] if key in flags), None)


def _repeatable(item: Field) -> Field:
    """The field of an episode's value. One that may be large can be empty, for the steps after the first."""
    size = math.prod(n or 1 for n in item.shape) * item.dtype.itemsize
    may_be_large = item.shape and (is_text(item) or None in item.shape or size > REPEATED_BYTES)
    return Field(item.dtype, (None, *item.shape[1:]), doc=item.doc) if may_be_large else item


def _blank(item: Field) -> Any:
    """What stands for no value."""
    if None in item.shape:
        return np.empty([size or 0 for size in item.shape], object if is_text(item) else item.dtype)
    return {"S": b"", "U": ""}[item.dtype.kind] if is_text(item) else np.full(item.shape, np.nan)


def _repeated(value: Any, count: int) -> Array:
    return objects(itertools.repeat(value, count))


def _length(block: Columns) -> int:
    return len(next(iter(block.values())))


def _size(value: Any) -> int:
    """Roughly, in bytes."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(_size, value.flat)) if value.dtype == object else 0)
    return len(value) if isinstance(value, str | bytes) else 8


def _joined(blocks: Iterable[Columns]) -> Iterator[Columns]:
    """Joins the blocks of short episodes, since each block costs its reader a fixed time."""
    held: list[Columns] = []
    size = count = 0
    for block in blocks:
        held.append(block)
        count += _length(block)
        size += _length(block) * sum(_size(column[-1]) for column in block.values()) + 128 * len(block)
        if size >= BLOCK_BYTES or count >= BLOCK_SAMPLES:
            yield _concatenated(held)
            held = []
            size = count = 0
    if held:
        yield _concatenated(held)


def _concatenated(blocks: list[Columns]) -> Columns:
    if len(blocks) == 1:
        return blocks[0]
    joined = {}
    for key in blocks[0]:
        parts = [block[key] for block in blocks]
        alike = (
            all(isinstance(part, np.ndarray) for part in parts) and len({(p.dtype, p.shape[1:]) for p in parts}) == 1
        )
        joined[key] = np.concatenate(parts) if alike else objects(itertools.chain.from_iterable(parts))
    return joined
