"""What both adapters note of each request: its parameters, its gain, and how fast it prefills.

A request asks for the blocks of its prompt that the device lacks, and finds those that vLLM copies
to the device. Where a model has full attention, only those blocks count: they grow with the prompt.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.v1.kv_offload.base import (
    OffloadingSpec,
    ReqContext,
    ScheduleEndContext,
    get_offload_group_idx,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from p2p.interface import LONGEST_S, RateLimitedLog, tenant_for
from tiering.loading.gain import Reuse
from tiering.loading.policy import PrefillRate
from tiering.params import Params, parse_params
from tiering.vllm import config
from tiering.vllm.internals import Engine, Sources
from tiering.vllm.prefill import PrefillTimer, prefilled


class Lineage(NamedTuple):
    """What lets `kvpeer evict` find a request's blocks."""

    tenant: int = 0
    root: bytes | None = None


@dataclass
class _Uncounted:
    context: ReqContext
    sources: Sources = field(default_factory=dict)  # Of the blocks that vLLM last meant to load.


class Ledger:
    def __init__(self, spec: OffloadingSpec, engine: Engine, rate: PrefillRate) -> None:
        every = config.group_tokens(spec)
        full = [g.group_id for g in spec.config.groups if g.sliding_window_size_in_chunks is None]
        self._group_tokens = {group: every[group] for group in full or every}
        self._counts_every_group = self._group_tokens == every
        self._tokens_per_key = config.tokens_per_key(spec) or 0.0
        self._engine, self._timer = engine, PrefillTimer(rate)
        self._uncounted: dict[str, _Uncounted] = {}
        self.lineages: dict[str, Lineage] = {}  # Of each live request.
        self._log = RateLimitedLog()

    def begin(self, context: ReqContext) -> Params:
        self._uncounted[context.req_id] = _Uncounted(context)
        salt = self._engine.newest_salt
        self.lineages[context.req_id] = Lineage(tenant_for(salt), self._engine.newest_root)
        params = parse_params(context.kv_transfer_params, False, context.kv_hints, salt)
        if params.problems:
            self._log.warn(time.monotonic(), "bad kv_transfer_params", "; ".join(params.problems))
        return params

    def committed(self, id: str, sources: Sources | None) -> None:
        """vLLM commits to nothing once a load has ended, which must not undo it."""
        if sources and (request := self._uncounted.get(id)):
            request.sources = sources

    def finish(self, id: str) -> None:
        self.lineages.pop(id, None)
        self._uncounted.pop(id, None)

    def end_step(self, step: ScheduleEndContext, load_s: Callable[[str], float]) -> list[Reuse]:
        """The gain of each request that runs for the first time, if it is long enough to cache."""
        started = [request for id in step.new_req_ids if (request := self._engine.request(id))]
        self._timer.step_scheduled(started)
        gains = (
            self._gain(uncounted, prefilled(request), load_s(request.request_id))
            for request in started
            if (uncounted := self._uncounted.pop(request.request_id, None))
        )
        return [gain for gain in gains if gain.asked or gain.is_hit]

    def _gain(self, request: _Uncounted, cached: int, load_s: float) -> Reuse:
        context, sources = request.context, request.sources
        loadable = (context.num_prompt_tokens or 0) - 1
        if not self._counts_every_group:
            groups = self._group_tokens
            sources = {k: v for k, v in sources.items() if get_offload_group_idx(k) in groups}
        end_of = context.get_offload_key_position
        if sources and (end_of([*sources][-1]) or 0) > cached + 1:  # It fell short.
            sources = {k: v for k, v in sources.items() if (end_of(k) or 0) <= cached + 1}
        found = Counter(sources.values())
        sizes = self._group_tokens.values()
        missed = sum(max(loadable // size - cached // size, 0) for size in sizes)
        pool, disk = found[CacheHitSource.HOST], found[CacheHitSource.DISK]
        peer = found.total() - pool - disk  # Or a remote store, as another of vLLM's tiers.
        asked, load_s = found.total() + missed, min(load_s, LONGEST_S)
        return Reuse(asked, pool, disk, peer, self._tokens_per_key, load_s, is_hit=cached > 0)


def was_aborted(finished: ReqContext) -> bool:
    return (finished.num_computed_tokens or 0) < (finished.num_prompt_tokens or 0)
