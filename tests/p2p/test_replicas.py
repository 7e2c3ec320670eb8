"""Finding data-parallel replicas, with real listeners. Ports are offsets from a reserved one."""

import socket
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from p2p import Settings
from p2p.discovery import open_discovery, replicas
from tests.support.ports import reserved_ports
from tests.support.waiting import wait_until
from transports.admission import Admission
from transports.zmq import ZmqLink

HERE, THERE = 0, 10  # The first ports of two servers, each with four replicas.


class Fleet:
    def __init__(self, stack, monkeypatch):
        self._stack, self._first = stack, stack.enter_context(reserved_ports(15))
        self._knocks, knock = Counter(), replicas.knock

        def count(peer, *rest):
            self._knocks[peer] += 1
            return knock(peer, *rest)

        monkeypatch.setattr(replicas, "knock", count)
        monkeypatch.setattr(replicas, "LOOK_EVERY_S", 0.01)

    def at(self, *offsets):
        return [f"127.0.0.1:{self._first + offset}" for offset in offsets]

    def listen(self, *offsets, **options):
        links = [ZmqLink(address, **options) for address in self.at(*offsets)]
        return [self._stack.enter_context(closing(link)) for link in links]

    def occupy(self, offset):
        self._stack.enter_context(socket.create_server(("127.0.0.1", self._first + offset)))

    def join(self, peers, index=0, **settings):
        [own] = self.at(HERE + index)
        find = replicas.finding_replicas(Settings(listen=own, peers=peers, **settings), index, 4)
        node = find(peers, address=own, held_keys=None)
        return self._stack.enter_context(closing(node))

    def knocks(self, offset):
        return self._knocks[self.at(offset)[0]]

    def expect(self, node, *offsets):
        """The members are these, and still are after another whole look."""
        expected = sorted(self.at(*offsets))
        wait_until(lambda: sorted(node.members()) == expected)
        before = self.knocks(HERE + 3)
        wait_until(lambda: self.knocks(HERE + 3) >= before + 2)
        assert sorted(node.members()) == expected


@pytest.fixture
def fleet(monkeypatch):
    with ExitStack() as stack:
        yield Fleet(stack, monkeypatch)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("named", [(THERE,), (HERE, THERE), (HERE, HERE + 1, THERE)])
def test_one_port_finds_every_replica_and_the_siblings(fleet, index, named):
    fleet.listen(HERE + 1 - index, HERE + 4, THERE, THERE + 1, THERE + 3, THERE + 4)
    node = fleet.join(tuple(fleet.at(*named)), index)
    fleet.expect(node, HERE + 1 - index, THERE, THERE + 1, THERE + 3)


@pytest.mark.parametrize("index", [0, 1])
def test_dns_finds_the_siblings(fleet, index):
    fleet.listen(HERE + 1 - index, HERE + 2)
    node = fleet.join(fleet.at(HERE)[0].replace("127.0.0.1", "dns://localhost"), index)
    fleet.expect(node, HERE + 1 - index, HERE + 2)


def test_indexes_that_run_on_other_hosts_are_no_members(fleet):
    fleet.listen(THERE + 2, THERE + 3, admission=Admission(secrets=[b"the fleet's"]))
    fleet.expect(fleet.join(tuple(fleet.at(HERE, THERE)), index=1), THERE + 2, THERE + 3)


def test_an_absent_host_a_late_replica_and_a_dead_one_are_all_members(fleet):
    node = fleet.join(tuple(fleet.at(THERE)))
    fleet.expect(node, THERE)
    first, _ = fleet.listen(THERE, THERE + 1)
    fleet.expect(node, THERE, THERE + 1)
    first.close()
    fleet.expect(node, THERE, THERE + 1)


def test_a_replica_that_is_named_is_a_member_though_it_never_starts(fleet):
    fleet.listen(THERE + 1)
    fleet.expect(fleet.join(tuple(fleet.at(THERE, THERE + 1, THERE + 2))), *range(THERE, THERE + 3))


def test_another_service_on_a_replicas_port_is_no_member(fleet):
    fleet.listen(THERE, THERE + 2)
    fleet.occupy(THERE + 1)
    fleet.expect(fleet.join(tuple(fleet.at(THERE))), THERE, THERE + 2)


def test_ports_are_tried_only_within_the_allow_list(fleet):
    fleet.listen(THERE, THERE + 1)
    node = fleet.join(tuple(fleet.at(THERE)), allow=("127.0.0.2",))
    wait_until(lambda: fleet.knocks(THERE) > 2)
    assert node.members() == fleet.at(THERE)


@pytest.mark.parametrize(("peers", "count"), [("a:1", 1), ((), 4), ("redis://a", 4)])
def test_nothing_is_tried_without_replicas_or_beside_a_directory(peers, count):
    assert replicas.finding_replicas(Settings(peers=peers), 0, count) is open_discovery
