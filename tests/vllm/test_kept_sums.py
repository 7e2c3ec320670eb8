"""`PeerTier` sums a block once, and its sum never outlives the store that it was taken of."""

import pytest

from p2p import Reason, inquire
from tests.support.waiting import wait_until
from tests.vllm.nodes import HASTY, assert_idle
from tests.vllm.prompts import BLOCK_TOKENS, loadable, prompt, pull_from
from tiering import Tier

KEY, OTHER = b"key" + bytes(4), b"other" + bytes(4)


def first_byte(node, key):
    """As a new peer gets it, or why it does not."""
    layout = inquire(node.address()).layout
    with Tier(layout, layout.block_bytes) as peer:
        reason = peer.load([key], node.address()).result().reason
        return peer.get([key])[0][0] if reason is Reason.COMPLETE else reason


@pytest.mark.parametrize("how", ["recomputed", "promoted", "reset"])
def test_the_same_key_in_the_same_slot_with_other_bytes_gets_a_new_sum(host, how):
    holder = host(HASTY, num_slots=1)
    slot = holder.store(KEY, 1)
    assert first_byte(holder, KEY) == 1
    assert_idle(holder)
    holder.reset() if how == "reset" else holder.store(OTHER, 9)
    assert holder.store(KEY, 2, is_promotion=how == "promoted") == slot
    assert first_byte(holder, KEY) == 2

    holder.spoil_block(KEY)  # The new sum was kept in its turn.
    assert first_byte(holder, KEY) is Reason.CORRUPT


@pytest.mark.parametrize(("was", "policy"), [("lent", "lru"), ("received", "arc")])
def test_a_block_that_rots_is_refused_counted_and_dropped(engine, was, policy):
    holder, client = engine(HASTY, eviction_policy=policy), engine(HASTY)
    first, second = (holder, client) if was == "lent" else (client, holder)
    first.run(tokens := prompt(8))
    assert second.run(tokens, pull_from(first.address())) == loadable(tokens)
    assert client.reset()
    holder.spoil_block((keys := holder.keys(tokens))[5])

    assert client.run(tokens, pull_from(holder.address())) == 5 * BLOCK_TOKENS
    wait_until(lambda: holder.status().pool.stored == 7)
    assert holder.holds(keys) == [at != 5 for at in range(8)]
    assert holder.status().counts["rotten_blocks"] == 1

    assert holder.reset(pool=False) and client.reset()
    assert holder.run(tokens) == 5 * BLOCK_TOKENS  # The stand-in model would have seen the rot.
    assert client.run(tokens, pull_from(holder.address())) == loadable(tokens)
    assert_idle(holder, client)


def test_a_rotten_block_that_is_pinned_is_not_lent_again_and_goes_when_it_is_unpinned(host):
    holder = host(HASTY)
    holder.store(KEY, 1)
    assert first_byte(holder, KEY) == 1
    holder.pin(KEY)
    holder.spoil_block(KEY)
    assert first_byte(holder, KEY) is Reason.CORRUPT
    wait_until(lambda: holder.status().counts.get("rotten_blocks") == 1)
    assert (first_byte(holder, KEY), holder.holds([KEY])) == (Reason.MISS, [True])

    holder.unpin(KEY)
    wait_until(lambda: holder.holds([KEY]) == [False])
    holder.store(KEY, 2)
    assert first_byte(holder, KEY) == 2
    assert_idle(holder)
