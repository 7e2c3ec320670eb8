"""Save and restore a prompt's KV for a transformers model, through `past_key_values`."""

import inspect
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Cache, DynamicCache, PreTrainedModel

from p2p.interface import MODEL_LABEL, WEIGHTS_LABEL, abridged
from tiering import LoadResult, Model, Remote, Tier, salted
from tiering.hf import UnsupportedCache, checks, inputs, origin, states, waits
from tiering.hf.hooks import NOTE, CacheNote, ModelHooks
from tiering.hf.inputs import Prompt
from tiering.hf.layers import Shape
from tiering.hf.media import Media
from tiering.hf.weights import ModelWeights, config_digest
from tiering.host.client import SocketClient, refuse_node_settings
from tiering.tier import DEFAULT_CAPACITY

__all__ = ["PromptCache", "Restored", "UnsupportedCache", "cache_argument"]

_PART_OF_MEDIA = (
    "a prompt with images is restored past the last of them or not at all, and needs a salt"
)


@dataclass(frozen=True)
class Restored:
    past_key_values: DynamicCache  # Empty after a miss, and ready for the model either way.
    tokens: int  # How many of the prompt's leading tokens it covers.
    result: LoadResult


class PromptCache:
    """A `Tier` for one transformers model. `settings` are those of `Tier`.

    With `attach`, it uses the node at that socket in place of one of its own.

    Its keys follow the model's weights and adapters as they change. `revision` stands in for any
    weights that cannot be read, and `name` is only what `kvpeer status` calls the model.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        capacity: int | str = DEFAULT_CAPACITY,
        *,
        block_tokens: int = 16,
        name: str | None = None,
        revision: str | None = None,
        attach: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if type(block_tokens) is not int or block_tokens < 1:
            raise ValueError(f"block_tokens must be a positive int, not {block_tokens!r}")
        if attach is not None:
            sized = {} if capacity is DEFAULT_CAPACITY else {"capacity": capacity}
            refuse_node_settings(sized | settings)
        self._model, self._media = model, Media(model)
        checks.check_config(model)
        checks.check_adapters(model)
        self._shape = shape = Shape(model, block_tokens, self._sample)
        if not shape.is_plain:
            checks.check_continues(model, shape, self._forward)
        self._weights = ModelWeights(model, revision)
        fields = {
            "engine": "transformers",
            "dtype": str(shape.dtype).removeprefix("torch."),
            "layers": str(shape.attention_layers),
            "config": config_digest(model),
            MODEL_LABEL: abridged(name or model.name_or_path or model.config.model_type),
            WEIGHTS_LABEL: self._weights.name(),
        }
        if shape.state_blocks:
            fields |= {"state_format": states.FORMAT, "state": shape.description}
        self._identity = Model(model.config.model_type, shape.block_bytes, block_tokens, fields)
        if attach is None:
            self.tier = Tier(self._identity, capacity, **settings)
        else:
            self.tier = Tier.over(SocketClient(self._identity.layout, attach))
        self._states = states.States(self.tier, shape.state_blocks)
        self._hooks = ModelHooks(model, self.tier, shape, self._media, self._extend)
        self._origins = origin.OriginHooks(model, self._weights, self._media)

    @property
    def identity(self) -> Model:
        """With the weights that the model has now."""
        checks.check_adapters(self._model)
        known, weights = self._identity, self._weights.name()
        if weights != known.fields[WEIGHTS_LABEL]:
            self._identity = known = replace(known, fields={**known.fields, WEIGHTS_LABEL: weights})
            self.tier.name_weights(weights)
        return known

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._hooks.close()
        self._origins.close()
        self.tier.close()

    def generate(
        self,
        token_ids: Prompt | None = None,
        peer: str | Sequence[str] | None = None,
        *,
        salt: str | bytes = "",
        timeout_s: float | None = None,
        **options: Any,
    ) -> Any:
        """The model's `generate` with these `options`, between a `restore` and a `save`."""
        self._require_own_process()
        model: Any = self._model
        arguments = inputs.as_arguments(token_ids, options, model.device)
        full_salt = inputs.salt_for(model, self._media, arguments, salt)
        if full_salt is None:
            return model.generate(**arguments)
        prompt = self._tokens(arguments["input_ids"])
        cache = self.restore(prompt, peer, salt=full_salt, timeout_s=timeout_s).past_key_values
        output = model.generate(**arguments, **cache_argument(model.base_model, cache))
        # Beams and samples have only the prompt in common.
        tokens = self._tokens(output) if getattr(cache, NOTE).batch == 1 else prompt
        with suppress(UnsupportedCache):  # Such as a cache with an image's cross-attention in it.
            self._save(tokens, cache, full_salt, tenants_salt=salt)
        return output

    def save(self, token_ids: Prompt, past_key_values: object, *, salt: str | bytes = "") -> int:
        """Store the full blocks that both arguments cover. Returns how many tokens are stored."""
        return self._save(self._tokens(token_ids), past_key_values, salt)

    def restore(
        self,
        token_ids: Prompt,
        peer: str | Sequence[str] | None = None,
        *,
        salt: str | bytes = "",
        timeout_s: float | None = None,
    ) -> Restored:
        """Wait for as much of the prompt's KV as this node and its peers can supply."""
        return waits.run(self._restore(token_ids, peer, salt, timeout_s))

    async def restore_async(
        self,
        token_ids: Prompt,
        peer: str | Sequence[str] | None = None,
        *,
        salt: str | bytes = "",
        timeout_s: float | None = None,
    ) -> Restored:
        """`restore`, without blocking the event loop. Cancelling it cancels the load."""
        self._require_own_process()
        return await waits.run_async(self._restore(token_ids, peer, salt, timeout_s))

    def prefill(
        self, token_ids: Prompt, past_key_values: DynamicCache | None = None
    ) -> DynamicCache:
        """Compute the KV that `past_key_values` lacks, and tell the tier how fast that was."""
        prompt = self._tokens(token_ids)
        cache = self._shape.empty() if past_key_values is None else past_key_values
        held, span = int(cache.get_seq_length()), self._media.span(prompt)
        if not held and type(cache) is DynamicCache and not self._shape.is_plain:
            self._shape.clear(cache)  # Its own layers would drop tokens.
        if span.stop > held:
            raise UnsupportedCache("prefill takes no images or audio; run the model on this prompt")
        old: CacheNote = vars(cache).get(NOTE) or CacheNote(prompt, is_unused=False)
        if not span:
            self._media.forget_offset()
        elif old.is_unused and old.offset_was_forgotten:
            self._media.check_offset(prompt, {})
        note = CacheNote(prompt, offset_was_forgotten=not span, states=old.states)
        self._extend(cache, note, prompt)
        return cache

    def offer(
        self, token_ids: Prompt, past_key_values: object, *, salt: str | bytes = ""
    ) -> Remote:
        """Save a prompt's KV, and hold it for the consumer that is given the result."""
        prompt = self._tokens(token_ids)
        stored, identity = self._save(prompt, past_key_values, salt), self._identity
        chain = identity.keys(prompt[:stored], salt)
        with self.tier.offer() as offer:
            offer.add(self._states.keys(chain, len(chain)))
            # A consumer must compute the last token, so it may need the state before that block.
            offer.add(
                self._states.keys(chain, len(self._wanted(identity, prompt, salt)[: len(chain)]))
            )
        return offer.remote

    def claim(self, token_ids: Prompt, remote: Remote, *, salt: str | bytes = "") -> Restored:
        """Like `restore`, from a producer's offer."""
        prompt, identity = self._tokens(token_ids), self.identity
        chain = self._wanted(identity, prompt, salt)
        with self.tier.claim(remote, self._states.keys(chain, len(chain))) as load:
            return self._receive(
                identity, prompt, chain, replace(load.result(), requested=len(chain))
            )

    def _require_own_process(self) -> None:
        _ = self.tier.address  # Raises in a forked child, before any slow work.

    def _tokens(self, token_ids: Prompt) -> NDArray[np.int64]:
        self._require_own_process()
        return inputs.tokens_of(token_ids)

    def _keys(self, identity: Model, tokens: NDArray[np.int64], salt: str | bytes) -> list[bytes]:
        return identity.keys(self._media.named_by_keys(tokens, salt), salt)

    def _wanted(self, identity: Model, prompt: NDArray[np.int64], salt: str | bytes) -> list[bytes]:
        """The model needs a token to compute, and a state cannot give its last one back."""
        return self._keys(identity, prompt[:-1] if self._shape.state_blocks else prompt, salt)

    def _forward(self, tokens: NDArray[np.int64], cache: DynamicCache | None) -> Any:
        input_ids = torch.tensor(tokens, device=self._model.device)[None]
        base = self._model.base_model  # It leaves out the logits, which are large.
        with torch.no_grad():
            return base(input_ids, use_cache=True, return_dict=True, **cache_argument(base, cache))

    def _sample(self, cache: DynamicCache | None) -> Cache | None:
        output = self._forward(np.zeros(1, np.int64), cache)
        return next((value for value in output.values() if isinstance(value, Cache)), None)

    def _extend(self, cache: DynamicCache, note: CacheNote, tokens: NDArray[np.int64]) -> None:
        """Compute up to the end of `tokens`, stopping to copy each state that is worth saving."""
        size, end = self._shape.block_tokens, len(tokens)
        copies = {n // size * size for n in (end - 1, end)} if self._shape.state_blocks else set()
        vars(cache).pop(NOTE, None)  # The hooks are for the user's calls.
        try:
            for stop in sorted({*copies, end}):
                if stop > (held := int(cache.get_seq_length())):
                    finish_timing = self._hooks.start_timing(stop - held)
                    self._forward(tokens[held:stop], cache)
                    finish_timing()
                if stop in copies and stop >= max(held, 1):
                    note.keep_state(tokens[:stop], self._shape.state(cache))
        finally:
            setattr(cache, NOTE, note)

    def _save(
        self,
        tokens: NDArray[np.int64],
        cache: Any,
        salt: str | bytes,
        tenants_salt: str | bytes | None = None,
    ) -> int:
        """`generate` may have a batch, and adds a call's images to its tenant's salt."""
        size, identity = self._shape.block_tokens, self.identity
        held = self._shape.check(cache, is_batch_allowed=tenants_salt is not None)
        chain = self._keys(identity, tokens[:held], salt)
        chain = chain if tenants_salt is None else salted(chain, tenants_salt)
        stored_tokens = tokens[: len(chain) * size]
        is_known = origin.is_known(cache, identity.fields[WEIGHTS_LABEL], stored_tokens)
        if not is_known:  # Only computing it again shows which KV these tokens have.
            if self._model.training:
                raise UnsupportedCache("dropout makes the KV random in training mode")
            cache, held = self.prefill(stored_tokens), len(stored_tokens)
        copies: dict[int, NDArray[np.uint8]] = {}
        stop = len(chain)
        if self._shape.state_blocks:
            note = vars(cache).get(NOTE) or CacheNote(tokens)
            copies = {n // size: state for n, state in note.states_of(tokens[: stop * size])}
            if held == stop * size and note.batch == 1 and stop not in copies:
                copies[stop] = self._shape.state(cache)
            stop = max(copies, default=0)  # Blocks after the last state would be of no use.
        with self.tier.get(chain[:stop]) as here:
            start = len(here)
            stored = start + self.tier.put(
                chain[:stop], self._shape.blocks(cache, start, stop), start
            )
        if not self._shape.state_blocks:
            return stored * size
        for blocks, state in sorted(copies.items()):
            if blocks <= stored:
                self.tier.put(self._states.keys(chain, blocks), state, blocks)
        return self._states.latest_here(chain) * size

    def _restore(
        self,
        token_ids: Prompt,
        peer: str | Sequence[str] | None,
        salt: str | bytes,
        timeout_s: float | None,
    ) -> waits.Steps[Restored]:
        prompt, identity = self._tokens(token_ids), self.identity
        chain = self._wanted(identity, prompt, salt)
        with ExitStack() as pins:
            result = yield from self._states.load(chain, peer, timeout_s, pins)
            return self._receive(identity, prompt, chain, result)

    def _receive(
        self, identity: Model, prompt: NDArray[np.int64], chain: list[bytes], result: LoadResult
    ) -> Restored:
        usable = self._states.latest_here(chain[: result.usable])
        keys = self._states.keys(chain, usable)
        with self.tier.get(keys) as blocks:
            usable = usable if len(blocks) == len(keys) else 0  # The tier was cleared meanwhile.
            result = replace(result, usable=usable)
            # The model needs at least one token to compute, for the next token's logits.
            tokens = min(usable * self._shape.block_tokens, max(len(prompt) - 1, 0))
            if 0 < tokens < self._media.span(prompt).stop:
                tokens, result = 0, replace(result, detail=_PART_OF_MEDIA)
            if tokens:
                cache = self._shape.build(self.tier.memory, list(blocks.slots), tokens)
                self._media.forget_offset()
            else:
                cache = self._shape.empty()
        setattr(cache, NOTE, CacheNote(prompt))
        origin.note_origin(cache, identity.fields[WEIGHTS_LABEL], prompt[:tokens])
        return Restored(cache, tokens, result)


def cache_argument(model: torch.nn.Module, cache: Cache | None) -> dict[str, Any]:
    """Newer transformers releases call `past_key_values` `cache`, and warn of the old name."""
    parameters = inspect.signature(model.forward).parameters
    names = (name for name in ("cache", "cache_params") if name in parameters)
    return {next(names, "past_key_values"): cache}
