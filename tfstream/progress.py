"""The progress bar of long jobs."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm

from tfstream.text import printable


def progress_bar(name: str, total: int | None, progress: bool | None = None) -> tqdm[Any]:
    """Counts samples. With `progress=None`, only a terminal shows the bar."""
    return tqdm(total=total, desc=printable(name), unit=" samples", disable=None if progress is None else not progress)
