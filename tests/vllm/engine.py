"""vLLM's real scheduler, offloading connector and tiering manager, with a stand-in for the model.

The stand-in gives each token's KV a value that depends on all the tokens up to it, and checks the
KV that it attends to in every step. A wrong block therefore fails the request that reads it.
"""

import threading
import time
import uuid
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import torch
from vllm import SamplingParams
from vllm.config import (
    KVTransferConfig,
    MultiModalConfig,
    SpeculativeConfig,
    set_current_vllm_config,
)
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.engine.core import CheckpointState, EngineCore
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvpeer.lab.vllm_host import free_port, set_nixl_wrapper_sleeping, unlink_pool
from kvpeer.vllm_keys import vllm_keys
from p2p import Layout
from tests.vllm.ledger import Ledger
from tests.vllm.prompts import BLOCK_TOKENS
from tiering.vllm.identity import describe_engine

MODEL = str(Path(__file__).with_name("tiny-model"))
HEADS, HEAD_SIZE = 2, 64


@dataclass
class _Run:
    request: Request
    cached: list = field(default_factory=list)  # Tokens that were not computed, at each admission.
    ended: Future = field(default_factory=Future)


class _NoWorkers:
    is_sleeping = False

    def sleep(self, level):
        self.is_sleeping = True

    def wake_up(self, tags):
        self.is_sleeping = False

    def _ignore(self, *arguments):
        pass

    collective_rpc = reset_mm_cache = reset_encoder_cache = _ignore
    get_kv_connector_handshake_metadata = _ignore


class _Core(EngineCore):
    """vLLM's own weight version, pause and sleep, with no workers to start."""

    def __init__(self, config):
        self.model_executor = _NoWorkers()
        self.model_executor.vllm_config = config
        self.mm_receiver_cache = None
        self._weight_version = "default"
        self._checkpoint_state = CheckpointState.RUNNING
        self._kv_cache_reclaimable = False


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
        **extra,
    ):
        """With a `window`, a second key group has sliding-window attention. `flags` are vLLM's."""
        set_nixl_wrapper_sleeping(True)  # Otherwise each stock tier takes one of CI's two cores.
        self._entry = {"host": "127.0.0.1", "port": free_port(), **tier}
        self._windows = [None, window] if window else [None]
        layout = _layout(device_blocks, self._windows)
        pool_bytes = pool_blocks * layout.kv_cache_tensors[0].block_stride
        config = make_config(
            flags, cpu_bytes_to_use=pool_bytes, secondary_tiers=[self._entry], **extra
        )
        config.cache_config.num_gpu_blocks = device_blocks
        config.cache_config.kv_cache_layout = kv_cache_layout
        self._core = core = _Core(config)  # The tier finds it among its callers' variables.
        self._weights = 0
        self._kv = torch.zeros(device_blocks, HEADS, BLOCK_TOKENS, 2 * HEAD_SIZE)
        self.open_log()
        try:
            outputs = StructuredOutputManager(config)
            self._scheduler = Scheduler(config, layout, outputs, BLOCK_TOKENS, BLOCK_TOKENS)
            core.scheduler = self._scheduler
            self._worker = OffloadingConnector(config, KVConnectorRole.WORKER, layout)
            layers = [name for group in layout.kv_cache_groups for name in group.layer_names]
            with set_current_vllm_config(config):
                self._worker.register_kv_caches(dict.fromkeys(layers, self._kv))
        finally:
            unlink_pool(config.kv_transfer_config.engine_id)
        # As in vLLM, the hash seed is set only after the tier has been built.
        kv_cache_utils.init_none_hash(hash_function := get_hash_fn_by_name(hashing))
        self._hasher = kv_cache_utils.get_request_block_hasher(BLOCK_TOKENS, hash_function)
        self.manager = self._scheduler.connector.connector_scheduler.manager
        self.tier = self.manager.secondary_tiers[0]
        self.open_ledger()
        self._runs, self._crash = {}, None
        self._is_paused = self._is_closed = False
        self._between_steps = threading.Lock()
        self._thread = threading.Thread(target=self._step_until_closed, daemon=True)
        self._thread.start()

    def address(self):
        return getattr(self.tier, "address", f"{self._entry['host']}:{self._entry['port']}")

    def run(self, tokens, params=None, **options):
        """The number of prompt tokens that did not have to be computed."""
        return self.finish(self.submit(tokens, params, **options))[0]

    def submit(self, tokens, params=None, max_tokens=1, salt=None):
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        id = uuid.uuid4().hex
        request = Request(id, tokens, sampling, None, block_hasher=self._hasher, cache_salt=salt)
        with self._between_steps:
            self._runs[id] = _Run(request)
            self._scheduler.add_request(request)
        return id

    def finish(self, id):
        """The tokens that were cached each time that the request was admitted."""
        self._runs[id].ended.result(timeout=90)
        return self._runs[id].cached

    def admissions(self, id):
        return list(self._runs[id].cached)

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
            self._step()

    def reset(self, pool=True, preempt=True):
        """Empty the device's prefix cache and perhaps the pool, preempting running requests."""
        with self._between_steps:
            return self._scheduler.reset_prefix_cache(preempt, reset_connector=pool)

    def update_weights(self):
        """From now on the stand-in computes other KV, and takes the earlier KV for wrong."""
        with self._between_steps:
            self._weights += 1

    def core(self, method, *arguments, **options):
        with self._between_steps:
            return getattr(self._core, method)(*arguments, **options)

    def keys(self, tokens):
        request = Request("", tokens, SamplingParams(), None, block_hasher=self._hasher)
        return [block_hash + bytes(4) for block_hash in request.block_hashes]

    def derive_keys(self, tokens, salt, layout, flags):
        """As the command does, in a process that has already imported vLLM."""
        kv_cache_utils.NONE_HASH = b""  # It must take the seed from `layout`.
        return vllm_keys(tokens, salt, self.address(), layout, flags)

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
        self._worker.shutdown()
        if self._crash:
            raise self._crash

    def _step_until_closed(self):
        try:
            while not self._is_closed:
                with self._between_steps:
                    if not self._is_paused and self._scheduler.has_requests():
                        self._step()
                time.sleep(0.002)
        except Exception as error:
            self._crash = error
            for run in self._runs.values():
                if not run.ended.done():
                    run.ended.set_exception(error)

    def _step(self):
        plan, worker = self._scheduler.schedule(), self._worker
        worker.handle_preemptions(plan.kv_connector_metadata)
        worker.bind_connector_metadata(plan.kv_connector_metadata)
        worker.start_load_kv(None)
        sampled = [self._compute(id, count) for id, count in plan.num_scheduled_tokens.items()]
        worker.wait_for_save()
        transfers = KVConnectorOutput(
            finished_recving=worker.get_transfer_results(plan.finished_req_ids).finished_recving,
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        output = ModelRunnerOutput(
            req_ids=list(plan.num_scheduled_tokens),
            sampled_token_ids=sampled,
            kv_connector_output=transfers,
        )
        self._scheduler.update_from_output(plan, output)
        if not self._scheduler.connector.connector_scheduler._job_statuses:  # Stores have landed.
            for run in self._runs.values():
                if run.request.is_finished() and not run.ended.done():
                    run.ended.set_result(None)

    def _compute(self, id, count):
        run = self._runs[id]
        request = run.request
        end = request.num_computed_tokens
        start = end - count
        if len(run.cached) <= request.num_preemptions:
            run.cached.append(start)
        digests = accumulate(request.all_token_ids[:end], lambda h, t: (h * 31 + t) % 1_000_003)
        values = torch.tensor(list(digests), dtype=torch.float32)[:, None, None]
        tables = self._scheduler.kv_cache_manager.get_block_ids(id)
        for group, (window, table) in enumerate(zip(self._windows, tables, strict=True)):
            positions = torch.arange(end)
            blocks, offsets = (
                torch.tensor(table)[positions // BLOCK_TOKENS],
                positions % BLOCK_TOKENS,
            )
            seen = slice(max(0, start - window + 1) if window else 0, start)
            expected = values + group / 2 + self._weights
            assert (self._kv[blocks[seen], :, offsets[seen]] == expected[seen]).all(), "wrong KV"
            new = expected[start:].expand(-1, HEADS, 2 * HEAD_SIZE)
            self._kv[blocks[start:], :, offsets[start:]] = new
        return [1] if end == request.num_tokens else []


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


def _layout(num_blocks, windows):
    """One layer for each group. As in vLLM, the groups share one tensor."""
    spec = kv.AttentionSpec(
        block_size=BLOCK_TOKENS, num_kv_heads=HEADS, head_size=HEAD_SIZE, dtype=torch.float32
    )
    size, groups, tensors = spec.page_size_bytes * num_blocks, [], []
    for index, window in enumerate(windows):
        layer = FullAttentionManager.layer_config(spec)
        if window:
            layer = SlidingWindowManager.layer_config(spec, sliding_window=window)
        groups.append(kv.KVCacheGroup.from_layers({f"layer{index}": layer}))
        tensors.append(kv.KVCacheTensor(size, [f"layer{index}"], size, spec.page_size_bytes))
    return kv.KVCacheConfig(num_blocks, tensors, groups)
