"""Checks for an `OrderedTransport`."""

from transports.conformance.bench import NUM_BLOCKS, Bench, Move, require
from transports.data import Outcome

_FAILED = (Outcome.REFUSED, Outcome.BROKEN)


def a_discarded_transfer_keeps_its_place(bench: Bench) -> None:
    a, b = bench.start(2)
    expected = a.blocks([1, 2, 3, 4]) + b.blocks(range(4, NUM_BLOCKS))
    more_than_the_pool = [0] * (10 * NUM_BLOCKS)
    writes = [a.write(b.endpoint, sources, []) for sources in ([1, 2], more_than_the_pool, [3, 4])]
    for count, slots in [(2, [0, 1]), (len(more_than_the_pool), None), (2, [2, 3])]:
        b.expect(b.receive(a.endpoint, count, slots), Outcome.DONE)
    for write in writes:
        a.expect(write, Outcome.DONE)
    require(b.blocks() == expected, "a discarded transfer upset its neighbours or the pool")


def a_refusal_ends_only_that_link(bench: Bench) -> None:
    a, b, c, d = bench.start(4)
    before = a.blocks()
    pending = a.receive(b.endpoint, 1, [0])
    a.expect(a.write(b.endpoint, [NUM_BLOCKS], []), Outcome.REFUSED)
    a.expect(a.receive(c.endpoint, 2, [1, 1]), Outcome.REFUSED)
    a.expect(pending, *_FAILED)
    for peer in (b, c):
        a.expect(a.write(peer.endpoint, [0], []), *_FAILED)
        a.expect(a.receive(peer.endpoint, 1, [0]), *_FAILED)
    Move(a, d, [0], [1]).expect_arrival()
    require(a.blocks() == before, "a failed receive changed the pool")


def unequal_counts_fail(bench: Bench) -> None:
    a, b = bench.start(2)
    before = b.blocks()
    a.write(b.endpoint, [0, 1, 2], [])
    b.expect(b.receive(a.endpoint, 2, [0, 1]), *_FAILED)
    b.expect(b.receive(a.endpoint, 1, [2]), *_FAILED)
    require(b.blocks() == before, "a receive of the wrong size changed the pool")


def a_fence_keeps_the_order(bench: Bench) -> None:
    a, b = bench.start(2)
    before = b.blocks([0, 1])
    fenced = b.receive(a.endpoint, 2, [0, 1])
    b.endpoint = b.transport.fence_window()
    b.expect(fenced, Outcome.BROKEN)
    a.write(b.endpoint, [0, 1], [])
    Move(a, b, [2, 3], [2, 3]).expect_arrival()
    require(b.blocks([0, 1]) == before, "a fenced receive changed the pool")
