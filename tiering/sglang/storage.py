"""A HiCache storage back end over a `Tier`.

SGLang cannot quarantine a slot, so peers write only to our pool, and a get copies from there.
Lookups, gets and sets each have one thread in SGLang, and none waits for another here.
"""

import hashlib
import json
import time
from collections.abc import Sequence
from typing import NoReturn, TypeAlias

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
)
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.runtime_context import get_memory

from p2p.interface import RateLimitedLog, format_size, logger
from tiering.keys import TenantKeys
from tiering.node.load import Load
from tiering.params import parse_params
from tiering.sglang import identity
from tiering.sglang.config import StorageConfig
from tiering.sglang.gain import Gains
from tiering.sglang.pages import Pages
from tiering.sglang.ranks import Rank
from tiering.sglang.tenants import tenant_of_prompt, watch_salts
from tiering.sglang.weights import ServerWeights
from tiering.tier import Tier

PREFIX_BYTES = 16

Info: TypeAlias = HiCacheStorageExtraInfo | None


class PeerStorage(HiCacheStorage):  # type: ignore[misc]
    tier: Tier  # It opens once SGLang has registered its pools, which give a block's size.

    def __init__(self, config: HiCacheStorageConfig, options: object = None) -> None:
        if get_memory().hicache_storage_backend is None:
            raise ValueError(
                "kvpeer must be named when SGLang is launched: attached later, it could not "
                "know whether the weights had changed"
            )
        self._config, self._entry = config, StorageConfig.parse(config.extra_config or {})
        self._rank, self._weights = Rank.of(config), ServerWeights(config, self._entry.revision)
        self._is_open, self._said_weights = False, ""
        self._ahead: dict[Load, int] = {}  # Those that lookups started, with their blocks.
        self._log = RateLimitedLog()
        watch_salts()

    # Start and end

    def register_mem_pool_host(self, mem_pool_host: HostKVCache) -> None:
        self._pool, self._pages = mem_pool_host, Pages(mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: HostKVCache, host_pool_name: str) -> None:
        if host_pool is not self._pool:
            raise ValueError(
                f"kvpeer stores one pool of KV, but this server also has a '{host_pool_name}' "
                "pool. Sliding windows, recurrent state, sparse indexers and drafts with a pool "
                "of their own are not supported"
            )

    def on_host_pools_registered(self) -> None:
        block_bytes = self._pages.block_bytes
        layout = identity.describe(self._config, self._pool, block_bytes)
        self.tier, self._is_open = self._entry.open_tier(layout, self._rank), True
        record = self.tier.record_reuse if self._rank.position == 0 else lambda reuse: None
        self._gains = Gains(record, self._pool.page_size)
        self._name_weights(self._weights.name)  # So that it can take an evacuation while idle.
        size = format_size(self.tier.num_slots * block_bytes)
        logger.info("PeerStorage is reached at %s, with a pool of %s", self.tier.address, size)

    def close(self) -> None:
        if self._is_open:
            self.tier.close()

    def clear(self) -> None:
        try:
            self.tier.clear()
        except OSError as error:  # SGLang would stop.
            logger.error("PeerStorage has not been cleared: %s", error)

    # Pages

    def batch_exists(self, keys: list[str], extra_info: Info = None) -> int:
        """Waits for peers to answer, but not for their blocks, which start on their way."""
        ours = self._keys(keys)
        if (found := (here := self.tier.match(ours))) < len(ours):
            peer = self._hinted_peer(extra_info)
            hits = self.tier.lookup(ours[here:], peer, fleet=True).result().hits
            found += [*hits, False].index(False)
            self._load_ahead(ours[here:found], self._before(ours, here, extra_info), peer)
        self._gains.looked_up(len(keys), found, bool(extra_info and extra_info.prefix_keys))
        return found

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Info = None
    ) -> list[bool]:
        """Its load joins the one that a lookup started, if that is still running."""
        ours, pages = self._keys(keys), self._pages.numbers(host_indices)
        done = self._copy_out(ours, pages)
        most = max(self.tier.num_slots // 2, 1)  # The other half is for loads ahead.
        while part := ours[done : done + most]:
            peer, after = self._hinted_peer(extra_info), self._before(ours, done, extra_info)
            with self.tier.load(part, peer, after=after, counted=False) as load:
                self._gains.loading(part, load)
                load.result()
                done += (copied := self._copy_out(part, pages[done:]))
            if copied < len(part):
                break
        self._gains.got(len(keys), ours[:done])
        return _leading(done, keys)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Info = None
    ) -> list[bool]:
        parent = _parent(extra_info)
        if not (ours := self._keys(parent + keys)):
            return _leading(0, keys)
        pages, start = self._pages.numbers(host_indices), len(parent)
        first_page = ((extra_info and extra_info.prefix_keys) or keys)[0]
        with self.tier.reserve(
            TenantKeys(ours, tenant_of_prompt(first_page)), start
        ) as reservation:
            absent = [pages[index - start] for index in reservation.indexes]
            self._pages.copy_to(self.tier.memory, reservation.slots, absent)
        return _leading(reservation.stored, keys)

    def _load_ahead(self, keys: list[bytes], after: bytes | None, peer: str | None) -> None:
        """Its get may never come, so it pins nothing once it ends. All leave room for a get."""
        self._ahead = {load: count for load, count in self._ahead.items() if not load.done()}
        room = self.tier.num_slots // 2 - sum(self._ahead.values())
        if part := keys[: max(room, 0)]:
            load = self.tier.load(part, peer, after=after, counted=False)
            self._gains.loading(part, load)
            load.add_done_callback(lambda _: load.release())
            self._ahead[load] = len(part)

    def _before(self, keys: list[bytes], index: int, info: Info) -> bytes | None:
        return keys[index - 1] if index else next(iter(self._keys(_parent(info))), None)

    def _copy_out(self, keys: list[bytes], pages: list[int]) -> int:
        with self.tier.get(keys) as blocks:
            self._pages.copy_from(self.tier.memory, blocks.slots, pages[: len(blocks)])
            return len(blocks)

    def _keys(self, page_hashes: Sequence[str]) -> list[bytes]:
        """There are none while nobody can say which weights the KV is from."""
        if (weights := self._weights.use()) is None:
            return []
        self._name_weights(weights)
        heads = 0 if self._config.is_rank_replicated else self._config.tp_rank
        shard = json.dumps([weights, heads, self._pool.start_layer, self._pool.end_layer])
        prefix = hashlib.sha256(shard.encode()).digest()[:PREFIX_BYTES]
        return [prefix + bytes.fromhex(page_hash) for page_hash in page_hashes]

    def _name_weights(self, weights: str | None) -> None:
        if weights and weights != self._said_weights:
            self._said_weights = weights
            self.tier.name_weights(weights)

    # Routers

    def consumes_kv_hints(self) -> bool:
        return True

    def get_kv_hint_source(self) -> dict[str, object] | None:
        if self._rank.position:
            return None
        return {
            "dp_rank": self._rank.replica,
            "capabilities": ["router_hint"],
            "source_control_endpoint": f"tcp://{self.tier.address}",
        }

    def _hinted_peer(self, info: Info) -> str | None:
        hints = (info.extra_info or {}).get("kv_hints") if info else None
        params = parse_params(None, hints=hints)
        problems = params.problems
        if params.pull:
            try:  # A host's node holds every rank's blocks.
                return params.pull if self._entry.attach else self._rank.counterpart(params.pull)
            except ValueError as error:
                problems = (f"kv_hints: {error}",)
        if problems:
            self._log.warn(time.monotonic(), "ignoring a bad hint", problems[0])
        return None

    # SGLang requires these, and never calls them with `interface_v1`.

    def _not_called(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("PeerStorage has only the calls of interface_v1")

    get = set = exists = batch_get = batch_set = _not_called


def _parent(info: Info) -> list[str]:
    """The page before a batch, if it is known. It lets the pool evict tails before heads."""
    return list((info.prefix_keys or [])[-1:]) if info else []


def _leading(count: int, keys: Sequence[str]) -> list[bool]:
    return [index < count for index in range(len(keys))]
