"""The real drivers for Azure, Google and WebHDFS, against mock servers. Each test is a scenario in a namespace."""

import asyncio
import gc
import itertools
import os
import signal
import threading

import pytest

import tfstream
from tests.isolated import Namespace
from tests.objects.mocks import SIGNATURE, Azure, Google, Hadoop
from tests.store.archive.streams import archive_of, finish, finished_in, read, send, upload
from tests.support import Daemon
from tfstream.objects.bucket import Bucket

STORES = [Azure, Google, Hadoop]
SHARD = f"top/s/{0:020d}.tfrecord"


@pytest.fixture(scope="module")
def namespace():
    with Namespace() as shared:
        yield shared


@pytest.fixture
def run(namespace, tmp_path):
    return lambda scenario, *arguments: namespace.run(scenario, tmp_path, *arguments)


def started(kind):
    """The drivers pause for up to 90 s between their own attempts. Here they make them at once."""
    sleep = asyncio.sleep
    asyncio.sleep = lambda seconds, *arguments: sleep(0, *arguments)
    return kind()


def failed_uploads(folder, kind):
    store, root = started(kind), folder / "root"
    send(root, 0, 280, width=1 << 16)  # 70 MiB, which every driver sends in pieces
    whole = (root / SHARD.removeprefix("top/")).read_bytes()

    def spoil(fate):
        """Has `fate()` answer each request that carries a piece of the shard, once the first has arrived."""
        pieces = itertools.count()
        store.meddle = lambda request: fate() if len(request.body) > 1 << 20 and next(pieces) else None

    refusals = iter([400])
    spoil(lambda: next(refusals, None))
    with pytest.raises(tfstream.StorageError):
        upload(root, store.url)
    gc.collect()
    derived = [SHARD.replace("tfrecord", suffix) for suffix in ("columns.index", "tfindex")]
    assert sorted(store.objects) == [*derived, "top/s/identity"]

    interrupts, seen = iter([signal.SIGINT]), threading.Event()

    def interrupt():
        for number in interrupts:
            os.kill(os.getpid(), number)
            seen.wait(2)
            return 400
        return None

    spoil(interrupt)
    with pytest.raises(KeyboardInterrupt):
        upload(root, store.url)
    seen.set()
    gc.collect()
    assert SHARD not in store.objects

    store.meddle = lambda request: None
    upload(root, store.url)
    assert store.objects[SHARD] == whole and len(store.objects) == 5


@pytest.mark.parametrize("kind", STORES)
def test_a_failed_or_interrupted_upload_leaves_no_object(run, kind):
    run(failed_uploads, kind)


def outages(folder, kind):
    store = started(kind)
    url = archive_of(folder / "root", store.url, 20, 40)
    for fate in (503, 502, 500, 429, "cut"):
        stream = tfstream.open(url, "s")
        fates = iter([fate] * {Azure: 5, Google: 7, Hadoop: 2}[kind])  # one more than the driver's own attempts
        store.meddle = lambda request, fates=fates: next(fates, None)
        assert read(url, timeout=600) == list(range(40))
        assert next(fates, None) is None

    store.meddle = lambda request: 503
    with pytest.raises(tfstream.Timeout, match="503") as failure:
        read(url, timeout=0.1)
    assert SIGNATURE not in str(failure.value)
    store.meddle = lambda request: 403
    with pytest.raises(tfstream.StorageError, match=r"Told to refuse.*Check the credentials") as failure:
        stream.read()
    assert SIGNATURE not in str(failure.value)


@pytest.mark.parametrize("kind", STORES)
def test_an_outage_is_waited_out_and_a_refusal_shows_its_cause(run, kind):
    run(outages, kind)


def changes(folder, kind):
    store = started(kind)
    url = archive_of(folder / "root", store.url, 20, 40, 60)
    stream = tfstream.open(url, "s")
    stream.read()
    del store.objects[f"top/s/{20:020d}.tfrecord"]
    with pytest.raises(tfstream.ExpiredError) as gone:
        stream.take([20])
    assert (gone.value.start, gone.value.stop) == (20, 40)

    objects = Bucket(url)
    for new in (b"0123456789 and more", b"0", *[b"9876543210"] * (kind is not Hadoop)):
        store.objects["top/a::b"] = b"0123456789"
        (entry,) = objects.list(url).entries
        assert objects.read(entry, 2, 3) == b"234"
        store.objects["top/a::b"] = new
        with pytest.raises(FileNotFoundError):
            objects.read(entry, 2, 3)

    if kind is Hadoop:
        with pytest.raises(tfstream.StorageError, match="does not rename"):
            objects.replace(entry.url, b"new")
    else:
        objects.replace(entry.url, b"new")
        assert store.objects["top/a::b"] == b"new"


@pytest.mark.parametrize("kind", STORES)
def test_a_deleted_or_replaced_object_is_noticed(run, kind):
    run(changes, kind)


def account_in_the_url(folder):
    import adlfs

    started(Azure)
    url = archive_of(folder / "root", "abfs://box@somebody.dfs.core.windows.net/top", 20)
    assert read(url) == list(range(20))
    assert adlfs.AzureBlobFileSystem.current().account_name == "somebody"


def test_the_account_in_a_url_reaches_the_driver(run):
    run(account_in_the_url)


def daemon_on_google(folder):
    store = Google()
    env = os.environ | {"FSSPEC_GS_TOKEN": "anon"}
    with Daemon(folder / "daemon", env=env, archive={"url": store.url}, shard={"max_bytes": "4KiB"}) as daemon:
        send(daemon.ingest, 0, 100)
        finish(daemon)
        finished_in(store.url)
    assert read(store.url) == list(range(100))


def test_a_daemon_archives_through_a_driver(run):
    run(daemon_on_google)


def moves(folder):
    objects = Bucket(url := started(Hadoop).url)
    for content in (b"first", b"second"):
        objects.replace(f"{url}/a", content)
        objects.move(objects.head(f"{url}/a"), f"{url}/aside/a")
        assert objects.head(f"{url}/a") is None and objects.read(objects.head(f"{url}/aside/a")) == content


def test_an_object_is_moved_onto_another(run):
    run(moves)


def leftovers(folder):
    store = started(Hadoop)
    send(folder / "root", 0, 20)
    store.meddle = lambda request: 403 if request.query["op"] in ("RENAME", "DELETE") else None
    with pytest.raises(tfstream.StorageError):
        upload(folder / "root", store.url)
    assert len(store.objects) == 1 and not Bucket(store.url).list(f"{store.url}/s").entries
    store.meddle = lambda request: None
    upload(folder / "root", store.url)
    assert len(store.objects) == 4


def test_what_an_interrupted_upload_left_is_hidden_and_then_deleted(run):
    run(leftovers)


def test_writing_keeps_nothing_in_memory(tmp_path):
    from fsspec.implementations.memory import MemoryFile

    def files():
        gc.collect()
        return sum(type(thing) is MemoryFile for thing in gc.get_objects())

    objects = Bucket(url := f"memory://{tmp_path.name}")
    objects.replace(f"{url}/a", b"position")
    before = files()
    for _ in range(20):
        objects.replace(f"{url}/a", b"position")
    assert files() == before
