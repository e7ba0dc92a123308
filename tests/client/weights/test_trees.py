"""What a tree may hold, and what comes back."""

import collections

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tfstream
from tests.client.weights.versions import publish, round_trip, run, tree
from tfstream import Publisher, SchemaError, Subscriber, limits
from tfstream.client.weights.layout import Layout, flatten, schema_for
from tfstream.schema import json_form
from tfstream.tfrecord.codec.encoder import Encoder

Pair = collections.namedtuple("Pair", ["left", "right"])


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert [(type(key), key) for key in got] == [(type(key), key) for key in expected]
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
        assert got.flags.aligned and (got.flags.writeable or isinstance(got, np.generic))
    else:
        assert repr(got) == repr(expected)


DTYPES = st.sampled_from(["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "c16", "M8[s]"])
ARRAYS = hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
LEAVES = st.one_of(
    ARRAYS,
    ARRAYS.map(lambda array: array.T),
    st.sampled_from([None, "", "relu", True, -(2**63), 2**64 - 1, 1j, np.float64(0.1), np.int8(3)]),
    st.floats(),
)
KEYS = st.sampled_from(["a", "b", "a/b", "a.b", "", "0", 0, -5, "é", "tfstream.tree"])
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict),
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(TREES)
def test_any_tree_comes_back_from_its_record_bit_for_bit(inner):
    value = [inner, 1]
    nodes, arrays = flatten(value)
    schema = json_form.loads(json_form.dumps(schema_for(nodes)))
    layout = Layout(schema, "it")
    layout.check(nodes)
    encoder = Encoder(schema)
    record = encoder.encode(encoder.layout.parse(b"".join(layout.row(arrays)), 1))
    assert_same(layout.build(layout.copy(layout.locate(record))), value)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(3.0),
        {"a/b": np.ones(2), "a": {"b": np.zeros(3, ml_dtypes.bfloat16)}},
        {"strided": np.arange(10)[::3], "same": np.broadcast_to(np.float32(1), (1, 3))},
        {f"leaf{n}": np.full(2, n, np.int16) for n in range(limits.FIELDS + 1)},
        {"large": np.arange(700_000.0), "odd": np.ones(3, np.int8), "flags": np.array([True, False])},
    ],
    ids=["bare", "clashing keys", "views", "more leaves than fields", "large"],
)
def test_unusual_trees_go_through_a_stream(tmp_path, value):
    assert_same(round_trip(tmp_path, value), value)


def test_big_endian_values_keep_their_meaning(tmp_path):
    assert round_trip(tmp_path, {"w": np.array([1.5, 2], ">f4")})["w"].tolist() == [1.5, 2]


def test_it_is_an_ordinary_stream(tmp_path):
    publish(tmp_path, "w", [10, 11, 12])
    batch = tfstream.open(tmp_path, "w").take([1])
    assert batch["layer"]["w"].tolist() == [[11] * 4] and batch["n"].tolist() == [11]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"layer": tree(0)["layer"]}, "n is missing"),
        ({**tree(0), "head": {"w": np.ones(1)}}, "head is new"),
        (tree(0, size=5), r"layer/w is float32 of shape \(5,\), not float32 of shape \(4,\)"),
        ({**tree(0), "n": 0.5}, "n is float64 .*, not int64"),
        ({**tree(0), "layer": list(tree(0)["layer"].values())}, "layer is a list, not a dict"),
        ({**tree(0), "n": None}, "n is None"),
    ],
)
def test_another_shape_is_refused_by_name_and_leaves_no_trace(tmp_path, other, message):
    with Publisher(tmp_path, "w") as first:
        first.publish(tree(0))
        with pytest.raises(SchemaError, match=message):
            first.publish(other)
        assert first.publish(tree(1)) == 1
    with Publisher(tmp_path, "w", keep=1) as later, pytest.raises(SchemaError, match=message):
        later.publish(other)
    stream = tfstream.open(tmp_path, "w")
    assert (stream.first, stream.end) == (0, 2)


def test_the_order_of_keys_may_differ(tmp_path):
    round_trip(tmp_path, {"a": np.zeros(2), "b": np.zeros(2)})
    got = round_trip(tmp_path, collections.OrderedDict(b=np.full(2, 2.0), a=np.ones(2)))
    assert_same(got, {"a": np.ones(2), "b": np.full(2, 2.0)})


def endless():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"net": {"f": object()}}, "net/f: .* cannot be published"),
        (iter([np.ones(2)]), r"pass model.state_dict\(\) or list\(model.parameters\(\)\)"),
        ({"names": np.array(["a"])}, "names: its values are not numbers"),
        ({"n": 2**70}, "n: its values are not numbers"),
        ({"net": {1.5: 0}}, "net: a key must be a str or an int"),
        ({"nothing": None}, "no values"),
        (endless(), "nested deeper"),
        ({"w": np.broadcast_to(np.uint8(0), limits.SAMPLE_BYTES + 1)}, "over the limit"),
    ],
)
def test_what_cannot_be_published_is_named_and_creates_nothing(tmp_path, value, message):
    with Publisher(tmp_path, "w") as publisher, pytest.raises(SchemaError, match=message):
        publisher.publish(value)
    assert tfstream.streams(tmp_path) == []


def test_a_torch_state_dict_loads_with_no_glue_and_needs_no_torch_to_be_read(tmp_path):
    import torch

    def make():
        layers = [torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5)]
        layers += [torch.nn.Linear(3, 2).to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64)]
        model = torch.nn.Sequential(*layers)
        model[1].weight = model[0].weight
        model.register_buffer("turned", torch.randn(3, 4).to(torch.bfloat16).T)
        model.register_buffer("scale", torch.randn(()).to(torch.bfloat16))
        model.register_buffer("tiny", torch.randn(3).to(torch.float8_e4m3fn))
        model.register_buffer("mask", torch.rand(6) < 0.5)
        model[2].num_batches_tracked += torch.randint(2**62, ())
        return model

    learner, actor = make(), make()
    expected = learner.state_dict(keep_vars=True)  # these require grad
    got = round_trip(tmp_path, expected)
    assert list(got) == list(expected) and got._metadata == expected._metadata
    actor.load_state_dict(got)
    for key, tensor in actor.state_dict().items():
        assert got[key].dtype == tensor.dtype and got[key].shape == tensor.shape
        assert tensor.tolist() == expected[key].tolist(), key
    assert actor[1].weight is actor[0].weight

    with Publisher(tmp_path, "w") as publisher:
        with pytest.raises(SchemaError, match="scale is float16"):
            publisher.publish({**expected, "scale": expected["scale"].half()})
        with pytest.raises(SchemaError, match="mask: only a dense tensor"):
            publisher.publish({**expected, "mask": expected["mask"].to_sparse()})
        with pytest.raises(SchemaError, match="state_dict"):
            publisher.publish(learner)

    del expected["tiny"]
    round_trip(tmp_path, expected, "no-float8")
    program = """
        import sys
        sys.modules.update(dict.fromkeys(sys.argv[2:]))
        import tfstream
        tree = tfstream.Subscriber(sys.argv[1], "no-float8").wait(0, 60)[1]
        print(type(tree["scale"]).__name__, tree["turned"].dtype, tree["turned"].astype(float).tolist())
    """
    assert run(program, tmp_path, "torch") == f"ndarray bfloat16 {learner.turned.tolist()}"
    assert run(program, tmp_path, "torch", "ml_dtypes") == f"ndarray float32 {learner.turned.tolist()}"


def test_a_tree_of_jax_arrays_keeps_its_structure(tmp_path):
    import jax
    import jax.numpy as jnp

    Empty = collections.namedtuple("Empty", [])
    params = {
        "mlp/~/linear_0": {"w": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3), "b": jnp.ones(3)},
        "layers": [(jnp.int32(7), None), (), {}],
        "by_id": {3: jnp.zeros((0, 2)), 1: 0.5},
        "optimizer": (Pair(jnp.ones(()), Empty()),),
    }
    with Publisher(tmp_path, "w") as publisher, Subscriber(tmp_path, "w") as subscriber:
        publisher.publish(params)
        params = jax.tree.map(lambda leaf: leaf * 2, params)  # which also sorts the keys
        got = subscriber.wait(publisher.publish(params), 60)[1]
        with pytest.raises(SchemaError, match=r"^key: "):
            publisher.publish({"key": jax.random.key(0)})
    assert jax.tree.structure(got) == jax.tree.structure(params)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(params), strict=True):
        assert_same(np.array(ours), np.array(theirs))


def test_a_named_tuple_that_the_actor_lacks_is_made_and_nothing_is_imported(tmp_path):
    round_trip(tmp_path, collections.namedtuple("Zen", ["w"], module="this")(1))
    program = "import sys, tfstream; print(tfstream.Subscriber(sys.argv[1], 'w').wait(0, 60), 'this' in sys.modules)"
    assert run(program, tmp_path) == "(0, Zen(w=1)) False"


@pytest.mark.parametrize(
    "change", [('"Pair"]', "1]"), ('"float64",[2,3]', '"float64",[-2,-3]'), ('"array"', '"number"')]
)
def test_a_description_of_no_possible_tree_is_refused(change):
    text = json_form.dumps(schema_for(flatten(Pair(np.ones((2, 3)), 1))[0]))
    old, new = (part.replace('"', '\\"') for part in change)
    assert old in text
    with pytest.raises(SchemaError, match="is not valid"):
        Layout(json_form.loads(text.replace(old, new)), "the stream")
