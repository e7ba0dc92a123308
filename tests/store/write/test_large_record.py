"""A record that is encoded in parts, against the `Encoder`."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings

from tests.tfrecord import strategies
from tfstream import Field, SchemaError, limits
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.store.write import large_record
from tfstream.store.write.large_record import LargeRecord
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import Records


def drained(packer, row):
    record = LargeRecord(packer.layout.values(row))
    data = np.frombuffer(b"".join(part for parts in record.drain() for part in parts), np.uint8)
    assert len(data) == record.size
    return Records(data, record.sizes)


@settings(max_examples=150)
@given(strategies.datasets(counts=(2,)))
def test_it_has_the_bytes_of_a_new_encoder(case):
    schema, samples = case
    packer = Packer(schema)
    for row in map(packer.row, samples):
        with mock.patch.multiple(large_record, _WRITE_BYTES=7, _NUMBERS=2):
            records = drained(packer, row)
        assert records.data.tobytes() == Encoder(schema).encode(packer.layout.collect([row])).data.tobytes()


def test_integers_are_not_padded_past_the_limit_and_are_refused_if_they_still_pass_it(monkeypatch):
    schema = Schema.of({"tokens": Field("int32", (1000,))})
    packer = Packer(schema)
    monkeypatch.setattr(limits, "RECORD_BYTES", 8000)
    tokens = np.arange(-100, 900, dtype=np.int32)
    records = drained(packer, packer.row({"tokens": tokens}))
    assert np.array_equal(Decoder(schema).decode(records)["tokens"], [tokens])
    with pytest.raises(SchemaError, match=r"tokens: its integers make a record of 100.. bytes.*encoding='raw'"):
        drained(packer, packer.row({"tokens": -1 - abs(tokens)}))
