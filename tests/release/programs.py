"""Programs that use only documented names, to be run on the code of a release: `python programs.py NAME ARG...`"""

import json
import os
import pickle
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np

import tfstream
from tfstream import Field, Producer, Reader, Replay

EPISODE, STORED, DELIVERED, SPOOLED = 20, 1000, 300, 700
SCHEMA = {"frame": Field("uint8", (8, 8), encoding="zlib"), "note": Field(str)}
REPLAY = {"batch_size": 16, "window": 3, "alpha": 0.6}


def samples(start, stop):
    n = np.arange(start, stop)
    return {
        "n": n,
        "episode_id": n // EPISODE,
        "step": n % EPISODE,
        "is_last": n % EPISODE == EPISODE - 1,
        "x": np.sin(n[:, None] + np.arange(3)),
        "frame": np.broadcast_to((n % 256).astype(np.uint8)[:, None, None], (len(n), 8, 8)),
        "note": np.array([f"é{one}" for one in n], object),
    }


def checked(batches):
    """The numbers of these batches' samples, once every value is seen to be that of its number."""
    found = []
    for batch in batches:
        for row, n in enumerate(batch["n"].tolist()):
            wanted = samples(n, n + 1)
            assert batch.keys() == wanted.keys()
            assert all(np.array_equal(batch[key][row], wanted[key][0]) for key in wanted)
            found.append(n)
    return found


def send(target, stream, start, stop, **options):
    with Producer(target, stream, schema=SCHEMA, **options) as producer:
        producer.send_batch(samples(start, stop - 1))
        producer.send({key: column[0] for key, column in samples(stop - 1, stop).items()})


def sealed(stream, count):
    """The sealed shards, once there are so many. A daemon confirms samples before it seals their shards."""
    deadline = time.monotonic() + 60
    while len(shards := stream.shards()) < count:
        assert time.monotonic() < deadline, f"only {len(shards)} shards are sealed"
        time.sleep(0.02)
    return shards


def store(folder, ingest, reader):
    """Leaves a stream with an open shard, a spool with a backlog, positions, a replay's state, files and pickles."""
    folder = Path(folder)
    send(ingest, "steps", 0, STORED)
    send(folder / "second", "steps", STORED, 2 * STORED, shard_bytes=20_000)
    send(ingest, "spooled", 0, DELIVERED, spool=folder / "spool")

    def position_after(count, source=reader, **options):
        """A position, and the numbers that were read up to it by both ranks."""
        ranks = [Reader(source, "steps", batch_size=10, stop=STORED, rank=r, world_size=2, **options) for r in (0, 1)]
        batches = [next(rank) for _ in range(count) for rank in ranks]
        if "name" in options:
            ranks[0].commit(batches[-1].position)
        return {"position": batches[-1].position, "read": checked(batches)}

    both = [reader, str(folder / "second")]
    saved = {
        "in order": position_after(7, name="trainer"),
        "shuffled": position_after(7, shuffle=3, name="shuffler"),
        "two sources": position_after(60, both),
        "two sources, shuffled": position_after(60, both, shuffle=3),
    }
    replay = Replay(reader, "steps", seed=5, **REPLAY)
    for _ in range(5):
        offsets = replay.sample().offsets
        replay.update_priorities(offsets, offsets % 7)
    saved["replay"] = replay.state_dict()
    saved["draws"] = [[b.offsets.tolist(), b.weights.tolist()] for b in (replay.sample() for _ in range(3))]
    (folder / "saved.json").write_text(json.dumps(saved))

    tfstream.tfrecord.write(folder / "file.tfrecord", samples(0, 100), schema=SCHEMA)
    tfstream.datasets.export(reader, "steps", folder / "dataset")
    stream = tfstream.open(reader, "steps")
    objects = {
        "batch": stream.read(0, 5),
        "schema": stream.schema,
        "episode": stream.episodes()[1],
        "shard": sealed(stream, 1)[0],
        "producer": Producer(folder / "unpickled", "steps", schema=SCHEMA),
        "file": tfstream.tfrecord.File(folder / "file.tfrecord"),
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))

    offline = Producer(f"ipc://{folder}/nobody", "spooled", spool=folder / "spool")
    offline.send_batch(samples(DELIVERED, SPOOLED))
    offline.flush(local=True)
    os._exit(0)


def pickle_datasets(folder):
    from tfstream.adapters import torch as adapter

    folder = Path(folder)
    stream = adapter.StreamDataset(folder / "root", "steps", batch_size=100, stop=STORED, shuffle=1)
    files = adapter.TFRecordDataset(folder / "file.tfrecord", schema=True, shuffle_queue_size=10, seed=1)
    replay = adapter.ReplayDataset(folder / "root", "steps", batch_size=8, seed=1)
    stream.set_epoch(2)
    files.set_epoch(2)
    pickled = pickle.dumps([stream, files, replay, adapter.TFRecordMapDataset(folder / "file.tfrecord", schema=True)])
    (folder / "datasets.pickle").write_bytes(pickle.dumps((pickled, _first_of_each(pickled))))


def unpickle_datasets(folder):
    pickled, wanted = pickle.loads((Path(folder) / "datasets.pickle").read_bytes())
    assert _first_of_each(pickled) == wanted


def _first_of_each(pickled):
    return [next(iter(dataset))["n"].tolist() for dataset in pickle.loads(pickled)]


def use_daemon(folder, ingest, reader, root):
    """Writes and reads in every way, through a daemon that has already stored some samples."""
    moment = datetime.now()
    send(ingest, "steps", 100, 400)
    send(ingest, "steps", 400, 700, spool=Path(folder) / "spool")
    send(ingest, "steps", 700, STORED, spool=Path(folder) / "spool")
    everything = list(range(STORED))
    for source in (reader, root):
        assert tfstream.streams(source) == ["steps"]
        stream = tfstream.open(source, "steps")
        assert checked([stream.read()]) == everything
        assert checked([stream.take([7, 3])]) == [7, 3]
        assert [len(episode) for episode in stream.episodes()] == [EPISODE] * (STORED // EPISODE)
        sealed(stream, 3)
        assert checked(Reader(source, "steps", start=moment, follow=False)) == everything[100:]
        assert sorted(checked(Reader(source, "steps", batch_size=64, shuffle=1, follow=False))) == everything
        windows = Replay(source, "steps", **REPLAY).sample()["n"]
        assert (np.diff(windows) == 1).all()
    with Reader(reader, "steps", batch_size=30, name="trainer") as named:
        named.commit(next(named).position)
    assert checked(Reader(reader, "steps", name="trainer", start="committed", follow=False)) == everything[30:]


if __name__ == "__main__":
    assert Path(tfstream.__file__).is_relative_to(os.environ["PYTHONPATH"])
    globals()[sys.argv[1]](*sys.argv[2:])
