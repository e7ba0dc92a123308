"""Runs the fault scenarios side by side, each in a process of its own, and prints one line of counts for each."""

import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.faults.processes import fork, kill

# Each with its module. The longest come first, so that none is left to run alone at the end.
SCENARIOS = {
    "kills": "real",
    "soak": "scale",
    "fuzz": "fuzz",
    "partition": "privileged",
    "crashes": "crashes",
    "video": "video",
    "forward": "real",
    "stops": "real",
    "power": "privileged",
    "cuts": "crashes",
    "commands": "commands",
    "deletions": "deletions",
    "turns": "turns",
    "shards": "scale",
    "protocol": "model",
    "sync": "privileged",
    "full": "privileged",
    "spool": "real",
    "large": "real",
    "mutants": "mutants",
    "crowd": "scale",
    "pinned": "privileged",
    "seen": "privileged",
    "floor": "privileged",
    "unsynced": "privileged",
    "freed": "privileged",
    "emptied": "real",
}
_WAITING = {"soak", "partition", "stops"}  # their time is set by the clock, so they count as no job


def run(name, folder, long):
    began = time.monotonic()
    counts = getattr(importlib.import_module(f"tests.faults.{SCENARIOS[name]}"), name)(Path(folder), long)
    seconds, cpu = time.monotonic() - began, sum(os.times()[:4])
    print(f"{name}: passed in {seconds:.0f} s, with {cpu:.0f} s of CPU: {json.dumps(counts)}", flush=True)


class _Job:
    def __init__(self, name, long):
        self.name, self.folder = name, tempfile.TemporaryDirectory(prefix=f"tfstream-{name}-")
        self.process = fork(run, name, self.folder.name, long)

    def end(self):
        """Returns whether it has passed."""
        kill(self.process)
        if self.process.exitcode:
            print(f"{self.name}: FAILED", flush=True)
            for log in Path(self.folder.name).glob("*/daemon.log"):
                print(f"{log} ends with:\n{log.read_text()[-3000:]}", flush=True)
        self.folder.cleanup()
        return not self.process.exitcode


@click.command(epilog=f"Scenarios: {', '.join(SCENARIOS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)), metavar="[SCENARIO]...")
@click.option("--quick", is_flag=True, help="Run the short form, as the test suite does.")
@click.option("--jobs", type=click.IntRange(1), help="How many scenarios run at once.  [default: the number of cores]")
def main(names, quick, jobs):
    """Puts tfstream through faults. With no scenario, runs all: that takes about 40 minutes on two cores."""
    jobs = jobs or len(os.sched_getaffinity(0))
    queued, running, failed = [name for name in SCENARIOS if name in (names or SCENARIOS)], [], []
    for name in [name for name in queued if SCENARIOS[name] == "privileged" and os.geteuid()]:
        print(f"{name}: skipped, since mounts and network namespaces need root", flush=True)
        queued.remove(name)
    try:
        while queued or running:
            while queued and sum(jobs == 1 or job.name not in _WAITING for job in running) < jobs:
                running.append(_Job(queued.pop(0), not quick))
            time.sleep(0.05)
            for job in [job for job in running if not job.process.is_alive()]:
                running.remove(job)
                failed += [] if job.end() else [job.name]
    finally:
        for job in running:
            job.end()
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
