"""Which of a load's missing blocks to ask for next, and from whom.

A set of positions is a row of flags, one byte each. Rows are combined as integers, which is as
quick as numpy and keeps the GIL.
"""

from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import compress, islice
from operator import or_

from p2p.interface import TURN_KEYS, Peer

# With several holders, each takes a share that should last it this long, and another when that
# one is done. A faster holder comes back sooner for larger shares.
SHARE_S = 0.05
FIRST_SHARE_BYTES = (
    2 << 20
)  # Enough to show a holder's speed, and little to wait for if it is slow.
# A lone holder gets this many first, and writes them while both sides prepare the rest.
HEAD_START_KEYS = 1024
SHARES_IN_FLIGHT = 2  # So that a holder has its next share before it has finished the last.

Holders = Mapping[str, bytearray]


def next_share(unasked: bytearray, holders: Holders, peer: str, size: int) -> list[int]:
    """Blocks are given out in prefix order, up to the first that nobody is known to hold."""
    start = unasked.index(True)
    window = range(start, min(start + max(size, TURN_KEYS), len(unasked)))
    wanted = _bits(unasked, window)
    holes = _flags(wanted & ~_held(holders.values(), window), window)
    useful = window[: holes.index(True)] if True in holes else window
    return list(
        islice(compress(useful, _flags(wanted & _bits(holders[peer], window), window)), size)
    )


def clear(flags: bytearray, rising: list[int]) -> None:
    if rising and rising[-1] - rising[0] == len(rising) - 1:
        flags[rising[0] : rising[-1] + 1] = bytes(len(rising))
    else:
        for at in rising:
            flags[at] = False


def located(unasked: bytearray, holders: Holders) -> bytes:
    """Flags for the missing blocks that somebody holds."""
    everything = range(len(unasked))
    return _flags(_bits(unasked, everything) & _held(holders.values(), everything), everything)


def share_blocks(peer: Peer, block_bytes: int, blocks_left: int, holders: int) -> int:
    by_speed = (peer.bytes_per_s or 0) * SHARE_S / block_bytes
    # An estimate may be stale, so no holder gets much of what is left at once.
    most = blocks_left / (2 * SHARES_IN_FLIGHT * max(holders, 2))
    return int(min(max(min(by_speed, most), FIRST_SHARE_BYTES / block_bytes, 1), TURN_KEYS))


def _held(rows: Iterable[bytearray], window: range) -> int:
    return reduce(or_, (_bits(row, window) for row in rows), 0)


def _bits(flags: bytearray, window: range) -> int:
    return int.from_bytes(flags[window.start : window.stop], "little")


def _flags(bits: int, window: range) -> bytes:
    return bits.to_bytes(len(window), "little")
