"""What a Reader draws: the samples or windows that its condition selects."""

from __future__ import annotations

import functools
import hashlib
import json
import zlib
from dataclasses import dataclass

from tfstream.client.annotations import Annotations
from tfstream.client.reader.position import Position
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.selection.condition import Condition
from tfstream.client.sequences.window import Window
from tfstream.client.sources.chosen_fields import ChosenFields
from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import BadArgument, Timeout
from tfstream.schema.schema import Schema

_LONGEST_TEXT = 200  # in a position; a longer one is shortened, and gets a digest


@dataclass(frozen=True)
class Query:
    condition: Condition | None = None
    window: Window | None = None

    @property
    def is_plain(self) -> bool:
        """Whether every sample is drawn, by itself."""
        return self.condition is None and self.window is None

    @property
    def uses_annotations(self) -> bool:
        return self.condition is not None and self.condition.uses_annotations

    @property
    def needs_end(self) -> bool:
        """Whether a verdict depends on samples that may be still to come."""
        complete = self.window is not None and self.window.whole_episodes
        return self.condition is not None and self.condition.needs_complete and not complete

    @property
    def noun(self) -> str:
        if self.window is None:
            return "sample"
        return "complete episode" if self.window.whole_episodes else "window"

    @property
    def where(self) -> str:
        """The condition, for a message."""
        return _shortened(repr(self.condition and self.condition.text))

    def __str__(self) -> str:
        """The arguments, as a shuffled position records them."""
        arguments = {} if self.window is None else self.window.dump()
        texts = [] if self.condition is None else [f"where={self.where}"]
        texts += [f"{name}={_shortened(json.dumps(value, sort_keys=True))}" for name, value in arguments.items()]
        return ", ".join(texts)

    @functools.cached_property
    def window_key(self) -> int:
        """Tells the positions of one kind of window from those of another."""
        return zlib.crc32(str(Query(window=self.window)).encode())

    def check(self, sources: SourceSet) -> None:
        """Raises unless this can be asked of the sources' fields. It passes while those are not known."""
        if not self.is_plain:
            sources.check(lambda whole: self._check(whole, sources.chosen))

    def _check(self, whole: Schema, chosen: ChosenFields) -> None:
        if self.condition is not None:
            self.condition.check(whole)
        if self.window is not None:
            self.window.check(whole, chosen.part_of(whole))

    def annotations_at(
        self, part: SourceRange, resumed: Position | None, agreed: int | None, world_size: int
    ) -> int | None:
        """How many annotations the condition sees at a source whose stream exists. None if that can be left open."""
        feed = part.feed
        saved = resumed.annotations.get(part.state.identity.hex()) if resumed else None
        if resumed and resumed.shuffle is not None and saved is not None and part.annotations not in (None, saved):
            raise BadArgument(
                f"this position is in a shuffled pass that sees {saved} annotations of {feed}, not "
                f"{part.annotations}. Leave out annotations_at, or leave out the position to begin a new pass"
            )
        count = next((each for each in (part.annotations, saved, agreed) if each is not None), None)
        if not self.uses_annotations or (count is not None and part.annotations_exist):
            return count
        if not feed.up():
            raise Timeout(f"{feed} does not answer, so its annotations cannot be counted")
        present = Annotations(feed).count()
        if count is None and world_size > 1:
            raise BadArgument(
                f"each rank could find another number of annotations in {feed}. Give every rank the same "
                f"annotations_at (now at most {present}), or use the torch adapter, which agrees it for them"
            )
        if count is not None and count > present:
            raise BadArgument(
                f"this reader is to see the first {count} annotations of {feed}, which has only {present}. "
                "Give a smaller annotations_at"
            )
        part.annotations_exist = True
        return (0 if part.seen_absent and not part.resolved else present) if count is None else count

    def check_resumes(self, position: Position) -> None:
        if position.shuffle is not None and position.query != str(self):
            plain = "no where or window"
            raise BadArgument(
                f"this position is in a shuffled pass with {position.query or plain:.1000}, and this reader has "
                f"{str(self) or plain}. Resume with the same, or leave out the position to begin a new pass"
            )


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:100]}... ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:32]})"
