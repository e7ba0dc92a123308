"""Trees for the tests of weights. Every value of `tree(n)` is n, so half a version would show."""

import os
import signal
import subprocess
import sys
import textwrap

import numpy as np

from tests.support import REPOSITORY
from tfstream import Publisher, Subscriber


def tree(n, size=4):
    return {"layer": {"w": np.full(size, n, np.float32), "b": np.full(2, n, np.int64)}, "n": n}


def number_in(given):
    assert (given["layer"]["w"] == given["n"]).all() and (given["layer"]["b"] == given["n"]).all()
    return given["n"]


def publish(target, name, numbers, size=4, **options):
    with Publisher(target, name, **options) as publisher:
        return [publisher.publish(tree(n, size)) for n in numbers]


def round_trip(root, value, name="w"):
    with Publisher(root, name) as publisher, Subscriber(root, name) as subscriber:
        return subscriber.wait(publisher.publish(value), 60)[1]


def hang(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)


def run(code, *arguments):
    """Runs a program in a new process, which must end cleanly. Returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip()
