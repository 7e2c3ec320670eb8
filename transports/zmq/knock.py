"""A look at a listener without ZMQ, whose sockets report most failures alike."""

import errno
import socket
from enum import Enum, auto
from functools import partial

from transports.address import IP, Address, find_ips, resolve_with_system
from transports.admission import NOBODY_THERE, Admission, awaited, listener

# A ZMTP 3 greeting opens with this signature and version. Bytes 12 to 31 name its mechanism.
# ZMQ ignores the eight bytes of padding. The empty line in them makes an HTTP server answer now.
_OPENING = b"\xff" + b"\r\n\r\n\0\0\0\0" + b"\x7f\x03"
_MECHANISM = slice(12, 32)


class Greeting(Enum):
    NO_SECRET = auto()  # A ZMQ listener with no secret.
    SECRET = auto()  # A ZMQ listener that requires a secret.
    HUNG_UP = auto()  # It hung up, as a node does on those that it does not admit.
    SILENT = auto()  # The kernel took the connection, but no process greeted it.
    FOREIGN = auto()  # Another kind of service.


class Forbidden(Exception):
    """This node does not admit the address, so it was not dialled."""


def knock(peer: str, admission: Admission, timeout_s: float) -> Greeting:
    """Read the greeting of whatever listens at `peer`. Raises `OSError` if nothing does."""
    address = Address.parse(peer)
    ip = _first_admitted(address, admission)
    with socket.create_connection((str(ip), address.port), timeout_s) as connection:
        try:
            connection.sendall(_OPENING)
            return _read_greeting(connection)
        except TimeoutError:
            return Greeting.SILENT
        except OSError:
            return Greeting.HUNG_UP


def _first_admitted(address: Address, admission: Admission) -> IP:
    errors: list[Exception] = []
    for ip in find_ips(address, resolve_with_system):
        party = listener((ip, address.port))
        if not (objection := awaited(partial(admission.objection_to_dialling, party))):
            return ip
        refused = ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        errors.append(refused if objection == NOBODY_THERE else Forbidden(objection))
    raise errors[0]


def _read_greeting(connection: socket.socket) -> Greeting:
    greeting = b""
    while len(greeting) < _MECHANISM.stop:
        if not (piece := connection.recv(_MECHANISM.stop - len(greeting))):
            return Greeting.HUNG_UP
        greeting += piece
        if greeting[0] != _OPENING[0]:
            return Greeting.FOREIGN
    mechanism = greeting[_MECHANISM].rstrip(b"\0")
    return {b"NULL": Greeting.NO_SECRET, b"CURVE": Greeting.SECRET}.get(mechanism, Greeting.FOREIGN)
