"""The datasets of an HDF5 file, under every name that a link gives them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from tfstream import limits
from tfstream.datasets.inputs.arrays.disk_array import DiskArray, ReadRows, Skip, members
from tfstream.datasets.supply import by_chunks
from tfstream.errors import RefusedError
from tfstream.tfrecord.discovery.natural_order import in_natural_order

_MAX_NAMES = 256 * limits.FIELDS  # links among a few groups can give exponentially many names


def arrays_in(path: str, skip: Skip) -> Iterator[tuple[str, DiskArray]]:
    try:
        import h5py
    except ImportError:
        raise RefusedError(f"{path} is an HDF5 file, which needs the h5py package: pip install h5py") from None

    with h5py.File(path, "r") as file:
        for count, (name, item) in enumerate(_walk(file, "", (), path, skip)):
            if count == _MAX_NAMES:
                raise RefusedError(f"{path} has more than {_MAX_NAMES} groups and datasets")
            for attribute in item.attrs:
                skip("attributes", f"{attribute!s} of {name or '/'} in {path}")
            if not isinstance(item, h5py.Dataset):
                continue
            shape = () if item.shape is None else (*item.shape, *item.dtype.shape)
            whole = DiskArray(f"{name} in {path}", item.dtype.base, shape, functools.partial(_open_rows, path, name))
            for key, column in members(name, whole):
                if h5py.check_enum_dtype(column.dtype):
                    skip("the names of enum values, whose numbers are kept", column.where)
                yield key, column


def _walk(item: Any, name: str, ancestors: tuple[Any, ...], path: str, skip: Skip) -> Iterator[tuple[str, Any]]:
    """`item` and all that is below it. h5py's own `visit` gives each object once, and follows only hard links."""
    import h5py

    yield name, item
    if not isinstance(item, h5py.Group):
        return
    ancestors = (*ancestors, item.id)
    for key in item:
        if isinstance(key, bytes):
            skip("names that are not UTF-8", f"{key!r} in {path}")
    for key in in_natural_order(key for key in item if isinstance(key, str)):
        inner = f"{name}/{key}" if name else key
        try:
            child = item[key]
        except (KeyError, RuntimeError):
            link = item.get(key, getlink=True)
            if isinstance(link, h5py.HardLink):
                raise OSError(f"{inner} is damaged") from None
            target = f"{link.filename}:{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
            skip("links whose target cannot be opened", f"{inner} in {path}, to {target}")
            continue
        if child.id in ancestors:
            skip("links to a group that holds them", f"{inner} in {path}")
        else:
            yield from _walk(child, inner, ancestors, path, skip)


def _open_rows(path: str, name: str, stack: contextlib.ExitStack) -> ReadRows:
    import h5py

    dataset = stack.enter_context(h5py.File(path, "r"))[name]
    _require_sources(dataset, set())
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
