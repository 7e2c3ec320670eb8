"""One of SGLang's ranks with no model and no scheduler: its host pool and a storage back end.

The flags, the pools and the back end's config are made by SGLang's own code. Run it in a process of
its own, since it changes what that process imports, and importing SGLang takes many seconds.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, Mock

PEER_STORAGE = {
    "backend_name": "kvpeer",
    "module_path": "tiering.sglang",
    "class_name": "PeerStorage",
    "interface_v1": 1,
}
CPU_FLAGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "cuda_graph_backend_decode": "disabled",
    "cuda_graph_backend_prefill": "disabled",
    "enable_hierarchical_cache": True,
}


@cache
def run_without_gpu() -> None:
    """Call before SGLang is imported. Its wheel is for CUDA, but little of it needs that."""
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1")
    # This package has no models, which saves importing hundreds.
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = "sglang.srt.hardware_backend.cpu"

    from transformers.utils.import_utils import is_torchvision_available

    if not is_torchvision_available():  # transformers remembers that answer.
        for part in ("", ".io", ".transforms", ".transforms.functional"):
            sys.modules[f"torchvision{part}"] = MagicMock(__spec__=None)
        sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock(__spec__=None)
    sys.modules["sgl_kernel"] = _NoKernels("sgl_kernel")

    from sglang.srt.mem_cache.pool_host import base

    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # Or it wants 10 GiB to be free.
    build = base.HostKVCache.__init__
    base.HostKVCache.__init__ = lambda pool, **given: build(pool, **given | {"pin_memory": False})


class _NoKernels(ModuleType):
    """Any kernel can be imported from it, and raises if it is called."""

    def __getattr__(self, name: str) -> Mock:
        if name.startswith("_"):
            raise AttributeError(name)
        return Mock(side_effect=NotImplementedError(name))


def write_model(folder: Path, layers: int, heads: int, head_dim: int, **entries: object) -> Path:
    """The config of a Llama with that shape of KV, and no weights."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "hidden_size": heads * head_dim,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | entries))
    return folder


class SglangRank:
    def __init__(
        self,
        model: Path,
        tokens: int,
        backend: str,
        extra_config: Mapping[str, object],
        *,
        rank: int = 0,
        replica: int | None = None,
        is_mla: bool = False,
        page_size: int = 16,
        **flags: object,
    ) -> None:
        """`flags` are those of a server. Its host pool has room for `tokens`."""
        run_without_gpu()
        from sglang.srt.layers.dp_attention import initialize_dp_attention
        from sglang.srt.managers.cache_controller import HiCacheController
        from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
        from sglang.srt.mem_cache.storage import StorageBackendFactory
        from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
        from sglang.srt.server_args import ServerArgs

        given = {
            "load_format": "dummy",
            "random_seed": 0,
            "page_size": page_size,
            **CPU_FLAGS,
            **flags,
        }
        given.setdefault("hicache_storage_backend", backend)
        given["hicache_ratio"] = tokens / page_size  # The device's pool has one page.
        arguments = ServerArgs(model_path=str(model), **given)
        reset_context()  # Another rank may have been built in this process.
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=replica))
        initialize_dp_attention(arguments)
        device = _device_pool(is_mla)
        self.pool = build_kv_host_pool(kv_pool=device, page_size=device.page_size)

        controller = object.__new__(HiCacheController)  # Building one takes process groups.
        controller.mem_pool_device, controller.page_size = device, device.page_size
        controller.mem_pool_host = controller.storage_host_pool = self.pool
        controller.attn_cp_group, controller.enable_storage_metrics = None, False
        if isinstance(entry := extra_config.get("kvpeer"), dict):  # It has no weights to read.
            extra_config = {**extra_config, "kvpeer": {"revision": "none", **entry}}
        config = controller._generate_storage_config(str(model), dict(extra_config))
        self.is_writer: bool = config.is_storage_writer
        self.storage = StorageBackendFactory.create_backend(backend, config, self.pool)
        self.storage.register_mem_pool_host(self.pool)
        self.storage.register_mem_host_pool_v2(self.pool, "kv")
        self.storage.on_host_pools_registered()
        controller.storage_backend, self._controller = self.storage, controller
        self._is_generic = not extra_config.get("interface_v1")

    def back_up(self, keys: Sequence[str]) -> bool:
        """Store the pool's first pages under `keys`, as SGLang's backup thread does."""
        controller = self._controller
        write = controller._generic_page_set if self._is_generic else controller._page_set_zero_copy
        return all(write(*batch) for batch in self._batches(keys))

    def prefetch(self, keys: Sequence[str]) -> int:
        """Load `keys` into those pages, as its prefetch thread does. Returns how many came."""
        controller = self._controller
        read = controller._generic_page_get if self._is_generic else controller._page_get_zero_copy
        operation = SimpleNamespace(request_id="bench", is_terminated=lambda: False)
        return sum(read(operation, *batch) for batch in self._batches(keys))

    def _batches(self, keys: Sequence[str]) -> Iterator[tuple[Sequence[str], object]]:
        import torch
        from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE

        for start in range(0, len(keys), STORAGE_BATCH_SIZE):
            batch, tokens = keys[start : start + STORAGE_BATCH_SIZE], self.pool.page_size
            yield batch, torch.arange(start * tokens, (start + len(batch)) * tokens)


def _device_pool(is_mla: bool) -> Any:
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
    from sglang.srt.runtime_context import get_parallel, get_schedule, process_model_config

    model, parallel, page_size = process_model_config(), get_parallel(), get_schedule().page_size
    layers = model.num_hidden_layers // parallel.pp_size
    common = {
        "size": page_size,
        "page_size": page_size,
        "dtype": model.dtype,
        "layer_num": layers,
        "start_layer": layers * parallel.pp_rank,
        "end_layer": layers * (parallel.pp_rank + 1),
        "device": "cpu",
        "enable_memory_saver": False,
    }
    if is_mla:
        return MLATokenToKVPool(kv_lora_rank=model.head_dim, qk_rope_head_dim=8, **common)
    heads = model.get_num_kv_heads(parallel.attn_tp_size)
    return MHATokenToKVPool(
        head_num=heads, head_dim=model.head_dim, v_head_dim=model.v_head_dim, **common
    )
