"""When MOVING is said. `test_networks.py` has really slow links."""

import itertools

import pytest

from tests.support.waiting import wait_until
from transports import Outcome, sockets
from transports.faults import FaultyTransport, Plan


@pytest.fixture
def readings(monkeypatch):
    taken, read = [], sockets._tcp_info
    monkeypatch.setattr(sockets, "_tcp_info", lambda *of: taken.append(read(*of)) or taken[-1])
    return taken


def test_a_frozen_target_is_not_moving_while_another_on_its_host_is(node, peer, readings):
    writer, healthy = node(256, allow_cma=False, num_threads=1), node(256)
    assert writer.write(peer.endpoint, [0]) is Outcome.DONE
    peer.freeze()
    stuck = [writer.submit(peer.endpoint, range(16)) for _ in range(16)]
    wait_until(lambda: len(readings) > 8 and len(set(readings[-8:])) == 1)  # Its buffers are full.
    assert readings[-1]
    said, until = len(writer.story(stuck[-1])), len(readings) + 4

    while len(readings) < until:
        assert writer.write(healthy.endpoint, [0]) is Outcome.DONE

    assert len(writer.story(stuck[-1])) == said
    peer.thaw()
    assert {writer.ending(write_id) for write_id in stuck} == {Outcome.DONE}


def test_a_slow_write_is_said_to_move_for_as_long_as_it_does(node, peer, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(sockets, "_tcp_info", lambda *_: (1, next(ticks), 0))
    writer = node(allow_cma=False)
    writer.transport = FaultyTransport(writer.transport, Plan())
    peer.freeze()
    write_id = writer.submit(peer.endpoint)
    wait_until(lambda: writer.story(write_id).count(Outcome.MOVING) > 1)
    peer.thaw()
    assert writer.ending(write_id) is Outcome.DONE
