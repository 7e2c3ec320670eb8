"""The HTTP endpoint behind `kvpeer serve --metrics`: the metrics, two probes and `/holders`."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from threading import Thread
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from kvpeer.console import BadInput, Failure, cause, plain
from kvpeer.serving.holders import MAX_BODY_BYTES, Holders, Question
from p2p import Status
from tiering.metrics import Collector
from transports.address import Address, parse_ip
from transports.sockets import End

# The states in which each probe passes. A slow start is no reason for a restart.
PROBES = {"/livez": ("starting", "serving", "evacuating"), "/readyz": ("serving",)}
_PATHS = "the paths are GET /metrics, /livez and /readyz, and POST /holders"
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
            self._server = server = _Server(host, address.port, self._registry, self._state)
        except OSError as error:
            raise Failure(f"--metrics: cannot listen on {address}: {cause(error)}") from None
        Thread(target=server.serve_forever, name="kvpeer-metrics", daemon=True).start()
        self.url = f"http://{Address(host, server.server_address[1])}/metrics"

    def export(self, status: Callable[[], Status], holders: Holders | None = None) -> None:
        """The node is ready from now on."""
        self._server.holders = holders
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
    holders: Holders | None = None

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

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True  # A router keeps its connection.

    def handle(self) -> None:
        with suppress(ConnectionError):  # A prober that has given up is not worth a traceback.
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self.close_connection = True  # That is how its reader learns the length.
            super().do_GET()
        elif passing := PROBES.get(path):
            state = self.server.state()
            self._reply(
                HTTPStatus.OK if state in passing else HTTPStatus.SERVICE_UNAVAILABLE, state
            )
        else:
            self._reply(HTTPStatus.NOT_FOUND, _PATHS)

    def do_POST(self) -> None:
        status, body = self._answer()
        self.close_connection |= status is not HTTPStatus.OK  # Its body may be unread.
        self._reply(status, body)

    def _answer(self) -> tuple[HTTPStatus, object]:
        holders, length = self.server.holders, self.headers.get("Content-Length", "")
        if self.path != "/holders":
            return HTTPStatus.NOT_FOUND, _PATHS
        if holders is None:
            return HTTPStatus.SERVICE_UNAVAILABLE, "starting"
        own, other = (_end(*end[:2]) for end in (self.request.getsockname(), self.client_address))
        if not holders.admits(own, other, self.headers.get("Authorization", "")):
            return HTTPStatus.FORBIDDEN, "this node does not admit you; its log says why"
        if not (length.isascii() and length.isdecimal() and len(length) < 20):
            return HTTPStatus.LENGTH_REQUIRED, "give a Content-Length"
        if int(length) > MAX_BODY_BYTES:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the limit is {MAX_BODY_BYTES} bytes"
        try:
            question = msgspec.json.decode(self.rfile.read(int(length)), type=Question)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return HTTPStatus.BAD_REQUEST, error
        try:
            return HTTPStatus.OK, holders.answer(question)
        except Failure as error:
            return HTTPStatus.NOT_FOUND, error
        except (ValueError, TimeoutError):
            return HTTPStatus.SERVICE_UNAVAILABLE, "stopped"

    def _reply(self, status: HTTPStatus, body: object) -> None:
        is_json = isinstance(body, dict)
        data = msgspec.json.encode(body) if is_json else f"{plain(body)}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if is_json else "text/plain")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def _end(host: str, port: int) -> End:
    ip = parse_ip(host.partition("%")[0])
    assert ip is not None
    return ip, port
