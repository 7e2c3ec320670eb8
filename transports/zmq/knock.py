"""A look at a listener without ZMQ, whose sockets report most failures alike."""

import socket
from enum import Enum, auto

from transports.address import Address, resolve_with_system
from transports.allow import AllowList
from transports.zmq.names import find_ips

# A ZMTP 3 greeting opens with this signature and version. Bytes 12 to 31 name its mechanism.
# ZMQ ignores the eight bytes of padding. The empty line in them makes an HTTP server answer now.
_OPENING = b"\xff" + b"\r\n\r\n\0\0\0\0" + b"\x7f\x03"
_MECHANISM = slice(12, 32)


class Door(Enum):
    OPEN = auto()  # A ZMQ listener with no secret.
    LOCKED = auto()  # A ZMQ listener that requires a secret.
    SILENT = auto()  # The kernel took the connection, but no process greeted it.
    FOREIGN = auto()  # Another kind of service.


class Forbidden(Exception):
    """The allow-list rules the address out, so it was not dialled."""


def knock(peer: str, allow: AllowList, timeout_s: float) -> Door:
    """Read the greeting of whatever listens at `peer`. Raises `OSError` if nothing does."""
    address = Address.parse(peer)
    ips = find_ips(address, resolve_with_system)
    allowed = [ip for ip in ips if allow.objection(ip) is None]
    if not allowed:
        raise Forbidden(allow.objection(ips[0]))
    with socket.create_connection((str(allowed[0]), address.port), timeout_s) as connection:
        try:
            connection.sendall(_OPENING)
            greeting = _read_greeting(connection)
        except TimeoutError:
            return Door.SILENT
        except OSError:
            return Door.FOREIGN
    mechanism = greeting[_MECHANISM].rstrip(b"\0")
    return {b"NULL": Door.OPEN, b"CURVE": Door.LOCKED}.get(mechanism, Door.FOREIGN)


def _read_greeting(connection: socket.socket) -> bytes:
    """Nothing, if the other side hangs up or speaks another protocol."""
    greeting = b""
    while len(greeting) < _MECHANISM.stop:
        piece = connection.recv(_MECHANISM.stop - len(greeting))
        greeting += piece
        if not piece or greeting[0] != _OPENING[0]:
            return b""
    return greeting
