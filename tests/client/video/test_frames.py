"""Every way of reading video gives the frames that decoding in order gives, or says that they are gone."""

import itertools
import logging
import pickle
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import tfstream
from tests.client.reading import damage, lose
from tests.client.video.films import CAMERAS, SCHEMA, Film, random_turns, send_stored, turns
from tests.support import Daemon
from tfstream import ExpiredError, Field, Reader, Replay
from tfstream.client.reader.reader import WorkerReader
from tfstream.client.sequences import orphans
from tfstream.client.sources import chosen_fields, step_pages
from tfstream.client.transport.requests import Requester
from tfstream.schema.video import stored
from tfstream.schema.video.codec import ChainDecoder, ChainEncoder
from tfstream.tfrecord.codec import frames


@pytest.fixture
def work(monkeypatch):
    """Counts how often each stored value is decoded, and under "pixels" the frames that are converted."""
    counts = Counter()
    advance, pixels = ChainDecoder.advance, ChainDecoder.pixels
    monkeypatch.setattr(ChainDecoder, "advance", lambda self, value: counts.update([value]) or advance(self, value))
    monkeypatch.setattr(ChainDecoder, "pixels", lambda self, out=None: counts.update(["pixels"]) or pixels(self, out))
    return counts


def ranks(film, world_size, **options):
    """The offsets that all ranks get, which must be in equally many full batches."""
    each = [list(Reader(film.root, "s", rank=rank, world_size=world_size, **options)) for rank in range(world_size)]
    assert len(set(map(len, each))) == 1
    assert {len(batch.offsets) for batches in each for batch in batches} == {options["batch_size"]}
    return film.check(itertools.chain(*each))


def assert_all_but_a_round(offsets, readable, round_size):
    assert len(set(offsets)) == len(offsets) == len(readable) - len(readable) % round_size
    assert set(offsets) <= set(readable)


def windows_of(film, readable, length):
    """The first offsets of the windows whose steps are all readable."""
    lanes = {}
    for offset, (lane, _, step, _) in enumerate(film.rows):
        lanes.setdefault(lane, []).append((offset, step))
    runs = [steps[i : i + length] for steps in lanes.values() for i in range(len(steps) - length + 1)]
    return sorted(
        run[0][0] for run in runs if run[-1][1] - run[0][1] == length - 1 and {n for n, _ in run} <= set(readable)
    )


@pytest.mark.parametrize(("seed", "ids"), [(0, "own"), (1, "reused"), (2, "shared")])
def test_all_ways_of_reading_agree_by_default(tmp_path, caplog, seed, ids):
    film = Film(tmp_path, random_turns(seed, 200, ids))
    first = film.trim(50)
    readable = film.readable(first)
    assert len(readable) < 200 - first
    stream = tfstream.open(tmp_path, "s")

    assert film.check([stream.read()]) == readable
    assert film.check([stream.read(fields=["n", *CAMERAS], where="n % 3 == 0")]) == [n for n in readable if n % 3 == 0]
    wanted = np.random.default_rng(seed).choice(readable, 60).tolist()
    assert film.check([stream.take(wanted), *(stream.take([n]) for n in wanted[:10])]) == wanted + wanted[:10]
    assert film.check(Reader(tmp_path, "s")) == readable
    batches = list(Reader(tmp_path, "s", batch_size=3))
    assert film.check(batches) == readable
    assert {len(batch.offsets) for batch in batches[:-1]} == {3}
    assert film.check(Reader(tmp_path, "s", batch_size=50, start=batches[0].position)) == readable[3:]
    assert film.check(Reader(tmp_path, "s", batch_size=9, where="n % 4 == 1")) == [n for n in readable if n % 4 == 1]
    assert sorted(film.check(Reader(tmp_path, "s", batch_size=32, shuffle=1))) == readable
    replay = Replay(tmp_path, "s", batch_size=40, seed=seed, alpha=[None, 0.5, None][seed])
    assert set(film.check([replay.sample(), replay.sample()])) <= set(readable)
    assert not [record for record in caplog.records if "gone" in record.message]
    if ids == "shared":
        return
    assert_all_but_a_round(ranks(film, 3, batch_size=4), readable, 12)
    assert_all_but_a_round(ranks(film, 2, batch_size=16, start=first, shuffle=2), readable, 32)
    windows = windows_of(film, readable, 3)
    assert sorted(film.check(Reader(tmp_path, "s", batch_size=20, window=3))) == windows
    assert_all_but_a_round(ranks(film, 2, batch_size=8, start=first, window=3), windows, 16)
    episodes = [episode.offsets[0] for episode in stream.episodes() if episode.complete]
    assert sorted(film.check(Reader(tmp_path, "s", batch_size=2, window="episode"))) == episodes
    stack = dict.fromkeys(["n", *CAMERAS], range(-2, 1))
    film.check([Replay(tmp_path, "s", batch_size=40, window=stack, pad=True, seed=seed).sample()])


@pytest.mark.parametrize(("seed", "ids"), [(10, "own"), (11, "reused"), (12, "shared")])
def test_damage_and_dropped_samples_take_only_their_chains(tmp_path, seed, ids):
    film = Film(tmp_path, random_turns(seed, 200, ids), unsent=[100, 150] if ids != "own" else [])
    lost = [70, 71, 120]
    lose(tmp_path, "s", lost)
    first = film.trim(20)
    readable = film.readable(first, lost)
    stream = tfstream.open(tmp_path, "s")
    gone = sorted(set(range(first, len(film.rows))) - set(readable))
    for offset in gone:
        with pytest.raises(ExpiredError) as caught:
            stream.take([readable[-1], offset])
        assert caught.value.start <= offset < caught.value.stop
        assert set(range(caught.value.start, caught.value.stop)) <= set(gone)
        assert pickle.loads(pickle.dumps(caught.value)).start == caught.value.start
    assert film.check([stream.take(readable[::-1])]) == readable[::-1]

    options = {"batch_size": 8, "on_gap": "skip"}
    assert film.check(Reader(tmp_path, "s", **options)) == readable
    assert film.check(Reader(tmp_path, "s", where="n >= 0", **options)) == readable
    assert sorted(film.check(Reader(tmp_path, "s", shuffle=3, **options))) == readable
    assert set(film.check([Replay(tmp_path, "s", batch_size=300, seed=0).sample()])) <= set(readable)
    film.check([Replay(tmp_path, "s", batch_size=100, window=2, seed=0).sample()] if ids == "own" else [])
    if ids == "own":
        assert_all_but_a_round(ranks(film, 2, **options), readable, 16)
        assert_all_but_a_round(ranks(film, 2, start=first, shuffle=3, **options), readable, 16)

    reader = Reader(tmp_path, "s", batch_size=1, start=72)
    given = []
    with pytest.raises(ExpiredError, match="on_gap='skip'") as caught:
        given.extend(reader)
    assert film.check(given) == list(range(72, caught.value.start))
    assert caught.value.start == min(n for n in gone if n >= 72)
    without_video = Reader(tmp_path, "s", fields="n", **options)
    assert film.check(without_video) == [n for n in range(first, len(film.rows)) if n not in lost]


def test_only_a_start_at_the_oldest_sample_leaves_orphans_out(tmp_path, caplog):
    film = Film(tmp_path, turns(8, 240))
    position = next(Reader(tmp_path, "s", batch_size=1)).position
    first = film.trim(60)
    orphan = min(set(range(first + 1, 240)) - set(film.readable(first)))
    with pytest.raises(ExpiredError, match="retention has deleted"):
        tfstream.open(tmp_path, "s").read(first)
    for start in [orphan, position]:
        with pytest.raises(ExpiredError):
            list(Reader(tmp_path, "s", start=start))
    assert film.check(Reader(tmp_path, "s", start=first)) == film.readable(first)
    assert caplog.text.count("depends on a frame that is gone") == 1
    assert film.check(Reader(tmp_path, "s", start=203)) == list(range(203, 240))
    assert min(film.check([Replay(tmp_path, "s", batch_size=200, capacity=13, seed=0).sample()])) == 227


def test_a_stream_that_was_forwarded_from_mid_chain(tmp_path):
    film = Film(tmp_path, turns(4, 60), unsent=range(6))
    readable = film.readable()
    assert readable[0] > 0
    assert film.check(Reader(tmp_path, "s")) == film.check([tfstream.open(tmp_path, "s").read()]) == readable
    assert_all_but_a_round(ranks(film, 2, batch_size=3), readable, 6)


def test_ranks_that_found_different_starts_stay_disjoint(tmp_path):
    film = Film(tmp_path, turns(5, 300))
    options = {"batch_size": 4, "world_size": 2, "on_gap": "skip"}
    film.trim(20)
    early = film.check(Reader(tmp_path, "s", rank=0, **options))
    first = film.trim(100)
    late = film.check(Reader(tmp_path, "s", rank=1, **options))
    assert [n for n in sorted(early + late) if first + 25 <= n < 280] == list(range(first + 25, 280))


@pytest.mark.parametrize("options", [{}, {"shuffle": 1}, {"where": "n % 2 == 0"}])
def test_workers_share_a_trimmed_stream_and_count_its_batches(tmp_path, options):
    film = Film(tmp_path, turns(7, 200))
    readable = [n for n in film.readable(film.trim(50)) if "where" not in options or n % 2 == 0]
    plan = WorkerReader(tmp_path, "s", batch_size=5, **options).plan
    pinned = plan.pinned(for_one_loop=True)
    each = [list(WorkerReader(tmp_path, "s", batch_size=5, worker=n, workers=2, **pinned, **options)) for n in (0, 1)]
    assert sorted(film.check(each[0] + each[1])) == readable
    assert len(each[0] + each[1]) == plan.batch_count() == -(-len(readable) // 5)


def test_an_episode_that_paused_beyond_the_horizon(tmp_path, monkeypatch):
    monkeypatch.setattr(orphans, "HORIZON", 40)
    monkeypatch.setattr(step_pages, "_KEPT_PAGES", 1)
    film = Film(tmp_path, [(9, 99, 0, False), *turns(2, 300, 20), (9, 99, 1, False), *turns(1, 5)])
    assert film.check([tfstream.open(tmp_path, "s").take([301])]) == [301]
    first = film.trim(100)
    readable = film.readable(first)
    assert 301 not in readable
    assert film.check(Reader(tmp_path, "s", batch_size=7)) == readable
    assert sorted(film.check(Reader(tmp_path, "s", batch_size=7, shuffle=0))) == readable
    assert set(film.check([Replay(tmp_path, "s", batch_size=1000, seed=0).sample()])) <= set(readable)


def test_a_replay_follows_retention_without_redrawing(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "tfstream")
    rows = turns(16, 450)
    film = Film(tmp_path, rows[:150], finished=False)
    replays = [Replay(tmp_path, "s", batch_size=100, seed=0, **options) for options in [{}, {"window": 2}]]
    for stop in (300, 450):
        film.append(rows[stop - 150 : stop])
        readable = film.readable(film.trim(stop - 200))
        for replay in replays:
            assert isinstance(batch := replay._sampler.sample(), tfstream.Batch)
            assert set(film.check([batch])) <= set(readable)
        assert replays[0]._sampler.pools.by_source[0].count == len(readable)
    assert "drawing around" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [{}, {"rank": 1, "world_size": 3}, {"where": "n % 3 == 0"}, {"window": 4}, {"window": {"front": [-1, 0]}}],
    ids=str,
)
def test_a_reader_in_order_decodes_each_packet_once(tmp_path, work, options):
    Film(tmp_path, turns(7, 110, 8))
    work.clear()
    count = sum(len(batch.offsets) for batch in Reader(tmp_path, "s", batch_size=5, **options))
    converted = work.pop("pixels")
    assert set(work.values()) == {1}
    assert converted == 2 * count or "window" in options


def test_frames_of_one_chain_share_a_pass(tmp_path, work):
    film = Film(tmp_path, turns(3, 30))
    work.clear()
    film.check([tfstream.open(tmp_path, "s").take([12, 6, 12])])
    assert work.pop("pixels") == 2 * 2
    assert list(work.values()) == [1] * 5 * 2


def test_decoders_are_bounded_and_may_use_threads(tmp_path, monkeypatch):
    film = Film(tmp_path, turns(20, 200))
    made = []
    monkeypatch.setattr(frames, "ChainDecoder", lambda field: made.append(field) or ChainDecoder(field))
    monkeypatch.setattr(frames, "DECODER_BYTES", 6 * frames._decoder_bytes(CAMERAS["front"]))
    monkeypatch.setattr(frames, "_THREADED_BYTES", 0)
    monkeypatch.setenv("TFSTREAM_DECODE_THREADS", "3")
    assert film.check(Reader(tmp_path, "s", batch_size=25)) == list(range(200))
    # For each camera: those kept, as many whose chains end in this batch, and one for each thread. Unbounded, it is 40.
    assert len(made) <= 2 * (6 + 6 + 3)


def test_decoders_of_chains_that_ended_unseen_are_used_again(tmp_path, monkeypatch):
    film = Film(tmp_path, turns(1, 200))
    made = []
    monkeypatch.setattr(frames, "ChainDecoder", lambda field: made.append(field) or ChainDecoder(field))
    monkeypatch.setattr(frames, "_LEAST_PATIENCE", 4)
    monkeypatch.setattr(chosen_fields, "FETCH_BYTES", 1)
    reader = Reader(tmp_path, "s", batch_size=1, fields=["n", "front"], where="n % 5 == 1")
    assert film.check(reader) == list(range(1, 200, 5))
    assert len(made) < 8


def test_a_daemon_an_archive_and_many_sources(tmp_path, monkeypatch):
    film = Film(tmp_path / "root", turns(12, 400))
    other = Film(tmp_path / "other", turns(2, 40))
    readable = film.readable(film.trim(30))
    shutil.copytree(film.root, tmp_path / "archive")
    assert sorted(film.check(Reader(f"file://{tmp_path}/archive", "s", batch_size=64, shuffle=0))) == readable
    with Daemon(tmp_path) as daemon:
        assert film.check(Reader(daemon.reader, "s", batch_size=64, fields=["n", *CAMERAS])) == readable
        batch = tfstream.Mix(Replay([daemon.reader, other.root], "s", batch_size=200, seed=0)).sample()
        for offset, n, frame in zip(batch.offsets, batch["n"], batch["front"], strict=True):
            assert np.array_equal(frame, (other if offset >> 48 else film).frames["front"][n])

        monkeypatch.setattr(step_pages, "PAGE", 4)
        monkeypatch.setattr(step_pages, "_PAGE_BYTES", 4 * tfstream.store.state.STEP.itemsize)
        waits = []
        call = Requester.call
        monkeypatch.setattr(
            Requester, "call", lambda self, *a, **k: waits.append(not self._ahead) or call(self, *a, **k)
        )
        assert film.check([tfstream.open(daemon.reader, "s").take(readable[::29])]) == readable[::29]
        assert sum(waits) <= 5 < len(waits)


def test_a_commit_keeps_the_keyframes_that_its_resume_needs(tmp_path):
    film = Film(tmp_path, turns(9, 200, 8), finished=False)
    with Reader(tmp_path, "s", batch_size=23, name="trainer", follow=False) as reader:
        for batch in itertools.islice(reader, 6):
            reader.commit(batch.position)
            resume = batch.offsets[-1] + 1
            kept, _ = reader._sources.all[0].source.committed()["trainer"]
            assert resume - 9 * 4 <= kept <= min(map(min, film.needs[resume:]))
    assert film.check(Reader(tmp_path, "s", name="trainer", start="committed", follow=False)) == list(range(138, 200))


def test_a_bad_packet_is_named_by_its_offset(tmp_path):
    field = CAMERAS["front"]
    encoder = ChainEncoder(field)
    values = [encoder.encode(np.full(field.shape, 20 * step, np.uint8)) for step in range(10)]
    values[7] = stored.build(stored.parse(values[7])[0], b"\0\0\1\x41" + bytes(9))
    with tfstream.Producer(tmp_path, "s", schema={key: SCHEMA[key] for key in ["episode_id", "step", "front"]}) as out:
        for step, value in enumerate(values):
            send_stored(out, {"episode_id": 0, "step": step, "front": value})
    damage(tmp_path, "s", 1)
    stream = tfstream.open(tmp_path, "s")
    for wanted, bad in [([7], 7), ([5, 9], 7), ([3], 1)]:
        with pytest.raises(tfstream.CorruptionError, match=f"offset {bad} is damaged"):
            stream.take(wanted)
    given = []
    with pytest.raises(tfstream.CorruptionError, match="offset 7 is damaged"):
        given.extend(Reader(tmp_path, "s", batch_size=1, start=5))
    assert [batch.offsets.item() for batch in given] == [5, 6]


def test_a_stream_may_gain_a_camera_under_its_reader(tmp_path):
    schema = {"episode_id": Field("int64"), "step": Field("int64")}
    with tfstream.Producer(tmp_path, "s", schema=schema) as producer:
        producer.send({"episode_id": 0, "step": 0})
    reader = Reader(tmp_path, "s", batch_size=1, timeout=60)
    assert "camera" not in next(reader)
    schema["camera"] = Field("uint8", (16, 16), encoding="h264", default=7)
    with tfstream.Producer(tmp_path, "s", schema=schema) as producer:
        for step in (1, 2):
            producer.send({"episode_id": 0, "step": step, "camera": np.full((16, 16), 100 * step, np.uint8)})
    in_order = [next(reader)["camera"][0] for _ in range(2)]
    taken = tfstream.open(tmp_path, "s").take([2, 0])["camera"]
    assert np.array_equal(taken, [in_order[1], np.full((16, 16), 7)])
    assert abs(taken[0].mean() - 200) < 3


def test_other_fields_need_no_pyav(tmp_path):
    first = Film(tmp_path, turns(4, 100)).trim(20)
    program = (
        "import sys, tfstream; sys.modules['av'] = None\n"
        "print(sum(len(batch['n']) for batch in tfstream.Reader(sys.argv[1], 's', fields='n')))\n"
        "tfstream.open(sys.argv[1], 's').read()"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=False)
    assert done.stdout.split() == [str(100 - first)]
    assert done.stderr.endswith("pip install 'tfstream[video]'\n")
