"""Every version must open the files that version 1 of the format left, and refuse those of a later one by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.store import golden_data as golden
from tests.support import Daemon
from tfstream import Producer, Reader, StorageError, tfrecord
from tfstream.cli import main
from tfstream.store.format import journal
from tfstream.store.format import journal_pb2 as pb
from tfstream.tfrecord.codec import framing

GOLDEN = Path(__file__).parent / "golden/1"


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "golden") / "root"


@pytest.fixture(scope="module", params=["root", "daemon"])
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    shutil.copytree(GOLDEN / "root", folder / "root")
    if request.param == "root":
        yield folder / "root"
    else:
        with Daemon(folder) as daemon:
            yield daemon.reader


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def bits(tree, row=None):
    """A sample, or one row of a batch, in a form that compares bit for bit."""
    if isinstance(tree, dict):
        return {key: bits(value, row) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(bits(value, row) for value in tree)
    value = tree if row is None else tree[row]
    return value if isinstance(value, (bytes, str)) else (value.dtype, value.shape, value.tobytes())


def assert_holds(batch, offsets):
    assert batch.offsets.tolist() == list(offsets)
    for row, n in enumerate(offsets):
        assert bits(batch, row) == bits({"gain": np.float32(1.5), **golden.sample(n)})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "lock" not in path.name}


def test_the_samples_and_the_schema_come_back_bit_for_bit(source):
    assert tfstream.streams(source) == ["counts", "spooled", "varied"]
    stream = tfstream.open(source, "varied")
    assert stream.schema == {**golden.SCHEMA, **golden.GAIN}
    assert_holds(stream.read(), range(golden.END))
    assert_holds(stream.take([19, 0, 11, 12]), [19, 0, 11, 12])
    assert [episode.offsets.tolist() for episode in stream.episodes()] == np.arange(20).reshape(4, 5).tolist()


def test_a_named_reader_and_saved_positions_go_on_where_they_were(source):
    def offsets(**options):
        return [n for batch in Reader(source, "varied", batch_size=4, follow=False, **options) for n in batch.offsets]

    saved = json.loads((GOLDEN / "positions.json").read_text())
    assert offsets(name="trainer", start="committed") == list(range(7, golden.END))
    assert offsets(start=saved["in order"]) == list(range(14, golden.END))
    assert offsets(start=saved["shuffled"], shuffle=5) == saved["offsets left to shuffle"]


def test_expired_and_lost_offsets_stay_gone_and_a_finished_stream_stays_finished(source):
    left = [n for batch in Reader(source, "counts", on_gap="skip", timeout=60) for n in batch["n"]]
    assert left == [n for n in range(golden.EXPIRED, golden.COUNTED) if n != golden.LOST]


def test_the_shards_are_sound_and_can_be_read_as_plain_files(root):
    assert command("verify", root, root.with_name("spool")).exit_code == 0
    shards = tfstream.open(root, "varied").shards()
    samples = [bits(sample) for shard in shards for sample in tfrecord.read(shard.path)]
    assert len(shards) > 2 and golden.GAINED < len(samples) < golden.END
    assert samples == [bits(golden.sample(n)) for n in range(len(samples))]


def test_the_open_shard_is_recovered_and_appended_to(root):
    with Producer(root, "varied") as producer:
        producer.send(golden.sample(golden.END))
    assert_holds(tfstream.open(root, "varied").read(), range(golden.END + 1))
    assert command("verify", root).exit_code == 0


def test_a_spool_delivers_the_rest_once(root):
    assert len(tfstream.open(root, "spooled")) == golden.DELIVERED
    Producer(root, "spooled", spool=root.with_name("spool")).close()
    assert tfstream.open(root, "spooled").read()["n"].tolist() == list(range(golden.SPOOLED))


@pytest.fixture
def newer(root):
    """Only the place of the version is promised: the schema and the entries are nothing that this version knows."""
    header = pb.Header(version=journal.VERSION + 1).SerializeToString()
    max(root.glob("varied/*.journal")).write_bytes(b"".join(map(framing.frame, [b"new", header, b"\xff"])))
    return f"format version {journal.VERSION + 1}, and this tfstream reads up to {journal.VERSION}. Upgrade"


def test_a_newer_format_is_refused_by_name_and_left_alone(root, newer):
    before = contents(root / "varied")
    with Daemon(root.parent, retention={"max_age": "1ms"}) as daemon:
        for source in (root, daemon.reader):
            with pytest.raises(StorageError, match=newer):
                tfstream.open(source, "varied").read()
        for target in (root, daemon.ingest):
            with pytest.raises(StorageError, match=newer):
                Producer(target, "varied").send(golden.sample(0))
        assert tfstream.open(daemon.reader, "counts").end == golden.COUNTED
    assert contents(root / "varied") == before


@pytest.mark.parametrize("arguments", [["verify"], ["repair", "--yes"], ["ls"], ["finish", "varied"]])
def test_commands_do_not_take_a_newer_format_for_damage(root, newer, arguments):
    before = contents(root)
    result = command(arguments[0], root, *arguments[1:])
    assert result.exit_code == 1 and newer in result.output
    assert "DAMAGED" not in result.output and "tfstream repair" not in result.output
    assert contents(root) == before
