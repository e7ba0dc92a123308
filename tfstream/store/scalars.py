"""Decodes some scalar fields of a stream's records: the reference for `Source.columns`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfstream.errors import BadArgument, CorruptionError, SchemaError
from tfstream.schema.batch import Columns
from tfstream.schema.field import is_text
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import BadRecord, Records

_REMEMBERED = 16  # choices of keys


class ScalarDecoders:
    """One stream's decoders, by the keys that they decode. Threads may share it."""

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._decoders: dict[tuple[str, ...], Decoder] = {}  # a field never changes, so none goes stale

    def of(self, schema: Schema, keys: Sequence[str]) -> Decoder:
        """Raises unless the keys name one or more scalar fields."""
        if (decoder := self._decoders.get(tuple(keys))) is None:
            if not keys:
                raise BadArgument("name at least one field")
            chosen = schema.select(keys)
            for key in keys:
                if key not in chosen.fields or chosen.fields[key].shape:
                    raise SchemaError(f"{key}: is not a scalar field of {self._stream}")
            if len(self._decoders) >= _REMEMBERED:
                self._decoders = {}
            decoder = self._decoders[tuple(keys)] = Decoder(chosen)
        return decoder

    def decode(self, schema: Schema | None, keys: Sequence[str], records: Records, start: int) -> Columns:
        """The columns of the records from the offset `start` on. With no schema, the stream does not exist yet."""
        if schema is None:
            return {key: np.empty(0) for key in keys}
        decoder = self.of(schema, keys)
        if not len(records):
            return {key: np.empty(0, object if is_text(f) else f.dtype) for key, f in decoder.schema.fields.items()}
        try:
            return decoder.decode(records)
        except BadRecord as error:
            raise damaged(self._stream, start + error.index, error) from None


def damaged(stream: str, offset: int, error: BadRecord) -> CorruptionError:
    return CorruptionError(
        f"{stream}: offset {offset} is damaged: {error}. "
        "`tfstream verify` shows the extent, and `tfstream repair` saves the rest"
    )
