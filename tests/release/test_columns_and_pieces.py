"""A release's code passes over column files and reads large samples, and its daemon serves what selecting needs."""

import shutil

import numpy as np

import tfstream
from tests.client.reading import damage
from tests.release.test_release import release
from tests.store.read.test_columns import COUNT, KEPT, SHARD, files, model, scan, send
from tests.store.repair.test_repair import mend
from tfstream.client.sources.opening import open_source

__all__ = ["release"]

READ_FILES = """
import glob, sys, tfstream
folder = sys.argv[1] + "/s"
for paths in (folder, folder + "/*.*", sorted(glob.glob(folder + "/0*"))):
    assert sum(1 for _ in tfstream.tfrecord.records(paths)) == int(sys.argv[2])
"""
READ_LARGE = """
import sys, tfstream
batches = list(tfstream.Reader(sys.argv[1], "s", batch_size=1, follow=False, timeout=60))
assert [(batch["x"].size, batch["x"].max()) for batch in batches] == [(9 << 20, 1), (9 << 20, 2)]
assert next(tfstream.Reader(sys.argv[1], "s", batch_size=2, fields=["t"], timeout=60))["t"].tolist() == [1, 2]
"""


def test_its_code_passes_over_column_files_and_its_daemon_gives_columns_and_gaps(release, tmp_path):
    root = tmp_path / "root"
    send(root, shard_bytes=SHARD)
    assert len(files(root)) == 3
    release.run("-c", READ_FILES, root, COUNT)
    damage(root, "s", 50)
    release.run("-m", "tfstream", "repair", root, "--yes")  # it leaves that shard's column file, which is then stale
    left = model(KEPT, [t for t in range(COUNT) if t != 50])
    assert scan(root, KEPT) == left
    with release.daemon(tmp_path) as daemon:
        assert scan(daemon.reader, KEPT) == left
        source = open_source(daemon.reader, "s", timeout=60)
        assert source.gaps(0, COUNT) == [(50, 51)]
        assert source.times(np.arange(2)).tolist() == [-1, -1]
    assert [(plan.first, plan.rewrite) for plan in mend(root / "s")] == [(41, False)]


def test_its_reader_gets_large_samples_from_todays_daemon(release, daemon):
    with tfstream.Producer(daemon.ingest, "s") as producer:
        for t in (1, 2):
            producer.send({"t": t, "x": np.full(9 << 20, t, np.uint8)})
    release.run("-c", READ_LARGE, daemon.reader)
    shutil.rmtree(daemon.root)
