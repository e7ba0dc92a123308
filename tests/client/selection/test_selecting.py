"""`Selector`, `LiveSelection` and `Stream` against a plain Python model."""

import itertools
import tracemalloc
from random import Random

import numpy as np
import pytest

import tfstream
from tests.client.reading import lose, write
from tests.client.selection import model
from tfstream import Field
from tfstream.client.selection import blocks, episode_table, live, offset_log
from tfstream.client.selection.condition import Condition
from tfstream.client.selection.live import LiveSelection
from tfstream.client.selection.selector import Selector
from tfstream.client.sources.source_set import SourceSet

FACTS = ("id", "length", "complete", "terminated", "total_reward", "annotations")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SAMPLES", 23)
    monkeypatch.setattr(live, "BLOCK_SAMPLES", 31)
    monkeypatch.setattr(live, "_NEAR", 0)
    monkeypatch.setattr(episode_table, "_SPARE_ROWS", 2)
    monkeypatch.setattr(offset_log, "MEMORY_BYTES", 8000)


def annotate(stream, random, stored, count):
    made = [(random.choice(list(stored.values()))["episode_id"], model.random_values(random)) for _ in range(count)]
    for episode, values in made:
        stream.annotate(episode, **values)
    return made


class Follower:
    """Keeps the verdicts that a `LiveSelection` has given, as a replay does."""

    def __init__(self, source, stream):
        self.feed = model.feed_of(source, stream)
        self.live = LiveSelection(self.feed)
        self.verdicts = {}

    def selected(self, condition, start, stop):
        self.feed.refresh()
        for first, mask in self.live.follow(condition, start, stop):
            assert start <= first and first + len(mask) <= stop
            self.verdicts.update(zip(itertools.count(first), mask.tolist()))
        assert self.live.follow(condition, start, stop) == []
        return [offset for offset in range(start, stop) if self.verdicts[offset]]


@pytest.fixture(scope="module", params=[0, 1])
def damaged(request, tmp_path_factory):
    """A root whose stream "s" has gaps and annotations."""
    random = Random(request.param)
    root = tmp_path_factory.mktemp("root")
    rows = model.random_rows(random, 300, lanes=1 + 4 * request.param)
    model.write_rows(root, "s", rows, shard_bytes=8000)
    gone = [7, 8, 100, 161]
    lose(root, "s", gone)
    stored = {offset: row for offset, row in enumerate(rows) if offset not in gone}
    return root, stored, annotate(tfstream.open(root, "s"), random, stored, 40)


def test_a_selector_judges_any_range_by_any_end(damaged):
    root, stored, annotations = damaged
    random = Random(0)
    selector = Selector(model.feed_of(root, "s"), 25)
    for where in [None, *model.ALL_TESTS, *(model.random_condition(random) for _ in range(80))]:
        start, stop, judge_by = sorted(random.randint(0, 320) for _ in range(3))
        exclude = random.choice([(), (), (1, -2, 6)])
        found = selector.select(Condition.parse(where, exclude), start, stop, judge_by)
        known = {offset: row for offset, row in stored.items() if offset < judge_by}
        assert found.tolist() == model.selected(where, known, annotations[:25], exclude, start, stop), where


def test_a_stream_reads_and_lists_what_is_selected(damaged):
    root, stored, annotations = damaged
    random = Random(1)
    stream = tfstream.open(root, "s")
    assert stream.annotation_count == 40
    episodes = model.episodes_of(stored, annotations)
    for found, wanted in zip(stream.episodes(), episodes, strict=True):
        assert [getattr(found, fact) for fact in FACTS] == [getattr(wanted, fact) for fact in FACTS]
        assert found.offsets.tolist() == wanted.offsets
    for where in ["True", *(model.random_condition(random) for _ in range(25))]:
        offsets = model.selected(where, stored, annotations)
        batch = stream.read(where=where, fields="version")
        assert batch.offsets.tolist() == offsets, where
        assert batch.keys() == {"version"} and batch["version"].tolist() == [stored[n]["version"] for n in offsets]
        wanted = [episode.offsets for episode in episodes if set(episode.offsets) & set(offsets)]
        assert [episode.offsets.tolist() for episode in stream.episodes(where)] == wanted, where


def test_a_live_selection_moves_over_gaps(damaged):
    root, stored, annotations = damaged
    random = Random(2)
    for _ in range(6):
        follower = Follower(root, "s")
        for stop in [*range(9, 300, 13), 300]:
            if stop == 9 or random.random() < 0.3:
                where, exclude = random.choice([(None, (1, 6)), *[(model.random_condition(random), ())] * 5])
                condition, capacity = Condition.parse(where, exclude), random.choice([5, 40, 40, 300])
            start = max(0, stop - capacity)
            known = {offset: row for offset, row in stored.items() if offset < stop}
            wanted = model.selected(where, known, annotations, exclude, start)
            assert follower.selected(condition, start, stop) == wanted, where


def test_a_growing_stream_with_retention_and_annotations(tmp_path):
    random = Random(3)
    rows = model.random_rows(random, 600, reused=0)  # how a reused id is cut depends on when retention runs
    model.write_rows(tmp_path, "s", rows[:30], shard_bytes=4000)
    wheres = ["episode.total_reward > 0", "not episode.complete", "episode.score > 1 or version == 2"]
    conditions = list(map(Condition.parse, wheres))
    followers = [Follower(tmp_path, "s") for _ in range(4)]
    selector = Selector(model.feed_of(tmp_path, "s"), 0)
    annotations = []
    for end in range(60, 601, 30):
        model.write_rows(tmp_path, "s", rows[end - 30 : end], shard_bytes=4000)
        first = model.trim(tmp_path, "s", 5)
        stored = {offset: rows[offset] for offset in range(first, end)}
        annotations += annotate(tfstream.open(tmp_path, "s"), random, stored, 3)
        changing = Condition.parse(model.random_condition(random))
        for follower, condition in zip(followers, [*conditions, changing], strict=True):
            wanted = model.selected(condition.where, stored, annotations)
            assert follower.selected(condition, first, end) == wanted, condition.where
        found = selector.select(conditions[0], end - 30, end, end)
        assert found.tolist() == model.selected(wheres[0], dict(enumerate(rows[:end])), start=end - 30)
    assert first > 400
    for table in (selector._table, followers[0].live._table):
        assert len(table) < 0.7 * len(model.episodes_of(dict(enumerate(rows))))


def test_a_change_makes_only_its_own_episode_stale(tmp_path, monkeypatch):
    episode, step = np.divmod(np.arange(1000), 10)
    write(tmp_path, "s", {"episode_id": episode, "step": step, "is_last": step == 9, "version": episode})
    feed = model.feed_of(tmp_path, "s")
    selection = LiveSelection(feed)
    condition = Condition.parse("episode.good is None and episode.length == 10 and version >= 0")

    def runs(stop):
        return [(first, len(mask), int(mask.sum())) for first, mask in selection.follow(condition, 0, stop)]

    assert runs(995) == [(0, 995, 990)]
    assert runs(997) == [(995, 2, 0)]
    assert runs(1000) == [(990, 10, 10)]
    tfstream.open(tmp_path, "s").annotate(3, good=False)
    tfstream.open(tmp_path, "s").annotate(4, other=1)
    assert runs(1000) == [(30, 10, 0)]
    for method in ("columns", "steps", "read"):
        monkeypatch.setattr(feed.source, method, None)
    condition = Condition.parse("version < 7 and episode.hash >= 0")
    assert runs(1000) == [(0, 1000, 70)]


def test_a_failed_call_loses_no_change(damaged, monkeypatch):
    root, stored, annotations = damaged
    follower = Follower(root, "s")
    calls = itertools.count()
    for method in ("columns", "steps"):

        def flaky(*arguments, real=getattr(follower.feed.source, method)):  # noqa: B008
            if next(calls) % 5 == 4:
                raise tfstream.Timeout("no answer")
            return real(*arguments)

        monkeypatch.setattr(follower.feed.source, method, flaky)
    where = "episode.total_reward > 0 and version > 1 and not episode.good"
    condition = Condition.parse(where)
    for stop in (50, 170, 300):
        for _ in range(50):
            try:
                found = follower.selected(condition, 0, stop)
                break
            except tfstream.Timeout:
                found = None
        assert found == model.selected(where, {n: row for n, row in stored.items() if n < stop}, annotations)
    assert next(calls) > 10


def test_exclude_alone_keeps_nothing_for_a_sample(tmp_path, monkeypatch):
    monkeypatch.undo()
    episode, step = np.divmod(np.arange(100_000), 10)
    write(tmp_path, "s", {"episode_id": episode, "step": step})
    feed = model.feed_of(tmp_path, "s")
    condition = Condition.parse(None, [3])
    Selector(feed).select(condition, 0, 100_000)  # the source fills its caches
    selection = LiveSelection(feed)
    tracemalloc.start()
    count = sum(mask.sum() for _, mask in selection.follow(condition, 0, 100_000))
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert count == 99_990 and kept < 50_000


def test_a_source_that_lacks_a_field_has_its_default(tmp_path):
    write(tmp_path / "old", "s", {"n": [0, 1]})
    write(tmp_path / "new", "s", {"n": [0, 1], "task": ["a", "b"]}, schema={"task": Field(str, default="a")})
    sources = SourceSet([tmp_path / "old", tmp_path / "new"], "s")
    for feed in sources:
        feed.refresh()
    condition = Condition.parse("task == 'a'")
    assert [Selector(feed).select(condition, 0, 2).tolist() for feed in sources] == [[0, 1], [0]]
    assert [LiveSelection(feed).follow(condition, 0, 2)[0][1].sum() for feed in sources] == [2, 1]


def test_a_condition_that_selects_nothing_says_why(tmp_path, caplog):
    write(tmp_path, "s", {"episode_id": [1, 1], "step": [0, 1]})
    stream = tfstream.open(tmp_path, "s")
    stream.annotate(1, success=True)
    for _ in range(2):
        assert stream.episodes("episode.sucess") == []
    assert caplog.text.count("none of the 1 episodes") == 1 and "did you mean episode.success?" in caplog.text
    assert len(stream.read(where="episode.length > 0").offsets) == 0
    assert "none of the 2 samples" in caplog.text and "no episode is complete" in caplog.text
    follower = Follower(tmp_path, "s")
    assert follower.selected(Condition.parse("episode.lenght > 1"), 0, 2) == []
    assert "did you mean episode.length?" in follower.live.explain()


def test_an_annotation_that_is_metadata_gets_a_hint(tmp_path, caplog):
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send({"episode_id": 0, "step": 0, "is_last": True, "episode_metadata": {"mask_train": True}})
    with tfstream.open(tmp_path, "s") as stream:
        assert not stream.episodes(where="episode.mask_train")
    assert "did you mean episode_metadata.mask_train?" in caplog.text
