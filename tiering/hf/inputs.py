"""What tokenizers return, and which calls of `generate` have a cache that keys can name."""

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import GenerationConfig, GenerationMixin

from tiering.hf import UnsupportedCache
from tiering.hf.media import Media
from tiering.keys import TokenIds, token_array

Prompt = TokenIds | Mapping[str, Any]

_NOT_FOR_THE_MODEL = {
    *vars(GenerationConfig()),  # type: ignore[no-untyped-call]
    *inspect.signature(GenerationMixin.generate).parameters,
    *("input_ids", "attention_mask", "tokenizer", "assistant_tokenizer", "logits_to_keep"),
}
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# These rewrite the prompt, want an output for each of its tokens, or bring a cache of their own.
_NEED_THE_WHOLE_PROMPT = (
    *("token_healing", "output_attentions", "output_hidden_states", "custom_generate"),
    *("inputs_embeds", "position_ids", *CACHE_NAMES),
)


def tokens_of(prompt: Prompt) -> NDArray[np.int64]:
    """From ids, or from what a tokenizer, a chat template or `generate` returns."""
    if not isinstance(prompt, Mapping):
        return token_array(prompt)
    ids = prompt.get("input_ids", prompt.get("sequences"))
    if ids is None:
        raise ValueError(f"expected token ids under 'input_ids', but there are only {[*prompt]}")
    tokens = token_array(ids)
    if (mask := prompt.get("attention_mask")) is not None and not torch.as_tensor(mask).all():
        raise UnsupportedCache("this prompt is padded, and keys cover only its tokens")
    return tokens


def hides_nothing(mask: Any) -> bool:
    return mask is None or bool(torch.is_tensor(mask) and mask.ndim == 2 and mask.all())


def as_arguments(prompt: Prompt | None, options: dict[str, Any], device: Any) -> dict[str, Any]:
    """The arguments of `generate`, whether or not the tokenizer was asked for tensors."""
    given = prompt if isinstance(prompt, Mapping) else {"input_ids": prompt}
    arguments = {name: value for name, value in given.items() if value is not None} | options
    if "inputs" in arguments:
        arguments["input_ids"] = arguments.pop("inputs")
    for name in ("input_ids", "attention_mask", *TOKEN_TYPES):
        if isinstance(value := arguments.get(name), str):
            raise ValueError(f"{name} must be tokens, not text; give the text to a tokenizer")
        if value is not None:
            tensor = torch.as_tensor(value, device=device)
            arguments[name] = tensor[None] if tensor.ndim == 1 else tensor
    return arguments


def salt_for(
    model: Any, media: Media, arguments: dict[str, Any], salt: str | bytes
) -> str | bytes | None:
    """A salt that covers the call's images too, or None if the call must do without the cache."""

    def setting(name: str) -> Any:
        configs = (arguments.get("generation_config"), model.generation_config)
        values = (getattr(config, name, None) for config in configs)
        return arguments.get(name, next((value for value in values if value is not None), None))

    ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    if (
        ids is None
        or len(ids) != 1
        or setting("use_cache") is False
        # Gemma's checkpoints ask for a hybrid cache, which `generate` ignores.
        or setting("cache_implementation") not in (None, "hybrid")
        or arguments.get("cache_implementation")
        or any(setting(n) is not None and setting(n) is not False for n in _NEED_THE_WHOLE_PROMPT)
    ):
        return None
    pad, ends = setting("pad_token_id"), np.ravel(setting("eos_token_id"))
    if mask is None and pad is not None and pad not in ends:
        mask = ids != pad  # As `generate` infers it.
    if mask is not None and not mask.all():
        return None
    others = {n: v for n, v in arguments.items() if n not in _NOT_FOR_THE_MODEL and v is not None}
    has_types = [others.pop(name).any() for name in TOKEN_TYPES if name in others]
    if not media.span(token_array(ids)):
        return None if others or any(has_types) else salt
    digest = hashlib.sha256(repr(salt).encode())
    for name, value in sorted(others.items()):
        try:
            tensor = torch.as_tensor(value).detach().cpu().contiguous()
        except (TypeError, ValueError, RuntimeError):
            return None
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
