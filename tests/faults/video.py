"""Never wrong pixels: whatever happens to a stream of video, each frame comes back right or is reported as gone."""

import contextlib
import random
import time

import numpy as np
import pytest

import tfstream
from tests import filming
from tests.client.reading import damage
from tests.faults.processes import CONTEXT, finish, fork, kill
from tests.faults.workload import STREAM, Daemon, quiet
from tests.support import wait_until
from tfstream import ExpiredError, Producer, Reader, Replay, SchemaError
from tfstream.cli import main
from tfstream.schema.video import stored
from tfstream.schema.video.codec import pyav

_ENVIRONMENTS = 3  # of each producer
_EPISODE_STEPS = 23


class _Crew:
    """Producers that drop, block and spool. One that is killed is followed by one that goes on with its episodes."""

    def __init__(self, daemon):
        self._target = daemon.ingest
        self._options = [{"when_full": "drop", "buffer_bytes": 3000}, {}, {"spool": daemon.folder / "spool"}]
        self._steps = CONTEXT.RawArray("q", _ENVIRONMENTS * len(self._options))  # in all of an environment's episodes
        self._sending = CONTEXT.RawArray("b", len(self._options))
        self._stopping = CONTEXT.RawValue("b")
        self.counts = CONTEXT.RawArray("q", 2)  # refused and dropped samples; racing counts may be too low
        self.processes = [fork(self._film, index, index) for index in range(len(self._options))]

    def replace(self, index, seed):
        assert self.processes[index].is_alive(), "a producer died"
        kill(self.processes[index])
        self._sending[index] = False
        self.processes[index] = fork(self._film, index, seed)
        wait_until(lambda: all(self._sending), 120, "producers to start")

    def stop(self):
        self._stopping.value = True
        finish(*self.processes)

    def _film(self, index, seed):
        quiet()
        rng, own = random.Random(seed), range(_ENVIRONMENTS * index, _ENVIRONMENTS * (index + 1))
        with Producer(self._target, STREAM, schema=filming.schema(5), timeout=240, **self._options[index]) as producer:
            while not self._stopping.value:
                chosen = rng.sample(own, rng.randint(1, _ENVIRONMENTS))
                columns = filming.batch(map(self._step, chosen))
                dropped = producer.stats.dropped
                if rng.random() < 0.08:
                    with pytest.raises(SchemaError):
                        producer.send_batch({**columns, "wrist": columns["wrist"] + 0.5})
                    self.counts[0] += len(chosen)
                elif len(chosen) == 1:
                    producer.send({key: column[0] for key, column in columns.items()})
                else:
                    producer.send_batch(columns)
                if (stats := producer.stats).dropped > dropped:
                    self.counts[1] += stats.dropped - dropped
                self._sending[index] = stats.sent > 0
                for environment in chosen:
                    self._steps[environment] += rng.random() > 0.02  # or the step is sent again
                time.sleep(rng.uniform(0, 0.08))

    def _step(self, environment):
        episode, step = divmod(self._steps[environment], _EPISODE_STEPS)
        return len(self._steps) * episode + environment, step, step == _EPISODE_STEPS - 1


def video(folder, long):
    rng, rounds, seen = random.Random(5), 200 if long else 2, CONTEXT.RawValue("q")
    daemon = Daemon(folder / "daemon", shard={"max_bytes": "8KiB"}).start()
    pyav()  # once, for all the children
    crew = _Crew(daemon)

    def watch():
        quiet()
        for batch in Reader(daemon.reader, STREAM, timeout=240):
            filming.assert_right(batch)
            seen.value += len(batch.offsets)

    def reach(count, condition=lambda: True):
        wait_until(lambda: not watcher.is_alive() or (seen.value >= count and condition()), 120, "frames to be read")
        assert watcher.is_alive(), "the reader died"

    watcher = fork(watch)
    for turn in range(rounds):
        reach(seen.value + 30)
        crew.replace(turn % 3, rng.random())
        if turn % 2:
            daemon.kill()
            wait_until(lambda: crew.counts[1], 120, "a drop")
            daemon.start(wait=False)
    reach(seen.value + 30, lambda: crew.counts[0])
    crew.stop()
    count = len(filming.audit(daemon.root, STREAM)["front"])  # so far no chain is broken
    reach(count)
    kill(watcher)
    wait_until(lambda: daemon.stop() == 0 or not daemon.start(), what="a clean stop")

    columns = filming.stored_columns(daemon.root, STREAM)[1]
    headers = [[stored.parse(value)[0] for value in columns[key]] for key in filming.CAMERAS]
    needed = {(header.chain, 0) for header in headers[0][count // 2 :] if header.back}
    keyframes = [offset for offset, header in enumerate(headers[0]) if header in needed]
    lost = {keyframes[-1], *keyframes[::5], *rng.sample(range(count // 2, count), count // 40)}
    finish(fork(_lose, daemon.root, lost, log=folder / "repair.log"))
    daemon.settings["retention"] = {"max_bytes": sum(path.stat().st_size for path in daemon.root.glob("*/0*")) * 3 // 4}
    daemon.start()
    wait_until(lambda: _shards(daemon.root)[0].first, what="retention")
    wait_until(lambda: daemon.stop() == 0 or not daemon.start(), what="a clean stop")
    lost.update(range(_shards(daemon.root)[0].first))
    del daemon.settings["retention"]
    daemon.start()

    whole = sorted(set.intersection(*(_decodable(each, lost) for each in headers)))
    assert 0 < len(whole) < count - len(lost)
    finish(*(fork(_check, source, whole, count) for source in (daemon.root, daemon.reader)))
    daemon.kill()
    counts = {"producer kills": rounds, "daemon kills": rounds // 2, "samples": count, "lost": len(lost)}
    return {**counts, "refused": crew.counts[0], "dropped": crew.counts[1], "gone": count - len(whole)}


def _shards(root):
    with tfstream.open(root, STREAM) as stream:
        return stream.shards()


def _lose(root, offsets):
    shards = _shards(root)  # once: the long form has thousands
    for offset in offsets:
        damage(root, STREAM, offset, shards)
    main(["repair", "--yes", str(root)])


def _decodable(headers, lost):
    """The offsets whose chain is whole up to them."""
    broken, whole = set(), set()
    for offset, header in enumerate(headers):
        if offset in lost:
            broken.add(header.chain)
        elif header.chain not in broken:
            whole.add(offset)
    return whole


def _check(source, whole, count):
    """In order and at random, exactly the `whole` offsets come back, with the same right pixels."""
    quiet()
    frames = {}
    for batch in Reader(source, STREAM, follow=False, on_gap="skip", timeout=240):
        filming.assert_right(batch)
        frames.update(zip(batch.offsets.tolist(), batch["wrist"], strict=True))
    assert list(frames) == whole
    taken = []
    with tfstream.open(source, STREAM, timeout=240) as stream:
        chosen = random.Random(0).sample(range(count), min(count, max(40, count // 10)))
        for offset in chosen:
            with contextlib.suppress(ExpiredError):
                taken.append(stream.take([offset]))
    assert [batch.offsets[0] for batch in taken] == [offset for offset in chosen if offset in frames]
    with Replay(source, STREAM, batch_size=16, seed=0, timeout=240) as replay:
        taken += [replay.sample() for _ in range(3)]
    for batch in taken:
        assert np.array_equal(batch["wrist"], [frames[offset] for offset in batch.offsets.tolist()])
