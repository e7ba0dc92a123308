"""Other projects' files, against what TensorFlow reads from them.

Files of each kind are written here. A corpus of real ones is tested too, where TFRECORD_CORPUS names one.
"""

import csv
import functools
import hashlib
import json

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support import CORPUS
from tests.tfrecord import made
from tests.tfrecord.made import sized
from tests.tfrecord.strategies import bits
from tfstream import SchemaError, tfrecord
from tfstream.cli import main
from tfstream.tfrecord.guess_schema import suggest_schema

KINDS = {name: kind for name, (kind, _, _) in made.FILES.items()}
EXPECTED = {}
if CORPUS:
    EXPECTED = json.loads((CORPUS / "expected.json").read_text())
    sources = csv.DictReader((CORPUS / "SOURCES.tsv").read_text().splitlines(), delimiter="\t")
    KINDS.update({row["path"]: row["kind"] for row in sources if row["path"] in EXPECTED})


@pytest.fixture(scope="module")
def find(tmp_path_factory):
    """A file's path and what is expected of it, by its name."""
    write = functools.cache(functools.partial(made.write, tmp_path_factory.mktemp("made")))
    return lambda name: (CORPUS / name, EXPECTED[name]) if name in EXPECTED else write(name)


def of_kind(kind):
    return pytest.mark.parametrize("name", [name for name in KINDS if KINDS[name] == kind])


def assert_summary(samples, expected, *, present=True):
    """`samples` hold a list of arrays for each key."""
    assert {key for sample in samples for key in sample} == set(expected)
    for key, summary in expected.items():
        arrays = [array for sample in samples for array in sample.get(key, ())]
        data = b"".join(sized(array) if array.dtype == object else array.tobytes() for array in arrays)
        assert (sum(map(len, arrays)), hashlib.sha256(data).hexdigest()) == (summary["values"], summary["sha256"])
        assert not present or sum(key in sample for sample in samples) == summary["present_in"]
        dtype = {"int64": "int64", "float": "float32", "bytes": "object", "none": "float32"}[summary["kind"]]
        assert {array.dtype.name for array in arrays} == {dtype}


@pytest.mark.parametrize("name", KINDS)
def test_payloads(find, name):
    path, expected = find(name)
    payloads = list(tfrecord.records(path))
    assert len(payloads) == expected["records"]
    assert hashlib.sha256(sized(payloads)).hexdigest() == expected["payload_sha256"]
    with tfrecord.File(path) as file:
        assert [file.record(number) for number in range(len(file))] == payloads


@of_kind("example")
def test_examples(find, name):
    path, expected = find(name)[0], find(name)[1]["features"]
    assert_summary([{key: [array] for key, array in s.items()} for s in tfrecord.read(path)], expected)
    assert_summary([tfrecord.load(path)], expected, present=False)
    columns = tfrecord.load(path, suggest_schema(path))
    arrays = {key: [column[n : n + 1].reshape(-1) for n in range(len(column))] for key, column in columns.items()}
    arrays.update({key: column for key, column in columns.items() if isinstance(column[0], np.ndarray)})
    assert_summary([arrays], expected, present=False)
    assert bits(tfrecord.File(path)[:]) == bits(tfrecord.load(path))


@of_kind("sequence")
def test_sequence_examples(find, name):
    path, expected = find(name)
    contexts, lists = zip(*tfrecord.read_sequences(path), strict=True)
    assert_summary([{key: [array] for key, array in c.items()} for c in contexts], expected["features"]["context"])
    assert_summary(lists, expected["features"]["feature_lists"])
    with pytest.raises(SchemaError, match="read_sequences"):
        next(tfrecord.read(path))


@of_kind("opaque")
@pytest.mark.parametrize("read", [tfrecord.read, tfrecord.read_sequences, tfrecord.load])
def test_other_messages_point_to_records(find, name, read):
    with pytest.raises(SchemaError, match=r"record 0 at byte 0.*tfstream\.tfrecord\.records"):
        next(read(find(name)[0]))


@pytest.mark.parametrize("name", KINDS)
def test_inspect_and_tail(find, name):
    path, expected = find(name)
    facts, tail = (CliRunner().invoke(main, [command, str(path), "--json"]) for command in ("inspect", "tail"))
    assert (facts.exit_code, tail.exit_code) == (0, 0), facts.output + tail.output
    assert [json.loads(facts.stdout)[key] for key in ("samples", "message")] == [expected["records"], KINDS[name]]
    assert len(list(map(json.loads, tail.stdout.splitlines()))) == min(expected["records"], 10)


def test_a_folder_of_another_project_holds_other_files_too(tmp_path):
    path, expected = made.write(tmp_path, "tokens.tfrecords")
    made.write(tmp_path, "events.out.tfevents.1")
    made.write(tmp_path, "lists.tfrecord")[0].rename(tmp_path / "_stats.pb")
    for name in ("_SUCCESS", "tokens.index", "vocabulary", f".{path.name}.crc"):
        (tmp_path / name).write_text("0 16\n")
    assert len(list(tfrecord.read(tmp_path))) == expected["records"]


@pytest.mark.skipif(not CORPUS, reason="TFRECORD_CORPUS names no folder of other projects' files")
def test_the_folders_of_the_corpus():
    assert len(list(tfrecord.read(CORPUS / "files/spotify-iris"))) == 6
    assert len(list(tfrecord.read(CORPUS / "files/graphcore-bert"))) == 45
    assert len(list(tfrecord.read_sequences(CORPUS / "files/tft-sequence"))) == 3
    columns = tfrecord.load(CORPUS / "files/ydf-toy/toy.tfe-*")
    assert {array.dtype.name for array in columns["Bool_2"]} == {"int64"}
