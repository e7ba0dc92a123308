"""The base class of `Record` and `RecordVector`: closing, and continuing in a copy or in a child of `fork`.

No step is stored twice: a copy records under new episode and environment ids, and never ends the original's episodes.
"""

from __future__ import annotations

import copy
import functools
import os
import weakref
from typing import Any

from tfstream.adapters.gymnasium.row_fields import RowFields
from tfstream.attributes import StrictAttributes
from tfstream.client.producer.producer import close_hooks, is_closed

_recorders: weakref.WeakValueDictionary[int, Recorder] = weakref.WeakValueDictionary()  # by `id`


class Recorder(StrictAttributes):
    _fields: RowFields
    _pending: Any  # the observations that wait for their rows, with the methods `end` and `with_new_ids`

    @property  # because `StrictAttributes` lets only properties be set
    def env(self) -> Any:
        return self._env

    @env.setter
    def env(self, env: Any) -> None:
        self._env = env

    def close(self, **kwargs: Any) -> None:
        """Ends the episodes that are under way as if they had been truncated, and closes the environment."""
        try:
            close_hooks(self._fields.producer).pop(self._fields, None)
            _end_episodes(self._pending, self._fields, os.getpid())
        finally:
            self._env.close(**kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._become_copy()

    def _attach(self, fields: RowFields) -> None:
        self._fields = fields
        _recorders[id(self)] = self
        # The hook does not keep the environment alive, and ends the episodes even after that has been collected.
        close_hooks(fields.producer)[fields] = functools.partial(_end_episodes, self._pending, fields, os.getpid())

    def _become_copy(self) -> None:
        self._pending = self._pending.with_new_ids()
        self._attach(copy.copy(self._fields))

    @staticmethod
    def _after_fork() -> None:
        for recorder in list(_recorders.values()):
            Recorder._become_copy(recorder)

    os.register_at_fork(after_in_child=_after_fork)


def _end_episodes(pending: Any, fields: RowFields, pid: int) -> None:
    """Does nothing in a child of `fork`, where the episodes are the parent's."""
    if pid == os.getpid() and fields.sent and not is_closed(fields.producer):
        pending.end(fields)
        fields.infos.report_missing()
