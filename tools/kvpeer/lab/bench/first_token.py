"""Time to first token on a real model: by prompt length, and as the link slows and freezes.

The model runs in float32. One contestant always recomputes, one always fetches, and `kvpeer` lets
its policy choose.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from kvpeer.child import Child
from kvpeer.console import Failure
from kvpeer.lab.bench.results import Options, Row, figure, take_turns, timings
from kvpeer.lab.bench.tiers import Throttle
from kvpeer.models import load_model

LENGTHS = (64, 256, 1024, 2048)
THROTTLED_LENGTH = 1024
# The link's speed, as a multiple of the speed at which fetching and recomputing tie.
LINK_SPEEDS = (16.0, 2.0, 0.5, 0.125)
CAPACITY = "1GiB"


def _prompt(model: Any) -> list[int]:
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=max(LENGTHS) + 1)
    return [int(token) for token in tokens]


class Prefiller:
    """Holds the prompt's KV behind a link that can be throttled. Runs in a child."""

    def __init__(self, model_name: str) -> None:
        from tiering.transformers import PromptCache

        link = Throttle()
        self.throttle = link.set
        model = load_model(model_name, "float32")
        self._cache = PromptCache(model, CAPACITY, parts=link.parts)
        self._cache.save(_prompt(model), self._cache.prefill(_prompt(model)))

    def address(self) -> str:
        return self._cache.tier.address


class Engine:
    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        from tiering.transformers import PromptCache

        self._model, self._prompt = model, _prompt(model)
        self.cache = PromptCache(model, CAPACITY, **settings)
        self.first_tokens: set[tuple[int, int]] = set()
        self.waits_s: list[float] = []  # For the peer.

    def first_token(self, length: int, peer: str | None) -> float:
        import torch

        from tiering.transformers import cache_argument

        self.cache.tier.clear()
        prompt = self._prompt[: length + 1]
        started_at = time.perf_counter()
        past = self.cache.restore(prompt, peer).past_key_values if peer else None
        if peer:
            self.waits_s.append(time.perf_counter() - started_at)
        past = self.cache.prefill(prompt[:-1], past)
        with torch.no_grad():
            last = torch.tensor([prompt[-1:]], device=self._model.device)
            logits = self._model(last, **cache_argument(self._model, past)).logits
        self.first_tokens.add((length, int(logits[0, -1].argmax())))
        return time.perf_counter() - started_at


def run(options: Options) -> Iterator[Row]:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Or torch spins on the transfer's cores.
    model = load_model(options.model, "float32")
    repeats = min(options.repeats, 5)
    with ExitStack() as stack:
        holder = stack.enter_context(Child(Prefiller, options.model))
        # No pull loses to an engine this slow, so it always fetches.
        stubborn = Engine(model, {"prefill_tokens_per_s": 1e-6, "load_timeout_s": 600})
        adaptive = Engine(model, {})
        for engine in (stubborn, adaptive):
            stack.callback(engine.cache.tier.close)
        address = holder.call("address")

        def race(length: int) -> dict[str, list[float]]:
            contestants: dict[str, Callable[[], float]] = {
                "recompute": partial(adaptive.first_token, length, None),
                "always fetch": partial(stubborn.first_token, length, address),
                "kvpeer": partial(adaptive.first_token, length, address),
            }
            return take_turns(contestants, repeats, warm_ups=0)

        def race_on(link: str) -> list[Row]:
            seconds, case = race(THROTTLED_LENGTH), f"{THROTTLED_LENGTH:,} tokens, {link}"
            # Recomputing is noisy, so the most that any request spent on the peer is given too.
            longest_ms = 1e3 * max(adaptive.waits_s[-repeats:])
            wait = figure("model", case, "kvpeer, longest wait", "ms", longest_ms)
            return [*timings("model", case, seconds, "recompute"), wait]

        for engine in (stubborn, adaptive):
            engine.first_token(min(LENGTHS), address)
        recompute_s = {}
        for length in LENGTHS:
            seconds = race(length)
            recompute_s[length] = min(seconds["recompute"])
            yield from timings("model", f"{length:,} tokens", seconds, "recompute")

        identity = adaptive.cache.identity
        size_bytes = THROTTLED_LENGTH // identity.block_tokens * identity.block_bytes
        for speed in LINK_SPEEDS:
            bytes_per_s = speed * size_bytes / recompute_s[THROTTLED_LENGTH]
            holder.call("throttle", bytes_per_s)
            yield from race_on(f"link at {bytes_per_s / 1e6:.3g} MB/s")
        holder.call("throttle", 1e12)
        while adaptive.cache.restore(_prompt(model), address).result.reason != "complete":
            time.sleep(0.5)  # Until it trusts the link again, or the freeze would cost it nothing.
        holder.freeze()
        yield from race_on("peer frozen")
        if len(stubborn.first_tokens | adaptive.first_tokens) != len(LENGTHS):
            raise Failure("the first token differs between fetching and recomputing")
