"""Real tiers, over real NIXL and ZMQ, that find each other through the `peers` setting."""

import signal
from contextlib import ExitStack

import pytest

from kvpeer.contents import block_for
from kvpeer.replay.fleet import reserved_addresses
from p2p.discovery.directory import directory, membership, redis_discovery
from tests.support.command import make_snapshot, serving
from tests.support.patience import PATIENT
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until
from tiering import Layout, Reason, Tier

BLOCK_BYTES = 1024


def prompt(name, length=8):
    return [f"{name}/{position}".encode() for position in range(length)]


def block(key):
    return block_for(key, BLOCK_BYTES).tobytes()


def put(tier, keys, start=0):
    tier.put(keys, [block(key) for key in keys[start:]], start=start)


def load(tier, keys, peer=None):
    """The result, once every usable block has been checked."""
    with tier.load(keys, peer) as loading:
        result = loading.result()
        with tier.get(keys) as blocks:
            got = [blocks[index].tobytes() for index in range(result.usable)]
    assert got == [block(key) for key in keys[: result.usable]]
    return result


def peer_states(tier):
    return {peer.address: peer.state for peer in tier.status().peers}


@pytest.fixture
def start():
    def start(slots=64, **settings):
        layout = Layout(block_bytes=BLOCK_BYTES)
        return tiers.enter_context(Tier(layout, slots * BLOCK_BYTES, **settings))

    with ExitStack() as tiers:
        yield start


@pytest.fixture
def redis(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(redis_discovery, "HEARTBEAT_S", 0.05)
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    """The address of a member whose process is stopped: it accepts connections, and no more."""
    snapshot = tmp_path_factory.mktemp("frozen") / "blocks.safetensors"
    make_snapshot(snapshot, block_bytes=BLOCK_BYTES)
    with serving("--load", snapshot, "--listen", "127.0.0.1:0") as process:
        process.send_signal(signal.SIGSTOP)
        yield process.address


def test_members_of_one_list_find_each_others_blocks(start):
    with reserved_addresses(3) as fleet:
        a, b, c = (start(listen=address, peers=",".join(fleet)) for address in fleet)
    put(c, prompt("one"))
    put(a, prompt("two", 5))
    assert load(a, prompt("one")).reason is Reason.COMPLETE
    partial = load(b, prompt("two"))
    assert (partial.usable, partial.reason) == (5, Reason.MISS)
    assert load(c, prompt("new")).reason is Reason.MISS
    assert c.address not in peer_states(c)
    wait_until(lambda: all(tier.status().pool.pinned == 0 for tier in (a, b, c)))


def test_a_node_listed_under_another_name_does_not_wait_for_itself(start):
    holder = start()
    put(holder, prompt("chat", 5))
    with reserved_addresses(1) as (address,):
        alias = address.replace("127.0.0.1", "localhost")
        tier = start(listen=address, peers=[alias, holder.address])
    partial = load(tier, prompt("chat"))
    assert (partial.usable, partial.reason) == (5, Reason.MISS)


def test_a_dns_name_finds_the_holder_straight_after_start_up(start):
    holder = start()
    put(holder, prompt("chat"))
    tier = start(peers=holder.address.replace("127.0.0.1", "dns://localhost"))
    assert load(tier, prompt("chat")).fetched == 8


def test_a_prefix_is_stitched_from_peers_that_hold_different_parts(start):
    keys = prompt("chat", 30)
    head, tail = start(), start()
    put(head, keys[:12])
    put(tail, keys, start=12)
    result = load(start(peers=[tail.address, head.address]), keys)
    assert (result.fetched, result.reason) == (30, Reason.COMPLETE)


def test_a_hint_is_tried_first_and_the_fleet_makes_up_the_rest(start):
    hinted, member = start(), start()
    tier = start(peers=[member.address])
    put(hinted, prompt("whole") + prompt("part", 3))
    put(member, prompt("whole") + prompt("part"))
    assert load(tier, prompt("whole"), hinted.address).fetched == 8
    assert peer_states(tier) == {hinted.address: "ready", member.address: "closed"}
    assert load(tier, prompt("part"), hinted.address).fetched == 8


def test_a_silent_member_does_not_hold_up_what_others_can_serve(start, frozen):
    holder = start()
    put(holder, prompt("chat"))
    tier = start(peers=[frozen, holder.address], **PATIENT, evacuate_timeout_s=0)
    assert load(tier, prompt("chat")).reason is Reason.COMPLETE
    assert peer_states(tier)[frozen] != "silent"  # The load ended before the stall timeout did.


def test_a_silent_member_is_not_waited_for_again(start, frozen):
    tier = start(peers=[frozen])
    assert load(tier, prompt("first")).usable == 0
    wait_until(lambda: peer_states(tier).get(frozen) == "silent")
    # A load that waited would run out of time, since it has less than a stall timeout.
    for number in range(5):
        with tier.load(prompt(number), timeout_s=0.7) as loading:
            assert loading.result().reason in (Reason.MISS, Reason.PEER_DOWN)


def test_an_overloaded_server_says_so_and_the_client_goes_elsewhere(start):
    busy, spare = start(max_queued_bytes=4 * BLOCK_BYTES), start()
    for holder in (busy, spare):
        put(holder, prompt("chat"))
    # Claims whose blocks do not exist yet keep the queue full for as long as we like.
    later = prompt("later")
    with (
        busy.offer() as offer,
        start().claim(offer.remote, later),
        start().claim(offer.remote, later),
    ):
        wait_until(lambda: busy.status().queued_bytes == 2 * len(later) * BLOCK_BYTES)
        refused = load(start(), prompt("chat"), busy.address)
        assert (refused.usable, refused.reason) == (0, Reason.OVERLOADED)
        assert "max_queued_bytes" in refused.detail
        assert load(start(peers=[spare.address]), prompt("chat"), busy.address).usable == 8


def test_the_directory_alone_leads_to_the_holders_and_forgets_evicted_keys(
    redis, start, monkeypatch
):
    monkeypatch.setattr(membership, "MAX_KNOWN", 0)  # As in a fleet too large to ask.
    monkeypatch.setattr(redis_discovery, "PATIENCE_S", 30)
    monkeypatch.setattr(redis_discovery, "STARTUP_PATIENCE_S", 30)
    keys = prompt("chat", 30)
    head, tail, bystander = (start(slots=20, peers=redis.url) for _ in range(3))
    put(head, keys[:12])
    put(tail, keys, start=12)
    put(bystander, prompt("other", 20))
    wait_until(lambda: len(redis.entries()) == 50)
    tier = start(peers=redis.url)
    assert load(tier, keys).fetched == 30
    assert set(peer_states(tier)) == {head.address, tail.address}

    bystander.clear()
    wait_until(lambda: len(redis.entries()) == 30)


def test_loads_go_on_while_redis_is_frozen_flushed_down_and_restarted(redis, start):
    holder, tier = start(peers=redis.url), start(peers=redis.url)
    put(holder, prompt("before"))
    wait_until(lambda: load(tier, prompt("before")).fetched)
    faults = [redis.freeze, redis.thaw, redis.client.flushall, redis.kill, redis.start]
    for number, fault in enumerate(faults):
        fault()
        put(holder, prompt(number))
        assert load(tier, prompt(number)).fetched == 8
    wait_until(lambda: len(redis.entries()) == 6 * 8)
    assert load(start(peers=redis.url), prompt(0)).fetched == 8
