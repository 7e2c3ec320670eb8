"""Checks for transports whose writer picks the slots."""

from dataclasses import replace

from transports.conformance.bench import BLOCK_LEN, NUM_BLOCKS, Bench, Move, require
from transports.data import BLANK, Outcome


def bad_writes_are_refused(bench: Bench) -> None:
    a, b = bench.start(2)
    expected = b.blocks(range(NUM_BLOCKS - 1))
    for sources, destinations in [
        ([0, NUM_BLOCKS], [0, 1]),
        ([0, -1], [0, 1]),
        ([0, 1], [0, NUM_BLOCKS]),
        ([0, 1], [0, -1]),
        ([0, 1], [0, 1 << 64]),
        ([0, 1], [2, 2]),
        ([0, 1], [0]),
        ([0], [0, 1]),
    ]:
        a.expect(a.write(b.endpoint, sources, destinations), Outcome.REFUSED)
    Move(a, b, [0], [NUM_BLOCKS - 1]).expect_arrival()
    require(b.blocks(range(NUM_BLOCKS - 1)) == expected, "a refused write changed the pool")


def each_write_has_its_own_stride(bench: Bench) -> None:
    a, b = bench.start(2)
    for size in (BLOCK_LEN // 3, 7001, 5 * BLOCK_LEN, BLOCK_LEN):
        count = b.pool.nbytes // size
        target = replace(b.endpoint, num_blocks=count, block_len=size)
        expected = bytearray(b.pool)
        expected[size : 2 * size] = a.pool[(count - 1) * size : count * size]
        expected[(count - 1) * size : count * size] = bytes(size)
        writes = [a.write(target, [count - 1], [1]), a.write(target, [BLANK], [count - 1])]
        a.transport.detach(b.endpoint)
        for write in writes:
            a.expect(write, Outcome.DONE)
        a.expect(a.write(target, [count], [0]), Outcome.REFUSED)
        require(bytes(b.pool) == expected, f"blocks of {size} bytes did not land in their slots")


def an_old_window_is_shut(bench: Bench) -> None:
    a, b = bench.start(2)
    Move(a, b, [0], [0]).expect_arrival()
    before, old_window = b.blocks(), b.endpoint
    b.endpoint = b.transport.fence_window()
    require(b.blocks() == before, "`fence_window` changed the pool")
    late = a.write(old_window, [1], [1])
    Move(a, b, [2], [2]).expect_arrival()
    a.transport.fence_writes([late])
    a.ending(late)
    require(b.blocks([1]) == [before[1]], "a write to a fenced window landed")


def a_restarted_target_is_reached(bench: Bench) -> None:
    a, b = bench.start(2)
    Move(a, b, [0], [0]).expect_arrival()
    b.close()
    (reborn,) = bench.start(1)
    expected = reborn.blocks([1])
    stale = a.write(b.endpoint, [1], [1])
    Move(a, reborn, [2], [2]).expect_arrival()
    Move(reborn, a, [3], [3]).expect_arrival()
    a.transport.fence_writes([stale])
    a.ending(stale)
    require(reborn.blocks([1]) == expected, "a write to a closed node landed in its successor")
