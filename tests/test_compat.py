"""The names of the `tfrecord` package, against that package."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfstream
from tests.adapters.peer import assert_equal, write_examples, write_sequences
from tests.adapters.torch.torch_process import apart
from tests.support import Daemon
from tfstream import compat
from tfstream.tfrecord.codec import framing, schemaless_encoder
from tfstream.tfrecord.described import Form
from tfstream.tfrecord.shares import Files, FileShare


@apart
def test_each_reads_what_the_other_writes(tmp_path):
    import tfrecord as peer

    for write, options in (write_examples, {}), (write_sequences, {"sequence_description": []}):
        theirs, ours = write(tmp_path / "theirs"), write(tmp_path / "ours", compat.TFRecordWriter)
        expected = list(peer.tfrecord_loader(theirs, None, **options))
        for package, path in (peer, ours), (compat, ours), (compat, theirs):
            assert_equal(list(package.tfrecord_loader(path, None, **options)), expected)
    assert_equal(list(compat.sequence_loader(theirs, None)), list(peer.sequence_loader(theirs, None)))
    assert compat.TFRecordWriter.masked_crc(b"abc") == peer.TFRecordWriter.masked_crc(b"abc")


@apart
def test_shards_and_indexes_are_those_of_the_package(tmp_path):
    import tfrecord as peer

    path = write_examples(tmp_path / "a")
    compat.create_index(path, tmp_path / "index")
    assert (tmp_path / "index").read_text() == Path(path + ".index").read_text()
    for shard in (0, 3), (1, 3), (2, 3):
        for file, kind in (path, None), (path + ".gz", "gzip"):
            arguments = file, path + ".index", ["t", "floats"], shard, kind
            assert_equal(list(compat.example_loader(*arguments)), list(peer.example_loader(*arguments)))
    payloads = [[view.tobytes() for view in one.tfrecord_iterator(path)] for one in (compat, peer)]
    assert payloads[0] == payloads[1]


@apart
def test_the_package_reads_a_daemons_shards_with_our_indexes(tmp_path):
    import tfrecord as peer

    rng = np.random.default_rng(0)
    sent = {"obs": rng.random((500, 17), np.float32), "t": (np.arange(500) - 250) ** 5, "x": rng.random((500, 2))}
    with Daemon(tmp_path, shard={"max_bytes": 16_000}) as daemon:
        with tfstream.Producer(daemon.ingest, "s") as producer:
            producer.send_batch(sent)
        assert daemon.stop() == 0
    shards = tfstream.open(daemon.root, "s").shards()
    found = [
        sample
        for shard in shards
        for part in range(3)
        for sample in peer.tfrecord_loader(str(shard.path), str(shard.index_path), shard=(part, 3))
    ]
    assert len(shards) > 3
    expected = zip(sent["obs"], sent["t"][:, None], sent["x"], strict=True)
    assert_equal(found, [{"obs": obs, "t": t, "x": x.tobytes()} for obs, t, x in expected])


def written(path, values, compression=None):
    with compat.TFRecordWriter(path, compression) as writer:
        for value in values:
            writer.write({"v": value})
    return path


@settings(max_examples=40)
@given(
    files=st.lists(st.tuples(st.integers(0, 9), st.sampled_from([None, "gzip", "zlib"])), min_size=1, max_size=6),
    workers=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    unindexed=st.sets(st.integers(0, 8), max_size=2),
    even=st.booleans(),
    data=st.data(),
)
def test_shares_cover_each_record_once(tmp_path_factory, files, workers, unindexed, even, data):
    folder, counter, paths = tmp_path_factory.mktemp("shares"), itertools.count(), []
    for number, (count, compression) in enumerate(files):
        paths.append(str(folder / str(number)))
        with tfstream.tfrecord.Writer(paths[-1], compression=compression) as writer:
            for t in itertools.islice(counter, count):
                writer.write_record(b"x" * t)
        if number in unindexed:
            (folder / f"{number}.tfindex").unlink()
    source, order, total = Files(paths, None), data.draw(st.permutations(range(len(paths)))), next(counter)
    if even:
        source.count()
    ranks = [
        [len(x) for w in range(count) for x in source.samples(Form(), FileShare(rank, len(workers), w, count), order)]
        for rank, count in enumerate(workers)
    ]
    seen = [t for rank in ranks for t in rank]
    assert len(seen) == len(set(seen)) == (total - total % len(workers) if even else total)
    assert not even or len(set(map(len, ranks))) == 1


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_shares_of_a_file_of_many_blocks(tmp_path, compression):
    path = tmp_path / "a.tfrecord"
    tfstream.tfrecord.write(path, {"t": np.arange(12_000), "x": np.zeros((12_000, 30))}, compression=compression)
    for expected in np.arange(12_000), np.arange(12_000).reshape(-1, 3).T.ravel():
        found = [s["t"][0] for part in range(3) for s in compat.tfrecord_loader(path, None, ["t"], (part, 3))]
        assert found == expected.tolist()
        (tmp_path / "a.tfindex").unlink(missing_ok=True)


def test_values_that_the_package_loses_or_fails_on(tmp_path):
    texts = [bytes(16), b"ab\0\0", b"\0ab", b""]
    path = written(tmp_path / "a", [(texts, "byte"), *((text, "byte") for text in texts)])
    first, *rest = (sample["v"] for sample in compat.tfrecord_loader(path, None))
    assert first.tolist() == rest == texts

    values = [], np.empty(0, int), [7], [7, 8]
    path.write_bytes(b"".join(framing.frame(schemaless_encoder.example({"v": value})) for value in values))
    found = [sample["v"] for sample in compat.tfrecord_loader(path, None, {"v": "int"})]
    assert [(len(value), value.dtype) for value in found] == [(n, np.int64) for n in (0, 0, 1, 2)]

    for count in 0, 1:
        path = written(tmp_path / "b", [(1, "int")] * count)
        assert (
            sum(len(list(compat.tfrecord_loader(path, tmp_path / "b.tfindex", shard=(n, 2)))) for n in (0, 1)) == count
        )


@pytest.mark.parametrize("shard", [None, (0, 2), (1, 2)])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_another_files_index_is_named(tmp_path, shard, compression):
    path = written(tmp_path / "a", [(b"x" * n, "byte") for n in range(6)], compression)
    written(tmp_path / "b", [(b"x" * n, "byte") for n in reversed(range(6))])
    written(tmp_path / "c", [])
    for index in "b.tfindex", "c.tfindex":
        with pytest.raises(tfstream.CorruptionError, match=f"index .*{index} does not match"):
            next(compat.tfrecord_loader(path, tmp_path / index, shard=shard))


@pytest.mark.parametrize("shard", [None, (1, 2)])
@pytest.mark.parametrize("index", [True, False])
def test_damage_is_located(tmp_path, shard, index):
    path = written(tmp_path / "a", [(n, "int") for n in range(8)])
    data = bytearray(path.read_bytes())
    size = len(data) // 8
    data[6 * size - 5] ^= 1
    path.write_bytes(data)
    if not index:
        (tmp_path / "a.tfindex").unlink()
    with pytest.raises(tfstream.CorruptionError, match=f"a: record 5 at byte {5 * size}: its CRC"):
        list(compat.tfrecord_loader(path, None, shard=shard))


@pytest.mark.parametrize("kind", ["byte", "float", "int"])
def test_the_shortcut_for_plain_values_changes_no_byte_and_no_refusal(monkeypatch, kind):
    singles = [0, -1, True, 2**24 + 1, 2**63 - 1, 2**63, 0.1, 2.0, -0.0, 1e39, np.inf, np.nan, b"", b"a\0", "é", None]
    singles += [np.float32(0.1), np.float64(0.1), np.uint64(2**63), np.int8(-3), np.timedelta64(1), 1j]
    values = [*singles, *([one, one] for one in singles), [], (1, 0.5), [[1], [2]], [1, b"a"], list(range(2000))]
    values += [np.arange(n).astype(dtype) for n in (0, 3, 2000) for dtype in ("?", "i2", "u8", "f2", "f4", ">f4", "O")]
    values += [np.arange(6, dtype="f4").reshape(2, 3).T, np.ma.masked_equal([1, 2], 2), np.array([b"a", b"bc"])]

    def outcome(value):
        try:
            return compat.TFRecordWriter.serialize_tf_example({"v": (value, kind)})
        except TypeError:
            return None

    quick = list(map(outcome, values))
    monkeypatch.setattr(schemaless_encoder, "usual_feature", lambda *_: None)
    for value, found in zip(values, quick, strict=True):
        assert found == outcome(value), value


def test_a_refused_value_is_named_and_the_writer_goes_on(tmp_path):
    with compat.TFRecordWriter(tmp_path / "a") as writer:
        for pair in (0.5, "int"), (2**63, "int"), (1e300, "float"), ("text", "byte"), (b"1", "int"), (1, "long"), 1:
            with pytest.raises(TypeError, match="'v': "):
                writer.write({"v": pair})
        with pytest.raises(TypeError, match="list of steps"):
            writer.write({}, {"v": (b"ab", "byte")})
        writer.write({"v": (np.arange(4, dtype=np.uint8).reshape(2, 2).T, "int")})
    assert [sample["v"].tolist() for sample in compat.tfrecord_loader(tmp_path / "a")] == [[0, 2, 1, 3]]
    with pytest.raises(tfstream.RefusedError, match="shard is a pair"):
        compat.tfrecord_loader(tmp_path / "a", shard=(2, 2))


def test_a_writer_that_is_never_closed_keeps_its_records(tmp_path):
    code = "import sys, tfstream.compat as c; w = c.TFRecordWriter(sys.argv[1]); w.write({'v': (1, 'int')})"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=True)
    compat.TFRecordWriter(tmp_path / "b").write({"v": (2, "int")})
    with pytest.raises(ZeroDivisionError), compat.TFRecordWriter(tmp_path / "c") as writer:
        writer.write({"v": (1 // 0, "int")})
    assert [sample["v"][0] for sample in compat.tfrecord_loader(tmp_path)] == [1, 2]
    assert not (tmp_path / "c").exists()


def test_a_mix_follows_its_weights_and_numpys_seed(tmp_path):
    for name in 0, 1:
        written(tmp_path / str(name), [(name, "int")] * 50)

    def draw(**options):
        np.random.seed(0)
        mix = compat.multi_tfrecord_loader(tmp_path / "{}", tmp_path / "{}.tfindex", {0: 0.8, 1: 0.2}, **options)
        return [sample["v"][0] for sample in itertools.islice(mix, 2000)]

    assert draw() == draw()
    assert 330 < sum(draw()) < 470
    assert sorted(draw(infinite=False)) == [0] * 50 + [1] * 50
