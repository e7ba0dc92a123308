"""Which fields become which of LeRobot's features. docs/lerobot.md lists the rules.

Policies find their inputs by name, and take any camera and any name that begins with "observation" for one. So the
defaults give those only to what a policy may see and can compute with.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.client.waiting import log
from tfstream.datasets.formats.lerobot import layout
from tfstream.datasets.formats.rlds import METADATA
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.arrow.to_arrow import numbers
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import IMAGES
from tfstream.schema.field import Field, is_text
from tfstream.schema.schema import Schema
from tfstream.text import first_few

STATE = "observation.state"
ENVIRONMENT = "observation.environment_state"
ACTION = "action"
REWARD = "next.reward"
DONE = "next.done"
SUCCESS = "next.success"

_MARKS = ("episode_id", "step", "is_first", "is_last", "has_action")  # LeRobot's own columns say the same
_RESERVED = (*layout.OWN_COLUMNS, "task", "info", "language_persistent", "language_events")
_USUAL = {"reward": REWARD, "is_terminal": DONE}
_OBSERVATIONS = ("observation", "observations", "obs")
_ACTIONS = ("action", "actions", "act", "acts")
_PICTURES = ("image", "images", "camera", "cameras", "pixels")
_OF_NEXT_STEP = re.compile(r"next[_/.]obs(ervations?)?\b")
_ROBOT_STATE = re.compile(r"(?!.*(action|target|command|next))(state|robot_state|qpos|qvel|joint|gripper|proprio)")
_NOT_A_PHOTO = re.compile(r"depth|mask|seg|label")
_SUCCESS = re.compile(r"(^|/)(is_)?success$")
_CLOCK = re.compile(r"(^|[_/.])time(stamp)?s?($|[_/.])")
_SMALLEST_SIDE = 16  # of an array that is taken for a picture. Grid worlds give smaller ones, which hold codes
_LARGEST_PART = 1024  # the elements of a field that joins the state
_MOST_AXES = 5  # that LeRobot's arrays have


@dataclass(frozen=True)
class Feature:
    """A column, or a camera, made of the fields with these `keys`. Several are flattened and joined, in order."""

    name: str
    keys: tuple[str, ...]
    field: Field  # of the values that `column` gives
    names: Any = None  # of the elements
    camera: str | None = None  # how LeRobot stores it: as "video", or as an "image" file in each row
    is_one_hot: bool = False

    def column(self, block: Columns) -> Array:
        parts = [block[key] for key in self.keys]
        if is_text(self.field):
            return parts[0]
        if parts[0].dtype == object:
            parts[0] = self._stacked(parts[0])
        if self.is_one_hot:
            return self._one_hot(parts[0].reshape(-1, 1))
        if self.camera and parts[0].shape[1:] != self.field.shape:
            return np.moveaxis(parts[0], 1, -1)
        flat = [numbers(part).reshape(len(part), -1).astype(self.field.dtype, copy=False) for part in parts]
        joined = flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)
        return joined.reshape(len(joined), *self.field.shape)

    def _stacked(self, values: Array) -> Array:
        for value in values:
            if self.field.shape not in (value.shape, (*value.shape[1:], value.shape[0])):
                raise SchemaError(
                    f"{self.keys[0]} has the shapes {self.field.shape} and {value.shape}, but LeRobot needs one. "
                    "Leave it out with fields, or select episodes of one size with where"
                )
        return np.stack(list(values))

    def _one_hot(self, classes: Array) -> Array:
        hot = classes == np.arange(self.field.shape[0] or 0)
        if not (known := hot.any(axis=1)).all():
            raise BadArgument(f"action_classes is {hot.shape[1]}, but there is an action {classes[~known][0, 0]}")
        return np.asarray(hot, np.float32)


def is_from_lerobot(schema: Schema) -> bool:
    return f"{METADATA}/{layout.KEPT_INFO[0]}" in schema.fields


def of_episode(key: str) -> bool:
    """Whether `convert` repeats this value of an episode on its steps."""
    return key == "source_episode" or key.startswith(f"{METADATA}/")


def action_keys(schema: Schema, rename: Mapping[str, str]) -> list[str]:
    """The fields that hold the action, whether or not they are exported."""
    renamed = [key for key, name in _by_field(schema, rename).items() if name == ACTION]
    return [key for key in renamed or _first_group(schema.fields, _ACTIONS) if _is_numeric(schema.fields[key])]


def plan(
    fields: Mapping[str, Field], whole: Schema, rename: Mapping[str, str], action_classes: int | None
) -> list[Feature]:
    """The features of these `fields` of the schema `whole`. The shapes of their images must be filled in."""
    given = _by_field(whole, rename)
    for key in given:
        if key not in fields or not _fits(fields[key]):
            reason = "LeRobot has no type for it" if key in fields else "it is not among the fields of a row"
            raise BadArgument(f"rename has {key}, but {reason}")
    imported = is_from_lerobot(whole)
    dropped = (*_MARKS, *(layout.OWN_COLUMNS if imported else ()))
    rest = {key: field for key, field in fields.items() if key not in given and key not in dropped}
    _leave_out(rest, [key for key, field in rest.items() if not _fits(field)], "LeRobot has no type for them")
    if imported:
        names = {key: _dotted(key) for key in rest}
    else:
        _leave_out(rest, list(filter(_OF_NEXT_STEP.match, rest)), "the next row has the next observation")
        names = _default_names(rest, set(given.values()))
    names = {key: f"recorded.{name}" if name in given.values() else name for key, name in names.items()}
    members: dict[str, dict[str, Field]] = {}
    for key, name in {**given, **names}.items():
        if name in members and key in names and name not in (STATE, ACTION):
            raise BadArgument(f"{next(iter(members[name]))} and {key} would both be named {name}. Rename one")
        members.setdefault(name, {})[key] = fields[key]
    cameras = {key: _camera(key, fields[key], given.get(key, ""), imported) for key in [*given, *names]}
    features = [_feature(name, parts, cameras, imported) for name, parts in members.items()]
    if STATE in members and ENVIRONMENT not in members and not imported and not any(cameras.values()):
        features.append(_feature(ENVIRONMENT, members[STATE], cameras, imported))  # policies need it, or a camera
    if action_classes is not None:
        features = _with_one_hot_action(features, list(members.get(ACTION, {}).values()), action_classes)
    if not imported:
        _warn_if_untrainable({feature.name: feature.field for feature in features})
    return features


def of_final_rows(features: list[Feature], whole: Schema) -> tuple[list[str], list[str]]:
    """Of the fields that have a value on a final row: those that `meta/episodes` keeps, and the others."""
    keys = dict.fromkeys(key for each in features if each.name not in (ACTION, REWARD, DONE) for key in each.keys)
    kept = [key for key in keys if len(whole.fields[key].shape) < 2 and _size(whole.fields[key]) <= _LARGEST_PART]
    return kept, [key for key in keys if key not in kept]


def success_key(features: list[Feature], whole: Schema) -> str | None:
    """The field from which `next.success` can be made, if that name is free."""
    keys = [each.keys[0] for each in features if _SUCCESS.search(each.keys[0]) and len(each.keys) == 1]
    flags = [key for key in keys if not whole.fields[key].shape and whole.fields[key].dtype.kind in "biuf"]
    return flags[0] if flags and all(each.name != SUCCESS for each in features) else None


def _by_field(schema: Schema, rename: Mapping[str, str]) -> dict[str, str]:
    """`rename`, checked, with each group's fields in place of the group."""
    names = {}
    for key, name in rename.items():
        if not (isinstance(key, str) and isinstance(name, str) and re.fullmatch(r"\w[^/\0]{0,200}", name)):
            raise BadArgument(f"rename maps a key to a name with no '/', such as observation.state, got {name!r:.80}")
        if name in _RESERVED:
            raise BadArgument(f"rename has the name {name}, which LeRobot keeps for itself. Choose another")
        try:
            names.update(dict.fromkeys(schema.select(key).fields, name))
        except SchemaError as error:
            raise BadArgument(f"rename: {error}") from None
    return names


def _leave_out(fields: dict[str, Field], keys: list[str], reason: str) -> None:
    for key in keys:
        del fields[key]
    if keys:
        log.warning("tfstream: these fields are left out, since %s: %s", reason, first_few(keys, 20))


def _default_names(fields: Mapping[str, Field], taken: set[str]) -> dict[str, str]:
    names = {key: _own_name(key, field) for key, field in fields.items()}
    taken = taken | set(names.values())
    vectors = [key for key, field in fields.items() if _is_numeric(field) and not _camera(key, field)]
    if ACTION not in taken:
        names.update(dict.fromkeys(_first_group(vectors, _ACTIONS), ACTION))
    if STATE not in taken:
        small = [key for key in vectors if _size(fields[key]) <= _LARGEST_PART and names[key] != ENVIRONMENT]
        parts = _first_group(small, _OBSERVATIONS) or list(filter(_ROBOT_STATE.match, small))
        names.update({key: STATE for key in parts if not _CLOCK.search(key)})
    names.update({key: name for key, name in _USUAL.items() if key in vectors and name not in taken})
    return names


def _own_name(key: str, field: Field) -> str:
    name = _dotted(key)
    group, _, inner = name.partition(".")
    is_observation = group in _OBSERVATIONS
    if _camera(key, field):
        parts = (inner if is_observation else name).split(".")
        parts = parts[1:] if len(parts) > 1 and parts[0] in _PICTURES else parts
        return f"observation.images.{'_'.join(parts) or 'camera'}"
    if name in _RESERVED or (is_text(field) and name.startswith(("observation", ACTION))):
        return f"recorded.{name}"
    return f"observation.{inner}" if is_observation and inner and not is_text(field) else name


def _feature(name: str, parts: Mapping[str, Field], cameras: Mapping[str, str | None], imported: bool) -> Feature:
    (key, field), *others = parts.items()
    names = layout.names_in(field.doc)
    if not others and cameras[key]:
        axes = names if names == ["height", "width", "channel"] else ["height", "width", "channels"]
        return Feature(name, (key,), Field(field.dtype, _picture_shape(field) or ()), axes, cameras[key])
    if not others and is_text(field):
        return Feature(name, (key,), Field(str), names)
    if not all(map(_is_numeric, parts.values())) or any(map(cameras.get, parts)):
        raise BadArgument(f"{first_few(list(parts))} would all be named {name}, but only vectors can be joined")
    dtypes = [numbers(np.empty(0, part.dtype)).dtype for part in parts.values()]
    dtypes = [np.dtype(np.float32) if dtype == np.float16 else dtype for dtype in dtypes]
    if not others and (imported or name not in (STATE, ENVIRONMENT, ACTION)):
        return Feature(name, (key,), Field(dtypes[0], () if field.shape == (1,) else field.shape), names)
    size = sum(map(_size, parts.values()))
    if others or (names is None and "/" in key and not field.shape):
        names = [element for key, part in parts.items() for element in _element_names(key, part)]
    floats = np.result_type(np.float32, *dtypes)  # policies compute with floats
    return Feature(name, tuple(parts), Field(floats, () if size == 1 else (size,)), names)


def _element_names(key: str, field: Field) -> list[str]:
    group, _, inner = _dotted(key).partition(".")
    name = inner if inner and group in (*_OBSERVATIONS, *_ACTIONS) else _dotted(key)
    return [f"{name}.{index}" for index in range(_size(field))] if field.shape else [name]


def _with_one_hot_action(features: list[Feature], parts: list[Field], classes: int) -> list[Feature]:
    if len(parts) != 1 or parts[0].dtype.kind not in "biu" or _size(parts[0]) != 1:
        raise BadArgument("action_classes is for an action that is one integer")
    hot = Field("float32", (classes,))
    return [Feature(ACTION, f.keys, hot, is_one_hot=True) if f.name == ACTION else f for f in features]


def _warn_if_untrainable(fields: Mapping[str, Field]) -> None:
    for name in (STATE, ACTION):
        if name not in fields:
            log.warning("tfstream: no field is named %s, which LeRobot's policies need. Choose one with rename", name)
        elif not fields[name].shape:
            cure = ". If it is a choice, action_classes makes it a one-hot vector" * (name == ACTION)
            log.warning("tfstream: %s is one number, and LeRobot's policies need two or more%s", name, cure)


def _camera(key: str, field: Field, renamed: str = "", imported: bool = False) -> str | None:
    """Video is lossy, so it is only for what is lossy already, or looks like a photo, or is renamed as a camera."""
    if (shape := _picture_shape(field)) is None:
        return None
    is_named_so = renamed.startswith("observation.image")
    if imported and field.encoding != "h264":
        return "image" if field.encoding in IMAGES else None
    if field.dtype == np.uint16:  # depth. Few policies take a camera of one channel
        return "image" if is_named_so else None
    is_photo = shape[2:] == (3,) and min(shape[:2]) >= _SMALLEST_SIDE and not _NOT_A_PHOTO.search(key.lower())
    is_video = is_photo or field.encoding in ("h264", "jpeg") or is_named_so
    return "video" if is_video else None


def _picture_shape(field: Field) -> tuple[int, ...] | None:
    """The shape with its channels last, if the field could be a camera."""
    shape = tuple(size or 0 for size in field.shape)
    if field.dtype not in (np.uint8, np.uint16) or len(shape) < 2:
        return None
    if shape[2:] in ((), (1,)):
        return shape
    if field.dtype != np.uint8 or len(shape) > 3:
        return None
    return shape if shape[2] == 3 else (*shape[1:], 3) if shape[0] == 3 else None


def _first_group(keys: Collection[str], groups: tuple[str, ...]) -> list[str]:
    """The keys in the first of these groups that has any. A key may also be the group's name."""
    found = ([key for key in keys if _dotted(key).partition(".")[0] == group] for group in groups)
    return next(filter(None, found), [])


def with_image_shapes(fields: Mapping[str, Field], first: Columns) -> dict[str, Field]:
    """`fields`, where those in `first` have the shape of their first value there."""
    fixed = {
        key: Field(fields[key].dtype, column[0].shape, encoding=fields[key].encoding, doc=fields[key].doc)
        for key, column in first.items()
    }
    return {**fields, **fixed}


def unsized_images(fields: Mapping[str, Field]) -> list[str]:
    return [key for key, field in fields.items() if field.encoding in IMAGES and None in field.shape]


def _fits(field: Field) -> bool:
    return (field.dtype.kind == "U" and not field.shape) or _is_numeric(field)


def _is_numeric(field: Field) -> bool:
    return not is_text(field) and field.dtype.kind != "c" and all(field.shape) and len(field.shape) <= _MOST_AXES


def _size(field: Field) -> int:
    return math.prod(size or 0 for size in field.shape)


def _dotted(key: str) -> str:
    return key.replace("/", ".")
