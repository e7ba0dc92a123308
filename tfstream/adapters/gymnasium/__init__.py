"""Records Gymnasium environments as episodes. Start at `record`; `record_vector` does the same on columns.

A row holds an observation and its `info`, then the action taken on it and the reward that it earned. So each
observation waits one step for its row, as a copy, because environments reuse their buffers. An episode's final
observation has a row of its own. A recorder advances before it checks and sends a row, so a refused row leaves a
gap and does not shift the later rows.

`recorder` is the wrappers' base class. `row_fields` makes the schema from `spaces` and `info_fields`, which also copy
values into it. `autoreset` finds the ends of episodes in a vector. Everything runs on the thread that steps the
environment.
"""

from tfstream.adapters.gymnasium.record import Record
from tfstream.adapters.gymnasium.record_vector import RecordVector

__all__ = ["Record", "RecordVector"]

# Gymnasium stores a wrapper's module in `env.spec`, which users save as JSON, so it must be the public one.
Record.__module__ = RecordVector.__module__ = __name__
