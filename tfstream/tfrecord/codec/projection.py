"""Drops features from records, so that the daemon sends a reader only the fields that it chose."""

from __future__ import annotations

import contextlib

from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import example_bytes, framing
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import Records

_FEW = 48  # up to this many records, protobuf is faster than learning their layout


def project(records: Records, schema: Schema) -> Records:
    """Records that have only the features of `schema`, and decode as the originals do. CRCs are checked."""
    layout = RowLayout(schema)
    # Fast path, unless defaults would make the rows far larger than the records.
    if not layout.tail and len(records) > _FEW and len(records) * layout.head_size <= 8 * len(records.data):
        with contextlib.suppress(example_bytes.Mismatch):  # the reader reports it, when it decodes the records
            return Encoder(schema).encode(Decoder(schema).rows(records))
    framing.check(records)
    payloads = []
    for example in example_bytes.parse(records.payloads()):
        present = example.features.feature
        pieces = []
        for slot in layout.slots:
            if slot.feature in present:
                feature = present[slot.feature].SerializeToString()
                pieces += [example_bytes.key_opening(slot.feature, len(feature)), feature]
        payloads.append(example_bytes.field(example_bytes.FIRST, b"".join(pieces)))
    return framing.frame_all(payloads)
