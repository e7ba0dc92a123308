"""No reader keeps a deleted shard's disk space, and none takes the zeros that it is left with for samples."""

import contextlib
import itertools
import os
import shutil
import sys

import numpy as np
import pytest

import tfstream
from tests.faults.simdisk import UnsyncedDisk
from tests.support import wait_until
from tfstream import ExpiredError, Producer
from tfstream.store.format.layout import JOURNAL, SEALED, StreamFolder
from tfstream.store.read import mmaps
from tfstream.store.write.housekeeping import retention


def fill(target, width=4096, count=20):
    with Producer(target, "s") as producer:
        x = np.ones((count, width), np.uint8)
        producer.send_batch({"x": x, "y": np.ones(count), "episode_id": [0] * count, "step": range(count)})


def blocks(file):
    return os.fstat(file.fileno()).st_blocks


def test_an_idle_replay_keeps_no_space_and_goes_on(serve):
    daemon = serve(shard={"max_bytes": "100KiB"}, retention={"max_bytes": "300KiB"})
    fill(daemon.ingest)
    folder = StreamFolder(daemon.root, "s")
    replay = tfstream.Replay(daemon.root, "s", batch_size=64, timeout=60)
    replay.sample()
    with open(next(folder.path.glob("*.open")), "rb") as shard, open(folder.file(0, JOURNAL), "rb") as journal:
        fill(daemon.ingest, count=200)
        wait_until(lambda: blocks(shard) == blocks(journal) == 0, what="the space to be freed")
    batch = replay.sample()
    assert batch["x"].all() and batch.offsets.min() >= 20


@pytest.mark.parametrize("holder", ["hard link", "another program"])
def test_what_is_not_only_a_readers_is_left_whole(tmp_path, holder):
    fill(tmp_path)
    folder, stream = StreamFolder(tmp_path, "s"), tfstream.open(tmp_path, "s")
    content = folder.file(0, SEALED).read_bytes()
    if holder == "hard link":
        stream.take([3, 1])
        os.link(folder.file(0, SEALED), tmp_path / "backup")
    with open(folder.file(0, SEALED), "rb") as file:
        retention.delete(folder, 0, UnsyncedDisk())
        assert file.read() == content


@pytest.mark.parametrize(("width", "few"), [(16, 64), (4096, 64), (4096, 0)])
def test_a_shard_that_is_emptied_at_any_moment_of_a_draw_gives_its_samples_or_a_gap(tmp_path, monkeypatch, width, few):
    monkeypatch.setattr(mmaps, "_FEW_SHARDS", few)
    fill(tmp_path / "original", width)
    outcomes = []
    for moment in itertools.count():
        shutil.rmtree(tmp_path / "root", ignore_errors=True)
        folder = StreamFolder(shutil.copytree(tmp_path / "original", tmp_path / "root"), "s")
        events = itertools.count()

        def delete(frame, event, argument, folder=folder, events=events, moment=moment):
            if event == "c_call" and next(events) == moment:
                retention.delete(folder, 0, UnsyncedDisk())

        with contextlib.closing(tfstream.open(folder.root, "s")) as stream:
            stream.take([7, 3, 11])
            sys.setprofile(delete)
            try:
                batch = stream.take([7, 3, 11])
                outcomes.append((bool(batch["x"].all()), batch["y"].sum(), *batch["step"].tolist()))
            except ExpiredError as error:
                outcomes.append((error.start, error.stop))
            finally:
                sys.setprofile(None)
        if next(events) <= moment:
            break
    assert set(outcomes) == {(3, 20), (True, 3.0, 7, 3, 11)}
