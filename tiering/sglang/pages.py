"""SGLang's host pool as an array of pages, and the copies between it and our pool."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

Memory = NDArray[np.uint8]

# One core copies pages at about half the speed of one long copy, which bypasses its cache.
COPY_THREADS = min(len(os.sched_getaffinity(0)), 4)
THREAD_BYTES = 8 << 20  # A millisecond's work, which repays starting a thread.


class Pages:
    """Each layout cuts a page into equal pieces, evenly spaced. A block is those, end to end."""

    def __init__(self, pool: HostKVCache) -> None:
        self._tokens: int = pool.page_size
        self.block_bytes: int = pool.size_per_token * pool.page_size
        self._pages = _view(pool, self.block_bytes)

    def numbers(self, host_indices: torch.Tensor) -> list[int]:
        """SGLang names pages by giving an index for each of their tokens."""
        return [first // self._tokens for first in host_indices.numpy()[:: self._tokens].tolist()]

    def copy_to(self, memory: Memory, slots: Sequence[int], pages: Sequence[int]) -> None:
        _copy(self._in_pieces(memory), slots, self._pages, pages)

    def copy_from(self, memory: Memory, slots: Sequence[int], pages: Sequence[int]) -> None:
        _copy(self._pages, pages, self._in_pieces(memory), slots)

    def _in_pieces(self, memory: Memory) -> Memory:
        return memory.reshape(len(memory), *self._pages.shape[1:])


def _copy(target: Memory, to: Sequence[int], source: Memory, origins: Sequence[int]) -> None:
    moves = sorted(zip(origins, to, strict=True))
    threads = min(COPY_THREADS, len(moves) * source[:1].size // THREAD_BYTES)
    if threads < 2:
        _copy_runs(target, source, moves)
        return
    size = -(-len(moves) // threads)
    parts = [moves[start : start + size] for start in range(0, len(moves), size)]
    with ThreadPoolExecutor(threads, "kvpeer-copy") as copiers:
        list(copiers.map(partial(_copy_runs, target, source), parts))


def _copy_runs(target: Memory, source: Memory, moves: list[tuple[int, int]]) -> None:
    """One call for each run of source rows. After each, a busy scheduler may keep the GIL 5 ms."""
    for _, run in groupby(enumerate(moves), lambda move: move[1][0] - move[0]):
        rows, places = zip(*(move for _, move in run), strict=True)
        target[list(places)] = source[rows[0] : rows[-1] + 1]


def _view(pool: HostKVCache, page_bytes: int) -> Memory:
    """Indexed by page, piece and byte. The pool itself says where its first two pages lie."""
    refusal = ValueError(
        f"kvpeer cannot copy the pages of SGLang's {type(pool).__name__} ({pool.layout}): "
        "it needs ordinary attention or MLA, with all of its KV in one buffer"
    )
    buffer = getattr(pool, "kv_buffer", None)
    is_plain = type(pool) in (MHATokenToKVPoolHost, MLATokenToKVPoolHost)
    if not is_plain or not isinstance(buffer, torch.Tensor) or "kv_split" in pool.layout:
        raise refusal
    addresses, sizes = pool.get_page_buffer_meta(torch.arange(2 * pool.page_size))
    count = len(addresses) // 2
    first = sorted(addresses[:count])
    gaps = {after - before for before, after in pairwise(first)} or {sizes[0]}
    if len(gaps) > 1 or set(sizes) != {page_bytes / count}:
        raise refusal
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(buffer.untyped_storage()).numpy()
    return np.ndarray(  # It checks that every page lies inside the buffer.
        (pool.page_num, count, sizes[0]),
        np.uint8,
        whole.data,
        offset=first[0] - whole.ctypes.data,
        strides=(addresses[count] - addresses[0], gaps.pop(), 1),
    )
