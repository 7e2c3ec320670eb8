"""Learning how fast this engine prefills, from its requests' token counts."""

import time
from collections.abc import Iterable

from vllm.v1.kv_offload.base import ReqContext

from tiering.loading.policy import PrefillRate

# Fewer tokens than a block are lost in the noise of a step's fixed cost.
FEWEST_TOKENS = 16


class PrefillTimer:
    """Counts from the step that schedules a request, so cached and loaded tokens are left out.

    A step that only decodes shows a step's fixed cost. What others take beyond it is prefill.
    """

    def __init__(self, policy: PrefillRate) -> None:
        self._policy = policy
        self._prefilling: dict[str, tuple[ReqContext, int]] = {}  # With the tokens done so far.
        self._running: set[str] = set()
        self._since = self._beyond_s = 0.0

    def step_scheduled(self, started: Iterable[ReqContext], stopped: Iterable[str]) -> None:
        now, tokens = time.monotonic(), 0
        seconds, self._since = now - self._since, now
        self._running.difference_update(stopped := list(stopped))
        if self._prefilling:
            self._beyond_s += max(seconds - self._policy.step_s, 0)
        elif self._running:
            self._policy.record_prefill(0, seconds)
        for id, (context, before) in list(self._prefilling.items()):
            done = prefilled(context)
            tokens += max(done - before, 0)
            self._prefilling[id] = (context, done)
            if done == context.num_prompt_tokens:
                del self._prefilling[id]
        if tokens >= FEWEST_TOKENS:
            self._policy.record_prefill(tokens, self._policy.step_s + self._beyond_s)
        for id in stopped:
            self._prefilling.pop(id, None)
        # With asynchronous scheduling a step's tokens are counted a step later, so its time waits.
        if tokens or not self._prefilling:
            self._beyond_s = 0.0
        for context in started:
            if context.num_prompt_tokens is not None:
                self._prefilling[context.req_id] = (context, prefilled(context))
                self._running.add(context.req_id)


def prefilled(context: ReqContext) -> int:
    done = (context.num_computed_tokens or 0) - (context.num_in_flight_tokens or 0)
    return min(done, context.num_prompt_tokens or 0)
