"""Real daemons and commands, for tests."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

REPOSITORY = Path(__file__).parent.parent
CORPUS = Path(os.environ["TFRECORD_CORPUS"]) if os.environ.get("TFRECORD_CORPUS") else None
"""Files that other projects have published, with an expected.json. They are not ours to distribute."""
COMMAND = [sys.executable, "-m", "tfstream"]

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_reserved = []


def free_port(forever=False):
    """A port that stays ours: a bound socket that never listens keeps the kernel from handing it out again."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if forever:
        holder.detach()
        return port
    _reserved.append(holder)
    if len(_reserved) > 64:
        _reserved.pop(0).close()
    return port


def wait_until(condition, timeout=60, what="the condition"):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def wait_until_sealed(folder):
    """A daemon confirms samples before it seals their shards. This waits for all but the one that it is writing."""
    newest = max(folder.glob("*.journal")).stem
    wait_until(lambda: all(path.stem >= newest for path in folder.glob("*.open")), what="complete shards to be sealed")


def tfstream_command(*arguments, **options):
    """Runs the command line to its end."""
    options.setdefault("timeout", 120)
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def blocks_of(page, language="python"):
    """The fenced code of a page, which is named from the top of the repository."""
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE)


def run_page(page, **names):
    """Runs a page's Python examples in order, in the current folder. Returns the names that they leave."""
    blocks = blocks_of(page)
    assert blocks, f"{page} has no example"
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page}, example {number}", "exec"), names)
    return names


class Daemon:
    """`tfstream serve` in a process of its own. `settings` are those of the YAML file."""

    def __init__(self, folder, *, prefix=(), env=None, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.settings = {
            "root": str(self.folder / "root"),
            "ingest": f"tcp://127.0.0.1:{free_port()}",
            "reader": f"tcp://127.0.0.1:{free_port()}",
            "metrics": f"127.0.0.1:{free_port()}",
            "min_free": "1MiB",
            **settings,
        }
        self.root = Path(self.settings["root"])
        self.ingest, self.reader = self.settings["ingest"], self.settings["reader"]
        self.config = self.folder / "tfstream.yaml"
        self.prefix, self.env = list(prefix), env
        self.process = None

    def start(self, *, wait=True):
        self.config.write_text(yaml.safe_dump(self.settings))
        with open(self.folder / "daemon.log", "ab") as log:
            command = [*self.prefix, *COMMAND, "serve", "--config", str(self.config)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.env)
        if wait:
            wait_until(self._ready, what="the daemon")
        return self

    def _ready(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.get("/readyz")[0] == 200
        except OSError:
            return False

    def stop(self):
        """Stops it as systemd would, and returns its exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def log(self):
        return (self.folder / "daemon.log").read_text()

    def get(self, path):
        try:
            with _http.open(f"http://{self.settings['metrics']}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
