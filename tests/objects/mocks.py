"""Small servers that speak as much of Azure's, Google's and WebHDFS's protocols as their fsspec drivers need.

Starting one points its driver at it, with no credentials or with made-up ones. They run only inside a `Namespace`.
"""

import base64
import hashlib
import http.server
import json
import os
import re
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.isolated import assert_isolated

SIGNATURE = "hunter2-signature"


class Store(http.server.ThreadingHTTPServer):
    """`meddle(request)` may return a status to answer with, or "cut" to hang up. `objects` holds what is visible."""

    request_queue_size = 128

    def __init__(self):
        assert_isolated()
        super().__init__(("127.0.0.1", 0), _Request)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.objects = {}
        self.staged = {}
        self.meddle = lambda request: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, address):
        """Clients hang up on purpose."""

    def version(self, name):
        return int(hashlib.sha256(self.objects[name]).hexdigest()[:12], 16)

    def listing(self, prefix):
        """The objects whose names begin with `prefix` and have no further slash, and the prefixes of the others."""
        names = sorted(name for name in list(self.objects) if name.startswith(prefix))
        rests = [name[len(prefix) :].partition("/") for name in names]
        folders = sorted({f"{prefix}{first}/" for first, slash, _ in rests if slash})
        return [prefix + first for first, slash, _ in rests if not slash], folders

    def ranged(self, name, wanted):
        data = self.objects[name]
        start, last = map(int, wanted.removeprefix("bytes=").split("-"))
        if start >= len(data):
            return self.refusal(416, "Range not satisfiable")
        part = data[start : last + 1]
        return 206, {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}, part


class _Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size)
        self.route = unquote(urlsplit(self.path).path)
        self.query = dict(parse_qsl(urlsplit(self.path).query))
        fate = "cut" if len(self.body) < size else self.server.meddle(self)
        if fate == "cut":
            self.close_connection = True
            return
        if fate is None:
            status, headers, body = self.server.answer(self)
        else:
            status, headers, body = self.server.refusal(fate, f"Told to refuse {self.server.endpoint}{self.path}")
        if isinstance(body, dict):
            body = json.dumps(body)
        if isinstance(body, str):
            body = body.encode()
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class Azure(Store):
    url = "abfs://box/top"
    _XML = (("Content-Type", "application/xml"),)

    def __init__(self):
        super().__init__()
        settings = f"BlobEndpoint={self.endpoint}/account;SharedAccessSignature=sv=2024-11-04&sig={SIGNATURE}"
        os.environ["AZURE_STORAGE_CONNECTION_STRING"] = settings

    def refusal(self, status, message, code=None):
        code = code or {403: "AuthorizationPermissionMismatch", 416: "InvalidRange"}.get(status, "ServerBusy")
        body = f"<Error><Code>{code}</Code><Message>{message.replace('&', '&amp;')}</Message></Error>"
        return status, dict(self._XML, **{"x-ms-error-code": code}), body

    def answer(self, request):
        name = request.route.removeprefix("/account/box").removeprefix("/")
        part = request.query.get("comp")
        if part == "list":
            return 200, dict(self._XML), self._list(request.query.get("prefix", ""))
        if part == "block":
            self.staged[name, request.query["blockid"]] = request.body
            return 201, {}, b""
        if request.command == "PUT":
            if request.headers.get("If-None-Match") == "*" and name in self.objects:
                return self.refusal(409, "The blob exists", "BlobAlreadyExists")
            if part == "blocklist":
                blocks = re.findall(r"<(?:Latest|Uncommitted)>(.*?)<", request.body.decode())
                request.body = b"".join(self.staged.pop((name, block)) for block in blocks)
            self.objects[name] = request.body
            return 201, {}, b""
        if name not in self.objects:
            return self.refusal(404, "No such blob", "BlobNotFound")
        facts = {"ETag": f'"0x{self.version(name):X}"', "x-ms-blob-type": "BlockBlob"}
        if request.command == "HEAD":
            return 200, facts, self.objects[name]
        status, headers, body = self.ranged(name, request.headers["x-ms-range"])
        return status, facts | headers, body

    def _list(self, prefix):
        names, folders = self.listing(prefix)
        items = [
            f"<Blob><Name>{name}</Name><Properties><Etag>0x{self.version(name):X}</Etag><BlobType>BlockBlob</BlobType>"
            f"<Content-Length>{len(self.objects[name])}</Content-Length></Properties></Blob>"
            for name in names
        ]
        items += [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders]
        return (
            f'<EnumerationResults ServiceEndpoint="{self.endpoint}" ContainerName="box"><Prefix>{prefix}</Prefix>'
            f"<Delimiter>/</Delimiter><Blobs>{''.join(items)}</Blobs><NextMarker/></EnumerationResults>"
        )


class Google(Store):
    url = "gs://box/top"

    def __init__(self):
        import fsspec.config

        super().__init__()
        os.environ["STORAGE_EMULATOR_HOST"] = self.endpoint
        fsspec.config.conf["gs"] = {"token": "anon"}

    def refusal(self, status, message):
        return status, {}, {"error": {"code": status, "message": message}}

    def answer(self, request):
        query = request.query
        if request.route == "/session":
            return self._resume(request)
        if request.route.startswith("/upload/"):
            if query["uploadType"] == "resumable":
                self.staged[query["name"]] = b""
                return 200, {"Location": f"{self.endpoint}/session?{urlsplit(request.path).query}"}, b""
            head, _, rest = request.body.split(b"\n\n", 1)[1].partition(b"\n\n")
            return self._publish(json.loads(head.splitlines()[0])["name"], rest.rpartition(b"\n--")[0], query)
        if request.route.endswith("/b/box/o"):
            names, folders = self.listing(query.get("prefix", ""))
            return 200, {}, {"kind": "storage#objects", "items": list(map(self._facts, names)), "prefixes": folders}
        name = request.route.partition("/b/box/o/")[2]
        if name not in self.objects:
            return self.refusal(404, "No such object")
        return self.ranged(name, request.headers["Range"]) if "alt" in query else (200, {}, self._facts(name))

    def _resume(self, request):
        name = request.query["name"]
        if request.command == "DELETE":
            self.staged.pop(name, None)
            return 499, {}, b""
        start, total = re.fullmatch(r"bytes (\d+)-\d+/(.+)", request.headers["Content-Range"]).groups()
        data = self.staged[name] = self.staged[name][: int(start)] + request.body
        if total == str(len(data)):
            return self._publish(name, self.staged.pop(name), request.query)
        return 308, {"Range": f"bytes=0-{len(data) - 1}"}, b""

    def _publish(self, name, data, query):
        if query.get("ifGenerationMatch") == "0" and name in self.objects:
            return self.refusal(412, "The object exists")
        self.objects[name] = data
        return 200, {}, self._facts(name)

    def _facts(self, name):
        data = self.objects[name]
        digest = base64.b64encode(hashlib.md5(data).digest()).decode()
        facts = {"bucket": "box", "name": name, "size": str(len(data)), "md5Hash": digest}
        return facts | {"generation": str(self.version(name))}


class Hadoop(Store):
    """A file system: a file is visible while it is written. Its driver knows the host only from the URL."""

    def __init__(self):
        super().__init__()
        self.url = f"webhdfs://someone@127.0.0.1:{self.server_address[1]}/top"

    def refusal(self, status, message):
        kind = {403: "AccessControlException", 404: "FileNotFoundException"}.get(status, "RetriableException")
        return status, {}, {"RemoteException": {"exception": kind, "message": message}}

    def answer(self, request):
        name, query = request.route.removeprefix("/webhdfs/v1/"), request.query
        names, folders = self.listing(f"{name}/")
        match query["op"]:
            case "CREATE" | "APPEND" if "data" not in query:
                return 307, {"Location": f"{self.endpoint}{request.path}&data=1"}, b""
            case "CREATE" | "APPEND":
                self.objects[name] = (self.objects[name] if query["op"] == "APPEND" else b"") + request.body
                return 200, {}, b""
            case "MKDIRS":
                return 200, {}, {"boolean": True}
            case "DELETE":
                return 200, {}, {"boolean": self.objects.pop(name, None) is not None}
            case "RENAME":
                target = query["destination"].removeprefix("/")
                if free := target not in self.objects:
                    self.objects[target] = self.objects.pop(name)
                return 200, {}, {"boolean": free}
            case "LISTSTATUS" if names or folders:
                return 200, {}, {"FileStatuses": {"FileStatus": list(map(self._facts, names + folders))}}
            case "GETFILESTATUS" if names or folders or name in self.objects:
                return 200, {}, {"FileStatus": self._facts(name)}
            case "OPEN" if name in self.objects:
                return 200, {}, self.objects[name][int(query["offset"]) :][: int(query["length"])]
        return self.refusal(404, "No such file")

    def _facts(self, name):
        facts = {"pathSuffix": name.rstrip("/").rpartition("/")[2], "type": "DIRECTORY", "length": 0}
        if name in self.objects:
            facts |= {"type": "FILE", "length": len(self.objects[name]), "modificationTime": self.version(name)}
        return facts
