"""Serves Rerun's web viewer, and the recording to it.

Rerun's own relay is not used. It has no password, so any user of the host, and any page from localhost or rerun.io,
could read it, and it queues for a slow browser without dropping. Here the page's address holds a secret, and the page
asks for each piece when it has drawn the last. Its content security policy lets it talk to this server alone.

Rerun's HTTP server runs too, on loopback. It has only the viewer's program, which this one passes on.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import http.client
import secrets
import shutil
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

import rerun as rr

from tfstream.errors import StorageError
from tfstream.viewing.outputs import Output

DEFAULT_PORT = 9090

_RECENT_PIECES = 4  # of a live view. A browser that is further behind than these skips the others
_LONGEST_POLL = 10.0  # seconds
_PROGRAM = {f"/rerun-{rr.__version__}/{name}": name for name in ("re_viewer.js", "re_viewer_bg.wasm")}
_POLICY = (
    "default-src 'self' blob: data:; script-src 'self' 'wasm-unsafe-eval'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'"
)

_PAGE = f"""<!doctype html>
<meta charset="utf-8"><title>tfstream view</title><link rel="icon" href="data:,">
<body style="margin: 0; overflow: hidden; background: #0d0d0d; color: #ccc; font-family: sans-serif">
<canvas style="position: absolute; width: 100%; height: 100%"></canvas>
<p style="position: absolute; left: 40%; margin: 4px; background: #0d0d0d">Loading Rerun...</p>
<script src="/rerun-{rr.__version__}/re_viewer.js"></script><script src="start.js"></script>
"""

_SCRIPT = f"""
const notice = document.querySelector("p");

// The viewer queues what it is sent, and takes a little from the queue for each picture that it draws. Its state is a
// protobuf message that holds the timeline's end as field 2. A hidden tab draws nothing, and so asks for nothing.
async function reached(viewer, time) {{
  const field = [2 << 3];
  for (; time > 127; time = Math.floor(time / 128)) field.push(128 + time % 128);
  field.push(time);
  for (let pictures = 0; pictures < 100; pictures++) {{
    await new Promise(requestAnimationFrame);
    if (`,${{viewer.viewer_state()}},`.includes(`,${{field}},`)) return;
  }}
}}

async function run() {{
  await wasm_bindgen({{module_or_path: "/rerun-{rr.__version__}/re_viewer_bg.wasm"}});
  const viewer = new wasm_bindgen.WebHandle({{analytics: "off", hideWelcomeScreen: true, persist: false}});
  await viewer.start(document.querySelector("canvas"));
  viewer.open_channel("tfstream", "tfstream");
  notice.textContent = "";
  for (let last = 0; ; ) {{
    try {{
      const answer = await fetch(`after/${{last}}`);
      if (!answer.ok) throw new Error(answer.statusText);
      notice.textContent = "";
      const piece = new Uint8Array(await answer.arrayBuffer());
      if (piece.length) viewer.send_rrd_to_channel("tfstream", piece);
      last = answer.headers.get("Piece");
      const time = Number(answer.headers.get("Live-Until"));
      if (time) await reached(viewer, time);
    }} catch (error) {{
      notice.textContent = "No connection to tfstream view";
      await new Promise(resolve => setTimeout(resolve, 1000));
    }}
  }}
}}

run().catch(error => notice.textContent = `Rerun cannot start: ${{error}}`);
"""


class _Piece(NamedTuple):
    number: int
    data: bytes = b""
    live_until: int | None = None


class Web(Output):
    """With no `port`, it takes `DEFAULT_PORT`, or any other if that is in use."""

    def __init__(self, stream: str, host: str, port: int | None) -> None:
        super().__init__(stream)
        self.secret = secrets.token_urlsafe(16)
        self._encoded = rr.binary_stream(self.recording)
        self._changed = threading.Condition()  # guards the next four
        self._kept: list[_Piece] = []  # for browsers that come later
        self._recent: collections.deque[_Piece] = collections.deque(maxlen=_RECENT_PIECES)
        self._count = 0
        self._taken = 0  # the newest piece that a browser has drawn
        self._server = _listen(host, port)
        self._server.output = self
        self.address: tuple[str, int] = self._server.socket.getsockname()[:2]
        with socket.create_server(("127.0.0.1", 0)) as probe:  # the SDK does not tell which port it took
            self.program_port = probe.getsockname()[1]
        rr.serve_web_viewer(bind_ip="127.0.0.1", web_port=self.program_port, open_browser=False)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def send(self, live_until: int | None = None) -> None:
        if data := self._encoded.read():
            with self._changed:
                self._count += 1
                (self._kept if live_until is None else self._recent).append(_Piece(self._count, data, live_until))
                self._changed.notify_all()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._taken >= self._count)

    def piece_after(self, last: int) -> _Piece:
        """For a browser that has drawn the piece `last`. If no other comes soon, an empty one."""
        with self._changed:
            self._taken = max(self._taken, min(last, self._count))
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._count > last, _LONGEST_POLL)
            return min((piece for piece in (*self._kept, *self._recent) if piece.number > last), default=_Piece(last))

    def linger(self) -> None:
        threading.Event().wait()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        super().close()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    output: Web

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)


def _listen(host: str, port: int | None) -> _Server:
    try:
        return _Server(host, DEFAULT_PORT if port is None else port)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        raise StorageError(f"cannot listen on {host}:{port or DEFAULT_PORT}: {error}. Change --listen") from None


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"  # keeps the connection, which through a tunnel saves two round trips a piece
    disable_nagle_algorithm = True
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the browser has gone
            super().handle()

    def do_GET(self) -> None:
        output = self.server.output
        secret, _, name = self.path.partition("?")[0][1:].partition("/")
        if self.path in _PROGRAM:
            self._pass_on(_PROGRAM[self.path])
        elif not secrets.compare_digest(secret.encode(), output.secret.encode()):
            self._answer(b"Open the whole address that tfstream view printed.", "text/plain", HTTPStatus.FORBIDDEN)
        elif name == "":
            self._answer(_PAGE.encode(), "text/html")
        elif name == "start.js":
            self._answer(_SCRIPT.encode(), "text/javascript")
        elif (last := name.removeprefix("after/")).isdecimal() and len(last) < 20:
            piece = output.piece_after(int(last))
            facts = {"Piece": str(piece.number), "Live-Until": str(piece.live_until or 0)}
            self._begin(HTTPStatus.OK, "application/octet-stream", len(piece.data), facts)
            self.wfile.write(piece.data)
        else:
            self._answer(b"No such page.", "text/plain", HTTPStatus.NOT_FOUND)

    def _answer(self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._begin(status, kind, len(body), {})
        self.wfile.write(body)

    def _pass_on(self, name: str) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.output.program_port)) as link:
            link.request("GET", f"/{name}")
            file = link.getresponse()
            size = int(file.headers["rerun-final-length"])
            self._begin(HTTPStatus.OK, file.headers["Content-Type"], size, {"Cache-Control": "max-age=31536000"})
            shutil.copyfileobj(file, self.wfile)

    def _begin(self, status: HTTPStatus, kind: str, size: int, more: dict[str, str]) -> None:
        self.send_response(status)
        headers = {
            "Cache-Control": "no-store",
            "Content-Type": kind,
            "Content-Length": str(size),
            "Content-Security-Policy": _POLICY,
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }
        for name, value in (headers | more).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged: they hold the secret."""
