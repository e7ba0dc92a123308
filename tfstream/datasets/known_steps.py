"""Which steps of a conversion's episodes a stream has already, so that no id comes to name two episodes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfstream.client.episodes import signed_id
from tfstream.client.stream import Stream
from tfstream.datasets.episode_keys import EPISODE
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import Records


class KnownSteps:
    """Ids are signed, as in the journal."""

    def __init__(self) -> None:
        self.whole: set[int] = set()
        self.partial: dict[int, set[int]] = {}  # the steps that the stream has of each other episode
        self._decoder: Decoder | None = None

    @classmethod
    def read(cls, source: str, name: str, keys: str | None, schema: Schema, lengths: Mapping[int, int]) -> KnownSteps:
        """`lengths` are those of the conversion's episodes, by id."""
        known = cls()
        with Stream(source, name, keys=keys) as stream:
            for episode in stream.episodes():
                if (id := signed_id(episode.id)) not in lengths:
                    continue
                if episode.complete:
                    known.whole.add(id)
                    continue
                steps = stream.take(episode.offsets, fields=["step"])["step"].tolist()
                known.partial.setdefault(id, set()).update(steps)
        known.whole.update(id for id, steps in known.partial.items() if len(steps) >= lengths[id])
        if known.whole or known.partial:
            known._decoder = Decoder(schema.select([EPISODE, "step"]))
        return known

    def runs_without(self, records: Records) -> list[list[int]]:
        """The start and the stop of each run of these records that the stream lacks."""
        if self._decoder is None:
            return [[0, len(records)]]
        columns = self._decoder.decode(records)
        steps = zip(columns[EPISODE].astype(np.int64).tolist(), columns["step"].tolist(), strict=True)
        lacks = [id not in self.whole and step not in self.partial.get(id, ()) for id, step in steps]
        runs: list[list[int]] = np.flatnonzero(np.diff([False, *lacks, False])).reshape(-1, 2).tolist()
        return runs
