"""Several prefills under one hand-off id, as a request with several prompts has."""

import pytest

from tests.support.caches import BLOCK_BYTES, LAYOUT, intact, put
from tests.support.handoff import WAIT_S, prompt
from tests.support.waiting import wait_until
from tiering import Reason

PROMPTS = [prompt(name, 4) for name in "abcd"]
SLOTS = 32


@pytest.fixture
def producer(open_tier):
    return open_tier(LAYOUT, SLOTS * BLOCK_BYTES)


@pytest.fixture
def offers(producer):
    return [producer.offer("batch", will_end=True) for _ in PROMPTS]


def prefill(producer, offer, keys):
    put(producer, keys)
    with offer:
        assert offer.add(keys) == len(keys)
        offer.seal()  # Leaving seals it again.


def ending(consumer, load, keys):
    with load:
        return load.result(WAIT_S).reason, intact(consumer, keys)


def await_idle(producer):
    wait_until(lambda: not (status := producer.status()).pool.pinned + status.tables["offers"])


@pytest.mark.parametrize("where", ["a peer", "the same node"])
def test_each_waiting_consumer_gets_its_blocks_though_one_prefill_aborts(
    producer, offers, node, where
):
    consumer = node(SLOTS) if where == "a peer" else producer
    loads = [consumer.claim(offers[0].remote, keys) for keys in PROMPTS]
    if where == "a peer":
        wait_until(lambda: producer.status().tables["server_rounds"] == 4)

    offers[0].abort()
    offers[0].abort()
    for offer, load, keys in list(zip(offers, loads, PROMPTS, strict=True))[1:]:
        prefill(producer, offer, keys)
        assert ending(consumer, load, keys) == (Reason.COMPLETE, 4)

    assert ending(consumer, loads[0], PROMPTS[0]) == (Reason.MISS, 0)
    await_idle(producer)


def test_the_first_consumer_to_finish_leaves_the_blocks_of_the_others_pinned(
    producer, offers, node
):
    consumer = node(SLOTS)
    for offer, keys in zip(offers, PROMPTS, strict=True):
        prefill(producer, offer, keys)

    for offer, keys in zip(offers, PROMPTS, strict=True):
        put(producer, prompt(f"after {keys[0]}", SLOTS))  # It evicts all that is not pinned.
        assert ending(consumer, consumer.claim(offer.remote, keys), keys) == (Reason.COMPLETE, 4)
        # Messages keep their order, so the answer shows that the release has arrived.
        consumer.lookup(keys, producer.address).result(WAIT_S)
    await_idle(producer)


def test_an_abort_after_a_seal_unpins_once_no_other_prefill_stands(producer, offers):
    for offer, keys in zip(offers, PROMPTS, strict=True):
        prefill(producer, offer, keys)
    for offer in offers[:3] * 2:
        offer.abort()
    assert producer.status().pool.pinned == 16
    offers[3].abort()
    await_idle(producer)
