"""The HTTP endpoint behind `kvpeer serve --metrics`: the metrics, `/livez` and `/readyz`."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from threading import Thread
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from kvpeer.console import BadInput, Failure, cause
from p2p import Status
from tiering.metrics import Collector
from transports.address import Address

# The states in which each probe passes. A slow start is no reason for a restart.
PROBES = {"/livez": ("starting", "serving", "evacuating"), "/readyz": ("serving",)}
MAX_CLIENTS = 32  # Each has a thread. The oldest makes way, so idle ones cannot block a probe.


class Exporter:
    """Listens at once, so that a bad address is reported before a slow start."""

    def __init__(self, listen: str) -> None:
        try:
            address = Address.parse(listen)
        except ValueError as error:
            raise BadInput(f"--metrics: {error}") from None
        self._status: Callable[[], Status] | None = None
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        host = str(address.ip or address.host)
        try:
            server = _Server(host, address.port, self._registry, self._state)
        except OSError as error:
            raise Failure(f"--metrics: cannot listen on {address}: {cause(error)}") from None
        Thread(target=server.serve_forever, name="kvpeer-metrics", daemon=True).start()
        self.url = f"http://{Address(host, server.server_address[1])}/metrics"

    def export(self, status: Callable[[], Status]) -> None:
        """The node is ready from now on."""
        self._registry.register(Collector(status))
        self._status = status

    def _state(self) -> str:
        """The driver's thread gives the status, so a probe of a stuck node runs out of time."""
        if self._status is None:
            return "starting"
        try:
            return "evacuating" if self._status().evacuating else "serving"
        except (ValueError, ConnectionError):
            return "stopped"


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(
        self, host: str, port: int, registry: CollectorRegistry, state: Callable[[], str]
    ) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        self.state = state
        self._latest: deque[socket.socket] = deque()
        super().__init__((host, port), _Handler.factory(registry))

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._latest = deque(client for client in self._latest if client.fileno() >= 0)
        self._latest.append(request)
        if len(self._latest) > MAX_CLIENTS:
            with suppress(OSError):
                self._latest.popleft().shutdown(socket.SHUT_RDWR)
        return True


class _Handler(MetricsHandler):
    server: _Server
    timeout = 10  # Prometheus's default limit on a scrape. A silent client must not keep a thread.

    def handle(self) -> None:
        with suppress(ConnectionError):  # A prober that has given up is not worth a traceback.
            super().handle()

    def do_GET(self) -> None:
        passing = PROBES.get(self.path.partition("?")[0])
        if passing is None:
            super().do_GET()
            return
        state = self.server.state()
        self.send_response(HTTPStatus.OK if state in passing else HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{state}\n".encode())
