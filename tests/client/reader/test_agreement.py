"""What ranks and workers must agree on, when each of them looks at the stream at another moment.

Sample n of source i holds 1000 * i + n.
"""

import json
import re
import shutil
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.client.reading import counters, expire, numbers, write
from tests.support import wait_until
from tfstream import Reader
from tfstream.adapters.ranges import Range
from tfstream.client.producer.finish import finish
from tfstream.client.sources import source_set
from tfstream.client.sources.opening import open_source

BOTH = [*range(40), *range(1000, 1040)]


@pytest.fixture
def roots(tmp_path):
    made = [tmp_path / "a", tmp_path / "b"]
    write(made[0], "s", counters(0, 40))
    write(made[1], "s", counters(1000, 1040))
    return made


def pinned(source, **arguments):
    """The range as a dataset keeps it."""
    given = Range.of(source, "s", **arguments)
    return given.changed(**given.bounds())


def worker(whole, number=0, workers=1, epoch=None):
    return (batch for batch in whole.batches(epoch, number, workers) if batch is not None)


def in_shards(root, start, stop):
    for first in range(start, stop, 7):
        write(root, "s", counters(first, min(first + 7, stop)))


def test_ranks_that_follow_many_sources_resume_from_their_own_positions_and_from_no_other(roots):
    def rank(number, **options):
        return Reader(roots, "s", batch_size=5, rank=number, world_size=2, timeout=60, **options)

    before = [list(islice(rank(0), 3)), list(islice(rank(1), 5))]
    positions = [json.loads(json.dumps(batches[-1].position)) for batches in before]
    for root in roots:
        finish(root, "s")
    refused = [
        lambda: rank(1, start=positions[0]),
        lambda: rank(1, start=positions[0], follow=False),
        lambda: rank(0, start=positions[0], shuffle=1),
        lambda: Reader(roots, "s", start=positions[0]),
        lambda: Reader(roots, "s", start=positions[0], batch_size=4, world_size=2),
        lambda: worker(pinned(roots, start=positions[0], batch_size=5, rank=0, world_size=2), 0, 2),
    ]
    for make in refused:
        with pytest.raises(ValueError, match="holds only for rank 0 of 2") as raised:
            next(make())
        assert json.loads(re.search(r"start=(.*)", str(raised.value))[1]) == [*positions[0]["offsets"].values()]

    after = [list(rank(number, start=positions[number], follow=False)) for number in range(2)]
    assert sorted(n for batches in before + after for n in numbers(batches)) == BOTH
    with pytest.raises(ValueError, match="holds only for rank 0 of 2"):
        rank(1, start=after[0][0].position)


def test_the_bounds_of_rank_0_do_not_replace_the_own_position_of_another_rank(roots):
    layouts = [{"batch_size": 5, "rank": number, "world_size": 2} for number in range(2)]
    before = [list(islice(Reader(roots, "s", **layout), 2 + 3 * layout["rank"])) for layout in layouts]
    for root in roots:
        finish(root, "s")
    bounds = Range.of(roots, "s", batch_size=5, start=before[0][-1].position).bounds()
    owns = [Range.of(roots, "s", start=before[n][-1].position, **layouts[n]).changed(**bounds) for n in range(2)]
    assert sorted(n for batches in [*before, *map(worker, owns)] for n in numbers(batches)) == BOTH


def test_workers_keep_their_shares_when_the_streams_are_finished_between_their_starts(roots):
    for index, root in enumerate(roots):
        write(root, "s", counters(1000 * index + 40, 1000 * index + 45))
    whole = pinned(roots, batch_size=5)
    early = worker(whole, 0, 2)
    seen = [next(early)]
    for root in roots:
        finish(root, "s")
    seen += [*worker(whole, 1, 2), *early]
    assert sorted(numbers(seen)) == [*range(45), *range(1000, 1045)]

    late = pinned(roots, batch_size=5)  # it sees the ends, so its positions hold for any layout
    position = list(islice(worker(late, 1, 2), 5))[-1].position
    assert numbers(Reader(roots, "s", start=position)) == list(range(1005, 1045))


def test_the_start_of_a_later_epoch_is_decided_once_for_all_workers(roots):
    resumed = pinned(roots[0], batch_size=4, start=next(Reader(roots[0], "s", batch_size=12)).position)
    loop = resumed.changed(start=resumed.start_of(1))
    early = worker(loop, 0, 2, epoch=1)
    seen = [next(early)]
    finish(roots[0], "s")
    assert sorted(numbers([*seen, *worker(loop, 1, 2, epoch=1), *early])) == list(range(12, 40))
    assert numbers(worker(resumed.changed(start=resumed.start_of(2)), epoch=2)) == list(range(40))


def test_a_rank_that_starts_after_the_finish_does_not_speak_for_one_that_started_before(roots):
    options = {"batch_size": 5, "world_size": 2}
    next(Reader(roots, "s", rank=1, **options))
    for root in roots:
        finish(root, "s")
    for late in (Reader(roots, "s", rank=0, **options), worker(pinned(roots, rank=0, **options))):
        position = next(late).position
        with pytest.raises(ValueError, match="follow=False"):
            Reader(roots, "s", rank=1, start=position, **options)


@pytest.fixture(scope="module")
def aging(tmp_path_factory):
    """Copies of one stream of 84 samples, by their oldest offset."""
    base = tmp_path_factory.mktemp("aging")
    in_shards(base / "whole", 0, 84)
    finish(base / "whole", "s")
    for first in (0, 7, 14, 21):
        expire(shutil.copytree(base / "whole", base / str(first)), first)
    return {first: base / str(first) for first in (0, 7, 14, 21)}


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 7, 14, 21]), min_size=2, max_size=4), st.integers(1, 5), st.integers(1, 2))
def test_ranks_skip_no_stored_sample_wherever_retention_has_put_the_start_for_each(aging, firsts, size, workers):
    span, seen = size * len(firsts), []
    for rank, first in enumerate(firsts):
        whole = pinned(aging[first], batch_size=size, rank=rank, world_size=len(firsts))
        batches = [batch for number in range(workers) for batch in worker(whole, number, workers)]
        assert [len(batch["n"]) for batch in batches] == [size] * ((84 - first) // span)
        seen += numbers(batches)
    assert len(seen) == len(set(seen))
    assert set(seen) >= set(range(max(firsts), 84 - span + 1))


def test_a_position_after_such_a_start_holds_for_any_layout(aging):
    ranks = [Reader(aging[7], "s", batch_size=3, rank=rank, world_size=2) for rank in range(2)]
    before = [next(reader) for reader in ranks]
    assert sorted(numbers(before)) == list(range(7, 13)) and before[0].position == before[1].position
    after = [Reader(aging[7], "s", batch_size=2, rank=r, world_size=5, start=before[0].position) for r in range(5)]
    assert sorted(n for reader in after for n in numbers(reader)) == list(range(13, 83))


def test_ranks_do_not_shuffle_from_a_start_that_retention_moves(aging):
    options = {"batch_size": 7, "world_size": 2, "shuffle": 1}
    with pytest.raises(ValueError, match=r"now at 14\b.*same offset"):
        Reader(aging[14], "s", **options)
    seen = [n for rank in range(2) for n in numbers(Reader(aging[14], "s", rank=rank, start=14, **options))]
    assert sorted(seen) == list(range(14, 84))


def test_workers_agree_on_the_start_of_a_stream_that_did_not_exist_yet(tmp_path):
    whole = pinned(tmp_path, batch_size=2, on_gap="skip")
    in_shards(tmp_path, 0, 28)
    finish(tmp_path, "s")
    early = numbers(worker(whole, 0, 2))
    expire(tmp_path, 7)
    assert sorted(n for n in early + numbers(worker(whole, 1, 2)) if n >= 7) == list(range(7, 28))


def test_workers_stay_disjoint_at_a_source_that_was_down_when_their_range_was_fixed(tmp_path, serve, monkeypatch):
    monkeypatch.setattr(source_set, "DOWN_AFTER", 0.3)
    write(tmp_path / "up", "s", counters(1000, 1004))
    finish(tmp_path / "up", "s")
    in_shards(tmp_path / "down", 0, 35)
    finish(tmp_path / "down", "s")
    expire(tmp_path / "down", 7)
    daemon = serve(root=str(tmp_path / "down"))
    daemon.kill()
    whole = pinned([tmp_path / "up", daemon.reader], batch_size=2)
    daemon.start()
    early = numbers(worker(whole, 0, 2))
    daemon.kill()
    expire(tmp_path / "down", 14)
    daemon.start()
    late = numbers(worker(whole, 1, 2))
    assert min(early) <= 8 and sorted(n for n in early + late if n >= 14) == [*range(14, 35), *range(1000, 1004)]


def test_a_source_that_is_down_keeps_its_place_in_the_positions_of_a_dataset(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(source_set, "DOWN_AFTER", 0.3)
    sources = [daemon.reader, tmp_path / "up"]
    write(daemon.ingest, "s", counters(0, 10))
    write(sources[1], "s", counters(1000, 1010))
    position = list(Reader(sources, "s", stop=5, timeout=60))[-1].position
    daemon.kill()
    position = next(worker(pinned(sources, start=position))).position
    daemon.start()
    assert numbers(Reader(sources, "s", start=position, follow=False, timeout=60)) == list(range(5, 10))


def test_a_source_that_missed_the_commits_of_an_epoch_is_read_whole_in_it(daemon, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(source_set, "DOWN_AFTER", 0.3)
    sources = [tmp_path / "up", daemon.reader]
    write(sources[0], "s", counters(0, 10))
    write(daemon.ingest, "s", counters(1000, 1010))
    whole = pinned(sources, batch_size=5, follow=False, name="job", timeout=60, keys=None)
    last = list(worker(whole, epoch=0))[-1].position
    wait_until(lambda: whole.commit(last) or "job" in open_source(sources[1], "s").committed())
    first = next(worker(whole, 0, 2, epoch=1))
    daemon.kill()
    whole.commit(first.position)
    assert "keeps the earlier position" in caplog.text
    daemon.start()
    rest = numbers(Reader(sources, "s", name="job", start="committed", follow=False, timeout=60))
    assert sorted(numbers([first]) + rest) == [*range(10), *range(1000, 1010)]


def test_a_dataset_may_start_at_an_offset_that_is_still_to_come(tmp_path):
    write(tmp_path, "s", counters(0, 5))
    whole = pinned(tmp_path, start=8, stop=10)
    assert whole.count(None) is None
    write(tmp_path, "s", counters(5, 10))
    assert numbers(worker(whole)) == [8, 9]
