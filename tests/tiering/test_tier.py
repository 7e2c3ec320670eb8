"""A tier on its own."""

import pytest

from tests.support.handoff import WAIT_S, prompt
from tiering import Layout, Reason, Tier


@pytest.fixture
def tier():
    with Tier(Layout(block_bytes=4), capacity=16) as tier:
        yield tier


def put(tier, keys):
    return tier.put(keys, [key[:4].ljust(4) for key in keys])


def test_tails_are_evicted_before_heads_and_pinned_blocks_not_at_all(tier):
    old, new = prompt("a", 4), prompt("b", 4)
    put(tier, old)
    assert (put(tier, new[:1]), tier.match(old)) == (1, 3)
    with tier.get(old) as held:
        assert put(tier, new) == 1
        assert held[2].tobytes() == b"a/2 "
    assert (put(tier, new), tier.match(old)) == (4, 0)


def test_a_bad_put_stores_nothing_and_loses_no_slot(tier):
    keys = prompt("a", 2)
    with pytest.raises(ValueError, match="block 1 has 3 bytes, not 4"):
        tier.put(keys, [b"good", b"bad"])
    with pytest.raises(TypeError, match="must be bytes, not str"):
        tier.put(["text"], [b"good"])
    assert tier.match(keys) == 0
    assert put(tier, prompt("b", 4)) == 4


def test_a_load_with_nobody_to_ask_still_has_a_result(tier):
    keys = prompt("a", 5)
    put(tier, keys[:2])
    for wanted, reason, usable in [
        ([], Reason.COMPLETE, 0),
        (keys[:2], Reason.COMPLETE, 2),
        (keys[:4], Reason.MISS, 2),
        (keys, Reason.TOO_LARGE, 2),
    ]:
        with tier.load(wanted) as load:
            assert (load.result(WAIT_S).reason, load.result().usable) == (reason, usable)


def test_a_closed_tier_says_so(tier):
    tier.close()
    with pytest.raises(ValueError, match="closed"):
        tier.load(prompt("a"))


def test_a_misspelt_setting_names_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'stall_timeout_s'"):
        Tier(Layout(4), 16, stall_timeout=1)


def test_a_repeated_key_takes_one_slot(tier):
    keys = [b"0", b"1", b"0", b"1", b"2", b"3"]
    assert (put(tier, keys), tier.match(keys)) == (6, 6)
