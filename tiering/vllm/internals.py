"""All that kvpeer uses of vLLM beyond its public offloading interface.

tests/vllm/test_internals.py checks each assumption here against the installed vLLM, so a port to
its next release starts from that file's failures.
"""

import copy
import os
import time
import weakref
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from types import SimpleNamespace
from typing import Any, Protocol

from vllm import envs
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingSpec, ReqContext
from vllm.v1.kv_offload.cpu.policies.base import ChunkStatus
from vllm.v1.kv_offload.tiering.base import TransferJob
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from p2p.interface import ROOT_SUFFIX, digest, logger, masked
from tiering.identity.callers import held_by_a_caller
from tiering.identity.tensors import Sum, sum_tensors, together
from tiering.identity.weights import Checkpoints
from tiering.vllm import identity

DRAIN_POLL_S = 0.001

# Calls to the workers that change no weights. A health check makes the first.
_HARMLESS_CALLS = {
    *("has_incomplete_weight_update", "compute_weight_checksums", "get_model_inspection"),
    *("flush_aux_output", "notify_kv_cache_ready", "update_max_model_len", "save_sharded_state"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
}
_UPDATE_STARTS = ("start_weight_update", "start_draft_weight_update")
# A trainer in the engine's process can write to the weights directly, and then does one of these.
_SIGNS_OF_CHANGE = ("reset_prefix_cache", "set_weight_version", "wake_up", "resume_scheduler")

Sources = Mapping[bytes, CacheHitSource]


class Watcher(Protocol):
    def adding(self, request: Request) -> None: ...

    def stepping(self) -> None: ...

    def may_have_changed(self, by_update: bool) -> None: ...

    def starting_update(self) -> None: ...

    def loading_adapter(self, adapter: LoRARequest) -> None: ...

    def removed_adapter(self, id: int) -> None: ...


class Engine:
    """The engine that is building its scheduler. vLLM hands it to no tier or connector."""

    def __init__(self) -> None:
        if (core := held_by_a_caller(EngineCore)) is None:
            raise RuntimeError("cannot find vLLM's engine core, so its model cannot be identified")
        self._core: Any = weakref.proxy(core)  # A tier must not keep a model alive.
        self.config: VllmConfig = core.vllm_config
        # Of the request that is being added. A tier hears of it before the scheduler lists it.
        self.newest_salt: str | None = None
        self.newest_root: bytes | None = None

    def watch(self, watcher: Watcher) -> None:
        """Tell it of each thing before the engine does it."""

        def calling(method: object, *arguments: object, **options: object) -> None:
            if isinstance(method, str) and method in _UPDATE_STARTS:
                watcher.starting_update()
            elif not (isinstance(method, str) and method in _HARMLESS_CALLS):
                watcher.may_have_changed(by_update=True)

        def adding(request: Request, *arguments: object, **options: object) -> None:
            self.newest_salt, self.newest_root = request.cache_salt, root_key(request)
            watcher.adding(request)

        self._before("collective_rpc", calling)
        self._before("add_request", adding)
        self._before("add_lora", lambda lora_request: watcher.loading_adapter(lora_request))
        self._before("remove_lora", lambda lora_id: watcher.removed_adapter(lora_id))
        for name in ("step", "step_with_batch_queue"):
            self._before(name, watcher.stepping)
        for name in _SIGNS_OF_CHANGE:
            self._before(name, lambda *_, **__: watcher.may_have_changed(by_update=False))

    def _before(self, name: str, tell: Callable[..., None]) -> None:
        method = getattr(self._core, name)

        @wraps(method)  # vLLM decodes a call's arguments by its signature.
        def told(*arguments: object, **options: object) -> object:
            tell(*arguments, **options)
            return method(*arguments, **options)

        setattr(self._core, name, told)

    def sum_weights(self) -> Sum:
        executor, parallel = self._core.model_executor, self.config.parallel_config
        sums = together(executor.collective_rpc(_sum_model))
        has_all_ranks = parallel.distributed_executor_backend != "external_launcher"
        is_spread = parallel.data_parallel_size > 1 and self.config.model_config.is_moe
        if is_spread or (parallel.world_size > 1 and not has_all_ranks):
            return Sum(sums.digest, "cannot read those that other engines hold")
        return sums

    def checkpoints(self) -> Checkpoints:
        return identity.checkpoints(self.config)

    def sum_adapter(self, adapter: LoRARequest) -> str | None:
        """Have the workers load it now, as the next step would."""
        executor = self._core.model_executor
        try:
            executor.add_lora(adapter)
            own = together(executor.collective_rpc(_sum_adapter, args=(adapter,))).digest
            return own and own + digest(identity.adapter_settings(self.config))
        except Exception as error:  # vLLM will meet it too, and knows what to do.
            logger.debug("cannot read adapter %r: %r", adapter.lora_name, error)
            return None

    @property
    def room_for_adapters(self) -> int:
        return int(self.config.lora_config.max_cpu_loras) if self.config.lora_config else 0

    @property
    def adapts_encoder(self) -> bool:
        return bool(self.config.lora_config and self.config.lora_config.enable_tower_connector_lora)

    def loaded_adapters(self) -> set[int]:
        return set(self._core.list_loras())

    def is_in_update(self) -> bool:
        """Only the workers know, since a call that fails may end one, or not begin it."""
        return any(self._core.model_executor.collective_rpc(_is_in_update))

    def forget_embeddings(self) -> None:
        """Those of images and audio. No request may be using one."""
        self._core.scheduler.reset_encoder_cache()
        self._core.model_executor.reset_encoder_cache()

    @property
    def is_asleep(self) -> bool:
        return bool(self._core.model_executor.is_sleeping)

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
            has_work, step = core.has_work, core._process_engine_step

            def step_or_rest() -> bool:
                if not has_work():
                    time.sleep(DRAIN_POLL_S)  # vLLM's loop would spin.
                return bool(step())

            core.has_work = lambda: has_work() or (not core.is_running() and is_needed())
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
        self,
        on_commit: Callable[[str, Sources | None], None],
        is_private: Callable[[str], bool],
        before_shutdown: Callable[[], None],
    ) -> None:
        manager = self._manager
        commit_hits, shutdown = manager.commit_hits, manager.shutdown
        prepare_store = manager.prepare_store

        def store_unless_private(keys: Collection[bytes], context: ReqContext, **more: Any) -> Any:
            return prepare_store(() if is_private(context.req_id) else keys, context, **more)

        def commit_and_tell(keys: Collection[bytes], req_context: ReqContext) -> Sources | None:
            sources: Sources | None = commit_hits(keys, req_context)
            on_commit(req_context.req_id, sources)
            return sources

        def tell_and_shut_down() -> None:
            try:
                before_shutdown()
            finally:
                shutdown()

        manager.prepare_store = store_unless_private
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


class _Hasher:
    """A request's hasher. Each hash builds on the last, so that one is unmasked meanwhile."""

    def __init__(self, plain: Callable[[Request], list[bytes]], weights: str, adapter: str) -> None:
        self.plain, self.weights, self.adapter = plain, weights, adapter
        self._lora = SimpleNamespace(lora_name=adapter, lora_path="")

    def __call__(self, request: Request) -> list[bytes]:
        hashes, last, lora = request.block_hashes, request.block_hashes[-1:], request.lora_request
        hashes[-1:], request.lora_request = masked(last, self.weights), lora and self._lora
        try:
            return masked(self.plain(request), self.weights)
        finally:
            hashes[-1:], request.lora_request = last, lora


def rehash(request: Request, weights: str, adapter: str = "") -> None:
    """In place, since vLLM's connector keeps the list."""
    old, hashes = request._block_hasher, request.block_hashes
    is_ours = isinstance(old, _Hasher)
    request._block_hasher = _Hasher(old.plain if is_ours else old, weights, adapter)
    if request.lora_request and not (is_ours and old.adapter == adapter):
        hashes.clear()
        request.update_block_hashes()
    else:
        hashes[:] = masked(masked(hashes, old.weights) if is_ours else hashes, weights)


def root_key(request: Request) -> bytes | None:
    """Names no block. It is the parent of those that have no other, whatever their adapter.

    `kvpeer evict` can derive it from a prompt, and so finds windows' and adapters' blocks too.
    """
    hashes = request.block_hashes
    if request.lora_request and hashes:
        plain = copy.copy(request)
        plain.lora_request, plain.block_hashes = None, []
        hashes = request._block_hasher(plain)
    return hashes[0] + ROOT_SUFFIX if hashes else None


def allow_time_to_stop() -> None:
    """Unless this is set, even to its default, a server kills its engine as soon as it stops."""
    name = "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"
    os.environ.setdefault(name, str(getattr(envs, name)))


def _sum_model(worker: Any) -> Sum:
    """It runs in a worker. Adapters wrap layers, which must not make their weights differ."""
    draft = getattr(worker.model_runner, "get_draft_model", lambda: None)()
    models = [model for model in (worker.get_model(), draft) if model is not None]
    states = (model.state_dict().items() for model in models)
    return sum_tensors([{n.replace(".base_layer", ""): t for n, t in state} for state in states])


def _is_in_update(worker: Any) -> bool:
    """It runs in a worker."""
    return bool(worker._weight_update_active)


def _sum_adapter(worker: Any, adapter: LoRARequest) -> Sum:
    """It runs in a worker."""
    loaded = worker.model_runner.lora_manager._adapter_manager.get_adapter(adapter.lora_int_id)
    layers = {name: (w.lora_a, w.lora_b, w.scaling) for name, w in loaded.loras.items()}
    return sum_tensors({"layers": layers, "whole": loaded.modules_to_save})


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
