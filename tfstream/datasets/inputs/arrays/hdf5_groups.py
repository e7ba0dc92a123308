"""The groups of an HDF5 file that are episodes, as robomimic, Minari and many others write them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tfstream.datasets.inputs.array_io import hdf5
from tfstream.datasets.inputs.array_io.disk_array import Skip, ignore
from tfstream.tfrecord.discovery.natural_order import without_numbers

_WORDS = "demo|demonstration|episode|ep|traj|trajectory|trajectorie|rollout"
_NAMED = re.compile(rf"(.*[/_ -])?({_WORDS})s?([_ .-]?|/[^/0-9]*)[0-9]+", re.IGNORECASE)
TIME_STEP = re.compile(r"(^|/)(time_?step|step|frame|time)[_ #=-]?[0-9.]+(/|$)", re.IGNORECASE)
_DEPTH = 4  # episodes are looked for no deeper


def episode_groups(file: Any, *, asked: bool, alone: bool) -> list[str]:
    """The paths of the episodes. `asked` says that the file has episodes or is one, and `alone` that it is the input.

    Groups that are named as episodes always count. Other numbered groups may be cameras or robots, so they count
    only if they cannot be the columns of one table.
    """
    named: list[str] = []
    families: list[list[str]] = []  # the least deep groups that look alike, by their parent
    seen = {hash(file.id)}
    level = [""]
    for _ in range(_DEPTH):
        inner: list[str] = []
        found = []
        for parent in level:
            group = file[parent or "/"]
            children = list(itertools.filterfalse(TIME_STEP.search, _subgroups(group, parent, seen)))
            named += filter(_NAMED.fullmatch, children)
            inner += itertools.filterfalse(_NAMED.fullmatch, children)
            numbered = [path for path in children if re.search("[0-9]", os.path.basename(path))]
            if len(set(map(without_numbers, numbered))) < len(numbered):
                found.append(numbered)
            elif asked and alone and len(children) == len(group) > 1 and _have_the_same_members(file, children):
                found.append(children)
        families = families or found
        level = inner
    if named:
        return named
    families = [family for family in families if set(file[family[0]]) & set(file[family[1]])]
    groups = [path for family in families for path in family]
    if (alone or not asked) and not all(_have_the_same_lengths(file, family) for family in families):
        return groups
    return groups if asked and groups and not _lengths(file[groups[0]]) & _lengths(file, set(groups)) else []


def _subgroups(group: Any, parent: str, seen: set[int]) -> Iterator[str]:
    """A group that has several names is given once."""
    import h5py

    for name, child in hdf5.children(group, parent, "", ignore):
        if isinstance(child, h5py.Group) and hash(child.id) not in seen:
            seen.add(hash(child.id))
            yield name


def _have_the_same_members(file: Any, paths: list[str]) -> bool:
    members = set(file[paths[0]])
    return all(set(file[path]) == members for path in paths)


def _have_the_same_lengths(file: Any, paths: list[str]) -> bool:
    lengths = _lengths(file[paths[0]])
    return all(_lengths(file[path]) in (lengths, set()) or not lengths for path in paths)


def _lengths(group: Any, but: Collection[str] = ()) -> set[int]:
    return {item.shape[0] for _, item in hdf5.walk(group, "", ignore, but) if getattr(item, "shape", None)}


def masks_in(file: Any) -> dict[str, set[str]]:
    """robomimic's named subsets, each with the names of its episodes."""
    import h5py

    group = file.get("mask")
    lists = hdf5.children(group, "", "", ignore) if isinstance(group, h5py.Group) else ()
    return {
        name: set(np.ravel(item.asstr("utf-8", "replace")[()])) if item.size else set()
        for name, item in lists
        if isinstance(item, h5py.Dataset) and (not item.size or h5py.check_string_dtype(item.dtype))
    }


def skip_the_rest(file: Any, path: str, used: set[str], skip: Skip) -> None:
    """Names all that lies outside the groups and datasets that are `used`."""
    for name, item in hdf5.walk(file, path, skip, used):
        if hasattr(item, "shape"):
            skip("arrays outside the episodes", name)
        for attribute in item.attrs:
            skip("attributes outside the episodes", f"{attribute!s} of {name or '/'}")
