"""Who may list, fill and evict. Hosts are network namespaces that the tests make."""

import json
import socket
import subprocess
from contextlib import ExitStack

import pytest

from kvpeer.child import Child
from kvpeer.lab.namespaces import Host, Network
from p2p import Settings, open_link
from p2p.core.messages import Evict, Fill, ListBlocks, decode, encode
from tests.support.caches import BLOCK_BYTES, LAYOUT, put
from tests.support.command import KVPEER
from tests.support.handoff import prompt
from tests.support.waiting import wait_until
from tiering import Reason, Tier
from transports import Received

KEYS = prompt("a")


class Machine(Host):
    def open(self, ip, keys, settings):
        self._tier = Tier(LAYOUT, 32 * BLOCK_BYTES, listen=f"{ip}:5710", **settings)
        put(self._tier, keys)

    def close(self):
        self._tier.close()

    def status(self):
        return self._tier.status()

    def evacuate(self):
        return self._tier.evacuate()

    def ask(self, ip, peer, settings):
        """Why each kind of request was refused, if it was."""
        link, reasons = open_link(Settings(listen=f"{ip}:0", **settings)), []
        fill = Fill("2", link.address, LAYOUT, [], 1)
        for request in (ListBlocks("1", "list", 0, 8), fill, Evict("3", [b"no such key"])):
            link.send(peer, encode(request))
            [reply] = wait_until(link.receive)
            reasons.append(decode(reply.frame).reason)
        link.close()
        return reasons

    def pose_as(self, name, peer):
        link = open_link(Settings(listen="0.0.0.0:0", advertise=name))
        link.send(peer, encode(Evict("1", everything=True)))
        link.send(peer, encode(Fill("2", name, LAYOUT, [], 1, evacuation=True)))
        self._link = link

    def keep_sending(self):
        self._link.wait(0.01)
        self._link.receive()

    def kvpeer(self, *arguments):
        return subprocess.run(
            [*KVPEER, *arguments, "--json"], capture_output=True, text=True
        ).stdout


@pytest.fixture
def machines(namespaces):
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        children = [stack.enter_context(Child(Machine)) for _ in range(3)]
        yield [(child, network.plug(child)) for child in children]


@pytest.mark.slow
def test_another_host_needs_the_secret_unless_it_is_a_peer_that_evacuates(machines, tmp_path):
    (node, here), (member, near), (stranger, far) = machines
    address = f"{here}:5710"
    node.call("open", here, KEYS, {"peers": [f"{near}:5710"]})
    assert node.call("ask", here, address, {}) == [""] * 3
    for machine, ip in [(member, near), (stranger, far)]:
        assert machine.call("ask", ip, address, {}) == [Reason.DENIED] * 3
    report = json.loads(stranger.call("kvpeer", "evict", address, "--all"))
    assert (report["reason"], "give both a secret" in report["detail"]) == ("denied", True)

    for name in (f"{near}:5710", "127.0.0.1:1"):  # A name that it gives itself counts for nothing.
        before = node.call("status").counts["requests_refused"]
        stranger.call("pose_as", name, address)
        wait_until(
            lambda before=before: (
                stranger.call("keep_sending")
                or node.call("status").counts["requests_refused"] == before + 2
            )
        )

    for machine, ip, reason in [(stranger, far, Reason.DENIED), (member, near, Reason.COMPLETE)]:
        machine.call("open", ip, prompt(ip), {"peers": [address]})
        assert machine.call("evacuate").reason is reason
    assert node.call("status").pool.stored == 16

    (tmp_path / "secret").write_text("shared")
    secret = {"secret_file": str(tmp_path / "secret")}
    node.call("close")
    node.call("open", here, KEYS, secret)
    assert stranger.call("ask", far, address, secret) == [""] * 3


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
        raw.sendall(b"\4" + bytes([len(ready)]) + ready + b"\0\2hi")
        [heard] = wait_until(link.receive)
    link.close()
    assert (heard, heard.origin) == (Received("a:1", b"hi"), "127.0.0.1")
