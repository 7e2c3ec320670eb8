"""The receiving half: one socket that every peer dials, and that never sends.

It is a DEALER, which reads all of its connections. A ROUTER reads only one for each identity, so
a peer that dialled two of this node's IPs would go unheard on one of them.
"""

import contextlib
import functools
import os
import socket as sockets
from collections.abc import Iterator

import zmq

from transports.address import IP, Address
from transports.control import MAX_FRAME_BYTES, Received
from transports.sockets import open_listener
from transports.zmq.curve import Curve
from transports.zmq.frames import Socket, try_receive

_BATCH_FRAMES = 256
_BATCH_BYTES = 4 << 20
_CURVE_OVERHEAD_BYTES = 64


@contextlib.contextmanager
def listening(listen: Address, ip: IP) -> Iterator[sockets.socket]:
    with open_listener(listen, ip) as listener:
        listener.setblocking(False)
        yield listener
        # This frees the port even if a child that has only just been forked still has a copy.
        listener.shutdown(sockets.SHUT_RDWR)


class Inbox:
    def __init__(self, socket: Socket, listener: sockets.socket, curve: Curve | None) -> None:
        self.socket = socket
        socket.set(zmq.MAXMSGSIZE, MAX_FRAME_BYTES + _CURVE_OVERHEAD_BYTES)
        # Judging a peer is the dialler's job. This only clears away connections of vanished hosts.
        socket.set(zmq.TCP_KEEPALIVE, 1)
        socket.set(zmq.TCP_KEEPALIVE_IDLE, 60)
        socket.set(zmq.TCP_KEEPALIVE_INTVL, 10)
        if curve is not None:
            curve.protect_listener(socket)
        socket.set(zmq.USE_FD, os.dup(listener.fileno()))  # libzmq closes its copy.
        socket.bind("tcp://*:*")  # Given a listener, it ignores the address.

    def take(self) -> list[Received]:
        """A bounded batch. The socket takes from its peers in turn, so none can crowd it."""
        batch = []
        size = 0
        for _ in range(_BATCH_FRAMES):
            parts = try_receive(self.socket, with_identity=True)
            if len(parts) == 3 and len(parts[2]) <= MAX_FRAME_BYTES:
                sender = _sender(parts[0])
                if sender is not None:
                    batch.append(Received(sender, parts[2], parts[1].decode(errors="replace")))
            size += sum(map(len, parts))
            if not parts or size >= _BATCH_BYTES:
                break
        return batch


@functools.lru_cache(maxsize=4096)
def _sender(identity: bytes) -> str | None:
    """The identity as text, if it is an address that can be dialled back."""
    try:
        name = identity.decode("ascii")
        return name if Address.parse(name).port else None
    except ValueError:
        return None
