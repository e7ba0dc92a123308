"""An archive of weights has holes, and they are no damage."""

import contextlib
import json

import pytest

from tests.client.weights.versions import number_in, publish
from tests.support import Daemon, tfstream_command, wait_until
from tfstream import Subscriber
from tfstream.store.repair.repair_stream import Repair
from tfstream.store.repair.verify import verify_stream

LARGE = 600_000  # values: a version that shares no shard


@pytest.fixture
def archive(tmp_path):
    """It has the versions 0 and 4, and an upload of 2 that was given up."""
    archive = tmp_path / "archive"
    archive.mkdir()
    daemon = Daemon(tmp_path / "daemon", archive={"url": f"file://{archive}"})
    with daemon:
        for version in range(5):
            publish(daemon.ingest, "w", [version], LARGE, keep=9)
            wait_until((archive / "w" / f"{version:020d}.journal").exists)
    for pattern in ("*1.*", "*2.journal", "*3.*"):
        for path in archive.glob(f"w/{pattern}"):
            path.unlink()
    for path in daemon.root.glob("w/*1.*"):
        path.unlink()
    assert "it is missing" in str(*verify_stream(str(daemon.root / "w")).problems)  # a root has every version
    return archive


def test_versions_that_were_never_uploaded_are_no_damage_but_a_bad_record_is(archive):
    folder = archive / "w"
    for place in (str(folder), f"file://{folder}"):
        report = verify_stream(place)
        assert (report.records, report.problems, report.gaps) == (2, [], [])
    assert tfstream_command("repair", archive).stdout.strip() == "nothing to repair"
    assert json.loads(tfstream_command("ls", "--json", f"file://{archive}").stdout)[0]["samples"] == 2
    assert "\n2 samples in" in tfstream_command("inspect", f"file://{archive}", "w").stdout
    with Subscriber(f"file://{archive}", "w") as subscriber:
        assert number_in(subscriber.wait(1, 60)[1]) == 4

    shard = folder / f"{0:020d}.tfrecord"
    shard.chmod(0o644)
    shard.write_bytes(shard.read_bytes()[:-9])
    with contextlib.closing(Repair(folder)) as repair:
        [plan] = repair.plan()
        assert plan.lost == [(0, 1)]
        repair.carry_out(plan)
    report = verify_stream(str(folder))
    assert (report.records, report.problems, report.gaps) == (1, [], [(0, 1)])
