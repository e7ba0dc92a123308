from tests import filming
from tests.adapters import zoo
from tfstream.schema.encoding_table import ENCODINGS
from tfstream.schema.schema import Schema


def test_the_zoo_has_every_encoding_so_that_each_adapter_is_tested_with_it():
    """Video needs episodes and a stream, so each adapter is tested with it apart, on `tests.filmed`."""
    fields = [*Schema.of(zoo.SCHEMA).fields.values(), *filming.schema().values()]
    assert {field.encoding for field in fields} >= set(ENCODINGS)
