"""Dials that cross, and messages that come twice, late or from an earlier session."""

import itertools
from functools import partial

from kvpeer.lab.simulation.network import Wires, alias_of
from kvpeer.lab.simulation.world import World
from p2p.core.messages import FetchBlocks, encode
from p2p.core.session.handshake import greeting
from tests.support.staged import KEYS, OTHER_KEYS, acquainted, expect, story
from tiering import Reason
from transports.faults import Fault, Rule


def first_sent(world, kind):
    world.wait_for(kind.__name__, lambda: isinstance(world.timeline.entries[-1].subject, kind))
    return world.timeline.entries[-1].subject


def sessions(engine):
    return engine.process.core.sessions.all()


def test_both_sides_dial_at_once(world):
    a, b = world.start("a"), world.start("b")
    a.put(KEYS)
    b.put(OTHER_KEYS)
    a.load(OTHER_KEYS, b.address)
    b.load(KEYS, a.address)
    expect(
        world,
        """
        a → b  connect
        b → a  connect
        b → a  connect
        b → a  connect_ack
        a → b  connect
        a → b  connect_ack
        a → b  connect_ack
        a → b  fetch
        b → a  connect_ack
        b → a  fetch
        b → a  slice_done
        b → a  transfer_done
        a → b  slice_done
        a → b  transfer_done
        a has 4 blocks: complete
        b has 4 blocks: complete
        """,
    )
    assert len(sessions(a)) == len(sessions(b)) == 1


def test_a_peer_is_dropped_and_asked_for_again_in_the_same_instant(world):
    s, c = acquainted(world)
    [session] = sessions(c)
    c.process.driver.call(lambda: c.process.core.sessions.close(session))
    c.load(KEYS, s.address)
    expect(
        world,
        """
        c → s  disconnect
        c → s  connect
        s → c  connect
        s → c  connect_ack
        c → s  connect_ack
        c → s  fetch
        s → c  slice_done
        s → c  transfer_done
        c has 4 blocks: complete
        """,
    )
    assert len(sessions(s)) == len(sessions(c)) == 1


def test_a_connection_breaks_under_a_request(world):
    s, c = acquainted(world)
    c.process.inject(Rule(Fault.DROP_LINK, times=1))
    c.load(KEYS, s.address)
    expect(
        world,
        """
        c → s  fetch
        c suffers drop_link
        c → s  connect
        s → c  connect
        c → s  connect
        c → s  connect_ack
        s → c  connect_ack
        c → s  lookup
        s → c  lookup_resp
        c → s  fetch
        s → c  slice_done
        s → c  transfer_done
        c has 4 blocks: complete
        c fences
        """,
    )


def test_a_replaced_session_whose_acknowledgement_is_lost_asks_again(world):
    s, c = acquainted(world)
    c.put(OTHER_KEYS)
    lost = [Rule(Fault.DROP, message_type=kind) for kind in ("connect_ack", "lookup")]
    c.process.inject(Rule(Fault.DROP_LINK, times=1), *lost)
    c.load(KEYS, s.address)
    world.timeline.run(0.5)
    c.process.inject()
    c.loads[0].cancel()
    world.timeline.run(5)
    load = s.load(OTHER_KEYS, c.address)
    world.drain()
    assert load.result().reason is Reason.COMPLETE


def test_a_second_name_for_a_peer_does_not_disturb_its_session(world):
    s, c = acquainted(world)
    s.put(OTHER_KEYS)
    c.load(KEYS, s.address)
    c.load(OTHER_KEYS, alias_of("s"))
    expect(
        world,
        """
        c → s  fetch
        c → s.alias  connect
        s → c  connect
        c → s  connect
        c → s  connect_ack
        c → s  fetch
        s → c  connect_ack
        s → c  slice_done
        s → c  transfer_done
        c has 4 blocks: complete
        s → c  slice_done
        s → c  transfer_done
        c has 4 blocks: complete
        """,
    )
    assert len(sessions(s)) == len(sessions(c)) == 1


def test_every_message_is_duplicated_after_the_slots_have_been_reused(world):
    s, c = acquainted(world, slots=4)
    for node in (s, c):
        node.process.inject(Rule(Fault.DUPLICATE, delay_s=1.0))
    c.load(KEYS, s.address)
    expect(
        world,
        """
        c → s  fetch
        c suffers duplicate
        s → c  slice_done
        s suffers duplicate
        s → c  transfer_done
        s suffers duplicate
        c has 4 blocks: complete
        """,
    )
    assert c.put(OTHER_KEYS) == 4
    world.timeline.run(2.0)
    assert sum(verb.startswith("hears") for _, _, verb, _ in world.timeline.entries) == 3
    expect(world, "")


def test_a_fetch_arrives_after_its_abort(world):
    s, c = acquainted(world)
    c.process.inject(Rule(Fault.REORDER, message_type="fetch", delay_s=1.0))
    c.load(KEYS, s.address)
    expect(
        world,
        """
        c → s  fetch
        c suffers reorder
        c → s  abort_fetch
        c has 0 blocks: stalled
        s → c  abort_ack
        c fences
        """,
    )


def test_a_fetch_from_before_a_reconnect_writes_nothing(world):
    s, c = acquainted(world, slots=4)
    c.load(KEYS, s.address)
    old_fetch = first_sent(world, FetchBlocks)
    world.drain()
    world.network.cut("s", "c")
    world.timeline.run(0.1)
    c.put(OTHER_KEYS)
    c.lookup(KEYS, s.address)
    world.drain()
    story(world)

    # Its count is ahead of the new session's, so only the tokens can give it away.
    old_fetch.stamp = (*old_fetch.stamp[:2], 1000)
    s.process.driver.call(lambda: s.process.core.receive(c.address, encode(old_fetch)))
    expect(world, "s → c  disconnect")  # It names the old session, so the new one goes on.


def test_a_dead_nodes_connect_arrives_after_its_successors(world):
    s, dead = world.start("s"), world.start("c")
    s.put(KEYS)
    context, token = dead.process.core.context, dead.process.incarnation + 1
    last_word = encode(greeting(context, dead.client.model.space, context.endpoint, token))
    world.kill("c")
    c = world.start("c")
    c.load(KEYS, s.address)
    first_sent(world, FetchBlocks)
    story(world)
    s.process.driver.call(lambda: s.process.core.receive(c.address, last_word))
    expect(
        world,
        """
        s → c  connect
        c → s  connect
        c → s  connect_ack
        s → c  connect_ack
        s → c  slice_done
        s → c  transfer_done
        c has 4 blocks: complete
        """,
    )


def test_a_message_for_a_forgotten_session_opens_no_new_one(world):
    s, c = acquainted(world)
    [session] = sessions(s)
    s.process.inject(Rule(Fault.DROP, message_type="disconnect", times=1))
    s.process.driver.call(lambda: s.process.core.sessions.close(session))
    c.lookup(KEYS, s.address)
    expect(
        world,
        """
        s → c  disconnect
        s suffers drop
        c → s  lookup
        s → c  disconnect
        """,
    )
    assert sessions(s) == sessions(c) == []


def test_a_push_that_crosses_a_disconnect_keeps_its_place_on_the_link():
    with World(Wires(is_ordered=True)) as world:
        s, c = acquainted(world)
        [session] = sessions(c)
        with s.tier.offer("h") as offer:
            s.add(offer, OTHER_KEYS)
            offer.push(c.address)
        c.process.driver.call(lambda: c.process.core.sessions.close(session))
        world.timeline.run(0.1)
        load = c.load(KEYS, s.address)
        world.settle()
    assert load.result(0).reason is Reason.COMPLETE


def test_nodes_with_full_session_tables_come_to_rest(world):
    fleet = [world.start(name, max_peers=2) for name in "abcdef"]
    for node, peer in itertools.permutations(fleet, 2):
        node.process.later(world.dice.random() / 100, partial(node.lookup, KEYS[:1], peer.address))
    world.timeline.run(2.0)
    story(world)
    world.timeline.run(2.0)
    assert story(world) == []
