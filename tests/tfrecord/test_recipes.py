"""The code in docs/files.md and docs/schema.md runs, and the row that the latter shows is right."""

import os
import re

from tests.adapters.torch.torch_process import apart
from tests.support import blocks_of, run_page
from tfstream.schema import json_form
from tfstream.schema.packer import Packer


def run_files_page(without):
    """Workers must not be forked beside TensorFlow, so the recipes of the two frameworks run in two processes."""
    names = {}
    for block in blocks_of("docs/files.md"):
        if f"tfstream.adapters.{without}" not in block:
            exec(block, names)
    return names


def test_files_and_tf_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "file_dataset" in run_files_page(without="torch")
    assert {"train.tfrecord", "train.tfindex", "train.schema.json"} <= {path.name for path in tmp_path.iterdir()}


@apart
def test_files_and_pytorch(tmp_path):
    before = os.getcwd()
    os.chdir(tmp_path)
    try:
        assert run_files_page(without="tensorflow")["epoch"] == 1
    finally:
        os.chdir(before)


def test_schema(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (text,), (row,) = blocks_of("docs/schema.md", "json"), blocks_of("docs/schema.md", "text")
    packed = Packer(json_form.loads(text)).row(run_page("docs/schema.md")["sample"])
    assert packed == bytes.fromhex(re.sub(r"(head|tail):.*", "", row))
