"""Work is counted in lines run, on the simulator. `kvpeer bench --only scale` times the same."""

import threading

import pytest

from kvpeer.child import Child
from kvpeer.lab.bench import growth
from kvpeer.lab.simulation.network import Wires
from kvpeer.lab.simulation.work_meter import WorkMeter
from kvpeer.lab.simulation.world import World
from p2p.interface import TURN_KEYS
from tests.support.caches import bare_pool
from tiering import Layout, Reason, Remote, Tier
from tiering.node.blocks import Blocks, Reservation

REAL_COST = Wires(frame_s=0.0001, block_s=1e-7, line_s=50e-9)
MOST_STEP_LINES = 1_000_000  # 50 ms at that cost.


def keys_of(name, count):
    return [b"%s.%d" % (name, at) for at in range(count)]


def pulls(world, count):
    s, c = world.start("s", 64 + 8 * count), world.start("c", 64 + 8 * count)
    for number in range(count):
        s.put(keys := keys_of(b"shared", 64) + keys_of(b"p%d" % number, 8))
        c.load(keys, s.address)
    return s, c


def waiting_claims(world, count):
    s, c = world.start("s", 8 * count), world.start("c", 8 * count)
    for number in range(count):
        c.claim(Remote(s.address, str(number)), keys_of(b"p%d" % number, 8))
    world.timeline.run(1.0)
    for number in range(count):
        with s.tier.offer(str(number)) as offer:
            s.add(offer, keys_of(b"p%d" % number, 8))
    return s, c


def one_long_load(world, count):
    s, c = world.start("s", count), world.start("c", count)
    s.put(keys := keys_of(b"p", count))
    c.load(keys, s.address)
    return s, c


def a_chunked_handoff(world, count):
    s, c = world.start("s", count), world.start("c", count)
    c.claim(Remote(s.address, "h"), keys := keys_of(b"p", count))
    with s.tier.offer("h") as offer:
        for start in range(0, count, 4):
            s.add(offer, keys[start : start + 4])
            world.timeline.run(0.002)
    return s, c


@pytest.mark.parametrize(
    ("work", "few"),
    [(pulls, 30), (waiting_claims, 30), (one_long_load, 2500), (a_chunked_handoff, 100)],
)
@pytest.mark.slow
def test_ten_times_the_work_costs_about_ten_times_as_much_in_short_steps(work, few):
    def lines(count):
        with World(REAL_COST) as world:
            s, c = work(world, count)
            world.drain()
        assert {load.result().reason for load in c.loads} == {Reason.COMPLETE}
        assert max(s.process.longest_step_lines, c.process.longest_step_lines) < MOST_STEP_LINES
        return s.process.meter.lines, c.process.meter.lines

    for small, large in zip(lines(few), lines(10 * few), strict=True):
        assert large < 13 * small


def test_getting_each_block_of_a_chain_alone_costs_the_same_for_each():
    def lines(count):
        pool, keys, meter = bare_pool(count, 8), keys_of(b"p", count), WorkMeter()
        with Reservation(pool, keys, 0):
            pass
        with meter.counting():
            for key in keys:
                Blocks(pool, [key]).release()
        return meter.lines

    assert lines(2000) < 11 * lines(200)


def test_a_queued_claim_costs_next_to_nothing_while_it_waits():
    count = 3 * TURN_KEYS
    with World(REAL_COST) as world:
        s, c = world.start("s"), world.start("c", count)
        c.put(keys_of(b"held", 10))
        with c.tier.get(keys_of(b"held", 10)):
            load = c.claim(Remote(s.address, "h"), keys_of(b"p", count))
            world.timeline.run(1.0)
            before = c.process.meter.lines
            world.timeline.run(10.0)
            assert c.process.leftovers()["queued_handoffs"] == 1
            assert c.process.meter.lines - before < count
        world.timeline.run(0.1)
        assert "queued_handoffs" not in c.process.leftovers()
        load.release()
        world.settle()


def test_the_index_takes_at_most_230_bytes_a_key():
    assert growth.index_bytes_per_key(40_000) <= 230


@pytest.mark.long
@pytest.mark.parametrize("work", ["loads", "keys"])
def test_the_largest_burst_completes_with_default_settings_beside_a_bystander(work):
    count, reasons, is_over = growth.LARGEST[work], [], threading.Event()
    with (
        Child(growth.Side, work, count) as server,
        Child(growth.Side, work, count) as client,
        Tier(Layout(growth.BLOCK_BYTES), growth.BLOCK_BYTES) as bystander,
    ):
        server.call("fill")
        addresses = server.call("address"), client.call("address")

        def stand_by():
            while not is_over.is_set():
                for number, address in enumerate(addresses):
                    with bystander.load([number.to_bytes(36, "big")], address) as load:
                        reasons.append((address, load.result().reason))

        thread = threading.Thread(target=stand_by)
        thread.start()
        try:
            # A deadline would time this machine. The benchmark runs them under the default one.
            client.call("ask", addresses[0], 120)
            client.call("finish")
        finally:
            is_over.set()
            thread.join()
    assert {reason for address, reason in reasons if address == addresses[0]} == {Reason.COMPLETE}
    assert {reason for _, reason in reasons} <= {Reason.COMPLETE, Reason.MISS}
