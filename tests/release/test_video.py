"""A release that has no video refuses it by name, and changes nothing."""

import pytest

from tests.filming import CAMERAS, SHAPE, frame, sample, schema
from tests.release.test_release import release
from tests.store.test_golden import contents
from tfstream import Error, Field, Producer

__all__ = ["release"]

UPGRADE = "format version 2, and this tfstream reads up to 1. Upgrade"


def test_its_daemon_and_its_repair_leave_a_stream_that_gained_a_camera_alone(release, tmp_path):
    root = tmp_path / "root"
    with Producer(root, "s") as producer:
        producer.send({"episode_id": 0, "step": 0})
    with Producer(root, "s", schema={"c": Field("uint8", SHAPE, encoding="h264", default=0)}) as producer:
        producer.send({"episode_id": 0, "step": 1, "c": frame(0, 1)})
    before = contents(root)
    plain = {key: Field("uint8", SHAPE, encoding="h264") for key in CAMERAS}
    with release.daemon(tmp_path, retention={"max_age": "1ms"}) as daemon:
        for stream, declared, message in [("s", None, UPGRADE), ("a", plain, "'h264'"), ("b", schema(), "too old")]:
            with pytest.raises(Error, match=message), Producer(daemon.ingest, stream, schema=declared) as producer:
                producer.send(sample(0, 0))
    with pytest.raises(AssertionError, match=UPGRADE):
        release.run("-m", "tfstream", "repair", root, "--yes")
    assert contents(root) == before
