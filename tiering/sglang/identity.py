"""What shapes SGLang's KV, as a layout. SGLang's own keys cover only tokens.

Pool sizes, batch limits, paths and the served name are left out, since they do not change KV. The
rank and the weight version go in each key instead, so that one node can hold several of each.
"""

import json
import re
from pathlib import Path
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.runtime_context import get_context, process_model_config
from sglang.srt.utils import is_hip

from p2p import Layout
from p2p.interface import abridged, digest, table
from tiering.checkpoint import identify_checkpoint
from tiering.hf.identity import relevant_config, short_name

# These loaders read the same tensors from the same files, at different speeds.
_PLAIN_FORMATS = ("auto", "safetensors", "fastsafetensors", "runai_streamer")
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


def describe(
    config: HiCacheStorageConfig, pool: HostKVCache, block_bytes: int, revision: str | None
) -> Layout:
    """`revision` names the weights, in place of the checkpoint's own identity."""
    model = process_model_config()
    hf_config = relevant_config(model.hf_config.to_dict(), also_not={"context_len"})
    ropes = set(re.findall(r'"rope_type": "(.*?)"', _as_json(hf_config)))
    compute = _flags(*_COMPUTE_FLAGS) | {
        "dtype": model.dtype,
        "architectures": model.hf_config.architectures,
        "quantization": model.quantization,
        "context_length": None if ropes <= _FIXED_ROPES else model.context_len,
        "kv_scales": _contents(_flag("quantization_param_path")),
    }
    fields = {
        "engine": "sglang",
        "model": abridged(short_name(_flag("model_path"))),
        "tokens_per_key": str(pool.page_size),
        "checkpoint": abridged(revision) if revision else _checkpoint(config),
        "config.*": _table(hf_config),
        "compute.*": _table(compute),
        "cache.*": _table(_cache(config, pool)),
        "draft.*": _table(_draft(config)),
    }
    fingerprint = digest(_as_json(fields))
    # Keys name their adapter and their images, so a server without these shares with any.
    if _flag("enable_lora"):
        fields["lora.*"] = _table(_flags(*_LORA_FLAGS))
    if model.is_multimodal:
        fields["multimodal.*"] = _table(_flags(*_MULTIMODAL_FLAGS))
    return Layout(block_bytes, fingerprint, fields=fields)


def _checkpoint(config: HiCacheStorageConfig, prefix: str = "") -> str:
    """That of the model, or with SGLang's prefix for its flags, that of the draft."""
    load_format = _flag(f"{prefix}load_format") or _flag("load_format")
    if load_format == "dummy":  # Each rank draws its own shard.
        return f"dummy, seed {_flag('random_seed')}, {config.tp_size} ranks"
    revision = _flag(f"{prefix}model_revision" if prefix else "revision")
    try:
        source = identify_checkpoint(_flag(f"{prefix}model_path"), revision)
    except ValueError as error:
        raise ValueError(
            f"cannot tell this checkpoint from others of its name ({error}): "
            "name it with 'revision' in the 'kvpeer' entry"
        ) from None
    if load_format in _PLAIN_FORMATS:
        return source
    # The options of such a loader may name other weights than the model's own.
    options = digest(_as_json(_flag("model_loader_extra_config")))
    return f"{source}, loaded as {load_format} with options {options}"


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


def _draft(config: HiCacheStorageConfig) -> dict[str, object]:
    """A draft's layers may keep their KV in the same pages. N-gram drafting has none."""
    if _flag("speculative_algorithm") in (None, "NGRAM"):
        return {}
    path = _flag("speculative_draft_model_path")
    is_covered = path in (None, _flag("model_path"))
    checkpoint = None if is_covered else _checkpoint(config, "speculative_draft_")
    return _flags(*_DRAFT_FLAGS) | {"checkpoint": checkpoint}


def _contents(path: str | None) -> str | None:
    return path and digest(Path(path).read_text())


def _flag(name: str) -> Any:
    return get_context().config_leaf(name)


def _flags(*names: str) -> dict[str, object]:
    return {name: _flag(name) for name in names}


def _table(entries: object) -> str:
    return table(json.loads(_as_json(entries)))


def _as_json(value: object) -> str:
    """The same in every process, which the order of a set is not."""

    def plain(odd: object) -> object:
        return sorted(map(str, odd)) if isinstance(odd, set | frozenset) else str(odd)

    return json.dumps(value, sort_keys=True, default=plain)
