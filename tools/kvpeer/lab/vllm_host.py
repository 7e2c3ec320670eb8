"""vLLM's pool and tiering manager around one secondary tier, with no model.

The pool, the lock and the thread that polls every millisecond are vLLM's own.
"""

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from kvpeer import contents
from kvpeer.lab.bench.scheduler import Scheduler, no_engine, offloading_spec
from kvpeer.lab.nixl_wrapper import set_sleeping
from kvpeer.ports import free_port as free_port

STOCK = {"type": "p2p"}
PEER_TIER = {"type": "PeerTier", "module_path": "tiering.vllm"}

_TIMED_CALLS = (
    "get_finished_jobs",
    "lookup",
    "on_new_request",
    "on_request_finished",
    "on_schedule_end",
    "report_demand",
    "serve_external_requests",
    "submit_load",
    "submit_store",
)


class VllmHost(Scheduler):
    def __init__(
        self,
        tier: Mapping[str, object],
        num_slots: int,
        block_bytes: int,
        nixl_sleeps: bool = False,
        data_parallel_index: int = 0,
    ) -> None:
        """`tier` is an entry of `secondary_tiers`. Stock cannot pick a `port`, so it gets one."""
        super().__init__()
        if tier["type"] == STOCK["type"]:
            set_nixl_wrapper_sleeping(nixl_sleeps)
        self._entry = {"host": "127.0.0.1", "port": free_port(), **tier}
        if tier["type"] == PEER_TIER["type"]:
            self._entry["engine"] = no_engine()
        self.manager = _build_manager(self._entry, num_slots, block_bytes, data_parallel_index)
        self.tier = self.manager.secondary_tiers[0]
        pool = np.asarray(self.manager.primary_tier.get_kv_memoryview())
        self.memory: contents.Memory = pool.view(np.uint8)
        self.memory[:] = 0  # vLLM's workers touch every page at start-up too.
        self._watch_tier()
        self._start_engine()

    def address(self) -> str:
        stated = getattr(self.tier, "address", None)
        return str(stated or f"{self._entry['host']}:{self._entry['port']}")

    def fill(self, count: int) -> None:
        self.forget()
        keys, pool = contents.keys_of(count), self.manager.primary_tier
        context = self._vllm.ReqContext("fill")
        with self.manager.lock:
            slots = pool.prepare_write(keys, context).store_spec.chunk_ids
            contents.fill(self.memory, slots)
            pool.complete_write(keys, context)

    def forget(self) -> None:
        """Empty an idle pool, and have it hand out scattered slots."""
        keys, pool = contents.keys_of(len(self.memory)), self.manager.primary_tier
        context = self._vllm.ReqContext("forget")
        with self.manager.lock:
            pool.reset_cache()
            pool.prepare_write(keys, context)
            order = contents.scattered(len(keys), seed=os.getpid())
            pool.complete_write([keys[slot] for slot in order], context, success=False)

    def _contestant(self) -> tuple[object, Sequence[str]]:
        return self.tier, _TIMED_CALLS

    def _watch_tier(self) -> None:
        with self.manager.lock:
            self.manager.poll_tiers = self._charged()(self.manager.poll_tiers)
            submit_load, get_finished_jobs = self.tier.submit_load, self.tier.get_finished_jobs

            def submit_and_note(job: Any) -> None:
                submit_load(job)
                for pull in self._pulls:
                    if pull.context is job.req_context:
                        pull.jobs.add(job.job_id)

            def finish_and_note() -> list[Any]:
                results = list(get_finished_jobs())
                for result in results:
                    for pull in self._pulls:
                        if result.job_id in pull.jobs:
                            pull.jobs.remove(result.job_id)
                            pull.reported_at = time.perf_counter()
                return results

            self.tier.submit_load, self.tier.get_finished_jobs = submit_and_note, finish_and_note


def set_nixl_wrapper_sleeping(sleeps: bool) -> None:
    """Stock makes its agents through NIXL's Python wrapper, whose progress thread spins."""
    import_module("vllm.v1.kv_offload.tiering.p2p.data.nixl")  # It sets UCX's variables first.
    set_sleeping(sleeps)


def _build_manager(
    tier: dict[str, object], num_slots: int, block_bytes: int, data_parallel_index: int
) -> Any:
    engine_id = f"kvpeer-{uuid.uuid4().hex}"
    extra = {"cpu_bytes_to_use": num_slots * block_bytes, "secondary_tiers": [tier]}
    try:
        return offloading_spec(engine_id, block_bytes, data_parallel_index, **extra).get_manager()
    finally:
        unlink_pool(engine_id)


def unlink_pool(engine_id: str) -> None:
    """Once it is mapped, so that a process that is killed leaves no file behind."""
    for path in Path("/dev/shm").glob(f"vllm_offload_{engine_id}.mmap*"):
        path.unlink()
