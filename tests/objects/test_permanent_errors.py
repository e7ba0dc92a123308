"""Failures that no retry can cure are reported at once, with their cure. The server is a local one with TLS."""

import http.server
import shutil
import ssl
import subprocess
import threading

import pytest

from tfstream import StorageError
from tfstream.objects.backend import Access
from tfstream.objects.bucket import Bucket
from tfstream.objects.driver_errors import translated


@pytest.fixture(scope="module")
def self_signed(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out cert"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_s3_does_not_retry_a_bad_certificate(self_signed):
    bucket = Bucket("s3://b", Access(f"https://{self_signed}", "us-east-1", "id", "hush"))
    with pytest.raises(StorageError, match="Set AWS_CA_BUNDLE"):
        bucket.head("s3://b/a")


def test_s3_does_not_retry_a_key_with_a_line_end(self_signed):
    bucket = Bucket("s3://b", Access(f"http://{self_signed}", "us-east-1", "id\n", "hush"))
    with pytest.raises(StorageError, match="holds a line end"):
        bucket.head("s3://b/a")


@pytest.mark.parametrize("library", ["requests", "aiohttp"])
def test_a_bad_certificate_is_permanent_in_the_libraries_that_drivers_use(self_signed, library):
    module = pytest.importorskip(library)
    url = f"https://{self_signed}/a"
    get = module.get if library == "requests" else pytest.importorskip("fsspec").filesystem("https").cat_file
    with pytest.raises(OSError) as raised:
        get(url)
    assert isinstance(translated(raised.value, "read", url), StorageError)
