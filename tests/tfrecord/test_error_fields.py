"""Errors carry their parts as attributes, so that no caller has to parse a message."""

import pickle

import pytest

from tests.tfrecord import wire
from tfstream import tfrecord
from tfstream.tfrecord.index import DamagedIndex, read_index
from tfstream.tfrecord.io.scan import DamagedFile


def test_a_damaged_file_gives_the_record_the_byte_and_the_reason(tmp_path):
    path = wire.save(tmp_path / "a: b.tfrecord", [b"one", b"two"])
    path.write_bytes(path.read_bytes().replace(b"two", b"twO"))
    with pytest.raises(DamagedFile) as caught:
        list(tfrecord.records(path))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.record, error.position, error.reason) == (1, 19, "its CRC does not match")
        assert str(error) == f"{path}: record 1 at byte 19: its CRC does not match"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("words\n", "it is not an index: could not convert"),
        ("0 20 1\n", "it is not an index: its lines have 3 numbers"),
        ("0 20\n21 20\n", "it is damaged at line 2"),
    ],
)
def test_a_damaged_index_gives_the_reason(tmp_path, text, reason):
    path = tmp_path / "a.tfindex"
    path.write_text(text)
    with pytest.raises(DamagedIndex, match=r"a\.tfindex") as caught:
        read_index(str(path))
    assert caught.value.reason.startswith(reason)
