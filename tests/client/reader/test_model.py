"""Conditions and windows against the model, over gaps, retention, ranks, workers and resumes."""

import json
import shutil
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.client.reader.model import CONDITIONS, UNROLLS, check_values, columns, currents, draws, loader, simulate
from tests.client.reading import damage, expire, write
from tests.store.archive.streams import upload
from tests.store.repair.test_repair import mend
from tests.support import Daemon
from tfstream import Reader
from tfstream.client.reader import schedule, shuffling, walks
from tfstream.client.sequences import window_scan
from tfstream.client.sources import source_set

COUNT = 400
ROWS = simulate(COUNT, seed=1)
LOST = [130, 131, 132, 199, 200, 333]
STORED = {"whole": ROWS, "worn": [row for row in ROWS[100:] if row.n not in LOST]}


@pytest.fixture(scope="module", autouse=True)
def small_steps():
    """Makes this short stream span many stretches, and its paused and dead environments idle."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (walks, schedule, shuffling):
            patch.setattr(module, "FIRST_STRETCH", 9)
        patch.setattr(walks, "SCAN_STEPS", 50)
        patch.setattr(walks, "_CACHED_STEPS", 100)
        patch.setattr(window_scan, "SCAN_STEPS", 8)
        patch.setattr(window_scan, "HORIZON", 40)
        patch.setattr(source_set, "DOWN_AFTER", 60)  # a busy machine must not make a source count as down
        yield


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each of `STORED` as the stream "s" of a root, and the worn one behind a daemon and in an archive too."""
    base = tmp_path_factory.mktemp("model")
    for start in range(0, COUNT, 100):
        write(base / "whole", "s", columns(ROWS[start : start + 100]))
    worn = shutil.copytree(base / "whole", base / "worn")
    for offset in LOST:
        damage(worn, "s", offset)
    mend(worn / "s")
    expire(worn, 100)
    url = upload(worn, f"file://{base}/archive")
    with Daemon(base / "daemon", root=str(shutil.copytree(worn, base / "served"))) as daemon:
        yield {"whole": base / "whole", "worn": worn, "daemon": daemon.reader, "archive": url}


def stored_at(place):
    return STORED.get(place, STORED["worn"])


places = st.sampled_from(["whole", "worn", "worn", "daemon", "archive"])
conditions = st.sampled_from(list(CONDITIONS))
by_field = st.lists(st.integers(-4, 4), min_size=1, max_size=3).map(lambda steps: {"n": steps})
sequences = st.fixed_dictionaries(
    {
        "window": st.integers(1, 6) | by_field,
        "stride": st.sampled_from([1, 1, 2, 5]),
        "pad": st.booleans(),
        "by": st.sampled_from([("episode_id", "step"), ("episode_id", "step"), UNROLLS]),
    }
)
windows = st.one_of(st.just({}), st.just({"window": "episode"}), sequences, sequences)
layouts = st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 7), st.integers(1, 9))


@settings(max_examples=50)
@given(places, conditions, windows, st.sampled_from([None, None, 5]), st.lists(layouts, max_size=2), st.data())
def test_any_chain_of_layouts_gives_each_selected_draw_once(sources, place, where, window, shuffle, chain, data):
    start, stop = data.draw(st.sampled_from([(0, COUNT), (0, COUNT), (117, 331), (131, 200)]))
    rows = [row for row in stored_at(place) if start <= row.n < stop]
    expected = dict(draws(rows, where, **window))
    common = {"where": where, "stop": stop, "shuffle": shuffle, "on_gap": "skip", **window}
    reader = Reader(sources[place], "s", start=start, timeout=60, **common)
    order = currents(reader)
    assert order == list(expected) if shuffle is None else sorted(order) == sorted(expected)
    assert reader.skipped == len(draws(rows, **window)) - len(expected)

    seen = []
    for world_size, workers, size, rounds in chain:
        layout = {"world_size": world_size, "batch_size": size, "start": start}
        ranks = [loader(sources[place], "s", workers, rank=rank, **layout, **common) for rank in range(world_size)]
        left = len(order) - len(seen)
        assert len(ranks[0]) == (left // (size * world_size) if world_size > 1 else -(-left // size))
        for batches in list(zip(*ranks, strict=True))[:rounds]:
            wanted = order[len(seen) : len(seen) + size * world_size]
            assert sorted(currents(batches)) == sorted(wanted)
            assert len({len(batch.offsets) for batch in batches}) == 1
            for batch in batches:
                check_values(batch, expected, **window)
                assert batch.position == batches[0].position
            seen += wanted
            start = json.loads(json.dumps(batches[0].position))
    rest = list(Reader(sources[place], "s", start=start, timeout=60, **common))
    assert seen + currents(rest) == order
    for batch in rest:
        check_values(batch, expected, **window)


@settings(max_examples=12)
@given(st.sampled_from(["whole", "worn"]), st.just({"window": "episode"}) | sequences, st.integers(7, 13))
def test_a_resume_after_any_batch_goes_on_exactly(sources, place, window, size):
    size = 1 if window["window"] == "episode" else size
    options = {"batch_size": size, "follow": False, "on_gap": "skip", **window}
    batches = list(Reader(sources[place], "s", **options))
    for before, after in pairwise(batches):
        resumed = next(Reader(sources[place], "s", start=before.position, **options))
        assert currents([resumed]) == currents([after])
        assert [steps.tolist() for steps in resumed["n"]] == [steps.tolist() for steps in after["n"]]


@settings(max_examples=30)
@given(places, windows, st.lists(conditions, min_size=1, max_size=6), st.integers(1, 2), st.integers(1, 9))
def test_a_new_condition_holds_from_the_very_next_batch(sources, place, window, cycle, world_size, size):
    rows = stored_at(place)
    left = [current for current, _ in draws(rows, **window)]
    options = {"batch_size": size, "world_size": world_size, "stop": COUNT, "on_gap": "skip", "timeout": 60}
    ranks = [Reader(sources[place], "s", start=rows[0].n, rank=r, **options, **window) for r in range(world_size)]
    skipped = 0
    for turn in range(12):
        where = cycle[turn % len(cycle)]
        selected = dict(draws(rows, where, **window))
        wanted = [n for n in left if n in selected][: size * world_size]
        if len(wanted) < size * world_size:
            break
        for reader in ranks:
            reader.where = where
        assert currents(map(next, ranks)) == wanted
        passed = left.index(wanted[-1]) + 1
        skipped += passed - len(wanted)
        left = left[passed:]
        assert {reader.skipped for reader in ranks} == {skipped}


@settings(max_examples=12)
@given(conditions, windows, st.lists(st.integers(1, 60), min_size=3, max_size=6))
def test_a_follower_gives_each_draw_as_soon_as_it_is_whole(tmp_path_factory, where, window, bursts):
    root = tmp_path_factory.mktemp("growing")
    reader = Reader(root, "s", where=where, timeout=0, **window)
    seen, end = [], 0
    with tfstream.Producer(root, "s") as producer:
        for burst in bursts:
            producer.send_batch(columns(ROWS[end : end + burst]))
            producer.flush()
            end += burst
            with pytest.raises(tfstream.Timeout):
                seen.extend(reader)
            assert currents(seen) == [current for current, _ in draws(ROWS[:end], where, **window)]


@settings(max_examples=10)
@given(conditions, windows, st.sampled_from([None, 3]), layouts)
def test_many_sources_give_the_draws_of_each(sources, tmp_path_factory, where, window, shuffle, layout):
    other, rows = tmp_path_factory.mktemp("other"), simulate(90, seed=2)
    write(other, "s", columns(rows))
    both = [other, sources["daemon"]]
    expected = dict(draws(rows, where, **window))
    expected |= {2**48 + current: steps for current, steps in draws(STORED["worn"], where, **window)}
    common = {"where": where, "stop": [90, COUNT], "shuffle": shuffle, "on_gap": "skip", **window}
    world_size, workers, size, rounds = layout
    split = {"start": [0, 100], "world_size": world_size, "batch_size": size}
    ranks = [loader(both, "s", workers, rank=rank, **split, **common) for rank in range(world_size)]
    seen = [batch for batches in list(zip(*ranks, strict=True))[:rounds] for batch in batches]
    seen += Reader(both, "s", start=seen[-1].position if seen else [0, 100], timeout=60, **common)
    assert sorted(currents(seen)) == sorted(expected)
    for batch in seen:
        check_values(batch, expected, **window)


@settings(max_examples=15)
@given(st.sampled_from(["worn", "daemon"]), conditions, windows, st.sampled_from([None, 3]))
def test_by_default_a_gap_raises_after_the_draws_before_it(sources, place, where, window, shuffle):
    seen = []
    with pytest.raises(tfstream.ExpiredError) as raised:
        seen.extend(Reader(sources[place], "s", where=where, follow=False, shuffle=shuffle, timeout=60, **window))
    if shuffle is None:
        assert (raised.value.start, raised.value.stop) == (130, 133)
        assert currents(seen) == [current for current, _ in draws(ROWS[100:130], where, **window)]
    with pytest.raises(tfstream.ExpiredError) as raised:
        next(Reader(sources[place], "s", start=7, where=where, timeout=60, **window))
    assert (raised.value.start, raised.value.stop) == (7, 100)
