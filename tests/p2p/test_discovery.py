"""The `peers` setting, and the forms that need no server."""

import socket
import sys

import pytest

from p2p.discovery import dns, open_discovery
from p2p.discovery.dns import DnsDiscovery
from tests.support.waiting import wait_until
from transports.address import Address


def discover(peers, address="127.0.0.1:7000"):
    return open_discovery(peers, address=address, held_keys=None)


@pytest.mark.parametrize("peers", ["", (), [], " ", [""], ","])
def test_no_peers_means_nobody(peers):
    replies = []
    discover(peers).candidates([b"key"], replies.append)
    assert replies == [[]]


@pytest.mark.parametrize(
    "peers",
    [
        "b:1,127.0.0.1:7000,[::1]:2",
        " b:1 , [::1]:2, b:1,\n",
        ["b:1", "[::1]:2", "127.0.0.1:7000"],
        ("b:1,[::1]:2",),
    ],
)
def test_a_list_names_each_peer_once_and_never_this_node(peers):
    discovery = discover(peers)
    replies = []
    discovery.candidates([b"key"], replies.append)
    assert replies == [["b:1", "[::1]:2"]]
    assert discovery.members() == ["b:1", "[::1]:2"]


@pytest.mark.parametrize(
    ("peers", "expected"),
    [
        ("a-1:1-2,[::1]:3-4,a-1:2,b:5-5", ["a-1:1", "a-1:2", "[::1]:3", "[::1]:4", "b:5"]),
        ("127.0.0.1:6999-7001", ["127.0.0.1:6999", "127.0.0.1:7001"]),
        ("dns://localhost:6999-7001", ["127.0.0.1:6999", "127.0.0.1:7001"]),
    ],
)
def test_a_range_names_each_port_and_so_this_nodes_siblings(peers, expected):
    discovery = discover(peers)
    assert discovery.members() == expected
    discovery.close()


@pytest.mark.parametrize(
    ("peers", "cause"),
    [
        ("a:1,b", "port is missing"),
        ("a:70000", "65535"),
        ("a:0", "dialled"),
        ("a:0-3", "dialled"),
        ("a:9-8", "upwards"),
        ("a:1-257", "at most 256 ports"),
        ("dns://localhost:5710-57170", "at most 256 ports"),
        ("a:65535-65536", "65535"),
        ("a:1-", "must be a number"),
        ("a:1-2-3", "must be a number"),
        ("0.0.0.0:7000", "dialled"),
        ("dns://localhost", "port is missing"),
        ("http://a:1", "one dns://name:port"),
        (["dns://localhost:1", "a:1"], "one dns://name:port"),
        ("redis://", "expected redis://"),
        ("redis://127.0.0.1:port", "expected redis://"),
        ("redis://127.0.0.1:1/name", "expected redis://"),
        ("redis://127.0.0.1:1?colour=red", "expected redis://"),
    ],
)
def test_a_bad_value_names_the_setting_and_the_cause(peers, cause):
    with pytest.raises(ValueError, match=f"bad setting 'peers': .*{cause}"):
        discover(peers)


@pytest.mark.parametrize(
    "peers",
    [
        "redis://:hunter2/x@127.0.0.1:1",
        "redis://127.0.0.1:1?hunter2@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:port",
        "redis:/:hunter2,x@127.0.0.1:1",
        "user:hunter2,x@127.0.0.1:1",
        "dns://:hunter2@localhost:1",
        ["redis://:hunter2@127.0.0.1:1", "a:1"],
    ],
)
def test_an_error_never_quotes_a_password(peers):
    with pytest.raises(ValueError, match="'peers'") as caught:
        discover(peers)
    assert "hunter2" not in str(caught.value)


def test_redis_without_its_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ValueError, match="pip install redis"):
        discover("redis://127.0.0.1:1")


@pytest.mark.parametrize(
    ("own", "expected"),
    [("127.0.0.1:7001", ["127.0.0.1:7000"]), ("127.0.0.1:7000", []), ("localhost:7000", [])],
)
def test_dns_is_resolved_by_the_time_it_is_open(own, expected):
    discovery = discover("dns://localhost:7000", own)
    assert discovery.members() == expected
    discovery.close()


@pytest.mark.parametrize(
    ("own", "expected"),
    [("10.0.0.1:7", "10.0.0.2:7"), ("[fd00::1]:7", "[fd00::2]:7"), ("pod-1:7", "10.0.0.2:7")],
)
def test_dns_counts_a_dual_stack_node_once_and_skips_this_one(own, expected):
    zone = {"fleet": ["fd00::1", "10.0.0.1", "fd00::2", "10.0.0.2"], "pod-1": ["10.0.0.1"]}
    discovery = DnsDiscovery("fleet", range(7, 8), Address.parse(own), zone.__getitem__)
    assert discovery.members() == [expected]
    discovery.close()


def test_dns_follows_changes_and_keeps_the_last_answer_through_failures(monkeypatch):
    monkeypatch.setattr(dns, "RESOLVE_EVERY_S", 0.005)
    zone = {"fleet": ["10.0.0.2"]}
    failures = []

    def resolve(host):
        if ips := zone.get(host):
            return ips
        failures.append(host)
        raise socket.gaierror("no such name")

    discovery = DnsDiscovery("fleet", range(7, 8), Address("10.0.0.1", 7), resolve)
    zone.clear()
    wait_until(lambda: len(failures) > 2)
    assert discovery.members() == ["10.0.0.2:7"]
    zone["fleet"] = ["10.0.0.4", "10.0.0.3"]
    wait_until(lambda: discovery.members() == ["10.0.0.3:7", "10.0.0.4:7"])
    discovery.close()
