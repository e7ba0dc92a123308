"""The HTTP endpoint: /metrics, /healthz and /readyz."""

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
    """Each of `checks` returns what is wrong, or an empty string."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address: tuple[str, int], registry: CollectorRegistry, checks: dict[str, Callable[[], str]]):
        self.registry, self.checks = registry, checks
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
        status, kind, body = 404, "text/plain; charset=utf-8", b"Try /metrics, /healthz or /readyz\n"
        if path == "/metrics":
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            status, body = 200, encode(self.server.registry)
        elif path in self.server.checks:
            problem = self.server.checks[path]()
            status, body = 503 if problem else 200, f"{problem or 'ok'}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # which some load balancers check with

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not logged."""
