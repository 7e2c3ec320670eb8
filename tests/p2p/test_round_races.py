"""Writes that fail or land late, and the fences that follow."""

import pytest

from kvpeer.lab.simulation.network import Wires, alias_of
from kvpeer.lab.simulation.world import World
from tests.support.staged import KEYS, OTHER_KEYS, acquainted, expect
from tiering import Layout, Reason
from transports.faults import Fault, Rule

A_BLOCK_A_SLICE = Layout(block_bytes=256 << 10)


@pytest.mark.parametrize("fault", [Fault.RAISE_BEFORE_SUBMIT, Fault.RAISE_AFTER_SUBMIT])
def test_a_submission_raises_after_the_producer_has_finished(world, fault):
    s, c = acquainted(world)
    with s.tier.offer("h") as offer:
        s.add(offer, KEYS)
    s.process.inject(Rule(fault))
    c.claim(offer.remote, KEYS)
    expect(
        world,
        f"""
        c → s  fetch
        s suffers {fault}
        s → c  failing
        s → c  transfer_done
        c → s  abort_fetch
        c has 0 blocks: transfer_failed
        c → s  release
        s → c  abort_ack
        c fences
        """,
    )


def test_a_submission_is_refused_after_the_producer_has_finished(world):
    s, c = acquainted(world)
    with s.tier.offer("h") as offer:
        s.add(offer, KEYS)
    s.process.inject(Rule(Fault.REFUSE))
    c.claim(offer.remote, KEYS)
    expect(
        world,
        """
        c → s  fetch
        s suffers refuse
        s → c  failing
        s → c  transfer_done
        c → s  abort_fetch
        c has 0 blocks: transfer_failed
        c → s  release
        s → c  abort_ack
        """,
    )


def test_one_slice_fails_while_its_siblings_write(world):
    s, c = acquainted(world, layout=A_BLOCK_A_SLICE, slots=16)
    s.process.inject(Rule(Fault.REFUSE, skip=1, times=1), Rule(Fault.STALL, skip=2))
    load = c.load(KEYS, s.address)
    world.timeline.run(2.0)
    assert (load.result(0).usable, load.result(0).reason) == (1, Reason.TRANSFER_FAILED)
    assert c.process.leftovers()["taken_slots"] == 3
    assert s.process.leftovers()["pinned"] == 4
    s.process.inject()
    expect(
        world,
        """
        c → s  fetch
        s suffers refuse
        s suffers stall
        s suffers stall
        s → c  slice_done
        s → c  failing
        c → s  abort_fetch
        c has 1 blocks: transfer_failed
        s → c  abort_ack
        """,
    )


def test_a_block_that_lands_after_its_failed_checksum_meets_a_fence(world):
    s, c = acquainted(world, slots=4)
    s.process.inject(Rule(Fault.LATE_DONE, delay_s=2.0))
    c.load(KEYS, s.address)
    expect(
        world,
        """
        c → s  fetch
        s suffers late_done
        s → c  slice_done
        s → c  transfer_done
        c → s  lookup
        c has 0 blocks: corrupt
        c fences
        """,
    )
    assert c.put(OTHER_KEYS) == 4


def test_a_healthy_load_survives_the_fence_of_a_frozen_peer(world):
    s, c = acquainted(world, drain_timeout_s=0.5)
    slow = world.start("slow")
    slow.put(OTHER_KEYS)
    c.load(KEYS, s.address)
    world.timeline.run(0.003)
    s.process.freeze()
    world.timeline.run(1.0)
    slow.process.inject(Rule(Fault.THROTTLE, bytes_per_s=512))
    load = c.load(OTHER_KEYS, slow.address)
    world.wait_for("the healthy load", load.done)
    s.process.resume()
    expect(
        world,
        """
        c → s  fetch
        c → s  abort_fetch
        c has 0 blocks: stalled
        c → slow  connect
        slow → c  connect
        slow → c  connect_ack
        c → slow  connect_ack
        c → slow  fetch
        slow suffers throttle
        c → slow  abort_fetch
        c fences
        c → slow  fetch
        slow suffers throttle
        slow → c  abort_ack
        slow → c  slice_done
        slow → c  transfer_done
        c has 4 blocks: complete
        s → c  abort_ack
        """,
    )


def test_a_fence_that_fails_is_tried_again_though_the_quarantine_has_emptied(world):
    s, c = acquainted(world, drain_timeout_s=0.5)
    c.process.transport.fences_to_fail = 1
    s.process.freeze()
    c.load(KEYS, s.address)
    world.wait_for("the fence to fail", lambda: c.process.transport.breakdowns)
    s.process.resume()
    world.drain()
    c.load(KEYS, s.address)
    expect(
        world,
        """
        c → s  fetch
        c → s  abort_fetch
        c has 0 blocks: stalled
        s → c  abort_ack
        c fences
        c → s  fetch
        s → c  slice_done
        s → c  transfer_done
        c has 4 blocks: complete
        """,
    )


def test_a_peer_that_failed_long_ago_is_tried_at_once(world):
    s, c = acquainted(world)
    s.process.inject(Rule(Fault.REFUSE, times=2))
    reasons = []
    for pause_s in (0, 0, 60):
        world.timeline.run(pause_s)
        load = c.load(KEYS, s.address)
        world.drain()
        reasons.append(load.result(0).reason)
    assert reasons == [Reason.TRANSFER_FAILED, Reason.TRANSFER_FAILED, Reason.COMPLETE]


def test_a_load_that_begins_during_a_clear_reports_nothing_that_is_gone(world):
    s, c = acquainted(world)
    c.put(KEYS[:2])
    s.process.freeze()
    c.load(OTHER_KEYS, s.address)
    world.timeline.run(0.1)
    c.clear()
    world.timeline.run(0.3)
    s.process.resume()
    s.process.inject(Rule(Fault.DELAY, message_type="lookup_resp", delay_s=0.5))
    load = c.load(KEYS, s.address, alias_of("s"))
    world.drain()
    assert load.result(0).reason is Reason.CANCELLED


def test_a_write_that_never_joins_an_ordered_link_does_not_shift_the_later_ones():
    with World(Wires(is_ordered=True)) as world:
        s, c = acquainted(world, verify=False)
        s.process.inject(Rule(Fault.RAISE_BEFORE_SUBMIT, times=1))
        loads = [c.load([key], s.address) for key in KEYS]
        world.settle()
    assert [load.result(0).usable for load in loads] == [0] * 4
