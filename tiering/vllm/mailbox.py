"""The only way between vLLM's threads, which share one lock, and the driver's, which takes none."""

from collections import deque
from collections.abc import Callable

from vllm.v1.kv_offload.tiering.base import JobResult

from p2p.interface import Driver

News = Callable[[], JobResult | None]


class Mailbox:
    def __init__(self, driver: Driver) -> None:
        self.to_driver = driver.call
        self._news: deque[News] = deque()

    def __len__(self) -> int:
        return len(self._news)

    def to_engine(self, news: News) -> None:
        """`news` runs under vLLM's lock, and never in the middle of a request's lookups."""
        self._news.append(news)

    def deliver(self) -> list[JobResult]:
        results = (self._news.popleft()() for _ in range(len(self._news)))
        return [result for result in results if result is not None]
