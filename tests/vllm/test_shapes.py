"""Pulls and hand-offs between engines that are not built in the plainest way."""

import pytest

from tests.support.waiting import wait_until
from tests.vllm.nodes import HASTY, NodeError, assert_idle
from tests.vllm.prompts import blocks, handoff_from, loadable, prompt, pull_from

TWO_RANKS = {"flags": {"tensor_parallel_size": 2}}
SHAPES = {
    "recurrent": {"is_recurrent": True},
    "large_blocks": {"blocks_per_chunk": 4},
    "async": {"is_async": True},
    "two_ranks": TWO_RANKS,
    "all": {"is_recurrent": True, "blocks_per_chunk": 4, "is_async": True, **TWO_RANKS},
}
NO_EXPIRY = {**HASTY, "hold_timeout_s": 600, "handoff_timeout_s": 600}

each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@each_shape
def test_pulls_hit_wholly_or_partly(engine, shape):
    server, client = engine(**shape), engine(**shape)
    for _ in range(2):  # The second may trust its hint.
        server.run(tokens := prompt(100))
        assert client.run(tokens, pull_from(server.address()), max_tokens=20) == loadable(tokens)

    server.run([*(start := blocks(20)), 3])
    assert client.run(start + prompt(20), pull_from(server.address())) == len(start)
    assert_idle(server, client)


@each_shape
def test_handoffs_work_with_either_leg_first(engine, shape):
    producer, consumer = engine(NO_EXPIRY, **shape), engine(NO_EXPIRY, **shape)
    tokens, (prefill, decode) = prompt(100), handoff_from(producer.address())
    producer.run(tokens, prefill)
    assert consumer.run(tokens, decode, max_tokens=20) == loadable(tokens)

    tokens, (prefill, decode) = prompt(100), handoff_from(producer.address())
    loads = len(consumer.loads())
    waiting = consumer.submit(tokens, decode)
    wait_until(lambda: len(consumer.loads()) > loads)
    producer.run(tokens, prefill)
    assert consumer.finish(waiting) == [loadable(tokens)]
    assert_idle(producer, consumer)


@each_shape
@pytest.mark.parametrize("tail", [0, 40], ids=["whole_blocks", "a_long_tail"])
def test_a_handoff_gives_as_much_as_the_producers_own_pool_would(engine, shape, tail):
    producer, consumer = engine(NO_EXPIRY, **shape), engine(NO_EXPIRY, **shape)
    tokens, (prefill, decode) = blocks(100) + [5] * tail, handoff_from(producer.address())
    producer.run(tokens, prefill)
    cached = consumer.run(tokens, decode)
    assert_idle(producer, consumer)

    assert producer.reset(pool=False)
    assert cached == producer.run(tokens) > 0


def test_a_wrong_block_of_the_last_rank_would_be_noticed(engine):
    server, client = engine(**TWO_RANKS), engine(**TWO_RANKS)
    server.run(tokens := prompt(4))
    server.spoil_pool(-1)
    with pytest.raises(NodeError, match="wrong KV"):
        client.run(tokens, pull_from(server.address()))
    client.forgive_crash()


@pytest.mark.parametrize("shape", ["recurrent", "large_blocks", "two_ranks"])
def test_a_plain_engine_refuses_another_shape(engine, shape):
    server, client = engine(**SHAPES[shape]), engine()
    server.run(tokens := prompt(8))

    assert client.run(tokens, pull_from(server.address())) == 0
    assert client.status().loads["miss"] == 1 and "another model" in client.status().peers[0].detail
