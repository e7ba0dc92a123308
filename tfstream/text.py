"""Text for errors, logs and terminals. Keys, file names and a peer's messages come from others, and stay text."""

from __future__ import annotations

import logging
from collections.abc import Sequence


def printable(value: object) -> str:
    """`value` as one line, with each character that a terminal would act on written as an escape."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def first_few(names: Sequence[object], most: int = 5) -> str:
    """As in "a, b and 3 more"."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def size_text(size: int) -> str:
    """As in "188 B" and "1.5 GiB"."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{size} B"


def logger(name: str = "tfstream") -> logging.Logger:
    """The logger of this name. Its messages are `printable`, whichever handler the program has."""
    log = logging.getLogger(name)
    log.addFilter(_escape)
    return log


def _escape(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if not message.isprintable():
        record.msg = printable(message)
        record.args = ()
    return True
