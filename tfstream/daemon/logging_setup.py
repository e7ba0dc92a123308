"""Configures the daemon's log. Each event is one line, whatever it quotes, and each call site is rate-limited."""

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

BURST = 50  # lines that one call site may log at once; after those, one in each PERIOD seconds
PERIOD = 2.0

_MESSAGE_CHARACTERS = 2000
_TRACEBACK_CHARACTERS = 8000
_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3, logging.CRITICAL: 2}


@dataclass
class _TokenBucket:
    lines: float
    refilled_at: float
    skipped: int = 0


class _LineHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self.json = False
        self._journal = _is_journal(stream)
        self._buckets: dict[tuple[str, int], _TokenBucket] = {}

    def emit(self, record: logging.LogRecord) -> None:
        now = monotonic()
        bucket = self._buckets.setdefault((record.pathname, record.lineno), _TokenBucket(BURST, now))
        bucket.lines = min(BURST, bucket.lines + (now - bucket.refilled_at) / PERIOD)
        bucket.refilled_at = now
        if bucket.lines < 1:
            bucket.skipped += 1
            return
        bucket.lines -= 1
        record.skipped = bucket.skipped
        bucket.skipped = 0
        super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        level = record.levelname.lower()
        message = record.getMessage()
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
    """Whether the stream goes to journald, which adds the time itself and reads the level from a prefix."""
    try:
        status = os.fstat(stream.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def configure(level: str, format: str) -> None:
    """Sends this process's log to standard error. Call it again to change the level or the format."""
    root = logging.getLogger()
    handler = next((handler for handler in root.handlers if isinstance(handler, _LineHandler)), None)
    if handler is None:
        handler = _LineHandler(sys.stderr)
        root.addHandler(handler)
        logging.captureWarnings(True)
    handler.json = format == "json"
    # Other libraries stay at warnings: their debug lines can hold credentials.
    logging.getLogger("tfstream").setLevel(level.upper())
