"""What shapes SGLang's KV, as a layout. SGLang's own keys cover only tokens.

Pool sizes, batch limits, paths and the served name are left out, since they do not change KV. The
rank and the weights go in each key instead, so that one node can hold several of each.
"""

import re
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.runtime_context import get_context, process_model_config
from sglang.srt.utils import is_hip

from p2p import Layout
from p2p.interface import MODEL_LABEL, abridged, digest, table
from tiering.identity.config import contents, entries, files_beside, plain
from tiering.identity.weights import Checkpoints

# With any other, such as LongRoPE, positions may depend on how long a context the server allows.
_FIXED_ROPES = {"default", "linear", "llama3", "yarn", "deepseek_yarn"}

_COMPUTE_FLAGS = (
    *("model_impl", "modelopt_quant", "quantize_and_serve", "rl_quant_profile"),
    *("training_free_loop", "inkling2_loop_num_passes", "inkling2_loop_share_cache"),
    *("dllm_algorithm", "kt_method", "kt_max_deferred_experts_per_token"),
)
_DRAFT_FLAGS = (
    *("speculative_algorithm", "speculative_draft_model_quantization"),
    *("speculative_draft_kv_cache_dtype", "enable_multi_layer_eagle"),
)
_LORA_FLAGS = ("lora_target_modules", "experts_shared_outer_loras")
_MULTIMODAL_FLAGS = ("mm_process_config", "enable_precise_embedding_interpolation")


def describe(config: HiCacheStorageConfig, pool: HostKVCache, block_bytes: int) -> Layout:
    model, path, revision = process_model_config(), _flag("model_path"), _flag("revision")
    hf_config = dict(entries({**model.hf_config.to_dict(), "context_len": None}))
    ropes = set(re.findall(r"'rope_type': '(.*?)'", repr(hf_config)))
    has_code = _flag("trust_remote_code") and getattr(model.hf_config, "auto_map", None)
    compute = _flags(*_COMPUTE_FLAGS) | {
        "dtype": model.dtype,
        "architectures": model.hf_config.architectures,
        "quantization": model.quantization,
        "context_length": None if ropes <= _FIXED_ROPES else model.context_len,
        "kv_scales": contents(_flag("quantization_param_path")),
        "code": files_beside(path, revision, "*.py") if has_code else None,
    }
    fields = {
        "engine": "sglang",
        "tokens_per_key": str(pool.page_size),
        "config.*": _table(hf_config),
        "compute.*": _table(compute),
        "cache.*": _table(_cache(config, pool)),
        "draft.*": _table(_draft()),
    }
    fingerprint = digest(repr(sorted(fields.items())))
    fields[MODEL_LABEL] = abridged(path)
    # Keys name their images, so a peer without this shares with any.
    if model.is_multimodal:
        fields["multimodal.*"] = _table(
            _flags(*_MULTIMODAL_FLAGS)
            | {"processors": files_beside(path, revision, "*processor_config.json")}
        )
    return Layout(block_bytes, fingerprint, fields=fields)


def adapter_settings() -> str:
    """These go into an adapter's digest, so a server with adapters has the same model as any."""
    return _table(_flags(*_LORA_FLAGS))


def checkpoints(config: HiCacheStorageConfig) -> Checkpoints:
    models = [(_flag("model_path"), _flag("revision"))]
    if _draft() and (path := _flag("speculative_draft_model_path")):
        models.append((path, _flag("speculative_draft_model_revision")))
    return Checkpoints(
        models,
        loaders=[_flag("load_format"), _flag("speculative_draft_load_format") or "auto"],
        are_repacked=bool(config.is_rank_replicated or process_model_config().quantization),
    )


def _cache(config: HiCacheStorageConfig, pool: HostKVCache) -> dict[str, object]:
    return {
        "layout": pool.layout,
        "format": pool.storage_format_tag,
        # The pool holds every 8-bit dtype as bytes. Only the end of this name tells them apart.
        "dtype": config.model_name.rpartition("dtype_")[2],
        "tp_size": None if config.is_rank_replicated else config.tp_size,
        "pp_size": config.pp_size,
        "platform": "rocm" if is_hip() else _flag("device"),
        # There, back ends may pack a page differently under one layout.
        "backend": _flag("attention_backend") if is_hip() else None,
    }


def _draft() -> dict[str, object]:
    """A draft's layers may keep their KV in the same pages. N-gram drafting has none."""
    return {} if _flag("speculative_algorithm") in (None, "NGRAM") else _flags(*_DRAFT_FLAGS)


def _flag(name: str) -> Any:
    return get_context().config_leaf(name)


def _flags(*names: str) -> dict[str, object]:
    return {name: _flag(name) for name in names}


def _table(values: dict[str, object]) -> str:
    return table({name: plain(value) for name, value in values.items()})
