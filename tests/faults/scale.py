"""Many producers, many shards and a long time. Times are printed and never asserted."""

import itertools
import logging
import os
import resource
import time

import numpy as np
import psutil

from tests import support
from tests.faults.processes import CONTEXT, finish, fork, kill
from tests.faults.simdisk import UnsyncedDisk
from tests.faults.workload import STREAM, Daemon, Producers, counts_of, quiet, rows_of, sample, stored
from tests.support import tfstream_command, wait_until
from tfstream import Field, Producer, Reader
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import StreamFolder
from tfstream.store.write.housekeeping import sealing
from tfstream.store.write.shard_writer import Piece, ShardWriter
from tfstream.tfrecord.codec.encoder import Encoder

_MIB = 1 << 20


def crowd(folder, long):
    """1,000 producers are connected at once. The daemon is killed between their two rounds of samples."""
    groups, each, count = 4, 250 if long else 25, 10
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    daemon, barrier = Daemon(folder / "daemon").start(), CONTEXT.Barrier(groups + 1, timeout=240)

    def group(first):
        quiet()
        producers = {index: Producer(daemon.ingest, STREAM, timeout=240) for index in range(first, first + each)}
        for numbers in (range(count), range(count, 2 * count)):
            for number, (index, producer) in itertools.product(numbers, producers.items()):
                producer.send(sample(index, number))
            barrier.wait()
        for producer in producers.values():
            producer.flush()
        barrier.wait()
        barrier.wait()
        for producer in producers.values():
            producer.close()

    processes = [fork(group, first) for first in range(0, groups * each, each)]
    barrier.wait()
    daemon.kill()
    daemon.start()
    barrier.wait()
    barrier.wait()
    connected, memory = daemon.metric("tfstream_producers"), _usage(daemon.process)[0]
    assert connected >= groups * each
    barrier.wait()
    finish(*processes)
    assert counts_of(stored(daemon.root)) == dict.fromkeys(range(groups * each), 2 * count)
    daemon.kill()
    return {"producers": groups * each, "samples": groups * each * 2 * count, "daemon MiB": round(memory / _MIB)}


def shards(folder, long):
    """How long a start and a first batch take on a stream of 10,000 shards, and on one of a single shard."""
    counts = {}
    for count in (1, 10_000) if long else (200,):
        daemon = support.Daemon(folder / f"daemon{count}")
        _write_shards(daemon.root, count)
        began = time.monotonic()
        with daemon:
            times = {"serve": time.monotonic() - began}
            times["serve, processor"] = sum(psutil.Process(daemon.process.pid).cpu_times()[:2])
            for name, source in (("root reader", daemon.root), ("socket reader", daemon.reader)):
                seconds = CONTEXT.RawValue("d")
                finish(fork(_first_batch, source, count // 2, seconds))
                times[name] = seconds.value
        assert counts_of(stored(daemon.root)) == {0: count}
        counts[f"seconds with {count}"] = {name: round(value, 2) for name, value in times.items()}
    return counts


def _write_shards(root, count):
    schema = Schema.of({"producer": Field("int64"), "number": Field("int64"), "body": Field(bytes)})
    disk, folder, packer = UnsyncedDisk(), StreamFolder(root, STREAM), Packer(schema)
    disk.make_folder(folder.path)
    writer = ShardWriter(folder, disk, lambda first: sealing.seal(folder, first, disk))
    writer.set_schema(schema)
    records = Encoder(schema).encode(packer.layout.collect([packer.row(sample(0, n)) for n in range(count)]))
    writer.append([Piece(records, [((bytes(16), False), 0, count)])], shard_bytes=1)
    writer.close()
    assert len(list(folder.path.glob("*.tfrecord"))) == count


def _first_batch(source, start, seconds):
    began = time.monotonic()
    assert next(Reader(source, STREAM, start=start))["number"][0] == start
    seconds.value = time.monotonic() - began


def soak(folder, long):
    """Rotation, retention, named readers and clients that come and go. Memory and descriptors must stay flat."""
    seconds, names = 600 if long else 3, ["socket", "root"]
    retention = {"max_age": "1s", "wait_for": names}
    daemon = Daemon(folder / "daemon", shard={"max_bytes": "32KiB"}, retention=retention).start()
    producers, read = Producers(daemon.ingest), CONTEXT.RawArray("q", 2)

    def follow(index, source):
        expected = {}
        with Reader(source, STREAM, name=names[index]) as reader:
            for turn, batch in enumerate(reader):
                for producer, number in rows_of(batch).tolist():
                    assert number == expected.get(producer, 0)
                    expected[producer] = number + 1
                read[index] = sum(expected.values())
                if turn % 10 == 0:
                    reader.commit(batch.position)
                time.sleep(0.02)

    def come_and_go():
        logging.disable(logging.WARNING)
        for number in itertools.count():
            with Producer(daemon.ingest, "visitors", timeout=240) as producer:
                producer.send({"number": number})
            with Reader(daemon.reader, "visitors", start=number % 200, on_gap="skip", timeout=240) as reader:
                assert next(reader)["number"].tolist() == [number]
            if number % 200 == 199:  # a stream remembers up to 16,384 producers, which would look like a leak
                assert tfstream_command("rm", daemon.ingest, "visitors", "--yes").returncode == 0
            visits.value = number + 1
            time.sleep(0.2)

    visits = CONTEXT.RawValue("q")
    readers, visitor = [fork(follow, *pair) for pair in enumerate((daemon.reader, daemon.root))], fork(come_and_go)
    processes = {"daemon": daemon.process, "producer": producers.processes[0], "visitor": visitor}
    processes.update({f"{name} reader": reader for name, reader in zip(names, readers, strict=True)})
    first_shard = daemon.root / STREAM / f"{0:020d}.journal"
    wait_until(lambda: all(read) and visits.value and not first_shard.exists(), 120, "retention to begin")
    usage = []
    for _ in range(60):
        time.sleep(seconds / 60)
        assert all(process.is_alive() for process in processes.values())
        usage.append([_usage(process) for process in processes.values()])
    producers.stop()
    total = sum(producers.confirmed.values())
    wait_until(lambda: list(read) == [total, total], 120, "the readers to catch up")
    early, late = np.median(usage[10:20], axis=0), np.median(usage[-10:], axis=0)
    counts = {"seconds": seconds, "samples": total, "visitors": visits.value}
    counts["shards sealed"] = int(daemon.metric("tfstream_shards_sealed_total", stream=STREAM))
    counts["files left"] = len(os.listdir(daemon.root / STREAM))
    for name, before, after in zip(processes, early, late, strict=True):
        counts[name] = f"{before[0] / _MIB:.1f} to {after[0] / _MIB:.1f} MiB, {before[1]:.0f} to {after[1]:.0f} files"
    assert (late - early < (4 * _MIB, 16)).all(), f"memory or descriptors grew: {counts}"
    kill(*readers, visitor, daemon.process)
    return counts


def _usage(process):
    found = psutil.Process(process.pid)
    return found.memory_info().rss, found.num_fds()
