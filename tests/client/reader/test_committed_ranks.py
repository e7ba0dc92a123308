"""Ranks that commit under one name. Whichever of them died, lagged or started late, a resume skips nothing."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.client.reading import counters, numbers, write
from tests.store.archive.streams import upload
from tests.support import tfstream_command, wait_until
from tfstream import Reader
from tfstream.adapters.ranges import Range
from tfstream.client.producer.finish import finish
from tfstream.client.sources.opening import open_source

names = (f"job{n}" for n in itertools.count())


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    made = [tmp_path_factory.mktemp("root") for _ in range(2)]
    for index, root in enumerate(made):
        write(root, "s", counters(1000 * index, 1000 * index + 120))
        finish(root, "s")
    return made


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "root", "s", counters(0, 120))
    finish(tmp_path / "root", "s")
    return tmp_path / "root"


def rank(source, number, world_size=2, **options):
    options = {"batch_size": 5, "name": "job", "start": "committed", "timeout": 60, **options}
    return Reader(source, "s", rank=number, world_size=world_size, **options)


def work(reader, batches=None):
    """Commits after each batch, and returns the samples."""
    seen = []
    for batch in islice(reader, batches):
        seen += numbers([batch])
        reader.commit(batch.position)
    return seen


def left(source, **options):
    return numbers(Reader(source, "s", **{"name": "job", "start": "committed", "timeout": 60, **options}))


# A run is a batch size, and for each rank, in the order in which they start: its number of batches.
runs = st.tuples(
    st.integers(1, 4),
    st.lists(st.integers(0, 4), min_size=1, max_size=3).flatmap(lambda n: st.permutations(list(enumerate(n)))),
)


@settings(max_examples=20)
@given(st.lists(runs, min_size=1, max_size=4), st.sampled_from([None, 3]), st.integers(1, 2), st.booleans())
def test_no_chain_of_runs_skips_a_sample(roots, chain, shuffle, count, follow):
    options = {"name": next(names), "shuffle": shuffle, "follow": follow}
    seen = set()
    for size, ranks in chain + chain[-1:]:
        for number, batches in ranks:
            seen.update(work(rank(roots[:count], number, len(ranks), batch_size=size, **options), batches))
    seen.update(left(roots[:count], **options))
    assert sorted(seen) == [1000 * index + n for index in range(count) for n in range(120)]


@pytest.mark.parametrize("kind", ["root", "daemon", "archive"])
def test_ranks_go_on_together_from_the_slowest(root, kind, serve, tmp_path):
    source = serve(root=str(root)).reader if kind == "daemon" else root
    source = upload(root, f"file://{tmp_path}/archive") if kind == "archive" else source
    slow, fast = rank(source, 1, stop=120), rank(source, 0, stop=120)
    work(slow, 2)
    work(fast, 9)
    assert [numbers(islice(rank(source, number, stop=120), 1))[0] for number in range(2)] == [20, 25]
    assert left(source, stop=120) == list(range(20, 120))
    [row] = json.loads(tfstream_command("ls", "--json", source).stdout)
    assert row["readers"] == {"job": {"offset": 20, "lag": 100}}
    work(slow), work(fast)
    assert left(source, stop=120) == []


def test_committed_is_fixed_when_the_reader_is_made(root):
    made_early = rank(root, 0, 1)
    work(rank(root, 0, 1), 3)
    assert numbers(made_early) == list(range(120))


def test_a_rank_that_starts_late_begins_where_the_others_began(root):
    work(rank(root, 0, 1), 2)
    seen = work(rank(root, 0), 3)
    seen += work(rank(root, 0))  # nobody waits for it, so it repeats nothing
    seen += work(rank(root, 1))
    assert sorted(seen) == list(range(10, 120))
    assert left(root) == []


def test_ranks_that_commit_at_the_same_moment_join_one_run(root):
    for size in (1, 2, 3):
        readers = [rank(root, number, 4, batch_size=size) for number in range(4)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, readers, [1] * 4))
    assert left(root) == list(range(24, 120))


def test_ranks_that_start_over_do_not_count_the_commits_of_the_run_before(root):
    for number in range(2):
        work(rank(root, number))
    work(rank(root, 0, start="earliest"), 3)
    assert left(root) == list(range(120))
    work(rank(root, 1, start="earliest"), 4)
    assert left(root) == list(range(30, 120))


def test_one_of_ranks_in_lockstep_commits_for_all_only_if_it_says_so(root, caplog):
    ranks = [rank(root, number) for number in range(2)]
    for batch, _ in islice(zip(*ranks, strict=True), 4):
        ranks[0].commit(batch.position)
    assert "rank 1 has not committed" in caplog.text and "all_ranks=True" in caplog.text
    assert [len(list(rank(root, number))) for number in range(2)] == [12, 12]

    ranks[0].commit(batch.position, all_ranks=True)
    assert sorted(numbers(rank(root, 0)) + numbers(rank(root, 1))) == left(root) == list(range(40, 120))


def test_ranks_with_names_of_their_own_go_on_from_their_own_commits(root):
    seen = []
    for batches in (3, 1), (None, None):
        for number in range(2):
            seen += work(rank(root, number, name=f"{'long' * 31}-{number}"), batches[number])
    assert sorted(seen) == list(range(120))


def test_the_ranks_and_workers_of_a_dataset_that_follows_many_sources_commit_their_own_parts(tmp_path):
    sources = [tmp_path / "a", tmp_path / "b"]
    for index, source in enumerate(sources):
        write(source, "s", counters(1000 * index, 1000 * index + 40))
    options = {"batch_size": 5, "name": "job", "start": "committed", "timeout": 60, "keys": None, "world_size": 2}
    datasets = [Range.of(sources, "s", rank=number, **options) for number in range(2)]
    datasets = [dataset.changed(**dataset.bounds()) for dataset in datasets]
    for number, worker in itertools.product(range(2), range(2)):
        assert len(left(sources, follow=False)) == 80
        for batch in islice(filter(None, datasets[number].batches(None, worker, 2)), 4):
            datasets[number].commit(batch.position)
    assert sorted(left(sources, follow=False)) == [*range(30, 40), *range(1030, 1040)]
    with pytest.raises(ValueError, match="none can commit for all"):
        datasets[1].commit(batch.position, all_ranks=True)


def test_retention_and_the_lag_metric_see_the_slowest_rank(serve):
    daemon = serve(shard={"max_bytes": 4096, "max_age": "0.2s"}, retention={"max_age": "0.1s", "wait_for": ["job"]})
    write(daemon.ingest, "s", counters(0, 300))
    stream = tfstream.open(daemon.reader, "s", timeout=60)
    slow, fast = (rank(daemon.reader, number, batch_size=50, stop=300) for number in (1, 0))
    work(slow, 1)
    work(fast)
    wait_until(lambda: stream.first > 0 and daemon.metric("tfstream_reader_lag_samples") == 200)
    assert left(daemon.reader, follow=False) == list(range(100, 300))
    work(slow)
    wait_until(lambda: len(stream) == 0)


@pytest.mark.parametrize(
    "run",
    [7, {"number": "x"}, {"number": 1, "ranks": 10**12}, {"number": 1, "ranks": 2, "layout": 3}, {"number": 1}],
)
def test_an_entry_with_a_malformed_run_is_a_plain_position(root, run):
    position = next(rank(root, 0, 1)).position
    open_source(root, "s").commit("job", 5, {**position, "run": run})
    assert left(root) == list(range(5, 120))
    work(rank(root, 0), 1), work(rank(root, 1), 1)
    assert left(root) == list(range(15, 120))
