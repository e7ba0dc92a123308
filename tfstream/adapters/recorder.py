"""What `Record` and `RecordVector` share: closing, and going on in a copy or in a child of `fork`."""

from __future__ import annotations

import copy
import os
import weakref
from typing import Any, Generic, Protocol, TypeVar

from tfstream.adapters.layout import Layout
from tfstream.attributes import StrictAttributes
from tfstream.client.waiting import log


class Pending(Protocol):
    """The observations that wait for their rows."""

    def under_way(self, layout: Layout) -> bool:
        """Whether an episode has rows in the stream, but no final one."""

    def end(self, layout: Layout) -> None:
        """Sends the final row of each episode that is under way, as truncated."""

    def branch(self) -> Any:
        """A copy with new episode ids."""


_P = TypeVar("_P", bound=Pending)


class Recorder(StrictAttributes, Generic[_P]):
    _layout: Layout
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

    def _attach(self, layout: Layout) -> None:
        self._layout = layout
        _recorders[id(self)] = self

    def _branch(self) -> None:
        """Makes this a copy: it goes on under new episode ids, so that it repeats no step of the original."""
        self._pending = self._pending.branch()
        self._attach(copy.copy(self._layout))

    def _finish(self) -> None:
        if not self._layout.producer._closed:
            self._pending.end(self._layout)
        elif self._pending.under_way(self._layout):
            log.warning(
                "tfstream: the producer was closed before %s, so episodes that were under way have no final "
                "observation. Close the environment first",
                self,
            )
        if self._layout.sent:
            self._layout.infos.report_missing()


_recorders: weakref.WeakValueDictionary[int, Recorder[Any]] = weakref.WeakValueDictionary()


def _branch_all() -> None:
    for recorder in list(_recorders.values()):
        recorder._branch()


os.register_at_fork(after_in_child=_branch_all)
