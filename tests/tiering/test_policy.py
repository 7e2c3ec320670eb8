"""Fetch or recompute, on a clock that the test moves."""

import pytest

from p2p.core.effects import Context
from p2p.core.reasons import Reason
from p2p.core.settings import Settings
from tiering.policy import FIRST_RETRY_S, Meter, Policy, Wager
from transports import Endpoint

PEER = "peer:1"
BLOCK_S = 0.01  # To recompute, once the engine's rate is known.


def make_policy(**settings):
    context = Context("me:1", 1, Settings(**settings), Endpoint(b"", 0, 1000, 1000))
    return Policy(context, tokens_per_block=16), context.clock, context


def fetch(policy, context, block_s, reason=Reason.COMPLETE):
    meter = Meter(context, policy, PEER, is_silent=lambda: False)
    for _ in range(10):
        context.clock.now += block_s
        meter.arrived(1)
    meter.ended(reason)


def test_with_no_estimate_of_the_engine_it_always_fetches():
    policy, clock, context = make_policy()
    fetch(policy, context, block_s=100)
    assert policy.objection(PEER, 100) is None
    wager = Wager(context, policy, 100)
    clock.now += 1000
    assert not wager.is_lost()


def test_the_setting_overrides_what_is_learned():
    policy, _, _ = make_policy(prefill_tokens_per_s=5.0)
    policy.record_prefill(1600, 1)
    assert policy.prefill_tokens_per_s == 5


def test_a_losing_peer_is_skipped_probed_now_and_then_and_used_again_when_it_recovers():
    policy, clock, context = make_policy()
    policy.record_prefill(16, BLOCK_S)
    fetch(policy, context, BLOCK_S / 2)
    assert policy.objection(PEER, 100) is None

    fetch(policy, context, BLOCK_S * 4)
    assert policy.objection(PEER, 100)[0] is Reason.TOO_SLOW
    clock.now += FIRST_RETRY_S
    assert policy.objection(PEER, 100) is None
    assert policy.objection(PEER, 100) is None  # Asking, with no fetch, spends nothing.
    fetch(policy, context, BLOCK_S * 4)
    assert policy.objection(PEER, 100)[0] is Reason.TOO_SLOW

    fetch(policy, context, BLOCK_S / 10)
    assert policy.objection(PEER, 100) is None


def test_a_peer_that_keeps_failing_is_not_asked_each_time():
    policy, _, context = make_policy()
    fetch(policy, context, BLOCK_S, Reason.TRANSFER_FAILED)
    assert policy.objection(PEER, 100) is None
    fetch(policy, context, BLOCK_S, Reason.CORRUPT)
    assert policy.objection(PEER, 100)[0] is Reason.PEER_DOWN


@pytest.mark.parametrize("slowness", [0.1, 0.9, 1.1, 2, 10, 1000])
@pytest.mark.parametrize("healthy_blocks", [0, 500])
def test_a_wager_keeps_a_pull_near_the_better_choice(slowness, healthy_blocks):
    """The link turns `slowness` times as slow as recomputing, after some blocks at full speed."""
    policy, clock, context = make_policy(prefill_tokens_per_s=16 / BLOCK_S)
    wager, left, progress = Wager(context, policy, 1000), 1000 - healthy_blocks, 0.0
    wager.arrived(healthy_blocks)
    best_s = left * BLOCK_S * min(slowness, 1)
    while left and not wager.is_lost():
        clock.now += 0.001
        progress += 0.001 / (slowness * BLOCK_S)
        if progress >= 1:
            wager.arrived(1)
            left, progress = left - 1, progress - 1
    assert clock.now + left * BLOCK_S <= 1.1 * best_s + context.settings.stall_timeout_s
    assert (left == 0) == (slowness < 1)


def test_a_slow_start_on_a_fast_link_is_not_abandoned():
    policy, clock, context = make_policy(prefill_tokens_per_s=16 / BLOCK_S)
    wager = Wager(context, policy, 10)
    for wait_s in (0.6, 0.001, 0.001):
        clock.now += wait_s
        wager.arrived(1)
        assert not wager.is_lost()
