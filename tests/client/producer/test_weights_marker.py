"""Only a Publisher makes a stream of weights."""

import subprocess

import pytest

import tfstream
from tests.client.weights.versions import publish
from tests.support import COMMAND


def test_a_producer_cannot_create_one(tmp_path):
    with tfstream.Producer(tmp_path, "s") as producer, pytest.raises(tfstream.SchemaError, match="use a Publisher"):
        producer.send({"tfstream.tree": 1})
    assert not tfstream.streams(tmp_path)


def test_forward_refuses_one(tmp_path):
    publish(tmp_path, "w", [0])
    command = [*COMMAND, "forward", tmp_path, tmp_path, "w", "--to", "copy", "--no-follow"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "stream of weights" in result.stderr
    assert list(tfstream.streams(tmp_path)) == ["w"]
