"""The two files in which an export says what it is: where its samples came from, and its episodes' annotations."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from tfstream.atomic import write_file
from tfstream.errors import CorruptionError, RefusedError
from tfstream.tfrecord.io.storage import storage_of

ORIGIN = "tfstream.origin.json"
ANNOTATIONS = "annotations.jsonl"


def path_of(folder: str, name: str) -> str:
    """Where an export has one of the two files. Beside Parquet files, its name starts with `_`."""
    hidden = os.path.join(folder, f"_{name}")
    return hidden if "://" not in folder and os.path.exists(hidden) else os.path.join(folder, name)


def write(
    folder: str, origin: dict[str, Any], annotated: Iterable[tuple[int, int, dict[str, Any]]], hidden: bool
) -> None:
    """`annotated` has the index in `origin["streams"]`, the id and the values of each episode with annotations."""
    write_file(os.path.join(folder, "_" * hidden + ORIGIN), [json.dumps(origin, indent=2).encode() + b"\n"])
    rows = ({"stream": stream, "episode_id": episode, "annotations": values} for stream, episode, values in annotated)
    if lines := "".join(json.dumps(_strict(row) if hidden else row) + "\n" for row in rows):
        write_file(os.path.join(folder, "_" * hidden + ANNOTATIONS), [lines.encode()])


def _strict(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, and Polars refuses Python's. They become null, and text under `not_finite`."""
    values = row["annotations"]
    odd = {key: str(value) for key, value in values.items() if isinstance(value, float) and not math.isfinite(value)}
    return row | {"annotations": values | dict.fromkeys(odd), "not_finite": odd} if odd else row


def read_origin(folder: str) -> dict[str, Any] | None:
    with _content(path_of(folder, ORIGIN)) as data:
        return dict(json.loads(data)) if data else None


def read_annotations(folder: str) -> dict[int, dict[str, Any]]:
    path = path_of(folder, ANNOTATIONS)
    found: dict[int, dict[str, Any]] = {}
    with _content(path) as data:
        for row in map(json.loads, data.splitlines()):
            episode = int(row["episode_id"])
            if episode in found:
                raise RefusedError(
                    f"several of the exported streams have an annotated episode {episode}. "
                    f"Read {path}, where each line has its stream's index"
                )
            found[episode] = dict(row["annotations"]) | {
                k: float(v) for k, v in dict(row.get("not_finite", {})).items()
            }
    return found


@contextlib.contextmanager
def _content(path: str) -> Iterator[bytes]:
    """Yields a file's bytes, or none if it is absent. An error in parsing them becomes a `CorruptionError`."""
    storage = storage_of(path)
    data = b""
    if storage.size(path) is not None:
        with storage.stream(path) as file:
            data = file.read()
    try:
        yield data
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise CorruptionError(f"{path} is not valid: {error!r:.200}") from None
