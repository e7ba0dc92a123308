"""The values that a stream's first so many annotations leave: for each episode and name, the last one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Set

import numpy as np

from tfstream.client.annotations import Annotations
from tfstream.client.selection.exact import EXACT_IN_FLOAT
from tfstream.client.sources.feed import Feed
from tfstream.schema.batch import Array
from tfstream.store.format.annotation import Value

_READ_AT_ONCE = 1 << 14


class _Values:
    """The values of one name, by episode id."""

    def __init__(self) -> None:
        self.numbers: dict[int, float] = {}  # bools too
        self.texts: dict[int, str] = {}
        self.fits_float = True  # whether float64 has held every number so far


_NO_VALUES = _Values()


class AnnotationTable:
    """Ids are signed, as in the journal. Nothing is opened or read before `catch_up`."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.count = 0
        self.spelling_checked: dict[str, float] = {}  # for a name in a condition, the `count` up to which that holds
        self._by_name: dict[str, _Values] = {}

    @functools.cached_property
    def log(self) -> Annotations:
        return Annotations(self._feed)

    def catch_up(
        self, count: int | None = None, names: Set[str] = frozenset(), changed: set[int] | None = None
    ) -> None:
        """Reads on to `count`, or to the end. Adds to `changed` the episodes that get a value for one of `names`."""
        count = self.log.count() if count is None else count
        while self.count < count:
            stop = min(count, self.count + _READ_AT_ONCE)
            for episode, values in self.log.read(self.count, stop):
                for name, value in values.items():
                    self._set(episode, name, value)
                if changed is not None and not names.isdisjoint(values):
                    changed.add(episode)
            self.count = stop

    def _set(self, episode: int, name: str, value: Value) -> None:
        values = self._by_name.get(name) or self._by_name.setdefault(name, _Values())
        values.numbers.pop(episode, None)
        values.texts.pop(episode, None)
        if isinstance(value, str):
            values.texts[episode] = value
        elif value is not None:
            values.numbers[episode] = value
            values.fits_float &= isinstance(value, float) or abs(value) <= EXACT_IN_FLOAT

    def names(self) -> list[str]:
        """Those that some episode has."""
        return [name for name, values in self._by_name.items() if values.numbers or values.texts]

    def of(self, ids: list[int]) -> list[dict[str, Value]]:
        """All the values of each of these episodes."""
        found: dict[int, dict[str, Value]] = {episode: {} for episode in ids}
        for name, values in self._by_name.items():
            for episode, value in itertools.chain(values.numbers.items(), values.texts.items()):
                if episode in found:
                    found[episode][name] = value  # type: ignore[assignment]
        return [dict(found[episode]) for episode in ids]

    def numbers(self, name: str, ids: Array) -> Array:
        """NaN for an episode with no number of this name."""
        values = self._by_name.get(name, _NO_VALUES)
        found = map(values.numbers.get, ids.tolist(), itertools.repeat(math.nan))
        return np.fromiter(found, np.float64 if values.fits_float else object, len(ids))

    def texts(self, name: str, ids: Array) -> Array:
        """None for an episode with no string of this name."""
        texts = self._by_name.get(name, _NO_VALUES).texts
        return np.fromiter(map(texts.get, ids.tolist()), object, len(ids)) if texts else np.empty(len(ids), object)

    def unset(self, name: str, ids: Array) -> Array:
        values = self._by_name.get(name, _NO_VALUES)
        numbers, texts = values.numbers, values.texts
        return np.array([episode not in numbers and episode not in texts for episode in ids.tolist()], bool)
