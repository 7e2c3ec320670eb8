"""The one load engine, over our own pool and over one whose engine grants the slots."""

from functools import partial

import pytest

from kvpeer.lab.simulation.network import Wires, address_of, alias_of
from kvpeer.lab.simulation.world import World
from p2p.core.server import offers
from tests.support.staged import KEYS, OTHER_KEYS, acquainted, story
from tiering import Layout, Reason, Remote, Shard
from transports import Completion, Outcome
from transports.faults import Fault, Rule

WITH_TOKENS = Layout(64, fields={"block_tokens": "16"})

either_store = pytest.mark.parametrize("grants_slots", [False, True], ids=["ours", "granted"])


def result_of(world, load):
    world.wait_for("the load", load.done)
    return load.result()


def keep_busy(engine, seconds):
    """Its pool's owner answers late, as under an engine's lock."""
    process, find_now = engine.process, engine.client.model.find
    engine.client.model.find = lambda request: process.later(
        seconds, partial(process.driver.call, partial(find_now, request))
    )


def states(engine):
    return {peer.address: peer.state for peer in engine.process.node.describe().peers}


@either_store
def test_a_handoff_survives_one_drop_of_the_control_link(world, grants_slots):
    s, c = world.start("s"), world.start("c", grants_slots=grants_slots)
    load = c.claim(Remote(s.address, "h"), KEYS)
    world.timeline.run(0.1)
    world.network.cut("s", "c")
    world.timeline.run(0.1)
    with s.tier.offer("h") as offer:
        s.add(offer, KEYS)
    result = result_of(world, load)
    assert (result.fetched, result.reason) == (4, Reason.COMPLETE)


@either_store
@pytest.mark.parametrize("by_hint", [True, False], ids=["hinted", "member"])
@pytest.mark.parametrize(("recompute_s", "reason"), [(10, "complete"), (1.5, "too_slow")])
def test_a_busy_server_is_waited_for_while_that_beats_recomputing(
    world, grants_slots, by_hint, recompute_s, reason
):
    s = world.start("s", layout=WITH_TOKENS)
    settings = {"prefill_tokens_per_s": 4 * 16 / recompute_s, "peers": () if by_hint else s.address}
    c = world.start("c", layout=WITH_TOKENS, grants_slots=grants_slots, **settings)
    s.put(KEYS)
    keep_busy(s, 2.0)
    result = result_of(world, c.load(KEYS, *[s.address] * by_hint))
    assert result.reason == reason
    assert result.seconds < recompute_s + 0.1


def test_a_slow_link_is_not_taken_for_a_busy_server(world):
    s, c = acquainted(world, layout=WITH_TOKENS, prefill_tokens_per_s=4 * 16 / 1.5)
    s.put(OTHER_KEYS)
    result_of(world, c.load(OTHER_KEYS, s.address))
    s.process.inject(Rule(Fault.STALL))
    result = result_of(world, c.load(KEYS, s.address))
    s.process.inject()
    assert result.usable == 0
    assert result.seconds < 1.1


def test_a_sharded_pull_is_priced_by_its_blocks_and_not_by_its_keys(world):
    s, c = acquainted(world, slots=64, layout=WITH_TOKENS, prefill_tokens_per_s=1600)
    keys = Shard(kv_heads=8).keys([b"block one", b"block two"])
    c.process.core.context.health.of(s.address).latency_s = 0.05
    result = result_of(world, c.load(keys, s.address))
    assert result.reason is Reason.TOO_SLOW
    assert "against 0.02 s to recompute" in result.detail


def test_a_prompt_too_short_to_repay_a_search_asks_nobody(world):
    s = world.start("s", layout=WITH_TOKENS)
    c = world.start("c", layout=WITH_TOKENS, peers=s.address, prefill_tokens_per_s=20_000)
    s.put(KEYS)
    assert result_of(world, c.load(KEYS[:1])).reason is Reason.TOO_SLOW
    assert story(world) == ["c has 0 blocks: too_slow"]
    assert result_of(world, c.load(KEYS)).reason is Reason.COMPLETE


def test_a_cancelled_load_asks_no_more_members(world):
    hinted, *members = (world.start(name) for name in "habcde")
    c = world.start("z", peers=[member.address for member in members])
    c.lookup(KEYS, hinted.address)
    world.timeline.run(0.1)
    hinted.process.freeze()
    load = c.load(KEYS, hinted.address, alias_of("h"))
    world.timeline.run(0.05)
    load.cancel()
    world.timeline.run(0.01)
    story(world)
    hinted.process.resume()
    world.timeline.run(2.0)
    assert not [line for line in story(world) if line.endswith("lookup")]


def test_offers_stay_bounded_while_the_oldest_has_a_write_in_flight(world, monkeypatch):
    monkeypatch.setattr(offers, "MAX_OFFERS", 20)
    s, c = acquainted(world)
    s.process.inject(Rule(Fault.STALL))
    with s.tier.offer("oldest") as oldest:
        s.add(oldest, KEYS)
    c.claim(oldest.remote, KEYS)
    world.timeline.run(0.1)
    for number in range(500):
        s.tier.offer(str(number)).seal()
    world.timeline.run(0.1)
    assert s.process.core.tables()["offers"] == 20
    s.process.inject()


def test_sources_stay_pinned_after_a_submission_raises_until_its_write_has_ended(world):
    s, c = acquainted(world)
    transport, writes = s.process.transport, []

    def take_and_raise(write):
        writes.append(write.id)
        raise RuntimeError("it may be running")

    transport.submit = take_and_raise
    assert result_of(world, c.load(KEYS, s.address)).reason is Reason.TRANSFER_FAILED
    world.timeline.run(2.0)
    assert s.process.leftovers()["pinned"] == 4
    s.process.driver.call(partial(s.process.driver._completed, Completion(*writes, Outcome.DONE)))
    world.timeline.run(0.01)
    assert s.process.leftovers() == {}


def test_a_transport_that_raised_without_taking_the_write_does_not_keep_its_sources(world):
    s, c = acquainted(world)
    s.process.transport.submit = lambda write: 1 / 0
    assert result_of(world, c.load(KEYS, s.address)).reason is Reason.TRANSFER_FAILED


@either_store
@pytest.mark.parametrize("mishap", ["killed", "frozen"])
def test_an_absent_member_is_shown_and_does_not_turn_a_miss_into_a_failure(
    world, grants_slots, mishap
):
    s, absent = world.start("s"), world.start("x")
    c = world.start("c", grants_slots=grants_slots, peers=[s.address, absent.address])
    world.kill("x") if mishap == "killed" else absent.process.freeze()
    for _ in range(3):
        assert result_of(world, c.load(KEYS)).reason is Reason.MISS
    assert states(c) == {"s:1": "ready", "x:1": "down" if mishap == "killed" else "silent"}
    named = result_of(world, c.load(KEYS, absent.address))
    assert named.reason is (Reason.UNREACHABLE if mishap == "killed" else Reason.PEER_DOWN)

    world.launch(absent.process.spec) if mishap == "killed" else absent.process.resume()
    world.timeline.run(6.0)
    states(c)  # Being asked makes it look.
    world.timeline.run(0.1)
    assert states(c)["x:1"] == "ready"


def test_a_member_that_was_never_up_is_shown_without_any_load(world):
    c = world.start("c", peers=address_of("x"))
    states(c)
    world.timeline.run(0.1)
    assert states(c) == {"x:1": "down"}


def test_two_names_for_a_peer_share_its_health(world):
    s, c = acquainted(world)
    result_of(world, c.load(KEYS, alias_of("s")))
    s.process.freeze()
    assert result_of(world, c.load(OTHER_KEYS, s.address)).reason is Reason.STALLED
    assert result_of(world, c.load(OTHER_KEYS, alias_of("s"))).reason is Reason.PEER_DOWN
    assert states(c) == {"s:1": "silent"}
    s.process.resume()


def test_a_peer_is_not_blamed_for_a_pause_that_both_nodes_shared(world):
    s, c = acquainted(world)
    keep_busy(s, 0.5)
    load = c.load(KEYS, s.address)
    world.timeline.run(0.3)
    for node in (s, c):
        node.process.freeze()
    world.timeline.run(3.0)
    c.process.resume()
    world.timeline.run(0.2)
    s.process.resume()
    assert result_of(world, load).reason is Reason.COMPLETE


def test_a_fenced_window_is_reused_only_once_its_writer_says_that_it_has_stopped(world):
    s, c = acquainted(world, drain_timeout_s=0.5)
    window, reused = c.process.core.context.endpoint, []
    c.process.transport.reuse_window = reused.append
    s.process.freeze()
    c.load(KEYS, s.address)
    world.timeline.run(3.0)
    assert c.process.core.context.endpoint != window
    assert reused == []
    s.process.resume()
    world.timeline.run(0.1)
    assert reused == [window]


def test_a_window_that_no_new_peer_can_reach_is_replaced_at_the_first_failure(world, monkeypatch):
    s, c = acquainted(world)
    monkeypatch.setattr(type(c.process.transport), "needs_new_window", True)
    s.process.inject(Rule(Fault.REFUSE, times=1))
    result_of(world, c.load(KEYS, s.address))
    world.timeline.run(0.1)
    assert "c fences" in story(world)


def test_a_write_is_not_stalled_while_its_bytes_move(world):
    s, c = acquainted(world)
    s.process.inject(Rule(Fault.STALL))
    load = c.load(KEYS, s.address)
    world.timeline.run(0.01)
    [write_id] = s.process.transport._held
    for _ in range(50):
        s.process.driver.call(
            partial(s.process.driver._completed, Completion(write_id, Outcome.MOVING))
        )
        world.timeline.run(0.1)
    s.process.inject()
    assert result_of(world, load).reason is Reason.COMPLETE


def test_offers_of_two_producers_under_one_id_are_kept_apart():
    with World(Wires(is_ordered=True)) as world:
        first, second, c = world.start("a"), world.start("b"), world.start("c")
        c.tier.release(Remote(first.address, "h"))
        waiting = c.claim(Remote(first.address, "h"), KEYS)
        world.timeline.run(0.1)
        with second.tier.offer("h") as offer:
            second.add(offer, OTHER_KEYS + KEYS)
            offer.push(c.address)
        world.timeline.run(0.1)
        assert c.tier.match(OTHER_KEYS) == 4
        waiting.release()
        world.settle()
