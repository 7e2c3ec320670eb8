"""A process at its limit of descriptors says so, and carries on."""

import io
import logging
import os
import resource
from contextlib import ExitStack, closing, suppress

import pytest

from kvpeer.child import Child
from tests.support.waiting import wait_until
from tests.transports.nixl.nodes import Node
from tiering import Layout, Reason, Tier
from transports import Loss, Outcome, descriptors
from transports.zmq import ZmqLink

NAMED = "out of file descriptors"


class Cramped(Node):
    def __init__(self):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        logging.basicConfig(stream=(log := io.StringIO()))
        super().__init__(allow_cma=False, num_threads=1)
        self._link, self._log, self._hoard = ZmqLink("127.0.0.1:0"), log, []
        self.news()  # libzmq's threads are running, and what is imported late is imported.

    def leave_free(self, count):
        with suppress(OSError):
            while True:
                self._hoard.append(os.dup(2))
        for _ in range(min(count, len(self._hoard))):
            os.close(self._hoard.pop())

    def news(self):
        self._link.wait(0.01)
        return self._link.receive()

    def send(self, peer, frame):
        self._link.send(peer, frame)

    def make_way_and_turn_away(self, old, new):
        self._link.hang_up(old)
        self._link.send(new, b"no room")
        self._link.hang_up(new)

    def try_write(self, target):
        write_id = self.submit(target)
        self.ending(write_id)
        return self.completions(write_id)[-1]

    def try_fence(self):
        try:
            return self.fence_window()
        except RuntimeError as error:
            return str(error)

    def state(self):
        return self._link.address, self._log.getvalue(), self.transport.needs_new_window


@pytest.fixture
def cramped():
    with Child(Cramped) as child:
        yield child


@pytest.fixture
def node():
    with ExitStack() as stack:

        def make():
            made = Node(allow_cma=False, num_threads=1)
            stack.callback(made.transport.close)
            return made

        yield make


def test_a_link_names_what_it_cannot_dial_and_dials_it_later(cramped):
    with closing(ZmqLink("127.0.0.1:0")) as peer:
        for free in (0, 2, 3):
            cramped.call("leave_free", free)
            cramped.call("send", peer.address, b"lost")
            (lost,) = wait_until(lambda: cramped.call("news"))
            assert lost.loss is Loss.REFUSED and NAMED in lost.detail
        assert cramped.call("state")[1].count(NAMED) == 1

        cramped.call("leave_free", 100)
        cramped.call("send", peer.address, b"heard")
        assert wait_until(peer.receive)[0].frame == b"heard"


def test_a_link_that_is_too_short_to_take_a_peer_can_still_turn_it_away(cramped):
    with closing(ZmqLink("127.0.0.1:0")) as old, closing(ZmqLink("127.0.0.1:0")) as new:
        cramped.call("send", old.address, b"hello")
        wait_until(old.receive)
        cramped.call("leave_free", descriptors.TO_DIAL - 10)

        cramped.call("make_way_and_turn_away", old.address, new.address)

        assert wait_until(lambda: cramped.call("news") or new.receive())[0].frame == b"no room"


def test_a_link_logs_that_it_cannot_accept_and_accepts_later(cramped):
    with closing(ZmqLink("127.0.0.1:0", peer_timeout_s=600)) as peer:
        cramped.call("leave_free", 0)
        peer.send(cramped.call("state")[0], b"patient")
        wait_until(lambda: not cramped.call("news") and NAMED in cramped.call("state")[1])

        cramped.call("leave_free", 100)
        assert wait_until(lambda: cramped.call("news"))[0].frame == b"patient"


def test_a_writer_refuses_new_targets_and_goes_on_serving_old_ones(cramped, node):
    old, new = node().endpoint, node().endpoint
    assert cramped.call("write", old) is Outcome.DONE
    cramped.call("leave_free", 0)

    for _ in range(20):
        refusal = cramped.call("try_write", new)
        assert refusal.outcome is Outcome.REFUSED and NAMED in refusal.detail
    assert cramped.call("write", old) is Outcome.DONE

    cramped.call("leave_free", 100)
    assert cramped.call("write", new) is Outcome.DONE


def test_a_receiver_that_could_not_accept_asks_for_a_fence_and_recovers(cramped, node):
    writer, endpoint = node(), cramped.call("get_endpoint")
    assert not cramped.call("state")[2]
    cramped.call("leave_free", 0)

    assert writer.write(endpoint) is not Outcome.DONE
    assert cramped.call("state")[2]
    assert NAMED in cramped.call("try_fence")

    cramped.call("leave_free", 100)
    for _ in range(3):  # One of these agents is given the lost listener's number.
        assert writer.write(cramped.call("try_fence")) is Outcome.DONE
        assert not cramped.call("state")[2]


class Counting:
    def __init__(self):
        self._tier = Tier(Layout(1 << 20), "64MiB")
        self._tier.put(keys("hub"), [bytes(1 << 20)] * 8)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    def room(self):
        return descriptors.room_for_peers(self._tier.settings.num_threads, most=100)

    def address(self):
        return self._tier.address

    def load(self, name, peer):
        with self._tier.load(keys(name), peer) as load:
            return load.result().reason


def keys(name):
    return [f"{name} {n}".encode() for n in range(8)]


@pytest.mark.slow
def test_no_peer_takes_more_room_than_was_said():
    with Child(Counting) as hub, ExitStack() as stack:
        room = hub.call("room")
        assert room >= 10
        for n in range(1, 5):
            peer = stack.enter_context(Tier(Layout(1 << 20), "16MiB"))
            peer.put(keys(n), [bytes(1 << 20)] * 8)
            assert peer.load(keys("hub"), hub.call("address")).result().reason is Reason.COMPLETE
            assert hub.call("load", n, peer.address) is Reason.COMPLETE
        # Each sending agent also opens a timer with its first connection.
        assert room - 5 <= hub.call("room") < room
