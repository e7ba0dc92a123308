"""Mix: one batch from each of several replays, joined. It has no state beside theirs.

In a batch's offsets, the sources of all replays are numbered through, as if they were one list of sources.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tfstream.attributes import StrictAttributes
from tfstream.client.replay.replay import Replay, checked_priorities
from tfstream.client.replay.sampler import Exhausted
from tfstream.client.sources.feed import OFFSET_BITS
from tfstream.client.sources.opening import MOST_SOURCES
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.batch import Batch, batch_of
from tfstream.schema.schema import Schema

VERSION = 1


class Mix(StrictAttributes):
    """Draws from several replays at once, such as demonstrations and online data. Iterating draws for ever.

    A batch has the first replay's draws, then the second's, and so on. So each replay's `batch_size` is its share,
    and its capacity, condition and priorities are its own. Their windows and their chosen fields must agree.
    """

    def __init__(self, *replays: Replay) -> None:
        if not replays or not all(isinstance(replay, Replay) for replay in replays):
            raise BadArgument(f"a Mix takes one or more replays, as in Mix(demos, online), got {replays!r:.200}")
        self._replays = replays
        places = list(itertools.accumulate((len(replay._sources) for replay in replays), initial=0))
        if places[-1] > MOST_SOURCES:
            raise BadArgument(f"these replays have {places[-1]} sources in all, over the limit of {MOST_SOURCES}")
        self._bases = [place << OFFSET_BITS for place in places]  # of each replay's offsets, and then their end
        self._agreed: list[Schema] = []  # the replays' chosen fields, as they were last compared
        windows = [replay._rules.window and replay._rules.window.argument for replay in replays]
        if any(window != windows[0] for window in windows):
            raise BadArgument(f"the replays of a Mix need the same window, got {windows!r:.400}")
        seen = [replay._sources.chosen.part_of(whole) for replay in replays if (whole := replay._sources.glimpse())]
        if len(seen) == len(replays):
            _check_agreement(seen)

    @property
    def replays(self) -> tuple[Replay, ...]:
        return self._replays

    def __iter__(self) -> Mix:
        return self

    def __next__(self) -> Batch:
        try:
            return self.sample()
        except Exhausted:
            raise StopIteration from None

    def sample(self) -> Batch:
        """One batch. It waits for every replay. If one of them raises, the others' draws do not count."""
        batches: list[Batch] = []
        try:
            for replay in self._replays:
                batches.append(replay.sample())
            return self._joined(batches)
        except BaseException:
            for replay in self._replays[: len(batches)]:
                with replay._lock:
                    replay._sampler.take_back()
            raise

    def _joined(self, batches: list[Batch]) -> Batch:
        # A replay that prefetches may know of a field that its batch lacks. A subclass's batch may have no schema.
        pairs = zip(self._replays, batches, strict=True)
        schemas = [getattr(batch, "_schema", replay._sources.chosen.schema) for replay, batch in pairs]
        if list(map(id, schemas)) != list(map(id, self._agreed)):
            _check_agreement(schemas)
            self._agreed = schemas
        parts = [schema.flatten(batch) for schema, batch in zip(schemas, batches, strict=True)]
        joined = batch_of(schemas[0], {key: np.concatenate([part[key] for part in parts]) for key in parts[0]})
        for batch in batches:
            vars(joined).update(vars(batch))  # what n_step_returns needs to know of the windows
        joined.offsets = np.concatenate([b.offsets + base for b, base in zip(batches, self._bases, strict=False)])
        joined.weights = np.concatenate([batch.weights for batch in batches])
        if isinstance(joined.mask, dict):
            joined.mask = {name: np.concatenate([batch.mask[name] for batch in batches]) for name in joined.mask}
        elif joined.mask is not None:
            joined.mask = np.concatenate([batch.mask for batch in batches])
        return joined

    def update_priorities(self, offsets: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Sets the priorities of a batch's `offsets`. A replay that was made without `alpha` stays uniform."""
        wanted, values = checked_priorities(offsets, priorities)
        if len(wanted) and int(wanted.max()) >= self._bases[-1]:
            raise BadArgument(f"this Mix has no offset {wanted.max()}. Pass the `offsets` of one of its batches")
        uniform = all(replay._rules.alpha is None for replay in self._replays)  # then the first replay refuses
        for replay, (base, end) in zip(self._replays, itertools.pairwise(self._bases), strict=True):
            if uniform or replay._rules.alpha is not None:
                own = (wanted >= base) & (wanted <= end - 1)
                replay.update_priorities(wanted[own] - base, values[own])

    def state_dict(self) -> dict[str, Any]:
        """The states of the replays, as plain JSON values."""
        return {"version": VERSION, "replays": [replay.state_dict() for replay in self._replays]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict`. If one of the replays refuses its part, none of them changes."""
        saved = state.get("replays") if isinstance(state, Mapping) and state.get("version") == VERSION else None
        if not isinstance(saved, list) or len(saved) != len(self._replays):
            raise BadArgument(f"this is not the state_dict() of a Mix of {len(self._replays)} replays")
        for replay, own in zip(self._replays, saved, strict=True):
            replay._checked_state(own)
        for replay, own in zip(self._replays, saved, strict=True):
            replay.load_state_dict(own)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_agreed": []}

    def close(self) -> None:
        """Closes the replays."""
        for replay in self._replays:
            replay.close()

    def __enter__(self) -> Mix:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_agreement(schemas: Sequence[Schema]) -> None:
    """Encodings and defaults may differ, since they do not show in a batch. Labels may not, since numbers would."""
    first = schemas[0]
    for number, other in enumerate(schemas[1:], 1):
        differences = [f"only replay 0 has {key}" for key in first.fields if key not in other.fields]
        for key, theirs in other.fields.items():
            ours = first.fields.get(key)
            if ours is None:
                differences.append(f"only replay {number} has {key}")
            elif (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape) or (
                ours.labels and theirs.labels and ours.labels != theirs.labels
            ):
                differences.append(f"{key} is {ours!r:.200} in replay 0, and {theirs!r:.200} in replay {number}")
        if differences:
            raise SchemaError(
                f"the replays of a Mix need the same fields, but {'; '.join(differences):.2000}. "
                "Give each the fields= that all of them have"
            )
