"""Rows to records and back: what the store, the daemon and readers use of the Example codec."""

from __future__ import annotations

from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import example_bytes, framing
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import Records

__all__ = ["Decoder", "Encoder", "project"]

_FEW = 48  # so many records are parsed in the time that it takes to learn their layout


def project(records: Records, schema: Schema) -> Records:
    """The records with only the features of `schema`. CRCs are checked, and nothing is unpacked."""
    layout = RowLayout(schema)
    if not layout.tail and len(records) > _FEW and len(records) * layout.head_size <= 8 * len(records.data):
        try:
            return Encoder(schema).encode(Decoder(schema).rows(records))
        except example_bytes.Mismatch:
            pass  # whoever decodes the records will report it
    framing.check(records)
    payloads = []
    for example in example_bytes.parse(records.payloads()):
        present, pieces = example.features.feature, []
        for slot in layout.slots:
            if slot.feature in present:
                feature = present[slot.feature].SerializeToString()
                pieces += [example_bytes.key_opening(slot.feature, len(feature)), feature]
        payloads.append(b"".join([example_bytes.opening(example_bytes.FIRST, sum(map(len, pieces))), *pieces]))
    return framing.frame_all(payloads)
