"""Checks for every transport."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from transports.conformance.bench import BLOCK_LEN, NUM_BLOCKS, Bench, Move, require
from transports.data import Outcome

_ALL = range(NUM_BLOCKS)


def blocks_land_in_their_slots_and_nowhere_else(bench: Bench) -> None:
    a, b = bench.start(2)
    shape = (b.endpoint.num_blocks, b.endpoint.block_len)
    require(shape == (NUM_BLOCKS, BLOCK_LEN), f"the endpoint misdescribes its pool as {shape}")
    # Runs, strides, a reversal, both ends of the pool, and a source that is used twice.
    sources = [0, 1, 2, 10, 12, 14, 22, 21, 20, 63, 5, 5]
    destinations = [61, 62, 63, 7, 8, 9, 30, 33, 36, 0, 40, 50]
    original, expected = a.blocks(), b.blocks()
    for source, destination in zip(sources, destinations, strict=True):
        expected[destination] = original[source]
    Move(a, b, sources, destinations).expect_arrival()
    require(b.blocks() == expected, "a write changed slots that it did not name")
    require(a.blocks() == original, "a write changed the writer's own pool")


def every_write_ends_once(bench: Bench) -> None:
    a, b, c = nodes = bench.start(3)
    moves = [
        Move(writer, target, [slot], [first + slot])
        for slot in range(16)
        for writer, target, first in [(a, b, 16), (b, a, 16), (a, c, 16), (c, b, 32)]
    ]
    for move in moves:
        move.expect_arrival()
    for node in nodes:
        node.poll()


def an_empty_write_ends(bench: Bench) -> None:
    a, b = bench.start(2)
    a.expect(Move(a, b, [], []).write, Outcome.DONE, Outcome.REFUSED)


def a_detached_target_is_attached_again(bench: Bench) -> None:
    a, b = bench.start(2)
    a.transport.detach(b.endpoint)
    Move(a, b, [1], [2]).expect_arrival()
    a.transport.detach(b.endpoint)
    Move(a, b, [3], [4]).expect_arrival()


def an_unknown_target_fails_alone(bench: Bench) -> None:
    a, b = bench.start(2)
    a.expect(a.write(replace(b.endpoint, metadata=b"nobody"), [0], [0]), Outcome.REFUSED)
    Move(a, b, [1], [2]).expect_arrival()


def a_closed_pool_is_not_written(bench: Bench) -> None:
    a, b, c = bench.start(3)
    Move(a, b, [0], [0]).expect_arrival()
    writes = [Move(a, b, _ALL, _ALL).write for _ in range(4)]
    b.close()
    bench.scramble(b.pool)
    expected = b.blocks()
    writes.append(a.write(b.endpoint, _ALL, _ALL))
    Move(a, c, _ALL, _ALL).expect_arrival()
    a.transport.fence_writes(writes)
    for write in writes:
        a.ending(write)
    require(b.blocks() == expected, "the pool changed after `close`")


def fenced_writes_end(bench: Bench) -> None:
    a, b, c = bench.start(3)
    # An ordered target posts no receive here, so these writes cannot end by themselves.
    fenced = [a.write(b.endpoint, _ALL, _ALL) for _ in range(4)]
    spared = Move(a, c, _ALL, _ALL)
    a.transport.fence_writes(fenced)
    for write in fenced:
        a.ending(write)
    spared.expect_arrival()
    a.transport.fence_writes([*fenced, spared.write])
    Move(a, c, [1], [2]).expect_arrival()


def nothing_lands_after_a_fence(bench: Bench) -> None:
    a, b = bench.start(2)
    Move(a, b, [0], [0]).expect_arrival()
    racing = [Move(a, b, _ALL, _ALL).write for _ in range(8)]
    with ThreadPoolExecutor(1) as other_thread:
        b.endpoint = other_thread.submit(b.transport.fence_window).result()
    bench.scramble(b.pool)
    expected = b.blocks(_ALL[1:])
    Move(a, b, [1], [0]).expect_arrival()
    a.transport.fence_writes(racing)
    for write in racing:
        a.ending(write)
    require(b.blocks(_ALL[1:]) == expected, "the pool changed after `fence_window`")
