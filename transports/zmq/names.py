"""From host names to IPs."""

import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transports.address import IP, Address, Resolve, find_ips, resolve_with_system

_MAX_LOOKUPS = 1024


def tcp_endpoint(ip: IP, port: int, source: IP | None) -> str:
    ends = [Address(str(source), 0)] if source else []
    return "tcp://" + ";".join(map(str, [*ends, Address(str(ip), port)]))


def local_address_towards(peer: str, *, resolve: Resolve = resolve_with_system) -> str:
    """The IP of the interface that routes to `peer`, a `host:port`."""
    address = Address.parse(peer)
    ip = find_ips(address, resolve)[0]
    family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(ip), address.port))  # For UDP this picks a route and sends nothing.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise OSError(error.errno, f"no route to {peer}: {error.strerror}") from None


@dataclass(frozen=True, slots=True)
class Answer:
    ticket: bytes
    ips: Sequence[IP]
    failure: str = ""


class Resolver:
    """Looks each name up on a thread of its own, so that a slow one delays no other."""

    def __init__(self, resolve: Resolve, wake: Callable[[], None]) -> None:
        self._resolve = resolve
        self._wake = wake
        self._room = threading.Semaphore(_MAX_LOOKUPS)
        self.answers: deque[Answer] = deque()

    def ask(self, ticket: bytes, address: Address) -> None:
        if not self._room.acquire(blocking=False):
            self.answers.append(Answer(ticket, [], "too many names are being resolved"))
            return
        # A daemon, since getaddrinfo cannot be interrupted and must not hold up the exit.
        thread = threading.Thread(
            target=self._look_up, args=(ticket, address), name="kvpeer-resolve", daemon=True
        )
        try:
            thread.start()
        except RuntimeError as error:
            self._room.release()
            self.answers.append(Answer(ticket, [], f"cannot resolve {address.host}: {error}"))

    def _look_up(self, ticket: bytes, address: Address) -> None:
        try:
            self.answers.append(Answer(ticket, find_ips(address, self._resolve)))
        except OSError as error:
            self.answers.append(Answer(ticket, [], str(error)))
        finally:
            self._room.release()
        self._wake()
