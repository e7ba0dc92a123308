"""The quick form of the scenarios with real processes, file systems and networks."""

import os
import subprocess

import pytest

from tests.faults.quick import run_quick
from tests.programs import missing, need


@pytest.mark.parametrize(
    "scenario",
    ["kills", "large", "spool", "forward", "stops", "emptied", "video", "commands", "crowd", "shards", "soak"],
)
def test_the_promises_hold(scenario, tmp_path):
    run_quick(scenario, tmp_path)


@pytest.mark.parametrize(
    "scenario", ["power", "unsynced", "full", "floor", "pinned", "freed", "sync", "seen", "partition"]
)
def test_the_promises_hold_when_the_machine_fails(scenario, tmp_path):
    if os.geteuid():
        missing("mounts and network namespaces need root")
    need("iproute2", "ip")
    need("e2fsprogs", "mkfs.ext4")
    if subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode:
        missing("this root may not make namespaces, as in a container without privileges")
    if scenario in ("power", "unsynced", "sync", "seen") and not os.path.exists("/dev/loop-control"):
        missing("this machine has no loop devices")
    run_quick(scenario, tmp_path)
