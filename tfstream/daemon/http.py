"""The HTTP endpoint: /metrics, /healthz and /readyz. Each request is served on a thread of its own."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from tfstream.errors import StorageError
from tfstream.wire.hosts import local_addresses


class HttpEndpoint(socketserver.ThreadingTCPServer):
    """`checks` maps a path to a function that returns a problem, or an empty string if there is none."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: tuple[str, int], registry: CollectorRegistry, checks: dict[str, Callable[[], str]]):
        self.registry = registry
        self.checks = checks
        try:
            host = local_addresses(address[0])[0]
            self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            super().__init__((host, address[1]), _Handler)
        except OSError as error:
            raise StorageError(
                f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}. "
                "Stop whatever uses it, or choose another address with --metrics"
            ) from None

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(3600,), name="tfstream-web", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is not worth a traceback in the log."""


class _Handler(BaseHTTPRequestHandler):
    server: HttpEndpoint
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            self._respond(200, encode(self.server.registry), content_type)
        elif path in self.server.checks:
            problem = self.server.checks[path]()
            self._respond(503 if problem else 200, f"{problem or 'ok'}\n".encode())
        else:
            self._respond(404, b"Try /metrics, /healthz or /readyz\n")

    def _respond(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # some load balancers check with HEAD

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not logged."""
