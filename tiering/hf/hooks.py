"""Hooks on a model, which act only on calls with a cache that a `PromptCache` handed out.

`generate` does not prepare a cache that it is given, and tells nobody how long it took. The
model's `forward` is the one place where every way of generating can be seen.
"""

import inspect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache, PreTrainedModel

from tiering.hf import UnsupportedCache, media
from tiering.hf.inputs import CACHE_NAMES, TOKEN_TYPES, hides_nothing
from tiering.hf.layers import Shape
from tiering.tier import Tier
from transports.forks import OwningProcess

NOTE = "_kvpeer_note"
_PER_TOKEN = ("input_ids", "position_ids", *TOKEN_TYPES)
# Timing waits for the accelerator, so it is spent on few of the decode steps.
_STEPS_PER_TIMING = 16
# A state can be as large as thousands of tokens of KV. This covers the last two prefills.
_STATES_KEPT = 4
_WHOLE_PROMPT = (
    "this cache already holds the whole prompt; "
    "give prefill all but the last token if generate is to follow"
)

Arguments = dict[str, Any]


@dataclass
class CacheNote:
    """Kept on the cache itself, so that a copy of the cache has it too."""

    prompt: NDArray[np.int64]  # The cache was handed out with a prefix of this.
    is_unused: bool = True
    offset_was_forgotten: bool = True
    batch: int = 1
    states: dict[bytes, NDArray[np.uint8]] = field(default_factory=dict)  # By the tokens before.

    def keep_state(self, tokens: NDArray[np.int64], state: NDArray[np.uint8]) -> None:
        self.states = dict([*self.states.items(), (tokens.tobytes(), state)][-_STATES_KEPT:])

    def states_of(self, tokens: NDArray[np.int64]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Those that follow a prefix of `tokens`, each with that prefix's length."""
        for prefix, state in self.states.items():
            if tokens.tobytes().startswith(prefix):
                yield len(prefix) // tokens.itemsize, state


class ModelHooks:
    def __init__(
        self,
        model: PreTrainedModel,
        tier: Tier,
        shape: Shape,
        its_media: media.Media,
        extend: Callable[[DynamicCache, CacheNote, NDArray[np.int64]], None],
    ) -> None:
        # An adapter's or a compiler's wrapper passes `generate` on to the model inside it.
        self._model = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), model)
        self._parameters = list(inspect.signature(self._model.forward).parameters)
        self._tier, self._shape, self._extend = tier, shape, extend
        self._media = its_media
        self._timings = threading.local()
        self._steps = 0
        self._handles = [
            self._model.register_forward_pre_hook(Hook(self._before), with_kwargs=True),
            self._model.register_forward_hook(Hook(self._after)),
        ]
        if (owner := its_media.offset_owner) is not None:
            self._handles.append(owner.register_forward_hook(Hook(its_media.offset_was_used)))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def start_timing(self, tokens: int) -> Callable[[], None]:
        """Call the result when the model has computed them. One token is a decode step."""
        self._steps += tokens == 1
        is_step = tokens == 1 and self._steps % _STEPS_PER_TIMING == 1
        if not is_step and tokens < max(self._shape.block_tokens, 2):
            return lambda: None  # Such a run is mostly overhead.
        started_at = self._settled_time()
        return lambda: self._tier.record_prefill(
            0 if is_step else tokens, self._settled_time() - started_at
        )

    def _settled_time(self) -> float:
        if (device := self._model.device).type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def _before(self, _: object, positional: tuple[Any, ...], named: Arguments) -> Any:
        self._timings.finish = None
        arguments = dict(zip(self._parameters, positional, strict=False)) | named
        name = next((name for name in CACHE_NAMES if hasattr(arguments.get(name), NOTE)), None)
        if name is None:
            return None
        cache = arguments[name]
        note: CacheNote = getattr(cache, NOTE)
        if arguments.get("input_ids") is not None:
            if note.is_unused:
                self._prepare(cache, note, arguments)
            elif arguments.get("use_cache") is False and _starts_with(arguments, note.prompt):
                arguments[name] = None  # `generate` then sends every token in every step.
            self._timings.finish = self.start_timing(arguments["input_ids"].numel())
        note.is_unused = False
        return tuple(map(arguments.pop, self._parameters[: len(positional)])), arguments

    def _after(self, *_: object) -> None:
        if finish := getattr(self._timings, "finish", None):
            finish()

    def _prepare(self, cache: DynamicCache, note: CacheNote, arguments: Arguments) -> None:
        """Make the first call with a cache compute what it would with an empty one."""
        given, held = arguments["input_ids"].cpu().numpy(), int(cache.get_seq_length())
        if held and note.offset_was_forgotten:
            self._media.check_offset(note.prompt, arguments)
        if held and self._starts_again(note.prompt, held, given[0], arguments):
            held = self._cut_back(cache, held, min(held, self._skippable(given, arguments)))
            _skip(arguments, held)
            given = given[:, held:]
        has_media = self._media.span(note.prompt[:held])
        if has_media and not self._media.span(given.ravel()):
            for name in media.given(arguments):  # Their KV is in the cache.
                del arguments[name]
        if self._shape.state_blocks and not has_media and held <= len(note.prompt):
            self._pass_last_boundary(cache, note, note.prompt[:held], given, arguments)
        note.batch = len(given)
        if note.batch > 1:  # Beams or samples, each of which starts from the one prompt.
            _repeat(cache, note.batch)

    def _cut_back(self, cache: DynamicCache, held: int, keep: int) -> int:
        """Returns how many tokens the cache is left with."""
        if keep < held and not self._shape.state_blocks:
            cache.crop(keep - held)
        elif keep < held and _records_past(cache):
            cache.reset()  # type: ignore[no-untyped-call]
        elif keep < held:
            self._shape.clear(cache)  # In older releases, `reset` keeps a cache's length.
        if (left := int(cache.get_seq_length())) > keep:
            raise UnsupportedCache(_WHOLE_PROMPT)
        return left

    def _pass_last_boundary(
        self,
        cache: DynamicCache,
        note: CacheNote,
        prefix: NDArray[np.int64],
        given: NDArray[np.int64],
        arguments: Arguments,
    ) -> None:
        """Compute the prompt's full blocks apart from the rest, to have a state to save."""
        held, size = len(prefix), self._shape.block_tokens
        count = (held + self._skippable(given, arguments)) // size * size - held
        positions = arguments.get("position_ids")
        if (
            count > 0
            and (given == given[0]).all()
            and (positions is None or (positions[..., count - 1] == held + count - 1).all())
        ):
            _repeat(cache, 1)
            with _recording_no_past(cache):
                self._extend(cache, note, np.concatenate([prefix, given[0, :count]]))
            _skip(arguments, count)

    def _starts_again(
        self, prompt: NDArray[np.int64], held: int, given: NDArray[np.int64], arguments: Arguments
    ) -> bool:
        """`generate` starts from the first token if none is left, and in assisted decoding.

        Older releases of transformers do so in a chunked prefill too.
        """
        if not np.array_equal(given[:held], prompt[: min(held, len(given))]):
            return False
        if "position_ids" in self._parameters:
            positions = arguments.get("position_ids")
            return positions is not None and not positions[..., 0].any()
        if len(prompt) > held:  # Otherwise these are the rest of a prompt that repeats itself.
            return np.array_equal(given[: len(prompt)], prompt)
        mask = arguments.get("attention_mask")
        if len(given) == held and (mask is None or mask.shape[-1] == held):
            raise UnsupportedCache(_WHOLE_PROMPT)
        return False

    def _skippable(self, given: NDArray[np.int64], arguments: Arguments) -> int:
        """How many of the leading tokens the caller wants no output for."""
        wanted = arguments.get("logits_to_keep", 0)
        mask = arguments.get("attention_mask")
        others = arguments.keys() - {*_PER_TOKEN, "attention_mask"}
        if (
            not isinstance(wanted, int)
            or not wanted
            or arguments.get("output_hidden_states")
            or arguments.get("output_attentions")
            or self._media.span(given.ravel())
            or any(torch.is_tensor(arguments[name]) for name in others)
            or not hides_nothing(mask)
        ):
            return 0
        return max(int(given.shape[1]) - wanted, 0)


def _starts_with(arguments: Arguments, prompt: NDArray[np.int64]) -> bool:
    return len(prompt) > 0 and arguments["input_ids"][0, : len(prompt)].tolist() == prompt.tolist()


def _skip(arguments: Arguments, tokens: int) -> None:
    for name in _PER_TOKEN:
        if arguments.get(name) is not None:
            arguments[name] = arguments[name][..., tokens:]


def _records_past(cache: DynamicCache) -> bool:
    """In assisted decoding, a layer's state has its history in it."""
    return any(getattr(layer, "record_past", False) for layer in cache.layers)


@contextmanager
def _recording_no_past(cache: DynamicCache) -> Iterator[None]:
    """No guess reaches back into the prompt, and only a state with no history can be saved."""
    layers: list[Any] = [layer for layer in cache.layers if getattr(layer, "record_past", False)]
    for layer in layers:
        layer.record_past = False
    try:
        yield
    finally:
        for layer in layers:
            layer.record_past = True


def _repeat(cache: Any, batch: int) -> None:
    """Every kind of layer can be reordered, though not all can be repeated."""
    cache.reorder_cache(torch.zeros(batch, dtype=torch.long))


class Hook:
    """Does nothing in a copy of the model, in a forked child, or in a compiled graph."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function, self._process = function, OwningProcess()

    def __call__(self, *arguments: object) -> Any:
        if torch.compiler.is_compiling() or self._function is None or not self._process.is_current:
            return None
        return self._function(*arguments)

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()
