"""Connections that are never admitted cost little, and crowd out no member."""

import resource
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.handoff import prompt
from tests.support.machines import BOB, Neighbour, Site
from tests.support.waiting import wait_until
from tiering import Reason
from transports.zmq.gate import MAX_WAITING

STRANGERS, KEYS = 2000, prompt("shared")
WAVE = 200  # A newcomer waits behind those that came just before it, at the machine's own speed.
MIB = 1 << 20


class Crowd(Neighbour):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        self._held = []

    def grow(self, ip, mechanism):
        """Half say nothing. The rest greet, and some then start a command that never ends."""
        greeting = (b"\xff" + bytes(8) + b"\x7f\3\1" + mechanism).ljust(64, b"\0")
        endless = greeting + b"\6" + (60 * MIB).to_bytes(8) + bytes(8 * MIB)
        for n in range(WAVE):
            self._held.append(connection := socket.create_connection((ip, 5710), timeout=30))
            connection.settimeout(0.1)  # A node that has hung up may leave a sender waiting.
            with suppress(OSError):
                connection.sendall(endless if n % 50 == 49 else greeting if n % 2 else b"")


def descriptors(child):
    return len(list(Path(f"/proc/{child.pid}/fd").iterdir()))


def resident_bytes(child):
    return int(Path(f"/proc/{child.pid}/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.slow
@pytest.mark.parametrize("has_secret", [False, True], ids=["addresses", "secret"])
@pytest.mark.parametrize("is_local", [False, True], ids=["another host", "another user"])
def test_members_load_while_2000_strangers_are_connected(
    namespaces, tmp_path, has_secret, is_local
):
    (tmp_path / "secret").write_text("the fleet's")
    with Site() as site:
        node, far, elsewhere = site.machines(3)
        near = site.neighbour(node)  # It calls from the same IP as a local crowd.
        crowd = site.neighbour(node if is_local else elsewhere, BOB, Crowd)
        fleet = {"peers": [f"{node.ip}:5710", f"{far.ip}:5710"]}
        fleet |= {"secret_file": str(tmp_path / "secret")} if has_secret else {}
        address = node.call("open", {"listen": f"{node.ip}:5710", **fleet}, KEYS)

        def load_as_newcomers():
            for member in (near, far):
                member.call("open", {"listen": f"{member.ip}:0", **fleet})
                assert member.call("load", KEYS, address) is Reason.COMPLETE

        load_as_newcomers()
        before = descriptors(node), resident_bytes(node)
        for _ in range(STRANGERS // WAVE):
            crowd.call("grow", node.ip, b"CURVE" if has_secret else b"NULL")
            load_as_newcomers()

        held = MAX_WAITING if has_secret else 0
        wait_until(lambda: descriptors(node) <= before[0] + held + 16, timeout_s=10)
        growth = descriptors(node) - before[0], (resident_bytes(node) - before[1]) // MIB
        print(f"descriptors and MiB gained: {growth}")
        assert growth[1] < 64
        assert node.call("status").counts["connections_refused"] >= STRANGERS - held - 50
