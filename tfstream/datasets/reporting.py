"""Progress bars, and short forms of lists and sizes for messages."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm

from tfstream.text import printable


def progress_bar(name: str, total: int | None, progress: bool | None = None) -> tqdm[Any]:
    """Counts samples. With `progress=None`, only a terminal shows the bar."""
    return tqdm(total=total, desc=printable(name), unit=" samples", disable=None if progress is None else not progress)


def first_few(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def size_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{int(size)} B"
