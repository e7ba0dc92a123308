"""One stream name at several sources. Sample n of source i holds 1000 * i + n."""

from itertools import islice

import numpy as np
import pytest
from scipy import stats

import tfstream
from tests.client.reading import counters, interleaved, numbers, steps, write
from tests.store.archive.streams import upload
from tests.support import wait_until
from tfstream import Field, Reader, Replay
from tfstream.client.sources import source_set


@pytest.fixture
def roots(tmp_path):
    made = [tmp_path / "a", tmp_path / "b"]
    write(made[0], "s", counters(0, 30))
    write(made[1], "s", counters(1000, 1010))
    return made


def test_offsets_name_the_source_and_a_position_holds_in_any_order_of_them(roots):
    reader = Reader(roots, "s", batch_size=4, follow=False)
    seen = list(islice(reader, 8))
    seen += Reader(roots[::-1], "s", start=seen[-1].position, follow=False)
    assert sorted(numbers(seen)) == [*range(30), *range(1000, 1010)]
    batch = next(Reader(roots, "s", batch_size=40, shuffle=0, follow=False))
    source, offset = divmod(batch.offsets, 2**48)
    assert batch["n"].tolist() == (1000 * source + offset).tolist() and len(set(batch["n"])) == 40
    assert numbers(Reader(roots[::-1], "s", shuffle=0, follow=False)) == batch["n"].tolist()


def test_an_idle_or_absent_source_holds_up_no_other(roots, tmp_path, caplog):
    sources = [*roots, tmp_path / "c"]
    sources[2].mkdir()
    ranks = [Reader(sources, "s", batch_size=5, rank=rank, world_size=2, timeout=60) for rank in range(2)]
    seen = [list(islice(reader, 4)) for reader in ranks]
    assert f"there is no stream s at {sources[2]} yet" in caplog.text
    write(sources[2], "s", counters(2000, 2010))
    write(sources[1], "s", counters(1010, 1020))
    for batches, reader in zip(seen, ranks, strict=True):
        batches += islice(reader, 2)
    assert sorted(numbers(seen[0] + seen[1])) == [*range(30), *range(1000, 1020), *range(2000, 2010)]

    again = Reader(sources, "s", batch_size=5, world_size=2, start=seen[0][2].position, timeout=60)
    assert sorted(numbers(islice(again, 3))) == sorted(numbers(seen[0][3:]))


def test_a_source_without_the_stream_is_refused_unless_nothing_is_asked_of_it(roots, tmp_path):
    sources = [*roots, tmp_path / "typo"]
    with pytest.raises(tfstream.StorageError, match=r"there is no stream s at .*typo"):
        Reader(sources, "s", follow=False)
    assert len(numbers(Reader(sources, "s", follow=False, stop=[None, None, 0]))) == 40


def test_a_position_whose_source_is_missing_is_refused_and_a_new_source_is_read_whole(roots, tmp_path):
    position = next(Reader(roots, "s", batch_size=4, follow=False)).position
    write(tmp_path / "c", "s", counters(2000, 2005))
    for sources in ([roots[0]], [roots[0], tmp_path / "c"]):
        following = Reader(sources, "s", start=position)
        for _ in range(2):
            with pytest.raises(tfstream.StorageError, match=r"lacks 1 of them.*start=\[position\] \* "):
                next(following)
    rest = numbers(Reader([roots[0], tmp_path / "c"], "s", start=[position] * 2, follow=False))
    assert sorted(rest) == [*range(4, 30), *range(2000, 2005)]
    assert len(numbers(Reader([*roots, tmp_path / "c"], "s", start=position, follow=False))) == 41


@pytest.mark.parametrize("shuffle", [None, 0])
def test_ranks_split_a_daemon_an_archive_and_a_root_and_resume_as_other_ranks(daemon, tmp_path, shuffle):
    write(daemon.ingest, "s", counters(0, 24))
    write(tmp_path / "old", "s", counters(1000, 1036))
    write(tmp_path / "root", "s", counters(2000, 2012))
    sources = [daemon.reader, upload(tmp_path / "old", f"file://{tmp_path}/archive"), tmp_path / "root"]
    options = {"stop": [24, 36, 12], "shuffle": shuffle, "timeout": 60}
    before = [list(islice(Reader(sources, "s", batch_size=3, rank=r, world_size=2, **options), 6)) for r in range(2)]
    position = before[0][-1].position
    assert position == before[1][-1].position
    after = [
        list(Reader(sources, "s", batch_size=4, rank=r, world_size=3, start=position, **options)) for r in range(3)
    ]
    assert [len(batches) for batches in after] == [3, 3, 3]
    seen = [n for batches in before + after for n in numbers(batches)]
    assert sorted(seen) == [*range(24), *range(1000, 1036), *range(2000, 2012)]


def test_commits_go_to_every_source(roots):
    reader = Reader(roots, "s", batch_size=4, name="trainer", follow=False)
    reader.commit(list(islice(reader, 8))[-1].position)
    rest = numbers(Reader(roots, "s", name="trainer", start="committed", follow=False))
    assert rest and sorted(rest) == sorted(numbers(reader))


def test_sources_must_be_different_streams_with_one_schema(roots, tmp_path):
    with pytest.raises(ValueError, match="same stream"):
        Reader([roots[0], str(roots[0])], "s", follow=False)
    write(tmp_path / "odd", "s", {"n": np.float32([1])})
    with pytest.raises(tfstream.SchemaError, match="does not match the other sources"):
        Reader([*roots, tmp_path / "odd"], "s", follow=False)
    with pytest.raises(tfstream.StorageError, match="none of the"):
        Reader(roots, "s", start=next(Reader(tmp_path / "odd", "s")).position, follow=False)
    write(roots[1], "s", {**counters(1010, 1011), "new": [7]}, schema={"new": Field("int64", default=-1)})
    assert sorted(n for batch in Reader(roots, "s", follow=False) for n in batch["new"]) == [-1] * 40 + [7]


@pytest.mark.parametrize("order", [1, -1])
def test_fields_may_name_what_only_some_sources_have(roots, tmp_path, order):
    write(roots[1], "s", {**counters(1010, 1011), "new": [7]}, schema={"new": Field("int64", default=-1)})
    sources = [roots[0], tmp_path / "empty", roots[1]][::order]
    for options in ({}, {"shuffle": 1}):
        batches = Reader(sources, "s", fields="new", follow=False, stop=[None, 0, None], **options)
        assert sorted(n for batch in batches for n in batch["new"]) == [-1] * 40 + [7]
    assert set(next(Reader(sources, "s", fields=["n", "new"]))) == {"n", "new"}
    assert set(Replay(sources, "s", batch_size=2000, fields="new", seed=0).sample()["new"]) == {-1, 7}
    for drawing in (Reader(sources, "s", fields="newt"), Replay(sources, "s", batch_size=1, fields="newt")):
        for _ in range(2):
            with pytest.raises(tfstream.SchemaError, match=r"newt: no such field\. The fields are .*new"):
                next(drawing)


def test_a_missing_field_names_the_sources_that_could_not_be_asked(roots, tmp_path):
    with pytest.raises(tfstream.SchemaError, match=r"new: no such field.*no answer from ipc://"):
        next(Reader([roots[0], f"ipc://{tmp_path}/down"], "s", fields="new", timeout=1))


@pytest.mark.parametrize(("weights", "share"), [(None, 0.25), ([1, 3], 0.75), ([1, 0], 0)])
def test_replay_goes_by_size_or_by_weight(roots, weights, share):
    batch = Replay(roots, "s", batch_size=8000, weights=weights, seed=0).sample()
    source, offset = divmod(batch.offsets, 2**48)
    assert batch["n"].tolist() == (1000 * source + offset).tolist()
    assert stats.binomtest(int(source[:4000].sum()), 4000, share).pvalue > 0.001
    assert stats.chisquare(np.bincount(offset[source == 0])).pvalue > 0.001


def test_priorities_and_windows_span_sources(tmp_path):
    roots = [tmp_path / "a", tmp_path / "b"]
    for index, root in enumerate(roots):
        write(root, "s", {**steps(interleaved([6], lanes=1)), "host": np.full(6, index)})
    replay = Replay(roots, "s", batch_size=4000, window=2, alpha=1, beta=1, seed=0)
    batch = replay.sample()
    assert (batch.offsets >> 48 == batch["host"].T).all() and (np.diff(batch["step"]) == 1).all()
    replay.update_priorities(batch.offsets, 1 + 3 * batch["host"][:, 0])
    resumed = Replay(roots, "s", batch_size=4000, window=2, alpha=1)
    resumed.load_state_dict(replay.state_dict())
    batch = resumed.sample()
    assert batch.offsets.tolist() == replay.sample().offsets.tolist()
    assert stats.binomtest(int(batch["host"][:, 0].sum()), 4000, 0.8).pvalue > 0.001
    assert batch.weights.tolist() == np.where(batch["host"][:, 0], 0.25, 1).tolist()


def test_a_daemon_that_is_down_is_reported_while_the_rest_go_on(daemon, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(source_set, "DOWN_AFTER", 0.3)
    root = tmp_path / "local"
    sources = [daemon.reader, root]
    write(daemon.ingest, "s", counters(0, 10))
    write(root, "s", counters(1000, 1010))
    reader, replay = Reader(sources, "s", batch_size=10, timeout=60), Replay(sources, "s", batch_size=400, timeout=60)
    assert sorted(numbers(islice(reader, 2))) == [*range(10), *range(1000, 1010)]
    wait_until(lambda: replay.sample()["n"].min() < 1000)

    daemon.kill()
    write(root, "s", counters(1010, 1030))
    batches = list(islice(reader, 2))
    assert numbers(batches) == list(range(1010, 1030))
    assert replay.sample()["n"].min() >= 1000
    assert f"{daemon.reader} is down" in caplog.text
    late = Reader(sources, "s", start=batches[0].position, timeout=60)
    position = next(late).position
    with pytest.raises(tfstream.Timeout, match=f"no answer from {daemon.reader}"):
        list(Reader(sources, "s", follow=False, timeout=0.1))

    write(daemon.start().ingest, "s", counters(10, 20))
    for each in (reader, late, Reader(sources, "s", start=position, timeout=60)):
        assert numbers([next(each)]) == list(range(10, 20))
    wait_until(lambda: replay.sample()["n"].min() < 1000)
    assert "answers again" in caplog.text
