"""Checks the options, and sends each episode to its split.

LeRobot trains on all of a dataset, whatever splits it lists. So each of several splits is a dataset of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from tfstream.client.arguments import integer, number
from tfstream.datasets.formats.export import Export, SelectedEpisode
from tfstream.datasets.formats.lerobot import features, layout, rows
from tfstream.datasets.formats.lerobot.dataset import Dataset, Plan
from tfstream.datasets.formats.rlds import METADATA
from tfstream.datasets.formats.rlds_annotations import AnnotationFields
from tfstream.errors import BadArgument, RefusedError
from tfstream.schema.field import Field, is_text
from tfstream.text import first_few

_FASTEST = 5000  # frames a second. LeRobot tells frames apart by 0.0001 s
_MOST_CLASSES = 1 << 16
_LONGEST_STRIDE = 12  # between the frames that count for the statistics


def write_splits(
    export: Export,
    *,
    fps: float | None = None,
    rename: Mapping[str, str] | None = None,
    task: str | None = None,
    action_classes: int | None = None,
) -> dict[str, int]:
    if not isinstance(rename, Mapping | None):
        raise BadArgument(f"rename is a dict from keys to LeRobot's names, got {rename!r:.80}")
    if action_classes is not None:
        action_classes = integer("action_classes", action_classes, 2, _MOST_CLASSES)
    lengths = []
    annotated = []
    for episode in export.episodes():
        lengths.append(len(episode))
        annotated.append(episode.annotations)
    first = next(export.episodes())
    annotations = AnnotationFields(annotated, ())
    tasks = rows.Tasks(export, task, {name for values in annotated for name in values})
    of_rows = {key: f for key, f in export.schema.fields.items() if key != tasks.key and not features.of_episode(key)}
    of_rows = features.with_image_shapes(of_rows, rows.read(first, slice(1), features.unsized_images(of_rows)))
    in_info = [f"{METADATA}/{name}" for name in layout.KEPT_INFO] if features.is_from_lerobot(export.schema) else []
    of_episodes = {key: f for key, f in export.schema.fields.items() if features.of_episode(key) and key not in in_info}
    robot_type = _value_of(export, first, "robot_type")
    whole = export.whole_schema
    chosen = features.plan(of_rows, whole, rename or {}, action_classes)
    finals = list(map(rows.final_row_test(export, features.action_keys(whole, rename or {})), export.episodes()))
    final_keys, lost = features.of_final_rows(chosen, whole) if any(finals) else ([], [])
    if success_key := features.success_key(chosen, whole) if any(finals) else None:
        chosen.append(features.Feature(features.SUCCESS, (success_key,), Field("bool")))
    export.notes.extend(_notes(chosen, sum(finals), final_keys, lost))
    plan = Plan(
        whole,
        chosen,
        tasks,
        _frame_rate(_recorded_rate(export) if fps is None else fps),
        str(robot_type) if robot_type else None,
        of_episodes
        | {f"final/{key}": whole.fields[key] for key in final_keys}
        | {f"annotations/{name}": field for name, field in annotations.fields.items()},
        stride=max(1, min(_LONGEST_STRIDE, sum(lengths) // max(50, 8 * len(lengths)))),
    )
    terminal = [f.keys[0] for f in plan.features if f.name == features.DONE and f.keys == ("is_terminal",)]
    with contextlib.ExitStack() as stack:
        datasets = {
            split: stack.enter_context(Dataset(Path(export.stage, split if len(export.splits) > 1 else ""), plan))
            for split in export.splits
        }
        for episode, has_final_row in zip(export.episodes(), finals, strict=True):
            length = len(episode) - has_final_row
            last = rows.read(episode, slice(-1, None), {*terminal, *final_keys} if any(finals) else [])
            terminates = has_final_row and any(last[key].any() for key in terminal)
            values = rows.read(episode, slice(1), of_episodes) | {f"final/{key}": last[key] for key in final_keys}
            success = None
            if success_key:  # before a final row, what an action has led to is on the row after it
                success = rows.read(episode, slice(None), [success_key])[success_key][int(has_final_row) :] > 0
            for name, value in annotations.sample(episode.annotations).items():
                field = annotations.fields[name]
                values[f"annotations/{name}"] = np.array([value], object if is_text(field) else field.dtype)
            for steps in rows.runs(episode, length):
                ends = terminates and steps[-1] == length - 1
                datasets[episode.split].add(episode, steps, values, ends, None if success is None else success[steps])
            export.progress(len(episode))
        for split, dataset in datasets.items():
            if not dataset.episodes:
                raise RefusedError(f"there is nothing to export in the split {split}: no selected step has an action")
            dataset.finish()
    return {split: dataset.episodes for split, dataset in datasets.items()}


def _notes(chosen: list[features.Feature], finals: int, kept: list[str], lost: list[str]) -> list[str]:
    shown = (features.STATE, features.ACTION, features.SUCCESS)
    made = [each for each in chosen if each.name in shown and each.keys != (each.name.replace(".", "/"),)]
    notes = [f"{each.name} is made of {first_few(each.keys, 50)}" for each in made]
    if finals:
        note = f"Final rows left out, since they have no action: {finals}"
        note += f". meta/episodes keeps their {first_few(kept, 20)} as final/KEY" * bool(kept)
        notes.append(note + f". Their {first_few(lost, 20)} are not kept" * bool(lost))
    return notes


def _value_of(export: Export, episode: SelectedEpisode, name: str) -> Any:
    """An episode's annotation, or else the value that `convert` has kept, or None."""
    key = f"{METADATA}/{name}"
    if name in episode.annotations or key not in export.whole_schema.fields or export.whole_schema.fields[key].shape:
        return episode.annotations.get(name)
    return rows.read(episode, slice(1), [key])[key].tolist()[0]


def _recorded_rate(export: Export) -> Any:
    episodes = export.episodes()
    rate = _value_of(export, next(episodes), "fps")
    if rate is None or any(_value_of(export, episode, "fps") != rate for episode in episodes):
        raise BadArgument(
            "LeRobot needs the one rate at which all steps were taken: give fps, as in fps=30 or --fps 30"
        )
    return rate


def _frame_rate(fps: Any) -> Fraction:
    if not 0.001 <= number("fps", fps) <= _FASTEST:
        raise BadArgument(f"fps is a number from 0.001 to {_FASTEST}, got {fps!r:.80}")
    return Fraction(float(fps)).limit_denominator(1001)
