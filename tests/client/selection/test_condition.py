"""The language of conditions: its results against Python's own, and its errors."""

import itertools
import math
import pickle

import ml_dtypes
import numpy as np
import pytest

import tfstream
from tests.client.reading import write
from tfstream import Field
from tfstream.client.selection.condition import Condition
from tfstream.client.selection.inputs import Inputs
from tfstream.schema.schema import Schema

INTEGERS = [0, 1, -1, 3, 127, -128, 255, 256, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1]
FLOATS = [0.0, 0.5, -2.5, 255.0, 2.0**24, 2.0**53, 2.0**63, 2.0**64, math.inf, -math.inf, math.nan]
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]


def values_of(dtype):
    if "float" in dtype:
        with np.errstate(over="ignore"):
            return np.array(FLOATS).astype(Field(dtype).dtype)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([n for n in INTEGERS if low <= n <= high], dtype)


def plain(column):
    return (column.astype(float) if column.dtype.kind in "fV" else column).tolist()


def judge(where, **columns):
    condition = Condition.parse(where)
    plan = condition.plan(Schema.of({key: Field(column.dtype) for key, column in columns.items()}))
    return plan.judge(Inputs(len(next(iter(columns.values()))), columns)).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_comparisons_with_literals_are_exact(dtype):
    column = values_of(dtype)
    literals = [*INTEGERS, 2**64, -(10**30), *FLOATS[:8], "1e999", "-1e999", "1e-320", "(1e999 - 1e999)"]
    wheres = [f"x {op} {value}" for op in COMPARISONS for value in literals]
    wheres += [f"{value} < x" for value in literals] + [f"x in [{value}]" for value in literals]
    for where in [*wheres, f"x in {INTEGERS}", f"x not in {FLOATS[:8] + INTEGERS[8:]}", "-x < 0", "abs(x) > 127"]:
        assert judge(where, x=column) == [eval(where, {"x": x}) for x in plain(column)], where


@pytest.mark.parametrize("dtypes", list(itertools.combinations_with_replacement(DTYPES[:6] + DTYPES[7:], 2)), ids=str)
def test_two_fields_compare_and_calculate_exactly(dtypes):
    a, b = (column.ravel() for column in np.meshgrid(*map(values_of, dtypes)))
    wheres = [f"a {op} b" for op in COMPARISONS]
    if "float" not in dtypes[1]:
        wheres += ["a + b > 200", "a - b < 0", "a * b % 7 == 1", "b != 0 and a // b == -1", "b != 0 and a % b == 1"]
    for where in wheres:
        wanted = [eval(where, {"a": x, "b": y}) for x, y in zip(plain(a), plain(b), strict=True)]
        assert judge(where, a=a, b=b) == wanted, where
        assert [judge(where, a=a[n : n + 1], b=b[n : n + 1])[0] for n in (1, 3)] == wanted[1:4:2], where


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_float_is_compared_as_the_field_would_store_it(dtype):
    column = np.array([0.1, 0.3]).astype(dtype)
    for where in ("x == 0.1", "x <= 0.1", "not x > 0.1", "x in [0.1, 7]", "-x == -0.1", "abs(x) <= 1 / 10"):
        assert judge(where, x=column) == [True, False], where


def test_division_by_zero_and_nan():
    columns = {"a": np.array([1, 0, 4]), "b": np.array([0, 0, 2]), "x": np.array([math.nan, 0, 1])}
    assert judge("a / b > 1", **columns) == [True, False, True]
    assert judge("a // b >= 0 or a % b >= 0", **columns) == [False, False, True]
    assert judge("x != x", **columns) == [True, False, False]
    assert judge("x", **columns) == [False, False, True]
    assert judge("a ** 9999 == inf", **columns) == [False, False, True]


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    columns = {
        "episode_id": np.array([2**64 - 1, 2**64 - 2, 5], np.uint64),
        "step": [0, 0, 0],
        "is_last": [True, True, False],
        "version": [1, 2, 3],
        "info": {"success": [True, False, True]},
        "cam": {"left-id": [7, 8, 9]},
        "next.done": [False, True, False],
        "pair": ([1, 2, 3], [4, 5, 6]),
        "episode": {"mood": [1, 0, 0]},
        "task": ["pick cup", "pour", ""],
        "raw": ["é".encode(), b"a\0", b"a"],
        "label": [0, 1, -1],
        "obs": np.zeros((3, 2)),
        "wave": np.zeros(3, np.complex64),
    }
    write(root, "s", columns, schema={"label": Field("int8", labels=["cat", "dog"])})
    stream = tfstream.open(root, "s")
    stream.annotate(2**64 - 1, mixed=2, seed=2**63 + 1, who="cat", flag=True)
    stream.annotate(2**64 - 2, mixed="two", seed=2**63, who="pour", flag=False)
    return stream


@pytest.mark.parametrize(
    ("where", "offsets"),
    {
        "info.success": [0, 2],
        "info['success'] == True": [0, 2],
        'field("cam/left-id") > 7': [1, 2],
        "next.done": [1],
        "pair[1] == 5": [1],
        "episode.mood": [0],
        "task": [0, 1],
        "task >= 'po'": [1],
        "task == b'pour'": [1],
        "'cup' in task": [0],
        "raw == 'é'": [0],
        "raw == b'a\\0'": [1],
        "raw in ['a']": [2],
        "raw < task": [1],
        "label == 'dog'": [1],
        "label != 'dog'": [0, 2],
        "label in ['cat', -1]": [0, 2],
        "label == episode.who": [0],
        "task == episode.who": [1],
        "version is None": [],
        "version in []": [],
        "(version > 1) & info.success | (version == 1)": [0, 2],
        "~info.success": [1],
        "~episode.flag": [1, 2],
        "(version > 1) + info.success == 2": [2],
        "\n   version > 1  # the old ones are bad\r\n\tand info.success\n": [2],
        "episode.id == 2**64 - 1": [0],
        "episode.id > 5": [0, 1],
        f"episode.id in {[*range(-10_000, 10_000), 2**64 - 2]}": [1, 2],
        "episode.mixed > 1": [0],
        "episode.mixed > 'a'": [1],
        "episode.mixed != 2": [1, 2],
        "not episode.mixed < 5": [1, 2],
        "episode.mixed not in (2, 'two')": [2],
        "episode.mixed + 1 == 3": [0],
        "episode.mixed ** 0 == 1": [0],
        "episode.mixed == episode.mixed": [0, 1],
        "episode.mixed is None": [2],
        "episode.seed == 2**63 + 1": [0],
        "episode.seed % 2 == 0": [1],
        "episode.never < 1 or episode.never >= 1 or episode.never == ''": [],
        "not episode.length > 5": [0, 1],
        "not episode.complete": [2],
    }.items(),
    ids=lambda value: str(value)[:40],
)
def test_what_conditions_select(stream, where, offsets):
    assert stream.read(where=where).offsets.tolist() == offsets


@pytest.mark.parametrize(
    ("where", "place", "words"),
    [
        ("verison > 1", "verison", "Did you mean version"),
        ("task == 'é' and success", "success", "Did you mean info.success"),
        ("version > 1 and\n  length > 1", "length", "Did you mean episode.length"),
        ("info/success", "info", "is a group"),
        ("field('cam/left_id') > 1", "field('cam/left_id')", "field('cam/left-id')"),
        ("info.success == true", "true", "Did you mean True"),
        ("task == pour", "pour", "A string needs quotes"),
        ("obs > 1", "obs", "only scalar fields"),
        ("obs[0] > 1", "obs[0]", "only scalar fields"),
        ("wave == 0", "wave", "complex64"),
        ("task > 1", "1", "compared with a string"),
        ("'1' == version", "'1'", "compared with a number"),
        ("version == task", "task", "compared with a number"),
        ("version in [1, 'a']", "'a'", "compared with a number"),
        ("label == 'dgo'", "'dgo'", "Did you mean 'dog'"),
        ("episode.total_reward > 1", "episode.total_reward", "needs a field reward"),
        ("episode.terminated", "episode.terminated", "needs a field is_terminal"),
        ("episode.started > 1", "episode.started", "facts are"),
        ("version = 1", "=", "write =="),
        ("task == 'a=b' AND version > 1", "AND", "lower case"),
        ("version > 1 && version < 3", "&&", "write `and`"),
        ("version > 1 & version < 3", "1 & version", "Write `and`"),
        ("version & 1", "1", "Write `and`"),
        ("task == \u201cpour\u201d", "\u201c", "typographic"),
        ("`cam/left-id` > 1", "`", "field("),
        ("version > @oldest", "@o", "variables"),
        ("episode.who == None", "None", "is None"),
        ("episode.flag is True", "True", "Write =="),
        ("version == 1 or 2", "2", "not a condition"),
        ("version == (1 or 2)", "1 or 2", "in [...]"),
        ("version == [1, 2]", "[1, 2]", "follow `in`"),
        ("task in ('pour')", "'pour'", "needs a list"),
        ("version in [np.int64(1)]", "np.int64(1)", "tolist"),
        ("(version > 1", "(", "no partner"),
        ("version > > 1", ">", "invalid syntax"),
        ("version) or (version", "version) or (version", "not one condition"),
        ("version / 0 > 1", "0", "divides by zero"),
        ("version < 9**9**9", "9**9**9", "256 bits"),
        ("task == 'a' * 10**10", "'a'", "arithmetic needs numbers"),
        ("__import__('os').getpid()", "__import__('os').getpid()", "only calls"),
        ("[x for x in task]", "[x for x in task]", "has only"),
        ("version\0", "\\x00", "cannot be"),
    ],
)
def test_an_error_points_at_its_place(stream, where, place, words):
    with pytest.raises(tfstream.RefusedError) as raised:
        stream.episodes(where)
    problem, text, carets = str(raised.value).split("\n")
    assert words in problem
    assert text[carets.index("^") : len(carets)] == place


@pytest.mark.parametrize(
    "where",
    [
        "",
        7,
        "x" * (2**20 + 1),
        "(" * 500 + "x" + ")" * 500,
        "not " * 100_000 + "x",
        "-" * 100_000 + "x",
        "x" + " + 1" * 100,
        "x" + "+1" * 400_000,
        "x" + ".y" * 400_000,
        "x" + "()" * 400_000,
        " or ".join(["x == 1"] * 5000),
        "x < 0x" + "f" * 100_000,
        "x == '" + "\\'" * 400_000,
        "x == '\x1b[2J' +",
    ],
    ids=lambda where: ascii(where)[:20],
)
def test_what_is_past_a_limit_is_refused_in_a_short_message(where):
    with pytest.raises(ValueError, match="where") as raised:
        Condition.parse(where)
    assert len(str(raised.value)) < 600 and "\x1b" not in str(raised.value)


def test_what_a_condition_tells_its_callers():
    assert Condition.parse(None) is None
    condition = Condition.parse("episode.length > 1 and episode.good", [3, 2**64 - 1])
    assert condition.needs_complete and condition.uses_annotations
    assert pickle.loads(pickle.dumps(condition)) == condition != Condition.parse(condition.where)
    number = Field("int64")
    condition.check(Schema.of({"episode_id": number, "step": number, "episode": {"length": number, "good": number}}))
    assert not condition.needs_complete and not condition.uses_annotations
    for condition in (Condition.parse(None, [1]), Condition.parse("episode.hash < 0.1")):
        with pytest.raises(tfstream.SchemaError, match="no episodes"):
            condition.check(Schema.of({"n": number}))
