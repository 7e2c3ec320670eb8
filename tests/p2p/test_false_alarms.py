"""Links that are slow to open or to deliver, and servers that are crowded."""

import pytest

from tiering import Layout, Reason
from transports.faults import Fault, Rule

BLOCK_BYTES = 64 << 10
LAYOUT = Layout(BLOCK_BYTES, fields={"block_tokens": "16"})


def prompt(server, name, blocks):
    keys = [b"%s %d" % (name, n) for n in range(blocks)]
    server.put(keys)
    return keys


def result_of(world, load):
    world.wait_for("the load", load.done)
    return load.result()


def hold_writes(world, server, seconds):
    server.process.inject(Rule(Fault.STALL))
    world.timeline.after(seconds, server.process.inject)


@pytest.mark.parametrize(("write_s", "reason"), [(1.5, "complete"), (4.0, "too_slow")])
def test_a_block_is_given_as_long_to_land_as_it_would_take_to_recompute(world, write_s, reason):
    layout = Layout(1 << 20, fields={"block_tokens": "16"})
    s, c = (world.start(n, 8, layout, prefill_tokens_per_s=8) for n in "sc")
    result_of(world, c.load(prompt(s, b"first", 1), s.address))
    [account] = s.process.core._server._clients.values()
    account.pace.patience_s = 60  # As when the transport says that bytes are moving.
    hold_writes(world, s, write_s)
    assert result_of(world, c.load(prompt(s, b"slow", 3), s.address)).reason == reason


def test_a_peer_is_not_skipped_because_its_first_loads_lost_while_connecting(world):
    s, c = (world.start(name, 64, LAYOUT, prefill_tokens_per_s=1000) for name in "sc")
    hold_writes(world, s, 1.5)
    first = [c.load(prompt(s, name, 8), s.address) for name in (b"a", b"b")]
    assert {result_of(world, load).reason for load in first} == {Reason.TOO_SLOW}
    world.timeline.run(1.0)
    assert result_of(world, c.load(prompt(s, b"c", 8), s.address)).reason is Reason.COMPLETE


def test_the_time_to_connect_does_not_cut_a_first_load_into_single_blocks(world):
    s, c = (world.start(name, 64, LAYOUT) for name in "sc")
    sizes, submit = [], s.process.transport.submit
    s.process.transport.submit = lambda write: (sizes.append(len(write.sources)), submit(write))
    hold_writes(world, s, 1.0)
    assert result_of(world, c.load(prompt(s, b"a", 32), s.address)).reason is Reason.COMPLETE
    assert min(sizes[:-1]) >= sizes[0] > 1


def test_a_server_short_of_descriptors_serves_the_first_of_a_crowd_and_tells_the_rest_why(world):
    s = world.start("s")
    node = s.process.core
    node.context.has_descriptors = lambda: len(node.sessions.all()) < 2
    keys = prompt(s, b"a", 4)
    loads = [world.start(name).load(keys, s.address) for name in "abcdef"]
    reasons = [result_of(world, load).reason for load in loads]
    assert reasons == [Reason.COMPLETE] * 2 + [Reason.OVERLOADED] * 4
