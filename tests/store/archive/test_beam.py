"""Apache Beam reads our shards. It pins protobuf and numpy, so it has an environment of its own."""

import os
import subprocess

import tfstream
from tests.isolated import run_isolated
from tests.programs import missing
from tests.store.archive.streams import archive_of

PIPELINE = """
import sys
import apache_beam as beam

# The runner that needs no download.
with beam.Pipeline("FnApiRunner") as pipeline:
    (
        pipeline
        | beam.io.ReadFromTFRecord(sys.argv[1], validate=True)
        | beam.Map(bytes.hex)
        | beam.io.WriteToText(sys.argv[2], shard_name_template="")
    )
"""


def run_pipeline(python, pattern, output):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, "-c", PIPELINE, pattern, output], check=True, env=environment, cwd=output.parent)


def test_beam_reads_every_sealed_shard(tmp_path):
    python = os.environ.get("TFSTREAM_BEAM_PYTHON", "/opt/tfstream-tools/beam/bin/python")
    if not os.path.exists(python):
        missing("Apache Beam is not installed: set TFSTREAM_BEAM_PYTHON to a Python that has it")
    archive_of(tmp_path / "root", f"file://{tmp_path}/archive", 1, 200, 500)
    run_isolated(run_pipeline, python, f"{tmp_path}/archive/s/*.tfrecord", tmp_path / "payloads")
    payloads = [bytes.fromhex(line) for line in (tmp_path / "payloads").read_text().split()]
    assert len(payloads) == 500
    assert sorted(payloads) == sorted(tfstream.tfrecord.records(tmp_path / "root" / "s"))
