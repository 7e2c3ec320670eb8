"""Fetch or recompute, on a clock that the test moves."""

import pytest

from p2p import Reason, Settings
from p2p.core.effects import Context
from p2p.core.health import FIRST_RETRY_S, Meter
from tiering.loading.policy import Policy, StopLoss
from transports import Endpoint

PEER = "peer:1"
BLOCK_S = 0.01  # To recompute, once the engine's rate is known.
NEVER = float("-inf")


def make_policy(**settings):
    context = Context("me:1", 1, Settings(**settings), Endpoint(b"", 0, 1000, 1000))
    context.awake = context.clock
    return Policy(context, 1000), context.clock, context


def objection(policy):
    cause = policy.objection(PEER, 100, policy.recompute_s(16))
    return cause and cause.reason


def fetch(policy, context, block_s, reason=Reason.COMPLETE):
    meter = Meter(context.clock, context.health.of(PEER))
    for _ in range(10):
        context.clock.now += block_s
        meter.arrived(1000)
    meter.ended(reason)


def test_with_no_estimate_of_the_engine_it_always_fetches():
    policy, _, context = make_policy()
    fetch(policy, context, block_s=100)
    assert objection(policy) is None
    assert policy.repays_search(1)


def test_the_setting_overrides_what_is_learned():
    policy, _, _ = make_policy(prefill_tokens_per_s=5.0)
    policy.record_prefill(1600, 1)
    assert policy.prefill_tokens_per_s == 5


def test_a_losing_peer_is_skipped_probed_now_and_then_and_used_again_when_it_recovers():
    policy, clock, context = make_policy()
    policy.record_prefill(16, BLOCK_S)
    fetch(policy, context, BLOCK_S / 2)
    assert objection(policy) is None

    fetch(policy, context, BLOCK_S * 4)
    assert objection(policy) is Reason.TOO_SLOW
    clock.now += FIRST_RETRY_S
    assert objection(policy) is None
    assert objection(policy) is None  # Asking, with no fetch, spends nothing.
    fetch(policy, context, BLOCK_S * 4)
    assert objection(policy) is Reason.TOO_SLOW

    fetch(policy, context, BLOCK_S / 10)
    assert objection(policy) is None


def test_a_peer_that_keeps_failing_is_not_asked_each_time():
    policy, _, context = make_policy()
    fetch(policy, context, BLOCK_S, Reason.TRANSFER_FAILED)
    assert objection(policy) is None
    fetch(policy, context, BLOCK_S, Reason.CORRUPT)
    assert objection(policy) is Reason.PEER_DOWN


@pytest.mark.parametrize("slowness", [0.1, 0.9, 1.1, 2, 10, 1000])
@pytest.mark.parametrize("healthy_blocks", [0, 500])
def test_a_stop_loss_keeps_a_pull_near_the_better_choice(slowness, healthy_blocks):
    """The link turns `slowness` times as slow as recomputing, after some blocks at full speed."""
    _, clock, context = make_policy()
    stop_loss, left, progress = StopLoss(context, 1000, BLOCK_S), 1000 - healthy_blocks, 0.0
    stop_loss.arrived(healthy_blocks, NEVER)
    best_s = left * BLOCK_S * min(slowness, 1)
    while left and not stop_loss.is_losing(left) and clock.now < stop_loss.give_up_at(left, NEVER):
        clock.now += 0.001
        progress += 0.001 / (slowness * BLOCK_S)
        if progress >= 1:
            stop_loss.arrived(1, NEVER)
            left, progress = left - 1, progress - 1
    assert clock.now + left * BLOCK_S <= 1.1 * best_s + context.settings.stall_timeout_s
    assert (left == 0) == (slowness < 1)


def test_a_slow_start_on_a_fast_link_is_not_abandoned():
    _, clock, context = make_policy()
    stop_loss = StopLoss(context, 1000, BLOCK_S)
    for wait_s in (0.6, 0.001, 0.001):
        clock.now += wait_s
        stop_loss.arrived(1, NEVER)
        assert not stop_loss.is_losing(10)


def test_a_busy_peer_is_waited_for_as_long_as_recomputing_would_take_and_is_not_held_against_it():
    _, clock, context = make_policy()
    stop_loss = StopLoss(context, 1000, BLOCK_S)
    assert stop_loss.give_up_at(1000, busy_at=2) > 2.75
    assert stop_loss.give_up_at(1000, busy_at=60) == 1000 * BLOCK_S
    stop_loss.arrived(1, NEVER)
    clock.now += 2
    stop_loss.arrived(1, busy_at=1.9)
    assert not stop_loss.is_losing(998)


def test_the_fixed_cost_of_a_step_is_taken_off_a_prefill():
    policy, _, _ = make_policy()
    policy.record_prefill(0, 0.025)
    policy.record_prefill(100, 0.025 + 100 / 20_000)
    assert policy.prefill_tokens_per_s == pytest.approx(20_000)
    assert not policy.repays_search(100, steps=2)
    assert policy.repays_search(2000, steps=2)
