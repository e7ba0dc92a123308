"""Whatever happens to the last entry of the newest journal, its samples keep their offsets and are stored once."""

import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.faults.simdisk import UnsyncedDisk
from tfstream import CorruptionError, Producer, tfrecord
from tfstream.cli import main
from tfstream.store.format import shard_files
from tfstream.store.format.layout import JOURNAL, OPEN, StreamFolder
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.shard_writer import ShardWriter

COUNT = 1001


def steps(start, stop):
    return {"episode_id": np.zeros(stop - start, int), "step": np.arange(start, stop)}


@pytest.fixture
def folder(tmp_path):
    """A stream as a kill leaves it after two commits. Its last entry begins at the byte `folder.entry`."""
    folder = StreamFolder(tmp_path / "root", "s")
    with Producer(tmp_path / "live", "s") as producer:
        producer.send_batch(steps(0, 1))
        producer.flush()
        folder.entry = (tmp_path / "live/s" / folder.file(0, JOURNAL).name).stat().st_size
        producer.send_batch(steps(1, COUNT))
        producer.flush()
        shutil.copytree(tmp_path / "live", folder.root)
        folder.covered = RootSource(folder.root, "s").shards()[0].size
    return folder


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def flip(path, byte):
    data = bytearray(path.read_bytes())
    data[byte] ^= 1
    path.write_bytes(data)


def stored(folder):
    return tfstream.open(folder.root, "s").read()["step"].tolist()


def recover(folder, disk=None):
    writer = ShardWriter(folder, disk or UnsyncedDisk(), lambda first: None)
    writer.close()
    return writer.journal


def numbers(journal):
    return [producer.number for producer in journal.successor().producers]


def without_trailer(folder):
    os.truncate(folder.file(0, OPEN), folder.covered)


class Full(UnsyncedDisk):
    def free(self, path):
        return 0


@pytest.mark.parametrize("by", ["recovery", "repair"])
@pytest.mark.parametrize("byte", [2, 30, 17_000])
def test_a_flipped_bit_is_reported_read_past_and_undone(folder, byte, by):
    flip(folder.file(0, JOURNAL), folder.entry + byte)
    checked = run("verify", folder.root)
    assert checked.exit_code == 1 and "last entry is damaged" in checked.output
    assert stored(folder) == list(range(COUNT))
    assert [len(episode.offsets) for episode in tfstream.open(folder.root, "s").episodes()] == [COUNT]
    if by == "repair":
        assert "no offset is lost" in run("repair", "--yes", folder.root).output
    assert numbers(recover(folder, Full())) == [COUNT]  # so its producer's resends are trimmed
    assert stored(folder) == list(range(COUNT))
    assert run("verify", folder.root).exit_code == 0


@pytest.mark.parametrize("written", [0, 5, 4096])
def test_a_kill_before_the_entry_is_whole_raises_no_alarm_and_leaves_nothing_behind(folder, written):
    os.truncate(folder.file(0, JOURNAL), folder.entry + written)
    assert run("verify", folder.root).output.endswith("ok, 1 records\n")
    assert stored(folder) == [0]
    assert numbers(recover(folder)) == [COUNT]
    assert stored(folder) == list(range(COUNT)) and not folder.damaged.exists()


def test_with_no_room_for_a_copy_a_commit_that_has_no_entry_is_left_to_be_sent_again(folder):
    os.truncate(folder.file(0, JOURNAL), folder.entry)
    assert numbers(recover(folder, Full())) == [1]
    assert stored(folder) == [0]


def test_a_flipped_bit_with_no_trailer_is_damage_and_repair_brings_the_samples_back(folder):
    without_trailer(folder)
    flip(folder.file(0, JOURNAL), -6)
    for attempt in (recover, stored):
        with pytest.raises(CorruptionError, match="last entry is damaged"):
            attempt(folder)
    assert run("verify", folder.root).exit_code == 1
    assert run("repair", "--yes", folder.root).exit_code == 0
    assert stored(folder) == list(range(COUNT))


def test_an_entry_that_is_cut_short_and_has_no_trailer_leaves_its_records_aside(folder):
    without_trailer(folder)
    os.truncate(folder.file(0, JOURNAL), folder.entry + 4096)
    assert numbers(recover(folder)) == [1]
    [report] = json.loads(run("verify", "--json", folder.root).output)
    [kept] = report["cut"]
    assert report["ok"] and [int(sample["step"][0]) for sample in tfrecord.read(kept)] == list(range(1, COUNT))


@pytest.mark.parametrize("lost", ["entries", "header"])
def test_a_journal_that_has_lost_more_is_damage_and_repair_brings_the_samples_back(folder, lost):
    if lost == "entries":
        os.truncate(folder.file(0, JOURNAL), shard_files.open_journal(folder, 0).size)
    else:
        os.truncate(folder.file(0, JOURNAL), shard_files.open_journal(folder, 0).size - 5)
    with pytest.raises(CorruptionError, match="tfstream repair"):
        recover(folder)
    assert run("verify", folder.root).exit_code == 1
    assert run("repair", "--yes", folder.root).exit_code == 0
    assert stored(folder) == list(range(COUNT))
