"""Keys, file names and a peer's messages come from other people. In errors, logs and terminals they stay text."""

from __future__ import annotations

import logging


def printable(value: object) -> str:
    """`value` as one line, with each character that a terminal would act on written as an escape."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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
