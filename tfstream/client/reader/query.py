"""What a Reader draws: the samples or windows that its condition selects."""

from __future__ import annotations

import functools
import hashlib
import json
import zlib
from dataclasses import dataclass

from tfstream.client.reader.position import Position
from tfstream.client.selection.condition import Condition
from tfstream.client.sequences.window import Window
from tfstream.errors import BadArgument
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

    def check(self, whole: Schema, chosen: Schema) -> None:
        """Raises unless this can be asked of a stream. `chosen` is the part of its schema that `fields` names."""
        if self.condition is not None:
            self.condition.check(whole)
        if self.window is not None:
            self.window.check(whole, chosen)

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
