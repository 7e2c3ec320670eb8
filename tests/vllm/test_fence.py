"""A server that freezes in the middle of a write, and wakes after the slots have been reused."""

import pytest

from kvpeer.lab.vllm_host import PEER_TIER, STOCK
from tests.support.waiting import wait_until
from tests.vllm.nodes import HASTY, TIERS, TRUSTING, assert_idle, meet
from tests.vllm.prompts import handoff_from, loadable, prompt, pull_from

BLOCKS, BLOCK_BYTES = 128, 1 << 20
FREEZES = 3
PATHS = {"cma": {}, "tcp": {"UCX_TLS": "tcp"}}


@pytest.fixture(params=PATHS)
def big_host(request, host):
    return lambda tier: host(tier, BLOCKS, BLOCK_BYTES, environment=PATHS[request.param])


def recover(server, client):
    wait_until(lambda: client.try_pull(server.address(), BLOCKS) == BLOCKS, timeout_s=60)
    assert_idle(server, client)


def freeze_mid_write(server, client):
    for _ in range(20):
        recover(server, client)
        if client.begin_and_freeze(server.address(), BLOCKS, server.pid):
            return
        server.thaw()
        client.finish()
    pytest.fail("the server always finished before it could be frozen")


def bytes_that_land_late(server, client):
    client.paint()
    server.thaw()
    wait_until(lambda: not server.slots_in_use(), timeout_s=60)  # Its writes have ended.
    return client.bytes_over_paint()


@pytest.mark.parametrize("server_tier", TIERS)
@pytest.mark.patient
def test_nothing_lands_after_drain_jobs(big_host, server_tier):
    server, client = big_host(TIERS[server_tier]), big_host(TRUSTING)
    server.fill(BLOCKS)
    for _ in range(FREEZES):
        freeze_mid_write(server, client)
        fences = client.status().counts.get("fences", 0)
        client.end_request()
        client.reset()

        has_window = all(peer.path != "tcp" for peer in client.status().peers)
        assert client.status().counts.get("fences", 0) == fences + has_window
        assert bytes_that_land_late(server, client) == 0
    recover(server, client)


@pytest.mark.parametrize("server_tier", TIERS)
def test_the_load_is_reported_and_its_slots_return_while_the_server_is_frozen(
    big_host, server_tier
):
    server, client = big_host(TIERS[server_tier]), big_host({**PEER_TIER, "stock_peers": True})
    server.fill(BLOCKS)
    freeze_mid_write(server, client)

    assert client.finish() < BLOCKS
    has_window = all(peer.path != "tcp" for peer in client.status().peers)
    assert client.loads()[-1].is_deferred or not has_window
    wait_until(lambda: not client.slots_in_use())
    assert bytes_that_land_late(server, client) == 0
    recover(server, client)


@pytest.mark.parametrize("producer_tier", TIERS)
@pytest.mark.patient
def test_a_fence_spares_a_healthy_kvpeer_load_and_ends_a_stock_one(engine, producer_tier):
    frozen, producer = engine(TRUSTING), engine(TIERS[producer_tier])
    client = engine({**TRUSTING, "drain_timeout_s": 0.5, "handoff_timeout_s": 600})
    meet(producer, client)
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    waiting = client.submit(tokens, decode)
    wait_until(lambda: len(client.loads()) == 2)

    frozen.run(other := prompt(20))
    client.freeze_before_next_load(frozen.pid)
    doomed = client.submit(other, pull_from(frozen.address()))
    wait_until(lambda: len(client.loads()) == 3)
    client.abort(doomed)
    wait_until(lambda: client.status().counts.get("fences"))
    if producer_tier == "kvpeer":
        producer.run(tokens, prefill)

    assert client.finish(waiting) == [loadable(tokens) if producer_tier == "kvpeer" else 0]
    frozen.thaw()
    assert_idle(frozen, producer, client)


@pytest.mark.patient
def test_a_pool_that_vllm_splits_into_several_files_is_fenced_too(host):
    server, client = host(HASTY, BLOCKS, BLOCK_BYTES), host(HASTY, 2048, BLOCK_BYTES)
    assert client.pool_files() == 2
    server.fill(BLOCKS)
    freeze_mid_write(server, client)
    client.end_request()
    client.reset()

    assert bytes_that_land_late(server, client) == 0
    recover(server, client)


def test_a_server_gets_its_pins_back_from_a_frozen_client(host):
    server, client = (host(HASTY, BLOCKS, BLOCK_BYTES, environment=PATHS["tcp"]) for _ in "sc")
    server.fill(BLOCKS)
    freeze_mid_write(server, client)
    client.freeze()
    server.thaw()

    server.reset()
    server.paint()
    client.thaw()
    assert client.finish() < BLOCKS  # It checks the bytes that it was given.
    assert_idle(server, client)
    server.fill(BLOCKS)
    recover(server, client)


@pytest.mark.patient
def test_these_tests_see_the_late_writes_of_a_client_with_no_fence(host):
    server, client = (host(STOCK, BLOCKS, BLOCK_BYTES) for _ in "sc")
    server.fill(BLOCKS)
    freeze_mid_write(server, client)
    client.end_request()
    client.reset()

    assert bytes_that_land_late(server, client) > BLOCKS * BLOCK_BYTES / 4
