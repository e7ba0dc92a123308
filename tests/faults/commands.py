"""Kills the commands that change a root, at random moments. Each must leave nothing wrong, and finish when repeated."""

import collections
import contextlib
import importlib
import random
import time

import numpy as np

import tfstream
from tests.client.reading import damage
from tests.faults.processes import finish, fork, kill
from tests.faults.workload import Daemon, quiet
from tests.store.archive.streams import archive_of, checked, read, samples, send
from tests.support import wait_until
from tfstream.cli import main
from tfstream.datasets import appending

_ENDS = range(50, 401, 50)  # of the archive's shards
_ROWS = 20_000  # of the file to convert


class _Killer:
    """Runs commands on a root. `daemon` is the one that serves it, if any."""

    def __init__(self, root, daemon, log, kills):
        self.root, self.daemon, self._log, self._kills = root, daemon, log, kills
        self._rng, self._seconds = random.Random(6), {}

    def run(self, command, check, is_done=lambda: False):
        """Kills it once or twice, with `check` after each kill, and then lets it end. The first run is only timed."""
        name = command[0]
        for killed in range(self._rng.randint(1, 2) if name in self._seconds else 0):
            process = self._start(command)
            process.join(self._rng.uniform(0.2, 1) * self._seconds[name])
            # A daemon completes the request of a command that was killed, and its repeat then finds nothing to do.
            assert process.exitcode in (None, 0) or (killed and is_done()), self._log.read_text()[-3000:]
            self._kills[name] += (is_in_time := process.is_alive())
            self._seconds[name] *= 1.15 if is_in_time else 0.6  # so kills reach its end, however busy the machine is
            kill(process)
            if self.daemon and self._rng.random() < 0.4:
                self.daemon.kill()
                self.daemon.start()
                self._kills["daemon"] += 1
            check()
            if is_done():
                return
        began, process = time.monotonic(), self._start(command)
        process.join(240)
        assert process.exitcode == 0 or is_done(), self._log.read_text()[-3000:]
        self._seconds.setdefault(name, time.monotonic() - began)

    def _start(self, command):
        return fork(main, list(map(str, command)), log=self._log)

    def is_gone(self, stream):
        return not self.root.exists() or stream not in tfstream.streams(self.root)

    def remove(self, stream, is_whole):
        def check():
            with contextlib.suppress(tfstream.Error):  # a daemon may be removing it still
                assert is_whole(), "a stream is half removed"
                return
            wait_until(lambda: self.is_gone(stream), what="a stream that cannot be read to be gone")

        def check_if_there():
            self.is_gone(stream) or check()

        self.run(["rm", self.root, stream, "--yes", "--unarchived"], check_if_there, lambda: self.is_gone(stream))
        assert self.is_gone(stream)
        if list(self.root.glob(".deleting-*")):  # giving the command again deletes what is left
            self._start(["rm", self.root, stream, "--yes"]).join()
        wait_until(lambda: not list(self.root.glob(".deleting-*")), what="a removed stream to be deleted")


def _restore_repair_remove(killer, url, rng):
    root, end = killer.root, _ENDS[-1]

    def absent_or_whole():
        assert killer.is_gone("s") or read(root) == list(range(end)), "a stream is half restored"

    killer.run(["restore", url, root, "s"], absent_or_whole)
    assert read(root) == list(range(end))

    lost = set(rng.sample(range(end), 3))
    for offset in lost:
        damage(root, "s", offset)

    def nothing_wrong():
        with contextlib.suppress(tfstream.Error):
            assert not lost & set(read(root, on_gap="skip"))

    def produce():
        for first in range(end, end + 100, 5):
            send(killer.daemon.ingest, first, first + 5)

    producers = [fork(produce)] if killer.daemon else []
    killer.run(["repair", "--yes", "--no-archive", root], nothing_wrong)
    finish(*producers)
    kept = [offset for offset in range(end + 100 * len(producers)) if offset not in lost]
    assert read(root, on_gap="skip") == kept, "a repair has lost whole samples"
    finish(fork(main, ["verify", str(root)], log=root.parent / "verify.log"))
    killer.remove("s", lambda: read(root, on_gap="skip") == kept)


def _convert(killer, path):
    def converted():
        if killer.is_gone("c"):
            return 0
        with tfstream.open(killer.root, "c") as stream:
            return len(checked([stream.read()]))

    killer.run(["convert", path, killer.daemon.ingest if killer.daemon else killer.root, "--stream", "c"], converted)
    assert converted() == _ROWS
    killer.remove("c", lambda: converted() in (0, _ROWS))


def commands(folder, long):
    """`restore`, `repair`, `rm` and `convert`: under a daemon, which is often killed too, and on a root with none."""
    quiet()
    for module in ("admin.restore", "admin.repair", "admin.rm", "admin.verify", "data.convert"):
        importlib.import_module(f"tfstream.cli.{module}")  # or most kills would hit an import
    appending._BUFFER_BYTES = 1  # so that a conversion takes many commits
    rng, kills, url = random.Random(7), collections.Counter(), f"file://{folder}/archive"
    finish(fork(archive_of, folder / "lost", url, *_ENDS))
    np.savez(folder / "a.npz", **samples(range(_ROWS), 64))
    daemon = Daemon(folder / "daemon", shard={"max_bytes": "1MiB"}).start()
    killers = [_Killer(daemon.root, daemon, folder / "live.log", kills)]
    killers += [_Killer(folder / "alone", None, folder / "alone.log", kills)] if long else []
    for killer in killers * (15 if long else 2):
        _restore_repair_remove(killer, url, rng)
        _convert(killer, folder / "a.npz")
    daemon.kill()
    return {f"{name} kills": count for name, count in kills.items()}
