"""vLLM's real scheduler, offloading connector and tiering manager, around a stand-in model."""

import threading
import time
import uuid
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
from vllm import SamplingParams
from vllm.config import KVTransferConfig, MultiModalConfig, SpeculativeConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import CheckpointState, EngineCore, EngineCoreProc, EngineShutdownState
from vllm.v1.kv_hints import KvHintsEnvelope
from vllm.v1.kv_offload.tiering import spec as tiering_spec
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvpeer.client.vllm_keys import vllm_keys
from kvpeer.lab.vllm_host import free_port, set_nixl_wrapper_sleeping, unlink_pool
from p2p import Layout
from p2p.interface import masked
from tests.support.waiting import wait_until
from tests.vllm.ledger import Ledger
from tests.vllm.model import FULL, RECURRENT, Runner, Worker, cache_layout
from tests.vllm.prompts import BLOCK_TOKENS
from tiering.vllm import prefill
from tiering.vllm.identity import describe_engine

MODEL = str(Path(__file__).with_name("tiny-model"))

tiering_spec._reject_workers_across_nodes = lambda: None  # These ranks have no process group.


@dataclass
class _Run:
    request: Request
    submitted_at: int  # In steps.
    steps_waited: int = 0
    cached: list = field(default_factory=list)  # Tokens that were not computed, at each admission.
    ended: Future = field(default_factory=Future)


class _NoWorkers:
    is_sleeping = False

    def __init__(self, config, runner):
        self.vllm_config, self.runner, self.add_lora = config, runner, runner.add_lora
        self.passes = 0

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        self.passes += getattr(method, "__name__", "") == "_sum_model"
        if method in ("start_weight_update", "finish_weight_update"):
            self.runner._weight_update_active = method == "start_weight_update"
        return [method(self.runner, *args)] if callable(method) else []

    def remove_lora(self, id):
        self.runner.adapters.pop(id, None)

    def sleep(self, level):
        self.is_sleeping = True

    def wake_up(self, tags):
        self.is_sleeping = False

    def _ignore(self, *arguments):
        pass

    reset_mm_cache = reset_encoder_cache = _ignore
    get_kv_connector_handshake_metadata = _ignore


class _Core(EngineCore):
    """vLLM's own weight version, pause, sleep and drain, with no workers to start."""

    has_work, is_running = EngineCoreProc.has_work, EngineCoreProc.is_running
    _handle_shutdown = EngineCoreProc._handle_shutdown
    _process_engine_step = EngineCoreProc._process_engine_step

    def __init__(self, config, runner, step):
        self.step = step
        self.vllm_config, self.batch_queue, self.engines_running = config, deque(), False
        self.shutdown_state = EngineShutdownState.RUNNING
        self.model_executor = _NoWorkers(config, runner)
        self.mm_receiver_cache = None
        self._weight_version = "default"
        self._checkpoint_state = CheckpointState.RUNNING
        self._kv_cache_reclaimable = False

    def _send_abort_outputs(self, requests):
        pass


class Engine(Ledger):
    def __init__(
        self,
        tier,
        device_blocks=512,
        pool_blocks=512,
        window=None,
        hashing="sha256",
        flags=(),
        kv_cache_layout="LBHNC",
        is_recurrent=False,
        is_async=False,
        beside=(),
        log_level="WARNING",
        lookahead=0,
        worker_layers=None,
        weights=0,
        is_readable=True,
        **extra,
    ):
        """A `window` or `is_recurrent` adds a key group.

        `flags` are vLLM's, and `beside` tiers. `worker_layers` gives the workers a wrong stride.
        """
        kinds = [FULL, *([window] if window else []), *([RECURRENT] if is_recurrent else [])]
        layout = cache_layout(device_blocks, kinds)
        worker_layout = (
            cache_layout(device_blocks, kinds, worker_layers) if worker_layers else layout
        )
        ranks = dict(flags).get("tensor_parallel_size", 1)
        pool_bytes = pool_blocks * ranks * layout.kv_cache_tensors[0].block_stride
        config = self._configure(tier, flags, pool_bytes, beside, extra)
        config.scheduler_config.async_scheduling = is_async  # On a CPU, vLLM ignores the flag.
        config.num_hash_lookahead_tokens = lookahead  # As an EAGLE or MTP draft model sets it.
        config.cache_config.num_gpu_blocks = device_blocks
        config.cache_config.kv_cache_layout = kv_cache_layout
        config.cache_config.prefix_caching_hash_algo = hashing
        self._runner = runner = Runner(weights, is_readable)
        self._core = core = _Core(config, runner, self._step)  # The tier finds it here.
        self.open_log(log_level)
        try:
            outputs = StructuredOutputManager(config)
            kind = AsyncScheduler if is_async else Scheduler
            self._workers = [
                Worker(config, worker_layout, kinds, rank, runner) for rank in range(ranks)
            ]
            self._scheduler = kind(config, layout, outputs, BLOCK_TOKENS, BLOCK_TOKENS)
            core.scheduler = self._scheduler
        except BaseException:
            for worker in getattr(self, "_workers", ()):
                worker.connector.shutdown()
            raise
        finally:
            unlink_pool(config.kv_transfer_config.engine_id)
        # As in vLLM, the hash seed is set only after the tier has been built.
        kv_cache_utils.init_none_hash(hash_function := get_hash_fn_by_name(hashing))
        self._hasher = kv_cache_utils.get_request_block_hasher(
            BLOCK_TOKENS, hash_function, lookahead
        )
        self.manager = self.offloading(self._scheduler).connector_scheduler.manager
        self.open_ledger()
        self._runs, self._crash = {}, None
        self._aggregator = KVOutputAggregator(ranks)
        self._batches_in_flight = 2 if is_async else 1
        self._steps, self._now, self._device_free_at = 0, 0.0, 0.0
        self._batch_s, self._execution_blocks = lambda tokens: 0, False
        self._is_paused = self._is_closed = self._has_drained = False
        self._between_steps = threading.Lock()
        self._thread = threading.Thread(target=self._step_until_closed, daemon=True)
        self._thread.start()

    def _configure(self, tier, flags, pool_bytes, beside, extra):
        set_nixl_wrapper_sleeping(True)  # Otherwise each stock tier takes one of CI's two cores.
        self._entry = {"host": "127.0.0.1", "port": free_port(), **tier}
        tiers = [self._entry, *beside]
        return make_config(flags, cpu_bytes_to_use=pool_bytes, secondary_tiers=tiers, **extra)

    def offloading(self, owner):
        """The scheduler's or a worker's connector, or the first of its `MultiConnector`."""
        return getattr(owner.connector, "sub_connectors", [owner.connector])[0]

    @property
    def tier(self):
        return self.manager.secondary_tiers[0]

    def address(self):
        return getattr(self.tier, "address", f"{self._entry['host']}:{self._entry['port']}")

    def run(self, tokens, params=None, **options):
        """The number of prompt tokens that did not have to be computed."""
        return self.finish(self.submit(tokens, params, **options))[0]

    def run_with_no_room_for_chores(self, tokens):
        with patch("tiering.vllm.pool.MAX_CHORES", 0):
            self.run(tokens)
            wait_until(lambda: not self.tier._contexts)

    def submit(self, tokens, params=None, max_tokens=1, salt=None, hints=None, adapter=None):
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        id = uuid.uuid4().hex
        options = {"cache_salt": salt, "lora_request": adapter and LoRARequest(*adapter)}
        request = Request(id, tokens, sampling, None, block_hasher=self._hasher, **options)
        request.kv_hints = msgspec.convert(hints, KvHintsEnvelope | None)
        with self._between_steps:
            self._runs[id] = _Run(request, self._steps)
            self._core.add_request(request)
        return id

    def finish(self, id):
        """The tokens that were cached each time that the request was admitted."""
        self._runs[id].ended.result(timeout=90)
        return self._runs[id].cached

    def admissions(self, id):
        return list(self._runs[id].cached)

    def steps_waited(self, id):
        """Those between its arrival and the step that last admitted it."""
        return self._runs[id].steps_waited

    def has_ended(self, id):
        return self._runs[id].ended.done()

    def abort(self, id):
        with self._between_steps:
            self._scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)

    def pause(self, is_paused=True):
        """Stop stepping. The tiering manager's polling thread goes on."""
        with self._between_steps:
            self._is_paused = is_paused

    def step(self):
        with self._between_steps:
            self._core.step()

    def fake_clock(self, step_s, tokens_per_s, execution_blocks=False):
        """Prefills are timed as if the model had this speed. A CPU blocks, and a GPU does not."""
        self._batch_s = lambda tokens: step_s + tokens / tokens_per_s
        self._execution_blocks = execution_blocks
        prefill.time = SimpleNamespace(monotonic=lambda: self._now)

    def terminate(self):
        """What vLLM's handler of SIGTERM does, and the next turn of its loop."""
        with self._between_steps:
            self._core.shutdown_state = EngineShutdownState.REQUESTED
            self._has_drained = not self._core._handle_shutdown()

    def has_drained(self):
        """Whether vLLM's loop would have ended."""
        return self._has_drained

    def reset(self, pool=True, preempt=True):
        """Empty the device's prefix cache and perhaps the pool, preempting running requests."""
        with self._between_steps:
            return self._core.reset_prefix_cache(preempt, reset_connector=pool)

    def update_weights(self, value, behind_its_back=False):
        """From now on the stand-in computes other KV, and takes the earlier KV for wrong."""
        with self._between_steps:
            self._runner.mixed |= {request.request_id for request in self._scheduler.running}
            if behind_its_back:
                self._runner.set_weights(value)
            else:
                self._core.collective_rpc(Runner.set_weights, args=(value,))

    def load_adapter(self, adapter, in_place=False):
        self.core("add_lora", LoRARequest(*adapter, load_inplace=in_place))

    def evict_adapters(self):
        """As workers do when they have too many, telling nobody."""
        with self._between_steps:
            self._runner.adapters.clear()

    def passes_over_weights(self):
        return self._core.model_executor.passes

    def waiting_for_room(self):
        return len(self.offloading(self._scheduler).connector_scheduler._draining_req_ids)

    def core(self, method, *arguments, **options):
        with self._between_steps:
            return getattr(self._core, method)(*arguments, **options)

    def keys(self, tokens):
        request = Request("", tokens, SamplingParams(), None, block_hasher=self._hasher)
        keys = [block_hash + bytes(4) for block_hash in request.block_hashes]
        owner = self.tier if hasattr(self.tier, "_naming") else self.manager
        return masked(keys, owner._naming.weights) if hasattr(owner, "_naming") else keys

    def derive_keys(self, tokens, salt, layout, flags):
        return list(vllm_keys(tokens, salt, self.address(), layout, flags))

    def layout_with(self, flags=(), speculative=None, media=None):
        """What an engine with these flags would state, for those that the stand-in cannot run."""
        config = make_config(flags)
        if speculative:  # On a CPU, vLLM refuses it as a flag.
            config.speculative_config = SpeculativeConfig(
                target_model_config=config.model_config,
                target_parallel_config=config.parallel_config,
                num_speculative_tokens=2,
                **speculative,
            )
        config.model_config.multimodal_config = media and MultiModalConfig(**media)
        return Layout(1, fields=describe_engine(config))

    def forgive_crash(self):
        self._crash = None

    def close(self):
        self._is_closed = True
        self._thread.join()
        self.close_ledger()
        self._scheduler.shutdown()
        for worker in self._workers:
            worker.connector.shutdown()
        prefill.time = time
        if self._crash:
            raise self._crash

    def _step_until_closed(self):
        try:
            while not self._is_closed:
                with self._between_steps:
                    self._has_drained = self._has_drained or not self._core._handle_shutdown()
                    if not self._is_paused and self._core.has_work():
                        self._core.step()
                time.sleep(0.002)
        except Exception as error:
            self._crash = error
            for run in self._runs.values():
                if not run.ended.done():
                    run.ended.set_exception(error)

    def _step(self):
        """With asynchronous scheduling, a batch's output is read after the next has been sent."""
        scheduler, batches = self._scheduler, self._core.batch_queue
        self._steps += 1
        if scheduler.should_schedule():
            batches.append(self._execute(plan := scheduler.schedule()))
            if plan.num_scheduled_tokens and len(batches) < self._batches_in_flight:
                return
        if batches:
            plan, output, done_at = batches.popleft()
            self._now = max(self._now, done_at)
            scheduler.update_from_output(plan, output)
        if not self.offloading(scheduler).connector_scheduler._job_statuses:  # Stores have landed.
            for run in self._runs.values():
                if run.request.is_finished() and not run.ended.done():
                    run.ended.set_result(None)

    def _execute(self, plan):
        for id, count in plan.num_scheduled_tokens.items():
            run = self._runs[id]
            if len(run.cached) <= run.request.num_preemptions:
                run.cached.append(run.request.num_computed_tokens - count)
                run.steps_waited = self._steps - run.submitted_at - 1
        outputs = [worker.execute(plan, self._scheduler) for worker in self._workers]
        if tokens := plan.total_num_scheduled_tokens:
            self._device_free_at = max(self._device_free_at, self._now) + self._batch_s(tokens)
        if self._execution_blocks:
            self._now = max(self._now, self._device_free_at)
        return plan, self._aggregator.aggregate(outputs), self._device_free_at


def make_config(flags=(), **offloading):
    transfer = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"spec_name": "TieringOffloadingSpec", **offloading},
    )
    defaults = dict(  # noqa: C408 (they are keywords)
        model=MODEL,
        skip_tokenizer_init=True,
        dtype="float32",
        block_size=BLOCK_TOKENS,
        enforce_eager=True,
        async_scheduling=False,
        disable_hybrid_kv_cache_manager=False,
        max_num_batched_tokens=1024,
        max_num_seqs=64,
        kv_transfer_config=transfer,
    )
    return EngineArgs(**defaults | dict(flags)).create_engine_config()
