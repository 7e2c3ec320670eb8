"""`PeerStorage` over SGLang's real host pools, called as SGLang calls it."""

import atexit
import hashlib
import random

import torch

from kvpeer.lab.sglang_host import PEER_STORAGE, SglangRank, write_model
from tests.sglang import cpu  # noqa: F401  It must come before any import of SGLang.

PAGES = 600  # In a host pool.
SMALL = {"listen": "127.0.0.1:0", "capacity": "8MiB", "num_threads": 1}


def tiny_model(folder, **entries):
    return write_model(folder, layers=4, heads=4, head_dim=8, **entries)


def hashes(count, prompt="a"):
    return [hashlib.sha256(f"{prompt} {n}".encode()).hexdigest() for n in range(count)]


def info(**fields):
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo

    return HiCacheStorageExtraInfo(**fields)


def hints(peer):
    fetch = {"action_id": "a", "action_type": "kv.fetch", "action_version": "1.0"}
    fetch["payload"] = {"source_control_endpoint": f"tcp://{peer}"}
    return {"protocol_version": "0.1", "message_id": "m", "actions": [fetch]}


def hinting(peer):
    from sglang.srt.managers.kv_hints import decode_kv_hints_envelope

    return info(extra_info={"kv_hints": decode_kv_hints_envelope(hints(peer))})


class Rank(SglangRank):
    """Pages are written and read by SGLang's own methods, which know each layout."""

    def __init__(self, model, entry, extra_config=None, **options):
        entry = entry if "attach" in entry else {**SMALL, **entry}
        config = {**PEER_STORAGE, "kvpeer": entry, **(extra_config or {})}
        tokens = PAGES * options.get("page_size", 16)
        super().__init__(model, tokens, "dynamic", config, **options)
        atexit.unregister(self.storage.close)
        self.tier, self._random = self.storage.tier, random.Random(self.storage.tier.address)

    def store(self, keys, shard="", extra_info=None):
        firsts = self._scattered(len(keys))
        for key, first in zip(keys, firsts, strict=True):
            self.pool.set_from_flat_data_page(first, self._page(key, shard).view(self.pool.dtype))
        return self.storage.batch_set_v1(keys, self._indices(firsts), extra_info)

    def fetch(self, keys, shard="", extra_info=None):
        """How many pages came. Those must be right, and no other byte of the pool may change."""
        memory, firsts = self.pool.kv_buffer.view(torch.uint8), self._scattered(len(keys))
        memory.zero_()
        found = self.storage.batch_get_v1(keys, self._indices(firsts), extra_info)
        count = sum(found)
        assert found == [True] * count + [False] * (len(keys) - count)
        for key, first in zip(keys[:count], firsts, strict=False):
            page = self.pool.get_data_page(first).view(torch.uint8)
            assert torch.equal(page, self._page(key, shard))
        assert memory.count_nonzero() == count * self.tier.layout.block_bytes
        return count

    def _page(self, key, shard):
        seed = torch.Generator().manual_seed(random.Random(key + shard).getrandbits(32))
        size = (self.pool.size_per_token * self.pool.page_size,)
        return torch.randint(1, 127, size, dtype=torch.uint8, generator=seed)

    def _scattered(self, count):
        """The first token of each page. Some pages are in runs, and some are not."""
        start = self._random.randrange(self.pool.page_num - count + 1)
        run = range(start, start + count // 2)
        others = [page for page in range(self.pool.page_num) if page not in run]
        pages = [*run, *self._random.sample(others, count - len(run))]
        return [page * self.pool.page_size for page in pages]

    def _indices(self, firsts):
        return (torch.tensor(firsts)[:, None] + torch.arange(self.pool.page_size)).flatten()
