"""A schema with every kind of field, samples of it, and an exact comparison."""

import ml_dtypes
import numpy as np

from tfstream import Field
from tfstream.schema import tree

ODD_KEY = "a\"b'c\\ \n\x1b[31m{x}); raise SystemExit #é"
INTEGERS = [f"{sign}int{size}" for sign in ("", "u") for size in (8, 16, 32, 64)]
NUMBERS = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]

SCHEMA = {
    "scalars": {name: Field(name) for name in NUMBERS},
    "arrays": {name: Field(name, (2, 3)) for name in NUMBERS},
    "varying": {name: Field(name, (None,)) for name in ("bool", "uint8", "int32", "uint64", "float32", "float64")},
    "raw": {name: Field(name, (2,), encoding="raw") for name in ("bool", "uint32", "uint64", "float32")},
    "pair": (Field("int64", (1,)), {"none": Field("float32", (0, 3)), "no_bytes": Field("uint8", (0, 3))}),
    "rows": Field("float32", (None, 3)),
    "columns": Field("int16", (2, None, 2)),
    "grid": Field("float32", (None, 2, None)),
    "hollow": Field("int64", (None, 0)),
    "zlib": Field("uint16", (4, 2), encoding="zlib"),
    "zlib_grid": Field("float64", (None, None), encoding="zlib"),
    "shuffle": {name: Field(name, (9, 2), encoding="shuffle") for name in ("bool", "uint16", "float32", "complex128")},
    "shuffle_one": Field("uint64", encoding="shuffle"),
    "shuffle_rows": Field("bfloat16", (None, 3), encoding="shuffle"),
    "shuffle_grid": Field("float64", (None, None), encoding="shuffle"),
    "tensor": Field("float64", (2,), encoding="tensor"),
    "tensor_grid": Field("int32", (None, None), encoding="tensor"),
    "tensor_words": Field("str", (None,), encoding="tensor"),
    "png": Field("uint8", (4, 5, 3), encoding="png"),
    "png_any": Field("uint8", (None, None, 2), encoding="png"),
    "depth": Field("uint16", (4, 5), encoding="png"),
    "height": Field("float32", (4, 5, 1), encoding="png"),
    "jpeg": Field("uint8", (8, 8, 3), encoding="jpeg"),
    "bytes": Field("bytes"),
    "str": Field("str"),
    "two_words": Field("str", (2,)),
    "words": Field("bytes", (None,)),
    "page": Field("bytes", (None, None)),
    "when": Field("datetime64[ns]"),
    "tiny": Field("float8_e4m3fn", (2,)),
    "extremes": Field("float64", (8,)),
    "cam/left": Field("int64"),
    ODD_KEY: Field("float32"),
}

DEFAULTS = {
    "float": Field("float32", (2, 2), default=float("nan")),
    "int": Field("uint64", default=2**64 - 1),
    "flags": Field("bool", (2,), default=[True, False]),
    "image": Field("uint8", (3, 2), default=7),
    "double": Field("float64", default=0.1),
    "text": Field("str", default='it\'s "é"\n'),
    "texts": Field("bytes", (2,), default=b"\0"),
    "no_tokens": Field("int32", (None,), default=[]),
    "tokens": Field("int32", (None, 2), default=[[1, 2]]),
    "shorts": Field("int16", (None,), default=[3, 4]),
    "grid": Field("float32", (None, None), default=[[1.0], [2.0]]),
    "page": Field("str", (None, None), default=[["a", "b"]]),
    "zlib": Field("int32", (2,), encoding="zlib", default=5),
    "shuffle": Field("float32", (2,), encoding="shuffle", default=5),
    "tensor": Field("int32", (2,), encoding="tensor", default=5),
    "png": Field("uint8", (2, 2, 3), encoding="png", default=9),
    "png_any": Field("uint8", (None, None, 1), encoding="png", default=np.zeros((0, 0, 1), np.uint8)),
}

_TEXTS = [bytes(16), b"ab\0\0", b"\0ab", b"", "é".encode()]
_EXTREMES = np.array([0.1, 1 + 2**-40, 1e300, 5e-324, np.nan, np.inf, -np.inf, -0.0])


def samples(schema, count):
    """Random bits in every field. Axes that vary take the sizes 0, 1 and 2 in turn."""
    rng = np.random.default_rng(0)
    return [
        tree.build((path, _value(path, field, number, rng)) for path, field in tree.leaves(schema))
        for number in range(count)
    ]


def _value(path, field, number, rng):
    least = int(field.encoding == "png")
    shape = [(number + axis) % 3 + least if n is None else n for axis, n in enumerate(field.shape)]
    size = int(np.prod(shape))
    if path == ("extremes",):
        return np.roll(_EXTREMES, number)
    if field.dtype.kind in "SU":
        items = [_TEXTS[(number + n) % len(_TEXTS)] for n in range(size)]
        array = np.array([item.decode() if field.dtype.kind == "U" else item for item in items], object)
        return array.reshape(shape) if shape else array[0]
    if field.dtype.kind == "b":
        return rng.random(shape) < 0.5
    return np.frombuffer(rng.bytes(size * field.dtype.itemsize), field.dtype).reshape(shape)


def bits(value):
    """A leaf as its dtype, shape and bytes, in the types that frameworks have: no str, no times."""
    if hasattr(value, "is_pinned"):
        import torch

        name = str(value.dtype).removeprefix("torch.")
        data = value.reshape(-1).view(torch.uint8).numpy().tobytes() if value.numel() else b""
        return "uint8" if "float8" in name else name, tuple(value.shape), data
    value = value.numpy() if hasattr(value, "numpy") else value
    array = np.array(value, object) if isinstance(value, bytes | str) else np.asarray(value)
    if array.dtype == object:
        return "text", array.shape, [item.encode() if isinstance(item, str) else item for item in array.flat]
    name = "int64" if array.dtype.kind == "M" else array.dtype.name
    return "uint8" if array.dtype == ml_dtypes.float8_e4m3fn else name, array.shape, array.tobytes()


def assert_same(found, expected):
    """The same nesting, and the same bits in each leaf."""
    found, expected = dict(tree.leaves(found)), dict(tree.leaves(expected))
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        assert bits(found[path]) == bits(value), path


def row(batch, number):
    """One sample of a batch."""
    return tree.build((path, column[number]) for path, column in tree.leaves(batch))


def assert_batch(batch, samples):
    """Ragged columns are compared by their values and by every length, since an empty row has no inner shape."""
    for path, column in tree.leaves(batch):
        expected = [dict(tree.leaves(sample))[path] for sample in samples]
        if hasattr(column, "flat_values"):
            values = np.concatenate([value.ravel() for value in expected])
            assert bits(column.flat_values.numpy().ravel()) == bits(values), path
            assert column.flat_values.shape[1:] == expected[0].shape[column.ragged_rank :], path
            for axis, lengths in enumerate(column.nested_row_lengths()):
                sizes = [value.shape[axis] for value in expected for _ in np.ndindex(value.shape[:axis])]
                assert lengths.numpy().tolist() == sizes, path
        else:
            assert list(map(bits, column.numpy())) == list(map(bits, expected)), path
    assert dict(tree.leaves(batch)).keys() == dict(tree.leaves(samples[0])).keys()
