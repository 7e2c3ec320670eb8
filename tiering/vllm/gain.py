"""What each of vLLM's requests gained from the cache. It is counted once, when it first runs.

A request asks for the blocks of its prompt that the device lacks, and finds those that vLLM copies
to the device. Where a model has full attention, only those blocks count: they grow with the prompt.
"""

from collections import Counter
from collections.abc import Callable, Collection

from vllm.v1.kv_offload.base import OffloadingSpec, ReqContext, get_offload_group_idx
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from p2p.interface import LONGEST_S
from tiering.loading.gain import Reuse
from tiering.vllm import config
from tiering.vllm.prefill import prefilled


class Gains:
    def __init__(self, spec: OffloadingSpec) -> None:
        every = config.group_tokens(spec)
        full = [g.group_id for g in spec.config.groups if g.sliding_window_size_in_chunks is None]
        self._group_tokens = {group: every[group] for group in full or every}
        self._counts_every_group = self._group_tokens == every
        self._tokens_per_key = config.tokens_per_key(spec) or 0.0
        self._waiting: dict[str, tuple[ReqContext, Counter[CacheHitSource]]] = {}

    def begin(self, context: ReqContext) -> None:
        self._waiting[context.req_id] = context, Counter()

    def found(
        self,
        keys: Collection[bytes],
        context: ReqContext,
        source_of: Callable[[bytes, ReqContext], CacheHitSource],
    ) -> None:
        if context.req_id in self._waiting:
            if not self._counts_every_group:
                keys = [key for key in keys if get_offload_group_idx(key) in self._group_tokens]
            sources = Counter([source_of(key, context) for key in keys])
            self._waiting[context.req_id] = context, sources

    def scheduled(self, id: str, load_s: float) -> Reuse | None:
        """None if it has been counted, or is too short to be cached."""
        if id not in self._waiting:
            return None
        context, found = self._waiting.pop(id)
        cached, loadable = prefilled(context), (context.num_prompt_tokens or 0) - 1
        missed = sum(max(loadable // n - cached // n, 0) for n in self._group_tokens.values())
        asked = found.total() + missed
        if not (asked or cached):
            return None
        pool, disk = found[CacheHitSource.HOST], found[CacheHitSource.DISK]
        peer = found.total() - pool - disk  # Or a remote store, as another of vLLM's tiers.
        load_s, is_hit = min(load_s, LONGEST_S), bool(cached or found)
        return Reuse(asked, pool, disk, peer, self._tokens_per_key, load_s, is_hit)

    def forget(self, id: str) -> None:
        self._waiting.pop(id, None)
