"""A request that repeats another tenant's hand-off id gets nothing of it, and does it no harm."""

import pytest

from kvpeer.lab.vllm_host import PEER_TIER
from tests.support.waiting import wait_until
from tests.vllm.nodes import TIERS, assert_idle
from tests.vllm.prompts import handoff_from, loadable, prompt


@pytest.mark.parametrize("salt", ["another tenant", None])
def test_it_cannot_release_or_claim_the_offer(engine, salt):
    producer, consumer = engine(PEER_TIER), engine({**PEER_TIER, "handoff_timeout_s": 1})
    tokens, (prefill, decode) = prompt(8), handoff_from(producer.address())
    producer.run(tokens, prefill, salt="tenant")

    assert consumer.run(tokens, decode, salt=salt) == 0
    wait_until(lambda: not producer.status().tables["server_rounds"])
    assert producer.slots_in_use() == 8

    assert consumer.run(tokens, decode, salt="tenant") == loadable(tokens)
    wait_until(lambda: not producer.slots_in_use())


def test_it_cannot_end_the_offer_before_it_has_begun(engine):
    producer, consumer = engine(PEER_TIER), engine(PEER_TIER)
    tokens, (prefill, decode) = prompt(8), handoff_from(producer.address())
    waiting = consumer.submit(tokens, decode, salt="tenant")
    wait_until(lambda: producer.status().tables["server_rounds"])

    producer.run(prompt(8), prefill, salt="another tenant")
    producer.run(tokens, prefill, salt="tenant")

    assert consumer.finish(waiting) == [loadable(tokens)]
    assert consumer.status().loads == {"complete": 1}


@pytest.mark.parametrize("order", ["stock decodes last", "stock decodes first", "stock prefills"])
def test_a_stock_peer_goes_by_the_plain_id(engine, order):
    names = ("stock", "kvpeer") if order == "stock prefills" else ("kvpeer", "stock")
    producer, consumer = (engine(TIERS[name]) for name in names)
    tokens, (prefill, decode) = prompt(8), handoff_from(producer.address())
    if order == "stock decodes first":
        waiting = consumer.submit(tokens, decode, salt="tenant")
        wait_until(lambda: producer.status().tables["server_rounds"])
    producer.run(tokens, prefill, salt="tenant")
    if order != "stock decodes first":
        waiting = consumer.submit(tokens, decode, salt="tenant")

    assert consumer.finish(waiting) == [loadable(tokens)]
    assert_idle(producer, consumer)
