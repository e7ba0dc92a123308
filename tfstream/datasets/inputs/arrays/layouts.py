"""Where the episodes of array files lie: in groups, in whole files, or between marks in flat arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfstream.datasets.inputs import marks as flat
from tfstream.datasets.inputs.array_io import hdf5
from tfstream.datasets.inputs.array_io.array_formats import HDF5, NPY, format_of
from tfstream.datasets.inputs.array_io.disk_array import DiskArray, ReadRows, Skip, Table, blocks_of, reading
from tfstream.datasets.inputs.arrays import hdf5_groups
from tfstream.datasets.inputs.arrays.values import field_of, plain, with_images
from tfstream.datasets.inputs.base import EpisodeOptions
from tfstream.errors import RefusedError, SchemaError

NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_ACTIONS = re.compile(r"(actions?|acts?|rewards?|rews)(/.*)?")
_TIMES = re.compile(r"(.*/)?(t|times?|time_?stamps?|time_?steps?)")


class Contents(NamedTuple):
    """Of a file or a group. The arrays can be read only while that is open."""

    arrays: Table
    values: dict[str, Any]  # attributes, and arrays with no axis; each is `plain`


class Found(NamedTuple):
    """One episode. Its arrays must be read before the next is asked for."""

    name: str  # for the user
    key: str  # for its id: unlike `name`, it does not depend on the other files
    where: str  # for messages
    contents: Contents
    masks: Mapping[str, bool] = {}  # for each named subset, whether the episode is in it
    ended: bool = True


def counts_actions(key: str) -> bool:
    """Whether this array has a row for each action. Observations may have one more."""
    return _ACTIONS.fullmatch(key) is not None


def leading_key(sizes: Mapping[str, int], varying: Collection[str] = ()) -> str:
    """The array whose rows are the steps: the actions, the times, one whose length varies, or else the largest."""
    return max(sizes, key=lambda key: (counts_actions(key), bool(_TIMES.fullmatch(key)), key in varying, sizes[key]))


def sizes_of(arrays: Table) -> dict[str, int]:
    return {key: math.prod(filter(None, (len(array), *array.field().shape))) for key, array in arrays.items()}


def short_names(paths: list[str]) -> list[str]:
    """Names that tell these files or folders apart, and do not depend on where they all lie."""
    paths = list(map(os.path.abspath, paths))
    parent = os.path.commonpath(map(os.path.dirname, paths)).rstrip("/")
    return [os.fsencode(path[len(parent) + 1 :]).decode(errors="replace") for path in paths]


@contextlib.contextmanager
def contents_of(files: Mapping[str, str | None], skip: Skip) -> Iterator[Contents]:
    """Joins files as columns. Each comes with the key of its one array, or with None if it has its own keys."""
    arrays: Table = {}
    values: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for path, name in files.items():
            format = format_of(path)
            assert format is not None
            with reading(path):
                if format is HDF5:
                    found, attributes = hdf5.members_of(stack.enter_context(hdf5.opened(path)), path, skip)
                else:
                    found, attributes = list(format.arrays_in(path, skip)), []
            if name:
                found = [("/".join([name, *key.split("/")[1:]]), array) for key, array in found]
            _add(Contents(arrays, values), found, attributes, skip)
        yield Contents(arrays, values)


def _add(to: Contents, arrays: list[tuple[str, DiskArray]], attributes: list[tuple[str, Any]], skip: Skip) -> Contents:
    for key, array in arrays:
        if key in to.arrays:
            raise RefusedError(f"{to.arrays[key].where} and {array.where} would both be the field {key}")
        array = with_images(array) if array.shape else array
        try:
            if array.shape or array.dtype.kind != "V":
                array.field()
        except SchemaError:
            skip("pickled objects, which are never loaded" if array.is_pickled else "arrays that no field holds", key)
            continue
        if array.shape:
            to.arrays[key] = array
        else:
            attributes = [(key, array.whole()), *attributes]
    for key, value in attributes:
        try:
            field_of(value := plain(value))
        except SchemaError:
            skip("attributes that no field holds", key)
            continue
        if to.values.setdefault(key, value) is not value and not np.array_equal(to.values[key], value):
            skip("values whose name another has", key)
    return to


def joined_npy(files: list[str], *, by_number: bool) -> dict[str, str | None]:
    """The argument of `contents_of`. With `by_number`, u_7.npy holds the array u."""
    names: dict[str, str | None] = {}
    for path in files:
        stem = NUMBER.sub("", os.path.splitext(os.path.basename(path))[0]).strip("_-. ")
        names[path] = (stem or "array") if by_number and format_of(path) is NPY else None
    return names


def episodes_in(files: list[str], options: EpisodeOptions, skip: Skip) -> Iterator[Found]:
    """The episodes of all files, in order. The first file decides whether they lie in groups."""
    if not (options.episode_start or options.episode_end) and groups_of(files[0], options, len(files) == 1):
        for path, name in zip(files, short_names(files), strict=True):
            prefix = f"{os.path.splitext(name)[0]}/" if len(files) > 1 else ""
            yield from _in_groups(path, prefix, groups_of(path, EpisodeOptions(episodes=True), True), skip)
        return
    units = _units(files)
    for (place, (paths, by_number)), name in zip(units.items(), short_names(list(units)), strict=True):
        if place in paths:
            name = os.path.splitext(name)[0]
        with contents_of(joined_npy(paths, by_number=by_number), skip) as contents:
            whole = Found(name, os.path.basename(name), paths[0], contents)
            yield from _between_marks(whole, f"{name}/" if len(units) > 1 else "", options, skip)


def groups_of(path: str, options: EpisodeOptions, alone: bool) -> list[str]:
    if format_of(path) is not HDF5:
        return []
    with reading(path), hdf5.opened(path) as file:
        return hdf5_groups.episode_groups(file, asked=options.episodes, alone=alone)


def _in_groups(path: str, prefix: str, groups: list[str], skip: Skip) -> Iterator[Found]:
    if not groups:
        raise RefusedError(f"{path} has no group for each episode, as the first file has. Convert it by itself")
    parent = len(os.path.commonpath(map(os.path.dirname, groups)))
    with reading(path), hdf5.opened(path) as file:
        masks = hdf5_groups.masks_in(file)
        hdf5_groups.skip_the_rest(file, path, {*groups, *(f"mask/{name}" for name in masks)}, skip)
        for group in groups:
            where = f"{group} in {path}"
            contents = _add(Contents({}, {}), *hdf5.members_of(file[group], where, skip), skip)
            key = os.path.basename(group)
            member = {name: key in names for name, names in masks.items()}
            yield Found(prefix + group[parent:].lstrip("/"), key, where, contents, member)


def _units(files: list[str]) -> dict[str, tuple[list[str], bool]]:
    """The files that are read as one, by the place that names them, and whether their numbers joined them.

    A .npy file holds one array. So those of a folder belong together, or if all are numbered, those of one number.
    """
    npy = {path for path in files if format_of(path) is NPY}
    unnumbered = {os.path.dirname(path) for path in npy if not NUMBER.search(os.path.basename(path))}
    units: dict[str, tuple[list[str], bool]] = {}
    firsts: dict[tuple[str, ...], str] = {}
    for path in files:
        folder, name = os.path.split(path)
        if path in npy and folder in unnumbered:
            units.setdefault(folder or ".", ([], False))[0].append(path)
        else:
            place = firsts.setdefault((folder, *NUMBER.findall(name)), path) if path in npy else path
            units.setdefault(place, ([], True))[0].append(path)
    return units


def _between_marks(whole: Found, prefix: str, options: EpisodeOptions, skip: Skip) -> Iterator[Found]:
    """The episodes of flat arrays. With no marks, all is one."""
    arrays, values = whole.contents
    named = options.episode_start or options.episode_end
    if not named and {"indices", "acts"} <= arrays.keys() and len(arrays["indices"]) < len(arrays["acts"]):
        options = EpisodeOptions(episode_start=["indices"])  # as the package `imitation` saves them
        named = options.episode_start
    marks = flat.marks_among([key for key in arrays if named or len(arrays[key]) > 1], options, whole.where)
    if not marks.keys:
        yield whole
        return
    cuts = _cuts(arrays, marks, whole.where)
    if not named and len(cuts.stops) == 1:
        yield whole
        return
    for what, fine in ((flat.NO_START, cuts.started), (flat.NO_END, cuts.ended)):
        if not fine:
            skip(what, whole.where)
    rows = cuts.stops[-1]
    count = len(cuts.stops)
    for key in values if count > 1 else ():
        skip("values that belong to no episode", key)
    with contextlib.ExitStack() as stack:
        reads: dict[str, ReadRows] = {}
        for key, array in arrays.items():
            if len(array) in (rows, rows + count) or (len(array) == count and not key.startswith("metadata/")):
                with reading(array.where):
                    reads[key] = array.open(stack)
            elif key not in marks.keys:
                skip("arrays that belong to no step", key)
        for number, (start, stop) in enumerate(itertools.pairwise([0, *cuts.stops])):
            steps = {}
            own = []
            for key, read in reads.items():
                if len(arrays[key]) == rows:
                    steps[key] = _slice(arrays[key], read, start, stop)
                elif len(arrays[key]) == rows + count:  # each episode has its final observation too
                    steps[key] = _slice(arrays[key], read, start + number, stop + number + 1)
                else:
                    own.append((key, _slice(arrays[key], read, number, number + 1).whole()[0]))
            contents = _add(Contents(steps, dict(values if count == 1 else {})), [], own, skip)
            where = f"episode {number} of {whole.where}"
            yield Found(f"{prefix}{number}", str(number), where, contents, ended=cuts.ended or stop < rows)


def _cuts(arrays: Table, marks: flat.Marks, where: str) -> flat.Cuts:
    """A mark has a value for each row. Or it lists the rows at which episodes start, or before which they end."""
    table = {key: arrays[key] for key in marks.keys}
    rows = len(arrays[leading_key(sizes_of(arrays))])
    if len(set(map(len, table.values()))) > 1:
        raise SchemaError(f"{where}: the marks {', '.join(table)} differ in length")
    key, array = next(iter(table.items()))
    if len(table) == 1 and not marks.ids and len(array) < rows and len(array.shape) == 1:
        listed = array.whole() if array.dtype.kind in "iu" or not len(array) else np.ones(1)
        if not len(listed) or listed.max() > 1:
            stops = [row for row in listed.astype(np.int64).tolist() if row]
            if stops != sorted(set(stops)) or not all(0 < row <= rows for row in stops):
                raise SchemaError(f"{where}: {key} must list rising row numbers up to {rows}, to mark episodes")
            ended = stops[-1:] == [rows]
            return flat.Cuts(stops if ended else [*stops, rows], ended=ended or not marks.ends)
    steps = {key: len(column) for key, column in arrays.items() if counts_actions(key)}
    if steps and len(array) not in steps.values():
        other, length = steps.popitem()
        raise SchemaError(f"{where}: {key} has {len(array)} rows and {other} has {length}, so it marks no steps")
    return flat.find_cuts(blocks_of(table), marks, where)


def _slice(array: DiskArray, read: ReadRows, first: int, stop: int) -> DiskArray:
    def open_rows(_: contextlib.ExitStack) -> ReadRows:
        return lambda low, high: read(first + low, first + high)

    return dataclasses.replace(array, shape=(stop - first, *array.shape[1:]), open=open_rows)
