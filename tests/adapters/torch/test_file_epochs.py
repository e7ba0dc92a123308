"""Properties of one pass over files, for any files, ranks, workers and point of resuming."""

import itertools

import numpy as np
import pytest

from tfstream import tfrecord
from tfstream.tfrecord.described import Described
from tfstream.tfrecord.loaders.file_epoch import FileEpoch, Progress
from tfstream.tfrecord.shares import Files


def random_splits(folder, random):
    splits, count = [], 0
    for split in range(random.integers(1, 4)):
        paths = [folder / f"{split}-{number}.tfrecord" for number in range(random.integers(1, 4))]
        indexed = random.random() < 0.6
        for path in paths:
            size = int(random.integers(0, 25))
            compression = "gzip" if random.random() < 0.2 else None
            tfrecord.write(path, {"t": np.arange(count, count + size)}, compression=compression)
            count += size
            if not indexed:
                path.with_suffix(".tfindex").unlink()
        splits.append((Files(list(map(str, paths)), None), float(random.integers(1, 5))))
    return splits, count


@pytest.mark.parametrize("seed", range(60))
def test_a_pass_has_each_record_is_balanced_and_resumes_anywhere(tmp_path, seed):
    random = np.random.default_rng(seed)
    splits, count = random_splits(tmp_path, random)
    balance = ["none", "batches", "samples", "full"][seed % 4]
    ranks = 1 if balance == "full" else int(random.integers(1, 4))
    workers, batch = int(random.integers(1, 4)), int(random.integers(1, 6))
    progress = Progress(
        files=0,
        file_seed=seed,
        sample_seed=seed,
        shuffle_epoch=1,
        queue_size=int(random.choice([0, 3, 50])),
        infinite=seed % 12 == 0,
        world_size=ranks,
        batch_size=batch,
        drop_last=False,
        balance=balance,
        runs=[balance != "none" or files.countable() for files, _ in splits],
        done=[0] * workers,
    )

    def read(rank, worker, done=0):
        epoch = FileEpoch(splits, progress._replace(done=[done] * workers))
        samples = epoch.samples(Described(["t"], None), rank, worker)
        return [int(sample["t"][0]) for sample in itertools.islice(samples, 300 - done)]

    shares = [[read(rank, worker) for rank in range(ranks)] for worker in range(workers)]
    for rank, worker in itertools.product(range(ranks), range(workers)):
        done = int(random.integers(len(shares[worker][rank]) + 2))
        assert read(rank, worker, min(done, 300)) == shares[worker][rank][done:]
    if progress.infinite:
        return
    seen = [t for share in shares for samples in share for t in samples]
    assert set(seen) == set(range(count)) and len(seen) == count + FileEpoch(splits, progress).repeats()
    unit = {"batches": batch, "samples": 1}.get(balance)
    for share in shares if unit else ():
        assert len({-(-len(samples) // unit) for samples in share}) == 1
    if balance == "full":
        sizes = [[len(samples[at : at + batch]) for at in range(0, len(samples), batch)] for (samples,) in shares]
        in_turn = [size for step in itertools.zip_longest(*sizes) for size in step if size]
        assert set(in_turn[:-1]) <= {batch}
