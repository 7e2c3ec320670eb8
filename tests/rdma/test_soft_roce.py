"""Real verbs, on a software device. Emulation is slow, so no timeout of a node's may end."""

import re
from contextlib import ExitStack, closing

import pytest

from tests.rdma.guests import Guest, build_image, obstacle
from tests.rdma.inside import KEYS, LAYOUT
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PACKETS = len(KEYS) * LAYOUT.block_bytes // 4096  # In one load.
WAIT_S = 200


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    if why := obstacle():
        pytest.skip(why)
    build_image(work := tmp_path_factory.mktemp("guests"))
    with ExitStack() as stack:
        guests = [stack.enter_context(closing(Guest(work, number))) for number in (1, 2)]
        assert [guest.answer() for guest in guests] == ["ready"] * 2
        yield guests
        for guest in guests:  # Two copies of libibverbs can crash a process as it exits.
            assert "exit status 0" in guest.shut_down()


@pytest.fixture
def client(guests):
    return guests[0]


@pytest.fixture
def server(guests):
    guests[1].address = guests[1].open(guests[1].ip, holds=True)
    return guests[1]


def await_rdma(client, server):
    wait_until(lambda: client.load(server.address)[0] == "rdma", WAIT_S)


def await_packets(server, unless=lambda: False):
    enough = server.packets("sent") + 16  # More than idle connections send.
    wait_until(lambda: server.packets("sent") > enough or unless(), WAIT_S)


def late_bytes(client, server):
    """Abandon a load whose packets are being lost, and let them through after the fence."""
    await_rdma(client, server)
    client.block_rdma(True)
    client.begin_load(server.address)
    await_packets(server)
    client.abandon_load_and_paint()
    client.block_rdma(False)
    for _ in range(2):  # By the second repeat, the first has arrived.
        await_packets(server, unless=lambda: not server.status().pool.pinned)
    return client.unpainted_bytes()


def test_blocks_go_by_tcp_while_rdma_is_blocked_and_then_over_the_device(client, server):
    assert client.doctor(client.ip) == ("ok", "NIXL opened rxe0:1")
    client.open(client.ip)
    client.block_rdma(True)
    before = client.packets("rcvd")
    for _ in range(2):
        path, why = client.load(server.address)
        assert path == "tcp" and "RDMA" in why
    assert client.packets("rcvd") == before
    client.block_rdma(False)
    await_rdma(client, server)
    before = client.packets("rcvd")
    assert client.load(server.address) == ("rdma", "both have RDMA")
    assert client.packets("rcvd") >= before + PACKETS
    assert client.listening_ports() == 2


def test_bytes_land_late_if_the_fence_keeps_the_old_agent(client, server):
    client.open(client.ip, drain_timeout_s=0.1)
    client.keep_old_agents(True)
    assert late_bytes(client, server) > 0


def test_a_low_limit_is_named_and_the_amount_that_it_names_is_enough_for_a_fence(client, server):
    client.open(client.ip, locked_mib=8)
    path, why = client.load(server.address)
    assert path == "tcp" and "`ulimit -l` is 8 MiB" in why
    assert client.doctor(client.ip)[0] == "warn"

    needed_mib = int(re.search(r"must lock (\d+) MiB", why)[1])
    client.open(client.ip, locked_mib=needed_mib, drain_timeout_s=0.1)
    assert late_bytes(client, server) == 0
    await_rdma(client, server)
