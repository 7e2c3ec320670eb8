"""A block lands only where its receiver expects it, and only from a party that it admits."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.caches import load, put
from tests.support.waiting import wait_until
from tests.transports.tcp.planes import Ticketing, open_plane
from transports import Outcome, conformance, descriptors, sockets
from transports.data import Reach
from transports.tcp import receiver, sender
from transports.tcp.connection import HEADER, PLAIN, digest

OLD, NEW = b"the old secret", b"the new secret"
KINDS = {
    "plain": ((), {}),
    "encrypted": ([OLD], {}),
    "authenticated": ([OLD], {"encrypt": False}),
    "cma": ((), {"allow_cma": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_data_plane_conforms(kind):
    windows, (secrets, options) = {}, KINDS[kind]

    def factory(pools, size):
        return [Ticketing(open_plane(pool, size, **options), windows, secrets) for pool in pools]

    assert conformance.run(factory) == {}


@pytest.mark.parametrize("block_len", [64, 300_001, 3 << 20])
def test_the_receiver_chooses_the_slots(side, block_len):
    client, server = side(block_len=block_len), side(block_len=block_len, fill=1)
    client.expect("a", [7, 2, 6, 3, 5])
    ending = server.write(client, "a", count=4, start=1)
    assert (ending.outcome, ending.path.name) == (Outcome.DONE, "tcp")
    assert client.written() == [2, 3, 5, 6]
    assert client.memory[:].count(1) == 4 * block_len


@pytest.mark.parametrize(
    ("ticket", "write"),
    [("b", {"start": 1}), ("a", {}), ("a", {"start": 2}), ("a", {"start": 1, "block_len": 8})],
    ids=["unknown", "repeated", "past-the-end", "other-size"],
)
def test_a_write_that_is_not_expected_changes_nothing(side, ticket, write):
    client, server = side(), side(fill=1)
    client.expect("a", [4, 5])
    assert server.write(client, "a").outcome is Outcome.DONE
    client.memory[:] = bytes(len(client.memory))
    assert server.write(client, ticket, **write).outcome is Outcome.BROKEN
    assert client.written() == []
    assert server.write(client, "a", start=1).outcome is Outcome.DONE


def dial(to, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", to.reach.port), 30, (source, 0))


def begin_write(connection, ticket, blocks):
    connection.sendall(PLAIN + HEADER.pack(digest(ticket), 0, 2, 4096) + b"\1" * 4096 * blocks)


def await_hang_up(connection):
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass


def test_revoking_a_ticket_stops_a_write_half_way(side):
    client = side()
    client.expect("a", [0, 1])
    with dial(client) as connection:
        begin_write(connection, "a", blocks=1)
        wait_until(client.written)
        client.plane.revoke("a")
        with suppress(ConnectionError):
            connection.sendall(b"\1" * 4096)
        await_hang_up(connection)
    assert client.written() == [0]


@pytest.mark.parametrize("rule", [{"secrets": [OLD]}, {"allow": ["127.0.0.1"]}], ids=str)
def test_a_stranger_who_knows_a_ticket_changes_nothing(side, rule):
    client = side(**rule)
    client.expect("a", [0, 1])
    with suppress(ConnectionError), dial(client, "127.0.0.2") as connection:
        begin_write(connection, "a", blocks=2)
        await_hang_up(connection)
    wait_until(lambda: client.admission.counts["connections_refused"])
    assert client.written() == []


@pytest.mark.parametrize("encrypt", [True, False])
@pytest.mark.parametrize(
    ("ours", "theirs", "outcome"),
    [
        ([OLD], [OLD, NEW], Outcome.DONE),
        ([OLD, NEW], [NEW, OLD], Outcome.DONE),
        ([NEW, OLD], [NEW], Outcome.DONE),
        ([OLD], [NEW], Outcome.REFUSED),
        ([OLD], [NEW, OLD], Outcome.REFUSED),
        ([OLD], [], Outcome.REFUSED),
    ],
)
def test_both_sides_must_prove_a_secret_of_the_others(side, ours, theirs, outcome, encrypt):
    for of_client, of_server in [(ours, theirs), (theirs, ours)]:
        client, server = side(of_client, encrypt=encrypt), side(of_server, fill=1)
        client.expect("a", [0])
        assert server.write(client, "a").outcome is outcome
        assert bool(client.written()) == (outcome is Outcome.DONE)


def test_a_silent_crowd_does_not_keep_a_member_out(side):
    client, server = side([OLD]), side([OLD], fill=1)
    crowd = [dial(client, "127.0.0.2") for _ in range(receiver.MAX_WAITING + 8)]
    await_hang_up(crowd[0])
    client.expect("a", [0])
    assert server.write(client, "a").outcome is Outcome.DONE
    for connection in crowd:
        connection.close()


def test_streams_are_bounded_and_close_when_their_target_leaves(side):
    client, server = side(), side(fill=1)
    for ticket in map(str, range(64)):
        client.expect(ticket, [0])
    writes = [server.submit(client, ticket) for ticket in map(str, range(64))]
    assert {server.ending(write).outcome for write in writes} == {Outcome.DONE}
    connections = client.plane._receiver._connections
    assert 1 <= len(connections) <= sender.MAX_STREAMS
    server.plane.detach(client.endpoint)
    wait_until(lambda: not connections)


def test_a_write_stops_moving_when_its_target_stops_reading(side, monkeypatch):
    readings, read = [], sockets._tcp_info
    monkeypatch.setattr(
        sockets, "_tcp_info", lambda *of: readings.append(read(*of)) or readings[-1]
    )
    server = side(block_len=8 << 20)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        deaf = server.place._replace(reach=Reach(listener.getsockname()[1], no_rdma="none"))
        write = server.submit(deaf, "a", count=8)
        with listener.accept()[0] as connection:
            connection.sendall(PLAIN)

            def is_full():
                server.story(write)
                return len(readings) > 16 and len(set(readings[-16:])) == 1

            wait_until(is_full)
            said, until = len(server.story(write)), len(readings) + 4
            wait_until(lambda: is_full() and len(readings) > until)
            assert len(server.story(write)) == said
            server.plane.fence_writes([write])
            assert server.ending(write).outcome is Outcome.BROKEN


def test_a_first_contact_does_not_look_at_every_descriptor(node, monkeypatch):
    put(server := node(1), [b"key"])
    client, calls, fcntl = node(1), [], descriptors._libc.fcntl
    monkeypatch.setattr(
        descriptors._libc, "fcntl", lambda fd, *_: calls.append(fd) or fcntl(fd, *_)
    )
    with Path(os.devnull).open() as file:
        assert load(client, [b"key"], server.address).fetched == 1
        assert calls and file.fileno() not in calls
