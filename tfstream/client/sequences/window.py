"""What a window is: the checked `window`, `pad`, `by` and `stride` arguments of a Reader or a Replay."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.arguments import integer
from tfstream.client.episodes import scan
from tfstream.client.sources.feed import Feed
from tfstream.errors import BadArgument, ExpiredError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import is_packed
from tfstream.schema.schema import Schema
from tfstream.store.state import STEP

EPISODES = ("episode_id", "step")
"""The default `by`. Only these sequences end at `is_last`."""

WindowArgument = int | str | Mapping[str, Iterable[int]] | None


@dataclass(frozen=True)
class Window:
    """`length` consecutive steps; or the steps in `by_field`, counted from the current one; or else a whole episode."""

    length: int | None
    by_field: dict[str, list[int]] | None
    pad: bool
    by: tuple[str, str]
    stride: int

    @classmethod
    def parse(cls, window: Any, pad: Any = False, by: Any = EPISODES, stride: Any = 1) -> Window | None:
        stride = integer("stride", stride, 1)
        if not (isinstance(by, Sequence) and not isinstance(by, str) and [type(key) for key in by] == [str, str]):
            raise BadArgument(f"by names an id and a counter, as in by=('env_id', 'env_step'), got {by!r:.80}")
        keys = (by[0], by[1])
        if window is None:
            if pad:
                raise BadArgument("pad=True fills up windows: add window=")
            if stride != 1 or keys != EPISODES:
                raise BadArgument(f"{'stride' if stride != 1 else 'by'} applies to windows: add window=")
            return None
        if isinstance(window, Mapping):
            if not window or not all(isinstance(key, str) for key in window):
                raise BadArgument(f"window maps keys to steps, as in {{'action': range(16)}}, got {window!r:.200}")
            parsed = cls(None, {key: _steps_of(key, steps) for key, steps in window.items()}, bool(pad), keys, stride)
            if parsed.span > limits.WINDOW_STEPS:
                raise BadArgument(f"a window of {parsed.span} steps is over the limit of {limits.WINDOW_STEPS}")
            return parsed
        if isinstance(window, Sequence):
            if window != "episode":
                raise BadArgument(
                    "window is a number of steps, 'episode', or a dict such as {'observation': range(-3, 1)}, "
                    f"got {window!r:.80}"
                )
            if pad or stride != 1 or keys != EPISODES:
                raise BadArgument("window='episode' gives each whole episode, so it takes no pad, stride or by")
            return cls(None, None, False, keys, 1)
        return cls(integer("window", window, 1, limits.WINDOW_STEPS), None, bool(pad), keys, stride)

    @property
    def whole_episodes(self) -> bool:
        return self.length is None and self.by_field is None

    @functools.cached_property
    def before(self) -> int:
        """How many steps before the current one the window reaches."""
        return -min(0, *map(min, self.by_field.values())) if self.by_field else 0

    @functools.cached_property
    def after(self) -> int:
        """How many steps after the current one the window reaches."""
        return max(0, *map(max, self.by_field.values())) if self.by_field else (self.length or 1) - 1

    @property
    def span(self) -> int:
        return self.before + 1 + self.after

    @property
    def argument(self) -> WindowArgument:
        """The `window` argument, as JSON values."""
        return self.length or self.by_field or "episode"

    def dump(self) -> dict[str, Any]:
        """The arguments of `parse`, as JSON values."""
        return {"window": self.argument, "pad": self.pad, "by": list(self.by), "stride": self.stride}

    def check(self, stream: Schema, chosen: Schema | None = None) -> None:
        """Raises unless a stream of this schema has such windows. `chosen` is the part that `fields` names."""
        for key in self.by:
            field = stream.fields.get(key)
            if field is None or field.dtype.kind not in "iu" or field.shape or is_packed(field):
                cure = " Record with unrolls=True." if key in ("env_id", "env_step") else ""
                raise SchemaError(
                    f"the stream has no {'episodes' if self.by == EPISODES else 'such sequences'}: windows take the "
                    f"integer scalars {self.by[0]:.200} and {self.by[1]:.200} in every sample.{cure} "
                    f"Its fields are {', '.join(stream.fields):.400}"
                )
        chosen = stream if chosen is None else chosen
        for name in self.by_field or ():
            if any(_is_within(key, name) for key in chosen.fields):
                continue
            if any(_is_within(key, name) for key in stream.fields):
                raise SchemaError(f"window names {name:.200}, which fields= leaves out. Add it there")
            near = difflib.get_close_matches(name[: limits.KEY_BYTES], chosen.fields, 1)
            hint = f"Did you mean {near[0]}?" if near else f"The fields are {', '.join(chosen.fields):.400}"
            raise SchemaError(f"window names {name:.200}, which is no field or group. {hint}")

    def steps_of(self, key: str) -> Sequence[int] | None:
        """The steps on a field's new axis. None if it has only the current step. A key goes before its group."""
        if self.by_field is None:
            return range(self.span)
        names = [name for name in self.by_field if _is_within(key, name)]
        return self.by_field[max(names, key=len)] if names else None


def _is_within(key: str, name: str) -> bool:
    return key == name or key.startswith(f"{name}/")


def _steps_of(key: str, steps: Any) -> list[int]:
    most = limits.WINDOW_STEPS
    ordered = isinstance(steps, Iterable) and not isinstance(steps, str | bytes | set | Mapping)
    listed = list(islice(steps, most + 1)) if ordered and getattr(steps, "ndim", 1) == 1 else []
    if not 0 < len(listed) <= most:
        raise BadArgument(
            f"window[{key!r:.80}] lists 1 to {most} steps, counted from the current one, as in range(-3, 1), "
            f"range(16) or [0, 5]. Got {steps!r:.80}"
        )
    return [integer(f"a step in window[{key!r:.80}]", step, -most, most) for step in listed]


def step_runs(feed: Feed, by: tuple[str, str], start: int, stop: int) -> Iterator[tuple[int, Array]]:
    """The ids and counters (dtype `STEP`), in runs, each with its first offset. Skips samples that are gone."""
    if by == EPISODES:
        yield from scan(feed, start, stop)
        return
    while start < stop:
        try:
            columns = feed.source.columns(start, stop, list(dict.fromkeys(by)))
        except ExpiredError as error:
            start = error.stop
            continue
        steps = np.zeros(len(columns[by[0]]), STEP)
        steps["episode_id"] = columns[by[0]]
        steps["step"] = columns[by[1]]
        yield start, steps
        start += len(steps)
