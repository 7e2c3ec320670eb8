"""Which path two nodes take, and which ports they open for it."""

import socket
import threading
from contextlib import suppress

import psutil
import pytest

from kvpeer.child import Child
from kvpeer.contents import block_for
from kvpeer.lab.namespaces import Host
from p2p import open_transport
from tests.support.caches import BLOCK_BYTES, LAYOUT, load, put
from tests.support.waiting import wait_until
from tiering import Parts, Reason, Tier
from transports import plane
from transports.faults import Fault, FaultyTransport, Plan, Rule
from transports.nixl.agent import Agent, NixlError

KEYS = [b"key %d" % number for number in range(8)]


def path_of(client, server, keys=KEYS):
    client.clear()
    assert load(client, keys, server.address).reason is Reason.COMPLETE
    [peer] = [peer for peer in client.status().peers if peer.address == server.address]
    return peer.path, peer.path_reason


@pytest.mark.parametrize(
    ("of_server", "of_client", "path", "reason"),
    [
        ({}, {}, "cma", "share a host"),
        ({}, {"allow_cma": False}, "tcp", "has no RDMA"),
        ({}, {"stock_peers": True}, "tcp", "has no RDMA"),
        ({"stock_peers": True}, {}, "tcp", "has no RDMA"),
        ({"stock_peers": True}, {"stock_peers": True}, "cma", "share a host"),
    ],
)
def test_both_sides_name_the_path_and_the_reason(node, of_server, of_client, path, reason):
    server, client = node(8, **of_server), node(8, **of_client)
    put(server, KEYS)
    taken, why = path_of(client, server)
    assert taken == path and reason in why
    assert [(peer.path, peer.path_reason) for peer in server.status().peers] == [(taken, why)]


def test_a_nixl_that_does_not_start_leaves_tcp(node, monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "cma")  # It cannot connect by itself.
    put(server := node(8), KEYS)
    assert path_of(node(8), server)[0] == "tcp"
    assert "not using NIXL" in caplog.text


def test_no_load_waits_for_a_registration(node, monkeypatch):
    """Each side replaces an agent after a failed write, and neither can finish doing so."""
    monkeypatch.setattr(plane, "RETRY_DIRECT_S", 0)
    server, unlucky, bystander = node(8, num_threads=1), node(16), node(8)
    put(server, KEYS)
    assert path_of(bystander, server)[0] == "cma"
    may_register, registering, register = threading.Event(), [], Agent._register

    def slowly(self, *region):
        registering.append(self)
        may_register.wait()
        register(self, *region)

    def fail(self, handle):
        raise NixlError("injected fault")

    monkeypatch.setattr(Agent, "_register", slowly)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Agent, "post", fail)
            assert load(unlucky, KEYS[:1], server.address).reason is Reason.TRANSFER_FAILED
        wait_until(lambda: len(registering) == 2)
        assert load(unlucky, KEYS, server.address).reason is Reason.COMPLETE
        path, why = path_of(bystander, server)
        assert path == "tcp" and "being replaced" in why
    finally:
        may_register.set()
    wait_until(lambda: path_of(bystander, server)[0] == "cma")
    wait_until(lambda: path_of(unlucky, server)[0] == "cma")


def test_slots_come_back_from_a_load_over_tcp_with_no_fence(node):
    def stalling(*arguments):
        return FaultyTransport(open_transport(*arguments), Plan([Rule(Fault.STALL)]))

    server = node(8, parts=Parts(transport=stalling), drain_timeout_s=0.01)
    client = node(8, allow_cma=False, drain_timeout_s=600)
    put(server, KEYS)
    with client.load(KEYS, server.address) as loading:
        assert loading.result().reason is Reason.STALLED
        assert loading.wait_until_retired(30)
    assert "fences" not in client.status().counts


def test_a_range_with_no_free_port_is_named(node, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("UCX_TCP_PORT_RANGE", port := str(taken.getsockname()[1]))
        with pytest.raises(RuntimeError, match=f"UCX_TCP_PORT_RANGE={port}"):
            node(8, stock_peers=True)
        put(server := node(8), KEYS)
        assert path_of(node(8), server)[0] == "cma"


class Alone(Host):
    """A host where every port and every packet is the test's own."""

    def ports(self, settings, taken=()):
        others = [socket.create_server(("127.0.0.1", port)) for port in taken]
        with Tier(LAYOUT, BLOCK_BYTES, listen="127.0.0.1:5710", **settings):
            ports = {each.laddr.port for each in psutil.Process().net_connections("inet")}
        for other in others:
            other.close()
        return ports - set(taken)

    def blocks_in_a_capture(self, of_server, of_client):
        with (
            Tier(LAYOUT, 8 * BLOCK_BYTES, allow_cma=False, **of_server) as server,
            Tier(LAYOUT, 8 * BLOCK_BYTES, allow_cma=False, **of_client) as client,
            socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap,
        ):
            tap.setsockopt(socket.SOL_SOCKET, 33, 16 << 20)  # SO_RCVBUFFORCE
            put(server, KEYS)
            assert path_of(client, server)[0] == "tcp"
            capture = b""
            with suppress(BlockingIOError):
                while True:
                    capture += tap.recv(1 << 17, socket.MSG_DONTWAIT)
        assert len(capture) > 8 * BLOCK_BYTES
        return sum(block_for(key, BLOCK_BYTES).tobytes()[64:96] in capture for key in KEYS)


@pytest.fixture(scope="module")
def alone(namespaces):
    with Child(Alone, environment={"UCX_TLS": "all"}) as host:
        yield host


def test_a_node_has_two_ports_unless_it_has_stock_peers(alone):
    assert alone.call("ports", {}) == {5710, 6710}
    assert alone.call("ports", {"data_port_offset": 1}) == {5710, 5711}
    assert len(alone.call("ports", {}, [6710])) == 2
    assert alone.call("ports", {"stock_peers": True}) > {5710, 6710}


def test_with_a_secret_a_capture_holds_no_block_unless_both_turn_encryption_off(alone, tmp_path):
    (tmp_path / "secret").write_text("a secret")
    on = {"secret_file": tmp_path / "secret"}
    off = {**on, "encrypt": False}
    pairs = [(on, on), (on, off), (off, on), (off, off)]
    assert [alone.call("blocks_in_a_capture", *pair) for pair in pairs] == [0, 0, 0, len(KEYS)]
