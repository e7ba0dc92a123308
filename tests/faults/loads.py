"""Video, weights, and large samples with trims: what else a daemon serves while it is killed or loses power.

Each load is one process on another host, with a stream of its own. It writes, and reads all that back as it goes.
"""

import itertools
import random
import time

import numpy as np

import tfstream
from tests import filming
from tests.faults.processes import CONTEXT, finish, fork
from tests.faults.workload import delete, quiet
from tests.support import wait_until
from tfstream import Field, Producer, Publisher, Reader, Subscriber


class _Load:
    """`_work` yields how many samples are confirmed, until it is closed. `_check` is given the stream in the root."""

    name, pace = "", 0.1

    def __init__(self, daemon):
        self._daemon = daemon
        self._confirmed, self._stopping = CONTEXT.RawValue("q"), CONTEXT.RawValue("b")
        self._process = fork(self._run)

    @property
    def confirmed(self):
        return self._confirmed.value

    def _run(self):
        quiet()
        rng, work = random.Random(self.name), self._work()
        for self._confirmed.value in work:
            if self._stopping.value:
                return work.close()
            time.sleep(rng.uniform(0, 2 * self.pace))

    def has_passed(self, count):
        assert self._process.is_alive(), f"the load {self.name} died"
        return self.confirmed > count

    def check(self):
        """Looks at the root while no daemon writes there."""
        confirmed = self.confirmed
        with tfstream.open(self._daemon.root, self.name) as stream:
            assert stream.end >= confirmed, f"confirmed samples of {self.name} were lost"
            self._check(stream)
            return stream.end

    def stop(self):
        self._stopping.value = True
        finish(self._process)


class _Video(_Load):
    """Two cameras, in two interleaved episodes at a time."""

    name, _BATCH, _STEPS = "film", 4, 11
    _checked = 0

    def _step(self, offset):
        pair, step = divmod(offset // 2, self._STEPS)
        return 2 * pair + offset % 2, step, step == self._STEPS - 1

    def _assert_right(self, batch, offsets):
        assert batch.offsets.tolist() == list(offsets)
        steps = zip(*(batch[key].tolist() for key in ("episode_id", "step", "is_last")), strict=True)
        assert list(steps) == list(map(self._step, offsets)), "frames were repeated or left out"
        filming.assert_right(batch)

    def _work(self):
        reader = Reader(self._daemon.reader, self.name, batch_size=self._BATCH, timeout=240)
        with reader, Producer(self._daemon.ingest, self.name, schema=filming.schema(), timeout=240) as producer:
            for first in itertools.count(0, self._BATCH):
                offsets = range(first, first + self._BATCH)
                producer.send_batch(filming.batch(map(self._step, offsets)))
                producer.flush()
                yield offsets.stop
                self._assert_right(next(reader), offsets)

    def _check(self, stream):
        offsets = range(max(0, self._checked - 2 * self._STEPS), stream.end)
        self._assert_right(stream.take(offsets), offsets)
        self._checked = offsets.stop


class _Weights(_Load):
    """A version's values are its number. The one publisher must be told each number once."""

    name = "policy"

    def _work(self):
        subscriber, given = Subscriber(self._daemon.reader, self.name), -1
        with subscriber, Publisher(self._daemon.ingest, self.name, timeout=240) as publisher:
            for number in itertools.count():
                assert publisher.publish({"w": np.full(1 << 12, number)}) == number, "a version was repeated"
                yield number + 1
                # Mostly it polls, so that versions are also trimmed under its subscriber.
                if update := subscriber.poll() if number % 8 else subscriber.wait(number, 240):
                    assert given < update[0] <= number and (update[1]["w"] == update[0]).all(), "wrong weights"
                    given = update[0]

    def _check(self, stream):
        kept = stream.read()
        assert len(kept.offsets) >= min(3, stream.end), "versions that had to be kept are gone"
        assert (kept["w"] == kept.offsets[:, None]).all(), "a version has changed"


class _Trimmed(_Load):
    """Every fourth sample has 5 MiB, so it travels and is read in pieces. What has been read is trimmed in part."""

    name, _BATCH = "large", 4

    def __init__(self, daemon):
        self._cut = CONTEXT.RawValue("q")  # the highest that was asked for
        super().__init__(daemon)

    def _values(self, offset):
        return np.arange(offset, offset + (9 if offset % self._BATCH != 1 else 5 << 17))

    def _work(self):
        rng, schema = random.Random(0), {"x": Field("int64", (None,), encoding="raw")}
        with Producer(self._daemon.ingest, self.name, schema=schema, timeout=240) as producer:
            for end in itertools.count(self._BATCH, self._BATCH):
                for offset in range(end - self._BATCH, end):
                    producer.send({"x": self._values(offset)})
                producer.flush()
                yield end
                self._cut.value = cut = max(self._cut.value, end - rng.randint(1, 6))
                shown = delete(self._daemon, self.name, trim_offset=cut)
                with tfstream.open(self._daemon.reader, self.name, timeout=240) as stream:
                    assert stream.first >= shown.stop, "trimmed samples have come back"
                    assert stream.end == end, "samples were repeated or lost"
                    self._check(stream)
                time.sleep(self.pace)

    def _check(self, stream):
        assert stream.first <= self._cut.value, "a trim has taken samples at or after its cut"
        for offset in range(stream.first, stream.end):
            assert np.array_equal(stream.take([offset])["x"][0], self._values(offset)), "a sample has changed"


class Loads:
    """All of them, on one daemon."""

    def __init__(self, daemon):
        self._loads = [kind(daemon) for kind in (_Video, _Weights, _Trimmed)]

    def advance(self):
        """Waits until each has had more confirmed."""
        goals = {load: load.confirmed for load in self._loads}
        wait_until(lambda: all(load.has_passed(goal) for load, goal in goals.items()), 120, "the loads to go on")

    def check(self):
        """For when the daemon is down: its root has all that was confirmed."""
        for load in self._loads:
            load.check()

    def stop(self):
        self.advance()
        for load in self._loads:
            load.stop()

    def audit(self):
        """For when they and the daemon have stopped: the root has no more than was confirmed."""
        self._loads[0]._checked = 0
        ends = [load.check() for load in self._loads]
        assert ends == [load.confirmed for load in self._loads], "samples were repeated"
        return {"frames": ends[0], "versions": ends[1], "large samples, and trims": ends[2] // _Trimmed._BATCH}
