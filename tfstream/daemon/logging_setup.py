"""The daemon's log. One event is one line, whatever text it quotes, and no place in the code can flood it."""

from __future__ import annotations

import json
import logging
import os
import sys
from dataclasses import dataclass
from datetime import datetime, timezone
from time import monotonic
from typing import TextIO

from tfstream.text import printable

__all__ = ["configure"]

BURST = 50  # lines from one place in the code; after those, one for each PERIOD
PERIOD = 2.0

_MESSAGE_CHARACTERS = 2000
_TRACEBACK_CHARACTERS = 8000
_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3, logging.CRITICAL: 2}


@dataclass
class _Allowance:
    lines: float
    at: float
    skipped: int = 0


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self.json = False
        self._journal = _is_journal(stream)
        self._allowances: dict[tuple[str, int], _Allowance] = {}

    def emit(self, record: logging.LogRecord) -> None:
        now = monotonic()
        allowance = self._allowances.setdefault((record.pathname, record.lineno), _Allowance(BURST, now))
        allowance.lines, allowance.at = min(BURST, allowance.lines + (now - allowance.at) / PERIOD), now
        if allowance.lines < 1:
            allowance.skipped += 1
            return
        allowance.lines -= 1
        record.skipped, allowance.skipped = allowance.skipped, 0
        super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        if len(message) > _MESSAGE_CHARACTERS:
            message = message[:_MESSAGE_CHARACTERS] + "..."
        skipped = getattr(record, "skipped", 0)
        trace = logging.Formatter().formatException(record.exc_info)[-_TRACEBACK_CHARACTERS:] if record.exc_info else ""
        priority = f"<{_SYSLOG_PRIORITIES.get(record.levelno, 6)}>" if self._journal else ""
        if self.json:
            event = {"time": time, "level": level, "logger": record.name, "message": message}
            extras = {"skipped": skipped, "traceback": trace}
            return priority + json.dumps(event | {key: value for key, value in extras.items() if value})
        message += f" ({skipped} lines like this were skipped)" if skipped else ""
        message += f": {trace}" if trace else ""
        return (priority or f"{time} {level:<7} ") + printable(message)


def _is_journal(stream: TextIO) -> bool:
    """journald stamps the time itself, and takes the level from a prefix."""
    try:
        status = os.fstat(stream.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def configure(level: str, format: str) -> None:
    """Sends this process's log to standard error. Call it again to change the level or the format."""
    root = logging.getLogger()
    handler = next((handler for handler in root.handlers if isinstance(handler, _Handler)), None)
    if handler is None:
        handler = _Handler(sys.stderr)
        root.addHandler(handler)
        logging.captureWarnings(True)
    handler.json = format == "json"
    # Other libraries stay at warnings: their debug lines can hold credentials.
    logging.getLogger("tfstream").setLevel(level.upper())
