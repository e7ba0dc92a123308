"""`columns` gives what the records hold, on every kind of source, and reads none where there is a column file."""

import json
import os
import shutil
from collections import deque

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.client.reading import damage
from tests.store.archive.streams import upload
from tests.store.repair.test_repair import flip, mend
from tests.support import wait_until
from tfstream import Field
from tfstream.cli import main
from tfstream.client.sources.opening import open_source
from tfstream.store.format import column_file, shard_files
from tfstream.store.format.layout import COLUMNS, OPEN, SEALED, StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.repair import verify
from tfstream.store.write.housekeeping import scalar_copies, sealing
from tfstream.tfrecord.codec import framing

SCHEMA = {
    "image": Field("uint8", (20_000,)),
    "t": Field("int64"),
    "info": {"good": Field("bool"), "loss": Field("float16")},
    "task": Field("str"),
    "blob": Field("bytes"),
    "packed": Field("int32", encoding="zlib"),
}
KEPT = ["t", "info/good", "info/loss", "task"]
SHARD = 1 << 20  # of 41 samples
COUNT = 100


def values(t, salt=0):
    return {"t": t + salt, "info/good": t % 3 == 0, "info/loss": t / 2, "task": "é\0" * (t % 4), "packed": -t}


def send(target, start=0, stop=COUNT, salt=0, schema=SCHEMA, **options):
    with tfstream.Producer(target, "s", schema=schema, **options) as producer:
        send_to(producer, start, stop, salt)


def send_to(producer, start, stop, salt=0):
    for t in range(start, stop):
        sample = values(t, salt)
        info = {"good": sample.pop("info/good"), "loss": sample.pop("info/loss")}
        producer.send({**sample, "info": info, "image": np.full(20_000, t, np.uint8), "blob": bytes([t]) * 5000})
    producer.flush()


def scan(source, keys, start=0, stop=1 << 40):
    """The values of each sample that is there, by offset."""
    source = open_source(source, "s", timeout=60)
    found = {}
    while start < min(stop, source.refresh().end):
        try:
            columns = source.columns(start, stop, keys)
        except tfstream.ExpiredError as error:
            start = error.stop
            continue
        for row in zip(*(columns[key].tolist() for key in keys), strict=True):
            found[start] = row
            start += 1
    source.close()
    return found


def model(keys, offsets=range(COUNT), salt=0):
    return {t: tuple(values(t, salt)[key] for key in keys) for t in offsets}


def blank(folder):
    """Zeroes the records, so that any value that still comes did not come from them."""
    for path in [*folder.glob(f"*{SEALED}"), *folder.glob(f"*{OPEN}")]:
        with open(path, "r+b") as file:
            file.write(bytes(path.stat().st_size))


def files(root):
    return sorted((root / "s").glob(f"*{COLUMNS}"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("columns")
    send(root, shard_bytes=SHARD)
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "root")


def test_a_root_and_its_archive_give_scalars_without_the_records(root, tmp_path):
    url = upload(root, f"file://{tmp_path}/archive")
    assert not verify.verify_stream(f"{url}/s").problems
    for source, folder in ((root, root / "s"), (url, tmp_path / "archive/s")):
        assert scan(source, ["packed", "t"]) == model(["packed", "t"])
        assert scan(source, ["blob"], 7, 8) == {7: (b"\7" * 5000,)}
        blank(folder)
        assert scan(source, KEPT) == model(KEPT)
        assert scan(source, ["task"], 39, 44) == model(["task"], range(39, 44))
        with pytest.raises(tfstream.CorruptionError, match="offset 0 is damaged"):
            scan(source, ["blob"])
    assert sum(path.stat().st_size for path in files(root)) < COUNT * 25_000 // 500


def test_a_daemon_gives_scalars_of_its_archive_its_sealed_shards_and_its_open_one(serve, tmp_path):
    archive = {"url": f"file://{tmp_path}/archive"}
    daemon = serve(shard={"max_bytes": SHARD}, retention={"max_bytes": 2 * SHARD}, archive=archive)
    with tfstream.Producer(daemon.ingest, "s", schema=SCHEMA) as producer:
        send_to(producer, 0, COUNT)
        wait_until(lambda: len(list(tmp_path.glob("archive/s/*.journal"))) == 2)
        wait_until(lambda: tfstream.open(daemon.root, "s").first > 0 and len(files(daemon.root)) == 1)
        assert scan(daemon.root, KEPT, 82) == model(KEPT, range(82, COUNT))
        assert scan(daemon.reader, ["packed", "t"]) == model(["packed", "t"])
        blank(daemon.root / "s")
        blank(tmp_path / "archive/s")
        assert scan(daemon.reader, KEPT) == model(KEPT)
    assert daemon.metric("tfstream_read_bytes_total") < 20_000


def test_older_samples_have_the_default_of_a_later_field(root):
    send(root, COUNT, COUNT + 20, schema={**SCHEMA, "v": Field("int8", default=7), "by": Field("str", default="me")})
    blank(root / "s")
    assert scan(root, ["v", "by"]) == dict.fromkeys(range(COUNT + 20), (7, "me"))
    assert scan(root, ["v", "t"]) == {t: (7, t) for t in range(COUNT + 20)}


@pytest.mark.parametrize("keys", [["image"], ["info"], ["t", "nothing"]])
def test_only_scalar_fields_are_columns(root, keys):
    with pytest.raises(tfstream.SchemaError, match=keys[-1]):
        scan(root, keys)


def test_no_damage_to_a_column_file_gives_a_wrong_value_and_repair_rebuilds_it(root):
    path = files(root)[1]
    sound = path.read_bytes()
    for position in range(0, len(sound), 23):
        flip(path, position)
        assert scan(root, KEPT, 41, 82) == model(KEPT, range(41, 82))
        assert not shard_files.sound_columns(StreamFolder(root, "s"), summary(root, 41))
        path.write_bytes(sound[:position])
        assert scan(root, KEPT, 41, 82) == model(KEPT, range(41, 82))
        path.write_bytes(sound)
    flip(path, len(sound) - 1)
    assert [problem.file for problem in verify.verify_stream(str(root / "s")).problems] == [str(path)]
    assert [plan.rewrite for plan in mend(root / "s")] == [False]
    assert path.read_bytes() == sound


@pytest.mark.parametrize(("place", "value"), [(1, "a"), (2, [1 << 70] * 9), (3, []), (3, 0.5)])
def test_a_directory_with_a_sound_crc_and_a_wrong_page_is_not_used(root, place, value):
    path = files(root)[1]
    data = path.read_bytes()
    text = bytes(framing.payload_at(memoryview(data), 8))
    directory = json.loads(text)
    directory["pages"][0][place] = value
    path.write_bytes(data.replace(framing.frame(text), framing.frame(json.dumps(directory).encode())))
    assert scan(root, KEPT, 41, 82) == model(KEPT, range(41, 82))
    assert not shard_files.sound_columns(StreamFolder(root, "s"), summary(root, 41))


def summary(root, first):
    return shard_files.read_summary(StreamFolder(root, "s"), first)


def test_the_column_file_of_other_records_is_not_used(root, tmp_path):
    for path in (root / "s").glob("0*"):
        if int(path.name[:20]) >= 82 and not path.name.endswith(COLUMNS):
            path.unlink()
    stale = files(root)[-1].read_bytes()
    send(root, 82, COUNT, salt=1)
    files(root)[-1].write_bytes(stale)
    assert scan(root, ["t"], 82) == model(["t"], range(82, COUNT), salt=1)
    assert "other records" in verify.verify_stream(str(root / "s")).problems[0].what


def test_a_repaired_shard_has_gaps_times_and_a_new_column_file(root, serve, tmp_path):
    before = open_source(root, "s").times(np.arange(COUNT))
    lost = [0, 40, 41, 60]
    for offset in lost:
        damage(root, "s", offset)
    mend(root / "s")
    url = upload(root, f"file://{tmp_path}/archive")
    blank(root / "s")
    left = [t for t in range(COUNT) if t not in lost]
    before[lost] = -1
    for address in (root, url, serve(root=str(root)).reader):
        assert scan(address, KEPT) == model(KEPT, left)
        source = open_source(address, "s", timeout=60)
        assert source.gaps(0, 1 << 70) == [(0, 1), (40, 42), (60, 61)]
        assert source.gaps(41, 60) == [(41, 42)] and source.gaps(61, 200) == []
        assert source.times(np.arange(-1, COUNT + 1)).tolist() == [-1, *before.tolist(), -1]
        assert [source.offset_at(int(before[t])) <= t < source.offset_at(int(before[t]) + 1) for t in (5, 99)] == [1, 1]


def test_a_hole_in_an_archive_is_a_gap(root, serve, tmp_path):
    url = upload(root, f"file://{tmp_path}/archive")
    for path in (tmp_path / "archive/s").glob(f"{41:020d}.*"):
        path.unlink()
    for path in (root / "s").glob("0*"):
        if int(path.name[:20]) < 82:
            path.unlink()
    for address in (url, serve(root=str(root), archive={"url": url}).reader):
        source = open_source(address, "s", timeout=60)
        assert source.gaps(0, COUNT) == [(41, 82)]
        assert (source.times(np.array([0, 50, 90])) > 0).tolist() == [True, False, True]
    assert open_source(root, "s").gaps(0, COUNT) == []


def test_index_and_uploads_give_shards_the_column_files_that_they_lack(root, tmp_path):
    wanted = [path.read_bytes() for path in files(root)]
    for path in files(root):
        path.unlink()
    assert scan(root, KEPT) == model(KEPT) and not verify.verify_stream(str(root / "s")).problems
    upload(root, f"file://{tmp_path}/archive")
    assert [path.read_bytes() for path in files(tmp_path / "archive")] == wanted
    assert CliRunner().invoke(main, ["index", str(root / "s")]).exit_code == 0
    assert [path.read_bytes() for path in files(root)] == wanted


def test_sealing_reads_a_shard_only_if_the_writer_has_no_copy(tmp_path, monkeypatch):
    read = []
    read_copy = sealing._read_copy
    monkeypatch.setattr(sealing, "_read_copy", lambda *given: read.append(given) or read_copy(*given))
    send(tmp_path / "a", shard_bytes=SHARD)
    assert not read
    monkeypatch.setattr(scalar_copies, "_COUNTED_BYTES", 1)
    monkeypatch.setattr(scalar_copies, "_PROCESS_BYTES", 100)
    send(tmp_path / "b", shard_bytes=SHARD)
    assert len(read) == 3
    blank(tmp_path / "b/s")
    assert scan(tmp_path / "b", KEPT) == model(KEPT)


def test_a_shard_that_outlived_its_writer_gets_a_column_file(daemon):
    send(daemon.ingest, 0, 30)
    daemon.kill()
    daemon.start()
    send(daemon.ingest, 30, 60)
    assert daemon.stop() == 0
    blank(daemon.root / "s")
    assert scan(daemon.root, KEPT) == model(KEPT, range(60))


def test_a_stop_reads_only_so_much_and_a_failure_does_not_hold_up_sealing(root, monkeypatch):
    monkeypatch.setattr(sealing, "_hurried_reads", deque())
    monkeypatch.setattr(sealing, "_HURRIED_BYTES", SHARD * 5 // 4)
    folder = StreamFolder(root, "s")
    damage(root, "s", 99)
    for first, hurry in ((0, True), (41, True), (82, False)):
        folder.file(first, COLUMNS).unlink()
        folder.file(first, SEALED).rename(folder.file(first, OPEN))
        sealing.seal(folder, first, Disk(), hurry=hurry)
    assert (folder.scan()[COLUMNS], folder.scan()[SEALED]) == ([0], [0, 41, 82])


def test_shards_of_small_records_get_no_column_file(tmp_path):
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send_batch({"t": np.arange(50_000), "x": np.zeros((50_000, 17), np.float32)})
    assert not files(tmp_path)
    assert scan(tmp_path, ["t"], 49_000) == model(["t"], range(49_000, 50_000))


def test_recovery_clears_the_column_files_of_shards_that_are_gone(root):
    for path in (root / "s").glob(f"{0:020d}.*"):
        if not path.name.endswith(COLUMNS):
            path.unlink()
    (root / "s" / f"{41:020d}{COLUMNS}.tmp").touch()
    send(root, COUNT, COUNT + 1)
    assert [name for name in sorted(os.listdir(root / "s")) if COLUMNS in name] == [
        f"{n:020d}{COLUMNS}" for n in (41, 82)
    ]


def test_no_way_of_reading_files_takes_a_column_file_for_records(root):
    folder = root / "s"
    for paths in (folder, f"{folder}/0*", sorted(folder.glob("0*"))):
        assert sum(1 for _ in tfstream.tfrecord.records(paths)) == COUNT


DTYPES = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64", "complex64", "datetime64[s]"]


@settings(max_examples=25)
@given(st.lists(st.sampled_from([*DTYPES, "str", "bytes"]), min_size=1, max_size=5), st.booleans(), st.integers(0, 99))
def test_the_writers_copy_and_the_records_make_the_same_columns(tmp_path_factory, dtypes, varying, seed):
    rng = np.random.default_rng(seed)
    count = 90
    sent = {}
    for number, dtype in enumerate(dtypes):
        if dtype in ("str", "bytes"):
            items = [rng.bytes(n) for n in rng.integers(0, 9, count)]
            sent[f"k{number}"] = np.array([i.decode("latin1") if dtype == "str" else i for i in items], object)
        else:
            sent[f"k{number}"] = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    sent = {key: column.view(np.uint8) > 99 if column.dtype == bool else column for key, column in sent.items()}
    schema = {"pad": Field("uint8", (None if varying else 4000,)), **dict(zip(sent, map(Field, dtypes), strict=True))}
    root = tmp_path_factory.mktemp("root")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column_file, "_PAGE_SAMPLES", 1 + seed)
        with tfstream.Producer(root, "s", schema=schema) as producer:
            for part in np.array_split(np.arange(count), 1 + seed % 4):
                producer.send_batch({"pad": np.zeros((len(part), 4000), np.uint8), **{k: sent[k][part] for k in sent}})
                producer.flush()
        written = files(root)[0].read_bytes()
        files(root)[0].unlink()
        assert sealing.restore_columns(StreamFolder(root, "s"), 0, Disk())
    assert files(root)[0].read_bytes() == written
    blank(root / "s")
    source = open_source(root, "s")
    start = int(rng.integers(count))
    while start < count:
        for key, column in source.columns(start, count, list(sent)).items():
            wanted = sent[key][start : start + len(column)]
            assert column.dtype == wanted.dtype
            assert (
                column.tolist() == wanted.tolist() if column.dtype == object else column.tobytes() == wanted.tobytes()
            )
        start += len(column)
    shutil.rmtree(root)
