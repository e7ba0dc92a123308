"""Against a real S3 server. Each test is a scenario that runs in a process of its own, inside one namespace."""

import datetime
import http.server
import itertools
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml

import tfstream
from tests.isolated import ACCESS_KEY, SECRET_KEY, Namespace, run_isolated
from tests.objectstore import BUCKET, READER_KEY, ObjectStore, Relay, fresh_url, s3_client
from tests.programs import need
from tests.store.archive.streams import archive_of, checked, finish, finished_in, read, samples, send, upload
from tests.support import Daemon, blocks_of, free_port, tfstream_command, wait_until
from tfstream.objects import s3_backend
from tfstream.objects.backend import Access
from tfstream.objects.bucket import Bucket, Bytes
from tfstream.objects.s3_backend import S3Backend

WIDE = 4096  # floats, so that 1,000 samples make 16 MB: an upload in parts


def start_store(store):
    store.start()


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    need("seaweedfs", "weed")
    store = ObjectStore(tmp_path_factory.mktemp("store"))
    with Namespace(AWS_ENDPOINT_URL=store.endpoint) as shared:
        shared.run(start_store, store)
        yield shared
    store.tidy()


@pytest.fixture
def run(namespace, tmp_path):
    namespace.env.update(TFSTREAM_CACHE_DIR=str(tmp_path / "cache"), TFSTREAM_CACHE_GIB="1")
    return lambda scenario: namespace.run(scenario, tmp_path)


def kills_in_mid_upload(folder, store):
    url = store.start().url()
    victims, killed = [], threading.Semaphore(0)

    def meddle(request):
        if "partNumber=2" in request.path and victims:
            victims.pop().kill()
            killed.release()
            return 500
        return None

    Relay(meddle)
    settings = {"shard": {"max_bytes": "10MB"}, "retention": {"max_bytes": "20MB"}, "archive": {"url": url}}
    daemon = Daemon(folder / "daemon", env=dict(os.environ), log={"level": "debug"}, **settings).start()
    with tfstream.Producer(daemon.ingest, "s", timeout=200) as producer:
        victims.append(daemon)
        producer.send_batch(samples(range(700), WIDE))
        assert killed.acquire(timeout=120)
        assert tfstream.streams(url) == []
        daemon.start()
        wait_until(lambda: tfstream.streams(url), 120)

        victims.append(store)
        producer.send_batch(samples(range(700, 1400), WIDE))
        assert killed.acquire(timeout=120)
        producer.send_batch(samples(range(1400, 3000), WIDE))
    wait_until(lambda: daemon.metric("tfstream_archive_errors_total"), 120)
    wait_until(lambda: daemon.metric("tfstream_archive_backlog_shards") == 3)
    assert daemon.metric("tfstream_stored_bytes") > 30e6
    assert read(daemon.reader, start=2990) == list(range(2990, 3000))
    wait_until(lambda: daemon.metric("tfstream_first_offset"))
    with pytest.raises(tfstream.Timeout):
        read(daemon.reader, timeout=1)

    store.start()
    assert read(daemon.reader) == list(range(3000))
    finish(daemon)
    finished_in(url)
    assert read(url, follow=True) == list(range(3000))
    assert tfstream_command("verify", url).stdout == f"{url}/s: ok, 3000 records\n"
    assert not s3_client().list_multipart_uploads(Bucket=BUCKET).get("Uploads")
    assert SECRET_KEY not in daemon.log() and ACCESS_KEY not in daemon.log()


def test_the_daemon_and_the_store_are_killed_in_mid_upload(tmp_path):
    need("seaweedfs", "weed")
    store = ObjectStore(tmp_path / "store")
    run_isolated(kills_in_mid_upload, tmp_path, store)
    store.tidy()


def bad_network(folder):
    """The first try of every request fails, each time in another way."""
    tried, fates, met = set(), itertools.cycle([503, "cut", "mute", "flip", 429]), set()

    def meddle(request):
        key = request.command, request.path.partition("uploadId")[0], request.headers.get("Range")
        if key in tried:
            return None
        tried.add(key)
        fate = "flip" if "partNumber=1" in request.path else next(fates)
        met.add(fate)
        if fate == "flip" and request.command == "PUT":
            request.body = bytes([request.body[0] ^ 1]) + request.body[1:]
        return None if fate == "flip" else fate

    Relay(meddle)
    url = archive_of(folder / "root", fresh_url(), 600, 610, 620, 630, width=WIDE)
    assert read(url) == list(range(630))
    assert sorted(read(url, shuffle=0)) == list(range(630))
    assert tfstream.tfrecord.load(f"{url}/s/*.tfrecord")["t"].tolist() == list(range(630))
    assert len(met) == 5


def test_failed_cut_unanswered_and_altered_requests_are_repeated(run):
    run(bad_network)


def error(status, code, more=""):
    return status, f"<Error><Code>{code}</Code><Message>As Amazon would say</Message>{more}</Error>"


def amazons_answers(folder):
    """What the S3 reference allows, and SeaweedFS never does."""
    empty = "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>on</NextContinuationToken>"
    script = {
        ("PUT", "/small"): [error(409, "ConditionalRequestConflict"), error(400, "RequestTimeout"), "mute"],
        ("POST", "uploadId"): [error(200, "InternalError"), error(409, "ConditionalRequestConflict"), "mute"],
        ("GET", "list-type"): [error(503, "SlowDown"), (200, empty), (200, f"{empty}</ListBucketResult>")],
    }

    def meddle(request):
        if "/eu-west-1/" not in request.headers["Authorization"]:
            return error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>")
        if "continuation-token=on" in request.path:
            return 200, "<ListBucketResult><CommonPrefixes><Prefix>next/</Prefix></CommonPrefixes></ListBucketResult>"
        for (command, part), fates in script.items():
            if fates and command == request.command and part in request.path:
                return fates.pop(0)
        return None

    Relay(meddle)
    objects = Bucket(url := fresh_url(), timeout=60, patience=60)
    assert objects.list(f"s3://{BUCKET}", whole=False).folders == ["next"]
    for name, content in (("small", Bytes(b"a")), ("large", Bytes(os.urandom(9 << 20)))):
        objects.create(f"{url}/{name}", content)
        assert objects.holds(objects.head(f"{url}/{name}"), content)
    assert not any(script.values())


def test_redirects_conflicts_empty_pages_and_errors_inside_a_200(run):
    run(amazons_answers)


def renewed_credentials(folder):
    def renew(key):
        (folder / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET_KEY}\n")

    refused = {}
    Relay(lambda request: refused.get(request.headers["Authorization"].partition("=")[2].partition("/")[0]))
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ["AWS_SHARED_CREDENTIALS_FILE"] = str(folder / "keys")
    renew(ACCESS_KEY)
    objects = Bucket(url := fresh_url(), timeout=10)
    objects.replace(f"{url}/a", b"a")

    for old, new, call in ((ACCESS_KEY, READER_KEY, objects.list), (READER_KEY, ACCESS_KEY, objects.head)):
        refused = {old: error(400, "ExpiredToken")}
        renew(new)
        assert call(f"{url}/a") is not None

    refused = {ACCESS_KEY: error(403, "InvalidAccessKeyId")}
    renew(READER_KEY)
    with pytest.raises(tfstream.StorageError, match="InvalidAccessKeyId"):
        objects.list(url)
    assert objects.list(url).entries

    refused = {READER_KEY: error(400, "InvalidRequest")}
    with pytest.raises(tfstream.StorageError, match="InvalidRequest: As Amazon would say"):
        objects.head(f"{url}/a")


def test_credentials_are_read_again_once_the_store_refuses_them(run):
    run(renewed_credentials)


class Role(http.server.ThreadingHTTPServer):
    """Hands out a role's keys, as the metadata server of a machine or of a container does. `failures` come first."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RoleRequest)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.failures = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class RoleRequest(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=6)
        keys = {"AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY, "Token": "", "Expiration": expiry.isoformat()}
        body = "name" if self.path.endswith(("/", "token")) else json.dumps({"Code": "Success", **keys})
        failing = self.server.failures > 0
        self.server.failures -= failing
        self.send_response_only(503 if failing else 200)
        self.end_headers()
        self.wfile.write(b"" if failing else body.encode())

    do_PUT = do_GET


def unavailable_role(folder, kind):
    refusals = []
    Relay(lambda request: refusals.pop() if refusals else None)
    url, role = archive_of(folder / "root", fresh_url(), 20), Role()
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    if kind == "machine":
        os.environ.update(AWS_EC2_METADATA_SERVICE_ENDPOINT=role.endpoint, AWS_EC2_METADATA_DISABLED="false")
    else:
        keys = json.dumps({"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY})
        (folder / "keys.py").write_text(f"import urllib.request as r\nr.urlopen('{role.endpoint}/')\nprint('{keys}')")
        (folder / "config").write_text(f"[default]\ncredential_process = {sys.executable} {folder}/keys.py\n")
        os.environ["AWS_CONFIG_FILE"] = str(folder / "config")

    role.failures = 4
    reader = tfstream.Reader(url, "s", batch_size=20, follow=False, timeout=600)
    stream = tfstream.open(url, "s")
    assert checked(reader) == list(range(20)) and not role.failures

    role.failures = 4
    refusals.append(error(400, "ExpiredToken"))
    assert checked([stream.read()]) == list(range(20)) and not role.failures

    role.failures = 1000
    refusals.append(error(400, "ExpiredToken"))
    with pytest.raises(tfstream.Timeout, match="credentials"):
        Bucket(url, timeout=1).list(url)


@pytest.mark.parametrize("kind", ["machine", "process"])
def test_a_role_that_is_unavailable_for_a_while_is_waited_for(namespace, tmp_path, kind):
    namespace.run(unavailable_role, tmp_path, kind)


def no_conditions(folder):
    relay = Relay(lambda request: error(501, "NotImplemented") if "If-None-Match" in request.headers else None)
    for size in (10, 9 << 20):
        objects = Bucket(url := fresh_url())
        objects.create(f"{url}/a", content := Bytes(os.urandom(size)))
        for backend in (S3Backend(Access(), 30), objects._backend):
            with pytest.raises(FileExistsError):
                backend.write(f"{url}/a", Bytes(bytes(size)), replace=False)
        assert objects.holds(objects.head(f"{url}/a"), content)
    assert relay.count("PUT", "partNumber=1") == 3  # no upload was begun again
    assert read(archive_of(folder / "root", fresh_url(), 20, 40)) == list(range(40))


def test_a_store_that_does_not_implement_conditions_takes_uploads(run):
    run(no_conditions)


def failed_parts(folder):
    def unfinished():
        uploads = direct.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
        return [upload for upload in uploads if url.rpartition("/")[2] in upload["Key"]]

    def refuse(request):
        return error(403, "AccessDenied") if "partNumber=2" in request.path else None

    def fail_twice(request):
        return outage.pop() if outage and "uploadId" in request.path and request.command != "PUT" else None

    def interrupt(request):
        if "partNumber=2" in request.path:
            os.kill(os.getpid(), signal.SIGINT)

    direct, relay = s3_client(), Relay()
    objects, content = Bucket(url := fresh_url(), timeout=60), Bytes(bytes(9 << 20))
    for meddle, raised in ((refuse, tfstream.StorageError), (interrupt, KeyboardInterrupt)):
        relay.meddle = meddle
        with pytest.raises(raised):
            objects.create(f"{url}/a", content)
        assert not unfinished() and objects.head(f"{url}/a") is None

    # The store is down for the last request of the first attempt, and for the abort that follows.
    outage = [503, 503]
    relay.meddle = fail_twice
    objects.create(f"{url}/a", content)
    assert not outage and not unfinished()


def test_the_parts_of_a_failed_upload_are_freed(run):
    run(failed_parts)


def test_a_plain_endpoint_in_the_file_of_settings_is_refused_too(tmp_path):
    run_isolated(plain_endpoint, tmp_path)


def plain_endpoint(folder):
    (folder / "config").write_text("[default]\nendpoint_url = http://0.0.0.0:9\n")  # not loopback
    os.environ["AWS_CONFIG_FILE"] = str(folder / "config")
    del os.environ["AWS_ENDPOINT_URL"]
    daemon = Daemon(folder / "daemon", archive={"url": "s3://bucket/x"}).start(wait=False)
    wait_until(lambda: daemon.process.poll() or "is ready" in daemon.log())
    assert "archive.allow_http" in daemon.log()


def conditions(folder):
    backend, objects = S3Backend(Access(), 30), Bucket(url := fresh_url())
    for size in (10, 9 << 20):
        backend.write(f"{url}/{size}", Bytes(b"a" * size), replace=False)
        with pytest.raises(FileExistsError):
            backend.write(f"{url}/{size}", Bytes(b"b" * size), replace=False)
        entry = objects.head(f"{url}/{size}")
        assert objects.read(entry, size - 3, 100) == b"aaa"
    objects.replace(entry.url, b"c" * entry.size)
    with pytest.raises(FileNotFoundError):
        objects.read(entry)

    url = archive_of(folder / "root", fresh_url(), 20, 40)
    reader = tfstream.Reader(url, "s", batch_size=25, name="trainer")
    position = next(reader).position
    reader.commit(position)
    assert read(url, start="committed", name="trainer") == list(range(25, 40))

    os.environ["AWS_ACCESS_KEY_ID"] = READER_KEY
    assert read(url) == list(range(40))
    with pytest.raises(tfstream.StorageError, match=r"cannot write .*readers/trainer: AccessDenied"):
        tfstream.Reader(url, "s", name="trainer").commit(position)
    os.environ.update(AWS_ACCESS_KEY_ID=ACCESS_KEY)
    with pytest.raises(tfstream.StorageError, match="bucket's name"):
        tfstream.open("s3://no-such-bucket/x", "s")
    with pytest.raises(tfstream.StorageError, match="Its streams are s"):
        tfstream.open(url, "typo")
    for key, secret in ((ACCESS_KEY, "hunter2"), ("hunter2", "hunter2"), ("hunter2\nx", "hunter2")):
        os.environ.update(AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)
        with pytest.raises(tfstream.StorageError) as refusal:
            tfstream.open(url, "s")
        assert "hunter2" not in str(refusal.value)
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    with pytest.raises(tfstream.StorageError, match="there are no credentials"):
        tfstream.open(url, "s")

    # The daemon's own settings go before the variables.
    archive = {"url": f"{url}/two", "endpoint": os.environ.pop("AWS_ENDPOINT_URL"), "access_key_id": ACCESS_KEY}
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_port()}"
    with Daemon(folder / "daemon", archive={**archive, "secret_access_key": "hunter2"}) as daemon:
        send(daemon.ingest, 0, 10)
        wait_until(lambda: "Check the credentials" in daemon.log())
        daemon.stop()
        assert "hunter2" not in daemon.log() and "1 sealed shards are not archived" in daemon.log()
        daemon.settings["archive"]["secret_access_key"] = SECRET_KEY
        daemon.start()
        direct = Bucket(url, Access(archive["endpoint"], None, ACCESS_KEY, SECRET_KEY))
        wait_until(lambda: direct.head(f"{url}/two/s/{0:020d}.journal"))
        daemon.stop()
        daemon.settings["archive"]["endpoint"] = direct.endpoint.replace("127.0.0.1", "0.0.0.0")  # not loopback
        assert daemon.start(wait=False).process.wait(120) and "archive.allow_http" in daemon.log()


def test_conditions_rights_and_credentials(run):
    run(conditions)


def long_listing(folder):
    count, url = 350, f"{fresh_url()}/a b+c%20é"
    with Daemon(folder / "daemon", shard={"max_bytes": "100"}) as daemon:
        send(daemon.ingest, 0, count)
        wait_until(lambda: daemon.metric("tfstream_shards_sealed_total") == count, 200)
    client, prefix = s3_client(), url.removeprefix(f"s3://{BUCKET}/")

    def put(path):
        client.put_object(Bucket=BUCKET, Key=f"{prefix}/s/{path.name}", Body=path.read_bytes())

    with ThreadPoolExecutor(4) as threads:
        assert len(list(threads.map(put, (daemon.root / "s").glob("0*")))) > 1000
    relay = Relay()
    stream = tfstream.open(url, "s")
    assert relay.count("GET", "continuation-token") == 1
    relay.requests.clear()
    assert stream.end == count
    assert len(relay.requests) == 1
    assert checked([stream.read(count - 40)]) == list(range(count - 40, count))
    assert len(tfstream.tfrecord.discovery.paths.files_of(f"{url}/*/*.tfrecord")) == count


def test_a_listing_of_more_than_a_thousand_objects(run):
    run(long_listing)


def loaders(folder):
    from torch.utils.data import DataLoader

    from tfstream.adapters.torch import ReplayDataset, StreamDataset

    url = archive_of(folder / "root", fresh_url(), 9000, 20_000, width=128)
    shards = tfstream.open(url, "s").shards()
    stored, chunks = sum(shard.size for shard in shards), sum(-(-shard.size // (4 << 20)) for shard in shards)
    relay = Relay()
    assert read(url) == list(range(20_000))  # which also has the parent use the store before it forks
    assert relay.count("GET", ".tfrecord") < 8 and relay.sent < 1.1 * stored

    relay.requests.clear()
    for shuffle in (7, None):
        dataset = StreamDataset(url, "s", batch_size=500, shuffle=shuffle, follow=False)
        loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
        assert sorted(np.concatenate([batch["t"] for batch in loader]).tolist()) == list(range(20_000))
    windows = next(iter(DataLoader(ReplayDataset(url, "s", batch_size=64, window=3), batch_size=None)))
    assert (np.diff(windows["t"]) == 1).all()
    assert relay.count("GET", ".tfrecord") == chunks  # once for the whole host

    reader = tfstream.Reader(url, "s", batch_size=5000, follow=False)
    next(reader)
    if not (child := os.fork()):
        os._exit(checked(reader) != list(range(5000, 20_000)))
    assert checked(reader) == list(range(5000, 20_000)) and os.waitpid(child, 0)[1] == 0


def test_forked_workers_share_one_download(run):
    run(loaders)


def files_and_commands(folder):
    url, client = fresh_url(), s3_client()
    tfstream.tfrecord.write(folder / "a.tfrecord", samples(range(3000), 300))
    tfstream.tfrecord.write(folder / "b.tfrecord.gz", samples(range(3000, 3100), 300), compression="gzip")
    for path in folder.glob("[ab].*"):
        client.put_object(Bucket=BUCKET, Key=f"{url.rpartition('/')[2]}/deep/set/{path.name}", Body=path.read_bytes())
    for paths in (f"{url}/deep/set", f"{url}/deep/set/", f"{url}/**/*.tfrecord*", f"{url}/d*/set/[ab].*"):
        loaded = tfstream.tfrecord.load(paths)
        assert np.array_equal(loaded["x"], samples(range(3100), 300)["x"]), paths
    file = tfstream.tfrecord.File(f"{url}/deep/set/a.tfrecord")
    assert (len(file), file[2999]["t"], file[[5, 2000]]["t"].tolist()) == (3000, 2999, [5, 2000])
    with pytest.raises(FileNotFoundError, match="no such file"):
        tfstream.tfrecord.load(f"{url}/deep/absent.tfrecord")

    send(folder / "root", 0, 50)
    upload(folder / "root", url)
    assert tfstream.streams(url) == ["s"]
    for arguments in (["ls", url], ["inspect", url, "s"], ["inspect", f"{url}/s"], ["inspect", f"{url}/deep/set"]):
        done = tfstream_command(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        assert ("3100" if "deep" in arguments[1] else ": 50") in json.dumps(json.loads(done.stdout)), done.stdout
    done = tfstream_command("forward", url, folder / "restored", "s", "--no-follow")
    assert read(folder / "restored") == list(range(50)), done.stderr
    tfstream.datasets.export(url, "s", folder / "exported", format="tfrecord")
    assert tfstream.tfrecord.load(f"{folder}/exported/**/*.tfrecord*")["t"].tolist() == list(range(50))


def test_the_file_library_and_the_commands_take_urls(run):
    run(files_and_commands)


def moves(folder):
    url = archive_of(folder / "lost", fresh_url(), 20, 40)
    objects = Bucket(url)
    s3_backend._COPIED_BYTES = 5 << 20
    objects.create(f"{url}/large", large := Bytes(os.urandom(6 << 20)))
    objects.move(objects.head(f"{url}/large"), f"{url}/moved")
    assert objects.holds(objects.head(f"{url}/moved"), large)
    objects.move(objects.head(f"{url}/s/{20:020d}.journal"), f"{url}/never-sent")

    denied = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    relay = Relay(lambda request: (403, denied) if request.command == "DELETE" else None)
    with Daemon(folder / "new", archive={"url": url}) as daemon:
        assert tfstream_command("restore", url, daemon.root).returncode == 0
        send(daemon.ingest, 20, 30)
        finish(daemon)
        finished_in(url)
        assert read(url) == list(range(30))
        assert len(tfstream.tfrecord.load(f"{url}/s/.abandoned/{20:020d}.tfrecord")["t"]) == 20

        assert tfstream_command("rm", daemon.ingest, "s", "--yes", "--unarchived").returncode == 0
        with pytest.raises(tfstream.RefusedError, match=r"AccessDenied.*s3:DeleteObject"):
            send(daemon.ingest, 0, 5)
        daemon.stop()
        relay.meddle = lambda request: None
        send(daemon.start().ingest, 0, 5)
        daemon.stop()
    assert [tfstream.open(url, name).end for name in tfstream.streams(url)] == [5, 30]


def test_objects_are_moved_aside_by_the_store_and_a_restore_needs_no_right_to_delete(run):
    run(moves)


def manual(folder):
    def here(text):
        return text.replace("s3://bucket/", f"{prefix}/")

    prefix = fresh_url()
    with Daemon(folder / "lost", **yaml.safe_load(here(*blocks_of("docs/archive.md", "yaml")))) as daemon:
        send(daemon.ingest, 0, 600, stream="runs")
        daemon.stop()
    names = {}
    exec(here("\n".join(blocks_of("docs/archive.md"))), names)
    assert names["columns"]["t"].tolist() == list(range(600))
    with Daemon(folder / "new") as daemon:
        command = here(blocks_of("docs/archive.md", "sh")[-1]).replace("tcp://127.0.0.1:7450", daemon.ingest)
        done = tfstream_command(*command.split()[1:])
        assert done.returncode == 0, done.stderr
        assert checked([tfstream.open(daemon.reader, "runs").read()]) == list(range(600))
    done = tfstream_command(*here(blocks_of("docs/archive.md", "sh")[-2]).split()[1:], cwd=folder)
    assert done.returncode == 0, done.stderr
    assert checked([tfstream.open(folder / "tfstream-data", "runs").read()]) == list(range(600))


def test_the_manual_runs(run):
    run(manual)
