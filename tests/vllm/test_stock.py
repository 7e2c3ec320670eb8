"""PeerTier and vLLM's own tier, each as the other's client."""

import pytest

from tests.support.waiting import wait_until
from tests.vllm.nodes import TIERS, TRUSTING, assert_idle, meet
from tests.vllm.prompts import BLOCK_TOKENS, blocks, handoff_from, loadable, prompt, pull_from


@pytest.fixture(
    params=[("stock", "kvpeer"), ("kvpeer", "stock")], ids=["stock_serves", "kvpeer_serves"]
)
def pair(request, engine):
    server, client = (engine(TIERS[name]) for name in request.param)
    meet(server, client)
    yield server, client
    assert_idle(server, client)
    assert not [line for node in (server, client) for line in node.warnings() if "P2P" in line]


def test_pulls_hit_wholly_partly_or_not_at_all(pair):
    server, client = pair
    whole, start = prompt(80), blocks(20)
    server.run(whole)
    server.run(start)

    assert client.run(whole, pull_from(server.address())) == loadable(whole)
    assert client.run(start + prompt(20), pull_from(server.address())) == len(start)
    assert client.run(prompt(20), pull_from(server.address())) == 0


def test_handoffs_work_with_either_leg_first(pair):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(80), handoff_from(producer.address())
    producer.run(tokens, prefill)
    assert producer.slots_in_use() == 80
    assert consumer.run(tokens, decode) == loadable(tokens)

    tokens, (prefill, decode) = prompt(80), handoff_from(producer.address())
    loads = len(consumer.loads())
    waiting = consumer.submit(tokens, decode)
    wait_until(lambda: len(consumer.loads()) > loads)
    producer.run(tokens, prefill)
    assert consumer.finish(waiting) == [loadable(tokens)]


def test_a_handoff_of_which_the_consumer_has_a_part(pair):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(40), handoff_from(producer.address())
    consumer.run(tokens[: 10 * BLOCK_TOKENS])
    producer.run(tokens, prefill)

    assert consumer.run(tokens, decode) == loadable(tokens)
    assert len(consumer.loads()[-1].keys) == 30


def test_pulls_run_both_ways_in_one_session(pair):
    one, other = pair
    for server, client in [(other, one), (one, other), (other, one)]:
        server.run(tokens := prompt(8))
        assert client.run(tokens, pull_from(server.address())) == loadable(tokens)


def test_many_pulls_at_once(pair):
    server, client = pair
    prompts = [prompt(8) for _ in range(32)]
    for tokens in prompts:
        server.run(tokens)
    ids = [client.submit(tokens, pull_from(server.address())) for tokens in prompts]
    assert [client.finish(id) for id in ids] == [[8 * BLOCK_TOKENS]] * 32


def test_the_first_pull_from_a_stock_server_hits(engine):
    server, client = engine(TIERS["stock"]), engine(TRUSTING)
    server.run(tokens := prompt(8))
    assert client.run(tokens, pull_from(server.address())) == loadable(tokens)
    assert [peer.is_stock for peer in client.status().peers] == [True]
    assert_idle(server, client)


def test_the_first_request_of_a_stock_consumer_is_served(engine):
    """It sends its fetch as soon as it is acknowledged, which may be before its own ack."""
    producer, consumer = engine(TRUSTING), engine(TIERS["stock"])
    tokens, (prefill, decode) = prompt(8), handoff_from(producer.address())
    producer.run(tokens, prefill)
    assert consumer.run(tokens, decode) == loadable(tokens)
    assert_idle(producer, consumer)


@pytest.mark.parametrize(
    ("names", "blocks_loaded"), [(("stock", "kvpeer"), 0), (("kvpeer", "stock"), 8)], ids=str
)
def test_a_consumer_that_comes_after_the_offer_has_expired(engine, names, blocks_loaded):
    producer, consumer = (engine({**TIERS[name], "unbound_store_timeout_s": 1}) for name in names)
    tokens, (prefill, decode) = prompt(8), handoff_from(producer.address())
    producer.run(tokens, prefill)
    assert_idle(producer)

    assert consumer.run(tokens, decode) == blocks_loaded * BLOCK_TOKENS
    assert_idle(producer, consumer)


@pytest.mark.parametrize("names", [("stock", "kvpeer"), ("kvpeer", "stock")], ids="-".join)
@pytest.mark.patient
def test_an_aborted_handoff_leaves_nothing_behind(engine, names):
    producer, consumer = (engine(TIERS[name]) for name in names)
    tokens, (prefill, decode) = prompt(400), handoff_from(producer.address())
    producer.pause()
    id = producer.submit(tokens, prefill)
    while not producer.leftovers().get("jobs"):
        producer.step()
    waiting = consumer.submit(tokens, decode)
    wait_until(lambda: consumer.loads() and consumer.pool_has_data())
    producer.abort(id)
    producer.pause(False)

    assert consumer.finish(waiting) == [0]
    assert_idle(producer, consumer)


@pytest.mark.patient
def test_a_frozen_stock_producer_is_given_up_when_its_connection_drops(engine):
    producer = engine(TIERS["stock"])
    consumer = engine({**TIERS["kvpeer"], "peer_timeout_s": 4, "handoff_timeout_s": 600})
    meet(producer, consumer)
    consumer.freeze_before_next_load(producer.pid)

    assert consumer.run(prompt(8), handoff_from(producer.address())[1]) == 0
    assert [job.is_deferred for job in consumer.loads() if len(job.keys) == 8] == [True]
    assert consumer.status().loads["unreachable"] >= 1


def test_a_consumer_that_loads_nothing_releases_a_stock_producer(engine):
    producer = engine({**TIERS["stock"], "unbound_store_timeout_s": 600})
    consumer = engine(TRUSTING)
    tokens, (prefill, decode) = prompt(8), handoff_from(producer.address())
    consumer.run(tokens)
    producer.run(tokens, prefill)
    assert producer.slots_in_use() == 8

    assert consumer.run(tokens, decode) == loadable(tokens)
    assert_idle(producer, consumer)
    assert consumer.loads() == []


@pytest.mark.parametrize("names", [("stock", "kvpeer"), ("kvpeer", "stock")], ids="-".join)
def test_a_peer_with_another_hash_seed_is_refused(engine, names):
    server = engine(TIERS[names[0]], environment={"PYTHONHASHSEED": "1"})
    client = engine(TIERS[names[1]], environment={"PYTHONHASHSEED": "2"})
    ours = server if names[0] == "kvpeer" else client
    server.run(tokens := prompt(8))

    assert client.run(tokens, pull_from(server.address())) == 0
    wait_until(lambda: any("hash_seed" in line for line in ours.warnings()))
    assert_idle(server, client)


@pytest.mark.parametrize("names", [("stock", "kvpeer"), ("kvpeer", "stock")], ids="-".join)
@pytest.mark.parametrize("path", ["cma", "tcp"])
def test_a_pull_of_many_slices(host, names, path):
    environment = {"UCX_TLS": "tcp"} if path == "tcp" else {}
    server, client = (host(TIERS[name], 160, 1 << 20, environment=environment) for name in names)
    server.fill(150)
    client.connect(server.address())

    assert client.try_pull(server.address(), 160) == 150
    assert_idle(server, client)
