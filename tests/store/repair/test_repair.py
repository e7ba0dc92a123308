"""Verify names damage, and repair saves every whole record at its own offset."""

import json
import os
import shutil
import threading

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.support import tfstream_command
from tfstream import Field, tfrecord
from tfstream.cli import main
from tfstream.client.producer.finish import finish
from tfstream.store.fs.disk import Disk
from tfstream.store.repair import verify
from tfstream.store.repair.repair_stream import Repair

COUNT = 120


def sample(n, varying):
    return {"n": n, "pad": bytes([n]) * (n * 7 % 23 if varying else 8), "episode_id": n // 10, "step": n % 10}


def fill(root, varying=False):
    with tfstream.Producer(root, "s", shard_bytes=4000) as producer:
        for n in range(COUNT):
            producer.send(sample(n, varying))
            if n % 7 == 0:
                producer.flush()
    return root / "s"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {varying: fill(tmp_path_factory.mktemp("root"), varying) for varying in (False, True)}


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x55
    path.write_bytes(data)


def mend(folder, disk=None):
    repair = Repair(folder, disk)
    try:
        plans = repair.plan()
        for plan in plans:
            repair.carry_out(plan)
    finally:
        repair.close()
    return plans


def survivors(folder, varying=False):
    """The offsets that can be read. Each must hold its own sample."""
    assert verify.verify_stream(str(folder)).problems == []
    found = []
    for batch in tfstream.Reader(folder.parent, "s", follow=False, on_gap="skip"):
        assert batch["n"].tolist() == batch.offsets.tolist()
        assert list(batch["pad"]) == [sample(n, varying)["pad"] for n in batch["n"].tolist()]
        found += batch.offsets.tolist()
    return found


def test_a_flipped_byte_is_named_and_becomes_a_gap(tmp_path):
    folder = fill(tmp_path)
    shard = tfstream.open(tmp_path, "s").shards()[1]
    position = int(shard.index_path.read_text().splitlines()[3].split()[0])
    flip(shard.path, position + 20)
    damaged, offset = shard.path.read_bytes(), shard.first + 3

    checked = tfstream_command("verify", tmp_path)
    assert checked.returncode == 1
    assert f"{shard.path}, byte {position}, offset {offset}:" in checked.stdout
    planned = tfstream_command("repair", tmp_path, stdin=open(os.devnull))  # noqa: SIM115
    assert planned.returncode == 1
    assert f"offsets {offset} to {offset + 1} become a gap" in planned.stdout
    assert shard.path.read_bytes() == damaged

    assert tfstream_command("repair", "--yes", shard.path).returncode == 0
    assert [path.read_bytes() for path in folder.glob("damaged/*/*.tfrecord")] == [damaged]
    [report] = json.loads(tfstream_command("verify", "--json", folder).stdout)
    assert (report["ok"], report["records"], report["gaps"]) == (True, COUNT - 1, [[offset, offset + 1]])
    with pytest.raises(tfstream.ExpiredError, match="lost to damage") as raised:
        list(tfstream.Reader(tmp_path, "s", follow=False))
    assert (raised.value.start, raised.value.stop) == (offset, offset + 1)
    assert survivors(folder) == [n for n in range(COUNT) if n != offset]
    assert len(tfrecord.File(shard.path)) == shard.count - 1
    assert sum(len(episode.offsets) for episode in tfstream.open(tmp_path, "s").episodes()) == COUNT - 1
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send(sample(COUNT, False))
    assert survivors(folder)[-1] == COUNT


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("which", [0, 1, -2, -1])
def test_a_lost_journal_loses_no_sample(originals, tmp_path, varying, which):
    folder = shutil.copytree(originals[varying], tmp_path / "s")
    sorted(folder.glob("*.journal"))[which].unlink()
    mend(folder)
    assert survivors(folder, varying) == list(range(COUNT))


@pytest.mark.parametrize("is_last", [Field("bool"), Field("float32", 1), Field("bool", encoding="zlib")])
def test_a_rebuilt_journal_tells_the_same_episodes(tmp_path, is_last):
    def complete():
        return [episode.complete for episode in tfstream.open(tmp_path, "s").episodes()]

    with tfstream.Producer(tmp_path, "s", schema={"is_last": is_last}) as producer:
        for n in range(5):
            producer.send(
                {"episode_id": n // 3, "step": n % 3, "is_last": np.full(is_last.shape, n == 2, is_last.dtype)}
            )
    assert complete() == [True, False]
    min((tmp_path / "s").glob("*.journal")).unlink()
    mend(tmp_path / "s")
    assert complete() == [True, False]


GAIN = {"gain": Field("float32", default=1)}


def test_a_field_that_only_a_lost_schema_had_is_named_and_can_be_declared_again(daemon):
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send({"t": 0})
    with tfstream.Producer(daemon.ingest, "s", schema=GAIN) as producer:
        producer.send({"t": 1, "gain": 7})
    daemon.kill()
    flip(max(daemon.root.glob("s/*.journal")), 20)
    said = CliRunner().invoke(main, ["repair", "--yes", str(daemon.root)]).output
    assert "also hold gain, which no reader will get until a producer declares" in said
    daemon.start()
    with tfstream.Producer(daemon.ingest, "s", schema=GAIN) as producer:
        producer.send({"t": 2, "gain": 8})
    for source in (daemon.root, daemon.reader):
        for fields in (None, ["gain"]):
            assert next(tfstream.Reader(source, "s", batch_size=3, fields=fields))["gain"].tolist() == [1, 7, 8]


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_shard_that_lost_its_schema_gets_the_fields_that_its_records_hold(tmp_path, which):
    for schema in ({}, GAIN, {**GAIN, "mask": Field("uint8", (None, None), default=[[0]])}):
        with tfstream.Producer(tmp_path, "s", schema=schema) as producer:
            producer.send({"t": 0, **({"gain": 7} if schema else {})})
    shard = tfstream.open(tmp_path, "s").shards()[which].path
    before = tfrecord.File(shard).schema
    flip(shard.with_suffix(".journal"), 20)
    said = CliRunner().invoke(main, ["repair", "--yes", str(tmp_path)]).output
    assert "take its schema from another shard" in said and "its records" not in said
    assert tfrecord.File(shard).schema == before


def test_a_shard_lost_with_its_journal_is_one_gap(originals, tmp_path):
    folder = shutil.copytree(originals[False], tmp_path / "s")
    shard = tfstream.open(tmp_path, "s").shards()[1]
    for path in folder.glob(f"{shard.first:020d}.*"):
        path.unlink()
    assert [plan.lost for plan in mend(folder)] == [[(shard.first, shard.first + shard.count)]]
    assert survivors(folder) == [n for n in range(COUNT) if not shard.first <= n < shard.first + shard.count]
    assert all(shard.path.exists() for shard in tfstream.open(tmp_path, "s").shards())


def test_a_wrong_index_is_rebuilt_and_the_shard_is_left_alone(originals, tmp_path):
    folder = shutil.copytree(originals[True], tmp_path / "s")
    shard = tfstream.open(tmp_path, "s").shards()[0]
    right, inode = shard.index_path.read_bytes(), shard.path.stat().st_ino
    shard.index_path.write_bytes(right[:-4])
    assert [problem.file for problem in verify.verify_stream(str(folder)).problems] == [str(shard.index_path)]
    mend(folder)
    assert (shard.index_path.read_bytes(), shard.path.stat().st_ino) == (right, inode)


@settings(max_examples=80)
@given(
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 999), st.floats(0, 0.999), st.integers(0, 300)), min_size=1, max_size=3),
)
def test_any_damage_shifts_no_offset_and_loses_no_whole_record(originals, tmp_path_factory, varying, blows):
    folder = shutil.copytree(originals[varying], tmp_path_factory.mktemp("root") / "s")
    records = [record for path in sorted(folder.glob("*.tfrecord")) for record in _framed(path)]
    files = sorted([*folder.glob("*.tfrecord"), *folder.glob("*.journal")])[2:]  # one schema always survives
    for pick, where, length in blows:
        path = files[pick % len(files)]
        data = path.read_bytes()
        at = int(where * len(data))
        path.write_bytes((data[:at] + b"\xa5" * length + data[at + length :])[: len(data)] if length else data[:at])
    left = b"".join(path.read_bytes() for path in folder.glob("*.tfrecord"))
    mend(folder)
    aside = [int(s["n"][0]) for path in folder.glob("damaged/*/unplaced.tfrecord") for s in tfrecord.read(path)]
    assert sorted(survivors(folder, varying) + aside) == [n for n, record in enumerate(records) if record in left]
    assert tfstream.open(folder.parent, "s").end == COUNT


def _framed(path):
    data = path.read_bytes()
    lines = np.loadtxt(path.with_suffix(".tfindex"), int, ndmin=2)
    return [data[position : position + size] for position, size in lines]


class Dies(Disk):
    def __init__(self, renames):
        self.renames = renames

    def rename(self, old, new):
        self.renames -= 1
        if self.renames < 0:
            raise KeyboardInterrupt
        super().rename(old, new)


@pytest.mark.parametrize("renames", range(7))
def test_an_interrupted_repair_never_shows_wrong_samples_and_is_completed(originals, tmp_path, renames):
    folder = shutil.copytree(originals[False], tmp_path / "s")
    flip(min(folder.glob("*.tfrecord")), 20)
    with pytest.raises(KeyboardInterrupt):
        mend(folder, Dies(renames))
    for offset in range(5):
        try:
            assert tfstream.open(tmp_path, "s").take([offset])["n"].tolist() == [offset]
        except (tfstream.CorruptionError, tfstream.ExpiredError):
            continue
    mend(folder)
    assert survivors(folder) == list(range(1, COUNT))


@pytest.mark.parametrize("renames", range(5, 9))
def test_a_stream_takes_no_samples_that_completing_its_repair_would_replace(originals, tmp_path, renames):
    folder = shutil.copytree(originals[False], tmp_path / "s")
    max(folder.glob("*.journal")).unlink()
    flip(max(folder.glob("*.tfrecord")), 20)
    with pytest.raises(KeyboardInterrupt):
        mend(folder, Dies(renames))
    with pytest.raises(tfstream.CorruptionError, match=r"interrupted\. Run: tfstream repair"):
        tfstream.Producer(tmp_path, "s").send(sample(COUNT, False))
    mend(folder)
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send(sample(COUNT, False))
    assert len(survivors(folder)) == COUNT


@pytest.mark.parametrize("how", ["read", "take"])
def test_a_reader_that_was_open_during_a_repair_keeps_its_offsets(originals, tmp_path, how):
    folder = shutil.copytree(originals[False], tmp_path / "s")
    flip(min(folder.glob("*.tfrecord")), 20)
    reader, stream = tfstream.Reader(tmp_path, "s", start=5, stop=8), tfstream.open(tmp_path, "s")
    reader._sources.all[0].source.read(1, 2)
    assert stream.take([3])["n"].tolist() == [3]
    mend(folder)
    assert (next(reader) if how == "read" else stream.take([5, 6, 7]))["n"].tolist() == [5, 6, 7]
    assert stream.read(1, 4)["n"].tolist() == stream.take([1, 2, 3])["n"].tolist() == [1, 2, 3]


def test_a_damaged_stream_is_refused_while_the_others_are_served_and_returns_after_repair(daemon):
    for stream in ("s", "other"):
        with tfstream.Producer(daemon.ingest, stream) as producer:
            for n in range(10):
                producer.send(sample(n, False))
    daemon.kill()
    [shard] = (daemon.root / "s").glob("*.open")
    size = shard.stat().st_size
    flip(shard, 20)
    daemon.start()

    with pytest.raises(tfstream.CorruptionError, match=r"offset 0 is damaged.*tfstream repair"):
        tfstream.Producer(daemon.ingest, "s").send(sample(10, False))
    assert shard.stat().st_size == size
    assert daemon.metric("tfstream_stream_writable", stream="s") == 0
    with tfstream.Producer(daemon.ingest, "other") as producer:
        producer.send(sample(10, False))

    assert tfstream_command("repair", "--yes", daemon.root).returncode == 0
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send(sample(10, False))
    assert tfstream.open(daemon.reader, "s").read(1)["n"].tolist() == list(range(1, 11))


def test_verify_finds_nothing_on_a_root_that_rotates_and_deletes_meanwhile(serve):
    daemon = serve(shard={"max_bytes": "4KiB"}, retention={"max_bytes": "40KiB"})
    done = threading.Event()

    def produce():
        with tfstream.Producer(daemon.ingest, "s") as producer:
            for n in range(200_000):
                producer.send(sample(n % 200, True))
                if n % 20 == 0:
                    producer.flush()
                    if done.is_set():
                        return

    thread = threading.Thread(target=produce)
    thread.start()
    try:
        next(tfstream.Reader(daemon.reader, "s", start=0, on_gap="skip", timeout=60))
        stream, checks = tfstream.open(daemon.root, "s"), 0
        while checks < 100 or stream.first < 500:
            assert thread.is_alive() and verify.verify_stream(str(daemon.root / "s")).problems == []
            checks += stream.first > 0
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_lone_file_keeps_its_whole_records_and_its_original(tmp_path, compression):
    path = tmp_path / "data.tfrecord"
    noise = np.random.default_rng(0).random((5000, 8), np.float32)
    tfrecord.write(path, {"n": np.arange(5000), "noise": noise}, compression=compression)
    size = path.stat().st_size
    if compression is None:
        flip(path, size // 5000 * 10 + 1)  # in the length of record 10
    os.truncate(path, size - size // 5000 + 5 if compression is None else size // 2)
    damaged = path.read_bytes()

    assert tfstream_command("verify", path).returncode == 1
    assert tfstream_command("repair", "--yes", path).returncode == 0
    assert tfstream_command("verify", tmp_path).returncode == 0
    kept = tfrecord.load(tmp_path)["n"].tolist()
    assert kept == ([n for n in range(4999) if n != 10] if compression is None else list(range(max(2000, len(kept)))))
    assert (tmp_path / ".data.tfrecord.damaged").read_bytes() == damaged


def test_repair_leaves_alone_what_is_no_tfrecord_file(tmp_path):
    (tmp_path / "notes.tfrecord").write_text("these are notes, and nothing else")
    result = tfstream_command("repair", "--yes", tmp_path / "notes.tfrecord")
    assert (result.returncode, os.listdir(tmp_path)) == (1, ["notes.tfrecord"])
    assert "no whole record" in result.stderr


def test_a_shells_glob_may_name_the_index_and_the_schema_too(tmp_path):
    tfrecord.write(tmp_path / "data.tfrecord", {"n": np.arange(3)})
    result = tfstream_command("verify", *tmp_path.iterdir())
    assert len(os.listdir(tmp_path)) == 3
    assert (result.returncode, result.stdout) == (0, f"{tmp_path / 'data.tfrecord'}: ok, 3 records\n")


def test_a_shard_named_as_a_file_is_checked_against_its_journal(tmp_path):
    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    folder = fill(tmp_path)
    (folder / "readers").mkdir()
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send(sample(COUNT, False))
        producer.flush()
        with open(next(folder.glob("*.open")), "ab") as file:
            file.write(b"a record that is being written")
        assert run("verify", *folder.iterdir()).exit_code == 0
        os.truncate(file.name, os.path.getsize(file.name) - 30)
    sound, damaged = sorted(folder.glob("*.tfrecord"))[:2]
    flip(damaged, 20)
    reports = json.loads(run("verify", "--json", sound, damaged).output)
    assert [(report["path"], report["ok"]) for report in reports] == [(str(sound), True), (str(damaged), False)]
    assert reports[1]["problems"][0]["start"] == int(damaged.stem)
    assert run("repair", "--yes", folder, *folder.iterdir()).exit_code == 0
    assert len(survivors(folder)) == COUNT
    assert run("verify", "tcp://127.0.0.1:7451").exit_code == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write as another user")
def test_what_root_repairs_finishes_or_commits_stays_its_owners(tmp_path):
    def owners(top):
        return {(path.stat().st_uid, path.stat().st_gid) for path in top.rglob("*")}

    folder, lone, outside = fill(tmp_path / "root"), tmp_path / "lone.tfrecord", tmp_path / "outside"
    shutil.copy(min(folder.glob("*.tfrecord")), lone)
    for path in (folder, *folder.iterdir(), lone):
        os.chown(path, 1234, 5678)
    for path in (min(folder.glob("*.tfrecord")), max(folder.glob("*.journal")), lone):
        flip(path, 20)
    mend(folder)
    assert owners(folder) == {(1234, 5678)}
    finish(folder.parent, "s")
    assert owners(folder) == {(1234, 5678)}
    outside.touch()
    (folder / "soft").symlink_to(outside)
    (folder / "hard").hardlink_to(outside)
    mend(folder)
    assert outside.stat().st_uid == 0
    reader = tfstream.Reader(folder.parent, "s", name="a", on_gap="skip")
    reader.commit(next(reader).position)
    assert (folder / "readers").stat().st_uid == 1234
    lone.chmod(0o600)
    assert CliRunner().invoke(main, ["repair", "--yes", str(lone)]).exit_code == 0
    assert (lone.stat().st_uid, lone.stat().st_mode & 0o777) == (1234, 0o600)


def test_a_name_with_terminal_escapes_is_printed_escaped(tmp_path):
    path = tmp_path / "a\x1b]0;title\x07.tfrecord"
    tfrecord.write(path, {"n": np.arange(3)})
    said = [CliRunner().invoke(main, ["verify", str(tmp_path)]).output]
    flip(path, 20)
    said += [CliRunner().invoke(main, [command, str(tmp_path)]).output for command in ("verify", "repair")]
    assert all("a\\x1b]0;title\\x07" in text and "\x1b" not in text for text in said)


def test_a_repair_without_hard_links_does_what_its_plan_says(originals, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    folder = shutil.copytree(originals[False], tmp_path / "s")
    shard = min(folder.glob("*.tfrecord"))
    size = len(_framed(shard)[0])
    shard.with_suffix(".journal").unlink()
    for record in (3, 4):
        flip(shard, record * size)
    monkeypatch.setattr(os, "link", refuse)
    assert [(plan.lost, plan.unplaced) for plan in mend(folder)] == [([(3, 5)], 0)]
    assert survivors(folder) == [n for n in range(COUNT) if n not in (3, 4)]


def test_repairing_a_lone_file_touches_no_other_file(tmp_path):
    path = tmp_path / "data.tfrecord"
    tfrecord.write(path, {"n": np.arange(3)})
    flip(path, 20)
    (tmp_path / "data.tfrecord.tmp").write_text("mine")
    assert CliRunner().invoke(main, ["repair", "--yes", str(path)]).exit_code == 0
    assert (tmp_path / "data.tfrecord.tmp").read_text() == "mine"


def test_a_problem_states_its_file_its_byte_and_its_reason_apart(originals, tmp_path):
    folder = shutil.copytree(originals[False], tmp_path / "a: b, byte 7: c" / "s")
    journal, shard = min(folder.glob("*.journal")), max(folder.glob("*.tfrecord"))
    flip(journal, 20)
    flip(shard, 20)
    shard.with_suffix(".tfindex").write_text("5 50\n")
    problems = verify.verify_stream(str(folder)).problems[:1] + verify.verify_file(str(shard)).problems
    assert [(problem.file, problem.byte, problem.what) for problem in problems] == [
        (str(journal), 0, "its header is damaged"),
        (str(shard.with_suffix(".tfindex")), None, "it is damaged at line 1. Run `tfstream index` on its file"),
        (str(shard), 0, "its CRC does not match"),
    ]
