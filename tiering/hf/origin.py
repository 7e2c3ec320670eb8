"""What computed a cache. Keys name only tokens and weights, so anything else must not be stored.

A cache does not say, so hooks on the model note each call on the cache that it fills.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Cache, PreTrainedModel

from tiering.hf import UnsupportedCache
from tiering.hf.hooks import Hook
from tiering.hf.inputs import CACHE_NAMES, TOKEN_TYPES, hides_nothing
from tiering.hf.media import Media
from tiering.hf.weights import ModelWeights

_ORIGIN = "_kvpeer_origin"
_OTHER = -1  # In place of a token: this KV is from something that keys do not name.
_NONE = np.empty(0, np.int64)
_HARMLESS = ("input_ids", "attention_mask", "position_ids", "cache_position", "labels")


@dataclass(frozen=True)
class _Origin:
    weights: str
    tokens: NDArray[np.int64]  # For as far as they are known, and the same in every row.


def note_origin(cache: Cache, weights: str, tokens: NDArray[np.int64]) -> None:
    setattr(cache, _ORIGIN, _Origin(weights, tokens))


def is_known(cache: Cache, weights: str, tokens: NDArray[np.int64]) -> bool:
    """False if the model was not seen to compute these. Raises if it computed something else."""
    origin: _Origin | None = vars(cache).get(_ORIGIN)
    if origin is None or not len(tokens):
        return not len(tokens)
    if origin.weights != weights:
        raise UnsupportedCache(
            "this cache was computed with other weights, or with another adapter"
        )
    seen = origin.tokens[: len(tokens)]
    if _OTHER in seen:
        raise UnsupportedCache(
            "this cache was computed with padding, embeddings, positions, dropout or weights that "
            "its tokens do not name"
        )
    if not np.array_equal(seen, tokens[: len(seen)]):
        raise UnsupportedCache("this cache was computed from other tokens")
    return len(seen) == len(tokens)


class OriginHooks:
    def __init__(self, model: torch.nn.Module, weights: ModelWeights, media: Media) -> None:
        self._weights, self._media = weights, media
        outer = next(m for m in model.modules() if isinstance(m, PreTrainedModel))
        # A call can enter at either. The outer one sees more, and has the last word.
        self._handles = [
            module.register_forward_hook(Hook(self._after), with_kwargs=True)
            for module in {outer.base_model, outer}
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _after(self, module: Any, positional: Any, named: dict[str, Any], output: Any) -> None:
        if positional:
            names = inspect.signature(module.forward).parameters
            named = dict(zip(names, positional, strict=False)) | named
        returned = output.values() if isinstance(output, dict) else output
        given = map(named.get, CACHE_NAMES)
        cache = next((value for value in (*given, *returned) if isinstance(value, Cache)), None)
        ids = named.get("input_ids")
        entered = named.get("inputs_embeds") if ids is None else ids
        if cache is None or entered is None:
            return
        count = entered.shape[1]
        try:
            held = int(cache.get_seq_length()) - count
        except ValueError:  # It has only recurrent state, and does not count its tokens.
            return
        weights = self._weights.name(closely=held <= 0)
        origin: _Origin | None = vars(cache).get(_ORIGIN) if held else _Origin(weights, _NONE)
        if origin is None or not 0 <= held <= len(origin.tokens):
            return
        before, new = origin.tokens[:held], np.full(count, _OTHER)
        if ids is not None and weights == origin.weights and not module.training:
            rows = ids.cpu().numpy()
            if not (rows == rows[0]).all():  # Beams change places, so no row stays the first.
                new = _NONE
            elif self._is_plain(named, held, np.concatenate([before, rows[0]])):
                new = rows[0]
        note_origin(cache, origin.weights, np.concatenate([before, new]))

    def _is_plain(self, named: dict[str, Any], held: int, tokens: NDArray[np.int64]) -> bool:
        mask, positions = named.get("attention_mask"), named.get("position_ids")
        if not hides_nothing(mask):
            return False
        if self._media.span(tokens):  # Its salt names its images, which set its positions.
            return named.get("inputs_embeds") is None
        if positions is not None:
            expected = torch.arange(held, len(tokens), device=positions.device)
            if positions.shape[-1] != len(expected) or (positions != expected).any():
                return False
        others = (
            name
            for name, value in named.items()
            if torch.is_tensor(value) and name not in (*_HARMLESS, "logits_to_keep")
        )
        return all(name in TOKEN_TYPES and not named[name].any() for name in others)
