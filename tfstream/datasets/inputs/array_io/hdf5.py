"""The datasets of an HDF5 file, under every name that a link gives them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.datasets.inputs.array_io.disk_array import DiskArray, ReadRows, Skip, members
from tfstream.datasets.supply import by_chunks
from tfstream.errors import RefusedError
from tfstream.schema.arrays import objects
from tfstream.tfrecord.discovery.natural_order import in_natural_order

_MAX_NAMES = 256 * limits.FIELDS  # links among a few groups can give exponentially many names


def opened(path: str) -> Any:
    try:
        import h5py
    except ImportError:
        raise RefusedError(f"{path} is an HDF5 file, which needs the h5py package: pip install h5py") from None
    return h5py.File(path, "r")


def arrays_in(path: str, skip: Skip) -> Iterator[tuple[str, DiskArray]]:
    """They open the file again to be read."""
    with opened(path) as file:
        for name, item in walk(file, path, skip):
            for attribute in item.attrs:
                skip("attributes", f"{attribute!s} of {name or '/'} in {path}")
            yield from _arrays(item, name, path, functools.partial(_open_rows, path, name), skip)


def members_of(group: Any, where: str, skip: Skip) -> tuple[list[tuple[str, DiskArray]], list[tuple[str, Any]]]:
    """The arrays and the attributes in an open group. The attribute `units` of a member `x` has the key x_units."""
    arrays: list[tuple[str, DiskArray]] = []
    attributes = []
    for name, item in walk(group, where, skip):
        for attribute in (stored := item.attrs):
            key = (f"{name}_" if name else "") + str(attribute).replace("/", "_")
            try:
                attributes.append((key, stored[attribute]))
            except (OSError, TypeError):
                skip("attributes that no field holds", key)
        if getattr(item, "shape", ()) is None:
            skip("datasets with no value", name)
        else:
            arrays += _arrays(item, name, where, functools.partial(_rows, item), skip)
    return arrays, attributes


def _arrays(item: Any, name: str, path: str, open_rows: Any, skip: Skip) -> Iterator[tuple[str, DiskArray]]:
    import h5py

    if isinstance(item, h5py.Dataset):
        dtype = item.dtype
        shape = () if item.shape is None else (*item.shape, *dtype.shape)
        for key, column in members(name, DiskArray(f"{name} in {path}", dtype.base, shape, open_rows)):
            if h5py.check_enum_dtype(column.dtype):
                skip("the names of enum values, whose numbers are kept", column.where)
            yield key, column


def walk(group: Any, path: str, skip: Skip, but: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """`group` and all that is below it. h5py's own `visit` gives each object once, and follows only hard links."""
    import h5py

    def below(item: Any, name: str, ancestors: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        yield name, item
        if isinstance(item, h5py.Group):
            ancestors = (*ancestors, item.id)
            for inner, child in children(item, name, path, skip, but):
                if child.id in ancestors:
                    skip("links to a group that holds them", f"{inner} in {path}")
                else:
                    yield from below(child, inner, ancestors)

    for count, found in enumerate(below(group, "", ())):
        if count == _MAX_NAMES:
            raise RefusedError(f"{group.file.filename} has more than {_MAX_NAMES} groups and datasets")
        yield found


def children(group: Any, name: str, path: str, skip: Skip, but: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """The members of the group `name`, in natural order, each with its whole name."""
    import h5py

    keys = list(group)
    for key in keys:
        if isinstance(key, bytes):
            skip("names that are not UTF-8", f"{key!r} in {path}")
    for key in in_natural_order(key for key in keys if isinstance(key, str)):
        inner = f"{name}/{key}" if name else key
        if inner in but:
            continue
        try:
            child = group[key]
        except (KeyError, RuntimeError):
            link = group.get(key, getlink=True)
            if isinstance(link, h5py.HardLink):
                raise OSError(f"{inner} is damaged") from None
            target = f"{link.filename}:{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
            skip("links whose target cannot be opened", f"{inner} in {path}, to {target}")
            continue
        yield inner, child


def _open_rows(path: str, name: str, stack: contextlib.ExitStack) -> ReadRows:
    return _rows(stack.enter_context(opened(path))[name], stack)


def _rows(dataset: Any, _: contextlib.ExitStack) -> ReadRows:
    import h5py

    if dataset.is_virtual:
        _require_sources(dataset, set())
    if not dataset.shape:
        value = objects([dataset[()]]) if dataset.dtype == object else np.asarray(dataset[()])
        return lambda start, stop: np.atleast_1d(value)[start:stop]
    column = dataset.asstr("utf-8") if h5py.check_vlen_dtype(dataset.dtype) is str else by_chunks(dataset)
    return lambda start, stop: column[start:stop]


def _require_sources(dataset: Any, seen: set[tuple[str, str]]) -> None:
    """Raises if a source of a virtual dataset is missing. HDF5 would read fill values in its place, with no error."""
    import h5py

    own_file = dataset.file.filename
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        file_name, name = (text.replace("%%", "%") for text in (source.file_name, source.dset_name))
        if "%b" in file_name + name:  # an unlimited series, which ends at its first missing file
            continue
        found = (
            own_file
            if file_name == "."
            else next(filter(os.path.isfile, _source_candidates(file_name, own_file)), None)
        )
        if found is None:
            raise OSError(f"it is a virtual dataset, and its source {file_name} is missing")
        if (key := (os.path.realpath(found), name)) in seen:
            continue
        seen.add(key)
        with h5py.File(found, "r") as file:
            if not isinstance(inner := file.get(name), h5py.Dataset):
                raise OSError(f"it is a virtual dataset, and its source {name} is not in {found}")
            _require_sources(inner, seen)


def _source_candidates(name: str, beside: str) -> list[str]:
    """Where HDF5 looks for the source of a virtual dataset, in its order."""
    origin = os.path.dirname(os.path.abspath(beside))
    prefixes = filter(None, os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", origin).split(":"))
    folders = [*prefixes, origin, "", os.path.dirname(os.path.realpath(beside))]
    if os.path.isabs(name):
        return [name, *(os.path.join(folder, os.path.basename(name)) for folder in folders)]
    return [os.path.join(folder, name) for folder in folders]
