"""Each thing that tiering/vllm/internals.py takes for granted, checked in the installed vLLM."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import tiering
from tests.vllm.prompts import prompt

# Where vLLM defines something, and the text that shows it to be as we assume.
CORE, SCHEDULER = "v1.engine.core", "v1.core.sched.scheduler"
MANAGER, POOL = "v1.kv_offload.tiering.manager", "v1.kv_offload.cpu.manager"
ASSUMPTIONS = {
    "the core builds the scheduler": (f"{CORE}:EngineCore.__init__", r"self.scheduler.* = Sched"),
    "the core has the config by then": (
        f"{CORE}:EngineCore.__init__",
        r"(?s)vllm_config = .*Sched",
    ),
    "live requests are kept by id": (f"{SCHEDULER}:Scheduler.add_request", r"self.requests\[requ"),
    "the failure policy is read after the connector is built": (
        f"{SCHEDULER}:Scheduler.__init__",
        r"(?s)create_connector.*kv_transfer_config.kv_load_failure_policy",
    ),
    "a drain ends when has_work does": (f"{CORE}:EngineCoreProc._handle_shutdown", "self.has_work"),
    "the loop steps through the core": (
        f"{CORE}:EngineCoreProc",
        r"self._process_engine_step\(\)",
    ),
    "a step is looked up after the scheduler is built": (
        f"{CORE}:EngineCore.__init__",
        r"(?s)= Scheduler\(.*self.step if self.batch_queue is None else self.step_with_batch_queue",
    ),
    "calls are looked up on the core itself": (
        f"{CORE}:EngineCoreProc._handle_client_request",
        r"(?s)self.add_request\(.*getattr\(self, method_name\)",
    ),
    "updates go through collective_rpc": (
        "v1.engine.async_llm:AsyncLLM",
        r'(?s)collective_rpc\(\s*"start_weight_update".*collective_rpc\(\s*"finish_weight_update"',
    ),
    "a request hashes through its own hasher": (
        "v1.request:Request.update_block_hashes",
        r"self.block_hashes.extend\(self._block_hasher\(self\)\)",
    ),
    "each hash builds on the last": (
        "v1.core.kv_cache_utils:get_request_block_hasher",
        r"request.block_hashes\[-1\]",
    ),
    "an adapter is hashed by name and path": (
        "v1.core.kv_cache_utils:_gen_lora_extra_hash_keys",
        r"lora_request.lora_name, lora_request.lora_path\)\]",
    ),
    "workers keep their adapters by id": (
        "lora.worker_manager:LRUCacheWorkerLoRAManager.add_adapter",
        r"self._adapter_manager.get_adapter\(lora_request.lora_int_id\)",
    ),
    "a spec's manager is set after its tiers": (
        "v1.kv_offload.tiering.spec:TieringOffloadingSpec.get_manager",
        r"(?s)create_secondary_tier.*self._manager = ",
    ),
    "hits are committed through the manager": (
        "distributed.kv_transfer.kv_connector.v1.offloading.scheduler:OffloadingConnectorScheduler",
        r"(?s)self.manager.commit_hits\(keys.*self.manager.shutdown\(\)",
    ),
    "a request waits for its stores": (
        f"{MANAGER}:TieringOffloadingManager._maybe_finalize_request",
        r"(?s)self._req_state\[.*pending_primary_stores.*pending_cascade_keys",
    ),
    "a promotion keeps its keys": (f"{MANAGER}:TieringTransferJob", "self.requested_keys = keys"),
    "each fill has a new status": (f"{POOL}:CPUOffloadingManager._allocate_chunks", "ChunkStatus"),
    "an idle block is dropped so": (
        f"{POOL}:CPUOffloadingManager._invalidate",
        r"(?s)_num_evictable_cache_chunks -= 1.*_remove_chunk\(key, chunk\).*_add_removed_event",
    ),
    "one in use is dropped later": (
        f"{POOL}:CPUOffloadingManager.complete_load",
        r"if chunk.invalidated:\s+self._remove_chunk",
    ),
    "canonical layouts are checked so": (
        "v1.kv_offload.tiering.spec:TieringOffloadingSpec.create_worker",
        r"(?s)// self.config.canonical_kv_replicas.*_prefault_shard.*_validate_canonical",
    ),
    "a thread sets up the pool": (
        "v1.kv_offload.cpu.endpoints.local:LocalCPUEndpoint.start",
        r"self._setup_thread = threading.Thread",
    ),
}


@pytest.mark.parametrize(("where", "pattern"), ASSUMPTIONS.values(), ids=ASSUMPTIONS)
def test_vllm_is_still_as_assumed(inspector, where, pattern):
    assert re.search(pattern, inspector.source(f"vllm.{where}"))


@pytest.fixture
def inspector(_build):
    return _build("tests.vllm.test_internals:Inspector")


class Inspector:
    """It runs where vLLM has been imported already."""

    def __init__(self, tier):
        self.address = self.close = lambda: None

    def source(self, name):
        return inspect.getsource(inspect.unwrap(resolve_name(name)))


def test_the_pools_counters_give_what_it_holds(engine):
    node = engine(pool_blocks=32)
    node.run(prompt(20))
    node.run(prompt(1))
    assert node.pool_counts() == {"stored": 21, "available": 32, "quarantined": 0}


def test_no_other_file_reaches_into_a_private_member():
    private = re.compile(r"(?<!self)(?<!super\(\))\._[a-z]\w*")
    for path in (Path(tiering.__file__).parent / "vllm").rglob("*.py"):
        if path.name != "internals.py":
            assert not private.findall(path.read_text()), path
