"""A Reader's `where`: refusals, annotations, silence, and ranks under retention. See also test_model.py."""

import json
import shutil

import numpy as np
import pytest

import tfstream
from tests.client.reader.model import currents, loader
from tests.client.reading import counters, damage, expire, numbers, steps, write
from tfstream import Field, Reader
from tfstream.adapters.ranges import Range
from tfstream.client.producer.finish import finish

EVEN = "n % 2 == 0"


def episodes(ids, length=3):
    return steps([(episode, step, step == length - 1) for episode in ids for step in range(length)])


def ids(batches):
    return sorted({episode for batch in batches for episode in batch["episode_id"].tolist()})


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    for start in range(0, 200, 25):
        write(root, "s", counters(start, start + 25))
    return root


@pytest.fixture
def root(shards, tmp_path):
    """200 counters in shards of 25."""
    return shutil.copytree(shards, tmp_path / "root")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"where": "step >"}, "step >"),
        ({"where": "stpe > 1"}, "step"),
        ({"where": 3}, "string"),
        ({"where": "episode.length > 2"}, "follow=False"),
        ({"where": "episode.length > 2", "window": 2}, "follow=False"),
        ({"where": "episode.good", "annotations_at": 1}, "has only 0"),
        ({"where": "episode.good", "world_size": 2, "batch_size": 1}, "same annotations_at"),
        ({"annotations_at": -1}, "annotations_at"),
        ({"window": {"cod": range(2)}}, "code"),
        ({"window": {"code": range(2)}, "fields": ["step"]}, "fields="),
        ({"window": 2, "by": ("env_id", "env_step")}, "unrolls=True"),
        ({"stride": 2}, "window="),
    ],
)
def test_a_mistake_is_refused_when_the_reader_is_made(place, options, words):
    place.write(episodes([1]))
    with pytest.raises(tfstream.Error, match=words):
        place.reader(**options)


def test_a_stream_that_is_still_to_come_is_checked_at_first_sight(place):
    readers = [place.reader(where="m > 1"), place.reader(window=2)]
    place.count(3)
    for reader in readers * 2:
        with pytest.raises(tfstream.SchemaError):
            next(reader)


def test_a_refused_condition_leaves_the_reader_as_it_was(place):
    place.count(10)
    reader = place.reader(where=EVEN, batch_size=2)
    assert numbers([next(reader)]) == [0, 2]
    with pytest.raises(tfstream.SchemaError):
        reader.where = "extra > 0"
    assert reader.where == EVEN and numbers([next(reader)]) == [4, 6]

    place.write({**counters(10, 14), "extra": np.arange(4)}, schema={"extra": Field("int64", default=0)})
    reader.where = "extra > 1"
    assert numbers([next(reader)]) == [12, 13] and reader.skipped == 3 + 5
    with pytest.raises(ValueError, match="shuffled pass"):
        place.reader(shuffle=1, follow=False).where = EVEN


def test_a_field_of_only_one_source_has_its_default_at_the_other(tmp_path):
    write(tmp_path / "a", "s", counters(0, 3))
    write(tmp_path / "b", "s", {**counters(3, 6), "extra": np.arange(3)}, schema={"extra": Field("int64", default=1)})
    reader = Reader([tmp_path / "a", tmp_path / "b"], "s", where="extra == 1", follow=False)
    assert sorted(numbers(reader)) == [0, 1, 2, 4]


def test_a_condition_that_matches_nothing_says_so(place, caplog):
    place.write(episodes([1, 2]))
    reader = place.reader(where="step > 7", timeout=0)
    with pytest.raises(tfstream.Timeout, match="`step > 7` selects none of the 6 samples"):
        next(reader)
    reader.where = "step == 2"  # no batch was given, so all samples are judged again
    assert currents([next(reader)]) == [2, 5]
    with pytest.raises(tfstream.Timeout, match="matches 2 of the 6"):
        next(place.reader(where="step == 2", batch_size=3, timeout=0))

    for options in ({"where": "episode.lenght > 1"}, {"where": "step > 7", "window": 2}, {"window": 4}):
        for shuffle in (None, 1):
            caplog.clear()
            assert not list(place.reader(follow=False, shuffle=shuffle, **options))
            assert "the pass is empty" in caplog.text and options.get("where", "no window") in caplog.text


def test_episodes_are_judged_by_the_end_of_the_range(place):
    place.write(steps([(1, 0, False), (2, 0, False), (1, 1, True)]))
    reader = place.reader(where="episode.length == 2", stop=5, timeout=0)
    whole = place.reader(where="episode.length == 2", window="episode")
    with pytest.raises(tfstream.Timeout, match="reach its stop"):
        next(reader)
    assert currents([next(whole)]) == [0]
    place.write(steps([(2, 1, True), (3, 0, False), (3, 1, True)]))
    assert currents(reader) == [0, 1, 2, 3]
    assert currents([next(whole)]) == [1, 4]
    place.finish()
    assert currents(place.reader(where="episode.length == 2")) == list(range(6))


@pytest.mark.parametrize("shuffle", [None, 2])
def test_a_pass_sees_the_annotations_that_were_there_when_it_was_made(tmp_path, shuffle):
    write(tmp_path, "s", episodes(range(6)))
    stream = tfstream.open(tmp_path, "s")
    for episode in (1, 4):
        stream.annotate(episode, good=True)
    options = {"where": "episode.good", "stop": 18, "shuffle": shuffle, "batch_size": 1}
    reader = Reader(tmp_path, "s", **options)
    whole = Range.of(tmp_path, "s", **options)
    whole = whole.changed(**whole.bounds())
    stream.annotate(5, good=True)
    stream.annotate(4, good=None)

    first = next(reader)
    position = json.loads(json.dumps(first.position))
    assert ids([first, *Reader(tmp_path, "s", start=position, **options)]) == ids([first, *reader]) == [1, 4]
    assert ids(batch for r in (0, 1) for batch in whole.changed(rank=r, world_size=2).reader(epoch=1)) == [1, 4]
    assert ids(Reader(tmp_path, "s", **options)) == [1, 5]
    assert ids(Reader(tmp_path, "s", annotations_at=3, **options)) == [1, 4, 5]
    if shuffle is not None:
        with pytest.raises(ValueError, match="sees 2 annotations"):
            Reader(tmp_path, "s", start=position, annotations_at=3, **options)


def test_a_shuffled_position_holds_only_for_its_own_condition_and_window(tmp_path):
    write(tmp_path, "s", episodes(range(4)))
    long = f"episode.id in {list(range(2000))}"
    choices = [{}, {"where": long}, {"where": long + " or step"}, {"window": 2}, {"window": 2, "pad": True}]
    common = {"shuffle": 1, "follow": False, "batch_size": 2}
    for made in choices:
        position = next(Reader(tmp_path, "s", **common, **made)).position
        assert len(json.dumps(position)) < 1000
        assert position["version"] == (2 if made else 1)  # the first release refuses version 2
        for other in choices:
            if other is not made:
                with pytest.raises(ValueError, match="Resume with the same"):
                    Reader(tmp_path, "s", start=position, **common, **other)


@pytest.mark.parametrize("options", [{}, {"where": EVEN}])
def test_a_gap_that_comes_later_does_not_change_the_order_of_a_shuffle(root, options):
    options = {"shuffle": 3, "follow": False, "batch_size": 8, "on_gap": "skip", "start": 0, **options}
    order = numbers(Reader(root, "s", **options))
    running = Reader(root, "s", **options)
    first = next(running)
    expire(root, 100)
    rest = [n for n in order[8:] if n >= 100]
    assert numbers(Reader(root, "s", **{**options, "start": first.position})) == rest
    batches = list(running)
    assert [n for n in numbers(batches) if n >= 100] == rest and {len(b["n"]) for b in batches[:-1]} == {8}


def test_damage_is_named_after_the_selected_batches_before_it(root):
    damage(root, "s", 42)
    for path in root.glob("s/*"):  # so that the condition has to read the damaged record
        if path.name[0] == "0" and path.suffix not in (".tfrecord", ".tfindex", ".journal"):
            path.unlink()
    seen = []
    with pytest.raises(tfstream.CorruptionError, match="offset 42"):
        seen.extend(Reader(root, "s", where=EVEN, batch_size=5, follow=False))
    assert numbers(seen) == list(range(0, 40, 2))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("where", [None, "n % 7 > 0"])
def test_ranks_that_retention_overtakes_together_keep_full_and_equally_many_batches(root, where, workers):
    whole = Range.of(root, "s", batch_size=4, world_size=2, stop=200, on_gap="skip", where=where)
    ranks = [[whole.changed(rank=r).reader(worker=n, workers=workers) for n in range(workers)] for r in (0, 1)]
    seen = [[next(reader) for reader in rank] for rank in ranks]
    expire(root, 75)
    for batches, rank in zip(seen, ranks, strict=True):
        batches += [batch for reader in rank for batch in reader]
    assert len(seen[0]) == len(seen[1]) and {len(batch["n"]) for batch in seen[0] + seen[1]} == {4}
    given = numbers(seen[0] + seen[1])
    wanted = [n for n in range(75, 200) if where is None or n % 7]
    assert len(given) == len(set(given)) and set(given) >= set(wanted[7 * (workers > 1) : -7])


@pytest.mark.parametrize("options", [{}, {"where": "n % 3 > 0"}, {"shuffle": 1}, {"shuffle": 1, "where": EVEN}])
def test_a_rank_that_retention_overtakes_alone_gives_no_sample_of_another(root, options):
    options = {"batch_size": 4, "world_size": 2, "start": 0, "stop": 200, "on_gap": "skip", **options}
    ahead, behind = (Reader(root, "s", rank=r, **options) for r in (0, 1))
    seen = [*ahead, next(behind)]
    expire(root, 75)
    given = numbers([*seen, *behind])
    assert len(given) == len(set(given))


def test_a_rank_that_cannot_count_what_retention_took_raises_and_all_go_on_from_a_position(tmp_path):
    write(tmp_path, "s", counters(0, 20))
    options = {"batch_size": 3, "world_size": 2, "on_gap": "skip", "where": EVEN, "timeout": 0}
    reader, alone = Reader(tmp_path, "s", **options), Reader(tmp_path, "s", **{**options, "world_size": 1})
    position = next(reader).position
    next(alone)
    for start in (20, 45):
        write(tmp_path, "s", counters(start, start + 25))
    finish(tmp_path, "s")
    expire(tmp_path, 45)
    with pytest.raises(tfstream.ExpiredError, match="from one position"):
        next(reader)
    ranks = [loader(tmp_path, "s", 2, rank=r, start=position, **{**options, "timeout": 60}) for r in (0, 1)]
    assert sorted(numbers(ranks[0] + ranks[1])) == list(range(46, 70, 2))
    assert [batch["n"].tolist() for batch in alone][-4:] == np.arange(46, 70, 2).reshape(-1, 3).tolist()


def test_ranks_do_not_count_selected_samples_from_a_start_that_retention_moves(root):
    expire(root, 25)
    options = {"batch_size": 2, "world_size": 2}
    with pytest.raises(ValueError, match=r"now at 25\b.*same offset"):
        Reader(root, "s", where=EVEN, **options)
    reader = Reader(root, "s", **options)
    next(reader)
    with pytest.raises(ValueError, match="same offset"):
        reader.where = EVEN

    alone = Reader(root, "s", where=EVEN, follow=False)
    expire(root, 50)
    assert numbers(alone) == list(range(50, 200, 2))


def test_a_pass_that_judges_episodes_resumes_up_to_its_own_end(place, caplog):
    place.write(steps([(1, step, False) for step in range(5)]))
    place.write(episodes([2], 10))
    options = {"where": "episode.complete", "follow": False, "batch_size": 5}
    position = json.loads(json.dumps(next(place.reader(**options)).position))
    place.write(steps([(1, step, step == 9) for step in range(5, 10)]))
    assert currents(place.reader(start=position, **options)) == list(range(10, 15)) and "has grown" in caplog.text
    assert currents(place.reader(start=position, follow=False)) == list(range(10, 20))


def test_a_misspelt_name_that_selects_everything_is_logged_once(tmp_path, caplog):
    write(tmp_path, "s", episodes([1, 2]))
    stream = tfstream.open(tmp_path, "s")
    stream.annotate(1, bad=True)
    replay = tfstream.Replay(tmp_path, "s", batch_size=1, where="not episode.bda")
    for use, hint in [
        (lambda: [replay.sample(), replay.sample()], "episode.bad?"),
        (lambda: list(Reader(tmp_path, "s", where="episode.lenght != 3", follow=False)), "episode.length?"),
        (lambda: stream.episodes("not episode.bda"), "episode.bad?"),
    ]:
        caplog.clear()
        use()
        assert caplog.text.count(hint) == 1
    caplog.clear()
    assert len(stream.episodes("not episode.bad and episode.score is None")) == 1 and not caplog.text
