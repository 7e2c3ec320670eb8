"""Models whose cache cannot be shared, whatever its layers are."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache, PreTrainedModel

from tiering.hf import UnsupportedCache
from tiering.hf.layers import Shape, state_tensors

Forward = Callable[[NDArray[np.int64], DynamicCache | None], Any]


def check_config(model: PreTrainedModel) -> None:
    if model.config.is_encoder_decoder:
        raise UnsupportedCache("an encoder-decoder model's KV depends on its encoder's input")
    if model.training:
        raise UnsupportedCache("dropout makes the KV random in training mode; call model.eval()")
    config = model.config.get_text_config(decoder=True)
    if (
        getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or getattr(config, "is_causal", True) is False
        or getattr(config, "prefix_lm", False)
    ):
        raise UnsupportedCache("with bidirectional attention, a prefix's KV depends on the rest")
    for module in model.modules():
        rope_type = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_type or "longrope" in rope_type:
            raise UnsupportedCache(
                f"with {rope_type} RoPE, a prefix's KV depends on the length of the whole prompt"
            )


def check_continues(model: PreTrainedModel, shape: Shape, forward: Forward) -> None:
    """Run a few tokens, to see that the cache is all that the model remembers a prompt by."""
    if any(shape.empty().is_sliding) and not _masks_its_window(model):
        raise UnsupportedCache(
            "this model leaves its window to the cache, so its KV depends on how a prompt is split"
        )
    remembered = []
    for tokens in (np.arange(1, 4), np.arange(4, 7)):
        forward(tokens, cache := shape.empty())
        remembered.append(_loose_tensors(model))
    for name, tensor in remembered[1].items():
        if name in remembered[0] and not torch.equal(tensor, remembered[0][name]):
            raise UnsupportedCache(
                f"this model keeps a prompt's state in {name}, outside its cache"
            )
    shape.check(cache)

    def continue_from(cache: DynamicCache) -> torch.Tensor:
        output: torch.Tensor = forward(np.arange(1, 4), cache)[0]
        return output

    # Some models read their state only when they decode a single token.
    expected = continue_from(copy.deepcopy(cache))
    for kind in {name for name, tensor in state_tensors(cache) if tensor.is_floating_point()}:
        spoiled = copy.deepcopy(cache)
        for name, tensor in state_tensors(spoiled):
            if name == kind:
                tensor.add_(100)  # Too much for any dtype to round away.
        if torch.equal(continue_from(spoiled), expected):
            raise UnsupportedCache(
                f"this model ignores its {kind} when given several tokens at once"
            )


def _masks_its_window(model: PreTrainedModel) -> bool:
    """A window is too long to try, so see whether the model's code has a way to mask one."""
    makers = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
    sources = {inspect.getmodule(base) for m in model.modules() for base in type(m).__mro__}
    return any(hasattr(source, maker) for source in sources for maker in makers)


def _loose_tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}": value.clone()
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and not value.is_meta
    }


def check_adapters(model: PreTrainedModel) -> None:
    for name, config in getattr(model, "peft_config", {}).items():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedCache(
                f"the adapter {name!r} adds to the prompt or depends on its later tokens, so a "
                "block's KV does not follow from the tokens up to it"
            )
