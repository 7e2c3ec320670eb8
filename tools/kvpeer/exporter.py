"""The HTTP endpoint behind `kvpeer serve --metrics`."""

from collections.abc import Callable

from kvpeer.console import BadInput, Failure, cause
from p2p import Status
from tiering.metrics import Collector
from transports.address import Address


class Exporter:
    """Listens at once, so that a bad address is reported before a slow start."""

    def __init__(self, listen: str) -> None:
        from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

        try:
            address = Address.parse(listen)
        except ValueError as error:
            raise BadInput(f"--metrics: {error}") from None
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        host = str(address.ip or address.host)
        try:
            server, _ = start_http_server(address.port, host, self._registry)
        except OSError as error:
            raise Failure(f"--metrics: cannot listen on {address}: {cause(error)}") from None
        self.url = f"http://{Address(host, server.server_port)}/metrics"

    def export(self, status: Callable[[], Status]) -> None:
        self._registry.register(Collector(status))
