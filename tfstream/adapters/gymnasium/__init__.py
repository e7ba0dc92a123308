"""Records Gymnasium environments as episodes."""

from tfstream.adapters.gymnasium.wrappers import Record, RecordVector

__all__ = ["Record", "RecordVector"]
