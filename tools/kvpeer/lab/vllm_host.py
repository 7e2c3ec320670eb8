"""vLLM's pool and tiering manager around one secondary tier, with no model and no scheduler.

The pool, the lock and the thread that polls every millisecond are vLLM's own. This adds an engine
thread that scans each waiting request key by key, once a step, as vLLM's scheduler does. Run it in
a `Child`: vLLM is imported when a host is built, and that takes seconds.
"""

import gc
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvpeer import contents
from kvpeer.console import Failure
from transports.address import Address

STOCK = {"type": "p2p"}
PEER_TIER = {"type": "PeerTier", "module_path": "tiering.vllm"}

IDLE_STEP_S = 0.001  # vLLM's pause after a step that ran no model.
BUSY_STEP_S = 0.010
PULL_LIMIT_S = 120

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


@dataclass(eq=False)
class Pull:
    """One request. Its future gives the length of the prefix that is in the pool at its end."""

    context: Any
    keys: list[bytes]
    rescans: bool
    usable: Future[int] = field(default_factory=Future)
    slots: dict[bytes, int] = field(default_factory=dict)
    jobs: set[int] = field(default_factory=set)  # Submitted, and not yet reported.
    started_at: float = 0
    reported_at: float = 0


class VllmHost:
    def __init__(
        self,
        tier: Mapping[str, object],
        num_slots: int,
        block_bytes: int,
        nixl_sleeps: bool = False,
        data_parallel_index: int = 0,
    ) -> None:
        """`tier` is an entry of `secondary_tiers`. Without a `port` it gets a free one."""
        os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")  # No device is used.
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        from vllm.v1.kv_offload import base

        self._vllm = base
        if tier["type"] == STOCK["type"]:
            set_nixl_wrapper_sleeping(nixl_sleeps)
        self._entry = {"host": "127.0.0.1", "port": free_port(), **tier}
        self.manager = _build_manager(self._entry, num_slots, block_bytes, data_parallel_index)
        self.tier = self.manager.secondary_tiers[0]
        pool = np.asarray(self.manager.primary_tier.get_kv_memoryview())
        self.memory: contents.Memory = pool.view(np.uint8)
        self.memory[:] = 0  # vLLM's workers touch every page at start-up too.
        self._pulls: list[Pull] = []
        self._longest_call = (0.0, "")
        self._is_busy = self._is_closed = False
        self._has_work = threading.Event()
        self._watch_tier()
        self.forget()
        gc.freeze()  # As vLLM does, or every full collection would walk all that it imported.
        self._engine = threading.Thread(target=self._run_engine, daemon=True)
        self._engine.start()

    def address(self) -> str:
        stated = getattr(self.tier, "address", None)
        return str(stated or f"{self._entry['host']}:{self._entry['port']}")

    def set_busy(self, is_busy: bool) -> None:
        """A busy engine steps all the time, and spends each step in Python."""
        self._is_busy = is_busy
        self._has_work.set()

    def fill(self, count: int) -> None:
        """Hold the first `count` blocks of `contents`, and nothing else."""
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

    def connect(self, peer: str) -> None:
        """Pull one block until it arrives. Stock misses while its handshake is under way."""
        give_up_at = time.monotonic() + PULL_LIMIT_S
        while not self.start(peer, 1).usable.result(PULL_LIMIT_S):
            if time.monotonic() > give_up_at:
                raise Failure(f"{peer} gave no block in {PULL_LIMIT_S} s")
            time.sleep(0.01)
        self.forget()

    def pull(self, peer: str, count: int, rescans: bool = True) -> float:
        """Seconds from the first `lookup` to the last job's result. Every block is checked."""
        pull = self.start(peer, count, rescans)
        if (usable := pull.usable.result(PULL_LIMIT_S)) < count:
            raise Failure(f"only {usable} of {count} blocks arrived from {peer}")
        contents.check_and_spoil(self.memory, [pull.slots[key] for key in pull.keys])
        self.forget()
        return pull.reported_at - pull.started_at

    def start(self, peer: str, count: int, rescans: bool = True) -> Pull:
        """vLLM scans a request's keys in every step of a load. Without `rescans` this does not."""
        id, address = uuid.uuid4().hex, Address.parse(peer)
        source = {"kv_request_id": id, "remote_host": address.host, "remote_port": address.port}
        context = self._vllm.ReqContext(id, {"remote_kv_source": source})
        pull = Pull(context, contents.keys_of(count), rescans)
        with self.manager.lock:
            self.manager.on_new_request(context)
            self._pulls.append(pull)
        self._has_work.set()
        return pull

    def take_longest_call(self) -> tuple[float, str]:
        """The seconds and the name of the tier's longest call since this was last asked."""
        with self.manager.lock:
            longest, self._longest_call = self._longest_call, (0.0, "")
        return longest

    def close(self) -> None:
        self._is_closed = True
        self._has_work.set()
        self._engine.join()
        del self.memory
        self.manager.shutdown()

    def _run_engine(self) -> None:
        while not self._is_closed:
            if self._is_busy:
                self._step()
                _run_python_for(BUSY_STEP_S)
            elif self._pulls:
                self._step()
                time.sleep(IDLE_STEP_S)
            else:
                self._has_work.wait()
                self._has_work.clear()

    def _step(self) -> None:
        with self.manager.lock:
            scans = {pull: self._scan(pull) for pull in self._pulls}
            self.manager.on_schedule_end(self._vllm.ScheduleEndContext((), ()))
            for pull, usable in scans.items():
                if usable is not None:
                    self._pulls.remove(pull)
                    self.manager.on_request_finished(pull.context)
                    pull.usable.set_result(usable)

    def _scan(self, pull: Pull) -> int | None:
        """The length of the prefix that is here, or None if the request must wait."""
        if pull.jobs and not pull.rescans:
            return None
        pull.started_at = pull.started_at or time.perf_counter()
        lookup, context = self.manager.lookup, pull.context
        hit, miss = self._vllm.LookupResult.HIT, self._vllm.LookupResult.MISS
        hits, must_wait = 0, False
        for key in pull.keys:
            answer = lookup(key, context)
            if answer is miss:
                break
            if answer is hit:
                hits += 1
            else:
                must_wait = True
        return None if must_wait else hits

    def _watch_tier(self) -> None:
        with self.manager.lock:
            for name in _TIMED_CALLS:
                setattr(self.tier, name, self._timed(name, getattr(self.tier, name)))
            submit_load, get_finished_jobs = self.tier.submit_load, self.tier.get_finished_jobs

            def submit_and_note(job: Any) -> None:
                submit_load(job)
                for pull in self._pulls:
                    if pull.context is job.req_context:
                        pull.jobs.add(job.job_id)
                        pull.slots.update(zip(job.keys, job.chunk_ids.tolist(), strict=True))

            def finish_and_note() -> list[Any]:
                results = list(get_finished_jobs())
                for result in results:
                    for pull in self._pulls:
                        if result.job_id in pull.jobs:
                            pull.jobs.remove(result.job_id)
                            pull.reported_at = time.perf_counter()
                return results

            self.tier.submit_load, self.tier.get_finished_jobs = submit_and_note, finish_and_note

    def _timed(self, name: str, method: Callable[..., object]) -> Callable[..., object]:
        clock = time.perf_counter

        def call(*arguments: object) -> object:
            started_at = clock()
            value = method(*arguments)
            if (seconds := clock() - started_at) > self._longest_call[0]:
                self._longest_call = (seconds, name)
            return value

        return call


def free_port() -> int:
    """Stock cannot pick its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def set_nixl_wrapper_sleeping(sleeps: bool) -> None:
    """Stock makes its agents through NIXL's Python wrapper, whose progress thread spins."""
    import_module("vllm.v1.kv_offload.tiering.p2p.data.nixl")  # It sets UCX's variables first.
    import nixl

    from transports.nixl.bindings import load_bindings

    bindings = load_bindings()

    def sleeping_agent(name: str, config: Any) -> Any:
        config.pthrDelay = 100_000
        return bindings.nixlAgent(name, config)

    patched = SimpleNamespace(**{**vars(bindings), "nixlAgent": sleeping_agent})
    nixl.nixl_agent.__init__.__globals__["nixlBind"] = patched if sleeps else bindings


def _build_manager(
    tier: dict[str, object], num_slots: int, block_bytes: int, data_parallel_index: int
) -> Any:
    from vllm.v1.kv_offload import config
    from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

    engine_id = f"kvpeer-{uuid.uuid4().hex}"
    one_worker = ("world_size", "local_world_size", "tp_size", "pp_size", "pcp_size", "dcp_size")
    offloading = config.OffloadingConfig(
        groups=(config.OffloadingGroupConfig(16, ("layer",), group_id=0),),
        worker_kv_bytes_per_block=block_bytes,
        enable_kv_cache_events=False,
        extra_config={"cpu_bytes_to_use": num_slots * block_bytes, "secondary_tiers": [tier]},
        engine_id=engine_id,
        model=config.OffloadingModelConfig("none", "float16"),
        cache=config.OffloadingCacheConfig(tokens_per_hash=16, blocks_per_chunk=1),
        parallel=config.OffloadingParallelConfig(
            rank=0,
            data_parallel_index=data_parallel_index,
            data_parallel_size=data_parallel_index + 1,
            data_parallel_rank_local=None,
            is_parallelism_agnostic=False,
            **dict.fromkeys(one_worker, 1),
        ),
    )
    try:
        return TieringOffloadingSpec(offloading).get_manager()
    finally:
        unlink_pool(engine_id)


def unlink_pool(engine_id: str) -> None:
    """Once it is mapped, so that a process that is killed leaves no file behind."""
    for path in Path("/dev/shm").glob(f"vllm_offload_{engine_id}.mmap*"):
        path.unlink()


def _run_python_for(seconds: float) -> None:
    end_at = time.perf_counter() + seconds
    while time.perf_counter() < end_at:
        pass
