"""Learning how fast this engine prefills, from its requests' token counts."""

import time
from collections.abc import Callable, Iterable

from vllm.v1.kv_offload.base import ReqContext

# A step this small is mostly fixed cost, which recomputing a prefix would not add to.
FEWEST_TOKENS = 64


class PrefillTimer:
    """Counts from the step that schedules a request, so cached and loaded tokens are left out."""

    def __init__(self, record: Callable[[int, float], None]) -> None:
        self._record = record
        self._prefilling: dict[str, tuple[ReqContext, int]] = {}  # With the tokens done so far.
        self._since = 0.0

    def step_scheduled(self, started: Iterable[ReqContext], stopped: Iterable[str]) -> None:
        now, tokens = time.monotonic(), 0
        for id, (context, before) in list(self._prefilling.items()):
            done = _prefilled(context)
            tokens += max(done - before, 0)
            self._prefilling[id] = (context, done)
            if done == context.num_prompt_tokens:
                del self._prefilling[id]
        if tokens >= FEWEST_TOKENS:
            self._record(tokens, now - self._since)
        for id in stopped:
            self._prefilling.pop(id, None)
        # With asynchronous scheduling a step's tokens are counted a step later, so its time waits.
        if tokens or not self._prefilling:
            self._since = now
        for context in started:
            if context.num_prompt_tokens is not None:
                self._prefilling[context.req_id] = (context, _prefilled(context))


def _prefilled(context: ReqContext) -> int:
    done = (context.num_computed_tokens or 0) - (context.num_in_flight_tokens or 0)
    return min(done, context.num_prompt_tokens or 0)
