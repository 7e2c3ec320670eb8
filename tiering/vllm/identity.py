"""What shapes an engine's KV, beyond the little that vLLM's fingerprint covers, as layout fields.

Batch limits, the pool's size, paths and the parallel layout are left out on purpose: the first
three do not change KV, and the fingerprint holds the last wherever vLLM says that it matters.
Names and values go on the wire, so state anything new in a new field, which older nodes ignore.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from p2p.interface import abridged, digest, logger, table
from tiering.checkpoint import identify_checkpoint

# These loaders read the same tensors from the same files, at different speeds.
_PLAIN_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")

# Entries of a model's config that inference never reads, or that vLLM replaces with its own.
_INERT_ENTRIES = {
    *("transformers_version", "name_or_path", "dtype", "torch_dtype", "use_cache", "return_dict"),
    *("initializer_range", "id2label", "label2id", "problem_type", "chunk_size_feed_forward"),
    *("output_attentions", "output_hidden_states"),
}
_STATE_SETTINGS = ("kv_cache_dtype_skip_layers", "mamba_cache_dtype", "mamba_ssm_cache_dtype")
_LORA_SETTINGS = (
    *("lora_dtype", "target_modules", "enable_embedding_modules", "enable_tower_connector_lora"),
    "enable_moe_shared_loras",
)
_MULTIMODAL_SETTINGS = (
    *("media_io_kwargs", "video_pruning_rate", "video_pruning_method", "mm_encoder_attn_dtype"),
)


def describe_engine(config: VllmConfig, revision: str | None = None) -> dict[str, str]:
    """`revision` names the weights, in place of the checkpoint's own identity."""
    model = config.model_config
    fields = {
        "checkpoint": abridged(revision) if revision else _checkpoint(config, model),
        "config.*": table(dict(_entries(model.hf_config.to_dict()))),
        "compute.*": table(_compute(model)),
        "cache.*": table(_cache(config)),
        "draft.*": table(_draft(config, is_named=revision is not None)),
        "hash_lookahead_tokens": str(config.num_hash_lookahead_tokens),  # For `kvpeer lookup`.
    }
    # Keys name their adapter and their images. So a node without these, which states nothing and
    # matches anything, never asks for a block that they shape.
    if config.lora_config:
        fields["lora.*"] = table(_pick(config.lora_config, *_LORA_SETTINGS))
    if (media := model.multimodal_config) and not media.language_model_only:
        processor = {**(media.mm_processor_kwargs or {}), "device": None}
        fields["multimodal.*"] = table(
            _pick(media, *_MULTIMODAL_SETTINGS)
            | dict(_entries(processor, "mm_processor_kwargs."))
            | {"has_static_fp8_scales": media.mm_encoder_fp8_scale_path is not None}
        )
    return fields


def _checkpoint(config: VllmConfig, model: ModelConfig) -> str:
    load = config.load_config
    if load.load_format == "dummy":  # Each rank draws its own shard.
        return f"dummy, seed {model.seed}, {config.parallel_config.world_size} ranks"
    try:
        source = identify_checkpoint(model.model, model.revision)
    except ValueError as error:
        logger.warning(
            "cannot tell this checkpoint from others of its name (%s): set 'revision' in the "
            "tier's entry",
            error,
        )
        # A model in an object store is known by its URL, which may hold a credential.
        source = f"at {digest(model.model_weights)}" if model.model_weights else "unknown"
    if load.load_format in _PLAIN_FORMATS:
        return source
    # The options of such a loader may name other weights than the model's own.
    options = digest(table({"options": _plain(load.model_loader_extra_config)}))
    return f"{source}, loaded as {load.load_format} with options {options}"


def _compute(model: ModelConfig) -> dict[str, object]:
    """The architecture shows which `model_impl` was chosen. KV scales come from the checkpoint."""
    names = ("dtype", "architecture", "model_class_overrides", "code_revision")
    return _pick(model, *names, "quantization", "quantization_config") | {
        "long_rope": _uses_long_rope(model),
    }


def _uses_long_rope(model: ModelConfig) -> bool:
    """The one way in which `max_model_len` changes KV: it picks LongRoPE's set of factors."""
    parameters = getattr(model.hf_text_config, "rope_parameters", None) or {}
    return any(
        rope.get("rope_type") == "longrope"
        and model.max_model_len > rope.get("original_max_position_embeddings", 0)
        for rope in (parameters, *parameters.values())  # There may be a set for each kind of layer.
        if isinstance(rope, dict)
    )


def _cache(config: VllmConfig) -> dict[str, object]:
    cache, parallel, attention = (
        config.cache_config,
        config.parallel_config,
        config.attention_config,
    )
    entries = _pick(cache, *_STATE_SETTINGS, "use_replayssm", "use_kda_recoverssm")
    entries |= _pick(attention, "indexer_kv_dtype", "use_non_causal")
    entries["platform"] = current_platform.device_name
    entries["conv_state_layout"] = envs.VLLM_SSM_CONV_STATE_LAYOUT
    if cache.use_replayssm:
        entries |= _pick(cache, "replayssm_buffer_len")
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        entries |= _pick(parallel, "cp_kv_cache_interleave_size")
    if str(cache.cache_dtype).startswith("fp8"):
        entries["fp8_dtype"] = _plain(current_platform.fp8_dtype())
    if current_platform.is_rocm():  # Its back ends may pack a page differently under one layout.
        entries |= _pick(attention, "backend", "backend_per_kind")
        entries |= _pick(envs, "VLLM_ROCM_USE_AITER", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT")
    return entries


def _draft(config: VllmConfig, is_named: bool) -> dict[str, object]:
    """A draft model's layers keep their KV in the same blocks. N-gram drafting has none."""
    speculative = config.speculative_config
    draft = speculative.draft_model_config if speculative else None
    if draft is None or draft is config.model_config:
        return {}
    # vLLM stretches a draft's positions to `max_model_len`.
    hf_config = {**draft.hf_config.to_dict(), "max_position_embeddings": None}
    is_covered = is_named and draft.model == config.model_config.model
    return {
        **_pick(speculative, "method", "kv_cache_dtype"),
        **_compute(draft),
        "checkpoint": None if is_covered else _checkpoint(config, draft),
        **dict(_entries(hf_config, "config.")),
    }


def _entries(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """A config with its sub-configs flattened, so that a refusal can name one entry."""
    for name, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            yield from _entries(value, f"{prefix}{name}.")
        elif not name.startswith("_") and name not in _INERT_ENTRIES:
            yield prefix + name, _plain(value)


def _pick(source: object, *names: str) -> dict[str, object]:
    return {name: _plain(getattr(source, name)) for name in names}


def _plain(value: Any) -> object:
    """As JSON, and the same in every process."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _pick(value, *(field.name for field in dataclasses.fields(value)))
    if hasattr(value, "to_dict"):
        return dict(_entries(value.to_dict()))
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return str(value).partition(" at 0x")[0].removeprefix("torch.")
