"""What `Record` and `RecordVector` share: closing, and going on in a copy or in a child of `fork`."""

from __future__ import annotations

import copy
import functools
import os
import weakref
from typing import Any, Generic, Protocol, TypeVar

from tfstream.adapters.gymnasium.row_fields import RowFields
from tfstream.attributes import StrictAttributes


class Pending(Protocol):
    """The observations that wait for their rows."""

    def end(self, layout: RowFields) -> None:
        """Sends the final row of each episode that is under way, as truncated."""

    def branch(self) -> Any:
        """A copy with new episode ids."""


_P = TypeVar("_P", bound=Pending)


class Recorder(StrictAttributes, Generic[_P]):
    _layout: RowFields
    _pending: _P

    @property
    def env(self) -> Any:
        return self._env

    @env.setter
    def env(self, env: Any) -> None:
        self._env = env

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._branch()

    def _attach(self, layout: RowFields) -> None:
        self._layout = layout
        _recorders[id(self)] = self
        # The producer holds no reference to the environment, and ends the episodes even if that has been dropped.
        layout.producer._before_close[layout] = functools.partial(_end_episodes, self._pending, layout, os.getpid())

    def _branch(self) -> None:
        """Makes this a copy: it goes on under new episode ids, so that it repeats no step of the original."""
        self._pending = self._pending.branch()
        self._attach(copy.copy(self._layout))

    def _finish(self) -> None:
        self._layout.producer._before_close.pop(self._layout, None)
        _end_episodes(self._pending, self._layout, os.getpid())


def _end_episodes(pending: Pending, layout: RowFields, pid: int) -> None:
    """Does nothing in a child of `fork`, where the episodes are the parent's."""
    if pid == os.getpid() and layout.sent and not layout.producer._closed:
        pending.end(layout)
        layout.infos.report_missing()


_recorders: weakref.WeakValueDictionary[int, Recorder[Any]] = weakref.WeakValueDictionary()


def _branch_all() -> None:
    for recorder in list(_recorders.values()):
        recorder._branch()


os.register_at_fork(after_in_child=_branch_all)
