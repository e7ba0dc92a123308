import pickle

import numpy as np
import pytest

import tfstream
from tests.client.reading import interleaved, lose, numbers, steps, write
from tfstream import Field
from tfstream.client.producer.finish import finish


def test_a_stream_shows_what_it_holds_now(place):
    with pytest.raises(tfstream.StorageError, match=f"no stream {place.stream}"):
        place.open()
    place.count(100)
    stream = place.open()
    assert place.stream in tfstream.streams(place.source)
    assert stream.schema == {"n": Field("int64"), "arm": {"q": Field("float32", (2,)), "grip": Field("bool")}}
    assert (stream.first, stream.end, len(stream), stream.finished) == (0, 100, 100, False)
    place.count(20)
    assert stream.take([119, 3, 3, 60])["n"].tolist() == [119, 3, 3, 60]
    assert len(stream) == 120
    assert stream.read()["n"].tolist() == stream.read().offsets.tolist() == list(range(120))
    assert stream.read(110, 500)["n"].tolist() == list(range(110, 120))
    assert numbers(place.reader(start=stream.read(5, 90).position, follow=False)) == list(range(90, 120))
    for empty in (stream.read(7, 7), stream.read(500), stream.take([])):
        assert empty["arm"]["q"].shape == (0, 2) and empty.offsets.shape == (0,)
    for offset in (120, -1):
        with pytest.raises(IndexError, match=f"no offset {offset}"):
            stream.take([0, offset])
    for offsets in ([0.5], [[1]], [True], 3):
        with pytest.raises(ValueError, match="list of integers"):
            stream.take(offsets)
    with pytest.raises(tfstream.SchemaError, match="episode_id"):
        stream.episodes()


def test_shards_are_followed_as_they_are_sealed_until_the_stream_is_finished(place):
    place.count(100)
    stream = place.open()
    following = stream.shards(follow=True)
    shards = [next(following)]
    place.count(100)
    place.finish()
    shards += following
    assert shards == stream.shards() and len(shards) > 3
    assert [n for shard in shards for n in range(shard.first, shard.first + shard.count)] == list(range(200))
    for shard in shards:
        assert str(shard.path).endswith(".tfrecord")
        assert len(np.loadtxt(shard.index_path, ndmin=2)) == shard.count


def test_what_retention_took_is_an_error_with_its_range(place):
    place.retain()
    place.count(70)
    stream = place.open()
    following = stream.shards(follow=True)
    seen = next(following)
    place.count(600)
    first = place.settled_first()
    assert len(stream) == 670 - first and stream.read()["n"].tolist() == list(range(first, 670))
    for call, start in ((lambda: stream.read(2), 2), (lambda: stream.take([2]), 2), (following.__next__, seen.count)):
        with pytest.raises(tfstream.ExpiredError) as raised:
            call()
        assert (raised.value.start, raised.value.stop) == (start, first)


def test_a_shard_that_was_wholly_lost_is_not_listed(tmp_path):
    for n in range(3):
        write(tmp_path, "s", {"n": [n]})
    finish(tmp_path, "s")
    opened_before = tfstream.open(tmp_path, "s")
    assert opened_before.read()["n"].tolist() == [0, 1, 2]
    lose(tmp_path, "s", [1])
    with pytest.raises(tfstream.ExpiredError):
        opened_before.read()
    for shards in (opened_before.shards(), tfstream.open(tmp_path, "s").shards(follow=True)):
        assert [shard.first for shard in shards] == [0, 2]


def test_episodes_of_interleaved_producers(place):
    lengths = [40, 1, 2, 75, 3, 30]
    headless, holed, running = [(7, 5, True)], [(8, 0, False), (8, 2, True)], [(9, 0, False), (9, 1, False)]
    place.write(steps(interleaved(lengths) + headless + holed + running))
    stream = place.open()
    episodes = stream.episodes()
    assert [e.offsets[0] for e in episodes] == sorted(e.offsets[0] for e in episodes)
    whole = {index + 1: (length, True) for index, length in enumerate(lengths)}
    assert {e.id: (e.length, e.complete) for e in episodes} == {**whole, 7: (1, False), 8: (2, False), 9: (2, False)}
    longest = max(episodes, key=len)
    assert stream.take(longest.offsets)["code"].tolist() == list(range(4000, 4075))


def test_a_repeated_step_is_reported(tmp_path, caplog):
    write(tmp_path, "s", steps([(5, 0, False), (5, 1, True), (5, 0, False), (5, 1, True)]))
    tfstream.open(tmp_path, "s").episodes()
    assert "(5, 0) at offset 2" in caplog.text


@pytest.mark.parametrize("shard_bytes", [300, 1 << 20])
def test_the_list_and_the_export_agree_on_what_is_complete(tmp_path, shard_bytes):
    whole = [(5, 0, False), (5, 1, False), (5, 2, True)]
    clashing, running = [(6, 0, False), (6, 0, False), (6, 1, True)], [(5, 0, False)]
    write(tmp_path, "s", steps(whole + whole + clashing + running), shard_bytes=shard_bytes)
    listed = [(e.id, e.offsets.tolist(), e.complete) for e in tfstream.open(tmp_path, "s").episodes()]
    assert listed == [(5, [0, 1, 2], True), (5, [3, 4, 5], True), (6, [6, 7, 8], False), (5, [9], False)]
    exported = tfstream.datasets.export(tmp_path, "s", tmp_path / "out", format="rlds")
    assert (exported.splits, exported.incomplete) == ({"train": 2}, 2)


def test_what_calls_return_can_be_named(tmp_path):
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send_batch({**steps([(1, 0, False), (1, 1, True)]), "reward": [1, 0], "is_terminal": [False, True]})
    stream, batch = tfstream.open(tmp_path, "s"), tfstream.Replay(tmp_path, "s", batch_size=1, window=2).sample()
    assert isinstance(producer.stats, tfstream.Stats)
    assert isinstance(stream.episodes()[0], tfstream.Episode)
    assert isinstance(tfstream.n_step_returns(batch, 0.9), tfstream.Returns)
    (shard,) = stream.shards()
    assert isinstance(shard, tfstream.Shard)
    assert (shard.first, shard.count, shard.lost, shard.size) == (0, 2, 0, shard.path.stat().st_size)


def test_pickling_a_reader_or_a_stream_says_what_to_do_instead(place):
    place.count(1)
    with pytest.raises(TypeError, match=r"\.position"):
        pickle.dumps(place.reader())
    with pytest.raises(TypeError, match=r"tfstream\.open"):
        pickle.dumps(place.open())
