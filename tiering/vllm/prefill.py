"""Learning how fast this engine prefills, from its requests' token counts."""

import time
from collections.abc import Iterable

from vllm.v1.request import Request, RequestStatus

from tiering.loading.policy import PrefillRate

# Fewer tokens than a block are lost in the noise of a step's fixed cost.
FEWEST_TOKENS = 16


class PrefillTimer:
    """Counts from the step that schedules a request, so cached and loaded tokens are left out.

    A step that only decodes shows a step's fixed cost. What others take beyond it is prefill.
    """

    def __init__(self, policy: PrefillRate) -> None:
        self._policy = policy
        self._prefilling: dict[Request, int] = {}  # With the tokens done so far.
        self._running: list[Request] = []
        self._since = self._beyond_s = 0.0

    def step_scheduled(self, started: Iterable[Request]) -> None:
        now, tokens = time.monotonic(), 0
        seconds, self._since = now - self._since, now
        self._running = [request for request in self._running if _is_running(request)]
        if self._prefilling:
            self._beyond_s += max(seconds - self._policy.step_s, 0)
        elif self._running:
            self._policy.record_prefill(0, seconds)
        for request, before in list(self._prefilling.items()):
            self._prefilling[request] = done = prefilled(request)
            tokens += max(done - before, 0)
            if done == request.num_prompt_tokens or not _is_running(request):
                del self._prefilling[request]
        if tokens >= FEWEST_TOKENS:
            self._policy.record_prefill(tokens, self._policy.step_s + self._beyond_s)
        # With asynchronous scheduling a step's tokens are counted a step later, so its time waits.
        if tokens or not self._prefilling:
            self._beyond_s = 0.0
        for request in started:
            self._prefilling[request] = prefilled(request)
            self._running.append(request)


def prefilled(request: Request) -> int:
    done = request.num_computed_tokens - request.num_in_flight_tokens
    return int(min(done, request.num_prompt_tokens))


def _is_running(request: Request) -> bool:
    return request.status is RequestStatus.RUNNING
