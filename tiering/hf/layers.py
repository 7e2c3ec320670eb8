"""A model's cache as bytes, by the kinds of its layers.

A block holds `block_tokens` tokens of every attention layer: the first layer's keys, then its
values, then the next layer's, each as (heads, tokens, head size) in the model's own dtype.

A state is every other tensor of the cache, such as recurrent and convolution states: layer by layer
and by name within a layer, each in its own dtype, with zeros to fill its last block.
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache, PreTrainedModel, cache_utils
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from tiering.hf import UnsupportedCache

_BATCH_BYTES = 64 << 20  # Few copies from the device, and little extra memory.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# With no attention layer, a prompt's blocks are empty and only mark how far it was saved. At this
# share of a state they waste little, and a state still has few keys.
_BLOCKS_PER_STATE = 256


class WindowLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Shows the model a window or a chunk, but keeps every token so that all can be saved."""

    is_sliding = True
    sliding_window: int

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        _, start = self.get_mask_sizes(key_states.shape[-2])
        keys, values = super().update(key_states, value_states, *args, **kwargs)
        return keys[:, :, start:], values[:, :, start:]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        held = self.get_seq_length()
        start = max(held - self.sliding_window + 1, 0)
        return held - start + query_length, start


class _StateAndWindowLayer(LinearAttentionAndFullAttentionLayer, WindowLayer):  # type: ignore[misc, no-untyped-call]
    pass


# Subclasses drop tokens or keep state of their own, so only these exact types will do. Older
# releases of transformers lack those that are given by name.
_KEEPING: dict[Any, Any] = {
    DynamicSlidingWindowLayer: WindowLayer,
    getattr(cache_utils, "LinearAttentionAndSlidingWindowAttentionLayer", None): (
        _StateAndWindowLayer
    ),
}
_KNOWN = {
    *(DynamicLayer, LinearAttentionLayer, LinearAttentionAndFullAttentionLayer),
    *(getattr(cache_utils, "DummyLayer", None), *_KEEPING, *_KEEPING.values()),
}


class Shape:
    """Configs spell a cache's shape in many ways, so this looks at the cache of one token."""

    def __init__(
        self, model: PreTrainedModel, block_tokens: int, sample: Callable[[Any], Any]
    ) -> None:
        own = sample(None)
        if own is None:
            raise UnsupportedCache("this model returns no cache")
        _check_kinds(own)
        self.is_plain = all(type(layer) is DynamicLayer and _has_kv(layer) for layer in own.layers)
        self._empty = DynamicCache() if self.is_plain else _keeping_every_token(model.config)
        self._template: DynamicCache = own if self.is_plain else sample(self.empty())
        self._kv = kv_tensors(self._template)
        state = [tensor for _, tensor in state_tensors(self._template)]
        self.description = _describe(self._template)
        if not (self._kv or state):
            raise UnsupportedCache("the model leaves its cache empty")
        if self._kv and {t.dtype for t in self._kv} not in [{dtype} for dtype in _DTYPES]:
            raise UnsupportedCache(
                f"KV must be all float32, float16 or bfloat16, not {self.description}"
            )
        if any(tensor.shape[2] != 1 for tensor in self._kv):
            raise UnsupportedCache("the model's cache does not hold one entry for each token")
        try:
            self._template.get_seq_length()
        except ValueError:
            raise UnsupportedCache(
                "a model with no attention layer needs a newer transformers"
            ) from None
        self.dtype = self._kv[0].dtype if self._kv else model.dtype
        self.attention_layers = len(self._kv) // 2
        self.block_tokens = block_tokens
        state_bytes = sum(tensor.nbytes for tensor in state)
        kv_bytes = block_tokens * sum(tensor.nbytes for tensor in self._kv)
        self.block_bytes = kv_bytes or math.ceil(state_bytes / _BLOCKS_PER_STATE)
        self.state_blocks = math.ceil(state_bytes / self.block_bytes)

    def empty(self) -> DynamicCache:
        return copy.deepcopy(self._empty)

    def clear(self, cache: DynamicCache) -> None:
        vars(cache).update(vars(self.empty()))

    def check(self, cache: Any, is_batch_allowed: bool = False) -> int:
        """How many tokens a cache holds, if it is this model's and can be saved."""
        _check_kinds(cache)
        kv = kv_tensors(cache)
        tensors = [*kv, *(tensor for _, tensor in state_tensors(cache) if tensor.ndim)]
        if not tensors:
            raise UnsupportedCache("the cache is empty; run the model first")
        if len(tensors[0]) != 1 and not is_batch_allowed:
            raise UnsupportedCache(
                f"only one prompt is supported, not a batch of {len(tensors[0])}"
            )
        if (found := _describe(cache)) != self.description:
            raise UnsupportedCache(
                f"this cache holds {found}, but the model's KV is {self.description}"
            )
        for index, layer in enumerate(cache.layers):
            if _has_kv(layer) and layer.keys.shape[2] < layer.get_seq_length():
                raise UnsupportedCache(
                    f"layer {index} has dropped the tokens before its window; "
                    "give the model a cache from restore or prefill, which keeps them"
                )
        return min((tensor.shape[2] for tensor in kv), default=int(cache.get_seq_length()))

    def blocks(self, cache: DynamicCache, start: int, stop: int) -> Iterator[NDArray[np.uint8]]:
        """Of the cache's first prompt."""
        size, tensors = self.block_tokens, kv_tensors(cache)
        if not tensors:
            yield from [np.zeros(self.block_bytes, np.uint8)] * (stop - start)
            return
        step = max(1, _BATCH_BYTES // self.block_bytes)
        for first in range(start, stop, step):
            count = min(step, stop - first)
            columns = []
            for tensor in tensors:
                part = tensor.detach()[0, :, first * size : (first + count) * size]
                by_block = torch.unflatten(part, 1, (count, size)).transpose(0, 1)
                columns.append(by_block.reshape(count, -1).cpu())
            yield from torch.cat(columns, dim=1).view(torch.uint8).numpy()

    def state(self, cache: DynamicCache) -> NDArray[np.uint8]:
        """A copy of the state of a cache with one prompt, with a row for each block."""
        rows, start = np.zeros((self.state_blocks, self.block_bytes), np.uint8), 0
        for _, tensor in state_tensors(cache):
            data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            rows.reshape(-1)[start : start + len(data)] = data
            start += len(data)
        return rows

    def build(self, memory: NDArray[np.uint8], slots: list[int], tokens: int) -> DynamicCache:
        """A cache from the rows of a prompt's blocks, followed by those of its state."""
        cache, size, start = copy.deepcopy(self._template), self.block_tokens, 0
        kv_slots, state_slots = np.split(np.asarray(slots), [len(slots) - self.state_blocks])
        for layer in filter(_has_kv, cache.layers):
            for name in ("keys", "values"):
                sample = getattr(layer, name)
                _, heads, _, head_size = sample.shape
                stop = start + size * sample.nbytes
                part = torch.from_numpy(memory[kv_slots, start:stop]).to(sample.device)
                by_head = part.view(sample.dtype).view(-1, heads, size, head_size).transpose(0, 1)
                whole = by_head.reshape(1, heads, -1, head_size)
                setattr(layer, name, whole[:, :, :tokens].contiguous())
                start = stop
        data, start = memory[state_slots].reshape(-1), 0
        for _, tensor in state_tensors(cache):
            aligned = torch.from_numpy(data[start : start + tensor.nbytes].copy())
            tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))
            start += tensor.nbytes
        return cache


def kv_tensors(cache: Any) -> list[torch.Tensor]:
    """Each attention layer's keys and then its values, as (prompts, heads, tokens, head size)."""
    return [t for layer in filter(_has_kv, cache.layers) for t in (layer.keys, layer.values)]


def state_tensors(cache: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for layer in cache.layers:
        if isinstance(layer, LinearAttentionLayer):
            for name, held in sorted(vars(layer).items()):
                for tensor in held.values() if isinstance(held, dict) else [held]:
                    is_state = name not in ("keys", "values") and not name.startswith("_")
                    if is_state and isinstance(tensor, torch.Tensor):
                        yield name, tensor


def _has_kv(layer: Any) -> bool:
    """A layer that shares another's KV, or has no attention, stays empty."""
    keys = getattr(layer, "keys", None)
    return keys is not None and keys.ndim == 4


def _check_kinds(cache: Any) -> None:
    if type(cache) is not DynamicCache:
        raise UnsupportedCache(f"only a DynamicCache is supported, not a {type(cache).__name__}")
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _KNOWN:
            raise UnsupportedCache(
                f"layer {index} is a {type(layer).__name__}, which is not supported"
            )


def _keeping_every_token(config: Any) -> DynamicCache:
    cache: Any = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if keeping := _KEEPING.get(type(layer)):
            is_hybrid = isinstance(layer, LinearAttentionLayer)
            cache.layers[index] = keeping(layer.number_of_states) if is_hybrid else keeping()
            cache.layers[index].sliding_window = layer.sliding_window
    return cache  # type: ignore[no-any-return]


def _describe(cache: Any) -> str:
    kv = kv_tensors(cache)
    kinds = [f"{t.shape[1]} heads of {t.shape[3]} in {t.dtype}" for t in kv]
    kinds += [f"{name} of {tuple(t.shape[1:])} in {t.dtype}" for name, t in state_tensors(cache)]
    return f"{len(kv) // 2} layers of {', '.join(dict.fromkeys(kinds))}"
