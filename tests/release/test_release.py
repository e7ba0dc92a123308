"""What a release has stored opens whole, and its clients work with today's daemon. Its code comes from git."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest

import tfstream
from tests.release import programs
from tests.release.programs import STORED, checked
from tests.support import REPOSITORY, Daemon, tfstream_command, wait_until, wait_until_sealed
from tfstream import Producer, Reader, Replay

RELEASES = ["de8922c"]
SMALL_SHARDS = {"max_bytes": "30KiB"}
EVERYTHING = list(range(STORED))


class Release:
    def __init__(self, commit, folder):
        self.folder = folder
        archive = subprocess.check_output(["git", "archive", commit, "tfstream"], cwd=REPOSITORY)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        self.env = {**os.environ, "PYTHONPATH": str(folder)}

    def run(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr

    def daemon(self, folder, **settings):
        return Daemon(folder, prefix=["env", "-C", str(self.folder)], env=self.env, shard=SMALL_SHARDS, **settings)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def original(release, tmp_path_factory):
    """A folder with all that the release stores. Its daemon was killed."""
    folder = tmp_path_factory.mktemp("stored")
    with release.daemon(folder, archive={"url": f"file://{folder}/archive"}) as daemon:
        release.run(programs.__file__, "store", folder, daemon.ingest, daemon.reader)
        wait_until_sealed(daemon.root / "steps")
        sealed = len(tfstream.open(daemon.root, "steps").shards())
        wait_until(lambda: len(list(folder.glob("archive/steps/*.journal"))) == sealed)
    return folder


@pytest.fixture
def stored(original, tmp_path):
    return shutil.copytree(original, tmp_path / "stored")


@pytest.fixture(params=["root", "daemon"])
def source(request, stored):
    if request.param == "root":
        yield stored / "root"
    else:
        with Daemon(stored) as daemon:
            yield daemon.reader


def test_a_root_is_whole_and_takes_more_samples(stored, source):
    assert checked([tfstream.open(source, "steps").read()]) == EVERYTHING
    programs.send(stored / "second", "steps", 0, 10)
    assert checked(Reader(stored / "second", "steps", follow=False)) == [*range(STORED, 2 * STORED), *range(10)]
    assert tfstream_command("verify", stored / "root", stored / "second", stored / "spool").returncode == 0


def test_positions_resume_exactly(stored, source):
    saved = json.loads((stored / "saved.json").read_text())
    both = [source, stored / "second"]
    for key, place, count, options in [
        ("in order", source, STORED, {}),
        ("in order", source, STORED, {"start": "committed", "name": "trainer"}),
        ("shuffled", source, STORED, {"shuffle": 3}),
        ("shuffled", source, STORED, {"shuffle": 3, "start": "committed", "name": "shuffler"}),
        ("two sources", both, 2 * STORED, {}),
        ("two sources, shuffled", both, 2 * STORED, {"shuffle": 3}),
    ]:
        rest = Reader(place, "steps", batch_size=7, stop=STORED, **{"start": saved[key]["position"], **options})
        assert sorted(saved[key]["read"] + checked(rest)) == list(range(count)), (key, options)


def test_a_replay_goes_on_with_the_same_draws(stored, source):
    saved = json.loads((stored / "saved.json").read_text())
    replay = Replay(source, "steps", **programs.REPLAY)
    replay.load_state_dict(saved["replay"])
    assert [[b.offsets.tolist(), b.weights.tolist()] for b in (replay.sample() for _ in range(3))] == saved["draws"]


def test_a_spool_delivers_its_backlog_once_and_takes_more(stored):
    with Daemon(stored) as daemon:
        assert len(tfstream.open(daemon.reader, "spooled")) == programs.DELIVERED
        programs.send(daemon.ingest, "spooled", programs.SPOOLED, STORED, spool=stored / "spool")
        assert checked([tfstream.open(daemon.reader, "spooled").read()]) == EVERYTHING


def test_an_archive_is_read_and_added_to(stored):
    url = f"file://{stored}/archive"
    archived = checked(Reader(url, "steps", follow=False))
    assert len(archived) > STORED // 2 and archived == EVERYTHING[: len(archived)]
    with Daemon(stored, archive={"url": url}) as daemon:
        programs.send(daemon.ingest, "steps", STORED, STORED + 10)
        assert tfstream_command("finish", daemon.ingest, "steps").returncode == 0
        assert checked(Reader(url, "steps", timeout=60)) == list(range(STORED + 10))


def test_files_and_pickles(original):
    assert checked([tfstream.tfrecord.load(original / "file.tfrecord")]) == EVERYTHING[:100]
    assert checked([tfstream.tfrecord.load(original / "dataset")]) == EVERYTHING
    objects = pickle.loads((original / "objects.pickle").read_bytes())
    stream = tfstream.open(original / "root", "steps")
    assert checked([objects["batch"]]) == objects["batch"].offsets.tolist() == EVERYTHING[:5]
    assert next(Reader(original / "root", "steps", start=objects["batch"].position))["n"][0] == 5
    assert objects["schema"] == stream.schema
    assert objects["episode"].offsets.tolist() == stream.episodes()[1].offsets.tolist()
    assert objects["shard"] == stream.shards()[0]
    assert objects["file"][42]["n"] == 42
    with objects["producer"] as producer:
        assert isinstance(producer, Producer)
        producer.send_batch(programs.samples(0, 3))
    assert checked([tfstream.open(original / "unpickled", "steps").read()]) == [0, 1, 2]


def test_pickled_torch_datasets_give_the_same_samples(release, stored):
    release.run(programs.__file__, "pickle_datasets", stored)
    today = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    subprocess.run([sys.executable, programs.__file__, "unpickle_datasets", stored], env=today, check=True)


def test_its_clients_and_commands_work_with_todays_daemon(release, serve, tmp_path):
    daemon = serve(shard=SMALL_SHARDS)
    programs.send(daemon.ingest, "steps", 0, 100)
    release.run(programs.__file__, "use_daemon", tmp_path, daemon.ingest, daemon.reader, daemon.root)
    assert checked(Reader(daemon.reader, "steps", name="trainer", start="committed", follow=False)) == EVERYTHING[30:]
    other = serve()
    for arguments in (
        ["ls", daemon.reader],
        ["verify", daemon.root],
        ["finish", daemon.ingest, "steps"],
        ["forward", daemon.reader, other.ingest, "steps"],
    ):
        release.run("-m", "tfstream", *arguments)
    assert checked([tfstream.open(other.reader, "steps").read()]) == EVERYTHING
    assert "unnamed-" in tfstream_command("ls", other.reader, "--producers").stdout


def test_its_producer_cannot_write_to_a_stream_that_todays_idle_daemon_holds(release, serve):
    daemon = serve()
    programs.send(daemon.ingest, "steps", 0, 10)
    script = "import sys, tfstream; tfstream.Producer(sys.argv[1], 'steps').send({'n': 0})"
    with pytest.raises(AssertionError, match="in use by the daemon"):
        release.run("-c", script, daemon.root)


def test_todays_clients_work_with_its_daemon_and_it_can_go_on_with_todays_root(release, tmp_path):
    """Hosts are upgraded one at a time, and an upgrade can be taken back."""
    with Daemon(tmp_path, shard=SMALL_SHARDS) as daemon:
        programs.send(daemon.ingest, "steps", 0, 100)
    with release.daemon(tmp_path) as daemon:
        programs.use_daemon(tmp_path, daemon.ingest, daemon.reader, daemon.root)


def test_its_daemon_serves_conditions_and_names_what_it_cannot_store(release, tmp_path):
    with Daemon(tmp_path, shard=SMALL_SHARDS) as daemon:
        programs.send(daemon.ingest, "steps", 0, 100)
        tfstream.open(daemon.reader, "steps").annotate(1, good=True)
    with release.daemon(tmp_path) as daemon:
        stream = tfstream.open(daemon.reader, "steps")
        assert checked([stream.read(where="n >= 90 and episode.complete")]) == EVERYTHING[90:100]
        with pytest.raises(tfstream.RefusedError, match=r"[Uu]pgrade"):
            stream.annotate(2, good=True)
        with pytest.raises(tfstream.RefusedError, match=r"[Uu]pgrade"):
            tfstream.Publisher(daemon.ingest, "weights").publish({"w": 1.0})
        assert "Upgrade" in tfstream_command("ls", daemon.root, "--producers").stderr
        assert tfstream.streams(daemon.reader) == ["steps"]
    release.run("-m", "tfstream", "verify", daemon.root)
    assert [episode.id for episode in tfstream.open(daemon.root, "steps").episodes("episode.good")] == [1]


@pytest.mark.parametrize("options", [{"window": 3}, {"where": "n > 5", "shuffle": 1}])
def test_it_refuses_a_position_that_it_would_misread(release, original, options):
    position = next(Reader(original / "root", "steps", batch_size=4, follow=False, **options)).position
    script = "import json, sys, tfstream; tfstream.Reader(sys.argv[1], 'steps', start=json.loads(sys.argv[2]))"
    with pytest.raises(AssertionError, match="this position has version 2"):
        release.run("-c", script, original / "root", json.dumps(position))
