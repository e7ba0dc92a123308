"""The compiled function for small batches gives what the general code gives, errors included."""

import collections
from unittest import mock

import numpy as np

from tfstream import Field, SchemaError
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64", "M8[s]", "bfloat16"]
SHAPES = [(), (), (1,), (3,), (2, 3), (0,)]
CHANGES = [
    lambda column: column[1:],
    lambda column: column[..., None],
    lambda column: column[::-1],
    lambda column: np.zeros(()),
    lambda column: np.ones(column.shape, np.uint8),
    lambda column: np.full(column.shape, 300.5),
    lambda column: np.full(column.shape, 1, object),
    lambda column: np.ones(column.shape, ">i4"),
    lambda column: np.ma.masked_all(column.shape),
    lambda column: {"inner": column},
    np.asfortranarray,
    list,
]


def outcome(pack, batch):
    try:
        rows = pack(batch)
    except SchemaError as error:
        return str(error)
    assert b"".join(rows.singles()) == bytes(rows.data) and len(rows.singles()) == rows.count
    return bytes(rows.data), rows.count, rows.edges


def nested(a, b, c):
    return {"a": a, "pair": (b, {"c": c})}


def test_small_batches_equal_the_reference():
    seen = collections.Counter()
    for seed in range(600):
        rng = np.random.default_rng(seed)
        count = rng.choice([0, 1, 3, 3, 16, 16, 300])
        fields = [Field(str(rng.choice(DTYPES)), SHAPES[rng.integers(len(SHAPES))]) for _ in range(3)]
        if seed % 5 == 0:
            fields[1] = Field("uint8", labels=[str(n) for n in range(240)])
        columns = [np.empty((count, *field.shape), field.dtype) for field in fields]
        for column in columns:  # any bits, such as those of signalling NaNs
            column.reshape(-1).view(np.uint8)[:] = rng.integers(0, 256, column.nbytes)
        if seed % 2:
            columns[seed % 3] = CHANGES[rng.integers(len(CHANGES))](columns[seed % 3])
        packer = Packer(Schema.of(nested(*fields)))
        expected = outcome(packer.general_rows, nested(*columns))
        with mock.patch.object(packer, "flat_rows", wraps=packer.flat_rows) as general:
            assert outcome(packer.rows, nested(*columns)) == expected
        seen["refused" if isinstance(expected, str) else "general" if general.called else "compiled"] += 1
    assert len(seen) == 3 and min(seen.values()) > 50
