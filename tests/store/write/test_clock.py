"""A clock that is wrong for a while neither deletes fresh samples, nor keeps old ones, nor misplaces later times."""

import os
import time

import pytest

from tests.faults.simdisk import UnsyncedDisk
from tfstream import Field
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import JOURNAL, SEALED, StreamFolder
from tfstream.store.policy import Policy
from tfstream.store.read.root_source import RootSource
from tfstream.store.repair import verify
from tfstream.store.repair.repair_stream import Repair
from tfstream.store.write.housekeeping import sealing
from tfstream.store.write.housekeeping.retention import Retention
from tfstream.store.write.shard_writer import Piece, ShardWriter
from tfstream.tfrecord.codec import framing

MINUTE = 60 * 10**9
HOUR = 60 * MINUTE
DAY = 24 * HOUR
YEAR = 365 * DAY
START = 1_800_000_000 * 10**9
TO_1970 = -START


class Host:
    """A writer and its retention, which keeps a week. Its wall clock is `error` off the true time, `now`."""

    def __init__(self, root, monkeypatch):
        self.folder, self._disk, self._patch = StreamFolder(root, "s"), UnsyncedDisk(), monkeypatch.setattr
        self.now, self.error, self._writer = START, 0, None
        self.folder.path.mkdir()
        self._patch("tfstream.store.fs.clock.uptime", lambda: self.now - self._booted + 1)
        self._patch(time, "time_ns", lambda: self.now + self.error)
        self.reboot()

    def reboot(self, boot=None):
        self._booted = self.now
        self._patch("tfstream.store.fs.clock.BOOT", os.urandom(16) if boot is None else boot)
        self.restart()

    def restart(self):
        self.close()
        self._writer = ShardWriter(self.folder, self._disk, self._seal, time.time_ns)
        self._retention = Retention(self.folder, self._disk)

    def _seal(self, first):
        sealing.seal(self.folder, first, self._disk)
        os.utime(self.folder.file(first, JOURNAL), ns=(time.time_ns(),) * 2)

    def close(self):
        if self._writer is not None:
            self._writer.close()

    def commit(self, count=1, *, error=None, seal=False):
        """One sample a minute. Returns a true time just before each."""
        usual, times = self.error, []
        self.error = usual if error is None else error
        if not self._writer.exists:
            self._writer.set_schema(Schema.of({"x": Field(bytes)}))
        for _ in range(count):
            self.now += MINUTE
            times.append(self.now - 10**9)
            end = self._writer.journal.map.end
            self._writer.append([Piece(framing.frame_all([b""]), [((bytes(16), False), end, 1)])], 100)
        if seal:
            self._writer.rotate()
        self.error = usual
        return times

    def first_after(self, wait=0, *, error=None):
        """The stream's first offset, once retention has run after that much time."""
        self.now += wait
        self._retention.count(self.folder.scan()[JOURNAL])
        now = self.now + (self.error if error is None else error)
        self._retention.apply(Policy(keep_age=7 * DAY / 1e9), now, 0, released=0, held=None)
        return self._retention.first

    def offsets_at(self, times):
        view = RootSource(self.folder.root, "s")
        try:
            return [view.offset_at(moment) for moment in times]
        finally:
            view.close()


@pytest.fixture
def host(tmp_path, monkeypatch):
    made = Host(tmp_path, monkeypatch)
    yield made
    made.close()


def rebooted(host):
    host.reboot()
    host.first_after()


then = pytest.mark.parametrize("then", [lambda host: None, Host.restart, rebooted], ids=["run", "restart", "reboot"])


@pytest.mark.parametrize("error", [YEAR, 10 * MINUTE, -10 * MINUTE, -YEAR, TO_1970])
@pytest.mark.parametrize("before", [0, 20])
def test_the_times_of_other_commits_are_right(host, error, before):
    earlier = host.commit(before)
    host.commit(error=error)
    host.restart()
    later = host.commit(20)
    # A time just before the first of them may also be given the misdated commit.
    assert host.offsets_at(earlier + later[1:]) == [*range(before), *range(before + 2, before + 21)]
    assert host.offsets_at(later[:1])[0] in (before, before + 1)
    assert host.offsets_at([host.now + 1]) == [before + 21]
    assert verify.verify_stream(str(host.folder.path)).problems == []


def test_a_repair_keeps_the_times_after_a_setback(host):
    host.commit(error=YEAR)
    later = host.commit(4, seal=True)
    os.truncate(host.folder.file(1, SEALED), 20)
    repair = Repair(host.folder.path)
    for plan in repair.plan():
        repair.carry_out(plan)
    repair.close()
    assert host.offsets_at(later[1:]) == [2, 3, 4]


@then
@pytest.mark.parametrize("error", [YEAR, -YEAR, TO_1970])
@pytest.mark.parametrize("before", [0, 1])
def test_a_misdated_shard_is_kept_for_max_age_like_any_other(host, error, before, then):
    host.commit(before, seal=True)
    host.now += 30 * DAY
    host.commit(error=error, seal=True)
    host.commit(seal=True)
    then(host)
    assert host.first_after(7 * DAY - HOUR) == before
    then(host)
    assert host.first_after(2 * HOUR) == before + 2


def test_a_whole_boot_in_1970_is_dated_by_the_next(host):
    host.commit(3, error=TO_1970, seal=True)
    rebooted(host)
    assert host.first_after(HOUR) == 0
    host.commit(seal=True)
    rebooted(host)
    assert [host.first_after(7 * DAY - HOUR), host.first_after(2 * HOUR)] == [0, 4]


@then
def test_a_clock_that_is_briefly_ahead_deletes_nothing(host, then):
    host.commit(3, seal=True)
    host.error = YEAR
    then(host)
    assert [host.first_after(MINUTE) for _ in range(5)] == [0] * 5
    host.error = 0
    assert host.first_after(DAY) == 0
    assert [host.first_after(MINUTE, error=YEAR) for _ in range(5)] == [0] * 5
    assert [host.first_after(MINUTE), host.first_after(6 * DAY)] == [0, 3]


def test_after_a_long_stop_what_was_old_then_goes_at_once_and_the_rest_soon(host):
    host.commit(seal=True)
    host.now += 8 * DAY
    host.commit(seal=True)
    host.now += 8 * DAY
    host.reboot()
    assert [host.first_after(), host.first_after(11 * MINUTE)] == [1, 2]


def test_a_fresh_shard_is_kept_although_the_header_that_dates_it_is_damaged(host):
    host.now += 30 * DAY
    host.commit(seal=True)
    os.truncate(host.folder.file(1, JOURNAL), 20)
    assert [host.first_after(HOUR), host.first_after(7 * DAY)] == [0, 1]


def test_shards_whose_times_stood_still_a_year_ahead_are_dated_by_their_files(host, monkeypatch):
    """So a writer left them that never let a time fall, and stored no uptime."""
    host.reboot(boot=b"")
    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "_note_setback", lambda writer: None, raising=False)
        host.commit(error=YEAR)
        host.commit(3, seal=True)
    host.now += 6 * DAY
    rebooted(host)
    later = host.commit(3, seal=True)
    assert host.offsets_at(later[1:]) == [5, 6]
    assert [host.first_after(HOUR), host.first_after(DAY)] == [0, 4]
