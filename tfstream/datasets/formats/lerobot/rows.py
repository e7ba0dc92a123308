"""Which steps become rows, and what their task is."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable

import numpy as np

from tfstream.client.waiting import log
from tfstream.datasets.formats.export import Export, SelectedEpisode
from tfstream.errors import BadArgument, RefusedError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field, default_value, is_text
from tfstream.schema.schema import Schema

_TASK_NAMES = ("task", "instruction", "language_instruction", "natural_language_instruction", "mission")


def read(episode: SelectedEpisode, steps: slice, keys: Collection[str]) -> Columns:
    """A few steps of an episode."""
    blocks = [columns for _, columns in episode.range.blocks(episode.offsets[steps], keys, ())] if keys else []
    return {key: np.concatenate([block[key] for block in blocks]) for key in keys}


def runs(episode: SelectedEpisode, length: int) -> list[Array]:
    """The selected ones of the first `length` steps, in runs. LeRobot takes an episode's rows for neighbours."""
    steps = np.arange(length)
    if episode.range.selected is not None:
        steps = steps[episode.range.selected.holds(episode.offsets[:length])]
    return np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1) if len(steps) else []


def final_row_test(export: Export, actions: list[str]) -> Callable[[SelectedEpisode], bool]:
    """Tells whether an episode's last step holds only the final observation, with no real action.

    `convert` marks that in `has_action`. Elsewhere such a step has a blank action and reward. But a real step may
    have those too, so it takes more: the recorders' other fields, or a stream in which every episode ends so.
    """
    schema = export.whole_schema
    if _is_scalar(schema, "has_action"):
        return lambda episode: not read(episode, slice(-1, None), ["has_action"])["has_action"].all()
    if not actions:
        return lambda _: False
    keys = [*actions, *["reward"] * _is_scalar(schema, "reward")]

    def is_blank(episode: SelectedEpisode, step: int = -1) -> bool:
        values = read(episode, slice(step, step + 1 or None), keys)
        return all(_is_blank(schema.fields[key], values[key]) for key in keys)

    like_recorders = all(_is_scalar(schema, key) for key in ("is_first", "is_terminal"))
    continuous = any(schema.fields[key].dtype.kind not in "biu" for key in actions)  # then 0 is seldom chosen
    if like_recorders and continuous:
        return is_blank
    if not all(map(is_blank, export.episodes())):
        return lambda _: False
    if like_recorders or (continuous and any(len(each) > 1 and not is_blank(each, -2) for each in export.episodes())):
        return lambda _: True
    log.warning(
        "tfstream: each episode's last step has the action 0, which may be real, so it is exported. "
        "If it holds only the final observation, export with where='not is_last'"
    )
    return lambda _: False


def _is_scalar(schema: Schema, key: str) -> bool:
    return key in schema.fields and schema.fields[key].shape == () and not is_text(schema.fields[key])


def _is_blank(field: Field, values: Array) -> bool:
    if field.default is not ... and (values == default_value(field)).all():
        return True
    return bool(((values == 0) | (values != values)).all())


class Tasks:
    """Finds each row's task: in a field, which has the `key`, or in an annotation, or as a fixed text."""

    def __init__(self, export: Export, task: str | None, annotations: Collection[str]) -> None:
        fields = export.whole_schema.fields
        texts = [key for key, field in fields.items() if not field.shape and (is_text(field) or field.labels)]
        if task is None:
            usual = (key for name in _TASK_NAMES for key in [*texts, *annotations] if key.split("/")[-1] == name)
            task = next(usual, None)
        elif not isinstance(task, str) or not task:
            raise BadArgument(f"task is a field's key, an annotation's name or a text, got {task!r:.80}")
        elif task in fields and task not in texts:
            raise BadArgument(f"task names the field {task}, which is neither a text nor an integer with labels")
        elif task not in texts and task not in annotations:
            _refuse_misspelt(task, [*fields, *annotations])
        self.key = task if task in texts else None
        self._labels = fields[self.key].labels if self.key else None
        self._annotation = task if task in annotations else None
        self._text = task or export.metadata.name

    def of(self, episode: SelectedEpisode, block: Columns, count: int) -> list[str]:
        if self._labels:
            numbers = block[str(self.key)].tolist()
            if min(numbers) < 0:
                raise RefusedError(
                    f"episode {episode.id} has a step with no label in {self.key}, which is the task. "
                    f"Select with where='{self.key} >= 0', or give task a fixed text"
                )
            return [self._labels[number] for number in numbers]
        if self.key:
            return [text if isinstance(text, str) else text.decode(errors="replace") for text in block[self.key]]
        if self._annotation is None:
            return [self._text] * count
        if self._annotation not in episode.annotations:
            raise RefusedError(
                f"episode {episode.id} has no annotation {self._annotation}, which is the task. "
                "Annotate it, leave it out with exclude, or give task a fixed text"
            )
        return [str(episode.annotations[self._annotation])] * count


def _refuse_misspelt(task: str, names: Iterable[str]) -> None:
    """A text that was meant as a name would become the task of every episode."""
    if " " in task:
        return
    close = difflib.get_close_matches(task, list(names), 1, 0.8)
    if close or "/" in task:
        hint = f" Did you mean {close[0]}?" if close else ""
        raise BadArgument(f"task is {task!r:.80}, but there is no such field or annotation.{hint}")
    log.warning("tfstream: there is no field or annotation %.80r, so that word is the task of every episode", task)
