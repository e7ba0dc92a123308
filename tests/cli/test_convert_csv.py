"""A CSV file as people save it gives the result of a clean one, or a message that names the cause."""

import csv
import gzip
import io
import os
from pathlib import Path

import numpy as np
import pytest

import tfstream
from tests.cli.test_convert import convert, refused
from tfstream import tfrecord

CLEAN = "id,name,x,ok\n1,Zoë,1.5,true\n2,b c,-2.25,false\n"
EXPECTED = {"id": [1, 2], "name": ["Zoë", "b c"], "x": [1.5, -2.25], "ok": [True, False]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, options="", name="in.csv"):
    """The columns as lists, and the notes as one text."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    notes = convert(f"{name} out.tfrecord --overwrite {options}")["notes"]
    return {key: column.tolist() for key, column in tfrecord.load("out.tfrecord").items()}, "\n".join(notes)


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last break": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "sep": "\ufeffsep=;\r\n" + SEMICOLONS,
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n") + ",,,\n",
    "spaces": CLEAN.replace(",", " , ").replace("b c", '"b c"'),
    "quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "index": ",id,name,x,ok\n0,1,Zoë,1.5,True\n1,2,b c,-2.25,False\n",
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "title": "Results,,,\n\n# saved at noon\n" + CLEAN,
    "spelling": "id,name,x,ok\n+1,Zoë,15E-1,TRUE\n2,b c,-2.250,FALSE\n",
    "restarted": CLEAN.replace("\n2", "\n\nid,name,x,ok\n2"),
    "joined": "\ufeff" + CLEAN.replace("\n2", '\n\ufeff"id",name,x,ok\n2'),
    "german": SEMICOLONS.replace("true", "WAHR").replace("false", "FALSCH"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_it_is_read_as_the_clean_one(how):
    found, _ = read(SAVED[how])
    assert repr(found) == repr(EXPECTED)


@pytest.mark.parametrize(
    ("cells", "values", "note"),
    [
        ("007 12", None, "v: it has '007'"),
        ("18446744073709551615 1", [2**64 - 1, 1], ""),
        ("-9223372036854775808 1", [-(2**63), 1], ""),
        ("18446744073709551615 -1", None, "64 bits"),
        (f"{10**50} 1", None, "64 bits"),
        ("9007199254740993 0.5", None, "would round 9007199254740993"),
        ("9007199254740993 NA", None, "would round"),
        ("1e999 1", None, "it has '1e999'"),
        ("1 NA ", [1.0, np.nan, np.nan], "became NaN"),
        ("true ", [1.0, np.nan], "became NaN"),
        ("NA None", None, ""),
        ("a\t b", None, "spaces around their text, which were kept"),
        ("nan -Inf 1.000000000000000056e-01", [np.nan, -np.inf, 0.1], ""),
        ("1,234 5", None, "may separate thousands"),
        ("1,234 0,5", [1.234, 0.5], "decimal commas"),
        ("1,23E-05 #NV", [1.23e-5, np.nan], "became NaN"),
        ("1,23E-05 #DIV/0! #WERT!", None, "it has '#DIV/0!'"),
        ("absent 1 2", None, "it has 'absent'"),
        ("1,234.5 5", None, "it has '1,234.5'"),
        ("2030-01-31 2030-02-30", None, "does not exist"),
        ("01/02/2030 02/01/2030", None, ""),
        ("2030-01-31 ", np.array(["2030-01-31", "NaT"], "M8[D]").tolist(), "NaT"),
        ("2030-01-31T12:00+01:00", np.array(["2030-01-31T11:00"], "M8[us]").tolist(), "UTC"),
        ("2030-01-31T12:00:00.000000001", np.array(["2030-01-31T12:00:00.000000001"], "M8[ns]").tolist(), ""),
    ],
)
def test_a_value_is_exact_or_stays_text(cells, values, note):
    found, notes = read("k,v\n" + "".join(f'a,"{cell}"\n' for cell in cells.split(" ")))
    assert repr(found["v"]) == repr(values or cells.split(" ")) and note in notes


def test_a_column_that_changes_after_many_blocks():
    rows = "".join(f"{n},{n},{n},{n}\n" for n in range(30_000))
    found, notes = read(f"a,b,c,d\n{rows}0.5,broken,,1\n")
    assert found["a"][-2:] == [29_999.0, 0.5] and found["b"][-2:] == ["29999", "broken"]
    assert np.isnan(found["c"][-1]) and found["d"] == [*range(30_000), 1] and "b: it has 'broken'" in notes


def test_a_point_among_decimal_commas_may_separate_thousands():
    found, notes = read("a;b\n1.234;0,5\n7;1,5\n")
    assert found == {"a": ["1.234", "7"], "b": [0.5, 1.5]} and "thousands" in notes
    assert read("a;b\n1.234;1,234\n")[0] == {"a": ["1.234"], "b": [1.234]}


def test_headers():
    found, notes = read("x,,x,arm/q\n1,2,3,4\n", "--fields x,column_1,x_2")
    assert found == {"x": [1], "column_1": [2], "x_2": [3]} and "renamed" in notes
    assert read("1.5 2\n3 4\n")[0] == {"column_0": [1.5, 3.0], "column_1": [2, 4]}
    assert read("a,\nx,y\n")[0] == {"a": ["x"], "column_1": ["y"]}
    assert read("# a,b\n1,2\n")[0] == {"a": [1], "b": [2]}
    assert read(",0,1\n0,5,6\n")[0] == {"0": [5], "1": [6]}
    assert read("cat,1\ndog,2\n", "--no-header")[0] == {"column_0": ["cat", "dog"], "column_1": [1, 2]}
    assert "--header or --no-header" in refused("in.csv other.tfrecord")
    assert read("cat,1\ndog,2\n", "--header")[0] == {"cat": ["dog"], "1": [2]}
    assert read('a\tb\n"Hi" he said\t1\n', name="in.tsv")[0] == {"a": ['"Hi" he said'], "b": [1]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "Windows-1252"),
        (b"t,x\ns,m\n0.0,1.0\n1.0,2.0\n", "line 2 has text above columns of numbers"),
        (b"t,x,f\n,m/s2,1/s\n0,1,2\n", "line 2 has text above columns of numbers"),
        (b"x\n" + b"1\n" * 200 + b"1,5\n", "sep=;"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (b"a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells"),
        (b'a,b\n1,"x\n2,y\n', "line 2 has a stray quote"),
        (b"a,b\n", "no rows"),
        (b"", "is empty"),
        (gzip.compress(CLEAN.encode())[:-12], "cannot be read as CSV"),
    ],
)
def test_it_is_refused_with_the_cause(content, cause):
    Path("in.csv").write_bytes(content)
    assert cause in refused("in.csv out.tfrecord")


def test_one_column_with_decimal_commas():
    assert read("Wert\n1,5\n2\n3,75\n")[0] == {"Wert": [1.5, 2, 3.75]}


def test_only_a_header_is_skipped():
    found, notes = read("t,x\n" + "t,x\n".join(f"{n},0.5\n" * 20_000 for n in range(4)))
    assert found["t"] == np.repeat(range(4), 20_000).tolist() and "line 20002" in notes
    assert read("word\na\nword\n")[0] == {"word": ["a", "word"]}
    assert read("t,x\ns,m\n0,1\n", "--header")[0] == {"t": ["s", "0"], "x": ["m", "1"]}


def test_random_tables_keep_their_values():
    rng = np.random.default_rng(0)
    for _ in range(25):
        count = int(rng.integers(1, 9))
        table = {
            "i": rng.integers(-(2**63), 2**63, count).tolist(),
            "f": (rng.standard_normal(count) * 10.0 ** rng.integers(-300, 300, count)).tolist(),
            "s": ["x" + "".join(rng.choice(list('a,;\t|" \n\\é#'), 5)) for _ in range(count)],
        }
        text = io.StringIO()
        writer = csv.writer(text, delimiter=rng.choice(list(",;\t|")), quoting=int(rng.integers(3)))
        writer.writerows([table, *zip(*table.values(), strict=True)])
        assert read(text.getvalue())[0] == table, text.getvalue()


def test_a_folder_of_files():
    os.mkdir("in")
    Path("in/run_10.csv").write_text("b,a\n0.5,3\n")
    Path("in/run_2.csv").write_text("a;b\n1;1\n2;2\n")
    Path("in/notes.txt").write_text("by hand")
    assert "notes.txt" in str(convert("in out.tfrecord")["notes"])
    assert repr(tfrecord.load("out.tfrecord")["b"].tolist()) == "[1.0, 2.0, 0.5]"
    Path("in/run_11.csv").write_text("a,c\n1,2\n")
    assert "only one has b, c" in refused("in other.tfrecord")


@pytest.mark.parametrize("options", ["--episode-start first", "--episode-end done --fields x", "--episodes"])
def test_episodes(options):
    Path("in.csv").write_text("episode_id,first,done,x\n7,1,false,0\n7,0,true,1\n9,1,true,2\n")
    convert(f"in.csv root --stream s {options}")
    episodes = tfstream.open("root", "s").episodes()
    assert [(episode.offsets.tolist(), episode.complete) for episode in episodes] == [([0, 1], True), ([2], True)]
