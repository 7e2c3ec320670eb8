import socket
from contextlib import ExitStack, closing

import pytest

from kvpeer.ports import free_port, reserve_port
from transports.zmq import ZmqLink


def test_a_free_port_is_kept_for_its_listener_and_for_that_ones_successor():
    port = free_port()
    for _ in range(2):
        with ExitStack() as other, pytest.raises(OSError, match="in use"):
            reserve_port(other, port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with closing(ZmqLink(f"127.0.0.1:{port}")):
            socket.create_connection(("127.0.0.1", port)).close()
