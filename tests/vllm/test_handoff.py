"""Prefill-to-decode hand-offs between PeerTiers, under vLLM's real scheduler."""

import pytest

from kvpeer.lab.vllm_host import PEER_TIER
from tests.support.waiting import wait_until
from tests.vllm.nodes import HASTY, assert_idle
from tests.vllm.prompts import BLOCK_TOKENS, blocks, handoff_from, loadable, prompt, pull_from
from transports.address import Address

# Nothing expires during a test, so whatever ends was ended by a message.
NO_EXPIRY = {**HASTY, "hold_timeout_s": 600, "handoff_timeout_s": 600}


@pytest.fixture
def pair(engine):
    producer, consumer = engine(NO_EXPIRY), engine(NO_EXPIRY)
    yield producer, consumer
    assert_idle(producer, consumer)


@pytest.mark.parametrize("make", [prompt, blocks], ids=["with_a_tail", "whole_blocks"])
def test_prefill_first(pair, make):
    producer, consumer = pair
    tokens, (prefill, decode) = make(100), handoff_from(producer.address())
    producer.run(tokens, prefill)
    assert producer.slots_in_use() == 100

    assert consumer.run(tokens, decode) >= loadable(tokens)


@pytest.mark.patient
def test_decode_first_waits_for_a_producer_that_is_still_computing(engine):
    hasty = {**NO_EXPIRY, "stall_timeout_s": 2}
    producer, consumer = engine(hasty), engine(hasty)
    tokens, (prefill, decode) = prompt(400), handoff_from(producer.address())
    waiting = consumer.submit(tokens, decode)
    wait_until(consumer.loads)
    producer.pause()
    producer.submit(tokens, prefill)
    while not producer.slots_pinned():
        producer.step()  # A chunk at a time.
    wait_until(lambda: consumer.status().counts.get("blocks_received"))
    producer.hold_lock(4)
    assert not consumer.has_ended(waiting)

    producer.pause(False)
    assert consumer.finish(waiting) == [loadable(tokens)]
    assert len(consumer.loads()) == 1
    assert_idle(producer, consumer)


@pytest.mark.parametrize("dialler", ["consumer", "producer"])
def test_the_control_link_drops_once_and_the_consumer_still_gets_all(engine, dialler):
    producer, consumer = engine(PEER_TIER), engine(PEER_TIER)
    tokens, (prefill, decode) = prompt(200), handoff_from(producer.address())
    producer.pause()
    producer.submit(tokens, prefill)
    while not producer.slots_pinned():
        producer.step()
    waiting = consumer.submit(tokens, decode)
    wait_until(lambda: consumer.status().counts.get("blocks_received"))
    near, far = (consumer, producer) if dialler == "consumer" else (producer, consumer)
    assert near.drop_connections(Address.parse(far.address()).port)
    wait_until(lambda: consumer.loads()[0].arrived is not None)
    producer.pause(False)

    assert consumer.finish(waiting) == [loadable(tokens)]
    assert sum(job.arrived for job in consumer.loads()) == 200
    assert_idle(producer, consumer)


def test_two_nodes_that_decode_from_each_other_do_not_deadlock_on_a_shared_prefix(engine):
    hasty = {**NO_EXPIRY, "stall_timeout_s": 2}
    first, second = engine(hasty), engine(hasty)
    shared, prefills, decodes = blocks(2), [], []
    for producer, consumer in [(first, second), (second, first)]:
        tokens, (prefill, decode) = shared + prompt(10), handoff_from(producer.address())
        decodes.append((consumer, consumer.submit(tokens, decode), tokens))
        wait_until(consumer.loads)
        prefills.append((producer, tokens, prefill))

    for producer, tokens, prefill in prefills:
        producer.submit(tokens, prefill)
    for consumer, id, tokens in decodes:
        assert consumer.finish(id) == [loadable(tokens)]
    assert_idle(first, second)


def test_blocks_that_the_producer_had_cached_are_handed_off_too(pair):
    producer, consumer = pair
    producer.run(start := blocks(20))
    tokens, (prefill, decode) = start + prompt(10), handoff_from(producer.address())
    assert producer.run(tokens, prefill) == len(start)
    assert producer.slots_in_use() == 30

    assert consumer.run(tokens, decode) == loadable(tokens)


def test_a_prefill_that_also_pulls(pair, engine):
    (producer, consumer), holder = pair, engine()
    holder.run(start := blocks(20))
    tokens, (prefill, decode) = start + prompt(10), handoff_from(producer.address())
    waiting = consumer.submit(tokens, decode)

    assert producer.run(tokens, prefill | pull_from(holder.address())) == len(start)
    assert consumer.finish(waiting) == [loadable(tokens)]
    assert_idle(holder)


def test_a_prefill_that_pulls_the_last_turn_from_its_own_consumer(pair):
    producer, consumer = pair
    consumer.run(start := blocks(20))
    tokens, (prefill, decode) = start + prompt(10), handoff_from(producer.address())
    waiting = consumer.submit(tokens, decode)

    assert producer.run(tokens, prefill | pull_from(consumer.address())) == len(start)
    assert consumer.finish(waiting) == [loadable(tokens)]


def test_a_producer_with_only_a_part_gives_that_part(pair):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(40), handoff_from(producer.address())
    producer.run(tokens[: 15 * BLOCK_TOKENS], prefill)

    assert consumer.run(tokens, decode) == 15 * BLOCK_TOKENS
    assert [(len(job.keys), job.arrived, job.success) for job in consumer.loads()] == [
        (40, 15, False)
    ]


@pytest.mark.patient
def test_a_producer_that_is_aborted_half_way_ends_the_wait(pair):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(400), handoff_from(producer.address())
    producer.pause()
    id = producer.submit(tokens, prefill)
    while not producer.slots_pinned():
        producer.step()
    waiting = consumer.submit(tokens, decode)
    wait_until(lambda: consumer.status().counts.get("blocks_received"))
    producer.abort(id)
    producer.pause(False)

    [cached] = consumer.finish(waiting)
    assert 0 < cached < loadable(tokens)
    assert consumer.status().loads["aborted"] == 1


def test_a_full_local_hit_releases_the_producer_without_a_load(pair):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    consumer.run(tokens)
    producer.run(tokens, prefill)
    assert producer.slots_in_use() == 20

    decoding = consumer.submit(tokens, decode, max_tokens=7000)
    assert_idle(producer)
    assert not consumer.has_ended(decoding)
    consumer.abort(decoding)
    assert consumer.loads() == []


@pytest.mark.parametrize("prefill_first", [True, False])
@pytest.mark.patient
def test_an_abort_before_scheduling_releases_the_producer_without_a_load(pair, prefill_first):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    if prefill_first:
        producer.run(tokens, prefill)
        assert producer.slots_in_use() == 20
    consumer.pause()
    consumer.abort(consumer.submit(tokens, decode))
    consumer.pause(False)
    if not prefill_first:
        producer.run(tokens, prefill)

    assert_idle(producer, consumer)
    assert consumer.loads() == []


def test_an_abort_of_a_waiting_consumer(pair):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    waiting = consumer.submit(tokens, decode)
    wait_until(consumer.loads)
    consumer.abort(waiting)
    assert_idle(consumer)
    producer.run(tokens, prefill)

    assert [job.arrived for job in consumer.loads()] == [0]


def test_a_preempted_consumer_does_not_wait_for_its_finished_handoff(pair):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    producer.run(tokens, prefill)
    id = consumer.submit(tokens, decode, max_tokens=7000)
    wait_until(lambda: consumer.admissions(id))
    assert consumer.reset()

    wait_until(lambda: len(consumer.admissions(id)) == 2)
    assert consumer.admissions(id)[0] == loadable(tokens)
    consumer.abort(id)


def test_a_producer_that_resets_its_cache_takes_its_blocks_back(pair):
    producer, consumer = pair
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    producer.run(tokens, prefill)
    assert producer.reset()
    producer.run(prompt(20))  # Into the same slots.

    assert consumer.run(tokens, decode) == 0


def test_an_unclaimed_offer_expires_and_a_late_consumer_gets_what_is_cached(engine):
    producer, consumer = engine({**HASTY, "unbound_store_timeout_s": 1}), engine(NO_EXPIRY)
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    producer.run(tokens, prefill)
    wait_until(lambda: not producer.slots_in_use(), timeout_s=20)

    assert consumer.run(tokens, decode) == loadable(tokens)
    assert_idle(producer, consumer)


@pytest.mark.parametrize("prefill_first", [True, False])
def test_several_key_groups(engine, prefill_first):
    producer, consumer = engine(NO_EXPIRY, window=64), engine(NO_EXPIRY, window=64)
    tokens, (prefill, decode) = prompt(100), handoff_from(producer.address())
    if prefill_first:
        producer.run(tokens, prefill)
    waiting = consumer.submit(tokens, decode)
    wait_until(consumer.loads)
    if not prefill_first:
        producer.run(tokens, prefill)

    assert consumer.finish(waiting) == [loadable(tokens)]
    assert {key[-1] for key in consumer.loads()[0].keys} == {0, 1}
    assert_idle(producer, consumer)
