"""What shapes an engine's KV, beyond the little that vLLM's fingerprint covers, as layout fields.

Batch limits, the pool's size, paths and the parallel layout are left out on purpose: the first
three do not change KV, and the fingerprint holds the last wherever vLLM says that it matters.
"""

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from p2p.interface import HASH_LABEL, table
from tiering.identity.config import contents, entries, files_beside, pick, plain
from tiering.identity.weights import Checkpoints

_STATE_SETTINGS = ("kv_cache_dtype_skip_layers", "mamba_cache_dtype", "mamba_ssm_cache_dtype")
_LORA_SETTINGS = (
    *("lora_dtype", "target_modules", "enable_embedding_modules", "enable_tower_connector_lora"),
    "enable_moe_shared_loras",
)
_MULTIMODAL_SETTINGS = (
    *("media_io_kwargs", "video_pruning_rate", "video_pruning_method", "mm_encoder_attn_dtype"),
)


def describe_engine(config: VllmConfig) -> dict[str, str]:
    model = config.model_config
    fields = {
        "config.*": table(dict(entries(model.hf_config.to_dict()))),
        "compute.*": table(_compute(model)),
        "cache.*": table(_cache(config)),
        "draft.*": table(_draft(config)),
        "hash_lookahead_tokens": str(config.num_hash_lookahead_tokens),  # For `kvpeer lookup`.
        HASH_LABEL: config.cache_config.prefix_caching_hash_algo,
    }
    # Keys name their images. So a peer without this, which states nothing and matches anything,
    # never asks for a block that it shapes.
    if (media := model.multimodal_config) and not media.language_model_only:
        processor = {**(media.mm_processor_kwargs or {}), "device": None}
        fields["multimodal.*"] = table(
            pick(media, *_MULTIMODAL_SETTINGS)
            | dict(entries(processor, "mm_processor_kwargs."))
            | {"fp8_scales": contents(media.mm_encoder_fp8_scale_path)}
            | {"processors": files_beside(model.model, model.revision, "*processor_config.json")}
        )
    return fields


def adapter_settings(config: VllmConfig) -> str:
    """These go into an adapter's digest, so a server with adapters has the same model as any."""
    return table(pick(config.lora_config, *_LORA_SETTINGS))


def checkpoints(config: VllmConfig) -> Checkpoints:
    transfer, model = config.kv_transfer_config.kv_connector_extra_config, config.model_config
    nested = (
        inner.get("kv_connector_extra_config", {}) for inner in transfer.get("connectors", ())
    )
    is_canonical = any(extra.get("canonical_layout") for extra in (transfer, *nested))
    return Checkpoints(
        models=[(m.model, m.revision) for m in (model, _draft_model(config)) if m],
        loaders=["model_weights" if model.model_weights else config.load_config.load_format],
        are_repacked=bool(is_canonical or model.use_mla or model.quantization),
    )


def _compute(model: ModelConfig) -> dict[str, object]:
    """The architecture shows which `model_impl` was chosen. KV scales come from the checkpoint."""
    has_code = model.trust_remote_code and getattr(model.hf_config, "auto_map", None)
    code_revision = model.code_revision or model.revision
    names = ("dtype", "architecture", "model_class_overrides")
    return pick(model, *names, "quantization", "quantization_config") | {
        "long_rope": _uses_long_rope(model),
        "code": files_beside(model.model, code_revision, "*.py") if has_code else None,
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
    picked = pick(cache, *_STATE_SETTINGS, "use_replayssm", "use_kda_recoverssm")
    picked |= pick(attention, "indexer_kv_dtype", "use_non_causal")
    picked["platform"] = current_platform.device_name
    picked["conv_state_layout"] = envs.VLLM_SSM_CONV_STATE_LAYOUT
    if cache.use_replayssm:
        picked |= pick(cache, "replayssm_buffer_len")
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        picked |= pick(parallel, "cp_kv_cache_interleave_size")
    if str(cache.cache_dtype).startswith("fp8"):
        picked["fp8_dtype"] = plain(current_platform.fp8_dtype())
    if current_platform.is_rocm():  # Its back ends may pack a page differently under one layout.
        picked |= pick(attention, "backend", "backend_per_kind")
        picked |= pick(envs, "VLLM_ROCM_USE_AITER", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT")
    return picked


def _draft(config: VllmConfig) -> dict[str, object]:
    if (draft := _draft_model(config)) is None:
        return {}
    # vLLM stretches a draft's positions to `max_model_len`.
    hf_config = {**draft.hf_config.to_dict(), "max_position_embeddings": None}
    return {
        **pick(config.speculative_config, "method", "kv_cache_dtype"),
        **_compute(draft),
        **dict(entries(hf_config, "config.")),
    }


def _draft_model(config: VllmConfig) -> ModelConfig | None:
    """A draft model's layers keep their KV in the same blocks. N-gram drafting has none."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return None if draft is config.model_config else draft
