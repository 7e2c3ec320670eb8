"""TCP repeats a lost SYN after a second, which is longer than a stall timeout."""

import socket
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.waiting import wait_until
from transports import Received
from transports.zmq import ZmqLink

SYN_SENT = "02"


@contextmanager
def dropping_syns():
    """A listener drops them while its backlog is full."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()[1]


def diallers_of(port):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return {row[9] for row in rows if row[2].endswith(f":{port:04X}") and row[3] == SYN_SENT}


def test_a_link_dials_again_and_delivers_each_frame_once():
    with closing(ZmqLink("127.0.0.1:0", peer_timeout_s=60)) as link:
        with dropping_syns() as port:
            address = f"127.0.0.1:{port}"
            link.send(address, b"one")
            link.send(address, b"two")
            first = link._outbox._ways[address].connection.dealer
            wait_until(lambda: link.receive() or (first.closed and diallers_of(port)))
            link.send(address, b"three")
        with closing(ZmqLink(address)) as peer:
            heard = []
            wait_until(lambda: heard.extend(peer.receive()) or len(heard) >= 3)
        assert heard == [Received(link.address, frame) for frame in (b"one", b"two", b"three")]
