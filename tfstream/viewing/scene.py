"""One stream in Rerun: its panels, their layout, and the timeline.

Episodes lie end to end on the timeline. It starts at the first step's number and keeps the distances between an
episode's steps, so it shows the steps of a single episode, and the offsets of a stream without episodes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import rerun as rr
import rerun.blueprint as rrb

from tfstream.errors import RefusedError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.store.state import has_steps
from tfstream.text import printable
from tfstream.viewing.panels import TIMELINE, Curves, Panel, States, Text, panel_class

LIVE_STEPS = 500  # that the plots of a live view span

_MOST_FIELDS = 64
_VIEWS_IN_A_TAB = 6
_LONGEST_LEAP = 1 << 40  # of the timeline, whatever the steps' numbers
_BOOKKEEPING = ("episode_id", "step", "is_first", "is_last")  # the lane of episodes shows them

PLACED_ROW = np.dtype([("episode_id", "<i8"), ("step", "<i8"), ("offset", "<i8"), ("time", "<i8")])


class Timeline:
    """Gives each step its time, which only ever grows."""

    def __init__(self) -> None:
        self._time = -1
        self._last: tuple[int, int] | None = None  # the id and the step that were placed last

    def place(self, runs: Sequence[Array]) -> Array:
        rows = np.concatenate(runs)
        placed = np.empty(len(rows), PLACED_ROW)
        for name in ("episode_id", "step", "offset"):
            placed[name] = rows[name]
        episode, step = self._last or (int(rows["episode_id"][0]), -1)
        leaps = np.diff(rows["step"], prepend=step).clip(1, _LONGEST_LEAP)
        leaps[np.diff(rows["episode_id"], prepend=episode) != 0] = 1
        placed["time"] = self._time + np.cumsum(leaps)
        self._time = int(placed["time"][-1])
        self._last = int(rows["episode_id"][-1]), int(rows["step"][-1])
        return placed


class Scene:
    """The panels for the `chosen` fields of the schema `whole`. `example` holds one sample of them."""

    def __init__(self, whole: Schema, chosen: Schema, example: Columns) -> None:
        self.schema = chosen
        self.left_out: list[str] = []
        self.first_nans: dict[str, int] = {}  # by key, the first drawn offset with a NaN or an infinity
        self._flaws: defaultdict[int, list[str]] = defaultdict(list)  # by time, such keys for the next caption
        self._id_dtype = whole.fields["episode_id"].dtype if has_steps(whole) else None
        self._place = Text("sample", "/_sample", Field(str), "")
        self._episodes = States("episode", "/_episode", Field(str), "")
        self.panels: list[Panel] = []
        paths = set()
        for key, field in chosen.fields.items():
            if self._id_dtype is not None and key in _BOOKKEEPING and len(chosen) == len(whole):
                continue
            kind = panel_class(key, field, example[key][0])
            if kind is None or len(self.panels) == _MOST_FIELDS:
                self.left_out.append(key)
                continue
            path = _entity_path(key)
            while path in paths:
                path += "_"
            paths.add(path)
            self.panels.append(kind(key, path, field, example[key][0]))
        if not self.panels and self._id_dtype is None:
            raise RefusedError(f"nothing to show: {', '.join(self.left_out):.400} can hold no values")

    def keys(self, frames: bool) -> tuple[str, ...]:
        return tuple(panel.key for panel in self.panels if panel.is_frame == frames)

    def episode_name(self, signed: int) -> int:
        """An id as its producer gave it."""
        return signed % 2**64 if self._id_dtype == np.uint64 else signed

    def draw(self, recording: rr.RecordingStream, rows: Array, columns: Columns) -> None:
        """Draws whichever fields `columns` has, at the times of `rows`."""
        for panel in self.panels:
            if (values := columns.get(panel.key)) is not None:
                panel.draw(recording, rows["time"], values)
                if panel.field.dtype.kind in "fcV" and (found := _not_finite(values)).any():
                    self.first_nans.setdefault(panel.key, int(rows["offset"][found.argmax()]))
                    for moment in rows["time"][found].tolist():
                        self._flaws[moment].append(printable(panel.key))

    def caption(self, recording: rr.RecordingStream, rows: Array) -> None:
        """Says which samples these are, once all their fields are drawn."""
        places = [f"offset {offset}" for offset in rows["offset"].tolist()]
        if self._id_dtype is not None:
            names = [str(self.episode_name(signed)) for signed in rows["episode_id"].tolist()]
            self._episodes.draw(recording, rows["time"], np.array(names, object))
            places = list(map("episode {}, step {}, {}".format, names, rows["step"].tolist(), places))
        for moment, keys in self._flaws.items():
            places[rows["time"].searchsorted(moment)] += f". NaN or infinity in {', '.join(keys)}"
        self._flaws.clear()
        self._place.draw(recording, rows["time"], np.array(places, object))

    def describe(self, recording: rr.RecordingStream, live: bool) -> None:
        """Sends the layout, and what else holds for all steps."""
        for panel in self.panels:
            panel.describe(recording)
        recording.send_blueprint(self._layout(live))

    def _layout(self, live: bool) -> rrb.Blueprint:
        """Three rows: pictures, curves, and text beside the lanes."""
        span = rr.TimeRange(*(rr.TimeRangeBoundary.cursor_relative(seq=end) for end in (-LIVE_STEPS, 10)))
        axis = rrb.TimeAxis(view_range=span) if live else rrb.TimeAxis(link="LinkToGlobal")
        frames = [panel.view() for panel in self.panels if panel.is_frame]
        curves = [panel.view(axis_x=axis) for panel in self.panels if isinstance(panel, Curves)]
        texts = [panel.view() for panel in (*self.panels, self._place) if type(panel) is Text]
        lanes = [self._episodes.path] * (self._id_dtype is not None)
        lanes += [panel.path for panel in self.panels if isinstance(panel, States)]
        foot: list[rrb.Container | rrb.View] = [_tabs(texts, 1 if lanes and len(texts) <= 2 else 2)]
        if lanes:
            foot.append(rrb.StateTimelineView(contents=lanes, name="episodes and states", time_view=axis))
        rows = [
            (_tabs(views, len(views) if len(views) <= 4 else 3), height * (1 if len(views) <= 4 else 1.5))
            for views, height in ((frames, 5), (curves, 3.5))
            if views
        ]
        foot_height = min(4, 1 + 0.65 * max(len(lanes), (len(texts) + 1) // 2))
        rows.append((rrb.Horizontal(contents=foot, column_shares=[1, 2][: len(foot)]), foot_height))
        return rrb.Blueprint(
            rrb.Vertical(contents=[row for row, _ in rows], row_shares=[share for _, share in rows]),
            rrb.TimePanel(state="collapsed", timeline=TIMELINE, fps=30),
            collapse_panels=True,
        )


def _tabs(views: list[rrb.View], columns: int) -> rrb.Container:
    """A grid, or several in tabs if there are many views."""
    parts = [views[start : start + _VIEWS_IN_A_TAB] for start in range(0, len(views), _VIEWS_IN_A_TAB)]
    grids = [rrb.Grid(contents=part, grid_columns=columns, name=f"{part[0].name} ...") for part in parts]
    return grids[0] if len(grids) == 1 else rrb.Tabs(contents=grids, active_tab=0)


def _entity_path(key: str) -> str:
    """Of characters that mean nothing in Rerun's paths and queries. A leading underscore is for its names and ours."""
    parts = (re.sub(r"[^A-Za-z0-9_-]+", "_", part).strip("_-") or "x" for part in key.split("/"))
    return "/" + "/".join(parts)


def _not_finite(values: Array) -> Array:
    if values.dtype == object:
        return np.array([not np.isfinite(value).all() for value in values])
    return ~np.asarray(np.isfinite(values).reshape(len(values), -1).all(axis=1))
