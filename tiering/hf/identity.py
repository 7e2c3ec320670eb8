"""What names a model: two share keys only if all of this is equal."""

import json
from collections.abc import Container
from pathlib import Path

import torch
import xxhash
from transformers import PreTrainedModel

# Any other entry of a config might change the KV, so it counts towards the identity.
_IRRELEVANT_CONFIG = {
    *("_name_or_path", "_commit_hash", "architectures", "transformers_version", "dtype"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    *("bos_token_id", "eos_token_id", "id2label", "label2id"),
}


def name_of(model: PreTrainedModel) -> str:
    return short_name(model.name_or_path) if model.name_or_path else model.config.model_type


def short_name(name_or_path: str) -> str:
    """A local model goes by its folder's name, since its path differs from node to node."""
    return Path(name_or_path).resolve().name if Path(name_or_path).is_dir() else name_or_path


def relevant_config(value: object, also_not: Container[str] = ()) -> object:
    if not isinstance(value, dict):
        return value
    return {
        str(name): relevant_config(entry, also_not)
        for name, entry in value.items()
        if entry is not None and name not in _IRRELEVANT_CONFIG and name not in also_not
    }


def config_digest(model: PreTrainedModel) -> str:
    # `model.half()` rounds the RoPE tables too, which loading in float16 does not.
    tables = {str(buffer.dtype) for buffer in model.buffers() if buffer.is_floating_point()}
    described = [relevant_config(model.config.to_dict()), sorted(tables)]
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True, default=str).encode())


def weights_digest(model: PreTrainedModel) -> str:
    """A name does not tell two checkpoints apart, and transformers keeps no commit hash."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(model.state_dict().items()):
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            raise ValueError(f"cannot read the weights of {name}; name them with revision=")
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
