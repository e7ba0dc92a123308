"""What a compiled condition is computed from."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tfstream.client.id_hash import unit_hash
from tfstream.client.selection.annotation_table import AnnotationTable
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema

Compute = Callable[["Inputs"], Array]


class EpisodeInputs:
    """Some episodes. `ids` are signed, as in the journal, and `facts` gives their values in an `EpisodeTable`."""

    def __init__(
        self, ids: Array, unsigned: bool, annotations: AnnotationTable, facts: Callable[[str], Array] | None = None
    ) -> None:
        self.ids = ids
        self.annotations = annotations
        self.computed: dict[Compute, Array] = {}  # so that blocks of samples share the work on their episodes
        self._unsigned = unsigned
        self._facts = facts

    def fact(self, name: str) -> Array:
        if name == "id":
            return self.ids.view(np.uint64) if self._unsigned else self.ids
        if name == "hash":
            return unit_hash(self.ids)
        assert self._facts is not None
        return self._facts(name)


class Inputs:
    """`count` samples. `rows` has each sample's place in `episodes`, unless the two are in the same order."""

    episodes: EpisodeInputs

    def __init__(
        self, count: int, columns: Mapping[str, Array], episodes: EpisodeInputs | None = None, rows: Array | None = None
    ) -> None:
        self.count = count
        self.columns = columns
        self._rows = rows
        if episodes is not None:
            self.episodes = episodes

    def spread(self, compute: Compute) -> Array:
        """For each sample, the value that `compute` gives for its episode."""
        if (values := self.episodes.computed.get(compute)) is None:
            values = self.episodes.computed[compute] = compute(self)
        return values if self._rows is None else values.take(self._rows)


def has_unsigned_ids(schema: Schema) -> bool:
    """Whether an id that is negative in the journal stands for one above 2**63."""
    return bool(schema.fields["episode_id"].dtype == np.uint64)
