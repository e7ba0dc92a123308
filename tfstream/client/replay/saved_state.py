"""What a Replay saves, and its form as plain JSON values. Nothing here touches a source."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.client.arguments import integer, number
from tfstream.errors import BadArgument
from tfstream.schema.batch import Array

VERSION = 1
MAX_MASS = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Capacity:
    """A replay's first, present and largest capacity. None means no limit."""

    initial: int | None
    current: int | None
    largest: int | None

    def changed_to(self, value: int | None) -> Capacity:
        largest = None if value is None or self.largest is None else max(value, self.largest)
        return Capacity(self.initial, value, largest)


@dataclass(frozen=True)
class SourceState:
    """What a replay knows of one source."""

    origin: int  # the oldest offset that the source had when it was first seen
    stop: int  # the source's end when it was last seen
    term: int | None  # of the sample before `stop`, if known: see store/terms.py
    masses: Array | None = None  # `priority ** alpha` of the offsets just before `stop`; 0 where there is none

    def dump(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"origin": self.origin, "stop": self.stop, "term": self.term}
        if self.masses is not None:
            saved["start"] = self.stop - len(self.masses)
            saved["masses"] = base64.b64encode(self.masses.astype("<f4").tobytes()).decode()
        return saved

    @classmethod
    def parse(cls, saved: Mapping[str, Any]) -> SourceState:
        origin = integer("origin", saved["origin"])
        term = None if saved.get("term") is None else integer("term", saved["term"])
        if "masses" not in saved:
            return cls(origin, integer("stop", saved.get("stop", origin)), term)
        masses = np.frombuffer(base64.b64decode(saved["masses"], validate=True), "<f4")
        if not np.all((masses >= 0) & (masses < np.inf)):
            raise ValueError("a priority is negative or not finite")
        return cls(origin, integer("start", saved["start"]) + len(masses), term, masses)


def parse_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a `Replay.state_dict()`.

    The result has a `Capacity` or None, the first and the last `where` or None, and a `SourceState` for each source.
    """
    if isinstance(state, Mapping) and "replays" in state:
        raise BadArgument("this is the state of a Mix. Load it into a Mix, or give a Replay one of its ['replays']")
    try:
        if state["version"] != VERSION:
            raise ValueError(f"its version is {state['version']!r:.20}, and this tfstream reads {VERSION}")
        if not 1 <= number("highest", state["highest"]) <= MAX_MASS:
            raise ValueError(f"its highest priority is {state['highest']}")
        capacity = None
        if state.get("capacity"):
            values = (state["capacity"][key] for key in ("initial", "current", "largest"))
            capacity = Capacity(*(None if value is None else integer("capacity", value, 1) for value in values))
        where = None
        if state.get("where"):
            where = [state["where"][key] for key in ("initial", "current")]
            if not all(isinstance(text, str | None) for text in where):
                raise ValueError("its where is not a string")
        return {
            "seed": integer("seed", state["seed"], 0, 2**128),
            **{key: integer(key, state[key]) for key in ("batches", "draws")},
            **{key: number(key, state[key]) for key in ("alpha", "beta", "highest")},
            "capacity": capacity,
            "where": where,
            "sources": {str(identity): SourceState.parse(saved) for identity, saved in state["sources"].items()},
        }
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise BadArgument(f"this is not the state_dict() of a Replay: {error!r:.200}") from None
