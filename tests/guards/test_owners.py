"""What the kernel says of who owns a socket, by both ways of asking."""

import os
import socket
from ipaddress import ip_address

import pytest

from tests.support.machines import BOB
from transports import sockets
from transports.sockets import ends_of, owner_of


@pytest.fixture(params=[True, False], ids=["netlink", "proc"], autouse=True)
def way_of_asking(request, monkeypatch):
    assert sockets._netlink_works()
    monkeypatch.setattr(sockets, "_netlink_works", lambda: request.param)


@pytest.mark.parametrize(
    ("listen", "dial"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::ffff:127.0.0.1",) * 2]
)
def test_a_socket_has_an_owner_only_while_it_is_open(listen, dial):
    family = socket.AF_INET6 if ":" in listen else socket.AF_INET
    user = os.geteuid() or BOB
    with socket.socket(family) as listener, socket.socket(family) as client:
        listener.bind((listen, 0))
        listener.listen()
        os.fchown(client.fileno(), user, -1)
        client.connect((dial, listener.getsockname()[1]))
        with listener.accept()[0] as accepted:
            own, other = ends_of(accepted.fileno())
            assert own[0] == ip_address(listen.removeprefix("::ffff:"))
            assert (owner_of(own), owner_of(other, own)) == (os.geteuid(), user)
            assert owner_of(own, (own[0], 1)) is None  # The listener does not stand in for it.

            client.close()
            assert owner_of(other, own) is None  # The kernel now shows it as root's.
    assert owner_of(own) is None
