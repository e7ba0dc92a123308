"""Runs scenarios where they can reach nothing but loopback, and leave no process behind.

    def scenario(folder):                       # a function at the top of a module; arguments and result are pickled
        ...

    def test_it(tmp_path):
        assert run_isolated(scenario, tmp_path) == ...

A `Namespace` does the same for several scenarios that share a server. A scenario fails if any process has so much as
tried to reach something else. Without namespaces, or without a program that it needs, a test is skipped; where CI is
set it fails.
"""

import functools
import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.programs import missing, need

REPOSITORY = Path(__file__).parent.parent
ACCESS_KEY, SECRET_KEY = "tfstream-test", "tfstream-test-secret"

_SETTINGS = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # held by the first process: a client given no store finds none
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "TFDS_DISABLE_GCS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # no URL, since a cluster would report that its reports are off
}

# The first process brings loopback up, reaps orphans, and ends with its input. The kernel then kills all the others.
_INIT = """
import fcntl, signal, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
socket.sethostname("localhost")  # so that nobody asks a name server for it
held = socket.socket()
held.bind(("127.0.0.1", 9))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("ready", flush=True)
sys.stdin.read()
"""

_SCENARIO = """
import importlib, pickle, sys
module, name, result = sys.argv[1:]
value = getattr(importlib.import_module(module), name)(*pickle.load(sys.stdin.buffer))
with open(result, "wb") as file:
    pickle.dump(value, file)
"""

_AS_ROOT = os.geteuid() == 0
_UNSHARE = ["unshare", *([] if _AS_ROOT else ["--map-root-user"]), "--net", "--uts", "--pid", "--fork", "--mount-proc"]


def assert_isolated():
    """For code that starts a server or a cloud client: stops it unless loopback is the only way out."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert os.environ.get("TFSTREAM_TEST_ISOLATED") and not routes, "this runs only inside a Namespace"


@functools.cache
def _refusal():
    tried = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    return tried.returncode and (tried.stderr.strip() or "unshare failed")


class Namespace:
    """A network with only loopback, and a table of processes that all end with the `with` block."""

    def __init__(self, *, counts_ipv6=True, **variables):
        """Chromium asks the kernel for an IPv6 route, and sends nothing. Without `counts_ipv6`, that is no failure."""
        self._counts_ipv6 = counts_ipv6
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("AWS_", "AZURE_", "GOOGLE_")) and not name.lower().endswith("_proxy")
        }
        path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
        self.env = {**inherited, **_SETTINGS, "TFSTREAM_TEST_ISOLATED": "1", "PYTHONPATH": path, **variables}

    def __enter__(self):
        need("util-linux", "unshare", "nsenter")
        if refusal := _refusal():
            missing(f"network namespaces are not available: {refusal}")
        command = [*_UNSHARE, sys.executable, "-c", _INIT]
        self._init = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._init.stdout.readline() == b"ready\n", "the namespace did not start"
        spaces = f"/proc/{self._init.pid}/ns"
        self.prefix = ["nsenter", f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        self.prefix.append(f"--uts={spaces}/uts")
        if not _AS_ROOT:
            self.prefix += [f"--user={spaces}/user", "--preserve-credentials"]
        self.prefix.append(f"--wd={REPOSITORY}")
        return self

    def __exit__(self, *_):
        self._init.stdin.close()
        self._init.stdout.close()
        self._init.wait(120)

    def attempts_to_leave(self):
        """How often the kernel has found no route for a connection or a packet, which includes look-ups of names."""
        counters = Path(f"/proc/{self._init.pid}/net")
        names, counts = (line.split() for line in (counters / "snmp").read_text().splitlines()[:2])
        if self._counts_ipv6 and (counters / "snmp6").exists():
            words = (counters / "snmp6").read_text().split()
            names, counts = names + words[::2], counts + words[1::2]
        return sum(int(count) for name, count in zip(names, counts, strict=True) if name.endswith("OutNoRoutes"))

    def run(self, scenario, *arguments, timeout=240):
        """Calls `scenario` in a new process inside, and returns its result. What it starts lives on until the end."""
        module = ".".join(Path(inspect.getfile(scenario)).resolve().relative_to(REPOSITORY.resolve()).parts)
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
            result = Path(folder, "result")
            command = [sys.executable, "-c", _SCENARIO, module.removesuffix(".py"), scenario.__name__, str(result)]
            try:
                status = subprocess.run(
                    [*self.prefix, *command],
                    input=pickle.dumps(arguments),
                    stdout=output,  # Not a pipe, which a server that lives on would hold open.
                    stderr=output,
                    env=self.env,
                    timeout=timeout,
                ).returncode
            except subprocess.TimeoutExpired:
                status = f"no end after {timeout} s"
            if not status and (attempts := self.attempts_to_leave()):
                status = f"{attempts} attempts to reach something other than loopback"
            if status:
                output.seek(0)
                said = output.read().decode(errors="replace")[-20_000:]
                pytest.fail(f"{scenario.__name__} failed ({status}):\n{said}", pytrace=False)
            return pickle.loads(result.read_bytes())


def run_isolated(scenario, *arguments, timeout=240, **variables):
    """Calls `scenario(*arguments)` in a namespace of its own, with these further environment variables."""
    with Namespace(**variables) as namespace:
        return namespace.run(scenario, *arguments, timeout=timeout)
