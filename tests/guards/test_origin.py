"""What a node believes of where a message came from."""

import select
import socket

from p2p import Settings, open_link
from tests.support.waiting import wait_until
from transports import Received


def test_a_sender_cannot_state_its_own_origin():
    """ZMQ lets a peer send properties, and one of them could be named like the one that it sets."""
    link = open_link(Settings())
    properties = {b"Socket-Type": b"DEALER", b"Identity": b"a:1", b"Peer-Address": b"10.0.0.1"}
    ready = b"\5READY" + b"".join(
        bytes([len(name)]) + name + len(value).to_bytes(4, "big") + value
        for name, value in properties.items()
    )
    greeting = (b"\xff" + bytes(8) + b"\x7f\3\1NULL").ljust(64, b"\0")
    with socket.create_connection(("127.0.0.1", int(link.address.split(":")[1]))) as raw:
        raw.sendall(greeting)
        raw.recv(64, socket.MSG_WAITALL)
        raw.sendall(b"\4" + bytes([len(ready)]) + ready)
        wait_until(lambda: link.receive() or select.select([raw], [], [], 0)[0])  # Its own READY.
        raw.sendall(b"\0\2hi")
        [heard] = wait_until(link.receive)
    link.close()
    assert (heard, heard.origin) == (Received("a:1", b"hi"), "127.0.0.1")
