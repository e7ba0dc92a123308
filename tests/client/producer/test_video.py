"""Where a producer starts chains. `audit` proves that each stored chain is whole and has the right pixels."""

import concurrent.futures
import gc
import os
import pickle
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.filming import SHAPE, audit, batch, frame, sample, schema, stored_columns
from tests.support import REPOSITORY, Daemon, tfstream_command
from tfstream import Field, Producer, RefusedError, SchemaError, Timeout
from tfstream.client.producer import producer as producer_module
from tfstream.schema.video.codec import ChainEncoder, encoder_bytes

EPISODE_BYTES = sum(map(encoder_bytes, schema().values()))


def backs(root):
    found = audit(root)
    assert found["front"] == found["wrist"]
    return found["front"]


def encoders():
    gc.collect()
    return sum(type(each) is ChainEncoder for each in gc.get_objects())


@pytest.fixture
def producer(tmp_path):
    with Producer(tmp_path, "s", schema=schema()) as producer:
        yield producer


@pytest.fixture
def opened(monkeypatch):
    """Grows by one for each encoder that is made."""
    made, make = [], ChainEncoder.__init__
    monkeypatch.setattr(ChainEncoder, "__init__", lambda *given: (made.append(None), make(*given))[1])
    return made


@pytest.mark.parametrize("seed", range(4))
def test_chains_are_as_long_as_they_can_be_whatever_is_sent(producer, tmp_path, seed):
    rng, steps, expected, ends = random.Random(seed), [], [], {}
    for _ in range(120):
        episode = rng.randrange(3)
        following, back = ends.get(episode, (0, None))
        step = max(0, following + rng.choice([0] * 12 + [1, -1, -following]))
        is_last = rng.random() < 0.1
        expected.append((back + 1) % 4 if back is not None and step == following else 0)
        ends[episode] = (step + 1, None if is_last else expected[-1])
        steps.append((episode, step, is_last))
    while steps:
        if count := rng.choice([0, 0, 1, 3, 9]):
            producer.send_batch(batch(steps[:count]))
        else:
            producer.send(sample(*steps[0]))
        del steps[: count or 1]
    producer.send_batch({key: column[:0] for key, column in batch([(0, 0)]).items()})
    producer.close()
    assert backs(tmp_path) == expected


@pytest.mark.parametrize("retried", [False, True])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"wrist": np.zeros((3, 3, 3), np.uint8)}, r"wrist: shape \(3, 3, 3\) does not fit"),
        ({"wrist": np.full(SHAPE, 0.5)}, "wrist: 0.5 does not fit uint8. Give frames as uint8, 0 to 255"),
        ({"wrist": b""}, "wrist: "),
        ({"reward": "high"}, "reward: "),
    ],
)
def test_a_sample_that_is_refused_after_its_first_camera_breaks_no_chain(producer, tmp_path, wrong, message, retried):
    for step in range(5):
        if step == 2:
            with pytest.raises(SchemaError, match=message):
                producer.send({**sample(0, step), "reward": 0, **wrong})
        if step != 2 or retried:
            producer.send({**sample(0, step), "reward": 0})
    producer.close()
    assert backs(tmp_path) == ([0, 1, 0, 1, 2] if retried else [0, 1, 0, 1])


def test_a_sample_over_the_size_limit_breaks_no_chain(tmp_path):
    with Producer(tmp_path, "s", schema={**schema(), "log": Field("uint8", (None,), default=[])}) as producer:
        producer.send(sample(0, 0))
        with pytest.raises(SchemaError, match="over the limit"):
            producer.send({**sample(0, 1), "log": np.broadcast_to(np.uint8(0), 3 << 29)})
        producer.send(sample(0, 2))
    assert backs(tmp_path) == [0, 0]


@pytest.mark.parametrize("place", ["encode", "admit", "after admit"])
def test_ctrl_c_breaks_no_chain(producer, tmp_path, monkeypatch, place):
    owner, name = (ChainEncoder, "encode") if place == "encode" else (producer_module, "admit")
    real = getattr(owner, name)

    def interrupted(*given):
        if place != "admit":
            real(*given)
        raise KeyboardInterrupt

    producer.send_batch(batch([(0, 0), (1, 0)]))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        producer.send_batch(batch([(0, 1), (1, 1)]))
    producer.send_batch(batch([(0, 2), (1, 2)]))
    producer.close()
    assert backs(tmp_path) == ([0, 0, 1, 1, 0, 0] if place == "after admit" else [0, 0, 0, 0])


@pytest.mark.parametrize("when_full", ["drop", "block"])
def test_a_keyframe_follows_a_drop_or_a_timeout(daemon, when_full):
    with Producer(daemon.ingest, "s", schema=schema(100), buffer_bytes=4000, when_full=when_full) as producer:
        producer.send_batch(batch([(0, 0), (1, 0)]))
        producer.flush()
        daemon.process.send_signal(signal.SIGSTOP)
        os.waitpid(daemon.process.pid, os.WUNTRACED)
        sender = producer._sender
        sender.settings = producer_module.replace(sender.settings, timeout=0.01)
        for step in range(1, 100):
            try:
                producer.send_batch(batch([(0, step), (1, step)]))
            except Timeout:
                break
            if producer.stats.dropped:
                break
        daemon.process.send_signal(signal.SIGCONT)
        producer.flush(timeout=60)
        for later in (step + 1, step + 2):
            producer.send_batch(batch([(0, later), (1, later)]))
            producer.flush(timeout=60)
    assert step < 99 and backs(daemon.root)[-4:] == [0, 0, 1, 1]


def test_threads_may_share_a_producer_and_even_an_episode(producer, tmp_path):
    def film(episode):
        for step in range(30):
            producer.send(sample(episode, step))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(film, [0, 1, 2, 2]))
    producer.close()
    found, episodes = np.array(backs(tmp_path)), stored_columns(tmp_path)[1]["episode_id"]
    assert len(found) == 120 and found[episodes == 0].tolist() == [step % 4 for step in range(30)]


def test_a_fork_a_pickle_and_a_producer_with_no_schema_start_their_own_chains(daemon):
    script = """
import os, pickle, sys, tfstream
from tests.filming import sample
with pickle.loads(sys.stdin.buffer.read()) as producer:
    for step in (2, 3):
        producer.send(sample(0, step))
    producer.flush()
    if not os.fork():
        producer.send(sample(0, 4))
        producer.close()
        os._exit(0)
    assert os.wait()[1] == 0
    producer.send(sample(0, 4))
"""
    with Producer(daemon.ingest, "s", schema=schema()) as producer:
        producer.send_batch(batch([(0, 0), (0, 1)]))
        producer.flush()
        subprocess.run([sys.executable, "-c", script], input=pickle.dumps(producer), cwd=REPOSITORY, check=True)
    with Producer(daemon.ingest, "s") as producer:
        for step in range(5, 10):
            producer.send(sample(0, step))
    assert backs(daemon.root) == [0, 1, 0, 1, 0, 2, 0, 1, 2, 3, 0]


def test_a_daemon_and_a_forwarder_with_no_codec_pass_packets_on_and_fill_in_a_new_camera(tmp_path):
    (tmp_path / "av.py").write_text("raise SystemExit('PyAV was imported')")
    env = {**os.environ, "PYTHONPATH": f"{tmp_path}:{REPOSITORY}"}
    side = {"side": Field("uint8", SHAPE, encoding="h264", default=0)}
    with Daemon(tmp_path / "daemon", env=env) as daemon:
        with Producer(daemon.ingest, "s", schema=schema(), spool=tmp_path / "spool") as old:
            old.send(sample(0, 0))
            old.flush()
            with Producer(daemon.ingest, "s", schema=side) as new:
                for step in range(5):
                    new.send(sample(1, step) | ({} if step == 2 else {"side": frame(1, step, "side")}))
            old.send(sample(0, 1))
        done = tfstream_command("forward", daemon.reader, tmp_path / "copy", "s", "--no-follow", env=env)
    assert done.returncode == 0, done.stderr
    chains = [0, 0, 1, 2, 3, 0, 1]
    assert audit(tmp_path / "copy") == {"front": chains, "wrist": chains, "side": [0, 0, 1, 0, 0, 1, 0]}
    here, there = stored_columns(daemon.root)[1], stored_columns(tmp_path / "copy")[1]
    assert here["front"].tolist() == there["front"].tolist()
    assert [bool(value) for value in there["side"]] == [False, True, True, False, True, True, False]


def test_encoders_are_freed_at_the_last_step_when_abandoned_and_at_close(producer):
    before = encoders()
    producer.send_batch(batch([(episode, 0, episode > 1) for episode in range(6)]))
    assert encoders() == before + 4
    for step in range(1, 150):
        producer.send(sample(0, step))
    assert encoders() == before + 2
    producer.close()
    assert encoders() == before
    with pytest.raises(RefusedError, match="closed"):
        producer.send(sample(0, 150))


@pytest.mark.parametrize("batched", [False, True])
def test_past_the_bound_only_the_surplus_episodes_lose_their_chains(tmp_path, caplog, opened, batched):
    with Producer(tmp_path, "s", schema=schema(), video_bytes=4 * EPISODE_BYTES) as producer:
        for step in range(4):
            if batched:
                producer.send_batch(batch([(episode, step) for episode in range(6)]))
            for episode in () if batched else range(6):
                producer.send(sample(episode, step))
    assert backs(tmp_path) == [back for step in range(4) for back in (step, step, step, 0, 0, 0)]
    assert len(opened) == 8 and caplog.text.count("than the 4 whose video encoders fit in video_bytes") == 1


def test_episodes_that_take_long_turns_are_not_taken_for_abandoned(tmp_path, opened):
    with Producer(tmp_path, "s", schema={"front": schema()["front"]}, video_bytes=2 * EPISODE_BYTES) as producer:
        for step in range(4):
            made = len(opened)
            for episode in range(200):
                producer.send({"front": frame(episode, step), "episode_id": episode, "step": step})
    assert len(opened) == made and sum(map(bool, audit(tmp_path)["front"][-200:])) == 3


def test_episodes_in_a_row_that_never_say_that_they_end_keep_their_chains(tmp_path, caplog):
    with Producer(tmp_path, "s", schema=schema(), video_bytes=1) as producer:
        producer.send_batch(batch([(episode, step) for episode in range(3) for step in range(3)]))
        for episode in range(3, 6):
            for step in range(3):
                producer.send(sample(episode, step))
    assert backs(tmp_path) == [0, 1, 2] * 6 and "video_bytes" not in caplog.text


@pytest.mark.parametrize("steps", [{}, {"step": 0}, {"episode_id": "a", "step": 0}, {"episode_id": 0, "step": 0.5}])
def test_video_without_episodes_is_refused_and_makes_no_stream(producer, tmp_path, steps):
    with pytest.raises(SchemaError, match=r"front: video needs episodes\. Add the integers episode_id and step"):
        producer.send({"front": frame(0, 0), "wrist": frame(0, 0), **steps})
    with pytest.raises(SchemaError, match="wrist: shape"):
        producer.send({**sample(0, 0), "wrist": 0})
    assert not list(tmp_path.rglob("*.journal"))


def test_steps_that_keep_jumping_are_logged_once(producer, caplog):
    for step in range(40):
        producer.send(sample(1, step + step // 4))
    assert not caplog.text
    for step in range(0, 60, 2):
        producer.send(sample(2, step))
    assert caplog.text.count("Let step count") == 1
