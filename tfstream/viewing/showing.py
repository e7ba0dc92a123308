"""Reads the chosen steps and draws them, a piece at a time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfstream import limits
from tfstream.client.episodes import require_steps
from tfstream.client.selection.blocks import state_of
from tfstream.client.selection.condition import Condition
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import Wait
from tfstream.errors import ExpiredError, RefusedError, Timeout
from tfstream.schema.batch import Array, Columns
from tfstream.store.state import StreamState, has_steps
from tfstream.text import first_few
from tfstream.viewing.choosing import Choice, Chooser, Follower
from tfstream.viewing.outputs import Output
from tfstream.viewing.scene import LIVE_STEPS, Scene, Timeline

# The most steps and bytes of a recording, unless the user gives a number of steps:
_GLANCE = 50_000, 256 * limits.MIB  # if nothing was chosen
_CHOSEN = 1_000_000, 1024 * limits.MIB

_PIECE_BYTES = 16 * limits.MIB  # that are read at once
_PIECE_STEPS = 4096
_PIECE_FRAMES = 64  # steps of a piece that has frames
_LIVE_FRAMES = 32  # steps of a live round whose frames are drawn
_ROUND = 0.1  # seconds from one live round to the next, at least
_FLOODED_ROUND = 0.25  # the same, while more steps come than rounds could hold
_NAMED = 8  # ids or keys in a message


class View:
    """A view of one stream. `say` gets the lines for the user."""

    def __init__(
        self, sources: SourceSet, condition: Condition | None, episodes: Sequence[int], say: Callable[[str], None]
    ) -> None:
        self._sources = sources
        self._feed = sources.all[0]
        self._condition = condition
        self._episodes = episodes
        self._say = say
        self._chooser = Chooser(self._feed, condition, episodes)
        self._timeline = Timeline()
        self._said: set[str] = set()
        self._step_bytes = 1  # that the largest sample so far took, as stored or decoded

    def check(self, follow: bool) -> None:
        """Raises for a mistake in the arguments. A stream that is to be followed need not exist yet."""
        state = self._feed.refresh()
        if state is None and not follow:
            raise self._sources.missing()
        if state is not None and self._episodes:
            require_steps(self._feed, state)
        if state is not None and self._condition is not None:
            self._condition.check(state.schema)
        if follow and self._condition is not None and self._condition.needs_complete:
            raise RefusedError(
                "a live view shows episodes before their length, reward or end is known. "
                "Leave out --follow, or that part of the condition"
            )

    def choose(self, most: int | None) -> tuple[Scene, Array]:
        """The scene and the rows for `show`. It says what they leave out."""
        steps, size = _CHOSEN if self._chooser.narrows else _GLANCE
        choice = self._chooser.newest(most or steps)
        scene = self._scene(np.concatenate(choice.runs))
        if scene is None:
            raise RefusedError(f"the chosen samples of {self._feed} are gone, or the keyframes of their video")
        affordable = max(1, size // (1 + sum(panel.cost() for panel in scene.panels)))
        if most is None and sum(map(len, choice.runs)) > affordable:
            choice = self._chooser.newest(affordable)
        self._introduce(scene, choice)
        self._remark(scene)
        return scene, self._timeline.place(choice.runs)

    def show(self, output: Output, scene: Scene, rows: Array) -> None:
        scene.describe(output.recording, live=False)
        keys = scene.keys(frames=False) + scene.keys(frames=True)
        drawn = 0
        for part, columns in self._pieces(rows, keys, _PIECE_FRAMES if scene.keys(frames=True) else _PIECE_STEPS):
            scene.draw(output.recording, part, columns)
            scene.caption(output.recording, part)
            output.send()
            drawn += len(part)
        if drawn < len(rows):
            self._say(f"Left out: {len(rows) - drawn:,} steps that are gone, or whose video has lost its keyframe.")
        self._remark(scene)

    def follow(self, output: Output) -> None:
        """Draws the newest steps whenever the output is ready for them, until the stream is finished."""
        follower = Follower(self._chooser)
        scene = None
        end = 0  # of the stream in the last round
        began = -math.inf  # that round
        while True:
            try:
                state = self._wait_for(end + 1)
                if not end:  # the stream may have been created since the first check
                    self.check(follow=True)
                most = min(LIVE_STEPS, self._affordable())
                seconds = time.monotonic() - began
                began = time.monotonic()
                # No eye follows a stream that is this fast, and its daemon has no time to spare.
                floods = (state.end - end) / most > seconds / _ROUND
                runs = follower.advance(most)
                if runs and (scene is None or scene.schema is not self._feed.chosen):
                    scene = self._scene(np.concatenate(runs))
                    output.is_blank = True
                if runs and scene is not None:
                    frames = 1 if floods else min(_LIVE_FRAMES, max(1, self._affordable() // 2))
                    self._draw_live(output, scene, self._timeline.place(runs), frames)
            except Timeout:
                continue
            end = state.end
            if state.finished and not runs:
                return self._say(f"{self._feed.stream} is finished.")
            time.sleep(max(0.0, began + (_FLOODED_ROUND if floods else _ROUND) - time.monotonic()))
            output.wait()

    def _wait_for(self, end: int) -> StreamState:
        """The state once the stream has reached `end`, or else after a second. It outlasts a daemon's restart."""
        wait = Wait(None)
        while True:
            try:
                if (state := self._feed.refresh(end, 1.0)) is not None:
                    return state
                wait.check(f"{self._feed} to be created")
            except Timeout:
                wait.check(f"{self._feed}, which is down")

    def _draw_live(self, output: Output, scene: Scene, rows: Array, frames: int) -> None:
        """Draws the curves and text of all rows, and the frames of about so many."""
        if output.is_blank:
            scene.describe(output.recording, live=True)
            output.is_blank = False
            output.send()
        stride = math.ceil(len(rows) / frames)
        spaced = rows[(len(rows) - 1) % stride :: stride]  # the newest is among them
        for keys, chosen in ((scene.keys(frames=False), rows), (scene.keys(frames=True), spaced)):
            for part, columns in self._pieces(chosen, keys, _PIECE_STEPS):
                scene.draw(output.recording, part, columns)
        scene.caption(output.recording, rows)
        output.send(live_until=int(rows["time"][-1]))
        self._remark(scene)

    def _scene(self, rows: Array) -> Scene | None:
        """Made from the last of these rows that can be read."""
        for _, example in self._pieces(rows[::-1], tuple(self._feed.chosen.fields), 1):
            return Scene(state_of(self._feed).schema, self._feed.chosen, example)
        return None

    def _affordable(self) -> int:
        return max(1, _PIECE_BYTES // self._step_bytes)

    def _pieces(self, rows: Array, keys: tuple[str, ...], most: int) -> Iterator[tuple[Array, Columns]]:
        """These fields of the rows, `most` at a time. Leaves out the samples that are gone."""
        while len(rows):
            part = rows[: min(most, self._affordable())]
            offsets = np.ascontiguousarray(part["offset"])
            try:
                columns = self._read(offsets, keys) if keys else {}
            except FramesGone as error:
                rows = rows[~np.isin(rows["offset"], error.offsets)]
            except ExpiredError as error:
                start, stop = self._feed.gap(error)
                rows = rows[(rows["offset"] < start) | (rows["offset"] >= stop)]
            else:
                yield part, columns
                rows = rows[len(part) :]

    def _read(self, offsets: Array, keys: tuple[str, ...]) -> Columns:
        records = self._feed.take(offsets, True, keys)
        columns = self._feed.decode(records, offsets, keys)
        self._step_bytes = max(self._step_bytes, int(records.sizes.max()), sum(map(_bytes_of_last, columns.values())))
        return columns

    def _introduce(self, scene: Scene, choice: Choice) -> None:
        state = state_of(self._feed)
        runs = choice.runs
        line = f"Showing {sum(map(len, runs)):,} of the {state.end - state.first:,} samples of {self._feed.stream}: "
        if has_steps(state.schema):
            ids = [scene.episode_name(int(run["episode_id"][0])) for run in runs]
            named = first_few(ids, _NAMED)
            line += f"episode {named}" if len(ids) == 1 else f"{len(ids):,} episodes, end to end ({named})"
            line += f", from step {runs[0]['step'][0]}" if len(ids) == 1 and runs[0]["step"][0] else ""
        else:
            line += f"offsets {runs[0]['offset'][0]} to {runs[0]['offset'][-1]}"
        self._say(f"{line}.")
        if choice.missing:
            self._say(f"Not found: episode {first_few(list(map(scene.episode_name, choice.missing)), _NAMED)}.")
        if not choice.whole:
            others = "other selected" if self._chooser.narrows else "other"
            self._say(f"Left out: the {others} samples. Choose with --episodes or --where, or raise --steps.")

    def _remark(self, scene: Scene) -> None:
        """Says what the user has not been told about the fields."""
        by_kind = itertools.groupby(sorted(scene.panels, key=lambda panel: panel.kind), lambda panel: panel.kind)
        lines = [f"  {kind}: {first_few([panel.key for panel in panels], _NAMED)}" for kind, panels in by_kind]
        if scene.left_out:
            lines.append(f"Left out: the fields {first_few(scene.left_out, _NAMED)}. Choose with --fields.")
        lines += [f"{panel.key} is drawn at a lower resolution." for panel in scene.panels if panel.thinned]
        lines += [f"{key} has a NaN or an infinity at offset {offset}." for key, offset in scene.first_nans.items()]
        for line in lines:
            if line not in self._said:
                self._said.add(line)
                self._say(line)


def _bytes_of_last(column: Array) -> int:
    return int(getattr(column[-1], "nbytes", 0))
