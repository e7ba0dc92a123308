"""Runs the fault scenarios, each in a process of its own, and prints one line of counts for each."""

import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.faults.processes import fork

SCENARIOS = {
    "crashes": "crashes",
    "cuts": "crashes",
    "turns": "turns",
    "deletions": "deletions",
    "protocol": "model",
    "mutants": "mutants",
    "fuzz": "fuzz",
    "kills": "real",
    "large": "real",
    "spool": "real",
    "forward": "real",
    "stops": "real",
    "emptied": "real",
    "video": "video",
    "power": "privileged",
    "unsynced": "privileged",
    "full": "privileged",
    "floor": "privileged",
    "pinned": "privileged",
    "freed": "privileged",
    "sync": "privileged",
    "seen": "privileged",
    "partition": "privileged",
    "crowd": "scale",
    "shards": "scale",
    "soak": "scale",
}


def run(name, folder, long):
    began = time.monotonic()
    counts = getattr(importlib.import_module(f"tests.faults.{SCENARIOS[name]}"), name)(Path(folder), long)
    print(f"{name}: passed in {time.monotonic() - began:.0f} s: {json.dumps(counts)}", flush=True)


@click.command(epilog=f"Scenarios: {', '.join(SCENARIOS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)), metavar="[SCENARIO]...")
@click.option("--quick", is_flag=True, help="Run the short form, as the test suite does.")
def main(names, quick):
    """Puts tfstream through faults. With no scenario, runs all: that takes about an hour."""
    failed = []
    for name in names or SCENARIOS:
        if SCENARIOS[name] == "privileged" and os.geteuid():
            print(f"{name}: skipped, since mounts and network namespaces need root")
            continue
        with tempfile.TemporaryDirectory(prefix=f"tfstream-{name}-") as folder:
            process = fork(run, name, folder, not quick)
            try:
                process.join()
            finally:
                process.kill()
            if process.exitcode:
                failed.append(name)
                for log in Path(folder).glob("*/daemon.log"):
                    print(f"{log} ends with:\n{log.read_text()[-3000:]}")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
