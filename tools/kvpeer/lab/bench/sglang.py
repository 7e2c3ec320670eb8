"""Through SGLang's storage interface, against its `file` back end on a memory file system."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from kvpeer import contents
from kvpeer.child import Child
from kvpeer.console import Failure
from kvpeer.lab.bench.results import Options, Row, describe, take_turns, timings
from kvpeer.lab.sglang_host import PEER_STORAGE, SglangRank, run_without_gpu, write_model

MOST_BYTES = 256 << 20
SHAPE = {"layers": 32, "heads": 8, "head_dim": 128}  # Llama 3 8B, whose page then has 2 MiB.
PAGE_TOKENS, PAGE_BYTES = 16, 2 << 20
LAYOUTS = {"page_first": "kernel", "page_first_direct": "direct", "layer_first": "kernel"}
MEMORY_FILES = "/dev/shm"


class Side:
    """One rank with each back end, which it calls as SGLang's threads do. Runs in a child."""

    def __init__(self, folder: Path, count: int) -> None:
        run_without_gpu()
        self._folder, self._count = folder, count
        self._keys = [key[-32:].hex() for key in contents.keys_of(count)]
        self._ranks: dict[str, SglangRank] = {}

    def build(self, layout: str, peer: str | None, **settings: object) -> str:
        """Returns its address."""
        self.close()
        # Twice the room, since a lookup starts a load of at most half of the pool.
        entry = {"listen": "127.0.0.1:0", "peers": peer, "capacity": 2 * self._count * PAGE_BYTES}
        configs: dict[str, dict[str, object]] = {
            "dynamic": {**PEER_STORAGE, "kvpeer": entry | settings},
            "file": {"file_storage_path": str(self._folder / layout)},
        }
        flags: dict[str, Any] = {"hicache_mem_layout": layout, "page_size": PAGE_TOKENS}
        flags["hicache_io_backend"] = LAYOUTS[layout]
        model, tokens = self._folder / "model", self._count * PAGE_TOKENS
        self._ranks = {
            backend: SglangRank(model, tokens, backend, config, **flags)
            for backend, config in configs.items()
        }
        return str(self._ranks["dynamic"].storage.tier.address)

    def close(self) -> None:
        for rank in self._ranks.values():
            rank.storage.clear()
            rank.storage.close()
        self._ranks = {}

    def store(self) -> None:
        import torch

        for rank in self._ranks.values():
            for number, key in enumerate(self._keys):
                page = torch.from_numpy(_page_for(key)).view(rank.pool.dtype)
                rank.pool.set_from_flat_data_page(number * PAGE_TOKENS, page)
            if not rank.back_up(self._keys):
                raise Failure("SGLang's back end did not store every page")

    def fetch(self, backend: str, is_here: bool = False) -> float:
        """With `is_here` it times the get alone, of what the last fetch brought."""
        import torch

        rank = self._ranks[backend]
        if backend == "dynamic" and not is_here:
            rank.storage.clear()
        rank.pool.kv_buffer.zero_()
        started_at = time.perf_counter()
        found = self._count if is_here else rank.storage.batch_exists(self._keys)
        loaded = rank.prefetch(self._keys[:found])
        seconds = time.perf_counter() - started_at
        if loaded < self._count:
            raise Failure(f"only {loaded} of {self._count} pages were loaded")
        for number, key in enumerate(self._keys):
            page = rank.pool.get_data_page(number * PAGE_TOKENS).view(torch.uint8).numpy()
            if not np.array_equal(page, _page_for(key)):
                raise Failure(f"page {number} arrived with the wrong bytes")
        return seconds

    def copy(self) -> float:
        """The same bytes between the same two pools, in one piece."""
        import torch

        rank, size = self._ranks["dynamic"], self._count * PAGE_BYTES
        target = rank.pool.kv_buffer.zero_().view(torch.uint8).numpy().reshape(-1)[:size]
        source = rank.storage.tier.memory.reshape(-1)[:size]
        started_at = time.perf_counter()
        np.copyto(target, source)
        return time.perf_counter() - started_at


def _page_for(key: str) -> contents.Memory:
    return contents.block_for(key.encode(), PAGE_BYTES)


def run(options: Options) -> Iterator[Row]:
    count = min(options.most_bytes, MOST_BYTES) // PAGE_BYTES
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=MEMORY_FILES)))
        write_model(folder / "model", **SHAPE)
        server, client = (stack.enter_context(Child(Side, folder, count)) for _ in range(2))
        for layout in LAYOUTS:
            client.call("build", layout, server.call("build", layout, None))
            server.call("store")
            yield from _race(options, client, f"{layout}, {describe(count, PAGE_BYTES)}", count)


def _race(options: Options, client: Child, case: str, count: int) -> Iterator[Row]:
    fetches = {
        "file": lambda: client.call("fetch", "file"),
        "kvpeer": lambda: client.call("fetch", "dynamic"),
    }
    seconds = take_turns(fetches, options.repeats)
    yield from timings("sglang", f"{case}, from a peer", seconds, "file", count * PAGE_BYTES)
    gets = {
        "plain copy": lambda: client.call("copy"),
        "kvpeer": lambda: client.call("fetch", "dynamic", True),
    }
    seconds = take_turns(gets, options.repeats)
    yield from timings("sglang", f"{case}, already here", seconds, "plain copy", count * PAGE_BYTES)
