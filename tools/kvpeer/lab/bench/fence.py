"""How long a fence stops the rest of its process, and how that grows with the pool."""

import mmap
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from kvpeer.lab.bench.results import Options, Row, timings
from p2p import Settings, open_transport
from p2p.core.sizes import format_size

BLOCK_BYTES = 1 << 20
_PROBE_PAUSE_S = 0.0005  # Without one, the probe would measure its own hold on the GIL.


def run(options: Options, pool_sizes: Sequence[int] = ()) -> Iterator[Row]:
    """Each pool is filled, so it takes that much memory."""
    for size in pool_sizes or [max(options.most_bytes // n, BLOCK_BYTES) for n in (16, 4, 1)]:
        stalls, lengths = measure(size, options.repeats)
        yield from timings("fence", f"{format_size(size)}, longest stall", {"kvpeer": stalls})
        yield from timings("fence", f"{format_size(size)}, whole fence", {"kvpeer": lengths})


def measure(pool_bytes: int, repeats: int) -> tuple[list[float], list[float]]:
    """For each fence: the longest that another thread was held up, and its own length."""
    pool = np.frombuffer(mmap.mmap(-1, pool_bytes), np.uint8)
    pool[:: mmap.PAGESIZE] = 1
    stalls, lengths = [], []
    with closing(open_transport(pool.data, BLOCK_BYTES, Settings())) as transport:
        transport.start(lambda: None)
        for _ in range(repeats):
            for thread in threading.enumerate():
                if thread.name == "kvpeer-prefault":
                    thread.join()  # The worst case is a window with every page mapped.
            fence = threading.Thread(target=transport.fence_window)
            started_at = time.perf_counter()
            stalls.append(_longest_stall_during(fence))
            lengths.append(time.perf_counter() - started_at)
    return stalls, lengths


def _longest_stall_during(work: threading.Thread) -> float:
    """The probe needs what an engine does: the GIL, a new mapping and a page fault."""
    longest_s, last_at = 0.0, time.perf_counter()
    work.start()
    while work.is_alive():
        with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
            page[0] = 1
        time.sleep(_PROBE_PAUSE_S)
        now = time.perf_counter()
        longest_s, last_at = max(longest_s, now - last_at - _PROBE_PAUSE_S), now
    return longest_s
