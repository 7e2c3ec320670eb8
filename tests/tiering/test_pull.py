"""Pulls from a peer in another process, over real NIXL and ZMQ."""

from contextlib import ExitStack

import pytest

from kvpeer.child import Child
from p2p.core.messages import PING_KEY
from tests.support.handoff import WAIT_S, BlockSide, prompt
from tests.support.patience import PATIENT
from tests.support.waiting import wait_until
from tiering import Reason
from transports.faults import Fault, Rule

BLOCK_BYTES = 256 << 10  # So a slice is one block at first, and a few later.
SLOTS = 64


class Server(BlockSide):
    def open_handles(self):
        return self.transport._inner.nixl.open_handles


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    def serve(keys, block_bytes=BLOCK_BYTES, **settings):
        server = stack.enter_context(Child(Server))
        server.address = server.call("start", block_bytes, SLOTS, settings)
        server.call("put", keys)
        return server

    return serve


@pytest.fixture(params=["CMA", "TCP"])
def connect(request, stack):
    def connect(**settings):
        client = BlockSide()
        client.start(BLOCK_BYTES, SLOTS, {"allow_cma": request.param == "CMA", **settings})
        stack.callback(client.close)
        return client

    return connect


def pull(client, keys, server, **options):
    with client.tier.load(keys, server.address, **options) as load:
        result = load.result(WAIT_S)
        assert client.intact(keys) == result.usable
    return result


def start_stalled_pull(client, keys, server):
    """Exactly the first block arrives."""
    server.call("inject", Rule(Fault.STALL, skip=1))
    load = client.tier.load(keys, server.address)
    wait_until(lambda: load.progress)
    return load


def test_the_first_request_gets_every_byte_up_to_the_first_miss(serve, connect):
    keys = prompt("a", 40)
    server, client = serve(keys[:32]), connect()
    whole = pull(client, keys[:24], server)
    assert (whole.reason, whole.usable, whole.fetched) == (Reason.COMPLETE, 24, 24)
    longer = pull(client, keys, server)
    assert (longer.reason, longer.usable, longer.fetched) == (Reason.MISS, 32, 8)
    assert client.tier.lookup(keys, server.address).result(WAIT_S).hits == [True] * 32 + [False] * 8

    client.tier.memory[:] = 255
    with client.tier.load([PING_KEY], server.address) as ping:
        assert ping.result(WAIT_S).usable == 1
        with client.tier.get([PING_KEY]) as blank:
            assert not blank[0].any()
    client.await_idle()
    server.call("await_idle")


@pytest.mark.slow
def test_a_failed_submission_ends_the_load_with_no_timeout_and_leaks_nothing(serve, connect):
    keys = prompt("a")
    server, client = serve(keys, **PATIENT), connect(**PATIENT)
    for fault in (Fault.REFUSE, Fault.BREAK, Fault.RAISE_AFTER_SUBMIT):
        server.call("inject", Rule(fault, skip=1, times=1))
        result = pull(client, keys, server)
        assert result.reason is Reason.TRANSFER_FAILED
        assert 0 < result.usable < len(keys)
        server.call("await_idle")
        wait_until(lambda: server.call("open_handles") == 0)
        client.tier.clear()
        client.await_idle()
        assert pull(client, keys, server).reason is Reason.COMPLETE
        client.tier.clear()


def assert_quarantine_unless_tcp(client, load):
    if not client.tier.settings.allow_cma:
        assert load.wait_until_retired(WAIT_S)
    assert client.status().pool.quarantined == (7 if client.tier.settings.allow_cma else 0)


@pytest.mark.slow
def test_a_dead_peer_leaves_its_prefix_and_its_successor_is_picked_up(serve, connect):
    keys = prompt("a")
    server, client = serve(keys, **PATIENT), connect(**PATIENT)
    with start_stalled_pull(client, keys, server) as load:
        server.kill()
        result = load.result(WAIT_S)
    assert (result.reason, result.usable, client.intact(keys)) == (Reason.UNREACHABLE, 1, 1)
    assert_quarantine_unless_tcp(client, load)

    successor = serve(keys, listen=server.address)
    assert pull(client, keys, successor).reason is Reason.COMPLETE


@pytest.mark.slow
def test_a_frozen_peer_leaves_its_prefix_and_its_slots_wait_for_evidence(serve, connect):
    keys = prompt("a")
    server, client = serve(keys, **PATIENT), connect(**PATIENT | {"stall_timeout_s": 3})
    with start_stalled_pull(client, keys, server) as load:
        server.freeze()
        result = load.result(WAIT_S)
        assert (result.reason, result.usable, client.intact(keys)) == (Reason.STALLED, 1, 1)
        assert_quarantine_unless_tcp(client, load)
        assert pull(client, keys, server).reason is Reason.PEER_DOWN

        server.thaw()
        server.call("inject")
        assert load.wait_until_retired(WAIT_S)
    assert "fences" not in client.status().counts
    assert pull(client, keys, server).reason is Reason.COMPLETE


def test_loads_share_blocks_and_each_ends_by_itself(serve, connect):
    keys = prompt("a", 12)
    server, client = serve(keys, **PATIENT), connect(**PATIENT)
    with start_stalled_pull(client, keys[:8], server) as first:
        timed_out = pull(client, keys[:8], server, timeout_s=0.05)
        assert (timed_out.reason, timed_out.usable) == (Reason.TIMEOUT, 1)
        with client.tier.load(keys, server.address) as second:
            first.cancel()
            assert (first.result(WAIT_S).reason, first.result().usable) == (Reason.CANCELLED, 1)
            server.call("inject")
            assert second.result(WAIT_S).reason is Reason.COMPLETE
    assert client.intact(keys) == 12
    assert server.call("status").counts["blocks_sent"] == 12
    client.await_idle()


def test_a_peer_with_other_blocks_is_a_miss_with_both_values(serve, connect):
    result = pull(connect(), prompt("a"), serve(prompt("a"), block_bytes=4096))
    assert result.reason is Reason.MISS
    assert f"block_bytes is {BLOCK_BYTES} here and 4096 there" in result.detail
