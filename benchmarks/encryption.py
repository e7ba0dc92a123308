"""What keys cost: `python -m benchmarks.encryption [--json]`.

One daemon has keys and one has none. They take turns at storing the same batches, and at serving them to a reader.
CPU is that of the client and the daemon together.
"""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tfstream
from benchmarks import workloads
from benchmarks.command_line import parser_for, show, table
from tests.support import Daemon
from tfstream.wire.keys import Keys, write_keys

TURNS = 3
CASES = {"step": (4096, 200), "signal": (128, 200), "frame": (8, 200)}  # samples in a batch, and batches


@contextmanager
def measured(daemon: Daemon, into: list[tuple[float, float]]) -> Iterator[None]:
    def clocks() -> tuple[float, float]:
        return time.perf_counter(), time.process_time() + daemon.metric("process_cpu_seconds_total")

    before = clocks()
    yield
    after = clocks()
    into.append((after[0] - before[0], after[1] - before[1]))


def compare(workload: str, folder: Path) -> Iterator[dict[str, object]]:
    own = Keys(os.urandom(32))
    write_keys(own, folder / "daemon.key", folder / "daemon.pub")
    write_keys(Keys(os.urandom(32), {"": own.public}), folder / "client.key", folder / "client.pub")
    clients = {"client": {"key": str(folder / "client.pub"), "write": "*", "read": "*"}}
    size, batches = CASES[workload]
    columns = workloads.columns(workload, size)
    times: dict[tuple[str, bool], list[tuple[float, float]]] = {}
    with (
        Daemon(folder / "plain") as plain,
        Daemon(folder / "keyed", auth={"keys": str(folder / "daemon.key"), "clients": clients}) as keyed,
    ):
        for turn in range(TURNS):
            for daemon, keys in ((plain, ""), (keyed, str(folder / "client.key"))):
                with (
                    measured(daemon, times.setdefault(("write", daemon is keyed), [])),
                    tfstream.Producer(daemon.ingest, f"s{turn}", keys=keys) as producer,
                ):
                    for _ in range(batches):
                        producer.send_batch(columns)
                with measured(daemon, times.setdefault(("read", daemon is keyed), [])):
                    reader = tfstream.Reader(daemon.reader, f"s{turn}", follow=False, keys=keys)
                    assert sum(len(batch.offsets) for batch in reader) == size * batches
    for action in ("write", "read"):
        (wall, cpu), (keyed_wall, keyed_cpu) = (
            map(statistics.median, zip(*times[action, with_keys], strict=True)) for with_keys in (False, True)
        )
        yield {
            "workload": workload,
            "action": action,
            "plain_per_s": round(size * batches / wall),
            "keyed_per_s": round(size * batches / keyed_wall),
            "rate_ratio": round(wall / keyed_wall, 2),
            "cpu_ratio": round(keyed_cpu / cpu, 2),
        }


def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    rows = []
    for workload in CASES:
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(workload, Path(folder))
    show(arguments, rows, table(rows))


if __name__ == "__main__":
    main()
