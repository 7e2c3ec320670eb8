"""Save and restore a prompt's KV for a transformers model, through `past_key_values`.

A block holds `block_tokens` tokens of every layer: the first layer's keys, then its values, then
the next layer's, each as (heads, tokens, head size) in the model's own dtype.
"""

import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from tiering import Load, LoadResult, Model, Remote, Tier
from tiering.hf import Refusal
from tiering.hf.media import Media
from tiering.hf.watch import NOTE, Note, Watch
from tiering.keys import TokenIds, token_array

__all__ = ["PromptCache", "Restored", "UnsupportedCache", "cache_argument"]

_BATCH_BYTES = 64 << 20  # Few copies from the device, and little extra memory.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PART_OF_MEDIA = "a model takes all of a prompt's images or none, and not all of them were found"
# Any other entry of a config might change the KV, so it counts towards the identity.
_IRRELEVANT_CONFIG = {
    *("_name_or_path", "_commit_hash", "architectures", "transformers_version", "dtype"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    *("bos_token_id", "eos_token_id", "id2label", "label2id"),
}


class UnsupportedCache(ValueError):
    """This model's or this cache's KV cannot be stored as blocks that any prompt may share."""


@dataclass(frozen=True)
class Restored:
    past_key_values: DynamicCache  # Empty after a miss, and ready for the model either way.
    tokens: int  # How many of the prompt's leading tokens it covers.
    result: LoadResult


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise UnsupportedCache(*refusal.args) from None


class PromptCache:
    """A `Tier` for one transformers model. `settings` are those of `Tier`.

    The model's identity includes a digest of all its weights, unless `revision` names them.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        capacity: int | str = "1GiB",
        *,
        block_tokens: int = 16,
        name: str | None = None,
        revision: str | None = None,
        **settings: Any,
    ) -> None:
        if type(block_tokens) is not int or block_tokens < 1:
            raise ValueError(f"block_tokens must be a positive int, not {block_tokens!r}")
        _check_model(model)
        self._model, self._media = model, Media(model)
        # Configs spell the KV's shape in many ways, so look at the KV of one token instead.
        self._sample = _tensors(self._forward(np.zeros(1, np.int64), None))
        if {tensor.dtype for tensor in self._sample} not in [{dtype} for dtype in _DTYPES]:
            raise UnsupportedCache(
                f"KV must be all float32, float16 or bfloat16, not {_describe(self._sample)}"
            )
        self.identity = Model(
            name or _name_of(model),
            block_bytes=block_tokens * sum(tensor.nbytes for tensor in self._sample),
            block_tokens=block_tokens,
            fields={
                "engine": "transformers",
                "dtype": str(self._sample[0].dtype).removeprefix("torch."),
                "layers": str(len(self._sample) // 2),
                "config": _config_digest(model),
                "weights": revision or _weights_digest(model),
            },
        )
        self.tier = Tier(self.identity, capacity, **settings)
        self._watch = Watch(model, self.tier, block_tokens, self._media, _refusing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._watch.close()
        self.tier.close()

    def save(self, token_ids: TokenIds, past_key_values: object, *, salt: str | bytes = "") -> int:
        """Store the full blocks that both arguments cover. Returns how many tokens are stored."""
        tokens = self._tokens(token_ids)
        tensors = _tensors(past_key_values)
        if _describe(tensors) != _describe(self._sample):
            raise UnsupportedCache(
                f"this cache holds {_describe(tensors)}, "
                f"but the model's KV is {_describe(self._sample)}"
            )
        length = min(tensor.shape[2] for tensor in tensors)
        keys = self._keys(tokens[:length], salt)
        with self.tier.get(keys) as held:
            start = len(held)
            stored = self.tier.put(keys, self._to_blocks(tensors, start, len(keys)), start)
        return (start + stored) * self.identity.block_tokens

    def restore(
        self,
        token_ids: TokenIds,
        peer: str | Sequence[str] | None = None,
        *,
        salt: str | bytes = "",
        timeout_s: float | None = None,
    ) -> Restored:
        """Wait for as much of the prompt's KV as this node and its peers can supply."""
        tokens = self._tokens(token_ids)
        keys = self._keys(tokens, salt)
        with self.tier.load(keys, peer=peer, timeout_s=timeout_s) as load:
            return self._receive(load, keys, tokens)

    def prefill(
        self, token_ids: TokenIds, past_key_values: DynamicCache | None = None
    ) -> DynamicCache:
        """Compute the KV that `past_key_values` lacks, and tell the tier how fast that was."""
        prompt = self._tokens(token_ids)
        cache = DynamicCache() if past_key_values is None else past_key_values
        held, span = int(cache.get_seq_length()), self._media.span(prompt)
        if span.stop > held:
            raise UnsupportedCache("prefill takes no images or audio; run the model on this prompt")
        if not span:
            self._media.forget_offset()
        old: Note | None = vars(cache).get(NOTE)
        if span and old and old.is_unused and old.offset_was_forgotten:
            with _refusing():
                self._media.check_offset(prompt, {})
        vars(cache).pop(NOTE, None)  # The hooks are for the user's calls.
        if len(prompt) > held:
            finish_timing = self._watch.start_timing(len(prompt) - held)
            cache = self._forward(prompt[held:], cache)
            finish_timing()
        setattr(cache, NOTE, Note(prompt, offset_was_forgotten=not span))
        return cache

    def offer(
        self, token_ids: TokenIds, past_key_values: object, *, salt: str | bytes = ""
    ) -> Remote:
        """Save a prompt's KV, and hold it for the consumer that is given the result."""
        stored = self.save(token_ids, past_key_values, salt=salt)
        offer = self.tier.offer()
        offer.add(self.identity.keys(token_array(token_ids)[:stored], salt))
        offer.seal()
        return offer.remote

    def claim(self, token_ids: TokenIds, remote: Remote, *, salt: str | bytes = "") -> Restored:
        """Like `restore`, from a producer's offer."""
        tokens = self._tokens(token_ids)
        keys = self._keys(tokens, salt)
        with self.tier.claim(remote, keys) as load:
            return self._receive(load, keys, tokens)

    def _tokens(self, token_ids: TokenIds) -> NDArray[np.int64]:
        _ = self.tier.address  # Raises in a forked child, before any slow work.
        return token_array(token_ids)

    def _keys(self, tokens: NDArray[np.int64], salt: str | bytes) -> list[bytes]:
        return self.identity.keys(self._media.named_by_keys(tokens, salt), salt)

    def _forward(self, tokens: NDArray[np.int64], cache: DynamicCache | None) -> Any:
        input_ids = torch.tensor(tokens, device=self._model.device)[None]
        with torch.no_grad():  # The base model leaves out the logits, which are large.
            base = self._model.base_model
            output = base(
                input_ids, use_cache=True, return_dict=True, **cache_argument(base, cache)
            )
        return next((value for value in output.values() if isinstance(value, Cache)), None)

    def _to_blocks(
        self, tensors: list[torch.Tensor], start: int, stop: int
    ) -> Iterator[NDArray[np.uint8]]:
        size = self.identity.block_tokens
        step = max(1, _BATCH_BYTES // self.identity.block_bytes)
        for first in range(start, stop, step):
            count = min(step, stop - first)
            columns = []
            for tensor in tensors:
                part = tensor.detach()[0, :, first * size : (first + count) * size]
                by_block = torch.unflatten(part, 1, (count, size)).transpose(0, 1)
                columns.append(by_block.reshape(count, -1).cpu())
            yield from torch.cat(columns, dim=1).view(torch.uint8).numpy()

    def _receive(self, load: Load, keys: list[bytes], prompt: NDArray[np.int64]) -> Restored:
        result = load.result()
        size = self.identity.block_tokens
        cache = DynamicCache()
        setattr(cache, NOTE, Note(prompt))
        with self.tier.get(keys[: result.usable]) as blocks:
            # The model needs at least one token to compute, for the next token's logits.
            tokens = min(len(blocks) * size, max(len(prompt) - 1, 0))
            if 0 < tokens < self._media.span(prompt).stop:
                tokens, result = 0, replace(result, detail=_PART_OF_MEDIA)
            if not tokens:
                return Restored(cache, 0, result)
            self._media.forget_offset()
            slots, start, pair = np.asarray(blocks.slots), 0, []
            for index, sample in enumerate(self._sample):
                _, heads, _, head_size = sample.shape
                stop = start + size * sample.nbytes
                part = torch.from_numpy(self.tier.memory[slots, start:stop]).to(sample.device)
                by_head = part.view(sample.dtype).view(-1, heads, size, head_size).transpose(0, 1)
                pair.append(by_head.reshape(1, heads, -1, head_size)[:, :, :tokens])
                if len(pair) == 2:
                    cache.update(pair[0], pair[1], index // 2)
                    pair.clear()
                start = stop
        return Restored(cache, tokens, result)


def cache_argument(model: torch.nn.Module, cache: Cache | None) -> dict[str, Any]:
    """Newer transformers releases call `past_key_values` `cache`, and warn of the old name."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache}


def _check_model(model: PreTrainedModel) -> None:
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


def _tensors(cache: object) -> list[torch.Tensor]:
    """Each layer's keys and then its values, as (1, heads, tokens, head size)."""
    # Subclasses drop tokens or keep state of their own, so only the exact types will do.
    if type(cache) is not DynamicCache:
        raise UnsupportedCache(f"only a DynamicCache is supported, not a {type(cache).__name__}")
    tensors = []
    for index, layer in enumerate(cache.layers):
        if type(layer) is not DynamicLayer:
            raise UnsupportedCache(
                f"only full attention is supported, but layer {index} is a {type(layer).__name__}"
            )
        for tensor in (layer.keys, layer.values):
            if tensor is None or tensor.ndim != 4:
                raise UnsupportedCache(f"layer {index} of the cache is empty; run the model first")
            if len(tensor) != 1:
                raise UnsupportedCache(
                    f"only one prompt is supported, not a batch of {len(tensor)}"
                )
            tensors.append(tensor)
    if not tensors:
        raise UnsupportedCache("the cache is empty; run the model first")
    return tensors


def _describe(tensors: list[torch.Tensor]) -> str:
    kinds = (f"{t.shape[1]} heads of {t.shape[3]} in {t.dtype}" for t in tensors)
    return f"{len(tensors) // 2} layers of {', '.join(dict.fromkeys(kinds))}"


def _name_of(model: PreTrainedModel) -> str:
    """A local model goes by its folder's name, since its path differs from node to node."""
    name = model.name_or_path or model.config.model_type
    return Path(name).resolve().name if model.name_or_path and Path(name).is_dir() else name


def _config_digest(model: PreTrainedModel) -> str:
    def relevant(value: object) -> object:
        if not isinstance(value, dict):
            return value
        kept = (name for name in value if name not in _IRRELEVANT_CONFIG)
        return {str(name): relevant(value[name]) for name in kept if value[name] is not None}

    # `model.half()` rounds the RoPE tables too, which loading in float16 does not.
    tables = {str(buffer.dtype) for buffer in model.buffers() if buffer.is_floating_point()}
    described = [relevant(model.config.to_dict()), sorted(tables)]
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True, default=str).encode())


def _weights_digest(model: PreTrainedModel) -> str:
    """A name does not tell two checkpoints apart, and transformers keeps no commit hash."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(model.state_dict().items()):
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            raise ValueError(f"cannot read the weights of {name}; name them with revision=")
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
