"""A value comes back bit for bit, or is refused by name."""

import copy
import dataclasses
import datetime
import itertools
import pickle
from collections import deque, namedtuple
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from tests.tfrecord.strategies import NUMBERS, bits
from tfstream import Field, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.infer import infer
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.encoder import Encoder


def packer_for(sample, declared=None):
    return Packer(infer(sample, Schema.of(declared)))


def stored(packer, rows):
    return packer.schema.nest(Decoder(packer.schema).decode(Encoder(packer.schema).encode(rows)))


def through(values, field=None):
    """The column that these values come back as, which must be the same singly and in a batch."""
    packer = packer_for({"x": values[0]}, field and {"x": field})
    rows = [packer.row({"x": value}) for value in values]
    assert rows == [packer.general_row({"x": value}) for value in values]
    assert b"".join(rows) == bytes(packer.rows({"x": values}).data)
    return stored(packer, packer.layout.collect(rows))["x"]


def test_bytes_keep_their_nuls():
    values = [bytes(16), b"ab\0\0", b"\0ab", b""]
    assert through(values).tolist() == values
    assert through([values, values[::-1]]).tolist() == [values, values[::-1]]
    assert through([bytearray(b"a\0"), memoryview(b"b\0")]).tolist() == [b"a\0", b"b\0"]
    assert through(["é\0", ""]).tolist() == ["é\0", ""]


def test_floats_keep_their_bits():
    values = [0.1, 1 + 2**-40, 1e300, 5e-324, float("nan"), float("inf"), float("-inf"), -0.0]
    assert bits(through(values)) == bits(np.array(values))
    for dtype, patterns in (("f4", [0x7F800001, 0xFFC12345]), ("f8", [0x7FF0000000000001]), ("f2", [0x7C01])):
        nans = np.array(patterns, f"u{dtype[1]}").view(dtype)
        assert bits(through(list(nans))) == bits(through([nans])[0]) == bits(nans)


def test_a_declared_float32_rounds_alike_on_every_path():
    largest = float(np.finfo(np.float32).max)
    values = [0.1, 1e-46, largest, -largest * (1 + 2**-26), float("nan"), float("inf"), np.float64(0.3), 3]
    assert bits(through(values, Field("float32"))) == bits(np.array(values, np.float32))


@pytest.mark.parametrize("side", [4, 60])
def test_any_memory_order(side):
    a = np.arange(side * side, dtype="f4").reshape(side, side)
    for view in (
        np.asfortranarray(a),
        a.T,
        a[::-1, ::2],
        (a + 2j).real,
        np.broadcast_to(a[0], a.shape),
        a.astype(">f4"),
    ):
        assert bits(through([view, view])[1]) == bits(np.array(view, "f4", order="C"))
        packer = packer_for({"x": view[0]})
        assert np.array_equal(stored(packer, packer.rows({"x": view}))["x"], view)


@pytest.mark.parametrize("shape", [(), (1,), (0, 3)])
@pytest.mark.parametrize("dtype", ["f4", "i8", "u1", "M8[ms]"])
def test_small_shapes(shape, dtype):
    assert bits(through([np.ones(shape, dtype)] * 2)) == bits(np.ones((2, *shape), dtype))


def test_another_shape_is_refused_with_both_and_the_cure():
    packer = packer_for({"arm": {"q": np.ones(3)}})
    with pytest.raises(
        SchemaError, match=r"arm/q: shape \(5,\) .* \(3,\).*\{'arm': \{'q': Field\('float64', \(None,\)\)"
    ):
        packer.row({"arm": {"q": np.ones(5)}})


def test_rewards():
    rewards = [0, 0, 0.5, np.float32(1), -1]
    assert through(rewards, Field("float32")).tolist() == rewards
    with pytest.raises(SchemaError, match=r"x: 0\.5 does not fit int64, which comes from the first sample"):
        through(rewards)


def test_only_a_declared_float_rounds():
    assert through([0.1], Field("float32"))[0] == np.float32(0.1)
    with pytest.raises(SchemaError, match="does not fit float32"):
        through([np.float32(1), 0.1])


def exactly(value):
    value = complex(value) if np.iscomplexobj(value) else value
    real = value.real if isinstance(value, complex) else value
    return Fraction(int(real)) if isinstance(real, (int, np.integer, np.bool_)) else Fraction(float(real))


@pytest.mark.parametrize("target", NUMBERS)
def test_no_cast_changes_an_integer_and_the_shortcut_agrees(target):
    edges = [
        sign * (1 << power) + step
        for power in (0, 7, 8, 15, 24, 31, 53, 63, 64)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    ]
    values = [*edges, True, *(np.int64(n) for n in edges if abs(n) < 1 << 63), np.uint64((1 << 64) - 1)]
    values += [] if "float" in target or "complex" in target else [0.5, -0.5, 255.0, 2.0**63, 2.0**64, np.float16(3)]
    packer, kept = Packer(Schema.of({"x": Field(target)})), []
    for value in values:
        rows = set()
        for pack in (packer.row, packer.general_row, lambda sample: bytes(packer.rows({"x": [sample["x"]]}).data)):
            try:
                rows.add(pack({"x": value}))
            except SchemaError:
                rows.add(None)
        (row,) = rows
        if row is not None:
            assert exactly(np.frombuffer(row, packer.schema.fields["x"].dtype)[0]) == exactly(value)
            kept.append(exactly(value))
    assert {0, 1} <= set(kept)
    assert len(kept) < len(values)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *itertools.product([Field("int64"), Field("float32"), Field(bytes)], [None, "1", {"a": 1}, object(), [1], 1j]),
        (Field("int64"), float("nan")),
        (Field("float32"), 1e39),
        (Field("float16", 2), [1, 1e5]),
        (Field("float64", 2), [2**53 + 1, 0.5]),
        (Field("float64", 2), np.ma.array([1.0, 2], mask=[0, 1])),
        (Field("int64", (2, None)), [[1], [1, 2]]),
        (Field("int64", 2), [1, "a"]),
        (Field(str), b"a"),
        (Field(str), "\ud800"),
        (Field("M8[s]"), np.datetime64(1500, "ms")),
        (Field("int8", labels=["cat", "dog"]), 2),
        (Field("int8", labels=["cat", "dog"]), "cow"),
    ],
)
def test_refusals_name_the_field(field, value):
    packer = Packer(Schema.of({"x": field}))
    with pytest.raises(SchemaError, match=r"^x: "):
        packer.row({"x": value})
    with pytest.raises(SchemaError, match=r"^x: "):
        packer.rows({"x": objects([value])})


@pytest.mark.parametrize("bad", [(300, "a"), ("a", 300), (300, 1e39)])
def test_of_two_wrong_values_every_path_blames_the_first(bad):
    packer = Packer(Schema.of({"a": Field("int8"), "b": Field("float32" if bad[1] == 1e39 else "int8")}))
    for pack in (packer.row, packer.general_row, lambda sample: packer.rows({k: [v] for k, v in sample.items()})):
        with pytest.raises(SchemaError, match=r"^a: "):
            pack({"b": bad[1], "a": bad[0]})


@pytest.mark.parametrize("field", [Field("bool", 4), Field("bool", (None,)), Field("bool", 4, encoding="tensor")])
def test_a_bool_is_true_whatever_byte_held_it(field):
    flags = np.array([0, 2, 128, 255], np.uint8).view(bool)
    assert through([flags], field)[0].tolist() == [False, True, True, True]


def test_times_paths_and_deques():
    import pandas as pd

    noon = datetime.datetime(2024, 5, 1, 12, 0, 0, 7)
    abroad = noon.replace(hour=14, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
    assert through([noon, abroad]).tolist() == through([[noon, abroad]])[0].tolist() == [noon, noon]
    assert through([noon], Field("datetime64[ns]"))[0] == np.datetime64(noon)
    assert through([noon.date()]).tolist() == [noon.date()]
    assert through([abroad - abroad.replace(hour=1)]).tolist() == [datetime.timedelta(hours=13)]
    assert through([pd.Timestamp(5, tz="Asia/Tokyo")]).astype(np.int64).tolist() == [5]
    assert through([Path("a/b"), Path("c")]).tolist() == ["a/b", "c"]
    assert through([deque(["a\0", "b"])]).tolist() == [["a\0", "b"]]
    for field, value in ((Field("datetime64[s]"), noon), (Field("timedelta64[us]"), datetime.timedelta.max)):
        with pytest.raises(SchemaError, match=r"^x: "):
            through([value], field)


def test_dataclasses_structured_arrays_named_tuples_and_tables_are_dicts():
    import pandas as pd

    state = dataclasses.make_dataclass("State", ["t", "q"])
    records = np.array([(1, 0.5)], [("t", "i8"), ("q", "f8")])
    expected = {"t": np.array([1]), "q": np.array([0.5])}
    packer = packer_for({"t": 1, "q": 0.5})
    for sample in (state(1, 0.5), records[0], namedtuple("Step", "t q")(1, 0.5)):
        assert packer_for(sample).schema == packer.schema
        assert bits(stored(packer, packer.layout.collect([packer.row(sample)]))) == bits(expected)
    for batch in (state([1], [0.5]), records, pd.DataFrame(records, index=[9])):
        assert bits(stored(packer, packer.rows(batch))) == bits(expected)
    for group in (state(1, 0.5), records[0]):
        packer = packer_for({"arm": group})
        assert bits(stored(packer, packer.layout.collect([packer.row({"arm": group})]))) == bits({"arm": expected})
    table = pd.DataFrame({"name": ["a", "b"], "points": [np.ones(1), np.ones(2)], "fixed": [np.ones(3)] * 2}, [7, 3])
    packer = Packer(infer(table, Schema.of(None), batched=True), limit=1000)
    back = stored(packer, packer.rows(table))
    assert (back["name"].tolist(), list(map(len, back["points"])), back["fixed"].shape) == (["a", "b"], [1, 2], (2, 3))


def test_a_field_refuses_assignments_and_still_pickles():
    field = Field("int8", 2, default=1, labels=["cat", "dog"])
    for name in ("default", "defualt"):
        with pytest.raises(AttributeError, match="cannot be set"):
            setattr(field, name, 0)
    assert pickle.loads(pickle.dumps(field)) == copy.deepcopy(field) == field


def test_labels():
    assert through(["dog", 0, -1], Field("int8", labels=["cat", "dog"])).tolist() == [1, 0, -1]


def test_nesting():
    sample = {"cam/left": 1, "arm": {"q": 2, "pair": (3, {"x": 4}, ())}, "info": {}}
    packer = packer_for(sample)
    one = np.ones(1, np.int64)
    expected = {"cam/left": one, "arm": {"q": 2 * one, "pair": (3 * one, {"x": 4 * one}, ())}, "info": {}}
    assert bits(stored(packer, packer.layout.collect([packer.row(sample)]))) == bits(expected)
    with pytest.raises(SchemaError, match="arm/q: two fields have this key"):
        packer_for({"arm/q": 1, "arm": {"q": 2}})


def test_keys_that_are_missing_or_unknown():
    packer = packer_for({"reward": 1}, {"gain": Field("float32", 2, default=0.5)})
    assert stored(packer, packer.rows({"reward": [1]}))["gain"].tolist() == [[0.5, 0.5]]
    for sample, message in (
        ({}, "reward: missing"),
        ({"rewad": 1, "gain": [1, 1]}, "Did you mean reward"),
        ([1], "a dict"),
    ):
        with pytest.raises(SchemaError, match=message):
            packer.row(sample)


def test_a_key_is_never_code():
    key = '"]\nraise SystemExit #'
    assert packer_for({key: 1}).row({key: 2}) == (2).to_bytes(8, "little")


def test_rows_do_not_alias_the_callers_arrays():
    array = np.zeros((1, 2000))
    packer = packer_for({"x": array[0]})
    row, rows = packer.row({"x": array[0]}), packer.rows({"x": array})
    array += 1
    assert row == bytes(rows.data) == bytes(16000)


def test_torch_tensors():
    import torch

    tensor = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    assert bits(through([tensor])[0]) == bits(np.arange(6, dtype="f4").reshape(2, 3).T)
    assert bits(through([torch.tensor(3), torch.tensor(4)])) == bits(np.array([3, 4]))
    column = through([torch.tensor([1.5], dtype=torch.bfloat16)], Field(torch.bfloat16, 1))
    assert (column.dtype.name, column.tolist()) == ("bfloat16", [[1.5]])
    assert through([torch.tensor([1.5]).to(torch.float8_e5m2)]).tolist() == [[1.5]]
    with pytest.raises(SchemaError, match="x: cannot make an array"):
        through([torch.ones(2, device="meta")])


def test_jax_arrays():
    import jax.numpy as jnp

    for dtype in ("float32", "bfloat16", "int32"):
        array = jnp.asarray(np.arange(6).reshape(2, 3).astype(dtype))
        assert bits(through([array])[0]) == bits(np.asarray(array))
        packer = Packer(infer({"x": array}, Schema.of(None), batched=True))
        assert bits(stored(packer, packer.rows({"x": array}))["x"]) == bits(np.asarray(array))


@pytest.mark.parametrize("labels", [{"dog": 1, "cat": 0}, {"cat", "dog"}])
def test_labels_with_no_order_of_their_numbers_are_refused(labels):
    with pytest.raises(SchemaError, match="in the order of their numbers"):
        Field("int64", labels=labels)


def test_a_subnormal_keeps_its_bits_when_torch_tensors_flush_to_zero():
    import torch

    packer, value = Packer(Schema.of({"x": Field("float32")})), np.array([0x123], np.uint32).view(np.float32)
    assert torch.set_flush_denormal(True)
    try:
        rows = {packer.row({"x": value[0]}), packer.row({"x": value.reshape(())})}
    finally:
        torch.set_flush_denormal(False)
    assert rows == {value.tobytes()}
