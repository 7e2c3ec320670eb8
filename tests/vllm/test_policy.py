"""Fetch or recompute, with a prefill rate learned from vLLM's real schedulers on a fake clock."""

import pytest

from kvpeer.lab.vllm_host import PEER_TIER
from tests.vllm.nodes import assert_idle
from tests.vllm.prompts import blocks, prompt

STEP_S, TOKENS_PER_S = 0.025, 20_000


def teach(node):
    for _ in range(8):
        node.run(blocks(7)[:100], max_tokens=12)


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize(
    ("is_async", "execution_blocks"),
    [(False, True), (True, False), (True, True)],
    ids=["sync", "async", "async_on_a_cpu"],
)
def test_the_marginal_rate_is_learned_from_short_prompts(
    engine, is_async, execution_blocks, is_busy
):
    node = engine(PEER_TIER, is_async=is_async)
    node.fake_clock(STEP_S, TOKENS_PER_S, execution_blocks)
    node.run(prompt(0), max_tokens=12)
    if is_busy:
        node.submit(prompt(0), max_tokens=7000)
    teach(node)

    assert node.status().prefill_tokens_per_s == pytest.approx(TOKENS_PER_S, rel=0.1)


def test_a_prompt_too_short_to_repay_a_search_takes_no_extra_step(engine):
    holder = engine()
    client = engine({**PEER_TIER, "peers": [holder.address()]})
    client.fake_clock(STEP_S, TOKENS_PER_S)
    teach(client)
    searches = sum(client.status().loads.values())
    holder.run(short := prompt(40))  # 32 ms to compute, and a search takes two steps.

    assert client.finish(id := client.submit(short)) == [0]
    assert client.steps_waited(id) == 0
    assert sum(client.status().loads.values()) == searches

    client.finish(id := client.submit(prompt(100)))
    assert client.steps_waited(id) > 0
    assert sum(client.status().loads.values()) == searches + 1
    assert_idle(holder, client)
