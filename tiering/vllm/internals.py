"""All that kvpeer uses of vLLM beyond its public offloading interface.

tests/vllm/test_internals.py checks each assumption here against the installed vLLM, so a port to
its next release starts from that file's failures.
"""

import inspect
import time
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingSpec, ReqContext
from vllm.v1.kv_offload.cpu.policies.base import ChunkStatus
from vllm.v1.kv_offload.tiering.base import TransferJob
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from tiering.vllm.weights import DEFAULT_VERSION, EngineState

DRAIN_POLL_S = 0.001

Sources = Mapping[bytes, CacheHitSource]


class Engine:
    """The engine that is building its scheduler. vLLM hands it to neither a tier nor a connector.

    Its constructor is among the callers, so it is found in their variables, by its type.
    """

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            for value in list(frame.f_locals.values()):
                if issubclass(type(value), EngineCore):  # `isinstance` would wake lazy proxies.
                    self._core: Any = weakref.proxy(value)  # A tier must not keep a model alive.
                    self.config: VllmConfig = value.vllm_config
                    return
        raise RuntimeError("cannot find vLLM's engine core, so its model cannot be identified")

    def state(self) -> EngineState:
        """Call under the offloading manager's lock."""
        core = self._core
        scheduler = getattr(core, "scheduler", None)  # Tiers are polled before it is assigned.
        if scheduler is None:
            return EngineState(DEFAULT_VERSION)
        return EngineState(
            core.get_weight_version(),
            is_working=scheduler.has_unfinished_requests(),
            holds_blocks=scheduler.kv_cache_manager.usage > 0,
            is_paused=core.is_scheduler_paused(),
            is_asleep=core.model_executor.is_sleeping,
        )

    def request(self, id: str) -> Request | None:
        """A `ReqContext` has only the counts of when it was made. This has those of now."""
        return self._core.scheduler.requests.get(id)

    def has_finished(self, id: str) -> bool:
        request = self.request(id)
        return request is None or bool(request.is_finished())

    def recompute_failed_loads(self) -> None:
        """The scheduler reads this next. Inside `MultiConnector`, a connector has only a copy."""
        self.config.kv_transfer_config.kv_load_failure_policy = "recompute"

    def delay_drain(self, is_needed: Callable[[], bool]) -> None:
        """Keep a draining engine alive for as long as `is_needed`, which no tier is asked."""
        core = self._core
        if hasattr(core, "has_work") and self.config.shutdown_timeout > 0:  # Only servers drain.
            has_work, step = core.__class__.has_work, core.__class__._process_engine_step

            def step_or_rest() -> bool:
                if not has_work(core):
                    time.sleep(DRAIN_POLL_S)  # vLLM's loop would spin.
                return bool(step(core))

            core.has_work = lambda: has_work(core) or (not core.is_running() and is_needed())
            core._process_engine_step = step_or_rest


class Tiering:
    """The manager that holds a tier, and its pool. Call its methods under the manager's lock."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._pool = manager, manager.primary_tier
        self.lock, self.poll = manager.lock, manager.poll_tiers
        self.has_other_tiers = len(manager.secondary_tiers) > 1
        # vLLM makes a new `ChunkStatus` each time that it fills a slot.
        self.status_of: Callable[[bytes], ChunkStatus | None] = self._pool._policy.get

    @classmethod
    def of(cls, spec: OffloadingSpec) -> "Tiering | None":
        """vLLM builds it after the tiers. Until then, `get_manager` would build a second one."""
        return cls(spec._manager) if spec._manager else None

    def listen(
        self, on_commit: Callable[[str, Sources | None], None], before_shutdown: Callable[[], None]
    ) -> None:
        manager = self._manager
        commit_hits, shutdown = manager.commit_hits, manager.shutdown

        def commit_and_tell(keys: Collection[bytes], req_context: ReqContext) -> Sources | None:
            sources: Sources | None = commit_hits(keys, req_context)
            on_commit(req_context.req_id, sources)
            return sources

        def tell_and_shut_down() -> None:
            try:
                before_shutdown()
            finally:
                shutdown()

        manager.commit_hits, manager.shutdown = commit_and_tell, tell_and_shut_down

    def is_storing(self, id: str) -> bool:
        """Whether any of a request's blocks are on their way to the pool."""
        state = self._manager._req_state[id]
        return bool(state.pending_primary_stores or state.pending_cascade_keys)

    @property
    def stored(self) -> int:
        pool = self._pool
        return int(pool._num_chunks - pool._get_num_free_chunks() - pool._num_write_pending_chunks)

    @property
    def available(self) -> int:
        return int(self._pool.get_num_available_chunks())

    @property
    def quarantined(self) -> int:
        return int(self._pool.num_deferred_release_chunks)

    def drop(self, keys: Collection[bytes]) -> None:
        """As `cpu.invalidate` does, but whatever retains them. One in use goes once it is not."""
        pool, gone = self._pool, []
        for key in keys:
            status = pool._policy.get(key)
            if status.ref_cnt:
                status.invalidated = True
            else:
                pool._num_evictable_cache_chunks -= 1
                pool._remove_chunk(key, status)
                gone.append(key)
        pool._add_removed_event(gone)


def requested_keys(job: TransferJob) -> Collection[bytes]:
    """A promotion's keys, before it has slots."""
    keys: Collection[bytes] = job.requested_keys
    return keys


def check_canonical(spec: OffloadingSpec, kv_caches: CanonicalKVCaches) -> None:
    spec._validate_canonical_refs(kv_caches)


def shard_to_touch(spec: OffloadingSpec) -> tuple[int, int] | None:
    """Where every rank uses every byte of the pool, the share that this one touches first."""
    shard: tuple[int, int] | None = spec._replicated_prefault_shard
    return shard


def finish_setup(endpoint: Any) -> bool:
    """Wait for the touching and pinning that `start` began. vLLM only logs a failure."""
    if endpoint._setup_thread:
        endpoint._setup_thread.join()
    return bool(endpoint.is_ready())
