"""Real torchrun jobs on gloo, in a network that has only loopback."""

import os
import re
import signal
import subprocess
import sys

import numpy as np

import tfstream
from tests.isolated import assert_isolated, run_isolated
from tests.support import REPOSITORY, Daemon, free_port, wait_until


def name_loopback(folder):
    """c10d looks up the name of each peer, in its IPv6 form. With this it need not ask a name server."""
    assert_isolated()  # so the mount is the namespace's own
    (folder / "hosts").write_text("".join(f"{a} localhost\n" for a in ("127.0.0.1", "::1", "::ffff:127.0.0.1")))
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)


def torchrun(ranks, script, *arguments, **options):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *place, script, *arguments]
    return subprocess.Popen(list(map(str, command)), env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, **options)


def kill_and_resume(folder):
    name_loopback(folder)
    script = REPOSITORY / "tests/adapters/torch/torch_ranks.py"
    tfstream.tfrecord.write(folder / "a.tfrecord", {"t": np.arange(10)})
    with Daemon(folder) as daemon, tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send_batch({"t": np.arange(600)})
        producer.flush()
        job = torchrun(2, script, daemon.reader, folder, 6, 13)
        import torch

        wait_until(lambda: (folder / "pids").exists() or job.poll() is not None, 200)
        os.kill(torch.load(folder / "pids")[1], signal.SIGKILL)
        assert job.wait() != 0
        killed = torch.load(folder / "checkpoint")["seen"]
        producer.send_batch({"t": np.arange(600, 700)})
        producer.flush()
        assert torchrun(3, script, daemon.reader, folder, 8, 0).wait() == 0
    return killed, torch.load(folder / "checkpoint")["seen"], torch.load(folder / "report")


def test_a_job_of_two_ranks_is_killed_and_resumed_on_three(tmp_path):
    killed, (first, second), reports = run_isolated(kill_and_resume, tmp_path, timeout=280)
    assert list(map(len, killed)) == [120, 0]
    assert sorted(first) == sorted(second) == list(range(600))
    assert first[:120] == killed[0] and first != second

    assert [report["files"] for report in reports] == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]
    assert len({tuple(report["replay"]) for report in reports}) == 3
    assert [report["group"] for report in reports] == [[0, 1], [0, 1], [2, 3]]
    for report in reports:
        assert "before init_process_group" in report["early"]
        assert "there is no stream absent" in report["absent"]


def heat(folder):
    name_loopback(folder)
    script, arguments = REPOSITORY / "examples/heat_surrogate.py", [folder / "root", "--samples", "64000"]
    simulator = subprocess.Popen([sys.executable, script, "simulate", *arguments])
    job = torchrun(2, script, "train", *arguments, "--checkpoint", folder / "saved", stdout=subprocess.PIPE, text=True)
    output = job.communicate()[0]
    assert job.returncode == simulator.wait() == 0
    return output


def test_the_heat_surrogate_learns(tmp_path):
    curve = re.findall(r"samples +(\d+) +relative error (\S+)", run_isolated(heat, tmp_path, timeout=280))
    assert [int(samples) for samples, _ in curve] == list(range(6400, 64001, 6400))
    assert float(curve[-1][1]) < min(0.2, float(curve[0][1]) / 2), curve
    assert (tmp_path / "saved").exists()
