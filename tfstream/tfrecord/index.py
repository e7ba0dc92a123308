"""Index files: one line for each record, with its position and its length, framing included."""

from __future__ import annotations

import io
import os
import re
import warnings

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError, RefusedError, StorageError
from tfstream.schema.batch import Array
from tfstream.tfrecord.codec.framing import OVERHEAD
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.replacing import replacement_for
from tfstream.tfrecord.io.storage import storage_of

_LINES = 1 << 14  # built at a time
_POWERS = 10 ** np.arange(1, 19, dtype=np.int64)
# The four ASCII digits of each number below 10,000.
_QUADS = (np.arange(10_000)[:, None] // [1000, 100, 10, 1] % 10 + ord("0")).astype(np.uint8).view(np.uint32)[:, 0]


class DamagedIndex(CorruptionError):
    """An index file cannot be used. `reason` says why, without the file's name."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def index_text(sizes: Array, position: int = 0) -> bytes:
    """The lines of records of these sizes, the first of which lies at `position`.

    Numpy builds the text, because Python's formatting would slow the writing of small records by a fifth.
    """
    pieces = []
    for first in range(0, len(sizes), _LINES):
        part = np.asarray(sizes[first : first + _LINES], np.int64)
        ends = np.cumsum(part) + position
        spaces, newlines = (np.full((len(part), 1), byte, np.uint8) for byte in b" \n")
        lines = np.hstack([_digits(ends - part), spaces, _digits(part), newlines])
        pieces.append(lines.tobytes().replace(b"\0", b""))
        position = int(ends[-1])
    return b"".join(pieces)


def write_index(path: str, index: str | None = None) -> int:
    """Checks every record of a file, and writes its index. Returns the number of records."""
    index = index or paths.index_path(path)
    if os.path.isfile(index) and (os.path.realpath(index) == os.path.realpath(path) or _holds_other_data(index)):
        raise RefusedError(f"{index} is not an index, and would be overwritten. Give the index a name of its own")
    count = position = 0
    try:
        with replacement_for(index) as file:
            for records in scan.checked_blocks(path):
                file.write(index_text(records.sizes, position))
                count += len(records)
                position += len(records.data)
            file.finish()
            file.publish()
    except OSError as error:
        raise StorageError(f"cannot write {index}: {error.strerror or error}") from error
    return count


def read_index(index: str) -> Array:
    """The position of each record, and then the end of the last."""
    with storage_of(index).stream(index) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about a file of no lines
        try:
            table = np.loadtxt(io.TextIOWrapper(file, "utf-8-sig"), np.int64, ndmin=2)
        except (ValueError, OverflowError) as error:
            reason = f"is not an index: {error!s:.200}"
            raise DamagedIndex(f"{index} {reason}", f"it {reason}") from None
    if not table.size:
        return np.zeros(1, np.int64)
    if table.shape[1] != 2:
        reason = f"is not an index: its lines have {table.shape[1]} numbers, not 2"
        raise DamagedIndex(f"{index} {reason}", f"it {reason}")
    sizes = table[:, 1]
    edges = np.concatenate([[0], np.cumsum(sizes)])
    wrong = (table[:, 0] != edges[:-1]) | (sizes < OVERHEAD) | (sizes > limits.RECORD_BYTES + OVERHEAD)
    if wrong.any():
        line = int(wrong.argmax()) + 1
        reason = f"is damaged at line {line}. Run `tfstream index` on its file"
        raise DamagedIndex(f"the index {index} {reason}", f"it {reason}")
    return edges


def _holds_other_data(path: str) -> bool:
    """A file with an index's extension may always be replaced. Any other must start like an index."""
    if path.endswith(paths.INDEXES):
        return False
    with storage_of(path).stream(path) as file:
        return re.fullmatch(rb"[0-9\s]*", file.read(256)) is None


def _digits(values: Array) -> Array:
    """Decimal digits, one row for each value, with NULs before the shorter ones."""
    least, width = len(str(values.min())), len(str(values.max()))
    quads = np.empty((len(values), (width + 3) // 4), np.uint32)
    rest = values
    for place in reversed(range(quads.shape[1])):
        higher = rest // 10_000
        quads[:, place] = _QUADS.take(rest - higher * 10_000)
        rest = higher
    digits = quads.view(np.uint8)[:, -width:]
    for place in range(width - least):
        digits[:, place] *= values >= _POWERS[width - place - 2]
    return digits
