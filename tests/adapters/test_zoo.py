from tests.adapters import zoo
from tfstream.schema.encoding_table import ENCODINGS
from tfstream.schema.schema import Schema


def test_the_zoo_has_every_encoding_so_that_each_adapter_is_tested_with_it():
    assert {field.encoding for field in Schema.of(zoo.SCHEMA).fields.values()} >= set(ENCODINGS)
