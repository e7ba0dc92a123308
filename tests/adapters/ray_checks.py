"""What test_ray.py runs inside its namespace. Starting Ray is slow, so all the checks share one driver."""

import os
import runpy
import shutil
import signal
import sys
import traceback
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pyarrow as pa
import pytest
import ray
import ray.data
from ray.data.block import BlockAccessor

import tfstream
from tests import filming, ray_cluster
from tests.adapters import windows, zoo
from tests.client.reading import expire, lose
from tests.filmed import ALL, Filmed
from tests.objectstore import ObjectStore
from tests.store.archive.streams import archive_of
from tests.support import REPOSITORY, Daemon, blocks_of, free_port, wait_until
from tfstream import Field, Producer
from tfstream.adapters import arrow
from tfstream.adapters import ray as adapter
from tfstream.adapters.ray import read, write
from tfstream.schema import tree
from tfstream.schema.schema import Schema

STORE_PORT = 8333


def run(folder, names, cluster):
    """Each check's traceback, or None."""
    if cluster:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{STORE_PORT}"  # the nodes inherit it
        ray_cluster.start(folder / "ray")
    failures = {}
    for number, name in enumerate(names):
        (folder / str(number)).mkdir()
        try:
            failures[name] = globals()[name](folder / str(number))
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


def remote_daemon(folder, **settings):
    """One that every node may use, unlike one on 127.0.0.1."""
    return Daemon(folder, ingest=f"tcp://127.0.0.2:{free_port()}", reader=f"tcp://127.0.0.2:{free_port()}", **settings)


def fill(target, numbers, **options):
    t = np.asarray(numbers)
    with Producer(target, "s", **options) as producer:
        producer.send_batch({"t": t, "arm": {"q": np.float32(t[:, None, None] + np.eye(2))}, "name": t.astype(str)})


def columns(dataset):
    batches = list(dataset.iter_batches(batch_size=None))
    whole = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return {key: column[np.argsort(whole["t"])] for key, column in whole.items()}


def tasks_of(monkeypatch, *arguments, parallelism=1, **options):
    """The tasks that Ray would get."""
    monkeypatch.setattr(ray.data, "read_datasource", lambda source: source)
    return read(*arguments, **options).get_read_tasks(parallelism)


def numbers_of(tasks):
    return [t for task in tasks for table in task() for t in table["t"].to_pylist()]


# With no cluster.


def every_kind_of_field_becomes_a_column(folder):
    samples = zoo.samples(zoo.SCHEMA, 6)
    with Producer(folder, "s", schema=zoo.SCHEMA) as producer:
        for sample in samples:
            producer.send(sample)
    stored = {tree.key_of(path): column for path, column in tree.leaves(tfstream.open(folder, "s").read())}
    with pytest.MonkeyPatch.context() as monkeypatch:
        tasks = tasks_of(monkeypatch, folder, "s", parallelism=6)
    assert len(tasks) == 6
    for number, task in enumerate(tasks):
        (table,) = task()
        assert table.schema == task.schema
        for key, field in Schema.of(zoo.SCHEMA).fields.items():
            value = stored[key][number]
            if field.dtype.kind in "SU":
                assert table[key][0].as_py() == (value.tolist() if field.shape else value), key
                continue
            if field.dtype.kind == "c":
                value = np.stack([value.real, value.imag], -1)
            elif field.dtype.name.startswith(("bfloat", "float8")):
                value = value.astype(np.float32)
            found = BlockAccessor.for_block(table).to_numpy(key)[0]
            assert zoo.bits(found) == zoo.bits(value), key


def arrow_types_become_fields(folder):
    table = pa.table(
        {
            "tokens": pa.array([[9], [1, 2], [3, 4]], pa.list_(pa.int32())),
            "pair": pa.array([[9, 9], [1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
            "grid": [[[9]], [[1, 2]], [[3], [4]]],
            "words": [["x"], ["a\0"], []],
            "arm": [{"q": 9.0, "id": b"x"}, {"q": 0.1, "id": b"a\0"}, {"q": 0.2, "id": b""}],
            "kind": pa.array(["x", "a", "b"]).dictionary_encode(),
            "when": np.array([9, 1, 2], "datetime64[us]"),
        }
    ).slice(1)
    sink = adapter._Sink(str(folder), Schema(()), adapter.Access("s", None, 60))
    assert sink.write([table.slice(0, 0), table], type("Context", (), {"task_idx": 0})) == 2
    stream = tfstream.open(folder, "s")
    assert stream.schema == {
        "tokens": Field("int32", (None,)),
        "pair": Field("float32", 2),
        "grid": Field("int64", (None, None)),
        "words": Field(str, (None,)),
        "arm": {"q": Field("float64"), "id": Field(bytes)},
        "kind": Field(str),
        "when": Field("datetime64[us]"),
    }
    rows = stream.read()
    for key in ("tokens", "pair", "grid", "words"):
        assert [value.tolist() for value in rows[key]] == table[key].to_pylist()
    assert (rows["arm"]["id"].tolist(), rows["kind"].tolist()) == ([b"a\0", b""], ["a", "b"])
    for values in ([1, None], [[1], [None]], [{"q": 1}, {"q": None}]):
        with pytest.raises(tfstream.SchemaError, match=r"^x(/q)?: holds a null"):
            list(arrow.from_table(pa.table({"x": values})))


def only_the_same_rows_of_the_same_task_count_as_stored(folder):
    def attempt(sink, task, values):
        return sink.write([pa.table({"t": values})], type("Context", (), {"task_idx": task}))

    one, other = (adapter._Sink(str(folder), Schema(()), adapter.Access("s", None, 60)) for _ in range(2))
    attempts = [(one, 0, [1, 2]), (one, 0, [1, 2]), (one, 1, [1, 2]), (other, 0, [1, 2]), (one, 0, [3, 4])]
    assert [attempt(*each) for each in attempts] == [2] * 5
    assert tfstream.open(folder, "s").read()["t"].tolist() == [1, 2, 1, 2, 1, 2, 3, 4]


def tasks_keep_to_the_stream_that_was_planned(folder):
    fill(folder / "a", range(100), shard_bytes=2000)
    with Producer(folder / "b", "s", schema={"late": Field("int8", default=7)}) as producer:
        producer.send({"t": 100, "arm": {"q": np.eye(2, dtype="f")}, "name": "", "late": 1})
    with pytest.MonkeyPatch.context() as monkeypatch:
        for parallelism in (1, 7, 1000):
            tasks = tasks_of(monkeypatch, [folder / "a", folder / "b"], "s", parallelism=parallelism)
            assert numbers_of(tasks) == list(range(101))
            assert sum(task.metadata.num_rows for task in tasks) == 101
        assert [table["late"][0].as_py() for task in tasks[-2:] for table in task()] == [7, 1]

        strict, lenient = (tasks_of(monkeypatch, folder / "a", "s", on_gap=choice) for choice in ("raise", "skip"))
        fill(folder / "a", [100])
        assert numbers_of(strict) == list(range(100))

        oldest, second, *_ = tfstream.open(folder / "a", "s").shards()
        for suffix in (".journal", ".tfrecord", ".tfindex"):
            oldest.path.with_suffix(suffix).unlink()
        with pytest.raises(tfstream.ExpiredError):
            numbers_of(strict)
        assert numbers_of(lenient) == list(range(oldest.count, 100))
        assert lenient[0].metadata.num_rows is None

        holed = archive_of(folder / "c", f"file://{folder}/archive", 10, 20, 30)
        assert sum(task.metadata.num_rows for task in tasks_of(monkeypatch, holed, "s")) == 30
        (folder / "archive" / "s" / f"{10:020d}.tfrecord").unlink()
        assert tasks_of(monkeypatch, holed, "s")[0].metadata.num_rows is None
        assert numbers_of(tasks_of(monkeypatch, holed, "s", on_gap="skip")) == [*range(10), *range(20, 30)]

        data = bytearray(second.path.read_bytes())
        data[30] ^= 1
        second.path.chmod(0o644)
        second.path.write_bytes(data)
        with pytest.raises(tfstream.CorruptionError, match=f"offset {second.first} "):
            numbers_of(lenient)

        shutil.rmtree(folder / "a")
        fill(folder / "a", range(100))
        with pytest.raises(tfstream.StorageError, match="not the one that the driver saw"):
            numbers_of(strict)


def compressed_fields_count_at_their_full_size(folder):
    with Producer(folder, "s", schema={"mask": Field("uint8", 1 << 20, encoding="zlib")}) as producer:
        producer.send_batch({"t": np.arange(30), "mask": np.zeros((30, 1 << 20), np.uint8)})
    with pytest.MonkeyPatch.context() as monkeypatch:
        (whole,), (narrow,) = (tasks_of(monkeypatch, folder, "s", fields=fields) for fields in (None, "t"))
    assert whole.metadata.size_bytes > 30 << 20 > 100 * narrow.metadata.size_bytes
    assert max(table.nbytes for table in whole()) < 5 << 20
    assert numbers_of([whole]) == list(range(30))


def compressed_values_of_varying_shape_come_in_small_tables(folder):
    with Producer(folder, "s", schema={"mask": Field("uint8", (None,), encoding="zlib")}) as producer:
        producer.send_batch({"t": np.arange(30), "mask": np.zeros((30, 1 << 20), np.uint8)})
    with pytest.MonkeyPatch.context() as monkeypatch:
        (task,) = tasks_of(monkeypatch, folder, "s")
    assert max(table.nbytes for table in task()) < 9 << 20
    assert numbers_of([task]) == list(range(30))


def fields_may_name_what_only_a_later_source_has(folder):
    fill(folder / "old", [0])
    fill(folder / "new", [1], schema={"gain": Field("int64", default=7)})
    with pytest.MonkeyPatch.context() as monkeypatch:
        tasks = tasks_of(monkeypatch, [folder / "old", folder / "new"], "s", fields=["gain"])
    assert [table.to_pydict() for task in tasks for table in task()] == [{"gain": [7]}] * 2


def columns_of(tasks):
    """As `windows.expected`."""
    found = {}
    for task in tasks:
        for table in task():
            assert table.schema == task.schema
            for key in table.column_names:
                tensors = isinstance(table[key].type, pa.BaseExtensionType)
                values = BlockAccessor.for_block(table).to_numpy(key) if tensors else table[key].to_pylist()
                found.setdefault(key, []).extend(windows.plain(values))
    return found


def conditions_and_windows_are_a_readers_however_the_tasks_are_cut(folder):
    root = windows.write(folder / "whole")
    with pytest.MonkeyPatch.context() as monkeypatch:
        wanted = [windows.expected(root, **query) for query in windows.QUERIES]
        plans = [[tasks_of(monkeypatch, root, "s", parallelism=n, **q) for n in (1, 3, 99)] for q in windows.QUERIES]
        windows.annotate_the_rest(root)
        for plan, columns in zip(plans, wanted, strict=True):
            assert [columns_of(tasks) for tasks in plan] == [columns] * 3 and len(plan[2]) > 1
        assert sum(task.metadata.num_rows for task in plans[0][1]) == len(wanted[0]["t"])
        assert plans[1][1][0].metadata.num_rows is None
        assert numbers_of(tasks_of(monkeypatch, root, "s", where="t < 0")) == []
        assert numbers_of(tasks_of(monkeypatch, root, "s", where="episode.good", annotations_at=0)) == []

        lose(root, "s", [11, 12])
        for query in windows.QUERIES:
            with pytest.raises(tfstream.ExpiredError):
                read(root, "s", **query)
            tasks = tasks_of(monkeypatch, root, "s", parallelism=4, on_gap="skip", **query)
            assert columns_of(tasks) == windows.expected(root, on_gap="skip", **query)

        fill(folder / "old", range(100), shard_bytes=2000)
        fill(folder / "new", [100], schema={"gain": Field("int64", default=7)})
        both = [folder / "old", folder / "new"]
        strict, lenient = (
            tasks_of(monkeypatch, both, "s", where="gain == 7 and t % 2 == 0", fields=["t", "gain"], on_gap=choice)
            for choice in ("raise", "skip")
        )
        assert columns_of(strict) == {"t": list(range(0, 101, 2)), "gain": [7] * 51}
        first = tfstream.open(folder / "old", "s").shards()[1].first
        expire(folder / "old", first)
        with pytest.raises(tfstream.ExpiredError):
            numbers_of(strict)
        assert numbers_of(lenient) == [t for t in range(first, 101) if t % 2 == 0]


def video_is_whole_in_tasks_that_start_in_mid_chain(folder):
    filmed = Filmed(folder)

    def found(**options):
        tasks = tasks_of(monkeypatch, folder, "s", parallelism=7, **options)
        offsets = filmed.offsets(filter(None, (columns_of([task]) for task in tasks)))
        assert options or sum(task.metadata.num_rows for task in tasks) == len(offsets)
        return offsets

    with pytest.MonkeyPatch.context() as monkeypatch:
        assert found() == ALL and found(where="t % 5 == 4") == ALL[4::5]
        filmed.trim()
        assert found() == filmed.decodable()
        assert found(window=2) == filmed.offsets(tfstream.Reader(folder, "s", window=2, follow=False))
        assert numbers_of(tasks_of(monkeypatch, folder, "s", fields="t")) == filmed.stored()
        filmed.damage()
        with pytest.raises(tfstream.ExpiredError):
            found()
        assert found(on_gap="skip") == filmed.decodable()


def wrong_arguments_fail_in_the_driver(folder):
    fill(folder, [1])
    with pytest.raises(tfstream.StorageError, match="Its streams are s"):
        read(folder, "other")
    with pytest.raises(tfstream.StorageError, match=r"there is no stream s at .*typo"):
        read([folder, folder / "typo"], "s")
    with pytest.raises(tfstream.SchemaError, match="leg: no such field"):
        read(folder, "s", fields=["leg"])
    with pytest.raises(tfstream.SchemaError, match="Did you mean name"):
        read(folder, "s", where="nam == 'x'")
    with pytest.raises(tfstream.SchemaError, match="no episodes"):
        read(folder, "s", window=2)
    with pytest.raises(ValueError, match="very same stream"):
        read([folder, f"local://{folder}"], "s")
    with pytest.raises(ValueError, match="a source is"):
        read([], "s")
    with pytest.raises(tfstream.Timeout):
        read([folder, f"tcp://127.0.0.1:{free_port()}"], "s", timeout=0.2)
    with pytest.raises(tfstream.RefusedError, match="cannot write to"):
        write(None, "s3://bucket/prefix", "s")


# On the cluster.


def both_nodes_read_roots_and_daemons(folder):
    fill(folder / "root", range(300), shard_bytes=5000)
    with remote_daemon(folder / "daemon") as daemon:
        fill(daemon.ingest, range(300, 500))
        for node in ("head", "other"):
            dataset = read([folder / "root", daemon.reader], "s", override_num_blocks=4, resources={node: 1})
            rows = columns(dataset)
            assert rows["t"].tolist() == list(range(500))
            np.testing.assert_array_equal(rows["arm/q"], np.float32(rows["t"][:, None, None] + np.eye(2)), strict=True)
            assert rows["name"].tolist() == list(map(str, range(500)))
        dataset = read([folder / "root", daemon.reader], "s")
    shutil.rmtree(folder / "root")
    assert dataset.count() == 500
    assert dataset.schema().names == ["t", "arm/q", "name"]


def unwanted_columns_are_never_decoded(folder):
    """Each image here would fail to decode: it is stored as bytes, then passed off as a PNG file."""
    with Producer(folder, "s") as producer:
        producer.send_batch({"image": [b"no image"] * 3, "t": [0, 1, 2], "u": [3, 4, 5]})
    plan = ray.data.read_datasource

    def with_png(source, **options):
        fields = {**source._schema.nested(), "image": Field("uint8", (1, 1, 3), encoding="png")}
        source._schema = Schema.of(fields)
        return plan(source, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ray.data, "read_datasource", with_png)
        dataset = read(f"local://{folder}", "s")
    rows = columns(dataset.select_columns(["u", "t"]))
    assert [(key, column.tolist()) for key, column in rows.items()] == [("u", [3, 4, 5]), ("t", [0, 1, 2])]
    with pytest.raises(Exception, match="image"):
        dataset.materialize()


def windows_are_selected_and_projected_on_the_cluster(folder):
    query = windows.QUERIES[3]
    wanted = windows.expected(windows.write(folder), **query)
    dataset = read(folder, "s", override_num_blocks=2, **query).select_columns(["window_mask/t", "t"])
    rows = [(row["t"].tolist(), row["window_mask/t"].tolist()) for row in dataset.take_all()]
    assert sorted(rows) == sorted(zip(wanted["t"], wanted["window_mask/t"], strict=True))


def a_stream_is_copied_to_a_root(folder):
    schema = {"t": Field("int64"), "arm": (Field("float64", (None, 2)), Field("bool", 2)), "blob": Field(bytes)}
    with Producer(folder / "a", "s", schema=schema) as producer:
        for sample in zoo.samples(schema, 9):
            producer.send(sample)
    assert write(read(folder / "a", "s", override_num_blocks=3), folder / "b", "s", schema=schema) == 9
    original, copied = (tfstream.open(folder / name, "s").read() for name in "ab")
    for one, other in zip(np.argsort(original["t"]), np.argsort(copied["t"]), strict=True):
        zoo.assert_same(zoo.row(copied, other), zoo.row(original, one))


def video_is_copied_as_video(folder):
    Filmed(folder / "a")
    assert write(read(folder / "a", "s", override_num_blocks=3), folder / "b", "s", schema=filming.schema()) == len(ALL)
    copied = tfstream.open(folder / "b", "s").read()
    assert sorted(copied["t"]) == ALL
    filming.assert_right(copied)


def a_schema_of_megabytes_is_read(folder):
    """Ray warns of so large a task, by the name of its function."""
    with Producer(folder, "s", schema={"t": Field("int64", labels=[f"{n:060}" for n in range(21_000)])}) as producer:
        producer.send({"t": 7})
    assert read(folder, "s").take_all() == [{"t": 7}]


def a_read_task_that_is_killed_halfway_gives_each_row_once(folder):
    """A daemon's replies shrink as it gets more readers, so the second attempt receives other pieces."""
    marker, count = folder / "killed", 3000
    with remote_daemon(folder / "daemon") as daemon, pytest.MonkeyPatch.context() as monkeypatch:
        with Producer(daemon.ingest, "s") as producer:
            producer.send_batch({"t": np.arange(count), "x": np.zeros((count, 10_000), np.uint8)})
        address = daemon.reader

        def die_once(batch):
            if batch["t"][0] > count // 2 and not marker.exists():
                crowd = [tfstream.open(address, "s") for _ in range(20)]
                marker.write_text(str(sum(map(len, crowd))))
                os.kill(os.getpid(), signal.SIGKILL)
            return batch

        monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 6 << 20)
        dataset = read(address, "s", override_num_blocks=1).map_batches(die_once, batch_size=None)
        found = columns(dataset)["t"].tolist()
    assert marker.exists()
    assert found == list(range(count)), f"{len(found)} rows, of which {len(set(found))} differ"


def a_write_task_that_is_killed_halfway_stores_each_row_once(folder):
    marker, count = folder / "killed", 4000

    class Dying(adapter._Sink):
        """Its first attempt dies as soon as one batch is on disk."""

        def write(self, blocks, ctx):
            send = adapter.NamedProducer.send_batch

            def send_and_die(producer, batch):
                send(producer, {key: column[:-1] for key, column in batch.items()})
                producer.flush()
                marker.write_text(str(producer.stats.confirmed))
                os.kill(os.getpid(), signal.SIGKILL)

            if not marker.exists():
                adapter.NamedProducer.send_batch = send_and_die
            return super().write(blocks, ctx)

    def noise(batch):
        return {"t": batch["id"], "noise": np.random.default_rng().random((len(batch["id"]), 3))}

    with remote_daemon(folder / "daemon") as daemon, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(adapter, "_Sink", Dying)
        dataset = ray.data.range(count, override_num_blocks=4).map_batches(noise, batch_size=None)
        assert write(dataset, daemon.ingest, "s") == count
        assert 0 < int(marker.read_text()) < count
        assert sorted(tfstream.open(daemon.reader, "s").read()["t"]) == list(range(count))


def the_example_finds_the_pendulums_law(folder):
    with remote_daemon(folder / "a") as a, remote_daemon(folder / "b") as b, redirect_stdout(StringIO()) as output:
        sys.argv[1:] = ["--runs=1", "--daemon", a.ingest, a.reader, "--daemon", b.ingest, b.reader]
        runpy.run_path(str(REPOSITORY / "examples" / "ray_simulators.py"), run_name="__main__")
    assert f"{2 * 8 * 201} samples at 2 daemons" in output.getvalue()
    assert "15.00 sin(angle) + 3.00 torque" in output.getvalue()


def the_manual_runs(folder):
    with Daemon(folder) as daemon:
        code = "".join(blocks_of("docs/ray.md"))
        code = code.replace("tcp://127.0.0.1:7450", daemon.ingest).replace("tcp://127.0.0.1:7451", daemon.reader)
        exec(code, {})
        assert len(tfstream.open(daemon.reader, "squares")) == 1000


def an_archive_is_a_source(folder):
    with ObjectStore(folder / "store", STORE_PORT) as store:
        url = store.url()
        with Daemon(folder / "daemon", archive={"url": url}, shard={"max_age": "1s"}) as daemon:
            fill(daemon.ingest, range(200))
            wait_until(lambda: tfstream.streams(url) and len(tfstream.open(url, "s")) == 200, 120)
        assert columns(read(url, "s", override_num_blocks=3))["t"].tolist() == list(range(200))
