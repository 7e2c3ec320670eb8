import random
import threading

import pytest

from kvpeer.lab.memory import MemoryNetwork
from transports import Completion, Loss, Outcome, Received, Write, conformance


class Steps(list):
    def run(self, count=None, choose=lambda count: 0):
        while self and count != 0:
            self.pop(choose(len(self)))()
            count = count and count - 1


@pytest.fixture
def steps():
    return Steps()


@pytest.fixture
def network(steps):
    return MemoryNetwork(steps.append)


def losses(link):
    return [(lost.peer, lost.loss) for lost in link.receive()]


def test_order_survives_any_schedule_and_hanging_up(network, steps):
    a, b = network.link("a:1"), network.link("b:1", aliases=["alias:1"])
    for n in range(50):
        a.send("alias:1", b"%d" % n)
        a.hang_up("alias:1")
    assert not b.has_news
    steps.run(choose=random.Random(1).randrange)
    assert b.receive() == [Received("a:1", b"%d" % n) for n in range(50)]


def test_dialling_nobody_is_refused_once(network, steps):
    a = network.link("a:1")
    a.send("b:1", b"one")
    steps.run()
    b = network.link("b:1")
    a.send("b:1", b"sent before the loss was heard")
    steps.run()
    assert losses(a) == [("b:1", Loss.REFUSED)]
    a.send("b:1", b"afresh")
    steps.run()
    assert b.receive() == [Received("a:1", b"afresh")]


def test_closing_delivers_what_was_sent_and_drops_the_diallers(network, steps):
    a, b = network.link("a:1"), network.link("b:1")
    a.send("b:1", b"hello")
    steps.run()
    b.send("a:1", b"bye")
    b.close()
    reborn = network.link("b:1")
    a.send("b:1", b"for the old one")
    steps.run()
    word, lost = a.receive()
    assert (word.frame, lost.loss, reborn.receive()) == (b"bye", Loss.DROPPED, [])


def test_a_cut_loses_frames_both_ways(network, steps):
    a, b = network.link("a:1"), network.link("b:1")
    a.send("b:1", b"one")
    b.send("a:1", b"two")
    network.cut("a:1", "b:1")
    steps.run()
    assert (losses(a), losses(b)) == ([("b:1", Loss.DROPPED)], [("a:1", Loss.DROPPED)])


def test_an_address_is_taken_once(network):
    network.link("a:1")
    with pytest.raises(OSError, match="a:1"):
        network.link("a:1")


def test_wait_works_on_real_threads():
    network = MemoryNetwork()
    a, b = network.link("a:1"), network.link("b:1")
    b.wake()
    b.wait(None)
    threading.Timer(0.01, a.send, ["b:1", b"hello"]).start()
    b.wait(None)
    assert b.receive() == [Received("a:1", b"hello")]


class Transfer:
    """Three one-byte blocks on their way. The first has landed, and the second has been read."""

    def __init__(self, network, steps):
        self.source, self.destination = bytearray(b"abc"), bytearray(b"...")
        self.writer = network.transport(memoryview(self.source), 1)
        self.target = network.transport(memoryview(self.destination), 1)
        self.writer.start(lambda: None)
        self.writer.submit(Write(7, self.target.start(lambda: None), [0, 1, 2], [0, 1, 2]))
        steps.run(3)
        assert (self.destination, self.writer.poll()) == (b"a..", [])


@pytest.fixture
def transfer(network, steps):
    return Transfer(network, steps)


def test_a_write_reads_its_source_as_it_goes(transfer, steps):
    transfer.source[:] = b"XYZ"
    steps.run()
    assert (transfer.destination, transfer.writer.poll()) == (b"abZ", [Completion(7, Outcome.DONE)])


def test_a_write_to_a_fenced_window_lands_nowhere_yet_is_done(transfer, steps):
    transfer.target.fence_window()
    steps.run()
    assert (transfer.destination, transfer.writer.poll()) == (b"a..", [Completion(7, Outcome.DONE)])


@pytest.mark.parametrize("stop", [lambda writer: writer.fence_writes([7]), lambda w: w.close()])
def test_a_block_already_read_lands_after_its_write_has_ended(transfer, steps, stop):
    stop(transfer.writer)
    assert [ending.outcome for ending in transfer.writer.poll()] == [Outcome.BROKEN]
    steps.run()
    assert (transfer.destination, transfer.writer.poll()) == (b"ab.", [])


def test_a_target_that_closes_breaks_the_write(transfer, steps):
    transfer.target.close()
    steps.run()
    assert [ending.outcome for ending in transfer.writer.poll()] == [Outcome.BROKEN]
    assert transfer.destination == b"a.."


def test_a_long_write_runs_at_once_by_default():
    network, source, destination = MemoryNetwork(), random.randbytes(5000), bytearray(5000)
    writer = network.transport(memoryview(source), 1)
    writer.start(lambda: None)
    target = network.transport(memoryview(destination), 1).start(lambda: None)
    writer.submit(Write(1, target, range(5000), range(5000)))
    assert destination == source


@pytest.mark.parametrize("check", conformance.checks(ordered=True), ids=lambda c: c.__name__)
def test_the_ordered_transport_conforms(check):
    network = MemoryNetwork()
    conformance.run_check(
        check, lambda pools, size: [network.ordered_transport(pool, size) for pool in pools]
    )
