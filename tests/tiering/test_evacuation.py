"""A node that stops gives away what only it holds. The nodes are real, with default settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvpeer.child import Child
from kvpeer.lab import rolling
from tests.support.caches import BLOCK_BYTES, LAYOUT, intact, load, put
from tests.support.handoff import BlockSide, prompt
from tests.support.ports import reserved_ports
from tests.support.waiting import wait_until
from tiering import Layout, Reason

A, B, C, D = (prompt(name) for name in "abcd")


@pytest.fixture
def port():
    """The first of three."""
    with reserved_ports(3) as first:
        yield first


@pytest.fixture
def fleet(node, port):
    def fleet(*slots, others=(), **settings):
        names = [f"127.0.0.1:{port + number}" for number in range(len(slots))]
        return [
            node(size, listen=name, peers=[*names, *others], **settings)
            for size, name in zip(slots, names, strict=True)
        ]

    return fleet


@pytest.mark.parametrize(("settings", "given"), [({}, 8), ({"evacuate_timeout_s": 0}, 0)])
def test_closing_a_tier_evacuates_it_unless_that_is_turned_off(fleet, settings, given):
    leaver, heir = fleet(8, 8, **settings)
    with leaver:
        put(leaver, A)
    assert intact(heir, A) == given


def test_only_what_no_other_member_holds_is_sent(fleet):
    leaver, holder, roomy = fleet(32, 8, 32)
    for keys in (A, B, C):
        put(leaver, keys)
    put(holder, B)
    moved = leaver.evacuate()
    assert (moved.reason, moved.listed, moved.skipped, moved.copied) == (Reason.COMPLETE, 24, 8, 16)
    assert leaver.status().evacuating and not roomy.status().evacuating
    assert [intact(roomy, keys) for keys in (A, B, C)] == [8, 0, 8]
    assert (roomy.status().loads, roomy.status().gain.blocks_asked) == ({}, 0)


def test_what_a_full_receiver_has_already_is_not_pushed_out_by_the_rest(fleet):
    leaver, full = fleet(32, 16)
    put(full, A[:4])
    put(full, B + C[:4])
    put(leaver, D)
    put(leaver, A)
    moved = leaver.evacuate()
    assert (moved.reason, moved.skipped, moved.copied) == (Reason.COMPLETE, 4, 12)
    assert [intact(full, keys) for keys in (A, D, B)] == [8, 8, 0]


def test_the_most_valuable_go_first_and_push_out_only_what_is_less_so(fleet):
    leaver, member = fleet(16, 20)
    put(member, A)
    put(leaver, B)
    put(member, C)
    put(leaver, D)
    moved = leaver.evacuate()
    assert [intact(member, keys) for keys in (A, B, C, D)] == [0, 4, 8, 8]
    assert (moved.reason, moved.copied, moved.left) == (Reason.NO_SPACE, 12, 4)


def test_a_copy_keeps_its_place_in_the_order_of_eviction_on_both_sides(fleet):
    leaver, member = fleet(16, 24)
    for tier, keys in [(leaver, A), (member, B), (leaver, C)]:
        put(tier, keys)
    leaver.evacuate()
    for tier in (leaver, member):
        put(tier, D[:6])
    assert [member.match(keys) for keys in (A, B, C)] == [2, 8, 8]
    assert [leaver.match(keys) for keys in (A, C)] == [2, 8]


def test_a_fleet_that_is_all_stopping_does_not_wait_for_itself(fleet):
    tiers = fleet(8, 8, 8)
    for tier, keys in zip(tiers, (A, B, C), strict=True):
        put(tier, keys)
        tier.evacuate(0)
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda tier: tier.evacuate(), tiers))
    assert {(moved.reason, moved.copied) for moved in results} == {(Reason.ABORTED, 0)}
    assert "it is stopping" in results[0].detail


def test_a_copy_on_a_member_that_is_also_stopping_does_not_count(fleet):
    leaver, also_leaving, stayer = fleet(8, 8, 8)
    put(leaver, A)
    put(also_leaving, A)
    also_leaving.evacuate(0)
    assert (leaver.evacuate().copied, intact(stayer, A)) == (8, 8)


def test_members_that_are_frozen_gone_or_of_another_model_are_passed_over(fleet, node):
    other = node(8, Layout(BLOCK_BYTES, "another model"))
    with Child(BlockSide) as frozen:
        strangers = [frozen.call("start", BLOCK_BYTES, 64, {}), "127.0.0.1:1", other.address]
        frozen.freeze()
        leaver, member = fleet(8, 8, others=strangers)
        put(leaver, A)
        assert (leaver.evacuate().reason, intact(member, A)) == (Reason.COMPLETE, 8)


def test_blocks_on_the_disk_go_too_and_pass_through_a_small_pool_to_another_disk(
    node, port, tmp_path
):
    keys = prompt("long", 100)
    disks = [{"disk": tmp_path / name, "disk_capacity": "1MiB"} for name in "ab"]
    with node(100, **disks[0]) as tier:
        put(tier, keys)
    member = node(32, peers=[f"127.0.0.1:{port}"], **disks[1])
    put(member, A)
    leaver = node(16, listen=f"127.0.0.1:{port}", peers=[member.address], **disks[0])
    assert leaver.evacuate().copied == 100
    leaver.close()
    wait_until(lambda: member.status().disk.stored == 108)
    client = node(108)
    assert [load(client, each, member.address).usable for each in (keys, A)] == [100, 8]


def test_with_no_secret_only_a_peer_may_evacuate_to_a_node(node, tmp_path):
    (secret := tmp_path / "secret").write_text("shared")
    for settings, copied in [({}, 0), ({"secret_file": secret}, 8)]:
        stranger = node(8, peers=["127.0.0.1:1"], **settings)
        leaver = node(8, peers=[stranger.address], **settings)
        put(leaver, A)
        moved = leaver.evacuate()
        assert (moved.copied, stranger.match(A)) == (copied, copied)
        assert ("takes evacuations only from its peers" in moved.detail) == (not copied)


def test_an_attached_engine_has_nothing_to_evacuate_and_a_lone_tier_nowhere(open_tier):
    tier = open_tier(LAYOUT, 8 * BLOCK_BYTES)
    put(tier, A)
    assert (tier.evacuate().copied, intact(tier, A)) == (0, 8)


@pytest.mark.slow
@pytest.mark.timeout(600)  # It runs three fleets in turn.
def test_a_rolling_restart_under_traffic_keeps_the_hit_ratio_only_with_evacuation():
    undisturbed = rolling.hit_ratio(restarts=False)
    assert rolling.hit_ratio(restarts=True) >= 0.95 * undisturbed
    assert rolling.hit_ratio(True, ["--evacuate-timeout-s", "0"]) < 0.95 * undisturbed
