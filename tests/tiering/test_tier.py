"""A tier on its own, embedded and attached."""

import pytest

from tests.support.handoff import WAIT_S, prompt
from tests.support.waiting import wait_until
from tiering import Layout, Reason, Remote, Tier


@pytest.fixture
def tier(open_tier):
    return open_tier(Layout(block_bytes=4), capacity=16)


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
        (keys, Reason.MISS, 2),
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


def test_a_reservation_is_filled_in_place_and_stored_only_if_its_with_ends_normally(tier):
    keys = prompt("a", 2)
    with pytest.raises(KeyError), tier.reserve(keys):
        raise KeyError
    assert tier.match(keys) == 0
    with tier.reserve(keys) as reservation:
        tier.memory[reservation.slots] = [[1] * 4, [2] * 4]
    with tier.get(keys) as blocks:
        assert [block.tolist() for block in blocks] == [[1] * 4, [2] * 4]


def test_a_lookup_and_a_pull(tier, open_tier):
    there, keys = open_tier(tier.layout, 16), prompt("a", 4)
    put(there, keys[:3])
    assert tier.lookup(keys, there.address).result(WAIT_S).hits == [True, True, True, False]
    with tier.load(keys, there.address) as load:
        result = load.result(WAIT_S)
        assert (result.usable, load.progress, result.reason) == (3, 3, Reason.MISS)
        assert load.wait_until_retired(WAIT_S)
        assert put(tier, prompt("b", 4)) == 1
    assert tier.get(keys)[2].tobytes() == b"a/2 "


@pytest.mark.parametrize("skip_missing", [False, True])
@pytest.mark.parametrize("is_handoff", [False, True], ids=["load", "claim"])
def test_blocks_after_a_gap_come_with_skip_missing(tier, open_tier, is_handoff, skip_missing):
    there, keys = open_tier(tier.layout, 16), prompt("a", 4)
    held = [keys[0], *keys[2:]]
    put(there, held)
    if is_handoff:
        with there.offer() as offer:
            offer.add(held)
        load = tier.claim(offer.remote, keys, skip_missing=skip_missing)
    else:
        load = tier.load(keys, there.address, skip_missing=skip_missing)
    with load:
        assert (load.result(WAIT_S).usable, load.result().reason) == (1, Reason.MISS)
        with tier.get(keys[2:]) as blocks:
            after_gap = [block.tobytes() for block in blocks]
    assert after_gap == ([b"a/2 ", b"a/3 "] if skip_missing else [])


def test_a_load_that_is_dropped_runs_on_and_then_lets_its_blocks_go(tier, open_tier):
    there, keys = open_tier(tier.layout, 16), prompt("a", 4)
    put(there, keys)
    tier.load(keys, there.address)
    wait_until(lambda: tier.match(keys) == 4 and not tier.status().pool.pinned)


@pytest.mark.parametrize(("ending", "reason"), [("seal", Reason.MISS), ("abort", Reason.ABORTED)])
def test_a_handoff_moves_as_its_blocks_are_added(tier, open_tier, ending, reason):
    producer, keys = open_tier(tier.layout, 16), prompt("a", 4)
    offer = producer.offer()
    with tier.claim(offer.remote, keys) as load:
        assert offer.add(keys[:2], [b"zero", b"one "]) == 2
        wait_until(lambda: load.progress == 2)
        getattr(offer, ending)()
        assert (load.result(WAIT_S).usable, load.result().reason) == (2, reason)
    wait_until(lambda: not producer.status().pool.pinned)


def test_an_offer_that_is_released_unpins_its_blocks(tier, open_tier):
    producer = open_tier(tier.layout, 16)
    with producer.offer() as offer:
        offer.add(prompt("a", 1), [b"zero"])
    assert producer.status().pool.pinned == 1
    tier.release(offer.remote)
    wait_until(lambda: not producer.status().pool.pinned)


def test_clearing_cancels_loads_and_forgets_blocks(tier, open_tier):
    put(tier, prompt("a", 2))
    load = tier.claim(Remote(open_tier(tier.layout, 16).address, "never"), prompt("b", 1))
    tier.clear()
    assert (load.result(WAIT_S).reason, tier.match(prompt("a", 2))) == (Reason.CANCELLED, 0)


def test_the_prefill_rate_is_learned(tier):
    tier.record_prefill(100, 0.5)
    assert tier.status().prefill_tokens_per_s == 200


def test_more_keys_than_one_turn(open_tier):
    keys = prompt("a", 20_000)
    there, here = (open_tier(Layout(4), 4 * len(keys)) for _ in range(2))
    assert put(there, keys) == there.match(keys) == len(keys)
    with there.offer() as offer:
        assert offer.add(keys) == len(keys)
    assert all(here.lookup(keys, there.address).result(WAIT_S).hits)
    with here.claim(offer.remote, keys) as load, here.get(keys[: load.result().usable]) as blocks:
        assert [block.tobytes() for block in blocks] == [key[:4].ljust(4) for key in keys]


def test_slots_that_were_reserved_outside_a_with_stay_the_callers(tier):
    tier.reserve([b"never looked at"])
    [_] = tier.reserve([b"spare"]).slots
    assert put(tier, prompt("a", 4)) == 3


def test_a_lookup_of_the_fleet_finds_blocks_wherever_they_are_and_moves_none(open_tier):
    keys, layout = prompt("a", 6), Layout(block_bytes=4)
    with Tier(layout, 16) as member, Tier(layout, 16) as stranger:
        tier = open_tier(layout, 16, peers=[member.address, "127.0.0.1:1"])
        put(tier, keys[:1])
        put(member, [keys[1], keys[4]])
        put(stranger, keys[2:3])
        found = tier.lookup(keys).result(WAIT_S)
        assert (found.reason, found.hits) == (Reason.COMPLETE, [1, 1, 0, 0, 1, 0])
        hinted = tier.lookup(keys, stranger.address, fleet=True).result(WAIT_S)
        assert hinted.hits == [1, 1, 1, 0, 1, 0]
        assert tier.lookup(keys[:1]).result(WAIT_S).hits == [True]
        assert tier.lookup(keys[5:]).result(WAIT_S).hits == [False]
        status = tier.status()
        assert (status.pool.stored, status.pool.pinned, status.loads) == (1, 0, {})
