"""Ranks, workers, shuffles and positions, over one source and several."""

import json
from itertools import zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.client.reading import counters, numbers, write
from tfstream import Reader
from tfstream.client.reader.permutation import Permutation
from tfstream.client.reader.reader import WorkerReader

SIZES = [150, 37, 64]


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    made = [tmp_path_factory.mktemp("root") for _ in SIZES]
    for index, (root, size) in enumerate(zip(made, SIZES, strict=True)):
        write(root, "s", counters(1000 * index, 1000 * index + size), shard_bytes=4096)
    return made


def loader(source, workers, epoch=None, **options):
    """One rank's batches, as a DataLoader takes them from its workers."""
    readers = [WorkerReader(source, "s", epoch=epoch, worker=n, workers=workers, **options) for n in range(workers)]
    announced = readers[0].plan.batch_count()
    batches = [batch for turn in zip_longest(*readers) for batch in turn if batch is not None]
    assert len(batches) == announced
    return batches


layouts = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 9), st.integers(1, 12))


@settings(max_examples=40)
@given(st.lists(layouts, max_size=3), st.sampled_from([None, 0, 7]), st.sampled_from([1, 3]))
def test_any_chain_of_layouts_reads_each_sample_once_in_one_order(roots, chain, shuffle, count):
    common = {"stop": SIZES[:count], "shuffle": shuffle, "follow": False}
    seen, start = [], "earliest"
    for world_size, workers, batch_size, rounds in chain:
        layout = {"world_size": world_size, "batch_size": batch_size, "start": start}
        ranks = [loader(roots[:count], workers, rank=rank, **layout, **common) for rank in range(world_size)]
        for batches in list(zip(*ranks, strict=True))[:rounds]:
            assert all(batch.position == batches[0].position for batch in batches)
            seen += numbers(batches)
            start = json.loads(json.dumps(batches[0].position))
    seen += numbers(Reader(roots[:count], "s", start=start, **common))
    assert sorted(seen) == [1000 * index + n for index in range(count) for n in range(SIZES[index])]
    if shuffle is not None or count == 1:
        assert seen == numbers(Reader(roots[:count], "s", **common))


def test_a_last_partial_round_is_left_and_logged(roots, caplog):
    ranks = [loader(roots[0], 2, rank=rank, world_size=2, batch_size=2, stop=11) for rank in range(2)]
    assert [numbers(batches) for batches in ranks] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert "last 3 samples" in caplog.text


@pytest.mark.parametrize("shuffle", [None, 4])
def test_another_epoch_is_a_whole_new_pass(roots, shuffle):
    options = {"batch_size": 10, "stop": 100, "shuffle": shuffle}
    third = loader(roots[0], 1, epoch=3, start=20, **options)
    pinned = WorkerReader(roots[0], "s", start=third[2].position, **options).plan.pinned()
    for resumed in ({**options, "start": third[2].position}, {**options, **pinned}):
        assert numbers(loader(roots[0], 2, **resumed)) == numbers(third[3:])
        assert numbers(loader(roots[0], 2, epoch=3, **resumed)) == numbers(third[3:])
        fourth = loader(roots[0], 2, epoch=4, **resumed)
        assert sorted(numbers(fourth)) == list(range(20, 100))
        assert (numbers(fourth) == numbers(third)) == (shuffle is None)
        assert numbers(loader(roots[0], 1, epoch=4, start=fourth[0].position, **options)) == numbers(fourth[1:])


def test_pinned_bounds_and_a_shuffled_position_keep_their_range_while_the_stream_grows(tmp_path):
    write(tmp_path, "s", counters(0, 20))
    bounded = WorkerReader(tmp_path, "s", follow=False).plan.pinned()
    latest = WorkerReader(tmp_path, "s", start="latest").plan.pinned()
    batch = next(Reader(tmp_path, "s", batch_size=5, shuffle=1, follow=False))
    write(tmp_path, "s", counters(20, 30))
    assert numbers(Reader(tmp_path, "s", batch_size=5, rank=1, world_size=2, **bounded)) == [
        *range(5, 10),
        *range(15, 20),
    ]
    assert numbers([next(Reader(tmp_path, "s", batch_size=5, rank=1, world_size=2, **latest))]) == list(range(25, 30))
    assert sorted(numbers([batch, *Reader(tmp_path, "s", shuffle=1, start=batch.position)])) == list(range(20))
    with pytest.raises(ValueError, match="shuffle=1, not 2"):
        Reader(tmp_path, "s", shuffle=2, start=batch.position)


@given(st.integers(0, 3000), st.integers(0, 2**64), st.integers(0, 9))
def test_a_permutation_holds_every_item_once(size, seed, epoch):
    assert np.array_equal(np.sort(Permutation(size, seed, epoch)(np.arange(size))), np.arange(size))


def test_the_order_never_changes():
    assert Permutation(10, 0, 0)(np.arange(10)).tolist() == [8, 9, 5, 6, 1, 4, 7, 2, 0, 3]
    assert Permutation(10**12, 7, 2)(np.arange(2)).tolist() == [785611371212, 865971171872]


def test_a_trillion_items_are_mixed_evenly():
    items = Permutation(10**12, 1, 0)(np.arange(10**11, 10**11 + 50_000))
    assert len(set(items.tolist())) == len(items)
    cells = items * 16 // 10**12
    assert stats.chisquare(np.bincount(cells[:-1:2] * 16 + cells[1::2], minlength=256)).pvalue > 0.001
    assert stats.chisquare(np.bincount(items % 101)).pvalue > 0.001


def test_over_seeds_every_pair_of_a_few_items_comes_first_equally_often():
    pairs = [Permutation(6, seed, 0)(np.arange(2)) @ [6, 1] for seed in range(900)]
    counts = np.unique(pairs, return_counts=True)[1]
    assert len(counts) == 30 and stats.chisquare(counts).pvalue > 0.001
